"""The directions in feature space that a circuit gets to see.

They come from second and third moments of the features and targets, in closed form.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from qiskit_learnobs.arrays import Array, Indices, Mask

PROJECTION_ROWS = 20_000
MOST_FEATURES = 1_000
FALSE_ALARMS = 0.02  # the chance that any idle feature is taken to matter
WHITENING = 0.125  # a little, so that weak components stand out of the shot noise
RIDGES = 0.003 * 2.0 ** np.arange(14)
_TINY = 1e-12


class Directions(NamedTuple):
    """A ``projection`` (features, count) of some rows.

    ``leak`` (rows, count) is what each projected row would gain had its target been left out.
    """

    projection: Array
    leak: Array


def directions(
    Z: Array, targets: Array, weight: Array, count: int, sloped: bool = True
) -> Directions:
    """Principal components of the centred and scaled features ``Z``, the largest first.

    The features are joined by the directions in which the targets slope, if ``sloped``. If some
    must be dropped, they are also joined by those in which the targets curve, and features that
    show no link to the targets are weighed down.
    """
    contrasts = _contrasts(targets, weight)
    kept = _strongest(Z, contrasts, max(MOST_FEATURES, count))
    projection, drops = np.zeros((Z.shape[1], count)), count < Z.shape[1]
    Z = Z[:, kept]
    relevance = _relevance(Z, contrasts) if drops else np.ones(Z.shape[1])
    Z = Z * relevance
    variances, axes = np.linalg.eigh(Z.T @ Z / len(Z))
    variances, scores = np.maximum(variances, 0), Z @ axes
    slopes, residuals, leak = _slopes(scores, variances, contrasts)
    parts = [sloped * slopes, np.eye(len(axes)) / np.sqrt(max(variances.sum(), _TINY))]
    if drops:
        parts.append(_bends(scores, variances, residuals))
    joined = np.hstack(parts)
    shares, turn = np.linalg.eigh(joined.T * variances @ joined)
    turn = turn * np.maximum(shares / max(shares[-1], _TINY), 1e-3) ** -WHITENING
    # Directions that no row takes are arbitrary, and are left at 0.
    turn = (turn * (shares > 1e-9 * shares[-1] + _TINY))[:, ::-1][:, :count]
    projection[kept] = relevance[:, None] * (axes @ joined @ turn)
    # An eigenvector's sign differs between machines.
    signs = np.sign(np.cos(np.arange(len(projection))) @ projection)
    return Directions(projection * signs, sloped * leak @ turn[: leak.shape[1]] * signs)


def relevance(Z: Array, targets: Array, weight: Array) -> Array:
    """How much each of the centred features ``Z`` should count, from 0 to 1."""
    contrasts, result = _contrasts(targets, weight), np.zeros(Z.shape[1])
    kept = _strongest(Z, contrasts, MOST_FEATURES)
    result[kept] = _relevance(Z[:, kept], contrasts)
    return result


def dependence(values: Array, targets: Array, weight: Array) -> tuple[Array, Mask]:
    """The χ² of each feature's eighths against the targets, and whether it is past chance."""
    contrasts = _contrasts(targets, weight)
    edges = np.quantile(values, np.arange(1, 8) / 8, axis=0, method="lower")
    bins = np.sum([values > edge for edge in edges], axis=0)
    told = np.sum([_association(1.0 * (bins == each), contrasts) for each in range(8)], axis=0)
    return told, told > chdtri(7 * max(contrasts.shape[1], 1), FALSE_ALARMS / values.shape[1])


def deviations(scaled: Array, projection: Array) -> Array:
    """The spread of each projected column, kept off 0 for directions that no row has taken."""
    return np.sqrt((scaled @ projection).var(axis=0) + 1e-3 * (projection**2).sum(axis=0) + _TINY)


def _contrasts(targets: Array, weight: Array) -> Array:
    """Uncorrelated combinations of the targets with variance 1; none if they are constant."""
    centred = (targets - np.average(targets, axis=0, weights=weight)) * weight[:, None]
    basis, sizes, _ = np.linalg.svd(centred, full_matrices=False)
    return basis[:, sizes > 1e-8 * max(sizes[0], np.abs(targets).max())] * np.sqrt(len(targets))


def _strongest(Z: Array, contrasts: Array, count: int) -> Indices:
    return np.sort(np.argsort(-_association(Z, contrasts), kind="stable")[:count])


def _association(Z: Array, contrasts: Array) -> Array:
    """Each feature's χ² against the contrasts."""
    return ((Z.T @ contrasts) ** 2).sum(axis=1) / np.maximum((Z**2).sum(axis=0), _TINY)


def _relevance(Z: Array, contrasts: Array) -> Array:
    """1 for a feature that matters beyond chance, alone or in a product; less for the others.

    The others keep the weight that they earn together, which is high if many matter a little.
    """
    features, few = Z.shape[1], contrasts[:, :4]
    if not few.size:
        return np.ones(features)
    alone, squares = _association(Z, contrasts), Z**2
    moments = sum((Z.T * column @ Z) ** 2 for column in few.T)
    paired = moments / np.maximum(squares.T * (few**2).mean(axis=1) @ squares, _TINY)
    matters = alone > chdtri(contrasts.shape[1], FALSE_ALARMS / features)
    matters |= paired.max(axis=1) > chdtri(few.shape[1], FALSE_ALARMS / features**2)
    if matters.all() or not matters.any():
        return np.ones(features)
    others = np.sum(~matters)
    excess = max(alone[~matters].mean() / contrasts.shape[1] - 1, 0) + 10 / others
    # Summed over its partners, a feature's excess χ² has a deviation near 2 by chance.
    excess += max(others * (paired[np.ix_(~matters, ~matters)].mean() / few.shape[1] - 1) - 8, 0)
    return np.where(matters, 1, np.sqrt(excess / (excess + 3)))


def _slopes(scores: Array, variances: Array, contrasts: Array) -> tuple[Array, Array, Array]:
    """Ridge canonical directions, each with the variance it explains; residuals; and the leak.

    For classes these are Fisher's discriminants. The ridge is the strongest one whose generalised
    cross-validation error is near the least.
    """
    rows = len(scores)
    moments = scores.T @ contrasts / rows
    damped = variances + RIDGES[:, None]
    explained = (damped + RIDGES[:, None]) / damped**2 @ (moments**2).sum(axis=1)
    optimism = (1 - np.minimum((variances / damped).sum(axis=1) + 1, rows - 0.5) / rows) ** 2
    errors = np.maximum(contrasts.shape[1] - explained, 0) / optimism
    chosen = np.flatnonzero(errors <= errors.min() * (1 + 0.5 / np.sqrt(rows)))[-1]
    slopes = moments / damped[chosen, :, None]
    sizes, turn = np.linalg.eigh(slopes.T * variances @ slopes)
    residuals = (contrasts - scores @ slopes) @ turn
    shares = np.maximum(1 - (residuals**2).mean(axis=0) / optimism[chosen], 0)
    lengths = np.sqrt(shares / np.maximum(sizes, _TINY))
    leverage = (scores**2 @ (1 / damped[chosen]) / rows)[:, None]
    leak = -residuals * leverage / np.maximum(1 - 1 / rows - leverage, 1e-6)
    return slopes @ turn * lengths, residuals, leak * lengths


def _bends(scores: Array, variances: Array, residuals: Array) -> Array:
    """Principal Hessian directions: where the residuals curve more than with random signs."""
    whitening = np.eye(len(variances))[:, -64:] / np.sqrt(variances[-64:] + 0.3)
    white = scores @ whitening

    def curvature(columns: Array) -> Array:
        hessians = (white.T * column @ white / len(white) for column in columns.T[-10:])
        return sum((each @ each for each in hessians), np.zeros((white.shape[1],) * 2))

    sizes, turn = np.linalg.eigh(curvature(residuals))
    ranks = np.argsort(np.argsort(np.sum(white**2, axis=1)))  # whatever the rows' order
    signs = np.random.default_rng(0).choice([-1, 1], (len(white), 1))[ranks]
    chance = 1.2 * np.linalg.eigvalsh(curvature(signs * residuals))[-1]
    return whitening @ turn * np.sqrt(np.maximum(sizes - chance, 0))
