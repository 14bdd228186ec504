from copy import deepcopy

import numpy as np
import pytest
from qiskit.quantum_info import Statevector
from sklearn.datasets import make_blobs, make_moons

from qiskit_learnobs import QNNClassifier, QNNRegressor
from qiskit_learnobs.experiments.spectrum import margins, prediction_variance, variance_by_epoch

X, y = make_moons(100, noise=0.2, random_state=0)
PAPER = {"circuit": "layered", "num_qubits": 4, "observable": "local", "locality": 1}


def test_a_diagonal_observable_has_its_quantum_variance():
    model = QNNRegressor("layered", observable="diagonal", random_state=0).fit(X, 10 * X[:, 0])
    circuit, (operator,), bindings = model.to_pub(X[:9])
    states = [Statevector(circuit.assign_parameters(row[0])) for row in bindings]
    spread = [
        s.expectation_value(operator @ operator) - s.expectation_value(operator) ** 2
        for s in states
    ]
    found = prediction_variance(model, X[:9])
    assert found.variance == pytest.approx(np.mean(spread).real)
    assert found.eigenvalue_range == pytest.approx(np.ptp(np.linalg.eigvalsh(operator.to_matrix())))


def test_the_variance_is_that_of_sampled_predictions():
    model = QNNClassifier(**PAPER, random_state=0).fit(X, y)
    rows = np.tile(X, (40, 1))
    exact, found = model.decision_function(rows), prediction_variance(model, X)
    errors = model.set_params(shots=50).decision_function(rows) - exact
    assert 50 * np.mean(errors**2) == pytest.approx(found.variance, rel=0.08)
    _, lead, deviation = margins(model, X)
    assert np.mean(lead >= 2 * deviation / np.sqrt(found.shots_to_settle * 1.0001)) == 0.96


def test_with_three_classes_the_deviation_bounds_that_of_the_lead():
    points, labels = make_blobs(60, random_state=0)
    model = QNNClassifier(random_state=0).fit(points, labels)
    leader, lead, deviation = margins(model, points[:1])
    second, first = np.argsort(model.decision_function(points[:1])[0])[-2:]
    sampled = model.set_params(shots=1).decision_function(np.tile(points[:1], (4_000, 1)))
    leads = sampled[:, first] - sampled[:, second]
    assert leader[0] == first and leads.std() < 1.05 * deviation[0]
    assert leads.mean() == pytest.approx(lead[0], abs=4 * leads.std() / np.sqrt(4_000))


def test_it_neither_uses_the_models_backend_nor_moves_its_noise():
    model = QNNClassifier(shots=8, random_state=0).fit(X, y)
    twin = deepcopy(model)
    assert prediction_variance(model.set_params(backend="unreachable"), X).variance > 0
    model.set_params(backend="statevector")
    assert np.array_equal(model.decision_function(X), twin.decision_function(X))


def test_a_widening_spectrum_widens_the_variance():
    epochs = variance_by_epoch(QNNClassifier(**PAPER, max_epochs=12, random_state=0), X, y, X, y)
    first, last = epochs.iloc[0], epochs.iloc[-1]
    assert last["eigenvalue_range"] > 1.5 * first["eigenvalue_range"]
    assert last["variance"] > 2 * first["variance"]
