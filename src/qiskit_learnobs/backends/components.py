"""Circuits split into connected components, which simulators run independently."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import rustworkx as rx
from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, ClassicalRegister, Clbit, ParameterExpression

from qiskit_learnobs.arrays import AnyArray, Array, Indices
from qiskit_learnobs.backends.primitives import Measurement
from qiskit_learnobs.circuits import ParameterMap
from qiskit_learnobs.circuits.instructions import NON_GATES
from qiskit_learnobs.circuits.lowering import LoweringMode, lower_circuit


class Operation(NamedTuple):
    """An instruction of a component.

    Attributes:
        qubits: Its qubit indices in the whole circuit.
        angles: For each of its unbound parameters, the index among the component's angles.
    """

    instruction: CircuitInstruction
    qubits: tuple[int, ...]
    angles: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Component:
    """Qubits that gates or classical bits connect.

    Attributes:
        qubits: Their indices in the whole circuit, in ascending order.
        slots: The column of each of its angles in the output of the circuit's ``parameter_map``.
        clbits, registers: The classical bits and registers of the whole circuit.
        cache: What the simulator that owns the component has derived from it.
    """

    qubits: tuple[int, ...]
    operations: tuple[Operation, ...]
    slots: Indices
    clbits: Sequence[Clbit] = ()
    registers: Sequence[ClassicalRegister] = ()
    cache: dict[Any, Any] = field(default_factory=dict)


class ComponentMeasurements(NamedTuple):
    """The final measurements of one component, and the index of each in the pub's register."""

    component: Component
    measurements: tuple[Measurement, ...]
    clbits: Indices


class SplitCircuit:
    """The components of a circuit, and the map from its parameters to their angles.

    Every angle becomes a parameter of its own, because Aer evaluates even ``θ + π`` in Python,
    once for each row.

    Args:
        circuit: A circuit without final measurements.
        native_gates: The gates that the simulator applies itself.
        parameterized_gates: Those of them that may have unbound parameters.
        is_noisy: Whether the noise model has an error for a name or label. A gate that is not
            native is decomposed, and then followed by an identity that receives its error.
    """

    def __init__(
        self,
        circuit: QuantumCircuit,
        native_gates: frozenset[str],
        parameterized_gates: Container[str],
        is_noisy: Callable[[str], bool],
    ) -> None:
        parameters, expressions = list(circuit.parameters), None
        parameterized = {step.name for step in circuit.data if step.is_parameterized()}
        unsupported = {name for name in parameterized if name not in parameterized_gates}
        if unsupported or not set(circuit.count_ops()) <= native_gates | NON_GATES:
            program, expressions = lower_circuit(circuit, LoweringMode.AS_WRITTEN)
            noisy = {g.label for g in program.gates if g.name == "mark" and is_noisy(g.label)}
            circuit = program.to_circuit(native_gates - unsupported, noisy)
        classical = list(circuit.clbits), list(circuit.cregs)
        slots: dict[ParameterExpression, int] = {}
        self._component_of: dict[int, Component] = {}
        for qubits, steps in _find_components(circuit):
            operations, columns = _number_angles(steps, slots)
            component = Component(tuple(qubits), operations, columns, *classical)
            self._component_of |= dict.fromkeys(qubits, component)
        self.parameter_map = ParameterMap(
            [slot if expressions is None else expressions[slot.index] for slot in slots], parameters
        )
        self._groups: dict[tuple[Measurement, ...], list[ComponentMeasurements]] = {}

    def group_measurements(
        self, measurements: tuple[Measurement, ...]
    ) -> list[ComponentMeasurements]:
        """Group final measurements by component. Components without any are left out."""
        if (groups := self._groups.get(measurements)) is None:
            clbits: dict[Component, list[int]] = {}
            for clbit, (qubit, _) in enumerate(measurements):
                clbits.setdefault(self._component_of[qubit], []).append(clbit)
            groups = self._groups[measurements] = [
                ComponentMeasurements(
                    component, tuple(measurements[i] for i in bits), np.array(bits)
                )
                for component, bits in clbits.items()
            ]
        return groups


def find_distinct_rows(values: Array) -> tuple[Array, Indices]:
    """Return the distinct rows of ``values``, and the index of each row among them."""
    if not values.shape[1]:
        return values[:1], np.zeros(len(values), dtype=np.intp)
    _, first, inverse = np.unique(view_as_bytes(values), return_index=True, return_inverse=True)
    return values[first], inverse


def view_as_bytes(values: Array) -> AnyArray:
    """View each row as one byte string, so that sorting groups rows with a common prefix."""
    return np.ascontiguousarray(values).view(np.dtype((np.void, 8 * values.shape[1]))).ravel()


def _find_components(circuit: QuantumCircuit) -> Iterable[tuple[list[int], list[Operation]]]:
    """Return the qubits and instructions of each component. Barriers connect nothing."""
    width = circuit.num_qubits
    index_of = {bit: index for index, bit in enumerate([*circuit.qubits, *circuit.clbits])}
    graph: rx.PyGraph = rx.PyGraph(multigraph=False)
    graph.add_nodes_from(range(len(index_of)))
    steps = []
    for instruction in circuit.data:
        if instruction.name != "barrier":
            qubits = tuple([index_of[qubit] for qubit in instruction.qubits])
            steps.append(Operation(instruction, qubits))
            for other in (*qubits[1:], *map(index_of.__getitem__, instruction.clbits)):
                graph.add_edge(qubits[0], other, None)
    components: dict[int, tuple[list[int], list[Operation]]] = {}
    for nodes in rx.connected_components(graph):
        members = sorted(node for node in nodes if node < width)
        components |= dict.fromkeys(members, (members, []))
    for step in steps:
        components[step.qubits[0]][1].append(step)
    return [components[qubit] for qubit in range(width) if components[qubit][0][0] == qubit]


def _number_angles(
    steps: Sequence[Operation], slots: dict[ParameterExpression, int]
) -> tuple[tuple[Operation, ...], Indices]:
    """Number a component's angles, and return their columns after adding them to ``slots``."""
    columns: list[int] = []
    operations = []
    for step in steps:
        if step.instruction.is_parameterized() and not step.instruction.is_control_flow():
            unbound = [p for p in step.instruction.params if isinstance(p, ParameterExpression)]
            step = step._replace(angles=tuple(range(len(columns), len(columns) + len(unbound))))
            columns += [slots.setdefault(expression, len(slots)) for expression in unbound]
        operations.append(step)
    return tuple(operations), np.array(columns, dtype=np.intp)
