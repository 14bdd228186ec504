"""Stored jobs, for the user: collecting them later, listing them, and reading their results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from qiskit_learnobs.backends import journals
from qiskit_learnobs.backends.base import PauliPub, PauliPubResult
from qiskit_learnobs.backends.store import Booking, Call, Record, Store, now
from qiskit_learnobs.errors import LearnobsError
from qiskit_learnobs.files import PathLike
from qiskit_learnobs.measurement.measurements import Job, Measurements
from qiskit_learnobs.measurement.packed_bits import unpack_bits
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.observables.paulis import distinct
lazy from qiskit_learnobs.backends.ibm import create_tracker, pieces_of_an_estimator
lazy from qiskit_learnobs.backends.stored_sampler import drop_stored_surplus

Pieces = Sequence[tuple[PauliPub, PauliPubResult]]


@dataclass(frozen=True)
class Ticket:
    """A measurement that has been sent. ``collect(ticket.id)`` gets it in any later process."""

    id: str
    folder: Path = field(repr=False)
    _service: Any = field(default=None, repr=False, compare=False)

    def done(self) -> bool:
        """Whether `result` would return or raise without waiting."""
        return all(job.refresh().state != "queued" for job in self._jobs())

    def result(self) -> Measurements:
        """The measurements, after waiting for them if need be."""
        return _collected(self._jobs())

    def __reduce__(self) -> tuple[Any, ...]:
        return Ticket, (self.id, self.folder)  # the service holds a token

    def _jobs(self) -> list[StoredJob]:
        store = Store(self.folder)
        records = store.find(Record)
        named = [record for record in records if self.id in (record.id, *record.sent)]
        if not named:
            raise ValueError(
                f"The store {store.folder} has no job {self.id!r}. `learnobs jobs` lists its jobs."
            )
        together = [record for record in records if record.ticket == self.id] or named
        return [StoredJob(store, record, self._service) for record in together]


class Pending(LearnobsError):
    """A job that is not waited for has been sent, and has no result yet. See its ``ticket``."""

    def __init__(self, ticket: Ticket) -> None:
        super().__init__(ticket)
        self.ticket = ticket

    def __str__(self) -> str:
        return f"Job {self.ticket.id} has been sent, and has no result yet."


def collect(id: str, folder: PathLike | None = None) -> Measurements:
    """The measurements of a ticket, or of a stored job by IBM's id, waiting for them if need be.

    It sends nothing. ``folder`` is the store, if the job was sent with a ``checkpoint``.
    """
    return Ticket(id, Store(folder).folder).result()


def stored_jobs(folder: PathLike | None = None) -> list[StoredJob]:
    """Every job in the store, the oldest first. It asks IBM nothing; `StoredJob.refresh` does."""
    store = Store(folder)
    journals.migrate(store)
    return [StoredJob(store, record) for record in store.find(Record)]


class StoredJob:
    """One job in the store, as it stood when it was last heard of."""

    def __init__(self, store: Store, record: Record, service: Any = None) -> None:
        self._store, self._record, self._service = store, record, service

    @property
    def id(self) -> str:
        """What `collect` takes. IBM's own id is ``job.id``."""
        return self._record.id

    @property
    def job(self) -> Job:
        """Its device, qubits, times and bill."""
        return self._record.job

    @property
    def submitted(self) -> datetime:
        return self._record.created

    @property
    def state(self) -> str:
        """One of "queued" (or running), "finished", "failed", "cancelled" and "removed"."""
        record = self._record
        if record.removed:
            return "removed"
        if record.finished or record.having("DONE"):
            return "finished"
        if record.limit:
            return "queued"
        return "failed" if record.having("ERROR") else "cancelled"

    @property
    def billed(self) -> bool:
        """Whether it ran on IBM hardware, so that its seconds were paid for."""
        return self._record.billed

    @property
    def estimate(self) -> Usage:
        """What it was expected to cost."""
        return self._record.estimate

    @property
    def usage(self) -> Usage:
        """What it has cost, failed tries included. The estimate stands in for a late bill."""
        return self._record.usage

    def refresh(self) -> StoredJob:
        """Ask IBM for its state and its bill, unless both are final."""
        if self._record.unsettled:
            self._tracker().refresh()
        return self

    def measurements(self) -> Measurements:
        """What it measured, waiting for that if need be."""
        return _collected([self])

    def export(self, path: PathLike) -> None:
        """Save what it measured as a `Measurements` file."""
        if self.refresh().state == "queued":
            raise LearnobsError(f"Job {self.id} is still queued, so there is nothing to export.")
        self.measurements().save(path)

    def cancel(self) -> None:
        """Cancel it at IBM. Any time that it has run is billed all the same."""
        if self.refresh().state != "queued":
            raise LearnobsError(f"Job {self.id} cannot be cancelled, since it is {self.state}.")
        self._tracker().cancel_all_jobs()

    def remove(self) -> None:
        """Delete its result for good. Its bill stays on record."""
        store, record = self._store, self._record
        if self.state == "queued" and self.refresh().state == "queued":
            raise LearnobsError(f"Job {self.id} is still queued. Cancel it before removing it.")
        with store.lock():
            record.removed = True
            store.write(record)
            store.delete(record, keep_record=True)
            for call in store.find(Call):
                if record.id in call.jobs and store.is_abandoned(call):
                    store.delete(call)

    def __repr__(self) -> str:
        when = f"{self.submitted.astimezone():%Y-%m-%d %H:%M}"
        return f"<StoredJob {self.id}: {self.state} on {self._record.device}, sent {when}>"

    def _pieces(self) -> Pieces:
        store, record = self._store, self._record
        if record.removed:
            raise LearnobsError(f"Job {self.id} has been removed from the store.")
        if record.name == journals.NAME and not store.path(record, ".requests.npz").exists():
            return self._pieces_of_a_journal()
        requests, answers = store.requests(record), store.answers(record)
        if answers is None and not record.billed:
            raise LearnobsError(f"The result of job {self.id} is missing or damaged.")
        if answers is None:
            tracker = self._tracker(requests)
            tracker.booking.finish(answers := tracker.get_pub_results())
        if record.shots and (seed := record.remote.get("sample_seed")) is not None:
            answers = drop_stored_surplus(requests, answers, record.remote, record.shots, seed)
        return list(zip(requests, answers, strict=False))

    def _pieces_of_a_journal(self) -> Pieces:
        """A journal does not say what its tables are of, but IBM still knows the job's settings."""
        store, record = self._store, self._record
        if not record.billed:
            raise LearnobsError(
                f"Job {self.id} is from a journal of format 1, which does not say what was "
                "measured. Run the call that made it again to get its result."
            )
        pieces = pieces_of_an_estimator(self._tracker().result())
        record.finished = record.finished or now()
        store.write(record)
        return pieces

    def _tracker(self, requests: Sequence[PauliPub] = ()) -> Any:
        return create_tracker(Booking(self._store, self._record, requests), self._service)


def _collected(jobs: Sequence[StoredJob]) -> Measurements:
    pieces = [piece for job in jobs for piece in job._pieces()]
    records = [job._record for job in jobs]
    return to_measurements(pieces, records, **records[0].reading)


def to_measurements(
    pieces: Pieces,
    records: Sequence[Record],
    usage: Usage | None = None,
    real: bool = False,
    num_qubits: int | None = None,
) -> Measurements:
    """Put the answers of requests that have their ``rows`` together, on the first qubits."""
    width = num_qubits or min(request.paulis.num_qubits for request, _ in pieces)
    every = [np.asarray(request.rows) for request, _ in pieces]
    rows, flat = np.unique(np.concatenate(every), return_inverse=True)
    places = np.split(flat, np.cumsum([len(each) for each in every])[:-1])
    origin: dict[str, Any] = {
        "jobs": [record.job for record in records],
        "usage": sum((record.usage for record in records), Usage()) if usage is None else usage,
    }
    if pieces[0][0].bases is not None:
        return Measurements.from_shadows(*_shadows(pieces, flat, len(rows), width), **origin)
    if all(answer.bits is not None for _, answer in pieces):
        return Measurements.from_bits(*_bits(pieces, places, len(rows), width), real=real, **origin)
    return Measurements.from_expectations(
        *_means(pieces, places, len(rows), width), real=real, **origin
    )


def _bits(pieces: Pieces, places: list[Any], rows: int, width: int) -> tuple[Any, Any, Any]:
    settings, columns = distinct(np.array([request.basis[:width] for request, _ in pieces]))
    planes = [np.asarray(answer.bits)[:, :width] for _, answer in pieces]
    bits = np.zeros((rows, len(settings), width, max(p.shape[2] for p in planes)), np.uint64)
    samples = np.zeros((rows, len(settings)), np.intp)
    for (_, answer), plane, place, column in zip(pieces, planes, places, columns, strict=True):
        bits[place, column, :, : plane.shape[2]] = plane
        samples[place, column] = answer.shots or 0
    return bits, settings, samples


def _means(pieces: Pieces, places: list[Any], rows: int, width: int) -> tuple[Any, Any, Any]:
    """Each Pauli's mean over the requests that hold it."""
    asked = [request.paulis.codes[:, :width] for request, _ in pieces]
    paulis, flat = distinct(np.vstack(asked))
    columns = np.split(flat, np.cumsum([len(codes) for codes in asked])[:-1])
    sums, samples = np.zeros((2, rows, len(paulis)))
    for (_, answer), place, column in zip(pieces, places, columns, strict=True):
        sums[np.ix_(place, column)] += np.asarray(answer.values) * (answer.shots or 1)
        samples[np.ix_(place, column)] += answer.shots or 1
    if not (whole := samples.all(axis=0)).any():
        raise LearnobsError("This job has no bits, and no Pauli was measured on all its rows.")
    is_exact = all(answer.shots is None for _, answer in pieces)
    counts = None if is_exact else samples[:, whole].astype(np.intp)
    return sums[:, whole] / samples[:, whole], paulis[np.flatnonzero(whole)], counts


def _shadows(pieces: Pieces, places: Any, rows: int, width: int) -> tuple[Any, Any]:
    """Each circuit is one shot of its state. Further tiles only repeat its setting."""
    outcomes = np.vstack([_first_shot(request, answer)[:, :width] for request, answer in pieces])
    bases = np.vstack([np.asarray(request.bases)[:, :width] for request, _ in pieces])
    counts, order = np.bincount(places), np.argsort(places, kind="stable")
    chosen = order[(np.cumsum(counts) - counts)[:, None] + np.arange(counts.min())]
    return outcomes[chosen], bases[chosen] - 1


def _first_shot(request: PauliPub, answer: PauliPubResult) -> Any:
    if answer.bits is not None:
        return unpack_bits(answer.bits, 1)[:, :, 0]
    singles = request.paulis.weights == 1
    signs = np.asarray(answer.values)[:, singles]
    if not np.allclose(np.abs(signs), 1):
        raise LearnobsError("Shadows need single shots, which this backend does not give.")
    return signs @ (request.paulis.codes[singles] > 0) < 0
