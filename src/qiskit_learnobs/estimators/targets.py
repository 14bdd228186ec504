"""From ``y`` to a column for each output, and from measured outputs back to predictions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field
from scipy.sparse import issparse
from scipy.special import expit, softmax
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import assert_all_finite, check_array, column_or_1d

from qiskit_learnobs.arrays import AnyArray, Array, Indices, real_array
from qiskit_learnobs.errors import check_amount
from qiskit_learnobs.limits import MAX_TABLE_ENTRIES

Form = Literal["labels", "one-hot", "multi-label"]


@dataclass(frozen=True, eq=False)
class Classes:
    """A classifier's outputs: output k is the logit of ``labels[k]``.

    ``form`` says how ``y`` came, and so how predictions go back: as labels, or as a matrix of
    0 and 1 with a single 1 in each row (one-hot) or with any number (multi-label).
    """

    labels: AnyArray
    form: Form = "labels"

    @property
    def loss(self) -> str:
        return "binary_cross_entropy" if self.form == "multi-label" else "cross_entropy"

    def encode(self, y: AnyArray) -> Array:
        """Shaped (rows, classes), with 1 where a row has the class."""
        count = len(self.labels)
        if (y.ndim == 1) != (self.form == "labels") or y.shape[1:] not in ((), (count,)):
            expected = "a label a row" if self.form == "labels" else f"{count} columns of 0 and 1"
            raise ValueError(f"The model was fitted to {expected}, but y is shaped {y.shape}.")
        if len(y) * count > MAX_TABLE_ENTRIES // 4:
            raise ValueError(
                f"{len(y):,} rows × {count:,} classes is past the limit of "
                f"{MAX_TABLE_ENTRIES // 4:,}. If y is a quantity, use a regressor."
            )
        if y.ndim == 2:
            if self.form == "one-hot" and (y.sum(axis=1) != 1).any():
                raise ValueError("The model was fitted to one class a row, but y has other rows.")
            return y.astype(float)
        one_hot = y[:, None] == self.labels
        if not (known := one_hot.any(axis=1)).all():
            raise ValueError(
                f"y holds the label {y[~known].tolist()[0]!r}, which is not among the "
                f"classes {self.labels.tolist()}."
            )
        return one_hot.astype(float)

    def reported(self, coefficients: Array) -> Array:
        """The coefficients of what a prediction measures. Two classes need only a difference."""
        two = len(coefficients) == 2 and self.form != "multi-label"
        return np.diff(coefficients, axis=0) if two else coefficients

    def shaped(self, values: Array) -> Array:
        """The decision function, from the `reported` outputs."""
        return values[:, 0] if values.shape[1] == 1 else values

    def probabilities(self, values: Array) -> Array:
        """Shaped (rows, classes), from the `reported` outputs."""
        return expit(values) if self.form == "multi-label" else softmax(_logits(values), axis=1)

    def predictions(self, values: Array) -> AnyArray:
        """The classes in the form that ``y`` had, from the `reported` outputs."""
        if self.form == "multi-label":
            return (values > 0).astype(int)
        best = _logits(values).argmax(axis=1)
        return self.labels[best] if self.form == "labels" else (best[:, None] == self.labels) * 1

    def score(self, outputs: Array, targets: Array, weights: Array | None = None) -> float:
        """The accuracy of outputs (rows, classes) against encoded targets."""
        if self.form == "multi-label":
            right = ((outputs > 0) == targets).all(axis=1)
        else:
            right = outputs.argmax(axis=1) == targets.argmax(axis=1)
        return float(np.average(right, weights=weights))

    def to_record(self) -> dict[str, Any]:
        dtype = "str" if self.labels.dtype.kind == "U" else self.labels.dtype.name
        return {"classes": {"dtype": dtype, "values": self.labels, "form": self.form}}


@dataclass(frozen=True)
class Quantities:
    """A regressor's outputs: one for each column of a ``y`` with ``ndim`` dimensions."""

    ndim: int

    @property
    def loss(self) -> str:
        return "squared_error"

    def encode(self, y: Array) -> Array:
        return y.reshape(len(y), -1)

    def reported(self, coefficients: Array) -> Array:
        return coefficients

    def shaped(self, values: Array) -> Array:
        return values[:, 0] if self.ndim == 1 else values

    def predictions(self, values: Array) -> Array:
        return self.shaped(values)

    def score(self, outputs: Array, targets: Array, weights: Array | None = None) -> float:
        """R², as a mean over the targets. A constant target scores 0."""
        centred = targets - np.average(targets, axis=0, weights=weights)
        spread = np.average(centred**2, axis=0, weights=weights)
        errors = np.average((outputs - targets) ** 2, axis=0, weights=weights)
        return float(
            np.mean(1 - np.divide(errors, spread, out=np.ones(len(spread)), where=spread > 0))
        )

    def to_record(self) -> dict[str, Any]:
        return {"target_ndim": self.ndim}


Coding = Classes | Quantities


class Supervision(NamedTuple):
    """The ``targets`` (rows, outputs) and ``weights`` of the ``rows`` whose weight is not 0."""

    coding: Coding
    targets: Array
    weights: Array | None
    class_weights: Array | None
    rows: Indices | slice


def read_targets(
    y: Any,
    sample_weight: ArrayLike | None = None,
    *,
    classify: bool,
    class_weight: Any = None,
    known: Coding | None = None,
    classes: ArrayLike | None = None,
) -> Supervision:
    """Check and encode ``y``. A row of weight 0 counts as absent, and so is never measured.

    Args:
        known: The coding of a fitted model, which ``y`` must then fit.
        classes: All the labels, where ``y`` may hold only some.
    """
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if classify:
        y = _checked_labels(y)
    else:
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
    weights = _checked_weights(sample_weight, len(y))
    rows: Indices | slice = slice(None)
    if weights is not None and not weights.all():
        rows = np.flatnonzero(weights)
        y, weights = y[rows], weights[rows]
    if not classify:
        coding = known or Quantities(y.ndim)
        return Supervision(coding, coding.encode(y), weights, None, rows)

    found = known if isinstance(known, Classes) else _classes(y, classes)
    if classes is not None and not np.array_equal(np.unique(classes), found.labels):
        raise ValueError(f"classes={classes!r} is not the same as before: {found.labels!r}.")
    targets = found.encode(y)
    factors = (
        None if class_weight is None else _class_weights(class_weight, found, targets, weights)
    )
    return Supervision(found, targets, weights, factors, rows)


class _ClassesRecord(BaseModel):
    dtype: str = Field(pattern=r"^(str|object|bool|(u?int|float)(8|16|32|64))$")
    values: list[bool | int | float | str] = Field(min_length=2)
    form: Form = "labels"


def coding_from_record(record: Mapping[str, Any]) -> Coding:
    """The coding in a record that holds the keys of its ``to_record``."""
    if record.get("classes") is not None:
        classes = _ClassesRecord.model_validate(record["classes"])
        return Classes(np.array(classes.values, dtype=classes.dtype), classes.form)
    if record.get("target_ndim") not in (1, 2):
        raise ValueError("it has neither classes nor a target_ndim of 1 or 2.")
    return Quantities(record["target_ndim"])


def _checked_labels(y: Any) -> AnyArray:
    y = y.toarray() if issparse(y) else y
    if np.asarray(y).shape[1:] in ((), (1,)):
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        return y
    y = check_array(y, dtype=None, input_name="y")
    if type_of_target(y) != "multilabel-indicator" or not np.isin(y, (0, 1)).all():
        raise ValueError(
            f"Unknown label type: y is shaped {y.shape}, so it must hold only 0 and 1, with a "
            "column for each class. Otherwise pass one label a row."
        )
    return y


def _classes(y: AnyArray, classes: ArrayLike | None) -> Classes:
    if y.ndim == 2:
        single = (y.sum(axis=1) == 1).all()
        return Classes(np.arange(y.shape[1]), "one-hot" if single else "multi-label")
    labels = np.unique(y if classes is None else classes)
    if len(labels) < 2:
        raise ValueError(
            f"y has only one class, {labels.tolist()}; a classifier needs two or more."
        )
    return Classes(labels)


def _checked_weights(sample_weight: ArrayLike | None, rows: int) -> Array | None:
    if sample_weight is None:
        return None
    weights = real_array("sample_weight", sample_weight)
    if weights.shape not in ((), (rows,)):
        raise ValueError(f"sample_weight must be shaped ({rows},), as y is, got {weights.shape}.")
    if (weights < 0).any():
        raise ValueError(f"sample_weight must not be negative, got {weights.min():g}.")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row, so there is nothing to fit.")
    return weights * np.ones(rows)


def _class_weights(
    class_weight: Any, classes: Classes, targets: Array, weights: Array | None
) -> Array:
    """The weight of each class."""
    if classes.form == "multi-label":
        raise ValueError("class_weight needs one class a row. With several, use sample_weight.")
    weights = np.ones(len(targets)) if weights is None else weights
    labels = classes.labels.tolist()
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = weights @ targets
        factors = totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)
    elif isinstance(class_weight, Mapping):
        # A fold may lack a class, so a stray key is a mistake only beside an unnamed class.
        strays = [key for key in class_weight if key not in labels]
        if strays and any(label not in class_weight for label in labels):
            raise ValueError(f"class_weight names {strays}, but the classes are {labels}.")
        factors = np.array(
            [check_amount(f"class_weight[{each!r}]", class_weight.get(each, 1)) for each in labels]
        )
    else:
        raise ValueError(
            'class_weight must be None, "balanced" or a dict from labels to weights, '
            f"got {class_weight!r}."
        )
    if not (targets @ factors).any():
        raise ValueError("class_weight is zero for every row, so there is nothing to fit.")
    return factors


def _logits(values: Array) -> Array:
    return np.hstack([np.zeros(values.shape), values]) if values.shape[1] == 1 else values
