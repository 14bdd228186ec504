"""The choice of shots: by the precision that the result needs, within the caps as they were set.

What earlier calls have spent never lowers the shots, so a late result is as good as an early one.
"""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from qiskit_learnobs.arrays import Array
from qiskit_learnobs.backends.budget import Budget, RemainingBudget, find_max_shots
from qiskit_learnobs.backends.executor import Executor
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.observables import Paulis
from qiskit_learnobs.qnn.evaluator import ExpectationEvaluator

MIN_SHOTS = 4  # fewer carry almost no information, so such a job is refused
MAX_ACCURACY_LOSS = 0.002  # from shot noise, in expectation
MAX_R2_LOSS = 0.005  # likewise, or `MAX_ADDED_ERROR` times the model's squared error if larger
MAX_ADDED_ERROR = 0.1
MAX_PROBABILITY_ERROR = 0.03  # as a root mean square

_MAX_HEURISTIC_SHOTS = 2**13  # where the requirement is a rule of thumb, and not an expected loss
_MAX_SIMULATED_ENTRIES = 2**18  # pairs of simulated shots × Paulis
_CANDIDATE_SHOTS = np.ceil(2 ** np.arange(4, 24.1, 0.25))

type UsageEstimator = Callable[[int | None], Usage]  # from the shots per circuit


class ShotRequirement(NamedTuple):
    """The shots per circuit that a model's predictions need.

    Attributes:
        labels: For a classifier's ``predict``.
        values: For probabilities, a decision function and a regressor's predictions.
    """

    labels: int
    values: int


def estimate_single_shot_variances(values: Array, paulis: Paulis, coefficients: Array) -> Array:
    """Estimate the outputs' variances (rows, outputs) from expectation values alone.

    ``Σ_P c_P²·(1 − <P>²)`` omits the covariance of Paulis that share a qubit. For a single
    measurement basis it is multiplied by the factor that this gives in a product state.

    Args:
        values: Expectation values, shaped (rows, Paulis).
        paulis: Their Paulis.
        coefficients: Shaped (outputs, Paulis).
    """
    variances = (1 - np.minimum(values**2, 1)) @ (coefficients**2).T
    used = np.flatnonzero(np.abs(coefficients).sum(axis=0) * paulis.weights)
    support = paulis.codes[used] > 0
    if not paulis[used].share_one_basis or support.sum(axis=0).max() < 2:
        return variances
    basis = paulis.codes[used].max(axis=0)
    singles = np.flatnonzero((paulis.weights == 1) & (paulis.codes == basis)[:, basis > 0].any(1))
    sample_count = int(np.clip(_MAX_SIMULATED_ENTRIES // len(used), 64, 1_000))
    means, rows = np.zeros((sample_count, paulis.num_qubits)), np.arange(sample_count) % len(values)
    means[:, paulis.codes[singles].argmax(axis=1)] = values[:, singles][rows]
    bits = np.random.default_rng(0).random((2, *means.shape)) < (1 - means) / 2
    first, second = (bits.astype(np.float32) @ support.T.astype(np.float32)).astype(np.int16) & 1
    differences, weights = (first - second).astype(np.float64), coefficients[:, used]
    correlated = ((differences @ weights.T) ** 2).sum(axis=0)
    independent = weights**2 @ np.abs(differences).sum(axis=0)
    return variances * np.maximum(correlated / np.maximum(independent, 1e-300), 1)


def compute_classifier_shots(
    logits: Array, variances: Array, is_exclusive: bool, is_calibrated: bool
) -> ShotRequirement:
    """Compute the shots that keep a classifier's expected loss of accuracy small.

    Noise changes a row's class with probability Φ(−margin / error). With calibrated logits, the
    other class is right often enough that this loses only tanh(margin / 2) of a row.

    Args:
        logits: The outputs of some training rows, shaped (rows, outputs).
        variances: Their single-shot variances.
        is_exclusive: Whether each row has exactly one class.
        is_calibrated: Whether the logits are log-probabilities.
    """
    if is_exclusive and logits.shape[1] > 1:
        top_two = np.argsort(logits, axis=1)[:, -2:]
        margins = np.diff(np.take_along_axis(logits, top_two, 1))
        variances = np.take_along_axis(variances, top_two, 1).sum(axis=1, keepdims=True)
    else:
        margins = np.abs(logits)
    row_losses = np.tanh(margins / 2) if is_calibrated else np.full(margins.shape, 0.25)
    z_scores = (margins / np.sqrt(variances + 1e-300)).ravel()
    losses = (
        ndtr(-np.sqrt(_CANDIDATE_SHOTS)[:, None] * z_scores) @ row_losses.ravel() / len(margins)
    )
    shots = _CANDIDATE_SHOTS[min(int(np.sum(losses > MAX_ACCURACY_LOSS)), len(losses) - 1)]
    # Training rows lie farther from the boundary than new rows will.
    heuristic = variances.mean() / max(np.median(margins) / 10, 1e-4) ** 2
    # A model whose margins are all near 0 has little to lose, however many shots resolve them.
    shots = shots if is_calibrated else min(shots, _MAX_HEURISTIC_SHOTS)
    labels = max(shots, min(heuristic, _MAX_HEURISTIC_SHOTS))
    slopes = expit(margins) * expit(-margins)
    values = np.mean(slopes**2 * variances) / MAX_PROBABILITY_ERROR**2
    return ShotRequirement(_clip_shots(labels), _clip_shots(max(labels, values)))


def compute_regressor_shots(
    variances: Array, target_variances: Array, squared_errors: Array
) -> ShotRequirement:
    """Compute the shots that keep a regressor's loss of R² small. Arrays are shaped (outputs,)."""
    allowed = np.maximum(MAX_R2_LOSS * target_variances, MAX_ADDED_ERROR * squared_errors)
    shots = _clip_shots(np.divide(variances, allowed, out=0 * allowed, where=allowed > 0).max())
    return ShotRequirement(shots, shots)


def uses_shared_cap(executor: Executor) -> bool:
    """Return whether the call has no cap on seconds of its own, or had none when first made."""
    return executor.get_or_set_decision("shared", executor.budget.max_qpu_seconds is None)


def get_planning_budget(executor: Executor, spent_seconds: float = 0.0) -> RemainingBudget:
    """Return the caps as they were set, less what the same call spends otherwise.

    One call plans with at most half of the seconds that it shares with later calls.
    """
    # A rerun under a higher cap must request the jobs that it has paid for.
    budget = RemainingBudget(*executor.get_or_set_decision("room", list(executor.budget.whole)))
    seconds = (budget.qpu_seconds - spent_seconds) / (2 if uses_shared_cap(executor) else 1)
    return budget._replace(qpu_seconds=seconds)


def choose_shots(
    estimate_usage: UsageEstimator, budget: RemainingBudget, target: int, minimum: int
) -> int:
    """Return the most shots up to ``target`` that fit ``budget``, but at least ``minimum``."""
    minimum = max(minimum, MIN_SHOTS)
    return max(find_max_shots(estimate_usage, budget.holds, max(target, minimum)), minimum)


def reduce_to_billed_second(estimate_usage: UsageEstimator, shots: int) -> int:
    """Reduce ``shots`` by up to a quarter, if that saves one of the whole seconds IBM bills."""
    seconds = estimate_usage(ceil(0.75 * shots)).qpu_seconds
    if estimate_usage(shots).qpu_seconds != seconds + 1:
        return shots
    return find_max_shots(estimate_usage, lambda usage: usage.qpu_seconds <= seconds, shots)


def get_affordable_shots(
    evaluator: ExpectationEvaluator, name: str, estimate_usage: UsageEstimator, planned: int
) -> int:
    """Return the most shots, up to ``planned``, that the bills so far leave for step ``name``."""
    executor, shots = evaluator.executor, planned
    if not (budget := executor.budget).capped:
        return shots
    # Jobs that were read from the store are free, and predict nothing about later bills.
    if budget.usage.jobs and not budget.fits(estimate_usage(shots)):
        shots = find_max_shots(estimate_usage, budget.fits, shots)
    if (shots := executor.get_or_set_decision(name, shots)) < planned:
        shots = min(evaluator.round_to_tiles(shots), planned)
    if shots:
        budget.require(estimate_usage(shots))
    return shots


def format_budget_advice(
    budget: Budget,
    estimate_usage: UsageEstimator,
    shots: int | None,
    is_chosen: bool,
    alternative: str,
) -> str:
    """Tell a user what would fit, if the plan with ``shots`` exceeds a cap.

    Args:
        is_chosen: Whether we chose the shots, and not the user.
        alternative: What the user can do other than raise the cap.
    """
    usage = estimate_usage(shots)
    if shots is None or budget.fits(usage):
        return ""
    if not is_chosen and (max_shots := find_max_shots(estimate_usage, budget.fits, shots)):
        return f"shots={max_shots} would fit."
    cap = f"max_shots={usage.shots}"
    if usage.shots <= budget.shots_left:
        cap = f"{ceil(usage.qpu_seconds * budget.margin)} QPU seconds"
    reason = f"A good answer takes {shots:,} shots a circuit" if is_chosen else "No shots would fit"
    return f"{reason}: {cap} would be enough. Otherwise {alternative}."


def _clip_shots(shots: float) -> int:
    return int(np.clip(np.ceil(shots), _CANDIDATE_SHOTS[0], _CANDIDATE_SHOTS[-1]))
