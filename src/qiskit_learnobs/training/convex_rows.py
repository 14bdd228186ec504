"""Weighted rows: merging those that repeat, and picking some of very many.

Everything here depends on what the rows hold and weigh, and not on their order. That is why a
weight of 3 equals three copies, and a weight of 0 equals none.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from qiskit_learnobs.arrays import AnyArray, Array, Indices

ENTRIES_AT_ONCE = 2**20
RECURRING_SHARE, RECURRING_COPIES = 0.05, 5


class Rows(NamedTuple):
    """Distinct rows, each with the mean target and the total weight of its copies.

    Attributes:
        weight: Has a mean of 1.
        held: The part of that weight which validation leaves out. That is all of it, but for a row
            so common that new data will hold it too, such as a level of a category.
        averaged: The mean number of copies that were averaged into a row.
    """

    values: Array
    targets: Array
    weight: Array
    held: Array
    averaged: float = 1.0

    def take(self, rows: Indices, chances: Array) -> Rows:
        """Some rows, which stand for all if each was drawn with its entry of ``chances``."""
        weight, held = self.weight[rows] / chances, self.held[rows] / chances
        mean = weight.mean()
        return Rows(
            self.values[rows], self.targets[rows], weight / mean, held / mean, self.averaged
        )


def row_groups(values: Array) -> Indices:
    """A label from 0 up for each row, equal for equal rows and blind to the rows' order."""
    values = np.asarray(values, dtype=np.float64).reshape(len(values), -1)
    odd = np.random.default_rng(0).integers(2**63, size=(2, values.shape[1]), dtype=np.uint64)
    odd = 2 * odd + 1
    keys = np.empty(len(values), dtype=np.uint64)
    for some in blocks(*values.shape):
        mixed = (values[some] + 0.0).view(np.uint64)  # adding 0 turns -0 into 0
        mixed ^= mixed >> 32
        mixed *= odd[0]
        mixed ^= mixed >> 29
        keys[some] = mixed @ odd[1]
    return np.unique(keys, return_inverse=True)[1]


def blocks(rows: int, columns: int) -> list[slice]:
    """Runs of rows that are small enough to copy."""
    size = max(ENTRIES_AT_ONCE // max(columns, 1), 1)
    return [slice(first, first + size) for first in range(0, rows, size)]


def merge_rows(
    values: Array,
    targets: Array,
    sample_weight: Array | None = None,
    groups: AnyArray | None = None,
    class_weight: Array | None = None,
) -> Rows:
    """One row for each of ``groups``, which by default are the sets of equal rows.

    If nothing repeats or is dropped, ``values`` is not copied.
    """
    copies = np.ones(len(values)) if sample_weight is None else np.asarray(sample_weight, float)
    weight = copies if class_weight is None else copies * (targets @ class_weight)
    if not (np.isfinite(weight).all() and weight.min() >= 0 and weight.max() > 0):
        raise ValueError("Weights must be finite and not negative, and not all zero.")
    kept = np.flatnonzero(weight)
    labels = row_groups(values) if groups is None else np.asarray(groups)
    _, first, labels = np.unique(labels[kept], return_index=True, return_inverse=True)
    averaged = 1.0
    if len(first) < len(values):
        totals = np.bincount(labels, weight[kept])
        shares = weight[kept] / totals[labels]
        mean = csr_array((shares, (labels, kept)), shape=(len(first), len(values)))
        values = values[kept[first]] if groups is None else mean @ values
        if groups is not None:
            averaged = float(totals.sum() / (weight[kept] @ shares))
        targets, weight, copies = mean @ targets, totals, np.bincount(labels, copies[kept])
    weight = weight / weight.mean()
    most = max(RECURRING_COPIES, RECURRING_SHARE * copies.sum())
    return Rows(values, targets, weight, weight * np.minimum(most / copies, 1), averaged)


def sample_rows(rows: Rows, count: int) -> tuple[Indices, Array]:
    """About ``count`` rows, and the chance that each had. Rare targets are favoured."""
    if len(rows.values) <= count:
        return np.arange(len(rows.values)), np.ones(len(rows.values))
    chances = sampling_chances(rows.weight * rarity(rows.targets, rows.weight), count)
    # Rounding keeps the order the same where a sum differs in its last digits.
    order = np.argsort(rows.values.sum(axis=1).astype(np.float32), kind="stable")
    taken = order[systematic_sample(chances[order])]
    return taken, chances[taken]


def rarity(targets: Array, weight: Array) -> Array:
    """At least 1 for each row, and more the further its targets lie from their mean."""
    squares = (targets - np.average(targets, axis=0, weights=weight)) ** 2
    variances = np.average(squares, axis=0, weights=weight)
    return np.sqrt(1 + (squares / np.maximum(variances, 1e-20)).mean(axis=1))


def sampling_chances(sizes: Array, count: int) -> Array:
    """Probabilities that sum to about ``count``, in proportion to ``sizes`` but at most 1."""
    factor = count / sizes.sum()
    for _ in range(8):
        factor *= count / np.minimum(factor * sizes, 1).sum()
    return np.minimum(factor * sizes, 1)


def systematic_sample(chances: Array) -> Indices:
    """The places at which the running sum of ``chances`` passes a whole number."""
    return np.flatnonzero(np.diff(np.floor(np.cumsum(chances) + 0.382), prepend=0))
