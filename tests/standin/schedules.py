"""Seeded schedules of faults and kills, run against a fit in another process and then audited.

Each process is forked from a server that has only done the imports, so that starting one is cheap.
"""

import io
import json
import logging
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tqdm import tqdm

from qiskit_learnobs import QNNClassifier, one_run
from qiskit_learnobs.backends.ibm import retry
from qiskit_learnobs.files import write_atomically
from tests.standin.ledger import TOKEN, Instance
from tests.standin.server import StandIn

SOLVERS = {"observable": {}, "alternating": {"max_epochs": 3}, "gradient": {"max_epochs": 2}}
REQUEST_FAULTS = [
    *[("submit", fault) for fault in ("late 502", "late 502", "late drop", "drop", 429, 502)],
    *[("status", fault) for fault in ("stall", "drop", 429, 503)],
    *[(route, "drop") for route in ("list", "results", "metrics", "cancel", "close", "session")],
    *[("list", "stall"), ("submit", "stall"), ("results", 502), ("open", "late 502")],
]
FATES = ("fail", "hang", "expire", "cancel")
STOP_ROUTES = ("list", "usage", "submit", "submit", "status", "status", "metrics", "results")

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__])


@dataclass(frozen=True)
class Fit:
    solver: str = "gradient"
    backend: str = "ibm"
    shots: int | None = 32
    cap: float = 120.0
    random_state: int | None = 0


@dataclass(frozen=True)
class Schedule:
    """``stops`` are (route, number of the call, signal, seconds of delay)."""

    fit: Fit
    service: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)
    stops: tuple = ()
    seed: int = 0


def draw(seed):
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    fit = Fit(
        solver=pick(list(SOLVERS)),
        backend=pick(["ibm", "ibm_batch", "ibm_session"]),
        shots=pick([32, 32, None]),
        cap=pick([120.0, 120.0, 17.0]),
        random_state=pick([0, 0, 0, None]),
    )
    jobs = 1 if fit.solver == "observable" else 3
    limit = pick([None] * 7 + [2.0 * jobs])
    service = {
        "instances": [Instance("only", pick(["paygo"] * 4 + ["free"]), ("ibm_lagos",), limit)],
        "queued_polls": pick([0, 1, 1, 2]),
        "running_polls": pick([0, 1]),
        "slowdown": pick([1.0, 1.0, 1.4, 3.0]),
        "fates": {int(rng.integers(jobs + 1)): pick(FATES) for _ in range(rng.integers(3))},
    }
    faults = {}
    for route, fault in (pick(REQUEST_FAULTS) for _ in range(rng.integers(1, 5))):
        faults[route, 0 if route in ("open", "cancel") else int(rng.integers(jobs + 1))] = fault
    signals = signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGINT
    stops = tuple(
        (pick(STOP_ROUTES), int(rng.integers(jobs)), pick(signals), pick([0, rng.random() / 20]))
        for _ in range(rng.integers(1, 4))
    )
    return Schedule(fit, service, faults, stops, seed)


def fit_and_save(fit, environment, folder):
    """What the user's script does."""
    os.environ.update(environment, XDG_CACHE_HOME=str(folder / "cache"))
    os.environ["LEARNOBS_STORE"] = str(folder / "store")
    logging.basicConfig(filename=folder / "log.txt", level=logging.INFO, force=True)
    logging.getLogger("qiskit_ibm_runtime").handlers = logging.getLogger().handlers
    tqdm.set_lock(threading.RLock())  # a killed process would leak the default semaphore
    retry.RETRY_POLICY = retry.RetryPolicy(
        poll_interval=0.002, initial_backoff=0.005, request_timeout=1.0
    )
    X = np.random.default_rng(0).normal(size=(8, 2))
    model = QNNClassifier(
        "layered",
        num_qubits=2,
        num_layers=1,
        observable="diagonal",
        batch_size=4,
        solver=fit.solver,
        backend=fit.backend,
        shots=fit.shots,
        max_qpu_seconds=fit.cap,
        random_state=fit.random_state,
        **SOLVERS[fit.solver],
    )
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model.fit(X, np.arange(8) % 2)
        values = [model.weights_.tolist(), model.observable_.tolist()]
        outcome = {"model": values, "seconds": model.usage_.qpu_seconds}
        write_atomically(folder / "model.json", json.dumps(outcome))
    except BaseException as error:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        logging.error(traceback.format_exc())
        write_atomically(folder / "error.txt", type(error).__name__)
        sys.stderr = io.StringIO()  # the script dies of the error, whose traceback is in the log
        raise


def fit_and_score(environment, path, cap=60):
    """Another script: one job to fit, two to score, and then it saves."""
    os.environ.update(environment)
    sys.stderr, retry.RETRY_POLICY = (
        io.StringIO(),
        retry.RetryPolicy(poll_interval=0.002, initial_backoff=0.005),
    )
    X, y = np.random.default_rng(0).normal(size=(8, 2)), np.arange(8) % 2
    with one_run():
        model = QNNClassifier(backend="ibm", num_qubits=2, shots=32, max_qpu_seconds=cap).fit(X, y)
        for _ in range(2):
            model.score(X, y)
        model.save(path)


def run(schedule):
    """Rerun the fit until it finishes, as its user would. Returns (violations, counts, ledger)."""
    rng, fit = np.random.default_rng(schedule.seed), schedule.fit
    service = {"instances": [Instance("only", devices=("ibm_lagos",))], **schedule.service}
    violations, counts, running = [], Counter(), []
    with TemporaryDirectory() as name, StandIn(**service) as ibm:
        folder = Path(name)
        ibm.faults.update(schedule.faults)
        for route, number, sign, delay in schedule.stops:
            ibm.faults[route, number] = partial(_stop, running, sign, delay)
        while not (folder / "model.json").exists() and counts["processes"] < 12:
            earlier_sessions = len(ibm.sessions)
            process = processes.Process(target=fit_and_save, args=(fit, ibm.environment, folder))
            process.start()
            running[:] = [process]
            process.join()
            running.clear()
            error = _take(folder / "error.txt")
            counts.update(
                ["processes", "killed" if process.exitcode == -9 else error or "finished"]
            )
            with ibm.lock:
                if process.exitcode != -9:
                    mine = ibm.sessions[earlier_sessions:]
                    if any(session.accepting and session.disclosed for session in mine):
                        violations.append("a session was left open")
                if rng.random() < 0.5:  # the rerun comes later
                    ibm.drain()
                    for session in ibm.sessions:
                        session.idle(rng.choice([0, 10, 100]))
                if ibm.billed - sum(_twins(ibm)) > fit.cap + 1e-6:
                    violations.append(f"{ibm.billed:.2f} s were billed, with a cap of {fit.cap}")
            if error == "BudgetError" and ibm.instances[0].limit_seconds:
                ibm.instances[0].limit_seconds = None
            elif error == "BudgetError":
                fit = replace(fit, cap=fit.cap + 60)
            elif error not in ("", "LearnobsError", "KeyboardInterrupt"):
                violations.append(f"it raised {error}")
            if any(
                TOKEN.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file()
            ):
                violations.append("the token was written to a file")
        ibm.drain()
        ibm.outcome = json.loads(_take(folder / "model.json") or "null")
        ibm.log = _take(folder / "log.txt")
    return violations, counts, ibm


@cache
def unbroken(fit):
    return run(Schedule(fit))[2]


def audit(schedule):
    """What went wrong by the stand-in's own ledger, and counts of what happened."""
    violations, counts, ibm = run(schedule)
    if ibm.outcome is None:
        return [*violations, f"it never finished: {ibm.log[-2000:]}"], counts
    fit = replace(schedule.fit, random_state=0)
    reference = unbroken(fit if fit.shots is None else replace(fit, cap=120.0, backend="ibm"))
    paid = Counter(job.fingerprint for job in ibm.completed)
    both_ran = [j for j in ibm.completed if j.twin and j.twin.status == "Completed"]
    if paid.total() - len(both_ran) != len(paid):
        violations.append("a job was paid twice")
    if paid.keys() != {job.fingerprint for job in ibm.completed if job.fetched}:
        violations.append("a finished job was never fetched")
    differences = []
    if len(paid) != len(reference.completed):
        differences.append(f"{len(paid)} jobs finished, not {len(reference.completed)}")
    if schedule.fit.random_state == 0 and ibm.outcome["model"] != reference.outcome["model"]:
        differences.append("the model differs from an unbroken fit's")
    # A fit adapts only if its cap could not pay for all its jobs, at the worst price seen.
    worst = 1.5 * max(job.needs_seconds + bool(job.session) for job in ibm.jobs)
    waste = ibm.billed - sum({job.fingerprint: job.seconds for job in ibm.completed}.values())
    if waste + worst * len(reference.completed) <= schedule.fit.cap:
        violations += differences
    counts["fits cut short by their cap"] += bool(differences)
    if abs(ibm.outcome["seconds"] - ibm.billed) > 0.5:
        violations.append(f"usage_ has {ibm.outcome['seconds']:.2f} s, not {ibm.billed:.2f}")
    used = [job.session for job in ibm.jobs]
    if any(session in used for session in ibm.open_sessions):
        violations.append("a session with a job was left open")
    counts.update(
        {
            "jobs": len(ibm.jobs),
            "twins": len(_twins(ibm)),
            "twins that ran": sum(seconds > 0 for seconds in _twins(ibm)),
            "twins' seconds": sum(_twins(ibm)),
            "sessions": len(ibm.sessions),
            "empty sessions left open": len(ibm.open_sessions),
            "request faults": sum(n < ibm.calls[route] for route, n in schedule.faults),
            "job faults": sum(job.fate is not None for job in ibm.jobs),
        }
    )
    return violations, counts


def _twins(ibm):
    """The seconds billed for each job that was received again: the lesser of the pair's."""
    return [min(job.seconds, job.twin.seconds) for job in ibm.jobs if job.twin]


def _stop(running, sign, delay):
    def send(targets):
        for process in targets:
            if process in running:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, sign)

    threading.Timer(delay, send, [list(running)]).start() if delay else send(list(running))


def _take(path):
    text = path.read_text() if path.exists() else ""
    path.unlink(missing_ok=True)
    return text
