"""A default fit on 100-qubit rows of two circuit shapes, under device noise."""

import numpy as np
import pytest
from qiskit import QuantumCircuit

from qiskit_learnobs import QNNClassifier

NUM_QUBITS = 100


def build_state(is_cluster, rng):
    """Return a cluster or a product state, followed by random XX and X rotations."""
    circuit = QuantumCircuit(NUM_QUBITS)
    circuit.h(range(NUM_QUBITS))
    if is_cluster:
        for start in (0, 1):
            circuit.cz(range(start, NUM_QUBITS - 1, 2), range(start + 1, NUM_QUBITS, 2))
    for qubit in range(0, NUM_QUBITS, 2):
        circuit.rxx(rng.uniform(-0.6, 0.6), qubit, qubit + 1)
    for qubit in range(NUM_QUBITS):
        circuit.rx(rng.uniform(-0.6, 0.6), qubit)
    return circuit


@pytest.mark.parametrize("first_label", [0, 1], ids=["product_first", "cluster_first"])
def test_fit_on_both_shapes_predicts_either_shape(first_label):
    rng = np.random.default_rng(0)
    labels = [first_label, 1 - first_label] * 3
    # The shot count limits the run time; the model is the default one.
    model = QNNClassifier(backend="statevector_noisy", shots=16, random_state=0)

    model.fit([build_state(label, rng) for label in labels], labels)

    assert model.usage_.jobs == 1
    for test_labels in ([0], [1], [1, 0]):
        states = [build_state(label, rng) for label in test_labels]
        assert model.predict(states).tolist() == test_labels
