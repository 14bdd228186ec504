"""From an estimator's arguments and its data to a `Plan`: the model, the solver and the shots."""

from dataclasses import dataclass, replace
from math import ceil, inf
from typing import Any, Literal, NamedTuple

import numpy as np
from qiskit.circuit import QuantumCircuit

from qiskit_learnobs.arrays import Array, Indices, real_array
from qiskit_learnobs.backends.budget import Budget, RemainingBudget
from qiskit_learnobs.backends.executor import Executor
from qiskit_learnobs.circuits import layered_circuit, split_parameters
from qiskit_learnobs.circuits.layout import get_logical_width, normalize_trainable_circuit
from qiskit_learnobs.circuits.state_preparation import States
from qiskit_learnobs.errors import BudgetError, check_choice
from qiskit_learnobs.estimators.arguments import AMPLITUDES, Arguments
from qiskit_learnobs.estimators.design import (
    SOLVERS,
    Design,
    chains_for,
    design_for_states,
    design_model,
)
from qiskit_learnobs.estimators.encoding import Encoding
from qiskit_learnobs.estimators.model import Model
from qiskit_learnobs.estimators.prediction import plan_prediction
from qiskit_learnobs.estimators.targets import Classes, Coding
from qiskit_learnobs.limits import DEFAULT_SHOTS, MAX_TABLE_ENTRIES
from qiskit_learnobs.measurement.usage import BillingRates, Usage
from qiskit_learnobs.observables import Observables
from qiskit_learnobs.qnn.evaluator import ExpectationEvaluator, get_observed_width
from qiskit_learnobs.qnn.gradients import select_gradient_method
from qiskit_learnobs.qnn.shot_allocation import (
    UsageEstimator,
    choose_shots,
    format_budget_advice,
    get_planning_budget,
    reduce_to_billed_second,
    uses_shared_cap,
)
from qiskit_learnobs.training.alternating import AlternatingSolver
from qiskit_learnobs.training.convex import check_penalty
from qiskit_learnobs.training.convex_rows import row_groups
from qiskit_learnobs.training.gradient import GradientSolver
from qiskit_learnobs.training.observable import ObservableSolver
from qiskit_learnobs.training.optimizers import Optimizer
from qiskit_learnobs.training.task import Examples, Solver, State, Task

Mode = Literal["fit", "partial_fit", "refit"]

# Shots a circuit past which each solver gains little.
_NEEDED = {"gradient": 64, "alternating": 512, "observable": 256}
# What predictions under a cap on seconds are taken to need, before the model's variance is known.
_SHOTS_OF_CLASSES, _SHOTS_OF_QUANTITIES = 256, 1_024


@dataclass(frozen=True, eq=False)
class Plan:
    """What a call will do and cost, as settled before its first job. ``estimator.plan`` gives it.

    Attributes:
        model: Where training starts, or the fitted model if the call only predicts.
        solver: Never "auto". None if the call only predicts.
        shots, predict_shots: The samples of each circuit in training and in the prediction. None
            means exact values, or that there is no such part.
        device: The name of the device or simulator.
        billed: Whether that is IBM hardware.
        training, prediction: The cost of each part. It is exact for a fixed plan, and an upper
            bound for one that adapts.
        refusal: The message of the `BudgetError` that the caps would give now, or None.
    """

    model: Model
    solver: str | None
    shots: int | None
    predict_shots: int | None
    device: str
    billed: bool
    training: Usage
    prediction: Usage
    refusal: str | None

    @property
    def cost(self) -> Usage:
        """The cost of both parts."""
        return self.training + self.prediction

    def __repr__(self) -> str:
        shots = self.shots if self.solver else self.predict_shots
        work = f"{self.solver} solver" if self.solver else "prediction"
        samples = "exact" if shots is None else f"{shots:,} shots a circuit"
        refused = ", over a cap" if self.refusal else ""
        return f"<Plan: {work} on {self.device}, {samples}: {self.cost}{refused}>"


class Data(NamedTuple):
    """The checked rows of one call, with ``X`` as the examples' inputs.

    ``test`` rows are predicted, and have no say in the model. Where rows are ``states``, those of
    all parts are held together, and a row of ``X`` is its number among them. ``features`` is the
    width of a table whose rows became the states' amplitudes.
    """

    coding: Coding
    training: Examples
    class_weights: Array | None = None
    validation: Examples | None = None
    test: Array | None = None
    states: States | None = None
    features: int = 0


@dataclass(frozen=True, eq=False)
class Training:
    """A `Plan`, with what carries it out on an open connection.

    Attributes:
        advice: What to say if the caps refuse the plan.
    """

    plan: Plan
    task: Task
    solver: Solver
    rng: np.random.Generator
    advice: str


def plan_training(
    arguments: Arguments,
    data: Data,
    mode: Mode,
    start: Model | None,
    executor: Executor,
    seed: int,
) -> Training:
    """Plan to train from ``start``, or from a new model. It sends nothing."""
    rng = np.random.default_rng([seed, 1])
    room = get_planning_budget(executor)
    chosen = arguments.shots is None and room.capped
    shots = arguments.shots or executor.backend.shots or (DEFAULT_SHOTS if chosen else None)
    name = _solver_name(arguments, mode)
    if mode != "fit" and arguments.early_stopping != "auto":
        arguments = replace(arguments, early_stopping=False)
    if arguments.early_stopping not in ("auto", False) and data.validation is None:
        data = _with_validation(data, arguments.validation_fraction, seed)

    expected = arguments.predict_shots
    if chosen and room.qpu_seconds < inf and isinstance(data.coding, Classes):
        expected = expected or _SHOTS_OF_CLASSES
    expecting = replace(arguments, predict_shots=expected)
    needed, settled = None, start is not None and start.state.memories is None
    if start is None:
        per_row = None if shots is None else _shots_per_row(arguments, data, executor, room)
        start, design = _new_model(expecting, data, name, per_row, executor, rng)
        name, needed = design.solver, design.shots_per_row
        if needed is not None and needed == per_row:
            # That was a guess at what the caps afford. The real price will decide.
            needed = max(needed, min(4 * needed, _NEEDED["observable"]))
    start = start.on(data.states)
    noisy = mode == "refit" or executor.backend.noisy or start.fitted_to_noise
    start = replace(start, fitted_to_noise=noisy, need=None)
    if mode == "refit":
        start = replace(start, placement=None)
    _check_solver(arguments, name, start, len(data.training.inputs), shots)

    task = _task(expecting, data, name, start, executor, shots, rng)
    solver = _solver(arguments, name, 1 if mode == "partial_fit" else arguments.max_epochs, settled)
    if chosen:
        settings = max(len(task.evaluator.get_plan(by_basis=True).groups), 1)
        shots = ceil(needed / settings) if needed and name == "observable" else _NEEDED[name]
    if chosen and room.qpu_seconds < inf and isinstance(solver, AlternatingSolver):
        solver, shots = _fewer_rounds(solver, task, room)
    alone, test_shots = task, None
    if data.test is not None:
        task, test_shots = _with_test(arguments, task, name, start, data, shots, room)

    def cost(each: int | None) -> Usage:
        return solver.cost(task, each) + task.reserve

    if chosen and shots is not None:
        shots = _chosen_shots(arguments, data, name, cost, executor, shots)
        shots = task.evaluator.round_to_tiles(shots)
    if shots is not None:
        task = replace(task, fewest_shots=min(shots, 4) if chosen else shots)
        test_shots = shots * task.test_repeats if task.test is not None else test_shots

    budget, training = executor.budget, solver.cost(alone, shots)
    hint = format_budget_advice(
        budget, cost, shots, chosen, 'use fewer rows or epochs, or solver="observable"'
    )
    plan = Plan(
        start,
        name,
        shots,
        test_shots,
        executor.backend.name,
        executor.backend.billed,
        training,
        solver.cost(task, shots) + task.reserve - training,
        refusal(budget, cost(shots), hint),
    )
    return Training(plan, task, solver, rng, hint)


def refusal(budget: Budget, cost: Usage, hint: str) -> str | None:
    """Why the caps would refuse ``cost`` now, if they would."""
    try:
        budget.check(cost, hint)
    except BudgetError as error:
        return str(error)
    return None


def _solver_name(arguments: Arguments, mode: Mode) -> str:
    check_choice("solver", arguments.solver, SOLVERS)
    name = {"partial_fit": "gradient", "refit": "observable"}.get(mode, arguments.solver)
    return "gradient" if name == "auto" and callable(arguments.loss) else name


def _with_validation(data: Data, fraction: float, seed: int) -> Data:
    """Hold out a share of the rows: of each class alike, but never a class's only row."""
    rows = data.training
    order = np.random.default_rng([seed, 3]).permutation(len(rows.inputs))
    strata = np.zeros(len(order), dtype=int)
    if isinstance(data.coding, Classes) and data.coding.form != "multi-label":
        strata = rows.targets.argmax(axis=1)
    held = np.zeros(len(order), dtype=bool)
    for stratum in np.unique(strata):
        members = order[strata[order] == stratum]
        held[members[: min(ceil(fraction * len(members)), len(members) - 1)]] = True
    if not held.any():
        raise ValueError(f"early_stopping needs rows to hold out, but X has only {len(order)}.")
    training, validation = rows.take(np.flatnonzero(~held)), rows.take(np.flatnonzero(held))
    return data._replace(training=training, validation=validation)


def _shots_per_row(
    arguments: Arguments, data: Data, executor: Executor, room: RemainingBudget
) -> float:
    """Roughly the samples that a training row can have, before the circuit and tiles are known."""
    rates = BillingRates()
    seconds = room.qpu_seconds - rates.seconds_per_job
    executions = min(room.shots, seconds / rates.seconds_per_execution)
    tiles = max(1, (executor.backend.num_qubits or 0) // 16) if arguments.tiling else 1
    affordable = max(executions, 1) * tiles / len(data.training.inputs)
    # The default model is chosen to suit its shots. Others only ask what can be afforded.
    is_default = arguments.circuit == arguments.observable == "auto"
    return min(affordable, arguments.shots or inf) if is_default else affordable


def _new_model(
    arguments: Arguments,
    data: Data,
    solver: str,
    shots_per_row: float | None,
    executor: Executor,
    rng: np.random.Generator,
) -> tuple[Model, Design]:
    X, y, sample_weight, _ = data.training
    classify = isinstance(data.coding, Classes)
    standard = Encoding.identity(y.shape[1])
    if not classify and arguments.scale is not None:
        standard = Encoding.standard(y, sample_weight=sample_weight)
    common: dict[str, Any] = {
        "classify": classify,
        "observable": arguments.observable,
        "locality": arguments.locality,
        "solver": solver,
        "shots_per_row": shots_per_row,
    }
    circuit, observed, inputs = arguments.circuit, None, "x"
    if isinstance(circuit, QuantumCircuit):
        given = None
        if isinstance(arguments.observable, Observables):
            given = get_observed_width(arguments.observable, circuit)
        observed = given or get_logical_width(circuit)
        circuit, inputs = normalize_trainable_circuit(circuit, given), arguments.inputs
    elif not isinstance(arguments.inputs, str | None) or arguments.inputs not in (
        None,
        "x",
        AMPLITUDES,
    ):
        raise ValueError(
            f"inputs={arguments.inputs!r} names parameters, so circuit must be a QuantumCircuit."
        )
    if data.states is None:
        design = design_model(
            X,
            standard(y),
            circuit=circuit,
            num_qubits=arguments.num_qubits,
            num_layers=arguments.num_layers,
            scale=arguments.scale,
            max_qubits=executor.backend.num_qubits,
            sample_weight=sample_weight,
            inputs=inputs,
            observed=observed,
            loss=_named_loss(arguments, data.coding),
            shots=arguments.shots,
            predict_shots=arguments.predict_shots,
            **common,
        )
    else:
        width = data.states.num_qubits
        circuit = _after_states(arguments, circuit, width)
        design = design_for_states(width, len(X), y.shape[1], circuit=circuit, **common)
    if isinstance(arguments.observable, str) and design.observables.kind == "chain":
        design = replace(
            design, observables=chains_for(design.observables, arguments.max_settings)[-1]
        )
    taken, angles = split_parameters(design.circuit, inputs if data.states is None else None)
    scale, offset = standard.scale, standard.center
    if design.observables.is_fixed and not classify and arguments.scale is not None:
        scale, offset = _within_reach(y, design.observables, scale, offset)
    model = Model(
        design.circuit.copy(),
        tuple(parameter.name for parameter in taken),
        design.observables,
        design.encoding,
        _first_state(arguments, design, len(angles), rng),
        data.coding,
        scale,
        offset,
    )
    if data.features:
        model = replace(model, reads="amplitudes", encoding=Encoding.identity(data.features))
    elif data.states is not None:
        model = replace(model, reads="states")
    return model, design


def _after_states(
    arguments: Arguments, circuit: str | QuantumCircuit, width: int
) -> QuantumCircuit:
    """The circuit that follows states: the user's, the paper's trainable layers, or nothing."""
    if arguments.num_qubits not in (None, width):
        raise ValueError(f"The states have {width} qubits, but num_qubits={arguments.num_qubits}.")
    if isinstance(circuit, QuantumCircuit):
        return circuit
    following = QuantumCircuit(width)
    if check_choice("circuit", circuit, ("auto", "layered")) == "layered":
        for gate in layered_circuit(width, arguments.num_layers).data[2 * width :]:
            following.append(gate)
    return following


def _first_state(
    arguments: Arguments, design: Design, count: int, rng: np.random.Generator
) -> State:
    weights = rng.normal(size=count) if design.weights is None else design.weights
    if arguments.initial_weights is not None:
        weights = real_array("initial_weights", arguments.initial_weights).flatten()
        if len(weights) != count:
            raise ValueError(f"initial_weights must hold {count} angles, got {len(weights)}.")
    observable = design.observables.random(rng)
    if arguments.initial_observable is not None:
        given = arguments.initial_observable
        observable = design.observables.check(given, name="initial_observable").copy()
    return State(weights, observable)


def _within_reach(
    y: Array, family: Observables, deviation: Array, mean: Array
) -> tuple[Array, Array]:
    """The scale and offset for observables that cannot stretch to their targets.

    Targets that the operator can mostly give stay as they are. Others are mapped on to its range.
    """
    coefficients = family.coefficients(np.empty(family.shape))
    centre, reach = coefficients[:, 0], np.abs(coefficients[:, 1:]).sum(axis=1)
    stays = (np.abs(mean - centre) + deviation <= reach * (1 + 1e-9)) | (np.ptp(y, axis=0) == 0)
    scale = np.where(stays | (reach == 0), 1.0, np.ptp(y, axis=0) / 2 / np.maximum(reach, 1e-300))
    return scale, np.where(stays, 0.0, (y.min(axis=0) + y.max(axis=0)) / 2 - scale * centre)


def _named_loss(arguments: Arguments, coding: Coding) -> str:
    return "squared_error" if arguments.loss == "squared_error" else coding.loss


def _check_solver(
    arguments: Arguments, name: str, model: Model, rows: int, shots: int | None
) -> None:
    if name == "gradient":
        if arguments.max_settings is not None:
            raise ValueError(
                "max_settings is learned in a convex solve, which the gradient solver does not "
                'make. Use solver="observable" or "alternating", with a learned observable.'
            )
        if arguments.penalty == "l1" and arguments.alpha == "auto":
            raise ValueError('The gradient solver cannot choose alpha: give penalty="l1" a number.')
        return
    if callable(arguments.loss):
        raise ValueError(f'A loss of your own needs solver="gradient", but this uses {name!r}.')
    if model.family.is_fixed:
        raise ValueError(
            "A fixed observable has no parameters to fit. Train with another observable."
        )
    if shots is not None and rows * len(model.family.paulis) > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"{rows:,} rows × {len(model.family.paulis):,} Paulis is past the limit of "
            f'{MAX_TABLE_ENTRIES:,} entries. Use a smaller observable, or solver="gradient".'
        )


def _task(
    arguments: Arguments,
    data: Data,
    solver: str,
    model: Model,
    executor: Executor,
    shots: int | None,
    rng: np.random.Generator,
) -> Task:
    def encoded(rows: Examples) -> Examples:
        targets = (rows.targets - model.offset) / model.scale
        return Examples(model.inputs(rows.inputs), targets, rows.weights)

    evaluator = ExpectationEvaluator(
        model.circuit, model.parameters, model.family.paulis, executor, states=data.states
    )
    training = encoded(data.training)
    if solver != "gradient":
        training = training._replace(groups=_copies(data))
    inputs = training.inputs.shape[1]
    trainable = np.arange(inputs + len(model.state.weights)) >= inputs
    method = None
    if solver != "observable" or arguments.gradient == "adjoint":
        method = select_gradient_method(arguments.gradient, evaluator, trainable, shots, rng)
    stops = data.validation is not None and arguments.early_stopping
    return Task(
        evaluator,
        model.family,
        training,
        arguments.loss if callable(arguments.loss) else _named_loss(arguments, data.coding),
        method,
        trainable,
        predict_shots=arguments.predict_shots or (shots and max(shots, DEFAULT_SHOTS)),
        variance_penalty=arguments.variance_penalty,
        strength=check_penalty(arguments.alpha, arguments.penalty),
        penalty=arguments.penalty,
        class_weights=data.class_weights,
        max_settings=arguments.max_settings,
        validation=None if data.validation is None else encoded(data.validation),
        patience=arguments.n_iter_no_change if stops else None,
        ridge=model.encoding.ridge,
    )


def _copies(data: Data) -> Indices:
    """A label for each training row, alike for rows that are the same."""
    if (states := data.states) is None:
        return row_groups(data.training.inputs)
    labels = np.empty(len(states), np.intp)
    for owner, group in enumerate(states.groups):
        rows, values = states.group_indices == owner, np.ascontiguousarray(group.values)
        own = row_groups(values.view(np.float64)) if values.size else np.zeros(len(values), np.intp)
        labels[rows] = owner * len(states) + own[states.member_indices[rows]]
    return labels[data.training.inputs[:, 0].astype(np.intp)]


def _solver(arguments: Arguments, name: str, epochs: int, settled: bool) -> Solver:
    if name == "observable":
        return ObservableSolver()
    if name == "alternating":
        return AlternatingSolver(epochs)
    gates = observable = Optimizer(arguments.optimizer, arguments.learning_rate)
    if arguments.observable_optimizer != "shared":
        observable = Optimizer(arguments.observable_optimizer, arguments.observable_learning_rate)
    return GradientSolver(gates, observable, arguments.batch_size, epochs, settled)


def _chosen_shots(
    arguments: Arguments,
    data: Data,
    solver: str,
    cost: UsageEstimator,
    executor: Executor,
    wanted: int,
) -> int:
    """The shots that are ``wanted``, or as many as the caps hold that still train a good model."""
    room, least = get_planning_budget(executor), wanted // 16
    if solver == "observable":
        # Many rows need fewer each, and a quantity shows noise that a class's margin hides.
        least = int(np.clip(2**14 // len(data.training.inputs), 4, 16))
        least *= 1 if isinstance(data.coding, Classes) else 2
        if uses_shared_cap(executor):
            # Thrift with shared seconds, so that they last for the folds of a cross-validation.
            thrifty = room._replace(qpu_seconds=room.qpu_seconds / 3)
            wanted = choose_shots(cost, thrifty, wanted, wanted // 3)
    if room.qpu_seconds < inf:
        wanted = reduce_to_billed_second(cost, wanted)
    # Whoever sets max_shots has said how few they want.
    return choose_shots(cost, room, wanted, least if arguments.max_shots is None else 1)


def _fewer_rounds(
    solver: AlternatingSolver, task: Task, room: RemainingBudget
) -> tuple[Solver, int]:
    """The solver and the shots of its last pass, where each job has a fixed cost in seconds.

    Half the rounds with half the shots lose about 0.2 points of accuracy, at half the price.
    """
    shots = _NEEDED["alternating"] // 2
    for rounds in (4, 3, 2):
        solver = replace(solver, rounds=rounds)
        if room.holds(solver.cost(task, shots // 4)):
            break
    return solver, shots


def _with_test(
    arguments: Arguments,
    task: Task,
    solver: str,
    model: Model,
    data: Data,
    shots: int | None,
    room: RemainingBudget,
) -> tuple[Task, int | None]:
    """Put test rows in the last pass, or else keep back the cost of a job for them."""
    assert data.test is not None
    test, classify = data.test, isinstance(model.coding, Classes)
    wanted = arguments.predict_shots or shots
    if arguments.predict_shots is None and arguments.shots is None and room.capped:
        wanted = _SHOTS_OF_CLASSES if classify else _SHOTS_OF_QUANTITIES
        wanted *= 2 if solver == "alternating" else 1  # its models lean on fewer, weaker Paulis
    # max_shots caps training alone, and learned settings are not known before the last pass.
    apart = solver == "gradient" or arguments.max_shots is not None or arguments.max_settings
    if arguments.predict_shots is not None:
        # Whole repeats of the last pass must give exactly these shots.
        is_chosen = arguments.shots is None and room.capped
        apart = apart or is_chosen or not shots or arguments.predict_shots % shots
    if not apart and shots and wanted:
        return replace(task, test=model.inputs(test), test_repeats=ceil(wanted / shots)), wanted
    later = plan_prediction(
        arguments,
        model,
        len(test),
        "labels" if classify else "values",
        task.evaluator.executor,
        data.states,
        trained=False,
        spent=0.75 * room.qpu_seconds if room.qpu_seconds < inf else 0,
    )
    return replace(task, reserve=replace(later.cost(later.shots), shots=0)), later.shots
