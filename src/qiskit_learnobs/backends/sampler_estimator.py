"""An Estimator that computes expectation values from the bits of a Sampler."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from qiskit.primitives import (
    BaseEstimatorV2,
    BaseSamplerV2,
    BitArray,
    DataBin,
    EstimatorPub,
    ObservablesArray,
    PubResult,
)
from qiskit.quantum_info import SparseObservable
from qiskit.transpiler import Target
from scipy.sparse import csr_array

from qiskit_learnobs.arrays import Array, Codes, Indices
from qiskit_learnobs.backends.base import PauliPubResult
from qiskit_learnobs.backends.circuit_cache import CircuitCache
from qiskit_learnobs.backends.layout import Placement
from qiskit_learnobs.backends.primitives import (
    REGISTER,
    ROTATIONS,
    FinishedJob,
    MeasuredPub,
    Measurement,
    get_parameter_values,
)
from qiskit_learnobs.backends.tiled_sampler import TiledSampler
from qiskit_learnobs.measurement.packed_bits import (
    Words,
    compute_parity_means,
    count_words,
    transpose_samples,
)
from qiskit_learnobs.observables.paulis import Paulis, distinct

BIT_TERMS = np.array([0, *(SparseObservable.BitTerm[name] for name in "XYZ")], np.uint8)
_BLOCK_BYTES = 2**18  # transposed at once, so that they stay in the processor's cache


class PauliGroup(NamedTuple):
    """Paulis other than the identity that share a measurement basis, and the pub that measures it.

    The pub's shots are None for exact values.
    """

    paulis: Paulis
    pub: MeasuredPub

    @property
    def qubits(self) -> list[int]:
        """The measured qubits, in ascending order."""
        return [qubit for qubit, _ in self.pub.measurements]


class SamplerEstimator(BaseEstimatorV2):
    """An Estimator on any ``BaseSamplerV2``. Each call of `run` is one job of the Sampler.

    Each binding is measured with ``ceil(1 / precision²)`` shots in each basis, and the Paulis of a
    pub that share a basis share those shots. Only the qubits in use are measured, into one
    register. ``stds`` is exact for a single Pauli, and an upper bound for a sum.

    Args:
        sampler: The source of the bits. Pass a `TiledSampler` to run copies side by side.
        target: The Sampler's device, for which circuits are then transpiled.
        default_precision: For pubs and runs that state none. The default is 1,024 shots.
    """

    def __init__(
        self,
        sampler: BaseSamplerV2,
        target: Target | None = None,
        *,
        default_precision: float = 1 / 32,
    ) -> None:
        if not isinstance(sampler, TiledSampler):
            self.tiled_sampler = TiledSampler(sampler, target, tiling=False)
        elif target is None or target is sampler.target:
            self.tiled_sampler = sampler
        else:
            raise ValueError(
                "target must be None when sampler is a TiledSampler, which has its own."
            )
        self.sampler, self.target = sampler, self.tiled_sampler.target
        self.default_precision = default_precision
        self._snapshots = CircuitCache[QuantumCircuit]()

    def run(self, pubs: Iterable[Any], *, precision: float | None = None) -> FinishedJob:
        """Compute the expectation values now, and return a job that is done.

        The result of a sampled pub with one measurement basis also holds ``metadata["bits"]``,
        packed 64 shots to a word and shaped (bindings, qubits, words).

        Args:
            pubs: As for any Estimator.
            precision: For pubs that state none.
        """
        default = self.default_precision if precision is None else precision
        coerced = [EstimatorPub.coerce(pub, default) for pub in pubs]
        circuits = {id(pub.circuit): pub.circuit for pub in coerced}
        bodies = {key: self._get_snapshot(circuit) for key, circuit in circuits.items()}
        bindings: dict[tuple[int, int], Array] = {}
        groups: list[PauliGroup] = []
        for pub in coerced:
            if (key := (id(pub.circuit), id(pub.parameter_values))) not in bindings:
                bindings[key] = get_parameter_values(pub.parameter_values, pub.circuit)
            body, values, shots = bodies[key[0]], bindings[key], _count_shots(pub)
            groups += [
                PauliGroup(paulis, MeasuredPub(body, measurements, values, shots, (len(values),)))
                for _, paulis, measurements in _decompose(pub.observables).groups
            ]
        sampled = [group for group in groups if group.pub.shots]
        exact = [group for group in groups if not group.pub.shots]
        exact_results = iter(self._compute_exact(exact) if exact else ())
        sampled_results = iter(self._sample(sampled) if sampled else ())
        return FinishedJob(
            _build_result(pub, sampled_results if pub.precision else exact_results)
            for pub in coerced
        )

    def get_placement(self, circuit: QuantumCircuit) -> Placement:
        """Return where and as what `run` will execute ``circuit``."""
        return self.tiled_sampler.get_placement(self._get_snapshot(circuit))

    def _sample(self, groups: Sequence[PauliGroup]) -> Iterable[PauliPubResult]:
        results = self.tiled_sampler.run([group.pub for group in groups]).result()
        estimates = []
        for group, result in zip(groups, results, strict=True):
            bits = pack_samples(result.data[REGISTER], group.qubits, group.paulis.num_qubits)
            values = compute_parity_means(bits, group.paulis.codes > 0, group.pub.shots)
            estimates.append(PauliPubResult(values, bits, group.pub.shots))
        return estimates

    def _compute_exact(self, groups: Sequence[PauliGroup]) -> Iterable[PauliPubResult]:
        raise ValueError("A Sampler gives no exact values: precision must be above 0, got 0.")

    def _get_snapshot(self, circuit: QuantumCircuit) -> QuantumCircuit:
        """Return a copy that is renewed only when the caller has modified ``circuit``."""

        def is_current(snapshot: QuantumCircuit) -> bool:
            return bool(
                (snapshot.qubits, snapshot.metadata) == (circuit.qubits, circuit.metadata)
                and snapshot.data == circuit.data
            )

        return self._snapshots.get(circuit, QuantumCircuit.copy, is_current)


def pack_samples(samples: BitArray, qubits: Sequence[int] | Indices, num_qubits: int) -> Words:
    """Transpose samples to words shaped (rows, num_qubits, words). Bit ``i`` is ``qubits[i]``."""
    array = samples.array.reshape(-1, *samples.array.shape[-2:])
    words = np.zeros((len(array), num_qubits, count_words(samples.num_shots)), np.uint64)
    block_size = max(1, _BLOCK_BYTES // (samples.num_shots * samples.num_bits))
    for start in range(0, len(array), block_size):
        rows = slice(start, start + block_size)
        words[rows, qubits] = transpose_samples(array[rows], samples.num_bits)
    return words


class _Decomposition(NamedTuple):
    """Observables as linear combinations of distinct Paulis.

    Attributes:
        weights: Shaped (observables, Paulis), or None if that is the identity matrix.
        groups: For each measurement basis, the indices of its Paulis, those Paulis and the
            measurements. The identity is in no group.
    """

    pauli_count: int
    weights: csr_array | None
    groups: list[tuple[Indices, Paulis, tuple[Measurement, ...]]]


@lru_cache(maxsize=2**13)
def _decompose(observables: ObservablesArray) -> _Decomposition:
    flat = observables.sparse_observables_array().ravel()
    total = SparseObservable.zero(observables.num_qubits)
    for observable in flat:
        total += observable
    term_codes = (np.asarray(total.bit_terms)[:, None] == BIT_TERMS).argmax(axis=1)
    if not term_codes.all():
        raise ValueError("This Estimator measures Paulis, but an observable holds a projector.")
    terms = np.repeat(np.arange(total.num_terms), np.diff(total.boundaries).astype(np.intp))
    codes = np.zeros((total.num_terms, total.num_qubits), dtype=np.uint8)
    codes[terms, np.asarray(total.indices)] = term_codes
    paulis, columns = distinct(codes)
    rows = np.repeat(np.arange(len(flat)), [observable.num_terms for observable in flat])
    coefficients, shape = np.asarray(total.coeffs).real, (len(flat), len(paulis))
    is_identity = shape[0] == shape[1] and np.array_equal(rows, columns) and all(coefficients == 1)
    weights = None if is_identity else csr_array((coefficients, (rows, columns)), shape=shape)
    groups = [
        (indices, paulis[indices], _list_measurements(paulis.codes[indices].max(axis=0)))
        for indices in _group_commuting(paulis)
    ]
    return _Decomposition(len(paulis), weights, groups)


def _group_commuting(paulis: Paulis) -> list[Indices]:
    """Group qubit-wise commuting Paulis as Runtime's Estimator does."""
    indices = np.flatnonzero(paulis.weights)
    if paulis.share_one_basis:
        return [indices] if len(indices) else []
    index_of = dict(zip(paulis[indices].labels(), indices, strict=True))
    groups = paulis[indices].to_list().group_commuting(qubit_wise=True)
    return [np.array([index_of[label] for label in group.to_labels()]) for group in groups]


def _list_measurements(basis: Codes) -> tuple[Measurement, ...]:
    codes = enumerate(basis.tolist())
    return tuple(Measurement(qubit, ROTATIONS.get(code, ())) for qubit, code in codes if code)


def _count_shots(pub: EstimatorPub) -> int | None:
    return ceil(1 / pub.precision**2) if pub.precision else None


def _build_result(pub: EstimatorPub, results: Iterable[PauliPubResult]) -> PubResult:
    """Build the result of ``pub`` from the next ``results``, one for each of its bases."""
    observables, bindings = pub.observables, pub.parameter_values
    pauli_count, weights, groups = _decompose(observables)
    metadata: dict[str, Any] = {"target_precision": pub.precision, "shots": None}
    evs = np.ones((pauli_count, bindings.size))
    for (indices, *_), (values, bits, shots) in zip(groups, results, strict=False):
        assert values is not None
        evs[indices], metadata["shots"] = values.T, shots
        if bits is not None and len(groups) == 1:
            metadata["bits"] = bits
    stds = np.zeros(evs.shape)
    if metadata["shots"]:  # in place, since the arrays can take gigabytes
        np.subtract(1, np.square(evs, out=stds), out=stds)
        np.sqrt(np.abs(stds, out=stds), out=stds)
        stds /= np.sqrt(metadata["shots"])
    if weights is not None:
        evs, stds = weights @ evs, abs(weights) @ stds
    if observables.shape != (len(evs), 1) or bindings.ndim != 1:
        index = tuple(
            np.arange(array.size).reshape(array.shape) for array in (observables, bindings)
        )
        evs, stds = np.asarray(evs[index]), np.asarray(stds[index])
    return PubResult(DataBin(evs=evs, stds=stds, shape=pub.shape), metadata)
