"""Predicting: choosing the shots that a model needs, and measuring its outputs."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Literal, NamedTuple

import numpy as np

from qiskit_learnobs.arrays import AnyArray, Array
from qiskit_learnobs.backends.budget import find_max_shots
from qiskit_learnobs.backends.executor import Executor
from qiskit_learnobs.circuits.state_preparation import States
from qiskit_learnobs.estimators.arguments import Arguments
from qiskit_learnobs.estimators.model import Model
from qiskit_learnobs.estimators.targets import Classes
from qiskit_learnobs.limits import DEFAULT_SHOTS
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.qnn.evaluator import is_rewritable
from qiskit_learnobs.qnn.predictor import Predictor
from qiskit_learnobs.qnn.shot_allocation import (
    choose_shots,
    format_budget_advice,
    get_planning_budget,
    reduce_to_billed_second,
)

Wanted = Literal["labels", "values", "errors", "variances"]

# The most shots that a prediction wishes for, and by what factor a cap may cut the model's need.
# It passes the first only where the second demands it.
_FOR_CLASSES, _FOR_QUANTITIES = (DEFAULT_SHOTS, 8), (4 * DEFAULT_SHOTS, 4)


class Prediction(NamedTuple):
    """What one measurement of some rows gave.

    Attributes:
        values: What ``predict`` returns: labels, or a regressor's numbers.
        probabilities: A classifier's, shaped (rows, classes); None for a regressor.
        usage: What these rows cost.
        scores: A classifier's decision function, or a regressor's numbers again.
        std: The standard errors of ``scores`` from shot noise, if they were asked for.
    """

    values: AnyArray
    probabilities: Array | None
    usage: Usage
    scores: Array
    std: Array | None = None

    @classmethod
    def of(
        cls, model: Model, outputs: Array, usage: Usage, errors: Array | None = None
    ) -> Prediction:
        """From the reported outputs, shaped (rows, outputs)."""
        coding = model.coding
        probabilities = coding.probabilities(outputs) if isinstance(coding, Classes) else None
        std = None if errors is None else coding.shaped(errors)
        return cls(coding.predictions(outputs), probabilities, usage, coding.shaped(outputs), std)


@dataclass(frozen=True, eq=False)
class Predicting:
    """A prediction of so many ``rows``, planned on an open connection.

    Attributes:
        chosen: Whether the ``shots`` were ours to choose.
        stops: A row's samples after each job, if it stops being measured once it is settled.
    """

    predictor: Predictor
    rows: int
    wanted: Wanted
    shots: int | None
    chosen: bool
    stops: list[int] | None = None
    multi_label: bool = False

    def cost(self, shots: int | None) -> Usage:
        if self.stops is not None and shots is not None:
            stops = self.stops if shots == self.shots else self.predictor.get_stopping_points(shots)
            return self.predictor.estimate_adaptive_usage(self.rows, stops)
        return self.predictor.estimate_usage(
            self.rows, shots, self.wanted in ("errors", "variances")
        )

    @property
    def advice(self) -> str:
        """What to say if the caps refuse it."""
        otherwise = "predict fewer rows" + ", or set predict_shots" * self.chosen
        budget = self.predictor.evaluator.executor.budget
        return format_budget_advice(budget, self.cost, self.shots, self.chosen, otherwise)

    def run(self, values: Array) -> tuple[Array, Array]:
        """The reported outputs and, if wanted, their standard errors or one-shot variances."""
        predictor, shots = self.predictor, self.shots
        evaluator = predictor.evaluator
        angles = evaluator.parameter_map(values)
        evaluator.executor.budget.require(self.cost(shots), self.advice)
        if self.wanted in ("errors", "variances"):
            outputs, variances = predictor.compute_outputs_and_variances(angles, shots)
            errors = self.wanted == "errors"
            return outputs, np.sqrt(variances / (shots or np.inf)) if errors else variances
        if self.stops is not None:
            outputs = predictor.compute_adaptive_outputs(angles, self.stops, self.multi_label)
        else:
            outputs = predictor.compute_outputs(angles, shots)
        return outputs, np.zeros(outputs.shape)


def plan_prediction(
    arguments: Arguments,
    model: Model,
    rows: int,
    wanted: Wanted,
    executor: Executor,
    states: States | None,
    *,
    trained: bool = True,
    spent: float = 0.0,
) -> Predicting:
    """Settle the shots of a prediction. It sends nothing.

    Args:
        trained: If not, the plan is the dearest that training usually leads to.
        spent: QPU seconds that the same call spends besides, out of the same cap.
    """
    stated = arguments.predict_shots or arguments.shots
    room = get_planning_budget(executor, spent)
    room = room._replace(shots=np.inf)  # max_shots caps training alone
    chosen = stated is None and room.capped
    shots = stated or executor.backend.shots or (DEFAULT_SHOTS if chosen else None)
    if wanted == "errors" and shots is None:
        wanted = "values"
    coefficients = (
        model.coding.reported(model.coefficients)
        if trained
        else model.family.used.astype(np.float64)
    )
    # Readout errors differ in the eigenbasis, which would undo a fit to them. A model that is
    # placed on a chip was fitted to its noise too.
    keeps_settings = model.fitted_to_noise or model.state.settings is not None or not trained
    keeps_settings = keeps_settings or not is_rewritable(executor.backend, model.circuit, states)
    eigenbasis = (shots is not None or wanted == "variances") and not keeps_settings
    predictor = Predictor(
        model.circuit,
        model.parameters,
        model.family.paulis,
        coefficients,
        executor,
        eigenbasis,
        states=states,
        bases=model.state.settings,
    )

    plan = Predicting(predictor, rows, wanted, shots, chosen)
    labels = wanted == "labels" and isinstance(model.coding, Classes)
    if isinstance(model.coding, Classes):
        plan = replace(plan, multi_label=model.coding.form == "multi-label")
    if labels and shots is not None and arguments.adaptive_shots not in ("auto", False):
        plan = replace(plan, stops=predictor.get_stopping_points(shots))
    if not chosen:
        return plan

    most, cut = _FOR_CLASSES if isinstance(model.coding, Classes) else _FOR_QUANTITIES
    need, least = most, most // 16
    if trained and model.need is not None:
        need = model.need.labels if labels else model.need.values
        least = ceil(need / cut)
    wish = max(min(need, most), least, _nearly_free(predictor, rows))
    if plan.stops is None:
        wish = max(reduce_to_billed_second(plan.cost, wish), least)
    wish = predictor.evaluator.round_to_tiles(wish)
    if labels and arguments.adaptive_shots == "auto" and trained:
        stops = predictor.select_stopping_points(rows, wish, room)
        if stops is not None:
            return replace(plan, shots=wish, stops=stops)
    shots = predictor.evaluator.round_to_tiles(choose_shots(plan.cost, room, wish, least))
    return replace(plan, shots=shots, stops=plan.stops and predictor.get_stopping_points(shots))


def _nearly_free(predictor: Predictor, rows: int) -> int:
    """The shots, up to the usual 1,024, whose job costs no more whole seconds than the fewest."""
    floor = predictor.estimate_usage(rows, 1).qpu_seconds
    return find_max_shots(
        lambda shots: predictor.estimate_usage(rows, shots),
        lambda cost: cost.qpu_seconds <= floor,
        DEFAULT_SHOTS,
    )
