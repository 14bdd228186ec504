"""Quantum neural networks that learn what to measure."""

from qiskit_learnobs.version import __version__ as __version__

# The imports are lazy so that `learnobs --help` does not import Qiskit.
lazy from qiskit_learnobs.backends.budget import shared_cap
lazy from qiskit_learnobs.backends.jobs import Pending, StoredJob, Ticket, collect, stored_jobs
lazy from qiskit_learnobs.backends.store import one_run
lazy from qiskit_learnobs.circuits import layered_circuit
lazy from qiskit_learnobs.errors import BudgetError, LearnobsError
lazy from qiskit_learnobs.estimators import (
    ObservableClassifier,
    ObservableRegressor,
    Plan,
    QNNClassifier,
    QNNRegressor,
    from_dict,
    load,
)
lazy from qiskit_learnobs.experiments.study import compare, run_study, shots_needed, summarize
lazy from qiskit_learnobs.measurement.measurements import Job, Measurements
lazy from qiskit_learnobs.measurement.usage import Usage
lazy from qiskit_learnobs.observables import Observables
lazy from qiskit_learnobs.qnn import QNN, measure

__all__ = [
    "QNN",
    "BudgetError",
    "Job",
    "LearnobsError",
    "Measurements",
    "ObservableClassifier",
    "ObservableRegressor",
    "Observables",
    "Pending",
    "Plan",
    "QNNClassifier",
    "QNNRegressor",
    "StoredJob",
    "Ticket",
    "Usage",
    "collect",
    "compare",
    "from_dict",
    "layered_circuit",
    "load",
    "measure",
    "one_run",
    "run_study",
    "shared_cap",
    "shots_needed",
    "stored_jobs",
    "summarize",
]
