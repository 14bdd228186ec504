"""Fitting observables to `Measurements`, and learning which settings to measure.

A quick least-squares score searches the settings. The best few are then fitted in full, to tables
with the noise of the shots that predictions will take, and the lowest loss wins.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from qiskit_learnobs.arrays import AnyArray, Array, Codes, Indices, Mask
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.limits import MAX_SHOTS
from qiskit_learnobs.measurement.grouping import group_by_basis
from qiskit_learnobs.measurement.measurements import Measurements
from qiskit_learnobs.measurement.statistics import (
    compute_effective_shots,
    compute_unbiased_expectations,
    select_recorded_bases,
    simulate_expectations,
    split_recorded_expectations,
)
from qiskit_learnobs.observables import Observables, Paulis
from qiskit_learnobs.observables.paulis import X, Y, Z
from qiskit_learnobs.training.convex import (
    EXACT_SAMPLES,
    GROWTH,
    HELD_ENTRIES,
    Solution,
    solve_observable,
    thin_table,
)

NOISY_ROWS = 5_000  # rows × copies that a fit for few shots learns from
COPY_PENALTY = 12.0  # in units of the noise that is left in the mean of all the copies
BEAM = 3  # sets of settings that the search keeps, and polishes, as it adds each one
MOVES = 16  # Paulis that a step of polishing tries to write into a setting
SEARCH_COLUMNS = 1_500
SEARCH_ROWS = 2_000
SEARCH_WORK = 1e10  # arithmetic after which polishing stops
LEAST_GAIN = 0.01  # of the loss, for which a later finalist displaces an earlier one

Choice = tuple[bytes, ...]  # the letters of each setting


class Learned(NamedTuple):
    """A solution, and the ``settings`` that it needs, if they were learned."""

    solution: Solution
    settings: Paulis | None


def solve_measurements(
    data: Measurements,
    targets: Array,
    observables: Observables,
    *,
    loss: str,
    max_settings: int | None = None,
    predict_shots: int | None = None,
    strength: float | None = None,
    penalty: str = "l2",
    sample_weight: Array | None = None,
    class_weight: Array | None = None,
    groups: AnyArray | None = None,
    variance_penalty: float = 0.0,
) -> Learned:
    """`solve_observable` for measurements. Paulis that they cannot give get the coefficient 0.

    Args:
        max_settings: Learn at most so many settings, and use only the Paulis that fit them. For a
            chain they repeat with its period. If the recorded settings leave qubits out, they may
            be separate circuits, and the choice is among them.
        predict_shots: The shots of each setting that predictions will take, or of shadows if
            ``data`` are such and no settings are learned. None means as many as ``data`` have.
    """
    if predict_shots is not None:
        check_count("predict_shots", predict_shots, most=MAX_SHOTS)
    solve = partial(
        solve_observable,
        loss=loss,
        strength=strength,
        penalty=penalty,
        class_weight=class_weight,
        variance_penalty=variance_penalty,
    )
    task = _Task(data, targets, observables, loss, sample_weight, groups, solve)
    if max_settings is None:
        return Learned(task.fit(None, predict_shots), None)
    shots = predict_shots or data.shots
    search = _Search(task, shots, class_weight)
    best = None
    for settings in search.finalists(check_count("max_settings", max_settings)):
        solution = task.fit(settings, shots)
        if best is None or solution.score < (1 - LEAST_GAIN) * best.solution.score:
            best = Learned(solution, settings)
    assert best is not None
    return best


class _Task:
    """The rows to learn from, and their table over the Paulis that the data can give."""

    def __init__(
        self,
        data: Measurements,
        targets: Array,
        family: Observables,
        loss: str,
        weights: Array | None,
        groups: AnyArray | None,
        solve: partial[Solution],
    ) -> None:
        self.family, self.solve, paulis = family, solve, family.paulis
        self.usable = self.whole(data.known(paulis))
        self.usable &= ~data.vanishing(paulis)
        given = paulis[self.usable]
        rows, self.table, self.weights = thin_table(
            lambda rows: _spread(compute_unbiased_expectations(data[rows], given), self.usable),
            targets,
            family,
            loss=loss,
            sample_weight=weights,
        )
        self.data, self.targets = data[rows], targets[rows]
        self.groups = None if groups is None else groups[rows]
        self.samples = np.full(len(paulis), np.inf)
        self.samples[self.usable] = compute_effective_shots(self.data, given, self.weights)

    def whole(self, paulis: Mask) -> Mask:
        """Those of ``paulis`` that share no parameter with a Pauli outside them."""
        sharing = self.family.sharing
        return paulis if sharing is None else sharing @ (~paulis @ sharing) == 0

    def fit(self, settings: Paulis | None, shots: int | None) -> Solution:
        """The solution on ``settings``, or on the data's own, for predictions with ``shots``."""
        data, used, later = self.data, self.usable, self.samples
        if settings is not None:
            repeats = _repeats(settings, self.family.paulis)
            used = used & self.whole(repeats > 0)
            later = np.maximum(repeats, 1) * (shots or np.inf)
        elif shots is not None:
            fewest = data.fewest_shots
            later = self.samples * (shots / fewest) if fewest else np.full(len(used), shots)
        table, now, later = self.table[:, used], self.samples[used], later[used]
        noisy = None if shots is None else self._noisy_tables(settings, used, shots, later)
        rows = {"sample_weight": self.weights, "groups": self.groups}
        if noisy is None:
            return self._solved(used, table, self.targets, now, later, **rows)
        # Copies of a row would fool validation, so the rows themselves choose the penalty.
        prior = self._solved(used, table, self.targets, now, now, **rows)
        strength = prior.strength
        if self.solve.keywords["strength"] is None:  # the copies' own chance must not be learned
            noise = float(noisy.var(axis=0).mean())
            strength = max(strength, COPY_PENALTY * noise / (len(noisy) * len(table)))
        solution = self._solved(
            used,
            noisy.reshape(-1, noisy.shape[-1]),
            np.tile(self.targets, (len(noisy), 1)),
            np.minimum(now, later),
            later,
            strength=strength,
            profile=prior.profile,
            sample_weight=np.tile(self.weights, len(noisy)),
            groups=np.arange(len(noisy) * len(table)),
        )
        # All copies share a row's own noise, which validation over them takes for signal.
        shared = np.clip(np.mean(later[1:] / now[1:]), 0.05, 1)
        sharing = self.family.sharing
        columns = used.sum() if sharing is None else np.count_nonzero(used @ sharing)
        optimism = 1 + shared * min(columns * self.family.num_outputs / len(table), 4)
        return replace(solution, score=max(float(optimism * solution.score), prior.score))

    def _solved(
        self, used: Mask, table: Array, targets: Array, now: Array, later: Array, **more: Any
    ) -> Solution:
        """The solution for a table of the ``used`` Paulis, over all of the family's."""
        family, narrow = self.family, self._narrow(used)
        if narrow:
            family = Observables.from_paulis(family.paulis[used].labels(), family.num_outputs)
        else:
            table, (now, later) = (
                _spread(table, used),
                _spread(np.array([now, later]), used, np.inf),
            )
        found = self.solve(table, targets, family, train_samples=now, predict_samples=later, **more)
        return replace(found, coefficients=_spread(found.coefficients, used)) if narrow else found

    def _narrow(self, used: Mask) -> bool:
        """Whether the other Paulis can be dropped from the family, which is quicker than zeros."""
        return bool(self.family.sharing is None and self.family.free.all() and not used.all())

    def _noisy_tables(
        self, settings: Paulis | None, used: Mask, shots: int, later: Array
    ) -> Array | None:
        """Copies of the table with the noise of predictions, or None if it has that already."""
        rows, paulis = len(self.table), self.family.paulis[used]
        columns = len(paulis) if self._narrow(used) else len(used)
        count = min(max(NOISY_ROWS // rows, 4), 2 * HELD_ENTRIES // (rows * columns), 256)
        if count < 2 or not (later < 0.9 * self.samples[used])[1:].any():
            return None
        recorded = self.data if settings is None else select_recorded_bases(self.data, settings)
        if recorded is not None and recorded.bits is not None and recorded.fewest_shots > shots:
            runs = min(count, 2 * recorded.fewest_shots // shots)
            return split_recorded_expectations(recorded, paulis, shots, runs)
        if settings is None and paulis.share_one_basis:
            settings = Paulis(paulis.codes.max(axis=0, keepdims=True))
        if settings is None:
            return None
        return simulate_expectations(self.data, paulis, settings, shots, count)


class _Search:
    """A beam search over settings, scored by ridge regression with independent shot noise."""

    def __init__(self, task: _Task, shots: int | None, class_weight: Array | None) -> None:
        family, self.task = task.family, task
        some = np.random.default_rng(0).permutation(len(task.table))[:SEARCH_ROWS]
        table, targets, weights = task.table[some], task.targets[some], task.weights[some]
        weights = weights if class_weight is None else weights * (targets @ class_weight)
        weights = weights / weights.sum()
        spread = np.maximum(1 - weights @ table**2, 0)
        noise = np.array([spread / (shots or EXACT_SAMPLES), spread / task.samples])
        owners = np.arange(len(family.paulis))  # a Pauli of each column
        if family.sharing is not None:
            table, noise = table @ family.sharing, noise @ family.sharing.power(2)
            owners = family.sharing.argmax(axis=0)
        root = np.sqrt(weights)[:, None]
        table, targets = (root * (each - weights @ each) for each in (table, targets))
        variances, lengths = (table**2).sum(axis=0), family.paulis.weights[owners]
        self.rows, self.total = len(some), float((targets**2).sum())
        prior = (variances.max() + 1e-12) * GROWTH ** (lengths.clip(1, 9) - 1.0) / (10 * self.rows)
        gains = ((table.T @ targets) ** 2).sum(axis=1) / (variances + noise[0] + prior)
        kept = np.argsort(-gains, stable=True)[:SEARCH_COLUMNS]
        self.kept = kept = kept[(task.usable[owners] & (lengths > 0) & (variances > 0))[kept]]
        self.gram, self.cross = table[:, kept].T @ table[:, kept], table[:, kept].T @ targets
        self.later, self.now, self.prior = noise[0, kept], noise[1, kept], prior[kept]
        self.owners = owners[kept]
        self.period = family.num_qubits if family.sharing is None else family.period
        self.work = 0.0
        self._fits: dict[bytes, Mask] = {}
        self._scores: dict[Choice, tuple[float, Indices]] = {}

    def finalists(self, count: int) -> list[Paulis]:
        """A few good choices of up to ``count`` settings. Those to prefer in a tie come first."""
        data, width = self.task.data, self.task.family.num_qubits
        recorded = [] if data.settings is None else [row.tobytes() for row in data.paulis.codes]
        if recorded and not data.paulis.codes.all():
            choices = self._beam(count, recorded, free=False)
        else:
            cycles = product((Z, X, Y), repeat=2 - self.period % 2 * (self.period < width))
            regular = [np.resize(np.array(each, np.uint8), width).tobytes() for each in cycles]
            choices = self._beam(count, recorded, free=False)[:1] * (self.period == width)
            choices += self._beam(count, regular, free=False)
            choices += self._beam(count, regular, free=True)
        return [Paulis([_codes(each) for each in choice]) for choice in dict.fromkeys(choices)]

    def _beam(self, count: int, seeds: list[bytes], free: bool) -> list[Choice]:
        """The best choices among ``seeds`` or, if ``free``, polished from those."""
        beam: list[Choice] = [()] if seeds else []
        for _ in range(count if seeds else 0):
            grown = [
                (*choice, seed)
                for choice in beam
                for seed in seeds + ([self._greedy(choice)] if free else [])
            ]
            best = self._best(grown)
            best = self._best([self._polished(choice) for choice in best]) if free else best
            if beam[0] and self._score(best[0])[0] >= self._score(beam[0])[0]:
                break
            beam = best
        return beam

    def _best(self, choices: list[Choice]) -> list[Choice]:
        distinct = dict.fromkeys(tuple(sorted(set(choice))) for choice in choices)
        return sorted(distinct, key=lambda choice: self._score(choice)[0])[:BEAM]

    def _polished(self, choice: Choice) -> Choice:
        while self.work < SEARCH_WORK:
            best = self._best([choice, *self._neighbours(choice)])[0]
            if self._score(best)[0] >= 0.998 * self._score(choice)[0]:
                break
            choice = best
        return choice

    def _neighbours(self, choice: Choice) -> Iterator[Choice]:
        """Each writes a promising Pauli into one of the two settings that are nearest to it."""
        settings = np.array([_codes(each) for each in choice])
        for column in self._score(choice)[1][:MOVES]:
            letters = self._letters(column)
            written = np.where(letters, letters, settings)
            for slot in np.argsort((written != settings).sum(axis=1), stable=True)[:2]:
                yield (*choice[:slot], written[slot].tobytes(), *choice[slot + 1 :])

    def _greedy(self, choice: Choice) -> bytes:
        """A further setting, filled with the Paulis that would add most, while they agree."""
        setting = np.zeros(self.task.family.num_qubits, np.uint8)
        for letters in map(self._letters, self._score(choice)[1]):
            if not (letters * setting * (letters != setting)).any():
                setting |= letters
        return np.where(setting, setting, np.uint8(Z)).tobytes()

    def _letters(self, column: int) -> Codes:
        """What a column asks of a setting, repeated along a chain."""
        codes = self.task.family.paulis.codes[self.owners[column]]
        qubits, letters = np.flatnonzero(codes), np.zeros(self.period, np.uint8)
        letters[qubits % self.period] = codes[qubits]
        return np.resize(letters, len(codes))

    def _score(self, choice: Choice) -> tuple[float, Indices]:
        """The generalised cross-validation error, and the absent columns, best first."""
        if choice not in self._scores:
            repeats = sum(map(self._fitting, choice), np.zeros(len(self.owners)))
            used = np.flatnonzero(repeats)
            noise = np.maximum(self.later / np.maximum(repeats, 1) - self.now, 0)
            ridge = noise + self.prior
            inverse = np.linalg.inv(self.gram[np.ix_(used, used)] + np.diag(ridge[used]))
            c = inverse @ self.cross[used]
            error = self.total - np.vdot(c, self.cross[used] + self.prior[used, None] * c)
            freedom = 1 + len(used) - inverse.diagonal() @ ridge[used]
            left = self.cross - self.gram[:, used] @ c
            order = np.argsort(-(left**2).sum(axis=1) / (self.gram.diagonal() + ridge), stable=True)
            score = float(error / max(1 - freedom / self.rows, 0.01) ** 2)
            self._scores[choice] = score, order[repeats[order] == 0]
            self.work += len(used) ** 3 + 20 * len(used) * len(repeats) + 1e6
        return self._scores[choice]

    def _fitting(self, setting: bytes) -> Mask:
        if setting not in self._fits:
            fits = _repeats(Paulis(_codes(setting)[None]), self.task.family.paulis) > 0
            self._fits[setting] = self.task.whole(fits)[self.owners]
        return self._fits[setting]


def _codes(setting: bytes) -> Codes:
    return np.frombuffer(setting, np.uint8)


def _repeats(settings: Paulis, paulis: Paulis) -> Indices:
    """How many of ``settings`` each Pauli fits."""
    return np.bincount(np.concatenate(group_by_basis(settings, paulis)), minlength=len(paulis))


def _spread(table: Array, used: Mask, rest: float = 0.0) -> Array:
    """``table`` in the ``used`` columns of a wider one, which holds ``rest`` elsewhere."""
    if used.all():
        return table
    wide = np.full((len(table), len(used)), rest)
    wide[:, used] = table
    return wide
