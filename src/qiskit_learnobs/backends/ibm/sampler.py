"""A Sampler that runs one stored job on Runtime's ``Sampler``, exactly once."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from qiskit.primitives import BaseSamplerV2, SamplerPub
from qiskit_ibm_runtime import Sampler, SamplerOptions

from qiskit_learnobs.backends.base import PauliPubResult
from qiskit_learnobs.backends.ibm.results import decode_result
from qiskit_learnobs.backends.ibm.submission import RuntimeSubmitter
from qiskit_learnobs.backends.primitives import FinishedJob


class RuntimeSampler(BaseSamplerV2):
    """A Sampler whose every job is capped, tagged, and stored before it returns.

    Attributes:
        options: The options of Runtime's ``Sampler``.
        submitter: Holds the store's record of the next job, and submits it.
        stored: What the latest job wrote to the store.
    """

    def __init__(self, options: SamplerOptions) -> None:
        self.options = options
        self.submitter: RuntimeSubmitter | None = None
        self.stored: list[PauliPubResult] = []

    def run(self, pubs: Iterable[Any], *, shots: int | None = None) -> FinishedJob:
        """Submit the job of the ``submitter``, wait for it, and store its result."""
        submitter, self.submitter = self.submitter, None
        assert submitter is not None and shots is not None
        plain = [SamplerPub(pub.circuit, pub.parameter_values, validate=False) for pub in pubs]
        booking = submitter.booking
        result = submitter.run_job(
            partial(self._submit, plain, shots, booking.record.tag), len(plain)
        )
        self.stored = decode_result(result, booking.requests, booking.record)
        booking.finish(self.stored)
        return FinishedJob(result)

    def split_shots(self, shots: int) -> tuple[int, int]:
        """Return the number of twirled circuits and the shots of each, by Runtime's rule."""
        options = self.options.twirling
        if not (options.enable_gates or options.enable_measure):
            return 1, shots
        count, shots_each = options.num_randomizations, options.shots_per_randomization
        if shots_each == "auto":
            shots_each = max(64, -(-shots // 32)) if count == "auto" else -(-shots // count)
        return max(-(-shots // shots_each), 1 if count == "auto" else count), shots_each

    def _submit(
        self, pubs: list[SamplerPub], shots: int, tag: str, mode: Any, time_limit: int
    ) -> Any:
        options, (count, shots_each) = self.options.model_copy(deep=True), self.split_shots(shots)
        options.max_execution_time = time_limit
        options.environment.job_tags = [*options.environment.job_tags, tag]
        options.twirling.num_randomizations = count
        options.twirling.shots_per_randomization = shots_each
        return Sampler(mode=mode, options=options).run(pubs, shots=count * shots_each)
