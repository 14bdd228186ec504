"""The Sampler through which a stored job reaches the Estimator."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from qiskit.primitives import BaseSamplerV2, BitArray

from qiskit_learnobs.arrays import Codes
from qiskit_learnobs.backends.base import PauliPub, PauliPubResult
from qiskit_learnobs.backends.primitives import FinishedJob, MeasuredPub
from qiskit_learnobs.backends.sampler_estimator import pack_samples
from qiskit_learnobs.backends.tiled_sampler import drop_surplus
from qiskit_learnobs.measurement.packed_bits import unpack_bits


class StoredSampler(BaseSamplerV2):
    """A Sampler that returns the bits of stored ``results``, one for each pub."""

    def __init__(self, results: Sequence[PauliPubResult]) -> None:
        self._results = results

    def run(self, pubs: Iterable[Any], *, shots: int | None = None) -> FinishedJob:
        """Return the stored samples of the qubits that each pub measures."""
        measured = [MeasuredPub.from_pub(pub, shots) for pub in pubs]
        return FinishedJob(
            pub.build_result(_unpack_samples(result, [qubit for qubit, _ in pub.measurements]))
            for pub, result in zip(measured, self._results, strict=True)
        )


def drop_stored_surplus(
    pubs: Sequence[PauliPub],
    results: Sequence[PauliPubResult],
    description: dict[str, Any],
    shots: int,
    seed: int,
) -> list[PauliPubResult]:
    """Reduce a job's stored samples to those that a `TiledSampler` with ``seed`` returns.

    The store keeps every sample that was paid for, including the surplus of the last execution.
    ``description`` is the ``remote`` of the job's record, which holds the tiles of each pub.
    """
    rng, reduced = np.random.default_rng(seed), []
    for index, (pub, result) in enumerate(zip(pubs, results, strict=False)):
        if result.bits is not None and result.shots != shots:
            tile_count = len(description["qubits"][description["layouts"][index]])
            qubits = np.flatnonzero(pub.basis).tolist()
            samples = drop_surplus(_unpack_samples(result, qubits), tile_count, shots, rng)
            bits = pack_samples(BitArray(samples, len(qubits)), qubits, result.bits.shape[1])
            result = PauliPubResult(None, bits, shots)
        reduced.append(result)
    return reduced


def _unpack_samples(result: PauliPubResult, qubits: Sequence[int]) -> Codes:
    """Return the bits of ``qubits`` in the layout of a ``BitArray``: (rows, shots, bytes)."""
    assert result.bits is not None and result.shots is not None
    samples = np.zeros((len(result.bits), result.shots, -(-len(qubits) // 8)), np.uint8)
    for bit, qubit in enumerate(qubits):
        outcomes = unpack_bits(result.bits[:, qubit], result.shots).view(np.uint8)
        samples[:, :, -1 - bit // 8] |= outcomes << bit % 8
    return samples
