"""Output variances, including the covariances between Paulis of one measurement basis.

Basis ``s`` contributes ``A_s = Σ_P w_P·P``, where ``w_P`` is ``c_P`` divided by the number of bases
that measure ``P``. One shot per basis has variance ``Σ_s <A_s²> - <A_s>²``. Basis ``s`` also covers
the products in ``A_s²``, so they cost no additional QPU time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qiskit_learnobs.arrays import Array
from qiskit_learnobs.limits import MAX_PAULIS
from qiskit_learnobs.measurement.plan import MeasurementPlan
from qiskit_learnobs.observables.paulis import Paulis


@dataclass(frozen=True, eq=False)
class MomentPlan:
    """The Pauli expansions of ``A_s`` and ``A_s²`` for each measurement basis.

    Attributes:
        constant: The identity's coefficient in each output.
        groups: The Paulis to measure in each basis.
        first_moments: The coefficients of each ``A_s``, shaped (outputs, 1 + len(group)), with
            the identity first.
        second_moments: The coefficients of each ``A_s²``, in the same layout.
    """

    constant: Array
    groups: Sequence[Paulis]
    first_moments: Sequence[Array]
    second_moments: Sequence[Array]

    @classmethod
    def from_plan(cls, measurement_plan: MeasurementPlan, coefficients: Array) -> MomentPlan:
        weights = coefficients / np.maximum(measurement_plan.basis_counts, 1)
        moments = [
            _expand_moments(group, weights[:, columns])
            for group, columns in zip(
                measurement_plan.groups, measurement_plan.columns, strict=True
            )
        ]
        groups, first, second = zip(*moments, strict=True) if moments else ((), (), ())
        return cls(coefficients[:, 0], groups, first, second)

    def estimate_outputs(
        self, group_values: Sequence[Array], num_rows: int, shots: float
    ) -> tuple[Array, Array]:
        """Estimate the outputs and their single-shot variances, both (rows, outputs).

        To allow for unobserved outcomes, each basis contributes at least ``4·max(w_P²) / shots``,
        the variance if one shot had flipped its largest term.

        Args:
            group_values: Expectation values (rows, len(group)) for each of ``groups``.
            num_rows: Number of rows.
            shots: Shots per basis, or infinity for exact values.
        """
        outputs = np.tile(self.constant, (num_rows, 1))
        variances = np.zeros(outputs.shape)
        for values, first, second in zip(
            group_values, self.first_moments, self.second_moments, strict=True
        ):
            mean = values @ first[:, 1:].T
            biased = second[:, 0] + values @ second[:, 1:].T - mean**2
            unbiased = biased * (1 + 1 / max(shots - 1, 1))
            outputs += mean
            variances += np.maximum(unbiased, 4 * (first**2).max(axis=1) / shots)
        return outputs, variances


def _expand_moments(group: Paulis, coefficients: Array) -> tuple[Paulis, Array, Array]:
    # Within one basis, a Pauli is determined by its support, and a product by the XOR of two
    # supports. XOR hashes of random 64-bit qubit keys identify the products at any width.
    codes = np.vstack([np.zeros(group.num_qubits, np.uint8), group.codes])
    qubit_keys = np.random.default_rng(0).integers(2**64, size=group.num_qubits, dtype=np.uint64)
    keys = np.bitwise_xor.reduce((codes > 0) * qubit_keys, axis=1)
    weights = np.hstack([np.zeros((len(coefficients), 1)), coefficients])

    product_keys, factors = (
        np.sort(keys),
        np.column_stack([np.argsort(keys), np.zeros(len(keys), np.intp)]),
    )
    second = np.zeros((len(coefficients), len(keys)))
    for block in np.array_split(np.arange(len(keys)), 1 + len(keys) ** 2 // 2**20):
        left, right = np.nonzero((weights[:, block] != 0).T.astype(np.float32) @ (weights != 0))
        pairs = np.column_stack([block[left], right])
        all_keys = np.concatenate([product_keys, keys[pairs[:, 0]] ^ keys[pairs[:, 1]]])
        product_keys, indices, inverse = np.unique(all_keys, return_index=True, return_inverse=True)
        if len(product_keys) > 2 * MAX_PAULIS:
            raise ValueError(
                f"Standard errors are limited to {2 * MAX_PAULIS:,} Pauli products per measurement "
                f"basis; the observable needs at least {len(product_keys):,}. Use an observable "
                "with fewer terms."
            )
        factors = np.vstack([factors, pairs])[indices]
        terms = (
            np.concatenate([previous, w[pairs[:, 0]] * w[right]])
            for previous, w in zip(second, weights, strict=True)
        )
        second = np.array([np.bincount(inverse, row, len(product_keys)) for row in terms])

    first = np.zeros(second.shape)
    first[:, np.searchsorted(product_keys, keys)] = weights
    return Paulis(codes[factors[1:, 0]] ^ codes[factors[1:, 1]]), first, second
