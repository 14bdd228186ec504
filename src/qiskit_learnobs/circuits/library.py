"""Predefined circuits, with inputs in the vector "x" and weights in "theta"."""

from qiskit.circuit import ParameterVector, QuantumCircuit

from qiskit_learnobs.errors import check_count
from qiskit_learnobs.limits import MAX_GATES, MAX_QUBITS


def layered_circuit(
    num_qubits: int = 4, num_layers: int = 2, num_features: int | None = None
) -> QuantumCircuit:
    """Build the paper's circuit: H and RY(x) on each qubit, then layers of CNOTs and RY(theta).

    A layer has CNOTs on (0,1), (2,3), ..., then on (1,2), (3,4), ..., then an RY on each qubit.

    Args:
        num_qubits: Number of qubits.
        num_layers: Number of layers, each with ``num_qubits`` weights.
        num_features: Number of inputs, at most ``num_qubits``, which is the default. Qubit q
            encodes ``x[q % num_features]``.
    """
    n = check_count("num_qubits", num_qubits, 1, MAX_QUBITS)
    layers = check_count("num_layers", num_layers, 0, MAX_GATES // (2 * n) - 1)
    num_inputs = check_count("num_features", n if num_features is None else num_features)
    if num_inputs > n:
        raise ValueError(f"num_features must be at most num_qubits={n}; got {num_inputs}.")
    x, theta = ParameterVector("x", num_inputs), ParameterVector("theta", layers * n)
    circuit = QuantumCircuit(n, name="layered")
    for qubit in range(n):
        circuit.h(qubit)
        circuit.ry(x[qubit % num_inputs], qubit)
    for layer in range(layers):
        for control in [*range(0, n - 1, 2), *range(1, n - 1, 2)]:
            circuit.cx(control, control + 1)
        for qubit in range(n):
            circuit.ry(theta[layer * n + qubit], qubit)
    return circuit
