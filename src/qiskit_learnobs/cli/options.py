"""Options that several commands share, and the checks of the paths that they write to."""

from collections.abc import Callable, Iterable
from itertools import count
from math import isfinite
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import click

Command = Callable[..., None]
Options = dict[str, Any]

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
SEED = click.IntRange(0, 2**63 - 1)

# The options that are handed on under their own names.
DIALECT_ARGUMENTS = ("separator", "decimal", "header", "encoding", "missing")
BACKEND_ARGUMENTS = ("backend", "shots", "max_shots", "max_qpu_seconds", "checkpoint", "tiling")
MODEL_ARGUMENTS = (
    *("solver", "circuit", "observable", "locality", "num_qubits", "num_layers", "max_epochs"),
    *("alpha", "penalty", "class_weight", "max_settings", "predict_shots"),
)


def stack(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator for several options, in this order."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _count(*names: str, help: str, least: int = 1, **more: Any) -> Callable[[Command], Command]:
    def check(context: click.Context, option: click.Parameter, value: int | None) -> int | None:
        if value is not None and not least <= value < 2**63:
            rule = f"at least {least}" if value < least else "below 2^63"
            raise click.BadParameter(f"it must be {rule}, got {value}.")
        return value

    return click.option(*names, type=int, metavar="N", callback=check, help=help, **more)


def _amount(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not (isfinite(value) and value >= 0):
        raise click.BadParameter(f"it must be a finite number of at least 0, got {value}.")
    return value


def _class_weights(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    if given in ((), ("balanced",)):
        return given[0] if given else None
    try:
        return {label: float(weight) for label, weight in (each.rsplit("=", 1) for each in given)}
    except ValueError:
        raise click.BadParameter(f"give balanced or LABEL=WEIGHT, got {' '.join(given)}.") from None


def _columns(name: str, help: str) -> Callable[[Command], Command]:
    return click.option(name, multiple=True, metavar="COLUMN", help=f"{help} Repeatable.")


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")

column_options = stack(
    click.option("--target", metavar="COLUMN", help="A name or 0-based index. [default: the last]"),
    click.option(
        "--task",
        type=click.Choice(["classification", "regression"]),
        help="[default: what the target looks like]",
    ),
    _columns("--ignore", "Leave a column out."),
    _columns("--categorical", "Use a column as categories."),
    _columns("--numeric", "Use a column as numbers."),
)

dialect_options = stack(
    click.option("--header/--no-header", default=None, help="[default: detected]"),
    click.option(
        "--separator",
        type=click.Choice(["comma", "semicolon", "tab", "bar", "spaces"]),
        help="[default: detected]",
    ),
    click.option("--decimal", type=click.Choice(["point", "comma"]), help="[default: detected]"),
    click.option("--encoding", default="utf-8-sig", metavar="NAME", help="[default: UTF-8]"),
    click.option(
        "--missing", multiple=True, metavar="TEXT", help="Also means no value. Repeatable."
    ),
)

model_options = stack(
    click.option("--solver", metavar="NAME", help="observable, alternating or gradient."),
    click.option("--circuit", metavar="NAME", help="layered is the paper's. [default: auto]"),
    click.option("--observable", metavar="NAME", help="z, local, full, diagonal or pairs."),
    _count("--locality", help="Qubits that a local or diagonal observable acts on."),
    _count("--qubits", "num_qubits", help="[default: chosen from the data]"),
    _count("--layers", "num_layers", least=0, help="Of the layered circuit. [default: 2]"),
    _count("--epochs", "max_epochs", help="Of the solvers that train angles. [default: 30]"),
    click.option(
        "--alpha",
        type=float,
        callback=_amount,
        metavar="A",
        help="The strength of the penalty on the observable. [default: chosen from the data]",
    ),
    click.option("--penalty", metavar="NAME", help="l2, or l1 for few Paulis. [default: l2]"),
    click.option(
        "--class-weight",
        multiple=True,
        callback=_class_weights,
        metavar="LABEL=W",
        help="How much a class's rows count. Repeatable; or the one word balanced.",
    ),
    _count("--max-settings", help="The most circuits that a prediction takes for a row."),
    _count("--predict-shots", help="Samples per circuit in predictions. [default: by need]"),
)

row_options = stack(
    _count("--max-shots", help="A cap on the shots of training."),
    _count("--max-rows", least=8, help="Use a seeded sample of the rows."),
    click.option("--all-rows", is_flag=True, help="Hold out no rows, and give no score."),
)


def backend_options(default: str = "statevector") -> Callable[[Command], Command]:
    return stack(
        click.option(
            "--backend",
            default=default,
            metavar="NAME",
            help=f"See `learnobs backends`. [default: {default}]",
        ),
        _count("--shots", help="Samples per circuit. [default: the backend's, or chosen by a cap]"),
        click.option(
            "--max-qpu-seconds",
            type=float,
            callback=_amount,
            metavar="S",
            help="A cap for the whole command, in place of the default one on IBM.",
        ),
        click.option(
            "--tiling/--no-tiling",
            default=True,
            help="Copies side by side on a chip. [default: on]",
        ),
        _count("--seed", least=0, help="Repeats a run. [default: 0, or the model's]"),
    )


checkpoint_option = click.option(
    "--checkpoint",
    metavar="FOLDER",
    help="The store of results, which then keeps a simulator's too.",
)
wait_option = click.option(
    "--wait/--no-wait",
    default=True,
    help="With --no-wait, send the next job and exit. The same command later collects it.",
)
fresh_option = click.option(
    "--fresh", is_flag=True, help="Measure anew, even if a job of the last day matches."
)
plots_option = click.option(
    "--plots", type=click.Path(file_okay=False, path_type=Path), help="A folder for pictures."
)


def out_option(help: str, metavar: str = "MODEL") -> Callable[[Command], Command]:
    path = click.Path(dir_okay=False, readable=False, path_type=Path)
    return click.option("--out", type=path, metavar=metavar, help=help)


def chosen(options: Options, names: Iterable[str]) -> Options:
    """Those of the named options that the command has and the user gave a value."""
    return {name: options[name] for name in names if options.get(name) is not None}


def check_output(
    path: Path, inputs: Iterable[Path], kind: str, fits: Callable[[str], bool]
) -> None:
    """Refuse a path that cannot be written, or whose file is an input or not of this ``kind``.

    ``fits`` tells the kind from the start of a file's text.
    """
    if path.exists():
        if not path.is_file():
            raise ValueError(f"--out must be an ordinary file, got {path}.")
        if any(path.samefile(each) for each in inputs):
            raise ValueError(f"--out would overwrite the input {path}. Choose another name.")
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            start = file.read(2**16)
        if start and not fits(start):
            raise ValueError(
                f"--out would overwrite {path}, a file that is not {kind}. Choose another name."
            )
    folder = path.resolve().parent
    if not folder.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {folder} does not exist.")
    _check_writable(folder, path)


def check_model_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """`check_output` for a model file."""
    mark = '"format": "qiskit-learnobs model"'
    check_output(path, inputs, "a model", lambda text: text[0] == "{" and mark in text[:200])


def check_folder(folder: Path) -> None:
    """Refuse a folder that could not be made or written to."""
    _check_writable(next(each for each in (folder, *folder.parents) if each.exists()), folder)


def unused_name(folder: Path, stem: str) -> Path:
    """``stem.json``, or else ``stem-2.json``, and so on."""
    names = (folder / f"{stem}{f'-{n}' * (n > 1)}.json" for n in count(1))
    return next(name for name in names if not name.exists())


def _check_writable(folder: Path, wanted: Path) -> None:
    try:
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"Cannot write {wanted}: {error.strerror}.") from None
