"""Applying a saved model to a table, or pricing that.

Files are read before Qiskit and scikit-learn load, so that a bad one is refused at once.
"""

import csv
import re
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import qiskit_learnobs as learnobs
from qiskit_learnobs import tables
from qiskit_learnobs.cli import options as shared
from qiskit_learnobs.cli.messages import (
    describe_usage,
    options_named,
    print_json,
    print_price,
    say,
    to_csv,
)
from qiskit_learnobs.files import read_json, write_atomically
from qiskit_learnobs.limits import MAX_MODEL_BYTES
lazy from qiskit_learnobs.backends import counting

_ANSWER = re.compile(r"(prediction|probability|score|std)(_.*)?", re.DOTALL)


def read_for_model(
    model: Path, data: Path, options: shared.Options, with_target: bool = False
) -> tuple[Any, Any]:
    """The saved model, set to run where the options say, and the table's rows as it reads them."""
    tables.check_size(data)
    try:
        read_json(model, MAX_MODEL_BYTES)
    except ValueError as error:
        if data.suffix.lower() == ".json":
            error.add_note("The model comes first, then the table.")
        raise
    estimator = learnobs.load(model)
    if not hasattr(estimator, "n_features_in_") or "backend" not in estimator.get_params():
        raise ValueError(f"{model} reads states or measurements, not a table. Use it from Python.")
    estimator.set_params(**{name: options.get(name) for name in shared.BACKEND_ARGUMENTS})
    if options["seed"] is not None:
        estimator.set_params(random_state=options["seed"])
    reader = tables.TableModel(estimator)
    dialect = tables.Dialect(**shared.chosen(options, shared.DIALECT_ARGUMENTS))
    columns = shared.chosen(options, ("target", "keep"))
    return reader, reader.read(data, dialect, with_target=with_target, **columns)


def write_predictions(model: Path, data: Path, options: shared.Options) -> None:
    """Print or save a row of answers for each row of ``data``."""
    reader, rows = read_for_model(model, data, options)
    estimator, schema = reader.estimator, reader.schema
    if options["probabilities"] and not hasattr(estimator, "classes_"):
        raise ValueError(f"--probabilities needs a classifier, and {model} is a regressor.")
    if options["out"] is not None:
        spare = set(schema.names).difference(schema.used, [schema.target]).union(rows.kept)
        kind = "predictions, with at most the columns that --keep names"
        shared.check_output(options["out"], (model, data), kind, lambda t: _is_output(t, spare))

    with options_named(), learnobs.one_run(), counting() as tally:
        columns = _answers(estimator, rows.X, options["probabilities"], options["error_bars"])
        notes = [*rows.notes, *_remarks(estimator, rows.slots, tally.usage, options["backend"])]
        say([*notes, f"Spent {tally.usage}."] if tally.usage.shots else notes)
        _write(columns, rows, {"usage": tally.usage, "notes": notes}, options)


def price(model: Path, data: Path, options: shared.Options) -> None:
    """Print what `write_predictions` would spend."""
    reader, rows = read_for_model(model, data, options)
    with options_named():
        plan = reader.estimator.plan(rows.X)
    report = {"rows": len(rows.X), "notes": rows.notes, "usage": plan.cost}
    facts = {"Predicting": f"{len(rows.X):,} rows: at most {describe_usage(plan.cost)}"}
    print_price(plan, report, facts, options["backend"], options["as_json"])


def _is_output(text: str, spare: set[str]) -> bool:
    """Whether a CSV has answers alone, after any ``spare`` columns, which no model learns from."""
    header = next(csv.reader(text.splitlines()[:1]), [])
    first = next((j for j, name in enumerate(header) if name in ("prediction", "prediction_0")), -1)
    copied = (
        name.lstrip("'").removeprefix("input_") for name in header[:first] if name not in spare
    )
    return first >= 0 and spare.issuperset(copied) and all(map(_ANSWER.fullmatch, header[first:]))


def _answers(estimator: Any, X: Any, probabilities: bool, error_bars: bool) -> dict[str, Any]:
    """The output's columns, all from one measurement."""

    def spread(name: str, table: Any) -> dict[str, Any]:
        if table.ndim == 1:
            return {name: table}
        return {f"{name}_{label}": column for label, column in zip(labels, table.T, strict=True)}

    classify = hasattr(estimator, "classes_")
    labels = estimator.classes_ if classify else range(estimator.observable_family_.num_outputs)
    if not (probabilities or error_bars):  # labels alone take fewer shots
        return spread("prediction", estimator.predict(X))
    answer = estimator.evaluate(X, return_std=error_bars)
    columns = spread("prediction", answer.values)
    if probabilities:
        columns |= spread("probability", answer.probabilities)
    if error_bars and classify:
        columns |= spread("score", answer.scores)
    return columns | spread("std", answer.std) if error_bars else columns


def _remarks(estimator: Any, slots: np.ndarray, usage: Any, backend: str) -> list[str]:
    notes, trained = [], estimator.trained_with_.get("backend", "")
    if empty := slots[-1] + 1 - len(slots):
        notes.append(f"Rows that hold no data get an empty row of output ({empty:,}).")
    if estimator.model_.fitted_to_noise and not usage.shots and not trained.endswith("statevector"):
        notes.append(f"Trained on {trained}, and run on {backend}: see --backend.")
    return notes


def _write(
    columns: dict[str, Any], rows: Any, report: dict[str, Any], options: shared.Options
) -> None:
    kept = {f"input_{k}" if k in columns else k: v.to_numpy() for k, v in rows.kept.items()}
    frame = pd.DataFrame(kept | columns, index=rows.slots)
    if rows.slots[-1] >= len(frame):
        frame = frame.astype(object).reindex(range(rows.slots[-1] + 1))
    if options["out"] is not None:
        write_atomically(options["out"], to_csv(frame))
    if options["as_json"]:
        cells = frame.astype(object).where(frame.notna(), None)
        print_json({"rows": len(frame), "columns": cells.to_dict("list"), **report})
    elif options["out"] is None:
        click.echo(to_csv(frame).encode(), nl=False)
