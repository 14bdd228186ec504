"""Simulation on Aer: exact, sampled, or with a device's noise."""

from qiskit_learnobs.backends.aer.estimator import AerEstimator
from qiskit_learnobs.backends.fake_devices import fake_backend

__all__ = ["AerEstimator", "fake_backend"]
