"""The kinds of qubit that the default model is made of, placed to suit the training rows.

A qubit's <Z> is either *straight*, and so linear in the features over more than the training
range, or a *step*, shaped as tanh. Neither wraps round.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from scipy.special import ndtri

from qiskit_learnobs.arrays import Array, Mask
from qiskit_learnobs.estimators.design_projection import (
    PROJECTION_ROWS,
    dependence,
    directions,
    relevance,
)
from qiskit_learnobs.estimators.encoding import Encoding
from qiskit_learnobs.training.convex import Search
from qiskit_learnobs.training.convex_rows import Rows, sample_rows

SPARE = 2  # qubits beyond the dimensions; a qubit cannot be squared, but two can be multiplied
REACH = 0.65  # the <Z> of a straight qubit at the ends of the training range
SCATTER = 0.6  # of the steps' midpoints, as a share of the data's
RADIUS_SLOPE = 0.7  # the deviation of that step's argument
PROJECTION_ENTRIES = 4_000_000


@dataclass(frozen=True, eq=False)
class Qubits:
    """Some columns of an `Encoding`, whose fields these are.

    ``leak`` (rows, qubits) is what the sums of the rows in hand would gain, had each row's target
    been left out when the columns were worked out.
    """

    projection: Array
    squares: Array
    offset: Array
    straight: Mask
    leak: Array

    def __len__(self) -> int:
        return len(self.offset)

    def __add__(self, other: Qubits) -> Qubits:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Qubits(*map(np.hstack, pairs))

    def resized(self, width: int) -> Qubits:
        """The first ``width`` of them, or copies in turn if there are fewer."""
        return Qubits(*(each[..., np.arange(width) % len(self)] for each in vars(self).values()))


class QubitMaker:
    """Makes qubits for some distinct training rows.

    Attributes:
        rows: Those rows, or a sample if they are many, with their features scaled.
        bounds: The least and the greatest value of each feature, among all the rows.
        features: How many features vary.
    """

    def __init__(self, rows: Rows, loss: str) -> None:
        self._all, self._loss = rows.values, loss
        most = min(PROJECTION_ROWS, max(PROJECTION_ENTRIES // self._all.shape[1], 2_000))
        some = rows.take(*sample_rows(rows, most))
        self._scaling = Encoding.robust(some.values)
        self.rows = some._replace(values=self._scaling(some.values))
        self.bounds = np.array([self._all.min(axis=0), self._all.max(axis=0)])
        self._bent = np.arcsinh(self.rows.values)
        self._unit, self._factors = _standardised(self._bent)
        self.features = int(np.count_nonzero(self._factors))

    def encoding(self, qubits: Qubits) -> Encoding:
        return replace(
            self._scaling,
            projection=qubits.projection,
            squares=qubits.squares,
            offset=qubits.offset,
            straight=qubits.straight.astype(float),
        )

    def axes(self) -> Qubits:
        """A straight qubit for each feature that varies."""
        axes = np.arange(len(self._factors))[:, None] == np.flatnonzero(self._factors)
        return self._straight(1.0 * axes, np.zeros((len(self._bent), self.features)))

    def trend(self, most: int) -> Qubits:
        """Straight qubits that span a linear model's outputs, or the ``most`` that vary most."""
        return self._trend.resized(min(most, len(self._trend)))

    def discriminants(self, most: int) -> Qubits:
        """Like `trend`, by least squares. For classes those are Fisher's directions."""
        qubits = self._linear("squared_error")
        return qubits.resized(min(most, len(qubits)))

    def steps(self, width: int, slope: float, sloped: bool = True) -> Qubits:
        """Steps along evenly spread `directions`, whose arguments have a deviation of ``slope``."""
        first = self._leading(width)
        if self.features > 4 and width - len(first) > 6:
            first += self._radius()
        width -= len(first)
        rank = max(min(self.features, width - min(SPARE, width // 4)), 1)
        found = directions(self._unit, self.rows.targets, self.rows.weight, rank, sloped)
        rank = max(int(found.projection.any(axis=0).sum()), 1)
        frame = _frame(rank, width)
        projection = self._factors[:, None] * found.projection[:, :rank] @ frame
        sums = self._bent @ projection
        gain = slope / max(np.sqrt(sums.var(axis=0).mean()), 1e-12)
        places = (0.5 + np.arange(width) * (np.sqrt(5) - 1) / 2) % 1  # evenly spread, in no order
        midpoints = sums.mean(axis=0) + SCATTER * sums.std(axis=0) * ndtri(0.05 + 0.9 * places)
        steps = self._steps(gain * projection, -gain * midpoints)
        return first + replace(steps, leak=gain * found.leak[:, :rank] @ frame)

    def thresholds(self, width: int) -> Qubits | None:
        """Steps of one feature each, more for a feature that tells more. None if none qualifies."""
        first = self._leading(width)
        width -= len(first)
        told, matters = dependence(self._bent, self.rows.targets, self.rows.weight)
        # The best of many idle features would look good in validation too.
        open_to = (self._factors > 0) & (matters | (self.features <= width))
        if not open_to.any():
            return None
        gaps = np.count_nonzero(np.diff(np.sort(self._bent, axis=0), axis=0), axis=0)
        turns = np.arange(width)[:, None]
        claims = open_to * ((turns < gaps) * told**0.25 + 1e-6) / (turns + 0.5)
        order = np.argsort(-claims.ravel().astype(np.float32), kind="stable")
        feature_of = np.sort(order[:width] % len(told))
        projection, offset = np.zeros((len(told), width)), np.zeros(width)
        for feature, count in zip(*np.unique(feature_of, return_counts=True), strict=True):
            column, places = self._bent[:, feature], (np.arange(count) + 0.5) / count
            low, high = np.quantile(column, [0.02, 0.98])
            midpoints = (np.quantile(column, places) + low + places * (high - low)) / 2
            gain = count**0.75 * self._factors[feature]
            projection[feature, feature_of == feature] = gain
            offset[feature_of == feature] = -gain * midpoints
        return first + self._steps(projection, offset)

    def _leading(self, width: int) -> Qubits:
        """Steps level off, so a quantity keeps its trend beside them."""
        if self._loss == "squared_error":
            return self.trend(width // 4)
        return self._steps(np.zeros((len(self._factors), 0)), np.zeros(0))

    def _steps(self, projection: Array, offset: Array) -> Qubits:
        leak = np.zeros((len(self._bent), len(offset)))
        return Qubits(projection, 0 * projection, offset, np.zeros(len(offset), bool), leak)

    def _radius(self) -> Qubits:
        """A step in the squared distance from the centre, which pairs need many qubits to form."""
        weights, centre = self._factors[:, None] ** 2, self._bent.mean(axis=0)
        radii = np.sum(self._unit**2, axis=1)
        gain = RADIUS_SLOPE / max(1.25 * np.mean(np.abs(radii - np.median(radii))), 1.0)
        offset = gain * (centre**2 @ weights - np.median(radii))
        step = self._steps(-2 * gain * centre[:, None] * weights, offset)
        return replace(step, squares=gain * weights)

    @cached_property
    def _trend(self) -> Qubits:
        return self._linear(self._loss)

    def _linear(self, loss: str) -> Qubits:
        unit, factors = _standardised(self.rows.values)
        weights = relevance(unit, self.rows.targets, self.rows.weight)
        kept = np.flatnonzero(weights)
        rows = self.rows._replace(values=np.c_[np.ones(len(unit)), (unit * weights)[:, kept]])
        lengths = np.minimum(np.arange(len(kept) + 1), 1)
        free = np.ones((rows.targets.shape[1], len(lengths)), dtype=bool)
        search = Search(rows, free, lengths, loss, np.zeros((3, len(lengths))))
        fit = search.whole.polished(search.run()[2])
        outputs = rows.values @ fit.coefficients.T
        centred = outputs - outputs.mean(axis=0)
        if loss == "cross_entropy" and len(free) > 2:
            centred -= centred.mean(axis=1, keepdims=True)
        _, sizes, turn = np.linalg.svd(centred, full_matrices=False)
        turn = turn[: max(np.sum(sizes > 1e-6 * sizes[0] + 1e-9), 1)].T * (sizes[0] > 1e-9)
        turn *= np.sign(np.cos(np.arange(len(turn))) @ turn)
        projection = np.zeros((len(factors), turn.shape[1]))
        projection[kept] = (factors * weights)[kept, None] * fit.coefficients[:, 1:].T @ turn
        return self._straight(projection, (fit.outputs.T - outputs) @ turn)

    def _straight(self, projection: Array, leak: Array) -> Qubits:
        """Qubits that take the range of all the training rows to ±`REACH`."""
        sums = replace(self._scaling, projection=projection)(self._all)
        low, high = sums.min(axis=0), sums.max(axis=0)
        gain = 2 * REACH / np.where(high > low, high - low, np.inf)
        offset, straight = -gain * (low + high) / 2, np.ones(len(gain), bool)
        return Qubits(gain * projection, 0 * projection, offset, straight, gain * leak)


def _standardised(values: Array) -> tuple[Array, Array]:
    """Centred columns with a deviation of 1, and the factors that give it: 0 for a constant."""
    centred = values - values.mean(axis=0)
    deviation = centred.std(axis=0)
    factors = 1 / np.where(deviation > 1e-12, deviation, np.inf)
    return centred * factors, factors


@cache
def _frame(dimensions: int, count: int) -> Array:
    """Unit columns, as far from parallel as descent on ``Σ (u·v)⁴`` gets them."""
    if count == dimensions:
        return np.eye(count)
    vectors = np.random.default_rng(0).normal(size=(dimensions, count))
    for _ in range(300 if dimensions > 1 and count <= 64 else 0):  # more are even enough as drawn
        vectors /= np.linalg.norm(vectors, axis=0)
        overlaps = vectors.T @ vectors - np.eye(count)
        vectors -= min(0.2, dimensions / count) * vectors @ overlaps**3
    return vectors / np.linalg.norm(vectors, axis=0)
