"""The smallest variational classifier: RY(x), RY(θ) and a measurement, on one qubit."""

from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit

from qiskit_learnobs import QNN, Observables, Usage, one_run
from qiskit_learnobs.arrays import Array
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.experiments.paper.experiment import backend_settings, one_cap
from qiskit_learnobs.limits import MAX_EPOCHS

POINTS = np.array([[0.2], [0.5], [0.9], [2.3], [2.7], [3.0]])
LABELS = np.array([[1.0], [1.0], [1.0], [-1.0], [-1.0], [-1.0]])
PROBE, START, RATE = 0.8, 2.0, 0.3


class Lesson(NamedTuple):
    """The measured d<Z>/dθ at θ = 0.8, which is −sin 0.8, and the training from θ = 2."""

    slope: float
    accuracy_before: float
    accuracy_after: float
    theta: float
    usage: Usage


def reproduce_lesson(
    steps: int = 30,
    *,
    backend: Any = "statevector",
    shots: int | None = None,
    max_qpu_seconds: float | None = None,
    seed: int = 0,
) -> Lesson:
    """Check the parameter-shift rule, then fit ``<Z> = cos(x + θ)`` to six labels of ±1."""
    check_count("steps", steps, most=MAX_EPOCHS)
    circuit = QuantumCircuit(1)
    circuit.ry(ParameterVector("x", 1)[0], 0)
    circuit.ry(Parameter("theta"), 0)
    shots = backend_settings(backend, shots, max_qpu_seconds)["shots"]
    z = Observables.fixed_z(1, 1)
    qnn = QNN(circuit, z, backend=backend, shots=shots, gradient="parameter-shift", seed=seed)

    def cost() -> Usage:
        step = qnn.estimate_cost(len(POINTS), weight_gradients=True)
        probe = qnn.estimate_cost(1, weight_gradients=True)
        return probe + step * steps + qnn.estimate_cost(len(POINTS))

    with one_cap(backend, max_qpu_seconds, cost, "Use fewer --steps or --shots."), qnn, one_run():
        slope = qnn.backward([[0.0]], [PROBE], None, [[1.0]]).weights
        theta, scores = np.array([START]), []
        for _ in range(steps):
            outputs = qnn.forward(POINTS, theta)
            scores.append(_accuracy(outputs))
            by_outputs = 2 * (outputs - LABELS) / len(POINTS)
            theta = theta - RATE * np.asarray(qnn.backward(POINTS, theta, None, by_outputs).weights)
        after = _accuracy(qnn.forward(POINTS, theta))
        return Lesson(np.asarray(slope).item(), scores[0], after, theta.item(), qnn.usage)


def _accuracy(outputs: Array) -> float:
    return float(np.mean(np.sign(outputs) == LABELS))
