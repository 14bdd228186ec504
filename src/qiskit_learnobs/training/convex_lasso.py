"""Fits with an l1 penalty, which leaves most coefficients at exactly 0."""

from dataclasses import replace

import numpy as np
from numba import njit

from qiskit_learnobs.arrays import Array
from qiskit_learnobs.training.convex_newton import Block, invert_hessian
from qiskit_learnobs.training.convex_ridge import Fit, Ridge

MAX_ROUNDS, MAX_SWEEPS = 200, 2_000


class Lasso(Ridge):
    """A `Ridge` whose ``penalties`` weigh ``|c|``. What is ``fixed`` still weighs ``c²``."""

    def fit(
        self,
        penalties: Array,
        start: Array | None = None,
        blocks: list[Block] | None = None,
        tolerance: float = 1e-3,
    ) -> Fit:
        """Minimise the mean loss plus ``Σ_kP penalties_P · |c_kP|``, one output at a time."""
        problem = self.problem
        squared = self._summed(np.full(len(penalties), 1e-10))
        absolute = len(problem.table) * penalties / (1 if problem.logistic else 2)
        absolute[0] = 0
        c = np.zeros(problem.free.shape) if start is None else start.copy()
        value = self._objective(c, squared, absolute)
        for _ in range(MAX_ROUNDS):
            before = value
            for output in np.flatnonzero(problem.free.any(axis=1)).tolist():
                step = self._step(c, output, squared, absolute, 1e-3 * tolerance * value)
                for size in 0.5 ** np.arange(20):
                    if (reached := self._objective(c + size * step, squared, absolute)) <= value:
                        c, value = c + size * step, reached
                        break
            if before - value <= 0.1 * tolerance * value:
                break
        # Leaving a row out seldom changes which coefficients are 0.
        active = replace(problem, free=c != 0)
        return self._scored(penalties, c, invert_hessian(active, squared, c))

    def polished(self, fit: Fit) -> Fit:
        return self.fit(fit.penalties, fit.coefficients, tolerance=1e-7)

    def strengths(self, profile: Array, scale: float) -> Array:
        """They start from the least multiple of ``profile`` that leaves only the identity."""
        problem = self.problem
        mean = np.average(problem.targets, axis=1, weights=problem.weight)[:, None]
        slopes = (problem.targets - mean) * problem.weight @ problem.table / len(problem.table)
        greatest = np.max(np.abs(slopes) / profile) * (1 if problem.logistic else 2) + 1e-12
        return greatest * 0.6 ** np.arange(20)

    def _objective(self, c: Array, squared: Array, absolute: Array) -> float:
        losses = self.problem.losses(c @ self.problem.table.T)[0]
        return float(losses.sum() + np.sum(0.5 * squared * c**2 + absolute * np.abs(c)))

    def _step(
        self, c: Array, output: int, squared: Array, absolute: Array, precision: float
    ) -> Array:
        """A proximal Newton step, on the terms in use and those that most want to join them."""
        problem, own = self.problem, c[output]
        predictions = problem.predict(c)[output]
        slopes = (predictions - problem.targets[output]) * problem.weight
        gradient = slopes @ problem.table + squared * own
        excess = np.where(problem.free[output], np.abs(gradient) - absolute, -1)
        excess[0] = np.inf if problem.free[output, 0] else -1
        excess[own != 0] = np.inf
        columns = np.argsort(-excess, kind="stable")[: 2 * np.count_nonzero(own) + 16]
        columns = np.sort(columns[excess[columns] > 0])
        curvatures = problem.weight * (problem.curvatures(predictions) + 1e-9)
        part = problem.table[:, columns] * np.sqrt(curvatures)[:, None]
        hessian = part.T @ part + np.diag(squared[columns])
        step, gradient = np.zeros(c.shape), gradient[columns]
        # The identity is eliminated, since columns far from centred would stall the descent.
        pull = hessian[0] / hessian[0, 0] if problem.free[output, 0] else np.zeros(len(columns))
        centred = hessian - np.outer(pull, pull) * hessian[:1, :1].sum()
        rest = slice(int(problem.free[output, 0]), None)
        step[output, columns[rest]] = -own[columns[rest]] + _descend(
            np.ascontiguousarray(centred[rest, rest]),
            (gradient - pull * gradient[:1].sum())[rest],
            own[columns[rest]],
            absolute[columns[rest]],
            precision,
        )
        if problem.free[output, 0]:
            step[output, 0] = -gradient[0] / hessian[0, 0] - pull @ step[output, columns]
        return step


@njit()
def _descend(hessian: Array, gradient: Array, c: Array, absolute: Array, precision: float) -> Array:
    """Coordinate descent on a quadratic plus ``Σ absolute·|c|``. It overwrites its arguments."""
    for _ in range(MAX_SWEEPS):
        gained = 0.0
        for p in range(len(c)):
            curvature = max(hessian[p, p], 1e-300)
            pulled = curvature * c[p] - gradient[p]
            new = (pulled - min(max(pulled, -absolute[p]), absolute[p])) / curvature
            change = new - c[p]
            if change != 0:
                for q in range(len(c)):
                    gradient[q] += change * hessian[p, q]
                c[p] = new
                gained += curvature * change**2
        if gained <= precision:
            break
    return c
