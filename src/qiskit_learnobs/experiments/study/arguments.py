"""One value of one argument: what is passed on, what names the task, and what the table shows."""

import json
from collections.abc import Sequence
from dataclasses import MISSING, fields, replace
from hashlib import sha256
from numbers import Real
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple

import joblib
import numpy as np
from qiskit.circuit import QuantumCircuit
from sklearn.metrics import get_scorer_names

from qiskit_learnobs import ObservableClassifier, Observables, QNNClassifier
from qiskit_learnobs.arrays import real_array
from qiskit_learnobs.backends import Profile, describe, get_profile, make_profile
from qiskit_learnobs.circuits import circuit_to_record
from qiskit_learnobs.errors import check_choice, check_count
from qiskit_learnobs.experiments.study import qasm
from qiskit_learnobs.limits import MAX_SHOTS, MAX_STUDY_DATA_ROWS

_NOT_ALLOWED = {
    "random_state": "list seeds at the top level instead",
    "checkpoint": "a study resumes by itself",
    "callback": "tasks run in other processes; each saved model has its history_",
    "reuse": "each seed and repeat is a new measurement",
}
# A study's own arguments, with their defaults. The estimators' predict_shots is expect_shots here.
_OWN = dict.fromkeys(("train_rows", "scoring", "expect_shots"))
DEFAULTS = QNNClassifier().get_params() | _OWN
TEST_KEYS = {"predict_shots": "shots", "predict_backend": "backend", "scoring": "scoring"}
KEYS = tuple(key for key in DEFAULTS | TEST_KEYS if key not in _NOT_ALLOWED)
BACKEND_KEYS = ("backend", "predict_backend")
_RECORDED_KEYS = (*ObservableClassifier().get_params(), "shots", *_OWN)
_NAMES = ("name", "description", "tags")  # of a profile; they change no result
_PROFILE_KEYS = [each.name for each in fields(Profile) if each.name not in (*_NAMES, "kind")]


class Argument(NamedTuple):
    """``content`` is JSON. A ``billed`` backend is IBM's; a ``live`` one is the user's object."""

    value: Any
    content: Any
    label: Any
    billed: bool = False
    live: bool = False


def digest(content: Any) -> str:
    return sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


def check_key(key: Any) -> str:
    if key in _NOT_ALLOWED:
        raise ValueError(f"{key} cannot be set in a study: {_NOT_ALLOWED[key]}.")
    owner, dot, _ = str(key).partition(".")
    if dot and owner in BACKEND_KEYS:
        return check_choice("key", key, [f"{owner}.{name}" for name in _PROFILE_KEYS])
    if key in _PROFILE_KEYS and key not in KEYS:
        raise ValueError(f"Unknown key {key!r}. Did you mean 'backend.{key}'?")
    return check_choice("key", key, KEYS)


def check_for_recorded(given: dict[str, Argument]) -> None:
    """Refuse arguments that say how to measure: recorded shots have been measured already."""
    for key, argument in given.items():
        is_default = key == "backend" and argument.label == DEFAULTS[key]
        if key not in _RECORDED_KEYS and not is_default:
            raise ValueError(
                f"{key} does not apply to recorded shots. They take: {', '.join(_RECORDED_KEYS)}."
            )


def make_argument(key: str, value: Any, folder: Path = Path()) -> Argument:
    """Check ``value`` as far as the study itself reads it. Files are looked for in ``folder``."""
    if key in BACKEND_KEYS:
        return _backend(value)
    if isinstance(value, np.generic):
        value = value.item()
    if value is not None:
        _check_own(key, value)
    if key == "circuit" and isinstance(value, str | Path) and Path(value).suffix in qasm.SUFFIXES:
        value = qasm.read_qasm(folder / Path(value).expanduser())
    if value is None or isinstance(value, str | Real):
        return Argument(value, value, value)
    if key.endswith(".initial_layout"):
        return Argument(value, None, str(value))
    if key == "circuit" and isinstance(value, QuantumCircuit):
        content = digest(circuit_to_record(value))
        unnamed = value.name.startswith("circuit-")  # Qiskit's counter differs from run to run
        return Argument(value, content, f"circuit {content[:6]}" if unnamed else value.name)
    if key == "observable" and isinstance(value, Observables):
        return Argument(value, _family(value), repr(value))
    if key in ("initial_weights", "initial_observable"):
        content = digest(real_array(key, value).tolist())
        return Argument(value, content, f"array {content[:6]}")
    if isinstance(value, list | tuple) and _names_parts(key, value):
        return Argument(value, list(map(str, value)), shorten(", ".join(map(str, value)), 40))
    if key == "class_weight" and isinstance(value, dict):
        return Argument(value, sorted(map(repr, value.items())), str(value))
    hint = " Lists belong under sweep." if isinstance(value, list) else ""
    raise ValueError(f"{key} must be a single value, got a {type(value).__name__}.{hint}")


def _names_parts(key: str, values: Sequence[Any]) -> bool:
    """Whether a list is one value: a circuit's inputs, or the labels of an observable's Paulis."""
    is_pauli = (isinstance(each, str) and set(each) <= set("IXYZ") for each in values)
    return key == "inputs" or (key == "observable" and all(is_pauli))


def told_apart(swept: list[Argument]) -> list[Argument]:
    """``swept`` with a label for each, though different circuits or observables share a name."""
    for mark in (_depth, lambda each: digest(each.content)[:6]):
        contents: dict[Any, set[str]] = {}
        for each in swept:
            contents.setdefault(each.label, set()).add(repr(each.content))
        swept = [
            each._replace(label=f"{each.label} {mark(each)}".strip())
            if isinstance(each.label, str) and len(contents[each.label]) > 1
            else each
            for each in swept
        ]
    return swept


def _family(observables: Observables) -> list[Any]:
    """Its record, less the later fields that it leaves empty, so that stored names still hold."""
    values = list(observables.to_record().values())
    return values if observables.kind in ("blocks", "chain", "fixed") else values[:5]


def _depth(argument: Argument) -> str:
    return f"(depth {argument.value.depth()})" if isinstance(argument.value, QuantumCircuit) else ""


def _check_own(key: str, value: Any) -> None:
    if key in ("predict_shots", "expect_shots"):
        check_count(key, value, most=MAX_SHOTS)
    elif key == "train_rows":
        check_count(key, value, 2, MAX_STUDY_DATA_ROWS)
    elif key == "scoring" and not isinstance(value, list):
        check_choice("scoring", value, get_scorer_names())


def apply_profile_keys(given: dict[str, Argument]) -> dict[str, Argument]:
    """``given`` with each key like ``backend.gate_error`` moved into its backend's profile."""
    plain = {key: argument for key, argument in given.items() if "." not in key}
    for owner in BACKEND_KEYS:
        prefix = f"{owner}."
        changes = {
            k.removeprefix(prefix): a.value for k, a in given.items() if k.startswith(prefix)
        }
        if changes:
            profile = plain.get(owner, plain["backend"]).value
            if not isinstance(profile, Profile):
                raise ValueError(f"{prefix}{min(changes)} needs {owner} to be a profile.")
            plain[owner] = _backend(replace(profile, **changes))
    return plain


def _backend(spec: Any) -> Argument:
    """A profile is resolved here and now, since a worker may see another backends.yaml."""
    if isinstance(spec, dict):
        shown = ", ".join(str(v) if k == "extends" else f"{k}={v}" for k, v in spec.items())
        keys = {key: value for key, value in spec.items() if key != "name"}
        spec = make_profile(spec.get("name", shown), keys)
    elif isinstance(spec, str):
        spec = get_profile(spec)
    if isinstance(spec, Profile):
        content = {
            each.name: getattr(spec, each.name)
            for each in fields(Profile)
            if each.name not in _NAMES
            and (each.default is MISSING or getattr(spec, each.name) != each.default)
        }
        return Argument(spec, content, spec.name, billed=spec.billed)
    device = describe(spec)
    noise = None if device.billed else _noise(device.backend)
    content = {"type": type(spec).__name__, "name": device.name, "shots": device.shots}
    label = device.name if noise is None else f"{device.name} {noise[:6]}"
    return Argument(spec, content | {"noise": noise}, label, device.billed, live=True)


def _noise(backend: Any) -> str | None:
    """A digest of a simulator's noise: two that share a name must not share results."""
    if backend is None:
        return None
    model, target = backend.options.get("noise_model"), backend.target
    errors = [] if model is None else model.to_dict(serializable=True)["errors"]
    described = [{key: value for key, value in error.items() if key != "id"} for error in errors]
    gates = [
        (name, qubits, properties.error, properties.duration)
        for name in sorted(target)
        for qubits, properties in target[name].items()
        if properties is not None
    ]
    relaxation = [(each.t1, each.t2) for each in target.qubit_properties or () if each]
    parts = [described, gates, relaxation]
    return digest(json.dumps(parts, default=joblib.hash)) if any(parts) else None
