"""One connected component of a circuit, as a circuit for Aer."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from qiskit import ClassicalRegister, QuantumCircuit
from qiskit.circuit import Clbit, ParameterExpression, ParameterVector
from qiskit.circuit.library import RZGate
from scipy.sparse import coo_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.backends.components import Component
from qiskit_learnobs.backends.primitives import REGISTER, Measurement, append_measurements
from qiskit_learnobs.circuits.instructions import CLASSICAL, STANDARD_GATES
from qiskit_learnobs.circuits.program import NOISELESS


class AerCircuit:
    """A component with one parameter for each of its angles.

    Args:
        component: The component.
        renumber: Whether its qubits may be numbered from 0, in the best order for a matrix product
            state. If not, they keep their indices, by which a user's noise model finds them.
        keep_labels: Whether gates keep the labels by which a user's noise model finds them.

    Attributes:
        qubits: The component's qubits, in the order of the circuit's.
        index_of: The index in the circuit of each of them.
        log_max_bond: The base-2 logarithm of a bound on the bonds of its matrix product state.
    """

    def __init__(self, component: Component, renumber: bool, keep_labels: bool) -> None:
        self.component, self._keep_labels = component, keep_labels
        order, self.log_max_bond = _order_qubits(component, renumber)
        self.qubits = [component.qubits[index] for index in order]
        self.index_of = {q: index if renumber else q for index, q in enumerate(self.qubits)}
        self.parameters = ParameterVector("a", max(len(component.slots), 1))
        self.names = {operation.instruction.name for operation in component.operations}
        self.is_dynamic = not self.names.isdisjoint(CLASSICAL)
        self._measured: dict[tuple[Measurement, ...], QuantumCircuit] = {}

    @cached_property
    def body(self) -> QuantumCircuit:
        """The circuit without final measurements."""
        circuit = QuantumCircuit(max(self.index_of.values()) + 1)
        if not len(self.component.slots):
            # Aer runs a circuit once per row only if it has a parameter. This gate acts on |0>, so
            # it has no effect. A global phase would fail with runtime_parameter_bind_enable.
            circuit.append(RZGate(self.parameters[0], label=NOISELESS), [circuit.num_qubits - 1])
        if self.is_dynamic:
            circuit.add_bits(self.component.clbits)
            for register in self.component.registers:
                circuit.add_register(register)
        for instruction, qubits, angles in self.component.operations:
            operation, label = instruction.operation, instruction.label
            if instruction.is_standard_gate() and (angles or label):
                unbound = iter(angles)
                params = [
                    self.parameters[next(unbound)] if isinstance(p, ParameterExpression) else p
                    for p in instruction.params
                ]
                label = label if self._keep_labels or label == NOISELESS else None
                operation = STANDARD_GATES[instruction.name].base_class(*params, label=label)
            indices = [self.index_of[qubit] for qubit in qubits]
            circuit.append(operation, indices, instruction.clbits, copy=False)
        return circuit

    def add_measurements(self, measurements: tuple[Measurement, ...]) -> QuantumCircuit:
        """Return the circuit whose lowest classical bits hold the final ``measurements``."""
        if measurements not in self._measured:
            register = ClassicalRegister(len(measurements), REGISTER)
            clbits: list[Clbit] = self.body.clbits
            circuit = QuantumCircuit(self.body.qubits, register, list(clbits), *self.body.cregs)
            circuit.compose(self.body, clbits=clbits, inplace=True)
            append_measurements(circuit, self.renumber(measurements), register)
            self._measured[measurements] = circuit
        return self._measured[measurements]

    def renumber(self, measurements: Sequence[Measurement]) -> tuple[Measurement, ...]:
        """Return ``measurements`` on the circuit's qubit indices."""
        return tuple(Measurement(self.index_of[qubit], gates) for qubit, gates in measurements)

    def pad_angles(self, angles: Array) -> Array:
        """Return one column for each parameter, given angles shaped (rows, component's angles)."""
        return angles if angles.shape[1] else np.zeros((len(angles), 1))

    def bind(self, angles: Array) -> dict[Any, list[float]]:
        """Return Aer's ``parameter_binds`` for ``angles``."""
        return dict(zip(self.parameters, self.pad_angles(angles).T.tolist(), strict=True))


def _order_qubits(component: Component, reorder: bool) -> tuple[Indices, int]:
    """Order the qubits along a chain, and count how often a bond of that chain can double."""
    width = len(component.qubits)
    pairs = [(op.qubits[0], qubit) for op in component.operations for qubit in op.qubits[1:]]
    edges = np.searchsorted(component.qubits, np.array(pairs, np.intp).reshape(-1, 2))

    def count_doublings(order: Indices) -> int:
        low, high = np.sort(np.argsort(order)[edges], axis=1).T
        crossings = np.cumsum(
            np.bincount(low, minlength=width) - np.bincount(high, minlength=width)
        )
        cuts = np.arange(1, width + 1)
        return int(np.minimum(crossings, np.minimum(cuts, width - cuts)).max())

    orders = [np.arange(width)]
    if reorder and width > 2 and pairs:
        graph = coo_array((np.ones(len(edges)), edges.T), shape=(width, width)).tocsr()
        orders.append(reverse_cuthill_mckee(graph))
    order = min(orders, key=count_doublings)
    return order, count_doublings(order)
