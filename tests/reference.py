"""Slow, plain computations to compare with, and random circuits to try them on."""

import numpy as np
from qiskit.circuit import Gate, ParameterVector, QuantumCircuit
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.quantum_info import SparsePauliOp, Statevector

from qiskit_learnobs import Observables

GATES = [gate for gate in get_standard_gate_name_mapping().values() if isinstance(gate, Gate)]
REAL_GATES = [
    gate for gate in GATES if gate.name in ("h", "x", "z", "ry", "cx", "cz", "cry", "swap")
]


def random_circuit(seed, num_qubits=4, num_gates=12, gates=GATES):
    """Two inputs "x" and three weights "w", shared between gates and inside expressions."""
    rng = np.random.default_rng(seed)
    x, w = ParameterVector("x", 2), ParameterVector("w", 3)
    angles = [*x, *w, 0.7, 2 * w[0] * x[0] + w[1], (np.pi - x[0]) * (np.pi - x[1]), w[2].sin() / 2]
    circuit = QuantumCircuit(num_qubits)
    for place, parameter in enumerate([*x, *w]):
        circuit.ry(parameter, place % num_qubits)
    fitting = [gate for gate in gates if gate.num_qubits <= num_qubits]
    for _ in range(num_gates):
        gate = fitting[rng.integers(len(fitting))]
        params = [angles[rng.integers(len(angles))] for _ in gate.params]
        qubits = rng.permutation(num_qubits)[: gate.num_qubits].tolist()
        circuit.append(gate.base_class(*params), qubits)
    return circuit


def random_states(seed, num_qubits, count, kind, real=False):
    """ "vectors", "circuits" of two shapes, or both "mixed"."""
    rng, rows = np.random.default_rng(seed), []
    for row in range(count):
        if kind == "vectors" or (kind == "mixed" and row % 3 == 1):
            vector = rng.normal(size=(2**num_qubits, 2)) @ [1, 0 if real else 1j]
            rows.append(Statevector(vector / np.linalg.norm(vector)))
        else:
            shape = random_circuit(seed + row % 2, num_qubits, 6, REAL_GATES if real else GATES)
            rows.append(shape.assign_parameters(rng.normal(size=shape.num_parameters)))
    return rows


def families(num_qubits, num_outputs=2):
    labels = ["Z" * num_qubits, "I" * (num_qubits - 1) + "X", "Y" + "I" * (num_qubits - 2) + "Y"]
    return [
        Observables.local(num_qubits, num_outputs),
        Observables.local(num_qubits, num_outputs, 2),
        Observables.full(num_qubits, num_outputs),
        Observables.diagonal(num_qubits, num_outputs, 2),
        Observables.pairs(num_qubits, num_outputs),
        Observables.fixed_z(num_qubits, num_outputs),
        Observables.from_paulis(labels, num_outputs),
        Observables.blocks(num_qubits, [(num_qubits - 1, 0), (0,)], num_outputs),
        Observables.chain(num_qubits, num_outputs, locality=2, period=2),
        Observables.fixed([SparsePauliOp(labels, [1, k, -0.5]) for k in range(num_outputs)]),
    ]


def states(qnn, X, w, circuit=None):
    circuit = qnn.circuit if circuit is None else circuit
    bindings = [dict(zip(qnn.inputs + qnn.weights, [*row, *w], strict=True)) for row in X]
    return [Statevector(circuit.assign_parameters(each, strict=False)) for each in bindings]


def outputs(qnn, X, w, b):
    operators = qnn.observables.to_operators(b)
    return np.array(
        [[psi.expectation_value(op).real for op in operators] for psi in states(qnn, X, w)]
    )


def finite_differences(function, point, step=1e-5):
    point = np.asarray(point, dtype=float)
    nudges = step * np.eye(point.size).reshape(point.size, *point.shape)
    slopes = [(function(point + nudge) - function(point - nudge)) / (2 * step) for nudge in nudges]
    return np.reshape(slopes, point.shape)


def estimate_values(estimator, *pub):
    return estimator.run([pub]).result()[0].data.evs
