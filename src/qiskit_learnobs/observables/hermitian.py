"""One Hermitian on k qubits, as the paper's reals, as a matrix and as Pauli coefficients.

All functions act on the last axes. Coefficient ``t`` belongs to the Pauli whose letter on qubit
``q`` is base-4 digit ``q`` of ``t``. No conversion drops a term, however small.
"""

from math import isqrt

import numpy as np

from qiskit_learnobs.arrays import AnyArray, Array, Complex

PAULI_MATRICES = np.array(
    [[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]]
)
TOLERANCE = 1e-10  # relative to the largest entry, for what must vanish but for rounding


def reals_to_matrix(reals: Array) -> Complex:
    """All ``d``, then ``a``, then ``c``, with ``B_kl = a_kl + i·c_kl`` above the diagonal."""
    size = isqrt(reals.shape[-1])
    rows, columns = np.triu_indices(size, 1)
    d, a, c = np.split(reals, [size, size + len(rows)], axis=-1)
    matrix = np.zeros((*reals.shape[:-1], size, size), dtype=complex)
    matrix[..., range(size), range(size)] = d
    matrix[..., rows, columns] = a + 1j * c
    matrix[..., columns, rows] = a - 1j * c
    return matrix


def matrix_to_reals(matrix: Complex) -> Array:
    rows, columns = np.triu_indices(matrix.shape[-1], 1)
    upper = matrix[..., rows, columns]
    return np.concatenate([matrix.diagonal(0, -2, -1).real, upper.real, upper.imag], axis=-1)


def matrix_to_coefficients(matrix: Complex) -> Array:
    """``c_P = Tr(P·B) / 2^k``."""
    k = matrix.shape[-1].bit_length() - 1
    paired = matrix.reshape(-1, *[2] * (2 * k)).transpose(_pairing(k))
    entries = paired.reshape(*matrix.shape[:-2], 4**k)
    return on_each_qubit(PAULI_MATRICES.reshape(4, 4).conj() / 2, entries).real


def coefficients_to_matrix(coefficients: Array) -> Complex:
    """``B = Σ_P c_P·P``."""
    k = (coefficients.shape[-1].bit_length() - 1) // 2
    paired = on_each_qubit(PAULI_MATRICES.reshape(4, 4).T, coefficients).reshape(-1, *[2] * (2 * k))
    return paired.transpose(np.argsort(_pairing(k))).reshape(*coefficients.shape[:-1], 2**k, 2**k)


def bloch_rotation(unitary: Complex) -> Array:
    """The 3×3 matrix ``R`` over X, Y and Z with ``U†·σ_a·U = Σ_b R_ab·σ_b``."""
    sigma = PAULI_MATRICES[1:]
    return np.einsum("aij,bji->ab", sigma, unitary @ sigma @ unitary.conj().T).real / 2


def walsh_hadamard(values: Array) -> Array:
    """``out[m] = Σ_i (-1)^popcount(i & m) · values[i]``: Z-string coefficients to a diagonal."""
    return on_each_qubit(np.array([[1.0, 1.0], [1.0, -1.0]]), values)


def on_each_qubit(factor: AnyArray, vectors: AnyArray) -> AnyArray:
    """Multiply by a Kronecker power of ``factor``, without forming it."""
    base, size = len(factor), vectors.shape[-1]
    result, done = vectors, 1
    while done < size:
        result = factor @ result.reshape(-1, size // base, base).swapaxes(1, 2)
        done *= base
    return result.reshape(vectors.shape)


def is_negligible(residue: AnyArray, whole: AnyArray) -> bool:
    return np.abs(residue).max(initial=0) <= TOLERANCE * max(1.0, np.abs(whole).max(initial=0))


def _pairing(k: int) -> list[int]:
    """The axis order that puts each qubit's row bit next to its column bit."""
    return [0, *(1 + qubit + side for qubit in range(k) for side in (0, k))]
