"""Tests that kill a running fit process. benchmarks/faults.py runs 200 random schedules."""

import signal
import sys

import pytest

from tests.standin import schedules
from tests.standin.schedules import Fit, Schedule, audit, draw

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")


@pytest.mark.parametrize(
    ("solver", "request_key"),
    [("observable", ("submit", 0)), ("alternating", ("results", 1)), ("gradient", ("status", 4))],
)
def test_killed_fit_resumes_to_same_model_as_uninterrupted_fit(solver, request_key):
    fit = Fit(solver, "ibm_session")
    violations, counts = audit(Schedule(fit, stops=((*request_key, signal.SIGKILL, 0),)))
    assert violations == []
    assert (counts["killed"], counts["finished"]) == (1, 1)


@pytest.mark.parametrize("seed", range(6))
def test_random_schedules(seed):
    assert audit(draw(seed))[0] == []


def test_audit_detects_deleted_store(monkeypatch):
    original_take = schedules._take

    def delete_store_and_take(path):
        for entry in path.parent.glob("store/*/*.json"):
            entry.unlink()
        return original_take(path)

    schedules.unbroken(Fit())
    monkeypatch.setattr(schedules, "_take", delete_store_and_take)
    violations, _ = audit(Schedule(Fit(), stops=(("results", 1, signal.SIGKILL, 0),)))
    assert "a job was paid twice" in violations
