"""A user's noise model, against Aer running the circuit as the user wrote it."""

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.circuit.library import (
    CXGate,
    HGate,
    IGate,
    PauliGate,
    RXGate,
    RZZGate,
    UnitaryGate,
    XGate,
)
from qiskit.primitives import BackendEstimatorV2
from qiskit.quantum_info import PauliList, SparsePauliOp, random_quantum_channel, random_unitary
from qiskit_aer import AerSimulator, noise
from qiskit_aer.primitives import EstimatorV2, SamplerV2

from qiskit_learnobs import QNN, Observables, QNNRegressor, load
from qiskit_learnobs.backends import SamplerEstimator
from qiskit_learnobs.backends.aer import AerEstimator, fake_backend
from qiskit_learnobs.backends.aer.noise import compute_fingerprint
from qiskit_learnobs.backends.resolution import resolve_backend
from tests import reference

NO_INPUTS = np.empty((1, 0))
NATIVE_GATES = {*AerSimulator(method="density_matrix").configuration().basis_gates}
GATES = [gate for gate in reference.GATES if gate.name in NATIVE_GATES]


def compute_aer_values(circuit, model, operators):
    circuit = circuit.copy()
    for index, operator in enumerate(operators):
        circuit.save_expectation_value(operator, circuit.qubits, label=f"o{index}")
    data = AerSimulator(method="density_matrix", noise_model=model).run(circuit).result().data()
    return np.array([data[f"o{index}"] for index in range(len(operators))])


def build_depolarizing_model(name, width=1, error_rate=0.3):
    model = noise.NoiseModel()
    model.add_all_qubit_quantum_error(noise.depolarizing_error(error_rate, width), name)
    return model


def estimate_value(circuit, label, backend, shots=None):
    observables = Observables.from_paulis([label])
    qnn = QNN(circuit, observables, None, backend=backend, shots=shots, seed=0)
    return qnn.forward(NO_INPUTS, [], [1.0]).item()


def build_random_error(rng, width):
    seed = int(rng.integers(1000))
    paulis = PauliList(["X" * width, "Z" + "Y" * (width - 1)])
    return [
        noise.depolarizing_error(0.2, width),
        noise.coherent_unitary_error(random_unitary(2**width, seed).power(0.2).data),
        noise.QuantumError(
            random_quantum_channel(2**width, seed=seed) * 0.2 + build_identity_channel(width) * 0.8
        ),
        noise.PauliLindbladError(paulis, [0.1, 0.05]),
        noise.PauliError(paulis.insert(0, PauliList(["I" * width])), [0.8, 0.15, 0.05]),
        noise.thermal_relaxation_error(1, 0.7, 0.2, 0.1)
        if width == 1
        else noise.amplitude_damping_error(0.3).tensor(noise.reset_error(0.1, 0.2)),
    ][rng.integers(6 if width < 3 else 5)]


def build_identity_channel(width):
    return noise.depolarizing_error(0, width).to_quantumchannel()


def build_random_case(seed):
    """Some gates have labels, and some errors are only for the qubits of one gate.

    The gates of basis rotations have no errors, since Aer's exact values use no rotation.
    """
    rng, model = np.random.default_rng(seed), noise.NoiseModel()
    circuit = reference.random_circuit(seed, 3, 10, GATES)
    for index, step in enumerate(circuit.data):
        gate, qubits = step.operation.to_mutable(), [circuit.find_bit(q).index for q in step.qubits]
        if rng.random() < 0.25:
            gate.label = f"custom{len(qubits)}"
            circuit.data[index] = step.replace(operation=gate)
        name, error = gate.label or gate.name, build_random_error(rng, len(qubits))
        if name not in {"h", "sdg", "rz", "sx", *model.noise_instructions} and rng.random() < 0.8:
            if rng.random() < 0.5:
                model.add_quantum_error(error, name, qubits, warnings=False)
            if rng.random() < 0.7:
                model.add_all_qubit_quantum_error(build_random_error(rng, len(qubits)), name, False)
    return circuit, model


@pytest.mark.parametrize("seed", range(7))
def test_values_and_gradients_match_aer_on_random_circuits_and_models(seed):
    (circuit, model), rng = build_random_case(seed), np.random.default_rng(seed)
    observables = reference.families(3)[seed % 7]
    qnn = QNN(circuit, observables, backend=AerEstimator(AerSimulator(noise_model=model)))
    x, w, b = rng.normal(size=2), rng.normal(size=3), observables.random(seed)

    def compute_outputs(point):
        bound = circuit.assign_parameters(dict(zip(qnn.inputs + qnn.weights, point, strict=True)))
        return compute_aer_values(bound, model, observables.to_operators(b))

    assert qnn.forward([x], w, b)[0] == pytest.approx(compute_outputs([*x, *w]), abs=1e-9)
    expected_gradient = reference.finite_differences(lambda w: compute_outputs([*x, *w]).sum(), w)
    assert qnn.backward([x], w, b, np.ones((1, 2))).weights == pytest.approx(
        expected_gradient, abs=1e-6
    )


@pytest.mark.parametrize(
    "kind", ["simulator", "AerEstimator", "EstimatorV2", "BackendEstimatorV2", "SamplerV2"]
)
@pytest.mark.parametrize(
    ("gates", "name", "expected"),
    [
        ([XGate()], "x", -0.6687),
        ([IGate()], "id", 0.6687),
        ([RXGate(0.3)], "rx", 0.6389),
        ([CXGate()], "cx", 0.6687),
        ([RZZGate(0.4)], "rzz", 0.6687),
        ([RZZGate(0.4)], "cx", 0.9553),
        ([HGate(), HGate()], "h", 0.4681),
        ([XGate(label="custom"), XGate()], "custom", 0.6687),
        ([XGate(label="custom"), XGate()], "x", 0.6687),
        ([UnitaryGate(np.eye(4))], "unitary", 0.6687),
        ([PauliGate("X")], "X", -0.6687),
    ],
)
def test_error_applies_only_to_its_own_gate(gates, name, expected, kind):
    circuit, model = QuantumCircuit(2), build_depolarizing_model(name, gates[0].num_qubits)
    circuit.ry(0.3, 0)
    for gate in gates:
        circuit.append(gate, range(gate.num_qubits))
    assert compute_aer_values(circuit, model, [SparsePauliOp("IZ")]) == pytest.approx(
        expected, abs=1e-4
    )
    options = {"backend_options": {"noise_model": model, "method": "density_matrix"}}
    backend, shots = {
        "simulator": lambda: (AerSimulator(noise_model=model), 3000),
        "AerEstimator": lambda: (AerEstimator(AerSimulator(noise_model=model)), None),
        "EstimatorV2": lambda: (EstimatorV2(options=options), None),
        "BackendEstimatorV2": lambda: (
            BackendEstimatorV2(backend=AerSimulator(noise_model=model)),
            3000,
        ),
        "SamplerV2": lambda: (SamplerEstimator(SamplerV2(seed=0, options=options)), 3000),
    }[kind]()
    tolerance = 4 / np.sqrt(shots or 10**9)
    assert estimate_value(circuit, "IZ", backend, shots) == pytest.approx(expected, abs=tolerance)


def test_coherent_error_gives_a_real_circuit_a_y_component():
    model, circuit = noise.NoiseModel(), QuantumCircuit(1)
    model.add_all_qubit_quantum_error(noise.coherent_unitary_error(RXGate(0.5).to_matrix()), "x")
    circuit.x(0)
    backend = AerEstimator(AerSimulator(noise_model=model))
    assert estimate_value(circuit, "Y", backend) == pytest.approx(np.sin(0.5))


def test_gradient_of_the_last_rotation_includes_the_readout_error():
    """Measuring X instead, which is valid without noise, would add the readout bias."""
    model, circuit = noise.NoiseModel(), QuantumCircuit(1)
    model.add_all_qubit_readout_error(noise.ReadoutError([[1, 0], [0.3, 0.7]]))
    circuit.ry(Parameter("w"), 0)
    backend = AerEstimator(AerSimulator(noise_model=model))
    qnn = QNN(circuit, Observables.from_paulis(["Z"]), None, backend=backend)
    gradient = qnn.backward(NO_INPUTS, [1.0], [1.0], np.ones((1, 1))).weights
    assert gradient == pytest.approx([-0.7 * np.sin(1)])


def test_circuit_that_fits_the_coupling_map_keeps_its_qubits():
    circuit, model = QuantumCircuit(2), noise.NoiseModel()
    model.add_quantum_error(noise.depolarizing_error(0.3, 1), "x", [1])
    circuit.x([1, 1, 0])
    circuit.cx(0, 1)
    line = AerSimulator(noise_model=model, coupling_map=[[0, 1], [1, 2], [2, 3], [3, 4]])
    device = AerSimulator.from_backend(fake_backend("fake_manila"), noise_model=model)
    for simulator in (line, device):
        assert estimate_value(circuit, "ZI", AerEstimator(simulator)) == pytest.approx(-0.49)
    circuit.h(0)
    assert resolve_backend(line).runs_as_written(circuit)
    assert not resolve_backend(device).runs_as_written(circuit)


def test_circuit_is_transpiled_for_the_noise_of_a_device():
    circuit, fake = QuantumCircuit(1), fake_backend("fake_manila")
    circuit.x(0)
    estimator = BackendEstimatorV2(backend=AerSimulator.from_backend(fake))
    assert -1 < estimate_value(circuit, "Z", estimator, 1000) < -0.85
    fake.run(circuit.measure_all(inplace=False))  # leaves a noise model in its options
    assert not resolve_backend(fake).runs_as_written(circuit)


def test_noise_model_in_run_options_is_applied():
    circuit, models = (
        QuantumCircuit(1),
        [build_depolarizing_model("id"), build_depolarizing_model("id", error_rate=0.5)],
    )
    circuit.id(0)
    estimators = [
        EstimatorV2(options={"run_options": {"noise_model": model, "method": "density_matrix"}})
        for model in models
    ]
    assert [estimate_value(circuit, "Z", each) for each in estimators] == pytest.approx([0.7, 0.5])
    assert resolve_backend(estimators[0]).name != resolve_backend(estimators[1]).name


def test_fitted_and_loaded_model_predicts_under_the_same_noise(tmp_path):
    circuit, model = QuantumCircuit(1), build_depolarizing_model("custom")
    circuit.rx(Parameter("x"), 0, label="custom")
    backend, X = AerEstimator(AerSimulator(noise_model=model)), np.linspace(0, 3, 20)[:, None]
    fitted = QNNRegressor(circuit, observable="local", backend=backend).fit(X, np.cos(X[:, 0]))
    fitted.save(tmp_path / "model.json")
    loaded = load(tmp_path / "model.json").set_params(backend=backend)
    assert loaded.predict(X) == pytest.approx(fitted.predict(X), abs=1e-10)
    assert loaded.predict(X) == pytest.approx(np.cos(X[:, 0]), abs=0.05)


def test_prediction_adds_no_gate_that_could_receive_an_error():
    """On a device it would rotate the qubit into the eigenbasis of its observable."""
    circuit, X = QuantumCircuit(1), np.linspace(0, 3, 20)[:, None]
    circuit.ry(Parameter("x"), 0)
    fitted = QNNRegressor(circuit, observable="local").fit(X, np.cos(X[:, 0] + 1))
    expected, simulator = (
        fitted.predict(X),
        AerSimulator(noise_model=build_depolarizing_model("unitary")),
    )
    predicted = fitted.set_params(backend=AerEstimator(simulator)).predict(X)
    assert predicted == pytest.approx(expected, abs=1e-10)


def test_noise_model_that_matches_no_gate_is_reported(caplog):
    circuit = QuantumCircuit(1)
    circuit.ry(1, 0)
    backend = AerEstimator(AerSimulator(noise_model=build_depolarizing_model("sx")))
    assert estimate_value(circuit, "Z", backend) == pytest.approx(np.cos(1))
    assert "has errors for sx, but no such gate comes before" in caplog.text


def test_delay_receives_its_error():
    circuit = QuantumCircuit(1)
    circuit.ry(1, 0)
    circuit.delay(1000, 0)
    backend = AerEstimator(AerSimulator(noise_model=build_depolarizing_model("delay")))
    assert estimate_value(circuit, "Z", backend) == pytest.approx(0.7 * np.cos(1))


@pytest.mark.parametrize("shots", [None, 10_000])
def test_delay_relaxes_its_own_qubit_under_the_model_of_a_device(shots):
    device, circuit = fake_backend("fake_manila"), QuantumCircuit(4)
    model = noise.NoiseModel.from_backend(device, gate_error=False, readout_error=False)
    circuit.rx(np.pi, 3)  # the model has no error for rx
    circuit.delay(400_000, 3)
    expected = 1 - 2 * np.exp(-400_000 * device.dt / device.target.qubit_properties[3].t1)
    backend = AerEstimator(AerSimulator(noise_model=model))
    tolerance = 5 / np.sqrt(shots) if shots else 1e-10
    assert estimate_value(circuit, "ZIII", backend, shots) == pytest.approx(expected, abs=tolerance)


def test_only_equal_models_share_a_fingerprint():
    models = [build_random_case(seed)[1] for seed in (0, 0, 1)]
    models += [
        build_depolarizing_model("x"),
        build_depolarizing_model("y"),
        build_depolarizing_model("x", error_rate=0.2),
    ]
    assert len(set(map(compute_fingerprint, models))) == 5
