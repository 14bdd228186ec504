"""A Sampler that runs several copies of a circuit side by side on one device."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from qiskit.primitives import BaseSamplerV2, BitArray
from qiskit.transpiler import Target

from qiskit_learnobs.arrays import Codes, Indices
from qiskit_learnobs.backends.circuit_cache import CircuitCache
from qiskit_learnobs.backends.layout import Placement, place_circuit
from qiskit_learnobs.backends.primitives import (
    FinishedJob,
    MeasuredPub,
    Measurement,
    translate_rotation,
)
from qiskit_learnobs.circuits.instructions import STANDARD_GATES

_BLOCK_BYTES = 2**18  # unpacked at once, so that they stay in the processor's cache


class TiledPub(NamedTuple):
    """A logical pub on a device.

    Attributes:
        physical: The pub that measures all tiles into one register, in ascending qubit order.
        clbits: The index in that register of each tile's bits, shaped (tiles, logical bits).
    """

    physical: MeasuredPub
    clbits: Indices


class TiledSampler(BaseSamplerV2):
    """A Sampler that takes logical circuits, and returns exactly the requested shots of each.

    A circuit is transpiled once and copied to as many groups of qubits (tiles) as fit, so that
    ``shots`` samples take ``ceil(shots / tiles)`` executions. If the shots do not fill the tiles
    evenly, each row drops a random choice of tiles from its last execution. A circuit that is
    already in the device's instructions runs once, unchanged.

    Args:
        sampler: Runs the transpiled circuits.
        target: The device. Without one, circuits pass through to ``sampler``.
        tiling: Whether to run more than one copy.
        rotation_gates: Without a ``target``, the gates for the rotation into a measurement basis.
        seed: Determines which surplus samples are dropped.
    """

    def __init__(
        self,
        sampler: BaseSamplerV2,
        target: Target | None = None,
        *,
        tiling: bool = True,
        rotation_gates: Collection[str] = ("h", "sdg"),
        seed: int | np.random.Generator | None = None,
    ) -> None:
        self.sampler, self.target, self.tiling = sampler, target, tiling
        self.rng = np.random.default_rng(seed)
        self._rotation_gates = frozenset(rotation_gates)
        self._placements = CircuitCache[Placement]()
        self._measurements = CircuitCache[dict[Any, tuple[tuple[Measurement, ...], Indices]]]()

    def run(self, pubs: Iterable[Any], *, shots: int | None = None) -> FinishedJob:
        """Run all pubs as one job of the wrapped Sampler.

        Args:
            pubs: Each circuit ends by measuring into its last register, which is the one returned.
            shots: For pubs that state none. The default is 1,024.
        """
        logical = [MeasuredPub.from_pub(pub, shots) for pub in pubs]
        tiled = self.tile_pubs(logical)
        physical = [pub.physical for pub in tiled]
        results = self.sampler.run(physical, shots=physical[0].shots).result() if tiled else ()
        return FinishedJob(
            pub.build_result(
                drop_surplus(
                    merge_tiles(result.data[pub.register], clbits), len(clbits), pub.shots, self.rng
                )
            )
            for pub, (_, clbits), result in zip(logical, tiled, results, strict=True)
        )

    def get_placement(self, body: QuantumCircuit) -> Placement:
        """Return the placement of a circuit that is never modified, computing it once."""
        return self._placements.get(
            body, lambda circuit: place_circuit(circuit, self.target, tiling=self.tiling)
        )

    def tile_pubs(self, pubs: Sequence[MeasuredPub]) -> list[TiledPub]:
        """Map logical pubs to the device.

        Pubs with equal shots get equal executions, as IBM requires within a job.
        """
        placements = [self.get_placement(pub.body) for pub in pubs]
        executions: dict[int | None, int] = {}
        for pub, placement in zip(pubs, placements, strict=True):
            needed = -(-(pub.shots or 0) // len(placement.tiles))
            executions[pub.shots] = max(needed, executions.get(pub.shots, 0))
        tiled = []
        for pub, placement in zip(pubs, placements, strict=True):
            known = self._measurements.get(pub.body, lambda _: {})
            if pub.measurements not in known:
                known[pub.measurements] = self._map_measurements(pub.measurements, placement)
            measurements, clbits = known[pub.measurements]
            body, values = placement.bind(pub.values)
            shape = pub.shape if values.size else ()
            shots = executions[pub.shots] or None
            physical = MeasuredPub(body, measurements, values, shots, shape, pub.register)
            tiled.append(TiledPub(physical, clbits))
        return tiled

    def _map_measurements(
        self, logical: tuple[Measurement, ...], placement: Placement
    ) -> tuple[tuple[Measurement, ...], Indices]:
        qubits = np.array(placement.tiles)[:, [qubit for qubit, _ in logical]]
        physical = sorted(
            Measurement(qubit, rotation and translate_rotation(rotation, self._get_gates(qubit)))
            for tile in qubits.tolist()
            for qubit, (_, rotation) in zip(tile, logical, strict=True)
        )
        return tuple(physical), get_clbit_indices(qubits)

    def _get_gates(self, qubit: int) -> frozenset[str]:
        if self.target is None:
            return self._rotation_gates
        return _select_standard_gates(frozenset(self.target.operation_names_for_qargs((qubit,))))


@lru_cache(maxsize=64)
def _select_standard_gates(names: frozenset[str]) -> frozenset[str]:
    return names.intersection(STANDARD_GATES)


def get_clbit_indices(qubits: Indices) -> Indices:
    """Return the rank of each measured physical qubit, which is the index of its classical bit."""
    return np.searchsorted(np.sort(qubits, axis=None), qubits)


def merge_tiles(bits: BitArray, clbits: Indices) -> Codes:
    """Convert a physical register to logical samples, shaped (rows, executions × tiles, bytes).

    Args:
        bits: The register of one physical pub.
        clbits: As in `TiledPub`. Sample ``s`` comes from tile ``s % tiles``.
    """
    if bits.num_bits != clbits.size:
        raise ValueError(
            f"The circuit measures {clbits.size} qubits, but got {bits.num_bits} bits."
        )
    physical = bits.array.reshape(-1, bits.array.shape[-1])
    tile_count, byte_count = len(clbits), -(-clbits.shape[1] // 8)
    shape = -1, bits.num_shots * tile_count, byte_count
    if tile_count == 1 and np.array_equal(clbits[0], np.arange(clbits.size)):
        return physical.reshape(shape)
    # A BitArray is big-endian. The padding of a logical sample is read from any bit, and cleared.
    padding = -clbits.shape[1] % 8
    sources = 8 * physical.shape[1] - 1 - np.pad(clbits, ((0, 0), (0, padding)))[:, ::-1].ravel()
    logical = np.empty((len(physical), tile_count * byte_count), np.uint8)
    block_size = max(1, _BLOCK_BYTES // len(sources))
    for start in range(0, len(physical), block_size):
        block = physical[start : start + block_size]
        unpacked = np.unpackbits(block.ravel()).reshape(len(block), -1).take(sources, axis=1)
        logical[start : start + block_size] = np.packbits(unpacked.ravel()).reshape(len(block), -1)
    logical[:, ::byte_count] &= 0xFF >> padding
    return logical.reshape(shape)


def drop_surplus(samples: Codes, tile_count: int, shots: int, rng: np.random.Generator) -> Codes:
    """Keep ``shots`` of the samples of `merge_tiles`, with every tile equally likely to be kept."""
    if samples.shape[1] < shots:
        raise ValueError(f"The Sampler was asked for {shots} shots, but gave {samples.shape[1]}.")
    if remainder := shots % tile_count:
        start = shots - remainder
        last_execution = samples[:, start : start + tile_count]
        selected = rng.random(last_execution.shape[:2]).argsort(axis=1)[:, :remainder, None]
        kept = np.take_along_axis(last_execution, selected, axis=1)
        return np.concatenate([samples[:, :start], kept], axis=1)
    return samples[:, :shots]
