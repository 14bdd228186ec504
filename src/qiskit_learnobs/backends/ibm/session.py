"""Lifecycle and wall-clock billing of Runtime sessions and batches.

A managed session (one that this package opens) lasts for at most one `Call`, so no time is billed
between calls. Each job is billed separately, and the remaining session time as a `Stint`.
"""

import time
from contextlib import suppress
from math import ceil, floor, inf
from typing import Any

from qiskit_ibm_runtime import Batch, Session

from qiskit_learnobs.backends.budget import Budget, locked
from qiskit_learnobs.backends.ibm.retry import ServiceClient, ServiceError
from qiskit_learnobs.backends.store import Call, Stint, Store, new_id
from qiskit_learnobs.errors import LearnobsError
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.progress import notify

_SESSION_CLASSES = {"session": Session, "batch": Batch}
_SESSION_CLOSED_CODE, _UNSUPPORTED_MODE_CODE = 1217, 1352  # IBM's error codes


class SessionManager:
    """The execution mode of jobs: "job", "batch" or "session", or else ``user_session``."""

    def __init__(self, backend: Any, mode: str, user_session: Any = None) -> None:
        self.backend, self.client = backend, ServiceClient(backend.service)
        self.user_session, self.mode = user_session, mode
        if user_session is not None:
            self.mode = "batch" if isinstance(user_session, Batch) else "session"
        self.inter_job_seconds = 1.0 if self.mode == "session" else 0.0  # which IBM bills
        self.max_poll_factor = 5 if self.mode == "session" else 100  # times RetryPolicy.poll
        self.stints: dict[str, Stint] = {}
        self.sessions: dict[str, Any] = {}
        self.sessions_to_close: list[Any] = []
        self.active_key: str | None = None
        self.max_job_seconds = inf  # for a job that starts just before the managed session expires
        self.max_time = 0  # of the managed session, if it stays open between jobs
        self.user_session_seconds: float | None = None  # its usage when the last run ended
        self.start_times: dict[str, float] = {}

    def begin_run(self, store: Store, call: Call, budget: Budget) -> None:
        self.store, self.call, self.budget = store, call, budget
        self.stints, self.active_key = {}, None
        for key, stint in call.stints.items():
            budget.bill(key, stint.usage)
            if not stint.settled:
                self.stints[key] = stint
                with suppress(ServiceError):  # IBM deletes old sessions
                    self.sessions[key] = self._fetch_session(stint)
                    self.sessions_to_close += [self.sessions[key]] if stint.ours else []
        self.close()

    def acquire_mode(self, time_limit: int) -> tuple[Any, str | None]:
        """Return the primitive's ``mode`` and the `Stint` key for a job of ``time_limit`` s."""
        if self.mode == "job":
            return self.backend, None
        if self.active_key and time_limit > self.max_job_seconds:
            self.close()
        self.refresh_usage()
        if self.active_key is None:
            key = new_id()
            session = self.user_session or self._open_session(key, time_limit)
            stint = Stint(id=session.session_id, mode=self.mode, ours=self.user_session is None)
            if not stint.ours and self.mode == "session":
                if (seconds := self.user_session_seconds) is None:
                    seconds = self.client(session.usage)
                stint.before = stint.elapsed = seconds or 0.0
            self.stints[key], self.sessions[key] = stint, session
            self.active_key = key
            self._save_stint(key)
        return self.sessions[self.active_key], self.active_key

    def on_job_submitted(self, is_last: bool) -> None:
        """Close early if possible: a closed session runs its queued job and bills no idle time."""
        if is_last or not self.max_job_seconds:
            self.close()

    def handle_error(self, error: ServiceError) -> bool:
        """Recover from a session-related ``error``, and return whether a retry may succeed."""
        if error.has_code(_UNSUPPORTED_MODE_CODE) and self.user_session is None:
            notify(f"This IBM plan does not support mode {self.mode!r}; using mode 'job'.")
            self.mode = "job"
        elif error.has_code(_SESSION_CLOSED_CODE) or "session is closed" in str(error):
            if self.user_session is not None:
                raise LearnobsError(f"The {self.mode} passed as backend is closed. Pass a new one.")
            self.close()
        elif (
            error.http_status == 429
            and self.mode == "session"
            and self.active_key in self.start_times
        ):
            self.close()  # a started session would bill the wait for IBM's rate limit
        else:
            return False
        return True

    def record_job_usage(self, key: str | None, job_id: str, seconds: float) -> None:
        """Attribute ``seconds`` of the session's time to a job that has ended."""
        if key in self.stints:
            self.stints[key].jobs[job_id] = seconds
            self.start_times.setdefault(key, time.time() - seconds)
            self._save_stint(key)

    def refresh_usage(self, max_attempts: int = 4) -> None:
        """Update the billed seconds. A closed session's are final once no job is pending."""
        has_pending_jobs = any(self.call.jobs.values())
        for key, stint in list(self.stints.items()):
            session = self.sessions.get(key)
            if stint.mode == "session" and session is not None:
                with suppress(ServiceError):
                    stint.elapsed = max(
                        stint.elapsed, self._fetch_elapsed_seconds(key, max_attempts)
                    )
                if session is self.user_session:
                    self.user_session_seconds = stint.elapsed
            stint.settled = not (
                has_pending_jobs or key == self.active_key or session in self.sessions_to_close
            )
            self._save_stint(key)
            if stint.settled:
                del self.stints[key]

    def close(self) -> None:
        """Close the managed sessions. Their queued jobs still run."""
        for session in list(self.sessions_to_close):
            try:
                self.client(session.close, max_attempts=4)
                self.sessions_to_close.remove(session)
            except ServiceError as error:
                notify(f"Could not close session {session.session_id}; it will expire. {error}")
        if self.user_session is None and (key := self.active_key):
            self.active_key = None
            self._save_stint(key)

    def end_run(self) -> None:
        self.close()
        self.active_key = None
        self.refresh_usage(max_attempts=2)

    def _open_session(self, key: str, time_limit: int) -> Any:
        budget, session_class = self.budget, _SESSION_CLASSES[self.mode]
        max_time, self.max_job_seconds = None, inf
        if self.mode == "session":
            with locked():
                # A job that starts before max_time runs to completion, so both must fit the cap.
                remaining = floor(budget.left)
                preferred = max(ceil(2 * budget.plan.qpu_seconds) + 30, time_limit)
                available = remaining - time_limit if remaining >= 2 * time_limit else remaining
                max_time = max(min(preferred, available), 1)
                self.max_job_seconds = max(remaining - max_time, 0)
                self.max_time = max_time if self.max_job_seconds and budget.plan.jobs > 1 else 0
                budget.bill(key, Usage(), self.max_time)
        try:
            self.client.call_once(
                lambda: self.sessions_to_close.append(session_class(self.backend, max_time)),
                creates_resource=True,
            )
        except BaseException:
            budget.bill(key, Usage())
            raise
        return self.sessions_to_close[-1]

    def _fetch_elapsed_seconds(self, key: str, max_attempts: int) -> float:
        """Return the usage that IBM reports, or else local time since the first job started."""
        reported = self.client(self.sessions[key].usage, max_attempts=max_attempts)
        now = time.time()
        return reported or self.stints[key].before + now - self.start_times.get(key, now)

    def _fetch_session(self, stint: Stint) -> Any:
        return self.client(
            lambda: _SESSION_CLASSES[stint.mode].from_id(stint.id, self.backend.service),
            max_attempts=4,
        )

    def _save_stint(self, key: str) -> None:
        """Bill and store a stint, reserving the time an open session can idle to ``max_time``."""
        self.call.stints[key] = stint = self.stints[key]
        is_open = key == self.active_key and stint.mode == "session"
        reserved_seconds = max(self.max_time - stint.elapsed, 0.0) if is_open else 0.0
        self.budget.bill(key, stint.usage, reserved_seconds)
        if self.active_key in (key, None):
            self.budget.prepaid = reserved_seconds
        self.store.hold(self.call)
