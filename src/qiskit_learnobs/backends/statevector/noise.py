"""Noise models as matrices. A channel is a superoperator in the layout of Qiskit's ``SuperOp``."""

from abc import ABC, abstractmethod
from functools import reduce
from math import exp, inf

import numpy as np
from qiskit.circuit import Delay
from qiskit.transpiler import Target

from qiskit_learnobs.arrays import Array, Complex
from qiskit_learnobs.backends.calibration import get_delay_seconds
from qiskit_learnobs.backends.primitives import Measurement, Rotation
from qiskit_learnobs.circuits.instructions import STANDARD_GATES

IDENTITY = np.eye(4, dtype=complex)


class NoiseModel(ABC):
    """The errors of gates, delays and readout."""

    def __init__(self) -> None:
        self._errors: dict[tuple[str, tuple[int, ...]], Complex | None] = {}
        self._detectors: dict[Measurement, tuple[Complex, Complex, Array]] = {}

    @abstractmethod
    def has_errors(self, name: str) -> bool:
        """Return whether the gate ``name`` may have an error."""

    @abstractmethod
    def get_readout_error(self, qubit: int) -> float:
        """Return the probability that a measured bit flips."""

    def compute_delay_channel(self, delay: Delay, qubit: int) -> Complex:
        """Compute the channel of an idle qubit."""
        return IDENTITY

    def get_error(self, name: str, qubits: tuple[int, ...]) -> Complex | None:
        """Return the channel that follows a gate, or None if there is none."""
        if (name, qubits) not in self._errors:
            self._errors[name, qubits] = self._compute_error(name, qubits)
        return self._errors[name, qubits]

    def compute_gate_channel(self, matrix: Complex, name: str, qubits: tuple[int, ...]) -> Complex:
        """Compute the channel of a fixed gate followed by its error."""
        error, channel = self.get_error(name, qubits), to_channel(matrix)
        return channel if error is None else error @ channel

    def get_detector(self, measurement: Measurement) -> tuple[Complex, Complex, Array]:
        """Describe a final measurement, including its noisy basis rotation and readout error.

        The operators for reading 0 and 1 sum to the identity, so they share an eigenbasis.

        Returns:
            The (2, 4) map from a flattened density matrix to the probabilities of reading 0 and 1;
            the unitary into that eigenbasis; and each eigenstate's probability of reading 1.
        """
        if measurement not in self._detectors:
            flip = self.get_readout_error(measurement.qubit)
            channel = self._compute_rotation_channel(*measurement)
            povm = np.array([[1 - flip, flip], [flip, 1 - flip]]) @ channel[[0, 3]]
            eigenvalues, eigenvectors = np.linalg.eigh(povm[1].reshape(2, 2))
            probabilities = eigenvalues.round(14).clip(0, 1)
            self._detectors[measurement] = povm, eigenvectors.conj().T, probabilities
        return self._detectors[measurement]

    @abstractmethod
    def _compute_error(self, name: str, qubits: tuple[int, ...]) -> Complex | None: ...

    def _compute_rotation_channel(self, qubit: int, rotation: Rotation) -> Complex:
        channel = IDENTITY
        for name, angles in rotation:
            matrix = STANDARD_GATES[name].base_class(*angles).to_matrix()
            channel = self.compute_gate_channel(matrix, name, (qubit,)) @ channel
        return channel


class UniformNoiseModel(NoiseModel):
    """Depolarising errors after sx, x and cx, and symmetric readout errors, on every qubit."""

    def __init__(self, gate_error: float = 0.0, readout_error: float = 0.0) -> None:
        super().__init__()
        self._gate_error, self._readout_error = gate_error, readout_error

    def has_errors(self, name: str) -> bool:
        return bool(self._gate_error) and name in ("sx", "x", "cx")

    def get_readout_error(self, qubit: int) -> float:
        return self._readout_error

    def _compute_error(self, name: str, qubits: tuple[int, ...]) -> Complex | None:
        return _depolarize(self._gate_error, 2 ** len(qubits)) if self.has_errors(name) else None


class DeviceNoiseModel(NoiseModel):
    """The errors that Aer's ``NoiseModel.from_backend`` derives from a device's calibration.

    Qubits relax for the duration of each gate and delay. Depolarising noise precedes a gate's
    relaxation, and accounts for the rest of its reported error.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target, self._qubit_properties = target, target.qubit_properties

    def has_errors(self, name: str) -> bool:
        return name in self._target

    def get_readout_error(self, qubit: int) -> float:
        return getattr(self._target.get("measure", {}).get((qubit,)), "error", None) or 0.0

    def compute_delay_channel(self, delay: Delay, qubit: int) -> Complex:
        return self._compute_relaxation(qubit, get_delay_seconds(delay, self._target.dt))

    def _compute_error(self, name: str, qubits: tuple[int, ...]) -> Complex | None:
        if (properties := self._target.get(name, {}).get(qubits)) is None:
            return None
        relaxations = [self._compute_relaxation(q, properties.duration or 0) for q in qubits[::-1]]
        channel, size = reduce(tensor_channels, relaxations), 2 ** len(qubits)
        fidelity = (channel.trace().real / size + 1) / (size + 1)
        if (properties.error or 0) > 1 - fidelity:
            remainder = min(properties.error, size / (size + 1)) - (1 - fidelity)
            rate = min(size * remainder / (size * fidelity - 1), size**2 / (size**2 - 1))
            channel = channel @ _depolarize(rate, size)
        return None if np.array_equal(channel, np.eye(size**2)) else channel

    def _compute_relaxation(self, qubit: int, seconds: float) -> Complex:
        properties = self._qubit_properties[qubit] if self._qubit_properties else None
        t1, t2 = (getattr(properties, name, None) or inf for name in ("t1", "t2"))
        population, coherence = (exp(-seconds / time) for time in (t1, min(t2, 2 * t1)))
        channel = np.diag([1, coherence, coherence, population]) + 0j
        channel[0, 3] = 1 - population
        return channel


def to_channel(matrix: Complex) -> Complex:
    """Return the channel that applies the unitary ``matrix``."""
    return (matrix.conj()[:, None, :, None] * matrix[:, None]).reshape(matrix.size, matrix.size)


def tensor_channels(high: Complex, low: Complex) -> Complex:
    """Return the tensor product of two channels, with ``low`` on the first qubits."""
    a, b = (int(len(channel) ** 0.5) for channel in (high, low))
    product = high.reshape(a, 1, a, 1, a, 1, a, 1) * low.reshape(1, b, 1, b, 1, b, 1, b)
    return product.reshape((a * b) ** 2, -1)


def _depolarize(rate: float, size: int) -> Complex:
    mixed = np.outer(np.eye(size), np.eye(size)) / size
    return np.asarray((1 - rate) * np.eye(size**2) + rate * mixed, dtype=np.complex128)
