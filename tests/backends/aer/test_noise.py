"""Noisy simulation by components, against Aer running the whole circuit with its own model."""

from functools import cache, reduce

import numpy as np
import pytest
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter
from qiskit.circuit.library import RXGate
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import AerSimulator, noise

from qiskit_learnobs import QNN, Observables, layered_circuit
from qiskit_learnobs.backends import Profile
from qiskit_learnobs.backends.aer import AerEstimator, fake_backend
from qiskit_learnobs.backends.aer.noise import build_device_noise
from qiskit_learnobs.backends.aer.sampler import AerSampler
from qiskit_learnobs.backends.primitives import shots_to_precision
from qiskit_learnobs.backends.resolution import resolve_backend
from tests.reference import estimate_values, random_circuit


@pytest.fixture
def experiments(monkeypatch):
    """Record Aer's result for each row of each circuit."""
    recorded, original_run = [], AerSimulator.run

    def record_run(self, *args, **options):
        job = original_run(self, *args, **options)
        recorded.extend(job.result().results)
        return job

    monkeypatch.setattr(AerSimulator, "run", record_run)
    return recorded


@cache
def get_device_and_model(name, noise_scale):
    device = fake_backend(name, noise_scale)
    return device, noise.NoiseModel.from_backend(device)


def compute_device_probabilities(device, model, circuit, qubits):
    """Return the distribution of the bits of ``qubits`` from Aer's density matrix of all qubits."""
    circuit = circuit.copy()
    circuit.save_probabilities(qubits)
    simulator = AerSimulator(method="density_matrix", noise_model=model, enable_truncation=False)
    probabilities = simulator.run(circuit, shots=1).result().data()["probabilities"]
    flips = [device.target["measure"][qubit,].error for qubit in reversed(qubits)]
    return reduce(np.kron, [[[1 - p, p], [p, 1 - p]] for p in flips]) @ probabilities


def compute_parities(probabilities):
    """Return the means of all products of Z, indexed by the bit mask of their qubits."""
    outcomes = np.arange(probabilities.shape[-1])
    return probabilities @ (-1.0) ** np.bitwise_count(outcomes[:, None] & outcomes)


def list_z_products(qubits, width):
    """Return the observables of `compute_parities`."""
    supports = [
        [qubit for bit, qubit in enumerate(qubits) if mask >> bit & 1]
        for mask in range(2 ** len(qubits))
    ]
    return [SparsePauliOp.from_sparse_list([("Z" * len(s), s, 1)], width) for s in supports]


def build_asymmetric_model():
    """Return every kind of error, unequal between qubits and between the two qubits of a gate."""
    model = noise.NoiseModel(["rz", "sx", "cx"])
    model.add_all_qubit_quantum_error(noise.coherent_unitary_error(RXGate(0.1).to_matrix()), "sx")
    model.add_all_qubit_quantum_error(noise.phase_damping_error(0.01), "rz")
    asymmetric = noise.amplitude_damping_error(0.1).tensor(noise.depolarizing_error(0.02, 1))
    model.add_all_qubit_quantum_error(asymmetric, "cx")
    model.add_quantum_error(noise.amplitude_damping_error(0.3), "measure", [1])
    model.add_all_qubit_readout_error(noise.ReadoutError([[0.98, 0.02], [0.15, 0.85]]))
    model.add_readout_error(noise.ReadoutError([[0.8, 0.2], [0, 1]]), [2], warnings=False)
    return model


def build_timed_circuit(device, layout):
    """Return a transpiled chain with one parameter, a delay of 28 µs and a reset."""
    circuit, angle = QuantumCircuit(3), Parameter("a")
    circuit.ry(angle, 0)
    circuit.ry(1, 2)
    circuit.cx(0, 1)
    circuit.delay(16 * 8000, 1)
    circuit.cx(1, 2)
    circuit.reset(1)
    circuit.rx(2 * angle, 1)
    circuit.cx(1, 0)
    return transpile(
        circuit, device, initial_layout=layout, optimization_level=1, seed_transpiler=0
    )


@pytest.mark.parametrize("is_simulator", [False, True], ids=["fake", "simulator"])
@pytest.mark.parametrize("is_timed", [False, True], ids=["random", "timed"])
@pytest.mark.parametrize(
    ("name", "layout"), [("fake_manila", [4, 3, 2]), ("fake_perth", [5, 3, 1])]
)
def test_exact_values_match_aer_on_the_whole_device(name, layout, is_timed, is_simulator):
    device, model = get_device_and_model(name, 3)
    circuit = (
        build_timed_circuit(device, layout)
        if is_timed
        else transpile(random_circuit(1, 3, 4), device, initial_layout=layout, seed_transpiler=0)
    )
    rows = np.random.default_rng(0).normal(size=(2, circuit.num_parameters))
    qubits = circuit.layout.final_index_layout()
    pub = circuit, list_z_products(qubits, device.num_qubits), rows[:, None]
    probabilities = [
        compute_device_probabilities(device, model, circuit.assign_parameters(row), qubits)
        for row in rows
    ]
    backend = AerSimulator.from_backend(device, noise_model=model) if is_simulator else device

    values = estimate_values(AerEstimator(backend), *pub)

    assert values == pytest.approx(compute_parities(np.array(probabilities)), abs=1e-10)
    assert values != pytest.approx(estimate_values(AerEstimator(), *pub), abs=1e-2)


@pytest.mark.parametrize(
    ("method", "shots", "row_count"), [("statevector", 8, 500), ("density_matrix", 200, 200)]
)
def test_device_samples_follow_the_density_matrix_and_are_independent(
    experiments, method, shots, row_count
):
    """The tuning options change no distribution.

    The variance detects shot branching, with which Aer draws one readout error for a whole branch.
    """
    device, model = get_device_and_model("fake_manila", 5)
    circuit, angles, qubits = build_timed_circuit(device, [4, 3, 2]), [0.9, 2.3], [4, 3, 2, 0]
    circuit.cx([2, 1], [1, 0])  # a component of 5 qubits is above the threshold for fusion
    circuit.cx(1, 2)
    probabilities = [
        compute_device_probabilities(device, model, circuit.assign_parameters([angle]), qubits)
        for angle in angles
    ]
    expected = compute_parities(np.array(probabilities))[:, 1:]
    rows = np.tile(angles, row_count // 2).reshape(-1, 1, 1)
    pub = circuit, list_z_products(qubits, 5)[1:], rows, shots_to_precision(shots)
    experiments.clear()

    values = estimate_values(AerEstimator(device, seed=0), *pub)

    assert {experiment.metadata["method"] for experiment in experiments} == {method}
    scores = (values.reshape(-1, *expected.shape) - expected) / np.sqrt((1 - expected**2) / shots)
    assert np.abs(scores.mean(axis=0)).max() < 5 / np.sqrt(len(scores))
    by_row = scores.reshape(row_count, -1)
    assert np.abs((by_row**2).mean(axis=0) - 1).max() < 5 * np.sqrt(2 / row_count)
    for lag in (1, 2):
        assert np.abs((by_row[lag:] * by_row[:-lag]).mean(axis=0)).max() < 5 / np.sqrt(row_count)


def test_device_noise_of_some_qubits_has_the_readout_errors_of_the_whole_device():
    device, whole_model = get_device_and_model("fake_perth", 1)
    qubits = [5, 0, 3]

    model = build_device_noise(device.target, qubits, {("measure", (q,)) for q in qubits})

    def index_readout_errors(noise_model):
        errors = [error for error in noise_model.to_dict()["errors"] if error["type"] == "roerror"]
        return {error["gate_qubits"][0][0]: error["probabilities"] for error in errors}

    expected = index_readout_errors(whole_model)
    assert index_readout_errors(model) == {i: expected[qubit] for i, qubit in enumerate(qubits)}


@pytest.mark.parametrize("seed", range(2))
def test_exact_values_under_a_user_model_match_the_measurements_of_aer(seed):
    simulator, shots = AerSimulator(noise_model=build_asymmetric_model()), 20_000
    circuit = transpile(random_circuit(seed, 3, 2), basis_gates=["rz", "sx", "cx"])
    row = np.random.default_rng(seed).normal(size=5)
    measured = circuit.assign_parameters(row).measure_all(inplace=False)
    counts = simulator.run(measured, shots=shots, seed_simulator=seed).result().get_counts()
    frequencies = np.array([counts.get(f"{outcome:03b}", 0) for outcome in range(8)]) / shots

    values = estimate_values(AerEstimator(simulator), circuit, list_z_products(range(3), 3), row)

    assert values == pytest.approx(compute_parities(frequencies), abs=4 / np.sqrt(shots))


@pytest.mark.parametrize("shots", [None, 4000])
@pytest.mark.parametrize(("qubits", "expected"), [(None, [-0.4, -0.4]), ([3], [-1, -0.4])])
def test_quantum_error_on_measure_precedes_the_measurement(qubits, expected, shots):
    model, error = noise.NoiseModel(), noise.amplitude_damping_error(0.3)
    if qubits is None:
        model.add_all_qubit_quantum_error(error, "measure")
    else:
        model.add_quantum_error(error, "measure", qubits)
    model.add_all_qubit_quantum_error(noise.depolarizing_error(0.5, 1), "id")  # not in the circuit
    circuit = QuantumCircuit(4)
    circuit.x(1)
    circuit.cx(1, 3)
    estimator = AerEstimator(AerSimulator(noise_model=model), seed=0)

    values = estimate_values(
        estimator, circuit, ["IIZI", "ZIII"], None, shots and shots_to_precision(shots)
    )

    assert values == pytest.approx(expected, abs=5 / np.sqrt(shots) if shots else 1e-10)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "automatic"},
        {"method": "density_matrix", "runtime_parameter_bind_enable": True},
        {"method": "stabilizer"},
        {"method": "matrix_product_state"},
    ],
    ids=lambda options: options["method"],
)
def test_component_without_parameters_receives_no_additional_error(options):
    model, circuit = noise.NoiseModel(), QuantumCircuit(1)
    model.add_all_qubit_quantum_error(noise.pauli_error([("X", 1)]), "rz")
    circuit.x(0)
    estimator = AerEstimator(AerSimulator(noise_model=model, **options))
    values = estimate_values(estimator, circuit, "Z", np.empty((3, 0)), shots_to_precision(50))
    assert values.tolist() == [-1] * 3


def test_basis_rotations_have_gate_errors():
    model = noise.NoiseModel()
    model.add_all_qubit_quantum_error(noise.depolarizing_error(0.2, 1), "sx")
    circuit = QuantumCircuit(1)
    circuit.sx(0)
    estimator = AerEstimator(AerSimulator(noise_model=model))
    assert estimate_values(estimator, circuit, "Y") == pytest.approx(-0.64)


@pytest.mark.parametrize(
    ("method", "shots"), [("statevector", 10), ("matrix_product_state", 10), ("automatic", 100)]
)
def test_samples_under_a_user_model_match_the_exact_values(method, shots):
    circuit = transpile(layered_circuit(3, 1, 3), basis_gates=["rz", "sx", "cx"])
    rows = np.tile(np.random.default_rng(0).normal(size=circuit.num_parameters), (200, 1, 1))
    labels, model = ["IIZ", "IYI", "XII", "IYZ", "XYI", "XYZ"], build_asymmetric_model()
    exact = estimate_values(AerEstimator(AerSimulator(noise_model=model)), circuit, labels, rows[0])
    estimator = AerEstimator(AerSimulator(method=method, noise_model=model), seed=0)

    values = estimate_values(estimator, circuit, labels, rows, shots_to_precision(shots))

    assert values.mean(axis=0) == pytest.approx(exact, abs=4 / np.sqrt(200 * shots))
    assert values.var(axis=0) == pytest.approx((1 - exact**2) / shots, rel=0.4)


def test_adjacent_shots_are_uncorrelated():
    """Aer returns counts, which must not become sorted samples."""
    circuit = QuantumCircuit(3)
    circuit.sx([0, 1, 2])
    circuit.rz(Parameter("a"), 0)
    circuit.cx(0, 1)
    circuit.measure_all()
    sampler = AerSampler(get_device_and_model("fake_manila", 3)[0], seed=0)

    samples = sampler.run([(circuit, np.zeros((2, 1)))], shots=4000).result()[0].data.meas

    bits = samples.to_bool_array().transpose(0, 2, 1).reshape(6, -1)
    correlations = np.corrcoef(bits[:, 1:], bits[:, :-1])[:6, 6:], np.corrcoef(bits)[:3, 3:]
    assert max(np.abs(each).max() for each in correlations) < 4 / np.sqrt(4000)


@pytest.mark.parametrize("shots", [2113, 2114])
def test_rows_of_noisy_shots_do_not_share_seeds(experiments, shots):
    """Aer seeds shot ``s`` of a row with that row's seed plus ``s``."""
    circuit = QuantumCircuit(1)
    circuit.rz(Parameter("a"), 0)
    simulator = AerSimulator(method="statevector", noise_model=build_asymmetric_model())

    estimate_values(
        AerEstimator(simulator, seed=0), circuit, "Z", np.zeros((2, 1)), shots_to_precision(shots)
    )

    first, second = (experiment.seed_simulator for experiment in experiments)
    assert abs(first - second) >= shots


@pytest.mark.parametrize("profile_name", ["aer_noisy", "statevector_noisy"])
def test_each_qubit_has_its_own_readout_error(profile_name):
    backend, qubits = resolve_backend(profile_name), range(0, 156, 7)
    paulis = [SparsePauliOp.from_sparse_list([("Z", [qubit], 1)], 156) for qubit in qubits]
    expected = [1 - 2 * backend.target["measure"][qubit,].error for qubit in qubits]
    values = estimate_values(backend.estimator, QuantumCircuit(156), paulis)
    assert values == pytest.approx(expected, abs=1e-12)


def test_modified_calibration_is_not_read_from_the_cache():
    device, circuit = GenericBackendV2(2, seed=0), QuantumCircuit(2)
    circuit.x(0)
    before = estimate_values(AerEstimator(device), circuit, "IZ")
    properties = device.target["x"][0,]
    properties.error = 0.25
    device.target.update_instruction_properties("x", (0,), properties)

    after = estimate_values(AerEstimator(device), circuit, "IZ")

    assert before < -0.9
    assert after == pytest.approx(before / 2, abs=0.01)


def test_profile_error_rates_have_their_closed_form():
    circuit = QuantumCircuit(1)
    circuit.x(0)
    profile = Profile("uniform", "aer", gate_error=0.1, readout_error=0.05)
    qnn = QNN(circuit, Observables.fixed_z(1, 1), None, backend=profile)
    assert qnn.forward(np.empty((1, 0))).item() == pytest.approx(-0.9 * 0.9, abs=1e-10)


def test_device_wide_circuit_with_a_gate_on_uncoupled_qubits_is_rejected():
    circuit = QuantumCircuit(5)
    circuit.cx(0, 4)
    with pytest.raises(ValueError, match=r"no cx gate on qubits \[0, 4\]"):
        estimate_values(AerEstimator(fake_backend("fake_manila")), circuit, "ZZZZZ")


@pytest.mark.parametrize("kind", ["aer", "statevector"])
@pytest.mark.parametrize(("duration", "unit"), [(30, "us"), (135_001, "dt")])
def test_delay_need_not_be_a_multiple_of_the_device_alignment(kind, duration, unit):
    device, circuit = fake_backend("fake_manila"), QuantumCircuit(1)
    circuit.x(0)
    circuit.delay(duration, 0, unit=unit)
    profile = Profile("manila", kind, device="fake_manila", initial_layout=(0,), tiling=False)
    qnn = QNN(circuit, Observables.fixed_z(1, 1), None, backend=profile)
    contrast = 1 - 2 * device.target["measure"][0,].error
    expected = contrast * (1 - 2 * np.exp(-30e-6 / device.target.qubit_properties[0].t1))
    # The tolerance covers the error of the x gate, which is 1.6e-4.
    assert qnn.forward(np.empty((1, 0))).item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["aer", "statevector"])
def test_wide_density_matrix_is_rejected(kind):
    profile = Profile("exact", kind, gate_error=0.1)
    qnn = QNN(layered_circuit(13, 1, 1), Observables.fixed_z(13, 13), backend=profile)
    with pytest.raises(ValueError, match="limited to 12 entangled qubits, got 13"):
        qnn.forward([[0.0]], np.ones(13))


def test_unknown_device_name_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'fake_fez'"):
        fake_backend("FakeFez")
