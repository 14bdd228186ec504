"""From a table and options to a trained, saved and scored model, or to the price of one.

Files are read before Qiskit and scikit-learn load, so that a bad one is refused at once.
"""

import sys
from math import isfinite
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from sklearn.metrics import accuracy_score, r2_score

import qiskit_learnobs as learnobs
from qiskit_learnobs import tables
from qiskit_learnobs.arrays import AnyArray, Indices
from qiskit_learnobs.backends import get_profile
from qiskit_learnobs.cli import options as shared
from qiskit_learnobs.cli.messages import (
    counted,
    describe_usage,
    options_named,
    print_facts,
    print_json,
    print_price,
    say,
)
from qiskit_learnobs.cli.options import Options
from qiskit_learnobs.cli.predicting import read_for_model
from qiskit_learnobs.errors import check_choice
lazy from qiskit_learnobs.experiments import classical_baseline
lazy from qiskit_learnobs.plots import write_fit_plots

Report = dict[str, Any]


class Lesson(NamedTuple):
    """An estimator, ready to be fitted or refitted on the rows ``train`` of ``X`` and ``y``.

    ``table`` is the section to save with a new model; ``facts`` go into the report.
    """

    estimator: Any
    classify: bool
    refit: bool
    origin: str
    X: Any
    y: AnyArray
    train: Indices
    test: Indices
    table: dict[str, Any] | None
    facts: dict[str, Any]
    notes: tuple[str, ...]

    def part(self, rows: Indices) -> tuple[Any, AnyArray]:
        return self.X.take(rows, axis=0), self.y[rows]

    def arguments(self) -> dict[str, Any]:
        """The data, as the estimator's ``plan`` and ``fit_and_predict`` take them."""
        X, y = self.part(self.train)
        X_test = self.part(self.test)[0] if len(self.test) else None
        return {"X": X, "y": y, "X_test": X_test, "refit": self.refit}


def new_lesson(source: Path | pd.DataFrame, options: Options) -> Lesson:
    """Read a table, split it, and make the estimator that the options describe."""
    if options.get("num_layers") is not None and options["circuit"] != "layered":
        raise ValueError("--layers needs --circuit layered.")
    columns = shared.chosen(options, ("target", "task", "ignore", "categorical", "numeric"))
    dialect = tables.Dialect(**shared.chosen(options, shared.DIALECT_ARGUMENTS))
    data = tables.load_dataset(source, dialect=dialect, **columns)
    y, classify, seed = data.target, data.task == "classification", options["seed"] or 0
    train, test = _split(y, classify, seed, options)
    arguments = shared.chosen(options, (*shared.MODEL_ARGUMENTS, *shared.BACKEND_ARGUMENTS))
    if "class_weight" in arguments:
        arguments["class_weight"] = _by_label(arguments["class_weight"], data)

    schema = tables.learn_schema(data, train, seed)
    kind = learnobs.QNNClassifier if classify else learnobs.QNNRegressor
    estimator = kind(**arguments, random_state=seed, reuse=not options.get("fresh"))
    facts = {
        "target": data.target_name,
        "columns": schema.used,
        "left_out_columns": data.left_out,
        "left_out_lines": data.left_out_lines,
    }
    X, table = schema.encoder().transform(data.features), schema.model_dump()
    return Lesson(
        estimator, classify, False, str(source), X, y, train, test, table, facts, data.notes
    )


def refit_lesson(model: Path, data: Path, options: Options) -> Lesson:
    """Read a model and a table, and split the table as the model's fit did."""
    reader, rows = read_for_model(model, data, options, with_target=True)
    estimator, schema, classify = (
        reader.estimator,
        reader.schema,
        hasattr(reader.estimator, "classes_"),
    )
    train, test = _split(rows.y, classify, schema.seed, options)
    facts = {"target": options["target"] or schema.target, "columns": schema.used}
    X, y = rows.X, rows.y
    return Lesson(estimator, classify, True, str(data), X, y, train, test, None, facts, rows.notes)


def train(lesson: Lesson, options: Options) -> None:
    """Train and predict the held-out rows in one call, under one cap; then save and report."""
    out, started, billed = options["out"], perf_counter(), get_profile(options["backend"]).billed
    if billed and out is None:
        shared.check_model_output(out := shared.unused_name(Path(), "model"))
    notes, early = list(lesson.notes), sys.stderr.isatty()
    # Someone who is waiting or paying hears first. In a pipe, a refusal stays the only line.
    if billed and (plan := _plan(lesson)).refusal is None:
        notes, early = [*notes, f"Planned on {plan.device}: at most {plan.cost}."], True
    say(notes if early else ())
    try:
        # Whatever ends the block early leaves its jobs to the same command's next run.
        with options_named(), learnobs.one_run():
            report = _fit(lesson, out, options)
    except learnobs.Pending as pending:
        report = _describe(lesson) | {"status": "queued", "job": pending.ticket.id, "model": None}
        later = "run the same command again to collect it; `learnobs jobs` shows how it stands"
        facts = {"Queued": f"job {pending.ticket.id}", "Next": later}
    else:
        report |= {"status": "finished", "seconds": round(perf_counter() - started, 3)}
        facts = _summary(lesson, report)
    say(() if early else notes)
    if options.get("max_epochs") and report.get("solver") == "observable":
        say(["--epochs had no effect: the observable solver makes one pass. See --solver."])
    if options["as_json"]:
        print_json(report)
    else:
        print_facts(facts)


def price(lesson: Lesson, options: Options) -> None:
    """Print what `train` would spend."""
    plan = _plan(lesson)
    report = _describe(lesson) | {"usage": plan.training, "test_usage": plan.prediction}
    facts = {
        "Training": f"{len(lesson.train):,} rows: {describe_usage(plan.training)}",
        "Scoring": f"{len(lesson.test):,} rows: at most {describe_usage(plan.prediction)}",
        "Together": f"at most {describe_usage(plan.cost)}",
    }
    print_price(plan, report, facts, options["backend"], options["as_json"])


def _by_label(weights: str | dict[str, float], data: tables.Dataset) -> Any:
    """Class weights under the labels themselves, where the user typed their text."""
    if data.task != "classification":
        raise ValueError("--class-weight needs classes, but the task is regression. See --task.")
    if isinstance(weights, str):
        return weights
    labels = {str(label): label for label in np.unique(data.target).tolist()}
    return {labels[check_choice("class", name, labels)]: each for name, each in weights.items()}


def _split(y: AnyArray, classify: bool, seed: int, options: Options) -> tuple[Indices, Indices]:
    train, test = np.arange(len(y)), np.arange(0)
    if not options["all_rows"]:
        train, test = tables.hold_out(y, classify, seed)
    if (most := options["max_rows"]) is not None and most < len(y):
        held = min(most // 4, len(test))
        test = tables.sample_rows(y, test, held, classify, seed)
        train = tables.sample_rows(y, train, most - held, classify, seed)
    return train, test


def _plan(lesson: Lesson) -> Any:
    with options_named():
        return lesson.estimator.plan(**lesson.arguments())


def _fit(lesson: Lesson, out: Path | None, options: Options) -> Report:
    estimator = lesson.estimator
    prediction = estimator.fit_and_predict(**lesson.arguments(), wait=options["wait"])
    if lesson.table is not None:
        estimator.table_ = lesson.table
    if out is not None:
        estimator.save(out)
    try:
        report = _describe(lesson) | _score(lesson, prediction) | _describe_model(estimator)
        return report | {"model": out and str(out), "plots": _draw(lesson, options["plots"])}
    except Exception as error:
        if out is not None:
            error.add_note(f"Training had finished, and the model is saved in {out}.")
        raise


def _describe(lesson: Lesson) -> Report:
    return {
        "rows": len(lesson.train) + len(lesson.test),
        "train_rows": len(lesson.train),
        "test_rows": len(lesson.test),
        "task": "classification" if lesson.classify else "regression",
        **lesson.facts,
        "features": lesson.X.shape[1],
        "notes": lesson.notes,
    }


def _describe_model(estimator: Any) -> Report:
    classes = getattr(estimator, "classes_", None)
    return {
        "classes": None if classes is None else classes.tolist(),
        **estimator.trained_with_,
        "alpha": estimator.alpha_,
        "settings": len(estimator.settings_),
        "jobs": [job.model_dump(mode="json") for job in estimator.jobs_],
        "qubits": estimator.circuit_.num_qubits,
        "paulis": len(estimator.observable_family_.paulis),
    }


def _score(lesson: Lesson, prediction: Any) -> Report:
    report: Report = dict.fromkeys(("test_score", "baseline_score", "baseline"))
    report["metric"] = "accuracy" if lesson.classify else "r2"
    training, scoring = lesson.estimator.usage_, learnobs.Usage()
    if len(lesson.test):
        (X, y), scoring = lesson.part(lesson.test), prediction.usage
        score = float((accuracy_score if lesson.classify else r2_score)(y, prediction.values))
        baseline = classical_baseline(*lesson.part(lesson.train), X, y, classify=lesson.classify)
        report["test_score"] = score if isfinite(score) else None
        report |= {"baseline_score": baseline.score, "baseline": baseline.model}
    return report | {"usage": training, "test_usage": scoring, "total_usage": training + scoring}


def _draw(lesson: Lesson, folder: Path | None) -> list[str]:
    if folder is None:
        return []
    written = write_fit_plots(lesson.estimator, folder, *lesson.part(lesson.train))
    return list(map(str, written))


def _summary(lesson: Lesson, report: Report) -> dict[str, str]:
    classes = report["classes"]
    goal = f"{len(classes):,} classes" if classes else "regression"
    shots = "exact" if report["shots"] is None else f"{counted(report['shots'], 'shot')} a circuit"
    facts = {
        "Data": f"{lesson.origin}: {report['train_rows']:,} rows for training, "
        f"{report['test_rows']:,} held out; {counted(len(report['columns']), 'column')} used",
        "Target": f"{report['target']} ({goal})",
        "Model": f"{counted(report['qubits'], 'qubit')}, {report['paulis']:,} Paulis, "
        f"{report['solver']} solver",
        "Observable": _leading_terms(lesson.estimator)
        + (f" (for {classes[0]})" if classes else ""),
        "Backend": f"{report['backend']}, {shots}",
        "Training": describe_usage(report["usage"]),
    }
    if report["test_score"] is not None:
        facts["Scoring"] = describe_usage(report["test_usage"])
        facts["Test accuracy" if classes else "Test R2"] = f"{report['test_score']:.3f}"
        facts["Classical"] = f"{report['baseline_score']:.3f} ({report['baseline']})"
    if report["plots"]:
        facts["Pictures"] = ", ".join(report["plots"])
    facts["Saved"] = report["model"] or "no; pass --out model.json to keep it"
    return facts


def _leading_terms(estimator: Any, shown: int = 3) -> str:
    """The first output's largest terms, such as ``+1.2 Z0 Z3 -0.8 X1 ...``."""
    terms = sorted(estimator.observables_[0].to_sparse_list(), key=lambda term: -abs(term[2]))
    words = [
        f"{value.real:+.3g} {' '.join(map('{}{}'.format, letters, qubits, strict=False)) or 'I'}"
        for letters, qubits, value in terms[:shown]
    ]
    return " ".join(words) + " ..." * (len(terms) > shown)
