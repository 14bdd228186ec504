"""A study's data sets, and the split that each seed makes of them."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from qiskit.circuit import QuantumCircuit
from qiskit.quantum_info import Statevector
from sklearn import datasets
from sklearn.utils import check_array, check_consistent_length, check_X_y
from sklearn.utils.multiclass import type_of_target

from qiskit_learnobs import Measurements
from qiskit_learnobs.arrays import AnyArray, Array, Indices
from qiskit_learnobs.circuits import circuit_to_record
from qiskit_learnobs.errors import check_amount, check_choice, check_count
from qiskit_learnobs.limits import MAX_STUDY_DATA_ROWS
from qiskit_learnobs.tables import (
    TASKS,
    Dialect,
    TableEncoder,
    hold_out,
    learn_schema,
    load_dataset,
    load_target,
    read_like,
    sample_rows,
)

GENERATED = {"moons": 0.2, "circles": 0.1}  # with their default noise
EMBEDDED = ("iris", "wine", "breast_cancer", "digits", "diabetes")

_COMMON = ("label", "train_rows", "test_rows", "test_seed")
_COLUMN_LISTS = ("ignore", "categorical", "numeric")
_DIALECT = tuple(each.name for each in fields(Dialect))
_LABELLED = ("file", "target", "task", *_DIALECT, "test_file", *_COMMON)
KEYS = {
    "name": ("name", "noise", *_COMMON),
    "measurements": ("measurements", "test_measurements", *_LABELLED),
    "states": ("states", "test_states", *_LABELLED),
    "file": (*_LABELLED, *_COLUMN_LISTS),
    "X": ("X", "y", "X_test", "y_test", "task", *_COMMON),
}


class Split(NamedTuple):
    """One seed's rows, and the estimator's ``arguments`` that come with the seed."""

    X_train: Any
    y_train: AnyArray
    X_test: Any
    y_test: AnyArray
    arguments: dict[str, Any]


class Labelled(NamedTuple):
    """Rows with their targets. ``X`` is an array, a frame, a list of states or `Measurements`."""

    X: Any
    y: AnyArray

    def take(self, rows: Indices) -> Labelled:
        if isinstance(self.X, list):
            return Labelled([self.X[row] for row in rows], self.y[rows])
        return Labelled(getattr(self.X, "iloc", self.X)[rows], self.y[rows])


@dataclass(frozen=True, eq=False, kw_only=True)
class Data(ABC):
    """A data set, which equals another if its ``digest`` does: that hashes its values and sizes."""

    digest: str
    label: str
    classify: bool = True
    kind: Literal["numbers", "states", "recorded"] = "numbers"
    train_rows: int | None = None
    test_rows: int | None = None
    test_seed: int | None = None
    notes: tuple[str, ...] = ()

    @abstractmethod
    def split(self, seed: int, train_rows: int | None = None) -> Split:
        """The same for all settings, so that they meet equal rows and starting angles.

        Another number of ``train_rows`` leaves the test rows as they are.
        """

    def _streams(self, seed: int) -> list[int]:
        return np.random.SeedSequence([int(self.digest, 16), seed]).generate_state(3).tolist()

    def _test_streams(self, seed: int) -> list[int]:
        return self._streams(seed if self.test_seed is None else self.test_seed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Data) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


@dataclass(frozen=True, eq=False, kw_only=True)
class Generated(Data):
    """Moons or circles, which each seed draws anew."""

    name: str
    noise: float

    def split(self, seed: int, train_rows: int | None = None) -> Split:
        streams = self._streams(seed)
        train = self._draw(train_rows or self.train_rows, streams[0])
        test = self._draw(self.test_rows, self._test_streams(seed)[1])
        return Split(*train, *test, {"random_state": streams[2]})

    def _draw(self, rows: int | None, seed: int) -> tuple[Array, AnyArray]:
        if self.name == "circles":
            return datasets.make_circles(rows, noise=self.noise, factor=0.5, random_state=seed)
        return datasets.make_moons(rows, noise=self.noise, random_state=seed)


@dataclass(frozen=True, eq=False, kw_only=True)
class Given(Data):
    """Rows of which each seed holds out a quarter, unless there is a ``test`` set."""

    rows: Labelled
    test: Labelled | None = None

    def split(self, seed: int, train_rows: int | None = None) -> Split:
        streams, test_streams = self._streams(seed), self._test_streams(seed)
        if self.test is None:
            pool, held = hold_out(self.rows.y, self.classify, test_streams[0])
        else:
            pool, held = np.arange(len(self.rows.y)), np.arange(len(self.test.y))
        wanted = train_rows or self.train_rows
        train = self._sample(self.rows, pool, "train_rows", wanted, streams[1])
        test = self._sample(
            self.test or self.rows, held, "test_rows", self.test_rows, test_streams[1]
        )
        arguments = {"random_state": streams[2]}
        if not isinstance(train.X, pd.DataFrame):
            return Split(*train, *test, arguments)
        encode = TableEncoder().fit(train.X).transform
        return Split(encode(train.X), train.y, encode(test.X), test.y, arguments)

    def _sample(
        self, source: Labelled, pool: Indices, key: str, size: int | None, seed: int
    ) -> Labelled:
        """With one seed, a larger sample holds every smaller one."""
        if size is None:
            return source.take(pool)
        if size > len(pool):
            raise ValueError(f"{key} is {size:,}, but the split leaves only {len(pool):,}.")
        return source.take(sample_rows(source.y, pool, size, self.classify, seed))


class _Source(NamedTuple):
    name: str
    rows: Labelled
    test: Labelled | None
    classify: bool
    notes: tuple[str, ...] = ()


def load_data(entry: Any, folder: Path, alone: bool = True) -> Data:
    """The data set for one entry of a study's ``data``. Files are looked for in ``folder``.

    Unless it is ``alone``, its label shows the keys that may tell it from the others.
    """
    if isinstance(entry, Data):
        return entry
    entry, kind = _checked(entry)
    name = (
        check_choice("data set", entry["name"], (*GENERATED, *EMBEDDED)) if kind == "name" else ""
    )
    if name in GENERATED:
        noise = check_amount("noise", _either(entry.get("noise"), GENERATED[name]))
        sizes = _sizes(entry, 200, 1_000)
        digest = sha256(json.dumps([name, noise, _settings(True, sizes)]).encode()).hexdigest()
        label = _label(entry, name, alone)
        return Generated(digest=digest, label=label, name=name, noise=noise, **sizes)
    source, sizes = _READERS[kind](entry, folder), _sizes(entry)
    _check_test(source)
    data = Given(
        digest=_digest(source, _settings(source.classify, sizes)),
        label=_label(entry, source.name, alone),
        classify=source.classify,
        kind=_kind(source.rows.X),
        notes=source.notes,
        rows=source.rows,
        test=source.test,
        **sizes,
    )
    data.split(0)  # refuses sizes that the rows cannot give
    return data


def _checked(entry: Any) -> tuple[dict[str, Any], str]:
    """The entry as keys, and the key that says what kind of data it is."""
    if isinstance(entry, str | Path):
        entry = {"file": entry} if Path(entry).suffix else {"name": entry}
    if not isinstance(entry, dict):
        raise ValueError(
            "It must be a name such as moons, a file, or keys such as {name: moons, noise: 0.1} "
            f"or {{X: ..., y: ...}}; got a {type(entry).__name__}."
        )
    if Path(str(entry.get("file", ""))).suffix == ".npz":
        raise ValueError("Give recorded shots as {measurements: SHOTS.npz, file: LABELS.csv}.")
    kind = next((key for key in KEYS if key in entry), None)
    for key in entry:
        check_choice("key", key, KEYS[kind] if kind else dict.fromkeys(sum(KEYS.values(), ())))
    if kind is None:
        raise ValueError("It needs the key name or file.")
    return entry, kind


def _either(value: Any, default: Any) -> Any:
    return default if value is None else value


def _sizes(entry: dict[str, Any], train: int | None = None, test: int | None = None) -> Any:
    sizes = {"train_rows": train, "test_rows": test, "test_seed": None}
    for key in sizes.keys() & {key for key, value in entry.items() if value is not None}:
        bounds = (0, 2**63 - 1) if key == "test_seed" else (2, MAX_STUDY_DATA_ROWS)
        sizes[key] = check_count(key, entry[key], *bounds)
    return sizes


def _settings(classify: bool, sizes: dict[str, int | None]) -> list[Any]:
    fixed = [] if sizes["test_seed"] is None else [sizes["test_seed"]]
    return [classify, sizes["train_rows"], sizes["test_rows"], *fixed]


def _label(entry: dict[str, Any], name: str, alone: bool) -> str:
    shown = [f"{key}={entry[key]}" for key in ("noise", "target", *_COMMON[1:]) if key in entry]
    return _text("label", entry.get("label", ", ".join([name, *shown * (not alone)])))


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str | Path) or not str(value):
        raise ValueError(f"{key} must be text (put a number in quotes), got {value!r}.")
    return str(value)


def _path(entry: dict[str, Any], key: str, folder: Path) -> Path:
    return folder / Path(_text(key, entry[key])).expanduser()


def _kind(X: Any) -> Literal["numbers", "states", "recorded"]:
    if isinstance(X, Measurements):
        return "recorded"
    is_list = isinstance(X, list | tuple) and len(X) > 0
    return "states" if is_list and isinstance(X[0], QuantumCircuit | Statevector) else "numbers"


def _check_test(source: _Source) -> None:
    if source.test is None:
        return
    rows, test = source.rows.X, source.test.X
    if _kind(rows) != _kind(test) or (_kind(rows) == "numbers" and rows.shape[1] != test.shape[1]):
        raise ValueError(
            "The test rows must be of the training rows' kind, with equally many columns."
        )
    unseen = set(source.test.y.tolist()) - set(source.rows.y.tolist()) if source.classify else ()
    if unseen:
        raise ValueError(f"The test set has the class {unseen.pop()!r}, which no training row has.")


def _embedded(entry: dict[str, Any], folder: Path) -> _Source:
    name = entry["name"]
    if entry.get("noise") is not None:
        raise ValueError(f"noise applies to {' and '.join(GENERATED)} only, not to {name}.")
    rows = Labelled(*getattr(datasets, f"load_{name}")(return_X_y=True))
    return _Source(name, rows, None, name != "diabetes")


def _table(entry: dict[str, Any], folder: Path) -> _Source:
    path, test = _path(entry, "file", folder), None
    lists = {key: _as_list(entry[key]) for key in _COLUMN_LISTS if key in entry}
    with _advice_as_keys():
        dialect = _dialect(entry)
        table = load_dataset(path, entry.get("target"), entry.get("task"), dialect=dialect, **lists)
        classify, notes = table.task == "classification", table.notes
        if "test_file" in entry:
            found = read_like(
                learn_schema(table),
                _path(entry, "test_file", folder),
                dialect,
                with_target=True,
                classes=np.unique(table.target) if classify else None,
            )
            test, notes = Labelled(found.features, found.y), (*notes, *found.notes)
    rows = Labelled(table.features, table.target)
    return _Source(path.stem, rows, test, classify, tuple(map(_as_keys, notes)))


def _quantum_files(entry: dict[str, Any], folder: Path) -> _Source:
    """Recorded shots or states, whose row i has its label in row i of a table."""
    kind = "measurements" if "measurements" in entry else "states"
    read = Measurements.load if kind == "measurements" else _read_states

    def labelled(prefix: str, task: str | None) -> tuple[Labelled, str]:
        if missing := {prefix + kind, f"{prefix}file"} - entry.keys():
            raise ValueError(
                f"{prefix}{kind} goes with {prefix}file, a table with a label for each of its "
                f"rows. {missing.pop()} is missing."
            )
        path, labels = _path(entry, prefix + kind, folder), _path(entry, f"{prefix}file", folder)
        X = read(path)
        with _advice_as_keys():
            y, task = load_target(labels, entry.get("target"), task, dialect=_dialect(entry))
        if len(X) != len(y):
            raise ValueError(f"{path} has {len(X):,} rows, but {labels} has {len(y):,} labels.")
        return Labelled(X, y), task

    rows, task = labelled("", entry.get("task"))
    test = labelled("test_", task)[0] if entry.keys() & {f"test_{kind}", "test_file"} else None
    return _Source(Path(entry[kind]).stem, rows, test, task == "classification")


def _read_states(path: Path) -> list[Statevector]:
    try:
        amplitudes = np.lib.format.open_memmap(path, mode="r")  # which never unpickles
    except ValueError as error:
        raise ValueError(f"{path} is not an array written by numpy.save: {error}") from None
    width = amplitudes.shape[1] if amplitudes.ndim == 2 else 0
    if amplitudes.dtype.kind not in "ifc" or width < 2 or width & (width - 1):
        raise ValueError(
            f"{path} must hold amplitudes shaped (rows, 2^qubits), got {amplitudes.shape}."
        )
    return [Statevector(np.array(row)) for row in amplitudes]


def _objects(entry: dict[str, Any], folder: Path) -> _Source:
    rows = _labelled(entry, "X", "y")
    test = _labelled(entry, "X_test", "y_test") if entry.keys() & {"X_test", "y_test"} else None
    y = rows.y
    if "task" in entry:
        classify = check_choice("task", entry["task"], TASKS) == "classification"
    elif y.dtype.kind in "iuf" and y.ndim == 1 and len(np.unique(y)) > 20 and not (y % 1).any():
        raise ValueError("y holds many whole numbers: say task: classification or regression.")
    else:
        classify = type_of_target(y) in ("binary", "multiclass")

    def shaped(part: Labelled) -> Labelled:
        return part._replace(y=part.y.reshape(len(part.y)) if classify else part.y.astype(float))

    name = "arrays" if _kind(rows.X) == "numbers" else _kind(rows.X)
    return _Source(name, shaped(rows), None if test is None else shaped(test), classify)


def _labelled(entry: dict[str, Any], X_key: str, y_key: str) -> Labelled:
    if X_key not in entry or y_key not in entry:
        raise ValueError(f"{X_key} and {y_key} go together: give both.")
    X, y = entry[X_key], entry[y_key]
    if isinstance(X, np.ndarray) and X.ndim == 2 and np.iscomplexobj(X):
        X = [Statevector(row) for row in X]
    elif isinstance(X, np.ndarray | pd.Series) and X.ndim == 1:
        X = list(X)  # perhaps of states
    if _kind(X) == "numbers":
        return Labelled(*check_X_y(X, y, dtype=np.float64, multi_output=True))
    y = check_array(y, ensure_2d=False, dtype=None, input_name=y_key)
    check_consistent_length(range(len(X)), y)
    return Labelled(list(X) if _kind(X) == "states" else X, y)


_READERS = {
    "name": _embedded,
    "file": _table,
    "measurements": _quantum_files,
    "states": _quantum_files,
    "X": _objects,
}


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _dialect(entry: dict[str, Any]) -> Dialect:
    keys = {key: entry[key] for key in _DIALECT if key in entry}
    keys["missing"] = tuple(map(str, _as_list(entry.get("missing", ()))))
    return Dialect(**keys)


@contextmanager
def _advice_as_keys() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(_as_keys(str(error))) from None


def _as_keys(message: str) -> str:
    """The table reader's advice, with a study's keys in place of the command line's options."""
    message = message.replace("--no-header", "header: false").replace("--header", "header: true")
    return re.sub(rf"--({'|'.join(KEYS['file'])})\b", r"\1:", message)


def _digest(source: _Source, settings: list[Any]) -> str:
    """A hash of the values as read, so that saving a file another way repeats no task."""
    X = source.rows.X
    shape = X.shape if _kind(X) == "numbers" else [len(X)]
    digest = sha256(json.dumps([shape, settings]).encode())
    for part in (*source.rows, *(source.test or ())):
        for content in _contents(part):
            digest.update(content)
    return digest.hexdigest()


def _contents(values: Any) -> Iterator[bytes]:
    if isinstance(values, Measurements):
        yield values.digest.encode()
    elif isinstance(values, list):
        for state in values:
            if isinstance(state, Statevector):
                yield state.data.astype("<c16").tobytes()
            else:
                yield json.dumps(circuit_to_record(state), sort_keys=True).encode()
    else:
        for _, column in pd.DataFrame(values).items():
            if column.dtype.kind in "biuf":
                yield column.to_numpy("<f8", na_value=np.nan).tobytes()
            else:
                yield json.dumps(column.astype(object).fillna("").tolist(), default=str).encode()
