"""What happens to features before they reach the circuit."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from qiskit_learnobs.arrays import Array, Mask

ROWS_AT_ONCE = 8_192


def _unused() -> Array:
    return np.empty(0)


@dataclass(frozen=True, eq=False)
class Encoding:
    """The map from features to a circuit's inputs. An empty array skips its step.

    With ``z = clip((X − center) / scale, ±limit)``, the inputs are ``z @ projection``. If there is
    an ``offset``, they are instead the arcsines of ``clip(z @ projection + offset, ±1)`` where
    ``straight`` is 1, and elsewhere of ``tanh(u @ projection + u² @ squares + offset)``, for
    ``u = arcsinh(z)``.

    Attributes:
        center, scale, limit: Shaped (features,).
        projection, squares: Shaped (features, inputs).
        offset, straight: Shaped (inputs,).
        bounds: Shaped (2, features): the least and the greatest value that X is clipped to first.
        ridge: Entry w is a penalty on Paulis of w qubits, which every convex fit adds to its own.
            It makes up for a projection that has fitted the training targets.
    """

    center: Array
    scale: Array
    limit: Array = field(default_factory=_unused)
    projection: Array = field(default_factory=_unused)
    offset: Array = field(default_factory=_unused)
    straight: Array = field(default_factory=_unused)
    squares: Array = field(default_factory=_unused)
    bounds: Array = field(default_factory=_unused)
    ridge: Array = field(default_factory=_unused)

    @classmethod
    def identity(cls, num_features: int) -> Encoding:
        return cls(np.zeros(num_features), np.ones(num_features))

    @classmethod
    def standard(cls, X: Array, sample_weight: Array | None = None) -> Encoding:
        """To mean 0 and variance 1.

        A constant feature is ignored from then on, unless all are (as in a single row).
        """
        if sample_weight is not None:
            X, sample_weight = X[sample_weight > 0], sample_weight[sample_weight > 0]
        size = np.maximum(np.abs(X).max(axis=0), np.finfo(float).tiny)
        unit = X / size  # so that squares neither overflow nor vanish
        unit -= (first := unit[0].copy())  # so that a constant's deviation is exactly 0
        mean = np.average(unit, axis=0, weights=sample_weight)
        deviation = np.sqrt(np.average((unit - mean) ** 2, axis=0, weights=sample_weight))
        varies = deviation > 1e-15
        kept = varies | ~varies.any()
        limits = np.where(kept, np.finfo(float).max, 0.0)
        return cls(
            center=(first + mean) * size,
            scale=np.where(varies, deviation * size, 1.0),
            limit=np.empty(0) if kept.all() else limits,
        )

    @classmethod
    def robust(cls, X: Array) -> Encoding:
        """To median 0, with a normal feature's deviation at a half, as judged by the quartiles."""
        low, center, high = np.quantile(X, [0.25, 0.5, 0.75], axis=0)
        standard = cls.standard(X)
        spread = (high - low) / 1.35
        scale = np.where(spread > 0, np.maximum(spread, 1e-9 * standard.scale), standard.scale)
        return cls(center, 2 * scale)

    def __call__(self, X: ArrayLike) -> Array:
        """The circuit's inputs for ``X``, shaped (rows, features)."""
        rows = np.asarray(X, dtype=np.float64)
        if rows.ndim != 2 or len(rows) <= ROWS_AT_ONCE:
            return self._inputs(rows)
        inputs = np.empty((len(rows), self._inputs(rows[:1]).shape[1]))
        for first in range(0, len(rows), ROWS_AT_ONCE):
            inputs[first : first + ROWS_AT_ONCE] = self._inputs(rows[first : first + ROWS_AT_ONCE])
        return inputs

    def _inputs(self, rows: Array) -> Array:
        if self.bounds.size:
            rows = np.clip(rows, *self.bounds)
        scaled = (rows - self.center) / self.scale
        if self.limit.size:
            np.clip(scaled, -self.limit, self.limit, out=scaled)
        if not self.offset.size:
            return scaled @ self.projection if self.projection.size else scaled
        return np.arcsin(saturate(self.sums(scaled), self.straight > 0))

    def sums(self, scaled: Array) -> Array:
        """What `saturate` turns into the sines of the inputs, for scaled features."""
        straight = self.straight > 0
        if straight.all():
            return scaled @ self.projection + self.offset
        bent = np.arcsinh(scaled)
        sums = bent @ self.projection + bent**2 @ self.squares
        sums[..., straight] = scaled @ self.projection[:, straight]
        return sums + self.offset


def saturate(sums: Array, straight: Mask) -> Array:
    """Bring ``sums`` (rows, inputs) within ±1, in place: by clipping if straight, else by tanh."""
    np.tanh(sums, out=sums, where=~straight)
    return np.clip(sums, -1, 1, out=sums)
