"""Losses of ``outputs`` against ``targets``, both (rows, outputs), as a mean over the rows.

Each returns its value and its cotangent, the derivative by the outputs. ``weights``, shaped
(rows,), multiply the rows' losses.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from scipy.special import expit

from qiskit_learnobs.arrays import Array

Loss = Callable[[Array, Array, Array | None], tuple[float, Array]]


def cross_entropy(
    outputs: Array, targets: Array, weights: Array | None = None
) -> tuple[float, Array]:
    """``-Σ_k t_k·log softmax(f)_k``, for one-hot targets."""
    logits = outputs
    if np.vdot(outputs, outputs) > 700**2:  # exp might overflow or vanish
        logits = outputs - outputs.max(axis=1, keepdims=True)
    logits = logits - np.log(np.exp(logits).dot(_column_of_ones(outputs.shape[1])))
    share = _shares(outputs, weights)
    return -float(np.vdot(targets * share, logits)), (np.exp(logits) - targets) * share


def binary_cross_entropy(
    outputs: Array, targets: Array, weights: Array | None = None
) -> tuple[float, Array]:
    """``Σ_k log(1 + exp f_k) - t_k·f_k``: each output is the logit of a label of its own."""
    share = _shares(outputs, weights)
    value = np.sum((np.logaddexp(0, outputs) - targets * outputs) * share)
    return float(value), (expit(outputs) - targets) * share


def squared_error(
    outputs: Array, targets: Array, weights: Array | None = None
) -> tuple[float, Array]:
    """``Σ_k (f_k - t_k)²``."""
    residuals = outputs - targets
    weighted = residuals * _shares(outputs, weights)
    return float(np.vdot(weighted, residuals)), 2 * weighted


LOSSES: dict[str, Any] = {
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": binary_cross_entropy,
    "squared_error": squared_error,
}


def loss_function(loss: str | Callable[[Array, Array], Any]) -> Loss:
    """The loss of that name, or a user's function with its derivative added."""
    return LOSSES[loss] if isinstance(loss, str) else partial(_differentiated, loss)


def whiten(loss: str, outputs: Array, jacobian: Array) -> Array:
    """``R·J`` for a Jacobian (rows, outputs, parameters), where ``RᵀR`` is each row's Hessian."""
    if loss == "squared_error":
        return np.sqrt(2) * jacobian
    if loss == "binary_cross_entropy":
        return np.sqrt(expit(outputs) * expit(-outputs))[:, :, None] * jacobian
    weights = np.exp(outputs - outputs.max(axis=1, keepdims=True))[:, :, None]
    weights /= weights.sum(axis=1, keepdims=True)
    return np.sqrt(weights) * (jacobian - (weights * jacobian).sum(axis=1, keepdims=True))


def _differentiated(
    function: Callable[[Array, Array], Any], outputs: Array, targets: Array, weights: Array | None
) -> tuple[float, Array]:
    """Rows do not affect each other's loss, so one pair of calls differentiates a whole column."""

    def by_row(values: Array) -> Array:
        losses = np.asarray(function(values.copy(), targets.copy()), dtype=float)
        if losses.shape == ():  # a mean, which on a single row is that row's loss
            pairs = zip(values[:, None].copy(), targets[:, None].copy(), strict=True)
            losses = np.array([float(function(*pair)) for pair in pairs])
        if losses.shape not in (outputs.shape, outputs.shape[:1]):
            raise ValueError(
                "loss(outputs, targets) must return a loss for each row, or their mean, but for "
                f"outputs shaped {outputs.shape} it returned the shape {losses.shape}."
            )
        if not np.isfinite(losses).all():
            raise ValueError("loss(outputs, targets) returned NaN or infinity.")
        return losses.reshape(len(values), -1).sum(axis=1)

    steps = 1e-6 * np.maximum(np.abs(outputs), 1)
    slopes = [
        by_row(outputs + steps * column) - by_row(outputs - steps * column)
        for column in np.eye(outputs.shape[1])
    ]
    share = _shares(outputs, weights)
    value = np.sum(by_row(outputs)[:, None] * share)
    return float(value), np.column_stack(slopes) / (2 * steps) * share


def _shares(outputs: Array, weights: Array | None) -> float | Array:
    return 1 / len(outputs) if weights is None else weights[:, None] / len(outputs)


@cache
def _column_of_ones(size: int) -> Array:
    """A product with it sums short rows many times faster than ``sum`` does."""
    return np.ones((size, 1))
