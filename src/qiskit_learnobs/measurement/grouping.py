"""Selection of measurement bases that cover a list of Paulis.

A basis assigns X, Y or Z to each qubit. It covers a Pauli if they agree on the Pauli's support.
"""

from functools import lru_cache
from itertools import combinations, count, islice
from math import comb

import numpy as np
from scipy.sparse import csr_array

from qiskit_learnobs.arrays import Codes, Indices, Mask
from qiskit_learnobs.observables.paulis import Paulis, Z, distinct

_MAX_SEARCH_STEPS = 1_500  # per attempt to remove one basis
_SEARCH_BUDGET = 3e8  # array elements processed by one local search
_SMALL_PROBLEM_SIZE = 2**13  # Paulis × qubits up to which the greedy cover is always refined too


@lru_cache(maxsize=64)
def select_bases(paulis: Paulis) -> Paulis:
    """Return a small, deterministic set of measurement bases that covers ``paulis``.

    The number of bases is O(log(num_qubits)) for Paulis of bounded weight, and constant for
    windows along a chain. A local search reduces the smallest constructed covering array.

    Args:
        paulis: The Paulis to cover.
    """
    if not len(paulis):
        return paulis
    supports = distinct((paulis.codes > 0).view(np.uint8))[1]
    lower_bound = int(np.bincount(supports).max())  # Paulis of equal support never share a basis
    is_small = paulis.codes.size <= _SMALL_PROBLEM_SIZE
    greedy = _build_greedy_cover(paulis, len(paulis) if is_small else 2 * lower_bound)
    if greedy is not None and is_small:
        greedy = _reduce_cover(greedy, paulis, lower_bound)
    if greedy is not None and len(greedy) == lower_bound:
        return Paulis(greedy)
    colors = _color_qubits(paulis)
    if colors.max() + 1 < paulis.num_qubits:
        # Qubits of one color share no Pauli, so merging them gives a smaller problem.
        merged = np.zeros((len(paulis), colors.max() + 1), np.uint8)
        rows, qubits = np.nonzero(paulis.codes)
        merged[rows, colors[qubits]] = paulis.codes[rows, qubits]
        cover = select_bases(distinct(merged)[0]).codes[:, colors]
    else:
        initial_covers = _build_pairwise_cover(paulis), paulis.codes[:0]
        cover = min((_complete_cover(initial, paulis) for initial in initial_covers), key=len)
    if greedy is not None and len(greedy) <= len(cover):
        return Paulis(greedy if is_small else _reduce_cover(greedy, paulis, lower_bound))
    return Paulis(_reduce_cover(cover, paulis, lower_bound))


def group_by_basis(bases: Paulis, paulis: Paulis) -> list[Indices]:
    """Return, for each basis, the indices of the Paulis that it covers.

    Args:
        bases: The measurement bases.
        paulis: The Paulis to group. One may be in several groups, or in none.
    """
    compatible, qubits = _mask_compatible_codes(paulis), np.arange(paulis.num_qubits)
    return [np.flatnonzero(compatible[basis, qubits].all(axis=0)) for basis in bases.codes]


def _mask_compatible_codes(paulis: Paulis) -> Mask:
    """Return a mask (4, qubits, Paulis): whether the Pauli has I or that code on that qubit."""
    codes = np.ascontiguousarray(paulis.codes.T)
    return (codes == 0) | (codes == np.arange(4, dtype=np.uint8)[:, None, None])


def _build_greedy_cover(paulis: Paulis, max_bases: int) -> Codes | None:
    """Fill each basis with Paulis by decreasing weight; return None beyond ``max_bases``."""
    by_weight = paulis[np.argsort(-paulis.weights, kind="stable")]
    codes, compatible = by_weight.codes, _mask_compatible_codes(by_weight)
    used_codes = [np.unique(column[column > 0]) if column.any() else [Z] for column in codes.T]
    uncovered = np.ones(len(codes), dtype=bool)
    bases: list[Codes] = []
    while uncovered.any():
        if len(bases) == max_bases:
            return None
        basis = np.zeros(paulis.num_qubits, dtype=np.uint8)
        feasible, num_unassigned = uncovered.copy(), by_weight.weights.copy()
        while not basis.all() and (candidates := feasible & (num_unassigned > 0)).any():
            pauli = codes[candidates.argmax()]
            for qubit in np.flatnonzero((pauli > 0) & (basis == 0)):
                basis[qubit] = pauli[qubit]
                feasible &= compatible[pauli[qubit], qubit]
                num_unassigned -= ~compatible[0, qubit]
        # Unassigned qubits cycle through their codes, so that more Paulis are covered twice.
        for qubit in np.flatnonzero(basis == 0):
            basis[qubit] = used_codes[qubit][len(bases) % len(used_codes[qubit])]
        uncovered &= ~feasible
        bases.append(basis)
    return np.array(bases)


def _color_qubits(paulis: Paulis) -> Indices:
    """Color the qubits greedily, so that no Pauli acts on two qubits of one color."""
    support = csr_array(paulis.codes > 0)
    adjacency, colors = (support.T @ support).toarray(), np.zeros(paulis.num_qubits, np.intp)
    for qubit in range(paulis.num_qubits):
        neighbor_colors = colors[:qubit][adjacency[qubit, :qubit]]
        colors[qubit] = np.bincount(neighbor_colors, minlength=qubit + 1).argmin()
    return colors


def _build_pairwise_cover(paulis: Paulis) -> Codes:
    """Build a strength-2 covering array over the codes of the Paulis that mix X, Y or Z."""
    num_qubits, codes = paulis.num_qubits, paulis.codes
    mixed = codes[((codes != codes.max(axis=1, keepdims=True)) & (codes > 0)).any(axis=1)]
    alphabet = np.unique(mixed[mixed > 0])
    if len(alphabet) == 2:
        # Subsets of equal size that exclude row 0 and hold over half of the other rows: any two
        # intersect, and neither contains the other.
        num_rows = next(n for n in count(4) if comb(n - 1, -(-n // 2)) >= num_qubits)
        subsets = list(islice(combinations(range(1, num_rows), -(-num_rows // 2)), num_qubits))
        pattern = np.zeros((num_rows, num_qubits), np.intp)
        np.put_along_axis(pattern, np.transpose(subsets), 1, axis=0)
        return alphabet[pattern]
    if len(alphabet) < 2:
        return codes[:0]
    # Two qubits differ in some base-3 digit d, so the rows a + b·d give them every unequal pair.
    powers = 3 ** np.arange(len(np.base_repr(num_qubits - 1, 3)))
    digits = np.arange(num_qubits) // powers[:, None] % 3
    slopes = np.vstack([0 * digits[:1], digits, 2 * digits])
    return alphabet[(slopes[:, None] + np.arange(3)[:, None]).reshape(-1, num_qubits) % 3]


def _complete_cover(initial: Codes, paulis: Paulis) -> Codes:
    """Append bases to ``initial`` until it covers ``paulis``.

    Each qubit gets the code that maximizes the expected coverage under random codes on the later
    qubits. Every basis therefore covers at least the fraction that a random one does on average.
    """
    uncovered = np.ones(len(paulis), bool)
    for covered in group_by_basis(Paulis(initial), paulis):
        uncovered[covered] = False
    remaining, bases = paulis[uncovered], list(initial)
    qubit_rows = [np.flatnonzero(column) for column in remaining.codes.T]
    qubit_codes = [column[rows] for column, rows in zip(remaining.codes.T, qubit_rows, strict=True)]
    missing = np.ones(len(remaining), bool)
    while missing.any():
        weights = remaining.weights - remaining.weights[missing].min()
        probabilities = np.where(missing, 3.0 ** -np.clip(weights, 0, 300), 0)
        basis = np.full(paulis.num_qubits, Z, np.uint8)
        for qubit, (rows, codes) in enumerate(zip(qubit_rows, qubit_codes, strict=True)):
            if (prior := probabilities[rows]).any():
                basis[qubit] = np.bincount(codes, prior).argmax()
                probabilities[rows] = 3 * np.minimum(prior, 1e300) * (codes == basis[qubit])
        missing &= probabilities == 0
        bases.append(basis)
    return np.array(bases)


def _reduce_cover(bases: Codes, paulis: Paulis, lower_bound: int) -> Codes:
    rng, budget = np.random.default_rng(0), _SEARCH_BUDGET
    while len(bases) > lower_bound and budget > 0:
        reduced, budget = _remove_last_basis(bases, paulis.codes, rng, budget)
        if reduced is None:
            break
        bases = reduced
    return bases


def _remove_last_basis(
    bases: Codes, codes: Codes, rng: np.random.Generator, budget: float
) -> tuple[Codes | None, float]:
    """Drop the last basis and repair the cover by tabu search; return it or None, and the budget.

    Each step writes an uncovered Pauli into the basis where it leaves the fewest Paulis uncovered.
    """
    bases = bases[:-1].copy()
    budget -= len(bases) * codes.size
    if budget < 0:
        return None, budget
    support = codes > 0
    conflicts = np.array([((codes != basis) & support).sum(axis=1) for basis in bases], np.int16)
    cover_counts = (conflicts == 0).sum(axis=0)
    changed_at = np.full(bases.shape, -_MAX_SEARCH_STEPS)
    for step in range(_MAX_SEARCH_STEPS):
        uncovered = np.flatnonzero(cover_counts == 0)
        if not len(uncovered):
            return bases, budget
        pauli = codes[uncovered[rng.integers(len(uncovered))]]
        qubits = np.flatnonzero(pauli)
        affected = np.flatnonzero(support[:, qubits].any(axis=1))
        old_conflicts = conflicts[:, affected]
        new_conflicts = old_conflicts.copy()
        for qubit in qubits:
            qubit_codes = codes[affected, qubit]
            new_conflicts += qubit_codes == bases[:, qubit, None]
            new_conflicts -= qubit_codes == pauli[qubit]
        gain = (new_conflicts == 0).astype(np.int16) - (old_conflicts == 0)
        differs = bases[:, qubits] != pauli[qubits]
        is_tabu = (differs & (changed_at[:, qubits] >= step - 3)).any(axis=1)
        cost = (cover_counts[affected] + gain == 0).sum(axis=1) + len(codes) * is_tabu
        best = np.argmin(cost + rng.random(len(cost)))
        changed_at[best, qubits[differs[best]]] = step
        bases[best, qubits] = pauli[qubits]
        conflicts[best, affected] = new_conflicts[best]
        cover_counts[affected] += gain[best]
        budget -= 8 * new_conflicts.size + len(codes) + 5e4
        if budget < 0:
            break
    return None, budget
