"""Evaluation of the expectation values ``<P>(x, θ)`` of one circuit on one executor."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import inf
from typing import Literal, NamedTuple, overload

import numpy as np
from qiskit.circuit import Parameter, QuantumCircuit

from qiskit_learnobs.arrays import Array, Indices, Mask
from qiskit_learnobs.backends.base import Backend, PauliPub
from qiskit_learnobs.backends.budget import RemainingBudget
from qiskit_learnobs.backends.executor import Executor, ProgramHandle
from qiskit_learnobs.backends.jobs import Ticket
from qiskit_learnobs.circuits import Gate, ParameterMap, Program, lower_circuit
from qiskit_learnobs.circuits.instructions import flatten_circuit
from qiskit_learnobs.circuits.layout import Layout, get_layout, get_logical_width
from qiskit_learnobs.circuits.lowering import LoweringMode
from qiskit_learnobs.circuits.state_preparation import LOAD, States
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.limits import (
    DEFAULT_SHOTS,
    MAX_MEASUREMENT_BYTES,
    MAX_NOISY_VECTOR_QUBITS,
    MAX_SHOTS,
    MAX_SYNTHESISED_QUBITS,
)
from qiskit_learnobs.measurement.light_cones import compute_light_cones
from qiskit_learnobs.measurement.measurements import Measurements
from qiskit_learnobs.measurement.packed_bits import count_words
from qiskit_learnobs.measurement.plan import MeasurementPlan
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.observables import Observables, Paulis


class ExpectationEvaluator:
    """A circuit, pruned to the light cones of some Paulis and compiled once.

    Methods take the angles of the slots, ``parameter_map(stack_parameter_values(X, w))``, and
    ``shots=None`` means exact values.

    Args:
        circuit: The trainable circuit.
        parameters: Its inputs, then its weights.
        paulis: The Paulis to evaluate, the identity first.
        executor: Where the circuit runs.
        states: States that the circuit follows. It then has no inputs: the one column of ``X`` is
            a row's index among the states, which becomes the angle of the last slot.
        bases: Measurement bases to use in place of ours. Paulis that fit none evaluate to 0.
    """

    def __init__(
        self,
        circuit: QuantumCircuit,
        parameters: Sequence[Parameter],
        paulis: Paulis,
        executor: Executor,
        *,
        states: States | None = None,
        bases: Paulis | None = None,
    ) -> None:
        self.executor = executor
        self._circuit_as_written = executor.backend.runs_as_written(circuit)
        self._assumptions = None if states is None else self._get_assumptions(states)
        as_written = self._assumptions.as_written if self._assumptions else self._circuit_as_written
        mode = _select_mode(executor.backend, as_written, get_layout(circuit))
        program, expressions = lower_circuit(circuit, mode, from_zero=states is None)
        if states is not None:
            state_index = Parameter("state index")
            expressions, parameters = [*expressions, state_index], [state_index, *parameters]
            width = _get_common_width(states, circuit, paulis.num_qubits)
            program = replace(program, num_qubits=width, num_slots=len(expressions))
        self.parameter_map = ParameterMap(expressions, parameters)
        self.num_qubits, self.paulis = paulis.num_qubits, _pad_paulis(paulis, program.num_qubits)
        self._bases = None if bases is None else _pad_paulis(bases, program.num_qubits)
        self._cone_paulis = _get_cone_paulis(self.paulis, self._bases)
        self._has_real_start = self._assumptions is None or self._assumptions.is_real
        self._is_real = self._has_real_start and program.is_real
        self.program = self._prune_gates(program)
        self._plans: dict[tuple[bool, bool], MeasurementPlan] = {}
        self._get_full_program = lru_cache(maxsize=256)(self._build_full_program)
        self._get_handle = lru_cache(maxsize=256)(executor.compile_program)
        self._state_programs: _StatePrograms | None = None
        if states is None:
            self._handles = [executor.compile_program(self.program)]
        else:
            self.load_states(states)
        is_plain = states is None and bases is None and self.has_statevector(None)
        self._is_single_pub = is_plain and bool(self.get_plan(by_basis=False).groups)

    @property
    def tile_count(self) -> int:
        """The number of copies that run side by side, in the program that has the fewest."""
        return min(handle.compiled.tile_count for handle in self._handles)

    def round_to_tiles(self, shots: int) -> int:
        """Round shots that we choose up to a multiple of `tile_count`, which costs nothing."""
        return -(-shots // self.tile_count) * self.tile_count

    def accepts_states(self, states: States) -> bool:
        """Return whether its plans are valid for other states, which `load_states` then takes."""
        return self._get_assumptions(states) == self._assumptions

    def load_states(self, states: States) -> None:
        """Compile the programs that prepare ``states``, which replace the previous ones."""
        assert self._assumptions is not None
        backend, handles = self.executor.backend, []
        preparation_angles: list[Array | None] = []
        program_indices, member_indices = np.empty((2, len(states)), np.intp)
        is_vector = np.array([g.template is None for g in states.groups])[states.group_indices]
        if is_vector.any() and backend.loads_states:
            (amplitudes,) = [group.values for group in states.groups if not group.template]
            load = Gate(LOAD, tuple(range(states.num_qubits)), matrix=amplitudes)
            program = replace(self.program, gates=(load, *self.program.gates))
            handles.append(self.executor.compile_program(program))
            preparation_angles.append(None)
            program_indices[is_vector], member_indices[is_vector] = 0, np.arange(is_vector.sum())
        select_mode = partial(_select_mode, backend, self._assumptions.as_written)
        preparations = list(states.iterate_preparations(select_mode, include_vectors=not handles))
        programs = [self._get_full_program(preparation.program) for preparation in preparations]
        tiles = self.executor.find_common_tiles(programs)
        for (rows, _, angles), program in zip(preparations, programs, strict=True):
            program_indices[rows], member_indices[rows] = len(handles), np.arange(len(rows))
            handles.append(self._get_handle(program, tiles))
            preparation_angles.append(angles)
        self._handles = handles
        self._state_programs = _StatePrograms(
            handles, preparation_angles, program_indices, member_indices
        )

    def estimate_usage(self, circuit_count: int, shots: int | None) -> Usage:
        """Return an upper bound on the usage of ``circuit_count`` circuits."""
        return self.executor.estimate_usage(self._handles, circuit_count, shots)

    def has_statevector(self, shots: int | None) -> bool:
        """Return whether any Paulis can be evaluated at once, with adjoint gradients."""
        return shots is None and self._handles[0].compiled.has_adjoint

    def get_plan(self, by_basis: bool) -> MeasurementPlan:
        """Return the plan with one group for each measurement basis, or with a single group."""
        return self._get_plan(by_basis, self._has_real_start and self.program.is_real)

    def get_plan_for_shots(self, shots: int | None) -> MeasurementPlan:
        """Return the plan that a run with ``shots`` follows."""
        return self.get_plan(not self.has_statevector(shots))

    def count_samples_per_pauli(self, shots: int | None) -> Array:
        """Return the samples behind each Pauli's value; infinite where it is exact."""
        counts = self.get_plan_for_shots(shots).basis_counts
        return np.where(counts > 0, np.maximum(counts, 1) * (shots or inf), inf)

    def measure_groups(
        self, groups: Sequence[Paulis], angles: Array, shots: int | None
    ) -> list[Array]:
        """Return values shaped (rows, Paulis) for each group of Paulis, from one job."""
        return self._run_pubs([PauliPub(group, angles) for group in groups], shots)

    def compute_expectations(self, angles: Array, shots: int | None) -> Array:
        """Return ``<P>``, shaped (rows, Paulis)."""
        if shots is None and self._is_single_pub:  # the short path of an exact training step
            pubs = [(self._handles[0], PauliPub(self.paulis, angles))]
            return self.executor.compute_expectations(pubs, None)[0]
        plan = self.get_plan_for_shots(shots)
        if plan.bases is None and plan.groups:
            values = self._run_pubs([PauliPub(self.paulis, angles)], None)[0]
            return (
                values
                if self._bases is None
                else values * (plan.active | (self.paulis.weights == 0))
            )
        return plan.assemble_values(self.measure_groups(plan.groups, angles, shots), len(angles))

    def compute_variants(
        self,
        plan: MeasurementPlan,
        variants: Array,
        group_mask: Mask,
        extra_angles: Array,
        shots: int | None,
    ) -> tuple[Array, Array]:
        """Measure several variants of each row, and some extra rows, in one job.

        Args:
            plan: The plan for the variants.
            variants: Angles shaped (variants, rows, slots).
            group_mask: The groups of ``plan`` that each variant needs, shaped (variants, groups).
            extra_angles: Rows for `compute_expectations`. There may be none.
            shots: The shots of each circuit.

        Returns:
            Values shaped (variants, rows, plan's Paulis), and those of the extra rows.
        """
        _, row_count, slot_count = variants.shape
        used_groups = np.flatnonzero(group_mask.any(axis=0))
        masks = {mask.tobytes(): mask for mask in group_mask.T[used_groups]}
        angles = {
            key: variants[mask].reshape(mask.sum() * row_count, slot_count)
            for key, mask in masks.items()
        }
        pubs = [PauliPub(plan.groups[g], angles[group_mask[:, g].tobytes()]) for g in used_groups]
        extra_plan = self.get_plan_for_shots(shots)
        pubs += [PauliPub(group, extra_angles) for group in extra_plan.groups if len(extra_angles)]
        results = self._run_pubs(pubs, shots)

        pub_indices = np.cumsum(group_mask.any(axis=0)) - 1
        offsets = (np.cumsum(group_mask, axis=0) - 1) * row_count
        values = np.empty((len(variants), row_count, len(plan.paulis)))
        for variant, (mask, offset) in enumerate(zip(group_mask, offsets, strict=True)):
            blocks = [
                results[pub_indices[g]][offset[g] : offset[g] + row_count]
                for g in np.flatnonzero(mask)
            ]
            values[variant] = plan.assemble_values(blocks, row_count, mask)
        if not len(extra_angles):
            return values, extra_angles
        return values, extra_plan.assemble_values(results[len(used_groups) :], len(extra_angles))

    @overload
    def measure(
        self, angles: Array, shots: int | None, wait: Literal[True] = ..., include_zeros: bool = ...
    ) -> Measurements: ...

    @overload
    def measure(
        self, angles: Array, shots: int | None, wait: bool, include_zeros: bool = ...
    ) -> Measurements | Ticket: ...

    def measure(
        self, angles: Array, shots: int | None, wait: bool = True, include_zeros: bool = False
    ) -> Measurements | Ticket:
        """Measure as `compute_expectations` does, and keep the bits.

        A basis holds only requested Pauli codes, whose light cones are complete. So every Pauli
        that fits it is correct, although other gates were pruned.

        Args:
            include_zeros: Whether to also measure the Paulis that are 0 because the state is real.
        """
        by_basis, real = not self.has_statevector(shots), self._is_real and not include_zeros
        groups = self._get_plan(by_basis, real).groups or self._get_plan(by_basis, False).groups
        if not groups:
            raise ValueError("There is nothing to measure: the only Pauli is the identity.")
        return self.measure_pubs([PauliPub(group, angles) for group in groups], shots, wait, real)

    def measure_pubs(
        self, pubs: Sequence[PauliPub], shots: int | None, wait: bool, real: bool
    ) -> Measurements | Ticket:
        """Return the `Measurements` of ``pubs``, or without ``wait`` a ticket for them."""
        size = 8 * sum(len(pub.angles) for pub in pubs) * self.num_qubits * count_words(shots or 0)
        check_count("The size in bytes of the shots to keep", size, 0, MAX_MEASUREMENT_BYTES)
        execute = self.executor.measure if wait else self.executor.submit
        return execute(self._assign_programs(pubs)[0], shots, real=real, num_qubits=self.num_qubits)

    def compute_adjoint_gradient(self, angles: Array, cotangent: Array, slots: Mask) -> Array:
        """Compute ``Σ_P cotangent[r, P] · ∂<P>/∂angles[r, s]``. It needs `has_statevector`."""
        if self._bases is not None:
            cotangent = cotangent * self.get_plan(by_basis=False).active
        if self._state_programs is None:
            pub = PauliPub(self.paulis, angles)
            return self._handles[0].compiled.compute_adjoint_gradient(pub, cotangent, slots)
        gradient, count = np.zeros(angles.shape), len(slots) - 1
        for handle, rows, full_angles, offset in self._state_programs.split_rows(angles):
            mask, pub = np.zeros(full_angles.shape[1], bool), PauliPub(self.paulis, full_angles)
            mask[offset : offset + count] = slots[:count]
            full_gradient = handle.compiled.compute_adjoint_gradient(pub, cotangent[rows], mask)
            gradient[rows, :count] = full_gradient[:, offset : offset + count]
        return gradient

    def _run_pubs(self, pubs: Sequence[PauliPub], shots: int | None) -> list[Array]:
        assigned, pub_indices = self._assign_programs(pubs)
        results = self.executor.compute_expectations(assigned, shots) if assigned else []
        if self._state_programs is None:
            return results
        values = [np.empty((len(pub.angles), len(pub.paulis))) for pub in pubs]
        for index, (_, piece), result in zip(pub_indices, assigned, results, strict=True):
            values[index][piece.rows] = result
        return values

    def _assign_programs(
        self, pubs: Sequence[PauliPub]
    ) -> tuple[list[tuple[ProgramHandle, PauliPub]], Sequence[int]]:
        """Split each pub's rows by their program. Also return the pub index of each piece."""
        if self._state_programs is None:
            return [(self._handles[0], pub) for pub in pubs], range(len(pubs))
        arrays = {id(pub.angles): pub.angles for pub in pubs}
        pieces = {key: self._state_programs.split_rows(angles) for key, angles in arrays.items()}
        assigned, pub_indices = [], []
        for index, pub in enumerate(pubs):
            for handle, rows, angles, _ in pieces[id(pub.angles)]:
                row_indices = rows if pub.rows is None else pub.rows[rows]
                bases = None if pub.bases is None else pub.bases[rows]
                assigned.append((handle, PauliPub(pub.paulis, angles, row_indices, bases)))
                pub_indices.append(index)
        return assigned, pub_indices

    def _get_assumptions(self, states: States) -> _StateAssumptions:
        backend = self.executor.backend
        if not backend.loads_states and not all(group.template for group in states.groups):
            _check_synthesis(states.num_qubits, backend.noisy)
        circuits = states.iterate_circuits()
        as_written = self._circuit_as_written and all(map(backend.runs_as_written, circuits))
        is_real = states.is_real(partial(_select_mode, backend, as_written))
        return _StateAssumptions(states.num_qubits, states.width, is_real, as_written)

    def _get_plan(self, by_basis: bool, real: bool) -> MeasurementPlan:
        if (key := (by_basis, real)) not in self._plans:
            self._plans[key] = MeasurementPlan.from_paulis(self.paulis, real, by_basis, self._bases)
        return self._plans[key]

    def _prune_gates(self, program: Program) -> Program:
        if not program.is_prunable:
            return program
        return program.select_gates(np.any(compute_light_cones(program, self._cone_paulis), 0))

    def _build_full_program(self, preparation: Program) -> Program:
        without_index = replace(self.program, num_slots=self.program.num_slots - 1)
        return self._prune_gates(preparation.compose(without_index))


class _StateAssumptions(NamedTuple):
    """All that an evaluator's plans assume about its states."""

    num_qubits: int
    width: int
    is_real: bool
    as_written: bool


class _StatePrograms(NamedTuple):
    """The programs of some states.

    State ``s`` is prepared by ``angles[program_indices[s]][member_indices[s]]``. An entry of
    ``angles`` is None for the program that loads amplitudes.
    """

    handles: list[ProgramHandle]
    angles: list[Array | None]
    program_indices: Indices
    member_indices: Indices

    def split_rows(self, angles: Array) -> list[tuple[ProgramHandle, Indices, Array, int]]:
        """For each program in use: its rows, all their angles, and the offset of ``angles``."""
        states = angles[:, -1].astype(np.intp)
        program_indices, pieces = self.program_indices[states], []
        for index in np.unique(program_indices):
            rows, preparation = np.flatnonzero(program_indices == index), self.angles[index]
            given, members = angles[rows, :-1], self.member_indices[states[rows]]
            if preparation is None:
                full, offset = np.column_stack([given, members.astype(float)]), 0
            else:
                full, offset = np.hstack([preparation[members], given]), preparation.shape[1]
            pieces.append((self.handles[index], rows, full, offset))
        return pieces


def stack_parameter_values(X: Array, weights: Array) -> Array:
    """Return the rows of ``X``, each followed by ``weights``."""
    values = np.empty((len(X), X.shape[1] + len(weights)))
    values[:, : X.shape[1]] = X
    values[:, X.shape[1] :] = weights
    return values


def get_observed_width(
    observables: Observables, circuit: QuantumCircuit | None = None
) -> int | None:
    """Return the ``observed_width`` of `undo_layout`. Only a user's Paulis can be laid out."""
    is_wider = circuit is not None and observables.num_qubits > get_logical_width(circuit)
    return observables.num_qubits if observables.labels or is_wider else None


def resolve_shots(shots: int | None, executor: Executor, budget: RemainingBudget) -> int | None:
    """Return the caller's shots, or else the backend's. Under a cap, exact simulators sample."""
    if shots is not None:
        return check_count("shots", shots, most=MAX_SHOTS)
    return executor.backend.shots or (DEFAULT_SHOTS if budget.capped else None)


def is_rewritable(backend: Backend, circuit: QuantumCircuit, states: States | None) -> bool:
    """Return whether gates may be added to the user's circuits, and their ideal form assumed."""
    circuits = [circuit, *(g.circuits[0] for g in (states.groups if states else ()) if g.circuits)]
    return not backend.runs_as_written(circuit) and not any(
        (mode := backend.select_lowering_mode(get_layout(each))) is LoweringMode.AS_WRITTEN
        or (mode is LoweringMode.TIMED and any(s.name == "delay" for s in flatten_circuit(each)))
        for each in circuits
    )


def _select_mode(backend: Backend, as_written: bool, layout: Layout | None) -> LoweringMode:
    return LoweringMode.AS_WRITTEN if as_written else backend.select_lowering_mode(layout)


def _get_cone_paulis(paulis: Paulis, bases: Paulis | None) -> Paulis:
    """Return three Paulis whose light cones cover that of any product of the requested codes."""
    codes = paulis.codes if bases is None else np.vstack([paulis.codes, bases.codes])
    return Paulis([(codes == code).any(axis=0) * code for code in (1, 2, 3)])


def _pad_paulis(paulis: Paulis, width: int) -> Paulis:
    return Paulis(np.pad(paulis.codes, ((0, 0), (0, width - paulis.num_qubits))))


def _get_common_width(states: States, circuit: QuantumCircuit, num_qubits: int) -> int:
    if states.num_qubits != num_qubits:
        raise ValueError(
            f"The states have {states.num_qubits} qubits, but the observables act on {num_qubits}."
        )
    if min(states.width, circuit.num_qubits) > num_qubits:
        raise ValueError(
            "Both the states and the circuit after them were routed through spare qubits. Pass "
            "them as they were before transpiling."
        )
    if (layout := get_layout(circuit)) is not None and layout.is_permuted:
        raise ValueError(
            "The circuit after the states was routed, so its qubits start elsewhere than they end. "
            "Pass it as it was before transpiling."
        )
    return max(states.width, circuit.num_qubits)


def _check_synthesis(num_qubits: int, is_noisy: bool) -> None:
    limit = MAX_NOISY_VECTOR_QUBITS if is_noisy else MAX_SYNTHESISED_QUBITS
    if num_qubits > limit:
        raise ValueError(
            f"A state vector of {num_qubits} qubits is too large to prepare on this backend: that "
            f"takes {2**num_qubits - num_qubits - 1:,} CNOTs or more, and the limit here is "
            f"{limit} qubits. Pass the QuantumCircuits that prepare the states, or use "
            "backend='statevector', which starts from the amplitudes."
        )
