"""Backends by name: the shipped backends.yaml, and the user's own on top of it."""

import os
import re
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from qiskit_learnobs.errors import check_amount, check_choice, check_count, unknown
from qiskit_learnobs.limits import MAX_QUBITS, MAX_SHOTS
from qiskit_learnobs.yaml_files import read_yaml

_COMMON = ("kind", "description", "shots")
_DEVICE = ("device", "tiling", "optimization_level", "initial_layout")
_RUNTIME = ("mode", "instance", "account", "resilience_level", "dynamical_decoupling", "twirling")
_NOISE = ("noise_scale", "gate_error", "readout_error")
KEYS = {
    "statevector": (*_COMMON, *_DEVICE, *_NOISE),
    "aer": (*_COMMON, *_DEVICE, *_NOISE),
    "ibm": (*_COMMON, *_DEVICE, *_RUNTIME, "tags"),
}
_SECRET_KEY = re.compile(r"token|api.?key|password|secret|credential", re.IGNORECASE)
# IBM Cloud API keys are 44 characters of mixed case; the older tokens were 128 hex digits.
_SECRET_VALUE = re.compile(r"(?<![\w-])(?=[\w-]*[a-z])(?=[\w-]*[A-Z])[\w-]{40}|[0-9a-f]{64}")
_USE_ACCOUNT = (
    "Profiles never hold one. Remove it, and save your account once with "
    "QiskitRuntimeService.save_account(token=...)."
)


@dataclass(frozen=True)
class Profile:
    """A description of a backend, which opens nothing. It can be passed as ``backend=``.

    Attributes:
        kind: "statevector" (built in), "aer" or "ibm".
        shots: Samples per circuit when the caller names none; None for exact values.
        device: A fake device for a simulator to model, or an IBM device (None: the cheapest, and
            among those the least busy).
        tiling: Whether copies of a narrow circuit run side by side.
        initial_layout: The device's qubit for each of the circuit's; then there is one copy.
        noise_scale: Multiplies all the fake device's error rates.
        gate_error: Without a device, the depolarising probability after every gate but ``rz``.
        readout_error: Without a device, the probability that a measured bit flips.
        mode: "job", "batch" or "session".
        account: The name of an account saved with ``QiskitRuntimeService.save_account``.
        dynamical_decoupling: On or off, or a sequence: "XX", "XpXm" or "XY4".
        twirling: Of gates and measurements; None leaves it to the resilience level.
    """

    name: str
    kind: str
    description: str = ""
    shots: int | None = None
    device: str | None = None
    tiling: bool = True
    optimization_level: int = 2
    initial_layout: tuple[int, ...] | None = None
    noise_scale: float = 1.0
    gate_error: float = 0.0
    readout_error: float = 0.0
    mode: str = "job"
    instance: str | None = None
    account: str | None = None
    resilience_level: int = 0
    dynamical_decoupling: bool | str = False
    twirling: bool | None = None
    tags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _refuse_secrets(list(vars(self).values()))
        check_choice("kind", self.kind, KEYS)
        for key in ("name", "description", "device", "instance", "account"):
            self._require(key, str, "text")
        for key in ("tiling", "twirling"):
            self._require(key, bool, "true or false")
        for key in ("initial_layout", "tags"):
            self._require(key, (list, tuple), "a list in square brackets")
            if getattr(self, key) is not None:
                object.__setattr__(self, key, tuple(getattr(self, key)))
        if self.shots is not None:
            check_count("shots", self.shots, most=MAX_SHOTS)
        check_count("optimization_level", self.optimization_level, 0, 3)
        check_count("resilience_level", self.resilience_level, 0, 2)
        check_choice("mode", self.mode, ("job", "batch", "session"))
        if not isinstance(self.dynamical_decoupling, bool):
            check_choice("dynamical_decoupling", self.dynamical_decoupling, ("XX", "XpXm", "XY4"))
        layout = self.initial_layout or ()
        if len({check_count("initial_layout", q, 0, MAX_QUBITS) for q in layout}) < len(layout):
            raise ValueError(f"initial_layout must not repeat a qubit, got {list(layout)}.")
        if not all(isinstance(tag, str) and tag for tag in self.tags):
            raise ValueError(f"tags must be text (put numbers in quotes), got {list(self.tags)}.")
        for key, default in _DEFAULTS.items():
            if key not in ("name", *KEYS[self.kind]) and getattr(self, key) != default:
                raise ValueError(f"{key} does not apply to a profile of kind {self.kind!r}.")
        self._check_noise()

    @property
    def billed(self) -> bool:
        """Whether its jobs run on IBM hardware."""
        return self.kind == "ibm"

    @property
    def noisy(self) -> bool:
        """Whether it runs on a device, real or fake, or has gate or readout errors."""
        return self.billed or bool(self.device or self.gate_error or self.readout_error)

    @property
    def exact(self) -> bool:
        """Whether it gives exact values when the caller names no shots."""
        return not self.billed and self.shots is None

    def _check_noise(self) -> None:
        check_amount("noise_scale", self.noise_scale)
        for key in ("gate_error", "readout_error"):
            if check_amount(key, getattr(self, key)) > 1:
                raise ValueError(f"{key} must be from 0 to 1, got {getattr(self, key)!r}.")
            if getattr(self, key) and self.device is not None:
                raise ValueError(f"{key} does not apply with a device. Use noise_scale.")
        for key in ("initial_layout", "noise_scale"):
            if not self.billed and self.device is None and getattr(self, key) != _DEFAULTS[key]:
                raise ValueError(f"{key} needs a device, such as fake_manila.")

    def _require(self, key: str, types: type | tuple[type, ...], wording: str) -> None:
        value = getattr(self, key)
        if not isinstance(value, types) and not (value is None and _DEFAULTS[key] is None):
            raise ValueError(f"{key} must be {wording}, got {value!r}.")


_DEFAULTS = {field.name: field.default for field in fields(Profile)}


def load_profiles() -> dict[str, Profile]:
    """Every profile by name: the shipped ones, then the user's additions and changes."""
    path = user_file()
    return dict(_shipped()) if path is None else _read(path, _shipped())


def get_profile(name: str) -> Profile:
    """The profile called ``name``."""
    profiles = load_profiles()
    if name not in profiles:
        if _SECRET_VALUE.search(name):
            raise ValueError(f"backend must be a profile's name, but got a token. {_USE_ACCOUNT}")
        raise unknown("backend", name, profiles)
    return profiles[name]


def make_profile(name: str, keys: dict[str, Any]) -> Profile:
    """The profile that ``keys`` would give under ``name`` in the user's backends.yaml."""
    _refuse_secrets({name: keys})
    return _build(name, keys, load_profiles())


def user_file() -> Path | None:
    """The file named by LEARNOBS_BACKENDS, or else ./backends.yaml if there is one."""
    if named := os.environ.get("LEARNOBS_BACKENDS"):
        path = Path(named).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"LEARNOBS_BACKENDS names {named}, which is not a file.")
        return path
    path = Path("backends.yaml")
    return path if path.is_file() and not path.samefile(_shipped_file()) else None


@cache
def _shipped_file() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "backends.yaml"
    return in_wheel if in_wheel.is_file() else package.parents[1] / "backends.yaml"


@cache
def _shipped() -> dict[str, Profile]:
    return _read(_shipped_file(), {})


def _read(path: Path, known: dict[str, Profile]) -> dict[str, Profile]:
    entries, profiles, place = read_yaml(path), dict(known), str(path)
    try:
        _refuse_secrets(entries)
        if not isinstance(entries, dict | None):
            raise ValueError("it must map each profile's name to its keys.")
        for name, entry in (entries or {}).items():
            place = f"{path}, profile {name!r}"
            profiles[name] = _build(name, entry, profiles)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    return profiles


def _build(name: str, entry: Any, known: dict[str, Profile]) -> Profile:
    if not isinstance(entry, dict):
        raise ValueError("it must be followed by indented keys, such as 'kind: aer'.")
    for key in entry:
        check_choice("key", key, (*list(_DEFAULTS)[1:], "extends"))
    keys = {key: value for key, value in entry.items() if key != "extends"}
    if "extends" in entry:
        profile = replace(
            known[check_choice("profile", entry["extends"], known)], name=name, **keys
        )
    elif name in known:
        profile = replace(known[name], **keys)
    elif "kind" in keys:
        profile = Profile(name, **keys)
    else:
        missing = "A new profile needs 'kind' or 'extends'."
        raise ValueError(
            f"{missing} If it is meant to change one: {unknown('profile', name, known)}"
        )
    # Otherwise a stray file could turn the default simulator into paid hardware.
    if name in known and profile.kind != known[name].kind:
        raise ValueError(f"its kind must stay {known[name].kind!r}. Give yours another name.")
    return profile


def _refuse_secrets(value: Any) -> None:
    if isinstance(value, dict):
        if any(_SECRET_KEY.search(str(key)) for key in value):
            raise ValueError(f"it has a key for a token or password. {_USE_ACCOUNT}")
        value = list(value.items())
    if isinstance(value, list | tuple | set):
        for item in value:
            _refuse_secrets(item)
    elif _SECRET_VALUE.search(str(value)):
        raise ValueError(f"it holds a value that looks like a token. {_USE_ACCOUNT}")
