import json

import pytest

from qiskit_learnobs import QNNClassifier


@pytest.fixture
def small():
    """Four quick fits."""
    return {
        "data": {"name": "moons", "train_rows": 40, "test_rows": 100},
        "model": {"circuit": "layered", "num_qubits": 2, "solver": "observable"},
        "sweep": {"shots": [4, 64]},
        "seeds": 2,
    }


@pytest.fixture
def fits(monkeypatch):
    """The estimators whose ``fit`` is called in this process."""
    called, fit = [], QNNClassifier.fit

    def counted(self, X, y):
        called.append(self)
        return fit(self, X, y)

    monkeypatch.setattr(QNNClassifier, "fit", counted)
    return called


@pytest.fixture
def records():
    def read(folder):
        return [
            json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()[1:]
        ]

    return read
