"""Aer runs every ``aer_*`` profile, and a user's AerSimulator runs with its own options."""

from math import ceil
from typing import NamedTuple

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.result import Result
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError, depolarizing_error

from qiskit_learnobs import QNN, Observables, layered_circuit, measure
from qiskit_learnobs.backends import Profile
from qiskit_learnobs.backends.aer import fake_backend

SHOTS = 4000
MAX_SAMPLING_ERROR = 5 / np.sqrt(SHOTS)  # five standard errors of a Pauli with mean 0


class AerCall(NamedTuple):
    simulator: AerSimulator
    circuits: list[QuantumCircuit]
    shots: int | None
    result: Result


@pytest.fixture
def aer_calls(monkeypatch):
    """Record each call of ``AerSimulator.run``."""
    calls, original_run = [], AerSimulator.run

    def record_run(self, circuits, *args, **options):
        job = original_run(self, circuits, *args, **options)
        listed = [circuits] if isinstance(circuits, QuantumCircuit) else list(circuits)
        calls.append(AerCall(self, listed, options.get("shots"), job.result()))
        return job

    monkeypatch.setattr(AerSimulator, "run", record_run)
    return calls


def get_experiments(calls):
    return [experiment for call in calls for experiment in call.result.results]


def build_entangled_pair(angle=1.0):
    circuit = QuantumCircuit(2)
    circuit.ry(angle, 0)
    circuit.cx(0, 1)
    return circuit


def build_noise_model():
    """Return a model that multiplies the pair's <ZZ> by 0.7 · 0.8² = 0.448."""
    model = NoiseModel()
    model.add_all_qubit_quantum_error(depolarizing_error(0.3, 2), "cx")
    model.add_all_qubit_readout_error(ReadoutError([[0.9, 0.1], [0.1, 0.9]]))
    return model


@pytest.mark.parametrize("method", ["density_matrix", "matrix_product_state", "statevector"])
@pytest.mark.parametrize("is_noisy", [True, False])
def test_user_simulator_runs_by_its_own_method(aer_calls, method, is_noisy):
    simulator = AerSimulator(method=method, noise_model=build_noise_model() if is_noisy else None)

    data = measure([build_entangled_pair()], ["ZZ"], backend=simulator, shots=SHOTS, seed=0)

    assert {id(call.simulator) for call in aer_calls} == {id(simulator)}
    assert [(each.metadata["method"], each.shots) for each in get_experiments(aer_calls)] == [
        (method, SHOTS)
    ]
    expected = 0.448 if is_noisy else 1
    assert data.expectations(["ZZ"]).item() == pytest.approx(expected, abs=MAX_SAMPLING_ERROR)


def test_bond_dimension_limit_truncates_the_state():
    simulator = AerSimulator(
        method="matrix_product_state", matrix_product_state_max_bond_dimension=1
    )

    data = measure([build_entangled_pair()], ["IZ"], backend=simulator, shots=SHOTS, seed=0)

    # Only the larger Schmidt component |00> remains. Without truncation the value is cos(1).
    assert data.expectations(["IZ"]).item() == 1


def test_shots_option_is_the_default_sample_count(aer_calls):
    data = measure([build_entangled_pair()], ["ZZ"], backend=AerSimulator(shots=37))

    assert data.shots == 37
    assert [experiment.shots for experiment in get_experiments(aer_calls)] == [37]


def test_user_simulator_options_are_not_modified():
    simulator = AerSimulator(method="density_matrix", noise_model=build_noise_model(), shots=37)
    options_before = dict(simulator.options.items())

    measure([build_entangled_pair()], ["ZZ"], backend=simulator, shots=5, seed=0)

    assert dict(simulator.options.items()) == options_before


def test_seeded_user_simulator_draws_new_samples_in_each_call():
    simulator = AerSimulator(seed_simulator=7)
    qnn = QNN(layered_circuit(2, 0), Observables.fixed_z(2, 2), backend=simulator, shots=100)
    X = np.linspace(-0.5, 0.5, 20).reshape(10, 2)

    assert not np.array_equal(qnn.forward(X), qnn.forward(X))


@pytest.mark.parametrize(
    ("create_backend", "tiling", "tile_count"),
    [
        pytest.param(lambda: "aer_shots", True, 1, id="aer_shots"),
        pytest.param(lambda: "aer_noisy", False, 1, id="aer_noisy"),
        pytest.param(lambda: Profile("p", "aer", gate_error=0.01), True, 1, id="gate_error"),
        pytest.param(lambda: Profile("p", "aer", device="fake_manila"), True, 2, id="profile"),
        pytest.param(lambda: fake_backend("fake_perth"), True, 2, id="fake_device"),
    ],
)
@pytest.mark.parametrize("shots", [1, 37])
def test_aer_receives_the_shots_of_each_tile(aer_calls, create_backend, tiling, tile_count, shots):
    rows = [build_entangled_pair(angle) for angle in (0.5, 1.0, 1.5)]

    measure(rows, ["ZZ"], backend=create_backend(), shots=shots, tiling=tiling)

    shots_per_tile = ceil(shots / tile_count)
    assert {call.shots for call in aer_calls} == {shots_per_tile}
    assert len(get_experiments(aer_calls)) == len(rows) * tile_count
    assert {circuit.num_qubits for call in aer_calls for circuit in call.circuits} == {2}


def test_values_are_computed_from_the_samples_of_aer(aer_calls):
    data = measure([build_entangled_pair()], ["IZ"], backend="aer_shots", shots=SHOTS)

    (call,) = aer_calls
    counts = call.result.get_counts()
    zero_count = sum(count for outcome, count in counts.items() if "1" not in outcome)
    assert data.expectations(["IZ"]).item() == pytest.approx(2 * zero_count / SHOTS - 1, abs=1e-10)


def test_unconnected_parts_are_separate_aer_circuits(aer_calls):
    row = QuantumCircuit(60)
    for qubit in range(0, 60, 2):
        row.compose(build_entangled_pair(0.5 + qubit / 60), [qubit, qubit + 1], inplace=True)

    data = measure([row], ["Z" * 60], backend="aer_shots", shots=16)

    assert data.expectations(["Z" * 60]).item() == 1
    assert {call.shots for call in aer_calls} == {16}
    assert {circuit.num_qubits for call in aer_calls for circuit in call.circuits} == {2}


@pytest.mark.parametrize("shots", [None, 1, 20_000])
def test_noisy_statevector_backend_never_calls_aer(aer_calls, shots):
    profile = Profile("manila", "statevector", device="fake_manila", shots=shots)

    for backend in (profile, "statevector_noisy"):
        data = measure([build_entangled_pair()], ["ZZ", "XX"], backend=backend, shots=shots)
        assert len(data) == 1

    assert aer_calls == []
