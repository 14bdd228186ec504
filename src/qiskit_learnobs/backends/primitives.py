"""The pubs, results and jobs that our Estimator and Samplers exchange."""

from collections.abc import Iterable
from functools import cache, cached_property
from math import sqrt
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from qiskit import ClassicalRegister, QuantumCircuit, transpile
from qiskit.primitives import (
    BasePrimitiveJob,
    BindingsArray,
    BitArray,
    DataBin,
    PrimitiveResult,
    SamplerPub,
    SamplerPubResult,
)
from qiskit.providers import JobStatus

from qiskit_learnobs.arrays import Array, Codes, real_array
from qiskit_learnobs.circuits.instructions import Step, append_step, assemble_circuit
from qiskit_learnobs.limits import DEFAULT_SHOTS
from qiskit_learnobs.observables.paulis import X, Y

REGISTER = "outcome"  # the classical register of the final measurements

type Rotation = tuple[tuple[str, tuple[float, ...]], ...]  # one-qubit gates, by name and angles

ROTATIONS: dict[int, Rotation] = {X: (("h", ()),), Y: (("sdg", ()), ("h", ()))}  # into Z


class Measurement(NamedTuple):
    """The final measurement of one qubit, after its basis rotation."""

    qubit: int
    rotation: Rotation = ()


class MeasuredPub(SamplerPub):
    """A ``SamplerPub`` whose circuit is a ``body`` followed by final ``measurements``.

    The pubs of different measurement bases share one body, so our Samplers transpile and analyse
    it once. ``circuit`` is built only for a Sampler that reads it.

    Attributes:
        body: A circuit that is never modified, so that its identity is a cache key.
        measurements: What each bit of the result holds.
        values: The values of ``body.parameters``, shaped (rows, parameters).
        register: The name of the result's register.
    """

    def __init__(
        self,
        body: QuantumCircuit,
        measurements: tuple[Measurement, ...],
        values: Array,
        shots: int | None,
        shape: tuple[int, ...],
        register: str = REGISTER,
    ) -> None:
        super().__init__(body, BindingsArray(shape=shape), shots, validate=False)
        self.body, self.measurements, self.values = body, measurements, values
        self.register = register

    @classmethod
    def from_pub(cls, pub_like: Any, shots: int | None) -> MeasuredPub:
        """Convert any pub whose circuit ends by measuring into every bit of its last register."""
        if isinstance(pub_like, cls):
            return pub_like
        pub = SamplerPub.coerce(pub_like, DEFAULT_SHOTS if shots is None else shots)
        circuit, qubit_of = pub.circuit, {}
        register = circuit.cregs[-1] if circuit.cregs else ()
        length = len(circuit.data) - len(register)
        for step in circuit.data[max(length, 0) :]:
            if step.name == "measure":
                qubit_of[step.clbits[0]] = circuit.find_bit(step.qubits[0]).index
        if (
            not register
            or set(qubit_of) != {*register}
            or len({*qubit_of.values()}) < len(register)
        ):
            raise ValueError(
                "The circuit must end by measuring a different qubit into each bit of its last "
                "classical register, as measure_all does."
            )
        body = circuit.copy()
        del body.data[length:]
        measurements = tuple(Measurement(qubit_of[bit]) for bit in register)
        values = get_parameter_values(pub.parameter_values, body)
        return cls(body, measurements, values, pub.shots, pub.shape, circuit.cregs[-1].name)

    @cached_property
    def circuit(self) -> QuantumCircuit:
        """The complete circuit."""
        circuit = self.body.copy()
        circuit.metadata = {}
        register = ClassicalRegister(len(self.measurements), self.register)
        append_measurements(circuit, self.measurements, register)
        return circuit

    @cached_property
    def parameter_values(self) -> BindingsArray:
        """``values``, in Qiskit's container."""
        values = self.values.reshape(*self.shape, self.values.shape[1])
        return BindingsArray(
            {tuple(self.body.parameters): values} if values.size else {}, self.shape
        )

    def allocate_samples(self) -> Codes:
        """Return zeros in the layout of a ``BitArray``, shaped (rows, shots, bytes)."""
        return np.zeros((len(self.values), self.shots, -(-len(self.measurements) // 8)), np.uint8)

    def build_result(self, samples: Codes) -> SamplerPubResult:
        """Build the pub's result from an array like that of `allocate_samples`."""
        bits = BitArray(samples.reshape(*self.shape, *samples.shape[1:]), len(self.measurements))
        return SamplerPubResult(DataBin(**{self.register: bits}, shape=self.shape))


class FinishedJob(BasePrimitiveJob):
    """A job that ran in the calling thread, where Ctrl-C reaches it."""

    def __init__(self, results: Iterable[Any]) -> None:
        super().__init__(str(uuid4()))
        self._result = PrimitiveResult(list(results), {"version": 2})

    def result(self) -> PrimitiveResult:
        return self._result

    def status(self) -> JobStatus:
        return JobStatus.DONE

    def done(self) -> bool:
        return True

    def running(self) -> bool:
        return False

    in_final_state = done
    cancelled = cancel = running


def shots_to_precision(shots: int) -> float:
    """Return the precision from which Qiskit's ``ceil(1 / precision²)`` gives exactly ``shots``."""
    return 1 / sqrt(shots - 0.25)


def get_parameter_values(bindings: BindingsArray, circuit: QuantumCircuit) -> Array:
    """Return the finite values of ``circuit.parameters``, shaped (rows, parameters)."""
    values = real_array("parameter values", bindings.as_array(circuit.parameters))
    return values.reshape(bindings.size, circuit.num_parameters)


def append_rotations(circuit: QuantumCircuit, measurements: Iterable[Measurement]) -> None:
    """Append the basis rotations of ``measurements``."""
    for qubit, rotation in measurements:
        for name, angles in rotation:
            append_step(circuit, Step(name, (qubit,), angles))


def append_measurements(
    circuit: QuantumCircuit, measurements: tuple[Measurement, ...], register: ClassicalRegister
) -> None:
    """Append the basis rotations of ``measurements``, and then measure into ``register``."""
    if not circuit.has_register(register):
        circuit.add_register(register)
    append_rotations(circuit, measurements)
    circuit.measure([qubit for qubit, _ in measurements], register)


@cache
def translate_rotation(rotation: Rotation, gates: frozenset[str]) -> Rotation:
    """Express a basis rotation in the one-qubit ``gates`` of a device."""
    if all(name in gates for name, _ in rotation):
        return rotation
    circuit = assemble_circuit(1, (Step(name, (0,), angles) for name, angles in rotation))
    translated = transpile(circuit, basis_gates=sorted(gates), optimization_level=1)
    return tuple((step.name, tuple(step.params)) for step in translated.data)
