"""Ready circuits, and the lowering of any circuit to rotations with angles of their own."""

from qiskit_learnobs.circuits.library import layered_circuit
from qiskit_learnobs.circuits.lowering import lower_circuit
from qiskit_learnobs.circuits.parameter_map import ParameterMap
from qiskit_learnobs.circuits.parameter_selection import split_parameters
from qiskit_learnobs.circuits.program import Gate, Program
from qiskit_learnobs.circuits.serialization import circuit_to_record

__all__ = [
    "Gate",
    "ParameterMap",
    "Program",
    "circuit_to_record",
    "layered_circuit",
    "lower_circuit",
    "split_parameters",
]
