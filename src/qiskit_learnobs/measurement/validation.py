"""Consistency checks for the arrays of `Measurements`."""

import numpy as np
from numpy.typing import ArrayLike

from qiskit_learnobs.arrays import Array, Indices, real_array
from qiskit_learnobs.limits import MAX_SHOTS
from qiskit_learnobs.measurement.packed_bits import Words, build_shot_mask, count_words
from qiskit_learnobs.observables.paulis import Paulis, distinct


def as_shot_counts(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Indices:
    """Validate shot counts and broadcast them.

    Args:
        name: The parameter name for error messages.
        value: Integers from 0 to `MAX_SHOTS`.
        shape: The shape of the result.
    """
    counts = real_array(name, value)
    if len(invalid := counts[(counts < 0) | (counts > MAX_SHOTS) | (counts % 1 != 0)]):
        raise ValueError(f"{name} must be integers from 0 to {MAX_SHOTS:,}; got {invalid[0]:g}.")
    try:
        return np.broadcast_to(counts.astype(np.intp), shape)
    except ValueError:
        raise ValueError(f"{name} must broadcast to shape {shape}; got {counts.shape}.") from None


def check_arrays(
    paulis: Paulis, shots: Indices, bits: Words | None, bases: Words | None, values: Array | None
) -> None:
    """Raise ``ValueError`` unless the fields of a `Measurements` are consistent.

    Args:
        paulis: The measurement bases, or the Paulis of ``values``.
        shots: Shot counts, shaped (rows, len(paulis)).
        bits: Packed outcomes, or None.
        bases: The basis masks of shadows, or None.
        values: Expectation values, or None.
    """
    if shots.ndim != 2 or shots.shape[1] != len(paulis):
        raise ValueError(
            f"samples must be shaped (rows, {len(paulis)}), with one column per measurement basis "
            f"or Pauli; got {shots.shape}."
        )
    as_shot_counts("samples", shots, shots.shape)
    if values is not None and bits is None and bases is None:
        _check_values(paulis, shots, values)
    elif bits is not None and values is None:
        _check_bits(paulis, shots, bits, bases)
    else:
        raise ValueError("Measurements must have either bits or values, and bases require bits.")


def _check_values(paulis: Paulis, shots: Indices, values: Array) -> None:
    if real_array("values", values).shape != shots.shape:
        raise ValueError(f"values must be shaped {shots.shape}; got {values.shape}.")
    indices = distinct(paulis.codes)[1]
    if len(duplicates := np.flatnonzero(indices != np.arange(len(indices)))):
        raise ValueError(
            f"paulis lists {paulis[duplicates].labels()[0]} twice. Average its columns, or assign "
            "separate qubits to each circuit."
        )


def _check_bits(paulis: Paulis, shots: Indices, bits: Words, bases: Words | None) -> None:
    shape, max_shots = (*shots.shape, paulis.num_qubits), int(shots.max(initial=0))
    if bits.shape[:-1] != shape or 64 * bits.shape[-1] < max_shots:
        raise ValueError(
            f"bits must be shaped {(*shape, count_words(max_shots))}, as (rows, bases, qubits, "
            f"words) for up to {max_shots:,} shots; got {bits.shape}."
        )
    shot_mask = build_shot_mask(shots, bits.shape[-1])
    if (np.bitwise_or.reduce(bits, axis=2) & ~shot_mask).any():
        raise ValueError("bits must be 0 beyond the last shot that samples counts.")
    if bases is not None:
        expected_shape = (len(shots), 3, *bits.shape[2:])
        if len(paulis) != 1 or bases.shape != expected_shape:
            raise ValueError(
                f"Shadows require len(paulis)=1 and bases shaped {expected_shape}; "
                f"got {len(paulis)} and {bases.shape}."
            )
        x, y, z = bases.transpose(1, 0, 2, 3)
        if ((x ^ y ^ z) & ~(x & y) != shot_mask).any() or ((x | y | z) != shot_mask).any():
            raise ValueError("bases must select exactly one of X, Y and Z per qubit and shot.")
