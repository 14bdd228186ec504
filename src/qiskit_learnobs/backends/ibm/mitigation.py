"""Error mitigation from our own bits: readout calibration, and extrapolation to zero noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.primitives import SamplerPub

from qiskit_learnobs.arrays import Array, Mask
from qiskit_learnobs.backends.base import PauliPubResult
from qiskit_learnobs.backends.primitives import MeasuredPub, Measurement
from qiskit_learnobs.measurement.packed_bits import compute_parity_means, pack_bits, unpack_bits
from qiskit_learnobs.observables.paulis import Paulis

_SELF_INVERSE = ("cz", "cx", "ecr")
_DEGREES = {"linear": 1} | {f"polynomial_degree_{degree}": degree for degree in range(1, 8)}


@dataclass(frozen=True)
class Mitigation:
    """What is measured besides the circuits themselves, and how it corrects them.

    Attributes:
        readout: Whether to divide each value by its qubits' readout contrast. Measurements must
            be twirled, so that a 0 and a 1 are misread equally often.
        factors: How many times as many two-qubit gates each run of a circuit has.
        extrapolators: Curves through those runs; each value takes the first that suits it.
    """

    readout: bool = False
    factors: Sequence[float] = (1.0,)
    extrapolators: Sequence[str] = ("exponential", "linear")

    @classmethod
    def from_options(cls, resilience: dict[str, Any]) -> Mitigation:
        """From the ``resilience`` of an Estimator's finalized options."""
        zne = resilience["zne"]
        if resilience["pec_mitigation"] or (
            resilience["zne_mitigation"] and zne["amplifier"] == "pea"
        ):
            raise ValueError(
                "The Estimator must use neither pec_mitigation nor the amplifier 'pea': they need "
                "a noise model learned for the very circuit, which is only built later."
            )
        if not resilience["zne_mitigation"]:
            return cls(bool(resilience["measure_mitigation"]))
        curves = zne["extrapolator"]
        return cls(
            bool(resilience["measure_mitigation"]),
            (1.0, 3.0, 5.0) if zne["noise_factors"] == "auto" else tuple(zne["noise_factors"]),
            (curves,) if isinstance(curves, str) else tuple(curves),
        )

    def __bool__(self) -> bool:
        return self.readout or len(self.factors) > 1

    def pubs(self, pubs: Sequence[SamplerPub], qubits: Sequence[int]) -> list[SamplerPub]:
        """Each pub at each factor, and then any calibration of ``qubits``."""
        runs = [
            SamplerPub(folded(pub.circuit, factor), pub.parameter_values, validate=False)
            for pub in pubs
            for factor in self.factors
        ]
        if self.readout:
            idle = QuantumCircuit(pubs[0].circuit.num_qubits)
            measurements = tuple(map(Measurement, qubits))
            runs.append(MeasuredPub(idle, measurements, np.empty((1, 0)), None, ()))
        return runs

    def table(self, paulis: Paulis, runs: Sequence[PauliPubResult], flips: Array) -> Array:
        """The corrected expectations, from a run for each factor.

        ``flips`` is how often each tile's qubits were misread, shaped (copies, qubits).
        """
        support = paulis.codes > 0
        contrast = np.maximum(1 - 2 * flips, 0.05)  # a dead readout must not divide by zero
        gains = np.exp(-np.log(contrast) @ support.T)
        by_factor = [_by_tile(run, support, len(flips)) for run in runs]
        values = np.stack([(each * gains[:, None]).mean(axis=0) for each in by_factor], axis=-1)
        if len(runs) == 1:
            return values[..., 0]
        error = gains.mean(axis=0)[:, None] / np.sqrt(runs[0].shots or 1)
        return at_zero_noise(np.array(self.factors, float), values, error, self.extrapolators)


def folded(circuit: QuantumCircuit, factor: float) -> QuantumCircuit:
    """The same unitary with ``factor`` times the two-qubit gates, by adding pairs that cancel."""
    if factor == 1:
        return circuit
    result, seen, added = circuit.copy_empty_like(), 0, 0
    for step in circuit.data:
        result.append(step)
        if step.name in _SELF_INVERSE:
            seen += 1
            for _ in range(2 * (due := floor(seen * (factor - 1) / 2 + 0.5) - added)):
                result.append(step)
            added += due
    return result


def at_zero_noise(factors: Array, values: Array, error: Array, curves: Sequence[str]) -> Array:
    """Extrapolate along the last axis. Where no curve suits, the least noisy value stands.

    An exponential suits values of one sign that stand clear of their ``error``, if it ends within
    reach of ±1. ``double_exponential`` is fitted as a single one.
    """
    result = values[..., factors.argmin()].copy()
    for curve in reversed(curves):
        if curve in _DEGREES and _DEGREES[curve] < len(factors):
            result = values @ np.linalg.pinv(np.vander(factors, _DEGREES[curve] + 1))[-1]
        elif curve.endswith("exponential"):
            sign = np.sign(values[..., :1])
            sizes = np.maximum(values * sign, 1e-12)
            weights = sizes**2  # the inverse variance of each logarithm
            mean = (weights * factors).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
            logs, offsets = np.log(sizes), factors - mean
            slope = (weights * offsets * logs).sum(-1) / ((weights * offsets**2).sum(-1) + 1e-300)
            start = np.average(logs, -1, weights) - slope * mean[..., 0]
            suits = (sizes > 3 * error).all(axis=-1) & (start < np.log(1 + 5 * error[..., 0]))
            result = np.where(suits, sign[..., 0] * np.exp(np.minimum(start, 1)), result)
        elif curve == "fallback":
            result = values[..., factors.argmin()]
    return result


def _by_tile(run: PauliPubResult, support: Mask, copies: int) -> Array:
    """Shaped (copies, rows, Paulis)."""
    assert run.bits is not None and run.shots is not None
    outcomes, each = unpack_bits(run.bits, run.shots), run.shots // copies
    return np.array(
        [
            compute_parity_means(pack_bits(outcomes[..., c::copies]), support, each)
            for c in range(copies)
        ]
    )
