"""IBM hardware, through the qiskit-ibm-runtime client, which importing this package loads."""

from qiskit_learnobs.backends.ibm.backend import create_backend
from qiskit_learnobs.backends.ibm.results import pieces_of_an_estimator
from qiskit_learnobs.backends.ibm.tracking import create_tracker

__all__ = ["create_backend", "create_tracker", "pieces_of_an_estimator"]
