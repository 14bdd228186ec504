"""A circuit from an OpenQASM 3 file, with its parameters back in their vectors."""

import re
from collections import defaultdict
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

from qiskit import qasm3
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit

from qiskit_learnobs.errors import check_count
from qiskit_learnobs.limits import MAX_GATES, MAX_QASM_BYTES, MAX_QUBITS

SUFFIXES = (".qasm", ".qasm3")

_EXPORTED = re.compile(r"_(.+)_(\d+)_")  # how Qiskit writes x[10]
_NUMBERED = re.compile(r"(.*?[^\d_])_?(\d+)")  # how people do: x10 or x_10
_REGISTER = re.compile(r"(?:\b(?:qu)?bit|\b[qc]reg\s+\w+)\s*\[([^\]]*)\]")


def read_qasm(path: Path) -> QuantumCircuit:
    """The circuit in ``path``, named after the file and without its final measurements."""
    with path.open("rb") as file:
        content = file.read(MAX_QASM_BYTES + 1)
    if len(content) > MAX_QASM_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_QASM_BYTES // 2**10} KiB.")
    try:
        text = content.decode("utf-8-sig").replace("\xa0", " ")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not (code := re.sub(r"//.*", "", text).strip()):
        raise ValueError(f"{path} is empty.")
    _check_registers(path, code)
    try:
        with redirect_stderr(StringIO()):  # the parser also prints what it raises
            circuit = qasm3.loads(text)
    except Exception as error:  # the parser and the importer share no base class
        raise ValueError(f"{path} is not OpenQASM 3 that Qiskit reads: {_reason(error)}") from None
    circuit.remove_final_measurements()
    circuit.assign_parameters(_vector_elements(path, circuit), inplace=True)
    circuit.name = path.stem
    return circuit


def _check_registers(path: Path, text: str) -> None:
    """The importer makes every bit that a file declares, however many."""
    for size in _REGISTER.findall(text):
        if not size.strip().isdecimal():
            raise ValueError(f"{path}: write a register's size as a number, got [{size}].")
        check_count(f"{path}: a register's size", int(size), most=MAX_QUBITS)


def _reason(error: Exception) -> str:
    """The error's words or, since a syntax error has none, the place where the parser stopped."""
    cause = error.__cause__.args[0] if error.__cause__ and error.__cause__.args else None
    if token := getattr(cause, "offendingToken", None):
        return f"line {token.line} goes wrong at {token.text!r}."
    return str(error) or "it has a syntax error."


def _vector_elements(path: Path, circuit: QuantumCircuit) -> dict[Parameter, Parameter]:
    """The vector element for each numbered parameter.

    As plain parameters they sort as text, 0, 10, 11, 1, 2, and would get the wrong columns.
    Qiskit's own numbers are kept. Those that people write may start anywhere, and give the order.
    """
    members: dict[str, dict[int, Parameter]] = defaultdict(dict)
    exported = set()
    for parameter in circuit.parameters:
        if match := _EXPORTED.fullmatch(parameter.name):
            exported.add(match[1])
        elif not (match := _NUMBERED.fullmatch(parameter.name)):
            continue
        first = members[match[1]].setdefault(int(match[2]), parameter)
        if first != parameter:
            raise ValueError(f"{path}: {first} and {parameter} have the same name and number.")
    elements: dict[Parameter, Parameter] = {}
    for name, numbered in members.items():
        numbers = sorted(numbered)
        places = numbers if name in exported else range(len(numbers))
        size = check_count(f"{path}: the length of {name}", places[-1] + 1, most=MAX_GATES)
        vector = ParameterVector(name, size)
        elements |= {numbered[n]: vector[place] for n, place in zip(numbers, places, strict=True)}
    return elements
