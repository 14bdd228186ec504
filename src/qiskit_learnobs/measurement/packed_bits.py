"""Measurement outcomes packed 64 shots to a word, and Pauli parities computed from them.

The bits of one measurement basis are ``uint64``, shaped (rows, qubits, words). Shot ``s`` is bit
``s % 64`` of word ``s // 64``. Padding bits and unmeasured qubits are 0. A Pauli's outcomes are
the XOR of its qubits' words, and its mean is ``1 - 2 * popcount / shots``.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qiskit_learnobs.arrays import AnyArray, Array, Codes, Indices, Mask

Words = NDArray[np.uint64]

_BLOCK_WORDS = 2**15  # small enough to stay in the CPU cache
_BIT_MASKS = 1 << np.arange(8, dtype=np.uint8)[:, None]


def count_words(shots: int) -> int:
    """Return ``ceil(shots / 64)``, the number of words that hold ``shots`` bits."""
    return -(-shots // 64)


def pack_bits(outcomes: ArrayLike) -> Words:
    """Pack booleans into words shaped (..., words).

    Args:
        outcomes: Shaped (..., shots).
    """
    packed = np.packbits(np.ascontiguousarray(outcomes), axis=-1, bitorder="little")
    words = np.zeros((*packed.shape[:-1], count_words(8 * packed.shape[-1])), "<u8")
    words.view(np.uint8)[..., : packed.shape[-1]] = packed
    return words


def transpose_samples(samples: AnyArray, width: int) -> Words:
    """Convert the array of a ``BitArray`` to words shaped (rows, width, words).

    Args:
        samples: Big-endian bytes, shaped (rows, shots, bytes).
        width: Number of bits in each sample.
    """
    by_byte = samples.swapaxes(1, 2)[:, ::-1, None].copy()
    words = pack_bits(by_byte & _BIT_MASKS[:width])
    return words.reshape(len(samples), -1, words.shape[-1])[:, :width]


def unpack_bits(bits: Words, shots: int) -> Mask:
    """Unpack words into booleans shaped (..., shots).

    Args:
        bits: Shaped (..., words).
        shots: Number of leading shots to unpack.
    """
    packed = np.ascontiguousarray(bits, "<u8").view(np.uint8)
    return np.unpackbits(packed, axis=-1, count=shots, bitorder="little").view(np.bool_)


def build_shot_mask(shots: ArrayLike, num_words: int) -> Words:
    """Return words, along a new last axis, whose first ``shots`` bits are set.

    Args:
        shots: A shot count, or an array of them.
        num_words: Length of the new axis.
    """
    shots_per_word = np.clip(np.asarray(shots)[..., None] - 64 * np.arange(num_words), 0, 64)
    return ~np.uint64(0) >> (64 - shots_per_word).astype(np.uint64)


def slice_shots(bits: Words, start: int, shots: int) -> Words:
    """Return the words of a contiguous range of shots.

    Args:
        bits: Shaped (..., words).
        start: Index of the first shot.
        shots: Length of the range.
    """
    (first_word, shift), num_words = divmod(start, 64), count_words(shots)
    sliced = bits[..., first_word : first_word + num_words] >> np.uint64(shift)
    carry = bits[..., first_word + 1 : first_word + num_words + 1]
    sliced[..., : carry.shape[-1]] |= carry << np.uint64(64 - shift)
    return sliced & build_shot_mask(shots, num_words)


def compute_parity_means(bits: Words, support: Mask, shots: int | AnyArray) -> Array:
    """Compute the mean outcome of each Pauli, shaped (rows, Paulis).

    Args:
        bits: The outcomes in one basis, shaped (rows, qubits, words).
        support: The qubits that each Pauli acts on, shaped (Paulis, qubits).
        shots: Number of shots in ``bits``: a scalar, or one per row.
    """
    means = np.empty((len(bits), len(support)))
    row_shots = np.maximum(shots, np.ones(len(bits)))
    groups = _group_by_weight(support)
    for rows, (planes,) in _iter_row_blocks(bits):
        num_odd = np.zeros((len(support), planes.shape[-1]))
        for columns, qubits in _iter_pauli_blocks(groups, planes[0].size):
            num_odd[columns] = _count_set_bits(_reduce_planes(np.bitwise_xor, planes, qubits))
        means[rows] = ((row_shots[rows] - 2 * num_odd) / row_shots[rows]).T
    return means


def sum_shadow_outcomes(bits: Words, bases: Words, codes: Codes) -> tuple[Array, Array]:
    """Sum each Pauli's ±1 outcomes over the shots whose basis covers it.

    Args:
        bits: Shaped (rows, qubits, words).
        bases: Masks of the shots measured in X, Y and Z, shaped (rows, 3, qubits, words).
        codes: Pauli codes, shaped (Paulis, qubits).

    Returns:
        The sums and the shot counts, both (rows, Paulis). Both are 0 for the identity.
    """
    sums, counts = np.empty((2, len(bits), len(codes)))
    groups = _group_by_weight(codes > 0)
    for rows, (planes, *basis_planes) in _iter_row_blocks(bits, *bases.transpose(1, 0, 2, 3)):
        masks = np.concatenate(basis_planes)
        num_odd, num_valid = np.zeros((2, len(codes), planes.shape[-1]))
        for columns, qubits in _iter_pauli_blocks(groups, planes[0].size):
            valid = _reduce_planes(np.bitwise_and, masks, _get_mask_indices(codes, columns, qubits))
            num_valid[columns] = _count_set_bits(valid)
            valid &= _reduce_planes(np.bitwise_xor, planes, qubits)
            num_odd[columns] = _count_set_bits(valid)
        sums[rows], counts[rows] = (num_valid - 2 * num_odd).T, num_valid.T
    return sums, counts


def compute_outcome_words(
    bits: Words, codes: Codes, bases: Words | None
) -> tuple[Words, Words | None]:
    """Compute each Pauli's parity in every shot.

    Args:
        bits: Shaped (rows, qubits, words).
        codes: Pauli codes, shaped (Paulis, qubits).
        bases: The basis masks of shadows, shaped (rows, 3, qubits, words), or None.

    Returns:
        The parities (rows, Paulis, words) and, for shadows, masks of the covering shots.
    """
    parities = np.zeros((len(codes), len(bits), bits.shape[-1]), np.uint64)
    valid = np.zeros_like(parities)
    masks = None if bases is None else np.concatenate(bases.transpose(1, 2, 0, 3))
    for columns, qubits in _group_by_weight(codes > 0):
        parities[columns] = _reduce_planes(np.bitwise_xor, bits.swapaxes(0, 1), qubits)
        if masks is not None:
            indices = _get_mask_indices(codes, columns, qubits)
            valid[columns] = _reduce_planes(np.bitwise_and, masks, indices)
    return parities.swapaxes(0, 1), None if masks is None else valid.swapaxes(0, 1)


def _get_mask_indices(codes: Codes, columns: Indices, qubits: Indices) -> Indices:
    """Index the Paulis' factors in basis masks stacked as all X, then all Y, then all Z."""
    return (codes[columns, qubits].astype(np.intp) - 1) * codes.shape[1] + qubits


def _group_by_weight(support: Mask) -> list[tuple[Indices, Indices]]:
    """Return the Pauli indices and their qubits (weight, Paulis) for each nonzero weight."""
    paulis, qubits = np.divmod(support.ravel().nonzero()[0], support.shape[1])
    weights = np.bincount(paulis, minlength=len(support))
    return [
        ((weights == weight).nonzero()[0], qubits[weights[paulis] == weight].reshape(-1, weight).T)
        for weight in sorted(set(weights.tolist()) - {0})
    ]


def _iter_row_blocks(*arrays: Words) -> Iterator[tuple[slice, list[Words]]]:
    """Yield blocks shaped (qubits, words, rows), contiguous along the longer of the last two."""
    num_rows, _, num_words = arrays[0].shape
    block_size = max(1, 2**11 // max(num_words, 1))
    for start in range(0, num_rows, block_size):
        rows = slice(start, start + block_size)
        if num_words > block_size:
            yield rows, [array[rows].transpose(1, 0, 2).copy().swapaxes(1, 2) for array in arrays]
        else:
            yield rows, [array[rows].transpose(1, 2, 0).copy() for array in arrays]


def _iter_pauli_blocks(
    groups: list[tuple[Indices, Indices]], words_per_pauli: int
) -> Iterator[tuple[Indices, Indices]]:
    block_size = max(1, _BLOCK_WORDS // max(words_per_pauli, 1))
    for columns, qubits in groups:
        for start in range(0, len(columns), block_size):
            yield columns[start : start + block_size], qubits[:, start : start + block_size]


def _reduce_planes(operation: np.ufunc, planes: Words, indices: Indices) -> Words:
    words = planes[indices[0]]
    for next_indices in indices[1:]:
        operation(words, planes[next_indices], out=words)
    return words


def _count_set_bits(words: Words) -> AnyArray:
    return np.bitwise_count(words).sum(axis=1, dtype=np.uint32)
