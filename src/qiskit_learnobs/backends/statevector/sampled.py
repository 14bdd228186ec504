"""Sampling from the exact outcome distribution of one measurement basis."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from math import inf, log
from operator import xor

import numpy as np

from qiskit_learnobs.arrays import AnyArray, Array, Codes, Indices
from qiskit_learnobs.backends.base import PauliPubResult
from qiskit_learnobs.backends.statevector.chain import ChainPlan
from qiskit_learnobs.backends.statevector.clifford_frame import diagonalize_paulis, schedule_ops
from qiskit_learnobs.backends.statevector.kernel_program import KernelProgram, Subcircuit
from qiskit_learnobs.backends.statevector.kernels import AMPLITUDES
from qiskit_learnobs.backends.statevector.runtime import MAX_CALL_WORK, dispatch_rows
from qiskit_learnobs.backends.statevector.sampling_kernels import (
    accumulate_probabilities,
    compute_probabilities,
    sample_shots,
)
from qiskit_learnobs.backends.statevector.simd import NUM_LANES
from qiskit_learnobs.backends.statevector.subcircuits import (
    Factor,
    LightCone,
    ProductTree,
    QubitCones,
    build_product_tree,
    check_state_size,
    factorize_pauli,
    get_light_cone,
    has_low_bond_dimension,
    to_sparse_paulis,
)
from qiskit_learnobs.circuits import Program
from qiskit_learnobs.observables import Paulis

MAX_BLOCK_ENTRIES = 2**22  # maximum amplitudes or outcomes in memory, unless one row has more
MIN_MPS_QUBITS = 23  # from this width, a shallow circuit is faster as a matrix product state

_EMPTY_BITS = np.empty((0, 0, 0), np.uint64)
_EMPTY_TREE = build_product_tree([], 0)
# Per Pauli code, the conjugated eigenvectors as rows, up to a factor common to both outcomes.
_BASIS_ROTATIONS = np.array(
    [[[1, 0], [0, 1]], [[1, 1], [1, -1]], [[1, -1j], [1, 1j]], [[1, 0], [0, 1]]]
)


def build_sampling_plan(
    program: Program,
    cones: QubitCones,
    initial_span: Sequence[int],
    paulis: Paulis,
    is_small_batch: bool,
) -> SampledPlan | ChainPlan:
    """Choose how to sample ``paulis``, which share a measurement basis.

    Qubits whose light cones overlap form a group and are sampled jointly. The arguments are those
    of `ExactPlan`.
    """
    if not paulis.share_one_basis:
        raise ValueError(f"paulis must share one measurement basis to be sampled; got {paulis}.")
    (basis,) = to_sparse_paulis(Paulis([paulis.codes.max(axis=0)]))
    groups = {group: get_light_cone(group, cones) for group in factorize_pauli(basis, cones)}
    max_qubits = max(cone.num_qubits for cone in groups.values())
    if max_qubits >= MIN_MPS_QUBITS and not initial_span:
        pruned = program.select_gates(get_light_cone(tuple(basis), cones).get_gate_mask(program))
        if has_low_bond_dimension(pruned):
            return ChainPlan(pruned, paulis)
    check_state_size(
        "The union of overlapping light cones in one measurement basis", max_qubits, program
    )
    return SampledPlan(program, groups, initial_span, paulis, is_small_batch)


class SampledPlan:
    """A plan that rotates each group's state so that an amplitude's index determines the outcome.

    Args:
        groups: Each independent group of measured qubits, with its light cone.
        initial_span: See `ExactPlan`.
        is_small_batch: See `KernelProgram`.
    """

    def __init__(
        self,
        program: Program,
        groups: dict[Factor, LightCone],
        initial_span: Sequence[int],
        paulis: Paulis,
        is_small_batch: bool,
    ) -> None:
        subcircuits, maps, self._num_outcomes = [], [], 0
        for group, cone in groups.items():
            frame = cone.build_frame(program)
            rotations, diagonals = diagonalize_paulis([frame.conjugate_pauli([p]) for p in group])
            ops, span = schedule_ops(frame.rotations + rotations, [], initial_span)
            sign_bits = _pack_bits(p.phase >> 1 for p in diagonals)
            flips = [_pack_bits((p.z & x).bit_count() & 1 for p in diagonals) for x in span.basis]
            subcircuits.append(Subcircuit(ops, len(initial_span)))
            maps.append([len(flips), self._num_outcomes, sign_bits, *accumulate(flips, xor)])
            self._num_outcomes += 1 << len(group)
        self._program = KernelProgram(subcircuits, program.num_slots, 0, is_small_batch)
        maps.sort(key=len)  # KernelProgram orders the states by size
        self._outcome_maps = np.array([m + [0] * (len(maps[-1]) - len(m)) for m in maps], np.intp)
        self._num_amplitudes = sum(1 << outcome_map[0] for outcome_map in maps)
        self._group_widths = np.array([len(group) for group in groups], np.intp)
        self._qubits = [qubit for group in groups for qubit, _ in group]
        self._num_qubits, self._supports = program.num_qubits, paulis.codes[:, self._qubits] != 0
        num_paulis, num_leaves = self._supports.shape
        products = ([leaf for leaf, _ in p] for p in to_sparse_paulis(Paulis(self._supports)))
        self._tree = build_product_tree(products, num_leaves)
        # Work per row: to sample 64 shots, or to sample a count for each joint outcome instead.
        self._work_per_word = (
            sum(32 if w == 1 else 192 * w for w in map(len, groups)) + num_paulis // 2
        )
        signs_fit = num_paulis << num_leaves <= MAX_BLOCK_ENTRIES
        self._multinomial_work = (160 + num_paulis // 8) << num_leaves if signs_fit else inf

    def sample(
        self,
        initial_states: Array,
        angles: Array,
        shots: int,
        rng: np.random.Generator,
        keep_bits: bool,
    ) -> PauliPubResult:
        """Sample ``shots`` shots for each row of ``angles``.

        Args:
            initial_states: See `KernelProgram.simulate_batch`.
            keep_bits: Whether to return the packed bits instead of each Pauli's sample mean.
        """
        (num_paulis, num_leaves), num_words = self._supports.shape, -(-shots // 64)
        means = np.empty((len(angles), 0 if keep_bits else num_paulis))
        bits = (
            np.zeros((len(angles), self._num_qubits, num_words), np.uint64) if keep_bits else None
        )
        work = self._work_per_word * shots // 64 + num_paulis
        use_multinomial = self._multinomial_work < work and not keep_bits
        row_entries = max(self._num_amplitudes, self._num_outcomes, use_multinomial << num_leaves)
        block_size = max(1, MAX_BLOCK_ENTRIES // row_entries)
        for start in range(0, len(angles), block_size):
            rows = slice(start, start + block_size)
            block = means[rows]
            probabilities = np.zeros((len(block), self._num_outcomes))
            compute_probabilities(
                self._program.simulate_batch(AMPLITUDES, initial_states, angles[rows]),
                self._outcome_maps,
                probabilities,
            )
            if use_multinomial:
                block[:] = (
                    rng.multinomial(shots, self._compute_joint_distribution(probabilities))
                    @ self._eigenvalues
                    / shots
                )
                continue
            accumulate_probabilities(self._group_widths, probabilities)
            seeds = rng.bit_generator.random_raw(len(block))
            shape = len(block), num_leaves, num_words
            planes = np.empty(shape, np.uint64) if keep_bits else _EMPTY_BITS
            tree = _EMPTY_TREE if keep_bits else self._tree
            arguments = tree, probabilities, seeds, shots, block, planes
            dispatch_rows(self._sample_rows, arguments, len(block), NUM_LANES * work)
            if bits is not None:
                bits[rows, self._qubits] = planes
        return PauliPubResult(None if keep_bits else means, bits, shots)

    def _sample_rows(
        self,
        tree: ProductTree,
        cdf: Array,
        seeds: AnyArray,
        shots: int,
        means: Array,
        planes: AnyArray,
        start: int,
        stop: int,
    ) -> Iterator[None]:
        """Run `sample_shots` in calls of at most ``MAX_CALL_WORK``, and yield after each."""
        max_call_shots = 64 * max(1, MAX_CALL_WORK // (NUM_LANES * self._work_per_word))
        sums: Array | float = 0.0
        for first_shot in range(0, shots, max_call_shots):
            call_shots = min(max_call_shots, shots - first_shot)
            arguments = cdf, seeds, call_shots, means, planes, first_shot // 64, start, stop
            sample_shots(*tree, self._group_widths, *arguments)
            if shots > max_call_shots:
                sums += call_shots * means[start:stop]
                means[start:stop] = sums / (first_shot + call_shots)
            yield

    def _compute_joint_distribution(self, probabilities: Array) -> Array:
        joint, offset = np.ones((len(probabilities), 1)), 0
        for size in 1 << self._group_widths:
            marginal = probabilities[:, offset : offset + size]
            joint = (marginal[:, :, None] * joint[:, None, :]).reshape(len(probabilities), -1)
            offset += size
        return joint / joint.sum(axis=1, keepdims=True)

    @cached_property
    def _eigenvalues(self) -> Array:
        """Each Pauli's eigenvalue on each joint outcome, shape (outcomes, Paulis)."""
        num_leaves = self._supports.shape[1]
        masks = self._supports @ (1 << np.arange(num_leaves))
        return 1.0 - 2.0 * (np.bitwise_count(np.arange(1 << num_leaves)[:, None] & masks) & 1)


def sample_shadows(
    amplitudes: AnyArray, state_indices: Indices, bases: Codes, rng: np.random.Generator
) -> PauliPubResult:
    """Sample one shot per row of ``bases``.

    Qubits are measured from the highest index down, and each measurement halves the state. Shots
    with equal bases and outcomes so far share the collapsed state, so a shot costs far less than
    one pass over the amplitudes.

    Args:
        amplitudes: Shape (states, 2**qubits).
        state_indices: The row of ``amplitudes`` that each shot measures, shape (shots,).
        bases: Pauli codes of each shot's measurement basis, shape (shots, qubits).
    """
    num_qubits = bases.shape[1]
    bits = np.zeros((len(bases), num_qubits, 1), np.uint64)
    # After d qubits there are up to 6^d branches, with a total of 3^d times the state's size.
    max_shots = max(1, int((MAX_BLOCK_ENTRIES / 2**num_qubits) ** log(6, 3)))
    for state_index, shots in _split_runs(state_indices, max_shots):
        branches = amplitudes[state_index][None]
        indices = np.zeros(shots.stop - shots.start, np.intp)  # the branch of each shot
        for qubit in reversed(range(num_qubits)):
            keys, indices = np.unique(4 * indices + bases[shots, qubit], return_inverse=True)
            rotated = _BASIS_ROTATIONS[keys % 4] @ branches.reshape(len(branches), 2, -1)[keys // 4]
            weights = np.vecdot(rotated, rotated).real[indices]
            outcomes = rng.random(len(indices)) * weights.sum(axis=1) >= weights[:, 0]
            bits[shots, qubit, 0] = outcomes
            branches, indices = rotated.reshape(2 * len(rotated), -1), 2 * indices + outcomes
    return PauliPubResult(None, bits, 1)


def _split_runs(values: Indices, max_length: int) -> Iterator[tuple[int, slice]]:
    """Yield the value and slice of each run of equal values, split at ``max_length``."""
    for run_start, run_stop in pairwise([0, *(np.flatnonzero(np.diff(values)) + 1), len(values)]):
        for start in range(run_start, run_stop, max_length):
            yield values[run_start], slice(start, min(start + max_length, run_stop))


def _pack_bits(bits: Iterable[int]) -> int:
    return sum(bit << index for index, bit in enumerate(bits))
