"""The only test on real hardware. It is skipped unless enabled; see docs/ibm.md."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from qiskit_learnobs import QNNClassifier, shared_cap, stored_jobs
from qiskit_learnobs.backends import get_profile
from qiskit_learnobs.backends.ibm.account import find_backend
from qiskit_learnobs.backends.ibm.results import Undecoded


def fit_and_score(profile_name, output_path):
    """Run two jobs, estimated at 3 QPU seconds each on most devices, under a cap of 12.

    IBM's raw responses are saved to ``output_path``, even if the fit fails to decode them.
    """
    y, initial_job_count = np.arange(16) % 2, len(stored_jobs())
    X = (4.0 * y + np.random.default_rng(0).normal(size=16) / 4)[:, None]
    classifier = QNNClassifier(backend=profile_name, shots=256, random_state=0, reuse=False)
    try:
        with shared_cap(12) as cap:
            return classifier.fit(X[:10], y[:10]).score(X[10:], y[10:]), cap.spent
    finally:
        output_path.write_text(
            json.dumps(
                [fetch_raw_job(profile_name, job) for job in stored_jobs()[initial_job_count:]]
            )
        )


def fetch_raw_job(profile_name, stored_job):
    job = find_backend(get_profile(profile_name), stored_job.job.device).service.job(
        stored_job.job.id
    )
    return {
        "job": stored_job.job.model_dump(mode="json"),
        "estimate": stored_job.estimate.qpu_seconds,
        "metrics": job.metrics(),
        "result": job.result(decoder=Undecoded) if job.done() else job.error_message(),
    }


@pytest.mark.hardware
@pytest.mark.filterwarnings("default")
def test_on_hardware():
    profile_name = os.environ.get("LEARNOBS_SMOKE_BACKEND", "ibm")
    score, seconds = fit_and_score(profile_name, Path("smoke-test-results.json"))
    assert score == 1.0
    assert 0 < seconds <= 12


def test_on_standin(standin, tmp_path):
    assert fit_and_score("ibm", tmp_path / "raw.json") == (1.0, standin.billed)
    saved = json.loads((tmp_path / "raw.json").read_text())
    assert [entry["result"] for entry in saved] == [job.result for job in standin.jobs]
    assert [entry["estimate"] for entry in saved] == [3, 3]
