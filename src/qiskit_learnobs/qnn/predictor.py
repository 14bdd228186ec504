"""Evaluation of trained observables with as few shots as they allow."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from math import ceil, inf, sqrt

import numpy as np
from qiskit.circuit import Parameter, QuantumCircuit

from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.backends.budget import RemainingBudget
from qiskit_learnobs.backends.executor import Executor
from qiskit_learnobs.circuits import lower_circuit
from qiskit_learnobs.circuits.lowering import LoweringMode
from qiskit_learnobs.circuits.state_preparation import States
from qiskit_learnobs.measurement.early_stopping import (
    compute_stopping_points,
    measure_until_decided,
)
from qiskit_learnobs.measurement.eigenbasis import find_eigenbasis
from qiskit_learnobs.measurement.plan import mask_nontrivial_paulis
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.measurement.variance import MomentPlan
from qiskit_learnobs.observables import Paulis
from qiskit_learnobs.qnn.evaluator import ExpectationEvaluator

_MAX_BLOCK_ENTRIES = 2**24  # rows × Paulis measured at once
_MAX_PRODUCTS = 2**13  # of the Paulis in one basis; beyond it, variances come from batch means
_MAX_BATCHES = 32
_UNDECIDED_FRACTION = 0.08  # of the rows, after all the shots that the model needs; conservative


class Predictor:
    """The outputs ``coefficients·<paulis>``, without measuring unused Paulis.

    Args:
        coefficients: Shaped (outputs, Paulis).
        use_eigenbasis: Whether to measure in one basis, if the observables have a common
            eigenbasis that takes few gates.

    The other arguments are those of `ExpectationEvaluator`.
    """

    def __init__(
        self,
        circuit: QuantumCircuit,
        parameters: Sequence[Parameter],
        paulis: Paulis,
        coefficients: Array,
        executor: Executor,
        use_eigenbasis: bool,
        *,
        states: States | None = None,
        bases: Paulis | None = None,
    ) -> None:
        is_used = np.any(coefficients, axis=0)
        if use_eigenbasis and not paulis.share_one_basis:
            has_real_start = states is None or states.is_real(lambda _: LoweringMode.IDEAL)
            is_used &= mask_nontrivial_paulis(lower_circuit(circuit)[0], paulis, has_real_start)
        is_used[0] = True
        paulis, coefficients = paulis[is_used], coefficients[:, is_used]
        needs_rotation = use_eigenbasis and not paulis.share_one_basis
        if needs_rotation and (eigenbasis := find_eigenbasis(paulis, coefficients)):
            circuit = circuit.copy()
            paulis, coefficients = eigenbasis.paulis, eigenbasis.coefficients
            for qubits, unitary in eigenbasis.unitaries:
                circuit.unitary(unitary, qubits)
        self.evaluator = ExpectationEvaluator(
            circuit, parameters, paulis, executor, states=states, bases=bases
        )
        self.coefficients = coefficients

    def compute_outputs(self, angles: Array, shots: int | None) -> Array:
        """Return the outputs, shaped (rows, outputs)."""
        blocks = _split_rows(len(angles), len(self.evaluator.paulis))
        evaluate = self.evaluator.compute_expectations
        return np.vstack([evaluate(angles[rows], shots) @ self.coefficients.T for rows in blocks])

    def compute_outputs_and_variances(
        self, angles: Array, shots: int | None
    ) -> tuple[Array, Array]:
        """Return the outputs, and their variances with one shot per circuit."""
        estimate = self._use_batch_means if self._count_batches(shots) else self._use_products
        blocks = _split_rows(len(angles), self._count_columns(shots))
        outputs, variances = zip(*(estimate(angles[rows], shots) for rows in blocks), strict=True)
        return np.vstack(outputs), np.vstack(variances)

    def estimate_usage(
        self, row_count: int, shots: int | None, with_variances: bool = False
    ) -> Usage:
        """Estimate the usage of `compute_outputs`, or of `compute_outputs_and_variances`."""
        basis_count = len(self.evaluator.get_plan_for_shots(shots).groups)
        column_count = self._count_columns(shots) if with_variances else len(self.evaluator.paulis)
        # The repetitions of each row, and their shots.
        jobs: Sequence[tuple[int, int | None]] = [(1, shots)]
        if with_variances and shots is not None and (count := self._count_batches(shots)):
            jobs = [(count, shots // count), (1, shots % count)][: 1 + bool(shots % count)]
        sizes = [len(range(row_count)[rows]) for rows in _split_rows(row_count, column_count)]
        estimate = self.evaluator.estimate_usage
        return sum(
            (estimate(size * basis_count * n, s) for size in sizes for n, s in jobs), Usage()
        )

    def compute_adaptive_outputs(
        self, angles: Array, stops: Sequence[int], independent: bool
    ) -> Array:
        """Return logits, measuring a row again only while its class is undecided.

        Args:
            angles: Shaped (rows, slots).
            stops: A row's total shots after each job.
            independent: Whether each output is the margin of a decision of its own, as a single
                output always is.
        """

        def measure_rows(rows: Indices, _: int, shots: int) -> tuple[Array, Array]:
            return self.compute_outputs_and_variances(angles[rows], shots)

        return measure_until_decided(measure_rows, len(angles), stops, independent)[0]

    def estimate_adaptive_usage(self, row_count: int, stops: Sequence[int]) -> Usage:
        """Estimate the usage of `compute_adaptive_outputs` if no row is ever decided."""
        increments = np.diff(stops, prepend=0).tolist()
        return sum((self.estimate_usage(row_count, shots, True) for shots in increments), Usage())

    def get_stopping_points(self, shots: int) -> list[int]:
        """Return all stopping points: multiples of the tile count, and then exactly ``shots``."""
        rounded = map(self.evaluator.round_to_tiles, compute_stopping_points(shots))
        return sorted({min(total, shots) for total in rounded})

    def select_stopping_points(
        self, row_count: int, shots: int, budget: RemainingBudget
    ) -> list[int] | None:
        """Select the stopping points of least expected cost, or None if one job is as cheap.

        The worst case must fit in ``budget``, since it is not known which rows stay undecided.
        """

        def estimate_seconds(stops: list[int]) -> float:
            fractions = [1, *(min(1, _UNDECIDED_FRACTION * sqrt(shots / n)) for n in stops[:-1])]
            rounds = zip(fractions, np.diff(stops, prepend=0).tolist(), strict=True)
            return sum(
                self.estimate_usage(ceil(row_count * fraction), increment, True).qpu_seconds
                for fraction, increment in rounds
            )

        *early, last = self.get_stopping_points(shots)
        candidates = (
            [*subset, last]
            for count in range(len(early))
            for subset in combinations(early, count + 1)
            if budget.holds(self.estimate_adaptive_usage(row_count, [*subset, last]))
        )
        best = min(candidates, key=estimate_seconds, default=None)
        single_job = self.estimate_usage(row_count, shots).qpu_seconds
        return best if best and estimate_seconds(best) < 0.9 * single_job else None

    @cached_property
    def _moments(self) -> MomentPlan:
        return MomentPlan.from_plan(self.evaluator.get_plan(by_basis=True), self.coefficients)

    @cached_property
    def _has_many_products(self) -> bool:
        return any(
            min(len(group) ** 2 // 2, 2 ** int(group.codes.any(axis=0).sum())) > _MAX_PRODUCTS
            for group in self.evaluator.get_plan(by_basis=True).groups
        )

    def _use_products(self, angles: Array, shots: int | None) -> tuple[Array, Array]:
        values = self.evaluator.measure_groups(self._moments.groups, angles, shots)
        return self._moments.estimate_outputs(values, len(angles), shots or inf)

    def _use_batch_means(self, angles: Array, shots: int | None) -> tuple[Array, Array]:
        """Estimate variances from the scatter between equal batches of each row's shots."""
        assert shots is not None
        count, evaluate = self._count_batches(shots), self.evaluator.compute_expectations
        batch_shots, remainder = divmod(shots, count)
        values = evaluate(np.tile(angles, (count, 1)), batch_shots)
        means = (values @ self.coefficients.T).reshape(count, len(angles), -1)
        outputs = means.sum(axis=0) * (batch_shots / shots)
        if remainder:
            outputs += evaluate(angles, remainder) @ self.coefficients.T * (remainder / shots)
        magnitudes = np.abs(self.coefficients[:, 1:])
        if count == 1:  # one shot shows no scatter, so this is the upper bound
            return outputs, np.broadcast_to(magnitudes.sum(axis=1) ** 2, outputs.shape)
        floor = 4 * magnitudes.max(axis=1) ** 2 / shots  # for outcomes that were not seen
        return outputs, np.maximum(means.var(axis=0, ddof=1) * batch_shots, floor)

    def _count_batches(self, shots: int | None) -> int:
        """Return the number of batches for a variance, or 0 if it comes from Pauli products."""
        if shots is None or not self._has_many_products:
            return 0
        # Batches that divide the shots need no second job; those that fill the tiles waste none.
        counts = range(_MAX_BATCHES, _MAX_BATCHES // 3, -1)
        for size in (self.evaluator.tile_count, 1):
            if divisors := [count for count in counts if shots % (count * size) == 0]:
                return divisors[0]
        return min(shots, _MAX_BATCHES)

    def _count_columns(self, shots: int | None) -> int:
        """Return how many expectation values the variance of one row takes."""
        count = self._count_batches(shots)
        return count * len(self.evaluator.paulis) or sum(map(len, self._moments.groups))


def _split_rows(row_count: int, column_count: int) -> Iterator[slice]:
    size = max(1, _MAX_BLOCK_ENTRIES // max(column_count, 1))
    return (slice(start, start + size) for start in range(0, row_count, size))
