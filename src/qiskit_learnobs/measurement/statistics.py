"""Shot noise in `Measurements`: output variances, and expectation values at lower shot counts."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from qiskit_learnobs.arrays import AnyArray, Array, Codes, Indices
from qiskit_learnobs.measurement.grouping import group_by_basis
from qiskit_learnobs.measurement.measurements import Measurements, compute_sampling_variance
from qiskit_learnobs.measurement.packed_bits import (
    Words,
    build_shot_mask,
    compute_outcome_words,
    pack_bits,
    slice_shots,
    unpack_bits,
)
from qiskit_learnobs.observables.paulis import Paulis

_BLOCK_ENTRIES = 2**21  # rows × Paulis × shots unpacked at once
_MAX_SIMULATED_SHOTS = 16  # more shots only rescale the covariance


def compute_unbiased_expectations(data: Measurements, paulis: Paulis) -> Array:
    """Compute the expectation values (rows, Paulis) that a model takes as features.

    In shadows, a Pauli that no shot covers is 0. Dividing by the coverage probability under
    uniformly random bases, ``1 - (1 - 3**-weight)**shots``, removes that bias at any shot count.

    Args:
        data: The measurements.
        paulis: The Paulis to estimate.
    """
    means = data.estimate(paulis)[0]
    return means if data.bases is None else means / _compute_coverage_probability(data, paulis)


def compute_effective_shots(
    data: Measurements, paulis: Paulis, weights: Array | None = None
) -> Array:
    """Compute the harmonic mean over rows of each Pauli's shots, which is infinite if exact.

    That shot count gives the Pauli its mean variance over the rows.

    Args:
        data: The measurements.
        paulis: The Paulis to count shots for.
        weights: Row weights, or None for equal ones.
    """
    if (data.samples == data.samples[0]).all():
        data, weights = data[0], None
    patterns, first_rows, inverse = np.unique(data.samples, True, True, axis=0)
    if data.bases is None:
        shots = data[first_rows].estimate(paulis)[1]
    else:
        shots = np.where(paulis.weights > 0, patterns * (1 / 3) ** paulis.weights, np.inf)
    with np.errstate(divide="ignore"):
        return 1 / np.average(1 / shots, axis=0, weights=np.bincount(inverse.ravel(), weights))


def compute_output_variances(
    data: Measurements, paulis: Paulis, coefficients: Array, full_covariance: bool = False
) -> Array:
    """Compute the variances of ``compute_unbiased_expectations(data, paulis) @ coefficients.T``.

    Each Pauli contributes its squared standard error. Covariances between Paulis measured in the
    same shots are included if ``data`` has bits; expectation values do not determine them.

    Args:
        data: The measurements.
        paulis: The observables' Paulis.
        coefficients: Shaped (outputs, Paulis).
        full_covariance: Whether to return covariances (rows, outputs, outputs) instead of
            variances (rows, outputs).
    """
    means, shots = data.estimate(paulis)
    variances, shot_weights = compute_sampling_variance(means, shots), 1 / np.maximum(shots, 1)
    if data.bits is not None:
        # The loop below adds the empirical variance, so keep only the excess over it.
        variances = np.maximum(variances - (1 - means**2) * shot_weights * (shots > 0), 0)
    if data.bases is not None:
        coverage = np.where(shots > 0, _compute_coverage_probability(data, paulis), 1)
        variances, shot_weights = variances / coverage**2, shot_weights / coverage
    if full_covariance:
        total = np.tensordot(variances, coefficients[:, None] * coefficients, axes=(1, 2))
    else:
        total = variances @ coefficients.T**2
    for rows, members, signs in _iter_outcome_blocks(data, paulis):
        signs -= np.abs(signs) * means[rows, members, None].astype(np.float32)
        terms = coefficients[:, members] * shot_weights[rows, None, members] @ signs
        total[rows] += terms @ terms.swapaxes(1, 2) if full_covariance else (terms**2).sum(axis=2)
    return total


def split_recorded_expectations(
    data: Measurements, paulis: Paulis, shots: int, num_replicates: int
) -> Array:
    """Compute expectation values (replicates, rows, Paulis) from windows of the recorded shots.

    Args:
        data: Measurements with bits.
        paulis: The Paulis to estimate.
        shots: Length of each window.
        num_replicates: Number of evenly spaced windows, which may overlap.
    """
    starts = np.linspace(0, data.fewest_shots - shots, num_replicates).astype(int)
    return np.array(
        [compute_unbiased_expectations(data.first_shots(shots, skip), paulis) for skip in starts]
    )


def simulate_expectations(
    data: Measurements, paulis: Paulis, bases: Paulis, shots: float, num_replicates: int
) -> Array:
    """Simulate expectation values (replicates, rows, Paulis) at a lower shot count.

    Each value keeps its measured mean and gains the additional variance of ``shots`` shots. The
    correlations follow a Markov chain along the qubits that matches the moments of any three
    adjacent qubits in ``data``.

    Args:
        data: The measurements.
        paulis: The Paulis to estimate.
        bases: The measurement bases to simulate.
        shots: Shots per basis.
        num_replicates: Number of replicates, at least 2.
    """
    rng, window = np.random.default_rng(0), int(min(shots, _MAX_SIMULATED_SHOTS))
    bits = np.stack(
        [_sample_markov_chain(data, basis, num_replicates * window, rng) for basis in bases.codes],
        axis=1,
    )
    windows = np.concatenate([slice_shots(bits, i * window, window) for i in range(num_replicates)])
    values, simulated_shots = Measurements.from_bits(windows, bases, window).estimate(paulis)
    values = values.reshape(num_replicates, len(data), -1)
    simulated_means = values.mean(axis=0)
    means, recorded_shots = data.estimate(paulis)
    missing_fraction = np.maximum(
        window / shots - simulated_shots[0].clip(max=1e18) / np.maximum(recorded_shots, 1), 0
    )
    variance_ratio = np.maximum(1 - means**2, 0) / np.maximum(1 - simulated_means**2, 1e-9)
    values -= simulated_means
    values *= np.sqrt(missing_fraction * variance_ratio * num_replicates / (num_replicates - 1))
    return values + means


def select_recorded_bases(data: Measurements, bases: Paulis) -> Measurements | None:
    """Restrict measurements to some bases, or return None if a row has no shots in one of them.

    Args:
        data: The measurements.
        bases: The measurement bases to keep.
    """
    recorded, requested = data.settings or [], bases.labels()
    if data.bits is None or not set(requested) <= set(recorded):
        return None
    indices = [recorded.index(label) for label in requested]
    subset = replace(
        data, paulis=bases, bits=data.bits[:, indices], samples=data.samples[:, indices]
    )
    return subset if subset.samples.all() else None


def _compute_coverage_probability(data: Measurements, paulis: Paulis) -> Array:
    log_miss_probability = np.log1p(-((1 / 3) ** np.maximum(paulis.weights, 1)))
    probabilities = np.maximum(-np.expm1(data.samples * log_miss_probability), 1e-100)
    return np.where(paulis.weights > 0, probabilities, 1)


def _iter_outcome_blocks(
    data: Measurements, paulis: Paulis
) -> Iterator[tuple[slice, Indices, AnyArray]]:
    """Yield a row slice, Pauli indices, and their outcomes (rows, Paulis, shots) in shared shots.

    An outcome is ±1, or 0 for padding and for shots that do not cover the Pauli.
    """
    if data.bits is None:
        return
    groups = group_by_basis(data.paulis, paulis) if data.bases is None else [np.arange(len(paulis))]
    for basis, group in enumerate(groups):
        if not len(members := group[paulis.weights[group] > 0]):
            continue
        max_words = max(1, _BLOCK_ENTRIES // (64 * len(members)))
        block_words = min(data.bits.shape[-1], max_words)
        block_rows = max_words // block_words
        for first_row, first_word in product(
            range(0, len(data), block_rows), range(0, data.bits.shape[-1], block_words)
        ):
            rows = slice(first_row, first_row + block_rows)
            words = slice(first_word, first_word + block_words)
            bases = None if data.bases is None else data.bases[rows, ..., words]
            parities, valid = compute_outcome_words(
                data.bits[rows, basis, :, words], paulis.codes[members], bases
            )
            if valid is None:
                valid = build_shot_mask(
                    data.samples[rows, basis, None] - 64 * first_word, parities.shape[-1]
                )
            shots = min(64 * parities.shape[-1], (data.shots or 0) - 64 * first_word)
            if shots > 0:
                signs = 1 - 2 * unpack_bits(parities, shots).view(np.int8)
                yield rows, members, (signs * unpack_bits(valid, shots)).astype(np.float32)


def _sample_markov_chain(
    data: Measurements, basis: Codes, shots: int, rng: np.random.Generator
) -> Words:
    """Sample bits (rows, qubits, words), each conditioned on the two previous measured qubits."""
    qubits = np.flatnonzero(basis)
    # Bit j of a pattern is set if the product includes the qubit at lag j.
    patterns = np.arange(1, 8)
    codes = np.zeros((len(qubits), 7, len(basis)), np.uint8)
    for lag in range(3):
        indices = np.arange(lag, len(qubits))
        included = patterns >> lag & 1
        codes[indices, :, qubits[indices - lag]] = basis[qubits[indices - lag], None] * included
    products = Paulis(codes.reshape(-1, len(basis)))
    known = data.known(products)
    moments: Array = np.zeros((len(products), len(data)))
    moments[known] = data.estimate(products[known])[0].T
    moments = moments.reshape(len(qubits), 7, -1)
    known = known.reshape(-1, 7, 1)

    bits = np.zeros((len(data), len(basis), -(-shots // 64)), np.uint64)
    lag1_bits = lag2_bits = np.zeros((len(data), shots), np.uint8)
    # q, a and b denote the ±1 outcomes at lags 0, 1 and 2.
    a, b = np.array([[1, -1, 1, -1], [1, 1, -1, -1]])[..., None]
    for index, qubit in enumerate(qubits):
        q, m_a, qa, m_b, qb, ab, qab = moments[index]
        if index < 2:
            m_b, qb, ab, qab = np.zeros((4, len(data)))
        if index < 1:
            m_a = qa = m_b
        # An unmeasured moment takes the value that makes its cumulant 0.
        qa, qb, ab = np.where(known[index, [2, 4, 5]], [qa, qb, ab], [q * m_a, q * m_b, m_a * m_b])
        qab = np.where(known[index, 6], qab, q * ab + m_a * qb + m_b * qa - 2 * q * m_a * m_b)
        marginal = np.maximum(1 + a * m_a + b * m_b + a * b * ab, 1e-6)
        conditional = ((q + a * qa + b * qb + a * b * qab) / marginal).T
        means = np.take_along_axis(
            conditional.astype(np.float32), lag1_bits + 2 * lag2_bits, axis=1
        )
        outcomes = 2 * rng.random(lag1_bits.shape, np.float32) - 1 >= means
        lag2_bits, lag1_bits = lag1_bits, outcomes.view(np.uint8)
        bits[:, qubit] = pack_bits(outcomes)
    return bits
