"""Bugs reported against other packages, through `QNN` on every kind of local backend."""

from dataclasses import replace
from functools import cache
from math import ceil

import numpy as np
import pytest
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.primitives import (
    BackendEstimatorV2,
    BaseEstimatorV2,
    StatevectorEstimator,
    StatevectorSampler,
)
from qiskit.providers.basic_provider import BasicSimulator
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.transpiler import CouplingMap
from qiskit_aer import AerSimulator
from qiskit_aer.primitives import EstimatorV2
from qiskit_ibm_runtime import Session
from qiskit_ibm_runtime.executor_estimator import Estimator

from qiskit_learnobs import QNN, Observables, layered_circuit
from qiskit_learnobs.backends import Profile, SamplerEstimator, TiledSampler, get_profile
from qiskit_learnobs.backends.aer import AerEstimator, fake_backend
from qiskit_learnobs.backends.resolution import resolve_backend
from tests import reference

get_manila = cache(lambda: fake_backend("fake_manila"))
get_line_device = cache(
    lambda: GenericBackendV2(5, coupling_map=CouplingMap.from_line(5), noise_info=False)
)
EXACT = {
    "statevector": lambda: "statevector",
    "aer_statevector": lambda: "aer_statevector",
    "noiseless device": lambda: Profile("ideal", "aer", device="fake_perth", noise_scale=0),
    "noiseless device, built in": lambda: Profile(
        "ideal", "statevector", device="fake_perth", noise_scale=0
    ),
    "StatevectorEstimator": StatevectorEstimator,
    "Aer's EstimatorV2": EstimatorV2,
}
SAMPLED = {
    "aer_shots": lambda: "aer_shots",
    "AerSimulator": AerSimulator,
    "GenericBackendV2": get_line_device,
    "BasicSimulator": BasicSimulator,
    "BackendEstimatorV2": lambda: BackendEstimatorV2(
        backend=AerSimulator(coupling_map=[[0, 1], [1, 2], [3, 2]]), options={"seed_simulator": 1}
    ),
    "Runtime's Estimator": lambda: Estimator(
        AerSimulator(), {"resilience_level": 0, "simulator": {"seed_simulator": 1}}
    ),
}
NOISY = {
    "statevector_noisy": lambda: "statevector_noisy",
    "aer_noisy, 16 qubits": lambda: replace(get_profile("aer_noisy"), device="fake_guadalupe"),
    "fake device": get_manila,
    "AerSimulator.from_backend": cache(lambda: AerSimulator.from_backend(get_manila())),
    "local Session": lambda: Session(get_manila()),
}
BACKENDS = EXACT | SAMPLED | NOISY
NO_INPUTS, a = np.empty((1, 0)), Parameter("a")


class CountingEstimator(BaseEstimatorV2):
    def __init__(self, inner, max_circuits=None):
        self.inner, self.max_circuits, self.jobs = inner, max_circuits, []

    def run(self, pubs, *, precision=None):
        self.jobs.append([(pub.parameter_values.size, pub.precision) for pub in pubs])
        return self.inner.run(pubs, precision=precision)


def compute_expectation(circuit, label, backend, w, shots=None):
    qnn = QNN(circuit, Observables.from_paulis([label]), None, backend=backend, shots=shots, seed=0)
    return qnn.forward(NO_INPUTS, w, [1.0]).item()


def assert_expectation(expected, circuit, label, name, w):
    shots = None if name in EXACT else 4000
    tolerance = 1e-10 if name in EXACT else 4 / np.sqrt(4000)
    max_noise_bias = 0.15 * abs(expected) if name in NOISY else 0
    actual = compute_expectation(circuit, label, BACKENDS[name](), w, shots)
    assert actual == pytest.approx(expected, abs=tolerance + max_noise_bias)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("gate", ["crx", "cry", "crz", "cp"])
def test_parameterised_controlled_rotations_are_bound(name, gate):
    """Aer leaves these parameters unbound, which would give 1."""
    circuit, on_phase = QuantumCircuit(2), gate in ("crz", "cp")
    circuit.x(0)
    if on_phase:
        circuit.h(1)
    getattr(circuit, gate)(a, 0, 1)
    circuit.x(0)
    assert_expectation(0.707106781187, circuit, "XI" if on_phase else "ZI", name, [np.pi / 4])


@pytest.mark.parametrize("name", BACKENDS)
def test_observables_follow_their_qubits_through_swaps(name):
    """A triangle of gates does not fit the coupling map of any of these devices."""
    circuit = QuantumCircuit(3)
    circuit.ry(1.0, 0)
    circuit.ry(a, 1)
    circuit.x(2)
    circuit.cx([2, 2, 0], [0, 1, 1])
    assert_expectation(-np.cos(1), circuit, "IIZ", name, [0.5])
    assert_expectation(np.cos(1) * np.cos(0.5), circuit, "IZI", name, [0.5])


@pytest.mark.parametrize("layout", [(3, 4), (4, 0)])
@pytest.mark.parametrize("kind", ["aer", "statevector"])
def test_observables_follow_the_initial_layout(kind, layout):
    circuit = QuantumCircuit(2)
    circuit.ry(1.0, 0)
    circuit.ry(a, 1)
    circuit.cz(0, 1)
    profile = Profile("placed", kind, device="fake_manila", noise_scale=0, initial_layout=layout)
    assert compute_expectation(circuit, "ZZ", profile, [0.5]) == pytest.approx(
        0.474159881779, abs=1e-10
    )
    expected = np.sin(1) * np.cos(0.5)
    assert compute_expectation(circuit, "IX", profile, [0.5]) == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("seed", range(3))
def test_exact_backends_match_statevector_and_equal_rows_are_equal(name, seed):
    observables, rng = reference.families(4)[2 * seed], np.random.default_rng(seed)
    qnn = QNN(reference.random_circuit(seed, num_gates=4), observables, backend=EXACT[name]())
    X, w, b = rng.normal(size=(2, 2))[[0, 1, 0]], rng.normal(size=3), observables.random(seed)
    outputs = qnn.forward(X, w, b)
    assert outputs == pytest.approx(reference.outputs(qnn, X, w, b), abs=1e-10)
    assert np.array_equal(outputs[0], outputs[2])
    assert qnn.usage.shots == 0


@pytest.mark.parametrize("name", ["aer_statevector", "Aer's EstimatorV2"])
def test_disjoint_light_cones_match_statevector(name):
    """Aer's own qubit truncation gives incorrect values for these Paulis."""
    observables = Observables.from_paulis(["Z" + "I" * 13, "I" * 11 + "ZXI", "I" * 10 + "YIYI"])
    qnn = QNN(layered_circuit(14, 2, 2), observables, backend=EXACT[name]())
    arguments = [[0.3, 0.9]], np.random.default_rng(0).normal(size=28), [[1.0, 2.0, 3.0]]
    assert qnn.forward(*arguments) == pytest.approx(reference.outputs(qnn, *arguments), abs=1e-10)


@pytest.mark.parametrize("name", ["aer_shots", "GenericBackendV2", "BackendEstimatorV2"])
def test_sampled_backends_agree_within_their_standard_errors(name):
    observables, rng = Observables.local(3, 3), np.random.default_rng(0)
    circuit = reference.random_circuit(0, num_qubits=3, num_gates=3)
    qnn = QNN(circuit, observables, backend=SAMPLED[name](), shots=256, seed=0)
    X, w, b = rng.normal(size=(30, 2)), rng.normal(size=3), observables.random(0)
    outputs, errors = qnn.forward(X, w, b, return_std=True)
    scores = (outputs - reference.outputs(qnn, X, w, b)) / errors
    assert np.sqrt(np.mean(scores**2)) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("name", BACKENDS)
def test_seed_reproduces_the_run_and_noise_differs_between_calls(name):
    circuit = QuantumCircuit(1)
    circuit.h(0)
    call_count = 200 if name in ("statevector", "aer_shots") else 12

    def run_forward(call_count):
        observables, backend = Observables.fixed_z(1, 1), BACKENDS[name]()
        if name == "Aer's EstimatorV2":
            backend.options.run_options["seed_simulator"] = 1
        qnn = QNN(circuit, observables, None, backend=backend, shots=400, seed=5)
        return [qnn.forward(NO_INPUTS).item() for _ in range(call_count)]

    values = run_forward(call_count)
    assert np.std(values, ddof=1) == pytest.approx(0.05, rel=3 / np.sqrt(2 * call_count))
    assert run_forward(3) == values[:3]


def test_seed_reproduces_aer_noisy_with_few_executions_per_tile():
    """These use Aer's per-shot methods, whose shot branching is not determined by the seed."""
    circuit = QuantumCircuit(1)
    circuit.ry(ParameterVector("x", 1)[0], 0)

    def run_forward():
        qnn = QNN(circuit, Observables.fixed_z(1, 1), backend="aer_noisy", shots=400, seed=5)
        return qnn.forward(np.full((4, 1), np.pi / 2)).tolist()

    assert run_forward() == run_forward()


@pytest.mark.parametrize("inner", [AerEstimator, StatevectorEstimator])
def test_job_above_max_circuits_is_split_in_order(inner):
    circuit, x = QuantumCircuit(1), ParameterVector("x", 1)
    circuit.ry(x[0], 0)
    limited, X = CountingEstimator(inner(), max_circuits=100), np.linspace(0, 3, 170)[:, None]
    qnn = QNN(circuit, Observables.from_paulis(["X", "Z"]), backend=limited)
    assert qnn.forward(X, [], [1, 2]) == pytest.approx(np.sin(X) + 2 * np.cos(X), abs=1e-10)
    assert [sum(row_count for row_count, _ in job) for job in limited.jobs] == [100, 100, 100, 40]
    assert (qnn.usage.jobs, qnn.usage.circuits) == (4, 340)


@pytest.mark.parametrize(("tiling", "tile_count"), [(True, 23), (False, 1)])
def test_tiling_divides_the_executions_and_a_wrapper_sees_the_samples(tiling, tile_count):
    counter = CountingEstimator(resolve_backend("statevector_noisy").estimator)
    circuit, observables = layered_circuit(4, 2, 2), Observables.fixed_z(4, 4)
    qnn = QNN(circuit, observables, backend=counter, shots=1024, seed=0, tiling=tiling)
    X, w = np.random.default_rng(0).normal(size=(5, 2)), np.ones(8)
    outputs = qnn.forward(X, w)
    (((row_count, precision),),) = counter.jobs
    assert (row_count, ceil(1 / precision**2)) == (5, 1024)
    assert qnn.usage.shots == 5 * ceil(1024 / tile_count) == qnn.estimate_cost(5).shots
    assert outputs == pytest.approx(reference.outputs(qnn, X, w, observables.random(0)), abs=0.15)


def test_wrapper_around_aer_is_tiled():
    counter, circuit = CountingEstimator(AerEstimator(get_line_device())), QuantumCircuit(2)
    circuit.x(0)
    circuit.cx(0, 1)
    qnn = QNN(circuit, Observables.fixed_z(2, 2), None, backend=counter, shots=301)
    assert qnn.forward(NO_INPUTS).tolist() == [[-1, -1]]
    (((row_count, precision),),) = counter.jobs
    assert (row_count, ceil(1 / precision**2), qnn.usage.shots) == (1, 301, 151)


@pytest.mark.parametrize("kind", ["aer", "statevector"])
@pytest.mark.parametrize("shots", [None, 4000])
def test_uniform_errors_of_a_profile_match_their_closed_form(kind, shots):
    """The circuit is x and cx, each followed by depolarisation, and then a readout error."""
    circuit = QuantumCircuit(2)
    circuit.x(0)
    circuit.cx(0, 1)
    profile = Profile("uniform", kind, gate_error=0.2, readout_error=0.1)
    tolerance = 4 / np.sqrt(shots) if shots else 1e-10
    assert compute_expectation(circuit, "ZI", profile, [], shots) == pytest.approx(
        -(0.8**3), abs=tolerance
    )


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize(
    "create_estimator",
    [EstimatorV2.from_backend, lambda backend: BackendEstimatorV2(backend=backend)],
    ids=["Aer's EstimatorV2", "BackendEstimatorV2"],
)
def test_stock_estimator_runs_on_a_simulator_of_a_device(create_estimator, is_native):
    circuit = QuantumCircuit(2)
    circuit.sx(0)
    circuit.rz(a, 0)
    circuit.sx(0)
    circuit.cx(0, 1)
    if not is_native:
        circuit.t(1)
    estimator = create_estimator(NOISY["AerSimulator.from_backend"]())
    actual = compute_expectation(circuit, "ZI", estimator, [1.0], 4000)
    assert actual == pytest.approx(-np.cos(1), abs=4 / np.sqrt(4000) + 0.15 * np.cos(1))


@pytest.mark.parametrize("sampler_class", [TiledSampler, type("UserSampler", (TiledSampler,), {})])
def test_seed_determines_the_dropped_samples_of_a_users_tiled_sampler(sampler_class):
    """With 2 tiles and 1 shot, each row drops one of its two samples."""
    circuit = QuantumCircuit(2)
    circuit.ry(ParameterVector("x", 1)[0], 0)
    circuit.cx(0, 1)

    def run_forward():
        estimator = SamplerEstimator(sampler_class(StatevectorSampler(), get_line_device().target))
        qnn = QNN(circuit, Observables.fixed_z(2, 1), backend=estimator, shots=1, seed=0)
        return qnn.forward(np.full((60, 1), np.pi / 2)).tolist()

    assert run_forward() == run_forward()
