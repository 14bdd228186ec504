import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from qiskit.quantum_info import Pauli, Statevector

from qiskit_learnobs import layered_circuit
from qiskit_learnobs.circuits import lower_circuit
from qiskit_learnobs.measurement.light_cones import compute_light_cones
from qiskit_learnobs.observables import Paulis
from tests.reference import GATES, random_circuit

SPARING = [g for g in GATES if g.name in ("h", "s", "sx", "x", "t", "rz", "cx", "cz", "rzz", "rxx")]


def compute_expectation(program, angles, label):
    circuit = program.to_circuit()
    bound = circuit.assign_parameters({each: angles[each.index] for each in circuit.parameters})
    return Statevector(bound).expectation_value(Pauli(label))


@given(st.integers(0, 10**6), st.text("IIIXYZ", min_size=5, max_size=5))
def test_gates_outside_a_cone_do_not_matter(seed, label):
    program = lower_circuit(random_circuit(seed, 5, 5))[0]
    angles = np.random.default_rng(seed).normal(size=program.num_slots)
    cone = program.select_gates(compute_light_cones(program, Paulis.from_labels([label]))[0])
    assert_allclose(
        compute_expectation(cone, angles, label),
        compute_expectation(program, angles, label),
        atol=1e-12,
    )


@pytest.mark.parametrize("seed", range(30))
def test_union_of_cones_serves_every_product(seed):
    rng = np.random.default_rng(seed)
    program = lower_circuit(random_circuit(seed, 4, 12, SPARING))[0]
    angles, codes = rng.normal(size=program.num_slots), np.diag(rng.integers(1, 4, 4))
    for chosen in ([0], [1], [2], [3], [0, 1], [1, 3]):
        cone = program.select_gates(compute_light_cones(program, Paulis(codes[chosen])).any(axis=0))
        (label,) = Paulis([codes[chosen].sum(axis=0)]).labels()
        assert_allclose(
            compute_expectation(cone, angles, label),
            compute_expectation(program, angles, label),
            atol=1e-12,
        )


def test_shallow_cone_is_narrow():
    program = lower_circuit(layered_circuit(100, 2))[0]
    cone = program.select_gates(
        compute_light_cones(program, Paulis.from_labels(["I" * 50 + "Z" + "I" * 49]))[0]
    )
    assert len({qubit for gate in cone.gates for qubit in gate.qubits}) <= 8
