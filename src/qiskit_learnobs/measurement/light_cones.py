"""Light cones: the gates that can change the expectation value of a Pauli."""

from functools import lru_cache

import numpy as np

from qiskit_learnobs.arrays import Mask
from qiskit_learnobs.circuits import Gate, Program
from qiskit_learnobs.observables.hermitian import bloch_rotation
from qiskit_learnobs.observables.paulis import Paulis, X, Y, Z

_TOLERANCE = 1e-15
CHANNELS = ("mark", "delay", "reset")  # operations that are treated as arbitrary local channels


def compute_light_cones(program: Program, paulis: Paulis) -> Mask:
    """Return whether gate ``g`` can change ``<P>``, shaped (Paulis, gates).

    Each Pauli is propagated backwards, tracking for every qubit whether it may have an X component
    and a Z component. A gate that commutes with all possible components is outside the cone. A
    union of cones is valid for each of their Paulis, and for any product of those.

    Args:
        program: A program without measurements or control flow.
        paulis: The Paulis that are measured after it.
    """
    codes = paulis.codes.T
    x = np.ascontiguousarray((codes == X) | (codes == Y))
    z = np.ascontiguousarray((codes == Z) | (codes == Y))
    inside = np.zeros((len(program.gates), len(paulis)), dtype=bool)
    zz_rotations = _find_zz_rotations(program)
    skipped = {index for members in zz_rotations.values() for index in members[:-1]}
    for index, gate in reversed(list(enumerate(program.gates))):
        a, b = gate.qubits[0], gate.qubits[-1]
        if index in skipped or gate.name == "barrier":
            continue
        if index in zz_rotations:
            inside[zz_rotations[index]] = x[a] | x[b]
            z[[a, b]] |= inside[index]
        elif gate.name in CHANNELS:
            qubits = list(gate.qubits)
            inside[index] = (x[qubits] | z[qubits]).any(axis=0)
            x[qubits] |= inside[index]
            z[qubits] |= inside[index]
        elif gate.name == "cx":
            inside[index] = x[a] | z[b]
            x[b] |= x[a]
            z[a] |= z[b]
        elif gate.name == "cz":
            inside[index] = x[a] | x[b]
            z[a] |= x[b]
            z[b] |= x[a]
        elif gate.matrix is not None:
            from_x, from_z = _conjugate_paulis(gate.matrix.astype(complex).tobytes())
            inside[index], x[a], z[a] = from_x & x[a] | from_z & z[a]
        else:
            inside[index] = (
                x[a] if gate.name == "rz" else z[a] if gate.name == "rx" else x[a] | z[a]
            )
            x[a] |= inside[index]
            z[a] |= inside[index]
    return inside.T


def _find_zz_rotations(program: Program) -> dict[int, list[int]]:
    """Find each sequence CNOT, Z rotation of the target, CNOT, keyed by the index of its last gate.

    The sequence commutes with every Z, which the CNOTs alone would spread along a whole chain.
    """
    gates, sequences = program.gates, {}
    wires: list[list[int]] = [[] for _ in range(program.num_qubits)]
    for index, gate in enumerate(gates):
        if gate.name == "cx":
            control, target = (wires[qubit] for qubit in gate.qubits)
            if (
                control
                and target[-2:-1] == control[-1:]
                and (gates[control[-1]].name, gates[control[-1]].qubits) == ("cx", gate.qubits)
                and control[-1] not in sequences
                and _is_diagonal(gates[target[-1]])
            ):
                sequences[index] = [*target[-2:], index]
        for qubit in gate.qubits:
            wires[qubit].append(index)
    return sequences


def _is_diagonal(gate: Gate) -> bool:
    return gate.name == "rz" or (gate.matrix is not None and abs(gate.matrix[0, 1]) < _TOLERANCE)


@lru_cache(maxsize=1024)
def _conjugate_paulis(matrix: bytes) -> Mask:
    """For X and for Z: whether the gate changes it, and whether the image has X and Z parts."""
    images = bloch_rotation(np.frombuffer(matrix, complex).reshape(2, 2))[[0, 2]]
    changes = np.abs(images - np.eye(3)[[0, 2]]).max(axis=1) > _TOLERANCE
    parts = np.abs(images) > _TOLERANCE
    return np.column_stack([changes, parts[:, :2].any(axis=1), parts[:, 1:].any(axis=1)])[..., None]
