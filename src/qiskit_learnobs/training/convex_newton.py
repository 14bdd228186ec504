"""Penalised linear fits by Newton's method, and their leave-one-out losses.

The objective is ``Σ_rows weight·loss(table @ c.T) + ½ Σ_kP penalty_P c_kP²``, where a row's
loss is its cross-entropy or half its squared error.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from qiskit_learnobs.arrays import AnyArray, Array, Indices, Mask

ROWS_AT_ONCE = 8_192
MAX_STEPS = 50


@dataclass(frozen=True)
class Problem:
    """A table (rows, P), targets (K, rows), and which coefficients (K, P) may be non-zero.

    Attributes:
        loss: "cross_entropy", "binary_cross_entropy" or "squared_error".
        weight, held: Each row's weight, and the part of it that validation leaves out.
        leak: What a row of the table gains when it is left out.
    """

    table: Array
    targets: Array
    free: Mask
    loss: str
    weight: Array
    held: Array
    leak: Array | None = None

    @property
    def logistic(self) -> bool:
        return self.loss != "squared_error"

    def losses(self, outputs: Array) -> tuple[Array, Array]:
        """Each row's weighted loss, and the predictions (K, rows): probabilities if logistic."""
        if self.loss == "squared_error":
            return 0.5 * self.weight * ((outputs - self.targets) ** 2).sum(0), outputs
        if self.loss == "binary_cross_entropy":
            losses = np.logaddexp(0, outputs) - self.targets * outputs
            return self.weight * losses.sum(0), expit(outputs)
        shifted = outputs - outputs.max(0)
        odds = np.exp(shifted)
        total = odds.sum(0)
        return self.weight * (np.log(total) - (self.targets * shifted).sum(0)), odds / total

    def curvatures(self, predictions: Array) -> Array:
        """Second derivatives of each row's unweighted loss by each output, shaped (K, rows)."""
        return predictions * (1 - predictions) if self.logistic else np.ones_like(predictions)

    def predict(self, coefficients: Array) -> Array:
        return self.losses(coefficients @ self.table.T)[1]


class Block(NamedTuple):
    """The inverse Hessian of some outputs: ``diag(base) + sign · rootᵀ root`` on ``columns``."""

    outputs: Indices
    columns: Indices
    base: Array
    sign: float
    root: Array

    def solve(self, vectors: Array) -> Array:
        return vectors * self.base + self.sign * (vectors @ self.root.T) @ self.root

    def diagonal(self) -> Array:
        return self.base + self.sign * np.einsum("jp,jp->p", self.root, self.root)

    def leverage(self, rows: Array) -> Array:
        """``xᵀ H⁻¹ x`` for each row ``x``."""
        turned = rows @ self.root.T
        value = self.sign * np.einsum("rj,rj->r", turned, turned)
        return value if self.sign > 0 else np.maximum(value + rows**2 @ self.base, 0)


def invert_hessian(problem: Problem, penalty: Array, coefficients: Array) -> list[Block]:
    """The Hessian's diagonal blocks, one per output, inverted. Equal blocks are shared."""
    curvatures = problem.curvatures(problem.predict(coefficients))
    active = np.flatnonzero(problem.free.any(1))
    groups: dict[int | bytes, list[int]] = {}
    for k in active.tolist():
        key = k if problem.logistic else problem.free[k].tobytes()
        groups.setdefault(key, []).append(k)
    blocks = []
    for outputs in groups.values():
        k = outputs[0]
        columns = np.flatnonzero(problem.free[k])
        inverse = _invert(problem, columns, curvatures[k], penalty[columns])
        blocks.append(Block(np.array(outputs), columns, *inverse))
    return blocks


def minimise(
    problem: Problem, penalty: Array, start: Array, blocks: list[Block], tolerance: float
) -> Array:
    """The coefficients (K, P) at the minimum, to within ``tolerance`` of the objective's value.

    Each Newton step is found by conjugate gradients, with ``blocks`` as the preconditioner.
    """
    c, outputs = start, start @ problem.table.T
    losses, predictions = problem.losses(outputs)
    value = losses.sum() + 0.5 * np.vdot(c, penalty * c)
    for _ in range(MAX_STEPS):
        gradient = (predictions - problem.targets) * problem.weight @ problem.table + penalty * c
        step, iterations = _newton_step(problem, penalty, predictions, gradient, blocks)
        gain, change = -np.vdot(gradient, step), step @ problem.table.T
        if gain <= tolerance * value + 1e-24:
            return c + step
        for size in 0.5 ** np.arange(30):
            trial = c + size * step
            losses, predictions = problem.losses(outputs + size * change)
            reached = losses.sum() + 0.5 * np.vdot(trial, penalty * trial)
            if reached <= value - 1e-4 * size * gain:
                break
        else:
            break  # the rest is rounding error
        c, outputs, value = trial, outputs + size * change, reached
        if iterations > 20:
            blocks = invert_hessian(problem, penalty, c)
    return c


def held_out_outputs(problem: Problem, coefficients: Array, blocks: list[Block]) -> Array:
    """Each row's outputs (K, rows) had it been left out of the fit.

    One Newton step gives ``f + h·g / (1 − h·w)``, for the row's leverage ``h`` and its loss's
    derivatives ``g`` and ``w``. That is exact for squared error.
    """
    outputs = coefficients @ problem.table.T
    predictions = problem.losses(outputs)[1]
    slopes, curvatures = predictions - problem.targets, problem.curvatures(predictions)
    for block in blocks:
        pulls = np.abs(slopes[block.outputs]).max(0) * problem.weight
        rows = np.flatnonzero(pulls > 0.02 * problem.logistic * pulls.mean())
        leverage = problem.held[rows] * block.leverage(_part(problem.table, rows, block.columns))
        at = np.ix_(block.outputs, rows)
        outputs[at] += leverage * slopes[at] / np.maximum(1 - leverage * curvatures[at], 1e-9)
    return outputs if problem.leak is None else outputs + coefficients @ problem.leak.T


def _invert(
    problem: Problem, columns: Indices, curvatures: Array, penalty: Array
) -> tuple[Array, float, Array]:
    table, weights = problem.table, problem.weight * curvatures
    rows = np.flatnonzero(weights > 0.02 * problem.logistic * weights.mean())
    if len(columns) > len(table):  # Woodbury's identity keeps the matrix at rows × rows
        wide = _part(table, rows, columns) * np.sqrt(weights[rows, None]) / np.sqrt(penalty)
        root = _inverse_root(wide @ wide.T + np.eye(len(rows)))
        return 1 / penalty, -1.0, root @ (wide / np.sqrt(penalty))
    hessian = np.diag(penalty)
    for first in range(0, len(rows), ROWS_AT_ONCE):
        some = rows[first : first + ROWS_AT_ONCE]
        part = _part(table, some, columns)
        part *= np.sqrt(weights[some, None])
        hessian += part.T @ part
    return np.zeros(len(columns)), 1.0, _inverse_root(hessian)


def _part(table: Array, rows: Indices, columns: Indices) -> Array:
    return table[rows] if len(columns) == table.shape[1] else table[np.ix_(rows, columns)]


def _inverse_root(matrix: Array) -> Array:
    """``L⁻¹``, where ``L Lᵀ = matrix``."""
    if not len(matrix):
        return matrix
    matrix.flat[:: len(matrix) + 1] *= 1 + 1e-13 * len(matrix)  # outweighs rounding error
    return _invert_triangle(np.linalg.cholesky(matrix))


def _invert_triangle(lower: AnyArray) -> AnyArray:
    # SciPy has this, but on a BLAS of its own, whose threads fight NumPy's for the cores.
    half = len(lower) // 2
    if half < 24:
        return np.linalg.inv(lower)
    inverse = np.zeros(lower.shape)
    inverse[:half, :half] = first = _invert_triangle(lower[:half, :half])
    inverse[half:, half:] = second = _invert_triangle(lower[half:, half:])
    inverse[half:, :half] = -second @ lower[half:, :half] @ first
    return inverse


def _newton_step(
    problem: Problem, penalty: Array, predictions: Array, gradient: Array, blocks: list[Block]
) -> tuple[Array, int]:
    def precondition(vectors: Array) -> Array:
        result = np.zeros_like(vectors)
        for block in blocks:
            at = block.outputs[:, None], block.columns
            result[at] = block.solve(vectors[at])
        return result

    step, residual = np.zeros_like(gradient), -gradient
    direction = precondition(residual)
    first = size = np.vdot(residual, direction)
    iterations = 0
    while iterations < 30 and size > 1e-3 * abs(first):
        change = direction @ problem.table.T
        if problem.loss == "cross_entropy":
            change = predictions * (change - (predictions * change).sum(0))
        elif problem.logistic:
            change *= problem.curvatures(predictions)
        curved = change * problem.weight @ problem.table + penalty * direction
        length = size / np.vdot(direction, curved)
        step += length * direction
        residual = residual - length * curved
        turned = precondition(residual)
        previous, size = size, np.vdot(residual, turned)
        direction = turned + size / previous * direction
        iterations += 1
    return step, iterations
