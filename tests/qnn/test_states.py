"""Tests of quantum states as rows, against Qiskit's Statevector and finite differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from qiskit import transpile
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import efficient_su2, real_amplitudes
from qiskit.quantum_info import DensityMatrix, Statevector, random_statevector
from qiskit.transpiler import CouplingMap

from qiskit_learnobs import QNN, Observables, layered_circuit
from qiskit_learnobs.backends.statevector import kernel_program
from qiskit_learnobs.circuits.state_validation import as_states
from tests.reference import GATES, REAL_GATES, finite_differences, random_circuit, random_states


def compute_reference_outputs(states, circuit, observables, w, b):
    bound_circuit = circuit.assign_parameters(w)
    final_states = [Statevector(state).evolve(bound_circuit) for state in states]
    operators = observables.to_operators(b)
    return np.array([[psi.expectation_value(op).real for op in operators] for psi in final_states])


def assert_matches_reference(qnn, states, seed=0):
    rng, observables = np.random.default_rng(seed), qnn.observables
    w, b = rng.normal(size=qnn.num_weights), observables.random(rng)
    cotangent = rng.normal(size=(len(states), observables.num_outputs))
    assert_allclose(
        qnn.forward(states, w, b),
        compute_reference_outputs(states, qnn.circuit, observables, w, b),
        atol=1e-10,
    )
    gradients = qnn.backward(states, w, b, cotangent)
    expected_gradient = finite_differences(
        lambda w: np.vdot(
            cotangent, compute_reference_outputs(states, qnn.circuit, observables, w, b)
        ),
        w,
    )
    assert_allclose(gradients.weights, expected_gradient, atol=1e-7)
    # The outputs are linear in b.
    assert_allclose(np.vdot(gradients.observable, b), np.vdot(cotangent, qnn.forward(states, w, b)))


@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**32),
    kind=st.sampled_from(["vectors", "circuits", "mixed"]),
    real_states=st.booleans(),
    real_circuit=st.booleans(),
    gradient=st.sampled_from(["adjoint", "parameter-shift"]),
)
def test_values_and_gradients(seed, kind, real_states, real_circuit, gradient):
    circuit = random_circuit(seed, 3, 5, REAL_GATES if real_circuit else GATES)
    qnn = QNN(circuit, Observables.local(3, 2, 2), inputs=None, gradient=gradient)
    assert_matches_reference(qnn, random_states(seed, 3, 4, kind, real_states), seed)


@pytest.mark.parametrize("kind", ["vectors", "mixed"])
@pytest.mark.parametrize("real", [True, False])
def test_values_and_gradients_on_aer(kind, real):
    qnn = QNN(real_amplitudes(3, reps=1), Observables.local(3, 2, 2), backend="aer_statevector")
    assert_matches_reference(qnn, random_states(0, 3, 4, kind, real))
    assert qnn.usage.jobs == 3


@pytest.mark.parametrize("real", [True, False])
@pytest.mark.parametrize("ansatz", [real_amplitudes, efficient_su2])
def test_tiled_simulation_of_states(monkeypatch, real, ansatz):
    monkeypatch.setattr(kernel_program, "MAX_SMALL_BATCH_UNTILED_BITS", 3)
    monkeypatch.setattr(kernel_program, "TILE_BITS", 2)
    monkeypatch.setattr(kernel_program, "MAX_CALL_WORK", 1)
    qnn = QNN(ansatz(6, reps=0 if ansatz is efficient_su2 else 1), Observables.chain(6, 1, 2))
    assert_matches_reference(qnn, random_states(1, 6, 2, "vectors", real))


def test_spsa_and_sampled_gradients_match_exact_gradient_on_average():
    states, observables = random_states(0, 2, 2, "mixed"), Observables.full(2, 1)
    arguments = np.arange(4.0), observables.random(0)
    exact = QNN(real_amplitudes(2, reps=1), observables).jacobian(states, *arguments).weights
    for gradient, shots in (("spsa", None), ("parameter-shift", 64)):
        qnn = QNN(real_amplitudes(2, reps=1), observables, gradient=gradient, shots=shots, seed=0)
        samples = qnn.jacobian(states * 300, *arguments).weights.reshape(300, *exact.shape)
        assert np.all(np.abs(samples.mean(axis=0) - exact) < 5 * samples.std(axis=0) / np.sqrt(300))


@pytest.mark.parametrize("gradient", ["adjoint", "parameter-shift"])
def test_network_switches_between_real_and_complex_states(gradient):
    qnn = QNN(real_amplitudes(2, reps=1), Observables.full(2, 1), gradient=gradient)
    for seed, real in enumerate([True, True, False, True]):
        assert_matches_reference(qnn, random_states(seed, 2, 3, "vectors", real))


def test_standard_errors_with_complex_states():
    states, observables = random_states(0, 2, 3, "mixed"), Observables.full(2, 1)
    qnn, w, b = (
        QNN(real_amplitudes(2, reps=0), observables, shots=2000, seed=0),
        [1, 2],
        observables.random(0),
    )
    outputs, errors = qnn.forward(states, w, b, return_std=True)
    assert np.all(
        np.abs(outputs - compute_reference_outputs(states, qnn.circuit, observables, w, b))
        < 5 * errors
    )
    samples = qnn.forward(states * 400, w, b).reshape(400, *errors.shape)
    assert_allclose(errors, samples.std(axis=0), rtol=0.15)


def test_rows_differing_only_in_angles_share_a_program():
    template = layered_circuit(3, 1)
    rows = [template.assign_parameters(np.full(6, k / 2)) for k in range(5)]
    rows.insert(2, QuantumCircuit(3))
    states = as_states(rows)
    assert states.group_indices.tolist() == [0, 0, 1, 0, 0, 0]
    assert states[[4, 2]].digest == as_states(rows)[[4, 2]].digest != states[[5, 2]].digest
    assert states[[0, 1]].groups[0].template == as_states(rows[3:]).groups[0].template


def test_real_states_need_fewer_bases_regardless_of_global_phase():
    real = [np.exp(1j * k) * psi for k, psi in enumerate(random_states(0, 2, 3, "vectors", True))]
    qnn = QNN(None, Observables.full(2, 1), shots=10)
    assert qnn.estimate_cost(real).circuits == 3 * 5
    assert qnn.estimate_cost(random_states(0, 2, 3, "vectors")).circuits == 3 * 9


@pytest.mark.parametrize("backend", ["statevector", "aer_statevector"])
def test_amplitude_encoding(backend):
    X, observables = np.random.default_rng(0).normal(size=(4, 5)) * 1e200, Observables.full(3, 1)
    qnn, w, b = (
        QNN(real_amplitudes(3, reps=0), observables, "amplitudes", backend=backend),
        [1, 2, 3],
        observables.random(0),
    )
    padded = np.pad(X / 1e200, ((0, 0), (0, 3)))
    states = padded / np.linalg.norm(padded, axis=1, keepdims=True)
    assert_allclose(
        qnn.forward(X, w, b), compute_reference_outputs(states, qnn.circuit, observables, w, b)
    )
    with pytest.raises(ValueError, match="no gradient by rows"):
        qnn.backward(X, w, b, np.ones((4, 1)), input_gradients=True)
    with pytest.raises(ValueError, match="Row 1 of X is all 0"):
        qnn.forward([[1, 0], [0, 0]], w, b)
    with pytest.raises(ValueError, match="9 features need 4 qubits"):
        qnn.forward(np.ones((1, 9)), w, b)


def test_transpiled_rows_use_their_logical_qubits():
    rows, observables = random_states(0, 3, 2, "circuits"), Observables.full(3, 1)
    transpile_options = {"coupling_map": CouplingMap.from_line(5), "basis_gates": ["u", "cx"]}
    routed = transpile(rows, **transpile_options, initial_layout=[4, 0, 2], seed_transpiler=0)
    qnn = QNN(None, observables)
    assert_allclose(qnn.expectations(routed), qnn.expectations(rows), atol=1e-7)


def build_measured_circuit():
    circuit = QuantumCircuit(2)
    circuit.measure_all()
    return circuit


def build_unbound_circuit():
    circuit = QuantumCircuit(2)
    circuit.rx(Parameter("t"), 0)
    return circuit


VALID_STATE = Statevector.from_label("0+")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([VALID_STATE, QuantumCircuit(3)], "row 0 has 2 and row 1 has 3"),
        ([QuantumCircuit(3)], "states have 3 qubits, but the observables act on 2"),
        ([VALID_STATE, 1.01 * VALID_STATE], "Row 1 is not normalised: its length is 1.01"),
        ([Statevector([np.nan, 0, 0, 0])], "not normalised"),
        (np.ones((2, 4), complex), "Row 0 is not normalised"),
        ([Statevector([1, 0, 0])], "row 0 has 3"),
        ([VALID_STATE, build_unbound_circuit()], "Row 1.*unbound parameters, such as t"),
        ([build_measured_circuit()], "Row 0.*measuring all"),
        ([VALID_STATE, DensityMatrix(VALID_STATE)], "row 1 is a DensityMatrix"),
        ([VALID_STATE, [1, 0, 0, 0]], "row 1 is a list"),
        (VALID_STATE, r"pass \[state\]"),
        (np.eye(4), 'no inputs.*"amplitudes"'),
    ],
)
def test_invalid_rows_raise_before_any_job(rows, message):
    qnn = QNN(None, Observables.fixed_z(2, 1), shots=8)
    with pytest.raises(ValueError, match=message):
        qnn.forward(rows)
    assert qnn.usage.jobs == 0


def test_states_raise_if_circuit_has_inputs():
    with pytest.raises(ValueError, match=r"states, but the circuit has inputs \(x\)"):
        QNN(layered_circuit(2, 0), Observables.fixed_z(2, 1)).forward([VALID_STATE])


@pytest.mark.parametrize(("backend", "qubits"), [("aer_shots", 13), ("aer_noisy", 9)])
def test_vector_too_large_to_prepare_raises(backend, qubits):
    qnn = QNN(None, Observables.fixed_z(qubits, 1), backend=backend)
    with pytest.raises(ValueError, match=f"{qubits} qubits is too large to prepare"):
        qnn.forward([random_statevector(2**qubits, 0)])
    assert qnn.usage.jobs == 0
