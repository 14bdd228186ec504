"""Hermitian parameters ↔ Pauli coefficients ↔ ``SparsePauliOp`` ↔ matrix."""

from qiskit_learnobs.observables.families import Observables
from qiskit_learnobs.observables.paulis import Paulis

__all__ = ["Observables", "Paulis"]
