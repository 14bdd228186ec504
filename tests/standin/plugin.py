"""Isolates the whole suite from the network, and provides the ``standin`` fixture."""

import os

import pytest

from tests.standin.isolation import isolate, take_refusals

ON_HARDWARE = os.environ.get("LEARNOBS_SMOKE_TEST") == "spend"

if not ON_HARDWARE:
    isolate()


def pytest_configure(config):
    config.addinivalue_line("markers", "hardware: spends QPU time on a real IBM device")


def pytest_collection_modifyitems(items):
    """Only the smoke test ever runs without the guard, and never with it."""
    for item in items:
        if item.get_closest_marker("hardware") and not ON_HARDWARE:
            item.add_marker(pytest.mark.skip("spends QPU time; see docs/ibm.md"))
        elif ON_HARDWARE and not item.get_closest_marker("hardware"):
            item.add_marker(pytest.mark.skip("the socket guard is off for the smoke test"))


@pytest.fixture(autouse=True)
def _stay_on_this_machine():
    yield
    assert ON_HARDWARE or take_refusals() == []


@pytest.fixture
def standin(monkeypatch, tmp_path):
    """A fresh IBM account with one paid instance and ``ibm_fez``, allowance and store.

    ``backend="ibm"`` reaches it, in subprocesses too. See `StandIn` and `Ledger` for its fields.
    """
    from qiskit_learnobs.backends.ibm import retry
    from tests.standin.server import StandIn

    monkeypatch.setattr(
        retry, "RETRY_POLICY", retry.RetryPolicy(poll_interval=0.002, initial_backoff=0.005)
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("LEARNOBS_STORE", str(tmp_path / "store"))
    with StandIn() as service:
        for name, value in service.environment.items():
            monkeypatch.setenv(name, value)
        yield service
