"""Where work can run and what has run: ``learnobs backends`` and ``learnobs jobs``."""

from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click

import qiskit_learnobs as learnobs
from qiskit_learnobs.cli import options as shared
from qiskit_learnobs.cli.messages import counted, print_facts, print_json, printable, say
lazy from qiskit_learnobs.backends import DEFAULT_QPU_SECONDS, load_profiles, user_file

_DAYS = 28  # over which IBM counts an account's use
_SHORT_ID = 8

_store_option = click.option(
    "--checkpoint",
    "folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="The store, if the jobs were sent with this option.",
)
_one_job = shared.stack(click.argument("job_id", metavar="ID"), _store_option, shared.json_option)


@click.command()
@shared.json_option
def backends(as_json: bool) -> None:
    """List the backends. This connects to nothing."""
    profiles, own = load_profiles(), user_file()
    if as_json:
        listed = {name: asdict(profile) for name, profile in profiles.items()}
        print_json({"backends": listed, "file": own and str(own)})
        return
    facts = {}
    for name, profile in profiles.items():
        details = [profile.device, f"{profile.shots:,} shots" if profile.shots else None]
        shown = ", ".join(filter(None, details))
        facts[name] = (profile.description or profile.kind) + (f" [{shown}]" if shown else "")
    print_facts(facts)
    click.echo(
        f"\nOn IBM a command spends at most {DEFAULT_QPU_SECONDS:g} QPU seconds unless you pass "
        "--max-qpu-seconds."
    )
    click.echo(f"Includes {own}." if own else "A ./backends.yaml adds profiles or changes these.")


@click.group(invoke_without_command=True, subcommand_metavar="[COMMAND ID]")
@click.option("--all", "every", is_flag=True, help=f"Also list jobs older than {_DAYS} days.")
@click.option("--offline", is_flag=True, help="Do not ask IBM about unfinished jobs.")
@_store_option
@shared.json_option
@click.pass_context
def jobs(context: click.Context, **options: Any) -> None:
    """List what is queued, finished and spent, or act on one job.

    It covers the jobs in this computer's store from the last 28 days, and any that are still
    queued. An ID is the start of one in the list, or IBM's own.
    """
    if context.invoked_subcommand is not None:
        shared_by_all = shared.chosen(options, ("folder", "as_json"))
        context.default_map = {context.invoked_subcommand: shared_by_all}
        return
    stored = learnobs.stored_jobs(options["folder"])
    try:
        for job in () if options["offline"] else stored:
            job.refresh()
    except learnobs.LearnobsError as error:
        say([f"Unfinished jobs are shown as they last stood, since IBM was not reached: {error}"])
    since = datetime.now(UTC) - timedelta(days=_DAYS)
    recent = [job for job in stored if (job.job.finished or job.submitted) >= since]
    shown = [job for job in stored if options["every"] or job in recent or job.state == "queued"]
    queued = [job for job in stored if job.state == "queued"]
    spent = sum((job.usage.qpu_seconds for job in recent if job.billed), 0.0)
    expected = sum((job.estimate.qpu_seconds for job in queued), 0.0)
    if options["as_json"]:
        totals = {"days": _DAYS, "qpu_seconds": spent, "queued_qpu_seconds": expected}
        print_json({"jobs": list(map(_record, shown)), **totals})
        return
    _print_jobs(shown)
    waiting = f" Queued: {counted(len(queued), 'job')}, about {expected:,.1f} more." * bool(queued)
    click.echo(f"Spent on IBM in the last {_DAYS} days: {spent:,.1f} QPU seconds.{waiting}")


@jobs.command()
@shared.out_option("[default: the job's id + .npz]", "FILE")
@_one_job
def export(job_id: str, out: Path | None, folder: Path | None, as_json: bool) -> None:
    """Save what a job measured, for `Measurements.load`."""
    job = _find(job_id, folder)
    path = out or Path(f"{job.id}.npz")
    shared.check_output(path, (), "measurements", lambda _: _holds_measurements(path))
    job.export(path)
    _report(job, f"saved in {path}", as_json, file=str(path))


@jobs.command()
@_one_job
def cancel(job_id: str, folder: Path | None, as_json: bool) -> None:
    """Cancel a queued job. Any time that it has run is billed."""
    job = _find(job_id, folder)
    job.cancel()
    _report(job, job.state, as_json)


@jobs.command()
@_one_job
def remove(job_id: str, folder: Path | None, as_json: bool) -> None:
    """Delete a job's result for good. Its bill stays in the list."""
    job = _find(job_id, folder)
    job.remove()
    _report(job, job.state, as_json)


def _find(job_id: str, folder: Path | None) -> Any:
    found = [
        job
        for job in learnobs.stored_jobs(folder)
        if job_id == job.job.id or (len(job_id) >= _SHORT_ID and job.id.startswith(job_id))
    ]
    if len(found) != 1:
        raise ValueError(
            f"The store has {counted(len(found), 'job')} with the id {job_id!r}. Give at least "
            f"{_SHORT_ID} characters of one that `learnobs jobs --all` lists."
        )
    return found[0]


def _holds_measurements(path: Path) -> bool:
    try:
        learnobs.Measurements.load(path)
    except ValueError:
        return False
    return True


def _record(job: Any) -> dict[str, Any]:
    facts = job.job.model_dump(mode="json")
    own = {"id": job.id, "ibm_id": facts["id"] if job.billed else None, "state": job.state}
    return facts | own | {"billed": job.billed, "usage": job.usage, "estimate": job.estimate}


def _report(job: Any, outcome: str, as_json: bool, **more: str) -> None:
    if as_json:
        print_json(_record(job) | more)
    else:
        click.echo(printable(f"Job {job.id}: {outcome}."))


def _print_jobs(shown: list[Any]) -> None:
    rows = [("ID", "Sent", "Device", "State", "Shots", "QPU seconds")] * bool(shown)
    for job in shown:
        bill, guess = job.job.qpu_seconds, job.usage.qpu_seconds or job.estimate.qpu_seconds
        seconds = f"about {guess:,.1f}" if bill is None else f"{bill:,.1f}"
        sent, device = f"{job.submitted.astimezone():%Y-%m-%d %H:%M}", printable(job.job.device)
        shots = f"{job.estimate.shots:,}"
        rows.append((job.id, sent, device, job.state, shots, seconds if job.billed else "free"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths, strict=False)).rstrip())
