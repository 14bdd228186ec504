import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError
from sklearn.datasets import make_blobs, make_moons
from sklearn.metrics import log_loss

from benchmarks.counting import CountingEstimator
from qiskit_learnobs import BudgetError, Observables, QNNClassifier, QNNRegressor, from_dict
from qiskit_learnobs.backends.aer import AerEstimator
from qiskit_learnobs.backends.executor import Executor
from qiskit_learnobs.qnn.shot_allocation import estimate_single_shot_variances
from qiskit_learnobs.training import alternating
from tests.reference import families, random_circuit

X, y = make_moons(60, noise=0.15, random_state=0)
PAPER = {"circuit": "layered", "num_qubits": 4, "observable": "local", "random_state": 0}


def counts(usage):
    return {"jobs": usage.jobs, "circuits": usage.circuits, "shots": usage.shots}


@pytest.mark.parametrize(
    "settings",
    [
        {"max_shots": 5000},
        {"max_qpu_seconds": 4},
        PAPER | {"solver": "gradient", "max_epochs": 1, "batch_size": 25, "shots": 75},
        PAPER | {"solver": "gradient", "max_epochs": 1, "gradient": "spsa", "shots": 128},
        PAPER | {"solver": "alternating", "max_epochs": 3, "max_shots": 30_000},
    ],
    ids=str,
)
def test_the_estimate_equals_the_count(settings):
    counter = CountingEstimator(AerEstimator(default_precision=1 / 32))
    model = QNNClassifier(**settings, backend=counter)
    estimate = model.estimate_cost(X, y)
    bound = model.estimate_cost(X, y, predict_rows=len(X)) - estimate
    assert counter.jobs == 0
    assert not hasattr(model, "classes_")
    assert counts(model.fit(X, y).usage_) == counter.take() == counts(estimate)
    assert estimate.shots <= settings.get("max_shots", np.inf)
    assert estimate.qpu_seconds <= settings.get("max_qpu_seconds", np.inf)

    estimate = model.estimate_cost(X)
    assert counts(model.predict(X, return_usage=True)[1]) == counter.take() == counts(estimate)
    assert estimate.shots <= bound.shots

    estimate, weights = model.estimate_cost(X, y, refit=True), model.weights_
    assert counts(model.refit_observables(X, y).usage_) == counter.take() == counts(estimate)
    assert estimate.jobs == 1
    assert_array_equal(model.weights_, weights)


def test_a_generous_cap_is_not_used_up():
    assert QNNClassifier(max_shots=10**9).fit(X, y).usage_.shots <= 1024 * len(X)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shots": 1000, "max_shots": 6000}, "shots=100 would fit"),
        (PAPER | {"solver": "gradient", "max_qpu_seconds": 60}, "fewer rows or epochs"),
        ({"max_shots": 10}, "fewer rows"),
    ],
)
def test_a_plan_over_the_cap_sends_nothing(settings, message):
    counter = CountingEstimator(AerEstimator())
    with pytest.raises(BudgetError, match=message):
        QNNClassifier(**settings, backend=counter).fit(X, y)
    assert counter.jobs == 0


@pytest.mark.parametrize("classes", [2, 4])
def test_settled_rows_take_fewer_shots_for_the_same_labels(classes):
    rows, labels = make_blobs(600, centers=classes, cluster_std=1.2, random_state=1)
    model = QNNClassifier(shots=1024, adaptive_shots=True, random_state=0).fit(rows, labels)
    bound = model.estimate_cost(rows)
    early, usage = model.predict(rows, return_usage=True)
    assert bound.shots == 1024 * len(rows)
    assert usage.shots < bound.shots / 3
    assert usage.jobs <= bound.jobs
    exact = model.set_params(shots=None).predict(rows)
    # The rows that change lie on the boundary, where either call is as often right.
    assert np.mean(early == exact) > 0.975
    assert np.mean(early == labels) > np.mean(exact == labels) - 0.01


@pytest.mark.parametrize("family", families(3, 1) + families(3, 2), ids=repr)
def test_sampled_predictions_match_exact_ones_and_their_error_bars(family):
    settings = {"observable": family, "solver": "gradient", "max_epochs": 1, "random_state": 0}
    model = QNNRegressor(random_circuit(4, 3), **settings).fit(X, X[:, : family.num_outputs])
    exact, variance = model.predict(X[:1])[0], model.output_variance(X[:1])[0]
    values, errors = model.set_params(shots=400).predict(np.tile(X[0], (2000, 1)), return_std=True)
    assert np.all(abs(values.mean(axis=0) - exact) < 4 * np.sqrt(variance / 400 / 2000))
    assert_allclose(values.std(axis=0), np.sqrt(variance / 400), rtol=0.07)
    assert_allclose(errors.mean(axis=0), np.sqrt(variance / 400), rtol=0.03)


@pytest.mark.parametrize(("num_qubits", "locality"), [(4, 1), (2, 2)])
def test_local_observables_are_predicted_in_their_eigenbasis(num_qubits, locality):
    settings = PAPER | {"num_qubits": num_qubits, "locality": locality, "solver": "observable"}
    model = QNNClassifier(**settings).fit(X, y)
    exact = model.decision_function(X)
    model.set_params(shots=10**8)
    assert model.estimate_cost(X).circuits == len(X)
    values, errors = model.decision_function(X, return_std=True)
    assert np.all(abs(values - exact) < 5 * errors)
    assert errors.max() < 0.01


@pytest.mark.parametrize("refit", [False, True])
def test_a_fit_to_biased_readout_holds_in_prediction(refit):
    noise = NoiseModel()
    noise.add_all_qubit_readout_error(ReadoutError([[1, 0], [0.25, 0.75]]))
    device = {"backend": AerSimulator(noise_model=noise), "shots": 20_000}
    model = QNNClassifier(**PAPER, solver="observable")
    if refit:
        model.fit(X, y).set_params(**device).refit_observables(X, y)
    else:
        model.set_params(**device).fit(X, y)
    assert log_loss(y, model.predict_proba(X)) == pytest.approx(
        model.history_[-1]["loss"], abs=0.03
    )


def test_a_prediction_takes_what_its_variance_needs():
    rows = np.random.default_rng(0).normal(size=(2000, 2))
    targets = np.sin(rows[:, 0]) + rows[:, 1]
    model = QNNRegressor(**PAPER, solver="observable").fit(rows[:200], targets[:200])
    exact = model.predict(rows)
    shots = model.set_params(max_qpu_seconds=1e6).plan(rows).predict_shots
    assert model.set_params(max_qpu_seconds=1e7).plan(rows).predict_shots == shots
    added = np.mean((model.predict(rows) - exact) ** 2)
    allowed = max(0.005 * targets.var(), 0.1 * np.mean((exact - targets) ** 2))
    assert allowed / 4 < added < 2 * allowed


def test_wide_margins_take_fewer_shots_and_a_cap_that_is_too_small_names_enough():
    def plan(spread, cap):
        rows, labels = make_blobs(
            2000, centers=[[0, 0], [3, 3]], cluster_std=spread, random_state=0
        )
        model = QNNClassifier(**PAPER, solver="observable", adaptive_shots=False)
        return model.fit(rows[:200], labels[:200]).set_params(max_qpu_seconds=cap).plan(rows)

    assert plan(0.3, 1e4).predict_shots < plan(1.5, 1e4).predict_shots / 2
    enough = int(re.search(r"(\d+) QPU seconds would be enough", plan(1.5, 5).refusal)[1])
    assert plan(1.5, enough).refusal is None
    assert plan(1.5, enough - 1).refusal


def test_a_fit_under_too_small_a_cap_on_seconds_is_refused_and_not_starved():
    rows, labels = make_moons(1000, noise=0.15, random_state=0)
    with pytest.raises(BudgetError, match=r"A good answer takes 16 shots.*would be enough"):
        QNNClassifier(**PAPER, solver="observable", max_qpu_seconds=6).fit(rows, labels)


def test_further_jobs_are_sent_only_where_they_save_more_than_they_cost():
    rows, labels = make_moons(2000, noise=0.25, random_state=0)
    model = QNNClassifier(**PAPER, solver="observable", shots=256).fit(rows[:200], labels[:200])
    model.set_params(shots=None, max_qpu_seconds=1e4)
    assert model.predict(rows[:10], return_usage=True)[1].jobs == 1
    adapted = model.predict(rows, return_usage=True)[1]
    assert adapted.jobs > 1
    plain = model.set_params(adaptive_shots=False).estimate_cost(rows)
    assert adapted.qpu_seconds < plain.qpu_seconds / 2


@pytest.mark.parametrize(
    ("solver", "more"), [("observable", 0), ("alternating", 0), ("gradient", 1)]
)
@pytest.mark.parametrize("kind", [QNNClassifier, QNNRegressor])
def test_test_rows_share_the_last_job_and_the_cap_but_not_the_model(kind, solver, more):
    settings = PAPER | {"solver": solver, "max_epochs": 2, "batch_size": 60}
    model, test = kind(**settings, max_qpu_seconds=300), 1.2 * X[:20]
    plan = model.plan(X, y, X_test=test)
    found = model.fit_and_predict(X, 7 * y, test)
    assert found.usage.jobs == more
    assert (model.usage_ + found.usage).qpu_seconds <= plan.cost.qpu_seconds <= 300
    assert model.usage_.circuits == plan.training.circuits
    exact = from_dict(model.to_dict()).evaluate(test)
    assert np.sqrt(np.mean((found.scores - exact.scores) ** 2)) < 0.35 * exact.scores.std()
    assert_array_equal(model.encoding_.center, kind(**settings).fit(X, y).encoding_.center)


def test_a_plan_is_frozen_and_prices_a_prediction_elsewhere():
    model = QNNClassifier(**PAPER, solver="observable")
    plan = model.plan(X, y, predict_rows=100, predict_with={"backend": "aer_shots", "shots": 50})
    assert (plan.solver, plan.shots, plan.device) == ("observable", None, "statevector")
    assert (plan.training.shots, plan.prediction.shots) == (0, 100 * 2 * 50)
    assert_array_equal(plan.model.state.weights, model.fit(X, y).weights_)
    with pytest.raises(AttributeError):
        plan.shots = 5


@pytest.mark.parametrize("kind", [QNNClassifier, QNNRegressor])
def test_the_fit_allows_for_the_shots_that_predictions_take(kind):
    rows, labels = make_moons(2000, noise=0.2, random_state=0)
    settings = PAPER | {"observable": "pairs", "solver": "observable"}
    aware = kind(**settings, predict_shots=8).fit(rows[:200], labels[:200])
    unaware = kind(**settings).fit(rows[:200], labels[:200]).set_params(predict_shots=8)
    assert aware.plan(rows).predict_shots == 8
    assert aware.output_variance(rows).mean() < unaware.output_variance(rows).mean() / 2
    assert aware.score(rows, labels) > unaware.score(rows, labels) + 0.02


@pytest.mark.parametrize("shots", [None, 256])
def test_learned_settings_are_all_that_a_prediction_measures(shots):
    settings = PAPER | {"observable": "pairs", "solver": "observable", "shots": shots}
    model = QNNClassifier(**settings, max_settings=1, predict_shots=64).fit(X, y)
    counter = CountingEstimator(AerEstimator())
    model = from_dict(model.to_dict(), backend=counter)
    (setting,) = model.settings_
    assert model.score(X, y) > 0.85
    assert (counter.circuits, counter.shots) == (len(X), 64 * len(X))
    for label, coefficient in model.observables_[1].to_list():
        assert coefficient == 0 or all(a in ("I", b) for a, b in zip(label, setting, strict=True))


def test_wide_observables_get_labels_and_error_bars():
    rows = np.random.default_rng(0).normal(size=(200, 48))
    model = QNNClassifier(num_qubits=48, locality=2, scale=None, max_qpu_seconds=1000, alpha=1e-3)
    model.fit(rows, rows[:, 0] * rows[:, 1] > 0).set_params(shots=256, adaptive_shots=True)
    assert len(model.observable_family_.paulis) == 1 + 48 + 48 * 47 // 2
    assert model.score(rows[:20], rows[:20, 0] * rows[:20, 1] > 0) > 0.8
    values, errors = model.decision_function(np.tile(rows[0], (300, 1)), return_std=True)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(values.std(), rel=0.15)


def test_the_alternating_step_on_drawn_rows_is_unbiased(monkeypatch):
    """Rows are drawn by their error, so without their weights the errors would look too large."""
    rows, labels = make_moons(400, noise=0.3, random_state=0)
    step, ratios = alternating._newton_step, []

    def watched(task, table, targets, coefficients, jacobian, further, shares, radius):
        wrong = (table @ coefficients.T).argmax(axis=1) != targets.argmax(axis=1)
        ratios.append(shares @ wrong)
        return step(task, table, targets, coefficients, jacobian, further, shares, radius)

    monkeypatch.setattr(alternating, "_newton_step", watched)
    model = QNNClassifier(**PAPER, solver="alternating", shots=4096).fit(rows, labels)
    errors = [1 - epoch["score"] for epoch in model.history_[:-1]]
    assert np.mean(ratios) == pytest.approx(np.mean(errors), rel=0.15)


def test_a_stored_prediction_is_named_by_its_rows(tmp_path, monkeypatch):
    model, names = QNNRegressor(**PAPER, solver="observable").fit(X, y), []
    run = Executor.open_run
    monkeypatch.setattr(
        Executor,
        "open_run",
        lambda self, name, *a, **k: names.append(name) or run(self, name, *a, **k),
    )
    model.set_params(shots=64, checkpoint=tmp_path)
    for rows in (X[:5], X[5:10], X[:5]):
        model.set_params(learning_rate=len(names)).predict(rows)
    assert names[0] == names[2] != names[1]


def test_the_variance_from_a_table_holds_a_product_states_covariances():
    rows, labels = make_moons(200, noise=0.2, random_state=0)
    model = QNNClassifier(shots=256, random_state=0).fit(rows, labels).set_params(shots=None)
    paulis, coefficients = (
        model.observable_family_.paulis,
        np.diff(model.model_.coefficients, axis=0),
    )
    table = model.measurements_.expectations(paulis)
    true = model.output_variance(rows).mean()
    assert estimate_single_shot_variances(table, paulis, coefficients).mean() == pytest.approx(
        true, rel=0.25
    )


def test_a_model_that_knows_nothing_does_not_demand_endless_shots():
    operators = [SparsePauliOp("IIZZ", -1), SparsePauliOp("IIZZ")]
    settings = PAPER | {"observable": Observables.fixed(operators), "max_epochs": 1}
    model = QNNClassifier(**settings, shots=2, learning_rate=0).fit(X, y)
    assert model.set_params(shots=None, max_qpu_seconds=100).plan(X).predict_shots <= 1024


@pytest.mark.parametrize("shots", [None, 64])
def test_a_table_too_large_to_hold_gives_the_same_model(monkeypatch, shots):
    rows, labels = make_moons(3000, noise=0.2, random_state=0)
    model = QNNClassifier(**PAPER, solver="observable", shots=shots)
    whole = model.fit_and_predict(rows, labels, X).scores
    for module in ("observable", "convex"):
        monkeypatch.setattr(f"qiskit_learnobs.training.{module}.HELD_ENTRIES", 7_000)
    thinned = model.fit_and_predict(rows, labels, X).scores
    assert 0.9 < np.corrcoef(whole, thinned)[0, 1] < 1 - 1e-9
    assert shots is None or (model.usage_.jobs, len(model.measurements_)) == (1, 3000)
