import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate, zz_feature_map
from qiskit.quantum_info import (
    Operator,
    SparsePauliOp,
    Statevector,
    random_clifford,
    random_unitary,
)

from qiskit_learnobs import layered_circuit
from qiskit_learnobs.circuits.parameter_map import parse_formula
from qiskit_learnobs.circuits.serialization import circuit_from_record, circuit_to_record
from tests.reference import random_circuit


def assert_round_trip(circuit, kind=Operator):
    back = circuit_from_record(json.loads(json.dumps(circuit_to_record(circuit))))
    assert [each.name for each in back.parameters] == [each.name for each in circuit.parameters]
    values = np.random.default_rng(0).normal(size=circuit.num_parameters)
    assert kind(back.assign_parameters(values)).equiv(
        kind(circuit.assign_parameters(values)), atol=1e-10
    )


@given(st.integers(0, 10**6))
def test_random_circuits(seed):
    assert_round_trip(random_circuit(seed, 3))


def test_more_than_ten_parameters_keep_their_order():
    assert_round_trip(layered_circuit(4, 3))


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")  # in Statevector
def test_gates_that_are_not_standard():
    circuit, unused = QuantumCircuit(3), ParameterVector("θ", 3)
    circuit.initialize([0.6, 0.8j], 2)
    circuit.append(zz_feature_map(2).to_gate(), [1, 0])
    circuit.unitary(random_unitary(4, seed=0), [2, 0])
    circuit.append(random_clifford(2, seed=0), [1, 2])
    circuit.append(
        PauliEvolutionGate(SparsePauliOp("XYZ"), Parameter("p1") * Parameter("p0")), range(3)
    )
    circuit.global_phase = unused[1]
    assert_round_trip(circuit, Statevector)


@pytest.mark.parametrize("text", ["open('f')", "p0.real", "p1", "p0 if p0 else 1", "(" * 500, "1j"])
def test_formula_is_restricted_to_arithmetic(text):
    with pytest.raises(ValueError, match="real arithmetic"):
        parse_formula(text, 1)
