"""A researcher's own circuit and training loop."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit import qasm3, transpile
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import real_amplitudes, z_feature_map, zz_feature_map
from qiskit.primitives import StatevectorEstimator
from qiskit.quantum_info import Statevector
from sklearn.base import clone
from sklearn.datasets import load_iris, make_moons
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.utils import get_tags

from benchmarks import tutorials
from qiskit_learnobs import QNNClassifier, QNNRegressor, from_dict, layered_circuit

X, y = make_moons(60, noise=0.3, random_state=0)
X_val, y_val = make_moons(200, noise=0.3, random_state=1)
PAPER = {"circuit": layered_circuit(4, 2, 2), "observable": "local", "random_state": 0}


def by_statevector(model, circuit, values):
    """The regressor's output for one row, given as a dict of its input parameters."""
    others = [each for each in circuit.parameters if each not in values]
    bound = circuit.assign_parameters(values | dict(zip(others, model.weights_, strict=True)))
    return Statevector(bound).expectation_value(model.observables_[0]).real


@pytest.mark.parametrize("tutorial", tutorials.tutorials()[:-1], ids=lambda each: each.name)
def test_the_tutorials_circuits_score_what_they_report(tutorial):
    assert tutorials.ours(tutorial, seed=0)[0] >= tutorial.reported


def test_a_circuit_gets_the_users_numbers_unless_asked_otherwise():
    x, circuit = Parameter("x"), QuantumCircuit(1)
    circuit.ry(x.arccos(), 0)
    rows = np.linspace(-0.9, 0.9, 20)[:, None]
    model = QNNRegressor(circuit).fit(rows, rows[:, 0])
    assert model.predict([[0.3]])[0] == pytest.approx(by_statevector(model, circuit, {x: 0.3}))
    assert model.score(rows, rows[:, 0]) > 0.999
    standard = QNNClassifier(**PAPER, scale="standard", solver="observable").fit(X, y)
    assert_allclose(standard.encoding_(X), (X - X.mean(0)) / X.std(0))


@pytest.mark.parametrize(
    ("size", "scale", "told"), [(1, "auto", 0), (40, "auto", 1), (40, "standard", 0)]
)
def test_inputs_that_span_many_turns_are_pointed_out(caplog, size, scale, told):
    QNNClassifier(**PAPER, scale=scale, solver="observable").fit(size * X, y)
    assert caplog.text.count("full turns") == told


def two_maps():
    circuit = z_feature_map(2, 1, parameter_prefix="b").compose(real_amplitudes(2, reps=1))
    return circuit.compose(z_feature_map(2, 1, parameter_prefix="a"))


@pytest.mark.parametrize(
    ("circuit", "inputs", "names"),
    [
        (two_maps(), ["b", "a"], ["b[0]", "b[1]", "a[0]", "a[1]"]),
        (two_maps(), "a", ["a[0]", "a[1]"]),
        (qasm3.loads(qasm3.dumps(layered_circuit(2, 1))), ["_x_1_", "_x_0_"], ["_x_1_", "_x_0_"]),
    ],
)
@pytest.mark.parametrize("by_name", [True, False])
def test_inputs_names_the_parameters_that_take_the_columns(circuit, inputs, names, by_name):
    parameters = [circuit.get_parameter(name) for name in names]
    rows = np.random.default_rng(0).random((30, len(names)))
    model = QNNRegressor(circuit, inputs=inputs if by_name else parameters, max_epochs=2)
    model = clone(model).fit(rows, rows[:, 0])
    expected = by_statevector(model, circuit, dict(zip(parameters, rows[0], strict=True)))
    loaded = from_dict(model.to_dict())
    assert_allclose([model.predict(rows)[0], loaded.predict(rows)[0]], expected, atol=1e-10)
    assert clone(loaded).fit(rows, rows[:, 0]).model_.input_names == tuple(names)


def test_a_routed_circuit_keeps_its_observables_on_its_own_qubits():
    circuit = zz_feature_map(2, reps=1).compose(real_amplitudes(2, reps=1))
    line = [[q, q + 1] for q in range(4)]
    routed = transpile(
        circuit,
        coupling_map=line,
        basis_gates=["u", "cx"],
        initial_layout=[0, 4],
        seed_transpiler=0,
    )
    plain, model = (
        QNNRegressor(each, solver="observable", random_state=0).fit(X, y)
        for each in (circuit, routed)
    )
    assert model.observables_[0].num_qubits == 2
    assert_allclose(from_dict(model.to_dict()).predict(X), plain.predict(X), atol=1e-6)
    evs = StatevectorEstimator().run([model.to_pub(X[:2])]).result()[0].data.evs
    assert_allclose(evs[:, 0], model.predict(X[:2]), atol=1e-10)


@pytest.mark.parametrize("fitted_before", [False, True])
def test_a_callback_scores_the_model_in_training(fitted_before):
    model, losses = QNNClassifier(**PAPER, solver="gradient", batch_size=60, max_epochs=3), []
    if fitted_before:
        model.fit(X, 1 - y)

    def score(progress):
        assert progress.estimator is model
        losses.append(log_loss(y, model.predict_proba(X)))

    model.set_params(callback=score).fit(X, y)
    # An epoch's loss in the history is measured before its one step.
    assert_allclose(losses[:2], [epoch["loss"] for epoch in model.history_[1:]])


@pytest.mark.parametrize("solver", ["gradient", "alternating"])
def test_early_stopping_keeps_the_best_epoch(solver):
    settings = PAPER | {"observable": "pairs", "solver": solver, "n_iter_no_change": 2}
    model = QNNClassifier(**settings, observable_learning_rate=0.5)
    bound = model.plan(X, y, X_val=X_val, y_val=y_val).cost
    losses = [
        each["validation_loss"] for each in model.fit(X, y, X_val=X_val, y_val=y_val).history_
    ]
    assert model.usage_.jobs < bound.jobs
    assert np.argmin(losses) == len(losses) - 3 - (solver == "alternating")
    assert log_loss(y_val, model.predict_proba(X_val)) == pytest.approx(min(losses), abs=0.01)


@pytest.mark.parametrize("solver", ["gradient", "observable", "alternating"])
def test_validation_rows_are_priced_and_have_no_say_without_early_stopping(solver):
    settings = PAPER | {"solver": solver, "max_epochs": 3, "early_stopping": False}
    watched = QNNClassifier(**settings).fit(X, y, X_val=X_val, y_val=y_val)
    assert_allclose(watched.observable_, QNNClassifier(**settings).fit(X, y).observable_)
    assert watched.history_[-1]["validation_score"] == watched.score(X_val, y_val)
    sampled = QNNClassifier(**settings, shots=64)
    cost = sampled.plan(X, y, X_val=X_val, y_val=y_val).cost
    assert sampled.fit(X, y, X_val=X_val, y_val=y_val).usage_ == cost


def test_early_stopping_holds_out_its_own_rows():
    model = QNNClassifier(
        **PAPER, solver="observable", early_stopping=True, validation_fraction=0.2
    )
    last = model.fit(X, y).history_[-1]
    right = 48 * last["score"] + 12 * last["validation_score"]
    assert right == pytest.approx(60 * model.score(X, y))


def test_a_warm_start_goes_on_where_the_last_fit_ended():
    settings = PAPER | {"solver": "gradient", "batch_size": 60}
    twice = QNNClassifier(**settings, max_epochs=3, warm_start=True).fit(X, y).fit(X, y)
    once = QNNClassifier(**settings, max_epochs=6).fit(X, y)
    assert_allclose(twice.weights_, once.weights_, atol=1e-6)
    assert [epoch["epoch"] for epoch in twice.history_] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("kind", [QNNClassifier, QNNRegressor])
def test_partial_fit_does_not_undo_a_convex_fit(kind):
    rows, _, labels, _ = train_test_split(*load_iris(return_X_y=True), random_state=0)
    model = kind(random_state=0).fit(rows, labels)
    before = model.score(rows, labels)
    for _ in range(3):
        assert model.partial_fit(rows, labels).score(rows, labels) > before - 0.01


def test_partial_fit_after_a_convex_fit_still_follows_new_labels():
    model = QNNClassifier(random_state=0).fit(X, y)
    before = log_loss(1 - y_val, model.predict_proba(X_val))
    for _ in range(10):
        model.partial_fit(X_val, 1 - y_val)
    assert log_loss(1 - y_val, model.predict_proba(X_val)) < before / 2


def test_numpy_booleans_are_booleans():
    assert QNNClassifier(**PAPER, tiling=np.True_, reuse=np.False_, max_epochs=1).fit(X, y).tiling


def test_the_tag_follows_the_profile_and_not_its_name(tmp_path, monkeypatch):
    (tmp_path / "own.yaml").write_text("statevector: {shots: 16}\nmine: {kind: statevector}")
    monkeypatch.setenv("LEARNOBS_BACKENDS", str(tmp_path / "own.yaml"))
    assert get_tags(QNNClassifier()).non_deterministic
    assert not get_tags(QNNClassifier(backend="mine")).non_deterministic


def test_setting_random_state_restarts_the_noise_of_predictions():
    model = QNNClassifier(**PAPER, solver="observable", shots=16).fit(X, y)
    first, second = (model.set_params(random_state=5).decision_function(X) for _ in range(2))
    assert_array_equal(first, second)
