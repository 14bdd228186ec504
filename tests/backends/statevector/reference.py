"""Random programs, and reference expectation values from Qiskit's Statevector."""

import numpy as np
from qiskit import QuantumCircuit
from qiskit.quantum_info import Statevector, random_clifford, random_unitary

from qiskit_learnobs.backends.base import JobRequest
from qiskit_learnobs.backends.statevector import StatevectorBackend
from qiskit_learnobs.circuits.program import Gate, Program
from qiskit_learnobs.observables import Paulis

HADAMARD = np.array([[1, 1], [1, -1]], complex) / np.sqrt(2)


def compile_program(program):
    return StatevectorBackend().compile_program(program)


def run_pubs(compiled, pubs, shots, seed):
    job_request = JobRequest([(compiled, pub) for pub in pubs], shots, seed)
    return [result.values for result in StatevectorBackend().run(job_request)]


def generate_unitary(rng, real):
    seed, angle = int(rng.integers(2**31)), rng.normal()
    reflection = np.array([[np.cos(angle), np.sin(angle)], [np.sin(angle), -np.cos(angle)]])
    choices = [HADAMARD, reflection, reflection[::-1], [[0, 1], [1, 0]]]
    if not real:
        phase = np.diag([1, np.exp(1j * angle)])
        choices += [random_unitary(2, seed).data, random_clifford(1, seed).to_matrix()]
        choices += [phase, phase[::-1]]
    return np.array(choices[rng.integers(len(choices))], complex)


def generate_program(rng, num_qubits, depth, *, real=False, entangling_probability=0.35):
    """Generate a random program whose last slot is unused."""
    gates, num_slots = [], 0
    for _ in range(depth):
        targets = tuple(rng.permutation(num_qubits)[:2].tolist())
        if num_qubits > 1 and rng.random() < entangling_probability:
            gates.append(Gate(str(rng.choice(["cx", "cz"])), targets))
        elif rng.random() < 0.3:
            gates.append(Gate("u", targets[:1], matrix=generate_unitary(rng, real)))
        else:
            gates.append(
                Gate("ry" if real else str(rng.choice(["rx", "ry", "rz"])), targets[:1], num_slots)
            )
            num_slots += 1
    return Program(num_qubits, tuple(gates), num_slots + 1)


def build_brickwork(num_qubits, num_layers):
    """Build an RY layer, then ``num_layers`` layers of even CNOTs, odd CNOTs and RY."""
    gates = [Gate("ry", (q,), q) for q in range(num_qubits)]
    for layer in range(1, num_layers + 1):
        gates += [
            Gate("cx", (q, q + 1)) for parity in (0, 1) for q in range(parity, num_qubits - 1, 2)
        ]
        gates += [Gate("ry", (q,), layer * num_qubits + q) for q in range(num_qubits)]
    return Program(num_qubits, tuple(gates), (num_layers + 1) * num_qubits)


def generate_paulis(rng, num_qubits, num_paulis, *, same_basis=False):
    codes = rng.integers(1, 4, size=(1 if same_basis else num_paulis, num_qubits))
    support = rng.random((num_paulis, num_qubits)) < rng.random((num_paulis, 1))
    support[np.arange(num_paulis), rng.integers(num_qubits, size=num_paulis)] = True
    return Paulis(codes * support)


def compute_reference(program, paulis, angles):
    values = []
    for row in angles:
        circuit = QuantumCircuit(program.num_qubits)
        for gate in program.gates:
            if gate.name == "u":
                circuit.unitary(gate.matrix, gate.qubits)
            else:
                getattr(circuit, gate.name)(
                    *([row[gate.slot]] if gate.slot >= 0 else []), *gate.qubits
                )
        state = Statevector(circuit)
        values.append([state.expectation_value(pauli).real for pauli in paulis.to_list()])
    return np.array(values)
