"""The built-in noisy simulator, against Qiskit's DensityMatrix and the errors that Aer builds."""

from functools import reduce
from itertools import product

import numpy as np
import pytest
from qiskit import QuantumCircuit, transpile
from qiskit.circuit.library import HGate, RXGate, SdgGate
from qiskit.quantum_info import DensityMatrix, SuperOp
from qiskit_aer import noise
from qiskit_aer.noise.device import basic_device_gate_errors

from qiskit_learnobs import layered_circuit
from qiskit_learnobs.backends import SamplerEstimator
from qiskit_learnobs.backends.aer import fake_backend
from qiskit_learnobs.backends.primitives import shots_to_precision
from qiskit_learnobs.backends.simulator import SimulatorEstimator
from qiskit_learnobs.backends.statevector import trajectory_sampler
from qiskit_learnobs.backends.statevector.noise import (
    DeviceNoiseModel,
    NoiseModel,
    UniformNoiseModel,
)
from qiskit_learnobs.backends.statevector.trajectory_sampler import (
    StateTooWideError,
    TrajectorySampler,
)
from tests.reference import estimate_values, random_circuit

# Coherent, non-unital and three-qubit errors, and one that differs between a gate's two qubits.
ERRORS = {
    name: SuperOp(error)
    for name, error in {
        "sx": noise.coherent_unitary_error(RXGate(0.1).to_matrix()),
        "rz": noise.phase_damping_error(0.01),
        "ry": noise.reset_error(0.1, 0.05),
        "h": noise.amplitude_damping_error(0.2),
        "cx": noise.amplitude_damping_error(0.1).tensor(noise.depolarizing_error(0.02, 1)),
        "ccx": noise.depolarizing_error(0.3, 3),
        "cry": noise.depolarizing_error(0.1, 1).tensor(noise.amplitude_damping_error(0.2)),
    }.items()
}
BASIS_ROTATIONS = {"X": [HGate()], "Y": [SdgGate(), HGate()]}


class AsymmetricNoiseModel(NoiseModel):
    def has_errors(self, name):
        return name in ERRORS

    def get_readout_error(self, qubit):
        return 0.02 * qubit

    def _compute_error(self, name, qubits):
        return ERRORS[name].data if name in ERRORS else None


def restrict_basis(basis, masks):
    """Return the label of ``basis`` on the qubits of each mask."""
    return sorted({"".join(np.where(mask, list(basis), "I")) for mask in masks})


def compute_expected_values(circuit, basis, labels):
    """Return the values of ``labels`` under `AsymmetricNoiseModel`, when measured in ``basis``."""
    circuit, state = circuit.copy(), DensityMatrix.from_label("0" * circuit.num_qubits)
    for qubit, pauli in enumerate(reversed(basis)):
        for gate in BASIS_ROTATIONS.get(pauli, ()):
            circuit.append(gate, [qubit])
    for instruction in circuit.data:
        qubits = [circuit.find_bit(qubit).index for qubit in instruction.qubits]
        state = state.evolve(instruction.operation, qubits)
        if instruction.name in ERRORS:
            state = state.evolve(ERRORS[instruction.name], qubits)
    contrasts = 1 - 0.04 * np.arange(circuit.num_qubits)[::-1]
    signs = [
        reduce(
            np.kron,
            [[1, 1] if p == "I" else [c, -c] for p, c in zip(label, contrasts, strict=True)],
        )
        for label in labels
    ]
    return np.array(signs) @ state.probabilities()


@pytest.mark.parametrize(("name", "noise_scale"), [("fake_manila", 1), ("fake_perth", 200)])
def test_every_gate_of_a_device_has_the_error_that_aer_builds(name, noise_scale):
    target = fake_backend(name, noise_scale).target
    model = DeviceNoiseModel(target)
    for gate, qubits, error in basic_device_gate_errors(target=target):
        assert model.get_error(gate, qubits) == pytest.approx(SuperOp(error).data, abs=1e-12)
    assert model.get_error("rz", (0,)) is None


@pytest.mark.parametrize("basis", ["ZZZZZZ", "XYZXYZ", "IXIIZI"])
def test_samples_have_the_mean_and_variance_of_the_density_matrix(basis):
    circuit, shots = transpile(layered_circuit(6, 2, 6), basis_gates=["rz", "sx", "cx"]), 500
    row = np.random.default_rng(0).normal(size=circuit.num_parameters) / 2
    singles = np.eye(6, dtype=bool)
    labels = restrict_basis(basis, [*singles, *(singles | np.eye(6, k=1, dtype=bool))])
    expected = compute_expected_values(circuit.assign_parameters(row), basis, labels)
    estimator = SimulatorEstimator(TrajectorySampler(AsymmetricNoiseModel(), seed=0))

    exact = estimate_values(estimator, circuit, labels, row, 0)
    rows = np.tile(row, (200, 1, 1))
    sampled = estimate_values(estimator, circuit, labels, rows, shots_to_precision(shots))

    assert exact == pytest.approx(expected, abs=1e-10)
    assert sampled.mean(axis=0) == pytest.approx(expected, abs=4 / np.sqrt(200 * shots))
    assert sampled.var(axis=0) == pytest.approx((1 - expected**2) / shots, rel=0.4, abs=1e-12)


@pytest.mark.parametrize("shots", [1, 5000])
@pytest.mark.parametrize("seed", range(4))
def test_each_row_has_its_own_joint_distribution(seed, shots, monkeypatch):
    """Rows share some angles and come in any order, and rows and shots span several blocks."""
    monkeypatch.setattr(trajectory_sampler, "_MAX_BLOCK_SHOTS", 4480)
    monkeypatch.setattr(trajectory_sampler, "_MAX_BLOCK_ENTRIES", 2 * 4**4)
    rng, circuit = np.random.default_rng(seed), random_circuit(seed, 4, 6)
    circuit.ccx(3, 0, 2)
    circuit.cry(circuit.parameters[0], 2, 1)
    distinct_rows = rng.normal(size=5) + np.tril(np.ones((5, 5)))[:, rng.permutation(5)]
    row_indices = rng.permutation(np.arange(100_000 // shots) % 5)
    basis = rng.choice(list("XYZ"), 4)
    labels = restrict_basis(basis, product([0, 1], repeat=4))
    expected = np.array(
        [
            compute_expected_values(circuit.assign_parameters(r), basis, labels)
            for r in distinct_rows
        ]
    )
    estimator = SimulatorEstimator(TrajectorySampler(AsymmetricNoiseModel(), seed=seed))

    exact = estimate_values(estimator, circuit, labels, distinct_rows[:, None], 0)
    rows = distinct_rows[row_indices, None]
    sampled = estimate_values(estimator, circuit, labels, rows, shots_to_precision(shots))

    assert exact == pytest.approx(expected, abs=1e-10)
    means = np.array([sampled[row_indices == index].mean(axis=0) for index in range(5)])
    assert means == pytest.approx(expected, abs=4 / np.sqrt(20_000))


def test_adjacent_shots_and_equal_rows_are_uncorrelated():
    """The tree sorts shots by outcome, but must write each one to its original index."""
    circuit = layered_circuit(3, 1, 1).measure_all(inplace=False)
    sampler = TrajectorySampler(UniformNoiseModel(0.05, 0.02), seed=0)
    rows = np.ones((2, circuit.num_parameters))

    samples = sampler.run([(circuit, rows)], shots=4000).result()[0].data.meas

    bits = samples.to_bool_array().transpose(0, 2, 1).reshape(6, -1)
    correlations = np.corrcoef(bits[:, 1:], bits[:, :-1])[:6, 6:], np.corrcoef(bits)[:3, 3:]
    assert max(np.abs(each).max() for each in correlations) < 4 / np.sqrt(4000)


def test_long_shallow_chain_holds_few_qubits_at_once():
    circuit = layered_circuit(100, 2, 2)
    pub = circuit, "Z" * 100, np.ones(circuit.num_parameters), shots_to_precision(1)

    def sample_parity(max_width):
        sampler = TrajectorySampler(UniformNoiseModel(), max_width=max_width)
        return estimate_values(SamplerEstimator(sampler), *pub)

    assert abs(sample_parity(6)) == 1
    with pytest.raises(StateTooWideError, match=r"keeps \d qubits entangled.* at most 2\."):
        sample_parity(2)


def test_control_flow_is_rejected():
    circuit = QuantumCircuit(1, 1)
    circuit.measure(0, 0)
    with circuit.if_test((0, 1)):
        circuit.x(0)
    circuit.measure_all()
    with pytest.raises(ValueError, match=r"'if_else'.*backend='aer_shots'"):
        TrajectorySampler(UniformNoiseModel()).run([circuit])
