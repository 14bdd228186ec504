"""The intermediate representation that planners and backends work on."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import UnitaryGate
from qiskit.synthesis import OneQubitEulerDecomposer

from qiskit_learnobs.arrays import Complex, Mask
from qiskit_learnobs.circuits.instructions import DYNAMIC, NON_GATES, Step, append_step
from qiskit_learnobs.circuits.layout import Layout

AXES = {"rx": 1, "ry": 2, "rz": 3}
PROGRAM_GATES = ("rx", "ry", "rz", "u", "cx", "cz")
NOISELESS = "learnobs_noiseless"  # Aer looks up the error of a labelled gate by its label
# Standard gates whose every parameter is one slot, with the parameter indices in slot order.
SLOT_ORDER = dict.fromkeys((*AXES, "p", "u1", "rxx", "ryy", "rzz", "rzx"), (0,)) | {
    "u": (2, 0, 1),
    "u3": (2, 0, 1),
    "u2": (1, 0),
}


@dataclass(frozen=True, eq=False)
class Gate:
    """One operation of a `Program`.

    The unitary operations are ``rx``, ``ry``, ``rz``, ``u``, ``cx`` (control first) and ``cz``.
    A ``mark`` is an identity after each gate of a circuit that runs as written: a noise model may
    apply any channel there. All other names are those of `instructions.NON_GATES`.

    Attributes:
        slot: The column of a rotation ``exp(-i·angle·P/2)`` among the angles. No two rotations
            share a slot, so the two-term shift rule is exact for each.
        matrix: The 2×2 matrix of a ``u``. If it is real up to a global phase, its imaginary part
            is exactly 0.
        label: For a mark, the key by which a noise model finds the original gate. For a
            non-unitary operation, its parameters as text.
        source: The original instruction of a non-unitary operation or of a mark, with None for
            each unbound parameter. A mark has none if its slots are not the gate's parameters.
        as_written: Whether the operation comes from a circuit that runs as written.
    """

    name: str
    qubits: tuple[int, ...]
    slot: int = -1
    matrix: Complex | None = None
    label: str = ""
    source: Step | None = None
    as_written: bool = False


@dataclass(frozen=True, eq=False)
class Program:
    """Operations on ``|0…0>`` that equal a circuit up to a global phase.

    Attributes:
        layout: The physical qubits that the program must run on, or None if any will do.
    """

    num_qubits: int
    gates: tuple[Gate, ...]
    num_slots: int
    layout: Layout | None = None

    @cached_property
    def names(self) -> frozenset[str]:
        """The names of its operations."""
        return frozenset(gate.name for gate in self.gates)

    @property
    def as_written(self) -> bool:
        """Whether it has marks, so that savings which assume ideal gates do not apply."""
        return "mark" in self.names

    @property
    def dynamic_instructions(self) -> list[str]:
        """The names of its resets, measurements and control flow, sorted."""
        return sorted(self.names & DYNAMIC)

    @property
    def is_prunable(self) -> bool:
        """Whether gates outside the light cones may be removed."""
        return self.layout is None and self.names.isdisjoint(NON_GATES)

    @cached_property
    def is_real(self) -> bool:
        """Whether the state is real for all angles. An idle qubit of a device may precess."""
        return self.names <= {"ry", "u", "cx", "cz", "barrier", "reset", "measure"} and not any(
            gate.matrix is not None and gate.matrix.imag.any() for gate in self.gates
        )

    def select_gates(self, mask: Mask) -> Program:
        """Return the program of the gates in ``mask``. Qubits and slots keep their indices."""
        return replace(self, gates=tuple(self.gates[index] for index in np.flatnonzero(mask)))

    def compose(self, other: Program) -> Program:
        """Return this program followed by ``other``, whose slots are numbered after its own."""
        layouts = [layout for layout in (self.layout, other.layout) if layout is not None]
        layout = max(layouts, key=lambda layout: len(layout.qubits), default=None)
        if layout and any(each.qubits != layout.qubits[: len(each.qubits)] for each in layouts):
            raise ValueError(
                f"The row was transpiled for qubits {list(layouts[0].qubits)}, but the circuit "
                f"after it for qubits {list(layouts[1].qubits)}. Use one initial_layout for both."
            )
        shifted = (
            replace(gate, slot=gate.slot + self.num_slots) if gate.slot >= 0 else gate
            for gate in other.gates
        )
        width = max(self.num_qubits, other.num_qubits)
        return Program(width, (*self.gates, *shifted), self.num_slots + other.num_slots, layout)

    def to_circuit(
        self, native_gates: Container[str] = (), noisy_gates: Container[str] = ()
    ) -> QuantumCircuit:
        """Build the circuit in which element ``s`` of the vector "angle" is slot ``s``.

        Args:
            native_gates: The gates that a program with marks emits exactly as they were written.
            noisy_gates: The names and labels that have an error in the noise model. Any other
                marked gate becomes noiseless gates and then, if listed here, an identity with its
                label, which receives the error.
        """
        angles, circuit = ParameterVector("angle", self.num_slots), QuantumCircuit(self.num_qubits)
        pending: list[Gate] = []  # the decomposition of the gate whose mark comes next
        for gate in self.gates:
            if gate.name in NON_GATES:
                assert gate.source is not None
                append_step(circuit, gate.source)
            elif gate.name != "mark":
                if gate.as_written:
                    pending.append(gate)
                else:
                    append_step(circuit, _to_step(gate, angles))
            elif gate.source is not None and gate.source.name in native_gates:
                slots = (angles[piece.slot] for piece in pending if piece.slot >= 0)
                append_step(circuit, _fill_parameters(gate.source, slots))
                pending.clear()
            else:
                for piece in pending:
                    append_step(circuit, _to_step(piece, angles, NOISELESS))
                pending.clear()
                if gate.label in noisy_gates:
                    identity = UnitaryGate(np.eye(2 ** len(gate.qubits)), gate.label)
                    circuit.append(identity, gate.qubits)
        return circuit


def _to_step(gate: Gate, angles: Sequence[object], label: str | None = None) -> Step:
    if gate.matrix is not None:
        return Step("u", gate.qubits, OneQubitEulerDecomposer("U").angles(gate.matrix), label)
    return Step(gate.name, gate.qubits, (angles[gate.slot],) if gate.slot >= 0 else (), label)


def _fill_parameters(step: Step, slots: Iterator[object]) -> Step:
    params = list(step.params)
    for index in SLOT_ORDER.get(step.name, ()):
        if params[index] is None:
            params[index] = next(slots)
    return step._replace(params=params)
