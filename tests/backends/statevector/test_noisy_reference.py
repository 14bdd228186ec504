"""The noisy statevector backend against Aer's density matrix under NoiseModel.from_backend."""

from functools import cache

import numpy as np
import pytest
from qiskit import QuantumCircuit, transpile
from qiskit.quantum_info import Pauli
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel

from qiskit_learnobs import measure
from qiskit_learnobs.backends import Profile
from qiskit_learnobs.backends.aer import fake_backend

SHOTS = 40_000
LABELS = ["IIZ", "IZI", "ZII", "ZZI", "ZZZ", "IIX", "IYI", "XII", "XYX", "YIY", "IXI"]
CASES = [("fake_manila", 1), ("fake_manila", 4), ("fake_perth", 1)]


@cache
def get_device_and_simulator(device_name, noise_scale):
    device = fake_backend(device_name, noise_scale)
    noise_model = NoiseModel.from_backend(device)
    # With truncation of idle qubits, save_expectation_value can read the wrong qubit.
    options = {"method": "density_matrix", "enable_truncation": False}
    return device, AerSimulator(noise_model=noise_model, **options)


def build_random_circuit(device, seed):
    """Return a transpiled circuit with delays of up to 30 µs and resets of entangled qubits."""
    rng = np.random.default_rng(seed)
    circuit = QuantumCircuit(3)
    for layer in range(4):
        for qubit in range(3):
            circuit.u(*rng.uniform(-1.2, 1.2, 3), qubit)
        control, target, _ = rng.permutation(3).tolist()
        circuit.cx(control, target)
        circuit.delay(16 * int(rng.integers(1, 8500)), int(rng.integers(3)))
        if layer in (0, 2):
            circuit.reset(control)
    layout = rng.permutation(4)[:3].tolist()
    return transpile(
        circuit, device, initial_layout=layout, optimization_level=1, seed_transpiler=0
    )


def rotate_to_z_basis(transpiled, label):
    """Return the circuit with the basis rotations for ``label``, and the qubits to read."""
    circuit, qubits = transpiled.copy(), []
    for pauli, qubit in zip(label[::-1], transpiled.layout.final_index_layout(), strict=True):
        if pauli == "X":
            circuit.rz(np.pi / 2, qubit)
        if pauli in "XY":
            circuit.sx(qubit)
        if pauli != "I":
            qubits.append(qubit)
    return circuit, qubits


@cache
def build_problem(device_name, noise_scale, seed):
    """Return a random row and Aer's values of LABELS, including rotation and readout errors."""
    device, simulator = get_device_and_simulator(device_name, noise_scale)
    row, circuits, contrasts = build_random_circuit(device, seed), [], []
    for label in LABELS:
        circuit, qubits = rotate_to_z_basis(row, label)
        circuit.save_expectation_value(Pauli("Z" * len(qubits)), qubits)
        circuits.append(circuit)
        contrasts.append(np.prod([1 - 2 * device.target["measure"][q,].error for q in qubits]))
    result = simulator.run(circuits, shots=1).result()
    return row, np.multiply([each.data.expectation_value for each in result.results], contrasts)


@pytest.mark.parametrize("shots", [None, SHOTS])
@pytest.mark.parametrize(
    ("device_name", "noise_scale", "seed"), [(*CASES[seed % 3], seed) for seed in range(6)]
)
def test_random_circuit_matches_the_density_matrix(device_name, noise_scale, seed, shots):
    row, expected = build_problem(device_name, noise_scale, seed)
    profile = Profile("noisy", "statevector", device=device_name, noise_scale=noise_scale)

    data = measure([row], LABELS, backend=profile, shots=shots, seed=seed)

    assert {"delay", "reset"} <= set(row.count_ops())
    tolerance = 5 * np.sqrt((1 - expected**2) / shots) if shots else 1e-8
    np.testing.assert_array_less(np.abs(data.expectations(LABELS)[0] - expected), tolerance)


@pytest.mark.parametrize("shots", [None, SHOTS])
def test_uniform_error_rates_have_their_closed_form(shots):
    row = QuantumCircuit(2)
    row.x(0)
    row.cx(0, 1)
    profile = Profile("uniform", "statevector", gate_error=0.1, readout_error=0.05)

    data = measure([row], ["IZ", "ZZ"], backend=profile, shots=shots, seed=0)

    # Each depolarizing channel and each readout multiplies a Pauli that it acts on by 0.9.
    # Before the cx, ZZ is Z on qubit 1, which the error of the x gate does not reach.
    tolerance = 5 / np.sqrt(shots) if shots else 1e-10
    assert data.expectations(["IZ", "ZZ"])[0] == pytest.approx([-(0.9**3), 0.9**3], abs=tolerance)
