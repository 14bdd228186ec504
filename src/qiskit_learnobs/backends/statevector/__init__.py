"""The built-in simulator. docs/simulator.md tells how its parts fit together."""

from qiskit_learnobs.backends.statevector.backend import StatevectorBackend

__all__ = ["StatevectorBackend"]
