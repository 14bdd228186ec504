"""Execution of pubs: split into jobs, held to the caps, and kept in the store."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import qiskit

from qiskit_learnobs.arrays import Array
from qiskit_learnobs.backends.base import (
    REFIT_ADVICE,
    Backend,
    CompiledProgram,
    JobRequest,
    PauliPub,
    PauliPubResult,
    RemoteBackend,
    Tiles,
    get_max_usage,
)
from qiskit_learnobs.backends.budget import Budget, RemainingBudget, find_max_shots
from qiskit_learnobs.backends.jobs import Pending, Ticket, to_measurements
from qiskit_learnobs.backends.resuming import Circuits, OpenCall, marks_of, names_of, shape_of
from qiskit_learnobs.backends.store import Booking, Queued, Record, Store, digest, now, one_run
from qiskit_learnobs.backends.tile_selection import DEGRADED_ERROR_RATIO
from qiskit_learnobs.circuits import Gate, Program
from qiskit_learnobs.circuits.instructions import NON_GATES
from qiskit_learnobs.errors import LearnobsError
from qiskit_learnobs.files import PathLike
from qiskit_learnobs.measurement.measurements import Job, Measurements
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.progress import notify
from qiskit_learnobs.version import __version__

_RESUME_ADVICE = (
    "The work done is kept in {}: the same call goes on from there, also under a higher cap. "
    "`learnobs jobs` lists and removes its jobs."
)


class ProgramHandle:
    """A program and its current compilation, which a resumed run may move to other qubits."""

    def __init__(self, program: Program, compiled: CompiledProgram) -> None:
        self.program, self.compiled = program, compiled


type Pubs = Sequence[tuple[ProgramHandle, PauliPub]]
type DecodeOptions = dict[str, Any]  # the keyword arguments of `to_measurements`


class Run(NamedTuple):
    """The seed and the budget that a call plans with. A resumed call has its first seed back."""

    seed: int
    budget: RemainingBudget


class Executor:
    """A backend, with the budget, the store and the random stream of one fit, prediction or QNN.

    Args:
        backend: Where the jobs run.
        max_shots, max_qpu_seconds: The caps of its budget.
        checkpoint: The store's directory. It also enables the store on a simulator.
        tiles: The physical qubits that a model was fitted on, where every program must run.
        degraded_qubits: Those of them that already had high error rates then.

    Attributes:
        store: Where results are kept: always on IBM, and elsewhere with a ``checkpoint``.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        max_shots: int | None = None,
        max_qpu_seconds: float | None = None,
        checkpoint: PathLike | None = None,
        tiles: Tiles | None = None,
        degraded_qubits: Sequence[int] = (),
    ) -> None:
        self.backend = backend
        self.budget = Budget(max_shots, max_qpu_seconds, backend.billed)
        self.store = Store(checkpoint) if backend.billed or checkpoint is not None else None
        self._remote = backend if isinstance(backend, RemoteBackend) else None
        self._tiles, self._degraded_qubits = tiles, set(degraded_qubits)
        self._handles: list[ProgramHandle] = []  # those on a device
        self._usages: dict[tuple[Any, ...], Usage] = {}
        self._records: list[Record] = []
        self._last_job: tuple[JobRequest, Callable[[], list[PauliPubResult]]] | None = None
        self._previous_record: Record | None = None  # a stored job, whose qubits the next one keeps
        self._call: OpenCall | None = None
        self._seed: int | None = None
        self._kind: list[str] = []

    @property
    def jobs(self) -> list[Job]:
        """The stored jobs that it has used, in order."""
        return [record.job for record in self._records]

    @property
    def placement(self) -> dict[str, Any] | None:
        """The device and qubits that it has measured on, for `create_executor`, or None."""
        if not self._handles:
            return None
        name, tiles = self.backend.name, {tuple(h.compiled.tiles) for h in self._handles}
        if self._records:
            name, tiles = self._records[-1].device, {tuple(self._records[-1].tiles)}
        shared = [list(tile) for tile in tiles.pop()] if len(tiles) == 1 else []
        placement = {"device": name, "billed": self.backend.billed, "tiles": shared}
        degraded = self._degraded_qubits.union(*(h.compiled.degraded_qubits for h in self._handles))
        return placement | ({"degraded_qubits": sorted(degraded)} if degraded else {})

    @property
    def last_measurements(self) -> Measurements | None:
        """Everything that the latest stored job measured."""
        if self._last_job is None:
            return None
        request, get_results = self._last_job
        results = list(zip((pub for _, pub in request.pubs), get_results(), strict=True))
        return to_measurements(results, self._records[-1:])

    @cached_property
    def rng(self) -> np.random.Generator:
        """The stream that gives each job its own seed."""
        return np.random.default_rng(self.backend.seed if self._seed is None else self._seed)

    def reseed(self, seed: int | None) -> None:
        """Restart `rng`."""
        self._seed = seed
        vars(self).pop("rng", None)

    def find_common_tiles(self, programs: Sequence[Program]) -> Tiles | None:
        """Find tiles that suit all ``programs``, so that their rows have the same noise."""
        programs = [program for program in programs if not program.as_written]
        if self._tiles or len(programs) < 2 or self.backend.num_qubits is None:
            return None
        gates = (gate for p in programs for gate in p.gates if gate.name not in NON_GATES)
        pairs = sorted({tuple(sorted(gate.qubits)) for gate in gates if len(gate.qubits) == 2})
        width = max(program.num_qubits for program in programs)
        union = Program(width, tuple(Gate("cx", pair) for pair in pairs), 0)
        return tuple(self._compile_anywhere(union).compiled.tiles)

    def compile_program(self, program: Program, tiles: Tiles | None = None) -> ProgramHandle:
        """Compile ``program`` on the model's tiles, or else on ``tiles``, or else on the best."""
        if self._tiles:
            try:
                handle = ProgramHandle(program, self._compile_on_old_tiles(program, self._tiles))
            except LearnobsError as error:
                error.args = (f"{error} {REFIT_ADVICE}",)
                raise
        elif tiles:
            handle = ProgramHandle(program, self.backend.compile_program(program, tiles))
        else:
            handle = self._compile_anywhere(program)
        if handle.compiled.tiles:
            self._handles.append(handle)
        return handle

    @contextmanager
    def open_run(
        self,
        identity: str,
        seed: int | None,
        reuse: bool = False,
        wait: bool = True,
        kind: str = "",
    ) -> Iterator[Run]:
        """Scope one fit or prediction, which counts as finished if the block ends normally.

        Args:
            identity: A digest of the caller's data and arguments. It gives an unfinished call its
                seed and decisions back; results are matched by their circuits alone.
            seed: The caller's seed, or None to draw one.
            reuse: Whether finished jobs of the last day with the same ``seed`` may be read.
            wait: If False, the first job without a result is sent, and `Pending` is raised.
            kind: If given, the run shares its results only with runs of this kind.
        """
        self._kind = [kind] if kind else []
        run_seed = int.from_bytes(os.urandom(8)) >> 1 if seed is None else int(seed)
        with self._open_call(self.store, identity, seed, reuse, wait):
            if seed is None and self._call is not None:
                run_seed = self._call.remember_seed(run_seed)
            if self._remote is not None and self._call is not None and not self._handles:
                self._remote.switch_device(self._call.remember_place("chip", self.backend.name))
            self.reseed(None if seed is None and self.backend.seed is not None else run_seed)
            yield Run(run_seed, self.budget.room)

    def get_or_set_decision[T](self, name: str, value: T) -> T:
        """Return ``value``, or in a resumed call what it was the first time. It must be JSON."""
        return value if self._call is None else self._call.remember(name, value)

    def estimate_usage(
        self, handles: Sequence[ProgramHandle], circuit_count: int, shots: int | None
    ) -> Usage:
        """Bound the usage of ``circuit_count`` circuits of these programs, by the bills so far."""
        job_size = min(handle.compiled.get_max_circuits(shots) for handle in handles)
        full_jobs, remainder = divmod(circuit_count, job_size)
        last = self._estimate_job(handles, remainder, shots) if remainder else Usage()
        return (
            self._estimate_job(handles, job_size, shots) * full_jobs + last if full_jobs else last
        )

    def compute_expectations(self, pubs: Pubs, shots: int | None) -> list[Array]:
        """Return values shaped (rows, Paulis) for each pub, from as few jobs as possible."""
        if self.store is None and not self.budget.capped and len(pubs) == 1:
            handle, pub = pubs[0]  # the short path of an exact training step
            if (usage := self._usages.get(key := (handle, len(pub.angles), shots))) is None:
                usage = self._usages[key] = self.estimate_usage([handle], len(pub.angles), shots)
            if usage.jobs == 1:
                seed = 0 if shots is None and handle.compiled.has_adjoint else self._draw_seed()
                result = self.backend.run(JobRequest([(handle.compiled, pub)], shots, seed))[0]
                self.budget.charge(usage)
                return [result.get_values(pub)]
        blocks: list[list[Array]] = [[] for _ in pubs]
        for index, pub, result in self._execute(self.store, pubs, shots):
            blocks[index].append(result.get_values(pub))
        return [arrays[0] if len(arrays) == 1 else np.concatenate(arrays) for arrays in blocks]

    def measure(self, pubs: Pubs, shots: int | None, **options: Any) -> Measurements:
        """Measure as `compute_expectations` does, and keep the bits if the backend gives them.

        Args:
            options: ``real`` and ``num_qubits`` of `to_measurements`.
        """
        usage_before, first_record = self.budget.usage, len(self._records)
        results = self._execute(self.store, pubs, shots, options)
        usage = self.budget.usage - usage_before
        if not (records := self._records[first_record:]):
            records = [self._create_record("unstored", _build_request(pubs, shots))]
            records[0].finished, records[0].estimate = now(), usage
        return to_measurements([result[1:] for result in results], records, usage, **options)

    def submit(self, pubs: Pubs, shots: int | None, **options: Any) -> Ticket:
        """Send what `measure` would, and return without waiting. It is stored on any backend."""
        store, first_record = self.store or Store(), len(self._records)
        self._execute(store, pubs, shots, options, wait=False)
        return self._create_ticket(store, self._records[first_record])

    def close(self) -> None:
        """Close the backend."""
        self.backend.close()

    @property
    def _identity(self) -> Any:
        requested = self._remote.identity if self._remote else self.backend.name
        return [requested, self._tiles and [self.backend.name, self._tiles], *self._kind]

    def _compile_anywhere(self, program: Program) -> ProgramHandle:
        """Compile on the tiles of an earlier run of this call, or else on the best."""
        handle = ProgramHandle(program, self.backend.compile_program(program))
        if self._remote is not None and self._call is not None:
            best = [list(tile) for tile in handle.compiled.tiles]
            name = f"tiles {self.backend.name} {shape_of(program)}"
            if (earlier := self._call.remember_place(name, best)) != best:
                self._recompile(handle, [tuple(tile) for tile in earlier])
        return handle

    def _compile_on_old_tiles(self, program: Program, tiles: Tiles) -> CompiledProgram:
        """Compile on the tiles of earlier measurements, unless they have degraded since."""
        compiled = self.backend.compile_program(program, tiles)
        width = min(len(tiles[0]), len(compiled.tiles[0]))
        if program.as_written and compiled.tiles[0][:width] not in {t[:width] for t in tiles}:
            raise LearnobsError(
                f"The circuit must run on qubits {list(compiled.tiles[0])}, but this model was "
                f"measured on {list(tiles[0])}."
            )
        if degraded := sorted(set(compiled.degraded_qubits) - self._degraded_qubits):
            best = self.backend.compile_program(program)
            if len(compiled.degraded_qubits) > len(best.degraded_qubits):
                raise LearnobsError(
                    f"The qubits {degraded}, where this model was measured, now have over "
                    f"{DEGRADED_ERROR_RATIO:g} times the device's median error."
                )
        return compiled

    def _recompile(self, handle: ProgramHandle, tiles: Tiles) -> None:
        """Move to the ``tiles`` of a resumed call's earlier jobs, if they are still usable."""
        try:
            if tiles:
                handle.compiled = self._compile_on_old_tiles(handle.program, tiles)
                return
        except LearnobsError as error:
            notify(f"{error} The run goes on with other qubits.")
        handle.compiled = self.backend.compile_program(handle.program)

    @contextmanager
    def _open_call(
        self,
        store: Store | None,
        identity: str,
        seed: int | None,
        reuse: bool = False,
        wait: bool = True,
    ) -> Iterator[None]:
        """Hold an `OpenCall` during the block, unless there is one already, or no store."""
        if store is None or self._call is not None:
            yield
            return
        remote = self._remote
        # On hardware a prediction's seed determines no circuit, and differs from call to call.
        name = digest(identity, self._identity, seed if reuse or not remote else None)
        # A pool kills its workers after they succeed, which must not count as a crash.
        with one_run() if multiprocessing.current_process().daemon else nullcontext():
            self._call = call = OpenCall(store, name, seed, reuse, wait)
            try:
                try:
                    with self.budget.deferring():
                        if remote:
                            remote.begin_call(store, call.call, self.budget)
                        yield
                finally:
                    self._call = None
                    if remote:
                        remote.end_call()
            except BaseException as error:
                if (
                    call.has_paid
                    and isinstance(error, LearnobsError)
                    and type(error) is not Pending
                ):
                    error.args = (f"{error} {_RESUME_ADVICE.format(store.folder)}",)
                call.abandon()
                raise
            call.finish()

    def _execute(
        self,
        store: Store | None,
        pubs: Pubs,
        shots: int | None,
        options: DecodeOptions | None = None,
        wait: bool = True,
    ) -> list[tuple[int, PauliPub, PauliPubResult]]:
        """Return each piece that the pubs were split into, with its pub's index and its result.

        With ``options``, bits are kept. Without ``wait``, queued jobs give no results.
        """
        handles, budget = list(dict(pubs)), self.budget
        estimate = partial(self.estimate_usage, handles, sum(len(pub.angles) for _, pub in pubs))
        if store is not None or options is not None:
            pubs = _assign_rows(pubs)
        is_own_call = store is not None and self._call is None
        identity = names_of(_list_circuits(pubs), False, [()])[0] if is_own_call else ""
        pieces: list[tuple[int, PauliPub, PauliPubResult]] = []
        with self._open_call(store, identity, self._seed):
            if budget.capped and (plan := estimate(shots)).jobs > budget.plan.jobs:
                budget.require(plan, "" if budget.fits(plan) else self._advise(estimate, shots))
            if not wait and self._remote and plan.jobs > 1:
                reserved = replace(plan, qpu_seconds=ceil(budget.margin * plan.qpu_seconds))
                budget.check(
                    reserved, "Jobs that are not waited for all count at their time limits."
                )
            first_record = len(self._records)
            job_size = min(handle.compiled.get_max_circuits(shots) for handle in handles)
            for indices, job in _split_pubs(pubs, job_size):
                # A seed is drawn for stored jobs too, so that later seeds agree.
                request = _build_request(job, shots, self._draw_seed(), options is not None)
                usage = self._estimate_job(handles, request.circuit_count, shots)
                if self._call is None:
                    budget.check(usage)
                    results = self.backend.run(request)
                    budget.charge(usage)
                else:
                    results = self._run_stored(job, request, options or {}, first_record, wait)
                budget.plan = budget.plan - usage if budget.plan.jobs > 1 else Usage()
                pieces += zip(indices, (pub for _, pub in job), results, strict=False)
        return pieces

    def _run_stored(
        self, job: Pubs, request: JobRequest, options: DecodeOptions, first_record: int, wait: bool
    ) -> list[PauliPubResult]:
        """Return one job's results from the store, or else run it and store them.

        ``first_record`` is the index of the record of the first job that it was split from.
        """
        call, remote, circuits = self._call, self._remote, _list_circuits(job)
        assert call is not None
        names = self._get_job_names(circuits, request)
        store, new_record = call.store, self._create_record(names[0], request)
        new_record.marks, new_record.seed = marks_of(circuits), call.seed
        # Two workers that fit the same circuits must not both pay for them.
        is_shared = remote is not None and call.reuse
        with store.lock(f"{names[0]}-{new_record.marks[0]:.3f}") if is_shared else nullcontext():
            self._records.append(record := call.find(new_record, circuits, names))
            booking = Booking(store, record, [pub for _, pub in job], wait=wait and call.wait)
            if is_charged := any(record is held for held in call.held[-1:]):
                record.ticket, record.reading = self._records[first_record].id, options
                booking.budget, booking.call = self.budget, call.call
                booking.save()
            if record is not new_record:
                self._previous_record = record
            else:  # it has diverged from any earlier run, whose bills still count
                for earlier in call.unreached():
                    self.budget.bill(earlier.id, earlier.usage, earlier.unsettled)
            if (stored := store.answers(record)) is not None:
                results = self.backend.replay(request, stored, record)
            else:
                self._prepare_to_send(record)
                try:
                    results = self.backend.run(_build_request(job, *request[1:]), booking)
                except Queued:
                    if wait:
                        raise Pending(self._create_ticket(store, record)) from None
                    return []
                if remote is None:
                    booking.finish(results)
        if is_charged:
            self.budget.overrun = max(self.budget.overrun, record.overrun)
        with_bits = request._replace(keep_bits=True)
        self._last_job = (
            request,
            lambda: self.backend.replay(with_bits, store.answers(record) or results, record),
        )
        return results

    def _get_job_names(self, circuits: Circuits, request: JobRequest) -> list[str]:
        """Return the job's name in the store, and then those of jobs with the same executions."""
        remote, shots = self._remote, request.shots and int(request.shots)
        is_raw, equivalent = remote is not None and not remote.mitigates, [shots]
        if remote is not None and shots and shots % request.tile_count == 0:
            equivalent += range(shots - request.tile_count + 1, shots)
        keep_bits = request.keep_bits or remote is not None
        identity = self._identity
        return names_of(circuits, is_raw, [(identity, count, keep_bits) for count in equivalent])

    def _prepare_to_send(self, record: Record) -> None:
        if self._remote is None:  # IBM's jobs are checked when they are submitted
            self.budget.before_sending()
            self.budget.check(record.estimate)
        elif (earlier := self._previous_record) is not None:
            self._previous_record = None
            has_moved = earlier.device != self.backend.name
            self._remote.switch_device(earlier.device)
            for handle in self._handles if earlier.device == self.backend.name else ():
                if has_moved or earlier.tiles not in ([], list(handle.compiled.tiles)):
                    self._recompile(handle, earlier.tiles)

    def _create_record(self, name: str, request: JobRequest) -> Record:
        return Record(
            name=name,
            device=self.backend.name,
            billed=self.backend.billed,
            tiles=request.tiles,
            versions={"qiskit-learnobs": __version__, "qiskit": qiskit.__version__},
            shots=request.shots,
            estimate=request.usage,
        )

    def _create_ticket(self, store: Store, record: Record) -> Ticket:
        return Ticket(record.id, store.folder, self._remote and self._remote.service)

    def _draw_seed(self) -> int:
        return self.rng.bit_generator.random_raw() >> 1

    def _estimate_job(
        self, handles: Sequence[ProgramHandle], circuit_count: int, shots: int | None
    ) -> Usage:
        """Estimate one job, assuming that it exceeds its estimate as much as the worst so far."""
        usage = get_max_usage((handle.compiled for handle in handles), circuit_count, shots)
        if (overrun := self.budget.overrun) > 1:
            return replace(usage, qpu_seconds=float(ceil(usage.qpu_seconds * overrun - 1e-9)))
        return usage

    def _advise(self, estimate_usage: Callable[[int], Usage], shots: int | None) -> str:
        if max_shots := find_max_shots(estimate_usage, self.budget.fits, (shots or 1) - 1):
            return f"shots={max_shots} would fit."
        return "No number of shots fits so many circuits."


def _list_circuits(pubs: Pubs) -> Circuits:
    return [(handle.program, pub) for handle, pub in pubs]


def _build_request(
    pubs: Pubs, shots: int | None, seed: int = 0, keep_bits: bool = False
) -> JobRequest:
    return JobRequest([(handle.compiled, pub) for handle, pub in pubs], shots, seed, keep_bits)


def _assign_rows(pubs: Pubs) -> Pubs:
    """Give every pub the indices of its rows in the `Measurements`."""
    starts: dict[tuple[int, int], int] = {}
    assigned, row_count = [], 0
    for handle, pub in pubs:
        if pub.rows is None:
            if (key := (id(handle), id(pub.angles))) not in starts:
                starts[key], row_count = row_count, row_count + len(pub.angles)
            pub = pub._replace(rows=starts[key] + np.arange(len(pub.angles)))
        assigned.append((handle, pub))
    return assigned


def _split_pubs(pubs: Pubs, job_size: int) -> Iterator[tuple[list[int], Pubs]]:
    """Yield jobs of ``job_size`` circuits and then the rest, with the pub index of each piece."""
    indices: list[int] = []
    job: list[tuple[ProgramHandle, PauliPub]] = []
    capacity = job_size
    for index, (handle, pub) in enumerate(pubs):
        start, row_count = 0, len(pub.angles)
        while start < row_count:
            rows, piece = slice(start, start + min(capacity, row_count - start)), pub
            if rows != slice(0, row_count):
                arrays: Any = [None if array is None else array[rows] for array in pub[1:]]
                piece = PauliPub(pub.paulis, *arrays)
            indices.append(index)
            job.append((handle, piece))
            start, capacity = rows.stop, capacity - len(piece.angles)
            if not capacity:
                yield indices, job
                indices, job, capacity = [], [], job_size
    if job:
        yield indices, job
