"""How the command line speaks: errors in one line, notes, and users' text that stays text."""

import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import click

from qiskit_learnobs import LearnobsError

_ARGUMENT = re.compile(
    r"\b(max_(?:shots|qpu_seconds|epochs|settings)|num_(?:qubits|layers)|class_weight"
    r"|predict_shots)\b(=?)"
    r"|\b(shots|solver|circuit|observable|locality|checkpoint|alpha|penalty|backend)(=)(?!\S*\))"
    r'(?:"(\w+)")?'
)
_OPTIONS = {"num_qubits": "qubits", "num_layers": "layers", "max_epochs": "epochs"}
_PHRASES = {"reuse=False": "--fresh", "refit_observables": "learnobs refit"}
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_HARMLESS = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?|[-+]")


class OneLineErrors(click.Group):
    """A group whose expected failures print one line. ``LEARNOBS_DEBUG=1`` shows the traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        with _one_line():
            return super().invoke(ctx)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def with_options(message: str) -> str:
    """An estimator's message, with ``--max-shots 10`` for ``max_shots=10``."""

    def option(match: re.Match[str]) -> str:
        name = match[1] or match[3]
        name = _OPTIONS.get(name, name).replace("_", "-")
        return f"--{name}{' ' if match[2] or match[4] else ''}{match[5] or ''}"

    for phrase, spelling in _PHRASES.items():
        message = message.replace(phrase, spelling)
    return _ARGUMENT.sub(option, message)


@contextmanager
def options_named() -> Iterator[None]:
    """Put the block's errors and notices `with_options`."""

    def reword(record: logging.LogRecord) -> bool:
        record.msg = with_options(str(record.msg))
        return True

    logger = logging.getLogger("qiskit_learnobs")
    logger.addFilter(reword)
    try:
        yield
    except (ValueError, LearnobsError) as error:
        error.args = (with_options(str(error)),)
        raise
    finally:
        logger.removeFilter(reword)


def say(notes: Iterable[str]) -> None:
    """Print each note on a line of standard error."""
    for note in notes:
        click.echo(printable(note), err=True)


def print_json(report: Any) -> None:
    """Print one object, with a `Usage` as its four numbers."""
    click.echo(json.dumps(report, default=asdict, allow_nan=False))


def print_facts(facts: dict[str, str]) -> None:
    """Print names and values in two columns."""
    width = max(map(len, facts))
    for name, value in facts.items():
        click.echo(f"{name:<{width}}  {printable(value)}")


def print_price(
    plan: Any, report: dict[str, Any], facts: dict[str, str], backend: str, as_json: bool
) -> None:
    """Print a `Plan`'s cost, and why the caps would refuse it, if they would."""
    refusal = plan.refusal and with_options(plan.refusal)
    say(report["notes"])
    if as_json:
        print_json(report | {"total_usage": plan.cost, "backend": backend, "refusal": refusal})
        return
    if refusal is not None:
        facts["Over the cap"] = refusal
    elif not plan.cost.shots:
        facts["Exact"] = (
            "takes no shots. For a device's cost, try --backend statevector_noisy or ibm."
        )
    print_facts({"Backend": plan.device, **facts})


def describe_usage(usage: Any) -> str:
    """A `Usage` in words. One without a job has shared another's."""
    if not usage.circuits:
        return "nothing to spend"
    exact = f"{counted(usage.jobs, 'job')}, {usage.circuits:,} circuits, exact"
    words = str(usage) if usage.shots else exact
    return words if usage.jobs else f"{words.removeprefix('0 jobs, ')}, in the same job"


def counted(number: int, noun: str) -> str:
    """``"1 job"``, or ``"1,200 jobs"``."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def to_csv(frame: Any) -> str:
    """A data frame without its index. Text that would run as a formula gets an apostrophe first."""
    safe = frame.copy()
    for j, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf":
            safe.isetitem(j, frame.iloc[:, j].astype(object).map(_as_text))
    # The csv module quotes only the characters of its line ending, and a lone \r ends a row too.
    text = safe.rename(columns=_as_text).to_csv(index=False, lineterminator="\r\n")
    parts = text.split('"')
    parts[::2] = [unquoted.replace("\r\n", "\n") for unquoted in parts[::2]]
    return '"'.join(parts)


def _as_text(cell: object) -> object:
    """``"=1+1"`` becomes ``"'=1+1"``; ``"-1.5"`` and all that is not a string stay as they are."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell):
        return "'" + cell
    return cell


def printable(text: str) -> str:
    """One line, without the control characters that a file may hold."""
    line = re.sub(r"\s*\n\s*", " ", text.strip())
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


@contextmanager
def _one_line() -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError, BrokenPipeError:
        raise
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        raise click.UsageError(printable(error.format_message() + hint)) from None
    except (ValueError, OSError, ImportError, MemoryError, LearnobsError) as error:
        if os.environ.get("LEARNOBS_DEBUG") == "1":
            raise
        text = str(error)
        if isinstance(error, OSError) and error.filename and error.strerror:
            text = f"{error.filename}: {error.strerror}."
        elif isinstance(error, MemoryError):
            text = f"Out of memory. {text}"
        notes = getattr(error, "__notes__", [])
        raise click.ClickException(printable(" ".join([text, *notes]))) from None
