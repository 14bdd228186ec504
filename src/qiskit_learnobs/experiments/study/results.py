"""A study's results: the records in its folder, a model file for each fit, and the table."""

import json
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import pandas as pd
from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from qiskit_learnobs import LearnobsError, Usage
from qiskit_learnobs.experiments.study.spec import Cell, Row, Study
from qiskit_learnobs.files import PathLike, write_atomically
from qiskit_learnobs.limits import MAX_STUDY_LINE_BYTES
from qiskit_learnobs.progress import notify

FORMAT = 1
KIND = "qiskit-learnobs study"
RESULTS = "results.jsonl"
DEFAULTS_SINCE = "0.3"  # the last release to change what an argument means
_EARLIER_MEANINGS = {
    "0.1": "had another default model and standardised the inputs of your own circuit",
    "0.2": "rounded the shots on a device up to a multiple of its tiles",
}
PACKAGES = (
    "qiskit-learnobs",
    "qiskit",
    "qiskit-aer",
    "qiskit-ibm-runtime",
    "numpy",
    "scikit-learn",
)

_USAGE = [f"{stage}_{each.name}" for stage in ("fit", "test") for each in fields(Usage)]
_VERSIONS = {name: f"{name.replace('-', '_')}_version" for name in (*PACKAGES, "python")}
_TYPES = {
    "seed": "int64",
    "repeat": "int64",
    "metric": "str",
    **dict.fromkeys(("score", "baseline_score", "train_score", "eigenvalue_range"), "float64"),
    **{name: "float64" if name.endswith("seconds") else "Int64" for name in _USAGE},
    **dict.fromkeys(["error", "task", *_VERSIONS.values()], "str"),
}


class Record(BaseModel):
    """One line: a fit, or one test of that fit's model, finished or failed.

    ``test`` names the test, and is None for the fit. ``labels`` is for whoever reads the file.
    ``defaults`` is the release whose meaning the default arguments had.
    """

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="null")

    task: Annotated[str, Field(pattern=r"^[0-9a-f]{20}$")]
    test: str | None
    labels: dict[str, Any]
    values: dict[str, float | None]
    usage: Usage
    billed_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    error: str | None
    versions: dict[str, str]
    defaults: str = "0.1"


@dataclass
class Ledger:
    """The records of a study so far. With no folder it only remembers them.

    Attributes:
        billed_seconds: What IBM billed in all runs.
        spent: The usage of the stages that this run finished, on any backend.
    """

    folder: Path | None = None
    file: BinaryIO | None = None
    records: dict[str, dict[str | None, Record]] = field(default_factory=dict)
    billed_seconds: float = 0.0
    spent: Usage = field(default_factory=Usage)

    def get(self, task: str, test: str | None = None) -> Record | None:
        return self.records.get(task, {}).get(test)

    def is_done(self, task: str, test: str | None = None) -> bool:
        record = self.get(task, test)
        return record is not None and record.error is None

    def has_model(self, task: str) -> bool:
        return self.folder is not None and self.is_done(task) and self.model_path(task).is_file()

    def model_path(self, task: str) -> Path:
        assert self.folder is not None
        return self.folder / "models" / f"{task}.json"

    def append(self, record: Record) -> None:
        """Write ``record`` through to the disk, unless it only repeats a failure."""
        if record.error is not None and record == self.get(record.task, record.test):
            return
        if self.file is not None:
            self.file.write(record.model_dump_json().encode() + b"\n")
            self.file.flush()
            os.fsync(self.file.fileno())
        self.remember(record)
        self.spent += record.usage * (record.error is None)

    def remember(self, record: Record) -> None:
        # A stage that failed goes on from its stored jobs, and its next bill includes the first.
        last = self.get(record.task, record.test)
        counted = last.billed_seconds if last is not None and last.error is not None else 0.0
        self.billed_seconds += max(record.billed_seconds - counted, 0.0)
        if record.test is None and record.error is None:
            self.records[record.task] = {}  # earlier tests were of another model
        self.records.setdefault(record.task, {})[record.test] = record


def read_ledger(folder: PathLike | None, quiet: bool = False) -> Ledger:
    """What ``folder`` holds now. It takes no lock and writes nothing."""
    ledger = Ledger(None if folder is None else Path(folder))
    if ledger.folder is None or not (path := ledger.folder / RESULTS).exists():
        return ledger
    with path.open("rb") as file:
        _check_header(path, file.readline(1_000))
        lines = iter(lambda: file.readline(MAX_STUDY_LINE_BYTES), b"")
        damaged = []
        for number, line in enumerate(lines, 2):
            if len(line) == MAX_STUDY_LINE_BYTES:
                raise ValueError(f"Line {number} of {path} is too long to be a study's record.")
            try:
                ledger.remember(Record.model_validate_json(line))
            except ValidationError:
                damaged += [number] * bool(line.strip())
    if damaged and not quiet:
        notify(f"{path}: skipped {len(damaged)} cut or damaged line(s), first line {damaged[0]}.")
    return ledger


@contextmanager
def open_ledger(folder: PathLike | None) -> Iterator[Ledger]:
    """The ledger of ``folder``, which no other run can append to until the block ends."""
    if folder is None:
        yield Ledger()
        return
    path = Path(folder) / RESULTS
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path.with_name(".lock"), timeout=0))
        except Timeout:
            raise LearnobsError(f"Another run of a study is writing to {folder}.") from None
        if not path.exists():
            write_atomically(path, json.dumps({"kind": KIND, "format": FORMAT}) + "\n")
        ledger = read_ledger(folder)
        path.with_name("models").mkdir(exist_ok=True)
        ledger.file = stack.enter_context(path.open("a+b"))
        ledger.file.seek(-1, os.SEEK_END)
        if ledger.file.read(1) != b"\n":
            ledger.file.write(b"\n")  # or a half-written line would take the next one with it
        yield ledger


def _check_header(path: Path, line: bytes) -> None:
    try:
        header = json.loads(line)
    except ValueError, RecursionError:
        header = None
    if not isinstance(header, dict) or header.get("kind") != KIND:
        raise ValueError(f"{path} does not hold a study's results. Choose another folder.")
    if header.get("format") != FORMAT:
        raise ValueError(
            f"{path} has format {header.get('format')!r}, but this version of qiskit-learnobs "
            f"reads format {FORMAT}. Upgrade it, or choose another folder."
        )


@cache
def versions() -> dict[str, str]:
    """The versions that are installed in this process."""
    return {name: version(name) for name in PACKAGES} | {"python": platform.python_version()}


def make_table(study: Study, ledger: Ledger) -> pd.DataFrame:
    """The rows that have a result or have failed, in the order of the study."""
    found = [(row, values) for row in study.rows if (values := _values(row, ledger)) is not None]
    results = pd.DataFrame([values for _, values in found], columns=list(_TYPES)).astype(_TYPES)
    if not any(row.repeat for row in study.rows):
        results = results.drop(columns="repeat")
    labels = label_columns([row.cell for row, _ in found])
    releases = [_find_release(row.cell, values["defaults"]) for row, values in found]
    for release, meaning in _EARLIER_MEANINGS.items():
        if release not in releases:
            continue
        newer = [row.cell for row, values in found if values["defaults"] > release]
        is_mixed = any(
            cell.uses_device if release == "0.2" else cell.data.kind == "numbers" and cell.redefined
            for cell in newer
        )
        if is_mixed:  # as a setting, this keeps two experiments out of one mean
            labels["defaults"] = releases
        notify(
            f"{releases.count(release):,} rows are from release {release}, which {meaning}. "
            + "The column 'defaults' keeps them apart from the new ones. " * is_mixed
            + "Use a new folder to fit them again."
        )
    return pd.concat([labels, results], axis=1)


def _find_release(cell: Cell, defaults: str) -> str:
    """Return the last release in which ``cell`` meant what it did for a row with ``defaults``."""
    if defaults == "0.1" and cell.redefined:
        return "0.1"
    return "0.2" if defaults != DEFAULTS_SINCE and cell.uses_device else DEFAULTS_SINCE


def label_columns(cells: Sequence[Cell]) -> pd.DataFrame:
    """What was swept. Whole numbers stay whole beside a None."""
    return pd.DataFrame([cell.labels for cell in cells], dtype=object).apply(_typed)


def other_versions(table: pd.DataFrame) -> list[str]:
    """The packages for which some row has another version than the one installed here."""
    return [name for name, here in versions().items() if (table[_VERSIONS[name]] != here).any()]


def _typed(column: pd.Series) -> pd.Series:
    whole = pd.api.types.infer_dtype(column) == "integer" and column.hasnans
    return column.astype("Int64") if whole else column.infer_objects()


def _values(row: Row, ledger: Ledger) -> dict[str, Any] | None:
    name, cell = row.task, row.cell
    fit, test = ledger.get(name), ledger.get(name, cell.test_name)
    if fit is None or (test is None and fit.error is None):
        return None
    scoring = cell.test["scoring"].value if "scoring" in cell.test else None
    values: dict[str, Any] = {
        "seed": row.seed,
        "repeat": row.repeat,
        "metric": scoring or ("accuracy" if cell.data.classify else "R²"),
        "task": name,
        "defaults": fit.defaults,
    }
    values |= {column: fit.versions.get(package) for package, column in _VERSIONS.items()}
    for stage, record in (("fit", fit), ("test", test)):
        if record is None or record.error is not None:
            return values | {"error": record and record.error}
        values |= record.values | {f"{stage}_{k}": v for k, v in asdict(record.usage).items()}
    return values
