"""What every solver is given, and what it yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any, NamedTuple, Protocol

import numpy as np

from qiskit_learnobs.arrays import Array, Indices, Mask
from qiskit_learnobs.measurement.measurements import Measurements
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.observables import Observables, Paulis
from qiskit_learnobs.qnn.evaluator import ExpectationEvaluator
from qiskit_learnobs.qnn.gradients import GradientMethod
from qiskit_learnobs.qnn.shot_allocation import UsageEstimator, get_affordable_shots
from qiskit_learnobs.training.convex import Solution, solve_observable
from qiskit_learnobs.training.losses import Loss, loss_function
from qiskit_learnobs.training.optimizers import Memory
from qiskit_learnobs.training.settings import Learned, solve_measurements


class Examples(NamedTuple):
    """Encoded ``inputs``, their ``targets`` (one-hot or standardised), and any row ``weights``.

    ``groups`` labels the rows, alike where they came as copies of each other.
    """

    inputs: Array
    targets: Array
    weights: Array | None = None
    groups: Indices | None = None

    def take(self, rows: Any) -> Examples:
        weights = None if self.weights is None else self.weights[rows]
        groups = None if self.groups is None else self.groups[rows]
        return Examples(self.inputs[rows], self.targets[rows], weights, groups)


class State(NamedTuple):
    """What training changes.

    Attributes:
        memories: What the gradient solver's two optimisers remember.
        strength: Of the penalty, after a convex solve.
        settings: The measurement settings, where they were learned.
    """

    weights: Array
    observable: Array
    memories: tuple[Memory, Memory] | None = None
    strength: float | None = None
    settings: Paulis | None = None


class Step(NamedTuple):
    """The state after one job, with the ``table`` and ``outputs`` that it measured for ``seen``.

    Attributes:
        validation: The outputs of the validation rows, at the end of an epoch.
        test: The test rows' outputs, if they were measured too.
        measurements: Those behind ``table``, if its bits were kept.
    """

    state: State
    table: Array
    outputs: Array
    seen: Examples
    ends_epoch: bool = True
    validation: Array | None = None
    test: Array | None = None
    measurements: Measurements | None = None


@dataclass(frozen=True, eq=False)
class Task:
    """Rows to learn from, on a prepared circuit.

    Attributes:
        method: Differentiates the table by the weights; None for a solver that freezes them.
        trainable: Which columns of the meter's values are weights.
        predict_shots: The shots that predictions are expected to take; None for exact ones.
        strength: Of the convex solve's penalty; None lets the solve choose it.
        patience: Epochs without a better validation loss after which to stop; None never stops.
        test: Inputs that are measured ``test_repeats`` times in the last pass, and not learned.
        fewest_shots: How far later jobs may cut their shots, if bills outrun the estimate.
        reserve: What the caps must still hold after training.
    """

    evaluator: ExpectationEvaluator
    observables: Observables
    training: Examples
    loss: str | Callable[[Array, Array], Any]
    method: GradientMethod | None
    trainable: Mask
    predict_shots: int | None = None
    variance_penalty: float = 0.0
    strength: float | None = None
    penalty: str = "l2"
    class_weights: Array | None = None
    max_settings: int | None = None
    validation: Examples | None = None
    patience: int | None = None
    ridge: Array | None = None
    test: Array | None = None
    test_repeats: int = 1
    fewest_shots: int = 1
    reserve: Usage = Usage()  # noqa: RUF009 (it is frozen)

    @cached_property
    def loss_of(self) -> Loss:
        return loss_function(self.loss)

    @property
    def validation_inputs(self) -> Array:
        return self.training.inputs[:0] if self.validation is None else self.validation.inputs

    def table_circuits(self, rows: int, shots: int | None) -> int:
        """The circuits behind the table of so many rows."""
        return rows * len(self.evaluator.get_plan_for_shots(shots).groups)

    def affordable(self, name: str, cost: UsageEstimator, shots: int) -> int:
        """The most shots, up to ``shots``, that the bills so far leave for the work ``name``."""
        return get_affordable_shots(
            self.evaluator, name, lambda each: cost(each) + self.reserve, shots
        )

    def weighted(self, rows: Examples) -> Examples:
        """The rows as the losses take them: with their classes' weights, and a mean weight of 1."""
        weights = rows.weights
        if self.class_weights is not None:
            weights = rows.targets @ self.class_weights * (1 if weights is None else weights)
        return rows if weights is None else rows._replace(weights=weights / (weights.mean() or 1))

    def solve(
        self, table: Array, rows: Examples, samples: Array, like: Solution | None = None
    ) -> Solution:
        """The best observables for a table with so many ``samples`` behind each column.

        The penalty is searched for, unless it is to be ``like`` that of an earlier solution.
        """
        assert isinstance(self.loss, str)
        return solve_observable(
            table,
            rows.targets,
            self.observables,
            loss=self.loss,
            train_samples=samples,
            predict_samples=self.evaluator.count_samples_per_pauli(self.predict_shots),
            variance_penalty=self.variance_penalty,
            strength=self.strength if like is None else like.strength,
            profile=None if like is None else like.profile,
            penalty=self.penalty,
            sample_weight=rows.weights,
            class_weight=self.class_weights,
            groups=rows.groups,
            ridge=self.ridge,
        )

    def learn_settings(self, data: Measurements) -> Learned:
        """The best ``max_settings`` settings and observables, from the training rows' ``data``."""
        assert isinstance(self.loss, str)
        return solve_measurements(
            data,
            self.training.targets,
            self.observables,
            loss=self.loss,
            max_settings=self.max_settings,
            predict_shots=self.predict_shots,
            variance_penalty=self.variance_penalty,
            strength=self.strength,
            penalty=self.penalty,
            sample_weight=self.training.weights,
            class_weight=self.class_weights,
            groups=self.training.groups,
        )

    def penalty_slopes(self, table: Array, coefficients: Array) -> tuple[Array, Array]:
        """The derivatives of ``λ·mean Σ_kP c_kP²·(1 - <P>²)`` by the table and by ``c``."""
        twice = 2 * self.variance_penalty
        by_table = -twice / len(table) * table * (coefficients**2).sum(axis=0)
        return by_table, twice * coefficients * (1 - (table**2).mean(axis=0))

    def by_weights(self, values: Array, by_angles: Array) -> Array:
        """A gradient by the angles, as one by the weights for each row."""
        pulled = self.evaluator.parameter_map.pull_back(values, by_angles, self.trainable)
        return pulled[:, self.training.inputs.shape[1] :]


class Solver(Protocol):
    """A function of its generator, the measured tables and the remembered decisions alone.

    So a fit that is run again asks for the same jobs, and finds them in the store.
    """

    def num_steps(self, task: Task, shots: int | None) -> int:
        """The most steps that it yields."""

    def cost(self, task: Task, shots: int | None) -> Usage:
        """The most that it is estimated to spend."""

    def steps(
        self, task: Task, state: State, shots: int | None, rng: np.random.Generator
    ) -> Iterator[Step]: ...


class EarlyStopping:
    """Keeps the ``best`` state by validation loss, and says when it has waited long enough."""

    def __init__(self, task: Task, state: State) -> None:
        self.task, self.best, self._least, self._waited = task, state, inf, 0

    def is_over(self, state: State, outputs: Array | None) -> bool:
        """Take note of an epoch's state and its validation ``outputs``."""
        task = self.task
        if task.patience is None or task.validation is None or outputs is None:
            self.best = state
            return False
        rows = task.weighted(task.validation)
        loss = task.loss_of(outputs, rows.targets, rows.weights)[0]
        self._waited += 1
        if loss < self._least:
            self.best, self._least, self._waited = state, loss, 0
        return self._waited >= task.patience
