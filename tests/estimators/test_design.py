from itertools import product

import numpy as np
import pytest
from qiskit.circuit.library import z_feature_map

from qiskit_learnobs import Observables, QNNClassifier, layered_circuit
from qiskit_learnobs.circuits import split_parameters
from qiskit_learnobs.estimators.design import NAMES, design_model, state_labels

DEFAULTS = {
    "classify": True,
    "circuit": "auto",
    "num_qubits": None,
    "num_layers": 2,
    "observable": "auto",
    "locality": None,
    "scale": "auto",
    "solver": "auto",
    "shots_per_row": None,
    "max_qubits": None,
}


def data(features=3, classes=2, rows=60):
    X = np.random.default_rng(0).normal(size=(rows, features))
    return X, np.eye(classes)[np.arange(rows) % classes]


def design(features=3, classes=2, rows=60, **settings):
    return design_model(*data(features, classes, rows), **DEFAULTS | settings)


def curved(features, **settings):
    X = np.random.default_rng(0).normal(size=(150, features))
    return design_model(X, np.eye(2)[1 * (np.abs(X[:, 0]) > 0.7)], **DEFAULTS | settings)


@pytest.mark.parametrize("features", [1, 2, 4, 30])
def test_the_default_is_a_product_state_read_in_one_setting(features):
    chosen = curved(features)
    assert chosen.circuit.num_qubits <= min(4 * features + 4, 20)
    assert set("".join(chosen.observables.paulis.labels())) == {"I", "Z"}
    assert chosen.circuit.num_nonlocal_gates() == 0
    assert chosen.solver == "observable"


def test_a_users_circuit_gets_the_users_numbers_unless_asked():
    X = data()[0]
    np.testing.assert_array_equal(design(circuit=z_feature_map(3)).encoding(X), X)
    standard = design(circuit=z_feature_map(3), scale="standard").encoding(X)
    np.testing.assert_allclose(standard, (X - X.mean(0)) / X.std(0), atol=1e-12)


def test_a_feature_outside_every_light_cone_still_counts():
    X = np.random.default_rng(0).normal(size=(400, 16))
    model = QNNClassifier(
        "layered", num_qubits=16, observable="local", max_epochs=3, random_state=0
    )
    assert model.fit(X[:200], X[:200, 10] > 0).score(X[200:], X[200:, 10] > 0) > 0.85
    with pytest.raises(ValueError, match="10 features, from number 6, could never change"):
        model.set_params(scale=None).fit(X, X[:, 10] > 0)


def test_states_are_read_on_three_neighbours_and_on_pairs():
    labels = state_labels(5)
    assert len(set(labels)) == len(labels) == 1 + 5 * 3 + 10 * 9 + 3 * 27
    assert {"XIIIZ", "IXYZI"} <= set(labels)


@pytest.mark.parametrize(("circuit", "observable"), list(product(["auto", "layered"], NAMES)))
def test_the_parts_fit_together_and_fit_the_device(circuit, observable):
    for features, max_qubits in product([1, 14], [None, 3]):
        chosen = design(features, 3, circuit=circuit, observable=observable, max_qubits=max_qubits)
        inputs, weights = split_parameters(chosen.circuit)
        assert chosen.encoding(data(features)[0]).shape == (60, len(inputs))
        assert chosen.weights is None or len(chosen.weights) == len(weights)
        assert chosen.observables.num_qubits == chosen.circuit.num_qubits <= (max_qubits or 20)


def test_the_papers_model_gets_four_qubits_and_standardised_features():
    chosen = design(2, circuit="layered", observable="local")
    X = data(2)[0]
    assert chosen.circuit.count_ops() == layered_circuit(4, 2, 2).count_ops()
    assert chosen.observables == Observables.local(4, 2, 1)
    np.testing.assert_allclose(chosen.encoding(X), (X - X.mean(0)) / X.std(0), atol=1e-12)


@pytest.mark.parametrize("observable", ["z", "local", Observables.local(4, 2)])
def test_an_output_that_reads_one_qubit_gets_an_entangling_circuit(observable):
    assert design(observable=observable).circuit.num_nonlocal_gates() > 0


@pytest.mark.parametrize(("circuit", "features"), list(product(["auto", "layered"], [2, 15])))
def test_without_scaling_features_are_untouched(circuit, features):
    X = data(features)[0]
    np.testing.assert_array_equal(design(features, circuit=circuit, scale=None).encoding(X), X)


@pytest.mark.parametrize(
    ("settings", "solver"),
    [
        ({"observable": "z"}, "gradient"),
        ({"circuit": "layered"}, "alternating"),
        ({"circuit": "layered", "shots_per_row": np.inf}, "alternating"),
        ({"circuit": "layered", "shots_per_row": 100}, "observable"),
        ({"circuit": z_feature_map(3)}, "observable"),
        ({"solver": "gradient"}, "gradient"),
    ],
)
def test_the_solver_follows_the_model_and_the_budget(settings, solver):
    assert design(**settings).solver == solver


@pytest.mark.parametrize("max_shots", [6_000, 30_000, 100_000, 300_000, 1_000_000])
def test_the_chosen_solver_can_afford_its_budget(max_shots):
    X, targets = data(rows=200)
    usage = QNNClassifier("layered", max_shots=max_shots).estimate_cost(X, targets[:, 0])
    assert 0 < usage.shots <= max_shots


@pytest.mark.parametrize(
    ("rows", "affordable", "taken"),
    [(60, None, None), (60, 75, 75), (60, np.inf, 256), (10_000, np.inf, 64)],
)
def test_it_takes_the_shots_that_it_needs(rows, affordable, taken):
    assert design(rows=rows, shots_per_row=affordable).shots_per_row == taken


def test_locality_limits_the_default_strings():
    assert curved(3, locality=2).observables.paulis.weights.max() == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"circuit": "layerd"}, "Did you mean 'layered'"),
        ({"observable": "ful"}, "Did you mean 'full'"),
        ({"solver": "adam"}, "Unknown solver"),
        ({"scale": True}, "scale must be"),
        ({"num_qubits": 0}, "num_qubits must be"),
        ({"num_layers": -1}, "num_layers must be"),
        ({"locality": 1.5}, "locality must be"),
        ({"num_qubits": 6, "max_qubits": 5}, "needs 6 qubits, but the device has 5"),
        ({"circuit": layered_circuit(4, 1, 2)}, "2 inputs, but X has 3 features"),
        ({"circuit": layered_circuit(3), "num_qubits": 4}, "num_qubits has 4, circuit has 3"),
        ({"observable": Observables.full(2, 5)}, "5 outputs, but y needs 2"),
        ({"observable": "z", "solver": "observable"}, "no parameters"),
        ({"scale": None, "num_qubits": 2}, "each feature needs a qubit"),
        ({"num_qubits": 200, "locality": 9}, "smaller locality"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        design(**settings)


def test_with_shots_few_features_get_at_most_twelve_qubits():
    X = np.random.default_rng(0).normal(size=(200, 4))
    y = np.sin(3 * X[:, :1]) + np.sin(3 * X[:, 1:2])
    exact, sampled = (
        design_model(X, y, **DEFAULTS | {"classify": False, "shots_per_row": shots})
        for shots in (None, 256)
    )
    assert (exact.circuit.num_qubits, sampled.circuit.num_qubits) == (20, 12)


@pytest.mark.parametrize(("max_settings", "period"), [(None, 2), (1, 4)])
def test_a_chain_whose_setting_is_learned_has_a_longer_period(max_settings, period):
    states = np.eye(2**8, dtype=complex)[:4]
    classifier = QNNClassifier(observable="chain", max_settings=max_settings, shots=8)
    assert classifier.plan(states, [0, 1, 0, 1]).model.family.period == period
