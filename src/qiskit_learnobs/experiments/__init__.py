"""The paper's tasks, studies, diagnostics, and the classical models to set beside them."""

from qiskit_learnobs.experiments.baseline import classical_baseline

__all__ = ["classical_baseline"]
