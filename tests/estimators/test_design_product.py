"""What the default model can learn, on problems whose answers are known."""

import numpy as np
import pytest
from sklearn.datasets import make_blobs, make_classification, make_moons, make_regression
from sklearn.metrics import log_loss, recall_score

from qiskit_learnobs import QNNClassifier, QNNRegressor


def held_out(model, X, y):
    half = len(X) // 2
    return model.fit(X[:half], y[:half]).score(X[half:], y[half:])


def normal(rows, features):
    return np.random.default_rng(0).normal(size=(rows, features))


def test_outputs_are_the_documented_sum_of_products_of_sines():
    X = normal(150, 3)
    model = QNNClassifier().fit(X, np.abs(X).argmax(axis=1))
    assert model.observable_family_.paulis.weights.max() == 3
    waves = -np.sin(model.encoding_(X) + model.weights_)
    expected = [
        sum(c.real * waves[:, z].prod(axis=1) for c, z in zip(B.coeffs, B.paulis.z, strict=True))
        for B in model.observables_
    ]
    np.testing.assert_allclose(model.decision_function(X), np.transpose(expected), atol=1e-10)


@pytest.mark.parametrize("num_qubits", [None, 4, 5])
def test_moons_on_a_small_budget(num_qubits):
    X, y = make_moons(1200, noise=0.2, random_state=0)
    model = QNNClassifier(num_qubits=num_qubits, max_shots=15_000, random_state=0)
    assert model.fit(X[:200], y[:200]).set_params(shots=1024).score(X[200:], y[200:]) > 0.94


@pytest.mark.parametrize(
    ("features", "rule"),
    [
        pytest.param(10, lambda X: (X**2).sum(axis=1) > 9.34, id="a sphere"),
        pytest.param(300, lambda X: X[:, 7] + X[:, 250] > 0, id="two of many"),
        pytest.param(60, lambda X: X[:, 7] * X[:, 50] > 0, id="a product of two of many"),
        pytest.param(30, lambda X: X.sum(axis=1) > 0, id="all a little"),
    ],
)
def test_it_finds_the_features_that_matter(features, rule):
    X = normal(1200, features)
    assert held_out(QNNClassifier(), X, rule(X)) > 0.88


def test_it_finds_a_curved_direction_that_no_feature_shows():
    X = normal(2400, 40)
    assert held_out(QNNClassifier(), X, np.abs(X.sum(axis=1)) > 0.674 * 40**0.5) > 0.75


def test_it_finds_a_signal_in_the_direction_of_least_variance():
    X = np.repeat(normal(800, 15), 2, axis=1)
    X[:, 0] += (signal := 0.1 * np.random.default_rng(1).normal(size=800))
    assert held_out(QNNClassifier(), X, signal > 0) > 0.85


def test_many_classes():
    X, y = make_blobs(400, 16, centers=20, cluster_std=2, random_state=0)
    assert held_out(QNNClassifier(), X, y) > 0.98


@pytest.mark.parametrize("shots", [None, 1024])
def test_a_line_and_a_wave_survive_being_moved_to_shots(shots):
    X = np.random.default_rng(0).uniform(-3, 3, (300, 1))
    y = np.c_[X, np.sin(2 * X)]
    model = QNNRegressor(random_state=0).fit(X[:150], y[:150])
    assert model.set_params(shots=shots).score(X[150:], y[150:]) > 0.98


def test_units_and_the_order_of_rows_do_not_matter():
    X = normal(200, 15)
    y = X[:, 0] * X[:, 1] + X[:, 2]
    other = X * np.geomspace(1e-6, 1e6, 15) + 5
    first = QNNRegressor().fit(X[:, :9], y).predict(X[:, :9])
    second = QNNRegressor().fit(other[::-1, :9], y[::-1]).predict(other[:, :9])
    np.testing.assert_allclose(first, second, atol=1e-6)


@pytest.mark.parametrize("features", [1, 8, 20])
@pytest.mark.parametrize("rows", [1, 2, 5])
def test_a_constant_target_is_returned_even_far_from_the_data(rows, features):
    model = QNNRegressor().fit(normal(rows, features), np.full(rows, 0.3))
    np.testing.assert_allclose(model.predict(100 * normal(9, features)), 0.3, atol=1e-6)


@pytest.mark.parametrize("features", [2, 6, 25])
@pytest.mark.parametrize("bend", [0, 0.5])
def test_the_clearest_rows_are_right(features, bend):
    X = normal(20_000, features)
    y = X[:, 0] > bend * np.cos(2 * X[:, 1])
    clear = np.abs(X[:, 0]) > 2.5
    assert QNNClassifier().fit(X[:300], y[:300]).score(X[clear], y[clear]) == 1


def test_a_threshold_holds_at_and_past_both_ends():
    X = np.linspace(56, 143, 200)[:, None]
    model = QNNClassifier().fit(X, X[:, 0] > 100)
    assert model.predict([[-1e6], [55], [140], [1e6]]).tolist() == [False, False, True, True]


def test_the_top_of_a_skewed_feature_is_kept():
    X = 30 * np.exp(normal(5_000, 1))
    X[0] = 1_418
    amounts = np.array([400, 600, 1_000])
    predicted = QNNRegressor().fit(X, X[:, 0]).predict(amounts[:, None])
    np.testing.assert_allclose(predicted, amounts, rtol=0.01)


def test_the_top_of_a_skewed_feature_is_kept_beside_a_curve():
    X = np.exp(normal(800, 2))
    model = QNNRegressor().fit(X, X[:, 0] + 3 * np.tanh(3 * np.log(X[:, 1])))
    assert not model.encoding_.straight.all()
    np.testing.assert_allclose(model.predict([[10, 1], [18, 1]]), [10, 18], rtol=0.1)


def test_a_rare_class_in_the_tail_is_found():
    X = np.exp(normal(20_000, 4))
    y = X[:, 0] > np.quantile(X[:, 0], 0.99)
    model = QNNClassifier().fit(X[:10_000], y[:10_000])
    assert recall_score(y[10_000:], model.predict(X[10_000:])) > 0.9


def test_a_line_goes_on_past_the_data():
    X = np.arange(200.0)[:, None]
    model = QNNRegressor().fit(X, 2 * X[:, 0])
    np.testing.assert_allclose(model.predict([[230], [250]]), [460, 500], rtol=0.01)


@pytest.mark.parametrize("curve", [lambda x: 2 * x, np.sqrt, np.square, lambda x: np.exp(x / 40)])
def test_a_rising_curve_never_falls_past_the_data(curve):
    X = np.arange(200.0)[:, None]
    model = QNNRegressor().fit(X, curve(X[:, 0]))
    beyond = np.r_[-1e5, -200:1:10, 199:400:10, 1e5][:, None]
    assert np.diff(model.predict(beyond)).min() > -1e-9


def test_few_rows_of_a_linear_law_get_the_linear_model():
    X = normal(1_050, 5)
    X, y = X[:, :4], X[:, :4].sum(axis=1) + 0.1 * X[:, 4]
    model = QNNRegressor().fit(X[:50], y[:50])
    assert model.score(X[50:], y[50:]) > 0.995
    assert model.circuit_.num_qubits == 4


@pytest.mark.parametrize("shots", [None, 1_024])
def test_repeating_every_row_changes_nothing(shots):
    X, y = make_regression(700, 6, noise=30, random_state=0)
    once, thrice = np.arange(200), np.tile(np.arange(200), 3)
    scores, losses = [], []
    for rows in (once, thrice):
        settings = {"shots": shots, "random_state": 0}
        scores.append(QNNRegressor(**settings).fit(X[rows], y[rows]).score(X[200:], y[200:]))
        model = QNNClassifier(**settings).fit(X[rows], y[rows] > 0)
        losses.append(log_loss(y[200:] > 0, model.predict_proba(X[200:])))
    np.testing.assert_allclose(*np.c_[scores, losses], atol=1e-9 if shots is None else 0.02)


@pytest.mark.parametrize("features", [3, 30])
def test_weights_equal_repeated_rows(features):
    X, weight = normal(60, features), np.random.default_rng(1).integers(4, size=60)
    y, copies = np.abs(X[:, :3]).argmax(axis=1), np.repeat(np.arange(60), weight)[::-1]
    weighted = QNNClassifier().fit(X, y, sample_weight=weight)
    repeated = QNNClassifier().fit(X[copies], y[copies])
    np.testing.assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X), rtol=1e-7)


@pytest.mark.parametrize("levels", [2, 8, 40])
def test_categories_that_recur_are_learned(levels):
    level = np.random.default_rng(0).integers(levels, size=1_600)
    y = 3 * np.cos(level**2) + 0.3 * normal(1_600, 1)[:, 0]
    assert held_out(QNNRegressor(), np.eye(levels)[level], y) > 0.8


def test_random_labels_get_even_chances():
    confidence = []
    for seed in range(4):
        X = np.random.default_rng(seed).normal(size=(300, 500))
        model = QNNClassifier().fit(X[:100], np.arange(100) % 2)
        confidence.append(model.predict_proba(X[100:]).max(axis=1).mean())
    assert np.mean(confidence) < 0.6


def test_a_weak_signal_in_more_features_than_rows_is_not_overrated():
    X = normal(1_150, 300)
    y = X.sum(axis=1) > 0
    model = QNNClassifier().fit(X[:150], y[:150])
    for _ in range(2):
        assert log_loss(y[150:], model.predict_proba(X[150:])) < np.log(2)
        model.refit_observables(X[:150], y[:150])


def test_one_more_qubit_keeps_the_pairs():
    X, y = make_classification(800, 30, n_informative=22, random_state=0)
    assert min(held_out(QNNClassifier(num_qubits=each), X, y) for each in (27, 28)) > 0.82


def test_the_penalty_and_class_weights_leave_the_circuits_alone():
    X, y = make_moons(100, noise=0.2, random_state=0)
    first = QNNClassifier().fit(X, y)
    second = QNNClassifier(alpha=0.1, penalty="l1", class_weight={0: 1, 1: 9}).fit(X, y)
    np.testing.assert_array_equal(first.encoding_(X), second.encoding_(X))
    assert first.observable_family_ == second.observable_family_


def test_few_shots_get_qubits_that_swing_further():
    X = normal(300, 4)
    swings = [
        np.sin(QNNRegressor(shots=shots, random_state=0).fit(X, X.sum(axis=1)).encoding_(X)).std()
        for shots in (None, 16)
    ]
    assert swings[1] > 1.5 * swings[0]
