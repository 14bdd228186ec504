"""The `Backend` that sends pubs to any ``BaseEstimatorV2``."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.primitives import (
    BaseEstimatorV2,
    BindingsArray,
    EstimatorPub,
    ObservablesArray,
    PubResult,
)
from qiskit.quantum_info import SparseObservable
from qiskit.transpiler import Target

from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.backends import introspection
from qiskit_learnobs.backends.base import (
    Backend,
    CompiledProgram,
    JobRequest,
    PauliPub,
    PauliPubResult,
    Tiles,
    build_instruction_error,
)
from qiskit_learnobs.backends.calibration import check_instructions, estimate_duration
from qiskit_learnobs.backends.layout import OPTIONS_KEY, Placement, PlacementOptions, place_circuit
from qiskit_learnobs.backends.primitives import shots_to_precision
from qiskit_learnobs.backends.sampler_estimator import BIT_TERMS, SamplerEstimator
from qiskit_learnobs.backends.stored_sampler import StoredSampler
from qiskit_learnobs.circuits import Program
from qiskit_learnobs.circuits.instructions import (
    CONTROL_FLOW,
    NON_GATES,
    STANDARD_GATES,
    flatten_circuit,
)
from qiskit_learnobs.circuits.layout import Layout, get_layout
from qiskit_learnobs.circuits.lowering import LoweringMode
from qiskit_learnobs.errors import LearnobsError
from qiskit_learnobs.limits import MAX_JOB_SAMPLE_BYTES
from qiskit_learnobs.measurement.usage import BillingRates, Usage
from qiskit_learnobs.observables import Paulis
from qiskit_learnobs.progress import notify
lazy from qiskit_learnobs.backends.aer.noise import AER_GATES

MAX_JOB_EXECUTIONS = 10**7  # IBM's limit, which simulated devices share so that costs carry over
# Every Estimator binds these correctly. Runtime's rejects a parameterised ry, and Aer's silently
# leaves crx, cry, crz and cp unbound.
SAFE_GATES = ("rz", "sx", "x", "cx")


@dataclass(frozen=True, eq=False)
class EstimatorBackend(Backend):
    """An Estimator, and what is needed to build its pubs.

    A `SamplerEstimator`, also inside a wrapper, receives logical circuits, which its Sampler
    places. Any other Estimator receives circuits that are already transpiled.

    Attributes:
        target: The device to transpile for.
        basis_gates: Without a device, the gates to transpile to.
        options: The tiling, the optimisation level and the initial layout on the device.
        max_circuits: The maximum number of circuits in one job, if the Estimator has one.
        noise_model: The user's Aer noise model, which must see the user's own gates.
        depends_on_gates: Whether the simulator's method needs them too, as an approximate one does.
        is_ideal: Whether it is known to have no noise, so that delays and barriers have no effect.
        dynamic_instructions: The resets, measurements and control flow that it can run.
    """

    estimator: BaseEstimatorV2
    target: Target | None = field(default=None, repr=False)
    name: str = "estimator"
    shots: int | None = None
    seed: int | None = None
    noisy: bool = False
    basis_gates: Sequence[str] = SAFE_GATES
    options: PlacementOptions = PlacementOptions()  # noqa: RUF009 (it is immutable)
    rates: BillingRates = field(default_factory=BillingRates)
    max_circuits: int | None = None
    noise_model: Any = field(default=None, repr=False)
    depends_on_gates: bool = False
    is_ideal: bool = False
    dynamic_instructions: Collection[str] = ()

    @property
    def num_qubits(self) -> int | None:  # type: ignore[override]
        """The width of the device."""
        return None if self.target is None else self.target.num_qubits

    def runs_as_written(self, circuit: QuantumCircuit) -> bool:
        if (self.noise_model is None and not self.depends_on_gates) or self.target is None:
            return self.noise_model is not None or self.depends_on_gates
        target, coupling_map = self.target, self.target.build_coupling_map()
        layout = get_layout(circuit)
        physical = range(circuit.num_qubits) if layout is None else layout.qubits
        is_device = getattr(introspection.get_backend(self.estimator), "target", None) is target

        def is_supported(name: str, qubits: tuple[int, ...]) -> bool:
            if is_device or coupling_map is None:
                return bool(target.instruction_supported(name, qubits))
            return len(qubits) == 1 or (len(qubits) == 2 and coupling_map.graph.has_edge(*qubits))

        return max(physical) < target.num_qubits and all(
            name == "barrier" or is_supported(name, tuple(physical[qubit] for qubit in qubits))
            for name, qubits, *_ in flatten_circuit(circuit)
        )

    def select_lowering_mode(self, layout: Layout | None) -> LoweringMode:
        if layout is not None and self.target is not None:
            return LoweringMode.AS_WRITTEN
        return LoweringMode.IDEAL if self.is_ideal else LoweringMode.TIMED

    def compile_program(self, program: Program, tiles: Tiles | None = None) -> EstimatorProgram:
        for name in program.dynamic_instructions:
            is_on_device = self.target is None or name in self.target
            if name not in self.dynamic_instructions or not is_on_device:
                raise build_instruction_error(name, f"the backend {self.name!r}")
        if program.as_written:
            circuit, options = self._build_written_circuit(program)
        elif self.target is None:
            circuit, options = self._translate(program.to_circuit()), PlacementOptions()
        else:
            circuit, options = program.to_circuit(), self.options._replace(tiles=tiles)
        circuit.metadata = {OPTIONS_KEY: options}
        inner = introspection.find_layer(self.estimator, SamplerEstimator)
        is_logical = inner is not None and inner.target is self.target
        if is_logical:
            placement = inner.get_placement(circuit)
        else:
            placement = place_circuit(circuit, self.target, tiling=False)
        if self.target is not None and (self.noise_model is None or not program.as_written):
            check_instructions(placement.circuit, self.target)
        return EstimatorProgram(self, program.num_qubits, circuit, placement, is_logical)

    def run(self, request: JobRequest, booking: Any = None) -> list[PauliPubResult]:
        with introspection.override_seeds(self.estimator, request.seed):
            return run_estimator(self.estimator, request)

    def replay(
        self, request: JobRequest, stored: Sequence[PauliPubResult], record: Any
    ) -> list[PauliPubResult]:
        results = super().replay(request, stored, record)
        if any(result.values is not None for result in results):
            return results  # from an Estimator whose bits we never saw
        return run_estimator(SamplerEstimator(StoredSampler(results)), request, is_logical=True)

    def _translate(self, circuit: QuantumCircuit) -> QuantumCircuit:
        if set(circuit.count_ops()) <= {*self.basis_gates, *(NON_GATES - CONTROL_FLOW)}:
            return circuit
        # Higher levels drop small rotations and permute qubits, which an exact run must not.
        gates = [*self.basis_gates, *sorted(NON_GATES - {"barrier"})]
        return transpile(circuit, basis_gates=gates, optimization_level=1)

    def _build_written_circuit(self, program: Program) -> tuple[QuantumCircuit, PlacementOptions]:
        """Build a circuit that runs gate for gate, on its layout or else on the first qubits."""
        layout = program.layout or Layout(tuple(range(program.num_qubits)), program.num_qubits)
        if self.target is not None and max(layout.qubits) >= self.target.num_qubits:
            raise ValueError(
                f"The circuit was transpiled for qubit {max(layout.qubits)}, but {self.name} has "
                f"{self.target.num_qubits} qubits. Pass the backend that it was transpiled for, "
                "'aer_shots', or the circuit from before transpiling."
            )
        stated = tuple(self.options.initial_layout or ())
        if stated != layout.qubits[: len(stated)]:
            raise ValueError(
                f"The circuit was transpiled for qubits {list(layout.qubits)}, but the profile has "
                f"initial_layout={list(stated)}. State the layout once."
            )
        native: Collection[str] = AER_GATES if self.noise_model is not None else STANDARD_GATES
        if self.target is not None:
            native = {*native, *self.target.operation_names}
        noisy = () if self.noise_model is None else _get_noisy_gates(self.noise_model, program)
        # A transpiled circuit may be joined to a row, or to a circuit, that was not transpiled.
        is_written = [gate.as_written for gate in program.gates]
        free = is_written.index(True), is_written[::-1].index(True)
        options = self.options._replace(
            fixed_layout=layout.qubits,
            device_width=self.num_qubits or layout.device_width,
            free_instructions=free,
        )
        return program.to_circuit(native, noisy), options


class EstimatorProgram(CompiledProgram):
    """One program on an `EstimatorBackend`.

    Attributes:
        circuit: The logical circuit. Element ``s`` of its vector of parameters is slot ``s``.
        placement: The physical circuit, and the qubits of each copy.
        is_logical: Whether the Estimator takes ``circuit``, and not that of ``placement``.
    """

    def __init__(
        self,
        backend: EstimatorBackend,
        num_qubits: int,
        circuit: QuantumCircuit,
        placement: Placement,
        is_logical: bool,
    ) -> None:
        self.backend, self.circuit, self.placement = backend, circuit, placement
        self.is_logical = is_logical
        self.tiles = () if backend.target is None else placement.tiles
        self.degraded_qubits = placement.degraded_qubits
        self.qubits = np.array(placement.tiles)[:, :num_qubits]
        self._slots = [parameter.index for parameter in circuit.parameters]
        self._get_observables = lru_cache(maxsize=2**13)(self._build_observables)

    @cached_property
    def rates(self) -> BillingRates:
        """The device's rates, with the duration of this circuit and its measurement."""
        backend, qubits = self.backend, self.qubits.ravel().tolist()
        if backend.target is None:
            return backend.rates
        seconds = estimate_duration(self.placement.circuit, qubits, backend.target)
        return replace(backend.rates, duration=seconds)

    def count_executions(self, shots: int) -> int:
        """Return the number of executions that give ``shots`` samples over all tiles."""
        return -(-shots // self.tile_count)

    def get_max_circuits(self, shots: int | None) -> int:
        limits = [self.backend.max_circuits or 2**62]
        if shots is not None and self.is_logical:
            limits.append(MAX_JOB_SAMPLE_BYTES // (shots * -(-self.qubits.shape[1] // 8)))
            if not limits[-1]:
                raise ValueError(
                    f"shots={shots:,} of {self.qubits.shape[1]} qubits exceed the limit of "
                    f"{MAX_JOB_SAMPLE_BYTES // 2**30} GiB of samples in one job. Use fewer shots."
                )
        if shots is not None and self.tiles:
            limits.append(max(1, MAX_JOB_EXECUTIONS // self.count_executions(shots)))
        return min(limits)

    def estimate_usage(self, circuit_count: int, shots: int | None) -> Usage:
        executions = circuit_count * self.count_executions(shots or 0)
        return self.rates.estimate_usage(circuit_count, executions)

    def bind(self, angles: Array, is_logical: bool) -> tuple[QuantumCircuit, BindingsArray]:
        """Return the logical or the physical circuit, and its bindings for ``angles``."""
        if not np.isfinite(angles).all():
            raise ValueError("Angles must be finite, but hold NaN or infinity.")
        circuit, values = self.circuit, angles[:, self._slots]
        if not is_logical:
            circuit, values = self.placement.bind(values)
        names = tuple(parameter.name for parameter in circuit.parameters)
        return circuit, BindingsArray({names: values} if names else {}, shape=len(angles))

    def get_observables(self, paulis: Paulis, is_logical: bool) -> ObservablesArray:
        """Return ``paulis`` with unit coefficients, shaped (Paulis, 1)."""
        return self._get_observables(paulis, is_logical)

    def _build_observables(self, paulis: Paulis, is_logical: bool) -> ObservablesArray:
        # From arrays, since a label costs time in proportion to the device's width.
        qubits = np.arange(paulis.num_qubits) if is_logical else self.qubits[0]
        width = (self.circuit if is_logical else self.placement.circuit).num_qubits
        array = np.empty((len(paulis), 1), dtype=object)
        for index, codes in enumerate(paulis.codes):
            support = codes.nonzero()[0]
            support = support[qubits[support].argsort()]
            array[index, 0] = SparseObservable.from_raw_parts(
                width,
                np.ones(1, dtype=np.complex128),
                BIT_TERMS.take(codes[support]),
                qubits[support].astype(np.uint32),
                np.array([0, len(support)], dtype=np.uintp),
            )
        return ObservablesArray(array, copy=False, validate=False)


def run_estimator(
    estimator: BaseEstimatorV2, request: JobRequest, is_logical: bool = False
) -> list[PauliPubResult]:
    """Run ``request`` as one call of ``estimator``, and return its expectation values.

    Args:
        estimator: The Estimator.
        request: Pubs on `EstimatorProgram`s.
        is_logical: Whether to send logical circuits even for programs that take physical ones.
    """
    precision = None if request.shots is None else shots_to_precision(request.shots)
    bound: dict[tuple[int, int], tuple[QuantumCircuit, BindingsArray]] = {}
    pubs = []
    for program, pub in request.pubs:
        logical = is_logical or program.is_logical
        # Pubs that share their angles share their bindings, which an exact run simulates once.
        if (key := (id(program), id(pub.angles))) not in bound:
            bound[key] = program.bind(pub.angles, logical)
        (circuit, bindings), observables = bound[key], program.get_observables(pub.paulis, logical)
        pubs.append(EstimatorPub(circuit, observables, bindings, precision, validate=False))
    results = estimator.run(pubs).result()
    return [
        _read_result(
            pub, result, request, None if is_logical or program.is_logical else program.qubits[0]
        )
        for (program, pub), result in zip(request.pubs, results, strict=True)
    ]


def _read_result(
    pub: PauliPub, result: PubResult, request: JobRequest, qubits: Indices | None
) -> PauliPubResult:
    """Convert a result. ``qubits`` are the physical qubits, if the pub was on those."""
    evs = np.asarray(result.data.evs, dtype=np.float64)
    if not np.isfinite(evs).all():
        raise LearnobsError("The Estimator returned NaN or infinite expectation values.")
    values = np.ascontiguousarray(evs.reshape(len(pub.paulis), len(pub.angles)).T)
    if request.keep_bits and request.shots and "bits" in result.metadata:
        bits = result.metadata["bits"]
        sampled = PauliPubResult(None, bits if qubits is None else bits[:, qubits], request.shots)
        # A wrapper may have changed the values, and then its values count.
        if np.allclose(sampled.get_values(pub), values, rtol=0, atol=1e-12):
            return sampled
    shots = result.metadata.get("shots") if qubits is None else None  # twirling rounds them up
    return PauliPubResult(values, None, shots or request.shots)


def _get_noisy_gates(noise_model: Any, program: Program) -> set[str]:
    """Return the names and labels that have errors, and report if none occurs in ``program``."""
    noisy = set(noise_model.noise_instructions) - {"measure"}
    present = {gate.label for gate in program.gates if gate.name == "mark"}
    present |= program.names & NON_GATES
    if noisy and not noisy & present:
        notify(
            f"The noise model has errors for {', '.join(sorted(noisy))}, but no such gate comes "
            "before what is measured. As in Aer, transpile to the model's basis_gates to meet them."
        )
    return noisy
