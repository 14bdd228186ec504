"""Transpiled circuits, reduced to the qubits in use together with their physical indices."""

from typing import NamedTuple

from qiskit.circuit import QuantumCircuit

from qiskit_learnobs.circuits.instructions import (
    CLASSICAL,
    TIMING,
    assemble_circuit,
    flatten_circuit,
)

_METADATA_KEY = "learnobs_layout"


class Layout(NamedTuple):
    """The physical qubits of a circuit that was transpiled for a device.

    Attributes:
        qubits: The physical index of each qubit: first those on which the logical qubits end,
            then any that routing passes through.
        device_width: The number of qubits of that device.
        is_permuted: Whether a logical qubit starts on another qubit than it ends on.
    """

    qubits: tuple[int, ...]
    device_width: int
    is_permuted: bool = False


def get_layout(circuit: QuantumCircuit) -> Layout | None:
    """Return the layout that `undo_layout` or `set_layout` recorded in ``circuit``, if any."""
    qubits, *fields = circuit.metadata.get(_METADATA_KEY, [()])
    return Layout(tuple(qubits), *fields) if fields and len(qubits) == circuit.num_qubits else None


def set_layout(circuit: QuantumCircuit, layout: Layout | None) -> QuantumCircuit:
    """Record ``layout`` in the metadata of ``circuit``, and return ``circuit``."""
    if layout is not None:
        circuit.metadata[_METADATA_KEY] = layout
    return circuit


def get_logical_width(circuit: QuantumCircuit) -> int:
    """Return the number of qubits that ``circuit`` had before it was transpiled."""
    if circuit.layout is None:
        return circuit.num_qubits
    return len(circuit.layout.final_index_layout())


def normalize_trainable_circuit(
    circuit: QuantumCircuit, observed_width: int | None = None
) -> QuantumCircuit:
    """Apply `undo_layout` to a trainable circuit, which must not have classical outcomes."""
    has_classical_part = circuit.num_clbits or circuit.has_control_flow_op()
    for name, *_ in flatten_circuit(circuit) if has_classical_part else ():
        if name in CLASSICAL:
            raise ValueError(
                f"The trainable circuit has the instruction {name!r}, which only rows that are "
                "circuits may have. The observables determine the final measurements: remove "
                "those with circuit.remove_final_measurements()."
            )
    return undo_layout(circuit, observed_width)


def undo_layout(circuit: QuantumCircuit, observed_width: int | None = None) -> QuantumCircuit:
    """Renumber a transpiled circuit so that logical qubit ``q`` ends on qubit ``q``.

    Idle physical qubits are removed, and `get_layout` gives the physical index of the others.

    Args:
        circuit: Any circuit. One without a layout is returned as it is.
        observed_width: The width of the user's observables. If it is the device's, they refer to
            physical qubits, and the circuit keeps its numbering.
    """
    if circuit.layout is None:
        return circuit
    final = circuit.layout.final_index_layout()
    is_physical = observed_width == circuit.num_qubits
    if is_physical and len(final) == circuit.num_qubits and final != sorted(final):
        raise ValueError(
            f"The circuit was transpiled so that its qubits end at {final}, and observables on "
            f"{observed_width} qubits could mean those before or after apply_layout. Pass the "
            "circuit and the observables from before transpiling: the backend lays both out."
        )
    steps = list(flatten_circuit(circuit))
    physical = dict.fromkeys(range(circuit.num_qubits) if is_physical else final)
    physical |= dict.fromkeys(q for step in steps if step.name not in TIMING for q in step.qubits)
    index_of = {qubit: index for index, qubit in enumerate(physical)}
    renumbered = (
        step._replace(qubits=tuple(index_of[qubit] for qubit in step.qubits if qubit in index_of))
        for step in steps
    )
    result = assemble_circuit(len(physical), (step for step in renumbered if step.qubits))
    is_permuted = circuit.layout.initial_index_layout(filter_ancillas=True) != final
    layout = Layout(tuple(physical), circuit.num_qubits, is_permuted and not is_physical)
    return set_layout(result, layout)
