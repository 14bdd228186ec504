from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from qiskit_learnobs.backends.base import PauliPub
from qiskit_learnobs.backends.statevector import kernel_program
from qiskit_learnobs.circuits.program import Gate, Program
from qiskit_learnobs.observables import Paulis
from tests.backends.statevector.reference import (
    build_brickwork,
    compile_program,
    compute_reference,
    generate_paulis,
    generate_program,
    run_pubs,
)


def compute_expectations(compiled, paulis, angles):
    return run_pubs(compiled, [PauliPub(paulis, angles)], None, 0)[0]


def assert_values_and_gradient(program, paulis, num_rows, rng):
    compiled = compile_program(program)
    angles = rng.normal(scale=3, size=(num_rows, program.num_slots))
    angles[:, ::3] = angles[0, ::3]  # constant across rows, like weights
    checked_rows = sorted({0, num_rows // 2, num_rows - 1})
    expected = compute_reference(program, paulis, angles[checked_rows])
    values = compute_expectations(compiled, paulis, angles)
    assert_allclose(values[checked_rows], expected, rtol=0, atol=1e-10)

    cotangent = rng.normal(size=(num_rows, len(paulis)))
    actual = compiled.compute_adjoint_gradient(
        PauliPub(paulis, angles), cotangent, np.ones(program.num_slots, bool)
    )
    for slot, shift in enumerate(np.eye(program.num_slots) * np.pi / 2):
        derivative = (
            compute_expectations(compiled, paulis, angles + shift)
            - compute_expectations(compiled, paulis, angles - shift)
        ) / 2
        assert_allclose(actual[:, slot], (derivative * cotangent).sum(axis=1), rtol=0, atol=1e-10)


@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**32),
    num_qubits=st.integers(1, 7),
    depth=st.integers(0, 60),
    num_rows=st.sampled_from([1, 3, 8, 19]),
    real=st.booleans(),
    entangling_probability=st.sampled_from([0.0, 0.1, 0.4]),
    num_paulis=st.sampled_from([1, 12, 150]),
    same_basis=st.booleans(),
)
def test_random_programs_match_qiskit_and_parameter_shift(
    seed, num_qubits, depth, num_rows, real, entangling_probability, num_paulis, same_basis
):
    rng = np.random.default_rng(seed)
    program = generate_program(
        rng, num_qubits, depth, real=real, entangling_probability=entangling_probability
    )
    paulis = generate_paulis(rng, num_qubits, num_paulis, same_basis=same_basis)
    assert_values_and_gradient(program, paulis, num_rows, rng)


@given(
    seed=st.integers(0, 2**32),
    num_qubits=st.integers(4, 9),
    tile_bits=st.integers(1, 5),
    real=st.booleans(),
)
def test_tiled_simulation_matches_qiskit_and_parameter_shift(seed, num_qubits, tile_bits, real):
    rng = np.random.default_rng(seed)
    program = generate_program(
        rng, num_qubits, 8 * num_qubits, real=real, entangling_probability=0.25
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_program, "MAX_SMALL_BATCH_UNTILED_BITS", 3)
        patch.setattr(kernel_program, "TILE_BITS", tile_bits)
        assert_values_and_gradient(
            program, generate_paulis(rng, num_qubits, 6 + seed % 2 * 90), 2, rng
        )


def test_state_above_max_untiled_bits():
    rng = np.random.default_rng(0)
    program = build_brickwork(kernel_program.MAX_UNTILED_BITS + 1, 1)
    paulis = Paulis.from_labels(pauli_label * program.num_qubits for pauli_label in "XZ")
    assert_values_and_gradient(program, paulis, 3, rng)


def test_wide_brickwork_matches_light_cone_window():
    rng = np.random.default_rng(0)
    angles = rng.normal(size=(2, 3, 100))
    codes = np.kron(np.eye(100, dtype=int), [[1], [2], [3]])
    values = compute_expectations(
        compile_program(build_brickwork(100, 2)), Paulis(codes), angles.reshape(2, -1)
    )
    for qubit in (0, 50, 99):
        start = min(max(qubit - 4, 0), 90)
        window, rows = slice(start, start + 10), slice(3 * qubit, 3 * qubit + 3)
        window_angles = angles[:, :, window].reshape(2, -1)
        expected = compute_reference(
            build_brickwork(10, 2), Paulis(codes[rows, window]), window_angles
        )
        assert_allclose(values[:, rows], expected, rtol=0, atol=1e-10)


def test_wide_product_state_matches_closed_form():
    rng = np.random.default_rng(0)
    compiled = compile_program(build_brickwork(200, 0))
    angles = rng.normal(scale=0.2, size=(11, 200))
    support = rng.random((50, 200)) < 0.5
    expected = np.where(support, np.cos(angles)[:, None], 1).prod(axis=2)
    pub, cotangent = PauliPub(Paulis(3 * support), angles), rng.normal(size=expected.shape)
    assert_allclose(compute_expectations(compiled, *pub[:2]), expected, rtol=1e-10)
    gradient = -np.tan(angles) * ((cotangent * expected) @ support)
    assert_allclose(
        compiled.compute_adjoint_gradient(pub, cotangent, np.ones(200, bool)), gradient, atol=1e-10
    )


def test_program_without_slots():
    program = Program(2, (Gate("u", (0,), matrix=np.array([[0, 1], [1, 0]], complex)),), 0)
    values = compute_expectations(
        compile_program(program), Paulis.from_labels(["IZ", "ZI", "XI", "IZ"]), np.empty((1, 0))
    )
    assert values.tolist() == [[-1, 1, 0, -1]]


@pytest.mark.parametrize("max_untiled_bits", [3, 10])
@pytest.mark.parametrize("alphabet", ["IXYZ", "IZ", "IY"])
@pytest.mark.parametrize("real", [False, True])
def test_complete_pauli_sets_including_identity(monkeypatch, alphabet, real, max_untiled_bits):
    monkeypatch.setattr(kernel_program, "MAX_SMALL_BATCH_UNTILED_BITS", max_untiled_bits)
    rng, num_qubits = np.random.default_rng(3), 4 if len(alphabet) == 4 else 7
    program = generate_program(rng, num_qubits, 70, real=real)
    paulis = Paulis.from_labels(map("".join, product(alphabet, repeat=num_qubits)))
    assert_values_and_gradient(program, paulis, 2, rng)
    values = compute_expectations(compile_program(program), paulis, np.ones((1, program.num_slots)))
    assert values[0, 0] == 1


def test_sincos_is_accurate_at_all_magnitudes():
    rng = np.random.default_rng(0)
    angles = np.hstack([rng.normal(size=2000) * 10.0**k for k in (-9, 0, 1, 3, 6, 9, 18, 300)])
    angles = np.hstack([angles, np.arange(-40, 41) * np.pi / 2])[:, None]
    values = compute_expectations(
        compile_program(build_brickwork(1, 0)), Paulis.from_labels("XZ"), angles
    )
    assert_allclose(values, np.hstack([np.sin(angles), np.cos(angles)]), rtol=0, atol=3e-15)
