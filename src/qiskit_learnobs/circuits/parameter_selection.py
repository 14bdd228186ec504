"""Partition of a circuit's parameters into inputs and weights."""

import re
from collections import Counter
from collections.abc import Iterable

from qiskit.circuit import Parameter, ParameterVector, ParameterVectorElement, QuantumCircuit

type ParameterSelection = str | Parameter | Iterable[str | Parameter | ParameterVector] | None

# x0, x_0, x[0], and _x_0_, the name of a vector element after export to OpenQASM 3.
_INDEXED_NAME = re.compile(r"_(.+)_(\d+)_|(.+)\[(\d+)\]|(.+?)_?(\d+)")
_MAX_LISTED_NAMES = 40


def split_parameters(
    circuit: QuantumCircuit, inputs: ParameterSelection = "x", weights: ParameterSelection = None
) -> tuple[list[Parameter], list[Parameter]]:
    """Return the input parameters and the weight parameters, both in column order.

    A selection is a name, a parameter or a vector, or a list of those in column order. The name
    "x" selects the parameter or vector of that name, or else ``x_0``, ``x_1``, ... by index. A
    vector includes all its elements, even those that the circuit does not use.

    Args:
        circuit: The parameterized circuit.
        inputs: The selection of inputs, or None for no inputs.
        weights: The selection of weights, or None for all other parameters in Qiskit's order.

    Raises:
        ValueError: A selection is invalid, or a parameter is selected twice or not at all.
    """
    if not isinstance(circuit, QuantumCircuit):
        raise ValueError(f"circuit must be a QuantumCircuit; got {type(circuit).__name__}.")
    input_parameters = _resolve_selection(circuit, "inputs", inputs)
    input_set = set(input_parameters)
    remaining = [parameter for parameter in circuit.parameters if parameter not in input_set]
    weight_parameters = (
        remaining if weights is None else _resolve_selection(circuit, "weights", weights)
    )
    if missing := set(remaining) - set(weight_parameters):
        raise ValueError(
            f"These parameters are neither inputs nor weights: {format_parameters(missing)}."
        )
    if len(input_set | set(weight_parameters)) < len(input_parameters) + len(weight_parameters):
        counts = Counter([*input_parameters, *weight_parameters])
        duplicate = counts.most_common(1)[0][0]
        raise ValueError(f"The parameter {duplicate.name} is listed twice in inputs and weights.")
    return input_parameters, weight_parameters


def index_parameters(circuit: QuantumCircuit) -> dict[str, list[Parameter]]:
    """Map each selectable name to its parameters.

    Args:
        circuit: The parameterized circuit.
    """
    vectors = {p.vector.name: p.vector for p in circuit.parameters if _is_vector_element(p)}
    by_prefix: dict[str, list[Parameter]] = {}
    standalone = [
        parameter for parameter in circuit.parameters if not _is_vector_element(parameter)
    ]
    for parameter in sorted(standalone, key=_split_name):
        by_prefix.setdefault(_split_name(parameter)[0], []).append(parameter)
    scalars = [*standalone, *(element for vector in vectors.values() for element in vector)]
    by_vector = {name: list(vector) for name, vector in vectors.items()}
    return by_prefix | by_vector | {parameter.name: [parameter] for parameter in scalars}


def format_parameters(parameters: Iterable[Parameter]) -> str:
    """Format parameter names for an error message.

    Args:
        parameters: The parameters. Each vector or indexed sequence is listed once.
    """
    groups: dict[str, list[Parameter]] = {}
    for parameter in sorted(parameters, key=_split_name):
        groups.setdefault(_split_name(parameter)[0], []).append(parameter)
    names = [
        prefix
        if _is_vector_element(group[0])
        else group[0].name
        if len(group) == 1
        else f"{prefix} ({group[0].name} to {group[-1].name})"
        for prefix, group in groups.items()
    ]
    suffix = (
        f" and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else ""
    )
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix or "no parameters"


def _resolve_selection(
    circuit: QuantumCircuit, argument_name: str, selection: ParameterSelection
) -> list[Parameter]:
    if selection is None:
        return []
    is_list = isinstance(selection, Iterable | ParameterVector) and not isinstance(selection, str)
    items = list(selection) if is_list else [selection]  # type: ignore[arg-type]
    by_name = index_parameters(circuit) if any(isinstance(item, str) for item in items) else {}
    selected: list[Parameter] = []
    for item in items:
        if isinstance(item, str):
            if item not in by_name:
                raise ValueError(
                    f"{argument_name}={item!r} matches no parameter or vector of the circuit. "
                    f"It has: {format_parameters(circuit.parameters)}."
                )
            selected += by_name[item]
        elif isinstance(item, Parameter | ParameterVector):
            selected += [item] if isinstance(item, Parameter) else item
        else:
            raise ValueError(f"{argument_name} must be names, Parameters or vectors; got {item!r}.")
    if selected and set(selected).isdisjoint(circuit.parameters):
        raise ValueError(
            f"The circuit uses none of the {argument_name} ({format_parameters(selected)}): "
            "separately created Parameters are distinct even if their names are equal. "
            f"It has: {format_parameters(circuit.parameters)}."
        )
    return selected


def _is_vector_element(parameter: Parameter) -> bool:
    return isinstance(parameter, ParameterVectorElement)


def _split_name(parameter: Parameter) -> tuple[str, int]:
    """Split a name into its prefix and its index, which is -1 if it has none."""
    if (match := _INDEXED_NAME.fullmatch(parameter.name)) is None:
        return parameter.name, -1
    prefix, index = (part for part in match.groups() if part is not None)
    return prefix, int(index)
