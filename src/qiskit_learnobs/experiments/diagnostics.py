"""What a model will cost in shots, worked out on the simulator before any are paid for."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from qiskit.circuit import ParameterVector, QuantumCircuit

from qiskit_learnobs import QNN, Observables
from qiskit_learnobs.arrays import real_array
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.limits import MAX_GATES, MAX_QUBITS, MAX_TABLE_ENTRIES
from qiskit_learnobs.progress import progress_bar

ROUNDING = 1e-13  # relative to the coefficients; a derivative that stays below it is 0


class GradientVariance(NamedTuple):
    """How large a derivative typically is at random weights.

    Attributes:
        variance: Of one partial derivative, averaged over the weights that the output depends on.
        error: The standard error of ``variance``.
        weights: How many weights the output depends on.
        shots: Per shifted circuit, for a standard error as large as that typical derivative.
    """

    variance: float
    error: float
    weights: int
    shots: float


def random_layers(num_qubits: int, num_layers: int) -> QuantumCircuit:
    """Layers of RY and RZ on each qubit, then CZs on alternate neighbours, and a last RY."""
    n = check_count("num_qubits", num_qubits, most=MAX_QUBITS)
    layers = check_count("num_layers", num_layers, 0, MAX_GATES // (3 * n) - 1)
    theta = iter(ParameterVector("theta", (2 * layers + 1) * n))
    circuit = QuantumCircuit(n)
    for layer in range(layers):
        for qubit in range(n):
            circuit.ry(next(theta), qubit)
            circuit.rz(next(theta), qubit)
        for qubit in range(layer % 2, n - 1, 2):
            circuit.cz(qubit, qubit + 1)
    for qubit in range(n):
        circuit.ry(next(theta), qubit)
    return circuit


def gradient_variance(
    circuit: QuantumCircuit,
    observables: Observables,
    b: ArrayLike | None = None,
    X: ArrayLike | None = None,
    *,
    output: int = 0,
    samples: int = 200,
    seed: int = 0,
) -> GradientVariance:
    """``Var[∂f/∂θ]`` of one output, over weights drawn uniformly from [0, 2π).

    The circuit's vector "x" takes random rows of ``X``; with no ``X`` all parameters are weights.
    Parameter-shift from N shots has variance ``σ²/2N`` on average, where ``σ²`` is the output's
    variance in one shot, so the derivative stands out of the noise from ``N = σ²/(2·Var)``.
    That count holds for a weight that is the angle of one rotation.
    """
    check_count("output", output, 0, observables.num_outputs - 1)
    roles = QNN(circuit, observables, inputs=None if X is None else "x", backend="statevector")
    inputs, weights = roles.inputs, roles.weights
    if not weights:
        raise ValueError("The circuit has no weights, so there is no gradient.")
    check_count("samples", samples, 2, MAX_TABLE_ENTRIES // (8 * len(inputs + weights)))
    rng = np.random.default_rng(seed)
    points = rng.uniform(0, 2 * np.pi, (samples, len(weights)))
    if X is not None:
        rows = real_array("X", X)
        if rows.ndim != 2 or rows.shape[1] != len(inputs) or not len(rows):
            raise ValueError(f"X must be shaped (rows, {len(inputs)}), got {rows.shape}.")
        points = np.hstack([rng.choice(rows, samples), points])
    # As inputs, the weights differ from row to row, and all samples go through in one call.
    qnn = QNN(circuit, observables, inputs=inputs + weights, backend="statevector")
    b, no_weights = observables.check(b), np.empty(0)
    cotangent = np.zeros((samples, observables.num_outputs))
    cotangent[:, output] = 1
    gradients = qnn.backward(points, no_weights, b, cotangent, input_gradients=True).inputs
    assert gradients is not None
    gradients = gradients[:, len(inputs) :]
    floor = ROUNDING * np.abs(observables.coefficients(b)[output]).max()
    live = gradients[:, np.abs(gradients).max(axis=0) > floor]
    if not live.size:
        return GradientVariance(0.0, 0.0, 0, np.inf)
    squares = np.mean((live - live.mean(axis=0)) ** 2, axis=1) * samples / (samples - 1)
    single_shot = qnn.variance(points, no_weights, b)[:, output].mean()
    variance, error = float(squares.mean()), float(squares.std(ddof=1) / np.sqrt(samples))
    return GradientVariance(variance, error, live.shape[1], float(single_shot / (2 * variance)))


def plateau_scan(
    qubits: int | Iterable[int],
    layers: int | Iterable[int] = 2,
    locality: int | str | Iterable[int | str] = 1,
    *,
    circuit: Callable[[int, int], QuantumCircuit] = random_layers,
    samples: int = 200,
    seed: int = 0,
) -> pd.DataFrame:
    """`gradient_variance` of ``circuit(qubits, layers)``, a row for each combination.

    The observable is a product of Z on the first ``locality`` qubits, or on all for "global".
    """
    cases = list(product(_listed(qubits), _listed(layers), _listed(locality)))
    observables = [_z_product(n, k) for n, _, k in cases]
    rows = []
    with progress_bar("gradient variance", len(cases)) as bar:
        for (n, depth, k), observable in zip(cases, observables, strict=True):
            found = gradient_variance(
                circuit(n, depth), observable, [[1.0]], samples=samples, seed=seed
            )
            rows.append((n, depth, k, *found))
            bar.update()
    return pd.DataFrame(rows, columns=["qubits", "layers", "locality", *GradientVariance._fields])


def _listed(values: Any) -> list[Any]:
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def _z_product(qubits: int, locality: int | str) -> Observables:
    n = check_count("qubits", qubits, most=MAX_QUBITS)
    k = n if locality == "global" else check_count('locality, unless "global",', locality, most=n)
    return Observables.from_paulis(["I" * (n - k) + "Z" * k])


def output_error(
    circuit: QuantumCircuit,
    observables: Observables,
    X: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None,
    *,
    shots: Iterable[int] = (16, 64, 256, 1024, 4096),
    backend: Any = "statevector",
    repeats: int = 20,
    seed: int = 0,
) -> pd.DataFrame:
    """The root mean square error of sampled outputs, ``measured`` and ``predicted``, by shots.

    Each row of ``X`` is measured ``repeats`` times on ``backend`` and compared with its exact
    value. The prediction, ``sqrt(mean(QNN.variance) / shots)``, knows shot noise alone, so what a
    device adds shows as a floor under ``measured``.
    """
    counts = [check_count("shots", count) for count in _listed(shots)]
    ideal = QNN(circuit, observables, backend="statevector")
    exact, variance = ideal.forward(X, w, b), ideal.variance(X, w, b).mean()
    repeated = np.tile(real_array("X", X), (check_count("repeats", repeats), 1))
    rows = []
    for count in counts:
        stream = int(np.random.default_rng([seed, count]).integers(2**63))
        qnn = QNN(circuit, observables, backend=backend, shots=count, seed=stream)
        try:
            errors = qnn.forward(repeated, w, b).reshape(repeats, *exact.shape) - exact
        finally:
            qnn.close()
        rows.append((count, np.sqrt(np.mean(errors**2)), np.sqrt(variance / count)))
    return pd.DataFrame(rows, columns=["shots", "measured", "predicted"])


def error_exponent(errors: pd.DataFrame) -> float:
    """The ``p`` of ``measured ∝ shots^p`` that fits an `output_error` table; -0.5 is shot noise."""
    if errors["shots"].nunique() < 2 or not (errors["measured"] > 0).all():
        raise ValueError("An exponent needs errors above 0 at two or more shot counts.")
    return float(np.polyfit(np.log(errors["shots"]), np.log(errors["measured"]), 1)[0])
