"""Synthesis of time-evolution gates, where Qiskit has none or only an approximate one."""

from itertools import pairwise
from typing import Any

import numpy as np
from qiskit.circuit import QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate
from qiskit.quantum_info import PauliList, SparsePauliOp
from qiskit.synthesis import LieTrotter
from scipy.linalg import hadamard

from qiskit_learnobs.arrays import Complex
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.limits import MAX_EVOLVED_QUBITS


def synthesize_evolution(hamiltonian: Complex, time: Any) -> QuantumCircuit:
    """Build ``exp(-i·time·hamiltonian)`` exactly, as commuting Z strings in the eigenbasis."""
    width = len(hamiltonian).bit_length() - 1
    check_count("The qubits of a HamiltonianGate with a parameter", width, most=MAX_EVOLVED_QUBITS)
    eigenvalues, eigenvectors = np.linalg.eigh(hamiltonian)
    circuit = QuantumCircuit(width)
    circuit.unitary(eigenvectors.conj().T, circuit.qubits)
    for mask, coefficient in enumerate(hadamard(len(eigenvalues)) @ eigenvalues / len(eigenvalues)):
        if qubits := [qubit for qubit in range(width) if mask >> qubit & 1]:
            pairs = list(pairwise(qubits))
            for pair in pairs:
                circuit.cx(*pair)
            circuit.rz(2 * float(coefficient) * time, qubits[-1])
            for pair in reversed(pairs):
                circuit.cx(*pair)
    circuit.unitary(eigenvectors, circuit.qubits)
    return circuit


def synthesize_pauli_evolution(gate: PauliEvolutionGate) -> QuantumCircuit:
    """Return the gate's own definition if its synthesis was chosen or is exact.

    Qiskit's default synthesis is one Trotter step, although the gate's matrix is the exact
    evolution. On up to two qubits the exact evolution is as short, and is used.

    Raises:
        ValueError: If non-commuting terms act on more qubits and the synthesis is the default.
    """
    operators = gate.operator if isinstance(gate.operator, list) else [gate.operator]
    terms = SparsePauliOp.sum(
        [
            op if isinstance(op, SparsePauliOp) else SparsePauliOp.from_sparse_observable(op)
            for op in operators
        ]
    )
    x, z = terms.paulis.x.astype(np.float32), terms.paulis.z.astype(np.float32)
    is_default = isinstance(gate.synthesis, LieTrotter) and gate.synthesis.reps == 1
    if not is_default or not ((x @ z.T + z @ x.T) % 2).any():
        return gate.definition
    support = np.flatnonzero((x + z).any(axis=0)).tolist()
    if len(support) > 2:
        raise ValueError(
            f"The circuit's PauliEvolutionGate has non-commuting terms on {len(support)} qubits, "
            "so the exact evolution differs from Qiskit's default of one Trotter step. Choose: "
            "synthesis=MatrixExponential() for the exact evolution, "
            "synthesis=SuzukiTrotter(reps=...) or LieTrotter(reps=2 or more) for several steps, or "
            "the gate's definition for one step."
        )
    paulis = PauliList.from_symplectic(z[:, support] > 0, x[:, support] > 0)
    exact = synthesize_evolution(SparsePauliOp(paulis, terms.coeffs).to_matrix(), gate.time)
    return QuantumCircuit(gate.num_qubits).compose(exact, support)
