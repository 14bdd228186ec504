"""The base classes of the simulators that run below a `TiledSampler`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from qiskit import QuantumCircuit
from qiskit.primitives import BaseSamplerV2

from qiskit_learnobs.arrays import Array
from qiskit_learnobs.backends.base import PauliPubResult, build_instruction_error
from qiskit_learnobs.backends.circuit_cache import CircuitCache
from qiskit_learnobs.backends.components import (
    ComponentMeasurements,
    SplitCircuit,
    find_distinct_rows,
)
from qiskit_learnobs.backends.primitives import MeasuredPub
from qiskit_learnobs.backends.sampler_estimator import PauliGroup, SamplerEstimator
from qiskit_learnobs.circuits.instructions import CLASSICAL
from qiskit_learnobs.limits import MAX_DENSITY_QUBITS
from qiskit_learnobs.observables.hermitian import walsh_hadamard


class SimulatorSampler(BaseSamplerV2):
    """A Sampler that simulates each connected component of a circuit independently.

    Attributes:
        rng: The source of all its randomness.
        dynamic_instructions: The resets, measurements and control flow that it can run.
    """

    dynamic_instructions: frozenset[str]

    def __init__(self, seed: int | np.random.Generator | None = None) -> None:
        self.rng = np.random.default_rng(seed)
        self._splits = CircuitCache[SplitCircuit]()

    def get_split(self, body: QuantumCircuit) -> SplitCircuit:
        """Return the components of a circuit that is never modified, computing them once."""
        return self._splits.get(body, self._split_circuit)

    def get_components(self, pub: MeasuredPub) -> list[tuple[ComponentMeasurements, Array]]:
        """Return each measured component, with its angles shaped (rows, its angles)."""
        split = self.get_split(pub.body)
        angles = split.parameter_map(pub.values)
        groups = split.group_measurements(pub.measurements)
        return [(group, angles[:, group.component.slots]) for group in groups]

    @abstractmethod
    def compute_probabilities(self, group: ComponentMeasurements, angles: Array) -> Array:
        """Compute the exact outcome distribution from the density matrix, readout error included.

        Returns:
            An array shaped (rows, 2**measurements). The first measurement is the lowest bit.
        """

    @abstractmethod
    def _split_circuit(self, circuit: QuantumCircuit) -> SplitCircuit:
        """Split ``circuit`` into components in the gates that the simulator applies."""


class SimulatorEstimator(SamplerEstimator):
    """A `SamplerEstimator` on a `SimulatorSampler`, which gives exact values at precision 0."""

    def _compute_exact(self, groups: Sequence[PauliGroup]) -> Iterable[PauliPubResult]:
        check_exact_instructions(groups)
        return self._average_tiles(groups)

    def _average_tiles(self, groups: Sequence[PauliGroup]) -> Iterator[PauliPubResult]:
        simulator: SimulatorSampler = self.tiled_sampler.sampler
        tiled = self.tiled_sampler.tile_pubs([group.pub for group in groups])
        for group, (physical, clbits) in zip(groups, tiled, strict=True):
            support = group.paulis.codes[:, group.qubits] > 0
            tile_of, column_of = np.divmod(clbits.argsort(axis=None), clbits.shape[1])
            by_tile: dict[int, Array] = {}
            for measured, angles in simulator.get_components(physical):
                check_density_width(len(measured.component.qubits))
                distinct, inverse = find_distinct_rows(angles)
                parities = walsh_hadamard(simulator.compute_probabilities(measured, distinct))
                masks = support[:, column_of[measured.clbits]] @ (
                    1 << np.arange(len(measured.clbits))
                )
                tile = tile_of[measured.clbits[0]]
                by_tile[tile] = parities[np.ix_(inverse, masks)] * by_tile.get(tile, 1.0)
            yield PauliPubResult(np.mean(list(by_tile.values()), axis=0))


def check_exact_instructions(groups: Sequence[PauliGroup]) -> None:
    """Reject measurements and control flow, whose outcomes a simulator can only sample."""
    for circuit in {id(group.pub.body): group.pub.body for group in groups}.values():
        for name in sorted(CLASSICAL.intersection(circuit.count_ops())):
            raise build_instruction_error(name, "an exact simulation")


def check_density_width(width: int) -> None:
    """Reject a component whose density matrix is too large."""
    if width > MAX_DENSITY_QUBITS:
        raise ValueError(
            f"Exact values under noise are limited to {MAX_DENSITY_QUBITS} entangled qubits, "
            f"got {width}. Give a number of shots."
        )
