"""The best observables for a measured table of Pauli expectations.

Everything here is worked out from the table in hand, so choosing the penalty costs no shot.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from qiskit_learnobs.arrays import AnyArray, Array, Indices, Mask
from qiskit_learnobs.errors import check_amount, check_choice
from qiskit_learnobs.observables import Observables
from qiskit_learnobs.training.convex_newton import Problem
from qiskit_learnobs.training.convex_ridge import Fit, Ridge
from qiskit_learnobs.training.convex_rows import (
    Rows,
    blocks,
    merge_rows,
    rarity,
    sample_rows,
    sampling_chances,
    systematic_sample,
)
lazy from qiskit_learnobs.training.convex_lasso import Lasso

CONVEX_LOSSES = ("cross_entropy", "binary_cross_entropy", "squared_error")
PENALTIES = ("l2", "l1")
GROWTH = 4.0  # of the l2 penalty with each qubit that a Pauli acts on, before it is tuned
REWEIGHTINGS = 4
SEARCH_ROWS = 6_000
SEARCH_WORK = 3e9  # rows × Paulis² × Hessians, for one fit of the search
EXACT_SAMPLES = 8_192  # what exact predictions are scored as, since models get moved to devices
HELD_ENTRIES = 2**23  # of a table that `thin_table` keeps


@dataclass(frozen=True, eq=False)
class Solution:
    """Pauli coefficients (K, P), and the penalty behind them.

    Attributes:
        strength: The penalty on the least penalised Paulis, which estimators call ``alpha_``.
        profile: Entry w multiplies it for Paulis on w qubits.
        score: The leave-one-out loss, with the shot noise that predictions will add.
    """

    coefficients: Array
    strength: float
    profile: Array
    score: float


def check_penalty(alpha: object, penalty: object) -> float | None:
    """Check an estimator's ``alpha`` and ``penalty``, and give the ``strength`` to solve with."""
    check_choice("penalty", penalty, PENALTIES)
    if isinstance(alpha, str):
        if alpha != "auto":
            raise ValueError(f'alpha must be "auto" or a number of at least 0, got {alpha!r}.')
        return None
    return check_amount("alpha", alpha)


def solve_observable(
    table: Array,
    targets: Array,
    observables: Observables,
    *,
    loss: str,
    train_samples: ArrayLike,
    predict_samples: ArrayLike,
    variance_penalty: float = 0.0,
    strength: float | None = None,
    profile: Array | None = None,
    penalty: str = "l2",
    sample_weight: Array | None = None,
    class_weight: Array | None = None,
    groups: AnyArray | None = None,
    ridge: Array | None = None,
) -> Solution:
    """Minimise the weighted mean loss of ``table @ c.T`` plus ``strength · Σ_kP profile_P·c_kP²``.

    The identity's coefficient is all but unpenalised. A solution's ``strength``, passed back, gives
    the same solution.

    Args:
        table: Shaped (rows, P), over ``observables.paulis``.
        targets: Shaped (rows, K); one-hot for the cross-entropy, and 0 or 1 for the binary one.
        loss: "cross_entropy", "binary_cross_entropy" (independent logits) or "squared_error".
        train_samples, predict_samples: The samples behind each column now, and when predicting;
            infinite for exact values. The result is fitted for the noise of predictions.
        variance_penalty: Adds so much times ``mean_rows Σ_kP c_kP²·(1 − <P>²)``.
        strength: None chooses it by leave-one-out loss.
        profile: None chooses it likewise, whatever ``strength`` is. With "l1" it is 2^(w − 1).
        penalty: "l1" puts ``|c_kP|`` in place of ``c_kP²``.
        sample_weight: Shaped (rows,). A weight counts as so many copies of its row.
        class_weight: Shaped (K,), for one-hot targets. It multiplies the rows' weights.
        groups: A label for each row, equal for measurements of one state. These are averaged, and
            left out together. By default, rows are grouped if the table holds the same for them.
        ridge: Entry w is a further penalty on ``c_kP²`` for Paulis on w qubits: an encoding's own.
    """
    check_choice("loss", loss, CONVEX_LOSSES)
    check_choice("penalty", penalty, PENALTIES)
    rows = merge_rows(table, targets, sample_weight, groups, class_weight)
    noise = shot_noise(rows, train_samples, predict_samples)
    free, lengths = observables.free & rows.values.any(axis=0), observables.paulis.weights
    shared = observables.sharing
    if shared is not None:
        rows, noise = rows._replace(values=rows.values @ shared), noise @ shared.power(2)
        free, lengths = free @ shared > 0, np.rint(lengths @ shared).astype(int)
    fixed = variance_penalty * noise[0]
    if ridge is not None and len(ridge):
        fixed += ridge[np.minimum(lengths, len(ridge) - 1)]
    search = Search(rows, free, lengths, loss, noise, fixed, sparse=penalty == "l1")
    if strength is None or profile is None:
        strength, profile, fit = search.run(strength, profile)
    else:
        fit = search.whole.fit(strength * profile[lengths])
    c = search.coefficients(fit)
    return Solution(c if shared is None else c @ shared.T, float(strength), profile, fit.score)


def shot_noise(rows: Rows, train_samples: ArrayLike, predict_samples: ArrayLike) -> Array:
    """Each column's variance in one sample, in the table and in predictions, shaped (3, P)."""
    trained = np.asarray(train_samples, float) * rows.averaged
    squares = np.einsum("r,rp,rp->p", rows.weight, rows.values, rows.values) / len(rows.values)
    # A measured mean's square is too large by the noise that it holds.
    spread = np.maximum(1 - squares, 0) / np.maximum(1 - 1 / trained, 0.5)
    return np.array([spread, spread / trained, spread / np.asarray(predict_samples, float)])


def thin_table(
    measure: Callable[[Indices], Array],
    targets: Array,
    observables: Observables,
    *,
    loss: str,
    sample_weight: Array | None = None,
) -> tuple[Indices, Array, Array]:
    """The rows to solve with, their table and their weights, for a table too large to hold.

    ``measure(rows)`` gives those rows of the table, and is asked for each row once. A first fit to
    a sample says how much each row has to teach, and it is kept with a chance in that proportion.
    A table of at most `HELD_ENTRIES` is kept whole.
    """
    weight = np.ones(len(targets)) if sample_weight is None else sample_weight
    paulis, rest = len(observables.paulis), np.flatnonzero(weight)
    most = max(HELD_ENTRIES // paulis, 20 * paulis)
    if len(rest) <= most:
        return rest, measure(rest), weight[rest]
    rest = np.random.default_rng(0).permutation(rest)
    rare = (weight * rarity(targets, weight))[rest]
    chances = sampling_chances(rare, min(SEARCH_ROWS, most // 4))
    taken = systematic_sample(chances)
    first, rest = rest[taken], np.delete(rest, taken)
    kept = [(first, measure(first), weight[first])]
    pilot = solve_observable(
        kept[0][1],
        targets[first],
        observables,
        loss=loss,
        train_samples=np.inf,
        predict_samples=np.inf,
        sample_weight=weight[first] / chances[taken],
    )
    for block in blocks(len(rest), paulis // 2):
        some = rest[block]
        table, ones = measure(some), np.ones(len(some))
        problem = Problem(table, targets[some].T, observables.free, loss, ones, ones)
        errors = np.linalg.norm(problem.predict(pilot.coefficients) - problem.targets, axis=0)
        sizes = weight[some] * (errors + 0.2 * errors.mean() + 1e-12)
        chances = sampling_chances(sizes, max((most - len(first)) * len(some) // len(rest), 1))
        taken = systematic_sample(chances)
        kept.append((some[taken], table[taken], weight[some[taken]] / chances[taken]))
    rows, table, weight = (np.concatenate(each) for each in zip(*kept, strict=True))
    return rows, table, weight


class Search:
    """Fits of one table, and the choice of their penalty.

    Args:
        free: Which coefficients (K, P) may be non-zero.
        lengths: The number of qubits that each column's Pauli acts on.
        noise: From `shot_noise`.
        fixed: A ridge that every fit pays on top of the penalty.
        sparse: Whether the penalty is l1.
        leak: What each row of the table would gain if the encoding had not seen its target.
    """

    def __init__(
        self,
        rows: Rows,
        free: Mask,
        lengths: Indices,
        loss: str,
        noise: Array,
        fixed: Array | float = 0.0,
        sparse: bool = False,
        leak: Array | None = None,
    ) -> None:
        self.rows, self.free, self.lengths, self.loss = rows, free, lengths, loss
        self.sparse, self.leak = sparse, leak
        spread, now, later = noise
        # Only the difference of two logits matters, so fit that and share it out at the end.
        self.binary = loss == "cross_entropy" and len(free) == 2
        self.sharers = np.maximum(free.sum(axis=0), 1) if self.binary else np.ones(len(lengths))
        shares = rows.weight / len(rows.weight)
        squares = np.einsum("r,rp,rp->p", shares, rows.values, rows.values)
        self.scale = max(np.max(squares - (shares @ rows.values) ** 2), 1e-10)
        # A table that hardly varies is of no use on a device, and should still fit when exact.
        assumed = spread / EXACT_SAMPLES * min(1, 10 * self.scale)
        # Noise adds exactly a ridge to the squared error. For logits it only enters the score.
        self.fixed = fixed + (loss == "squared_error") * np.maximum(later - now, 0)
        self.extra_noise = np.maximum(np.maximum(later, assumed) - now, 0)
        self.surplus = np.maximum(now - later, 0)
        self.whole = self._fitter(rows)

    def run(
        self, strength: float | None = None, profile: Array | None = None
    ) -> tuple[float, Array, Fit]:
        """Choose whichever of the two is None, on some of the rows if they are many."""
        outputs = 1 if self.loss == "squared_error" else len(self.free)
        affordable = int(SEARCH_WORK / (len(self.lengths) ** 2 * outputs))
        most = min(SEARCH_ROWS, max(affordable, 30 * outputs, 1_000))
        some, chances = sample_rows(self.rows, most if self.leak is None else len(self.leak))
        share = len(some) / len(self.rows.values)
        fitter = self._fitter(self.rows.take(some, chances)) if share < 1 else self.whole
        fit = self._path(fitter, profile)
        if profile is None and not self.sparse:
            fit = self._reweighted(fitter, fit)
        if share < 1:
            fit = self.whole.fit(fit.penalties, fit.coefficients)
            # The same prior weighs less against more rows.
            lighter = share ** (0.5 if self.sparse else 1) * fit.penalties
            weaker = self.whole.fit(lighter, fit.coefficients, fit.blocks)
            fit = weaker if self.whole.improves(weaker, fit) else fit
        chosen = float(fit.penalties[self.lengths > 0].min(initial=fit.penalties.max()))
        profile = np.ones(self.lengths.max() + 1)
        profile[self.lengths] = fit.penalties / chosen
        if strength is None or strength == chosen:
            return chosen, profile, fit
        return strength, profile, self.whole.fit(strength * profile[self.lengths])

    def coefficients(self, fit: Fit) -> Array:
        c = self.whole.without_attenuation(self.whole.polished(fit), self.surplus)
        if self.loss == "cross_entropy" and not self.binary and self.free[:, 0].all():
            c[:, 0] -= c[:, 0].mean()  # a constant that all logits share means nothing
        return np.array([-c[1], c[1]]) * self.free / self.sharers if self.binary else c

    def _fitter(self, rows: Rows) -> Ridge:
        free = self.free
        if self.binary:
            free = np.array([np.zeros_like(free[0]), free.any(axis=0)])
        targets = np.ascontiguousarray(rows.targets.T)
        problem = Problem(rows.values, targets, free, self.loss, rows.weight, rows.held, self.leak)
        if not self.sparse:
            return Ridge(problem, self.fixed, self.sharers, self.extra_noise)
        return Lasso(problem, self.fixed, self.sharers, self.extra_noise)

    def _path(self, fitter: Ridge, profile: Array | None) -> Fit:
        """Weaken the penalty while the score gains."""
        growth = np.sqrt(GROWTH) if self.sparse else GROWTH
        shape = growth ** (np.maximum(self.lengths, 1) - 1.0)
        if profile is not None:
            shape = profile[self.lengths]
        strengths = fitter.strengths(shape, self.scale)
        chosen, plateau = strengths[0], strengths[0] * (1e-2 if self.sparse else 5e-5)
        best = fit = fitter.fit(chosen * shape)
        for strength in strengths[1:]:
            fit = fitter.fit(strength * shape, fit.coefficients, fit.blocks)
            if fitter.improves(fit, best):
                chosen, best = strength, fit
            # A strong penalty can hide a signal in weak columns, so a plateau is crossed.
            elif (strength < chosen / 2 and fit.score > 1.05 * best.score) or strength < min(
                chosen / 8, plateau
            ):
                break
        return best

    def _reweighted(self, ridge: Ridge, best: Fit) -> Fit:
        """Tune the penalty for each length of Pauli."""
        for _ in range(REWEIGHTINGS if self.lengths.max() > 1 else 0):
            fit = ridge.fit(ridge.reweighted(best, self.lengths), best.coefficients, best.blocks)
            if not ridge.improves(fit, best):
                break
            best = fit
        return best
