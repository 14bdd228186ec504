"""Ridge fits of a table that holds shot noise, and how to tell which is better."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.training.convex_newton import (
    Block,
    Problem,
    held_out_outputs,
    invert_hessian,
    minimise,
)

LEAST_NATS = 1.0  # that a fit must gain, over all rows
LEAST_SHARE = 0.002  # of the squared error, likewise
MOST_UNDONE = 0.75  # of the curvature in any direction may be put down to shot noise


class Fit(NamedTuple):
    """The minimum for some ``penalties`` (P,), and its inverse Hessian.

    ``outputs`` and ``losses`` are each row's when it is left out. The ``score`` is the mean of
    those losses, with the noise that predictions will add.
    """

    score: float
    penalties: Array
    coefficients: Array
    blocks: list[Block]
    outputs: Array
    losses: Array


@dataclass(frozen=True, eq=False)
class Ridge:
    """A problem, and three numbers for each Pauli.

    Attributes:
        fixed: A penalty on the mean loss that every fit pays.
        sharers: The outputs that will share its coefficient, which lightens its penalty.
        extra_noise: The variance that it has in predictions beyond that in the table.
    """

    problem: Problem
    fixed: Array
    sharers: Array
    extra_noise: Array

    def fit(
        self,
        penalties: Array,
        start: Array | None = None,
        blocks: list[Block] | None = None,
        tolerance: float = 1e-3,
    ) -> Fit:
        """Minimise the mean loss plus ``Σ_kP penalties_P · c_kP²``, perhaps from a nearby fit."""
        problem, penalty = self.problem, self._summed(penalties)
        c = np.zeros(problem.free.shape) if start is None else start
        if blocks is None or not problem.logistic:
            blocks = invert_hessian(problem, penalty, c)
        c = minimise(problem, penalty, c, blocks, tolerance)
        if problem.logistic:
            blocks = invert_hessian(problem, penalty, c)
        return self._scored(penalties, c, blocks)

    def polished(self, fit: Fit) -> Fit:
        """With coefficients so near the minimum that they do not depend on the way there."""
        c = minimise(self.problem, self._summed(fit.penalties), fit.coefficients, fit.blocks, 1e-13)
        return fit._replace(coefficients=c)

    def strengths(self, profile: Array, scale: float) -> Array:
        """The multiples of ``profile`` to try, where ``scale`` is a column's greatest variance."""
        return 2 * scale * 0.25 ** np.arange(14)

    def improves(self, new: Fit, old: Fit) -> bool:
        """Whether the gain is worth larger coefficients or a less even penalty."""
        rows = len(self.problem.table)
        if self.problem.logistic:
            return new.score < old.score - min(LEAST_NATS / rows, 0.01)
        return new.score < old.score * (1 - min(LEAST_SHARE, 4 / rows))

    def reweighted(self, fit: Fit, groups: Indices) -> Array:
        """MacKay's update of each group's penalty: its degrees of freedom over its ``Σ c²``."""
        penalty, freedom = self._summed(fit.penalties), np.zeros(len(groups))
        for block in fit.blocks:
            known = 1 - penalty[block.columns] * block.diagonal()
            freedom[block.columns] += len(block.outputs) * np.maximum(known, 0)
        variance = 1.0 if self.problem.logistic else 2 * fit.score / len(fit.coefficients)
        expected = variance * np.bincount(groups, freedom)
        found = np.bincount(groups, penalty * (fit.coefficients**2).sum(axis=0))
        # On a grid, so that rounding errors leave no trace.
        powers = np.round(2 * np.log2(np.clip(expected / (found + 1e-100), 1 / 16, 16))) / 2
        return fit.penalties * 2 ** powers[groups]

    def without_attenuation(self, fit: Fit, surplus: Array) -> Array:
        """``(H − D)⁻¹ H c``, where ``D`` is what each Pauli's ``surplus`` noise adds to ``H``.

        The table does not tell how that noise is correlated, so ``D`` is diagonal. It is scaled
        down until ``H − D`` is safely positive.
        """
        c = fit.coefficients.copy()
        if not surplus.any():
            return c
        totals = self.problem.curvatures(self.problem.predict(c)) @ self.problem.weight
        for block in fit.blocks:
            if block.sign < 0:  # with more Paulis than rows, noise cannot be told from signal
                continue
            noise = totals[block.outputs[0]] * surplus[block.columns]
            shares, turn = np.linalg.eigh(block.root * noise @ block.root.T)
            basis, at = turn.T @ block.root, np.ix_(block.outputs, block.columns)
            undone = MOST_UNDONE / max(shares[-1], MOST_UNDONE)
            c[at] += (c[at] * noise) @ basis.T * (undone / (1 - undone * shares)) @ basis
        return c

    def _scored(self, penalties: Array, c: Array, blocks: list[Block]) -> Fit:
        problem = self.problem
        outputs = held_out_outputs(problem, c, blocks)
        losses, predictions = problem.losses(outputs)
        noise = 0.5 * c**2 @ self.extra_noise
        added = noise @ problem.curvatures(predictions) * problem.weight
        return Fit((losses + added).mean(), penalties, c, blocks, outputs, losses)

    def _summed(self, penalties: Array) -> Array:
        """In the terms of `Problem`, which sums over rows and halves the squares."""
        rows, logistic = len(self.problem.table), self.problem.logistic
        each = rows * (1 + logistic) * np.maximum(penalties + self.fixed, 1e-14) / self.sharers
        each[0] = 1e-3 if logistic else 1e-8  # keeps the logit of a class with no row finite
        return each
