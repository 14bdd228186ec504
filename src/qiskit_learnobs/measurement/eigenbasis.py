"""The common eigenbasis of learned observables: one measurement basis, with minimum variance."""

from typing import NamedTuple

import numpy as np

from qiskit_learnobs.arrays import Array, Complex
from qiskit_learnobs.observables import blocks, forms, hermitian
from qiskit_learnobs.observables.paulis import Paulis


class Eigenbasis(NamedTuple):
    """A change of basis that diagonalizes a set of observables.

    Attributes:
        unitaries: The (qubits, matrix) pairs to append to the circuit.
        paulis: The Z strings to measure after them.
        coefficients: The observables over ``paulis``, shaped (outputs, Paulis).
    """

    unitaries: list[tuple[list[int], Complex]]
    paulis: Paulis
    coefficients: Array


def find_eigenbasis(paulis: Paulis, coefficients: Array) -> Eigenbasis | None:
    """Return the common eigenbasis if it factors into one- and two-qubit blocks, else None.

    A two-qubit block costs at most three CNOTs. Larger blocks would add more gate noise than they
    remove shot noise.

    Args:
        paulis: The observables' Paulis, with the identity first.
        coefficients: Shaped (outputs, Paulis).
    """
    support = paulis.codes > 0
    adjacency = support.T.astype(np.float32) @ support > 0
    if adjacency.sum(axis=1).max() > 2:
        return None
    unitaries, codes, terms = [], [paulis.codes[:1]], [coefficients[:, :1]]
    for qubits in sorted({tuple(np.flatnonzero(row).tolist()) for row in adjacency if row.any()}):
        in_block = support[:, qubits].any(axis=1)
        matrices = forms.to_matrices(
            Paulis(paulis.codes[in_block][:, qubits]), coefficients[:, in_block]
        )
        mixture = np.tensordot(np.random.default_rng(0).uniform(1, 2, len(matrices)), matrices, 1)
        eigenvectors = np.linalg.eigh(mixture)[1]
        rotated = eigenvectors.conj().T @ matrices @ eigenvectors
        if not hermitian.is_negligible(rotated * (1 - np.eye(len(eigenvectors))), rotated):
            return None
        block = blocks.diagonal(len(qubits))
        unitaries.append((list(qubits), eigenvectors.conj().T))
        terms.append(block.to_coefficients(rotated.diagonal(0, 1, 2).real)[:, 1:])
        codes.append(np.zeros((len(eigenvectors) - 1, paulis.num_qubits), dtype=np.uint8))
        codes[-1][:, qubits] = block.codes[1:]
    return Eigenbasis(unitaries, Paulis(np.vstack(codes)), np.hstack(terms))
