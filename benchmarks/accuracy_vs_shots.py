"""Accuracy on moons against shots, beside sQUlearn and qiskit-machine-learning.

usage: python -m benchmarks.accuracy_vs_shots [measure] [plot] [ROUTE ...]

Naming a route measures only that one again.
Measuring needs `pip install squlearn==0.12.0 qiskit-machine-learning==0.9.1`. Every route is
sampled for real and counted by the same kind of wrapper, and predicts with 1,024 shots a circuit.
"""

import json
import sys
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from qiskit.primitives import BackendEstimatorV2, BaseSamplerV2, DataBin, PubResult
from qiskit.primitives.containers.sampler_pub import SamplerPub
from qiskit.quantum_info import Pauli, Statevector
from qiskit_aer.primitives import SamplerV2
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks.counting import REPORT_SEEDS, CountingEstimator, SamplingEstimator, moons, shots_of
from benchmarks.defaults import ProductSampler
from qiskit_learnobs import QNNClassifier, layered_circuit
from qiskit_learnobs.circuits import split_parameters

RESULTS = Path(__file__).with_suffix(".json")
PICTURE = Path(__file__).parents[1] / "docs" / "images" / "accuracy-vs-shots.png"
SHOTS = (4, 16, 75, 256)  # for a training circuit
KERNEL_SHOTS = (4, 16, 64)

pauli = cache(Pauli)


class CountingSampler(BaseSamplerV2):
    """Aer's Sampler with a new seed for every job, counting shots."""

    def __init__(self, seed):
        self.rng, self.default_shots, self.shots = np.random.default_rng(seed), 1024, 0

    def run(self, pubs, *, shots=None):
        pubs = [SamplerPub.coerce(pub, shots or self.default_shots) for pub in pubs]
        self.shots += sum(pub.shots * pub.size for pub in pubs)
        return SamplerV2(seed=int(self.rng.integers(2**31))).run(pubs)


class OnePauliEstimator(SamplingEstimator):
    """The same draws, much sooner, for sQUlearn's pubs of one binding and one Pauli each."""

    state_of = None

    def _measure(self, pub):
        values = pub.parameter_values.as_array(pub.circuit.parameters).ravel().tolist()
        if self.state_of != (key := (id(pub.circuit), values)):
            self.state_of, self.state = key, Statevector(pub.circuit.assign_parameters(values))
        [(label, coefficient)] = pub.observables[()].items()
        chance = np.clip((1 + self.state.expectation_value(pauli(label)).real) / 2, 0, 1)
        mean = 2 * self.rng.binomial(shots_of(pub), chance) / shots_of(pub) - 1
        return PubResult(DataBin(evs=np.array(coefficient * mean), stds=np.array(pub.precision)))


class Relay(BackendEstimatorV2):
    """sQUlearn takes only an Estimator that names a backend."""

    def __init__(self, counter):
        options = {"default_precision": counter.precision}
        super().__init__(backend=counter.inner.simulator, options=options)
        self.counter = counter

    def run(self, pubs, *, precision=None):
        job = self.counter.run(pubs)
        job.result()  # or sQUlearn polls for it
        return job


def paper_encoding(seed, X, y):
    """(circuit, frozen angles, encoding): the paper's 4 qubits, on standardised features."""
    angles = np.random.default_rng(seed).normal(size=8)
    return layered_circuit(4, 2, 2), angles, StandardScaler().fit(X).transform


def our_encoding(seed, X, y):
    model = QNNClassifier().fit(X, y)  # these three do not depend on any measurement
    return model.circuit_, model.weights_, model.encoding_


def ours(seed, X, X_test, y, y_test):
    """Yields the training shots, the accuracy, and the shots for a prediction."""
    for shots in SHOTS:
        counter = CountingEstimator(ProductSampler(seed))
        model = QNNClassifier(backend=counter, max_shots=shots * len(X), random_state=seed)
        model.fit(X, y)
        spent = counter.take()["shots"]
        accuracy = model.set_params(shots=1024, adaptive_shots=False).score(X_test, y_test)
        yield spent, accuracy, counter.shots / len(X_test)


def sampler_route(encoding, seed, X, X_test, y, y_test):
    """`SamplerQNN`'s probabilities into a logistic regression, with its penalty cross-validated."""
    from qiskit_machine_learning.neural_networks import SamplerQNN

    circuit, angles, encode = encoding(seed, X, y)
    inputs, weights = split_parameters(circuit)
    sampler = CountingSampler(seed)
    network = SamplerQNN(
        circuit=circuit, sampler=sampler, input_params=inputs, weight_params=weights
    )

    def measure(rows, shots):
        sampler.default_shots, sampler.shots = shots, 0
        return network.forward(encode(rows), angles), sampler.shots

    test, predicting = measure(X_test, 1024)
    for shots in SHOTS:
        train, spent = measure(X, shots)
        head = LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000).fit(train, y)
        yield spent, np.mean(head.predict(test) == y_test), predicting / len(X_test)


def projected_kernel(encoding, seed, X, X_test, y, y_test):
    """`ProjectedQuantumKernel`'s one-qubit expectations, then its Gaussian kernel and an SVC."""
    from squlearn import Executor
    from squlearn.encoding_circuit import QiskitEncodingCircuit
    from squlearn.kernel import ProjectedQuantumKernel

    circuit, angles, encode = encoding(seed, X, y)
    sampling = OnePauliEstimator(seed)

    def measure(rows, shots):
        counter = CountingEstimator(sampling, shots)
        kernel = ProjectedQuantumKernel(
            QiskitEncodingCircuit(circuit, parameter_label=["theta"]),
            Executor(Relay(counter)),
            initial_parameters=angles,
        )
        return kernel.evaluate_qnn(encode(rows)), counter.shots

    test, predicting = measure(X_test, 1024)
    for shots in KERNEL_SHOTS:
        train, spent = measure(X, shots)
        yield spent, SVC(gamma=1.0).fit(train, y).score(test, y_test), predicting / len(X_test)


ROUTES = {
    "qiskit-learnobs": ours,
    "QML Sampler, paper's circuit": partial(sampler_route, paper_encoding),
    "QML Sampler, our encoding": partial(sampler_route, our_encoding),
    "sQUlearn kernel, paper's circuit": partial(projected_kernel, paper_encoding),
    "sQUlearn kernel, our encoding": partial(projected_kernel, our_encoding),
}
STYLES = dict(zip(ROUTES, ("C0o-", "C1s--", "C1s-", "C2^--", "C2^-"), strict=True))


def measure_routes(names):
    warnings.simplefilter("ignore")  # the peers' deprecations
    results = json.loads(RESULTS.read_text())
    for name in names:
        runs = np.array([list(ROUTES[name](seed, *moons(seed))) for seed in REPORT_SEEDS])
        spent, accuracy, predicting = runs.mean(axis=0).T.round(4).tolist()
        errors = runs[:, :, 1].std(axis=0, ddof=1) / len(runs) ** 0.5
        results[name] = {
            "training shots": spent,
            "accuracy": accuracy,
            "standard error": errors.round(4).tolist(),
            "shots a prediction": predicting[0],
        }
        print(name, results[name], flush=True)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


def plot():
    results = json.loads(RESULTS.read_text())
    figure = Figure(figsize=(9.5, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    for place, (name, row) in enumerate(results.items()):
        style = STYLES[name]
        fill = "white" if "--" in style else style[:2]
        points = row["training shots"], row["accuracy"], row["standard error"]
        left.errorbar(*points, fmt=style, mfc=fill, capsize=2, label=name, zorder=9 - place)
        bar = right.barh(-place, row["shots a prediction"], color=fill, edgecolor=style[:2])
        right.bar_label(bar, fmt=" {:,.0f}")
    splits = [moons(seed) for seed in REPORT_SEEDS]
    svc = [make_pipeline(StandardScaler(), SVC()).fit(X, y).score(Z, z) for X, Z, y, z in splits]
    left.axhline(np.mean(svc), color="gray", linestyle=":", label="classical RBF SVC")
    left.set(xscale="log", xlabel="shots to train on 200 rows", ylabel="test accuracy on moons")
    left.set_title("Training")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    right.set_yticks(-np.arange(len(results)), [name.replace(", ", ",\n") for name in results])
    right.set(xlabel="shots a row, at 1,024 a circuit", title="Prediction")
    right.margins(x=0.35)
    figure.savefig(PICTURE, dpi=130)


if __name__ == "__main__":
    for step in sys.argv[1:] or ("measure", "plot"):
        if step == "plot":
            plot()
        else:
            measure_routes(ROUTES if step == "measure" else [step])
