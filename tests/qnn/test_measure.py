import re
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import QuantumCircuit
from qiskit.quantum_info import Pauli, Statevector
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, amplitude_damping_error, depolarizing_error

from qiskit_learnobs import QNN, BudgetError, Observables, collect, layered_circuit, measure
from qiskit_learnobs.backends.statevector import sampled
from tests import reference
from tests.reference import random_circuit, random_states

ALL_LABELS = ["".join(characters) for characters in product("IXYZ", repeat=3)]


def compute_exact_expectations(states, labels):
    vectors = [Statevector(state) for state in states]
    return np.array([[psi.expectation_value(Pauli(p)).real for p in labels] for psi in vectors])


def assert_within_error(measurements, states, labels):
    means, errors = measurements.expectations(labels, return_std=True)
    assert np.all(np.abs(means - compute_exact_expectations(states, labels)) <= 5 * errors + 1e-10)


def list_compatible_labels(basis):
    return [
        "".join(characters) for characters in product(*({"I", character} for character in basis))
    ]


@pytest.mark.parametrize("shots", [None, 3000])
@pytest.mark.parametrize("backend", ["statevector", "aer_statevector"])
@pytest.mark.parametrize("real", [True, False])
def test_heterogeneous_states_are_measured_in_one_job(backend, shots, real):
    states = random_states(0, 3, 7, "mixed", real)
    for paulis in (Observables.full(3, 1), ALL_LABELS):
        measurements = measure(states, paulis, backend=backend, shots=shots, seed=0)
        assert (len(measurements), measurements.usage.jobs, measurements.shots) == (7, 1, shots)
        assert_within_error(measurements, states, ALL_LABELS)


def test_labels_are_grouped_into_bases_and_other_labels_raise():
    states = random_states(1, 3, 3, "circuits")
    measurements = measure(states, ["ZII", "IIX", "ZII", "YII"], shots=2000, seed=0)
    assert measurements.settings == ["ZIX", "YIX"]
    assert_within_error(measurements, states, ["ZIX", "YIX"])
    with pytest.raises(ValueError, match="IZI"):
        measurements.expectations(["IZI"])


@pytest.mark.parametrize("seed", range(6))
def test_all_paulis_compatible_with_network_bases_are_correct(seed):
    """Check that light-cone pruning is safe even if it turns a complex circuit into a real one."""
    circuit = random_circuit(seed, 4, 6) if seed else layered_circuit(4, 1)
    circuit.rx(0.9, 3)
    qnn = QNN(circuit, Observables.local(4, 2), shots=4000, seed=seed)
    rng = np.random.default_rng(seed)
    X, w = rng.normal(size=(3, qnn.num_inputs)), rng.normal(size=qnn.num_weights)
    measurements, states = qnn.measure(X, w), reference.states(qnn, X, w)
    labels = [label for basis in measurements.settings for label in list_compatible_labels(basis)]
    assert_within_error(measurements, states, labels + qnn.observables.paulis.labels())
    with pytest.raises(ValueError, match="YIII"):
        measurements.expectations(["YIII"])


def test_chunked_sampling_gives_identical_results(monkeypatch):
    states, qnn = (
        random_states(0, 3, 9, "vectors"),
        QNN(None, Observables.diagonal(3, 1), shots=333),
    )

    def sample_network():
        qnn.reseed(0)
        return qnn.measure(states).bits, qnn.expectations(states)

    bits, expectations = sample_network()
    monkeypatch.setattr(sampled, "MAX_CALL_WORK", 1)
    assert np.array_equal(sample_network()[0], bits)
    assert_allclose(sample_network()[1], expectations, atol=1e-14)


def test_wide_entangled_state_is_sampled():
    ghz = QuantumCircuit(40)
    ghz.h(0)
    ghz.cx(range(39), range(1, 40))
    measurements = measure([ghz], ["Z" * 40], shots=100, seed=0)
    end_correlation, first_qubit_z = measurements.expectations(
        ["Z" + "I" * 38 + "Z", "I" * 39 + "Z"]
    )[0]
    assert end_correlation == 1
    assert abs(first_qubit_z) < 0.5


@pytest.mark.parametrize("backend", ["statevector", "aer_shots"])
@pytest.mark.parametrize("kind", ["vectors", "mixed"])
def test_shadows(backend, kind):
    states, shots = random_states(2, 3, 4, kind), 4000  # about 150 for a Pauli of weight 3
    measurements = measure(states, "shadows", backend=backend, shots=shots, seed=0)
    assert (len(measurements), measurements.shots, measurements.usage.jobs) == (4, shots, 1)
    assert_within_error(measurements, states, ALL_LABELS)


def test_shadows_of_vectors_are_sampled_in_blocks(monkeypatch):
    monkeypatch.setattr(sampled, "MAX_BLOCK_ENTRIES", 64)
    states = random_states(3, 3, 2, "vectors")
    assert_within_error(measure(states, "shadows", shots=3000, seed=0), states, ALL_LABELS)


def test_shadow_confidence_intervals_have_95_percent_coverage():
    states = random_states(4, 3, 40, "vectors")
    measurements = measure(states, "shadows", shots=2000, seed=0)
    means, errors = measurements.expectations(ALL_LABELS[1:], return_std=True)
    assert (
        0.93
        < np.mean(
            np.abs(means - compute_exact_expectations(states, ALL_LABELS[1:])) < 1.96 * errors
        )
        < 0.97
    )


def test_ibm_measures_all_rows_in_one_job_of_shared_tiled_circuits(standin):
    template = layered_circuit(2, 1)
    states = [template.assign_parameters(np.full(4, k / 3)) for k in range(4)]
    states[2:2] = [*random_states(0, 2, 2, "vectors"), QuantumCircuit(2)]
    measurements = measure(states, ["ZZ", "XY"], backend="ibm", shots=1000)
    (job,) = standin.jobs
    assert measurements.usage.shots < len(states) * 2 * 1000 / 10
    assert_within_error(measurements, states, ["ZZ", "IZ", "XY", "XI"])
    assert measurements.jobs[0].id == job.id

    shadows = measure(states[1:3], "shadows", backend="ibm", shots=150, seed=0)
    assert (len(standin.jobs), shadows.shots) == (2, 150)
    assert len(job.qubits) > 20 > len(standin.jobs[1].qubits)
    assert_within_error(shadows, states[1:3], ["IZ", "YI", "XX", "ZZ"])
    for wide_states in (random_states(0, 9, 1, "vectors"), [QuantumCircuit(157)]):
        with pytest.raises(ValueError, match="qubits"):
            measure(wide_states, "shadows", backend="ibm", shots=1)
    assert len(standin.jobs) == 2


@pytest.mark.parametrize("composite", [False, True])
def test_user_noise_model_applies_to_state_preparation_as_in_aer(composite):
    noise = NoiseModel()
    noise.add_all_qubit_quantum_error(depolarizing_error(0.2, 1), ["rx", "x", "custom"])
    noise.add_all_qubit_quantum_error(amplitude_damping_error(0.3), "ry")
    simulator, circuit = AerSimulator(method="density_matrix", noise_model=noise), QuantumCircuit(2)
    circuit.ry(0.4, 1)
    states, expected, observables = [], [], Observables.diagonal(2, 1)
    for angle in (0.3, 1.1):
        state = QuantumCircuit(2)
        state.x([0, 0])
        state.rx(angle, 0)
        state.cx(0, 1)
        if composite:
            state.unitary(Pauli("Y").to_matrix(), 1, label="custom")
        full_circuit = state.compose(circuit)
        full_circuit.save_density_matrix()
        rho = simulator.run(full_circuit).result().data()["density_matrix"]
        states.append(state)
        expected.append([rho.expectation_value(p).real for p in observables.paulis.to_list()])
    actual = QNN(circuit, observables, backend=simulator, shots=10**6, seed=0).expectations(states)
    assert_allclose(actual, expected, atol=5e-3)


def test_shadows_are_collected_from_ibm_by_ticket(standin):
    states = random_states(0, 2, 2, "circuits")
    ticket = measure(states, "shadows", backend="ibm", shots=100, wait=False)
    assert_within_error(collect(ticket.id), states, ["IZ", "YI", "XI"])
    assert len(standin.jobs) == 1


def test_shadows_over_cap_raise_with_max_shots():
    states = [QuantumCircuit(2)] * 10
    with pytest.raises(BudgetError, match=r"shots=\d+ would fit") as exc_info:
        measure(states, "shadows", shots=10_000, max_qpu_seconds=5)
    shots = int(re.search(r"shots=(\d+) would", str(exc_info.value))[1])
    assert measure(iter(states), "shadows", shots=shots, max_qpu_seconds=5).usage.qpu_seconds == 5


def test_shadows_are_reproducible_only_with_a_seed():
    digests = [
        measure([QuantumCircuit(3)], "shadows", shots=64, seed=seed).digest
        for seed in (1, 1, None, None)
    ]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


@pytest.mark.parametrize("paulis", [["ZZZ", "XIY"], "shadows"])
def test_ticket_result_equals_blocking_result(tmp_path, monkeypatch, paulis):
    monkeypatch.setenv("LEARNOBS_STORE", str(tmp_path))
    arguments = random_states(0, 3, 4, "mixed"), paulis, "statevector", 100, 0
    ticket = measure(*arguments, wait=False)
    assert ticket.done()
    assert ticket.result().digest == collect(ticket.id).digest == measure(*arguments).digest


@pytest.mark.parametrize(
    ("states", "paulis", "message"),
    [
        ([QuantumCircuit(2)], "shadow", "or 'shadows', got 'shadow'"),
        ([QuantumCircuit(2)], ["ZZZ"], "2 qubits, but the observables act on 3"),
        ([QuantumCircuit(2)], ["II"], "nothing to measure"),
        ([QuantumCircuit(2)], [], "At least one Pauli"),
        ([], ["Z"], "At least one state"),
        ([[1.0, 1.0]], ["Z"], "not normalised"),
        (["01"], ["ZZ"], "row 0 is"),
    ],
)
def test_invalid_arguments_raise(states, paulis, message):
    with pytest.raises(ValueError, match=message):
        measure(states, paulis)
