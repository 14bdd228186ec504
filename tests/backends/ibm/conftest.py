import numpy as np
import pytest

from qiskit_learnobs import QNN, Observables, QNNClassifier, layered_circuit


@pytest.fixture
def ibm(lagos):
    return lagos


@pytest.fixture
def dataset():
    return np.random.default_rng(0).normal(size=(8, 2)), np.arange(8) % 2


@pytest.fixture
def make_classifier():
    """Return a factory of classifiers that take two jobs per epoch to fit ``dataset``."""
    architecture = {"num_qubits": 2, "num_layers": 1, "observable": "diagonal", "batch_size": 4}
    defaults = {"solver": "gradient", "max_epochs": 1, "shots": 32, "random_state": 0}
    return lambda backend="ibm", **overrides: QNNClassifier(
        "layered", backend=backend, **architecture | defaults | overrides
    )


@pytest.fixture
def run_forward():
    """Return a function that submits one job from a new QNN and returns that QNN."""

    def run_forward(backend="ibm", rows=2, shots=32, **options):
        qnn = QNN(
            layered_circuit(2, 1, 2),
            Observables.fixed_z(2, 2),
            backend=backend,
            shots=shots,
            **options,
        )
        qnn.forward(np.ones((rows, 2)), np.ones(2))
        return qnn

    return run_forward
