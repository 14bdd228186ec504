"""A Sampler on ``AerSimulator.run``."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit.library import IGate
from qiskit.providers import BackendV2
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel

from qiskit_learnobs.arrays import Array, Codes, Indices
from qiskit_learnobs.backends.aer.execution import (
    call_interruptibly,
    count_rows_per_call,
    run_circuits,
)
from qiskit_learnobs.backends.aer.experiment import AerCircuit
from qiskit_learnobs.backends.aer.methods import (
    Method,
    get_tuning_options,
    select_method,
    truncates_state,
)
from qiskit_learnobs.backends.aer.noise import AER_GATES, build_device_noise, get_readout_matrices
from qiskit_learnobs.backends.calibration import iterate_instructions
from qiskit_learnobs.backends.components import Component, ComponentMeasurements, SplitCircuit
from qiskit_learnobs.backends.primitives import FinishedJob, MeasuredPub, append_rotations
from qiskit_learnobs.backends.simulator import SimulatorSampler
from qiskit_learnobs.circuits.instructions import DYNAMIC
from qiskit_learnobs.progress import notify, progress_bar

_SEED_STRIDE = 2113  # between the seeds of Aer's rows; a row's shots take consecutive seeds
_MAX_CALL_SHOTS = 2**20  # over all rows, since Aer holds each shot as a string
_LONG_RUN_SECONDS = 20.0  # by our estimate
_BAR_FORMAT = "{l_bar}{bar}| [{elapsed}<{remaining}]"


class _Experiment(NamedTuple):
    """Some rows and shots of one component in one basis, and where their bits go."""

    circuit: AerCircuit
    group: ComponentMeasurements
    angles: Array
    method: Method
    samples: Codes  # a view of the pub's result, shaped (rows, shots, bytes)


class AerSampler(SimulatorSampler):
    """A Sampler that gives each connected component of a circuit to Aer, with its shots.

    Args:
        backend: An ``AerSimulator``, which runs with its own options; a fake device, whose noise
            model Aer builds for the qubits in use; or None for no noise.
        seed: Determines the seeds that Aer receives.

    Attributes:
        simulator: The simulator that runs.
        noise_model: Its own noise model, if that has errors.
        device: The target of a fake device, whose calibration gives the noise.
        has_fast_alternative: Whether the backend 'statevector_noisy' can model the same noise.
    """

    dynamic_instructions = DYNAMIC

    def __init__(
        self, backend: BackendV2 | None = None, seed: int | np.random.Generator | None = None
    ) -> None:
        super().__init__(seed)
        model = None if backend is None else backend.options.get("noise_model")
        self._is_users = isinstance(backend, AerSimulator)
        self.simulator: AerSimulator = (
            backend if self._is_users else AerSimulator(noise_model=model)
        )
        self.noise_model = None if model is None or model.is_ideal() else model
        is_device = backend is not None and not self._is_users and model is None
        self.device = backend.target if backend is not None and is_device else None
        self.is_noisy = is_device or self.noise_model is not None
        self.has_fast_alternative = is_device
        self._estimated_seconds = 0.0

    def run(self, pubs: Iterable[Any], *, shots: int | None = None) -> FinishedJob:
        """Sample all pubs now, and return a job that is done."""
        measured = [MeasuredPub.from_pub(pub, shots) for pub in pubs]
        results = [pub.allocate_samples() for pub in measured]
        experiments = []
        for pub, samples in zip(measured, results, strict=True):
            for group, angles in self.get_components(pub):
                circuit = self.get_circuit(group.component)
                call_shots = min(pub.shots, _MAX_CALL_SHOTS)
                method = select_method(self.simulator, circuit, angles, call_shots, self.is_noisy)
                experiments.append(_Experiment(circuit, group, angles, method, samples))
        calls = list(self._plan_calls(experiments))
        seconds = [sum(e.method.seconds * len(e.angles) for e in call) for call in calls]
        self._announce(sum(seconds))
        with progress_bar("Aer", sum(seconds), bar_format=_BAR_FORMAT) as bar:
            for call, call_seconds in zip(calls, seconds, strict=True):
                self._run_call(call)
                bar.update(min(call_seconds, bar.total - bar.n))
        return FinishedJob(map(MeasuredPub.build_result, measured, results, strict=True))

    def get_circuit(self, component: Component) -> AerCircuit:
        """Return the circuit of ``component``, building it once."""
        if AerCircuit not in component.cache:
            model = self.noise_model
            has_local_errors = model is not None and model.noise_qubits
            renumber = not has_local_errors and not truncates_state(self.simulator)
            component.cache[AerCircuit] = AerCircuit(component, renumber, model is not None)
        return component.cache[AerCircuit]

    def compute_probabilities(self, group: ComponentMeasurements, angles: Array) -> Array:
        if (method := self.simulator.options.method) not in ("automatic", "density_matrix"):
            raise ValueError(
                f"Exact values under noise need Aer's density matrix, but the simulator has "
                f"method={method!r}. Give a number of shots, or use method='automatic'."
            )
        component = self.get_circuit(group.component)
        model = self._get_noise_model(component, [group]) or self.noise_model
        measurements = component.renumber(group.measurements)
        circuit, qubits = component.body.copy(), [qubit for qubit, _ in measurements]
        append_rotations(circuit, measurements)
        for qubit in qubits:
            circuit.append(IGate(label="measure"), [qubit])  # for errors on the measurement itself
        circuit.save_probabilities(qubits)
        options = {"method": "density_matrix", "shots": 1, "noise_model": model}
        seconds = 1e-4 + len(circuit.data) * (5e-6 + 3e-9 * 4 ** len(component.qubits))
        size, results = count_rows_per_call(seconds), []
        for start in range(0, len(angles), size):
            binds = [component.bind(angles[start : start + size])]
            arguments = self.simulator, [circuit], binds, options
            results += call_interruptibly(seconds, run_circuits, *arguments)
        probabilities = np.array([data.probabilities for data in results])
        matrices = {} if model is None else get_readout_matrices(model)
        for bit, qubit in enumerate(qubits):
            matrix = matrices.get((qubit,), matrices.get((), np.eye(2)))
            probabilities = matrix.T @ probabilities.reshape(-1, 2, 2**bit)
        return probabilities.reshape(len(angles), -1)

    def _split_circuit(self, circuit: QuantumCircuit) -> SplitCircuit:
        noisy = self.device or getattr(self.noise_model, "noise_instructions", ())
        return SplitCircuit(circuit, AER_GATES, AER_GATES, noisy.__contains__)

    def _plan_calls(self, experiments: Sequence[_Experiment]) -> Iterator[list[_Experiment]]:
        """Group experiments into calls with equal options that each take a short time."""
        # Aer serialises the noise model in every call, which takes seconds for a whole device.
        call_seconds = 0.1 * len(getattr(self.noise_model, "noise_qubits", ()))
        groups: dict[Any, list[_Experiment]] = {}
        for experiment in chain.from_iterable(map(_split_experiment, experiments)):
            circuit, _, angles, method, samples = experiment
            shots = samples.shape[1]
            size = min(count_rows_per_call(method.seconds, call_seconds), _MAX_CALL_SHOTS // shots)
            if method.is_per_shot and shots > _SEED_STRIDE:
                size = 1  # or else the seeds of adjacent rows would overlap
            tuning = self._get_options(experiment)
            key = circuit if self.device else None, shots, repr(tuning)
            for start in range(0, len(angles), size):
                rows = slice(start, start + size)
                call = groups.setdefault(key, [])
                if call and sum(len(e.angles) for e in call) + len(angles[rows]) > size:
                    yield groups.pop(key)
                piece = experiment._replace(angles=angles[rows], samples=samples[rows])
                groups.setdefault(key, []).append(piece)
        yield from groups.values()

    def _get_options(self, experiment: _Experiment) -> dict[str, Any]:
        method = experiment.method
        return method.options | ({} if self._is_users else get_tuning_options(method))

    def _run_call(self, call: Sequence[_Experiment]) -> None:
        first = call[0]
        options = self._get_options(first)
        options |= {
            "shots": first.samples.shape[1],
            "seed_simulator": int(self.rng.integers(2**62)),
        }
        if model := self._get_noise_model(first.circuit, [experiment.group for experiment in call]):
            options["noise_model"] = model
        circuits = [e.circuit.add_measurements(e.group.measurements) for e in call]
        binds = [experiment.circuit.bind(experiment.angles) for experiment in call]
        arguments = self.simulator, circuits, binds, options
        results = iter(call_interruptibly(first.method.seconds, run_circuits, *arguments))
        for _, group, angles, _, samples in call:
            counts = [next(results).counts for _ in angles]
            _write_samples(counts, group.clbits, samples, self.rng)

    def _get_noise_model(
        self, circuit: AerCircuit, groups: Sequence[ComponentMeasurements]
    ) -> NoiseModel | None:
        """Return the device's noise model for one component and its measurements, if any."""
        if self.device is None:
            return None
        instructions = {
            (step.label if step.name == "unitary" else step.name, qubits)
            for step, qubits in iterate_instructions(circuit.body, circuit.qubits)
        }
        # With the gates of every basis, so that all bases share one model.
        instructions |= set(product(("measure", "rz", "sx"), zip(circuit.qubits)))
        for qubit, rotation in chain.from_iterable(group.measurements for group in groups):
            instructions |= {(name, (qubit,)) for name, _ in rotation}
        return build_device_noise(self.device, circuit.qubits, instructions)

    def _announce(self, seconds: float) -> None:
        """Name the faster simulator once, at the start of the job that makes the run long."""
        before, self._estimated_seconds = self._estimated_seconds, self._estimated_seconds + seconds
        if self.has_fast_alternative and before < _LONG_RUN_SECONDS <= self._estimated_seconds:
            notify(
                "This noisy simulation is slow on Aer. backend='statevector_noisy', or a profile "
                "of kind 'statevector', simulates the same noise many times faster."
            )


def _split_experiment(experiment: _Experiment) -> Iterator[_Experiment]:
    for start in range(0, experiment.samples.shape[1], _MAX_CALL_SHOTS):
        yield experiment._replace(samples=experiment.samples[:, start : start + _MAX_CALL_SHOTS])


def _write_samples(
    counts: Sequence[dict[str, int]], clbits: Indices, samples: Codes, rng: np.random.Generator
) -> None:
    """Set the ``clbits`` of ``samples`` (rows, shots, bytes) to Aer's counts, in random order."""
    keys = list(chain.from_iterable(counts))
    index_of = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    size, mask = -(-len(clbits) // 8), (1 << len(clbits)) - 1
    raw = b"".join((int(key, 16) & mask).to_bytes(size, "little") for key in index_of)
    outcomes = np.frombuffer(raw, np.uint8).reshape(-1, size)
    bits = np.zeros((len(outcomes), 8 * samples.shape[2]), np.uint8)
    bits[:, -1 - clbits] = np.unpackbits(outcomes, axis=1, count=len(clbits), bitorder="little")
    repeats = list(chain.from_iterable(map(dict.values, counts)))
    indices = np.repeat(list(map(index_of.__getitem__, keys)), repeats).reshape(samples.shape[:2])
    samples |= np.packbits(bits, axis=1).take(rng.permuted(indices, axis=1), axis=0)
