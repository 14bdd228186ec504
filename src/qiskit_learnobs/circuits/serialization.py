"""Circuits as JSON values: a list of standard instructions, and nothing that is executed."""

from typing import Any

from qiskit.circuit import (
    Parameter,
    ParameterExpression,
    ParameterVector,
    ParameterVectorElement,
    QuantumCircuit,
)

from qiskit_learnobs.circuits.instructions import (
    STANDARD_GATES,
    TIMING,
    ControlFlow,
    Step,
    assemble_circuit,
    flatten_circuit,
)
from qiskit_learnobs.circuits.layout import Layout, get_layout, set_layout
from qiskit_learnobs.circuits.parameter_map import format_expression, parse_formula
from qiskit_learnobs.errors import check_choice, check_count
from qiskit_learnobs.limits import MAX_GATES, MAX_QUBITS

_LOADABLE = (*STANDARD_GATES, *sorted(TIMING), "reset")


def circuit_to_record(circuit: QuantumCircuit, *, from_zero: bool = True) -> dict[str, Any]:
    """Describe a circuit in JSON values, with composite gates expanded.

    An instruction is ``[name, qubits, parameters]``, followed by its label if it has one, since
    noise models match labels. An angle is a number, or ``[formula, indices into "parameters"]``.

    Args:
        circuit: The circuit to describe.
        from_zero: Whether it starts from ``|0…0>``, where a leading ``initialize`` needs no reset.
    """
    index_of = {parameter: index for index, parameter in enumerate(circuit.parameters)}

    def encode_parameter(value: Any) -> Any:
        if isinstance(value, ControlFlow):
            return value.text
        if not isinstance(value, ParameterExpression):
            return value
        arguments = sorted(value.parameters, key=index_of.__getitem__)
        return [format_expression(value, arguments), [index_of[argument] for argument in arguments]]

    elements = [p for p in index_of if isinstance(p, ParameterVectorElement)]
    record = {
        "num_qubits": circuit.num_qubits,
        "vectors": {element.vector.name: len(element.vector) for element in elements},
        "parameters": [
            [p.vector.name, p.index] if isinstance(p, ParameterVectorElement) else p.name
            for p in index_of
        ],
        "gates": [
            [name, list(qubits), list(map(encode_parameter, params)), *([label] if label else [])]
            for name, qubits, params, label in flatten_circuit(circuit, from_zero=from_zero)
        ],
    }
    if (layout := get_layout(circuit)) is not None:
        record["layout"] = {"qubits": list(layout.qubits), "device_width": layout.device_width}
    return record


def circuit_from_record(record: dict[str, Any]) -> QuantumCircuit:
    """Rebuild a circuit without measurements or control flow from `circuit_to_record`."""
    check_count("The number of parameters", sum(map(abs, record["vectors"].values())), 0, MAX_GATES)
    vectors = {name: ParameterVector(name, size) for name, size in record["vectors"].items()}
    parameters = [
        Parameter(entry) if isinstance(entry, str) else vectors[entry[0]][entry[1]]
        for entry in record["parameters"]
    ]

    def decode_parameter(value: Any) -> Any:
        if not isinstance(value, list):
            return float(value)
        text, indices = value
        return parse_formula(text, len(indices))([parameters[index] for index in indices])

    def decode_step(name: str, qubits: list[int], params: Any, label: str | None = None) -> Step:
        if check_choice("gate", name, _LOADABLE) == "delay":
            return Step(name, tuple(qubits), (decode_parameter(params[0]), params[1]))
        return Step(name, tuple(qubits), list(map(decode_parameter, params)), label)

    width = check_count("num_qubits", record["num_qubits"], most=MAX_QUBITS)
    circuit = assemble_circuit(width, [decode_step(*gate) for gate in record["gates"]])
    # A parameter that only changed the global phase still has its column.
    circuit.global_phase = sum(set(parameters) - set(circuit.parameters))
    return set_layout(
        circuit, _decode_layout(record["layout"], width) if "layout" in record else None
    )


def _decode_layout(record: dict[str, Any], width: int) -> Layout:
    device_width = check_count("device_width", record["device_width"], most=MAX_QUBITS)
    qubits = tuple(check_count("layout", qubit, 0, device_width - 1) for qubit in record["qubits"])
    if not len(set(qubits)) == len(qubits) == width:
        raise ValueError(f"layout must hold num_qubits={width} distinct qubits; got {qubits}.")
    return Layout(qubits, device_width)
