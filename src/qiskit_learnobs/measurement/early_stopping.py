"""Sequential measurement that stops each row once its predicted class is significant."""

from collections.abc import Callable, Sequence

import numpy as np

from qiskit_learnobs.arrays import Array, Indices, Mask

# Required margin between the top two classes, in standard errors, after the first and the last
# round. Rows that reach late rounds lie near the decision boundary, where an error costs little
# accuracy.
_Z_THRESHOLDS = 2.3, 0.3

MeasureFunction = Callable[[Indices, int, int], tuple[Array, Array]]


def compute_stopping_points(shots: int, growth: float = 4.0) -> list[int]:
    """Return the cumulative shots per row after each round.

    Args:
        shots: Maximum shots per row, and the last stopping point.
        growth: Ratio of consecutive points. Earlier points are at least ``max(16, shots // 64)``.
    """
    exponents = np.arange(int(np.log(64) / np.log(growth) + 1e-9) + 1)
    points = np.unique((shots / growth**exponents + 1e-9).astype(int))
    return [*points[(points >= 16) & (points < shots)].tolist(), shots]


def measure_until_decided(
    measure: MeasureFunction,
    num_rows: int,
    stopping_points: Sequence[int],
    independent: bool = False,
) -> tuple[Array, Indices]:
    """Measure in rounds, and drop each row as soon as its class is significant.

    Args:
        measure: ``measure(rows, shots_done, new_shots)`` returns the outputs estimated from the
            new shots and their single-shot variances, both (rows, outputs). Covariances
            (rows, outputs, outputs) may replace the variances, and stop rows earlier.
        num_rows: Number of rows.
        stopping_points: Increasing cumulative shots, from `compute_stopping_points`.
        independent: Whether each output is a separate binary decision. A single output always is.

    Returns:
        The logits (rows, outputs) and the shots used (rows,).
    """
    active, shots, shots_done = np.arange(num_rows), np.zeros((num_rows, 1), np.intp), 0
    thresholds = np.linspace(*_Z_THRESHOLDS, len(stopping_points))
    for total, threshold in zip(stopping_points, thresholds, strict=True):
        outputs, variances = measure(active, shots_done, total - shots_done)
        if not shots_done:
            sums, sum_variances = np.zeros(outputs.shape), np.zeros(variances.shape)
        sums[active] += (total - shots_done) * outputs
        sum_variances[active] += (total - shots_done) * variances
        shots[active] = shots_done = total
        active = active[
            _mask_undecided_rows(sums[active], sum_variances[active], threshold, independent)
        ]
        if not len(active):
            break
    return sums / shots, shots[:, 0]


def _mask_undecided_rows(outputs: Array, noise: Array, threshold: float, independent: bool) -> Mask:
    """Mask rows with a margin below ``threshold`` standard errors, for (co)variances ``noise``."""
    variances = noise if noise.ndim == 2 else noise.diagonal(axis1=1, axis2=2)
    if independent or outputs.shape[1] == 1:
        return np.asarray((outputs**2 < threshold**2 * variances).any(axis=1))
    top = np.arange(len(outputs)), outputs.argmax(axis=1)
    # Without covariances, assume the worst case: a correlation of -1.
    covariances = noise[top] if noise.ndim == 3 else -np.sqrt(variances[top][:, None] * variances)
    margin_variances = variances[top][:, None] + variances - 2 * covariances
    undecided = (outputs[top][:, None] - outputs) ** 2 < threshold**2 * margin_variances
    undecided[top] = False
    return np.asarray(undecided.any(axis=1))
