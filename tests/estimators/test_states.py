"""Rows that are quantum states."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.circuit import QuantumCircuit
from qiskit.circuit.library import real_amplitudes
from qiskit.quantum_info import Pauli, Statevector
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score

from qiskit_learnobs import QNNClassifier, QNNRegressor, from_dict
from tests.reference import random_states


def expectations(states, operator):
    return np.array([Statevector(state).expectation_value(operator).real for state in states])


def chains(width, count, seed):
    """Cluster states (1) and product states (0), each qubit tilted a little."""
    rng, states = np.random.default_rng(seed), []
    for row in range(count):
        states.append(circuit := QuantumCircuit(width))
        circuit.h(range(width))
        for qubit in range((width - 1) * (row % 2)):
            circuit.cz(qubit, qubit + 1)
        for qubit in range(width):
            circuit.rx(rng.normal(0, 0.3), qubit)
    return states, np.arange(count) % 2


@pytest.mark.parametrize("kind", ["vectors", "circuits", "mixed"])
@pytest.mark.parametrize("circuit", ["auto", "layered", real_amplitudes(2, reps=1)])
def test_a_prediction_is_the_observable_on_the_state_after_the_circuit(kind, circuit):
    states = random_states(0, 2, 12, kind, False)
    model = QNNRegressor(circuit, max_epochs=2, random_state=0)
    model.fit(states, expectations(states, Pauli("XY")))
    following = model.circuit_.assign_parameters(model.weights_)
    after = [Statevector(state).evolve(following) for state in states]
    expected = expectations(after, model.observables_[0])
    assert_allclose(from_dict(model.to_dict()).predict(states), expected, atol=1e-10)
    assert_allclose(model.set_params(shots=10**7).predict(states), expected, atol=0.02)


def test_the_circuit_is_trained_with_the_observable():
    states = random_states(1, 2, 40, "vectors", True)
    targets = expectations(states, Pauli("XX"))
    settings = {"circuit": real_amplitudes(2, reps=2), "observable": "local", "random_state": 0}
    frozen = QNNRegressor(**settings, solver="observable").fit(states, targets)
    trained = QNNRegressor(**settings).fit(states, targets)
    assert trained.score(states, targets) > 0.99 > frozen.score(states, targets) + 0.1


def test_a_chain_trained_on_few_qubits_predicts_on_many():
    model = QNNClassifier(observable="chain").fit(*chains(6, 10, 0))
    wide, labels = chains(40, 6, 1)
    assert_array_equal(from_dict(model.to_dict()).predict(wide), labels)
    with pytest.raises(ValueError, match="40 qubits, but the model was fitted to 6"):
        QNNClassifier().fit(*chains(6, 10, 0)).predict(wide)


def test_states_go_through_searches_weights_and_test_rows():
    states, labels = chains(4, 12, 0)
    assert cross_val_score(QNNClassifier(), states, labels, cv=2).min() == 1
    model = QNNClassifier(shots=64, random_state=0)
    test, expected = chains(4, 4, 1)
    found = model.fit_and_predict(states, labels, test[::-1], sample_weight=np.arange(12) > 1)
    assert_array_equal(found.values, expected[::-1])
    assert (model.usage_ + found.usage).jobs == 1


def test_a_table_can_be_amplitudes():
    X, y = load_digits(n_class=2, return_X_y=True)
    X, y = X[:60, :50], y[:60]
    model = QNNClassifier(inputs="amplitudes", observable="diagonal").fit(X, y)
    vectors = np.pad(X, ((0, 0), (0, 14))) / np.linalg.norm(X, axis=1, keepdims=True)
    expected = expectations(vectors, model.observables_[1] - model.observables_[0])
    assert_allclose(from_dict(model.to_dict()).decision_function(X), expected, atol=1e-10)
    assert model.score(X, y) == 1
    with pytest.raises(ValueError, match="49 features"):
        from_dict(model.to_dict()).predict(X[:, 1:])


def test_numbers_and_states_are_not_confused():
    states, labels = chains(2, 4, 0)
    with pytest.raises(ValueError, match="takes rows of quantum states"):
        QNNClassifier().fit(states, labels).predict(np.ones((2, 4)))
    with pytest.raises(ValueError, match="takes rows of numbers"):
        QNNClassifier("layered", max_epochs=1).fit(np.eye(4), labels).predict(states)
