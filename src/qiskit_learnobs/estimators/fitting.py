"""Carrying out a training plan: the solver's steps, and the model and history after each."""

from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from qiskit_learnobs.arrays import Array
from qiskit_learnobs.errors import BudgetError
from qiskit_learnobs.estimators.model import Model
from qiskit_learnobs.estimators.plan import Training
from qiskit_learnobs.estimators.targets import Classes
from qiskit_learnobs.measurement.measurements import Measurements
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.progress import notify, progress_bar
from qiskit_learnobs.qnn.evaluator import stack_parameter_values
from qiskit_learnobs.qnn.shot_allocation import (
    ShotRequirement,
    compute_classifier_shots,
    compute_regressor_shots,
    estimate_single_shot_variances,
)
from qiskit_learnobs.training.task import Examples, Step

_ROWS_FOR_NEED = 1_000
_MOST_KEPT = 2**20  # entries of a simulated table that a fitted estimator holds on to
_MANY_TURNS = 2, 5  # of half of the gates that take inputs, and of any one


class Fit:
    """A `Training` under way.

    Attributes:
        history: A dict for each finished epoch, after those that it was given.
        step: The latest step, or None before the first.
    """

    def __init__(self, training: Training, history: list[dict[str, Any]]) -> None:
        self.training, self.history = training, list(history)
        self.step: Step | None = None
        self.total = training.solver.num_steps(training.task, training.plan.shots)
        self._budget = training.task.evaluator.executor.budget
        self._earlier = Usage()
        if history:
            self._earlier = Usage(**{name: history[-1][name] for name in asdict(Usage())})
        self._epoch: list[tuple[Array, Examples]] = []
        self._recent: deque[Step] = deque()

    def steps(self) -> Iterator[Step]:
        """Run the solver. A cap that stops it after its first step only ends the fit early."""
        plan, task = self.training.plan, self.training.task
        self._budget.require(plan.training + plan.prediction, self.training.advice)
        steps = self.training.solver.steps(task, plan.model.state, plan.shots, self.training.rng)
        kept = max(_ROWS_FOR_NEED * self.total // max(len(task.training.inputs), 1), 1)
        self._recent = deque(maxlen=min(kept, 10) if plan.solver == "gradient" else 1)
        with progress_bar("Training", self.total, unit="step") as bar:
            while (step := self._next(steps)) is not None:
                self.step = step
                self._recent.append(step)
                self._epoch.append((step.outputs, step.seen))
                if step.ends_epoch:
                    self.close_epoch()
                    last = self.history[-1]
                    bar.set_postfix(loss=last["loss"], score=last["score"], refresh=False)
                yield step
                bar.update()

    def close_epoch(self) -> None:
        """Add the steps since the last epoch to the history, from what they measured anyway."""
        if self.step is None or not self._epoch:
            return
        task, model = self.training.task, self._model()
        outputs = np.vstack([each for each, _ in self._epoch])
        seen = [rows for _, rows in self._epoch]
        targets = np.vstack([rows.targets for rows in seen])
        weights = [rows.weights for rows in seen if rows.weights is not None]
        entry: dict[str, Any] = {"epoch": len(self.history) + 1}
        entry |= self._scores(outputs, targets, np.concatenate(weights) if weights else None)
        if self.step.validation is not None and task.validation is not None:
            held = task.weighted(task.validation)
            scores = self._scores(self.step.validation, held.targets, held.weights)
            entry |= {f"validation_{name}": value for name, value in scores.items()}
        least, greatest = model.family.spectral_range(model.coefficients)
        entry |= {"min_eigenvalue": least, "max_eigenvalue": greatest}
        self.history.append(entry | asdict(self._earlier + self._budget.usage))
        self._epoch.clear()

    def model(self) -> Model:
        """The model after the latest step."""
        model = self._model()
        placement = self.training.task.evaluator.executor.placement or model.placement
        return replace(model, need=self._need(model), placement=placement)

    def measurements(self) -> Measurements | None:
        """Those of the last pass: with their bits on IBM, and elsewhere as a table, if small."""
        assert self.step is not None
        task, plan, step = self.training.task, self.training.plan, self.step
        executor = task.evaluator.executor
        if step.measurements is not None or plan.billed:
            return executor.last_measurements if step.measurements is None else step.measurements
        if step.seen is not task.training or step.table.size > _MOST_KEPT:
            return None
        samples = task.evaluator.count_samples_per_pauli(plan.shots)
        known = np.isfinite(samples) | (plan.shots is None)
        if not known.any():
            return None
        return Measurements.from_expectations(
            step.table[:, known],
            task.observables.paulis[known],
            None if plan.shots is None else samples[known].astype(int),
            real=task.evaluator.get_plan_for_shots(plan.shots).real,
            usage=executor.budget.usage,
        )

    def _model(self) -> Model:
        assert self.step is not None
        return replace(self.training.plan.model, state=self.step.state)

    def _next(self, steps: Iterator[Step]) -> Step | None:
        try:
            return next(steps, None)
        except BudgetError as error:
            if self.step is None or error.of_instance:  # IBM's own limit lifts again
                raise
            notify(f"The fit ends early, with the model of its last step. {error}")
            return None

    def _scores(self, outputs: Array, targets: Array, weights: Array | None) -> dict[str, float]:
        if weights is not None:
            weights = weights / weights.mean() if weights.any() else None
        return {
            "loss": self.training.task.loss_of(outputs, targets, weights)[0],
            "score": self.training.plan.model.coding.score(outputs, targets, weights),
        }

    def _need(self, model: Model) -> ShotRequirement:
        """The shots that predictions call for, by the variance on the latest rows."""
        task, coding = self.training.task, model.coding
        stride = -(-len(self._recent[-1].table) // _ROWS_FOR_NEED)
        table = np.vstack([step.table[::stride] for step in self._recent])
        targets = np.vstack([step.seen.targets[::stride] for step in self._recent])
        coefficients = coding.reported(model.family.coefficients(model.state.observable))
        outputs = table @ coefficients.T
        variances = estimate_single_shot_variances(table, model.family.paulis, coefficients)
        if not isinstance(coding, Classes):
            errors = ((outputs - targets) ** 2).mean(axis=0)
            return compute_regressor_shots(variances.mean(axis=0), targets.var(axis=0), errors)
        calibrated = task.loss == coding.loss and not model.family.is_fixed
        return compute_classifier_shots(
            outputs, variances, coding.form != "multi-label", calibrated
        )


def note_many_turns(training: Training) -> None:
    """Say so if the inputs turn their gates round and round, which no model can learn from."""
    task, model = training.task, training.plan.model
    inputs = task.training.inputs
    slots = task.evaluator.parameter_map.get_dependent_slots(~task.trainable)
    some = inputs[:: -(-len(inputs) // _ROWS_FOR_NEED)]
    turns = np.ptp(
        task.evaluator.parameter_map(stack_parameter_values(some, model.state.weights))[:, slots],
        axis=0,
    ) / (2 * np.pi)
    if slots.any() and (np.median(turns) > _MANY_TURNS[0] or turns.max() > _MANY_TURNS[1]):
        notify(
            f"The inputs span up to {turns.max():,.0f} full turns of their gates, so rows far "
            'apart give the same state. Scale X yourself, or pass scale="standard".'
        )
