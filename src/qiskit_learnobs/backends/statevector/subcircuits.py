"""Partitioning of a wide circuit into subcircuits that can be simulated independently.

If a Pauli acts on several disjoint light cones, its expectation value is the product of one factor
per cone.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from qiskit_learnobs import limits
from qiskit_learnobs.arrays import Indices, Mask
from qiskit_learnobs.backends.statevector.clifford_frame import CliffordFrame, QubitPauli
from qiskit_learnobs.circuits import Program
from qiskit_learnobs.measurement.light_cones import compute_light_cones
from qiskit_learnobs.observables.paulis import Paulis, X, Y, Z

Factor = tuple[QubitPauli, ...]

MAX_GATES_PER_CUT = 8  # bounds the bond dimension of a matrix product state by 256


class LightCone(NamedTuple):
    """A set of qubits and a set of gates, each stored as a bit mask."""

    qubits: int
    gates: int

    def union(self, other: LightCone) -> LightCone:
        return LightCone(self.qubits | other.qubits, self.gates | other.gates)

    @property
    def num_qubits(self) -> int:
        return self.qubits.bit_count()

    @property
    def cost(self) -> int:
        """Approximate work to simulate the cone."""
        return (self.gates.bit_count() + 1) << self.num_qubits

    def get_gate_mask(self, program: Program) -> Mask:
        return _unpack_mask(self.gates, len(program.gates))

    def build_frame(self, program: Program) -> CliffordFrame:
        qubits = np.flatnonzero(_unpack_mask(self.qubits, program.num_qubits)).tolist()
        return CliffordFrame(program.select_gates(self.get_gate_mask(program)).gates, qubits)


QubitCones = dict[QubitPauli, LightCone]


class ProductTree(NamedTuple):
    """Products of leaves. The leaves are numbered first; each later node multiplies two earlier.

    Attributes:
        operands: The two operands of each non-leaf node, shape (nodes − leaves, 2).
        roots: The node of each product.
    """

    operands: Indices
    roots: Indices


def compute_qubit_cones(program: Program, is_entangled: bool) -> QubitCones:
    """Compute the light cone of X, Y and Z on each qubit.

    Args:
        is_entangled: Whether the initial state may be entangled. Every cone then has all qubits.
    """
    identity = np.eye(program.num_qubits, dtype=np.uint8)
    gate_qubits = np.array([(gate.qubits[0], gate.qubits[-1]) for gate in program.gates], int)
    gate_masks = compute_light_cones(program, Paulis(np.vstack([X * identity, Z * identity])))
    qubit_masks = np.vstack([identity, identity]).astype(bool) | is_entangled
    for qubit_mask, gate_mask in zip(qubit_masks, gate_masks, strict=True):
        qubit_mask[gate_qubits[gate_mask]] = True
    xz_cones = list(map(LightCone, _pack_masks(qubit_masks), _pack_masks(gate_masks), strict=True))
    cones: QubitCones = {}
    for qubit, (x, z) in enumerate(zip(xz_cones, xz_cones[program.num_qubits :], strict=False)):
        cones |= {(qubit, X): x, (qubit, Y): x.union(z), (qubit, Z): z}
    return cones


def to_sparse_paulis(paulis: Paulis) -> list[list[QubitPauli]]:
    """Convert each Pauli to the list of its non-identity ``(qubit, code)`` pairs."""
    sparse_paulis: list[list[QubitPauli]] = [[] for _ in range(len(paulis))]
    rows, qubits = np.nonzero(paulis.codes)
    for row, qubit, code in np.column_stack([rows, qubits, paulis.codes[rows, qubits]]).tolist():
        sparse_paulis[row].append((qubit, code))
    return sparse_paulis


def factorize_pauli(pauli: Iterable[QubitPauli], cones: QubitCones) -> list[Factor]:
    """Split ``pauli`` into factors whose light cones share no qubit, and so are independent."""
    factors: dict[int, Factor] = {}
    covered_qubits = 0
    for qubit_pauli in pauli:
        qubits = cones[qubit_pauli].qubits
        factor: Factor = (qubit_pauli,)
        if qubits & covered_qubits:
            for overlapping in [mask for mask in factors if mask & qubits]:
                qubits, factor = qubits | overlapping, factors.pop(overlapping) + factor
        factors[qubits] = factor
        covered_qubits |= qubits
    return list(factors.values())


def get_light_cone(factor: Factor, cones: QubitCones) -> LightCone:
    """Return the union of the light cones of the single-qubit Paulis in ``factor``."""
    return reduce(LightCone.union, map(cones.__getitem__, factor))


def merge_cones(cones: dict[int, LightCone], max_qubits: int) -> list[tuple[LightCone, list[int]]]:
    """Merge ``cones`` where that lowers the cost; return each result with the keys it covers."""
    keys_by_cone: dict[LightCone, list[int]] = {}
    for key, cone in cones.items():
        keys_by_cone.setdefault(cone, []).append(key)
    merged: list[tuple[LightCone, list[int]]] = []
    for cone in sorted(keys_by_cone, key=lambda cone: -cone.cost):
        for index, (candidate, keys) in enumerate(merged):
            if candidate.qubits & cone.qubits:
                union = candidate.union(cone)
                if union.cost <= candidate.cost + cone.cost and union.num_qubits <= max_qubits:
                    merged[index] = union, keys + keys_by_cone[cone]
                    break
        else:
            merged.append((cone, keys_by_cone[cone]))
    union = reduce(LightCone.union, keys_by_cone, LightCone(0, 0))
    if union.num_qubits <= max_qubits and union.cost < sum(cone.cost for cone, _ in merged):
        return [(union, list(cones))]
    return merged


def build_product_tree(products: Iterable[Sequence[int]], num_leaves: int) -> ProductTree:
    """Build the tree for ``products``, each a non-empty sequence of leaf indices."""
    nodes: dict[tuple[int, int], int] = {}
    roots = []
    for node, *leaves in products:
        for leaf in leaves:
            node = nodes.setdefault((node, leaf), num_leaves + len(nodes))
        roots.append(node)
    return ProductTree(np.array(list(nodes), np.intp).reshape(-1, 2), np.array(roots, np.intp))


def check_state_size(subject: str, num_qubits: int, program: Program) -> None:
    """Raise a ``ValueError`` about ``subject`` if ``num_qubits > limits.MAX_STATE_QUBITS``."""
    if num_qubits > limits.MAX_STATE_QUBITS:
        exponent = num_qubits + (3 if program.is_real else 4)
        size = f"{2 ** (exponent - 30):,} GiB" if 30 <= exponent < 60 else f"2**{exponent} bytes"
        mps_hint = ', or pass backend=AerSimulator(method="matrix_product_state")'
        raise ValueError(
            f"{subject} spans {num_qubits} qubits, whose state requires {size}; the statevector "
            f"backend supports at most {limits.MAX_STATE_QUBITS} qubits. Use fewer layers or "
            f"observables of lower locality{mps_hint if has_low_bond_dimension(program) else ''}."
        )


def has_low_bond_dimension(program: Program) -> bool:
    """Return whether at most ``MAX_GATES_PER_CUT`` gates cross each cut of the qubit order.

    Each such gate at most doubles the bond dimension at that cut.
    """
    increments = np.zeros(program.num_qubits, int)
    for gate in program.gates:
        increments[min(gate.qubits)] += 1
        increments[max(gate.qubits)] -= 1
    return bool(increments.cumsum().max() <= MAX_GATES_PER_CUT)


def _pack_masks(masks: Mask) -> list[int]:
    return [int.from_bytes(row.tobytes(), "little") for row in np.packbits(masks, 1, "little")]


def _unpack_mask(bits: int, size: int) -> Mask:
    data = np.frombuffer(bits.to_bytes(-(-size // 8), "little"), np.uint8)
    return np.unpackbits(data, count=size, bitorder="little").view(bool)
