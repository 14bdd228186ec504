"""One parameter-shift step on Aer, here and in qiskit-machine-learning.

    python -m benchmarks.aer_step [--peer-python PYTHON] [--rows 20 200] [--repeats 2]

The step is the loss and its gradient for the paper's model: 4 qubits, 2 layers and a 2×2 Hermitian
for each of 2 classes. The two sides run alternately, each in its own process on one thread, and
report their lowest CPU time after a warm-up call. The peer gives no gradient by the observable.
"""

import argparse
import json
import sys

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.primitives import BackendEstimatorV2
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import AerSimulator
from qiskit_aer.primitives import EstimatorV2
from scipy.special import softmax

from benchmarks.timing import format_time, measure_cpu_seconds, print_header, print_row, run_worker

QUBITS, LAYERS, CLASSES = 4, 2, 2
SHOTS_BY_PROFILE = {"aer_statevector": None, "aer_shots": 1024}


def build_circuit():
    """Return the paper's circuit with its inputs and weights, without importing either side."""
    x, theta = ParameterVector("x", QUBITS), ParameterVector("theta", QUBITS * LAYERS)
    circuit = QuantumCircuit(QUBITS)
    circuit.h(range(QUBITS))
    for index, angle in enumerate([*x, *theta]):
        if index and index % QUBITS == 0:
            circuit.cx([0, 2, 1], [1, 3, 2])
        circuit.ry(angle, index % QUBITS)
    return circuit, x, theta


def compute_cotangent(outputs, y):
    """Return the gradient of the mean cross-entropy by ``outputs``."""
    return (softmax(outputs, axis=1) - np.eye(CLASSES)[y]) / len(y)


def create_learnobs_step(profile, operators, weights):
    from qiskit_learnobs import QNN, Observables

    observables = Observables.local(QUBITS, CLASSES)
    parameters = observables.from_operators(operators)
    qnn = QNN(build_circuit()[0], observables, backend=profile, gradient="parameter-shift", seed=0)

    def compute_gradient(X, y):
        cotangent = compute_cotangent(qnn.forward(X, weights, parameters), y)
        return qnn.backward(X, weights, parameters, cotangent).weights

    return compute_gradient


def create_peer_step(profile, operators, weights):
    from qiskit_machine_learning.gradients import ParamShiftEstimatorGradient
    from qiskit_machine_learning.neural_networks import EstimatorQNN

    estimator, precision = EstimatorV2(), 0.0
    if shots := SHOTS_BY_PROFILE[profile]:  # Aer's EstimatorV2 takes no shots
        precision = shots**-0.5
        options = {"default_precision": precision}
        estimator = BackendEstimatorV2(backend=AerSimulator(), options=options)
    circuit, x, theta = build_circuit()
    qnn = EstimatorQNN(
        circuit=circuit,
        estimator=estimator,
        observables=operators,
        input_params=x,
        weight_params=theta,
        gradient=ParamShiftEstimatorGradient(estimator),
        default_precision=precision,
    )

    def compute_gradient(X, y):
        cotangent = compute_cotangent(qnn.forward(X, weights), y)
        return np.einsum("rk,rkw->w", cotangent, qnn.backward(X, weights)[1])

    return compute_gradient


def time_step(side, profile, row_count):
    """Return the CPU seconds and the gradient of one step of ``side``."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=QUBITS * LAYERS)
    operators = [
        SparsePauliOp.from_sparse_list(zip("XYZ", [[qubit]] * 3, row, strict=True), QUBITS)
        for qubit, row in enumerate(rng.normal(size=(CLASSES, 3)))
    ]
    X, y = rng.normal(size=(row_count, QUBITS)), rng.integers(CLASSES, size=row_count)
    create_step = {"learnobs": create_learnobs_step, "peer": create_peer_step}[side]
    compute_gradient, gradients = create_step(profile, operators, weights), []
    compute_gradient(X[:1], y[:1])
    seconds = measure_cpu_seconds(lambda: gradients.append(compute_gradient(X, y)), min_seconds=1)
    return {"seconds": seconds, "gradient": gradients[0].tolist()}


def compare_sides(profile, row_count, peer_python, repeats):
    """Print the table's row for one profile and size."""
    command = ["-m", "benchmarks.aer_step", "--rows", str(row_count), "--worker"]
    ours, peer = [], []
    for _ in range(repeats):
        ours.append(run_worker([*command, "learnobs", profile]))
        peer.append(run_worker([*command, "peer", profile], python=peer_python))
    our_seconds, peer_seconds = (min(run["seconds"] for run in side) for side in (ours, peer))
    difference = np.abs(np.subtract(ours[0]["gradient"], peer[0]["gradient"])).max()
    times = format_time(our_seconds), format_time(peer_seconds)
    speedup = f"{peer_seconds / our_seconds:.1f}×"
    print_row(f"`{profile}`", row_count, *times, speedup, f"{difference:.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer-python", default=sys.executable, help="interpreter with the peer")
    parser.add_argument("--rows", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(time_step(*options.worker, *options.rows)))
        return
    sides = "qiskit-learnobs", "qiskit-machine-learning"
    print_header("backend", "rows", *sides, "speedup", "gradients differ by")
    for profile in SHOTS_BY_PROFILE:
        for row_count in options.rows:
            compare_sides(profile, row_count, options.peer_python, options.repeats)


if __name__ == "__main__":
    main()
