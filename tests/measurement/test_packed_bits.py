import numpy as np
import pytest

from qiskit_learnobs.measurement.packed_bits import (
    build_shot_mask,
    compute_parity_means,
    pack_bits,
    sum_shadow_outcomes,
    unpack_bits,
)

ROW_AND_SHOT_COUNTS = [(1, 1), (3, 63), (2, 64), (300, 500), (3, 9_000)]


def test_shots_are_packed_in_little_endian_order():
    outcomes = np.zeros(130, bool)
    outcomes[[0, 65, 129]] = True
    assert pack_bits(outcomes).tolist() == [1, 2, 2]
    assert np.array_equal(unpack_bits(pack_bits(outcomes), 130), outcomes)
    assert build_shot_mask([0, 64, 66], 2).tolist() == [[0, 0], [2**64 - 1, 0], [2**64 - 1, 3]]


@pytest.mark.parametrize(("num_rows", "shots"), ROW_AND_SHOT_COUNTS)
def test_parity_means_equal_mean_sign_products(num_rows, shots):
    rng = np.random.default_rng(shots)
    outcomes = rng.random((num_rows, 6, shots)) < rng.random((num_rows, 6, 1))
    support = np.vstack([np.zeros(6, bool), rng.random((60, 6)) < 0.4])
    expected = [(1 - 2 * outcomes[:, qubits]).prod(axis=1).mean(axis=1) for qubits in support]
    assert np.allclose(
        compute_parity_means(pack_bits(outcomes), support, shots).T, expected, atol=1e-12
    )


@pytest.mark.parametrize(("num_rows", "shots"), ROW_AND_SHOT_COUNTS)
def test_shadow_sums_include_only_covering_shots(num_rows, shots):
    rng = np.random.default_rng(shots)
    outcomes, basis_codes = (
        rng.random((num_rows, 4, shots)) < 0.3,
        rng.integers(1, 4, (num_rows, 4, shots)),
    )
    codes = rng.integers(4, size=(40, 4), dtype=np.uint8)
    codes = codes[codes.any(axis=1)]
    bases = np.stack([pack_bits(basis_codes == code) for code in (1, 2, 3)], axis=1)
    sums, counts = sum_shadow_outcomes(pack_bits(outcomes), bases, codes)
    for column, pauli in enumerate(codes):
        covered = (basis_codes == pauli[:, None])[:, pauli > 0].all(axis=1)
        signs = (1 - 2 * outcomes[:, pauli > 0]).prod(axis=1)
        assert np.array_equal(counts[:, column], covered.sum(axis=1))
        assert np.array_equal(sums[:, column], (signs * covered).sum(axis=1))
