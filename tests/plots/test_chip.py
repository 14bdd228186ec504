import numpy as np
import pytest
from qiskit.providers.fake_provider import GenericBackendV2
from scipy.spatial.distance import pdist

from qiskit_learnobs import layered_circuit
from qiskit_learnobs.plots import plot_tiles


@pytest.fixture(scope="module")
def line():
    return GenericBackendV2(7, coupling_map=[[q, q + 1] for q in range(6)], seed=0)


def test_each_tile_has_its_colour_and_neighbours_lie_side_by_side(ax, line):
    qubits = plot_tiles([(0, 1), (4, 3)], line, ax).collections[-1]
    colors = [tuple(color) for color in qubits.get_facecolors()]
    assert [colors.index(color) for color in colors] == [0, 0, 2, 3, 3, 2, 2]
    gaps = np.linalg.norm(np.diff(qubits.get_offsets(), axis=0), axis=1)
    assert gaps == pytest.approx(np.ones(6), abs=0.05)


def test_the_two_ends_of_a_fork_lie_apart(ax):
    edges = [[0, 1], [1, 2], [1, 3], [3, 5], [4, 5], [5, 6]]
    fork = GenericBackendV2(7, coupling_map=edges, seed=0)
    places = plot_tiles([(0, 1)], fork, ax).collections[-1].get_offsets()
    assert pdist(places).min() > 0.8


def test_a_circuit_is_tiled(ax, line):
    assert "2 copies on 4 of 7 qubits" in plot_tiles(layered_circuit(2), line, ax).get_title()


def test_a_tile_off_the_chip_is_refused(ax, line):
    with pytest.raises(ValueError, match="qubits 0 to 6"):
        plot_tiles([(6, 7)], line, ax)
