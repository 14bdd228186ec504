"""What training and prediction cost on a device, counted by a wrapper around the Estimator.

usage: python -m benchmarks.savings [task|alternating|settling|wide|whole|refit ...]
"""

import sys
from copy import copy
from functools import partial

import numpy as np
from qiskit.circuit.library import RYGate
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError, coherent_unitary_error, depolarizing_error
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks.counting import REPORT_SEEDS, CountingEstimator, SamplingEstimator, moons
from qiskit_learnobs import QNN, Observables, QNNClassifier, layered_circuit
from qiskit_learnobs.backends.aer import AerEstimator

PAPER = {"circuit": "layered", "num_qubits": 4, "observable": "local", "locality": 1}


def report(title, measure, split=moons):
    rows = [measure(seed, *split(seed)) for seed in REPORT_SEEDS]
    print(title)
    for name in rows[0]:
        values = np.array([row[name] for row in rows])
        error = values.std(ddof=1) / len(values) ** 0.5
        print(
            f"  {name}: {values.mean():,.6g} ± {error:.2g}, at most {values.max():,.6g}", flush=True
        )


def train_and_score(estimator, seed, X, X_test, y, y_test, **caps):
    counter = CountingEstimator(estimator)
    model = QNNClassifier(**PAPER, solver="alternating", backend=counter, random_state=seed, **caps)
    model.fit(X, y)
    counts = counter.take()
    accuracy = model.set_params(shots=1024, max_qpu_seconds=None).score(X_test, y_test)
    return {
        "accuracy": accuracy,
        "RBF SVC": make_pipeline(StandardScaler(), SVC()).fit(X, y).score(X_test, y_test),
        **counts,
        "estimated QPU seconds": model.usage_.qpu_seconds,
    }


def digits(seed):
    X, y = load_digits(return_X_y=True)
    kept = np.isin(y, (3, 8))
    return train_test_split(X[kept], y[kept], train_size=250, random_state=seed)


def whole_task(settings, seed, X, X_test, y, y_test):
    """Training and scoring on statevector_noisy, with the shots that a cap leaves to us."""
    model = QNNClassifier(
        **settings, backend="statevector_noisy", max_qpu_seconds=120, random_state=seed
    )
    row = {"RBF SVC": make_pipeline(StandardScaler(), SVC()).fit(X, y).score(X_test, y_test)}
    for way in ("fit, predict", "fit_and_predict"):
        if way == "fit_and_predict":
            labels, _, usage, *_ = model.fit_and_predict(X, y, X_test)
        else:
            labels, usage = model.fit(X, y).predict(X_test, return_usage=True)
        usage, accuracy = usage + model.usage_, np.mean(labels == y_test)
        reference = copy(model).set_params(shots=4096, max_qpu_seconds=None).score(X_test, y_test)
        row |= {
            f"{way}: jobs": usage.jobs,
            f"{way}: QPU seconds": usage.qpu_seconds,
            f"{way}: accuracy": accuracy,
            f"{way}: points below 4,096 shots": 100 * (reference - accuracy),
        }
    return row


def task():
    report("Moons, defaults", partial(whole_task, {}))
    report("Digits 3 against 8, defaults", partial(whole_task, {}), digits)
    report("Moons, the paper's model from random angles", partial(whole_task, PAPER))


def alternating():
    for cap in (1_000_000, 200_000):
        report(
            f"The paper's model from random angles, max_shots={cap:,}",
            lambda seed, *data, cap=cap: train_and_score(
                SamplingEstimator(seed), seed, *data, max_shots=cap
            ),
        )


def settling():
    def measure(seed, X, X_test, y, y_test):
        counter = CountingEstimator(SamplingEstimator(seed))
        model = QNNClassifier(backend=counter, max_shots=15_000, random_state=seed).fit(X, y)
        fixed = model.set_params(shots=1024).score(X_test, y_test)
        counter.take()
        early = model.set_params(adaptive_shots=True).score(X_test, y_test)
        return {
            "accuracy with 1,024 shots": fixed,
            "accuracy with early stopping": early,
            "points lost": 100 * (fixed - early),
            "shots a row": counter.shots / len(X_test),
            "jobs": counter.jobs,
        }

    report("Predicting with early stopping", measure)


def gradient(title, family, rows):
    """Circuits are counted with real sampling; the numbers are compared without noise."""
    width, rng = family.num_qubits, np.random.default_rng(REPORT_SEEDS[0])
    circuit, b = layered_circuit(width, 2), family.random(rng)
    X, w = rng.normal(size=(rows, width)), rng.normal(size=2 * width)
    cotangent = rng.normal(size=(rows, family.num_outputs))
    counter = CountingEstimator(AerEstimator())
    QNN(circuit, family, backend=counter, shots=16).backward(X, w, b, cotangent)
    planned = QNN(circuit, family, backend="aer_statevector").backward(X, w, b, cotangent).weights
    exact = QNN(circuit, family)
    plain = [
        np.vdot(cotangent, exact.forward(X, w + shift, b) - exact.forward(X, w - shift, b)) / 2
        for shift in np.pi / 2 * np.eye(len(w))
    ]
    print(f"{title}\n  {counter.jobs} job, {counter.circuits:,} circuits")
    print(f"  largest difference from shifting each angle alone: {abs(planned - plain).max():.1e}")


def wide():
    gradient("One row of the paper's model on 100 qubits", Observables.local(100, 100), 1)


def whole():
    gradient("A batch of 20 with a whole 4-qubit Hermitian", Observables.full(4, 2), 20)


def miscalibrated():
    """Every RY turns 0.1 rad too far, and a 1 is misread far more often than a 0."""
    noise = NoiseModel()
    overshoot = coherent_unitary_error(RYGate(0.1).to_matrix())
    noise.add_all_qubit_quantum_error(overshoot.compose(depolarizing_error(0.005, 1)), "ry")
    noise.add_all_qubit_quantum_error(depolarizing_error(0.03, 2), "cx")
    noise.add_all_qubit_readout_error(ReadoutError([[0.98, 0.02], [0.32, 0.68]]))
    return AerSimulator(noise_model=noise)


def refit():
    def measure(settings, seed, X, X_test, y, y_test):
        model = QNNClassifier(**settings, random_state=seed).fit(X, y)
        model.set_params(shots=1024)
        clean = model.score(X_test, y_test)
        counter = CountingEstimator(AerEstimator(miscalibrated()))
        noisy = model.set_params(backend=counter).score(X_test, y_test)
        counter.take()
        model.set_params(shots=256).refit_observables(X, y)
        counts = counter.take()
        refitted = model.set_params(shots=1024).score(X_test, y_test)
        return {"simulator": clean, "device": noisy, "after the refit": refitted, **counts}

    for title, settings in {
        "default model": {},
        "paper's model": PAPER | {"solver": "gradient"},
    }.items():
        report(f"Refitting the {title}", lambda *data, settings=settings: measure(settings, *data))


if __name__ == "__main__":
    PARTS = {part.__name__: part for part in (task, alternating, settling, wide, whole, refit)}
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
