import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.primitives import StatevectorEstimator
from sklearn.datasets import make_blobs, make_moons

from qiskit_learnobs import QNN, Observables, QNNClassifier, QNNRegressor

X, y = make_moons(120, noise=0.15, random_state=0)
PAPER = {"circuit": "layered", "num_qubits": 4, "observable": "local", "random_state": 0}
SOLVERS = ["gradient", "observable", "alternating"]


def test_the_one_qubit_lesson():
    circuit = QuantumCircuit(1)
    circuit.ry(ParameterVector("x", 1)[0], 0)
    circuit.ry(Parameter("theta"), 0)
    inputs, labels = np.array([[0.2], [0.5], [0.9], [2.3], [2.7], [3.0]]), np.repeat([1, -1], 3)
    model = QNNRegressor(
        circuit,
        observable="z",
        scale=None,
        optimizer="sgd",
        learning_rate=0.3,
        initial_weights=[2.0],
    ).fit(inputs, labels)
    qnn = QNN(circuit, model.observable_family_, backend="aer_statevector")
    assert qnn.backward([[0.0]], [0.8], None, [[1.0]]).weights.item() == pytest.approx(
        -0.7174, abs=5e-5
    )
    theta = 2.0
    for _ in range(30):
        theta += 0.3 * np.mean(
            2 * (np.cos(inputs[:, 0] + theta) - labels) * np.sin(inputs[:, 0] + theta)
        )
    assert model.weights_.item() == pytest.approx(theta, abs=1e-10)
    assert np.mean(np.sign(qnn.forward(inputs, [2.0])[:, 0]) == labels) == pytest.approx(1 / 3)
    assert_array_equal(np.sign(model.predict(inputs)), labels)


@pytest.mark.parametrize("labels", [[-1, 1], [1, 2], ["no", "yes"], [False, True]])
def test_any_labels_give_the_same_model(labels):
    named = QNNClassifier(random_state=0).fit(X, np.array(labels)[y])
    assert_array_equal(
        named.predict(X), np.array(labels)[QNNClassifier(random_state=0).fit(X, y).predict(X)]
    )


@pytest.mark.parametrize("classes", [3, 4, 6])
def test_many_classes(classes):
    rows, labels = make_blobs(90, centers=classes, cluster_std=0.4, random_state=0)
    model = QNNClassifier(**PAPER, solver="gradient", initial_weights=np.ones(8)).fit(rows, labels)
    assert model.history_[-1]["loss"] < model.history_[0]["loss"] / 2
    assert abs(model.weights_ - 1).max() > 0.1
    assert_allclose(model.predict_proba(rows).sum(axis=1), 1)


@pytest.mark.parametrize("gradient", ["auto", "parameter-shift", "spsa"])
@pytest.mark.parametrize("optimizer", ["sgd", "rmsprop", "adam"])
def test_three_steps_give_three_callbacks_and_three_jobs(optimizer, gradient):
    seen = []
    settings = {"optimizer": optimizer, "gradient": gradient, "batch_size": 50, "max_epochs": 1}
    model = QNNClassifier(**PAPER, **settings, solver="gradient", callback=seen.append).fit(X, y)
    assert [(each.step, each.usage.jobs) for each in seen] == [(1, 1), (2, 2), (3, 3)]
    assert_array_equal(seen[-1].weights, model.weights_)


def test_a_callback_can_stop_the_fit():
    model = QNNClassifier(**PAPER, solver="gradient", callback=lambda at: at.step == 8).fit(X, y)
    assert [epoch["jobs"] for epoch in model.history_] == [6, 8]


def test_an_interrupted_fit_keeps_its_last_step():
    def interrupt(progress):
        if progress.step == 7:
            raise KeyboardInterrupt

    model = QNNClassifier(**PAPER, solver="gradient", callback=interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    stopped = QNNClassifier(**PAPER, solver="gradient", callback=lambda at: at.step == 7).fit(X, y)
    assert_array_equal(model.decision_function(X), stopped.decision_function(X))


def test_one_code_path_gives_one_model():
    settings = PAPER | {
        "solver": "gradient",
        "max_epochs": 1,
        "optimizer": "sgd",
        "observable_optimizer": "shared",
    }
    built_in, aer = (
        QNNClassifier(**settings, backend=each).fit(X, y)
        for each in ("statevector", "aer_statevector")
    )
    assert_allclose(aer.weights_, built_in.weights_, atol=1e-10)
    assert_allclose(aer.observable_, built_in.observable_, atol=1e-10)


def test_training_proceeds_from_an_observable_of_zero():
    model = QNNClassifier(**PAPER, solver="gradient", initial_observable=np.zeros((2, 4))).fit(X, y)
    assert model.score(X, y) > 0.9
    first, last = model.history_[0], model.history_[-1]
    assert (
        last["max_eigenvalue"] - last["min_eigenvalue"]
        > first["max_eigenvalue"] - first["min_eigenvalue"]
    )
    spectra = model.observable_family_.eigenvalues(model.observable_)
    assert_allclose(
        [last["min_eigenvalue"], last["max_eigenvalue"]], [spectra.min(), spectra.max()]
    )


@pytest.mark.parametrize("shots", [None, 128])
def test_alternating_beats_frozen_angles(shots):
    def loss(solver):
        fits = [
            QNNClassifier(**PAPER | {"random_state": seed}, solver=solver, shots=shots)
            for seed in range(6)
        ]
        return np.array([model.fit(X, y).history_[-1]["loss"] for model in fits])

    frozen, trained = loss("observable"), loss("alternating")
    assert trained.mean() < frozen.mean()
    assert trained.max() < 0.2


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_variance_penalty_lowers_the_variance(solver):
    free, held = (
        QNNClassifier(**PAPER, solver=solver, variance_penalty=penalty)
        .fit(X, y)
        .output_variance(X)
        .mean()
        for penalty in (0, 0.02)
    )
    assert held < free / 2


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_seed_repeats_a_run_but_not_the_noise_of_a_call(solver):
    first, second = (
        QNNClassifier(**PAPER, solver=solver, shots=32, max_epochs=2).fit(X, y) for _ in range(2)
    )
    calls = [first.decision_function(X) for _ in range(2)]
    assert not np.allclose(*calls)
    assert_array_equal(calls, [second.decision_function(X) for _ in range(2)])


@pytest.mark.parametrize("settings", [{}, PAPER | {"solver": "gradient"}, {"observable": "full"}])
def test_qiskits_estimator_reproduces_the_model_from_its_pub(settings):
    def evaluate(model):
        return StatevectorEstimator().run([model.to_pub(X[:3])]).result()[0].data.evs

    classifier = QNNClassifier(**settings, max_epochs=2).fit(X, y)
    assert_allclose(
        np.diff(evaluate(classifier))[:, 0], classifier.decision_function(X[:3]), atol=1e-10, rtol=0
    )
    regressor = QNNRegressor(**settings, max_epochs=2).fit(X, 100 + X * [3, -20])
    assert_allclose(evaluate(regressor), regressor.predict(X[:3]), atol=1e-10, rtol=0)


@pytest.mark.parametrize("solver", SOLVERS)
def test_regression_on_several_targets_in_their_own_units(solver):
    targets = np.column_stack([1e4 + 300 * np.sin(X[:, 0]), 1e-3 * X[:, 0] * X[:, 1]])
    model = QNNRegressor(solver=solver, max_epochs=20, random_state=0).fit(X, targets)
    assert model.score(X, targets) > 0.9


@pytest.mark.parametrize(
    ("settings", "rows", "labels", "message"),
    [
        ({}, np.where(X > 1.9, np.nan, X), y, "NaN"),
        ({}, X, np.zeros(len(X)), "one class"),
        ({}, X[:, :1], y[:5], "inconsistent"),
        ({"optimizer": "adma"}, X, y, "Did you mean 'adam'"),
        ({"learning_rate": -1}, X, y, "learning_rate"),
        ({"batch_size": 0}, X, y, "batch_size"),
        ({"shots": 1.5}, X, y, "shots"),
        ({"backend": "aer_shot"}, X, y, "aer_shots"),
        ({"initial_weights": [1.0]}, X[:, [0, 1, 1]], 1 + y, "initial_weights"),
        ({"initial_observable": [1.0]}, X, y, "initial_observable"),
        ({"gradient": "adjoint", "shots": 8}, X, y, "parameter-shift"),
    ],
)
def test_bad_input_is_named_and_leaves_the_fitted_model_whole(settings, rows, labels, message):
    model = QNNClassifier(random_state=0).fit(X, y)
    before, predicted = model.get_params(), model.predict(X)
    with pytest.raises(ValueError, match=message):
        model.set_params(**settings).fit(rows, labels)
    assert_array_equal(model.set_params(**before).predict(X), predicted)


def test_divergence_is_reported():
    model = QNNRegressor(
        solver="gradient", observable_optimizer="sgd", observable_learning_rate=1e3
    )
    with pytest.raises(ValueError, match="diverged"):
        model.fit(X, y)


def test_a_notebook_shows_what_was_learned_and_what_it_cost():
    model = QNNClassifier(shots=16).fit(X, y)
    for html in (model._repr_html_(), model._repr_mimebundle_()["text/html"]):
        assert html.count(str(model.usage_)) == 1
    assert "1,920" in model.usage_._repr_html_()


def test_a_refit_needs_every_class():
    with pytest.raises(ValueError, match=r"no row of \[1\]"):
        QNNClassifier().fit(X, y).refit_observables(X[y == 0], y[y == 0])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("label", ["IIII", "IIIY"])
def test_an_observable_that_sees_nothing_takes_no_circuit(solver, label):
    family = Observables.from_paulis([label], 2)
    model = QNNClassifier("layered", observable=family, solver=solver, shots=8, max_epochs=2).fit(
        X, y
    )
    assert np.ptp(model.decision_function(X)) == model.usage_.circuits == 0
