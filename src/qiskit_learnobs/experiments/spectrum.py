"""The price in shots of a learned observable's spectrum, from the exact simulator."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone, is_classifier

from qiskit_learnobs import from_dict
from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.errors import check_count

SETTLED_ERRORS = 2  # a class is settled when it leads by so many standard errors
SETTLED_SHARE = 0.95


class Margins(NamedTuple):
    """For each row: the leading class, its lead, and the lead's standard deviation in one shot.

    With more than two classes the deviation is an upper bound, the sum of the two leaders' own.
    """

    leader: Indices
    lead: Array
    deviation: Array


class PredictionVariance(NamedTuple):
    """What a fitted model's predictions cost.

    Attributes:
        eigenvalue_range: The largest eigenvalue of any output less the smallest.
        variance: Of the decision function or prediction in one shot, averaged over rows and
            outputs. The standard error with N shots is ``sqrt(variance / N)``.
        shots_to_settle: Per circuit, for 95% of the rows to be two standard errors from another
            class. NaN for a regressor.
    """

    eigenvalue_range: float
    variance: float
    shots_to_settle: float


def simulated(model: Any) -> Any:
    """A copy of a fitted model that runs on the exact simulator, and so can spend nothing."""
    return from_dict(model.to_dict())


def margins(classifier: Any, X: ArrayLike) -> Margins:
    """How far each row of ``X`` is from another class."""
    exact = simulated(classifier)
    outputs, deviations = exact.decision_function(X), np.sqrt(exact.output_variance(X))
    if outputs.ndim == 1:
        return Margins((outputs > 0).astype(np.intp), np.abs(outputs), deviations)
    best = np.argsort(outputs, axis=1)[:, -2:]
    lead = np.diff(np.take_along_axis(outputs, best, 1))[:, 0]
    return Margins(best[:, 1], lead, np.take_along_axis(deviations, best, 1).sum(axis=1))


def prediction_variance(model: Any, X: ArrayLike) -> PredictionVariance:
    """The spectrum of a fitted estimator, and the exact shot noise of its predictions on ``X``."""
    exact, shots = simulated(model), np.nan
    least, greatest = exact.observable_family_.spectral_range(exact.model_.coefficients)
    if is_classifier(exact):
        _, lead, deviation = margins(exact, X)
        needed = np.divide(deviation, lead, out=np.full(len(lead), np.inf), where=lead > 0)
        shots = (SETTLED_ERRORS * np.quantile(needed, SETTLED_SHARE, method="higher")) ** 2
    return PredictionVariance(
        greatest - least, float(exact.output_variance(X).mean()), float(shots)
    )


def variance_by_epoch(
    estimator: Any, X: ArrayLike, y: ArrayLike, X_test: ArrayLike, y_test: ArrayLike
) -> pd.DataFrame:
    """`prediction_variance` and the exact test score after each epoch of the gradient solver.

    It trains a clone of ``estimator`` on the built-in simulator, whatever its backend.
    """
    model = clone(estimator).set_params(backend="statevector", checkpoint=None)
    classes = {"classes": np.unique(y)} if is_classifier(model) else {}
    rows = []
    for epoch in range(1, check_count("max_epochs", model.max_epochs) + 1):
        model.partial_fit(X, y, **classes)
        score = simulated(model).score(X_test, y_test)
        rows.append((epoch, score, *prediction_variance(model, X_test)))
    return pd.DataFrame(rows, columns=["epoch", "score", *PredictionVariance._fields])
