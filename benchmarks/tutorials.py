"""The models of qiskit-machine-learning's tutorials 02, 02a and 11, trained here and there.

usage: python -m benchmarks.tutorials [ours] [frozen] [theirs]

Each keeps its tutorial's data, circuit and way of scoring. "ours" otherwise takes our defaults:
exactly, and with 1,024 shots. "frozen" fits the observable alone, in one job. "theirs" needs
qiskit-machine-learning, and some minutes.
"""

import sys
from typing import NamedTuple

import numpy as np
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import efficient_su2, real_amplitudes, z_feature_map, zz_feature_map
from qiskit.quantum_info import SparsePauliOp
from sklearn.datasets import load_iris, make_classification
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import minmax_scale
from sklearn.svm import SVC, SVR

from qiskit_learnobs import QNNClassifier, QNNRegressor

SEEDS = range(5)


class Tutorial(NamedTuple):
    """``split`` is X, X_test, y, y_test. ``theirs`` names the class, and its optimiser's steps."""

    name: str
    features: QuantumCircuit
    ansatz: QuantumCircuit
    split: list
    reported: float
    theirs: str
    steps: int

    @property
    def circuit(self):
        return self.features.compose(self.ansatz)


def small_examples():
    """Tutorial 02, which scores on its training rows."""
    rng = np.random.default_rng(42)
    points = 2 * rng.random((20, 2)) - 1
    side = (points.sum(axis=1) >= 0).astype(int)
    for name, y, reps, reported, theirs, steps in [
        ("02, labels of ±1", 2 * side - 1, 3, 0.8, "estimator", 60),
        ("02, labels of 0 and 1", side, 1, 0.7, "vqc", 30),
        ("02, one-hot labels", np.eye(2, dtype=int)[side], 1, 0.8, "vqc", 30),
    ]:
        circuits = zz_feature_map(2), real_amplitudes(2, reps=reps)
        yield Tutorial(name, *circuits, [points, points, y, y], reported, theirs, steps)

    shape = {"n_classes": 3, "n_redundant": 0, "n_clusters_per_class": 1, "class_sep": 2.0}
    X, y = make_classification(10, 2, **shape, random_state=42)
    X, y = minmax_scale(X), np.array(list("ABC"))[y]
    circuits = zz_feature_map(2), real_amplitudes(2)
    yield Tutorial("02, three classes", *circuits, [X, X, y, y], 0.9, "vqc", 30)

    rng.random(32)  # what its classifiers drew meanwhile: so its angle gives its reported score
    X = 2 * np.pi * rng.random((20, 1)) - np.pi
    y = np.sin(X[:, 0]) + 0.2 * (2 * rng.random(20) - 1)
    features, ansatz = QuantumCircuit(1), QuantumCircuit(1)
    features.ry(Parameter("x"), 0)
    ansatz.ry(Parameter("y"), 0)
    yield Tutorial("02, a noisy sine", features, ansatz, [X, X, y, y], 0.9769956, "vqr", 5)


def iris():
    """Tutorial 02a."""
    X, y = load_iris(return_X_y=True)
    X = minmax_scale(X)
    for name, rows, ansatz, reported, steps in [
        ("02a, 4 features", X, real_amplitudes(4, reps=3), 0.83, 100),
        ("02a, 2 features", PCA(2).fit_transform(X), real_amplitudes(2, reps=3), 0.63, 40),
        ("02a, 2 features, SU(2)", PCA(2).fit_transform(X), efficient_su2(2, reps=3), 0.80, 40),
    ]:
        split = train_test_split(rows, y, train_size=0.8, random_state=123)
        features = zz_feature_map(rows.shape[1], reps=1)
        yield Tutorial(name, features, ansatz, split, reported, "vqc", steps)


def convolutional_circuit():
    """Three rounds: convolve neighbours on a ring, then pool its first half into the second."""
    circuit, angles = QuantumCircuit(8), iter(ParameterVector("w", 63))

    def pool(a, b):
        circuit.rz(-np.pi / 2, b)
        circuit.cx(b, a)
        circuit.rz(next(angles), a)
        circuit.ry(next(angles), b)
        circuit.cx(a, b)
        circuit.ry(next(angles), b)

    for count in (8, 4, 2):
        ring = list(range(8 - count, 8))
        for place in [*range(0, count, 2), *range(1, count, 2)]:
            a, b = ring[place], ring[(place + 1) % count]
            pool(a, b)
            circuit.cx(b, a)
            circuit.rz(np.pi / 2, a)
        for a, b in zip(ring[: count // 2], ring[count // 2 :], strict=True):
            pool(a, b)
    return circuit


def lines():
    """Tutorial 11: is the bright pair of pixels in a 2 × 4 image level or upright?"""
    rng = np.random.default_rng(12345)
    level = [[first, first + 1] for first in (0, 1, 2, 4, 5, 6)]
    upright = [[first, first + 4] for first in range(4)]
    X, y = np.full((50, 8), np.pi / 2), np.zeros(50, dtype=int)
    for row in range(50):
        y[row] = 2 * rng.integers(2) - 1
        pairs = upright if y[row] > 0 else level
        dark = np.delete(np.arange(8), pairs[rng.integers(len(pairs))])
        X[row, dark] = rng.uniform(0, np.pi / 4, 6)
    split = train_test_split(X, y, test_size=0.3, random_state=246)
    yield Tutorial("11", z_feature_map(8), convolutional_circuit(), split, 0.867, "estimator", 200)


def tutorials():
    return [*small_examples(), *iris(), *lines()]


def ours(tutorial, seed, **settings):
    """The score, and what the fit spent."""
    X, X_test, y, y_test = tutorial.split
    kind = QNNRegressor if tutorial.theirs == "vqr" else QNNClassifier
    model = kind(tutorial.circuit, random_state=seed, **settings).fit(X, y)
    return model.score(X_test, y_test), model.usage_


def classical(tutorial):
    X, X_test, y, y_test = tutorial.split
    y, y_test = (each.argmax(axis=1) if each.ndim == 2 else each for each in (y, y_test))
    return (SVR() if tutorial.theirs == "vqr" else SVC()).fit(X, y).score(X_test, y_test)


def theirs(tutorial):
    """The score, and the jobs and circuits of the fit."""
    from qiskit.primitives import StatevectorEstimator, StatevectorSampler
    from qiskit_machine_learning.algorithms import VQC, VQR, NeuralNetworkClassifier
    from qiskit_machine_learning.neural_networks import EstimatorQNN
    from qiskit_machine_learning.optimizers import COBYLA, L_BFGS_B
    from qiskit_machine_learning.utils import algorithm_globals

    jobs = []

    def counted(base):
        class Counted(base):
            def run(self, pubs, **options):
                pubs = list(pubs)
                values = (
                    np.atleast_2d(pub[2 if base is StatevectorEstimator else 1]) for pub in pubs
                )
                jobs.append(sum(map(len, values)))
                return super().run(pubs, **options)

        return Counted(seed=np.random.default_rng(42))

    algorithm_globals.random_seed = 42
    parts = {"feature_map": tutorial.features, "ansatz": tutorial.ansatz}
    optimizer = (L_BFGS_B if tutorial.theirs == "vqr" else COBYLA)(maxiter=tutorial.steps)
    if tutorial.theirs == "vqc":
        model = VQC(**parts, optimizer=optimizer, sampler=counted(StatevectorSampler))
    elif tutorial.theirs == "vqr":
        model = VQR(**parts, optimizer=optimizer, estimator=counted(StatevectorEstimator))
    else:
        network = EstimatorQNN(
            circuit=tutorial.circuit,
            observables=SparsePauliOp("ZIIIIIII" if tutorial.name == "11" else "ZZ"),
            input_params=tutorial.features.parameters,
            weight_params=tutorial.ansatz.parameters,
            estimator=counted(StatevectorEstimator),
        )
        model = NeuralNetworkClassifier(network, optimizer=optimizer)
    X, X_test, y, y_test = tutorial.split
    model.fit(X, y)
    spent = len(jobs), sum(jobs)
    return model.score(X_test, y_test), *spent


def sampled(tutorial, **settings):
    """The mean score with 1,024 shots, and the jobs and shots of one fit."""
    runs = [ours(tutorial, seed, shots=1024, **settings) for seed in SEEDS]
    usage = runs[0][1]
    return f"{np.mean([score for score, _ in runs]):.3f} | {usage.jobs} | {usage.shots:,}"


def report_ours():
    print("| model | reported | SVM | ours, exact | least | 1,024 shots | jobs | shots |")
    for tutorial in tutorials():
        exact = [ours(tutorial, seed)[0] for seed in SEEDS]
        scores = tutorial.reported, classical(tutorial), np.mean(exact), min(exact)
        cells = *(f"{score:.3f}" for score in scores), sampled(tutorial)
        print(f"| {tutorial.name} |", " | ".join(cells), "|", flush=True)


def report_frozen():
    print("| model | 1,024 shots, frozen angles | jobs | shots |")
    for tutorial in tutorials():
        print(f"| {tutorial.name} | {sampled(tutorial, solver='observable')} |", flush=True)


def report_theirs():
    print("| model | score | jobs | shots, at 1,024 a circuit |")
    for tutorial in tutorials():
        score, jobs, circuits = theirs(tutorial)
        print(f"| {tutorial.name} | {score:.3f} | {jobs} | {1024 * circuits:,} |", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["ours"]:
        {"ours": report_ours, "frozen": report_frozen, "theirs": report_theirs}[part]()
