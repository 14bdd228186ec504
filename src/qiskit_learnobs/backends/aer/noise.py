"""Aer noise models for devices and profiles, and the gates that a simulator accepts."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import Measure, Reset, get_control_flow_name_mapping
from qiskit.providers import BackendV2, Options, QubitProperties
from qiskit.transpiler import CouplingMap, InstructionProperties, Target
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError, depolarizing_error

from qiskit_learnobs.arrays import Array
from qiskit_learnobs.circuits.instructions import CONTROL_FLOW, STANDARD_GATES
from qiskit_learnobs.circuits.program import PROGRAM_GATES, SLOT_ORDER

# The gates that all of Aer's general methods apply. It leaves crx, cry, crz and cp unbound.
AER_GATES = frozenset(SLOT_ORDER).union(
    ("id", "x", "y", "z", "h", "s", "sdg", "t", "tdg", "sx", "sxdg", "r", "unitary"),
    ("cx", "cy", "cz", "ecr", "swap"),
)


class _Calibration(NamedTuple):
    """The calibration of some qubits, numbered from 0, as a hashable value."""

    dt: float | None
    relaxation_times: tuple[tuple[float | None, float | None], ...]
    instructions: tuple[tuple[str, tuple[int, ...], float | None, float | None], ...]


class _CalibrationBackend(BackendV2):
    """The carrier of a `_Calibration` into ``NoiseModel.from_backend``. It runs nothing."""

    max_circuits = None

    def __init__(self, calibration: _Calibration) -> None:
        super().__init__()
        qubits = [QubitProperties(*times) for times in calibration.relaxation_times]
        self._device = Target(num_qubits=len(qubits), dt=calibration.dt, qubit_properties=qubits)
        properties: dict[str, dict[tuple[int, ...], InstructionProperties]] = {}
        for name, indices, duration, error in calibration.instructions:
            properties.setdefault(name, {})[indices] = InstructionProperties(duration, error)
        for name, by_qubits in properties.items():
            self._device.add_instruction(_OPERATIONS[name], by_qubits)

    @property
    def target(self) -> Target:
        return self._device

    @classmethod
    def _default_options(cls) -> Options:
        return Options()

    def run(self, run_input: Any, **options: Any) -> Any:
        raise TypeError("This backend only holds a calibration.")


_OPERATIONS = STANDARD_GATES | {"measure": Measure(), "reset": Reset()}


def build_device_noise(
    target: Target, qubits: Sequence[int], instructions: Collection[tuple[str, tuple[int, ...]]]
) -> NoiseModel:
    """Build Aer's noise model of a device for some qubits only; that of all 156 takes seconds.

    Args:
        target: The device.
        qubits: The physical qubits, which the model numbers from 0.
        instructions: The name and physical qubits of each instruction that needs its error.
    """
    index_of = {qubit: index for index, qubit in enumerate(qubits)}
    known = target.qubit_properties or [None] * target.num_qubits
    times = [(getattr(known[q], "t1", None), getattr(known[q], "t2", None)) for q in qubits]
    entries = [
        (name, tuple(index_of[qubit] for qubit in indices), properties.duration, properties.error)
        for name, indices in sorted(instructions)
        if name in _OPERATIONS and (properties := target.get(name, {}).get(indices)) is not None
    ]
    return _build_calibrated_noise(_Calibration(target.dt, tuple(times), tuple(entries)))


@lru_cache(maxsize=512)
def _build_calibrated_noise(calibration: _Calibration) -> NoiseModel:
    return NoiseModel.from_backend(_CalibrationBackend(calibration))


def build_uniform_simulator(gate_error: float, readout_error: float) -> AerSimulator:
    """Build a simulator with depolarising errors on sx, x and cx, and symmetric readout errors."""
    model = NoiseModel(["rz", "sx", "x", "cx"])
    model.add_all_qubit_quantum_error(depolarizing_error(gate_error, 1), ["sx", "x"])
    model.add_all_qubit_quantum_error(depolarizing_error(gate_error, 2), ["cx"])
    confusion = [[1 - readout_error, readout_error], [readout_error, 1 - readout_error]]
    model.add_all_qubit_readout_error(ReadoutError(confusion))
    return AerSimulator(noise_model=model)


def get_instruction_set(backend: BackendV2 | None) -> tuple[Target | None, Sequence[str]]:
    """Return the device that ``backend`` models, if any, and the gates to transpile to."""
    if backend is None:
        return None, PROGRAM_GATES
    # A simulator keeps a device's target, and otherwise builds a new one on each access.
    if not isinstance(backend, AerSimulator) or backend.target is backend.target:
        return backend.target, PROGRAM_GATES
    model, coupling_map = backend.options.noise_model, backend.configuration().coupling_map
    gates: Sequence[str] = PROGRAM_GATES
    if model is not None and not model.is_ideal():
        gates = sorted(AER_GATES.intersection(model.basis_gates) - {"unitary"})
    if not coupling_map:
        return None, gates
    # The simulator's own target lets every gate act on any qubits.
    names = [*gates, "measure", "reset", "delay"]
    target = Target.from_configuration(names, coupling_map=CouplingMap(list(coupling_map)))
    for name in sorted(CONTROL_FLOW):
        target.add_instruction(get_control_flow_name_mapping()[name], name=name)
    return target, gates


def get_readout_matrices(model: NoiseModel) -> dict[tuple[int, ...], Array]:
    """Return ``P[true, reported]`` by qubit; the key ``()`` holds that of all other qubits."""
    return {
        qubits: np.array(error["probabilities"])
        for (kind, _, qubits), error in _index_errors(model).items()
        if kind == "readout"
    }


def compute_fingerprint(model: NoiseModel) -> str:
    """Compute a short digest that is the same for equal models, in any process."""
    digest = sha256()
    for key, error in sorted(_index_errors(model).items()):
        steps = [step for term in error.get("instructions", ()) for step in term]
        digest.update(repr((key, [(step["name"], step["qubits"]) for step in steps])).encode())
        weights = list(error["rates" if error["type"] == "plerror" else "probabilities"])
        for numbers in (weights, *(step["params"] for step in steps if "params" in step)):
            digest.update(np.array(numbers).tobytes())
    return digest.hexdigest()[:8]


def _index_errors(model: NoiseModel) -> dict[tuple[Any, ...], dict[str, Any]]:
    """Index each error by its kind, a gate's name or label, and its qubits or () for all."""
    return {
        ("readout" if error["type"] == "roerror" else "gate", name, tuple(qubits)): error
        for error in model.to_dict()["errors"]
        for name in error["operations"]
        for qubits in error.get("gate_qubits", [()])
    }
