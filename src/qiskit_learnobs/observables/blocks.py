"""The linear maps from a block's parameters to its Pauli coefficients.

Each has orthogonal columns, so its transpose is its inverse times the columns' squared lengths.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.sparse import csr_array

from qiskit_learnobs.arrays import Array, Codes, Indices
from qiskit_learnobs.observables import hermitian
from qiskit_learnobs.observables.paulis import X, Y, Z

Linear = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Block:
    """Paulis ``codes`` on some qubits, whose coefficients are linear in ``size`` parameters."""

    codes: Codes
    size: int
    to_coefficients: Linear
    to_parameters: Linear
    transpose: Linear


@cache
def whole(k: int) -> Block:
    """Any Hermitian on ``k`` qubits, by the paper's ``4^k`` reals."""
    squared_lengths = np.where(np.arange(4**k) < 2**k, 1.0, 2.0) / 2**k
    return _block(
        _digits(4, k),
        lambda reals: hermitian.matrix_to_coefficients(hermitian.reals_to_matrix(reals)),
        lambda terms: hermitian.matrix_to_reals(hermitian.coefficients_to_matrix(terms)),
        squared_lengths,
    )


@cache
def diagonal(k: int) -> Block:
    """A diagonal matrix on ``k`` qubits, by its ``2^k`` eigenvalues."""
    return _block(
        _digits(2, k) * np.uint8(Z),
        lambda eigenvalues: hermitian.walsh_hadamard(eigenvalues) / 2**k,
        hermitian.walsh_hadamard,
        np.full(2**k, 0.5**k),
    )


def listed(codes: Codes) -> Block:
    """Given Paulis, by their coefficients."""
    return Block(codes, len(codes), np.asarray, np.asarray, np.asarray)


def summed(groups: Sequence[Sequence[int]], width: int) -> Block:
    """A `whole` Hermitian on each group of the ``width`` qubits, with its parameters in turn."""
    lengths = np.array([len(group) for group in groups])
    codes = np.zeros(((4**lengths).sum(), width), np.uint8)
    for group, part in zip(groups, np.split(codes, np.cumsum(4**lengths)), strict=False):
        part[:, group] = whole(len(group)).codes
    places = {int(k): np.flatnonzero(np.repeat(lengths, 4**lengths) == k) for k in set(lengths)}

    def each(choose: Callable[[Block], Linear]) -> Linear:
        def apply(vectors: Array) -> Array:
            result = np.empty(vectors.shape)
            for k, columns in places.items():
                mapped = choose(whole(k))(vectors[:, columns].reshape(-1, 4**k))
                result[:, columns] = mapped.reshape(len(vectors), -1)
            return result

        return apply

    return Block(
        codes,
        len(codes),
        each(lambda block: block.to_coefficients),
        each(lambda block: block.to_parameters),
        each(lambda block: block.transpose),
    )


def chain(num_qubits: int, locality: int, period: int) -> Block:
    """The identity, and then a parameter for each pattern and each start below ``period``.

    A pattern is a string of ``locality`` letters whose first is not I. Its parameter weighs the
    mean over the places start, start + period, ... at which it lies within the chain.
    """
    patterns = _digits(4, locality)
    patterns = patterns[patterns[:, 0] > 0]
    lengths = locality - (patterns[:, ::-1] > 0).argmax(axis=1)
    place, pattern = np.nonzero(np.arange(num_qubits)[:, None] + lengths <= num_qubits)
    codes = np.zeros((1 + len(place), num_qubits + locality), np.uint8)
    np.put_along_axis(codes[1:], place[:, None] + np.arange(locality), patterns[pattern], axis=1)
    owners = np.append(0, 1 + place % period * len(patterns) + pattern)
    shares, size = 1 / np.bincount(owners)[owners], 1 + period * len(patterns)
    sums = csr_array((np.ones(len(owners)), (owners, np.arange(len(owners)))), (size, len(owners)))
    return Block(
        codes[:, :num_qubits],
        size,
        lambda parameters: parameters.take(owners, axis=1) * shares,
        lambda terms: (sums @ terms.T).T,
        lambda terms: (sums @ (terms * shares).T).T,
    )


def _block(codes: Codes, forward: Linear, inverse: Linear, squared_lengths: Array) -> Block:
    size = len(codes)
    if size > 256:
        return Block(codes, size, forward, inverse, lambda terms: inverse(terms) * squared_lengths)
    # For small blocks one matrix product is far quicker than the fast transform.
    matrix = forward(np.eye(size))
    # A matrix entry (i, j) reaches only the Paulis that flip the bits i ^ j.
    flips = ((codes == X) | (codes == Y)) @ (1 << np.arange(codes.shape[1]))
    reached = flips[(matrix != 0).argmax(axis=1)]
    return Block(
        codes, size, _product(matrix, reached, flips), inverse, _product(matrix.T, flips, reached)
    )


def _product(matrix: Array, row_groups: Indices, column_groups: Indices) -> Linear:
    """``v @ matrix``, where only rows and columns of the same group meet. All are equally large."""
    if len(matrix) <= 64 or not row_groups.any():
        dense = matrix.copy()
        return lambda v: v.dot(dense)
    rows, columns = (np.argsort(g).reshape(g.max() + 1, -1) for g in (row_groups, column_groups))
    parts, order = matrix[rows[:, :, None], columns[:, None]], np.argsort(columns, axis=None)
    return lambda v: np.vecmat(v.take(rows, axis=1), parts).reshape(v.shape).take(order, axis=1)


def _digits(base: int, k: int) -> Codes:
    return (np.arange(base**k)[:, None] // base ** np.arange(k) % base).astype(np.uint8)
