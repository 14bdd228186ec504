"""Rows with resets, mid-circuit measurements, control flow and boxes."""

from math import inf

import numpy as np
import pytest
from numpy import cos, sin
from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister, transpile
from qiskit.circuit import ParameterVector
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime import QiskitRuntimeService, Sampler
from qiskit_ibm_runtime.exceptions import IBMRuntimeError

from qiskit_learnobs import (
    QNN,
    BudgetError,
    Observables,
    QNNRegressor,
    collect,
    measure,
    stored_jobs,
)
from qiskit_learnobs.backends import Profile
from qiskit_learnobs.backends.aer import fake_backend
from tests.standin.ledger import Instance

SHOTS = 2000
MAX_SAMPLING_ERROR = 5 / np.sqrt(SHOTS)  # five standard errors of a Pauli with mean 0
ANGLES = [(0.9, 0.8), (2.3, 0.5)]
LABELS = ["IZ", "ZI", "ZZ", "XX"]


def build_reset(a, b):
    circuit = QuantumCircuit(2)
    circuit.ry(a, 0)
    circuit.cx(0, 1)
    circuit.reset(0)
    circuit.ry(b, 0)
    return circuit


def build_measure(a, b, register_name="c"):
    circuit = QuantumCircuit(QuantumRegister(2), ClassicalRegister(1, register_name))
    circuit.ry(a, 0)
    circuit.measure(0, 0)
    circuit.ry(b, 0)
    circuit.cx(0, 1)
    return circuit


def build_if_else(a, b, condition_value=1):
    unused, flag = ClassicalRegister(2, "unused"), ClassicalRegister(1, "flag")
    circuit = QuantumCircuit(QuantumRegister(2), unused, flag)
    circuit.ry(a, 0)
    circuit.measure(0, flag[0])
    with circuit.if_test((flag, condition_value)):
        circuit.x(1)
    circuit.ry(b, 0)
    return circuit


def build_switch_case(a, b):
    circuit = QuantumCircuit(2, 1)
    circuit.ry(a, 0)
    circuit.measure(0, 0)
    with circuit.switch(circuit.cregs[0]) as case:
        with case(0):
            circuit.z(1)
        with case(1):
            circuit.x(1)
    circuit.ry(b, 0)
    return circuit


def build_for_loop(a, b):
    circuit = QuantumCircuit(2)
    with circuit.for_loop(range(3)):
        circuit.ry(a / 3, 0)
    circuit.ry(b, 1)
    return circuit


def build_while_loop(a, b):
    """Return a circuit that repeats until qubit 0 is measured as 0, and then rotates both."""
    circuit = QuantumCircuit(2, 1)
    circuit.h(0)
    circuit.measure(0, 0)
    with circuit.while_loop((circuit.clbits[0], 1)):
        circuit.h(0)
        circuit.measure(0, 0)
    circuit.ry(a, 0)
    circuit.ry(b, 1)
    return circuit


def build_box(a, b):
    circuit = QuantumCircuit(2)
    with circuit.box():
        circuit.ry(a, 0)
        circuit.ry(b, 1)
    return circuit


def compute_product_values(a, b):
    return [cos(a), cos(b), cos(a) * cos(b), sin(a) * sin(b)]


def compute_feedforward_values(a, b):
    return [cos(a) * cos(b), cos(a), cos(b), 0]


# By instruction name: the row, and the closed form of LABELS.
PROBLEMS = {
    "reset": (build_reset, lambda a, b: [cos(b), cos(a), cos(a) * cos(b), 0]),
    "measure": (build_measure, lambda a, b: [*[cos(a) * cos(b)] * 2, 1, cos(a) * sin(b)]),
    "if_else": (build_if_else, compute_feedforward_values),
    "switch_case": (build_switch_case, compute_feedforward_values),
    "for_loop": (build_for_loop, compute_product_values),
    "while_loop": (build_while_loop, compute_product_values),
    "box": (build_box, compute_product_values),
}
DEVICE_INSTRUCTIONS = ["reset", "measure", "if_else", "switch_case", "for_loop", "box"]
SUPPORTED = {
    "statevector": ["box"],
    "aer_statevector": ["reset", "box"],
    "aer_shots": list(PROBLEMS),
    "user_simulator": ["reset", "measure", "if_else"],
    "aer_device": DEVICE_INSTRUCTIONS,
    "statevector_device": ["reset", "measure", "box"],
    "ibm": DEVICE_INSTRUCTIONS,
}
on_dynamic_instructions = pytest.mark.parametrize("instruction", ["reset", "measure", "if_else"])


def create_backend(name, request):
    """Return the backend for a key of SUPPORTED. Devices have their noise turned off."""
    if name == "ibm":
        request.getfixturevalue("lagos")
    if name.endswith("_device"):
        kind = name.removesuffix("_device")
        return Profile(name, kind, device="fake_manila", noise_scale=0, shots=SHOTS)
    return AerSimulator() if name == "user_simulator" else name


def build_problem(instruction, angles=ANGLES):
    build_row, compute_values = PROBLEMS[instruction]
    return [build_row(*row) for row in angles], np.array([compute_values(*row) for row in angles])


def test_standin_runs_dynamic_circuits_from_the_bare_client(lagos):
    device = QiskitRuntimeService(instance="auto").least_busy()
    instructions, pubs, expected = DEVICE_INSTRUCTIONS[:-1], [], []
    for instruction in instructions:
        build_row, compute_values = PROBLEMS[instruction]
        for angles in (ParameterVector("angle", 2), ANGLES[0]):
            circuit = transpile(build_row(*angles).measure_all(inplace=False), device)
            pubs.append((circuit, ANGLES[0] if circuit.parameters else None))
            expected.append(compute_values(*ANGLES[0])[:3])

    results = Sampler(device).run(pubs, shots=SHOTS).result(poll_interval=0.1)

    values = [result.data.meas.expectation_values(LABELS[:3]) for result in results]
    assert np.array(values) == pytest.approx(np.array(expected), abs=MAX_SAMPLING_ERROR)
    feedforward = results[2 * instructions.index("if_else")].data
    assert feedforward.flag == feedforward.meas.slice_bits(1)
    assert feedforward.unused.get_counts() == {"00": SHOTS}


def test_standin_rejects_instructions_that_the_device_lacks(lagos):
    device = QiskitRuntimeService(instance="auto").least_busy()
    loop, nested_gate = QuantumCircuit(7, 1), QuantumCircuit(7, 1)
    with loop.while_loop((0, 1)):
        loop.x(0)
    with nested_gate.if_test((0, 1)):
        nested_gate.cx(0, 6)

    for circuit, name in ((loop, "while_loop"), (nested_gate, "cx")):
        with pytest.raises(IBMRuntimeError, match=name):
            Sampler(device).run([circuit.measure_all(inplace=False)])

    assert lagos.jobs == []


@pytest.mark.parametrize(
    ("backend_name", "instruction"),
    [(name, instruction) for name, supported in SUPPORTED.items() for instruction in supported],
)
def test_row_has_its_closed_form_values(backend_name, instruction, request):
    rows, expected = build_problem(instruction)
    is_exact = backend_name in ("statevector", "aer_statevector")
    backend = create_backend(backend_name, request)

    data = measure(rows, LABELS, backend=backend, shots=None if is_exact else SHOTS, seed=0)

    tolerance = 1e-10 if is_exact else MAX_SAMPLING_ERROR
    assert data.expectations(LABELS) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("backend_name", ["aer_shots", "statevector_device", "ibm"])
def test_one_job_mixes_unitary_and_dynamic_rows_with_any_register_name(backend_name, request):
    a, b = ANGLES[0]
    rows = [build_box(a, b), *(build_measure(a, b, name) for name in ("meas", "outcome"))]
    expected = np.array([PROBLEMS[name][1](a, b) for name in ("box", "measure", "measure")])

    data = measure(rows, LABELS, backend=create_backend(backend_name, request), shots=SHOTS, seed=0)

    assert data.usage.jobs == 1
    assert data.expectations(LABELS) == pytest.approx(expected, abs=MAX_SAMPLING_ERROR)


@pytest.mark.parametrize(
    ("kind", "instruction"), [("aer", "measure"), ("aer", "if_else"), ("statevector", "measure")]
)
def test_noisy_dynamic_row_matches_aer(kind, instruction):
    device = fake_backend("fake_manila", noise_scale=3)
    row = transpile(PROBLEMS[instruction][0](0.4, 0.3), device, initial_layout=[2, 1])
    reference, register = row.copy(), ClassicalRegister(2, "final")
    reference.add_register(register)
    reference.measure(row.layout.final_index_layout(), register)
    counts = AerSimulator.from_backend(device).run(reference, shots=SHOTS, seed_simulator=0)
    parities = [(-1) ** key[:2].count("1") * n for key, n in counts.result().get_counts().items()]
    profile = Profile("manila", kind, device="fake_manila", noise_scale=3, shots=SHOTS)

    value = measure([row], ["ZZ"], backend=profile, seed=0).expectations(["ZZ"]).item()

    assert value == pytest.approx(sum(parities) / SHOTS, abs=np.sqrt(2) * MAX_SAMPLING_ERROR)


def test_trainable_circuit_follows_a_dynamic_row():
    circuit, weight = QuantumCircuit(2), 0.6
    circuit.ry(ParameterVector("w", 1)[0], 0)
    qnn = QNN(circuit, Observables.fixed_z(2, 1), backend="aer_shots", shots=SHOTS, seed=0)
    rows, _ = build_problem("if_else")
    a, b = np.transpose(ANGLES)

    values, jacobian = qnn.forward(rows, [weight]), qnn.jacobian(rows, [weight])

    assert values.ravel() == pytest.approx(cos(a) * cos(b + weight), abs=MAX_SAMPLING_ERROR)
    assert jacobian.weights.ravel() == pytest.approx(
        -cos(a) * sin(b + weight), abs=MAX_SAMPLING_ERROR
    )


@pytest.mark.parametrize("backend_name", ["aer_statevector", "statevector_device", "ibm"])
def test_trainable_circuit_may_hold_resets_delays_barriers_and_boxes(backend_name, request):
    circuit = build_reset(*ParameterVector("w", 2))
    circuit.barrier()
    circuit.delay(160, 1)
    with circuit.box():
        circuit.x(1)
    shots = None if backend_name == "aer_statevector" else SHOTS
    backend = create_backend(backend_name, request)
    qnn = QNN(circuit, Observables.fixed_z(2, 2), None, backend=backend, shots=shots, seed=0)
    X, (a, b) = np.empty((1, 0)), ANGLES[0]

    values, jacobian = qnn.forward(X, [a, b]), qnn.jacobian(X, [a, b])

    tolerance = MAX_SAMPLING_ERROR if shots else 1e-10
    assert values[0] == pytest.approx([cos(b), -cos(a)], abs=tolerance)
    assert jacobian.weights[0] == pytest.approx(
        np.array([[0, -sin(b)], [sin(a), 0]]), abs=tolerance
    )


@pytest.mark.parametrize("instruction", ["measure", "if_else", "for_loop"])
def test_trainable_circuit_may_not_measure_or_branch(instruction):
    circuit = PROBLEMS[instruction][0](0.3, 0.4)
    circuit.ry(ParameterVector("x", 1)[0], 0)

    with pytest.raises(ValueError, match=f"measure|{instruction}"):
        QNN(circuit, Observables.fixed_z(2, 1), backend="aer_shots").forward([[0.1]])


@pytest.mark.parametrize(
    ("backend_name", "instruction"),
    [
        ("statevector", "reset"),
        ("statevector", "measure"),
        ("statevector", "if_else"),
        ("aer_statevector", "measure"),
        ("aer_statevector", "if_else"),
        ("statevector_noisy", "if_else"),
        ("aer_device", "while_loop"),
    ],
)
def test_simulator_names_the_unsupported_instruction_and_an_alternative(
    backend_name, instruction, request
):
    rows, _ = build_problem(instruction)
    if instruction == "if_else":  # without the measurement, which may be reported first
        rows = [QuantumCircuit(2, 1)]
        with rows[0].if_test((0, 0)):
            rows[0].x(1)

    with pytest.raises(ValueError, match=instruction) as error:
        measure(rows, LABELS, backend=create_backend(backend_name, request))

    assert "aer_shots" in str(error.value)


@pytest.mark.parametrize(
    ("device", "instruction"), [("ibm_guadalupe", "if_else"), ("ibm_lagos", "while_loop")]
)
def test_instruction_that_the_device_lacks_is_rejected_before_any_job(standin, device, instruction):
    standin.instances = [Instance("paid", devices=(device,))]
    rows = [build_box(0.1, 0.2), *build_problem(instruction)[0]]

    with pytest.raises(ValueError, match=instruction) as error:
        measure(rows, LABELS, backend="ibm")

    assert "aer_shots" in str(error.value)
    assert standin.calls["submit"] == 0


@pytest.mark.parametrize("backend", ["statevector", "aer_shots", "ibm"])
def test_row_that_ends_by_measuring_all_qubits_is_rejected(lagos, backend):
    row = QuantumCircuit(2)
    row.h(0)
    row.measure_all()

    with pytest.raises(ValueError, match="remove_final_measurements"):
        measure([row], LABELS, backend=backend)

    assert lagos.calls["submit"] == 0


@on_dynamic_instructions
def test_dynamic_rows_are_subject_to_the_cap(lagos, instruction):
    rows, _ = build_problem(instruction)

    with pytest.raises(BudgetError):
        measure(rows, LABELS, backend="ibm", shots=100_000, max_qpu_seconds=10)

    assert lagos.calls["submit"] == 0


@on_dynamic_instructions
def test_dynamic_rows_are_submitted_recorded_and_collected(lagos, instruction):
    rows, expected = build_problem(instruction)
    lagos.queued_polls = inf

    ticket = measure(rows, LABELS, backend="ibm", shots=SHOTS, wait=False)
    assert not ticket.done()
    lagos.drain()
    data = collect(ticket.id)

    (job,), (record,), (stored,) = lagos.jobs, data.jobs, stored_jobs()
    assert data.expectations(LABELS) == pytest.approx(expected, abs=MAX_SAMPLING_ERROR)
    assert (record.id, record.device, record.qpu_seconds) == (job.id, "ibm_lagos", job.seconds)
    assert {qubit for tile in record.qubits for qubit in tile} == job.qubits
    assert (stored.id, stored.state, stored.job.id) == (ticket.id, "finished", job.id)
    assert data.usage.shots == job.executions
    assert all(instruction in circuit.count_ops() for circuit in job.circuits)


def test_control_flow_runs_as_one_copy(lagos):
    data = measure([build_if_else(0.9, 0.8)], ["ZZ"], backend="ibm", shots=50)

    assert len(data.jobs[0].qubits) == 1
    assert lagos.jobs[0].executions == 50


@on_dynamic_instructions
def test_seeded_fit_reads_dynamic_rows_from_the_store(lagos, instruction):
    rows, expected = build_problem(instruction, [(a, 0.3) for a in np.linspace(0, 3, 6)])
    options = {"observable": "diagonal", "backend": "ibm", "shots": 64, "random_state": 0}

    first, second = (QNNRegressor(**options).fit(rows, expected[:, 1]) for _ in range(2))

    assert (first.usage_.jobs, second.usage_.jobs, len(lagos.jobs)) == (1, 0, 1)
    assert second.observables_ == first.observables_
    assert [job.id for job in second.jobs_] == [lagos.jobs[0].id]


def test_store_distinguishes_rows_by_their_condition(lagos):
    angles = np.linspace(0, 3, 6)
    options = {"observable": "diagonal", "backend": "ibm", "shots": 64, "random_state": 0}

    for condition_value in (0, 1):
        rows = [build_if_else(a, 0.3, condition_value) for a in angles]
        QNNRegressor(**options).fit(rows, cos(angles))

    assert len(lagos.jobs) == 2
