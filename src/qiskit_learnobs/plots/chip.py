"""Where the copies of a circuit lie on a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from qiskit.circuit import QuantumCircuit
from qiskit.providers import BackendV2
from scipy.sparse import coo_array
from scipy.sparse.csgraph import shortest_path
from sklearn.manifold import MDS, ClassicalMDS

from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.backends import tiles_of
from qiskit_learnobs.plots.canvas import axes_or_new, font_size, literal, set_title


def plot_tiles(
    tiles: QuantumCircuit | Sequence[Sequence[int]], backend: BackendV2, ax: Axes | None = None
) -> Axes:
    """Draw the chip of ``backend``, with a colour for each tile and idle qubits in white.

    ``tiles`` is a circuit, which is tiled as a fit would, or each tile's physical qubits.
    Nothing is sent to the device.
    """
    coupling = backend.coupling_map if isinstance(backend, BackendV2) else None
    if coupling is None or not coupling.get_edges():
        raise ValueError(f"backend must be a BackendV2 with a coupling map, got {backend!r}.")
    if isinstance(tiles, QuantumCircuit):
        tiles = tiles_of(tiles, backend)
    size, edges = backend.num_qubits, np.array(list(coupling.get_edges()))
    owner = np.full(size, -1)
    for number, tile in enumerate(tiles):
        if not all(0 <= qubit < size for qubit in tile):
            raise ValueError(f"{backend.name} has qubits 0 to {size - 1}, got the tile {tile}.")
        owner[list(tile)] = number
    colors = colormaps["tab10"](np.array([0, 1, 2, 3, 4, 5, 6, 8, 9])[owner % 9])  # 7 is grey
    colors[owner < 0] = (1, 1, 1, 1)
    places = _places(size, edges)
    inside = edges[(owner[edges[:, 0]] == owner[edges[:, 1]]) & (owner[edges[:, 0]] >= 0)]
    ax = axes_or_new(ax)
    ax.add_collection(LineCollection(list(places[edges]), colors="0.7", linewidths=0.6))
    ax.add_collection(LineCollection(list(places[inside]), colors=colors[inside[:, 0]], lw=2.5))
    dots: dict[str, Any] = {"s": min(150, 3_000 / size), "edgecolors": "0.4", "linewidths": 0.4}
    ax.scatter(places[:, 0], places[:, 1], c=colors, zorder=3, **dots)
    if size <= 30:
        for qubit, (x, y) in enumerate(places):
            ink = "black" if owner[qubit] < 0 else "white"
            ax.text(
                x, y, str(qubit), color=ink, ha="center", va="center", fontsize=0.8 * font_size(ax)
            )
    used = np.count_nonzero(owner >= 0)
    copies = "1 copy" if len(tiles) == 1 else f"{len(tiles)} copies"
    set_title(ax, f"{literal(backend.name)}: {copies} on {used} of {size} qubits")
    ax.set_aspect("equal", adjustable="datalim")
    ax.set_axis_off()
    return ax


def _places(size: int, edges: Indices) -> Array:
    """Points as far apart as the qubits are in couplings: a target holds no coordinates."""
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(size, size)).tocsr()
    steps = shortest_path(graph, directed=False, unweighted=True)
    steps[np.isinf(steps)] = steps[np.isfinite(steps)].max() + 1
    start = ClassicalMDS(metric="precomputed").fit_transform(steps)
    start += np.random.default_rng(0).normal(0, 0.01, start.shape)  # parts qubits that coincide
    scaling = MDS(metric="precomputed", init="classical_mds", n_init=1, eps=1e-8)
    return scaling.fit_transform(steps, init=start)
