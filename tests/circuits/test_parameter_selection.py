import pytest
from qiskit import qasm3
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import real_amplitudes, z_feature_map

from qiskit_learnobs import QNN, Observables, layered_circuit
from qiskit_learnobs.circuits.parameter_selection import split_parameters


def get_parameter_names(circuit, inputs):
    return [parameter.name for parameter in split_parameters(circuit, inputs)[0]]


def make_rotation_circuit(names):
    circuit = QuantumCircuit(1)
    for name in names:
        circuit.ry(Parameter(name), 0)
    return circuit


@pytest.mark.parametrize("pattern", ["x_{}", "x{}", "x[{}]"])
def test_indexed_names_are_sorted_numerically(pattern):
    names = [pattern.format(k) for k in range(12)]
    assert get_parameter_names(make_rotation_circuit([*names, "w", "xx_1"]), "x") == names


def test_selection_resolves_after_openqasm_3_round_trip():
    circuit = qasm3.loads(qasm3.dumps(layered_circuit(12, 1)))
    inputs, weights = split_parameters(circuit, "x", "theta")
    assert [parameter.name for parameter in inputs] == [f"_x_{k}_" for k in range(12)]
    assert [parameter.name for parameter in weights] == [f"_theta_{k}_" for k in range(12)]


def test_selection_accepts_mixed_names_vectors_and_parameters():
    circuit = z_feature_map(2, parameter_prefix="b").compose(z_feature_map(2, parameter_prefix="a"))
    circuit = circuit.compose(real_amplitudes(2, reps=0))
    a0, a1, b0 = circuit.parameters[:3]
    for selection in (["b", "a"], [b0.vector, "a[0]", a1], ("b", a0.vector)):
        assert get_parameter_names(circuit, selection) == ["b[0]", "b[1]", "a[0]", "a[1]"]


def test_unknown_name_error_lists_available_names():
    circuit = make_rotation_circuit([*(f"a{k}" for k in range(30)), "input"])
    with pytest.raises(ValueError, match=r"inputs=.*a \(a0 to a29\), input"):
        split_parameters(circuit, "x")
    with pytest.raises(ValueError, match=r"inputs=.*a \(a0 to a29\), input"):
        QNN(circuit, Observables.fixed_z(1, 1)).forward([[0.1]], [0] * 30)
    assert QNN(circuit, Observables.fixed_z(1, 1), inputs="input").num_weights == 30


def test_parameters_of_another_circuit_are_rejected():
    with pytest.raises(ValueError, match="uses none of the inputs"):
        split_parameters(layered_circuit(2), ParameterVector("x", 2))
