"""``learnobs study``: run a study file, and write its tables and pictures."""

import json
from pathlib import Path
from typing import Any

import click
lazy import pandas as pd

from qiskit_learnobs.cli.messages import print_json, printable, to_csv
from qiskit_learnobs.cli.options import check_folder
lazy from qiskit_learnobs import LearnobsError
lazy from qiskit_learnobs.experiments.study import (
    RESULTS,
    check_score,
    compare,
    estimate_study,
    results_folder,
    run_study,
    shots_needed,
    summarize,
)
lazy from qiskit_learnobs.files import write_atomically
lazy from qiskit_learnobs.plots import write_study_plots

SHOWN_ROWS = 60
TABLES = ("results.csv", "summary.csv")
PICTURES = ("scores.png", "scores.pdf", "costs.png", "costs.pdf")
SCORES = ("score", "low", "high", "baseline_score", "repeat_std", "first", "second", "difference")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--out", metavar="FOLDER", help="For the results. [default: FILE's name + .results]")
@click.option("--workers", type=int, help="Processes on this machine. [default: one a core]")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster instead.")
@click.option("--target-score", type=float, help="Also say how many shots reach this score.")
@click.option("--compare", "pair", nargs=2, metavar="A B", help="Also give A's score less B's.")
@click.option("--by", metavar="KEY", help="The swept key of which A and B are values, if in doubt.")
@click.option("--dry-run", is_flag=True, help="Check the file and estimate its cost; run nothing.")
@click.option("--plots/--no-plots", default=True, help="Write PNG and PDF beside the tables.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def study(
    file: Path,
    out: str | None,
    workers: int | None,
    scheduler: str | None,
    target_score: float | None,
    pair: tuple[str, str] | None,
    by: str | None,
    dry_run: bool,
    plots: bool,
    as_json: bool,
) -> None:
    """Sweep an estimator's arguments over data sets and seeds, as the YAML FILE describes.

    A second run does only the tasks that are missing or have failed.
    """
    if target_score is not None:
        check_score(target_score)
    if dry_run:
        _show_plan(estimate_study(file, out), as_json)
        return
    folder = results_folder(file, out)
    assert folder is not None
    _check_folder(folder)
    table = run_study(file, folder, workers=workers, scheduler=scheduler)
    summary, failed = summarize(table), int(table["error"].notna().sum())
    _export(folder, table, summary, plots)
    if failed == len(table):
        raise LearnobsError(f"Every task failed. The reasons are in {folder / 'results.csv'}.")
    if not as_json:
        click.echo(f"{_text(summary)}\n\nlow and high bound a 95% interval for the mean score.")
        click.echo(f"{len(table):,} rows, of which {failed:,} failed, are in {folder}.")
    answers = {}
    if pair is not None:
        title = printable(f"{pair[0]} less {pair[1]}, paired by seed, with a 95% interval")
        answers["comparison"] = title, compare(table, *pair, by=by)
    if target_score is not None:
        title = f"The fewest shots whose interval reaches {target_score:g}"
        answers["shots_needed"] = title, shots_needed(table, target_score)
    if as_json:
        report = {"folder": str(folder), "rows": len(table), "failed": failed}
        tables = {"summary": summary} | {name: frame for name, (_, frame) in answers.items()}
        print_json(report | {name: _records(each) for name, each in tables.items()})
        return
    for title, frame in answers.values():
        click.echo(f"\n{title}:\n{_text(frame)}")


def _check_folder(folder: Path) -> None:
    """Each run rewrites its tables and pictures, so files of those names must be its own."""
    check_folder(folder)
    for path in filter(Path.exists, (folder / name for name in (*TABLES, *PICTURES))):
        with path.open("rb") as file:
            plausible = path.name in PICTURES or b"baseline_score" in file.readline(10_000)
        if not plausible or not (folder / RESULTS).exists():
            raise FileExistsError(f"{path} would be overwritten. Choose another --out.")


def _export(folder: Path, table: pd.DataFrame, summary: pd.DataFrame, plots: bool) -> None:
    for name, frame in zip(TABLES, (table, summary), strict=True):
        write_atomically(folder / name, to_csv(frame))
    if plots:
        write_study_plots(table, folder)


def _show_plan(plan: pd.DataFrame, as_json: bool) -> None:
    if as_json:
        print_json({"plan": _records(plan)})
    elif plan.empty:
        click.echo("Every task is done.")
    else:
        hidden = ["fit_jobs", "fit_circuits", "test_jobs", "test_circuits", "error"]
        click.echo(_text(plan.drop(columns=hidden), trim=False))
        for problem in plan["error"].dropna().unique():
            click.echo(f"Some will fail: {printable(problem)}")
        click.echo(
            f"\nTo do: {plan['fits'].sum():,} fits and {plan['tests'].sum():,} tests, estimated at "
            f"{plan['fit_qpu_seconds'].sum():,.0f} and {plan['test_qpu_seconds'].sum():,.0f} QPU "
            "seconds. Simulators bill none."
        )


def _records(frame: pd.DataFrame) -> Any:
    return json.loads(frame.to_json(orient="records", double_precision=15))


def _text(frame: pd.DataFrame, trim: bool = True) -> str:
    """The columns that fit a terminal; the files have them all."""

    def shown(name: str, value: Any) -> str:
        if pd.isna(value):
            return "-"
        if name in SCORES:
            return f"{value:.3f}"
        if name.startswith(("fit_", "test_")):
            return f"{value:,.{int(name.endswith('seconds'))}f}"
        return printable(str(value))

    hidden = ["gain", "gain_low", "gain_high", "fit_jobs", "test_qpu_seconds"] * trim
    hidden += ["failed"] * (trim and "failed" in frame and not frame["failed"].any())
    hidden += [
        name
        for name in ("fit_shots", "fit_qpu_seconds", "test_shots")
        if trim and name in frame and not frame[name].any()
    ]
    cells = {
        name: [shown(name, value) for value in values]
        for name, values in frame.drop(columns=hidden, errors="ignore").items()
    }
    return pd.DataFrame(cells).to_string(index=False, max_rows=SHOWN_ROWS)
