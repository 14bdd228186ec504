"""Saves the stand-in's jobs and sessions beside a store, and restores them in a test."""

import gzip
import json

from tests.standin.ledger import Instance, Job, Session


def save_standin(standin, path):
    """Write the stand-in's jobs, with their requests and results, and its sessions."""
    jobs = [
        vars(job)
        | {"instance": None, "session": job.session and job.session.id}
        | {"qubits": sorted(job.qubits), "fetched": False}
        for job in standin.jobs
    ]
    sessions = [vars(session) | {"last_tick": None} for session in standin.sessions]
    path.write_bytes(
        gzip.compress(json.dumps({"jobs": jobs, "sessions": sessions}).encode(), mtime=0)
    )


def restore_standin(standin, path):
    """Make ``standin`` serve the jobs and sessions that `save_standin` wrote to ``path``."""
    document = json.loads(gzip.decompress(path.read_bytes()))
    instance = Instance("paid", devices=tuple({fields["device"] for fields in document["jobs"]}))
    sessions = {fields["id"]: Session(**fields) for fields in document["sessions"]}
    standin.instances, standin.sessions = [instance], list(sessions.values())
    for fields in document["jobs"]:
        references = {"instance": instance, "session": sessions.get(fields["session"])}
        standin.jobs.append(Job(**fields | references | {"qubits": set(fields["qubits"])}))
