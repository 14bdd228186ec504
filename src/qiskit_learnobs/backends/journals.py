"""Moving the journals of format 1 into the store.

A journal was a folder for one unfinished run, with a JSON file for each job. It knew a job by a
digest of its exact angles, and kept its expectations but not what they were expectations of.
"""

from base64 import b64decode
from collections.abc import Sequence
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from qiskit_learnobs.arrays import AnyArray
from qiskit_learnobs.backends.base import PauliPub, PauliPubResult
from qiskit_learnobs.backends.store import Call, Ended, Record, Store, checked, digest
from qiskit_learnobs.circuits import Program
from qiskit_learnobs.files import read_json
from qiskit_learnobs.limits import MAX_JOURNAL_ENTRY_BYTES
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.progress import notify

NAME = "journal"  # of all their records
_MOST_CHOSEN_SHOTS = 1_024


def migrate(store: Store) -> None:
    """Give each job in the journals a record, once. The journals are left as they are."""
    cache = user_cache_path("qiskit-learnobs", appauthor=False) / "journals"
    for path in sorted((cache if store.is_default else store.folder).glob("*/run.json")):
        for entry in sorted(path.parent.glob("?" * 24 + ".json")):
            id = digest(sha256(entry.read_bytes()).hexdigest())
            if not store.find(Record, NAME, id):
                try:
                    _migrate(store, entry, id)
                except ValueError, TypeError, KeyError:
                    notify(f"{entry} is damaged, and is ignored.")


def unfinished(store: Store) -> list[Record]:
    """The migrated jobs that no call has received yet."""
    return [r for r in store.find(Record, NAME) if not r.removed and store.is_abandoned(r)]


def matching(
    records: Sequence[Record], job: Sequence[tuple[Program, PauliPub]], wanted: Record
) -> list[Record]:
    """Those that ran these circuits. Paid ones may have other shots, chosen at other prices."""
    shots, billed = wanted.shots, wanted.billed
    if not (records := [record for record in records if record.billed == billed]):
        return []
    program = job[0][0]
    gates = [
        (g.name, [*map(int, g.qubits)], int(g.slot), g.matrix is not None and _digest(g.matrix))
        for g in program.gates
    ]
    circuit = digest(program.num_qubits, gates)
    content = [(_digest(request.paulis.codes), _digest(request.angles)) for _, request in job]
    keys = set()
    for each in (shots and int(shots), *range(1, billed * _MOST_CHOSEN_SHOTS + 1)):
        keys |= {digest(digest(circuit, content, each), repeat) for repeat in (1, 2, 3)}
    return [record for record in records if record.remote["key"] in keys]


def _migrate(store: Store, path: Path, id: str) -> None:
    document = checked(read_json(path, min(path.stat().st_size, MAX_JOURNAL_ENTRY_BYTES)), path, 1)
    run, notes, usage = document["run"], document["notes"], Usage(**document["usage"])
    written, choice = datetime.fromtimestamp(path.stat().st_mtime, UTC), run["choice"] or {}
    tries = max(usage.jobs, 1)
    ended: dict[str, Any] = notes.get("ended", {})
    record = Record(
        id=id,
        name=NAME,
        created=written,
        seed=run["seed"],
        device=choice.get("device", "a simulator"),
        billed=bool(choice),
        calibration=choice.get("calibration"),
        shots=None,
        estimate=Usage(
            1,
            usage.circuits // tries,
            usage.shots // tries,
            notes.get("estimate", usage.qpu_seconds),
        ),
        remote={"key": document["key"], "tag": f"learnobs-{digest(run['id'], document['key'])}"},
        finished=written if document["measured"] else None,
        ended={name: Ended(status=end[0], seconds=end[1]) for name, end in ended.items()},
        **{key: notes[key] for key in ("limit", "sent", "dropped", "ran_out") if key in notes},
    )
    if document["measured"]:
        tables = [
            np.frombuffer(b64decode(table["float64"]), "<f8").reshape(table["shape"])
            for table in document["tables"]
        ]
        store.write_answers(record, [PauliPubResult(table) for table in tables])
    store.write(record)
    seed = {"seed": run["seed"]}
    store.write(Call(id=digest(run["id"]), name=NAME, created=written, decisions=seed))


def _digest(array: AnyArray) -> str:
    values = np.ascontiguousarray(array.round(9) + 0)  # adding 0 clears -0.0
    return f"{array.shape}{sha256(values.tobytes()).hexdigest()}"
