"""Lowering of any Qiskit circuit to a `Program`."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from math import pi
from typing import Any

import numpy as np
from qiskit.circuit import ParameterExpression, QuantumCircuit

from qiskit_learnobs.arrays import Complex
from qiskit_learnobs.circuits.instructions import (
    NON_GATES,
    STANDARD_GATES,
    TIMING,
    Step,
    flatten_circuit,
)
from qiskit_learnobs.circuits.layout import get_layout
from qiskit_learnobs.circuits.program import SLOT_ORDER, Gate, Program
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.limits import MAX_QUBITS

_PRIMITIVES = {"cx", "cz"} | {name for name, gate in STANDARD_GATES.items() if gate.num_qubits == 1}


class LoweringMode(Enum):
    """How much of a circuit, beyond its ideal action, a program preserves."""

    IDEAL = auto()  # nothing: delays, barriers and leading resets are dropped
    TIMED = auto()  # delays, barriers and all resets; gates merge only between them
    AS_WRITTEN = auto()  # also every gate, each followed by a mark, and the layout


def lower_circuit(
    circuit: QuantumCircuit, mode: LoweringMode = LoweringMode.IDEAL, *, from_zero: bool = True
) -> tuple[Program, list[ParameterExpression]]:
    """Lower ``circuit`` to rotations with one slot each, fixed one-qubit gates, cx and cz.

    Args:
        circuit: The circuit to lower.
        mode: What to preserve.
        from_zero: Whether the circuit starts from ``|0…0>``, and not from a row's state.

    Returns:
        The program, and the expression that fills each of its slots.
    """
    check_count("The circuit's number of qubits", circuit.num_qubits, most=MAX_QUBITS)
    as_written = mode is LoweringMode.AS_WRITTEN
    gates: list[Gate] = []
    expressions: list[ParameterExpression] = []
    pending: dict[int, Complex] = {}  # the product of each qubit's latest fixed gates
    used_qubits = set() if from_zero else set(range(circuit.num_qubits))

    def flush_pending(qubits: Iterable[int]) -> None:
        for qubit in qubits:
            if qubit in pending:
                matrix = _remove_global_phase(pending.pop(qubit))
                gates.append(Gate("u", (qubit,), matrix=matrix, as_written=as_written))

    def append_gate(name: str, qubits: tuple[int, ...], **fields: Any) -> None:
        flush_pending(qubits)
        gates.append(Gate(name, qubits, as_written=as_written, **fields))

    for step in flatten_circuit(circuit, _PRIMITIVES, marks=as_written, from_zero=from_zero):
        name, qubits, params, label = step
        is_leading_reset = name == "reset" and qubits[0] not in used_qubits
        if mode is LoweringMode.IDEAL and (name in TIMING or is_leading_reset):
            continue
        used_qubits.update(qubits)
        if name == "mark":
            append_gate(name, qubits, label=label, source=_get_source(*params) if params else None)
        elif name in NON_GATES:
            _check_duration(step)
            append_gate(name, qubits, label=repr(params), source=step)
        elif len(qubits) == 2:
            append_gate(name, qubits)
        else:
            for piece, angle in _split_rotations(name, params):
                if isinstance(angle, ParameterExpression):
                    append_gate(piece, qubits, slot=len(expressions))
                    expressions.append(angle)
                else:
                    gate = STANDARD_GATES[piece]
                    matrix = (gate if angle is None else gate.base_class(angle)).to_matrix()
                    pending[qubits[0]] = matrix @ pending.get(qubits[0], np.eye(2))
    flush_pending(list(pending))
    for qubit in range(circuit.num_qubits) if as_written else ():
        append_gate("mark", (qubit,))  # the measurement has errors too
    layout = get_layout(circuit) if as_written else None
    return Program(circuit.num_qubits, tuple(gates), len(expressions), layout), expressions


def _get_source(step: Step) -> Step | None:
    params = [None if isinstance(param, ParameterExpression) else param for param in step.params]
    return step._replace(params=params) if None not in params or step.name in SLOT_ORDER else None


def _check_duration(step: Step) -> None:
    if step.name == "delay" and isinstance(step.params[0], ParameterExpression):
        raise ValueError(
            f"The circuit's 'delay' has the unbound duration {step.params[0]}, which only "
            "noiseless simulators such as 'statevector' accept. Bind it, and pass one circuit for "
            "each duration as the rows."
        )


def _split_rotations(name: str, params: Sequence[Any]) -> list[tuple[str, Any]]:
    """Split a one-qubit gate into gates of at most one angle each, in the order of application."""
    match name, params:
        case _, []:
            return [(name, None)]
        case (("p" | "u1"), [angle]):
            return [("rz", angle)]
        case "r", [theta, phi]:
            return [("rz", -phi), ("rx", theta), ("rz", phi)]
        case "u2", [phi, lam]:
            return [("rz", lam), ("ry", pi / 2), ("rz", phi)]
        case (("u" | "u3"), [theta, phi, lam]):
            return [("rz", lam), ("ry", theta), ("rz", phi)]
    return [(name, params[0])]


def _remove_global_phase(matrix: Complex) -> Complex:
    largest = matrix.flat[np.abs(matrix).argmax()]
    result = matrix * (abs(largest) / largest)
    return (result.real if np.abs(result.imag).max() < 1e-15 else result).astype(complex)
