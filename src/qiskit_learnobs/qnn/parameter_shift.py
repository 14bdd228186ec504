"""The parameter-shift rule, with as few circuits as keep it exact.

``∂<P>/∂angle = (<P>(angle + π/2) - <P>(angle - π/2)) / 2``. Angles outside every light cone are not
shifted, and angles that share no Pauli's cone are shifted in the same circuit.

A final rotation, which only one-qubit gates follow, needs no shift. If ``n`` is its axis after
those gates, ``∂<σ_l ⊗ R>/∂angle = -Σ_a n_a·ε_alm·<σ_m ⊗ R>``. These commutator terms are measured
instead where that takes fewer circuits.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from qiskit_learnobs.arrays import Array, Indices, Mask
from qiskit_learnobs.circuits.program import AXES, Gate, Program
from qiskit_learnobs.measurement.light_cones import CHANNELS, compute_light_cones
from qiskit_learnobs.measurement.plan import MeasurementPlan
from qiskit_learnobs.observables.hermitian import bloch_rotation
from qiskit_learnobs.observables.paulis import Paulis, distinct

_MAX_COMMUTATOR_TERMS = 4_096  # beyond this, grouping them takes longer than it saves

type FinalGates = dict[int, list[Gate]]  # for each qubit, its trailing one-qubit gates, last first


@dataclass(frozen=True, eq=False)
class Commutator:
    """As ``qubit`` rotates about ``axis``, ``<sources>`` change at the rate ``signs·<terms>``."""

    qubit: int
    axis: int
    sources: Indices
    terms: Indices
    signs: Array


@dataclass(frozen=True, eq=False)
class FinalLayer:
    """Final rotations, and the requested ``paulis`` followed by their commutator terms."""

    gates: FinalGates
    paulis: Paulis
    commutators: list[Commutator]

    @classmethod
    def from_gates(cls, gates: FinalGates, plan: MeasurementPlan, slots: Mask) -> FinalLayer:
        """Find the commutator terms for the gradient by those ``slots`` that are in ``gates``."""
        generic_angles = np.random.default_rng(0).uniform(0.3, 1.2, (1, len(slots)))
        codes, entries = [plan.paulis.codes], []
        for qubit, sequence in gates.items():
            axes = [
                axis[0] for slot, axis in _compute_axes(sequence, generic_angles) if slots[slot]
            ]
            for axis in 1 + np.flatnonzero(np.abs(axes).max(axis=0) > 1e-14):
                column = plan.paulis.codes[:, qubit]
                sources = np.flatnonzero(plan.active & (column != 0) & (column != axis))
                codes.append(plan.paulis.codes[sources])
                codes[-1][:, qubit] ^= np.uint8(axis)
                signs = np.where(column[sources] == axis % 3 + 1, -1.0, 1.0)
                entries.append((qubit, int(axis), sources, signs))
        extended, indices = distinct(np.vstack(codes))
        terms = np.split(indices, np.cumsum([len(block) for block in codes]))[1:-1]
        commutators = [
            Commutator(qubit, axis, sources, columns, signs)
            for (qubit, axis, sources, signs), columns in zip(entries, terms, strict=True)
        ]
        return cls(gates, extended, commutators)

    def compute_gradient(self, values: Array, angles: Array, cotangent: Array) -> Array:
        """Compute the gradient (rows, slots) from the values of ``paulis``; 0 for other gates."""
        by_axis = {qubit: np.zeros((len(values), 3)) for qubit in self.gates}
        for commutator in self.commutators:
            products = cotangent[:, commutator.sources] * values[:, commutator.terms]
            by_axis[commutator.qubit][:, commutator.axis - 1] = products @ commutator.signs
        gradient = np.zeros(angles.shape)
        for qubit, sequence in self.gates.items():
            for slot, axis in _compute_axes(sequence, angles):
                gradient[:, slot] = (axis * by_axis[qubit]).sum(axis=1)
        return gradient


@dataclass(frozen=True, eq=False)
class ShiftPlan:
    """The variants of each row to measure: itself, then a plus and a minus for each batch.

    Attributes:
        measurement_plan: For the requested Paulis, followed by any commutator terms.
        batches: The slots that are shifted together.
        dependencies: The requested Paulis that each slot can change, shaped (slots, Paulis).
        group_mask: The groups that each variant is measured in, shaped (variants, groups).
    """

    measurement_plan: MeasurementPlan
    final_layer: FinalLayer
    batches: list[Indices]
    dependencies: Mask
    group_mask: Mask

    @property
    def circuits_per_row(self) -> int:
        """The number of circuits for one row's values and gradient."""
        return int(self.group_mask.sum())

    @cached_property
    def remaining_group_mask(self) -> Mask:
        """``group_mask`` if the unshifted values of the requested Paulis are already known."""
        active = self.measurement_plan.active
        is_term = active & (np.arange(len(active)) >= self.dependencies.shape[1])
        return np.vstack([self.measurement_plan.select_groups(is_term), self.group_mask[1:]])

    def build_variants(self, angles: Array) -> Array:
        """Return the unshifted and shifted angles, shaped (variants, rows, slots)."""
        offsets = np.zeros((len(self.group_mask), 1, angles.shape[1]))
        for index, slots in enumerate(self.batches):
            offsets[1 + 2 * index, 0, slots] = np.pi / 2
            offsets[2 + 2 * index, 0, slots] = -np.pi / 2
        return angles + offsets

    def compute_gradient(self, values: Array, angles: Array, cotangent: Array) -> Array:
        """Compute ``Σ_P cotangent[r, P]·∂<P>/∂angles[r, s]`` from the variants' ``values``."""
        gradient = self.final_layer.compute_gradient(values[0], angles, cotangent)
        requested = values[:, :, : cotangent.shape[1]]
        for slots, plus, minus in zip(self.batches, requested[1::2], requested[2::2], strict=True):
            gradient[:, slots] = (cotangent * (plus - minus) / 2) @ self.dependencies[slots].T
        return gradient


def plan_shifts(program: Program, plan: MeasurementPlan, slots: Mask) -> ShiftPlan:
    """Return the plan with the fewest circuits for the gradient of ``plan`` by ``slots``."""
    cones = compute_light_cones(program, plan.paulis) & plan.active[:, None]
    dependencies = np.zeros((program.num_slots, len(plan.paulis)), dtype=bool)
    for index, gate in enumerate(program.gates):
        if gate.slot >= 0:
            dependencies[gate.slot] = cones[:, index]
    slots = slots & dependencies.any(axis=1)

    final = {} if program.as_written else _find_final_gates(program, slots)  # needs ideal gates
    free = {qubit: gates for qubit, gates in final.items() if _is_free({qubit: gates}, plan, slots)}
    choices = [free]
    if len(free) < len(final) and plan.paulis.weights[plan.active].sum() <= _MAX_COMMUTATOR_TERMS:
        choices.append(final)
    plans = [_build_plan(program, plan, dependencies, slots, choice) for choice in choices]
    return min(plans, key=lambda shift_plan: shift_plan.circuits_per_row)


def _is_free(gates: FinalGates, plan: MeasurementPlan, slots: Mask) -> bool:
    """Whether all commutator terms are measured anyway, or are known to be 0."""
    paulis = FinalLayer.from_gates(gates, plan, slots).paulis
    return not plan.mask_required(paulis[len(plan.paulis) :]).any()


def _build_plan(
    program: Program, plan: MeasurementPlan, dependencies: Mask, slots: Mask, final: FinalGates
) -> ShiftPlan:
    final_layer = FinalLayer.from_gates(final, plan, slots)
    extended = plan.extend(final_layer.paulis)
    unshifted = {gate.slot for gates in final.values() for gate in gates}
    # In qubit order, first-fit is optimal for cones that are intervals.
    order = [
        gate.slot
        for gate in sorted(program.gates, key=lambda gate: gate.qubits)
        if gate.slot >= 0 and slots[gate.slot] and gate.slot not in unshifted
    ]

    batches: list[list[int]] = []
    is_affected = np.zeros((len(order), len(extended.paulis)), dtype=bool)
    for slot in order:
        paulis = np.flatnonzero(dependencies[slot])
        index = int(is_affected[: len(batches) + 1, paulis].any(axis=1).argmin())
        if index == len(batches):
            batches.append([])
        batches[index].append(slot)
        is_affected[index, paulis] = True

    group_mask = np.ones((1 + 2 * len(batches), len(extended.columns)), dtype=bool)
    for index in range(len(batches)):
        group_mask[1 + 2 * index : 3 + 2 * index] = extended.select_groups(is_affected[index])
    return ShiftPlan(extended, final_layer, list(map(np.array, batches)), dependencies, group_mask)


def _find_final_gates(program: Program, slots: Mask) -> FinalGates:
    """Find the gates after each qubit's last two-qubit gate or channel, if they use ``slots``."""
    final: FinalGates = {qubit: [] for qubit in range(program.num_qubits)}
    for gate in program.gates:
        for qubit in gate.qubits if gate.name != "barrier" else ():
            if len(gate.qubits) == 2 or gate.name in CHANNELS:
                final[qubit].clear()
            else:
                final[qubit].append(gate)
    return {
        qubit: gates[::-1]
        for qubit, gates in final.items()
        if any(gate.slot >= 0 and slots[gate.slot] for gate in gates)
    }


def _compute_axes(gates: list[Gate], angles: Array) -> list[tuple[int, Array]]:
    """Return each rotation's slot, and its axis (rows, 3) after the gates that follow it."""
    frame = np.broadcast_to(np.eye(3), (len(angles), 3, 3))
    axes = []
    for gate in gates:
        if gate.matrix is not None:
            frame = frame @ bloch_rotation(gate.matrix)
        else:
            direction = np.eye(3)[AXES[gate.name] - 1]
            axes.append((gate.slot, frame @ direction))
            frame = frame @ Rotation.from_rotvec(angles[:, gate.slot, None] * direction).as_matrix()
    return axes
