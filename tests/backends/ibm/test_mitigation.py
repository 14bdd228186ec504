import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.quantum_info import Operator

from qiskit_learnobs.backends.ibm.mitigation import at_zero_noise, folded

FACTORS, DEFAULT = np.array([1.0, 3.0, 5.0]), ("exponential", "linear")


@pytest.mark.parametrize(("factor", "gates"), [(1, 4), (1.5, 6), (3, 12), (5, 20)])
def test_folding_adds_gates_and_keeps_the_unitary(factor, gates):
    circuit = QuantumCircuit(2)
    for angle in range(4):
        circuit.ry(angle, 0)
        circuit.ecr(0, 1)
    longer = folded(circuit, factor)
    assert longer.count_ops()["ecr"] == gates
    assert Operator(longer).equiv(circuit)


@pytest.mark.parametrize(
    ("values", "curves", "start"),
    [
        (-0.8 * 0.9**FACTORS, DEFAULT, -0.8),
        (0.4 - 0.1 * FACTORS, DEFAULT, 0.4),  # it changes its sign
        (0.3 + 0.02 * FACTORS**2, ["polynomial_degree_2"], 0.3),
        (0.4 - 0.1 * FACTORS, ["exponential"], 0.3),
    ],
)
def test_each_curve_leads_back_to_its_start(values, curves, start):
    found = at_zero_noise(FACTORS, values[None, None], np.array([[1e-3]]), curves)
    assert found.item() == pytest.approx(start)
