import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.quantum_info import SparsePauliOp
from sklearn.datasets import make_blobs, make_moons
from sklearn.metrics import log_loss, recall_score

from qiskit_learnobs import Observables, QNNClassifier, QNNRegressor, from_dict, layered_circuit
from qiskit_learnobs.training.losses import LOSSES, loss_function

X, y = make_moons(90, noise=0.25, random_state=0)
PAPER = {"circuit": layered_circuit(4, 2, 2), "observable": "local", "random_state": 0}
SOLVERS = ["gradient", "observable", "alternating"]


def test_one_hot_targets_give_the_same_model_and_come_back_one_hot():
    rows, labels = make_blobs(45, centers=3, random_state=0)
    plain = QNNClassifier(**PAPER, max_epochs=2).fit(rows, labels)
    one_hot = QNNClassifier(**PAPER, max_epochs=2).fit(rows, np.eye(3)[labels])
    assert_array_equal(one_hot.predict(rows), np.eye(3)[plain.predict(rows)])
    assert_allclose(one_hot.predict_proba(rows), plain.predict_proba(rows))


@pytest.mark.parametrize("solver", SOLVERS)
def test_several_labels_share_one_measurement(solver):
    labels = np.column_stack([X[:, 0] > 0.5, X[:, 1] > 0.2]).astype(int)
    settings = PAPER | {"observable": "pairs", "solver": solver, "shots": 256, "max_epochs": 8}
    model = QNNClassifier(**settings).fit(X, labels)
    assert model.usage_ == QNNClassifier(**settings).estimate_cost(X, y)
    exact = from_dict(model.to_dict())
    assert np.mean(exact.predict(X) == labels) > 0.9
    assert_allclose(exact.predict_proba(X), 1 / (1 + np.exp(-exact.decision_function(X))))
    assert np.mean(model.set_params(adaptive_shots=True).predict(X) == exact.predict(X)) > 0.95


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_weight_counts_as_copies_of_its_row(solver):
    copies = np.arange(len(X)) % 3
    settings = PAPER | {"solver": solver, "batch_size": 999, "max_epochs": 3, "alpha": "auto"}
    weighted = QNNRegressor(**settings).fit(X, X[:, 0] ** 2, sample_weight=copies)
    repeated = QNNRegressor(**settings).fit(X.repeat(copies, 0), X.repeat(copies, 0)[:, 0] ** 2)
    assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-5)
    assert weighted.usage_.circuits < repeated.usage_.circuits


@pytest.mark.parametrize("solver", SOLVERS)
def test_class_weight_moves_the_boundary(solver):
    def recall(class_weight):
        model = QNNClassifier(**PAPER, solver=solver, max_epochs=5, class_weight=class_weight)
        return recall_score(y, model.fit(X, y).predict(X))

    assert recall({1: 20}) > recall({0: 20}) + 0.15


def test_balanced_weights_are_the_inverse_shares_and_are_saved():
    rows = np.flatnonzero((y == 0) | (np.arange(len(y)) % 4 == 0))
    shares = dict(enumerate(len(rows) / 2 / np.bincount(y[rows])))
    balanced, named = (
        QNNClassifier(**PAPER, solver="observable", class_weight=each).fit(X[rows], y[rows])
        for each in ("balanced", shares)
    )
    assert_allclose(balanced.decision_function(X), named.decision_function(X), atol=1e-8)
    assert from_dict(named.to_dict()).class_weight == shares


def test_alpha_is_found_kept_and_obeyed():
    found = QNNClassifier(**PAPER, solver="observable").fit(X, y)
    again = QNNClassifier(**PAPER, solver="observable", alpha=found.alpha_).fit(X, y)
    strong = QNNClassifier(**PAPER, solver="observable", alpha=100.0).fit(X, y)
    assert_allclose(again.decision_function(X), found.decision_function(X), atol=1e-4)
    assert log_loss(y, strong.predict_proba(X)) == pytest.approx(np.log(2), abs=0.01)
    assert from_dict(found.to_dict()).alpha_ == found.alpha_


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_the_gradient_solver_obeys_alpha(penalty):
    settings = PAPER | {"solver": "gradient", "observable_learning_rate": 0.03}
    model = QNNClassifier(**settings, alpha=5.0, penalty=penalty).fit(X, y)
    assert model.decision_function(X).std() < 0.1


def test_l1_gives_fewer_terms():
    def terms(penalty):
        settings = PAPER | {"observable": "pairs", "solver": "observable", "penalty": penalty}
        return np.count_nonzero(QNNClassifier(**settings).fit(X, y).observables_[1].coeffs)

    assert terms("l1") < terms("l2") / 2


@pytest.mark.parametrize("name", LOSSES)
def test_weighted_losses_match_repeats_and_finite_differences(name):
    rng = np.random.default_rng(0)
    outputs, targets, copies = rng.normal(size=(4, 3)), np.eye(3)[[0, 1, 2, 0]], [1, 3, 0, 2]
    value, slopes = LOSSES[name](outputs, targets, np.array(copies) / 1.5)
    assert value == pytest.approx(
        LOSSES[name](outputs.repeat(copies, 0), targets.repeat(copies, 0))[0]
    )
    own = loss_function(lambda f, t: LOSSES[name](f, t)[0])
    assert_allclose(own(outputs, targets, np.array(copies) / 1.5)[1], slopes, atol=1e-8)


def test_a_loss_of_ones_own_is_what_is_minimised():
    noise = np.random.default_rng(0).normal(size=len(X))

    def pinball(outputs, targets):
        return np.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets))

    model = QNNRegressor(**PAPER, loss=pinball, observable_learning_rate=0.05).fit(X, noise)
    assert model.trained_with_["solver"] == "gradient"
    assert np.mean(model.predict(X) > noise) == pytest.approx(0.9, abs=0.08)
    assert_allclose(from_dict(model.to_dict()).predict(X), model.predict(X))


@pytest.mark.parametrize(("size", "shift"), [(1, 0), (50, 1000)])
def test_a_fixed_operator_reaches_its_targets_and_stays_as_given_if_it_can(size, shift):
    operator = SparsePauliOp(["Z", "I"], [2.0, 0.5])
    angles = np.linspace(-3, 3, 60)[:, None]
    targets = shift + size * (0.5 + 2 * np.cos(angles[:, 0] + 0.7))
    family = Observables.fixed([operator])
    model = QNNRegressor(layered_circuit(1, 1), observable=family, initial_weights=[0.0])
    assert model.fit(angles, targets).score(angles, targets) > 0.99
    assert model.observables_[0].equiv(operator) == (size == 1)
    assert from_dict(model.to_dict()).observables_ == model.observables_


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"sample_weight": -np.ones(90)}, "negative"),
        ({}, {"sample_weight": np.ones(3)}, r"shaped \(90,\)"),
        ({"class_weight": {"yes": 2}}, {}, r"names \['yes'\]"),
        ({"class_weight": "balance"}, {}, "balanced"),
        ({"alpha": -1}, {}, "alpha"),
        ({"max_settings": 1, "solver": "gradient"}, {}, "max_settings is learned in a convex"),
        ({"loss": np.subtract, "solver": "observable"}, {}, 'needs solver="gradient"'),
        ({"loss": lambda f, t: np.ones(3)}, {}, "a loss for each row"),
        ({}, {"X_val": X}, "go together"),
        ({}, {"X_val": X, "y_val": y + 5}, "not among the classes"),
        ({}, {"y": np.column_stack([y, 2 * y])}, "only 0 and 1"),
    ],
)
def test_bad_input_is_named(settings, arguments, message):
    with pytest.raises(ValueError, match=message):
        QNNClassifier(**PAPER, **settings).fit(**{"X": X, "y": y} | arguments)
