"""AerEstimator without noise, against Qiskit's StatevectorEstimator and closed forms."""

import pickle

import numpy as np
import pytest
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.primitives import StatevectorEstimator
from qiskit.quantum_info import SparseObservable, SparsePauliOp, Statevector, random_pauli_list
from qiskit_aer import AerSimulator

from qiskit_learnobs import layered_circuit
from qiskit_learnobs.backends.aer import AerEstimator
from qiskit_learnobs.backends.primitives import shots_to_precision
from tests.reference import estimate_values, random_circuit


def to_column(labels):
    return [[label] for label in labels]


def build_pauli(width, label, qubits):
    return SparsePauliOp.from_sparse_list([(label, qubits, 1)], width)


def build_rotations(width):
    circuit = QuantumCircuit(width)
    for qubit, angle in enumerate(ParameterVector("a", width)):
        circuit.ry(angle, qubit)
    return circuit


def build_ghz(width):
    circuit = QuantumCircuit(width)
    circuit.ry(Parameter("a"), 0)
    for qubit in range(width - 1):
        circuit.cx(qubit, qubit + 1)
    return circuit


@pytest.mark.parametrize("seed", range(8))
def test_exact_values_match_qiskit_on_random_gates(seed):
    circuit = random_circuit(seed, num_qubits=5, num_gates=seed)
    paulis = random_pauli_list(5, 9, seed=seed, phase=False)
    sums = [
        SparsePauliOp(paulis[i : i + 3], [0.5, -2, 1]) + build_pauli(5, "", []) for i in (0, 3, 6)
    ]
    pub = circuit, to_column(sums), np.random.default_rng(seed).normal(size=(4, 5))
    assert estimate_values(AerEstimator(), *pub) == pytest.approx(
        estimate_values(StatevectorEstimator(), *pub), abs=1e-10
    )


@pytest.mark.parametrize(
    ("observables", "shape"),
    [("ZX", ()), (["ZX", "XI", "II"], ()), (["ZX", "XI", "ZX"], (3,)), (["ZZ", "XX"], (3, 4, 1))],
)
def test_pubs_broadcast_as_in_qiskit(observables, shape):
    pub = build_rotations(2), observables, np.random.default_rng(0).normal(size=(*shape, 2))
    values, expected = (
        estimate_values(AerEstimator(), *pub),
        estimate_values(StatevectorEstimator(), *pub),
    )
    assert values.shape == expected.shape
    assert values == pytest.approx(expected, abs=1e-10)


def test_each_component_runs_once_for_each_distinct_row(monkeypatch):
    circuit, (a, b, c) = QuantumCircuit(4), ParameterVector("a", 3)
    circuit.rx(a, 0)
    circuit.cx(0, 1)
    circuit.ry(2 * b, 1)
    circuit.rz(c, 1)
    circuit.h(2)
    rows = np.tile(np.random.default_rng(0).normal(size=(5, 3)), (10, 1))
    pub = circuit, to_column(["ZXXZ", "IIYZ", "IXZY"]), rows
    experiments, original_run = [], AerSimulator.run

    def record_run(self, *args, **options):
        job = original_run(self, *args, **options)
        experiments.extend(job.result().results)
        return job

    monkeypatch.setattr(AerSimulator, "run", record_run)
    expected = estimate_values(StatevectorEstimator(), *pub)
    assert estimate_values(AerEstimator(), *pub) == pytest.approx(expected, abs=1e-10)
    assert len(experiments) == 5 + 1 + 1  # qubits 0 and 1; qubit 2; qubit 3


def test_paulis_keep_their_order_across_aer_pubs_and_calls(monkeypatch):
    monkeypatch.setattr("qiskit_learnobs.backends.aer.estimator._MAX_PUB_PAULIS", 4)
    monkeypatch.setattr("qiskit_learnobs.backends.aer.estimator.count_rows_per_call", lambda _: 2)
    labels = random_pauli_list(3, 11, seed=0, phase=False).to_labels()
    pub = random_circuit(0, 3), to_column(labels), np.random.default_rng(0).normal(size=(5, 5))
    assert estimate_values(AerEstimator(), *pub) == pytest.approx(
        estimate_values(StatevectorEstimator(), *pub), abs=1e-10
    )


def test_pubs_keep_their_order_across_circuits_and_blocks_of_rows(monkeypatch):
    monkeypatch.setattr("qiskit_learnobs.backends.aer.estimator.count_rows_per_call", lambda _: 3)
    rows, two, one = (
        np.random.default_rng(0).normal(size=(11, 2)),
        build_rotations(2),
        build_rotations(1),
    )
    pubs = [(two, [["ZZ"]], rows), (one, [["X"]], rows[:, :1]), (two, [["XI"]], rows[::-3])]
    values = [result.data.evs[0] for result in AerEstimator().run(pubs).result()]
    expected = np.cos(rows).prod(axis=1), np.sin(rows[:, 0]), np.sin(rows[::-3, 1])
    assert np.concatenate(values) == pytest.approx(np.concatenate(expected), abs=1e-10)


def test_circuit_modified_in_place_is_simulated_again():
    circuit, estimator = QuantumCircuit(1), AerEstimator()
    assert estimate_values(estimator, circuit, "Z") == 1
    circuit.x(0)
    assert estimate_values(estimator, circuit, "Z") == -1


@pytest.mark.parametrize(
    ("width", "layers", "scale", "tolerance"),
    [(13, 4, 1, 1e-12), (16, 2, 1, 1e-12), (16, 2, 0.01, 1e-12), (17, 2, 0.01, 1e-9)],
)
def test_wide_circuits_are_exact(width, layers, scale, tolerance):
    """From 17 qubits, values come from a matrix product state."""
    circuit = layered_circuit(width, layers, 2)
    values = scale * np.random.default_rng(0).normal(size=circuit.num_parameters)
    paulis = [
        build_pauli(width, "XZ", [3, 4]),
        build_pauli(width, "YY", [5, 6]),
        build_pauli(width, "Z", [width - 1]),
    ]
    state = Statevector(circuit.assign_parameters(values))
    expected = [state.expectation_value(pauli).real for pauli in paulis]
    assert estimate_values(AerEstimator(), circuit, paulis, values) == pytest.approx(
        expected, abs=tolerance
    )


def test_wide_circuits_are_sampled_on_nonadjacent_qubits():
    circuit, paulis = (
        layered_circuit(16, 2, 2),
        [build_pauli(16, "XZ", [3, 4]), build_pauli(16, "Z", [15])],
    )
    pub = circuit, paulis, np.random.default_rng(0).normal(size=circuit.num_parameters)
    for shots in (200, 10_000):  # as a matrix product state, and as a statevector
        sampled = estimate_values(AerEstimator(seed=0), *pub, shots_to_precision(shots))
        assert sampled == pytest.approx(
            estimate_values(AerEstimator(), *pub), abs=4 / np.sqrt(shots)
        )


def test_ghz_state_of_100_qubits_has_its_closed_form():
    paulis = [
        build_pauli(100, "Z", [99]),
        build_pauli(100, "ZZ", [0, 99]),
        build_pauli(100, "X" * 100, range(100)),
    ]
    expected = [np.cos(0.7), 1, np.sin(0.7)]
    assert estimate_values(AerEstimator(), build_ghz(100), paulis, [0.7]) == pytest.approx(
        expected, abs=1e-10
    )
    sampled = estimate_values(
        AerEstimator(seed=0), build_ghz(100), paulis, [0.7], shots_to_precision(200)
    )
    assert sampled == pytest.approx(expected, abs=4 / np.sqrt(200))
    assert sampled[1] == 1


@pytest.mark.parametrize("shots", [1, 75, 128, 1000])
def test_values_are_means_of_the_stated_shots(shots):
    rows = np.full((600, 1), 1.0)
    result = AerEstimator(seed=0).run(
        [(build_ghz(1), "Z", rows)], precision=shots_to_precision(shots)
    )
    data = result.result()[0].data
    zero_counts = (data.evs + 1) / 2 * shots
    assert zero_counts == pytest.approx(zero_counts.round(), abs=1e-9)
    standard_error = np.sin(1) / np.sqrt(shots)
    assert data.evs.mean() == pytest.approx(np.cos(1), abs=4 * standard_error / np.sqrt(600))
    assert data.evs.std() == pytest.approx(standard_error, rel=0.12)
    assert data.stds == pytest.approx(np.sqrt((1 - data.evs**2) / shots))


@pytest.mark.parametrize(("width", "shots"), [(2, 100), (9, 100), (13, 100)])
def test_paulis_of_one_basis_share_their_shots(width, shots):
    paulis = to_column([build_pauli(width, "Z", [qubit]) for qubit in range(width)])
    rows = np.full((30, 1), np.pi / 2)
    values = estimate_values(
        AerEstimator(seed=0), build_ghz(width), paulis, rows, shots_to_precision(shots)
    )
    assert (values == values[0]).all()
    assert values[0].std() == pytest.approx(0.1, rel=0.45)


@pytest.mark.parametrize("shots", [7, 70])
def test_paulis_across_components_come_from_joint_shots(shots):
    """With shared shots, (1 + A + B + AB) / 4 is the frequency of the outcome A = B = 1."""
    circuit = build_rotations(12)
    circuit.cx([0, 1], [1, 2])
    angles = np.random.default_rng(0).uniform(0, 1.2, 12)
    a, b = build_pauli(12, "ZXZ", [0, 2, 5]), build_pauli(12, "Z" * 6, range(6, 12))
    paulis = to_column([a, b, a @ b])
    values = estimate_values(
        AerEstimator(seed=0), circuit, paulis, [angles] * 400, shots_to_precision(shots)
    )
    joint_counts = (1 + values.sum(axis=0)) / 4 * shots
    assert joint_counts == pytest.approx(joint_counts.round(), abs=1e-8)
    assert joint_counts.min() >= -1e-8
    exact = estimate_values(StatevectorEstimator(), circuit, paulis, [angles])[:, 0]
    assert values.mean(axis=1) == pytest.approx(exact, abs=4 / np.sqrt(400 * shots))
    assert values.var(axis=1) == pytest.approx((1 - exact**2) / shots, rel=0.3)


@pytest.mark.parametrize("max_call_shots", [30, 250], ids=["shots", "rows"])
def test_no_samples_are_lost_between_aer_calls(monkeypatch, max_call_shots):
    monkeypatch.setattr("qiskit_learnobs.backends.aer.sampler._MAX_CALL_SHOTS", max_call_shots)
    rows = np.pi * np.tri(10)[:3]
    values = estimate_values(
        AerEstimator(), build_rotations(10), "Z" * 10, rows, shots_to_precision(100)
    )
    assert values == pytest.approx([-1, 1, -1])


def test_component_without_parameters_is_sampled_independently_for_each_row():
    circuit = QuantumCircuit(2)
    circuit.ry(Parameter("a"), 0)
    circuit.h(1)
    pub = circuit, "ZI", np.zeros((200, 1)), shots_to_precision(100)
    values = estimate_values(AerEstimator(seed=0), *pub)
    assert (values**2).mean() == pytest.approx(1 / 100, rel=5 * np.sqrt(2 / 200))
    assert abs(values.mean()) < 5 / np.sqrt(200 * 100)


def test_seed_repeats_a_run_whose_calls_pubs_and_rows_are_independent():
    pub = build_ghz(1), "Z", np.full((500, 1), np.pi / 2), shots_to_precision(100)

    def sample_values(estimator):
        return np.array([r.data.evs for _ in range(2) for r in estimator.run([pub] * 2).result()])

    draws = sample_values(AerEstimator(seed=3))
    assert np.array_equal(draws, sample_values(AerEstimator(seed=3)))
    others = [*draws, np.roll(draws[0], 1), sample_values(AerEstimator(seed=4))[0]]
    assert np.abs(np.triu(np.corrcoef(others), 1)).max() < 4 / np.sqrt(500)


def test_pickled_estimator_continues_the_random_stream():
    estimator, pub = (
        AerEstimator(default_precision=0.1, seed=0),
        (build_ghz(1), "Z", np.ones((9, 1))),
    )
    estimate_values(estimator, *pub)
    restored = pickle.loads(pickle.dumps(estimator))
    assert np.array_equal(estimate_values(restored, *pub), estimate_values(estimator, *pub))


def test_invalid_pubs_are_rejected():
    measured = QuantumCircuit(1)
    measured.measure_all()
    with pytest.raises(ValueError, match="'measure', which an exact simulation cannot run"):
        estimate_values(AerEstimator(), measured, "Z")
    with pytest.raises(ValueError, match="finite"):
        estimate_values(AerEstimator(), build_ghz(1), "Z", [np.nan])
    with pytest.raises(ValueError, match="projector"):
        estimate_values(AerEstimator(), build_ghz(1), SparseObservable("+"), [0.0])


def test_exact_values_are_rejected_for_a_method_that_only_samples():
    estimator = AerEstimator(AerSimulator(method="extended_stabilizer"))
    with pytest.raises(ValueError, match="no exact values with method='extended_stabilizer'"):
        estimate_values(estimator, QuantumCircuit(1), "Z")
