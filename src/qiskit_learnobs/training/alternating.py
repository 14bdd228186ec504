"""A convex solve of the observables and a Gauss-Newton step on the angles, from each job."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import inf

import numpy as np

from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.progress import notify
from qiskit_learnobs.qnn.evaluator import stack_parameter_values
from qiskit_learnobs.qnn.gradients import Linearization
from qiskit_learnobs.training.losses import whiten
from qiskit_learnobs.training.observable import ObservableSolver
from qiskit_learnobs.training.task import EarlyStopping, Examples, State, Step, Task

ROUNDS = 8  # with shots; each is a job, which costs 3 QPU seconds by itself
_SHARES = 1 / 36, 1 / 9  # of the last pass's shots, in the first and the last of `ROUNDS`
_RADII = 1.0, 0.2  # radians that an angle may move in those rounds
_REPEATS = 3  # of each unshifted circuit
_SHIFTED = 0.3  # of a round's rows
_DAMPING = 0.02  # of the mean curvature
_MOST_ELIMINATED = 2**22  # entries in the Jacobian by the observables' coefficients


@dataclass(frozen=True)
class AlternatingSolver:
    """Rounds with few shots, growing, and then one pass with all the ``shots``.

    Noise in the table biases the fit, but noise in the Jacobian averages out. So with shots, a
    round measures its rows several times, and shifts only some: mostly those with a large error.
    """

    epochs: int
    rounds: int = ROUNDS

    def num_steps(self, task: Task, shots: int | None) -> int:
        return len(self._schedule(task, shots)) + 1

    def cost(self, task: Task, shots: int | None) -> Usage:
        return self._cost_from(task, 0, shots)

    def steps(
        self, task: Task, state: State, shots: int | None, rng: np.random.Generator
    ) -> Iterator[Step]:
        rounds, planned, weights = len(self._schedule(task, shots)), shots, state.weights
        count, shifted, _ = _sizes(task, shots)
        pool = task.training.take(rng.permutation(len(task.training.inputs))[:count])
        if (importance := task.weighted(pool).weights) is None:
            importance = np.ones(count)
        interest, previous_loss, caution, solution = importance, inf, 1.0, None
        stopping, done = EarlyStopping(task, state), 0
        last_radius = _RADII[1] * (1 if shots is None else ROUNDS / self.rounds)
        for radius in np.geomspace(_RADII[0], last_radius, rounds):
            if planned is not None and done:
                shots = task.affordable(
                    f"rounds after {done}", partial(self._cost_from, task, done), planned
                )
                if shots < max(task.fewest_shots, planned // 4):
                    break
            few = self._schedule(task, shots)[done]
            chosen, chances = _draw(interest + 1e-9, shifted, rng)
            measured, table, held = _measure(task, pool, chosen, weights, few)
            samples = task.evaluator.count_samples_per_pauli(few) * (1 if few is None else _REPEATS)
            searches = few is not None or done % 5 == 0
            solution = task.solve(table, pool, samples, None if searches else solution)
            coefficients = solution.coefficients
            outputs = table @ coefficients.T
            validation = None if task.validation is None else held @ coefficients.T
            observable = task.observables.from_coefficients(coefficients)
            state, done = State(weights, observable, strength=solution.strength), done + 1
            yield Step(state, table, outputs, pool, validation=validation)
            if stopping.is_over(state, validation):
                break

            cotangent = task.loss_of(outputs, pool.targets, None)[1]
            interest = importance * (np.sqrt(count * np.linalg.norm(cotangent, axis=1)) + 0.03)
            loss = task.loss_of(outputs, pool.targets, importance)[0]
            caution /= 2 if few is None and loss > 1.01 * previous_loss else 1
            previous_loss, values = loss, stack_parameter_values(pool.inputs[chosen], weights)
            by_penalty = np.zeros(len(weights))
            if task.variance_penalty:
                by_table = task.penalty_slopes(table, coefficients)[0][chosen] / chances[:, None]
                by_penalty = _slopes(task, measured, values, by_table).sum(axis=0)
            step = _newton_step(
                task,
                table[chosen],
                pool.targets[chosen],
                coefficients,
                np.stack([_slopes(task, measured, values, each) for each in coefficients], axis=1),
                by_penalty,
                importance[chosen] / (count * chances),
                caution * radius,
            )
            weights = weights + step
            if few is None and np.abs(step).max() < 1e-3:
                break

        if planned is not None and done:
            shots = task.affordable("last pass", partial(ObservableSolver().cost, task), planned)
            if shots < max(task.fewest_shots, planned // 16):
                notify(f"Bills ran above the estimate, so the fit ends after {done} rounds.")
                return
        if task.patience is not None:
            weights = stopping.best.weights
        yield from ObservableSolver().steps(task, state._replace(weights=weights), shots, rng)

    def _cost_from(self, task: Task, done: int, shots: int | None) -> Usage:
        """The cost of the rounds after ``done`` and of the last pass."""
        assert task.method is not None
        rows, shifted, repeats = _sizes(task, shots)
        extra_rows = rows * repeats + len(task.validation_inputs) * max(repeats, 1)
        circuits = shifted * task.method.circuits_per_row + task.table_circuits(extra_rows, shots)
        rounds = (
            task.evaluator.estimate_usage(circuits, few)
            for few in self._schedule(task, shots)[done:]
        )
        return sum(rounds, ObservableSolver().cost(task, shots))

    def _schedule(self, task: Task, shots: int | None) -> list[int | None]:
        """The shots of each round."""
        rounds = (self.epochs - 1) * bool(task.trainable.any())
        if shots is None:
            return [None] * rounds
        # Fewer rounds must each be surer of their step.
        shares = np.geomspace(*_SHARES, min(rounds, self.rounds)) * (ROUNDS / self.rounds) ** 0.6
        counts = (max(round(shots * share), min(shots, 2)) for share in shares)
        return [task.evaluator.round_to_tiles(count) for count in counts]


def _sizes(task: Task, shots: int | None) -> tuple[int, int, int]:
    """A round's rows, how many of them are shifted, and how often all are measured beside."""
    unknowns = int(task.trainable.sum() + task.observables.free.sum(axis=1).max())
    rows = min(len(task.training.inputs), max(8 * unknowns, 4_096 if shots is None else 400))
    if shots is None:
        return rows, rows, 0
    return rows, min(rows, max(round(_SHIFTED * rows), 3 * unknowns)), _REPEATS


def _measure(
    task: Task, pool: Examples, chosen: Indices, weights: Array, shots: int | None
) -> tuple[Linearization, Array, Array]:
    """One job: the slopes of the ``chosen`` rows, and the pool's and validation rows' tables."""
    assert task.method is not None
    count = len(pool.inputs)
    angles = task.evaluator.parameter_map(
        stack_parameter_values(np.concatenate([pool.inputs, task.validation_inputs]), weights)
    )
    if shots is None:
        measured = task.method(angles[:count], None, extra_angles=angles[count:])
        return measured, measured.expectations, measured.extra_expectations
    measured = task.method(angles[chosen], shots, extra_angles=np.tile(angles, (_REPEATS, 1)))
    table = measured.extra_expectations.reshape(_REPEATS, len(angles), -1).mean(axis=0)
    return measured, table[:count], table[count:]


def _slopes(task: Task, measured: Linearization, values: Array, by_table: Array) -> Array:
    """The derivative of ``Σ_P by_table_P·<P>`` by the weights, shaped (rows, weights)."""
    return task.by_weights(
        values, measured.pull_back(np.broadcast_to(by_table, measured.expectations.shape))
    )


def _newton_step(
    task: Task,
    table: Array,
    targets: Array,
    coefficients: Array,
    jacobian: Array,
    further_gradient: Array,
    shares: Array,
    radius: float,
) -> Array:
    """The change of the weights, none of them by more than ``radius``.

    What refitting the observables would undo is projected out first (variable projection).

    Args:
        jacobian: Of the outputs by the weights, shaped (rows, outputs, weights).
        further_gradient: Of any other term of the objective.
        shares: Each row's share of the mean loss.
    """
    assert isinstance(task.loss, str)
    loss, outputs = task.loss, table @ coefficients.T
    roots = np.sqrt(shares)[:, None, None]

    def flat(jacobian: Array) -> Array:
        return (roots * whiten(loss, outputs, jacobian)).reshape(outputs.size, -1)

    whole = flat(jacobian)
    output_of, pauli_of = np.nonzero(task.observables.free & table.any(axis=0))
    if 0 < outputs.size * len(pauli_of) <= _MOST_ELIMINATED:
        by_coefficients = table[:, None, pauli_of] * (
            output_of == np.arange(outputs.shape[1])[:, None]
        )
        basis = flat(by_coefficients)
        gram = basis.T @ basis
        gram += (1e-3 * np.trace(gram) / len(gram) + 1e-12) * np.eye(len(gram))
        jacobian = jacobian - by_coefficients @ np.linalg.solve(gram, basis.T @ whole)

    cotangent = task.loss_of(outputs, targets, None)[1] * (len(table) * shares[:, None])
    gradient = np.einsum("rk,rkw->w", cotangent, jacobian) + further_gradient
    projected = flat(jacobian)
    curvatures, directions = np.linalg.eigh(projected.T @ projected)
    slopes = directions.T @ gradient
    damping = _DAMPING * np.vdot(whole, whole) / len(gradient) + 1e-12
    while np.abs(step := directions @ (slopes / (curvatures + damping))).max() > radius:
        damping *= 1.5
    return -step


def _draw(interest: Array, count: int, rng: np.random.Generator) -> tuple[Indices, Array]:
    """``count`` distinct rows in order, with chances in proportion to ``interest``, at most 1."""
    if count == len(interest):
        return np.arange(count), np.ones(count)
    chances = np.zeros(len(interest))
    while True:
        open_rows = chances < 1
        chances[open_rows] = (
            interest[open_rows] * (count - (~open_rows).sum()) / interest[open_rows].sum()
        )
        if chances.max() <= 1:
            break
        chances = np.minimum(chances, 1)
    chosen = np.searchsorted(np.cumsum(chances)[:-1], rng.random() + np.arange(count))
    return chosen, chances[chosen]
