"""The one `Backend` for IBM hardware, so that every job is capped and stored.

It runs our Estimator on Runtime's ``Sampler``. A Runtime ``Estimator`` that the user passes
contributes its mode and its options.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
from qiskit.primitives import BackendEstimatorV2
from qiskit.transpiler import Target
from qiskit_ibm_runtime import Estimator, IBMBackend, Sampler, SamplerOptions, Session

from qiskit_learnobs.backends import introspection
from qiskit_learnobs.backends.base import (
    REFIT_ADVICE,
    JobRequest,
    PauliPubResult,
    RemoteBackend,
    Tiles,
)
from qiskit_learnobs.backends.budget import Budget
from qiskit_learnobs.backends.estimator_backend import (
    MAX_JOB_EXECUTIONS,
    EstimatorBackend,
    EstimatorProgram,
)
from qiskit_learnobs.backends.ibm import tracking
from qiskit_learnobs.backends.ibm.account import (
    DeviceNotFoundError,
    find_backend,
    get_repetition_delay,
)
from qiskit_learnobs.backends.ibm.mitigation import Mitigation
from qiskit_learnobs.backends.ibm.options import (
    check_program,
    read_default_shots,
    read_estimator_options,
    read_profile_options,
)
from qiskit_learnobs.backends.ibm.results import list_used_qubits
from qiskit_learnobs.backends.ibm.retry import ServiceClient
from qiskit_learnobs.backends.ibm.sampler import RuntimeSampler
from qiskit_learnobs.backends.ibm.session import SessionManager
from qiskit_learnobs.backends.ibm.submission import NotSubmittedError, RuntimeSubmitter
from qiskit_learnobs.backends.layout import PlacementOptions
from qiskit_learnobs.backends.profiles import Profile
from qiskit_learnobs.backends.sampler_estimator import PauliGroup, SamplerEstimator
from qiskit_learnobs.backends.store import Booking, Call, Record, Store
from qiskit_learnobs.backends.stored_sampler import drop_stored_surplus
from qiskit_learnobs.backends.tiled_sampler import TiledSampler
from qiskit_learnobs.circuits import Program
from qiskit_learnobs.circuits.instructions import NON_GATES
from qiskit_learnobs.circuits.layout import Layout
from qiskit_learnobs.circuits.lowering import LoweringMode
from qiskit_learnobs.errors import LearnobsError
from qiskit_learnobs.limits import DEFAULT_SHOTS
from qiskit_learnobs.measurement.usage import BillingRates, Usage
from qiskit_learnobs.progress import notify

MAX_INSTRUCTIONS = 26_800_000  # IBM's limit for one qubit in one job
MAX_SECONDS = 3_600  # a third of IBM's limit, to leave a margin
MAX_RESULT_BYTES = 2**28  # the client holds a byte for each measured qubit and execution
MAX_UPLOAD_BYTES = 2**25  # of angles
_WRONG_DEVICE = "The model's observables were fitted to the noise of {}, but {}. " + REFIT_ADVICE


def create_backend(spec: Any, *, tiling: bool = True, device: str | None = None) -> RuntimeBackend:
    """Create the backend for an IBM profile, an IBMBackend, a Session, a Batch or an Estimator.

    ``device`` is where a model was fitted, and so where it must run.
    """
    if not isinstance(spec, Profile | IBMBackend | Session | Estimator | BackendEstimatorV2):
        raise ValueError(
            f"backend is a {type(spec).__name__} whose jobs go to IBM hardware, where they could "
            "be neither capped nor resumed. Pass its backend or session, or a "
            "qiskit_ibm_runtime.Estimator."
        )
    backend, profile, session = None, spec, None
    if not isinstance(spec, Profile):
        backend = introspection.get_backend(spec)
        assert backend is not None
        profile = Profile("ibm", "ibm", device=backend.name, shots=read_default_shots(spec))
        session = spec if isinstance(spec, Session) else getattr(spec, "mode", None)
        session = session or _find_enclosing_session(backend)
    is_estimator = isinstance(spec, Estimator)
    options = read_estimator_options(spec) if is_estimator else read_profile_options(profile)
    if device is not None and profile.device not in (None, device):
        raise LearnobsError(_WRONG_DEVICE.format(device, f"the backend is {profile.device}"))
    if backend is None:
        try:
            backend = find_backend(profile, device or profile.device)
        except DeviceNotFoundError:
            if device is None:
                raise
            reason = "your instance no longer has it"
            raise LearnobsError(_WRONG_DEVICE.format(device, reason)) from None
    return RuntimeBackend(backend, profile, *options, tiling, session, profile is not spec)


class RuntimeBackend(RemoteBackend):
    """An IBM device. ``is_users`` says that the user created ``backend``, possibly days ago."""

    def __init__(
        self,
        backend: IBMBackend,
        profile: Profile,
        options: SamplerOptions,
        mitigation: Mitigation,
        tiling: bool,
        session: Session | None,
        is_users: bool,
    ) -> None:
        self.profile, self.sampler, self.mitigation = profile, RuntimeSampler(options), mitigation
        self.mitigates, self.shots = bool(mitigation), profile.shots or DEFAULT_SHOTS
        self._tiling, self._session, self._is_users = tiling, session, is_users
        self.sessions = SessionManager(backend, profile.mode, session)
        self._select_device(backend)

    @property
    def identity(self) -> Any:
        """The configuration without mode and instance, so that a run can resume in others."""
        unrelated = {"environment", "max_execution_time", "simulator", "default_shots"}
        profile, options = self.profile, self.sampler.options
        return [
            [profile.device, self._tiling, profile.optimization_level, profile.initial_layout],
            options.model_dump(mode="json", exclude=unrelated, exclude_defaults=True),
            asdict(self.mitigation),
        ]

    def select_lowering_mode(self, layout: Layout | None) -> LoweringMode:
        return self._local.select_lowering_mode(layout)

    def compile_program(self, program: Program, tiles: Tiles | None = None) -> RuntimeProgram:
        check_program(program, self.sampler.options)
        return RuntimeProgram(self._local.compile_program(program, tiles), self)

    def run(self, request: JobRequest, booking: Any = None) -> list[PauliPubResult]:
        if not isinstance(booking, Booking):
            raise LearnobsError("Jobs reach IBM only through an Executor, which caps them.")
        record, time_limit = booking.record, self.sampler.options.max_execution_time or 10_800
        submitter = RuntimeSubmitter(booking, self.sessions, time_limit)
        if record.started:
            with suppress(NotSubmittedError):
                booking.finish(stored := submitter.get_pub_results())
                return self.replay(request, stored, record)
        if self.mitigates and any(pub.bases is not None for _, pub in request.pubs):
            raise ValueError(
                "Shadows are single shots, which error mitigation cannot correct. Use "
                "resilience_level 0, as backend='ibm' does."
            )
        request = request._replace(shots=request.shots or self.shots)
        submitter.instances = self._list_instances()
        self._describe_job(record, request, submitter.instances[-1])
        self.sampler.submitter = submitter
        return self._local.run(request)

    def replay(
        self, request: JobRequest, stored: Sequence[PauliPubResult], record: Any
    ) -> list[PauliPubResult]:
        if "qubits" not in record.remote:  # from a journal of format 1, possibly with other shots
            return super().replay(request, stored, record)
        shots, pubs = request.shots or self.shots or DEFAULT_SHOTS, [pub for _, pub in request.pubs]
        seed = record.remote.get("sample_seed", request.seed)
        results = drop_stored_surplus(pubs, stored, record.remote, shots, seed)
        return self._local.replay(request._replace(shots=shots), results, record)

    def switch_device(self, name: str) -> None:
        if name != self.name:
            try:
                self._select_device(find_backend(self.profile, name))
            except DeviceNotFoundError:
                notify(f"{name}, where this run began, is gone. It goes on with {self.name}.")

    def begin_call(self, store: Store, call: Call, budget: Budget) -> None:
        tracking.poll_unbilled_jobs(store)
        self.sessions.begin_run(store, call, budget)

    def end_call(self) -> None:
        tracking.poll_unbilled_jobs(self.sessions.store)
        self.sessions.end_run()

    def close(self) -> None:
        self.sessions.close()

    def _select_device(self, backend: IBMBackend) -> None:
        self.backend, self.service, self.name = backend, backend.service, str(backend.name)
        self.sessions.backend, profile = backend, self.profile
        self.target: Target = ServiceClient(self.service)(self._fetch_target, 3, max_attempts=3)
        self.num_qubits = self.target.num_qubits
        sampler = TiledSampler(self.sampler, self.target)
        self._local = EstimatorBackend(
            _MitigatedEstimator(sampler, self.mitigation)
            if self.mitigates
            else SamplerEstimator(sampler),
            self.target,
            name=self.name,
            options=PlacementOptions(
                self._tiling, profile.optimization_level, profile.initial_layout
            ),
            rates=BillingRates(
                self.sampler.options.execution.rep_delay or get_repetition_delay(backend)
            ),
            dynamic_instructions=NON_GATES,
        )

    def _fetch_target(self) -> Target:
        """Return the newest calibration: a backend keeps the one that it first saw."""
        known = self.backend.properties()
        newest = self.backend.properties(refresh=True) if self._is_users else known
        dates = [getattr(properties, "last_update_date", None) for properties in (known, newest)]
        self._calibration_date = dates[-1]
        if dates[0] != dates[-1]:
            self.backend.refresh()
        return self.backend.target

    def _list_instances(self) -> list[Any]:
        """List the instances that a submission may go to, the most probable last."""

        def query_service() -> list[Any]:
            if stated := self.service.active_account().get("instance"):
                return [stated]
            self.service.backend(self.name)  # as a submission does, which may change the instance
            active = self.service.active_instance()
            others = [entry["crn"] for entry in self.service.instances()] if self._session else []
            return [*(crn for crn in others if crn != active), active]

        return ServiceClient(self.service)(query_service)

    def _describe_job(self, record: Record, request: JobRequest, instance: str) -> None:
        """Record all that another process needs to find the job and decode its bits."""
        programs = list(dict.fromkeys(program for program, _ in request.pubs))
        record.device, record.calibration = self.name, self._calibration_date
        record.tiles, record.estimate, record.shots = request.tiles, request.usage, request.shots
        record.versions["qiskit-ibm-runtime"] = version("qiskit-ibm-runtime")
        record.remote |= {
            "account": self.profile.account,
            "instance": instance,
            "mitigation": asdict(self.mitigation),
            "qubits": [program.qubits.tolist() for program in programs],
            "layouts": [programs.index(program) for program, _ in request.pubs],
            "sample_seed": request.seed,
        }


class RuntimeProgram(EstimatorProgram):
    """One program on an IBM device, whose twirling and mitigation add to its usage."""

    def __init__(self, program: EstimatorProgram, runtime: RuntimeBackend) -> None:
        width = program.qubits.shape[1]
        super().__init__(program.backend, width, program.circuit, program.placement, True)
        self._runtime = runtime

    def get_max_circuits(self, shots: int | None) -> int:
        (twirl_count, twirl_shots), mitigation = self._split_shots(shots), self._runtime.mitigation
        executions = min(
            MAX_JOB_EXECUTIONS,
            MAX_SECONDS / self._mitigated_rates.seconds_per_execution,
            MAX_RESULT_BYTES / (self.qubits.size + self.placement.circuit.num_clbits),
        )
        instructions = self._max_instructions * max(mitigation.factors)
        bindings = min(executions / twirl_shots, MAX_INSTRUCTIONS / instructions)
        circuit_count = (bindings / twirl_count - mitigation.readout) // len(mitigation.factors)
        if circuit_count < 1:
            raise ValueError(
                f"One circuit with shots={shots:,} does not fit in a job, which is limited to "
                f"{executions:,.0f} executions on this device. Ask for fewer shots."
            )
        upload_bytes = 8 * max(self.placement.circuit.num_parameters, 1) * len(mitigation.factors)
        return int(min(circuit_count, max(MAX_UPLOAD_BYTES // upload_bytes, 1)))

    def estimate_usage(self, circuit_count: int, shots: int | None) -> Usage:
        (twirl_count, twirl_shots), mitigation = self._split_shots(shots), self._runtime.mitigation
        bindings = twirl_count * (circuit_count * len(mitigation.factors) + mitigation.readout)
        usage = self._mitigated_rates.estimate_usage(bindings, bindings * twirl_shots)
        seconds = usage.qpu_seconds + self._runtime.sessions.inter_job_seconds
        return Usage(1, circuit_count, usage.shots, seconds)

    def _split_shots(self, shots: int | None) -> tuple[int, int]:
        executions = self.count_executions(shots or self._runtime.shots or DEFAULT_SHOTS)
        return self._runtime.sampler.split_shots(executions)

    @cached_property
    def _mitigated_rates(self) -> BillingRates:
        mean_factor = float(np.mean(self._runtime.mitigation.factors))
        return replace(self.rates, duration=self.rates.duration * mean_factor)

    @cached_property
    def _max_instructions(self) -> int:
        """A bound on the control instructions of the busiest qubit, by IBM's weights.

        Twirling puts rz·sx·rz·sx·rz (7) before each two-qubit gate (5), and decoupling some more.
        A barrier, delay, reset or measurement also separates runs of one-qubit gates.
        """
        data = self.placement.circuit.data
        steps = (step for step in data if len(step.qubits) > 1 or step.name in NON_GATES)
        counts = Counter(qubit for step in steps for qubit in step.qubits)
        return 50 + 10 + 20 * (max(counts.values(), default=0) + 1)


class _MitigatedEstimator(SamplerEstimator):
    """An Estimator whose job also holds the calibration and the noise-amplified circuits."""

    def __init__(self, sampler: TiledSampler, mitigation: Mitigation) -> None:
        super().__init__(sampler)
        self._mitigation = mitigation

    def _sample(self, groups: Sequence[PauliGroup]) -> Iterable[PauliPubResult]:
        tiler, runtime = self.tiled_sampler, self.tiled_sampler.sampler
        physical = [pub.physical for pub in tiler.tile_pubs([group.pub for group in groups])]
        tiles = [
            np.array(tiler.get_placement(g.pub.body).tiles)[:, : g.paulis.num_qubits]
            for g in groups
        ]
        runtime.run(
            self._mitigation.pubs(physical, list_used_qubits(tiles)), shots=physical[0].shots
        )
        return runtime.stored[: len(groups)]


def _find_enclosing_session(backend: IBMBackend) -> Session | None:
    """As in Qiskit, a backend used inside ``with Session(backend)`` joins that session."""
    with suppress(ValueError):  # there is none
        if (sampler := Sampler()).backend() is backend:
            return sampler.mode
    return None
