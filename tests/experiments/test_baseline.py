import numpy as np
import pytest
from sklearn.datasets import make_circles
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from qiskit_learnobs.experiments import baseline
from qiskit_learnobs.experiments.baseline import classical_baseline

X, LABELS = make_circles(200, noise=0.2, factor=0.5, random_state=0)
X = X * [1, 1000]


@pytest.mark.parametrize(
    ("y", "classify", "model", "name"),
    [(LABELS, True, SVC(), "RBF SVC"), (X @ [2, 0.001], False, Ridge(), "ridge")],
)
def test_it_is_the_better_default_model_on_standardised_features(y, classify, model, name):
    expected = make_pipeline(StandardScaler(), model).fit(X[:150], y[:150]).score(X[150:], y[150:])
    found = classical_baseline(X[:150], y[:150], X[150:], y[150:], classify=classify)
    assert found == (pytest.approx(expected), name)


def test_the_kernel_regressor_does_not_depend_on_the_targets_units():
    y = np.hypot(X[:, 0], X[:, 1] / 1000)
    small, large = (
        classical_baseline(X[:150], t[:150], X[150:], t[150:], classify=False) for t in (y, y * 1e6)
    )
    assert large == (pytest.approx(small.score, abs=1e-3), "RBF SVR")


def test_the_kernel_machine_takes_a_sample_of_many_rows_and_says_so(monkeypatch):
    monkeypatch.setattr(baseline, "KERNEL_ROWS", 60)
    found = classical_baseline(X[:150], LABELS[:150], X[150:], LABELS[150:], classify=True)
    assert found.model == "RBF SVC on 60 of the rows"
    assert found.score > 0.7
