"""The classical models that a user would try first, to set beside every quantum score."""

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer
from sklearn.multioutput import MultiOutputRegressor
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from qiskit_learnobs.arrays import AnyArray

KERNEL_ROWS = 5_000  # an RBF machine's time grows with the square of its rows, or faster


class Baseline(NamedTuple):
    """A held-out score, and the model that reached it."""

    score: float
    model: str


def classical_baseline(
    X_train: ArrayLike,
    y_train: ArrayLike,
    X_test: ArrayLike,
    y_test: ArrayLike,
    *,
    classify: bool,
    scoring: str | None = None,
) -> Baseline:
    """The better of two default scikit-learn models on standardised features.

    They are logistic regression and an RBF SVC, or ridge and an RBF SVR with standardised
    targets. The RBF machine is fitted and scored on at most `KERNEL_ROWS` rows each, drawn with a
    fixed seed, and its name then says so. ``scoring`` names a scikit-learn scorer in place of
    accuracy or R². If that needs probabilities, which an SVC lacks, the linear model stands alone.
    """
    scorer = get_scorer(scoring or ("accuracy" if classify else "r2"))
    scaler = StandardScaler().fit(X_train)
    train, test = scaler.transform(X_train), scaler.transform(X_test)
    known, wanted = np.asarray(y_train), np.asarray(y_test)
    rows, test_rows = _subset(known, classify), _subset(wanted, False)
    suffix = f" on {len(rows):,} of the rows" if len(rows) < len(known) else ""
    if classify:
        linear, kernel, names = LogisticRegression(), SVC(), ("logistic regression", "RBF SVC")
    else:
        linear, names = Ridge(), ("ridge", "RBF SVR")
        kernel = TransformedTargetRegressor(SVR(), transformer=StandardScaler())
        kernel = kernel if known.ndim == 1 else MultiOutputRegressor(kernel)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the default model, as it is
        linear.fit(train, known)
    candidates = [Baseline(float(scorer(linear, test, wanted)), names[0])]
    if not _needs_probabilities(scoring):
        score = scorer(kernel.fit(train[rows], known[rows]), test[test_rows], wanted[test_rows])
        candidates.append(Baseline(float(score), names[1] + suffix))
    return max(candidates, key=lambda candidate: candidate.score)


def _needs_probabilities(scoring: str | None) -> bool:
    return any(part in (scoring or "") for part in ("log_loss", "brier", "roc_auc_ov"))


def _subset(target: AnyArray, classify: bool) -> AnyArray:
    """At most `KERNEL_ROWS` rows, with one of every class among them."""
    if len(target) <= KERNEL_ROWS:
        return np.arange(len(target))
    rank = np.random.default_rng(0).random(len(target))
    if classify:
        rank[np.unique(target, return_index=True)[1]] = -1
    return np.sort(np.argsort(rank)[:KERNEL_ROWS])
