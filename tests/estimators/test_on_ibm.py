"""What fits and predictions spend on the stand-in for IBM, by its own ledger."""

from copy import deepcopy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_moons
from sklearn.model_selection import GridSearchCV, cross_val_score

from benchmarks.capped_fits import capped_fit
from qiskit_learnobs import (
    BudgetError,
    LearnobsError,
    QNNClassifier,
    QNNRegressor,
    layered_circuit,
    load,
    shared_cap,
)
from tests.standin import devices
from tests.standin.ledger import Instance

X, y = make_moons(60, noise=0.15, random_state=0)
SMALL = {
    "circuit": layered_circuit(2, 1),
    "observable": "diagonal",
    "solver": "observable",
    "initial_weights": [0.3, 0.6],
}


@pytest.fixture
def ibm(standin):
    standin.instances = [Instance("paid", devices=("ibm_lagos", "ibm_perth"))]
    standin.queues = {"ibm_perth": 1}
    return standin


@pytest.fixture
def airfoil(shared_data):
    rows = np.random.default_rng(0).permutation(
        np.loadtxt(shared_data / "tables/airfoil_self_noise.dat")
    )
    return rows[:, :5], rows[:, 5]


def test_scores_stay_good_until_they_are_refused(standin, airfoil):
    rows, targets = airfoil
    model = QNNRegressor(random_state=0).fit(rows[:1200], targets[:1200])
    exact, scores = model.score(rows[1200:], targets[1200:]), []
    model.set_params(backend="ibm")
    with pytest.raises(BudgetError, match="QPU seconds would be enough"):
        model.predict(np.tile(rows, (14, 1)))
    assert standin.jobs == []
    with pytest.raises(BudgetError, match="A good answer takes"):
        for _ in range(40):
            scores.append(model.score(rows[1200:], targets[1200:]))
    assert len(scores) > 1
    assert min(scores) > exact - 0.05
    assert len({job.executions for job in standin.jobs}) == 1


def test_five_folds_are_equally_good_within_the_default_allowance(standin, airfoil):
    scores = cross_val_score(QNNRegressor(backend="ibm"), *airfoil, cv=5, error_score="raise")
    # The second fold is harder than the others by 0.05, on the exact simulator too.
    assert np.ptp(scores + np.array([0, 0.05, 0, 0, 0])) < 0.08
    assert scores.min() > 0.74
    assert standin.billed <= 120


def test_fits_get_equal_shots_however_little_is_left(ibm):
    with shared_cap(18):
        for _ in range(4):
            QNNClassifier(**SMALL, backend="ibm", reuse=False).fit(X, y)
    assert len({job.executions for job in ibm.jobs}) == 1
    assert ibm.billed >= 12


def test_a_search_that_cannot_finish_is_refused_before_it_spends(ibm):
    grid = {"num_layers": [1, 2, 3], "num_qubits": [2, 3, 4]}
    model = QNNClassifier("layered", observable="diagonal", solver="observable", backend="ibm")
    model.set_params(num_qubits=2, shots=16, random_state=0)
    with pytest.raises(ValueError, match=r"fits and scores 45 times.*shared_cap"):
        GridSearchCV(model, grid).fit(X, y)
    assert ibm.jobs == []
    GridSearchCV(model, {"alpha": [0.1, 0.01]}, cv=2, error_score="raise").fit(X, y)
    assert len(ibm.jobs) == 2 + 4 + 1  # a fit for each fold, four scores, and the refit


def test_a_model_stays_on_its_chip_and_qubits_until_it_is_refitted(ibm, tmp_path):
    model = QNNClassifier(**SMALL, backend="ibm", penalty="l1").fit(X, y)
    model.save(tmp_path / "model.json")
    ibm.queues = {"ibm_lagos": 9}
    ibm.recalibrated["ibm_lagos"] = properties = deepcopy(devices.chip("ibm_lagos").properties)
    properties["last_update_date"] = "2030-01-01T00:00:00+00:00"
    for qubit, values in enumerate(properties["qubits"]):
        next(v for v in values if v["name"] == "readout_error")["value"] = 0.05 - 0.007 * qubit
    loaded = load(tmp_path / "model.json", backend="ibm")
    for each in (model, loaded):
        each.predict(X[:5])
    assert {(job.device, frozenset(job.qubits)) for job in ibm.jobs} == {
        ("ibm_lagos", frozenset(np.ravel(loaded.jobs_[0].qubits)))
    }
    assert [(job.id, job.qpu_seconds) for job in loaded.jobs_] == [
        (ibm.jobs[0].id, ibm.jobs[0].seconds)
    ]

    ibm.instances = [Instance("paid", devices=("ibm_perth",))]
    with pytest.raises(LearnobsError, match="refit_observables"):
        loaded.predict(X[:5])
    assert len(ibm.jobs) == 3
    loaded.refit_observables(X, y).predict(X[:5])
    assert [job.device for job in ibm.jobs[3:]] == ["ibm_perth"] * 2
    assert loaded.trained_with_["backend"] == "ibm_perth"


def test_the_papers_model_ends_within_thirty_seconds(standin):
    rows, labels = make_moons(200, noise=0.2, random_state=0)
    model = QNNClassifier("layered", observable="local", backend="ibm", max_qpu_seconds=30)
    model.set_params(random_state=0).fit(rows, labels)
    assert model.usage_.qpu_seconds == standin.billed <= 30
    assert len(standin.jobs) > 2
    assert model.score(rows, labels) > 0.88


@pytest.mark.parametrize("seed", range(3))
def test_a_capped_fit_that_starts_ends_with_a_model(ibm, seed):
    outcome = capped_fit(ibm, seed)
    assert outcome.billed <= outcome.cap
    assert outcome.lost_jobs == 0
    assert outcome.has_model


@pytest.mark.parametrize("solver", ["alternating", "gradient"])
def test_high_bills_cut_the_remaining_rounds_and_no_job_is_lost(ibm, solver):
    settings = SMALL | {"solver": solver, "max_epochs": 6, "batch_size": 60, "shots": 64}
    model = QNNClassifier(**settings, backend="ibm", random_state=0)
    plan = model.plan(X, y)
    ibm.slowdown = 1.5
    model.set_params(max_qpu_seconds=plan.cost.qpu_seconds + 5).fit(X, y)
    assert 1 < len(ibm.jobs) == len(ibm.completed) < plan.cost.jobs
    assert ibm.billed <= model.max_qpu_seconds
    assert len(model.history_) == len(ibm.jobs)
    if solver == "alternating":  # it gave up rounds to keep its last pass
        assert len(model.measurements_) == len(X)
        assert model.measurements_.shots >= 64


def test_a_plan_leaves_most_of_a_shared_cap_for_later_calls(ibm):
    rows, labels = make_moons(3000, noise=0.2, random_state=0)
    model = QNNClassifier(**SMALL, backend="ibm")
    with shared_cap(24):
        shared = model.plan(rows, labels)
        own = model.set_params(max_qpu_seconds=24).plan(rows, labels)
    assert shared.refusal is own.refusal is None
    # Bills of 1.5 times the estimate must fit too.
    assert shared.cost.qpu_seconds <= 8
    assert own.cost.qpu_seconds == 16


def test_a_rerun_under_a_higher_cap_goes_on_with_the_jobs_that_it_paid_for(ibm):
    settings = SMALL | {"solver": "alternating", "max_epochs": 3, "backend": "ibm"}
    ibm.fates = {1: "cancel"}
    with pytest.raises(LearnobsError, match="cancelled"):
        QNNClassifier(**settings, max_qpu_seconds=16).fit(X, y)
    model = QNNClassifier(**settings, max_qpu_seconds=100).fit(X, y)
    assert [job.id for job in model.jobs_] == [job.id for job in ibm.completed]
    assert model.trained_with_["shots"] < model.plan(X, y).shots


def test_a_job_that_was_submitted_under_a_cap_is_collected_without_it(ibm):
    ibm.queued_polls = 10**9
    QNNClassifier(**SMALL, backend="ibm", max_qpu_seconds=8).submit(X, y)
    ibm.queued_polls = 0
    QNNClassifier(**SMALL, backend="ibm").fit(X, y)
    assert len(ibm.jobs) == 1


def test_a_fit_is_read_again_unless_told_otherwise(ibm):
    first = QNNClassifier(**SMALL, backend="ibm").fit(X, y)
    again = QNNClassifier(**SMALL, backend="ibm", class_weight={0: 2}).fit(X, 1 - y)
    assert len(ibm.jobs) == 1
    assert again.usage_.qpu_seconds == 0
    assert_array_equal(again.measurements_.bits, first.measurements_.bits)
    assert [job.id for job in again.jobs_] == [ibm.jobs[0].id]
    QNNClassifier(**SMALL, backend="ibm", reuse=False).fit(X, y)
    first.refit_observables(X, y)
    assert len(ibm.jobs) == 3


def test_the_measurements_give_the_training_outputs(ibm):
    model = QNNRegressor(**SMALL, backend="ibm").fit(X, y)
    (operator,) = model.observables_
    outputs = model.measurements_.expectations(operator.paulis.to_labels()) @ operator.coeffs.real
    assert 1 - np.mean((outputs - y) ** 2) / y.var() == pytest.approx(model.history_[-1]["score"])
    model.set_params(solver="gradient", max_epochs=1, batch_size=60).fit(X, y)
    assert model.measurements_.bits is not None


@pytest.mark.parametrize(
    ("solver", "jobs"), [("observable", 1), ("alternating", 2), ("gradient", 3)]
)
def test_submitted_jobs_are_collected_and_none_is_sent_twice(ibm, solver, jobs):
    def model():
        settings = SMALL | {"solver": solver, "max_epochs": 2, "batch_size": 60}
        return QNNClassifier(**settings, backend="ibm")

    for sent in range(1, jobs + 1):
        ibm.queued_polls = 10**9
        ticket = (waiting := model()).submit(X, y, X_test=X[:9])
        assert len(ibm.jobs) == sent
        assert not ticket.done()
        assert hasattr(waiting, "model_") == (sent == 3)
        ibm.drain()
    ibm.queued_polls = 0
    found = (fitted := model()).fit_and_predict(X, y, X[:9])
    assert len(ibm.jobs) == jobs
    assert found.usage.qpu_seconds + fitted.usage_.qpu_seconds <= ibm.billed
    assert_allclose(found.probabilities.sum(axis=1), 1)
