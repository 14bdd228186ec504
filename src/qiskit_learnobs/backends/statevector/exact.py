"""Exact expectation values of any list of Paulis, and their adjoint gradient."""

from collections.abc import Sequence

import numpy as np

from qiskit_learnobs import limits
from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.backends.statevector.clifford_frame import (
    IDENTITY,
    CliffordFrame,
    Operation,
    Span,
    diagonalize_paulis,
    schedule_ops,
)
from qiskit_learnobs.backends.statevector.kernel_program import KernelProgram, Subcircuit
from qiskit_learnobs.backends.statevector.kernels import EXPECTATIONS, GRADIENT
from qiskit_learnobs.backends.statevector.runtime import allocate_vectors, dispatch_rows, kernel
from qiskit_learnobs.backends.statevector.simd import (
    NUM_LANES,
    load_rows,
    load_vector,
    make_vector,
    store_rows,
    store_vector,
)
from qiskit_learnobs.backends.statevector.subcircuits import (
    Factor,
    ProductTree,
    QubitCones,
    build_product_tree,
    check_state_size,
    factorize_pauli,
    get_light_cone,
    merge_cones,
    to_sparse_paulis,
)
from qiskit_learnobs.circuits import Program
from qiskit_learnobs.measurement.plan import mask_nontrivial_paulis
from qiskit_learnobs.observables import Paulis


class ExactPlan:
    """A plan that evaluates each Pauli as a product of independent factors, on subcircuits.

    Args:
        cones: The result of `compute_qubit_cones` for ``program``.
        initial_span: Basis of the support of the loaded amplitudes; empty for ``|0…0>``.
        is_small_batch: See `KernelProgram`.
    """

    def __init__(
        self,
        program: Program,
        cones: QubitCones,
        initial_span: Sequence[int],
        paulis: Paulis,
        is_small_batch: bool,
    ) -> None:
        nontrivial_mask = mask_nontrivial_paulis(program, paulis, 1 not in initial_span).tolist()
        # The factor () is the identity. None marks a Pauli that is always 0 and is not evaluated.
        products: list[Sequence[Factor | None]] = [
            factorize_pauli(pauli, cones) if is_nontrivial else [None if pauli else ()]
            for pauli, is_nontrivial in zip(to_sparse_paulis(paulis), nontrivial_mask, strict=True)
        ]
        leaves = [factor for product in products for factor in product]
        self._tree: ProductTree | None = None
        if len(leaves) > len(paulis):
            leaves = list(dict.fromkeys(leaves))
            indices = {factor: index for index, factor in enumerate(leaves)}
            self._tree = build_product_tree(
                [[indices[f] for f in p] for p in products], len(leaves)
            )
        subcircuits = [
            Subcircuit([Operation(IDENTITY, output=k)]) for k, f in enumerate(leaves) if f == ()
        ]
        factors = {k: factor for k, factor in enumerate(leaves) if factor}
        factor_cones = {k: get_light_cone(factor, cones) for k, factor in factors.items()}
        for cone in sorted(set(factor_cones.values()), key=lambda cone: -cone.num_qubits):
            if cone.num_qubits > limits.MAX_STATE_QUBITS and not _has_small_support(
                cone.build_frame(program), initial_span
            ):
                check_state_size("The light cone of one Pauli", cone.num_qubits, program)
        for cone, keys in merge_cones(factor_cones, limits.MAX_STATE_QUBITS):
            ops = _build_ops(cone.build_frame(program), {k: factors[k] for k in keys}, initial_span)
            subcircuits.append(Subcircuit(ops, len(initial_span)))
        self._program = KernelProgram(subcircuits, program.num_slots, len(leaves), is_small_batch)

    def compute_expectations(self, initial_states: Array, angles: Array) -> Array:
        """Compute ``<P>``, shape (rows, Paulis). See `KernelProgram.simulate_batch`."""
        if self._tree is None:
            return self._program.simulate_batch(EXPECTATIONS, initial_states, angles)
        values = np.empty((len(angles), len(self._tree.roots)))
        self._evaluate_tree(self._tree, initial_states, angles, values, backward=False)
        return values

    def compute_gradient(self, initial_states: Array, angles: Array, cotangent: Array) -> Array:
        """Compute ``Σ_P cotangent[r, P] · ∂<P>/∂angles[r, s]``, shape (rows, slots)."""
        if (tree := self._tree) is not None:
            cotangent = self._evaluate_tree(tree, initial_states, angles, cotangent, backward=True)
        return self._program.simulate_batch(GRADIENT, initial_states, angles, cotangent)

    def _evaluate_tree(
        self,
        tree: ProductTree,
        initial_states: Array,
        angles: Array,
        products: Array,
        backward: bool,
    ) -> Array:
        factors = self._program.simulate_batch(EXPECTATIONS, initial_states, angles)
        arguments = *tree, factors, products, backward
        dispatch_rows(multiply_factors, arguments, len(products), 16 * products.shape[1])
        return factors


def _has_small_support(frame: CliffordFrame, initial_span: Sequence[int]) -> bool:
    """Return whether a wide cone has few enough non-Clifford gates for its state to fit."""
    span = Span(initial_span)
    for rotation in frame.rotations:
        span.add_vector(rotation.pauli.x)
        if len(span.basis) > limits.MAX_STATE_QUBITS:
            return False
    return True


def _build_ops(
    frame: CliffordFrame, factors: dict[int, Factor], initial_span: Sequence[int]
) -> list[Operation]:
    basis_rotations: list[Operation] = []
    paulis = [frame.conjugate_pauli(factor) for factor in factors.values()]
    qubit_paulis = {qubit_pauli for factor in factors.values() for qubit_pauli in factor}
    if len(qubit_paulis) == len(dict(qubit_paulis)) and len(paulis) > 4 * len(qubit_paulis):
        # The factors share a measurement basis: one rotation per qubit merges them into one run.
        basis_rotations, paulis = diagonalize_paulis(paulis)
    expectations = [Operation(pauli, output=k) for k, pauli in zip(factors, paulis, strict=True)]
    return schedule_ops(frame.rotations + basis_rotations, expectations, initial_span)[0]


@kernel
def multiply_factors(
    operands: Indices,
    roots: Indices,
    factors: Array,
    products: Array,
    backward: bool,
    start: int,
    stop: int,
) -> None:
    """Evaluate the `ProductTree` ``(operands, roots)``, or its gradient, on rows ``start:stop``.

    Args:
        factors: Values of the leaves, shape (rows, leaves).
        products: Receives the values of the roots, shape (rows, roots).
        backward: If true, read ``products`` as the roots' cotangent, and overwrite ``factors``
            with the leaves' cotangent.
    """
    num_leaves, num_nodes = factors.shape[1], factors.shape[1] + len(operands)
    values, grads = allocate_vectors(num_nodes), allocate_vectors(num_nodes)
    columns = allocate_vectors(len(roots))
    for row in range(start, stop, NUM_LANES):
        load_rows(factors, row, stop, values)
        for node in range(len(operands)):
            a, b = operands[node, 0], operands[node, 1]
            store_vector(values, num_leaves + node, load_vector(values, a) * load_vector(values, b))
        if not backward:
            for column in range(len(roots)):
                store_vector(columns, column, load_vector(values, roots[column]))
            store_rows(products, row, stop, columns)
            continue
        load_rows(products, row, stop, columns)
        for node in range(num_nodes):
            store_vector(grads, node, make_vector(0.0))
        for column in range(len(roots)):
            root = roots[column]
            store_vector(grads, root, load_vector(grads, root) + load_vector(columns, column))
        for node in range(len(operands) - 1, -1, -1):
            a, b, grad = operands[node, 0], operands[node, 1], load_vector(grads, num_leaves + node)
            store_vector(grads, a, load_vector(grads, a) + grad * load_vector(values, b))
            store_vector(grads, b, load_vector(grads, b) + grad * load_vector(values, a))
        store_rows(factors, row, stop, grads)
