"""What holds for a whole experiment: one backend, one cap, and a folder of its own."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from hashlib import sha256
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from qiskit_learnobs import BudgetError, LearnobsError, Usage, shared_cap
from qiskit_learnobs.backends import WORST_BILL, Profile, allowance_left, describe, get_profile
from qiskit_learnobs.errors import check_amount, check_count
from qiskit_learnobs.files import PathLike, read_json, write_atomically
from qiskit_learnobs.limits import MAX_SHOTS

FORMAT = 1
MANIFEST = "run.json"
OUTPUTS = (
    "trials",
    "study",
    "trials.csv",
    "summary.csv",
    "gains.csv",
    "model.npz",
    "figure*.p[nd][gf]",
)
DEFAULT_PARENT = "learnobs-results"
CAPPED_SHOTS = 1_024  # under a cap, even an exact simulator samples

Settings = Mapping[str, Any]


class Manifest(BaseModel):
    """A folder's run.json: the settings that all its results share."""

    format: int = FORMAT
    settings: dict[str, Any]


def backend_settings(backend: Any, shots: int | None, max_qpu_seconds: float | None) -> Settings:
    """The ``backend`` and ``shots`` that must stay the same for results to belong together."""
    spec = get_profile(backend) if isinstance(backend, str) else backend
    found = describe(spec)
    if shots is None:
        capped = found.billed or max_qpu_seconds is not None
        shots = found.shots or (CAPPED_SHOTS if capped else None)
    else:
        shots = check_count("shots", shots, most=MAX_SHOTS)
    # The least busy device changes by the hour, so a profile is known by its own keys.
    return {"backend": _keys(spec) if isinstance(spec, Profile) else found.name, "shots": shots}


def _keys(profile: Profile) -> str:
    plain = vars(Profile(profile.name, profile.kind))
    unrelated = ("description", "shots", "instance", "account", "tags")
    keys = [f"{k}={v}" for k, v in vars(profile).items() if v != plain[k] and k not in unrelated]
    return ", ".join([profile.name, profile.kind, *keys])


@contextmanager
def one_cap(
    backend: Any, max_qpu_seconds: float | None, cost: Callable[[], Usage], advice: str
) -> Iterator[None]:
    """Keep a block to one cap, and raise `BudgetError` at once if its ``cost`` does not fit.

    On a simulator, the cap is on the estimated seconds. On IBM there is one by default, and a
    plan must leave room for bills above their estimates.
    """
    seconds = None if max_qpu_seconds is None else check_amount("max_qpu_seconds", max_qpu_seconds)
    with nullcontext() if seconds is None else shared_cap(seconds):
        left = allowance_left() / WORST_BILL if describe(backend).billed else seconds
        if left is not None and (needed := cost()).qpu_seconds > left:
            cap = "the default allowance" if seconds is None else f"max_qpu_seconds={seconds:g}"
            raise BudgetError(
                f"This needs {needed}, but {cap} leaves {left:,.1f} to plan with. {advice} "
                "Or set max_qpu_seconds to allow more."
            )
        yield


def fingerprint(settings: Settings) -> str:
    return sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def locate(out: PathLike | None, settings: Settings) -> Path:
    """``out``, or by default a folder named by the settings. It refuses one that holds others."""
    default = Path(DEFAULT_PARENT, f"{settings['task']}-{fingerprint(settings)[:8]}")
    folder = default if out is None else Path(out)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"The output folder {folder} is a file. Choose another with --out.")
    if (folder / MANIFEST).exists():
        _check_same(folder, settings)
    elif taken := [path for pattern in OUTPUTS for path in folder.glob(pattern)]:
        raise ValueError(f"{taken[0]} is not from this experiment. Choose another --out.")
    return folder


@contextmanager
def claim(folder: Path, settings: Settings) -> Iterator[None]:
    """Make the folder this run's own for as long as the block lasts."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise LearnobsError(f"Another run is writing to {folder}.") from None
    with lock:
        locate(folder, settings)
        manifest = Manifest(settings=dict(settings))
        write_atomically(folder / MANIFEST, manifest.model_dump_json(indent=2) + "\n")
        yield


def check_format(path: PathLike, header: Any, what: str) -> None:
    """Refuse the ``header`` of a file unless this version can read it as ``what``."""
    version = header.get("format") if isinstance(header, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is not {what}.")
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this version reads up to {FORMAT}. "
            "Upgrade qiskit-learnobs."
        )


def _check_same(folder: Path, settings: Settings) -> None:
    manifest = read_json(folder / MANIFEST, 2**20)
    check_format(folder / MANIFEST, manifest, "from this experiment. Choose another --out")
    try:
        stored = Manifest.model_validate(manifest).settings
    except ValidationError:
        raise ValueError(f"{folder / MANIFEST} is damaged. Choose another --out.") from None
    for key, wanted in json.loads(json.dumps(settings)).items():
        if stored.get(key) != wanted:
            raise ValueError(
                f"{folder} holds results for {key} = {stored.get(key)!r}, but this run has "
                f"{wanted!r}. Choose another --out, or delete the folder."
            )
