"""Exactly-once job execution across network failures and process restarts.

One loop handles new jobs, retries, duplicates and resumed runs: poll, then wait, cancel or submit.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from math import ceil, floor
from typing import Any

from qiskit_learnobs.backends.budget import Budget, awaiting, is_awaited, locked
from qiskit_learnobs.backends.ibm import retry
from qiskit_learnobs.backends.ibm.retry import ServiceError
from qiskit_learnobs.backends.ibm.session import SessionManager
from qiskit_learnobs.backends.ibm.tracking import JobTracker
from qiskit_learnobs.backends.store import Booking
from qiskit_learnobs.errors import BudgetError, LearnobsError
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.progress import notify

MAX_FAILURES = 3
_VALIDATION_ERROR = re.compile(r"code\W{1,6}15\d\d\b")  # IBM's error codes 1500 to 1599

type SubmitFunction = Callable[[Any, int], Any]


class NotSubmittedError(Exception):
    """The signal that no submission is pending or done, and `run_job` has not been called."""


class RuntimeSubmitter(JobTracker):
    """A `JobTracker` that also submits its job, with a time limit <= ``max_execution_time``."""

    def __init__(self, booking: Booking, sessions: SessionManager, max_execution_time: int) -> None:
        super().__init__(sessions.backend.service, booking)
        self.budget = booking.budget or Budget(billed=True)
        self.sessions, self.max_execution_time = sessions, max_execution_time
        self.max_poll_factor = sessions.max_poll_factor
        self.submit_job: SubmitFunction | None = None
        self.submit_errors: list[ServiceError] = []  # since the last accepted submission
        self.is_finished = False
        self._reservation_lock = ExitStack()  # held while the job's time limit is reserved

    def run_job(self, submit_job: SubmitFunction, pub_count: int) -> Any:
        """Return the result of the job that ``submit_job(mode, time_limit)`` submits."""
        self.submit_job, self.pub_count, self.is_finished = submit_job, pub_count, False
        return self.result()

    def result(self) -> Any:
        try:
            if self.record.limit:
                self._reservation_lock.enter_context(awaiting(self.record.id))
            return super().result()
        except KeyboardInterrupt:
            self.is_finished = True
            with suppress(ServiceError):
                self._cancel_queued_jobs()
            raise
        finally:
            self.is_finished = True
            self._reservation_lock.close()
            self.register_if_unsettled()

    def _on_all_jobs_ended(self) -> None:
        self.sessions.refresh_usage()

    def _on_job_ended(self, job_id: str, seconds: float) -> None:
        self.sessions.record_job_usage(self.record.session, job_id, seconds)

    def _register_job(self, job: Any) -> None:
        if job.job_id() not in self.record.sent:
            self.submit_errors = []
        super()._register_job(job)

    def _cancel_queued_jobs(self) -> None:
        """Cancel queued submissions. A running one is already billed, so a rerun collects it."""
        pending = self._poll_jobs(2)
        self._cancel_jobs([job_id for job_id, status in pending.items() if status != "RUNNING"])
        if not self._poll_jobs(2) and not self.may_have_unseen_job:
            self.record.limit = 0
            self.save_record()

    def _handle_missing_job(self, bar: Any) -> None:
        if (submit_job := self.submit_job) is None:
            raise NotSubmittedError
        self._reservation_lock.close()
        self._prepare_retry(bar)
        while True:
            remaining_seconds = self.budget.left
            try:
                return self._attempt_submission(submit_job)
            except BudgetError:
                if not self._may_fit_later() and self.budget.left < remaining_seconds + 1:
                    raise
            self.sessions.close()
            self._show_status(bar, "waiting for other jobs under this cap to be billed")
            retry.sleep_with_backoff(3)

    def _may_fit_later(self) -> bool:
        """Check whether the job may fit once other threads or workers release reserved seconds."""
        budget, reserved = self.budget, self.budget.unsettled
        required_seconds = max(budget.plan.qpu_seconds, self.record.estimate.qpu_seconds)
        may_fit = required_seconds <= budget.left + sum(reserved.values())
        return may_fit and self.booking.wait and any(map(is_awaited, reserved))

    def _attempt_submission(self, submit_job: SubmitFunction) -> None:
        record, budget, sessions = self.record, self.budget, self.sessions
        expected_seconds = ceil(
            max(record.estimate.qpu_seconds * budget.overrun, record.ran_out + 1) - 1e-9
        )
        if self.max_execution_time < expected_seconds:
            raise LearnobsError(
                f"The next job needs about {expected_seconds:,} QPU seconds, which exceeds "
                f"max_execution_time={self.max_execution_time}. It was not submitted."
            )
        usage = replace(record.estimate, qpu_seconds=expected_seconds)
        self.wait_for_billing(lambda: budget.fits(usage) and budget.fits(budget.plan))
        budget.before_sending()
        self._check_cap(usage)
        self._check_instance_limit(expected_seconds)
        # The overhead of 0.036 s per distinct circuit comes from a single user report.
        preferred_limit = min(
            ceil(1.5 * expected_seconds + 5 + 0.036 * self.pub_count), self.max_execution_time
        )
        try:
            mode, record.session = sessions.acquire_mode(preferred_limit)
            with locked():
                self._check_cap(usage)
                # Keep budget for the rest of the plan, in case this job hangs or is billed late.
                later_seconds = budget.margin * max(budget.plan.qpu_seconds - expected_seconds, 0)
                min_limit = ceil(budget.margin * expected_seconds)
                time_limit = min(
                    preferred_limit,
                    max(floor(budget.left - later_seconds), min_limit),
                    floor(budget.left + 1e-9),
                )
                self._reservation_lock.enter_context(awaiting(record.id))
                record.limit = time_limit
                try:
                    self.save_record()
                except LearnobsError:
                    record.limit = 0
                    raise
            self.may_have_unseen_job = True
            timeout_factor = retry.TRANSFER_TIMEOUT_FACTOR * (1 + len(self.submit_errors))
            job = self.client.call_once(
                lambda: self._submit_or_cancel(submit_job, mode, time_limit),
                timeout_factor,
                creates_resource=True,
            )
            self._register_job(job)
            record.remote["instance"], self.instances = job.instance, [job.instance]
            self.save_record()
            sessions.on_job_submitted(is_last=budget.plan.jobs <= 1 or not self.booking.wait)
        except ServiceError as error:
            self.submit_errors.append(error)  # raised only after a poll shows that no job exists

    def _check_cap(self, usage: Usage) -> None:
        if usage.qpu_seconds > self.budget.left + 1e-9 or not self.budget.fits(
            replace(usage, jobs=0, qpu_seconds=0)
        ):
            raise self.budget.refusal(usage, "The job was not submitted.")

    def _submit_or_cancel(self, submit_job: SubmitFunction, mode: Any, time_limit: int) -> Any:
        job = submit_job(mode, time_limit)
        if self.is_finished and job.job_id() not in self.record.sent:
            job.cancel()  # this call timed out earlier and was abandoned
        return job

    def _prepare_retry(self, bar: Any) -> None:
        """Back off after a failed job or submission, or raise if it must not be retried."""
        if self.failures and _VALIDATION_ERROR.search(self.failures[-1]):
            raise LearnobsError(f"IBM rejected the job as invalid. {self.failures[-1]}")
        if len(self.failures) >= MAX_FAILURES:
            raise LearnobsError(f"A job failed {len(self.failures)} times. {self.failures[-1]}")
        if self.submit_errors:
            error = self.submit_errors[-1]
            retryable = self.sessions.handle_error(error) or error.retryable
            if not retryable or len(self.submit_errors) >= retry.MAX_ATTEMPTS:
                self._check_instance_limit(0)
                raise LearnobsError(f"Job submission to IBM failed. {error}")
            is_rate_limited = error.http_status == 429
            self._show_status(
                bar,
                "waiting for IBM's limit of 5 jobs per minute" if is_rate_limited else "retrying",
            )
            retry.sleep_with_backoff(len(self.submit_errors))
        elif self.failures:
            notify(f"{self.failures[-1]} Retrying.")
            retry.sleep_with_backoff(len(self.failures))

    def _check_instance_limit(self, seconds: float) -> None:
        """Raise `BudgetError` if the instance's usage limit leaves less than ``seconds``.

        The Runtime client would only warn, and the job would stay queued for weeks. An allocation
        is not checked, because an instance may exceed it.
        """
        usage = self.client(self.service.usage)
        has_limit = usage.get("usage_limit_seconds")
        remaining = usage.get("usage_remaining_seconds") if has_limit else None
        if usage.get("usage_limit_reached"):
            remaining = 0
        if remaining is not None and (remaining < seconds or not remaining):
            error = BudgetError(
                f"The IBM instance's usage limit leaves {remaining:,.1f} QPU seconds, but the next "
                f"job needs about {max(seconds, self.record.estimate.qpu_seconds):,.1f}."
            )
            error.of_instance = True
            raise error
