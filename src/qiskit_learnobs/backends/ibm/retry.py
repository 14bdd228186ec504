"""Timeouts, retries and token redaction for calls to the Runtime client.

Most of the client's requests have no read timeout, so each call runs in a daemon thread that can be
abandoned. The thread also isolates the call from any enclosing ``with Session(...)`` block.
"""

import re
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import Context
from dataclasses import dataclass
from threading import Thread
from typing import Any

from qiskit_ibm_runtime.exceptions import IBMRuntimeError, RuntimeJobNotFound

from qiskit_learnobs.errors import LearnobsError
from qiskit_learnobs.progress import notify


@dataclass(frozen=True)
class RetryPolicy:
    """Intervals and timeouts, in seconds.

    Attributes:
        poll_interval: Initial interval between polls of a job. Grows to at most 100 times that.
        initial_backoff: Backoff after the first error. Doubles up to 30 times that.
        request_timeout: Timeout of a small request. Doubles with each attempt, up to 8 times that.
    """

    poll_interval: float = 0.1
    initial_backoff: float = 1.0
    request_timeout: float = 20.0


RETRY_POLICY = RetryPolicy()
MAX_ATTEMPTS = 12  # 3.5 minutes of backoff in total
TRANSFER_TIMEOUT_FACTOR = 6  # for uploads and downloads


class ServiceError(LearnobsError):
    """A failed service call. If ``retryable``, the same call may succeed later."""

    def __init__(self, message: str, retryable: bool = False) -> None:
        super().__init__(message)
        match = re.search(r"\b(4\d\d) Client Error", message)
        self.http_status = int(match[1]) if match else None
        self.retryable = retryable and self.http_status in (None, 408, 429)

    def has_code(self, code: int) -> bool:
        """Check for an IBM error code, which the Runtime client exposes only in the message."""
        return re.search(rf"code\W{{1,6}}{code}\b", str(self)) is not None


class JobNotFoundError(ServiceError):
    """The error raised for a job that was deleted or belongs to another instance."""


def sleep_with_backoff(attempt: int) -> None:
    time.sleep(RETRY_POLICY.initial_backoff * min(2 ** (attempt - 1), 30))


class ServiceClient:
    """A wrapper for calls made with the account of ``service``, which is None before login."""

    def __init__(self, service: Any = None) -> None:
        self._service = service

    def call_once[T](
        self, function: Callable[[], T], timeout_factor: float = 1, creates_resource: bool = False
    ) -> T:
        """Return ``function()``, or raise `ServiceError` if it fails or times out.

        Args:
            function: The call to the Runtime client.
            timeout_factor: The timeout, as a multiple of ``RETRY_POLICY.request_timeout``.
            creates_resource: Whether the call creates a job or a session. If so, the timeout is
                extended while the process uses CPU, and Ctrl-C waits so the call can be undone.
        """
        future: Future[T] = Future()
        try:
            Thread(
                target=Context().run, args=(self._run_call, function, future), daemon=True
            ).start()
            timeout, is_busy = RETRY_POLICY.request_timeout * timeout_factor, True
            while is_busy and not future.done():
                start = time.process_time()
                wait([future], timeout)
                is_busy = creates_resource and time.process_time() - start > timeout / 20
        except KeyboardInterrupt:
            wait([future], RETRY_POLICY.request_timeout if creates_resource else 0)
            raise
        if not future.done():
            raise ServiceError(f"The request to IBM timed out after {timeout:g} s.", retryable=True)
        return future.result()

    def __call__[T](
        self, function: Callable[[], T], timeout_factor: float = 1, max_attempts: int = MAX_ATTEMPTS
    ) -> T:
        """Repeat `call_once` after retryable errors. ``function`` must be idempotent."""
        for attempt in range(1, max_attempts):
            try:
                return self.call_once(function, timeout_factor * min(2 ** (attempt - 1), 8))
            except ServiceError as error:
                if not error.retryable:
                    raise
                if attempt == 4:
                    notify(f"IBM is unreachable; retrying. {error}")
            sleep_with_backoff(attempt)
        return self.call_once(function, timeout_factor * min(2 ** (max_attempts - 1), 8))

    def redact_tokens(self, text: str) -> str:
        if self._service is not None:
            text = text.replace(self._service.active_account()["token"], "***")
        return re.sub(r"(?i)\b(apikey|bearer)([ =:]+)[\w.~+/-]+", r"\1\2***", text)

    def _run_call[T](self, function: Callable[[], T], future: Future[T]) -> None:
        try:
            future.set_result(function())
        except LearnobsError as error:
            future.set_exception(error)
        except RuntimeJobNotFound:
            future.set_exception(JobNotFoundError("The job was not found at IBM."))
        except Exception as error:
            # Never chain the original exception: it references the request and its headers.
            retryable = isinstance(error, IBMRuntimeError | OSError) or hasattr(
                error, "status_code"
            )
            text = " ".join(self.redact_tokens(str(getattr(error, "message", error))).split())
            future.set_exception(ServiceError(f"{type(error).__name__}: {text}", retryable))
        except BaseException as error:
            future.set_exception(error)
