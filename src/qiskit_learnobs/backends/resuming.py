"""One call's use of the store: which stored job answers which batch, and what a rerun gets back.

A fit is a function of its seed, its decisions and what it measured. So a fit that is run again asks
for the same batches, and the store answers them up to the first that is missing.
"""

from collections.abc import Sequence
from datetime import timedelta
from hashlib import sha256
from typing import Any

import numpy as np

from qiskit_learnobs.arrays import AnyArray
from qiskit_learnobs.backends import journals
from qiskit_learnobs.backends.base import PauliPub
from qiskit_learnobs.backends.store import Call, Record, Store, digest, now
from qiskit_learnobs.circuits import Program
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.progress import notify

Circuits = Sequence[tuple[Program, PauliPub]]

REUSED_FOR = timedelta(days=1)
_SAME_MARKS = 1e-7  # passes angles that all differ by 1e-7, and not one of 10,000 by 1e-4


def shape_of(program: Program) -> str:
    gates = [(g.name, [*map(int, g.qubits)], int(g.slot), g.label) for g in program.gates]
    return digest(program.num_qubits, gates, *filter(None, [program.layout]))


def names_of(circuits: Circuits, by_setting: bool, suffixes: Sequence[Sequence[Any]]) -> list[str]:
    """For each suffix, a digest of all but the angles. Bits serve any Paulis of their setting."""
    shapes = {program: shape_of(program) for program in dict(circuits)}
    content = [
        (
            shapes[program],
            _hashed(request.basis if by_setting else request.paulis.codes),
            request.angles.shape,
        )
        for program, request in circuits
    ]
    return [digest(content, *suffix) for suffix in suffixes]


def marks_of(circuits: Circuits) -> list[float]:
    """A few weighted sums of all the angles and fixed gates, which rounding hardly moves."""
    gates = (gate for program in dict(circuits) for gate in program.gates)
    fixed = [g.matrix.astype(complex).ravel().view(float) for g in gates if g.matrix is not None]
    values = np.concatenate([*fixed, *(request.angles.ravel() for _, request in circuits)])
    phases, scale = np.arange(1.0, len(values) + 1) ** 1.5, 4 * np.sqrt(len(values) + 1)
    return [float(np.cos(k * phases) @ values / scale) for k in (1, 2, 3, 5)]


class OpenCall:
    """A fit or a prediction in progress. It takes over an unfinished one of the same ``name``.

    Attributes:
        seed: The caller's, which is None if it gave none.
        reuse: Whether finished jobs of the last day with the same ``seed`` may be read.
        wait: Whether to wait for a job that has no result yet.
        held: The jobs whose cost is this call's.
    """

    def __init__(self, store: Store, name: str, seed: int | None, reuse: bool, wait: bool) -> None:
        self.store, self.seed, self.reuse, self.wait = store, seed, reuse, wait
        self.held: list[Record] = []
        self._seen: set[str] = set()
        self._decided: set[str] = set()
        self._told: set[str] = set()
        with store.lock():
            journals.migrate(store)
            earlier = next(filter(store.is_abandoned, store.find(Call, name)), None)
            if earlier is not None:
                store.hold(earlier)
        self.call = earlier or Call(name=name)
        self._places = Call(name=name + "places", id="latest")
        if reuse and earlier is None:
            for kept in store.find(Call, self._places.name):
                self.call.decisions |= kept.decisions if now() - kept.created < REUSED_FOR else {}

    @property
    def has_paid(self) -> bool:
        return any(record.usage != Usage() or record.limit for record in self.held)

    def remember[T](self, name: str, value: T) -> T:
        self._decided.add(name)
        return self.call.decisions.setdefault(name, value)

    def remember_place[T](self, name: str, value: T) -> T:
        """`remember` a chip or its qubits, for as long as the jobs may be reused.

        Chosen shots and models follow the chip's prices, so another place would mean other jobs.
        """
        return self._places.decisions.setdefault(name, self.remember(name, value))

    def remember_seed(self, drawn: int) -> int:
        """The seed of a call that was given none.

        One seed is as good as another, so it is that of the latest unfinished call, in case this
        is a rerun that goes by another name. Each is lent once.
        """
        if "seed" not in self.call.decisions:
            with self.store.lock():
                calls = [c for c in self.store.find(Call) if "seed" in c.decisions and not c.lent]
                for call in [c for c in calls if self.store.is_abandoned(c)][-1:]:
                    call.lent, drawn = True, call.decisions["seed"]
                    self.store.write(call)
        return self.remember("seed", drawn)

    def find(self, wanted: Record, circuits: Circuits, names: Sequence[str]) -> Record:
        """The stored job with one of ``names`` that answers ``wanted``, or else ``wanted``."""
        store = self.store
        with store.lock():
            named = [r for r in store.find(Record, names, but=self._seen) if not r.removed]
            older = [r for r in journals.unfinished(store) if r.id not in self._seen]
            same = [r for r in named if np.allclose(r.marks, wanted.marks, 0, _SAME_MARKS)]
            same += journals.matching(older, circuits, wanted)
            if (found := next(filter(self._is_unreceived, same), None)) is not None:
                store.hold(found)
        if found is not None:
            self._tell_once("Resuming an unfinished run, with {}.", found)
            self.held.append(found)
        elif found := next(filter(self._is_reusable, reversed(same)), None):
            self._tell_once("Reading {}. Pass reuse=False to measure anew.", found)
        else:
            others = [r for r in named + older if self._is_unreceived(r)] + self.unreached()
            for other in [record for record in others if record.billed and not record.removed][-1:]:
                self._tell_once(_OTHER_CIRCUITS, other)
            # What an earlier run decided after this point no longer holds.
            self.call.decisions = {name: self.call.decisions[name] for name in self._decided}
            self.held.append(found := wanted)
        self._seen.add(found.id)
        return found

    def unreached(self) -> list[Record]:
        """The jobs of its earlier runs that it has not come to."""
        ids = self.call.jobs.keys() - self._seen
        return [record for id in ids for record in self.store.find(Record, id=id)]

    def finish(self) -> None:
        """End normally. One that did not wait may be run again to collect, so its seed stays."""
        if self.reuse and self.held and self._places.decisions:
            self._places.created = now()
            self.store.write(self._places)
        if self.wait or not self.reuse or not self.store.path(self.call).exists():
            self.store.finish(self.call)
            return
        self.call.holder, self.call.lent, self.call.stints = None, True, {}
        self.store.write(self.call)

    def abandon(self) -> None:
        """Leave its jobs and its decisions to whoever runs it again."""
        store, call = self.store, self.call
        for item in (*self.held, call):
            if store.path(item).exists():
                item.holder = None
                store.write(item)
        if not (self.has_paid or call.stints or call.jobs.keys() - self._seen):
            store.delete(call)  # a rerun is free to plan anew

    def _is_unreceived(self, record: Record) -> bool:
        """Whether it belongs to work that was cut short, and may be taken over."""
        if not record.billed and self.seed is not None and record.seed != self.seed:
            return False  # a simulator's noise must follow its seed
        has_only_failed = not (record.finished or record.limit or record.having("DONE"))
        if has_only_failed and now() - record.created > REUSED_FOR:
            return False
        is_uncollected = self.reuse and not record.finished and self.store.has_ended(record)
        return is_uncollected or self.store.is_abandoned(record)

    def _is_reusable(self, record: Record) -> bool:
        is_recent = record.finished is not None and now() - record.finished < REUSED_FOR
        return self.reuse and is_recent and record.seed == self.seed

    def _tell_once(self, message: str, record: Record) -> None:
        if message not in self._told:
            self._told.add(message)
            when = f"{record.created.astimezone():%Y-%m-%d %H:%M}"
            notify(message.format(f"job {record.job.id} on {record.device}, of {when}"))


_OTHER_CIRCUITS = (
    "An unfinished run left {}, whose circuits or shots differ from these. It stays in the "
    "store: see `learnobs jobs`."
)


def _hashed(array: AnyArray) -> str:
    return f"{array.shape}{sha256(array.tobytes()).hexdigest()}"
