import copy
import multiprocessing
import os

import numpy as np
import pytest
from joblib import Parallel, delayed
from numpy.testing import assert_allclose
from qiskit import transpile
from qiskit.circuit import Gate, Parameter, ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from qiskit.transpiler import CouplingMap

from qiskit_learnobs import QNN, Observables, layered_circuit
from tests import reference
from tests.reference import families, random_circuit

OBSERVABLES = Observables.local(2, 1)
VALID_ARGUMENTS = {
    "X": np.ones((3, 2)),
    "w": np.ones(2),
    "b": np.ones((1, 4)),
    "cotangent": np.ones((3, 1)),
}
FORWARD_ARGUMENTS = np.ones((3, 2)), np.ones(2), OBSERVABLES.random(0)
ROW_COUNT = 3000  # gives the coverage a standard error of 0.4 percentage points
EXACT_BACKENDS = ["statevector", "aer_statevector"]
NO_INPUTS = np.empty((1, 0))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("X", [[0, 1], [np.nan, 1], [0, 0]], r"X must be finite.*\[1, 0\]"),
        ("X", np.ones((3, 3)), r"\(rows, 2\).*\(3, 3\)"),
        ("X", np.ones((0, 2)), "rows >= 1"),
        ("X", np.full((3, 2), "1"), "real numbers"),
        ("w", [1.0], "2 weights, got 1"),
        ("w", [1j, 0], "real numbers"),
        ("b", [[np.inf, 0, 0, 0]], "b must be finite"),
        ("b", None, r"shaped \(1, 4\)"),
        ("cotangent", np.ones((2, 1)), r"shape \(3, 1\)"),
    ],
)
def test_invalid_arguments_raise_before_any_job(name, value, message):
    qnn = QNN(layered_circuit(2, 1), OBSERVABLES, shots=10)
    with pytest.raises(ValueError, match=message):
        qnn.backward(**VALID_ARGUMENTS | {name: value})
    assert qnn.usage.jobs == 0


@pytest.mark.parametrize(
    ("modify_circuit", "message"),
    [
        (QuantumCircuit.measure_all, "instruction 'measure'"),
        (lambda circuit: circuit.reset(0), "instruction 'reset'"),
        (lambda circuit: circuit.append(Gate("opaque_gate", 1, []), [0]), "opaque_gate"),
        (lambda circuit: circuit.rx(np.nan, 0), "angle of nan"),
        (lambda circuit: circuit.rx(1j * Parameter("a"), 0), "real arithmetic"),
    ],
)
def test_non_unitary_circuits_raise(modify_circuit, message):
    circuit = layered_circuit(2, 1)
    modify_circuit(circuit)
    with pytest.raises(ValueError, match=message):
        QNN(circuit, OBSERVABLES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observables": Observables.local(3, 1)}, "same number of qubits, got 3 and 2"),
        ({"observables": "ZZ"}, "must be an Observables"),
        ({"inputs": "features"}, "It has: theta, x"),
        ({"weights": []}, "neither inputs nor weights: theta"),
        ({"shots": 0}, "shots must be"),
        ({"gradient": "parameter_shift"}, "Did you mean 'parameter-shift'"),
        ({"gradient": "adjoint", "shots": 10}, "Use 'parameter-shift'"),
        ({"gradient": "adjoint", "backend": "aer_statevector"}, "Use 'parameter-shift'"),
    ],
)
def test_invalid_constructor_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        QNN(**{"circuit": layered_circuit(2, 1), "observables": OBSERVABLES} | arguments)


def test_angle_outside_function_domain_raises():
    circuit, x = QuantumCircuit(1), Parameter("x")
    circuit.ry(x.arcsin(), 0)
    with pytest.raises(ValueError, match=r"asin.*row 1"):
        QNN(circuit, Observables.fixed_z(1, 1)).forward([[0.5], [1.5]])


def test_operator_with_layout_is_evaluated_correctly_or_rejected_as_ambiguous():
    circuit, operator = QuantumCircuit(2), SparsePauliOp("IZ")
    circuit.ry(1, 0)
    circuit.x(1)

    def compute_output(width):
        transpiled = transpile(
            circuit, coupling_map=CouplingMap.from_line(width), initial_layout=[1, 0]
        )
        observables = Observables.fixed(operator.apply_layout(transpiled.layout))
        return QNN(transpiled, observables).forward(np.empty((1, 0))).item()

    assert compute_output(3) == pytest.approx(np.cos(1))
    with pytest.raises(ValueError, match="before or after apply_layout"):
        compute_output(2)


def test_network_runs_in_worker_processes():
    qnn = QNN(layered_circuit(2, 1), OBSERVABLES)
    for outputs in Parallel(2)(delayed(qnn.forward)(*FORWARD_ARGUMENTS) for _ in range(2)):
        assert_allclose(outputs, qnn.forward(*FORWARD_ARGUMENTS))


def test_copies_have_independent_noise():
    qnn = QNN(layered_circuit(2, 1), OBSERVABLES, shots=100, seed=0)
    assert not np.allclose(*(copy.deepcopy(qnn).forward(*FORWARD_ARGUMENTS) for _ in range(2)))


def test_copying_a_capped_network_raises():
    with pytest.raises(TypeError, match="double the cap"):
        copy.deepcopy(QNN(layered_circuit(2, 1), OBSERVABLES, max_qpu_seconds=10))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
@pytest.mark.parametrize("seed", [None, 0])
def test_forked_workers_have_independent_noise(seed):
    qnn = QNN(layered_circuit(2, 1), OBSERVABLES, shots=10**6, seed=seed)
    context = multiprocessing.get_context("fork")
    samples, queue = [qnn.forward(*FORWARD_ARGUMENTS).sum()], context.SimpleQueue()

    def sample_outputs():
        queue.put([qnn.forward(*FORWARD_ARGUMENTS).sum() for _ in range(2)])

    for _ in range(4):
        worker = context.Process(target=sample_outputs)
        worker.start()
        worker.join(60)
        assert worker.exitcode == 0
        samples += queue.get()
    assert len({*samples, qnn.forward(*FORWARD_ARGUMENTS).sum()}) == 10


def compute_coverage(circuit, observables, row, w, b, backend="statevector"):
    exact = QNN(circuit, observables).forward([row], w, b)
    qnn = QNN(circuit, observables, backend=backend, shots=1024, seed=1)
    values, errors = qnn.forward(np.tile(row, (ROW_COUNT, 1)), w, b, return_std=True)
    assert qnn.usage == qnn.estimate_cost(ROW_COUNT)
    return np.mean(abs(values - exact) < 1.96 * errors, axis=0)


def build_bell_circuit():
    circuit = QuantumCircuit(2)
    circuit.ry(ParameterVector("x", 1)[0], 0)
    circuit.cx(0, 1)
    return circuit


@pytest.mark.parametrize("backend", ["statevector", "aer_shots"])
@pytest.mark.parametrize("expectation", [0.0, 0.5, 0.9])
def test_confidence_intervals_cover_perfectly_correlated_paulis(backend, expectation):
    observables = Observables.from_paulis(["ZI", "IZ"])
    coverage = compute_coverage(
        build_bell_circuit(), observables, [np.arccos(expectation)], [], [1.0, 1.0], backend
    )
    assert 0.93 <= coverage.item() <= 0.97


@pytest.mark.parametrize("observables", families(3), ids=repr)
def test_confidence_intervals_cover_all_observable_types(observables):
    coverage = compute_coverage(
        random_circuit(7, 3), observables, [0.9, -1.2], [1.0, 2.0, -0.8], observables.random(0)
    )
    assert np.all((coverage >= 0.93) & (coverage <= 0.97))


def test_standard_error_is_positive_if_sampled_and_zero_if_exact():
    observables = Observables.from_paulis(["ZZ"])
    for shots in (1, 1024):
        assert (
            QNN(build_bell_circuit(), observables, shots=shots).forward([[0.0]], [], [1.0], True)[1]
            > 0
        )
    assert QNN(build_bell_circuit(), observables).forward([[1.0]], [], [1.0], True)[1] == 0


def test_exact_variance_in_one_basis_equals_operator_variance():
    observables = Observables.diagonal(4, 2, 3)
    qnn = QNN(layered_circuit(4, 2, 2), observables)
    X, w, b = [[0.3, 0.8], [-1.0, 0.1]], np.linspace(-1, 2, 8), observables.random(0)
    expected = [
        [
            (psi.expectation_value(op @ op) - psi.expectation_value(op) ** 2).real
            for op in observables.to_operators(b)
        ]
        for psi in reference.states(qnn, X, w)
    ]
    assert_allclose(qnn.variance(X, w, b), expected, atol=1e-10)


def test_pauli_is_averaged_over_all_compatible_bases():
    observables = Observables.from_paulis(["IZ", "ZZ", "XZ"])
    qnn = QNN(build_bell_circuit(), observables, shots=100, seed=0)
    expectations = qnn.expectations(np.full((ROW_COUNT, 1), np.pi / 2))
    assert expectations[:, 1].std() == pytest.approx(200**-0.5, rel=0.05)


# Regression tests with closed-form values, for inputs that other packages mishandled.


def approx_exact(value):
    return pytest.approx(value, abs=1e-10)


def compute_pauli_output(circuit, label, backend, w=()):
    qnn = QNN(circuit, Observables.from_paulis([label]), None, backend=backend)
    output = qnn.forward(NO_INPUTS, w, [1.0]).item()
    qnn.backward(NO_INPUTS, w, [1.0], [[1.0]], input_gradients=True)  # must not raise
    return output


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_inputs_are_bound_in_list_order_not_alphabetically(backend):
    inputs = [Parameter(f"x{i}") for i in range(12)]
    circuit = QuantumCircuit(2)
    circuit.ry(inputs[2], 0)
    circuit.ry(inputs[10], 1)
    for i in set(range(12)) - {2, 10}:
        circuit.rz(inputs[i], i % 2)
    qnn = QNN(circuit, Observables.fixed_z(2, 2), inputs, backend=backend)
    assert qnn.forward([np.arange(12) / 10])[0] == approx_exact(np.cos([0.2, 1.0]))


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@pytest.mark.parametrize("layout", [[3, 4], [4, 0]])
def test_observables_follow_transpiled_layout(backend, layout):
    a = Parameter("a")
    circuit = QuantumCircuit(2)
    circuit.ry(1.0, 0)
    circuit.ry(a, 1)
    circuit.cz(0, 1)
    coupling_map = CouplingMap.from_line(5)
    transpiled = transpile(
        circuit,
        coupling_map=coupling_map,
        initial_layout=layout,
        optimization_level=0,
        seed_transpiler=0,
    )
    output = compute_pauli_output(transpiled, "ZZ", backend, [0.5])
    assert output == approx_exact(np.cos(1) * np.cos(0.5))
    assert compute_pauli_output(transpiled, "IZ", backend, [0.5]) == approx_exact(np.cos(1))


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_labels_and_matrices_use_qiskit_qubit_order(backend):
    circuit = QuantumCircuit(3)
    for qubit in range(3):
        circuit.ry(np.pi / 2 ** (qubit + 1), qubit)
    assert compute_pauli_output(circuit, "IIZ", backend) == approx_exact(0)
    assert compute_pauli_output(circuit, "ZII", backend) == approx_exact(np.cos(np.pi / 8))
    flipped, observables = QuantumCircuit(2), Observables.full(2, 1)
    flipped.x(0)
    qnn = QNN(flipped, observables, None, backend=backend)
    b = observables.from_matrices([np.diag([0, 1, 2, 3])])
    assert qnn.forward(NO_INPUTS, [], b).item() == approx_exact(1)


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_operator_with_cancelling_imaginary_parts_is_accepted(backend):
    operator = SparsePauliOp(["ZY", "ZY", "ZI"], [0.4j, -0.4j, 0.4 + 1e-12j])
    observables = Observables.from_paulis(operator.paulis)
    qnn = QNN(QuantumCircuit(2), observables, None, backend=backend)
    b = observables.from_operators(operator)
    assert qnn.forward(NO_INPUTS, [], b).item() == approx_exact(0.4)
    with pytest.raises(ValueError, match="Hermitian"):
        observables.from_operators(SparsePauliOp(["ZY"], [0.4j]))


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_training_step_takes_two_jobs_regardless_of_output_count(backend):
    usages = []
    for output_count in (1, 4):
        observables = Observables.diagonal(4, output_count)
        qnn = QNN(layered_circuit(4, 2, 2), observables, backend=backend, shots=8)
        arguments = np.ones((20, 2)), np.ones(8), observables.random(0)
        expected = qnn.estimate_cost(20, weight_gradients=True)
        qnn.backward(*arguments, qnn.forward(*arguments))
        assert qnn.usage == expected
        usages.append(qnn.usage)
    assert usages[0] == usages[1]
    assert usages[0].jobs == 2
    assert usages[0].circuits <= 340


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_shots_are_counted_per_measurement_basis(backend):
    circuit, angle = QuantumCircuit(1), ParameterVector("x", 1)
    circuit.ry(angle[0], 0)
    circuit.t(0)
    qnn = QNN(circuit, Observables.from_paulis(["X", "Y", "Z"]), backend=backend, shots=500, seed=0)
    assert qnn.estimate_cost(1).shots == 1500
    _, error = qnn.forward([[1.0]], [], [1.0, 1.0, 1.0], return_std=True)
    assert qnn.usage == qnn.estimate_cost(1)
    assert error.item() == pytest.approx(np.sqrt((3 - 1) / 500), rel=0.08)
