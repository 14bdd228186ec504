"""One task: a fit, then each test of its model. It runs the same in any process."""

from collections.abc import Callable
from contextvars import Context
from copy import copy
from dataclasses import dataclass
from functools import cache, lru_cache
from math import isfinite, nan
from typing import Any, NamedTuple

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import get_scorer
from threadpoolctl import ThreadpoolController

from qiskit_learnobs import (
    LearnobsError,
    ObservableClassifier,
    ObservableRegressor,
    Observables,
    QNNClassifier,
    QNNRegressor,
    Usage,
    measure,
    one_run,
)
from qiskit_learnobs.backends import counting
from qiskit_learnobs.experiments.baseline import classical_baseline
from qiskit_learnobs.experiments.study.arguments import Argument
from qiskit_learnobs.experiments.study.data import Data, Split
from qiskit_learnobs.experiments.study.results import DEFAULTS_SINCE, Record, versions
from qiskit_learnobs.experiments.study.spec import Cell, Row

TRIAL_ROWS = 100  # of the fit that checks the arguments for recorded shots


@dataclass(frozen=True)
class Task:
    """The ``rows`` still to be tested, which share a fit; and its ``model``, if that is done."""

    name: str
    rows: tuple[Row, ...]
    model: Any = None

    @property
    def billed(self) -> bool:
        return any(row.cell.billed for row in self.rows)

    @property
    def in_process(self) -> bool:
        """Whether it must stay in the calling process, where the cap and the user's objects are."""
        return self.billed or any(row.cell.live for row in self.rows)


class Outcome(NamedTuple):
    """What one stage leaves: its record and, from a fit, the model."""

    record: Record
    model: Any = None


def perform(task: Task, keep: Callable[[Outcome], None]) -> None:
    """Run what is missing of ``task``, handing the outcome of each stage to ``keep`` at once."""
    # A sum split over threads rounds differently, and training can amplify that.
    with _thread_pools().limit(limits=1, user_api="blas"):
        model = _stage(task.rows[0], None, keep).model if task.model is None else task.model
        for row in () if model is None else task.rows:
            _stage(row, model, keep)


def outcomes_of(task: Task) -> list[Outcome]:
    """`perform`, for a worker."""
    outcomes: list[Outcome] = []
    perform(task, outcomes.append)
    return outcomes


def crashed(task: Task, reason: str) -> list[Outcome]:
    """The records of a task whose process died."""
    tested = task.model is not None
    rows = task.rows if tested else task.rows[:1]
    return [Outcome(_record(row, tested, {}, Usage(), reason)) for row in rows]


def price(row: Row) -> tuple[Usage, Usage]:
    """Check the arguments of ``row``, and return the cost of its fit and of its test."""
    cell, split = row.cell, _split_of(row)
    if scoring := _value(cell.test, "scoring"):
        plain = (DummyClassifier if cell.data.classify else DummyRegressor)()
        _check_scoring(scoring, plain.fit(split.y_train, split.y_train), split)
    estimator = _estimator(cell, split)
    if cell.data.kind == "recorded":
        few = cell.data.split(row.seed, min(TRIAL_ROWS, len(split.y_train)))
        if estimator.alpha == "auto":  # whose search is the slow part, and checks nothing
            estimator.set_params(alpha=1.0)
        estimator.fit(_shots_of(few.X_train, row, cell.fit), few.y_train)
        _shots_of(few.X_test, row, cell.test)
        return Usage(), Usage()
    later = {"predict_rows": len(split.y_test), "predict_with": _where(cell)}
    plan = estimator.plan(split.X_train, split.y_train, **later)
    return plan.training, plan.prediction


def _check_scoring(scoring: str, plain: Any, split: Split) -> None:
    """Refuse a scorer that does not suit the targets, such as f1 for three classes."""
    try:
        get_scorer(scoring)(plain, split.y_test, split.y_test)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"scoring {scoring!r} does not suit these targets: {error}") from None


def _stage(row: Row, model: Any, keep: Callable[[Outcome], None]) -> Outcome:
    """The fit of ``row`` or, given its ``model``, the test."""
    tested = model is not None
    with counting() as tally:
        try:
            with one_run():  # if this is cut short, the next run gets its paid results back
                values, made = _fit(row) if model is None else (_test(row, model), None)
                outcome = Outcome(_record(row, tested, values, tally.usage), made)
                keep(outcome)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            outcome = Outcome(_record(row, tested, {}, tally.usage, reason))
            keep(outcome)
    return outcome


def _fit(row: Row) -> tuple[dict[str, float], Any]:
    cell, split = row.cell, _split_of(row)
    model, X, y = _estimator(cell, split), split.X_train, split.y_train
    if cell.data.kind == "recorded":
        X = _shots_of(X, row, cell.fit)
        return {"train_score": model.fit(X, y).score(X, y)}, model
    if row.repeat and (plan := model.plan(X, y)).shots is not None:
        # random_state also draws the starting point, which a repeat of the noise must keep.
        weights, observable = plan.model.state.weights, plan.model.state.observable
        model.set_params(initial_weights=weights, random_state=_noise_seed(row, split))
        if plan.solver == "gradient":
            model.set_params(initial_observable=observable)
    last = model.fit(X, y).history_[-1]
    spectrum = last["max_eigenvalue"] - last["min_eigenvalue"]
    return {"train_score": last["score"], "eigenvalue_range": spectrum}, model


def _test(row: Row, model: Any) -> dict[str, float]:
    cell, split = row.cell, _split_of(row)
    scoring, X = _value(cell.test, "scoring"), split.X_test
    if cell.data.kind == "recorded":
        train, X = _shots_of(split.X_train, row, cell.fit), _shots_of(X, row, cell.test)
        paulis = model.observable_family_.paulis
        paulis = paulis[train.known(paulis) & X.known(paulis)]
        means = train.estimate(paulis)[0], X.estimate(paulis)[0]
        baseline = _best_classical(cell.data, split, *means, scoring)
    else:
        # Setting random_state starts the shot noise afresh, so no test depends on those before it.
        model = copy(model).set_params(**_where(cell), random_state=_noise_seed(row, split))
        baseline = _baseline(cell.data, row.seed, _value(cell.fit, "train_rows"), scoring)
    scorer = get_scorer(scoring or ("accuracy" if cell.data.classify else "r2"))
    return {"score": scorer(model, X, split.y_test), "baseline_score": baseline}


def _estimator(cell: Cell, split: Split) -> Any:
    given = {key: each.value for key, each in cell.fit.items() if key != "train_rows"}
    given["predict_shots"] = given.pop("expect_shots", None)
    if cell.data.kind == "recorded":
        given = {key: value for key, value in given.items() if key not in ("backend", "shots")}
        return (ObservableClassifier if cell.data.classify else ObservableRegressor)(**given)
    kind = QNNClassifier if cell.data.classify else QNNRegressor
    return kind(**split.arguments | given, reuse=False)


def _where(cell: Cell) -> dict[str, Any]:
    """The estimator's arguments that change for the test."""
    given = {key: each.value for key, each in cell.test.items() if key != "scoring"}
    return given | {"predict_shots": None}  # the study's predict_shots has become shots


def _noise_seed(row: Row, split: Split) -> int:
    first = split.arguments["random_state"]
    return int(np.random.default_rng([first, row.repeat]).integers(2**63)) if row.repeat else first


def _shots_of(recorded: Any, row: Row, stage: dict[str, Argument]) -> Any:
    """The recorded shots that a stage may use. No two repeats share one."""
    if (shots := _value(stage, "shots")) is None:
        return recorded
    try:
        return recorded.first_shots(shots, skip=row.repeat * shots)
    except ValueError as error:
        advice = " Each repeat takes further shots, so use fewer of either." * bool(row.repeat)
        raise ValueError(f"{error}{advice}") from None


def _value(arguments: dict[str, Argument], key: str) -> Any:
    return arguments[key].value if key in arguments else None


def _record(
    row: Row, tested: bool, values: dict[str, float], usage: Usage, error: str | None = None
) -> Record:
    cell = row.cell
    labels = {
        key: label
        for key, label in cell.labels.items()
        if tested or not key.startswith(("predict_", "scoring"))
    }
    return Record(
        task=row.task,
        test=cell.test_name if tested else None,
        labels=labels | {"seed": row.seed} | ({"repeat": row.repeat} if row.repeat else {}),
        values={key: value if isfinite(value) else None for key, value in values.items()},
        usage=usage,
        billed_seconds=(cell.test if tested else cell.fit)["backend"].billed * usage.qpu_seconds,
        error=error and " ".join(error.split())[:2_000],
        versions=versions(),
        defaults=DEFAULTS_SINCE,
    )


def _split_of(row: Row) -> Split:
    return _split(row.cell.data, row.seed, _value(row.cell.fit, "train_rows"))


@lru_cache(maxsize=1)
def _split(data: Data, seed: int, train_rows: int | None) -> Split:
    return data.split(seed, train_rows)


@lru_cache(maxsize=64)
def _baseline(data: Data, seed: int, train_rows: int | None, scoring: str | None) -> float:
    split = _split(data, seed, train_rows)
    if data.kind == "numbers":
        return _best_classical(data, split, split.X_train, split.X_test, scoring)
    try:
        # In a context of its own, this simulation counts as no stage's usage.
        train, test = (Context().run(_local_values, X) for X in (split.X_train, split.X_test))
    except ValueError, LearnobsError:  # states that the simulator cannot hold
        return nan
    return _best_classical(data, split, train, test, scoring)


def _local_values(states: list[Any]) -> Any:
    """The exact expectations of all Paulis on one qubit or on two neighbours."""
    width = states[0].num_qubits
    family = Observables.chain(width, locality=min(2, width))
    return measure(states, family, backend="statevector").expectations(family.paulis.labels())


def _best_classical(data: Data, split: Split, train: Any, test: Any, scoring: str | None) -> float:
    return classical_baseline(
        train, split.y_train, test, split.y_test, classify=data.classify, scoring=scoring
    ).score


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
