"""Caps on shots and QPU seconds, and the count of what has been spent.

A call has a budget of its own. On IBM it also draws on its parents: the `shared_cap` blocks
around it or, outside any, the process. Those keep their bills in a file, which is how worker
processes come to share them.
"""

import json
import multiprocessing
import os
import shutil
import sys
import threading
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from math import ceil, floor, inf
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import psutil
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from qiskit_learnobs.errors import BudgetError, LearnobsError, check_amount
from qiskit_learnobs.files import write_atomically
from qiskit_learnobs.measurement.usage import Usage

DEFAULT_QPU_SECONDS = 120.0
# A job that meets its time limit is billed and returns nothing, so plans leave room for bills of
# this many times their estimate, and for a little more than the worst one seen.
WORST_BILL, LEAST_MARGIN = 1.5, 1.1
_ROUNDING = 1e-9
_NOTHING = Usage()
_OPEN = " unsettled"  # after a job's id, for the seconds that it may still add


class RemainingBudget(NamedTuple):
    """What a plan may fill; ``inf`` where there is no cap."""

    shots: float = inf
    qpu_seconds: float = inf

    @property
    def capped(self) -> bool:
        return self.shots < inf or self.qpu_seconds < inf

    def holds(self, plan: Usage) -> bool:
        return plan.shots <= self.shots and plan.qpu_seconds <= self.qpu_seconds + _ROUNDING


def find_max_shots(cost: Callable[[int], Usage], fits: Callable[[Usage], bool], up_to: int) -> int:
    """The most shots a circuit, at most ``up_to``, whose plan fits; 0 if none does."""
    return bisect(range(1, up_to + 1), False, key=lambda shots: not fits(cost(shots)))


class Budget:
    """What a call, a block or a process has spent, and its caps.

    A stored job is billed under its id. A second bill with that id replaces the first, so a job
    counts once however often it is read.

    Attributes:
        usage: What has been charged to it in this process.
        plan: What `require` was told of, less the jobs that have been done since.
        overrun: The greatest ratio of a bill to its estimate so far, and at least 1.
        prepaid: What the caps hold for its open session, which its own jobs may use.
    """

    def __init__(
        self,
        max_shots: int | None = None,
        max_qpu_seconds: float | None = None,
        billed: bool = False,
        *,
        name: str = "",
        file: Path | None = None,
    ) -> None:
        if max_shots is not None:
            check_amount("max_shots", max_shots)
        if max_qpu_seconds is not None:
            check_amount("max_qpu_seconds", max_qpu_seconds)
        self.max_shots, self.max_qpu_seconds, self.billed = max_shots, max_qpu_seconds, billed
        self.seconds = inf if max_qpu_seconds is None else float(max_qpu_seconds)
        self.name = name or f"max_qpu_seconds={self.seconds:g}"
        self.capped = billed or max_shots is not None or max_qpu_seconds is not None
        self.usage = self.plan = _NOTHING
        self.overrun, self.prepaid = 1.0, 0.0
        self._defers = False
        self._file = file
        self._unchecked: str | None = None
        self._charged: dict[str, Usage] = {}
        self._held: dict[str, float] = {}  # beyond what `usage` has for them
        self._drawn_on: dict[str, list[Budget]] = {}

    @property
    def parents(self) -> list[Budget]:
        """The wider budgets that bind this one, here and now."""
        if not self.billed:
            return []
        return _shared_caps() or [_process_budget(self.max_qpu_seconds)]

    @property
    def spent(self) -> float:
        """Its QPU seconds. A job whose bill is not known yet counts at its time limit."""
        with _threads:
            self._read()
            return self.usage.qpu_seconds + sum(self._held.values())

    @property
    def left(self) -> float:
        """The QPU seconds that it and its parents still allow."""
        tightest = self.tightest()
        return max(tightest.seconds - tightest.spent + self.prepaid, 0.0)

    @property
    def unsettled(self) -> dict[str, float]:
        """By job, the seconds in the tightest cap's `spent` that may yet come free."""
        with _threads:
            held = self.tightest()._held.items()
            return {job.removesuffix(_OPEN): s for job, s in held if s and job.endswith(_OPEN)}

    @property
    def margin(self) -> float:
        """How many times its price a job may turn out to cost."""
        return max(WORST_BILL / self.overrun, LEAST_MARGIN) if self.billed else 1.0

    @property
    def room(self) -> RemainingBudget:
        """What a plan may fill now: all that is left, less the margin."""
        return self._room(self.shots_left, self.left) if self.capped else RemainingBudget()

    @property
    def whole(self) -> RemainingBudget:
        """What `room` would be if nothing had been spent."""
        shots = inf if self.max_shots is None else self.max_shots
        return self._room(shots, min(each.seconds for each in (self, *self.parents)))

    def tightest(self) -> Budget:
        """The cap on seconds that leaves the least."""
        return min([self, *self.parents], key=lambda each: each.seconds - each.spent)

    def fits(self, plan: Usage) -> bool:
        """Whether ``plan`` fits in what is left, with the margin for one of its jobs."""
        need = Usage(shots=plan.shots, qpu_seconds=self._with_margin(plan))
        return RemainingBudget(self.shots_left, self.left).holds(need)

    def check(self, plan: Usage, advice: str = "") -> None:
        """Raise `BudgetError` unless ``plan`` fits now; ``advice`` says what would."""
        if not self.fits(plan):
            raise self.refusal(plan, advice)

    def refusal(self, plan: Usage, advice: str = "") -> BudgetError:
        """The error that names the cap which ``plan`` would pass."""
        cap, remedy = self.tightest(), ""
        if plan.shots > self.shots_left:
            cause = f"max_shots={self.max_shots:,.0f} leaves {self.shots_left:,.0f} shots"
        else:
            cause = f"{cap.name} leaves {self.left:,.1f}"
            if plan.qpu_seconds <= self.left:
                cause += f", and a bill above the estimate could take {self._with_margin(plan):,g}"
            if (held := sum(self.unsettled.values()) - self.prepaid) > _ROUNDING:
                cause += f". It holds {held:,.1f} more for jobs or sessions that have no bill yet"
            if cap._file is not None and cap._file.name == _PROCESS_FILE:
                remedy = _REMEDY if cap.seconds else "Set max_qpu_seconds, or use shared_cap."
        return BudgetError(
            " ".join(filter(None, [f"This needs {plan}, but {cause}.", advice, remedy]))
        )

    def require(self, plan: Usage, advice: str = "") -> None:
        """Hold all the jobs that are still to come to the caps, before the first is sent."""
        self.plan = plan
        if self._defers:
            self._unchecked = advice
        elif self.capped:
            self.check(plan, advice)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Have `require` leave its check to `before_sending`, since stored jobs cost nothing."""
        self._defers = True
        try:
            yield
        finally:
            self._defers, self._unchecked, self.plan = False, None, _NOTHING

    def before_sending(self) -> None:
        """Make the check that `require` put off, on what the store could not supply."""
        if self._unchecked is not None:
            self.check(self.plan, self._unchecked)
            self._unchecked = None

    def charge(self, spent: Usage, counted: bool = True) -> None:
        """Add to `usage` and, if ``counted``, to that of the `counting` blocks around."""
        self.usage += spent
        for counter in _counters.get() if counted else ():
            counter.usage += spent

    def bill(self, job: str, total: Usage, unsettled: float = 0.0, counted: bool = True) -> None:
        """Set a job's whole cost so far. Caps count its ``unsettled`` seconds on top."""
        with locked(self.billed):
            self.charge(total - self._charged.get(job, _NOTHING), counted)
            self._charged[job], self._held[job + _OPEN] = total, unsettled
            # A late bill belongs to the caps that the job was sent under.
            for parent in self._drawn_on.setdefault(job, self.parents):
                parent._post(job, total.qpu_seconds, unsettled)

    @property
    def shots_left(self) -> float:
        """The executions that ``max_shots`` still allows."""
        return inf if self.max_shots is None else max(self.max_shots - self.usage.shots, 0)

    def _room(self, shots: float, seconds: float) -> RemainingBudget:
        if self.billed:
            seconds = floor(floor(seconds + _ROUNDING) / self.margin + _ROUNDING)
        return RemainingBudget(shots, seconds)

    def _with_margin(self, plan: Usage) -> float:
        if not self.billed or not plan.jobs:
            return plan.qpu_seconds
        return ceil(plan.qpu_seconds * (1 + (self.margin - 1) / plan.jobs) - _ROUNDING)

    def _read(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._held.update(json.loads(self._file.read_text())["bills"])

    def _post(self, job: str, seconds: float, unsettled: float) -> None:
        assert self._file is not None
        self._read()
        self._held[job], self._held[job + _OPEN] = seconds, unsettled
        if self._file.name != _PROCESS_FILE and not self._file.exists():
            return  # its block has ended, or it could never be written
        self._write()

    def _write(self) -> None:
        assert self._file is not None
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._file, json.dumps({"seconds": self.seconds, "bills": self._held}))
        except OSError as error:
            if _in_worker():
                raise LearnobsError(f"A worker cannot share its parent's cap: {error}") from None


_PROCESS_FILE = "process.json"
_REMEDY = (
    f"A process may spend the larger of {DEFAULT_QPU_SECONDS:g} seconds and max_qpu_seconds in "
    "all; for more, use `with shared_cap(seconds):`."
)
_threads = threading.RLock()
_blocks: dict[Path, Budget] = {}  # the shared caps that were opened here, by file
_process_bills: dict[Path, dict[str, float]] = {}
_counters: ContextVar[tuple[Budget, ...]] = ContextVar("counters", default=())
_first_pid = os.getpid()


@contextmanager
def shared_cap(seconds: float, spent: float = 0.0) -> Iterator[Budget]:
    """One cap on all that is sent to IBM during the block, in place of the process's own.

    It covers threads and this machine's worker processes, and binds calls that have
    ``max_qpu_seconds`` too. ``spent`` is what to count as used already. The block's value has
    the ``spent`` and ``left`` seconds.
    """
    file = _folder_of(psutil.Process()) / f"block-{uuid4().hex}.json"
    cap = _block(check_amount("seconds", seconds), file)
    cap._held[""] = check_amount("spent", spent)
    cap._write()
    _blocks[file] = cap
    try:
        yield cap
    finally:
        with locked():
            cap._read()
            del _blocks[file]
            with suppress(OSError):
                file.unlink()
                file.parent.rmdir()


@contextmanager
def counting() -> Iterator[Budget]:
    """Add up this thread's ``usage`` on any backend. A resumed call counts in full."""
    counter = Budget()
    token = _counters.set((*_counters.get(), counter))
    try:
        yield counter
    finally:
        _counters.reset(token)


def allowance_left() -> float:
    """The QPU seconds on IBM that are left for a call without ``max_qpu_seconds``."""
    return Budget(billed=True).left


@contextmanager
def locked(across_processes: bool = True) -> Iterator[None]:
    """Keep others out, from checking that a job fits until it is billed."""
    with _threads, ExitStack() as stack:
        if across_processes:
            with suppress(OSError):  # then no worker can write a bill either
                stack.enter_context(FileLock(_caps_folder() / "lock", is_singleton=True))
        yield


@contextmanager
def awaiting(job: str) -> Iterator[None]:
    """Show other threads and processes that what this job holds of a cap will be settled."""
    path = _caps_folder() / f"{job}.lock"
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(path, timeout=1))
        yield
    with suppress(OSError):
        path.unlink()


def is_awaited(job: str) -> bool:
    """Whether a call that is alive is `awaiting` this job."""
    if (path := _caps_folder() / f"{job}.lock").exists():
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout:
            return True
    return False


def _block(seconds: float, file: Path) -> Budget:
    return Budget(None, seconds, name=f"the shared cap of {seconds:g} QPU seconds", file=file)


def _shared_caps() -> list[Budget]:
    """The open blocks of this process, and of those that started it."""
    found = dict(_blocks)
    for ancestor in psutil.Process().parents():
        for file in _folder_of(ancestor).glob("block-*.json"):
            with suppress(FileNotFoundError):
                found[file] = _block(json.loads(file.read_text())["seconds"], file)
    return list(found.values())


def _process_budget(asked: float | None) -> Budget:
    """That of this process or, in a worker, of the process that it works for."""
    owner, seconds = psutil.Process(), max(DEFAULT_QPU_SECONDS, asked or 0)
    name = f"the default allowance of {seconds:g} QPU seconds for this process"
    if seconds > DEFAULT_QPU_SECONDS:
        name = f"max_qpu_seconds={seconds:g}, for all that this process sends,"
    if _in_worker():
        starter = getattr(multiprocessing.parent_process(), "pid", _first_pid)
        parents = [parent for parent in owner.parents() if parent.pid == starter]
        if asked is None or not parents:
            seconds, name = 0.0, "the default allowance, which worker processes do not get,"
        owner = parents[0] if parents else owner
    file = _folder_of(owner) / _PROCESS_FILE
    if file not in _process_bills:
        _remove_old_folders()
    budget = Budget(None, seconds, name=name, file=file)
    budget._held = _process_bills.setdefault(file, {})
    return budget


def _in_worker() -> bool:
    dask_task = getattr(sys.modules.get("distributed.utils"), "thread_state", None)
    return (
        os.getpid() != _first_pid
        or multiprocessing.parent_process() is not None
        or multiprocessing.current_process().name != "MainProcess"  # still starting up
        or hasattr(dask_task, "execution_state")
    )


def _caps_folder() -> Path:
    return user_cache_path("qiskit-learnobs", appauthor=False) / "caps"


def _folder_of(process: psutil.Process) -> Path:
    """Process ids are used again, so the name has the process's start too."""
    # Linux counts from booting, and its date for that moves whenever the clock is set.
    start = process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)
    return _caps_folder() / f"{process.pid}-{start:.2f}"


def _remove_old_folders() -> None:
    """Only old folders go, since another machine may share this home."""
    month_ago = psutil.Process().create_time() - 30 * 86_400
    for folder in _caps_folder().glob("*-*"):
        with suppress(OSError):
            if folder.stat().st_mtime < month_ago:
                shutil.rmtree(folder)
