"""Delays, barriers and a transpiled layout reach the backend as the user wrote them."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import Pauli, Statevector
from qiskit.utils import apply_prefix
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel

from qiskit_learnobs import QNN, Observables, QNNRegressor, load, measure
from qiskit_learnobs.backends import Profile, get_profile
from qiskit_learnobs.backends.aer import fake_backend
from tests.standin.ledger import Instance

SHOTS = 4000
MAX_SAMPLING_ERROR = 5 / np.sqrt(SHOTS)  # five standard errors of a Pauli with mean 0
KINGSTON_LAYOUT = (63, 64, 65, 66, 67, 77)

get_device = cache(fake_backend)
on_noisy_kinds = pytest.mark.parametrize("kind", ["aer", "statevector"])
on_noisy_profiles = pytest.mark.parametrize("profile_name", ["aer_noisy", "statevector_noisy"])


def build_relaxation(microseconds):
    circuit = QuantumCircuit(1)
    circuit.x(0)
    circuit.delay(microseconds, 0, unit="us")
    return circuit


def build_repeated_gate(name, count):
    circuit = QuantumCircuit(2)
    circuit.x(0)
    circuit.barrier()
    for _ in range(count):
        getattr(circuit, name)(0, 1)
        circuit.barrier()
    return circuit


def build_pulse_train(pulse_count):
    circuit = QuantumCircuit(1)
    for _ in range(pulse_count):
        circuit.x(0)
        circuit.delay(32, 0, unit="us")
    return circuit


def build_triangle():
    """Return a circuit that needs a swap on any device without three mutually coupled qubits."""
    circuit = QuantumCircuit(3)
    for qubit, angle in enumerate(ParameterVector("x", 3)):
        circuit.ry(angle, qubit)
    circuit.cx([0, 1, 2], [1, 2, 0])
    return circuit


def transpile_onto(circuit, device_name, layout):
    """Transpile without optimization, so that a second transpilation would change the gates."""
    device = get_device(device_name)
    options = {"optimization_level": 0, "seed_transpiler": 0}
    return transpile(circuit, device, initial_layout=list(layout), **options)


def build_kingston_row():
    circuit = QuantumCircuit(6)
    circuit.x(0)
    circuit.cx([0, 1, 2, 3, 2], [1, 2, 3, 4, 5])
    return transpile_onto(circuit, "fake_kingston", KINGSTON_LAYOUT)


@cache
def get_manila_simulator():
    noise_model = NoiseModel.from_backend(get_device("fake_manila"))
    # With truncation of idle qubits, save_expectation_value can read the wrong qubit.
    return AerSimulator(method="density_matrix", noise_model=noise_model, enable_truncation=False)


def compute_noisy_z(transpiled_circuits):
    """Return Aer's <Z> on fake_manila with readout error, shaped (circuits, logical qubits)."""
    readout, circuits, contrasts = get_device("fake_manila").target["measure"], [], []
    for transpiled in transpiled_circuits:
        qubits = transpiled.layout.final_index_layout()
        contrasts.append([1 - 2 * readout[qubit,].error for qubit in qubits])
        circuits.append(transpiled.copy())
        for qubit in qubits:
            circuits[-1].save_expectation_value(Pauli("Z"), [qubit], label=str(qubit))
    result = get_manila_simulator().run(circuits, shots=1).result()
    values = [
        [result.data(index)[str(qubit)] for qubit in transpiled.layout.final_index_layout()]
        for index, transpiled in enumerate(transpiled_circuits)
    ]
    return np.multiply(values, contrasts)


def get_z_labels(num_qubits):
    return ["I" * (num_qubits - 1 - qubit) + "Z" + "I" * qubit for qubit in range(num_qubits)]


def measure_z(rows, num_qubits, backend, **options):
    labels = get_z_labels(num_qubits)
    return measure(rows, labels, backend=backend, seed=0, **options).expectations(labels)


def get_timelines(circuit):
    """Return the (name, qubit indices) of the instructions on each used qubit, in order."""
    timelines = {}
    for instruction in circuit.data:
        qubits = tuple(circuit.find_bit(qubit).index for qubit in instruction.qubits)
        for qubit in qubits:
            timelines.setdefault(qubit, []).append((instruction.name, qubits))
    return timelines


def get_measured_qubits(circuit):
    return {circuit.find_bit(each.qubits[0]).index for each in circuit.get_instructions("measure")}


def assert_same_gates(received, transpiled):
    """Assert that ``received`` is ``transpiled`` followed by Z measurements of its qubits."""
    assert get_measured_qubits(received) == set(transpiled.layout.final_index_layout())
    unmeasured = received.remove_final_measurements(inplace=False)
    assert get_timelines(unmeasured) == get_timelines(transpiled)


@on_noisy_profiles
def test_excited_state_relaxes_during_a_delay(profile_name):
    microseconds = np.array([0, 100, 400])
    target = get_device("fake_kingston").target
    population = np.exp(-microseconds * 1e-6 / target.qubit_properties[0].t1)
    expected = (1 - 2 * population) * (1 - 2 * target["measure"][0,].error)
    profile = replace(get_profile(profile_name), initial_layout=(0,))

    values = measure_z([build_relaxation(int(t)) for t in microseconds], 1, profile, shots=SHOTS)

    assert values[:, 0] == pytest.approx(expected, abs=MAX_SAMPLING_ERROR)


@on_noisy_kinds
@pytest.mark.parametrize("shots", [None, SHOTS])
@pytest.mark.parametrize(
    "rows",
    [
        pytest.param([build_relaxation(t) for t in (0, 100, 400)], id="delay"),
        pytest.param([build_repeated_gate("cx", n) for n in (1, 3, 5, 100)], id="barriers"),
        pytest.param([build_pulse_train(n) for n in (2, 3, 4)], id="pulses"),
    ],
)
def test_noisy_values_match_aer_on_the_unoptimized_circuit(kind, shots, rows):
    num_qubits = rows[0].num_qubits
    layout = (1, 2)[:num_qubits]
    profile = Profile("manila", kind, device="fake_manila", initial_layout=layout, shots=shots)
    expected = compute_noisy_z([transpile_onto(row, "fake_manila", layout) for row in rows])

    values = measure_z(rows, num_qubits, profile)

    # A delay may be rounded to 16 dt, which is 3e-5 of T1.
    assert values == pytest.approx(expected, abs=MAX_SAMPLING_ERROR if shots else 1e-4)


@on_noisy_kinds
def test_each_tile_relaxes_at_its_own_rate(kind):
    row = build_relaxation(100)
    profile = Profile("manila", kind, device="fake_manila", shots=SHOTS)
    by_tile = compute_noisy_z([transpile_onto(row, "fake_manila", [q]) for q in range(5)])

    data = measure([row], ["Z"], backend=profile, seed=0)

    assert data.usage.shots == SHOTS // 5
    assert data.expectations(["Z"]).item() == pytest.approx(
        np.mean(by_tile), abs=MAX_SAMPLING_ERROR
    )


@on_noisy_kinds
def test_trainable_circuit_keeps_its_delay(kind):
    circuit = QuantumCircuit(1)
    circuit.ry(ParameterVector("x", 1)[0], 0)
    circuit.delay(100, 0, unit="us")
    X = np.array([[1.0], [3.0]])
    transpiled = transpile_onto(circuit, "fake_manila", [1])
    expected = compute_noisy_z([transpiled.assign_parameters(row) for row in X])
    profile = Profile("manila", kind, device="fake_manila", initial_layout=(1,))

    values = QNN(circuit, Observables.fixed_z(1, 1), backend=profile).forward(X)

    # The decomposition of ry is not fixed, so allow for the errors of its two sx gates.
    sx_error = get_device("fake_manila").target["sx"][1,].error
    assert values == pytest.approx(expected, abs=8 * sx_error)


def test_ibm_receives_each_delay_on_every_tile(lagos):
    measure([build_relaxation(t) for t in (0, 100, 400)], ["Z"], backend="ibm", shots=14)

    (job,) = lagos.jobs
    dt, microseconds = get_device("fake_lagos").dt, []
    for circuit in job.circuits:
        seconds = dict.fromkeys(get_measured_qubits(circuit), 0.0)
        for instruction in circuit.get_instructions("delay"):
            duration, unit = instruction.operation.duration, instruction.operation.unit
            qubit = circuit.find_bit(instruction.qubits[0]).index
            seconds[qubit] += duration * dt if unit == "dt" else apply_prefix(duration, unit)
        microseconds.append([1e6 * each for each in seconds.values()])
    expected = np.repeat([[0], [100], [400]], 7, axis=1)
    assert np.array(sorted(microseconds)) == pytest.approx(expected, abs=16 * dt * 1e6)


@pytest.mark.parametrize(("name", "count"), [("cz", 1), ("cz", 3), ("cz", 5), ("cx", 100)])
def test_ibm_receives_every_gate_between_barriers(lagos, name, count):
    measure([build_repeated_gate(name, count)], ["ZZ"], backend="ibm", shots=8)

    (circuit,) = lagos.jobs[0].circuits
    timelines, qubits = get_timelines(circuit), get_measured_qubits(circuit)
    assert len(qubits) == 4  # two tiles
    for qubit in qubits:
        names = [each for each, _ in timelines[qubit] if each in ("cx", "barrier")]
        assert names[: 2 * count + 1] == ["barrier", *["cx", "barrier"] * count]
        assert names.count("cx") == count


def test_ibm_receives_every_pulse_between_delays(lagos):
    measure([build_pulse_train(4)], ["Z"], backend="ibm", shots=7)

    (circuit,) = lagos.jobs[0].circuits
    timelines = get_timelines(circuit)
    assert len(timelines) == 7
    for timeline in timelines.values():
        names = [name for name, _ in timeline if name != "barrier"]
        assert names == [*["x", "delay"] * 4, "measure"]


@pytest.mark.parametrize("is_row", [True, False])
def test_gates_outside_the_light_cone_are_not_pruned_from_a_timed_circuit(lagos, is_row):
    circuit = QuantumCircuit(2)
    circuit.ry(0.4 if is_row else ParameterVector("x", 1)[0], 0)
    for _ in range(3):
        circuit.x(1)
        circuit.delay(160, 1)

    if is_row:
        measure([circuit], ["IZ"], backend="ibm", shots=8, tiling=False)
    else:
        QNN(circuit, Observables.fixed_z(2, 1), backend="ibm", tiling=False).forward([[0.4]])

    (received,) = lagos.jobs[0].circuits
    names = [[name for name, _ in timeline] for timeline in get_timelines(received).values()]
    assert ["x", "delay"] * 3 in [each[:6] for each in names]


def test_transpiled_row_runs_once_on_its_own_qubits_on_ibm(standin):
    standin.instances = [Instance("paid", devices=("ibm_kingston",))]
    row = build_kingston_row()

    data = measure([row], get_z_labels(6), backend="ibm", shots=48)

    (job,) = standin.jobs
    assert job.qubits == set(KINGSTON_LAYOUT)
    assert job.executions == 48
    assert_same_gates(*job.circuits, row)
    assert data.jobs[0].qubits == (KINGSTON_LAYOUT,)
    assert data.expectations(get_z_labels(6)).tolist() == [[-1] * 6]


@on_noisy_profiles
def test_transpiled_row_runs_once_on_its_own_qubits_on_a_simulator(profile_name):
    data = measure([build_kingston_row()], ["ZZZZZZ"], backend=profile_name, shots=48)

    assert data.jobs[0].qubits == (KINGSTON_LAYOUT,)
    assert data.usage.shots == data.shots == 48


@on_noisy_kinds
@pytest.mark.parametrize("is_row", [True, False])
def test_routed_circuit_has_the_noise_of_its_own_gates_and_qubits(kind, is_row):
    transpiled = transpile_onto(build_triangle(), "fake_manila", [2, 0, 1])
    X = np.array([[0.3, 0.5, 2.6], [2.9, 0.2, 0.7]])
    rows = [transpiled.assign_parameters(row) for row in X]
    profile = Profile("manila", kind, device="fake_manila")

    if is_row:
        values = measure_z(rows, 3, profile)
    else:
        values = QNN(transpiled, Observables.fixed_z(3, 3), backend=profile).forward(X)

    assert transpiled.layout.final_index_layout() != [2, 0, 1]
    assert values == pytest.approx(compute_noisy_z(rows), abs=1e-8)


@pytest.mark.parametrize("backend", ["statevector", "aer_statevector"])
def test_ideal_backend_reads_a_routed_circuit_by_its_logical_qubits(backend):
    circuit, angles = build_triangle(), [0.3, 0.5, 2.6]
    state = Statevector(circuit.assign_parameters(angles))
    expected = [state.expectation_value(Pauli(label)).real for label in get_z_labels(3)]
    row = transpile_onto(circuit, "fake_manila", [2, 0, 1]).assign_parameters(angles)

    assert measure_z([row], 3, backend)[0] == pytest.approx(expected, abs=1e-10)


def test_transpiled_model_runs_gate_for_gate_before_and_after_loading(lagos, tmp_path):
    transpiled = transpile_onto(build_triangle(), "fake_lagos", [0, 1, 2])
    X = np.random.default_rng(0).uniform(0, np.pi, (8, 3))
    model = QNNRegressor(transpiled, observable="diagonal", backend="ibm", shots=32)

    model.fit(X, np.cos(X[:, 0])).save(tmp_path / "model.json")
    load(tmp_path / "model.json", backend="ibm", shots=32).predict(X)

    assert [job.executions for job in lagos.jobs] == [8 * 32] * 2
    for job in lagos.jobs:
        assert_same_gates(*job.circuits, transpiled)


def test_loaded_model_keeps_its_delays_and_barriers(lagos, tmp_path):
    circuit = QuantumCircuit(2)
    circuit.ry(ParameterVector("x", 1)[0], 0)
    circuit.compose(build_repeated_gate("cx", 3), inplace=True)
    circuit.delay(160, 0)
    X = np.linspace(0, 3, 8)[:, None]
    QNNRegressor(circuit, observable="diagonal").fit(X, np.cos(X[:, 0])).save(tmp_path / "m.json")

    load(tmp_path / "m.json", backend="ibm", shots=8, tiling=False).predict(X)

    (received,) = lagos.jobs[0].circuits
    counts = received.count_ops()
    assert (counts.get("cx"), counts.get("delay")) == (3, 1)


@pytest.mark.parametrize("kind", ["aer", "statevector", "ibm"])
@pytest.mark.parametrize("is_row", [True, False])
def test_circuit_transpiled_for_another_device_is_rejected(lagos, kind, is_row):
    transpiled = transpile_onto(build_triangle(), "fake_manila", [2, 3, 4])
    backend = "ibm" if kind == "ibm" else Profile("lagos", kind, device="fake_lagos", shots=8)

    with pytest.raises(ValueError, match=r"(?i)transpiled|layout"):
        if is_row:
            measure([transpiled.assign_parameters([1, 2, 3])], ["ZZZ"], backend=backend)
        else:
            QNN(transpiled, Observables.fixed_z(3, 1), backend=backend).forward([[1, 2, 3]])

    assert lagos.jobs == []
