"""Studies: sweeps of estimator arguments over data sets and seeds. See docs/studies.md."""

from qiskit_learnobs.experiments.study.results import RESULTS
from qiskit_learnobs.experiments.study.running import (
    estimate_study,
    read_study,
    results_folder,
    run_study,
)
from qiskit_learnobs.experiments.study.summary import check_score, compare, shots_needed, summarize

__all__ = [
    "RESULTS",
    "check_score",
    "compare",
    "estimate_study",
    "read_study",
    "results_folder",
    "run_study",
    "shots_needed",
    "summarize",
]
