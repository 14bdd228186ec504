import numpy as np
import pytest

from qiskit_learnobs import Measurements
from qiskit_learnobs.measurement import statistics
from qiskit_learnobs.measurement.early_stopping import (
    compute_stopping_points,
    measure_until_decided,
)
from qiskit_learnobs.measurement.packed_bits import pack_bits
from qiskit_learnobs.measurement.statistics import (
    compute_output_variances,
    compute_unbiased_expectations,
    simulate_expectations,
)
from qiskit_learnobs.observables import Paulis

PAULIS = Paulis.from_labels(["II", "IZ", "ZI", "ZZ"])
COEFFICIENTS = np.array([[5, 1, 1, 0.5], [0, 1, -1, 0], [0, 2, 0, 0]])


def sample_correlated_bits(num_rows, shots, seed=0):
    """Sample bits (rows, shots, 2) with P(b0 = 1) = 0.3 and P(b1 != b0) = 0.1."""
    rng = np.random.default_rng(seed)
    qubit0_bits = rng.random((num_rows, shots)) < 0.3
    return np.stack([qubit0_bits, qubit0_bits ^ (rng.random((num_rows, shots)) < 0.1)], axis=2)


def make_shadows(num_rows, shots):
    rng = np.random.default_rng(1)
    bases = rng.integers(3, size=(num_rows, shots, 2))
    random_bits = rng.random(bases.shape) < 0.5
    return Measurements.from_shadows(
        np.where(bases == 2, sample_correlated_bits(num_rows, shots), random_bits), bases
    )


def make_overlapping_measurements(num_rows, shots):
    zz_bits, iz_bits = (
        pack_bits(sample_correlated_bits(num_rows, shots, seed).swapaxes(1, 2)) for seed in (0, 1)
    )
    iz_bits[:, 1] = 0
    data = Measurements.from_bits(np.stack([zz_bits, iz_bits], axis=1), ["ZZ", "IZ"], shots)
    return Measurements.concatenate([data[: num_rows // 2].first_shots(100), data[num_rows // 2 :]])


@pytest.mark.parametrize("make_data", [make_overlapping_measurements, make_shadows])
def test_output_covariances_match_empirical_covariances(make_data, monkeypatch):
    data = make_data(4000, 400)
    covariances = compute_output_variances(data, PAULIS, COEFFICIENTS, full_covariance=True)
    empirical = np.cov((compute_unbiased_expectations(data, PAULIS) @ COEFFICIENTS.T).T)
    assert np.allclose(covariances.mean(axis=0), empirical, rtol=0.08, atol=0.04 * empirical.max())
    monkeypatch.setattr(statistics, "_BLOCK_ENTRIES", 500)
    variances = compute_output_variances(data[::400], PAULIS, COEFFICIENTS)
    assert np.allclose(variances, covariances[::400].diagonal(axis1=1, axis2=2), rtol=1e-5)


def test_shadow_expectations_are_unbiased_at_low_shot_counts():
    assert compute_unbiased_expectations(make_shadows(40_000, 3), PAULIS).mean(
        axis=0
    ) == pytest.approx([1, 0.4, 0.32, 0.8], abs=0.03)


def test_simulated_expectations_match_sampled_covariance():
    data = Measurements.from_expectations([[0.4, 0.32, 0.8]] * 50, PAULIS[1:])
    sampled = Measurements.from_bits(
        pack_bits(sample_correlated_bits(9000, 40).swapaxes(1, 2))[:, None], "ZZ", 40
    )
    replicates = simulate_expectations(data, PAULIS, Paulis.from_labels(["ZZ"]), 40, 100)
    assert np.allclose(replicates.mean(axis=0), data.expectations(PAULIS))
    expected = np.cov(sampled.expectations(PAULIS).T)
    assert np.allclose(np.cov(replicates.reshape(-1, 4).T), expected, atol=0.07 * expected.max())


def test_stopping_points_grow_geometrically():
    assert compute_stopping_points(1024) == [16, 64, 256, 1024]
    assert compute_stopping_points(100, growth=2) == [25, 50, 100]
    assert compute_stopping_points(8) == [8]


def test_correlated_logit_noise_stops_in_the_first_round():
    def count_shots(noise):
        logits = np.array([[1.0, 0.8, -9.0]])
        return measure_until_decided(lambda *_: (logits, noise[None]), 1, [16, 1024])[1]

    correlated = np.full((3, 3), 4.0) + 0.01 * np.eye(3)
    shots = count_shots(correlated), count_shots(correlated.diagonal()), count_shots(4 * np.eye(3))
    assert shots == (16, 1024, 1024)
