"""Selection of physical qubits for a circuit, or for copies of it (tiles) that run in parallel."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from math import isqrt

import numpy as np
import rustworkx as rx

from qiskit_learnobs.arrays import Array, Indices, Mask

Pair = tuple[int, int]
Tile = tuple[int, ...]

FAULTY_ERROR_RATE = 0.5  # at this rate, the outcomes of a qubit or coupling are random
# Both ratios are relative to the device's median error rate.
MAX_TILE_ERROR_RATIO = 6.0  # above it, an additional tile is not worth its noise
DEGRADED_ERROR_RATIO = 12.0  # above it, a model fitted at a better calibration is unreliable
_MAX_LAYOUTS = 4_000  # compared per search; long chains have millions
_VF2_CALL_LIMIT = 200_000


@dataclass(frozen=True, eq=False)
class DeviceErrorRates:
    """Error rates of a device's qubits (readout plus one gate) and of its couplings."""

    qubit_errors: Array
    coupling_errors: Mapping[Pair, float]

    @cached_property
    def couplings(self) -> Array:
        """The symmetric matrix of coupling errors, infinite for uncoupled qubits."""
        matrix = np.full((len(self.qubit_errors),) * 2, np.inf)
        for (a, b), error in self.coupling_errors.items():
            matrix[a, b] = matrix[b, a] = min(error, matrix[a, b])
        return matrix

    def mask_operational(self) -> tuple[Mask, Mask]:
        """Return masks of the operational qubits (qubits,) and couplings (qubits, qubits)."""
        qubits = self.qubit_errors < FAULTY_ERROR_RATE
        return qubits, (self.couplings < FAULTY_ERROR_RATE) & np.outer(qubits, qubits)

    def mask_low_error(self, max_ratio: float = MAX_TILE_ERROR_RATIO) -> tuple[Mask, Mask]:
        """Return masks of the operational qubits and couplings that have low error rates.

        Args:
            max_ratio: Maximum ratio of an error rate to the median.
        """
        qubits, couplings = self.mask_operational()
        for errors, mask in ((self.qubit_errors, qubits), (self.couplings, couplings)):
            if mask.any():
                median = max(np.median(errors[mask]), 1e-3 / MAX_TILE_ERROR_RATIO)
                mask &= errors <= max_ratio * median
        return qubits, couplings

    def find_largest_component(self) -> list[int]:
        """Return the largest connected component of operational qubits and couplings."""
        components = rx.connected_components(_build_graph(*self.mask_operational()))
        return sorted(max(components, key=len, default=()))


def select_tiles(
    error_rates: DeviceErrorRates, gate_counts: Array, *, tiling: bool = True
) -> list[Tile]:
    """Select the physical qubits of each copy of a circuit.

    Multiple tiles use only low-error qubits and couplings. Two-qubit gates cause crosstalk, so if
    the circuit has any, no coupling connects two tiles. A single tile minimizes the summed error.

    Args:
        error_rates: The device's error rates.
        gate_counts: Symmetric matrix of the number of gates between each pair of circuit qubits.
        tiling: Whether to select as many tiles as fit, instead of one.

    Returns:
        The tiles, or an empty list if the circuit does not fit without swaps.
    """
    if not gate_counts.any():
        return _select_product_state_tiles(error_rates, len(gate_counts), tiling)
    if tiling:
        tiles = _assign_tiles(error_rates, gate_counts, *error_rates.mask_low_error(), pack=True)
        if len(tiles) > 1:
            return tiles
    for get_masks in (error_rates.mask_low_error, error_rates.mask_operational):
        for pack in (False, True):
            if tiles := _assign_tiles(error_rates, gate_counts, *get_masks(), pack=pack):
                return tiles[:1]
    return []


def _select_product_state_tiles(
    error_rates: DeviceErrorRates, width: int, tiling: bool
) -> list[Tile]:
    """Assign qubits in order of increasing error, regardless of connectivity."""
    ranked = np.argsort(error_rates.qubit_errors, kind="stable")[
        : error_rates.mask_operational()[0].sum()
    ]
    num_tiles = max(int(error_rates.mask_low_error()[0].sum()) // width, 1) if tiling else 1
    if width > len(ranked):
        return []
    return [tuple(tile) for tile in ranked[: num_tiles * width].reshape(num_tiles, width).tolist()]


def _assign_tiles(
    error_rates: DeviceErrorRates, gate_counts: Array, free: Mask, couplings: Mask, *, pack: bool
) -> list[Tile]:
    """Lay out connected components greedily: by qubits blocked if ``pack``, then by error."""
    width = len(gate_counts)
    components = rx.connected_components(_build_graph(np.ones(width, dtype=bool), gate_counts > 0))
    adjacency = np.isfinite(error_rates.couplings) | np.eye(len(free), dtype=bool)
    cache: dict[bytes, tuple[Indices, Array, Mask]] = {}
    tiles: list[Tile] = []
    while pack or not tiles:
        tile, blocked = np.empty(width, dtype=np.intp), np.zeros_like(free)
        for component in sorted(map(sorted, components), key=lambda qubits: (-len(qubits), qubits)):
            component_counts = gate_counts[np.ix_(component, component)]
            key = component_counts.tobytes()
            if key not in cache or not free[cache[key][0]].all(axis=1).any():
                layouts, errors = _score_layouts(error_rates, component_counts, free, couplings)
                cache[key] = layouts, errors, np.logical_or.reduce(adjacency[layouts], axis=1)
            layouts, errors, neighborhoods = cache[key]
            candidates = np.flatnonzero(free[layouts].all(axis=1))
            if not len(candidates):
                return tiles
            num_blocked = np.count_nonzero(neighborhoods[candidates] & (free & ~blocked), axis=1)
            best = candidates[np.lexsort((errors[candidates], num_blocked * pack))[0]]
            tile[component] = layouts[best]
            free[layouts[best]] = False
            blocked |= neighborhoods[best]
        tiles.append(tuple(tile.tolist()))
        free &= ~blocked
    return tiles


def _score_layouts(
    error_rates: DeviceErrorRates, gate_counts: Array, free: Mask, couplings: Mask
) -> tuple[Indices, Array]:
    """Return a component's layouts on free qubits, shaped (layouts, qubits), and their errors."""
    layouts = _find_layouts(free.tobytes(), couplings.tobytes(), (gate_counts > 0).tobytes())
    a, b = np.nonzero(np.triu(gate_counts))
    errors = error_rates.couplings[layouts[:, a], layouts[:, b]] @ gate_counts[a, b]
    return layouts, errors + error_rates.qubit_errors[layouts].sum(axis=1)


@lru_cache(maxsize=16)
def _find_layouts(free: bytes, couplings: bytes, interactions: bytes) -> Indices:
    """Run VF2 on masks given as bytes, for caching: rows that are states repeat the search."""
    width = isqrt(len(interactions))
    device_edges = np.frombuffer(couplings, bool).reshape(len(free), -1)
    circuit_edges = np.frombuffer(interactions, bool).reshape(width, width)
    mappings = rx.vf2_mapping(
        _build_graph(np.frombuffer(free, bool), device_edges),
        _build_graph(np.ones(width, dtype=bool), circuit_edges),
        subgraph=True,
        induced=False,
        id_order=False,
        call_limit=_VF2_CALL_LIMIT,
    )
    layouts = [sorted(match, key=match.__getitem__) for match in islice(mappings, _MAX_LAYOUTS)]
    return np.array(layouts, dtype=np.intp).reshape(-1, width)


def _build_graph(nodes: Mask, edges: Mask) -> rx.PyGraph:
    graph: rx.PyGraph = rx.PyGraph()
    graph.add_nodes_from(range(len(nodes)))
    graph.add_edges_from_no_data([(a, b) for a, b in np.argwhere(np.triu(edges)).tolist()])
    graph.remove_nodes_from(np.flatnonzero(~nodes).tolist())
    return graph
