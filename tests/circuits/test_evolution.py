"""A PauliEvolutionGate runs exactly or by the synthesis that the user named."""

import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import HamiltonianGate, PauliEvolutionGate
from qiskit.quantum_info import Pauli, SparsePauliOp, Statevector
from qiskit.synthesis import LieTrotter, MatrixExponential, SuzukiTrotter
from scipy.linalg import expm

from qiskit_learnobs import QNN, Observables, measure
from tests.standin.ledger import Instance

ISING = SparsePauliOp(["ZZI", "IZZ", "XII", "IXI", "IIX"])
on_exact_backends = pytest.mark.parametrize("backend", ["statevector", "aer_statevector"])


def build_circuit(gate):
    circuit = QuantumCircuit(gate.num_qubits)
    circuit.append(gate, circuit.qubits)
    return circuit


def compute_exact_value(hamiltonian):
    """Return <IIZ> of exp(-i·hamiltonian)|000>."""
    state = Statevector(expm(-1j * hamiltonian.to_matrix())[:, 0].copy())
    return state.expectation_value(Pauli("IIZ")).real


def measure_value(gate, backend):
    return measure([build_circuit(gate)], ["IIZ"], backend=backend).expectations(["IIZ"]).item()


@pytest.mark.parametrize("backend", ["statevector", "aer_statevector", "aer_shots", "ibm"])
def test_noncommuting_terms_without_a_synthesis_are_rejected(standin, backend):
    standin.instances = [Instance("paid", devices=("ibm_lagos",))]

    with pytest.raises(ValueError, match="PauliEvolutionGate") as error:
        measure_value(PauliEvolutionGate(ISING, 1.0), backend)

    assert "synthesis" in str(error.value)
    assert "SuzukiTrotter" in str(error.value)
    assert standin.jobs == []


def test_nested_trainable_evolution_without_a_synthesis_is_rejected():
    inner = build_circuit(PauliEvolutionGate(ISING, ParameterVector("x", 1)[0]))

    with pytest.raises(ValueError, match="synthesis"):
        QNN(build_circuit(inner.to_gate()), Observables.fixed_z(3, 1)).forward([[1.0]])


@on_exact_backends
@pytest.mark.parametrize("synthesis", [LieTrotter(reps=2), SuzukiTrotter(), SuzukiTrotter(reps=8)])
def test_named_product_formula_runs_as_written(backend, synthesis):
    gate = PauliEvolutionGate(ISING, 1.0, synthesis=synthesis)
    expected = Statevector(synthesis.synthesize(gate)).expectation_value(Pauli("IIZ")).real

    assert measure_value(gate, backend) == pytest.approx(expected, abs=1e-10)


@on_exact_backends
@pytest.mark.parametrize(
    "gate",
    [
        pytest.param(HamiltonianGate(ISING.to_matrix(), 1.0), id="HamiltonianGate"),
        pytest.param(
            PauliEvolutionGate(ISING, 1.0, synthesis=MatrixExponential()), id="MatrixExponential"
        ),
    ],
)
def test_exact_evolution_matches_the_matrix_exponential(backend, gate):
    assert measure_value(gate, backend) == pytest.approx(compute_exact_value(ISING), abs=1e-10)


@on_exact_backends
@pytest.mark.parametrize(
    "labels", [["XXI", "IXX", "IIX"], ["IZZ", "IXI", "IIX"]], ids=["commuting", "two_qubits"]
)
def test_exactly_decomposable_evolution_needs_no_synthesis(backend, labels):
    hamiltonian = SparsePauliOp(labels)

    value = measure_value(PauliEvolutionGate(hamiltonian, 1.0), backend)

    assert value == pytest.approx(compute_exact_value(hamiltonian), abs=1e-10)
