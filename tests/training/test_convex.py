import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, softmax
from sklearn.linear_model import Lasso, LogisticRegression

from qiskit_learnobs import Observables
from qiskit_learnobs.training import convex
from qiskit_learnobs.training.convex import CONVEX_LOSSES, PENALTIES, solve_observable, thin_table
from qiskit_learnobs.training.losses import LOSSES

ONE_QUBIT = Observables.from_paulis(["I", "Z"])


def solve(table, targets, family, loss, train=np.inf, predict=np.inf, **settings):
    ones = np.ones(table.shape[1])
    solution = solve_observable(
        table,
        targets,
        family,
        loss=loss,
        train_samples=train * ones,
        predict_samples=predict * ones,
        **settings,
    )
    return solution.coefficients, solution


def random_table(rng, rows, family):
    return np.c_[np.ones(rows), rng.uniform(-1, 1, (rows, len(family.paulis) - 1))]


def measured(rng, table, shots):
    return 2 * rng.binomial(shots, (1 + table) / 2) / shots - 1


def draw_classes(rng, logits):
    return rng.multinomial(1, softmax(logits, axis=1)).astype(float)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("rows", [12, 80])  # fewer and more than the Paulis
@pytest.mark.parametrize(
    "family",
    [Observables.full(2, 2), Observables.local(3, 2, 2), Observables.local(3, 3, 2)],
    ids=repr,
)
def test_it_finds_the_minimum_of_the_stated_objective(family, rows, loss):
    rng = np.random.default_rng(0)
    table = random_table(rng, rows, family)
    targets = np.eye(family.num_outputs)[np.arange(rows) % family.num_outputs]
    weights = family.paulis.weights
    penalty = 0.01 * 4.0 ** (weights - 1) * (weights > 0) + 0.05 * (1 - table**2).mean(axis=0)

    def objective(c):
        c = c.reshape(family.free.shape) * family.free
        value, cotangent = LOSSES[loss](table @ c.T, targets)
        slope = (cotangent.T @ table + 2 * penalty * c) * family.free
        return value + np.sum(penalty * c**2), slope.ravel()

    best = minimize(objective, np.zeros(family.free.size), jac=True, tol=1e-10)
    c, _ = solve(
        table,
        targets,
        family,
        loss,
        strength=0.01,
        profile=4.0 ** np.arange(-1, 3),
        variance_penalty=0.05,
    )
    assert objective(c)[0] == pytest.approx(best.fun, abs=1e-6)
    assert not c[~family.free].any()


def test_it_is_scikit_learns_logistic_regression():
    rng, family = np.random.default_rng(1), Observables.from_paulis(["I", "X", "Y", "Z"], 3)
    table = random_table(rng, 300, family)
    targets = draw_classes(rng, table @ rng.normal(size=(4, 3)))
    c, _ = solve(table, targets, family, "cross_entropy", strength=0.002)
    theirs = LogisticRegression(alpha=2 * 300 * 0.002, tol=1e-10)
    theirs.fit(table[:, 1:], targets.argmax(axis=1))
    np.testing.assert_allclose(c[:, 1:], theirs.coef_, atol=1e-4)


@pytest.mark.parametrize("size", [1, 1e-3])
def test_it_recovers_an_observable_however_little_the_table_varies(size):
    rng, family = np.random.default_rng(2), Observables.full(2, 2)
    table = random_table(rng, 200, family) * np.r_[1, np.full(15, size)]
    truth = rng.normal(size=(2, 16)) / np.r_[1, np.full(15, size)]
    c, _ = solve(table, table @ truth.T, family, "squared_error")
    assert (table @ (c - truth).T).std() < 0.005 * (table @ truth.T).std()


def test_it_fits_almost_nothing_to_random_labels():
    rng, family = np.random.default_rng(3), Observables.full(3, 2)
    targets = np.eye(2)[rng.integers(2, size=100)]
    c, _ = solve(random_table(rng, 100, family), targets, family, "cross_entropy")
    chances = softmax(random_table(rng, 500, family) @ c.T, axis=1)
    assert chances[:, 0].std() < 0.1


@pytest.mark.parametrize("search_rows", [6_000, 500])
def test_probabilities_are_calibrated(search_rows, monkeypatch):
    monkeypatch.setattr(convex, "SEARCH_ROWS", search_rows)
    rng, family = np.random.default_rng(4), Observables.full(2, 4)
    table, truth = random_table(rng, 4000, family), rng.normal(size=(16, 4))
    c, _ = solve(table, draw_classes(rng, table @ truth), family, "cross_entropy")
    error = softmax(table @ c.T, axis=1) - softmax(table @ truth, axis=1)
    assert np.abs(error).mean() < 0.02


@pytest.mark.parametrize(("train", "predict"), [(4, np.inf), (4, 4), (np.inf, 4), (4, 16)])
def test_the_slope_suits_the_noise_of_predictions_and_not_that_of_training(train, predict):
    rng = np.random.default_rng(5)
    exact = random_table(rng, 5000, ONE_QUBIT)
    table = exact if train == np.inf else measured(rng, exact, train)
    c, _ = solve(table, exact[:, 1:], ONE_QUBIT, "squared_error", train, predict)
    signal, noise = 1 / 3, 2 / 3 / predict
    assert c[0, 1] == pytest.approx(signal / (signal + noise), abs=0.06)


def test_undoing_noise_stays_bounded_when_the_table_is_all_noise():
    rng, family = np.random.default_rng(6), Observables.full(2, 1)
    for _ in range(20):
        table = measured(rng, np.c_[np.ones(40), np.zeros((40, 15))], 2)
        c, _ = solve(table, rng.normal(size=(40, 1)), family, "squared_error", train=2)
        assert np.abs(c).max() < 3


def test_vanishing_paulis_and_classes_without_rows_stay_harmless():
    rng, family = np.random.default_rng(7), Observables.full(1, 3)
    table = random_table(rng, 60, family)
    table[:, 2] = 0
    labels = (table[:, 1] > 0).astype(int)
    c, _ = solve(table, np.eye(3)[labels], family, "cross_entropy")
    assert not c[:, 2].any()
    assert np.abs(c).max() < 200
    assert np.mean((table @ c.T).argmax(axis=1) == labels) > 0.95


def noisy_targets(rng, table, loss, outputs=3):
    logits = table[:, 1 : 1 + outputs] * 3
    if loss == "squared_error":
        return logits + rng.normal(size=logits.shape)
    return (
        draw_classes(rng, logits)
        if loss == "cross_entropy"
        else rng.binomial(1, expit(logits)) * 1.0
    )


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", CONVEX_LOSSES)
@pytest.mark.parametrize("rows", [14, 90])
def test_weights_equal_repeated_rows_in_any_order(rows, loss, penalty):
    rng, family = np.random.default_rng(8), Observables.full(2, 3)
    table = random_table(rng, rows, family)
    targets, weight = noisy_targets(rng, table, loss), rng.integers(5, size=rows)
    copies = rng.permutation(np.repeat(np.arange(rows), weight))
    weighted, _ = solve(table, targets, family, loss, sample_weight=weight, penalty=penalty)
    repeated, _ = solve(table[copies], targets[copies], family, loss, penalty=penalty)
    np.testing.assert_allclose(weighted, repeated, atol=1e-9)


def test_weights_are_those_of_scikit_learns_logistic_regression():
    rng, family = np.random.default_rng(9), Observables.from_paulis(["I", "X", "Y", "Z"], 3)
    table, weight = random_table(rng, 300, family), rng.exponential(size=300)
    targets, by_class = noisy_targets(rng, table, "cross_entropy"), np.array([1, 2, 5.0])
    c, _ = solve(
        table,
        targets,
        family,
        "cross_entropy",
        strength=0.002,
        sample_weight=weight,
        class_weight=by_class,
    )
    total = weight @ targets @ by_class
    theirs = LogisticRegression(
        alpha=2 * total * 0.002, tol=1e-10, class_weight=dict(enumerate(by_class))
    )
    theirs.fit(table[:, 1:], targets.argmax(axis=1), sample_weight=weight)
    np.testing.assert_allclose(c[:, 1:], theirs.coef_, atol=1e-4)


def test_independent_logits_are_one_logistic_regression_each():
    rng, family = np.random.default_rng(10), Observables.from_paulis(["I", "X", "Y", "Z"], 2)
    table = random_table(rng, 300, family)
    targets = noisy_targets(rng, table, "binary_cross_entropy", 2)
    c, _ = solve(table, targets, family, "binary_cross_entropy", strength=0.002)
    for ours, column in zip(c, targets.T, strict=True):
        theirs = LogisticRegression(alpha=2 * 300 * 0.002, tol=1e-10).fit(table[:, 1:], column)
        np.testing.assert_allclose(ours[1:], theirs.coef_[0], atol=1e-4)


def test_copies_that_differ_by_shot_noise_do_not_fool_the_search():
    rng, family = np.random.default_rng(11), Observables.full(3, 1)
    exact, fresh = random_table(rng, 50, family), random_table(rng, 500, family)
    groups = np.repeat(np.arange(50), 3)
    table, targets = measured(rng, exact[groups], 1024), rng.normal(size=(50, 1))[groups]
    fooled, _ = solve(table, targets, family, "squared_error", 1024)
    grouped, _ = solve(table, targets, family, "squared_error", 1024, groups=groups)
    assert (fresh @ grouped.T).std() < 0.3 < 1 < (fresh @ fooled.T).std()


def test_a_few_rows_that_recur_are_learned():
    a, b = np.random.default_rng(12).choice([-1.0, 1.0], (2, 400))
    table, targets = np.c_[np.ones(400), a, b, a * b], np.c_[a == b, a != b] * 1.0
    c, _ = solve(
        table, targets, Observables.from_paulis(["II", "IZ", "ZI", "ZZ"], 2), "cross_entropy"
    )
    assert np.abs(softmax(table @ c.T, axis=1) - targets).max() < 0.05


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", CONVEX_LOSSES)
def test_the_chosen_strength_gives_the_same_fit_and_a_greater_one_a_smaller(loss, penalty):
    rng, family = np.random.default_rng(13), Observables.full(2, 3)
    table = random_table(rng, 150, family)
    problem = table, noisy_targets(rng, table, loss), family, loss
    c, solution = solve(*problem, penalty=penalty)
    same, near, small = (
        solve(*problem, penalty=penalty, strength=factor * solution.strength)[0]
        for factor in (1, 1.001, 10)
    )
    np.testing.assert_array_equal(same, c)
    np.testing.assert_allclose(near, c, atol=0.05)
    assert np.abs(small[:, 1:]).sum() < 0.95 * np.abs(c[:, 1:]).sum()


@pytest.mark.parametrize("rows", [12, 200])
def test_l1_is_scikit_learns_lasso(rows):
    rng, family = np.random.default_rng(14), Observables.full(2, 1)
    table = random_table(rng, rows, family) / 2 + 0.5
    targets = noisy_targets(rng, table, "squared_error", 1)
    c, _ = solve(
        table, targets, family, "squared_error", penalty="l1", strength=0.04, profile=np.ones(3)
    )
    theirs = Lasso(alpha=0.02, tol=1e-12).fit(table[:, 1:], targets)
    np.testing.assert_allclose(c[0], np.r_[theirs.intercept_, theirs.coef_], atol=1e-4)


@pytest.mark.parametrize("loss", CONVEX_LOSSES)
def test_l1_finds_the_few_paulis_that_matter_among_more_than_the_rows(loss):
    rng, family = np.random.default_rng(15), Observables.full(4, 2)
    table = random_table(rng, 200, family)
    signal = table[:, 1] - table[:, 5]
    c, _ = solve(table, np.c_[signal > 0, signal <= 0] * 1.0, family, loss, penalty="l1")
    assert set(np.argsort(-np.abs(c[0, 1:]))[:2] + 1) == {1, 5}
    assert np.count_nonzero(c[0]) < 30


@pytest.mark.parametrize("loss", CONVEX_LOSSES)
def test_a_thinned_table_is_measured_once_and_gives_the_true_observable(loss, monkeypatch):
    monkeypatch.setattr(convex, "HELD_ENTRIES", 16 * 4_000)
    rng, family, asked = np.random.default_rng(16), Observables.full(2, 3), []
    table = random_table(rng, 20_000, family)
    targets = noisy_targets(rng, table, loss)

    def measure(rows):
        asked.extend(rows)
        return table[rows]

    rows, kept, weight = thin_table(measure, targets, family, loss=loss)
    assert sorted(asked) == list(range(20_000))
    assert len(rows) < 4_100
    thinned, _ = solve(kept, targets[rows], family, loss, sample_weight=weight)
    np.testing.assert_allclose(
        thinned,
        3 * np.eye(16)[1:4] - (loss == "cross_entropy") * np.eye(16)[1:4].sum(axis=0),
        atol=0.2,
    )


@pytest.mark.parametrize("penalty", PENALTIES)
def test_it_recovers_a_chain_from_fewer_rows_than_paulis(penalty):
    rng, family = np.random.default_rng(17), Observables.chain(12, 1, locality=2, period=2)
    table, truth = random_table(rng, 70, family), family.random(rng)
    targets = table @ family.coefficients(truth).T
    c, _ = solve(table, targets, family, "squared_error", penalty=penalty)
    np.testing.assert_allclose(family.from_coefficients(c), truth, atol=0.02)


def test_the_search_allows_for_the_noise_of_predictions():
    rng, family = np.random.default_rng(18), Observables.from_paulis(["I", "Z"], 2)
    exact = random_table(rng, 2_000, family) * [1, 0.3]
    targets = draw_classes(rng, np.c_[np.zeros(2_000), 30 * exact[:, 1]])
    noisy = measured(rng, exact, 8)
    blind, aware = (
        LOSSES["cross_entropy"](noisy @ c.T, targets)[0]
        for c, _ in (solve(exact, targets, family, "cross_entropy", predict=n) for n in (np.inf, 8))
    )
    assert aware < np.log(2) < 1.5 < blind
