import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from qiskit_learnobs.backends.base import PauliPub
from qiskit_learnobs.backends.statevector import kernel_program, sampled
from qiskit_learnobs.observables import Paulis
from tests.backends.statevector.reference import (
    build_brickwork,
    compile_program,
    compute_reference,
    generate_paulis,
    generate_program,
    run_pubs,
)


def sample_repeatedly(program, paulis, row, num_repeats, shots, seed=0):
    pub = PauliPub(paulis, np.tile(row, (num_repeats, 1)))
    return run_pubs(compile_program(program), [pub], shots, seed)[0]


def assert_within_standard_errors(actual, expected, num_samples):
    standard_error = np.sqrt(np.maximum(1 - expected**2, 0) / num_samples)
    assert np.all(np.abs(actual - expected) <= 5 * standard_error + 4 / num_samples)


@given(
    seed=st.integers(0, 2**32),
    num_qubits=st.integers(1, 6),
    shots=st.sampled_from([1, 16, 100, 1024, 10**5]),
    real=st.booleans(),
    entangling_probability=st.sampled_from([0.0, 0.1, 0.4]),
)
def test_means_and_covariances_on_random_programs(
    seed, num_qubits, shots, real, entangling_probability
):
    rng = np.random.default_rng(seed)
    program = generate_program(
        rng, num_qubits, 30, real=real, entangling_probability=entangling_probability
    )
    paulis = generate_paulis(rng, num_qubits, 5, same_basis=True)
    row, num_repeats = rng.normal(size=program.num_slots), 4000
    values = sample_repeatedly(program, paulis, row, num_repeats, shots, seed)
    means = compute_reference(program, paulis, [row])[0]
    assert_within_standard_errors(values.mean(axis=0), means, num_repeats * shots)

    products = Paulis((paulis.codes[:, None] ^ paulis.codes).reshape(-1, num_qubits))
    covariance = compute_reference(program, products, [row]).reshape(5, 5) - np.outer(means, means)
    assert_allclose(np.cov(values.T) * shots, covariance, atol=5 * np.sqrt(2 / num_repeats))


@pytest.mark.parametrize("num_layers", [0, 1])
@pytest.mark.parametrize("shots", [7, 64, 65, 5000])
def test_counts_are_binomial(num_layers, shots):
    program, paulis = build_brickwork(3, num_layers), Paulis.from_labels(["ZIZ", "IZI"])
    row = np.linspace(0.4, 1.3, program.num_slots)
    counts = (1 - sample_repeatedly(program, paulis, row, 20_000, shots)[:, 0]) * shots / 2
    assert_allclose(counts, counts.round(), atol=1e-9)
    distribution = stats.binom(shots, (1 - compute_reference(program, paulis, [row])[0, 0]) / 2)
    unique_counts, frequencies = np.unique(counts.round(), return_counts=True)
    cdf_error = frequencies.cumsum() / len(counts) - distribution.cdf(unique_counts)
    assert np.abs(cdf_error).max() < 2 / np.sqrt(len(counts))


def test_deterministic_outcomes_have_zero_variance():
    paulis = Paulis.from_labels(["IIZ", "IZI", "XII", "XZZ"])
    for shots in (1, 70, 10**9):
        values = sample_repeatedly(build_brickwork(3, 0), paulis, [0, np.pi, np.pi / 2], 9, shots)
        assert values.tolist() == [[1, -1, 1, -1]] * 9


def test_shot_noise_is_seeded_and_independent_between_pubs():
    compiled = compile_program(build_brickwork(2, 1))
    pub = PauliPub(Paulis.from_labels(["ZZ"]), np.ones((5000, 4)))
    first, second = run_pubs(compiled, [pub, pub], 32, 1)
    assert np.array_equal(run_pubs(compiled, [pub], 32, 1)[0], first)
    for other in (second, run_pubs(compiled, [pub], 32, 2)[0], np.roll(first, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 5 / np.sqrt(5000)


def test_tiled_sampling_in_row_blocks(monkeypatch):
    monkeypatch.setattr(kernel_program, "MAX_SMALL_BATCH_UNTILED_BITS", 3)
    monkeypatch.setattr(sampled, "MAX_BLOCK_ENTRIES", 16)
    rng = np.random.default_rng(1)
    program, paulis = generate_program(rng, 7, 80), generate_paulis(rng, 7, 30, same_basis=True)
    angles = rng.normal(size=(2, program.num_slots))
    values = run_pubs(compile_program(program), [PauliPub(paulis, angles)], 10**5, 0)[0]
    assert_within_standard_errors(values, compute_reference(program, paulis, angles), 10**5)


def test_wide_product_state_matches_closed_form():
    rng = np.random.default_rng(0)
    angles, support = rng.normal(size=(3, 300)), rng.random((40, 300)) < 0.01
    support[:, 0] = True
    values = run_pubs(
        compile_program(build_brickwork(300, 0)), [PauliPub(Paulis(3 * support), angles)], 10**4, 0
    )
    assert_within_standard_errors(
        values[0], np.where(support, np.cos(angles)[:, None], 1).prod(axis=2), 10**4
    )


def test_paulis_in_different_bases_raise():
    with pytest.raises(ValueError, match="one measurement basis"):
        sample_repeatedly(build_brickwork(1, 0), Paulis.from_labels(["X", "Z"]), [0.1], 1, 8)
