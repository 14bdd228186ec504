"""Kernels that sample shots, packed 64 to a ``uint64``.

A *bit plane* holds one measured qubit's outcomes for 64 shots. A Pauli's outcomes are the XOR of
its qubits' bit planes, and its mean follows from their population count.
"""

import numpy as np

from qiskit_learnobs.arrays import AnyArray, Array, Indices
from qiskit_learnobs.backends.statevector.runtime import allocate_vectors, kernel
from qiskit_learnobs.backends.statevector.simd import (
    NUM_LANES,
    count_bits,
    load_vector,
    make_vector,
    store_rows,
    store_vector,
    subroutine,
)

_SPLITMIX_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_UINT64_MAX = ~np.uint64(0)


@subroutine
def _hash_counter(counter: np.uint64) -> np.uint64:
    """Return the SplitMix64 output for a ``counter`` that advances by ``_SPLITMIX_GAMMA``."""
    bits = (counter ^ (counter >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@subroutine
def _sample_bernoulli(
    probability: float, pending: np.uint64, counter: np.uint64
) -> tuple[np.uint64, np.uint64]:
    """Set each bit in the mask ``pending`` with ``probability``; return the bits and ``counter``.

    This compares 64 uniform variates with ``probability``, one binary digit at a time. Each digit
    resolves half of the pending comparisons on average.
    """
    bits = np.uint64(0)
    while pending:
        counter += _SPLITMIX_GAMMA
        resolved = pending & _hash_counter(counter)
        digit = probability >= 0.5
        bits |= resolved * np.uint64(digit)
        probability = 2 * probability - digit
        pending ^= resolved
    return bits, counter


@kernel
def accumulate_probabilities(group_widths: Indices, probabilities: Array) -> None:
    """Convert each group's distribution to a cumulative distribution, in place.

    Args:
        group_widths: Number of measured qubits in each group.
        probabilities: The groups' distributions concatenated, shape (rows, Σ 2**group_widths).
    """
    for row in range(len(probabilities)):
        offset = 0
        for width in group_widths:
            for i in range(offset + 1, offset + (1 << width)):
                probabilities[row, i] += probabilities[row, i - 1]
            offset += 1 << width


@kernel
def sample_shots(
    operands: Indices,
    roots: Indices,
    group_widths: Indices,
    cdf: Array,
    seeds: AnyArray,
    shots: int,
    means: Array,
    bits: AnyArray,
    word_offset: int,
    start: int,
    stop: int,
) -> None:
    """Sample ``shots`` shots for each of the rows ``start:stop``.

    Args:
        operands: See `ProductTree`. Its leaves are the measured qubits, in group order.
        roots: The tree node of each Pauli.
        group_widths: Number of measured qubits in each group. The groups are independent.
        cdf: The groups' cumulative distributions, from `accumulate_probabilities`.
        seeds: State of each row's random stream, advanced in place.
        means: Receives each Pauli's sample mean, shape (rows, Paulis).
        bits: Receives the bit planes, shape (rows, leaves or 0, words).
        word_offset: First word of ``bits`` to write.
    """
    num_leaves = 0
    for width in group_widths:
        num_leaves += width
    planes, counts = allocate_vectors(num_leaves + len(operands)), allocate_vectors(len(roots))
    plane_bits = planes.view(np.uint64)
    uniforms, outcomes = np.empty(64), np.empty(64, np.uint64)
    for row in range(start, stop, NUM_LANES):
        active_lanes = min(NUM_LANES, stop - row)
        for column in range(len(roots)):
            store_vector(counts, column, make_vector(0.0))

        for first_shot in range(0, shots, 64):
            word_shots = min(64, shots - first_shot)
            for lane in range(active_lanes):
                counter, offset, leaf = seeds[row + lane], 0, 0
                for width in group_widths:
                    total = cdf[row + lane, offset + (1 << width) - 1]
                    if width == 1:
                        probability = 1 - cdf[row + lane, offset] / total
                        mask = _UINT64_MAX >> (64 - word_shots)
                        plane_bits[leaf, lane], counter = _sample_bernoulli(
                            probability, mask, counter
                        )
                    else:
                        for shot in range(word_shots):
                            counter += _SPLITMIX_GAMMA
                            mantissa = _hash_counter(counter) >> np.uint64(11)
                            uniforms[shot] = mantissa * 2.0**-53 * total
                            outcomes[shot] = 0
                        for bit in range(width - 1, -1, -1):  # one binary search per shot
                            plane, midpoint = np.uint64(0), np.uint64(offset + (1 << bit) - 1)
                            for shot in range(word_shots):
                                threshold = cdf[row + lane, midpoint + outcomes[shot]]
                                is_set = np.uint64(threshold <= uniforms[shot])
                                outcomes[shot] |= is_set << np.uint64(bit)
                                plane |= is_set << np.uint64(shot)
                            plane_bits[leaf + bit, lane] = plane
                    offset, leaf = offset + (1 << width), leaf + width
                seeds[row + lane] = counter
                for leaf in range(bits.shape[1]):
                    bits[row + lane, leaf, word_offset + first_shot // 64] = plane_bits[leaf, lane]
            for node in range(len(operands)):
                a, b = operands[node, 0], operands[node, 1]
                parity = load_vector(planes, a) ^ load_vector(planes, b)
                store_vector(planes, num_leaves + node, parity)
            for column in range(len(roots)):
                odd_count = count_bits(load_vector(planes, roots[column]))
                store_vector(counts, column, load_vector(counts, column) + odd_count)

        for column in range(len(roots)):
            signed_sum = make_vector(shots) - make_vector(2) * load_vector(counts, column)
            store_vector(counts, column, signed_sum / make_vector(shots))
        store_rows(means, row, stop, counts)


@kernel
def compute_probabilities(amplitudes: Array, outcome_maps: Indices, probabilities: Array) -> None:
    """Add each squared amplitude to the probability of its measurement outcome.

    Args:
        amplitudes: Each row holds the final states of all groups, concatenated.
        outcome_maps: Per state, the affine map over GF(2) from amplitude index to outcome: the
            number of index bits, the state's first column in ``probabilities``, the outcome of
            index 0, and for each bit the outcome bits that flip when an increment carries into it.
        probabilities: Zero-initialized output, shape (rows, outcomes of all groups).
    """
    for row in range(len(amplitudes)):
        start = 0
        for k in range(len(outcome_maps)):
            size, offset, outcome = 1 << outcome_maps[k, 0], outcome_maps[k, 1], outcome_maps[k, 2]
            for i in range(size):
                if i:
                    outcome ^= outcome_maps[k, 3 + count_bits((i & -i) - 1)]
                probabilities[row, offset + outcome] += amplitudes[row, start + i] ** 2
            start += size
