"""Model files: versioned JSON with a checksum. Nothing in one is executed or selects hardware."""

import json
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError
from qiskit.circuit import QuantumCircuit
from qiskit.exceptions import QiskitError

from qiskit_learnobs.circuits.serialization import circuit_from_record, circuit_to_record
from qiskit_learnobs.files import PathLike, read_json, write_atomically
from qiskit_learnobs.limits import MAX_MODEL_BYTES
from qiskit_learnobs.observables import Observables
from qiskit_learnobs.version import __version__

FORMAT, VERSION = "qiskit-learnobs model", 2
Document = dict[str, Any]

_KINDS: dict[str, type[Saved]] = {}


class Record(BaseModel):
    """The base of what an estimator stores, which is checked as it is read."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Saved:
    """An estimator that has a model file. `load` finds its class by its ``_kind``."""

    _kind: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_kind" in vars(cls):
            _KINDS[cls._kind] = cls

    def save(self, path: PathLike) -> None:
        """Write the fitted model as JSON, whole or not at all. `load` reads it."""
        write_document(path, self.to_dict())

    def to_dict(self) -> Document:
        """The content of the model's file, as JSON values. `from_dict` reads it."""
        head = {"format": FORMAT, "version": VERSION, "written_by": __version__, "kind": self._kind}
        table = {"table": self.table_} if hasattr(self, "table_") else {}
        return json.loads(json.dumps(head | self._to_record() | table, default=_plain))

    def _to_record(self) -> Document:
        raise NotImplementedError

    @classmethod
    def _from_record(cls, record: Document) -> Self:
        raise NotImplementedError


def load(path: PathLike, **params: Any) -> Any:
    """The estimator in a model file, with any ``params`` set as by ``set_params``.

    A `QNNClassifier` or `QNNRegressor` runs on the exact built-in simulator until you set
    ``backend`` or ``shots``. Its ``trained_with_`` says where it was trained.
    """
    return _restore(read_document(path), str(path)).set_params(**params)


def from_dict(document: Document, **params: Any) -> Any:
    """Like `load`, from what an estimator's ``to_dict`` gave, or from a model file's JSON."""
    _check_head(document, "The dict")
    return _restore(document, "The dict").set_params(**params)


def write_document(path: PathLike, document: Document) -> None:
    text = json.dumps(document | {"sha256": _checksum(document)}, allow_nan=False) + "\n"
    if len(text) > MAX_MODEL_BYTES:
        raise ValueError(f"The model is larger than the limit of {MAX_MODEL_BYTES // 2**20} MiB.")
    write_atomically(path, text)


def read_document(path: PathLike) -> Document:
    document = read_json(path, MAX_MODEL_BYTES)
    _check_head(document, str(Path(path)))
    if document.pop("sha256", None) != _checksum(document):
        raise ValueError(f"{path} was edited or damaged after it was saved: its checksum differs.")
    return document


def plain_arguments(arguments: Mapping[str, Any]) -> Document:
    """An estimator's arguments as JSON values. A random generator is left out."""

    def plain(value: Any) -> Any:
        if isinstance(value, QuantumCircuit):
            return {"circuit": circuit_to_record(value)}
        if isinstance(value, Observables):
            return {"family": value.to_record()}
        if isinstance(value, Mapping):  # JSON would turn its keys into text
            return {"pairs": list(value.items())}
        return None if isinstance(value, np.random.RandomState | np.random.Generator) else value

    return {name: plain(value) for name, value in arguments.items()}


def restored_arguments(record: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `plain_arguments`."""

    def restored(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "circuit" in value:
            return circuit_from_record(value["circuit"])
        return (
            dict(value["pairs"]) if "pairs" in value else Observables.from_record(value["family"])
        )

    return {name: restored(value) for name, value in record.items()}


def _check_head(document: Any, source: str) -> None:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{source} is not a qiskit-learnobs model file.")
    if (version := document.get("version")) not in range(1, VERSION + 1):
        raise ValueError(
            f"{source} has format version {version!r}, and this release reads up to {VERSION}. "
            "If a newer release wrote it, upgrade qiskit-learnobs."
        )


def _restore(document: Document, source: str) -> Any:
    try:
        estimator: Any = _KINDS[document["kind"]]._from_record(document)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        QiskitError,
    ) as error:
        cause = f"{type(error).__name__}: {error}"
    else:
        if "table" in document:
            estimator.table_ = document["table"]
        return estimator
    raise ValueError(f"{source} is not a valid model: {cause}")


def _plain(value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype.kind not in "biufU" and not (array.dtype.kind == "O" and array.ndim):
        raise ValueError(
            f"Only numbers and text can be saved in a model, got {type(value).__name__}."
        )
    return array.tolist()


def _checksum(document: Document) -> str:
    content = {name: value for name, value in document.items() if name != "sha256"}
    return sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
