"""Validation and packing of user-supplied counts, ``BitArray``s and classical shadows."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qiskit.primitives import BitArray

from qiskit_learnobs.arrays import AnyArray, Indices
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.limits import MAX_MEASUREMENT_BYTES, MAX_QUBITS, MAX_SHOTS
from qiskit_learnobs.measurement.packed_bits import (
    Words,
    build_shot_mask,
    count_words,
    pack_bits,
    transpose_samples,
)
from qiskit_learnobs.observables.paulis import Paulis

_INTEGER_TYPES = (int, np.integer)
_BLOCK_BYTES = 2**17


def pack_counts(counts: Any, bases: Paulis) -> tuple[Words, Indices]:
    """Validate and pack a Sampler's results.

    Args:
        counts: ``counts[row][basis]`` is a dict of counts or a ``BitArray``.
        bases: The measurement bases.

    Returns:
        The bits (rows, bases, qubits, words) and the shot counts (rows, bases).
    """
    is_batched = isinstance(counts, BitArray) and counts.ndim and counts.array.size
    if is_batched and (counts.shape[1:] or (1,)) == (len(bases),):
        return _pack_bit_array(counts, bases)
    results = _split_results(counts, len(bases))
    shots = np.array(
        [[_count_shots(item, i, j) for j, item in enumerate(row)] for i, row in enumerate(results)]
    )
    bits = _allocate_words((*shots.shape, bases.num_qubits, count_words(int(shots.max()))))
    for basis, label in enumerate(bases.labels()):
        measured = np.flatnonzero(bases.codes[basis])
        batches: dict[tuple[int, int], dict[int, AnyArray]] = {}
        for row, result in enumerate(row_results[basis] for row_results in results):
            width, outcomes = _expand_outcomes(f"counts[{row}][{basis}]", result, label)
            batches.setdefault((width, len(outcomes)), {})[row] = outcomes
            batch_bytes = len(batches[width, len(outcomes)]) * outcomes.size
            if batch_bytes > _BLOCK_BYTES or row == len(results) - 1:
                for (width, _), batch in batches.items():
                    rows, outcomes = np.array(list(batch)), np.array(list(batch.values()))
                    _write_outcomes(bits[:, basis], rows, outcomes, width, measured)
                batches.clear()
    return bits, shots


def _pack_bit_array(array: BitArray, bases: Paulis) -> tuple[Words, Indices]:
    """Pack one ``BitArray`` that holds all rows and bases."""
    outcomes = array.array.reshape(array.shape[0], len(bases), *array.array.shape[-2:])
    bits = _allocate_words((*outcomes.shape[:2], bases.num_qubits, count_words(array.num_shots)))
    block_size = max(1, _BLOCK_BYTES // max(outcomes[0, 0].size, 1))
    for basis, label in enumerate(bases.labels()):
        measured = np.flatnonzero(bases.codes[basis])
        _check_width(f"counts[0][{basis}]", array.num_bits, label)
        for start in range(0, len(outcomes), block_size):
            rows = np.arange(start, min(start + block_size, len(outcomes)))
            _write_outcomes(bits[:, basis], rows, outcomes[rows, basis], array.num_bits, measured)
    return bits, np.full(outcomes.shape[:2], array.num_shots)


def pack_shadows(bits: ArrayLike, bases: ArrayLike) -> tuple[Words, Words, int]:
    """Validate and pack classical shadows.

    Args:
        bits: Outcomes 0 or 1, shaped (rows, shots, qubits).
        bases: 0, 1 or 2 for X, Y or Z, in the same shape.

    Returns:
        The bits (rows, 1, qubits, words), the basis masks (rows, 3, qubits, words), and the
        shots per row.
    """
    outcomes, codes = _as_shadow_array("bits", bits), _as_shadow_array("bases", bases)
    if outcomes.shape != codes.shape:
        raise ValueError(
            f"bits and bases must have the same shape; got {outcomes.shape} and {codes.shape}."
        )
    num_rows, shots, num_qubits = outcomes.shape
    check_count("The number of qubits, bits.shape[-1],", num_qubits, 1, MAX_QUBITS)
    planes = _allocate_words((num_rows, 4, num_qubits, count_words(shots)))
    block_size = max(1, _BLOCK_BYTES // (shots * num_qubits))
    for start in range(0, num_rows, block_size):
        rows = slice(start, start + block_size)
        combined = _as_uint8("bases", codes[rows], 2, "0, 1 or 2, for X, Y and Z") * np.uint8(2)
        combined += _as_uint8("bits", outcomes[rows], 1, "0 or 1, for the outcomes +1 and -1")
        combined = combined.transpose(0, 2, 1).copy()
        for plane, bit in (0, 1), (2, 2), (3, 4):
            planes[rows, plane] = pack_bits(combined & bit)
    planes[:, 1] = build_shot_mask(shots, planes.shape[-1]) & ~(planes[:, 2] | planes[:, 3])
    return planes[:, :1], planes[:, 1:], shots


def _allocate_words(shape: tuple[int, ...]) -> Words:
    num_bytes = 8 * math.prod(shape)
    if num_bytes > MAX_MEASUREMENT_BYTES:
        raise ValueError(
            f"Measurements are limited to {MAX_MEASUREMENT_BYTES // 2**30} GiB; these shots need "
            f"{num_bytes / 2**30:,.1f} GiB. Use fewer rows, or from_expectations."
        )
    return np.zeros(shape, np.uint64)


def _split_results(counts: Any, num_bases: int) -> list[Sequence[Any]]:
    """Return ``counts`` as nested lists, with one result per row and basis."""
    rows = _as_list(counts)
    if not rows:
        raise ValueError(
            "counts must be a list of at least one row, with a dict or a BitArray per measurement "
            f"basis; got {'no rows' if rows == [] else type(counts).__name__}."
        )
    results = [[row] if (items := _as_list(row)) is None else items for row in rows]
    for index, row in enumerate(results):
        if len(row) != num_bases:
            raise ValueError(
                f"counts[{index}] must have len(settings)={num_bases} entries; got {len(row)}. "
                "The index order is counts[row][basis]."
            )
    return list(results)


def _as_list(value: Any) -> list[Any] | None:
    """Return the items of a sequence or a batched ``BitArray``, or None for any other value."""
    if isinstance(value, BitArray):
        return [BitArray(part, value.num_bits) for part in value.array] if value.ndim else None
    return None if isinstance(value, Mapping | str) or not np.iterable(value) else list(value)


def _count_shots(result: Any, row: int, basis: int) -> int:
    name = f"counts[{row}][{basis}]"
    if isinstance(result, BitArray):
        if result.size != 1:
            raise ValueError(f"{name} must hold one circuit; got a BitArray shaped {result.shape}.")
        total = result.num_shots
    elif isinstance(result, Mapping):
        for key, count in result.items():
            is_integer = isinstance(count, _INTEGER_TYPES) or (
                isinstance(count, float) and count.is_integer()
            )
            if not is_integer or count < 0:
                raise ValueError(
                    f"{name}[{key!r}] must be an integer >= 0; got {count!r}. For probabilities "
                    "or mitigated values, use from_expectations."
                )
        total = sum(map(int, result.values()))
    else:
        raise ValueError(f"{name} must be a dict or a BitArray; got {type(result).__name__}.")
    return check_count(f"The number of shots in {name}", total, 1, MAX_SHOTS)


def _expand_outcomes(name: str, result: Any, label: str) -> tuple[int, AnyArray]:
    """Return the number of bits, and the outcomes (shots, bytes) in ``BitArray``'s layout."""
    if isinstance(result, BitArray):
        _check_width(name, result.num_bits, label)
        return result.num_bits, result.array.reshape(result.num_shots, -1)
    keys = [_parse_bitstring(name, key, len(label)) for key in result]
    width = len(keys[0])
    for key_width in set(map(len, keys)):
        _check_width(name, key_width, label)
        if key_width != width:
            raise ValueError(f"{name} has outcomes of both {width} and {key_width} bits.")
    # Counts have no shot order, so shuffle them. The seed includes `name`: a change to its format
    # changes the order, and with it `Measurements.digest`.
    bitstrings, counts = zip(
        *sorted(zip(keys, map(int, result.values()), strict=True)), strict=True
    )
    num_bytes = -(-width // 8)
    content = b"".join(int(key, 2).to_bytes(num_bytes) for key in bitstrings)
    outcomes = np.repeat(np.frombuffer(content, f"V{num_bytes}"), counts)
    np.random.default_rng(zlib.crc32(content + repr((name, counts)).encode())).shuffle(outcomes)
    return width, outcomes.view(np.uint8).reshape(-1, num_bytes)


def _parse_bitstring(name: str, key: Any, num_qubits: int) -> str:
    if isinstance(key, str) and key.startswith("0x") and not key[2:].strip("0123456789abcdef"):
        key = int(key[2:], 16)
    text = format(key, f"0{num_qubits}b") if isinstance(key, _INTEGER_TYPES) else key
    if not isinstance(text, str) or text.strip("01 "):
        raise ValueError(f"The keys of {name} must be strings of 0s and 1s; got {key!r}.")
    return text.replace(" ", "")


def _check_width(name: str, width: int, label: str) -> None:
    if width not in (len(label), len(label) - label.count("I")) or not width:
        raise ValueError(
            f"{name} has outcomes of the wrong width: {width} bits, but its measurement basis "
            f"{label!r} has {len(label)} qubits."
        )


def _write_outcomes(
    bits: Words, rows: Indices, outcomes: AnyArray, width: int, measured: Indices
) -> None:
    """Pack ``outcomes`` (rows, shots, bytes) of ``width`` bits into the ``bits`` of one basis."""
    planes = transpose_samples(outcomes, width)
    sources = measured if width == bits.shape[1] else slice(width)
    bits[rows[:, None], measured, : planes.shape[-1]] = planes[:, sources]


def _as_shadow_array(name: str, value: ArrayLike) -> AnyArray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} is ragged: all rows must have equal shots and qubits.") from None
    if array.ndim != 3 or not array.size:
        raise ValueError(f"{name} must be shaped (rows, shots, qubits); got {array.shape}.")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold integers; got dtype {array.dtype}.")
    return array


def _as_uint8(name: str, array: AnyArray, maximum: int, description: str) -> AnyArray:
    in_range = array.max() <= maximum and (array.dtype.kind in "bu" or array.min() >= 0)
    if not in_range or (array.dtype.kind == "f" and (array % 1).any()):
        invalid = array[~np.isin(array, range(maximum + 1))][0]
        raise ValueError(f"{name} must be {description}; got {invalid}.")
    return array.astype(np.uint8, copy=False)
