"""Validation of the circuits, state vectors and amplitudes that users pass as rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qiskit.circuit import QuantumCircuit
from qiskit.quantum_info import Clifford, DensityMatrix, StabilizerState, Statevector

from qiskit_learnobs.arrays import AnyArray, Array, real_array
from qiskit_learnobs.circuits.instructions import NON_GATES, flatten_circuit
from qiskit_learnobs.circuits.layout import Layout, get_layout, get_logical_width, undo_layout
from qiskit_learnobs.circuits.state_preparation import StateGroup, States, Template
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.limits import MAX_AMPLITUDES, MAX_STATE_QUBITS

_NORM_TOLERANCE = 1e-5  # admits vectors that were stored in single precision
_IMAGINARY_TOLERANCE = 1e-11
_STATE_TYPES = QuantumCircuit, Statevector, DensityMatrix, StabilizerState, Clifford


def as_states(X: Any, observed_width: int | None = None) -> States | None:
    """Validate the rows of ``X`` as states, or return None if they are real numbers.

    Args:
        X: ``QuantumCircuit``s, ``Statevector``s, the rows of a complex array, or numeric inputs.
        observed_width: As in `undo_layout`, for rows that were transpiled.
    """
    if isinstance(X, States):
        return X
    if isinstance(X, _STATE_TYPES):
        raise ValueError(f"Rows must come in a list, got one {type(X).__name__}: pass [state].")
    if isinstance(X, np.ndarray) and X.dtype.kind == "c":
        return states_from_vectors(X)
    is_column = getattr(X, "ndim", None) == 1 and getattr(X, "dtype", None) == np.dtype(object)
    if not (isinstance(X, list | tuple) or is_column) or not len(X):
        return None
    rows = list(X)
    if any(isinstance(row, _STATE_TYPES) for row in rows):
        return _group_states(rows, observed_width)
    is_complex = isinstance(rows[0], np.ndarray) and np.iscomplexobj(rows[0])
    return states_from_vectors(rows) if is_complex else None


def states_from_vectors(vectors: Any) -> States:
    """Validate normalised vectors of amplitudes as states."""
    if not isinstance(vectors, Iterable):
        raise ValueError(f"States must come in a list, got {type(vectors).__name__}.")
    rows = [np.asarray(row) for row in vectors]
    for index, row in enumerate(rows):
        if row.dtype.kind not in "iufc" or not row.ndim or row.size != len(row):
            raise ValueError(
                "A state must be a QuantumCircuit, a Statevector or a vector of amplitudes, but "
                f"row {index} is {row.dtype} shaped {row.shape}."
            )
    if not rows:
        raise ValueError("At least one state is needed, got none.")
    width = _check_widths([_count_qubits(len(row), index) for index, row in enumerate(rows)])
    indices = np.arange(len(rows))
    group = _normalize_vectors([row.ravel() for row in rows], indices)
    return States.from_groups(width, [(indices, group)])


def states_from_amplitudes(X: ArrayLike, num_qubits: int | None = None) -> States:
    """Encode each row of ``X`` as amplitudes: padded with zeros and scaled to norm 1."""
    rows = real_array("X", X)
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"X must be shaped (rows, features) and not empty, got {rows.shape}.")
    min_width = max(1, (rows.shape[1] - 1).bit_length())
    width = min_width if num_qubits is None else num_qubits
    if width < min_width:
        raise ValueError(
            f"{rows.shape[1]} features need {min_width} qubits as amplitudes, "
            f"but there are {width}."
        )
    _check_size(len(rows), width)
    largest = np.abs(rows).max(axis=1, keepdims=True)
    if not largest.all():
        raise ValueError(f"Row {largest.argmin()} of X is all 0, so it cannot be normalised.")
    amplitudes = np.zeros((len(rows), 2**width))
    amplitudes[:, : rows.shape[1]] = rows / largest  # so that no square overflows
    amplitudes /= np.linalg.norm(amplitudes, axis=1, keepdims=True)
    return States.from_groups(width, [(np.arange(len(rows)), StateGroup(None, amplitudes))])


def _group_states(rows: list[Any], observed_width: int | None) -> States:
    width = _check_widths([_get_width(row, i, observed_width) for i, row in enumerate(rows)])
    members: dict[
        tuple[Template, Layout | None], list[tuple[int, list[float], QuantumCircuit]]
    ] = {}
    for index, row in enumerate(rows):
        if isinstance(row, QuantumCircuit):
            try:
                circuit = undo_layout(row, observed_width)
                template, angles = _extract_angles(circuit)
            except ValueError as error:
                raise ValueError(f"Row {index}: {error}") from None
            members.setdefault((template, get_layout(circuit)), []).append((index, angles, circuit))
    groups = []
    for (template, _), entries in members.items():
        indices, values, circuits = zip(*entries, strict=True)
        group = StateGroup(*_bind_clifford_angles(template, np.array(values)), circuits)
        groups.append((np.array(indices), group))
    if vectors := [index for index, row in enumerate(rows) if isinstance(row, Statevector)]:
        group = _normalize_vectors([rows[index].data for index in vectors], vectors)
        groups.append((np.array(vectors), group))
    return States.from_groups(width, groups)


def _get_width(row: Any, index: int, observed_width: int | None) -> int:
    if isinstance(row, QuantumCircuit):
        return row.num_qubits if row.num_qubits == observed_width else get_logical_width(row)
    if not isinstance(row, Statevector):
        raise ValueError(
            "Rows that are states must all be QuantumCircuits or Statevectors, but row "
            f"{index} is a {type(row).__name__}."
        )
    return _count_qubits(row.dim, index)


def _count_qubits(size: int, index: int) -> int:
    if size < 2 or size & (size - 1):
        raise ValueError(f"A state of n qubits has 2^n amplitudes, but row {index} has {size}.")
    return int(size).bit_length() - 1


def _check_widths(widths: list[int]) -> int:
    for index, width in enumerate(widths):
        if width != widths[0]:
            raise ValueError(
                f"All states must have the same number of qubits, but row 0 has {widths[0]} and "
                f"row {index} has {width}."
            )
    return check_count("A state's number of qubits", widths[0])


def _extract_angles(circuit: QuantumCircuit) -> tuple[Template, list[float]]:
    """Return the circuit's template with every angle unbound, and those angles."""
    if circuit.num_parameters:
        raise ValueError(
            f"The circuit has unbound parameters, such as {circuit.parameters[0].name}. Bind them "
            "with assign_parameters; a circuit that is trained goes in the argument circuit."
        )
    steps = list(flatten_circuit(circuit))
    if {*{qubit: step.name for step in steps for qubit in step.qubits}.values()} == {"measure"}:
        raise ValueError(
            "The circuit ends by measuring all its qubits, but the observables determine the final "
            "measurement. Call circuit.remove_final_measurements(), or append a barrier to keep "
            "them as mid-circuit measurements."
        )
    angles = [angle for step in steps if step.name not in NON_GATES for angle in step.params]
    unbound = (
        step if step.name in NON_GATES else step._replace(params=(None,) * len(step.params))
        for step in steps
    )
    return Template(circuit.num_qubits, tuple(unbound)), angles


def _bind_clifford_angles(template: Template, values: Array) -> tuple[Template, Array]:
    """Bind the multiples of π/2 that all rows share, and return the remaining angles.

    Those cost no pulse on a device and no sweep in the simulator. Other angles stay unbound, so
    that the next batch of states has the same program.
    """
    multiples = values[0] / (np.pi / 2)
    is_bound = (values == values[0]).all(axis=0) & (np.abs(multiples - multiples.round()) < 1e-14)
    angles = (a if bound else None for a, bound in zip(values[0].tolist(), is_bound, strict=True))
    steps = [
        step._replace(params=tuple(next(angles) if p is None else p for p in step.params))
        for step in template.steps
    ]
    return template._replace(steps=tuple(steps)), values[:, ~is_bound]


def _normalize_vectors(vectors: Sequence[AnyArray], indices: Iterable[int]) -> StateGroup:
    """Scale vectors to norm 1, as real arrays if each is real up to its global phase."""
    _check_size(len(vectors), len(vectors[0]).bit_length() - 1)
    norms = []
    for index, vector in zip(indices, vectors, strict=True):
        precise = vector.astype(np.result_type(vector, float), copy=False)
        norms.append(np.sqrt(np.vdot(precise, precise).real))
        if not abs(norms[-1] - 1) <= _NORM_TOLERANCE:
            raise ValueError(
                f"Row {index} is not normalised: its length is {norms[-1]:.6g}, not 1. Divide it "
                "by numpy.linalg.norm of it."
            )
    shape = len(vectors), len(vectors[0])
    amplitudes: AnyArray = np.empty(shape)
    for row, vector, norm in zip(amplitudes, vectors, norms, strict=True):
        # The squares of a vector that is real up to a phase sum to that phase squared.
        rotated = vector * (np.exp(-0.5j * np.angle(vector @ vector)) / norm)
        if rotated.imag @ rotated.imag > _IMAGINARY_TOLERANCE**2:
            break
        row[:] = rotated.real
    else:
        return StateGroup(None, amplitudes)
    amplitudes = np.empty(shape, complex)
    for row, vector, norm in zip(amplitudes, vectors, norms, strict=True):
        np.multiply(vector, 1 / norm, out=row)
    return StateGroup(None, amplitudes)


def _check_size(row_count: int, width: int) -> None:
    check_count("A state vector's number of qubits", width, most=MAX_STATE_QUBITS)
    name = f"The number of amplitudes in {row_count:,} states"
    check_count(name, row_count << width, most=MAX_AMPLITUDES)
