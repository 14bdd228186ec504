"""An Estimator on Aer: Aer's own for exact values, and ours on its samples."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from qiskit.providers import BackendV2
from qiskit_aer import AerSimulator
from qiskit_aer.primitives import EstimatorV2

from qiskit_learnobs.arrays import Array, Codes
from qiskit_learnobs.backends.aer.execution import call_interruptibly, count_rows_per_call
from qiskit_learnobs.backends.aer.methods import select_method
from qiskit_learnobs.backends.aer.noise import get_instruction_set
from qiskit_learnobs.backends.aer.sampler import AerSampler
from qiskit_learnobs.backends.base import PauliPubResult
from qiskit_learnobs.backends.components import Component, find_distinct_rows
from qiskit_learnobs.backends.primitives import MeasuredPub, Measurement
from qiskit_learnobs.backends.sampler_estimator import PauliGroup
from qiskit_learnobs.backends.simulator import (
    SimulatorEstimator,
    check_density_width,
    check_exact_instructions,
)
from qiskit_learnobs.backends.tiled_sampler import TiledSampler
from qiskit_learnobs.observables.paulis import Paulis, distinct

_MAX_PUB_PAULIS = 64  # the time of Aer's Estimator grows with the square of a pub's Paulis


class AerEstimator(SimulatorEstimator):
    """Expectation values from Aer: exact at precision 0, else of ``ceil(1 / precision²)`` shots.

    With shots it is a `SamplerEstimator` on Aer's own samples, whose noise is independent between
    rows, pubs and calls. On a device, a circuit that is not yet in its instructions is transpiled
    and tiled. Qubits that no gate connects are simulated separately, each with its own noise.

    Args:
        backend: A fake device, or an ``AerSimulator`` with its options; None for no noise.
        default_precision: For pubs and runs that state none.
        seed: Repeats the whole sequence of calls.
    """

    def __init__(
        self,
        backend: BackendV2 | None = None,
        *,
        default_precision: float = 0.0,
        seed: int | None = None,
    ) -> None:
        self.backend, rng = backend, np.random.default_rng(seed)
        self._aer = AerSampler(backend, rng)
        target, gates = get_instruction_set(backend)
        rotation_gates = set(gates)
        if self._aer.noise_model is None or "h" in gates:
            rotation_gates = {"h", "sdg"}
        elif {"rz", "sx"} <= rotation_gates:
            rotation_gates = {"rz", "sx"}
        sampler = TiledSampler(self._aer, target, rotation_gates=rotation_gates, seed=rng)
        super().__init__(sampler, default_precision=default_precision)

    def _compute_exact(self, groups: Sequence[PauliGroup]) -> Iterable[PauliPubResult]:
        if self._aer.is_noisy:
            return super()._compute_exact(groups)
        if self._aer.simulator.options.method == "extended_stabilizer":
            raise ValueError(
                "Aer computes no exact values with method='extended_stabilizer'. Give a number of "
                "shots, or use method='automatic'."
            )
        check_exact_instructions(groups)
        return self._run_estimator(groups)

    def _run_estimator(self, groups: Sequence[PauliGroup]) -> Iterator[PauliPubResult]:
        """Evaluate together the groups that share a circuit and bindings."""
        members: dict[tuple[int, int], list[int]] = {}
        for index, group in enumerate(groups):
            members.setdefault((id(group.pub.body), id(group.pub.values)), []).append(index)
        values: dict[int, Array] = {}
        for indices in members.values():
            codes = [groups[index].paulis.codes for index in indices]
            merged = self._evaluate_paulis(groups[indices[0]].pub, np.vstack(codes))
            boundaries = np.cumsum([len(each) for each in codes[:-1]], dtype=np.intp)
            values.update(zip(indices, np.split(merged, boundaries, axis=1), strict=True))
        return (PauliPubResult(values[index]) for index in range(len(groups)))

    def _evaluate_paulis(self, pub: MeasuredPub, codes: Codes) -> Array:
        """Return the products of the components' values, shaped (rows, Paulis)."""
        measurements = tuple(map(Measurement, np.flatnonzero(codes.any(axis=0)).tolist()))
        union = MeasuredPub(pub.body, measurements, pub.values, None, pub.shape)
        values = np.ones((len(pub.values), len(codes)))
        for (component, *_), angles in self._aer.get_components(union):
            local = codes[:, self._aer.get_circuit(component).qubits]
            columns = np.flatnonzero(local.any(axis=1))
            paulis, pauli_indices = distinct(local[columns])
            rows, row_indices = find_distinct_rows(angles)
            factors = self._evaluate_component(component, rows, paulis)
            values[:, columns] *= factors[np.ix_(row_indices, pauli_indices)]
        return values

    def _evaluate_component(self, component: Component, angles: Array, paulis: Paulis) -> Array:
        simulator, circuit = self._aer.simulator, self._aer.get_circuit(component)
        method = select_method(simulator, circuit, angles, 0, is_noisy=False)
        if "reset" in circuit.names:
            if (name := method.options.get("method", simulator.options.method)) != "density_matrix":
                raise ValueError(
                    "Exact values after the instruction 'reset' need Aer's density matrix, but the "
                    f"simulator has method={name!r}. Give a number of shots, or use "
                    "backend='aer_statevector'."
                )
            check_density_width(len(circuit.qubits))
        options = {"run_options": method.options | {"shots": 1}}
        pub_size = _MAX_PUB_PAULIS if method.seconds < 1e-2 else len(paulis)
        labels, values = paulis.labels(), np.empty((len(angles), len(paulis)))
        seconds = method.seconds * (1 + min(pub_size, len(paulis)) / (len(circuit.body.data) + 1))
        row_count = count_rows_per_call(seconds)
        for first_row in range(0, len(angles), row_count):
            rows = slice(first_row, first_row + row_count)
            for first_column in range(0, len(paulis), pub_size):
                columns = slice(first_column, first_column + pub_size)
                pub = circuit.body, labels[columns], circuit.pad_angles(angles[rows])[:, None]
                values[rows, columns] = call_interruptibly(
                    seconds, _run_aer_estimator, simulator, options, pub
                )
        return values


def _run_aer_estimator(simulator: AerSimulator, options: dict[str, Any], pub: Any) -> Array:
    estimator = EstimatorV2.from_backend(simulator, options=options)
    return estimator.run([pub]).result()[0].data.evs
