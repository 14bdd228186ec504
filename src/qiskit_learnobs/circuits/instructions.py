"""Conversion between Qiskit circuits and flat lists of standard instructions."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from qiskit import QiskitError, transpile
from qiskit.circuit import (
    Barrier,
    CircuitInstruction,
    ClassicalRegister,
    Clbit,
    Delay,
    Gate,
    ParameterExpression,
    QuantumCircuit,
    Reset,
)
from qiskit.circuit.library import (
    HamiltonianGate,
    PauliEvolutionGate,
    get_standard_gate_name_mapping,
)
from qiskit.transpiler import TranspilerError
lazy from qiskit import qasm3

from qiskit_learnobs.circuits.evolution import synthesize_evolution, synthesize_pauli_evolution
from qiskit_learnobs.limits import MAX_GATES

STANDARD_GATES = {
    name: gate
    for name, gate in get_standard_gate_name_mapping().items()
    if isinstance(gate, Gate) and gate.num_qubits
}
TIMING = frozenset(("barrier", "delay"))
CONTROL_FLOW = frozenset(("if_else", "switch_case", "for_loop", "while_loop"))
CLASSICAL = CONTROL_FLOW | {"measure"}  # they write or read classical bits, and so need shots
DYNAMIC = CLASSICAL | {"reset"}
NON_GATES = TIMING | DYNAMIC
# Aer applies these as single instructions, so the gates of their definitions have no errors.
_OPAQUE_TO_AER = {"unitary", "diagonal", "pauli", "multiplexer", "initialize", "mcx", "mcphase"}


class Step(NamedTuple):
    """One instruction: a standard gate, one of `NON_GATES`, or a "mark" as in `program.Gate`.

    Attributes:
        params: The angles of a gate, ``(duration, unit)`` of a delay, the `ClassicalBit` of a
            measurement, the `ControlFlow` of control flow, or the original standard gate of a mark.
    """

    name: str
    qubits: tuple[int, ...]
    params: Sequence[Any]
    label: str | None = None


class ClassicalBit(NamedTuple):
    """A classical bit, identified by position so that circuits of one structure compare equal."""

    register_index: int
    register_size: int
    bit_index: int

    @property
    def register(self) -> ClassicalRegister:
        """The register, with a name that depends on its index alone."""
        return ClassicalRegister(self.register_size, f"c{self.register_index}")


@dataclass(frozen=True)
class ControlFlow:
    """A circuit of one control-flow instruction, identified by its OpenQASM 3 text."""

    text: str
    circuit: QuantumCircuit = field(compare=False, repr=False)


def flatten_circuit(
    circuit: QuantumCircuit,
    keep: Container[str] = STANDARD_GATES,
    *,
    marks: bool = False,
    from_zero: bool = True,
) -> Iterator[Step]:
    """Yield the instructions of ``circuit`` with composite gates expanded, up to a global phase.

    Args:
        circuit: The circuit to expand. A box becomes its body between two barriers.
        keep: The standard gates that are not expanded.
        marks: Whether a mark follows each gate that a noise model could match.
        from_zero: Whether the circuit starts from ``|0…0>``, so that the reset inside a leading
            ``initialize`` can be left out.
    """
    used_qubits = set() if from_zero else set(range(circuit.num_qubits))
    steps = _expand(circuit, range(circuit.num_qubits), _index_clbits(circuit), keep, marks)
    for count, step in enumerate(steps):
        if count == MAX_GATES * (1 + marks):
            raise ValueError(f"The circuit has more than the limit of {MAX_GATES:,} gates.")
        if step.name == "reset" and step.label == "initialize":
            if step.qubits[0] not in used_qubits:
                continue
            step = step._replace(label=None)
        if step.name != "barrier":
            used_qubits.update(step.qubits)
        yield step


def assemble_circuit(num_qubits: int, steps: Iterable[Step]) -> QuantumCircuit:
    """Build the circuit of ``steps``, which hold no marks."""
    circuit = QuantumCircuit(num_qubits)
    for step in steps:
        append_step(circuit, step)
    return circuit


def append_step(circuit: QuantumCircuit, step: Step) -> None:
    """Append ``step`` to ``circuit``, adding the classical registers that it needs."""
    name, qubits, params, label = step
    if name in STANDARD_GATES:
        circuit.append(STANDARD_GATES[name].base_class(*params, label=label), qubits, copy=False)
    elif name == "barrier":
        circuit.append(Barrier(len(qubits), label), qubits)
    elif name == "delay":
        circuit.append(Delay(*params), qubits)
    elif name == "reset":
        circuit.append(Reset(label), qubits)
    elif name == "measure":
        _add_registers(circuit, [params[0].register])
        circuit.measure(qubits[0], params[0].register[params[0].bit_index])
    else:
        _add_registers(circuit, params[0].circuit.cregs)
        circuit.compose(params[0].circuit, qubits, params[0].circuit.clbits, inplace=True)


def _add_registers(circuit: QuantumCircuit, registers: Iterable[ClassicalRegister]) -> None:
    for register in registers:
        if not circuit.has_register(register):
            circuit.add_register(register)


def _index_clbits(circuit: QuantumCircuit) -> list[ClassicalBit]:
    """Identify each classical bit. Bits outside any register form one more register."""
    loose = [bit for bit in circuit.clbits if not circuit.find_bit(bit).registers]
    identities: dict[Clbit, ClassicalBit] = {}
    for register_index, bits in enumerate([*circuit.cregs, loose]):
        for bit_index, bit in enumerate(bits):
            identities.setdefault(bit, ClassicalBit(register_index, len(bits), bit_index))
    return [identities[bit] for bit in circuit.clbits]


def _expand(
    circuit: QuantumCircuit,
    qubit_indices: Sequence[int],
    classical_bits: Sequence[ClassicalBit],
    keep: Container[str],
    marks: bool,
) -> Iterator[Step]:
    index_of = dict(zip(circuit.qubits, qubit_indices, strict=True))
    for instruction in circuit.data:
        name, qubits = instruction.name, tuple(index_of[qubit] for qubit in instruction.qubits)
        if instruction.is_standard_gate():
            if not qubits:
                continue
            step = Step(
                name, qubits, list(map(_check_angle, instruction.params)), instruction.label
            )
            if name in keep:
                yield step
            else:
                yield from _expand(_get_definition(instruction), qubits, (), keep, False)
            if marks:
                yield Step("mark", qubits, [step], instruction.label or name)
            continue
        clbits = [classical_bits[circuit.find_bit(bit).index] for bit in instruction.clbits]
        if name in ("barrier", "reset", "measure"):
            yield Step(name, qubits, tuple(clbits), instruction.label)
        elif name == "delay":
            yield Step(name, qubits, _get_duration(instruction.operation))
        elif name == "box":
            yield Step("barrier", qubits, ())
            yield from _expand(_get_box_body(instruction.operation), qubits, clbits, keep, marks)
            yield Step("barrier", qubits, ())
        elif name == "store" or (name in CONTROL_FLOW and circuit.num_vars):
            raise ValueError(
                f"The circuit's {name!r} needs real-time classical variables, which no backend of "
                "this package runs. Condition on classical bits or registers instead."
            )
        elif name in CONTROL_FLOW:
            yield Step(name, qubits, (_isolate_control_flow(circuit, instruction, classical_bits),))
        elif qubits and not instruction.is_directive():
            is_opaque = name in _OPAQUE_TO_AER
            definition = _get_definition(instruction)
            for step in _expand(definition, qubits, clbits, keep, marks and not is_opaque):
                is_implicit_reset = name == "initialize" and step.name == "reset"
                yield step._replace(label=name) if is_implicit_reset else step
            if marks:
                key = instruction.params[0] if name == "pauli" else name  # as Aer names it
                yield Step("mark", qubits, [], instruction.label or key)


def _get_duration(delay: Delay) -> tuple[Any, str]:
    if delay.unit == "expr":
        raise ValueError(
            f"The circuit's 'delay' has the symbolic duration {delay.params[0]}, which no backend "
            "of this package resolves. Give it a number and a unit."
        )
    return delay.params[0], delay.unit


def _get_box_body(box: Any) -> QuantumCircuit:
    if box.annotations or box.duration is not None:
        raise ValueError(
            "The circuit's 'box' has annotations or a duration, which no backend of this package "
            "applies. Use a plain box, a delay, or the profile's key 'twirling'."
        )
    return box.body


def _isolate_control_flow(
    circuit: QuantumCircuit, instruction: CircuitInstruction, clbits: Sequence[ClassicalBit]
) -> ControlFlow:
    """Move one instruction of ``circuit`` to the registers of ``clbits``."""
    original = QuantumCircuit(list(instruction.qubits), list(circuit.clbits), *circuit.cregs)
    original.append(instruction)
    isolated = QuantumCircuit(len(instruction.qubits))
    _add_registers(isolated, [bit.register for bit in sorted(clbits)])
    isolated.compose(original, clbits=[bit.register[bit.bit_index] for bit in clbits], inplace=True)
    try:
        return ControlFlow(qasm3.dumps(isolated, disable_constants=True), isolated)
    except QiskitError as error:
        raise ValueError(
            f"The circuit's {instruction.name!r} holds an instruction that is not supported inside "
            f"control flow: {error}"
        ) from None


def _get_definition(instruction: CircuitInstruction) -> QuantumCircuit:
    operation = instruction.operation
    if isinstance(operation, HamiltonianGate) and operation.is_parameterized():
        return synthesize_evolution(*operation.params)
    if isinstance(operation, PauliEvolutionGate):
        return synthesize_pauli_evolution(operation)
    try:
        definition = getattr(operation, "definition", None)
    except QiskitError:
        if not operation.is_parameterized():
            raise
        raise ValueError(
            f"The circuit's {instruction.name!r} has no definition until its parameters are bound. "
            "To load rows as amplitudes, as raw_feature_vector does, leave it out and pass "
            'inputs="amplitudes", or pass the rows as Statevectors.'
        ) from None
    if definition is not None:
        return definition
    isolated = QuantumCircuit(len(instruction.qubits), len(instruction.clbits))
    isolated.append(operation, isolated.qubits, isolated.clbits)
    try:
        return transpile(
            isolated, basis_gates=["u", "cx"], optimization_level=0, qubits_initially_zero=False
        )
    except TranspilerError:
        raise ValueError(
            f"The circuit's {instruction.name!r} is not a gate with a definition."
        ) from None


def _check_angle(angle: Any) -> Any:
    if isinstance(angle, ParameterExpression) and angle.parameters:
        return angle
    if not np.isfinite(float(angle)):
        raise ValueError(f"The circuit has an angle of {angle}.")
    return float(angle)
