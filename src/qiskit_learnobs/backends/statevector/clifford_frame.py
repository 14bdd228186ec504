"""Compilation of a circuit to real rotations of a real vector, scheduled to keep it short.

Clifford gates are never applied. They are commuted to the end of the circuit and absorbed into the
observables, so every other gate becomes a rotation about a Pauli string. The imaginary unit is
represented by the real matrix XZ on one extra index bit, which a real circuit never uses.

An operation couples amplitude ``i`` with ``i ^ x``. A state that starts at index 0 is therefore
supported on the span over GF(2) of the ``x`` masks applied so far. Scheduling every operation that
fits the span before extending it keeps the state small for as long as possible, and also yields
the sequences of operations that fit in the CPU cache.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from math import inf, pi
from typing import NamedTuple

import numpy as np
from qiskit.synthesis import OneQubitEulerDecomposer

from qiskit_learnobs.circuits.program import AXES, Gate
from qiskit_learnobs.observables.paulis import X, Y, Z

QubitPauli = tuple[int, int]  # (qubit, X, Y or Z)

MAX_LOOKAHEAD = 512


class PauliString(NamedTuple):
    """The operator ``i**phase · X**x · Z**z``; bit ``q + 1`` of ``x`` and ``z`` is qubit ``q``."""

    phase: int
    x: int
    z: int

    def dot(self, other: PauliString) -> PauliString:
        """Return the operator product ``self · other``, like Qiskit's ``Pauli.dot``."""
        phase = self.phase + other.phase + 2 * (self.z & other.x).bit_count()
        return PauliString(phase % 4, self.x ^ other.x, self.z ^ other.z)

    def anticommutes(self, other: PauliString) -> bool:
        return bool((self.x & other.z ^ self.z & other.x).bit_count() & 1)

    def to_real(self) -> PauliString:
        """Return the real representation, in which index bit 0 selects the imaginary part."""
        is_imaginary = self.phase & 1
        return PauliString(self.phase & 2, self.x | is_imaginary, self.z | is_imaginary)


class Operation(NamedTuple):
    """The rotation ``exp(angle/2 · pauli)``, or the expectation ``<pauli>`` if ``output >= 0``.

    ``pauli`` is real. The angle is read from ``slot``, or is the constant ``angle`` if it is -1.
    """

    pauli: PauliString
    slot: int = -1
    angle: float = 0.0
    output: int = -1


IDENTITY, _PLUS_I, _MINUS_I = PauliString(0, 0, 0), PauliString(1, 0, 0), PauliString(3, 0, 0)


class CliffordFrame:
    """Gates factored as ``C · rotations``, with the Clifford ``C`` stored as ``P → C†·P·C``."""

    def __init__(self, gates: Iterable[Gate], qubits: Sequence[int]) -> None:
        self.rotations: list[Operation] = []
        self._x = {qubit: PauliString(0, 2 << bit, 0) for bit, qubit in enumerate(qubits)}
        self._z = {qubit: PauliString(0, 0, 2 << bit) for bit, qubit in enumerate(qubits)}
        x, z = self._x, self._z
        for gate in gates:
            a, b = gate.qubits[0], gate.qubits[-1]
            if gate.name == "cx":
                x[a], z[b] = x[a].dot(x[b]), z[a].dot(z[b])
            elif gate.name == "cz":
                x[a], x[b] = x[a].dot(z[b]), z[a].dot(x[b])
            elif gate.matrix is None:
                self.rotations.append(Operation(self._get_generator(a, AXES[gate.name]), gate.slot))
            else:
                for axis, angle in _compute_euler_angles(gate.matrix.astype(complex).tobytes()):
                    self._append_fixed_rotation(a, axis, angle)

    def conjugate_pauli(self, pauli: Iterable[QubitPauli]) -> PauliString:
        """Return the real form of ``C†·pauli·C``, to be evaluated after the rotations."""
        return reduce(PauliString.dot, (self._get_image(*p) for p in pauli), IDENTITY).to_real()

    def _get_image(self, qubit: int, axis: int) -> PauliString:
        x, z = self._x[qubit], self._z[qubit]
        return x if axis == X else z if axis == Z else _PLUS_I.dot(x).dot(z)

    def _get_generator(self, qubit: int, axis: int) -> PauliString:
        return _MINUS_I.dot(self._get_image(qubit, axis)).to_real()

    def _append_fixed_rotation(self, qubit: int, axis: int, angle: float) -> None:
        half_pi_multiple = round(angle / (pi / 2))
        if abs(angle - half_pi_multiple * pi / 2) > 1e-14:
            self.rotations.append(Operation(self._get_generator(qubit, axis), angle=angle))
            return
        generator = _PLUS_I.dot(self._get_image(qubit, axis))
        for _ in range(half_pi_multiple % 4):
            if axis != X:
                self._x[qubit] = generator.dot(self._x[qubit])
            if axis != Z:
                self._z[qubit] = generator.dot(self._z[qubit])


def diagonalize_paulis(paulis: list[PauliString]) -> tuple[list[Operation], list[PauliString]]:
    """Return π/2 rotations that diagonalize the commuting ``paulis``, and the rotated Paulis."""
    rotations = []
    for index in range(len(paulis)):
        if x := paulis[index].x:
            generator = PauliString(0, 0, x & -x).dot(paulis[index])
            rotations.append(Operation(generator, angle=pi / 2))
            paulis = [generator.dot(p) if generator.anticommutes(p) else p for p in paulis]
    return rotations, paulis


@lru_cache(maxsize=1024)
def _compute_euler_angles(matrix: bytes) -> list[tuple[int, float]]:
    unitary = np.frombuffer(matrix, complex).reshape(2, 2).copy()
    theta, phi, lam = OneQubitEulerDecomposer("ZYZ").angles(unitary)
    return [(Z, lam), (Y, theta), (Z, phi)] if theta else [(Z, lam + phi)]


class Span:
    """A subspace of bit vectors over GF(2), with an append-only basis."""

    def __init__(self, vectors: Iterable[int] = ()) -> None:
        self.basis: list[int] = []
        for vector in vectors:
            self.add_vector(vector)

    def add_vector(self, vector: int) -> None:
        if remainder := self.reduce_vector(vector):
            self.basis.append(remainder)

    def reduce_vector(self, vector: int) -> int:
        """Return ``vector`` modulo the span, which is 0 if and only if it is in the span."""
        for basis_vector in self.basis:
            if vector ^ basis_vector < vector:
                vector ^= basis_vector
        return vector

    def transform_ops(self, ops: list[Operation]) -> list[Operation]:
        """Express ``ops`` in the coordinates of this basis. Each ``x`` must be in the span."""
        return [Operation(self._transform_pauli(op.pauli), *op[1:]) for op in ops]

    def _transform_pauli(self, pauli: PauliString) -> PauliString:
        remainder, x, z = pauli.x, 0, 0
        for bit, basis_vector in enumerate(self.basis):
            if remainder ^ basis_vector < remainder:
                remainder ^= basis_vector
                x |= 1 << bit
            z |= ((pauli.z & basis_vector).bit_count() & 1) << bit
        return PauliString(pauli.phase, x, z)


def schedule_stage(
    ops: list[Operation], max_dimension: float = inf, initial_span: Sequence[int] = ()
) -> tuple[list[Operation], Span, list[Operation]]:
    """Return the operations that can run first, their span, and the remaining operations.

    Args:
        ops: Operations in circuit order.
        max_dimension: Maximum dimension of the span.
        initial_span: The first vectors of the span's basis.
    """
    scheduled: list[Operation] = []
    span = Span(initial_span)
    num_bits = max(((op.pauli.x | op.pauli.z).bit_length() for op in ops), default=0)
    while ops and len(span.basis) < max_dimension:
        span.add_vector(ops[0].pauli.x)
        deferred: list[Operation] = []
        # An operation may precede the deferred rotations if it commutes with a basis of their span.
        deferred_span = Span()
        for index, op in enumerate(ops):
            _, x, z = op.pauli
            symplectic_dual = z << num_bits | x
            if not span.reduce_vector(x) and not any(
                (symplectic_dual & vector).bit_count() & 1 for vector in deferred_span.basis
            ):
                scheduled.append(op)
                continue
            deferred.append(op)
            if op.output < 0:
                deferred_span.add_vector(x << num_bits | z)
                # Few operations commute with so many, and a full scan would take quadratic time.
                if len(deferred_span.basis) > 2 * num_bits - 4 or len(deferred) > MAX_LOOKAHEAD:
                    deferred += ops[index + 1 :]
                    break
        ops = deferred
    return scheduled, span, ops


def schedule_ops(
    rotations: list[Operation], expectations: list[Operation], initial_span: Sequence[int]
) -> tuple[list[Operation], Span]:
    """Order operations to grow the state as late as possible, in the basis of the final span.

    Args:
        rotations: Rotations in circuit order.
        expectations: Evaluated on the final state. One whose ``x`` is outside the final span is 0
            for all angles, and is omitted.
        initial_span: Basis of the initial state's support.
    """
    support = Span([*initial_span, *(op.pauli.x for op in rotations)])
    nonzero = [op for op in expectations if not support.reduce_vector(op.pauli.x)]
    nonzero.sort(key=lambda op: op.pauli.x)
    ops, span, _ = schedule_stage(rotations + nonzero, initial_span=initial_span)
    return span.transform_ops(ops), span
