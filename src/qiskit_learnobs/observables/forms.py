"""Coefficients over a list of Paulis, as ``SparsePauliOp``s, matrices and spectra."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from qiskit.quantum_info import Pauli, SparsePauliOp

from qiskit_learnobs.arrays import AnyArray, Array, Complex, Indices, Mask
from qiskit_learnobs.limits import MAX_COEFFICIENTS, MAX_MATRIX_QUBITS
from qiskit_learnobs.observables import hermitian
from qiskit_learnobs.observables.paulis import Paulis, distinct


def to_operators(paulis: Paulis, coefficients: Array, used: Mask) -> list[SparsePauliOp]:
    """One operator a row, with its ``used`` terms and any others that are not zero."""
    listed = paulis.to_list()
    kept = used | (coefficients != 0)
    return [
        SparsePauliOp(listed[keep], row[keep]) for row, keep in zip(coefficients, kept, strict=True)
    ]


def from_operators(paulis: Paulis, operators: Sequence[SparsePauliOp], family: str) -> Array:
    rows = []
    for operator in operators:
        if operator.num_qubits != paulis.num_qubits:
            raise ValueError(f"{family} cannot hold an operator on {operator.num_qubits} qubits.")
        known, places = distinct(
            np.vstack([paulis.codes, Paulis.from_labels(operator.paulis.to_labels()).codes])
        )
        summed = np.zeros(len(known), dtype=complex)
        np.add.at(summed, places[len(paulis) :], operator.coeffs)
        _check_hermitian(summed.imag, summed)
        check_in_family(summed[len(paulis) :], summed, family)
        rows.append(summed[: len(paulis)].real)
    return np.array(rows)


def terms_of(operators: Sequence[object]) -> tuple[Paulis, Array]:
    """The Paulis that some Hermitian operators hold, and each one's coefficients over them."""
    if not operators:
        raise ValueError("At least one operator is needed, got none.")
    listed = []
    for operator in operators:
        if not isinstance(operator, SparsePauliOp | Pauli | str):
            raise ValueError(
                "An operator must be a SparsePauliOp, a Pauli or a label, got "
                f"{type(operator).__name__}. For a matrix, use SparsePauliOp.from_operator."
            )
        if isinstance(operator, str):
            Paulis.from_labels([operator])
        listed.append(SparsePauliOp(operator))
        if listed[-1].parameters:
            raise ValueError("A fixed operator's coefficients must be numbers, got parameters.")
    labels = dict.fromkeys(label for operator in listed for label in operator.paulis.to_labels())
    paulis = Paulis.from_labels(labels)
    return paulis, from_operators(paulis, listed, "The family")


def to_matrices(paulis: Paulis, coefficients: Array) -> Complex:
    places = _matrix_places(paulis)
    dense = np.zeros((len(coefficients), 4**paulis.num_qubits))
    dense[:, places] = coefficients
    return hermitian.coefficients_to_matrix(dense)


def from_matrices(paulis: Paulis, matrices: ArrayLike, count: int, family: str) -> Array:
    places = _matrix_places(paulis)
    array = np.array(matrices, dtype=complex, ndmin=3)
    shape = (count, 2**paulis.num_qubits, 2**paulis.num_qubits)
    if array.shape != shape:
        raise ValueError(f"Matrices must be shaped {shape} for {family}, got {array.shape}.")
    _check_hermitian(array - array.conj().swapaxes(1, 2), array)
    dense = hermitian.matrix_to_coefficients(array)
    check_in_family(np.delete(dense, places, axis=1), dense, family)
    return dense[:, places]


def eigenvalues(paulis: Paulis, coefficients: Array) -> Array:
    """All eigenvalues of each row's operator, in no particular order."""
    if not (paulis.share_one_basis and spectrum_is_cheap(paulis, len(coefficients))):
        return np.linalg.eigvalsh(to_matrices(paulis, coefficients)).astype(float)
    dense = np.zeros((len(coefficients), 2**paulis.num_qubits))
    dense[:, (paulis.codes > 0) @ 2 ** np.arange(paulis.num_qubits)] = coefficients
    return hermitian.walsh_hadamard(dense)


def spectrum_is_cheap(paulis: Paulis, count: int) -> bool:
    if paulis.share_one_basis:
        return count * 2**paulis.num_qubits <= MAX_COEFFICIENTS
    return paulis.num_qubits <= 8


def check_in_family(outside: AnyArray, whole: AnyArray, family: str) -> None:
    if not hermitian.is_negligible(outside, whole):
        raise ValueError(
            f"The observable has a Pauli term of size {np.abs(outside).max():.3g} that {family} "
            "cannot hold. Use a wider family."
        )


def _check_hermitian(residue: AnyArray, whole: AnyArray) -> None:
    if not np.isfinite(whole).all():
        raise ValueError("An observable must be finite, but holds NaN or infinity.")
    if not hermitian.is_negligible(residue, whole):
        raise ValueError(
            f"An observable must be Hermitian, but this one is off by {np.abs(residue).max():.3g}."
        )


def _matrix_places(paulis: Paulis) -> Indices:
    if paulis.num_qubits > MAX_MATRIX_QUBITS:
        raise ValueError(
            f"A matrix on {paulis.num_qubits} qubits is past the limit of {MAX_MATRIX_QUBITS}. "
            "Use to_operators."
        )
    return paulis.codes @ 4 ** np.arange(paulis.num_qubits)
