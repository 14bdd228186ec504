"""Gates that have no plain definition, and circuits that were transpiled already."""

import numpy as np
import pytest
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter
from qiskit.circuit.library import HamiltonianGate, PauliEvolutionGate
from qiskit.quantum_info import Operator, SparsePauliOp, Statevector, random_hermitian
from qiskit.synthesis import SuzukiTrotter
from qiskit.transpiler import CouplingMap
from scipy.linalg import expm

from qiskit_learnobs.circuits import ParameterMap, lower_circuit
from qiskit_learnobs.circuits.layout import get_logical_width, undo_layout

t = Parameter("t")


def compute_unitary(gate, time=0.7):
    circuit = QuantumCircuit(gate.num_qubits)
    circuit.append(gate, circuit.qubits)
    program, expressions = lower_circuit(circuit)
    angles = ParameterMap(expressions, [t])(np.array([[time]]))[0] if expressions else []
    return Operator(program.to_circuit().assign_parameters(angles))


@pytest.mark.parametrize("width", [1, 2, 3])
def test_hamiltonian_gate_with_a_parameter_is_exact(width):
    hamiltonian = random_hermitian(2**width, seed=width).data
    assert compute_unitary(HamiltonianGate(hamiltonian, 2 * t)).equiv(expm(-1.4j * hamiltonian))


@pytest.mark.parametrize("time", [0.7, t])
@pytest.mark.parametrize("labels", [["X", "Y"], ["XIZ", "IIY"], ["ZZZ", "XXI"]])
def test_pauli_evolution_on_two_qubits_or_of_commuting_terms_is_exact(labels, time):
    operator = SparsePauliOp(labels, [0.5, -0.8])
    assert compute_unitary(PauliEvolutionGate(operator, time)).equiv(
        expm(-0.7j * operator.to_matrix())
    )


def test_wide_pauli_evolution_requires_a_synthesis():
    operator = SparsePauliOp(["XXI", "IZZ"])
    with pytest.raises(ValueError, match="one Trotter step"):
        compute_unitary(PauliEvolutionGate(operator, t))
    chosen = PauliEvolutionGate(operator, 0.7, synthesis=SuzukiTrotter(reps=2))
    assert compute_unitary(chosen).equiv(Operator(chosen.definition))


def test_raw_feature_vector_error_names_amplitude_encoding():
    library = pytest.importorskip("qiskit_machine_learning.circuit.library")
    with pytest.raises(ValueError, match='inputs="amplitudes"'):
        lower_circuit(library.raw_feature_vector(4))


def build_transpiled_circuit(width, layout):
    circuit = QuantumCircuit(2)
    circuit.ry(1, 0)
    circuit.x(1)
    return transpile(circuit, coupling_map=CouplingMap.from_line(width), initial_layout=layout)


@pytest.mark.parametrize("has_layout", [False, True])
def test_observables_may_come_before_or_after_apply_layout(has_layout):
    circuit, pauli = build_transpiled_circuit(4, [3, 0]), SparsePauliOp("IZ")
    pauli = pauli.apply_layout(circuit.layout) if has_layout else pauli
    state = Statevector(undo_layout(circuit, pauli.num_qubits))
    assert state.expectation_value(pauli) == pytest.approx(np.cos(1))
    assert get_logical_width(circuit) == 2


def test_observables_of_ambiguous_width_are_rejected():
    with pytest.raises(ValueError, match=r"end at \[1, 0\]"):
        undo_layout(build_transpiled_circuit(2, [1, 0]), 2)
    for circuit, observed in (
        (build_transpiled_circuit(2, [1, 0]), None),
        (build_transpiled_circuit(2, [0, 1]), 2),
    ):
        state = Statevector(undo_layout(circuit, observed))
        assert state.expectation_value(SparsePauliOp("IZ")) == pytest.approx(np.cos(1))
