"""Polling of a job's status, billed seconds and result. This module never submits a job.

All submissions of a job share one tag, so its state can be recovered from IBM after a lost response
or from another process. An unsettled job counts against caps at its time limit until it is billed.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qiskit_learnobs.backends.base import PauliPubResult
from qiskit_learnobs.backends.ibm import retry
from qiskit_learnobs.backends.ibm.account import connect_service
from qiskit_learnobs.backends.ibm.results import decode_result, download_result
from qiskit_learnobs.backends.ibm.retry import JobNotFoundError, ServiceClient, ServiceError
from qiskit_learnobs.backends.store import Booking, Ended, Queued, Store
from qiskit_learnobs.errors import LearnobsError
from qiskit_learnobs.progress import notify, progress_bar

MAX_POLL_ATTEMPTS = 45  # tolerates a 20-minute outage; waiting for a job is not billed
MAX_BILLING_POLLS = 7  # about one minute
_FINAL_STATUSES = ("DONE", "ERROR", "CANCELLED")

_unsettled_trackers: dict[str, JobTracker] = {}  # of this process, by record ID


def create_tracker(booking: Booking, service: Any = None) -> JobTracker:
    """Create a tracker for a stored job. ``service=None`` uses the account that submitted it."""
    remote = booking.record.remote
    service = service or connect_service(remote.get("account"), remote.get("instance"))
    return JobTracker(service, booking)


def poll_unbilled_jobs(store: Store, include_queued: bool = False) -> bool:
    """Poll this process's ended but unbilled jobs once, and return whether any remain unbilled."""
    trackers = [
        tracker
        for tracker in list(_unsettled_trackers.values())
        if tracker.booking.store.folder == store.folder
    ]
    for tracker in trackers:
        if include_queued or tracker.unbilled_job_ids:
            try:
                tracker.refresh(max_attempts=1)
            except LearnobsError:
                _unsettled_trackers.pop(tracker.record.id, None)  # its time limit stays reserved
    return any(tracker.unbilled_job_ids for tracker in trackers)


class JobTracker:
    """A tracker of one stored job. It searches ``instances`` until a submission is found."""

    max_poll_factor = 100  # times RetryPolicy.poll

    def __init__(self, service: Any, booking: Booking) -> None:
        self.service, self.booking, self.record = service, booking, booking.record
        self.client = ServiceClient(service)
        self.instances = [self.record.remote.get("instance")]
        self.jobs: dict[str, Any] = {}
        self.failures: list[str] = []
        self.may_have_unseen_job = True

    @property
    def unbilled_job_ids(self) -> list[str]:
        """The IDs of the submissions that have ended but have no billed seconds yet."""
        return [job_id for job_id, ended in self.record.ended.items() if ended.seconds is None]

    def get_pub_results(self) -> list[PauliPubResult]:
        """Wait for the job, and return one result per pub in ``booking.requests``."""
        return decode_result(self.result(), self.booking.requests, self.record)

    def result(self) -> Any:
        """Wait for the job, and return the Sampler result."""
        _unsettled_trackers.pop(self.record.id, None)
        job = self._wait_for_job()
        result = self.client(
            lambda: download_result(job, self.record),
            retry.TRANSFER_TIMEOUT_FACTOR,
            MAX_POLL_ATTEMPTS,
        )
        if not result:
            self.record.ended[job.job_id()].status = "ERROR"  # so that a rerun resubmits the job
            self.save_record()
            raise LearnobsError(f"The result of job {job.job_id()} is no longer available at IBM.")
        return result

    def refresh(self, max_attempts: int = 4) -> None:
        """Update the record without waiting for the job."""
        self.booking.reload()
        for job_id in self.unbilled_job_ids:
            self._refresh_billed_seconds(job_id, max_attempts)
        store, record, ended_count = self.booking.store, self.record, len(self.record.ended)
        # While the owner is alive, an unlisted submission may still be in flight.
        is_owned = not (store.is_abandoned(record) or store.has_ended(record))
        if (
            record.limit
            and not self._poll_jobs(max_attempts)
            and (len(record.ended) > ended_count or not is_owned)
        ):
            record.limit = 0
        self.save_record()

    def cancel_all_jobs(self) -> None:
        """Cancel every submission on the user's behalf. A call waiting for the job then raises."""
        for job_id in [job_id for job_id in self.record.sent if job_id not in self.record.ended]:
            self.client(self._get_job(job_id).cancel, max_attempts=4)
            del self.jobs[job_id]
        self.refresh()

    def save_record(self) -> None:
        self.booking.save()
        if not self.record.unsettled:
            _unsettled_trackers.pop(self.record.id, None)

    def wait_for_billing(self, is_within_budget: Callable[[], bool]) -> None:
        """Poll unbilled jobs until the seconds they release satisfy ``is_within_budget()``."""
        for attempt in range(MAX_BILLING_POLLS):
            if is_within_budget():
                return
            with suppress(ServiceError):
                self.refresh(max_attempts=1)  # this job's failed submissions may be unbilled too
            if not (
                poll_unbilled_jobs(self.booking.store, include_queued=True) or self.unbilled_job_ids
            ):
                return
            retry.sleep_with_backoff(attempt)

    def register_if_unsettled(self) -> None:
        """Register the job with `poll_unbilled_jobs` if it still has reserved seconds."""
        if self.record.unsettled:
            booking = Booking(self.booking.store, self.record, ())
            _unsettled_trackers[self.record.id] = JobTracker(self.service, booking)

    def _wait_for_job(self) -> Any:
        interval, record = retry.RETRY_POLICY.poll_interval, self.record
        with progress_bar("IBM", bar_format="{desc} [{elapsed}]", miniters=0) as bar:
            while True:
                pending = self._poll_jobs()
                if record.limit and not pending and self.may_have_unseen_job:
                    # A submission whose response was lost may not be listed yet.
                    retry.sleep_with_backoff(2)
                    pending = self._poll_jobs()
                done = record.having("DONE")
                if not pending:
                    record.limit = 0
                    self.save_record()
                    self._on_all_jobs_ended()
                    if done:
                        return self._get_job(done[0])
                if not done:
                    self._raise_if_cancelled(pending)
                if not pending:
                    self._handle_missing_job(bar)
                    continue
                primary_id = min(
                    pending,
                    key=lambda job_id: (pending[job_id] != "RUNNING", job_id in record.dropped),
                )
                self._cancel_jobs([job_id for job_id in pending if done or job_id != primary_id])
                if not self.booking.wait and not done:
                    raise Queued
                self._show_status(bar, f"job {primary_id} is {pending[primary_id].lower()}")
                time.sleep(interval)
                interval = min(
                    1.3 * interval, self.max_poll_factor * retry.RETRY_POLICY.poll_interval
                )

    def _handle_missing_job(self, bar: Any) -> None:
        """Handle the case that no submission is pending or done."""
        cause = self.failures[-1] if self.failures else "It failed, or never reached IBM."
        raise LearnobsError(f"Job {self.record.id} has no result. {cause} Submit it again.")

    def _on_all_jobs_ended(self) -> None:
        """Handle a poll that finds no pending submission. Subclasses override this."""

    def _on_job_ended(self, job_id: str, seconds: float) -> None:
        """Handle the end of a submission. Subclasses override this."""

    def _poll_jobs(self, max_attempts: int = MAX_POLL_ATTEMPTS) -> dict[str, str]:
        """Bill the submissions that have ended, and return the status of the others by job ID."""
        record, jobs = self.record, self.client(self._list_tagged_jobs, max_attempts=max_attempts)
        for job in jobs:
            self._register_job(job)
        # Use IBM's order: the older of two duplicates starts first, so it is the one to keep.
        record.sent = list(dict.fromkeys([*(job.job_id() for job in jobs), *record.sent]))
        self.save_record()
        pending = {}
        for job_id in [job_id for job_id in record.sent if job_id not in record.ended]:
            try:
                job = self._get_job(job_id)
            except JobNotFoundError:
                seconds = record.estimate.qpu_seconds
                record.ended[job_id] = Ended(status="CANCELLED", seconds=seconds)
                continue
            if (status := self.client(job.status, max_attempts=max_attempts)) in _FINAL_STATUSES:
                self._finalize_job(job, status, max_attempts)
            else:
                pending[job_id] = status
        return pending

    def _list_tagged_jobs(self) -> list[Any]:
        """List the job's submissions, oldest first."""
        tag = self.record.tag
        options = {"descending": False, "include_mocks": self.record.device.startswith("mock_")}
        return [
            job
            for instance in self.instances
            for job in self.service.jobs(limit=100, job_tags=[tag], instance=instance, **options)
            if tag in (job.tags or ())
        ]

    def _register_job(self, job: Any) -> None:
        self.jobs[job.job_id()] = job
        if job.job_id() not in self.record.sent:
            self.record.sent.append(job.job_id())
            self.may_have_unseen_job = False

    def _get_job(self, job_id: str) -> Any:
        if job_id not in self.jobs:
            self.jobs[job_id] = self.client(lambda: self.service.job(job_id))
        return self.jobs[job_id]

    def _finalize_job(self, job: Any, status: Any, max_attempts: int) -> None:
        record, job_id = self.record, job.job_id()
        reason = " ".join(self.client.redact_tokens(job.error_message() or "").split())
        is_duplicate = status == "DONE" and bool(record.having("DONE"))
        ended = Ended(status=status, seconds=None, limit=record.limit)
        for attempt in range(min(max_attempts, 3)):
            if self._fetch_billed_seconds(job, ended, max_attempts):
                break
            retry.sleep_with_backoff(attempt)
        if "longer than maximum execution time" in reason:
            record.ran_out = max(record.ran_out, ended.seconds or ended.limit)
        if status == "ERROR":
            self.failures.append(reason or f"Job {job_id} failed.")
        if ended.seconds and (is_duplicate or (status == "CANCELLED" and job_id in record.dropped)):
            notify(
                f"Job {job_id} was a duplicate or was no longer needed, but ran before it could be "
                f"cancelled. Its {ended.seconds:.1f} QPU seconds are counted."
            )
        estimated_seconds = 0.0 if status == "CANCELLED" else record.estimate.qpu_seconds
        self._on_job_ended(job_id, estimated_seconds if ended.seconds is None else ended.seconds)
        record.ended[job_id] = ended
        self.save_record()

    def _refresh_billed_seconds(self, job_id: str, max_attempts: int) -> None:
        with suppress(JobNotFoundError):
            self._fetch_billed_seconds(
                self._get_job(job_id), self.record.ended[job_id], max_attempts
            )

    def _fetch_billed_seconds(self, job: Any, ended: Ended, max_attempts: int) -> bool:
        """Set ``ended.seconds`` from the job's metrics. Return False if billing is pending."""
        try:
            usage = self.client(job.metrics, max_attempts=max_attempts).get("usage") or {}
        except ServiceError as error:
            if error.retryable:
                raise
            return True
        seconds = usage.get("qpu_charge_time_seconds")
        if usage.get("status") == "pending" or (seconds == 0 and ended.status == "DONE"):
            return False
        ended.seconds = 0.0 if seconds is None and ended.status == "CANCELLED" else seconds
        return True

    def _raise_if_cancelled(self, pending: dict[str, str]) -> None:
        record = self.record
        job_ids = [job_id for job_id in record.having("CANCELLED") if job_id not in record.dropped]
        if job_ids:
            record.dropped += job_ids
            self.save_record()
            self._cancel_jobs(list(pending))
            raise LearnobsError(
                f"Job {job_ids[0]} was cancelled or deleted at IBM, so the run has stopped."
            )

    def _cancel_jobs(self, job_ids: list[str]) -> None:
        for job_id in job_ids:
            if job_id not in self.record.dropped:
                self.record.dropped.append(job_id)
                self.save_record()
            with suppress(ServiceError):  # the job may have just finished; the next poll checks
                self.client.call_once(self._get_job(job_id).cancel)
            self.jobs.pop(job_id, None)  # the job object caches CANCELLED without querying IBM

    def _show_status(self, bar: Any, status: str) -> None:
        text = f"{self.record.device}: {status}"
        if self.booking.budget is not None:
            cap = self.booking.budget.tightest()
            billed_seconds = max(cap.spent - sum(cap.unsettled.values()), 0)
            text += f"; {billed_seconds:.1f} of {cap.seconds:g} QPU seconds spent"
        if text != getattr(bar, "desc", ""):
            logging.getLogger("qiskit_learnobs").info(text)
        bar.set_description_str(text, refresh=False)
        bar.update(0)
