"""The store: one folder, in which a batch's name leads to its job, its bill and its result.

``jobs/`` has three files for each job: its `Record`, its requests, and its answers. ``calls/`` has
what an unfinished call had decided. Each record names its *holder*, the process or `one_run` block
that asked for it, and ``holders/`` tells whether that is alive, has ended, or has died.
"""

import io
import json
import os
import sys
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock, Timeout
from platformdirs import user_data_path
from pydantic import BaseModel, ConfigDict, Field

from qiskit_learnobs.backends.base import PauliPub, PauliPubResult
from qiskit_learnobs.backends.budget import Budget
from qiskit_learnobs.errors import LearnobsError
from qiskit_learnobs.files import PathLike, read_json, write_atomically
from qiskit_learnobs.limits import MAX_RECORD_BYTES
from qiskit_learnobs.measurement.measurements import Job
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.observables import Paulis
from qiskit_learnobs.progress import notify

FORMAT = 2
_FILE_KEYS = {"values": "table", "shots": "samples"}  # the fields of a result, as files name them
_DAMAGED = (ValueError, KeyError, OSError, EOFError, BadZipFile)


def new_id() -> str:
    return uuid4().hex[:24]


def now() -> datetime:
    return datetime.now(UTC)


def digest(*parts: Any) -> str:
    """A short, stable name for some JSON values."""
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


class Stored(BaseModel):
    """A JSON file of the store.

    Attributes:
        name: What it is looked up by; several files may share one.
        holder: Who asked for it. None once its call was interrupted, so that anybody may go on.
    """

    model_config = ConfigDict(ser_json_inf_nan="constants")

    id: str = Field(default_factory=new_id, pattern=r"^\w+$")
    name: str = Field(pattern=r"^\w+$")
    created: datetime = Field(default_factory=now)
    holder: str | None = Field(default=None, pattern=r"^\w+$")


class Ended(BaseModel):
    """A submission that has ended. Until IBM gives its ``seconds``, it counts at its ``limit``."""

    status: Literal["DONE", "ERROR", "CANCELLED"]
    seconds: float | None
    limit: int = 0


class Record(Stored):
    """One job. IBM knows all its submissions by the tag ``learnobs-<id>``.

    Attributes:
        marks: A few weighted sums of its angles, which recognise them in spite of rounding.
        seed: The ``random_state`` of the call that asked for it.
        ticket: The id of the first of the jobs that a large batch was split into.
        reading: How to turn its answers into `Measurements`.
        tiles: The chip's qubits under each copy, if all its programs share them.
        remote: What the device needs to find and decode it in another process.
        finished: When its answers were stored.
        limit: The time limit of a submission that may be pending, which counts until it ends.
        session: The key of the `Stint` that it was sent in.
        sent: IBM's ids of all the submissions that were seen.
        dropped: Those that we cancelled, or whose cancelling has been reported.
        ran_out: The longest that it ran without finishing.
    """

    marks: list[float] = []
    seed: int | None = None
    ticket: str = ""
    reading: dict[str, Any] = {}
    device: str
    billed: bool
    tiles: list[tuple[int, ...]] = []
    calibration: datetime | None = None
    versions: dict[str, str] = {}
    shots: int | None
    estimate: Usage
    remote: dict[str, Any] = {}
    finished: datetime | None = None
    removed: bool = False
    limit: int = 0
    session: str | None = None
    sent: list[str] = []
    ended: dict[str, Ended] = {}
    dropped: list[str] = []
    ran_out: float = 0.0

    def having(self, status: str) -> list[str]:
        return [name for name, end in self.ended.items() if end.status == status]

    @property
    def usage(self) -> Usage:
        """Its cost so far. The estimate stands in for a bill that IBM has not given yet."""
        estimate = self.estimate
        if not self.billed:
            return estimate if self.finished else Usage()
        total = Usage()
        for end in self.ended.values():
            if end.status != "CANCELLED" or end.seconds:
                seconds = estimate.qpu_seconds if end.seconds is None else end.seconds
                total += Usage(1, estimate.circuits, estimate.shots, seconds)
        return total

    @property
    def unsettled(self) -> float:
        """The most seconds that may still be added to `usage`."""
        estimate = self.estimate.qpu_seconds
        late = [end for end in self.ended.values() if end.seconds is None]
        return self.limit + sum(
            max(end.limit - estimate * (end.status != "CANCELLED"), 0) for end in late
        )

    @property
    def overrun(self) -> float:
        """The ratio of its bill to its estimate; 0 until there is one."""
        bills = [self.ended[name].seconds or 0.0 for name in self.having("DONE")]
        return max(bills) / self.estimate.qpu_seconds if bills else 0.0

    @property
    def tag(self) -> str:
        return self.remote.get("tag", f"learnobs-{self.id}")

    @property
    def started(self) -> bool:
        """Whether anything may have been sent for it."""
        return bool(self.limit or self.sent or self.finished)

    @property
    def job(self) -> Job:
        known = (
            self.started
            and not self.limit
            and all(e.seconds is not None for e in self.ended.values())
        )
        return Job(
            id=(self.having("DONE") or self.sent[-1:] or [self.id])[0],
            device=self.device,
            qubits=tuple(self.tiles),
            qpu_seconds=self.usage.qpu_seconds if known else None,
            submitted=self.created,
            finished=self.finished,
            calibration=self.calibration,
            versions=self.versions,
        )


class Stint(BaseModel):
    """A call's time in one session or batch.

    Attributes:
        before: What its clock showed when the call joined it.
        jobs: The seconds that its jobs have billed, by id.
        settled: Whether its bill is final.
    """

    id: str
    mode: str
    ours: bool
    before: float = 0.0
    elapsed: float = 0.0
    jobs: dict[str, float] = {}
    settled: bool = False

    @property
    def usage(self) -> Usage:
        return Usage(qpu_seconds=max(self.elapsed - self.before - sum(self.jobs.values()), 0.0))


class Call(Stored):
    """A fit or a prediction, as it stood at its latest job.

    Attributes:
        decisions: What it had settled by chance or by its bills, such as its seed and its shots.
        lent: Whether its seed has gone to a call of another name.
        jobs: For the id of each job's record, whether a submission may be pending.
        stints: Its time in each session, under the id that it is billed by.
    """

    decisions: dict[str, Any] = {}
    lent: bool = False
    jobs: dict[str, bool] = {}
    stints: dict[str, Stint] = {}


_FOLDERS = {Record: "jobs", Call: "calls"}


class Store:
    """The store in ``folder``, or else in LEARNOBS_STORE, or else in the user's data folder."""

    def __init__(self, folder: PathLike | None = None) -> None:
        if folder is not None and (not isinstance(folder, str | os.PathLike) or folder == ""):
            raise ValueError(f"checkpoint must be the path of a folder, got {folder!r}.")
        self.is_default = folder is None
        default = os.environ.get("LEARNOBS_STORE") or user_data_path("qiskit-learnobs", False)
        self.folder = Path(folder or default).expanduser().resolve()
        if folder is not None and self.folder.is_file():
            raise ValueError(f"checkpoint must be a folder, but {folder} is a file.")

    def find[Kind: Stored](
        self,
        kind: type[Kind],
        name: str | Sequence[str] = "*",
        id: str = "*",
        but: Container[str] = (),
    ) -> list[Kind]:
        """The records or calls with this id or name, or any of these names, the oldest first."""
        pattern = name if isinstance(name, str) else "*"
        paths = (self.folder / _FOLDERS[kind]).glob(f"{pattern}-{id}.json")
        if not isinstance(name, str):
            prefixes = tuple(name)
            paths = (path for path in paths if path.name.startswith(prefixes))
        found = (self._load(kind, path) for path in paths if path.stem.partition("-")[2] not in but)
        return sorted(filter(None, found), key=lambda item: item.created)

    def write(self, item: Stored) -> None:
        path, text = self.path(item), _text(item)
        with suppress(OSError, ValueError):
            if path.read_text() == text:  # a queued job is polled often
                return
        self._write(path, text)

    def write_requests(self, record: Record, requests: Sequence[PauliPub]) -> None:
        """Keep what a job asks for, with a copy of its record in case that gets damaged."""
        arrays = _numbered(request._replace(paulis=request.paulis.codes) for request in requests)  # type: ignore[arg-type]
        self._write(self.path(record, ".requests.npz"), _zipped(arrays, record=_text(record)))

    def requests(self, record: Record) -> list[PauliPub]:
        path = self.path(record, ".requests.npz")
        try:
            requests = _unzipped(path, PauliPub)
        except _DAMAGED:
            raise LearnobsError(f"{path} is missing or damaged.") from None
        return [request._replace(paulis=Paulis(request.paulis)) for request in requests]

    def write_answers(self, record: Record, answers: Sequence[PauliPubResult]) -> None:
        self._write(self.path(record, ".answers.npz"), _zipped(_numbered(answers)))

    def answers(self, record: Record) -> list[PauliPubResult] | None:
        """What the job measured, if that is here and whole."""
        if not (path := self.path(record, ".answers.npz")).exists():
            return None
        try:
            answers = _unzipped(path, PauliPubResult)
        except _DAMAGED:
            notify(f"{path} is damaged, so its result is fetched again.")
            return None
        return [each._replace(shots=each.shots and int(each.shots)) for each in answers]

    def delete(self, item: Stored, keep_record: bool = False) -> None:
        for suffix in (".json", ".requests.npz", ".answers.npz")[keep_record:]:
            self.path(item, suffix).unlink(missing_ok=True)

    def path(self, item: Stored, suffix: str = ".json") -> Path:
        return self.folder / _FOLDERS[type(item)] / f"{item.name}-{item.id}{suffix}"

    def lock(self, name: str = "store") -> FileLock:
        return FileLock(self._ready("locks") / name, thread_local=False)

    def hold(self, item: Stored) -> None:
        """Make the `one_run` block that we are in, or else this process, the holder of ``item``."""
        holder = _holder()
        if self.folder not in holder.locks:
            lock = FileLock(self._ready("holders") / f"{holder.id}.lock", thread_local=False)
            lock.acquire()
            self._write(self.folder / "holders" / holder.id, "")
            holder.locks[self.folder] = lock
        item.holder = holder.id
        self.write(item)

    def finish(self, call: Call) -> None:
        """Keep a call that has ended for as long as its holder may still die."""
        if call.holder is not None:
            _holder().finished_calls.append(self.path(call))

    def is_abandoned(self, item: Stored) -> bool:
        """Whether its call was interrupted, or its holder has died."""
        if item.holder is None:
            return True
        marker = self.folder / "holders" / item.holder
        if not marker.exists():
            return False
        try:
            with FileLock(marker.with_suffix(".lock"), timeout=0):
                return marker.exists()  # it may have ended just now
        except Timeout:
            return False

    def has_ended(self, item: Stored) -> bool:
        """Whether its holder has ended normally."""
        return item.holder is not None and not (self.folder / "holders" / item.holder).exists()

    def _ready(self, part: str) -> Path:
        with self._writing():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder := self.folder / part).mkdir(mode=0o700, exist_ok=True)
            if not os.access(folder, os.W_OK):
                raise PermissionError(f"no permission to write in {folder}")
        return folder

    def _write(self, path: Path, content: str | bytes) -> None:
        self._ready(path.parent.name)
        with self._writing():
            write_atomically(path, content)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LearnobsError(
                f"The store {self.folder} cannot be written ({error}), so no job is sent whose "
                "result could not be kept. Name another folder in LEARNOBS_STORE or checkpoint."
            ) from None

    def _load[Kind: Stored](self, kind: type[Kind], path: Path) -> Kind | None:
        try:
            return _parsed(kind, read_json(path, MAX_RECORD_BYTES), path)
        except FileNotFoundError:
            return None
        except _DAMAGED:
            pass
        # Its first state is enough: IBM knows the rest by the tag.
        with suppress(*_DAMAGED), np.load(path.with_suffix(".requests.npz")) as arrays:
            item = _parsed(kind, json.loads(str(arrays["record"])), path)
            notify(f"{path} was damaged, and has been restored.")
            self.write(item := item.model_copy(update={"holder": None}))
            return item
        notify(f"{path} is damaged, and is ignored. The rest of the store still holds.")
        return None


@dataclass(eq=False)
class Booking:
    """A job in progress. Each change of its ``record`` goes to the store and the budget at once.

    Attributes:
        budget, call: Those that it is part of; None when it is only being collected.
        wait: Whether to wait for its result, or raise `Queued` while it has none.
    """

    store: Store
    record: Record
    requests: Sequence[PauliPub]
    budget: Budget | None = None
    call: Call | None = None
    wait: bool = True

    def save(self) -> None:
        store, record, call = self.store, self.record, self.call
        is_new = not store.path(record).exists()
        if is_new and not record.started:
            return
        if self.requests and not store.path(record, ".requests.npz").exists():
            store.write_requests(record, self.requests)
        if is_new:
            store.hold(record)
        store.write(record)
        if call is not None and call.jobs.get(record.id) != bool(record.limit):
            call.jobs[record.id] = bool(record.limit)
            store.hold(call)
        earlier = [each for each in _payers.pop(record.id, []) if each is not self.budget]
        for budget in earlier:
            budget.bill(record.id, record.usage, record.unsettled, counted=False)
        if self.budget is not None:
            self.budget.bill(record.id, record.usage, record.unsettled)
        if record.unsettled:
            _payers[record.id] = [*earlier, *filter(None, [self.budget])]

    def reload(self) -> None:
        """Catch up with what other calls and processes have stored about it."""
        for stored in self.store.find(Record, self.record.name, self.record.id):
            vars(self.record).update(vars(stored))

    def finish(self, answers: Sequence[PauliPubResult]) -> None:
        self.store.write_answers(self.record, answers)
        self.record.finished = self.record.finished or now()
        self.save()


_payers: dict[str, list[Budget]] = {}  # that still count a job at its time limit


class Queued(Exception):
    """A job that is not waited for has no result yet."""


def _text(item: Stored) -> str:
    document = {"format": FORMAT, **item.model_dump(mode="json")}
    return json.dumps({**document, "checksum": digest(document)})


def checked(document: Any, path: Path, newest: int = FORMAT) -> dict[str, Any]:
    """A stored ``document`` without its checksum, if it is whole and not of a newer format."""
    if not isinstance(document, dict):
        raise ValueError(f"{path} is not a record.")
    if isinstance(version := document.get("format"), int) and version > newest:
        raise LearnobsError(
            f"{path} has format {version}, and this release reads up to {newest}. Upgrade "
            "qiskit-learnobs to use it."
        )
    if document.pop("checksum", None) != digest(document):
        raise ValueError(f"{path} was changed or is damaged.")
    return document


def _parsed[Kind: Stored](kind: type[Kind], document: Any, path: Path) -> Kind:
    return kind.model_validate(checked(document, path))


def _numbered(items: Any) -> dict[str, Any]:
    return {
        f"{index}.{_FILE_KEYS.get(part, part)}": value
        for index, item in enumerate(items)
        for part, value in item._asdict().items()
        if value is not None
    }


def _zipped(arrays: dict[str, Any], **more: Any) -> bytes:
    np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **arrays, **more)
    return buffer.getvalue()


def _unzipped(path: Path, kind: Any) -> list[Any]:
    items: dict[str, dict[str, Any]] = {}
    fields = {_FILE_KEYS.get(name, name): name for name in kind._fields}
    with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        for key in arrays:
            index, _, part = key.partition(".")
            if part:
                items.setdefault(index, dict.fromkeys(kind._fields))[fields[part]] = arrays[key]
    return [kind(**item) for item in items.values()]


class _Holder:
    """A process or a `one_run` block. In each store it keeps a marker, and a lock while alive."""

    def __init__(self) -> None:
        self.id = new_id()
        self.locks: dict[Path, FileLock] = {}
        self.finished_calls: list[Path] = []

    def end(self, normally: bool) -> None:
        markers = [folder / "holders" / self.id for folder in self.locks]
        for path in (*markers, *self.finished_calls) if normally else ():
            with suppress(OSError):
                path.unlink()
        for lock in self.locks.values():
            lock.release()
            with suppress(OSError):
                Path(lock.lock_file).unlink()


_block: ContextVar[_Holder | None] = ContextVar("block", default=None)
_processes: dict[int, _Holder] = {}  # by process id, since a fork is a holder of its own


def _holder() -> _Holder:
    if known := _block.get() or _processes.get(os.getpid()):
        return known
    holder = _processes.setdefault(os.getpid(), _Holder())
    # Unlike atexit, this also runs at the end of a multiprocessing child.
    Finalize(None, lambda: holder.end(normally=not _is_crashing()), exitpriority=0)
    return holder


def _is_crashing() -> bool:
    """Whether an uncaught exception ends this process. At a prompt, none does."""
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    return error is not None and not isinstance(error, SystemExit)


@contextmanager
def one_run() -> Iterator[None]:
    """Treat this block as a process of its own, for what a rerun gets back.

    If it ends in an exception, even one that is caught, a rerun gets the results of all its calls
    back in order. If it ends normally they count as received, whatever becomes of the process.
    """
    if _block.get() is not None:
        yield
        return
    holder, normally = _Holder(), False
    token = _block.set(holder)
    try:
        yield
        normally = True
    finally:
        _block.reset(token)
        holder.end(normally)
