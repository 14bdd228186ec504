import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import efficient_su2, real_amplitudes, zz_feature_map

from qiskit_learnobs import QNN, Observables, layered_circuit
from tests import reference
from tests.reference import GATES, REAL_GATES, families, finite_differences, random_circuit

BACKENDS_AND_METHODS = [
    ("statevector", "adjoint"),
    ("statevector", "parameter-shift"),
    ("aer_statevector", "auto"),
]
EXACT_BACKENDS = ["statevector", "aer_statevector"]
NO_INPUTS = np.empty((1, 0))


def assert_matches_statevector(circuit, observables, backend, gradient, seed=0):
    qnn = QNN(circuit, observables, backend=backend, gradient=gradient)
    rng = np.random.default_rng(seed)
    X, w = rng.normal(size=(2, qnn.num_inputs)), rng.normal(size=qnn.num_weights)
    b, cotangent = observables.random(seed), rng.normal(size=(2, observables.num_outputs))
    assert_allclose(qnn.forward(X, w, b), reference.outputs(qnn, X, w, b), atol=1e-10, rtol=0)

    def compute_loss(X, w, b):
        return (reference.outputs(qnn, X, w, b) * cotangent).sum()

    actual = qnn.backward(X, w, b, cotangent, input_gradients=True)
    assert_allclose(
        actual.weights, finite_differences(lambda w: compute_loss(X, w, b), w), atol=1e-6
    )
    assert_allclose(
        actual.inputs, finite_differences(lambda X: compute_loss(X, w, b), X), atol=1e-6
    )
    direction = rng.normal(size=b.shape)
    derivative = finite_differences(lambda t: compute_loss(X, w, b + t * direction), 0.0)
    assert_allclose((actual.observable * direction).sum(), derivative, atol=1e-6)


@pytest.mark.parametrize(("backend", "gradient"), BACKENDS_AND_METHODS)
@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(0, 9), st.sampled_from([GATES, REAL_GATES]))
def test_random_circuits(backend, gradient, seed, observables_index, gates):
    circuit = random_circuit(seed, 3 + (seed % 2) * (observables_index != 2), seed % 11, gates)
    assert_matches_statevector(
        circuit, families(circuit.num_qubits)[observables_index], backend, gradient, seed
    )


@pytest.mark.parametrize(("backend", "gradient"), BACKENDS_AND_METHODS)
def test_jacobian_takes_one_job(backend, gradient):
    qnn = QNN(random_circuit(3, 3, 6), Observables.local(3, 2), backend=backend, gradient=gradient)
    rng = np.random.default_rng(0)
    X, w, b = rng.normal(size=(2, 2)), rng.normal(size=3), qnn.observables.random(0)
    actual = qnn.jacobian(X, w, b, input_gradients=True)
    assert qnn.usage.jobs == 1
    for index in np.ndindex(2, 2):

        def compute_output(X, w, b, index=index):
            return reference.outputs(qnn, X, w, b)[index]

        input_gradient, observable_gradient = (
            finite_differences(lambda X: compute_output(X, w, b), X),
            finite_differences(lambda b: compute_output(X, w, b), b),
        )
        weight_gradient = finite_differences(lambda w: compute_output(X, w, b), w)
        assert_allclose(actual.weights[index], weight_gradient, atol=1e-7)
        assert_allclose(actual.inputs[index], input_gradient[index[0]], atol=1e-7)
        assert_allclose(actual.observable[index], observable_gradient[index[1]], atol=1e-7)


@pytest.mark.parametrize("gate", GATES, ids=lambda gate: gate.name)
def test_every_standard_gate(gate):
    circuit = random_circuit(1, max(2, gate.num_qubits), 2, [gate])
    observables = Observables.local(circuit.num_qubits, 2, 2)
    assert_matches_statevector(circuit, observables, "statevector", "parameter-shift")


@pytest.mark.parametrize(("backend", "gradient"), BACKENDS_AND_METHODS)
def test_nested_library_circuits(backend, gradient):
    circuit = QuantumCircuit(3)
    circuit.append(zz_feature_map(3, reps=1).to_gate(), [2, 0, 1])
    circuit.barrier()
    inner = real_amplitudes(2, reps=1, parameter_prefix="a").to_gate()
    circuit.append(inner.control(1, ctrl_state=0, annotated=True), [1, 2, 0])
    circuit.append(efficient_su2(3, reps=0).to_instruction(), range(3))
    assert_matches_statevector(circuit, Observables.diagonal(3, 2), backend, gradient)


@pytest.mark.parametrize(
    "function", ["sin", "cos", "tan", "arcsin", "arccos", "arctan", "exp", "log", "abs"]
)
def test_functions_and_powers_in_angles(function):
    x, w = ParameterVector("x", 1), ParameterVector("p", 2)
    circuit = QuantumCircuit(1)
    circuit.ry(getattr((w[0] * x[0]).sin() / 4 + 0.5, function)(), 0)
    circuit.rx(-((w[1] - 3) ** 2) / (2 + x[0] ** 2) + 2 ** w[0] + (x[0] - 9).abs(), 0)
    assert_matches_statevector(circuit, Observables.local(1, 1), "statevector", "parameter-shift")


@pytest.mark.parametrize("observables", families(4), ids=repr)
def test_optimized_shift_plan_equals_naive_parameter_shift(observables):
    qnn = QNN(layered_circuit(4, 2, 2), observables, backend="aer_statevector")
    rng = np.random.default_rng(0)
    X, w, b = rng.normal(size=(2, 2)), rng.normal(size=8), observables.random(0)
    differences = [
        reference.outputs(qnn, X, w + shift, b) - reference.outputs(qnn, X, w - shift, b)
        for shift in np.pi / 2 * np.eye(8)
    ]
    actual = qnn.backward(X, w, b, np.ones((2, 2))).weights
    assert_allclose(actual, np.sum(differences, axis=(1, 2)) / 2, atol=1e-10)
    assert qnn.usage.jobs == 1


def test_observable_gradient_matches_paper_formula():
    observables = Observables.full(2, 1)
    qnn = QNN(random_circuit(5, 2), observables, backend="aer_statevector")
    X, w = [[0.3, -0.8]], [0.5, 1.1, -0.4]
    psi = reference.states(qnn, X, w)[0].data
    upper_triangle = np.outer(psi.conj(), psi)[np.triu_indices(4, 1)]
    assert abs(upper_triangle.imag).max() > 0.01
    actual = qnn.backward(X, w, observables.random(0), [[1.0]]).observable[0]
    assert_allclose(
        actual, [*abs(psi) ** 2, *2 * upper_triangle.real, *-2 * upper_triangle.imag], atol=1e-10
    )


def test_spsa_mean_matches_gradient_with_three_circuits_per_basis():
    observables, circuit = Observables.diagonal(3, 1), layered_circuit(3, 2, 2)
    X, w, b = np.tile([0.4, -0.2], (4000, 1)), np.linspace(-1, 1, 6), observables.random(1)
    cotangent = np.full((4000, 1), 1 / 4000)
    exact = QNN(circuit, observables).backward(X, w, b, cotangent).weights
    qnn = QNN(circuit, observables, gradient="spsa", seed=0)
    error = qnn.backward(X, w, b, cotangent).weights - exact
    assert 0 < abs(error).max() < 4 * np.linalg.norm(exact) / np.sqrt(4000)
    assert qnn.usage.circuits == 3 * 4000


def test_sampled_gradients_agree_within_standard_errors():
    observables, circuit = Observables.local(3, 2), random_circuit(3, 3)
    X, w, b, cotangent = [[0.2, 0.9]], [0.1, -0.7, 1.2], observables.random(0), [[1.0, -0.5]]
    exact = QNN(circuit, observables).backward(X, w, b, cotangent).weights
    qnn = QNN(circuit, observables, shots=256, seed=0)
    samples = np.array([qnn.backward(X, w, b, cotangent).weights for _ in range(100)])
    assert np.all(abs(samples.mean(axis=0) - exact) < 4 * samples.std(axis=0) / 10)


@pytest.mark.parametrize(
    ("num_qubits", "observables", "circuits"),
    [(100, Observables.local(100, 100), 30), (4, Observables.full(4, 2), 400)],
)
def test_circuit_count_per_row_of_full_gradient(num_qubits, observables, circuits):
    qnn = QNN(layered_circuit(num_qubits, 2), observables, shots=1)
    X, w = np.zeros((1, num_qubits)), np.ones(2 * num_qubits)
    qnn.backward(X, w, observables.random(0), np.ones((1, observables.num_outputs)))
    assert qnn.usage.jobs == 1
    assert qnn.usage.circuits <= circuits


def test_per_row_observables_match_single_row_calls_without_extra_circuits():
    observables = Observables.local(3, 2, 2)
    qnn = QNN(random_circuit(2, 3), observables, backend="aer_statevector")
    rng = np.random.default_rng(0)
    X, w, b = rng.normal(size=(3, 2)), rng.normal(size=3), rng.normal(size=(3, 2, 16))
    cotangent = rng.normal(size=(3, 2))
    batch_outputs, actual = qnn.forward(X, w, b), qnn.backward(X, w, b, cotangent)
    circuits = qnn.usage.circuits
    row_results = [
        (qnn.forward(X[[r]], w, b[r]), qnn.backward(X[[r]], w, b[r], cotangent[[r]]))
        for r in range(3)
    ]
    assert qnn.usage.circuits == 2 * circuits
    assert_allclose(batch_outputs, [row[0] for row, _ in row_results], atol=1e-12)
    assert_allclose(actual.observable, [g.observable for _, g in row_results], atol=1e-12)
    assert_allclose(actual.weights, sum(g.weights for _, g in row_results), atol=1e-12)
    assert_allclose(qnn.variance(X, w, b), [qnn.variance(X[[r]], w, b[r])[0] for r in range(3)])


def test_backward_detects_arguments_mutated_after_forward():
    observables = Observables.local(2, 1)
    qnn = QNN(layered_circuit(2, 1), observables)
    X, w, b = np.ones((1, 2)), np.ones(2), observables.random(0)
    qnn.forward(X, w, b)
    w += 0.5
    after_mutation, expected = (qnn.backward(X, w, b, [[1.0]]).observable for _ in range(2))
    assert_allclose(after_mutation, expected)


# Regression tests with closed-form values, for inputs that other packages mishandled.


def approx_exact(value):
    return pytest.approx(value, abs=1e-10)


def run_forward_and_backward(circuit, label, backend, w, X=NO_INPUTS):
    inputs = [p for p in circuit.parameters if p.name == "x"] or None
    qnn = QNN(circuit, Observables.from_paulis([label]), inputs, backend=backend)
    return qnn.forward(X, w, [1.0]).item(), qnn.backward(X, w, [1.0], [[1.0]], input_gradients=True)


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_parameter_shared_by_several_gates(backend):
    a = Parameter("a")
    circuit = QuantumCircuit(2)
    circuit.ry(a, [0, 1])
    value, gradients = run_forward_and_backward(circuit, "ZZ", backend, [0.3])
    assert (value, *gradients.weights) == approx_exact((np.cos(0.3) ** 2, -np.sin(0.6)))


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_compound_angle_expression(backend):
    a, b, x = Parameter("a"), Parameter("b"), Parameter("x")
    circuit = QuantumCircuit(1)
    circuit.ry(2 * a * x + b, 0)
    value, gradients = run_forward_and_backward(circuit, "Z", backend, [0.3, 0.1], [[0.5]])
    assert value == approx_exact(np.cos(0.4))
    assert (*gradients.weights, gradients.inputs.item()) == approx_exact(
        -np.sin(0.4) * np.array([1, 1, 0.6])
    )


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_controlled_rotation_needs_more_than_two_shift_terms(backend):
    a = Parameter("a")
    circuit = QuantumCircuit(2)
    circuit.h(0)
    circuit.crx(a, 0, 1)
    value, gradients = run_forward_and_backward(circuit, "IX", backend, [np.pi / 4])
    assert (value, *gradients.weights) == approx_exact((np.cos(np.pi / 8), -np.sin(np.pi / 8) / 2))


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_inputs_and_weights_are_not_reordered_by_name(backend):
    a, x = Parameter("a"), Parameter("x")
    circuit = QuantumCircuit(1)
    circuit.ry(x, 0)
    circuit.rz(a, 0)
    value, gradients = run_forward_and_backward(circuit, "X", backend, [0.2], [[1.0]])
    assert (value, *gradients.weights) == approx_exact(
        (np.sin(1) * np.cos(0.2), -np.sin(1) * np.sin(0.2))
    )


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_zero_observable(backend):
    a = Parameter("a")
    circuit = QuantumCircuit(1)
    circuit.ry(a, 0)
    qnn = QNN(circuit, Observables.from_paulis(["X", "Z"]), None, backend=backend)
    gradients = qnn.backward(NO_INPUTS, [0.3], [0.0, 0.0], [[1.0]])
    assert (qnn.forward(NO_INPUTS, [0.3], [0.0, 0.0]).item(), *gradients.weights) == (0, 0)
    assert gradients.observable[0] == approx_exact([np.sin(0.3), np.cos(0.3)])
