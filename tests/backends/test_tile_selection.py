import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qiskit_learnobs.backends.tile_selection import DeviceErrorRates, select_tiles


def make_line_device(width, qubits=None, couplings=None):
    errors = np.array([(qubits or {}).get(qubit, 0.01) for qubit in range(width)])
    return DeviceErrorRates(
        errors, {(q, q + 1): 0.01 for q in range(width - 1)} | (couplings or {})
    )


def make_chain_gate_counts(width):
    return np.eye(width, k=1) + np.eye(width, k=-1)


def sort_tiles(tiles):
    return sorted(sorted(tile) for tile in tiles)


def test_tiles_on_a_line_are_separated_by_one_qubit():
    assert sort_tiles(select_tiles(make_line_device(11), make_chain_gate_counts(3))) == [
        [0, 1, 2],
        [4, 5, 6],
        [8, 9, 10],
    ]


def test_tiles_exclude_noisy_and_faulty_hardware():
    error_rates = make_line_device(11, qubits={0: 0.2, 10: 1.0}, couplings={(4, 5): 1.0})
    assert sort_tiles(select_tiles(error_rates, make_chain_gate_counts(3))) == [
        [1, 2, 3],
        [5, 6, 7],
    ]


def test_single_tile_minimizes_total_error():
    error_rates = make_line_device(9, qubits={5: 0.001, 6: 0.001})
    assert sort_tiles(select_tiles(error_rates, make_chain_gate_counts(2), tiling=False)) == [
        [5, 6]
    ]


def test_fallback_uses_noisy_qubits_but_not_faulty_qubits():
    assert sort_tiles(
        select_tiles(make_line_device(3, qubits={0: 0.3}), make_chain_gate_counts(3))
    ) == [[0, 1, 2]]
    assert select_tiles(make_line_device(3, qubits={0: 0.5}), make_chain_gate_counts(3)) == []


def test_product_state_requires_no_coupling():
    error_rates = make_line_device(3, couplings={(0, 1): 1.0, (1, 2): 1.0})
    assert sort_tiles(select_tiles(error_rates, np.zeros((3, 3)))) == [[0, 1, 2]]


def test_product_state_tiles_use_lowest_error_qubits():
    error_rates = make_line_device(8, qubits={0: 0.2, 3: 0.02, 6: 0.001})
    assert sort_tiles(select_tiles(error_rates, np.zeros((2, 2)))) == [[1, 6], [2, 4], [5, 7]]
    assert select_tiles(error_rates, np.zeros((1, 1)), tiling=False) == [(6,)]
    assert select_tiles(make_line_device(2, qubits={0: 0.5}), np.zeros((2, 2))) == []


def test_circuit_that_requires_swaps_has_no_tile():
    assert select_tiles(make_line_device(9), 1 - np.eye(3)) == []


@given(st.integers(0, 10**6), st.integers(1, 5))
def test_tiles_are_operational_disjoint_and_nonadjacent(seed, width):
    rng = np.random.default_rng(seed)
    grid = [(q, q + 1) for q in range(49) if q % 7 < 6] + [(q, q + 7) for q in range(42)]
    errors = rng.choice([0.01, 0.02, 1.0], 49 + len(grid), p=[0.5, 0.4, 0.1])
    error_rates = DeviceErrorRates(errors[:49], dict(zip(grid, errors[49:], strict=True)))
    gate_counts = np.diag(rng.integers(2, size=width - 1), 1)
    tiles = select_tiles(error_rates, gate_counts + gate_counts.T)
    tile_indices = {qubit: index for index, tile in enumerate(tiles) for qubit in tile}
    assert len(tile_indices) == width * len(tiles) > width
    assert errors[list(tile_indices)].max() < 1
    crosses_tiles = [
        tile_indices[a] != tile_indices[b]
        for a, b in grid
        if a in tile_indices and b in tile_indices
    ]
    assert not (any(crosses_tiles) and gate_counts.any())
    for tile in tiles:
        pairs = [tuple(sorted((tile[a], tile[b]))) for a, b in np.argwhere(gate_counts)]
        assert all(error_rates.coupling_errors[pair] < 1 for pair in pairs)
