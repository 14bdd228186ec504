"""Checking and pricing a study, then running what is missing of it, here or on a cluster."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import asdict, replace
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import cpu_count

from qiskit_learnobs import BudgetError, LearnobsError, Usage, load, shared_cap
from qiskit_learnobs.backends import WORST_BILL, allowance_left
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.experiments.study.results import (
    Ledger,
    label_columns,
    make_table,
    open_ledger,
    other_versions,
    read_ledger,
)
from qiskit_learnobs.experiments.study.spec import Cell, Row, Study, load_study
from qiskit_learnobs.experiments.study.tasks import (
    Outcome,
    Task,
    crashed,
    outcomes_of,
    perform,
    price,
)
from qiskit_learnobs.experiments.study.workers import Crash, dask_client, on_cluster, on_cores
from qiskit_learnobs.files import PathLike
from qiskit_learnobs.limits import MAX_STUDY_WORKERS
from qiskit_learnobs.progress import notify, progress_bar

MAX_TRIES = 64  # combinations in which a value may fail before it counts as a mistake

Source = PathLike | Mapping[str, Any]


class Estimate(NamedTuple):
    """The cost of some tasks: a row for each cell, the total, and the part that IBM would bill."""

    table: pd.DataFrame
    total: Usage
    billed: Usage


def run_study(
    study: Source,
    out: PathLike | None = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """Run the tasks that ``out`` does not hold yet, and return a row for each setting and seed.

    A mistake in the study is refused before any task runs. A task that fails has its ``error`` in
    the table, stops no other, and is tried again by the next run.

    Args:
        study: A YAML file, or a mapping of the same shape; docs/studies.md lists the keys.
        out: The folder for results and models. For ``NAME.yaml`` it is by default
            ``NAME.results`` beside it; a mapping's results are by default not stored.
        workers: Processes on this machine; by default one for each core. Tasks on IBM, or on a
            backend passed as an object, always run in the calling process.
        scheduler: The address of a running Dask scheduler, to use in place of ``workers``.
    """
    spec = load_study(study)
    table = make_table(spec, complete(spec, results_folder(study, out), workers, scheduler))
    if len(errors := table["error"].dropna()):
        notify(f"{len(errors):,} of {len(table):,} rows failed. Most often: {errors.mode()[0]}")
    if other := other_versions(table):
        notify(f"Some of these results were computed with other versions of {', '.join(other)}.")
    return table


def estimate_study(study: Source, out: PathLike | None = None) -> pd.DataFrame:
    """Check a study, and estimate by setting what the rest will cost. It runs and writes nothing.

    ``fits`` and ``tests`` count what is left to do, and the costs are totals over those.
    """
    spec, ledger = load_study(study), read_ledger(results_folder(study, out))
    with _cap(spec, ledger):
        _check_values(spec, ledger)
        return estimate(spec, ledger).table


def read_study(study: Source, out: PathLike | None = None) -> pd.DataFrame:
    """The rows of `run_study` that are there so far. It can be called while the study runs."""
    return make_table(load_study(study), read_ledger(results_folder(study, out)))


def results_folder(study: Source, out: PathLike | None) -> Path | None:
    """Where the results of ``study`` are stored, if anywhere."""
    if out is not None:
        return Path(out)
    return None if isinstance(study, Mapping) else Path(study).with_suffix(".results")


def complete(
    study: Study, folder: Path | None, workers: int | None = None, scheduler: str | None = None
) -> Ledger:
    """Run what ``folder`` lacks of ``study``, and return all its records."""
    if workers is not None and scheduler is not None:
        raise ValueError("Give workers or scheduler, not both: a cluster has its own workers.")
    if workers is not None:
        check_count("workers", workers, most=MAX_STUDY_WORKERS)
    if folder is None and any(row.cell.billed for row in study.rows):
        raise ValueError("A study on IBM needs out=FOLDER, so that no paid result can be lost.")
    known = read_ledger(folder, quiet=True)
    with _cap(study, known):
        _check_values(study, known)
    with ExitStack() as stack:
        client = None if scheduler is None else stack.enter_context(dask_client(scheduler))
        ledger = stack.enter_context(open_ledger(folder))
        stack.enter_context(_cap(study, ledger))
        _check_cap(study, ledger)
        _run(_missing_tasks(study, ledger), ledger, workers or cpu_count(), client)
    return ledger


def _missing_tasks(study: Study, ledger: Ledger) -> list[Task]:
    """Seed by seed, so that a study that is cut short has equally many for each setting."""
    rounds: dict[Any, dict[str, dict[str, Row]]] = defaultdict(lambda: defaultdict(dict))
    for row in study.rows:
        rounds[row.cell.data, row.seed, row.repeat][row.task].setdefault(row.cell.test_name, row)
    tasks = []
    for fits in rounds.values():
        for name, tests in fits.items():
            if left := [row for test, row in tests.items() if not ledger.is_done(name, test)]:
                tasks.append(Task(name, tuple(left if ledger.has_model(name) else tests.values())))
    return tasks


def estimate(study: Study, ledger: Ledger) -> Estimate:
    """The cost of what ``ledger`` lacks.

    Each cell is planned for one seed. A fit that several cells share is counted in the first.
    """
    examples: dict[Cell, Row] = {}
    fits: Counter[Cell] = Counter()
    tests: Counter[Cell] = Counter()
    for task in _missing_tasks(study, ledger):
        fits[task.rows[0].cell] += not ledger.has_model(task.name)
        for row in task.rows:
            examples.setdefault(row.cell, row)
            tests[row.cell] += 1
    lines, total, billed = [], Usage(), Usage()
    for cell, row in examples.items():
        try:
            (fit, test), problem = _price(study, row), None
        except (ValueError, TypeError, LearnobsError) as error:
            fit, test, problem = Usage(), Usage(), str(error)
        fit, test = fit * fits[cell], test * tests[cell]
        total += fit + test
        billed += fit * cell.fit["backend"].billed + test * cell.test["backend"].billed
        costs = {f"fit_{name}": value for name, value in asdict(fit).items()}
        costs |= {f"test_{name}": value for name, value in asdict(test).items()}
        lines.append({"fits": fits[cell], "tests": tests[cell], **costs, "error": problem})
    table = pd.concat([label_columns(list(examples)), pd.DataFrame(lines)], axis=1)
    return Estimate(table, total, billed)


def _price(study: Study, row: Row) -> tuple[Usage, Usage]:
    if row.cell not in study.prices:
        study.prices[row.cell] = price(row)
    return study.prices[row.cell]


def _check_values(study: Study, ledger: Ledger) -> None:
    """Refuse a value that the estimator takes in no combination.

    One that is wrong in only some, such as fixed Z under the observable solver, is no mistake:
    those tasks fail and are recorded.
    """
    rows = list({row.cell: row for row in study.rows}.values())  # each cell's last
    done = (row.cell for row in rows if ledger.is_done(row.task, row.cell.test_name))
    valid = {place for cell in done for place in cell.places}
    tries: Counter[str] = Counter()
    errors: dict[str, Exception] = {}
    for index in np.random.default_rng(0).permutation(len(rows)):
        doubtful = [place for place in rows[index].cell.places if place not in valid]
        if not doubtful or max(tries[place] for place in doubtful) >= MAX_TRIES:
            continue
        try:
            _price(study, rows[index])
        except BudgetError:
            pass  # too small a cap is a result of the study
        except (ValueError, TypeError, LearnobsError) as error:
            tries.update(doubtful)
            errors = dict.fromkeys(doubtful, error) | errors
            continue
        valid.update(doubtful)
    if mistakes := [place for place in errors if place not in valid]:
        place = max(mistakes, key=tries.__getitem__)
        raise ValueError(f"{place if valid else study.origin}: {errors[place]}")


def _cap(study: Study, ledger: Ledger) -> AbstractContextManager[object]:
    """The study's one cap on IBM, which counts its earlier runs too; or else the default one."""
    seconds = study.max_qpu_seconds
    return nullcontext() if seconds is None else shared_cap(seconds, ledger.billed_seconds)


def _check_cap(study: Study, ledger: Ledger) -> None:
    """Refuse tasks on IBM that would pass the cap together, and otherwise say their cost."""
    if not any(row.cell.billed for row in study.rows):
        return
    total, left = estimate(study, ledger).billed, allowance_left()
    # With room for the dearest bills, no late task has to make do with fewer shots.
    if (needed := WORST_BILL * total.qpu_seconds) > left:
        raise BudgetError(
            f"The missing tasks on IBM need up to {total}, and room for {WORST_BILL:g} times "
            f"that bill, but the cap leaves {left:,.1f}. "
            "Use fewer seeds, shots, predict_shots or test_rows, or allow it with max_qpu_seconds: "
            f"{ceil(ledger.billed_seconds + needed)} at the top level."
        )
    if total.jobs:
        notify(f"The missing tasks on IBM need up to {total}, of the {left:,.1f} left.")


def _run(tasks: list[Task], ledger: Ledger, workers: int, client: Any) -> None:
    sent = [task for task in tasks if not task.in_process]
    if client is None and min(workers, len(sent)) < 2:
        sent = []

    def keep(outcome: Outcome) -> None:
        if outcome.model is not None and ledger.folder is not None:
            outcome.model.save(ledger.model_path(outcome.record.task))
        ledger.append(outcome.record)

    with progress_bar("Study", len(tasks), unit="task") as bar:
        if sent:
            waiting = _with_models(sent, ledger)
            results = (
                on_cores(outcomes_of, waiting, min(workers, len(sent)))
                if client is None
                else on_cluster(outcomes_of, waiting, client)
            )
            with closing(results):
                for task, result in results:
                    died = isinstance(result, Crash)
                    for outcome in crashed(task, result.reason) if died else result:
                        keep(outcome)
                    bar.update()
        for task in _with_models((task for task in tasks if task.in_process or not sent), ledger):
            perform(task, keep)
            bar.update()


def _with_models(tasks: Iterable[Task], ledger: Ledger) -> Iterator[Task]:
    """Each task with its stored model, if it has one, read only when its turn comes."""
    for task in tasks:
        if not ledger.has_model(task.name):
            yield task
            continue
        try:
            model = load(ledger.model_path(task.name))
        except ValueError as error:
            raise ValueError(f"{error} Delete it to fit that model again.") from None
        yield replace(task, model=model)
