"""Measuring circuits and states: the table of expectations, its gradients, and `QNN`."""

from qiskit_learnobs.qnn.measure import measure
from qiskit_learnobs.qnn.network import QNN, Gradients

__all__ = ["QNN", "Gradients", "measure"]
