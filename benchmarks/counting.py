"""Estimators that sample for real and count what they are sent, and the moons splits.

Nothing here imports qiskit_learnobs, so the counts do not rest on its own.
"""

from math import ceil

import numpy as np
from qiskit import transpile
from qiskit.primitives import BaseEstimatorV2, DataBin, PrimitiveJob, PrimitiveResult, PubResult
from qiskit.primitives.containers.estimator_pub import EstimatorPub
from qiskit.quantum_info import PauliList
from qiskit_aer import AerSimulator
from sklearn.datasets import make_moons

REPORT_SEEDS = range(1000, 1010)  # development used seeds below 100


def moons(seed):
    """X_train, X_test, y_train, y_test: 200 and 1,000 rows with noise 0.2."""
    X, y = make_moons(1200, noise=0.2, random_state=seed)
    return X[:200], X[200:], y[:200], y[200:]


def settings(pub):
    """The pub's Paulis, grouped qubit-wise as Qiskit's Estimators group them."""
    labels = list(dict.fromkeys(label for terms in pub.observables.ravel() for label in terms))
    codes = np.array([list(label) for label in labels])
    if all(len(set(column) - {"I"}) <= 1 for column in codes.T):
        return [labels]
    return [group.to_labels() for group in PauliList(labels).group_commuting(qubit_wise=True)]


def shots_of(pub):
    return ceil(1 / pub.precision**2)


class SamplingEstimator(BaseEstimatorV2):
    """Draws bit strings from Aer's exact probabilities, one draw per binding and setting."""

    def __init__(self, seed, default_shots=1024):
        self.rng = np.random.default_rng(seed)
        self.precision = (default_shots - 0.25) ** -0.5
        self.simulator = AerSimulator(method="statevector", max_parallel_threads=1)

    def run(self, pubs, *, precision=None):
        pubs = [EstimatorPub.coerce(pub, precision or self.precision) for pub in pubs]
        job = PrimitiveJob(lambda: PrimitiveResult([self._measure(pub) for pub in pubs]))
        job._submit()
        return job

    def _measure(self, pub):
        values = pub.parameter_values.as_array(pub.circuit.parameters)
        values = values.reshape(pub.parameter_values.size, -1)
        means = {}
        for labels in settings(pub):
            counts = self.rng.multinomial(
                shots_of(pub), self._outcomes(pub.circuit, labels, values)
            )
            masks = [int("".join("01"[letter != "I"] for letter in label), 2) for label in labels]
            odd = np.bitwise_count(np.array(masks)[:, None] & np.arange(counts.shape[1])) % 2
            means.update(zip(labels, (1.0 - 2.0 * odd) @ counts.T / shots_of(pub), strict=True))
        table = np.array(
            [
                sum(c * means[label] for label, c in terms.items())
                for terms in pub.observables.ravel()
            ]
        )
        which = np.arange(pub.observables.size).reshape(pub.observables.shape)
        evs = table[which, np.arange(len(values)).reshape(pub.parameter_values.shape)]
        return PubResult(DataBin(evs=evs, stds=np.full_like(evs, pub.precision), shape=pub.shape))

    def _outcomes(self, circuit, labels, values):
        turned = circuit.copy()
        for qubit in range(circuit.num_qubits):
            letters = {label[-1 - qubit] for label in labels}
            if "Y" in letters:
                turned.sdg(qubit)
            if letters & {"X", "Y"}:
                turned.h(qubit)
        turned = transpile(turned, basis_gates=["rx", "ry", "rz", "h", "cx"], optimization_level=0)
        turned.save_probabilities()
        binds = [dict(zip(circuit.parameters, values.T, strict=True))]
        result = self.simulator.run(turned, parameter_binds=binds, shots=1).result()
        exact = np.array([result.data(row)["probabilities"] for row in range(len(values))])
        return exact / exact.sum(1, keepdims=True)


class CountingEstimator(BaseEstimatorV2):
    """Passes pubs on to ``inner``, and adds up ``jobs``, ``circuits`` and ``shots``."""

    def __init__(self, inner, default_shots=1024):
        self.inner = inner
        self.precision = (default_shots - 0.25) ** -0.5
        self.jobs = self.circuits = self.shots = 0

    def run(self, pubs, *, precision=None):
        pubs = [EstimatorPub.coerce(pub, precision or self.precision) for pub in pubs]
        self.jobs += 1
        for pub in pubs:
            circuits = pub.parameter_values.size * len(settings(pub))
            self.circuits += circuits
            self.shots += circuits * shots_of(pub)
        return self.inner.run(pubs)

    def take(self):
        """The counts so far, which then start again from 0."""
        counts = {"jobs": self.jobs, "circuits": self.circuits, "shots": self.shots}
        self.jobs = self.circuits = self.shots = 0
        return counts
