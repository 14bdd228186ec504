import numpy as np
import pytest
from qiskit.circuit import ParameterVector, QuantumCircuit

from qiskit_learnobs import Observables, layered_circuit
from qiskit_learnobs.experiments.diagnostics import (
    error_exponent,
    gradient_variance,
    output_error,
    plateau_scan,
)


def rotations(qubits, layers=1):
    circuit = QuantumCircuit(qubits)
    for qubit, angle in enumerate(ParameterVector("theta", qubits)):
        circuit.ry(angle, qubit)
    return circuit


def test_a_product_of_cosines_has_the_closed_form():
    """For Π cos θ over k qubits, Var = 2^-k, and one shot has variance 1 - 2^-k."""
    scan = plateau_scan(4, 1, [1, 2, "global"], circuit=rotations, samples=4_000)
    expected = 0.5 ** np.array([1, 2, 4])
    assert scan["weights"].tolist() == [1, 2, 4]
    assert (abs(scan["variance"] - expected) < 3.5 * scan["error"]).all()
    assert (scan["error"] < 0.03 * expected).all()
    assert scan["shots"].tolist() == pytest.approx((1 - expected) / (2 * expected), rel=0.08)


def test_a_deep_global_model_has_a_plateau_and_a_shallow_local_one_has_none():
    def bits_lost_per_qubit(scan):
        return -np.polyfit(scan["qubits"], np.log2(scan["variance"]), 1)[0]

    assert bits_lost_per_qubit(plateau_scan([4, 6, 8], 30, "global")) == pytest.approx(1, abs=0.05)
    assert bits_lost_per_qubit(plateau_scan([4, 8, 60], 2, 1)) == pytest.approx(0, abs=0.01)


def test_inputs_come_from_the_data_and_are_not_differentiated():
    circuit = QuantumCircuit(1)
    circuit.ry(ParameterVector("x", 1)[0], 0)
    circuit.rz(ParameterVector("a", 1)[0], 0)
    x = Observables.from_paulis(["X"])
    found = gradient_variance(circuit, x, [[3.0]], [[0.5]], samples=4_000)
    assert found.variance == pytest.approx(9 * np.sin(0.5) ** 2 / 2, abs=3.5 * found.error)
    assert gradient_variance(circuit, x, [[3.0]], [[0.0]]) == (0, 0, 0, np.inf)


@pytest.mark.parametrize("backend", ["statevector", "aer_shots"])
def test_the_error_falls_as_the_root_of_the_shots_and_is_the_predicted_one(backend):
    rng, family = np.random.default_rng(0), Observables.local(3, 2, locality=2)
    point = rng.normal(size=(50, 3)), rng.normal(size=6), family.random(1)
    errors = output_error(layered_circuit(3), family, *point, shots=[4, 64, 1024], backend=backend)
    assert error_exponent(errors) == pytest.approx(-0.5, abs=0.03)
    assert errors["measured"].tolist() == pytest.approx(errors["predicted"].tolist(), rel=0.07)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match='unless "global"'):
        plateau_scan(4, 2, "all")
    with pytest.raises(ValueError, match="no weights"):
        gradient_variance(QuantumCircuit(1), Observables.fixed_z(1, 1))
