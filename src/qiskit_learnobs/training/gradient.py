"""The paper's solver: mini-batches, and a first-order step on angles and observables together."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from qiskit_learnobs.arrays import Array
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.progress import notify
from qiskit_learnobs.qnn.evaluator import stack_parameter_values
from qiskit_learnobs.training.optimizers import Memory, Optimizer
from qiskit_learnobs.training.task import EarlyStopping, Examples, State, Step, Task


@dataclass(frozen=True)
class GradientSolver:
    """One job a step: a batch's table and all its shifted circuits.

    Validation rows take one more job an epoch. With ``settled``, the state that it starts from is
    a convex solve's optimum, which the first steps must not throw away.
    """

    gates: Optimizer
    observable: Optimizer
    batch_size: int
    epochs: int
    settled: bool = False

    def num_steps(self, task: Task, shots: int | None) -> int:
        return self.epochs * -(-len(task.training.inputs) // self.batch_size)

    def cost(self, task: Task, shots: int | None) -> Usage:
        return self._cost_from(task, 0, shots)

    def steps(
        self, task: Task, state: State, shots: int | None, rng: np.random.Generator
    ) -> Iterator[Step]:
        rows, evaluator, stopping = (
            task.weighted(task.training),
            task.evaluator,
            EarlyStopping(task, state),
        )
        state = state._replace(memories=state.memories or self._first_memories(task, state))
        total, done, planned = self.num_steps(task, shots), 0, shots
        paced = planned is not None and evaluator.executor.budget.capped
        for _ in range(self.epochs):
            order = rng.permutation(len(rows.inputs))
            for start in range(0, len(order), self.batch_size):
                batch = rows.take(order[start : start + self.batch_size])
                state, table, outputs = self._step(task, state, batch, shots)
                done += 1
                last, validation = start + self.batch_size >= len(order), None
                if last and task.validation is not None:
                    angles = evaluator.parameter_map(
                        stack_parameter_values(task.validation.inputs, state.weights)
                    )
                    coefficients = task.observables.coefficients(state.observable)
                    validation = evaluator.compute_expectations(angles, shots) @ coefficients.T
                over = (last and stopping.is_over(state, validation)) or done == total
                if paced and not over and not (shots := self._next_shots(task, done, planned)):
                    notify(f"Bills ran above the estimate, so the fit ends after {done:,} steps.")
                    last = over = True
                if over and task.patience is not None and done * self.epochs >= total:
                    state = stopping.best
                yield Step(state, table, outputs, batch, last, validation)
                if over:
                    return

    def _step(
        self, task: Task, state: State, batch: Examples, shots: int | None
    ) -> tuple[State, Array, Array]:
        """The next state, and the batch's table and outputs before the step."""
        assert task.method is not None and state.memories is not None
        values = stack_parameter_values(batch.inputs, state.weights)
        table, pull, _ = task.method(task.evaluator.parameter_map(values), shots)
        coefficients = task.observables.coefficients(state.observable)
        outputs = table @ coefficients.T
        cotangent = task.loss_of(outputs, batch.targets, batch.weights)[1]
        by_table, by_coefficients = cotangent @ coefficients, cotangent.T @ table
        if task.variance_penalty:
            slopes = task.penalty_slopes(table, coefficients)
            by_table, by_coefficients = by_table + slopes[0], by_coefficients + slopes[1]
        if task.strength:
            sizes = np.sign(coefficients) if task.penalty == "l1" else 2 * coefficients
            by_coefficients[:, 1:] += task.strength * sizes[:, 1:]
        by_weights = task.by_weights(values, pull(by_table)).sum(axis=0)
        by_b = task.observables.pull_back(by_coefficients)
        if not np.vdot(by_weights, by_weights) + np.vdot(by_b, by_b) < 1e200:
            raise ValueError("Training diverged. Lower learning_rate or observable_learning_rate.")
        weights, gates = self.gates.step(state.weights, by_weights, state.memories[0])
        b, observable = self.observable.step(state.observable, by_b, state.memories[1])
        return State(weights, b, (gates, observable), task.strength), table, outputs

    def _first_memories(self, task: Task, state: State) -> tuple[Memory, Memory]:
        if not self.settled:
            return Memory.blank(state.weights), Memory.blank(state.observable)
        # Bounds on the loss's curvature: outputs are sums of coefficients times numbers below 1.
        coefficients = task.observables.coefficients(state.observable)[:, 1:]
        by_angles = 2 * np.abs(coefficients).sum(axis=1).max() ** 2
        return (
            self.gates.at_rest(state.weights, by_angles),
            self.observable.at_rest(state.observable, state.observable.shape[1] / 2),
        )

    def _cost_from(self, task: Task, done: int, shots: int | None, most: int = 0) -> Usage:
        """The cost of the steps after ``done``, or of the next ``most`` of them."""
        assert task.method is not None
        cost, circuits = task.evaluator.estimate_usage, task.method.circuits_per_row
        rows, total = len(task.training.inputs), self.num_steps(task, shots)
        end, per_epoch = min(done + (most or total), total), total // self.epochs
        epochs = end // per_epoch - done // per_epoch
        closing = cost((rows - (per_epoch - 1) * self.batch_size) * circuits, shots)
        closing += cost(task.table_circuits(len(task.validation_inputs), shots), shots)
        whole = cost(min(self.batch_size, rows) * circuits, shots)
        return whole * (end - done - epochs) + closing * epochs

    def _next_shots(self, task: Task, done: int, planned: int | None) -> int:
        """The shots that let all the other steps fit, or else the fewest; 0 if no step fits."""
        assert planned is not None
        fewest = max(task.fewest_shots, planned // 4)
        shots = task.affordable(
            f"steps after {done}", partial(self._cost_from, task, done), planned
        )
        if shots >= fewest:
            return shots
        one = partial(self._cost_from, task, done, most=1)
        return fewest if task.affordable(f"step after {done}", one, fewest) == fewest else 0
