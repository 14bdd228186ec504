"""Each backend's Estimator receives the observable's Paulis, and its values train the model."""

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.primitives import (
    DataBin,
    EstimatorPub,
    PrimitiveResult,
    PubResult,
    StatevectorEstimator,
)
from qiskit_aer import AerSimulator
from qiskit_aer.primitives import EstimatorV2, SamplerV2

from qiskit_learnobs import QNN, Observables, QNNRegressor
from qiskit_learnobs.backends import Profile, SamplerEstimator
from qiskit_learnobs.backends.aer import fake_backend
from tests.standin.ledger import Instance

LABELS = ["IZ", "ZZ", "XX", "XI"]
X = np.linspace(0, np.pi, 12)[:, None]
TARGETS = np.cos(X[:, 0])  # the exact <IZ>, which equals <ZI>

# By name: the factory of the backend, and the class whose ``run`` evaluates its pubs.
PATHS = {
    "aer_statevector": (lambda: "aer_statevector", EstimatorV2),
    "aer_shots": (lambda: "aer_shots", SamplerEstimator),
    "aer_device": (lambda: Profile("p", "aer", device="fake_perth", shots=1024), SamplerEstimator),
    "statevector_noisy": (lambda: "statevector_noisy", SamplerEstimator),
    "ibm": (lambda: "ibm", SamplerEstimator),
    "ibm_batch": (lambda: "ibm_batch", SamplerEstimator),
    "ibm_session": (lambda: "ibm_session", SamplerEstimator),
    "AerSimulator": (AerSimulator, SamplerEstimator),
    "fake_device": (lambda: fake_backend("fake_perth"), SamplerEstimator),
    "user_sampler": (lambda: SamplerEstimator(SamplerV2()), SamplerEstimator),
    "user_estimator": (StatevectorEstimator, StatevectorEstimator),
}


class NegatedJob:
    """An Estimator job whose ``evs`` have the opposite sign. All other data are unchanged."""

    def __init__(self, job):
        self.job = job

    def __getattr__(self, name):
        return getattr(self.job, name)

    def result(self, *args, **options):
        result = self.job.result(*args, **options)
        pub_results = [
            PubResult(
                DataBin(**dict(pub.data.items()) | {"evs": -pub.data.evs}, shape=pub.data.shape),
                pub.metadata,
            )
            for pub in result
        ]
        return PrimitiveResult(pub_results, result.metadata)


def create_path(name, request):
    if name.startswith("ibm"):
        request.getfixturevalue("standin").instances = [Instance("paid", devices=("ibm_lagos",))]
    create_backend, estimator_class = PATHS[name]
    return create_backend(), estimator_class


def negate_values(estimator_class, monkeypatch):
    original_run = estimator_class.run
    monkeypatch.setattr(
        estimator_class, "run", lambda *args, **options: NegatedJob(original_run(*args, **options))
    )


def build_circuit():
    circuit = QuantumCircuit(2)
    circuit.ry(ParameterVector("x", 1)[0], 0)
    circuit.cx(0, 1)
    return circuit


def fit_model(backend, **options):
    observable = Observables.from_paulis(["IZ", "ZI"])
    model = QNNRegressor(build_circuit(), observable=observable, backend=backend, random_state=0)
    return model.set_params(**options).fit(X, TARGETS)


def get_coefficient(model):
    """Return the sum of the coefficients of IZ and ZI."""
    return sum(value.real for label, value in model.observables_[0].to_list() if label != "II")


@pytest.mark.parametrize("name", PATHS)
def test_pubs_carry_unit_paulis_on_the_logical_circuit(name, request, monkeypatch):
    backend, estimator_class = create_path(name, request)
    pubs, original_run = [], estimator_class.run

    def record_run(self, submitted, **options):
        submitted = list(submitted)
        pubs.extend(EstimatorPub.coerce(pub) for pub in submitted)
        return original_run(self, submitted, **options)

    monkeypatch.setattr(estimator_class, "run", record_run)

    with QNN(build_circuit(), Observables.from_paulis(LABELS), backend=backend) as qnn:
        qnn.forward(X[:2], None, [[0.3, -2.0, 0.5, 4.0]])

    assert {pub.circuit.num_qubits for pub in pubs} == {2}
    observables = [each for pub in pubs for each in pub.observables.ravel().tolist()]
    assert {tuple(each.items()) for each in observables} == {((label, 1),) for label in LABELS}


@pytest.mark.parametrize("name", PATHS)
def test_negating_the_estimator_values_negates_the_fitted_observable(name, request, monkeypatch):
    backend, estimator_class = create_path(name, request)
    original = get_coefficient(fit_model(backend))

    negate_values(estimator_class, monkeypatch)
    negated = get_coefficient(fit_model(backend, reuse=False))

    # The exact coefficient is 1. Readout error increases it, and regularization decreases it.
    assert original > 0.8
    assert negated < -0.8


@pytest.mark.parametrize("name", ["aer_shots", "statevector_noisy"])
def test_checkpoint_keeps_the_values_of_the_estimator(name, request, monkeypatch, tmp_path):
    backend, estimator_class = create_path(name, request)
    options = {"checkpoint": tmp_path / "checkpoint", "shots": 256}
    with monkeypatch.context() as patch:
        negate_values(estimator_class, patch)
        negated = fit_model(backend, **options)

    stored = fit_model(backend, **options)

    assert (negated.usage_.jobs, stored.usage_.jobs) == (1, 0)
    assert get_coefficient(stored) == get_coefficient(negated) < -0.8


def test_stored_ibm_job_passes_through_the_estimator(request, monkeypatch, tmp_path):
    backend, estimator_class = create_path("ibm", request)
    options = {"checkpoint": tmp_path / "checkpoint", "shots": 256}
    original = fit_model(backend, **options)

    negate_values(estimator_class, monkeypatch)
    negated = fit_model(backend, **options)

    assert (original.usage_.jobs, negated.usage_.jobs) == (1, 0)
    assert get_coefficient(negated) == pytest.approx(-get_coefficient(original), abs=1e-8)
