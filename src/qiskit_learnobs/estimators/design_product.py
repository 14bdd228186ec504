"""The default model: a product state, read in one measurement setting.

A Z string gives the product of its qubits' <Z>. A few encodings are validated, from the linear
model upwards. That takes no job, since the exact table of a product state is a closed form.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice
from math import comb

import numpy as np
from qiskit.circuit import ParameterVector, QuantumCircuit
from scipy.special import entr

from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.estimators.design_qubits import SPARE, QubitMaker, Qubits
from qiskit_learnobs.estimators.encoding import Encoding, saturate
from qiskit_learnobs.training.convex import Search, shot_noise
from qiskit_learnobs.training.convex_ridge import Fit
from qiskit_learnobs.training.convex_rows import Rows, sample_rows

LEAST_QUBITS, USUAL_QUBITS, WIDE_QUBITS, MOST_QUBITS = 4, 12, 16, 20
GENTLE, STEEP = 0.6, 1.3  # the deviation of a step's argument
USUAL_STRINGS, MOST_STRINGS, MOST_PAIRS = 300, 1_400, 2_100
WORK = 6e8  # rows × strings × the lesser of those × Hessians, for one fit
FEW_ROWS, VALIDATION_ROWS = 40, 2_000
# A costlier model must gain so many nats a row, so many over all rows, and so many standard errors.
MARGIN, EVIDENCE, DOUBT = 0.002, 3.0, 0.5
GOOD_ENOUGH = 0.015, 0.001  # of a constant's cross-entropy, or of its squared error
LEAK = 0.1  # as a share of a qubit's deviation, past which the final fit must allow for it

Supports = list[tuple[int, ...]]


def product_circuit(num_qubits: int, num_inputs: int) -> tuple[QuantumCircuit, Array]:
    """H, RY(x) and RY(theta) on each qubit, and thetas that turn each repeat of an input."""
    x, theta = ParameterVector("x", num_inputs), ParameterVector("theta", num_qubits)
    circuit = QuantumCircuit(num_qubits, name="product")
    for qubit in range(num_qubits):
        circuit.h(qubit)
        circuit.ry(x[qubit % num_inputs], qubit)
        circuit.ry(theta[qubit], qubit)
    return circuit, np.arange(num_qubits, dtype=np.float64) // num_inputs * (np.pi / 2)


def z_strings(width: int, count: int, locality: int | None) -> Supports:
    """The qubits of all strings up to ``locality``; without one, pairs and as many triples as fit.

    ``count`` limits only the triples, so that a wider circuit never loses its pairs.
    """
    if locality is not None:
        return [each for k in range(locality + 1) for each in combinations(range(width), k)]
    pairs = ((q, q + gap) for gap in range(1, width) for q in range(width - gap))
    supports = [(), *((q,) for q in range(width)), *sorted(islice(pairs, MOST_PAIRS))]
    if (room := count - len(supports)) >= len(supports) or room >= comb(width, 3):
        triples = list(combinations(range(width), 3))
        taken = np.random.default_rng(0).permutation(len(triples))[:room]
        supports += [triples[index] for index in sorted(taken)]
    return supports


def choose_product(
    rows: Rows,
    loss: str,
    *,
    width: int | None,
    max_qubits: int | None,
    locality: int | None,
    samples: float,
    settled: bool,
) -> tuple[Encoding, Supports]:
    """The encoding, and the qubits of each Z string to read.

    Args:
        width, locality: If the user has fixed them.
        samples: Behind each expectation, for the shot noise to allow for; infinite if exact.
        settled: False for the gradient solver, which may yet see other rows. It gets gentle steps.
    """
    maker = QubitMaker(rows, loss)
    most = width or min(max_qubits or MOST_QUBITS, MOST_QUBITS)
    if not settled:
        qubits = maker.steps(width or min(_widths(maker)[0], most), GENTLE)
        return maker.encoding(qubits), z_strings(len(qubits), USUAL_STRINGS, locality)

    if width is None and samples < np.inf:  # fewer copies of a wider circuit fit on a chip
        most = min(most, max(_widths(maker)[0], USUAL_QUBITS))
    some, chances = sample_rows(maker.rows, VALIDATION_ROWS)
    held, share = maker.rows.take(some, chances), len(some) / len(rows.values)
    squared = loss == "squared_error"
    work = WORK / len(some) / (1 if squared else max(rows.targets.shape[1] - 1, 1))
    count = min(int(max(np.sqrt(work), work / len(some))), MOST_STRINGS, 200 + 5 * len(some))
    mean = np.average(held.targets, axis=0, weights=held.weight)
    enough = GOOD_ENOUGH[squared] * (len(mean) / 2 if squared else entr(mean).sum())
    chosen: list[tuple[Fit, Encoding, Supports]] = []
    for qubits in _candidates(maker, width, most, not squared, samples < np.inf):
        encoding, linear = maker.encoding(qubits), qubits.straight.all()
        supports = z_strings(len(qubits), count, 1 if linear else locality)
        lengths = np.array([len(each) for each in supports])
        sums, leak = encoding.sums(held.values), qubits.leak[some]
        tables = [
            _table(saturate(each, qubits.straight), supports) for each in (sums + leak, sums.copy())
        ]
        fit = _validated(
            held._replace(values=tables[1]), tables[0] - tables[1], lengths, loss, samples
        )
        if not linear:  # past the data, products of steps could turn back
            encoding = replace(encoding, bounds=maker.bounds)
        if np.any(leak.std(axis=0) > LEAK * sums.std(axis=0) + 1e-9):
            by_length = fit.penalties[np.unique(lengths, return_index=True)[1]]
            encoding = replace(encoding, ridge=share * by_length)
        if not chosen or _beats(fit, chosen[-1][0], squared, share, samples):
            chosen.append((fit, encoding, supports))
        best = chosen[-1][0]
        if (best.losses.mean() if samples == np.inf else best.score) <= enough:
            break
    return chosen[-1][1:]


def _widths(maker: QubitMaker) -> tuple[int, int]:
    """The qubits for gentle steps, and for steep ones."""
    narrow = min(2 * (maker.features + SPARE), USUAL_QUBITS)
    narrow = max(narrow, min(WIDE_QUBITS, maker.features + SPARE))
    return narrow, min(4 * (maker.features + 1), MOST_QUBITS)


def _candidates(
    maker: QubitMaker, width: int | None, most: int, classes: bool, noisy: bool
) -> Iterator[Qubits]:
    """From the simplest and narrowest upwards."""
    few = 0 < maker.features <= min(width or USUAL_QUBITS, most)
    # Fisher's directions part the classes furthest for their spread, so shots blur them least.
    several = classes and maker.rows.targets.shape[1] > 2
    lines = [maker.discriminants(most)] if several and noisy else []
    for linear in [*lines, maker.axes() if few else maker.trend(most)]:
        copies = max(min(LEAST_QUBITS, most) // len(linear), 1)  # these average out shot noise
        yield linear.resized(width or copies * len(linear))
    narrow, wide = (width or min(each, most) for each in _widths(maker))
    if len(maker.rows.values) < FEW_ROWS:
        yield maker.steps(narrow, GENTLE)
        return
    kinds = [(narrow, GENTLE, True), (wide, STEEP, False)]
    # In a plane, steep steps take few qubits too, and stand a device's noise much better.
    for kind in kinds[::-1] if classes and maker.features == 2 else kinds:
        yield maker.steps(*kind)
    if (thresholds := maker.thresholds(wide)) is not None:
        yield thresholds


def _validated(rows: Rows, leak: Array, lengths: Indices, loss: str, samples: float) -> Fit:
    """The best fit of an exact table, scored with the noise of so many ``samples``."""
    free = np.tile(rows.values.any(axis=0), (rows.targets.shape[1], 1))
    noise = shot_noise(rows, np.inf, samples)
    return Search(rows, free, lengths, loss, noise, leak=leak if leak.any() else None).run()[2]


def _table(means: Array, supports: Supports) -> Array:
    """Each Z string's expectation, from those of the qubits (rows, qubits)."""
    longest = len(supports[-1])
    padded = np.array([each + (-1,) * (longest - len(each)) for each in supports])
    means = np.c_[means, np.ones(len(means))]
    table = means.take(padded[:, 0], axis=1)
    for qubits in padded.T[1:]:
        table *= means.take(qubits, axis=1)
    return table


def _beats(new: Fit, old: Fit, squared: bool, share: float, samples: float) -> bool:
    """Whether the data asks for the costlier model, beyond what chance would give."""
    gains, gain = old.losses - new.losses, old.score - new.score
    if samples == np.inf:  # less shot noise alone is no reason to bend an exact model
        gain = min(gain, gains.mean())
    rows = len(gains) / share
    nat = 2 * old.score if squared else 1.0
    least = MARGIN * min(nat, 10 * old.score) + EVIDENCE * nat / rows
    return bool(gain > least + DOUBT * gains.std() / np.sqrt(rows))
