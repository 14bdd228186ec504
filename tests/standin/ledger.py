"""What the stand-in has accepted, run and billed.

Jobs move on when they are polled, so that tests need no sleeping. A session's clock is the real
one, plus the seconds that its jobs would have taken.
"""

import time
from dataclasses import dataclass, field
from math import ceil

from tests.standin import devices

TOKEN = "dummy-token-7c1f09e2b6d84a35"
INTERACTIVE_SECONDS = 60
# Near the published bills, but not the planner's constants: a job, a binding, an execution.
PRICES = 2.45, 0.17e-3, 19e-6


class Refusal(Exception):
    def __init__(self, status, code, message):
        super().__init__(message)
        self.status, self.code = status, code


@dataclass
class Instance:
    name: str
    pricing: str = "paygo"
    devices: tuple = ("ibm_fez",)
    limit_seconds: float | None = None
    allocation_seconds: float | None = None

    @property
    def crn(self):
        return f"crn:v1:bluemix:public:quantum-computing:us-east:a/dummy:{self.name}::"


@dataclass
class Session:
    id: str
    device: str
    mode: str
    max_time: int | None
    disclosed: bool = True  # False if the answer with its id never reached the client
    accepting: bool = True
    elapsed: float = 0.0
    last_tick: float | None = None  # None unless its clock runs

    def idle(self, seconds=0.0):
        """Bring the clock up to date, and add ``seconds`` in which no job ran."""
        if self.last_tick is None:
            return
        now = time.monotonic()
        waited = min(now - self.last_tick + seconds, INTERACTIVE_SECONDS)
        remaining = max((self.max_time or 8 * 3600) - self.elapsed, 0)
        self.elapsed += min(waited, remaining)
        self.last_tick = None if waited == INTERACTIVE_SECONDS else now
        if waited >= remaining:
            self.accepting, self.last_tick = False, None

    @property
    def expired(self):
        return self.max_time is not None and self.elapsed >= self.max_time - 1e-9


@dataclass
class Job:
    id: str
    instance: Instance
    device: str
    session: Session | None
    tags: list
    max_execution_time: int | None
    fingerprint: str
    executions: int
    needs_seconds: float
    qubits: set
    params: dict = field(repr=False)
    fate: str | None = None
    twin: Job | None = None  # the one that this repeats, after a 502 hid it from the client
    status: str = "Queued"
    reason: tuple = (None, None)
    polls: int = 0
    bill_requests: int = 0
    seconds: float = 0.0
    result: str = field(default="", repr=False)
    fetched: bool = False

    @property
    def pending(self):
        return self.status in ("Queued", "Running")

    @property
    def circuits(self):
        """The circuit of each pub as it was received, on the device's qubits."""
        return [item.circuit for item in devices.decode(self.params)[0].items]


@dataclass
class Ledger:
    """Tests set these fields to arrange the service, and read them to see what it billed.

    Attributes:
        queues: Queue lengths by device, for choosing the least busy.
        fates: By a job's number from 0: "fail", "hang" (runs until it is stopped), "cancel" (by
            its user), "expire" (its session runs out first) or "invalid" (it fails validation).
        slowdown: Multiplies each job's seconds before they are rounded up; a list is by job.
        late_bills: How often a finished job's bill is asked for before it is given.
        late_bills_read_zero: Whether a late bill shows as 0 seconds, and not as pending.
        readout_error: The chance that a bit is misread, or that for each of the chip's qubits.
        error_per_gate: The chance that a bit flips, for each two-qubit gate on its qubit.
        rate_window: The seconds in which 5 jobs are accepted; IBM's is 60.
    """

    instances: list = field(default_factory=lambda: [Instance("paid")])
    queues: dict = field(default_factory=dict)
    queued_polls: float = 1
    running_polls: float = 0
    fates: dict = field(default_factory=dict)
    slowdown: float = 1.0
    readout_error: float = 0.0
    error_per_gate: float = 0.0
    max_executions: int = 10_000_000
    rate_window: float = 0.0
    reports_usage: bool = True
    late_bills: float = 0
    late_bills_read_zero: bool = False
    jobs: list = field(default_factory=list)
    sessions: list = field(default_factory=list)
    accepted_at: list = field(default_factory=list)

    @property
    def billed(self):
        """Seconds: wall-clock time for sessions, QPU time for other jobs."""
        dedicated = [session for session in self.sessions if session.mode == "dedicated"]
        for session in dedicated:
            session.idle()
        alone = sum(job.seconds for job in self.jobs if job.session not in dedicated)
        return alone + sum(session.elapsed for session in dedicated)

    @property
    def completed(self):
        return [job for job in self.jobs if job.status == "Completed"]

    @property
    def open_sessions(self):
        return [session for session in self.sessions if session.accepting]

    def exhausted(self, instance):
        return instance.limit_seconds is not None and self.billed >= instance.limit_seconds

    def open_session(self, instance, body):
        if body["mode"] == "dedicated" and instance.pricing == "free":
            raise Refusal(400, 1352, "You are not authorized to run a session on the open plan.")
        name = f"session{len(self.sessions)}"
        self.sessions.append(Session(name, body["backend"], body["mode"], body.get("max_ttl")))
        return self.sessions[-1]

    def close_session(self, session):
        session.idle()
        session.accepting = False
        if not any(job.pending and job.session is session for job in self.jobs):
            session.last_tick = None

    def accept(self, instance, body):
        session = next((s for s in self.sessions if s.id == body.get("session_id")), None)
        if session:
            session.idle()
            if not session.accepting:
                raise Refusal(400, 1217, "Session has been closed.")
        if body["backend"] not in instance.devices:
            raise Refusal(403, 1200, "The instance has no access to this backend.")
        if self.exhausted(instance):
            raise Refusal(409, 1100, "The instance has reached its usage limit.")
        if (
            len(self.accepted_at) >= 5
            and time.monotonic() - self.accepted_at[-5] < self.rate_window
        ):
            raise Refusal(429, 1000, "Too many requests.")
        program, options = devices.decode(body["params"])
        chip = devices.chip(body["backend"])
        for item in program.items:
            if foreign := chip.foreign_instruction(item.circuit):
                raise Refusal(400, 1517, f"Circuits do not match the target: {foreign}.")
        if len(body.get("tags", [])) > 8:
            raise Refusal(400, 1101, "A job has at most 8 tags.")
        bindings = sum(item.size() for item in program.items)
        executions = program.shots * bindings
        if executions > self.max_executions:
            raise Refusal(400, 1520, f"{executions} executions exceed the limit for a job.")
        delay = options.execution.rep_delay or chip.configuration["default_rep_delay"] * 1e-6
        seconds = PRICES[0] + bindings * PRICES[1] + executions * (delay + PRICES[2])
        slowdowns = self.slowdown if isinstance(self.slowdown, list) else [self.slowdown]
        job = Job(
            id=f"job{len(self.jobs)}",
            instance=instance,
            device=body["backend"],
            session=session,
            tags=body.get("tags", []),
            max_execution_time=body.get("cost"),
            fingerprint=devices.fingerprint(program),
            executions=executions,
            needs_seconds=ceil(slowdowns[len(self.jobs) % len(slowdowns)] * seconds),
            qubits=devices.driven_qubits(program),
            params=body["params"],
            fate=self.fates.get(len(self.jobs)),
        )
        self.jobs.append(job)
        self.accepted_at.append(time.monotonic())
        return job

    def poll(self, job):
        job.polls += 1
        if job.status == "Queued" and job.polls > self.queued_polls:
            self._start(job)
        if job.status == "Running" and job.polls > self.queued_polls + self.running_polls:
            self._finish(job)

    def drain(self):
        """Run every pending job, as happens while nobody is polling."""
        for job in self.jobs:
            if job.status == "Queued":
                self._start(job)
            if job.status == "Running":
                self._finish(job)

    def cancel(self, job):
        if not job.pending:
            raise Refusal(409, 1306, "The job is not in a state that can be cancelled.")
        seconds = min(job.needs_seconds, job.max_execution_time or 10_800) / 2
        self._end(job, "Cancelled", seconds if job.status == "Running" else 0.0)

    def _start(self, job):
        session = job.session
        if session:
            session.idle()
        if job.fate == "cancel":
            self.cancel(job)
        elif session and (session.expired or job.fate == "expire"):
            session.accepting = False
            self._end(job, "Failed", 0.0, 1217, "Session has been closed.")
        else:
            job.status = "Running"
            if session:
                session.last_tick = time.monotonic()

    def _finish(self, job):
        limit = job.max_execution_time or 10_800
        if job.session:
            job.session.last_tick = time.monotonic()  # the job's own seconds stand for this time
        if job.fate == "fail":
            self._end(job, "Failed", min(ceil(job.needs_seconds / 2), limit), 9707, "Temporary.")
        elif job.fate == "invalid":
            self._end(job, "Failed", 1, 1517, "Circuits do not match the target definition.")
        elif job.fate == "hang" or job.needs_seconds > limit:
            self._end(job, "Cancelled", limit, 1305, "Ran too long.")
        else:
            # Seeded by content, so that a job sent again measures the same bits.
            seed = int(job.fingerprint, 16)
            job.result = devices.run(job.params, seed, self.readout_error, self.error_per_gate)
            self._end(job, "Completed", job.needs_seconds)

    def _end(self, job, status, seconds, code=None, reason=None):
        job.status, job.seconds, job.reason = status, seconds, (code, reason)
        if session := job.session:
            session.elapsed += seconds
            if session.last_tick is not None:
                session.last_tick = time.monotonic()
            if not session.accepting or session.expired:
                self.close_session(session)
