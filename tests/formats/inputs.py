"""The data and estimator arguments that write_fixtures.py and the tests share.

The fixtures hold hashes of these values, so none of them may change.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from qiskit import QuantumCircuit
from qiskit.quantum_info import Statevector

from qiskit_learnobs import QNNClassifier, layered_circuit

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = FIXTURES / "model-format-2-variants"
MEASUREMENTS = FIXTURES / "measurements-format-1-variants"
STORES = FIXTURES / "store-format-2-ibm"
STUDIES = FIXTURES / "study-format-1-variants"
REPRODUCE = FIXTURES / "paper-format-1-study"

# Rounding makes the bytes independent of the platform's sine.
X = np.round(1.5 * np.sin(np.arange(1, 49) ** 2), 2).reshape(24, 2)
LABELS = (X[:, 0] + 0.5 * X[:, 1] > 0).astype(int)
TARGETS = np.round(10 + 3 * X[:, 0] - X[:, 1] ** 2, 2)
TEST_X = np.array([[-1.2, 0.4], [0.3, -0.9], [0.8, 1.1], [-0.1, -0.2]])

# None of these states `shots`, so the release chose them under `max_qpu_seconds`.
_GRADIENT_ARGUMENTS = {
    "circuit": layered_circuit(3, 1, num_features=2),
    "observable": "diagonal",
    "solver": "gradient",
    "batch_size": 6,
    "max_epochs": 1,
    "random_state": 0,
}
_FIT_ARGUMENTS = {
    "submitted-fit": {},
    "interrupted-fit": _GRADIENT_ARGUMENTS,
    "killed-fit": _GRADIENT_ARGUMENTS | {"random_state": None},
    "session-fit": _GRADIENT_ARGUMENTS | {"backend": "ibm_session", "max_qpu_seconds": 300},
}

_MOONS_OPTIONS = "--repeats 1 --noise 0.2 --train-rows 20 --test-rows 20"
REPRODUCE_COMMANDS = {
    "statevector": f"reproduce moons {_MOONS_OPTIONS} --epochs 2",
    "aer-noisy": f"reproduce moons {_MOONS_OPTIONS} --epochs 1 --variants separate "
    "--backend aer_noisy --shots 10",
}


def build_ibm_classifier(store_name, **overrides):
    """The unfitted estimator whose call left the store ``store_name``."""
    defaults = {"backend": "ibm", "max_qpu_seconds": 60}
    return QNNClassifier(**defaults | _FIT_ARGUMENTS[store_name] | overrides)


def build_circuits(angles, qubit_count=2):
    """One entangled state for each row of ``angles``, which has two columns."""
    circuits = []
    for ry_angle, rx_angle in angles:
        circuit = QuantumCircuit(qubit_count)
        circuit.ry(ry_angle + 1, 0)
        circuit.cx(range(qubit_count - 1), range(1, qubit_count))
        circuit.rx(rx_angle, qubit_count - 1)
        circuits.append(circuit)
    return circuits


def build_rows(row_type, features):
    """``features``, which has two columns, as an estimator's input of type ``row_type``."""
    match row_type:
        case "numbers":
            return features
        case "data frame":
            return pd.DataFrame(features, columns=["length", "width"])
        case "amplitudes":
            return np.column_stack([features, np.ones(len(features))])
        case "circuits":
            return build_circuits(features)
        case "4-qubit circuits":
            return build_circuits(features, 4)
        case "statevectors":
            return [Statevector(circuit) for circuit in build_circuits(features)]
    raise ValueError(f"Unknown row_type {row_type!r}.")
