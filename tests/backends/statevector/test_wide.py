import tracemalloc

import numpy as np
import pytest
from qiskit.circuit.library import zz_feature_map
from qiskit.quantum_info import Pauli, Statevector

from qiskit_learnobs import QNN, Observables
from qiskit_learnobs.backends.base import PauliPub
from qiskit_learnobs.circuits.program import Gate, Program
from qiskit_learnobs.observables import Paulis
from tests.backends.statevector.reference import build_brickwork, compile_program, run_pubs


def test_wide_measurement_basis_preserves_covariance():
    gates = Gate("ry", (0,), 0), *(Gate("cx", (q, q + 1)) for q in range(59))
    paulis = Paulis(3 * np.eye(60, dtype=int)[[0, 30, 59]])
    compiled, pub = compile_program(Program(60, gates, 1)), PauliPub(paulis, np.ones((10, 1)))
    (values,) = run_pubs(compiled, [pub], 100, 0)
    assert (values == values[:, :1]).all()  # GHZ qubits are equal in every shot
    assert abs(values.mean() - np.cos(1)) < 5 * np.sin(1) / np.sqrt(1000)
    assert len(set(values[:, 0])) > 1
    assert np.array_equal(run_pubs(compiled, [pub], 100, 0)[0], values)


def test_wide_clifford_light_cone_is_exact():
    gates = Gate("ry", (0,), 0), *(Gate("cx", (q, q + 1)) for q in range(59))
    pub = PauliPub(Paulis.from_labels(["X" * 60, "Z" + "I" * 59]), np.ones((1, 1)))
    (values,) = run_pubs(compile_program(Program(60, gates, 1)), [pub], None, 0)
    np.testing.assert_allclose(values, [[np.sin(1), np.cos(1)]])


def test_commuting_zz_rotations_do_not_widen_light_cones():
    X = np.random.default_rng(0).uniform(size=(2, 60))
    wide_qnn = QNN(zz_feature_map(60, entanglement="linear"), Observables.local(60, 60))
    values = dict(
        zip(wide_qnn.observables.paulis.labels(), wide_qnn.expectations(X).T, strict=True)
    )
    narrow_circuit = zz_feature_map(9, entanglement="linear")
    for pauli_label in "XYZ":
        states = [Statevector(narrow_circuit.assign_parameters(row[26:35])) for row in X]
        expected = [state.expectation_value(Pauli(pauli_label), [4]).real for state in states]
        np.testing.assert_allclose(values["I" * 29 + pauli_label + "I" * 30], expected, atol=1e-10)


def test_mps_samples_match_exact_values():
    program, paulis = build_brickwork(40, 2), Paulis(np.diag([1, 3] * 20))
    pub = PauliPub(paulis, np.random.default_rng(0).normal(size=(1, program.num_slots)))
    exact, sampled = (
        run_pubs(compile_program(program), [pub], shots, 0)[0] for shots in (None, 900)
    )
    assert 0 < np.abs(sampled - exact).max() < 5 / np.sqrt(900)


@pytest.mark.parametrize("shots", [None, 100])
def test_oversized_state_raises_with_memory_size(shots):
    program = build_brickwork(40, 20)
    pub = PauliPub(Paulis.from_labels(["I" * 39 + "Z"]), np.ones((1, program.num_slots)))
    with pytest.raises(ValueError, match=r"40 qubits.*8,192 GiB.*at most 27.*fewer layers"):
        run_pubs(compile_program(program), [pub], shots, 0)


@pytest.mark.parametrize("shots", [None, 1])
def test_peak_memory_is_independent_of_row_count(shots):
    program = build_brickwork(17, 1)
    compiled, peak_bytes = compile_program(program), []
    for num_rows in (3, 32, 128):
        pub = PauliPub(Paulis.from_labels(["X" * 17]), np.ones((num_rows, program.num_slots)))
        tracemalloc.start()
        run_pubs(compiled, [pub], shots, 0)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.5 * peak_bytes[1] + 2**23
