"""Rows that are quantum states, grouped by the program that prepares them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit

from qiskit_learnobs.arrays import AnyArray, Array, Indices
from qiskit_learnobs.circuits.instructions import NON_GATES, Step, assemble_circuit
from qiskit_learnobs.circuits.layout import Layout, get_layout, set_layout
from qiskit_learnobs.circuits.lowering import LoweringMode, lower_circuit
from qiskit_learnobs.circuits.parameter_map import ParameterMap
from qiskit_learnobs.circuits.program import Program
from qiskit_learnobs.circuits.synthesis import synthesize_states

# The name of a program's first gate on backends that load states. Its matrix holds one state in
# each row, and the program's last slot holds the index of the state that a circuit starts from.
LOAD = "load"


class Template(NamedTuple):
    """A circuit whose angles are unbound wherever its ``steps`` hold None."""

    num_qubits: int
    steps: tuple[Step, ...]


class StateGroup(NamedTuple):
    """States that one program prepares.

    Attributes:
        template: Their circuit, or None for states that are given as amplitudes.
        values: One row for each state: the template's unbound angles, or the amplitudes.
        circuits: The circuit of each state as it was written, if it was given as one.
    """

    template: Template | None
    values: AnyArray
    circuits: tuple[QuantumCircuit, ...] = ()

    @property
    def layout(self) -> Layout | None:
        """The physical qubits that its circuits were transpiled for."""
        return get_layout(self.circuits[0]) if self.circuits else None


class Preparation(NamedTuple):
    """A program, the indices of the rows that it prepares, and its angles for each of them."""

    rows: Indices
    program: Program
    angles: Array


@dataclass(frozen=True, eq=False, repr=False)
class States:
    """Validated states of one width.

    Row ``r`` is state ``member_indices[r]`` of ``groups[group_indices[r]]``.
    """

    num_qubits: int
    groups: tuple[StateGroup, ...]
    group_indices: Indices
    member_indices: Indices

    @classmethod
    def from_groups(cls, num_qubits: int, groups: Sequence[tuple[Indices, StateGroup]]) -> States:
        """Combine groups, each given with the row indices of its states."""
        group_indices, members = np.empty((2, sum(len(rows) for rows, _ in groups)), np.intp)
        for index, (rows, _) in enumerate(groups):
            group_indices[rows], members[rows] = index, np.arange(len(rows))
        return cls(num_qubits, tuple(group for _, group in groups), group_indices, members)

    @property
    def inputs(self) -> Array:
        """The row indices as one column, which take the role of numeric inputs."""
        return np.arange(float(len(self)))[:, None]

    @cached_property
    def width(self) -> int:
        """The number of qubits, including those that a transpiled row was routed through."""
        return max((group.template or self).num_qubits for group in self.groups)

    def is_real(self, select_mode: Callable[[Layout | None], LoweringMode]) -> bool:
        """Whether all states are known to be real, given the lowering mode for each layout."""
        return all(
            np.isrealobj(group.values) and select_mode(None) is not LoweringMode.AS_WRITTEN
            if group.template is None
            else _lower_template(group.template, group.layout, select_mode(group.layout))[0].is_real
            for group in self.groups
        )

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of the content."""
        content = sha256(repr([(g.template, g.values.shape) for g in self.groups]).encode())
        for array in (self.group_indices, self.member_indices, *(g.values for g in self.groups)):
            content.update(np.ascontiguousarray(array).ravel().data)
        for group in self.groups:
            content.update(repr(group.layout).encode() if group.layout else b"")
        return content.hexdigest()

    def iterate_circuits(self) -> Iterator[QuantumCircuit]:
        """Yield one circuit for each group, with the gates that prepare its states."""
        for _, values, circuits in self.groups:
            if circuits:
                yield circuits[0]
            else:
                steps, _ = synthesize_states(values[:1])
                yield _build_circuit(Template(self.num_qubits, steps))[0]

    def iterate_preparations(
        self, select_mode: Callable[[Layout | None], LoweringMode], include_vectors: bool
    ) -> Iterator[Preparation]:
        """Yield the programs that prepare the states from gates.

        Args:
            select_mode: Gives the lowering mode for a group's layout.
            include_vectors: Whether to synthesise the states that are given as amplitudes.
        """
        for index, group in enumerate(self.groups):
            template, values, circuits = group
            if template is None:
                if not include_vectors:
                    continue
                steps, values = synthesize_states(values)
                template = Template(self.num_qubits, steps)
            rows, mode = np.flatnonzero(self.group_indices == index), select_mode(group.layout)
            if mode is LoweringMode.AS_WRITTEN and not all(map(_is_flat, circuits)):
                # A noise model may match a composite gate by a name that the template has lost.
                for row, circuit in zip(rows, circuits, strict=True):
                    program, _ = lower_circuit(circuit, mode)
                    yield Preparation(np.array([row]), program, np.empty((1, 0)))
            else:
                program, parameter_map = _lower_template(template, group.layout, mode)
                yield Preparation(rows, program, parameter_map(values))

    def __len__(self) -> int:
        return len(self.group_indices)

    def __getitem__(self, rows: ArrayLike | slice) -> States:
        selected = np.atleast_1d(np.arange(len(self))[rows])  # type: ignore[index]
        group_indices, members = self.group_indices[selected], self.member_indices[selected]
        groups = []
        for index in np.unique(group_indices):
            template, values, circuits = self.groups[index]
            new_rows = np.flatnonzero(group_indices == index)
            kept = circuits and tuple(circuits[member] for member in members[new_rows])
            groups.append((new_rows, StateGroup(template, values[members[new_rows]], kept)))
        return States.from_groups(self.num_qubits, groups)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, States)
            and np.array_equal(self.group_indices, other.group_indices)
            and all(
                (a.template, a.layout) == (b.template, b.layout)
                and np.array_equal(a.values, b.values)
                for a, b in zip(self.groups, other.groups, strict=True)
            )
        )

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<{len(self)} states of {self.num_qubits} qubits>"


@lru_cache(maxsize=256)
def _lower_template(
    template: Template, layout: Layout | None, mode: LoweringMode
) -> tuple[Program, ParameterMap]:
    """Return the template's program, and the map from its unbound angles to the slots."""
    circuit, parameters = _build_circuit(template)
    program, expressions = lower_circuit(set_layout(circuit.copy(), layout), mode)
    return program, ParameterMap(expressions, parameters)


@lru_cache(maxsize=4)
def _build_circuit(template: Template) -> tuple[QuantumCircuit, list[Parameter]]:
    parameters = ParameterVector("state", sum(step.params.count(None) for step in template.steps))
    unused = iter(parameters)
    steps = [
        step._replace(params=[next(unused) if param is None else param for param in step.params])
        for step in template.steps
    ]
    return assemble_circuit(template.num_qubits, steps), list(parameters)


def _is_flat(circuit: QuantumCircuit) -> bool:
    return all(step.is_standard_gate() or step.name in NON_GATES for step in circuit.data)
