"""A study as written, checked key by key, and the rows that it stands for."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from math import prod
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qiskit_learnobs import Usage
from qiskit_learnobs.errors import check_amount, check_choice, check_count
from qiskit_learnobs.experiments.study import arguments
from qiskit_learnobs.experiments.study.arguments import Argument, check_key, digest, make_argument
from qiskit_learnobs.experiments.study.data import Data, load_data
from qiskit_learnobs.files import PathLike
from qiskit_learnobs.limits import MAX_STUDY_ROWS
from qiskit_learnobs.progress import notify
from qiskit_learnobs.yaml_files import read_yaml

KEYS = (
    "data",
    "model",
    "variants",
    "sweep",
    "scoring",
    "seeds",
    "repeats",
    "max_qpu_seconds",
    "description",
)
DEFAULT_SEEDS = 5


class Choice(NamedTuple):
    """One value of a swept key, or one variant. ``place`` finds it in the file."""

    place: str
    column: str
    label: Any
    arguments: dict[str, Argument]


@dataclass(frozen=True, eq=False)
class Cell:
    """One combination of settings on one data set.

    ``fit`` and ``test`` are the arguments of each stage. Cells that differ only in the test have
    one ``fit_name``, and share their fits.
    """

    data: Data
    places: tuple[str, ...]
    labels: dict[str, Any]
    fit: dict[str, Argument]
    test: dict[str, Argument]
    fit_name: str
    test_name: str

    @property
    def billed(self) -> bool:
        return self.fit["backend"].billed or self.test["backend"].billed

    @property
    def live(self) -> bool:
        return self.fit["backend"].live or self.test["backend"].live

    @property
    def uses_device(self) -> bool:
        """Whether it may run on tiles, whose shots release 0.2 rounded up."""
        backends = self.fit["backend"], self.test["backend"]
        return any(b.billed or b.content.get("device") or b.content.get("noise") for b in backends)

    @cached_property
    def redefined(self) -> bool:
        """Whether release 0.1 may have meant another model by these arguments.

        It had another default model, it standardised the inputs of a user's own circuit, and it
        projected many features in another way.
        """
        given = arguments.DEFAULTS | {key: each.value for key, each in self.fit.items()}
        if not isinstance(given["circuit"], str):
            return given["scale"] == "auto"
        if given["circuit"] == "auto" and given["observable"] not in ("z", "local"):
            return True
        features = self.data.split(0).X_train.shape[1]
        return given["scale"] == "auto" and features > min(given["num_qubits"] or 4, 4)


class Row(NamedTuple):
    """One row of the table. The ``seed`` picks the split, and the ``repeat`` the shot noise."""

    cell: Cell
    seed: int
    repeat: int = 0

    @property
    def task(self) -> str:
        """The name of its fit."""
        return digest([self.cell.fit_name, self.seed, *[self.repeat] * bool(self.repeat)])


@dataclass(frozen=True)
class Study:
    """Every cell with every seed and repeat.

    Attributes:
        origin: What each error message starts with.
        prices: The cost of a fit and of a test, for the cells that have been planned so far.
    """

    origin: str
    rows: tuple[Row, ...]
    max_qpu_seconds: float | None
    prices: dict[Cell, tuple[Usage, Usage]] = field(default_factory=dict)


def load_study(source: PathLike | Mapping[str, Any]) -> Study:
    """Check a YAML file, or a mapping of the same shape. Nothing is run."""
    if isinstance(source, Mapping):
        origin, folder, entries = "The study", Path(), dict(source)
    elif isinstance(source, str | Path):
        origin, folder, entries = str(source), Path(source).parent, read_yaml(source)
    else:
        raise ValueError(f"A study is a path or a mapping, got a {type(source).__name__}.")
    with _at(origin):
        _check_top(entries)
        repeats = check_count("repeats", entries.get("repeats", 1), most=MAX_STUDY_ROWS)
    fixed = _arguments(f"{origin}, model", entries.get("model"), folder)
    with _at(f"{origin}, sweep"):
        sweep = {check_key(k): _listed(v) for k, v in _mapping(entries.get("sweep")).items()}
    with _at(f"{origin}, variants"):
        variants = _mapping(entries.get("variants"))
    with _at(f"{origin}, seeds"):
        seeds = _seeds(entries.get("seeds", DEFAULT_SEEDS))
    listed = _listed(entries["data"])
    with _at(origin):
        if "scoring" in entries:
            if "scoring" in sweep.keys() | fixed.keys():
                raise ValueError("scoring is given twice. Keep one.")
            sweep["scoring"] = _listed(entries["scoring"])
        count = repeats * prod(map(len, [listed, seeds, variants or [0], *sweep.values()]))
        what = "The number of rows (data × variants × sweep × seeds × repeats)"
        check_count(what, count, 0, MAX_STUDY_ROWS)
        if clash := sweep.keys() & fixed.keys():
            raise ValueError(f"{min(clash)} is under both model and sweep. Keep one.")
    axes = [_variants(origin, variants, sweep, folder)] if variants else []
    axes += [_axis(f"{origin}, sweep.{key}", key, values, folder) for key, values in sweep.items()]
    base = {"backend": make_argument("backend", arguments.DEFAULTS["backend"])} | fixed
    cells = [
        _cell(origin, place, data, base, choices)
        for place, data in _data(origin, listed, folder)
        for choices in product(*axes)
    ]
    rows = tuple(Row(*each) for each in product(cells, seeds, range(repeats)))
    return Study(origin, rows, entries.get("max_qpu_seconds"))


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{place}: {error}") from None


def _check_top(entries: Any) -> None:
    if not isinstance(entries, dict):
        raise ValueError("It must be keys and values, starting with a line like 'data: moons'.")
    for key in entries:
        if key not in KEYS and key in arguments.KEYS:
            raise ValueError(f"The key {key!r} belongs under 'model' or 'sweep'.")
        check_choice("key", key, KEYS)
    if entries.get("data") is None:
        raise ValueError("The key 'data' is missing. Add a line like 'data: moons'.")
    if entries.get("max_qpu_seconds") is not None:
        check_amount("max_qpu_seconds", entries["max_qpu_seconds"])


def _mapping(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping | None):
        raise ValueError(f"It must hold indented 'key: value' lines, got a {type(value).__name__}.")
    return dict(value or {})


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple | range | np.ndarray) else [value]


def _check_distinct(keys: list[Any], labels: list[Any], advice: str = "") -> None:
    if not keys:
        raise ValueError("The list is empty.")
    seen = set()
    for key, label in zip(keys, labels, strict=True):
        if key in seen:
            raise ValueError(f"{label!r} is listed twice.{advice}")
        seen.add(key)


def _seeds(value: Any) -> tuple[int, ...]:
    if isinstance(value, Integral) or _listed(value) is not value:
        return tuple(range(check_count("The number of seeds", value, most=MAX_STUDY_ROWS)))
    check_count("The number of seeds", len(value), most=MAX_STUDY_ROWS)
    seeds = [check_count("A seed", seed, 0, 2**63 - 1) for seed in value]
    _check_distinct(seeds, seeds)
    return tuple(seeds)


def _arguments(place: str, entries: Any, folder: Path) -> dict[str, Argument]:
    with _at(place):
        return {
            key: make_argument(check_key(key), v, folder) for key, v in _mapping(entries).items()
        }


def _axis(place: str, key: str, values: Any, folder: Path) -> list[Choice]:
    with _at(place):
        made = arguments.told_apart([make_argument(key, value, folder) for value in values])
        labels = [each.label for each in made]
        _check_distinct(labels, labels)
    return [Choice(f"{place}: {a.label!r}", key, a.label, {key: a}) for a in made]


def _variants(
    origin: str, variants: dict[Any, Any], sweep: dict[str, Any], folder: Path
) -> list[Choice]:
    choices = []
    for name, entries in variants.items():
        place = f"{origin}, variants.{name}"
        choices.append(Choice(place, "variant", str(name), _arguments(place, entries, folder)))
        if clash := sweep.keys() & choices[-1].arguments.keys():
            raise ValueError(f"{place}: {min(clash)} is also under sweep. Keep one.")
    with _at(f"{origin}, variants"):
        names = [choice.label for choice in choices]
        _check_distinct(names, names)
    return choices


def _data(origin: str, entries: Any, folder: Path) -> list[tuple[str, Data]]:
    found = []
    for number, entry in enumerate(entries, 1):
        place = f"{origin}, data" + f" (entry {number})" * (len(entries) > 1)
        with _at(place):
            data = load_data(entry, folder, alone=len(entries) == 1)
        found.append((place, data))
        for note in data.notes:
            notify(f"{data.label}: {note}")
    with _at(f"{origin}, data"):
        labels = [data.label for _, data in found]
        _check_distinct(labels, labels, " Give each a label.")
    return found


def _cell(
    origin: str, place: str, data: Data, base: dict[str, Argument], choices: tuple[Choice, ...]
) -> Cell:
    given = base | {key: value for choice in choices for key, value in choice.arguments.items()}
    with _at(origin):
        if data.kind == "recorded":
            arguments.check_for_recorded(given)
        given = arguments.apply_profile_keys(given)
    fit = {key: value for key, value in given.items() if key not in arguments.TEST_KEYS}
    test = {key: fit[key] for key in fit if key in ("backend", "shots", "max_qpu_seconds")}
    test |= {own: given[key] for key, own in arguments.TEST_KEYS.items() if key in given}
    cell = Cell(
        data,
        (place, *(choice.place for choice in choices)),
        {"data": data.label} | {choice.column: choice.label for choice in choices},
        fit,
        test,
        digest([data.digest, _content(fit)]),
        digest(_content(test)),
    )
    if cell.billed and "max_qpu_seconds" in _content(fit):
        raise ValueError(
            f"{origin}: On IBM, max_qpu_seconds is one cap for all tasks. Put it at the top level, "
            "and limit each fit with max_shots."
        )
    return cell


def _content(given: dict[str, Argument]) -> dict[str, Any]:
    """Without the defaults: spelling one out, or a release that adds one, repeats no task."""
    defaults = arguments.DEFAULTS
    return {
        key: each.content
        for key, each in given.items()
        if each.content != defaults[key] or type(each.content) is not type(defaults[key])
    }
