"""Adjoint, parameter-shift and SPSA gradients of expectation values, each in at most one job."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from qiskit_learnobs.arrays import Array, Mask
from qiskit_learnobs.errors import check_choice
from qiskit_learnobs.measurement.plan import MeasurementPlan
from qiskit_learnobs.qnn.evaluator import ExpectationEvaluator
from qiskit_learnobs.qnn.parameter_shift import plan_shifts

GRADIENT_METHODS = ("auto", "parameter-shift", "spsa", "adjoint")
_NO_ROWS = np.empty((0, 0))


class Linearization(NamedTuple):
    """Expectation values and their vector-Jacobian product.

    Attributes:
        expectations: ``<P>``, shape (rows, Paulis).
        pull_back: Maps a cotangent of shape (rows, Paulis) to a gradient of shape (rows, slots).
        extra_expectations: ``<P>`` at the extra angles, shape (extra rows, Paulis).
    """

    expectations: Array
    pull_back: Callable[[Array], Array]
    extra_expectations: Array


class GradientMethod(Protocol):
    circuits_per_row: int
    backward_circuits_per_row: int  # when the expectation values are already known

    def __call__(
        self,
        angles: Array,
        shots: int | None,
        expectations: Array | None = None,
        extra_angles: Array = _NO_ROWS,
    ) -> Linearization:
        """Linearize the expectation values at ``angles``.

        Args:
            angles: Shape (rows, slots).
            shots: Shots per circuit, or None for exact values.
            expectations: Values just measured at ``angles``, which are then not measured again.
            extra_angles: Extra angles to evaluate in the same job, without gradients.
        """


def select_gradient_method(
    name: str,
    evaluator: ExpectationEvaluator,
    parameter_mask: Mask,
    shots: int | None,
    rng: np.random.Generator,
) -> GradientMethod:
    """Create the method ``name`` for gradients of the parameters in ``parameter_mask``."""
    check_choice("gradient", name, GRADIENT_METHODS)
    slots = evaluator.parameter_map.get_dependent_slots(parameter_mask)
    if name == "adjoint" and not evaluator.has_statevector(shots):
        raise ValueError(
            "gradient='adjoint' requires the built-in 'statevector' backend, without shots or a "
            f"cap; got {evaluator.executor.backend.name!r} with shots={shots}. "
            "Use 'parameter-shift', 'spsa' or 'auto'."
        )
    if name in ("auto", "adjoint") and evaluator.has_statevector(shots):
        return Adjoint(evaluator, slots)
    if name == "spsa" and slots.any():
        return SPSA(evaluator, evaluator.get_plan_for_shots(shots), slots, rng)
    return ParameterShift(evaluator, evaluator.get_plan_for_shots(shots), slots)


class Adjoint:
    def __init__(self, evaluator: ExpectationEvaluator, slots: Mask) -> None:
        self.evaluator, self.slots = evaluator, slots
        self.measurement_plan = evaluator.get_plan(by_basis=False)
        self.circuits_per_row, self.backward_circuits_per_row = len(self.measurement_plan.groups), 0
        self.has_zero_gradient = not (self.circuits_per_row and slots.any())

    def __call__(
        self,
        angles: Array,
        shots: int | None,
        expectations: Array | None = None,
        extra_angles: Array = _NO_ROWS,
    ) -> Linearization:
        def pull_back(cotangent: Array) -> Array:
            if self.has_zero_gradient:
                return np.zeros(angles.shape)
            return self.evaluator.compute_adjoint_gradient(angles, cotangent, self.slots)

        if expectations is None:
            expectations = self.evaluator.compute_expectations(angles, None)
        return Linearization(
            expectations,
            pull_back,
            self.evaluator.compute_expectations(extra_angles, None)
            if len(extra_angles)
            else extra_angles,
        )


class ParameterShift:
    def __init__(
        self, evaluator: ExpectationEvaluator, measurement_plan: MeasurementPlan, slots: Mask
    ) -> None:
        self.evaluator = evaluator
        self.shift_plan = plan_shifts(evaluator.program, measurement_plan, slots)
        self.circuits_per_row = self.shift_plan.circuits_per_row
        self.backward_circuits_per_row = int(self.shift_plan.remaining_group_mask.sum())

    def __call__(
        self,
        angles: Array,
        shots: int | None,
        expectations: Array | None = None,
        extra_angles: Array = _NO_ROWS,
    ) -> Linearization:
        plan, pauli_count = self.shift_plan, len(self.evaluator.paulis)
        groups = plan.group_mask if expectations is None else plan.remaining_group_mask
        variant_expectations, extra_expectations = self.evaluator.compute_variants(
            plan.measurement_plan, plan.build_variants(angles), groups, extra_angles, shots
        )
        if expectations is not None:
            variant_expectations[0, :, :pauli_count] = expectations
        return Linearization(
            variant_expectations[0, :, :pauli_count],
            lambda cotangent: plan.compute_gradient(variant_expectations, angles, cotangent),
            extra_expectations,
        )


class SPSA:
    """Simultaneous perturbation of all angles by ±step: two extra circuits per row and basis.

    The signs are independent between rows, so the estimation error averages out over a batch.
    """

    def __init__(
        self,
        evaluator: ExpectationEvaluator,
        measurement_plan: MeasurementPlan,
        slots: Mask,
        rng: np.random.Generator,
    ) -> None:
        self.evaluator, self.measurement_plan = evaluator, measurement_plan
        self.slots, self.rng = slots, rng
        self.circuits_per_row = 3 * len(measurement_plan.groups)
        self.backward_circuits_per_row = 2 * len(measurement_plan.groups)

    def __call__(
        self,
        angles: Array,
        shots: int | None,
        expectations: Array | None = None,
        extra_angles: Array = _NO_ROWS,
    ) -> Linearization:
        # Shot noise needs a large step: the perturbation then has a Euclidean norm of 0.4 rad.
        step = 1e-3 if shots is None else 0.4 / np.sqrt(self.slots.sum())
        signs = self.rng.choice([-1.0, 1.0], angles.shape) * self.slots
        variants = np.array([angles, angles + step * signs, angles - step * signs])
        groups = np.ones((3, len(self.measurement_plan.groups)), dtype=bool)
        groups[0] = expectations is None
        (center, plus, minus), extra_expectations = self.evaluator.compute_variants(
            self.measurement_plan, variants, groups, extra_angles, shots
        )
        derivatives = (plus - minus) / (2 * step)
        return Linearization(
            center if expectations is None else expectations,
            lambda cotangent: (cotangent * derivatives).sum(axis=1, keepdims=True) * signs,
            extra_expectations,
        )
