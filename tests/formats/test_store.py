"""Stores of format 2 with IBM jobs, as commit eceebf5 wrote them against the stand-in."""

import shutil

import pytest

from qiskit_learnobs import LearnobsError, Measurements, collect, stored_jobs
from tests.formats.inputs import LABELS, STORES, TEST_X, X, build_ibm_classifier
from tests.formats.snapshots import (
    assert_matches,
    read_expected,
    run_cli,
    snapshot_measurements,
    snapshot_predictions,
    snapshot_step,
    snapshot_stored_job,
    snapshot_usage,
)
from tests.formats.standin_state import restore_standin

EXPECTED = {path.parent.name: read_expected(path.parent) for path in sorted(STORES.glob("*/store"))}


@pytest.fixture
def install_store(standin, tmp_path, monkeypatch):
    """Makes a copy of a fixture the default store, and restores its jobs in the stand-in."""

    def install_store(name):
        directory = shutil.copytree(STORES / name, tmp_path / name)
        monkeypatch.setenv("LEARNOBS_STORE", str(directory / "store"))
        if (state_path := directory / "standin.json.gz").exists():
            restore_standin(standin, state_path)
        return EXPECTED[name]

    return install_store


def assert_measurements_match(measurements, expected):
    assert_matches(snapshot_measurements(measurements, expected["paulis"]), expected)


@pytest.mark.parametrize("name", EXPECTED)
def test_store_lists_its_jobs_with_their_states_and_bills(name, install_store, standin):
    expected = install_store(name)
    for _ in range(2):  # a migration must not import a job twice
        assert_matches([snapshot_stored_job(job) for job in stored_jobs()], expected["jobs"])
    assert standin.calls.total() == 0


@pytest.mark.parametrize("name", EXPECTED["finished"]["results"])
def test_collect_returns_all_samples_of_a_finished_job_offline(name, install_store, standin):
    expected = install_store("finished")["results"][name]
    assert_measurements_match(collect(expected["id"]), expected["measurements"])
    assert standin.calls.total() == 0


def test_cli_lists_bills_and_exports_a_job_by_its_ibm_id(install_store, tmp_path):
    expected = install_store("finished")
    jobs = run_cli("jobs", "--all", "--offline")["jobs"]
    billed_seconds = sum(job["usage"]["qpu_seconds"] for job in jobs if job["billed"])
    assert billed_seconds == expected["billed_seconds"]

    run_cli("jobs", "export", "job0", "--out", tmp_path / "export.npz")
    measurements = Measurements.load(tmp_path / "export.npz")
    assert_measurements_match(measurements, expected["results"]["tiled"]["measurements"])
    assert measurements.shots == 102  # shots=101, rounded up to a multiple of the tile count


def test_collect_raises_for_a_removed_job(install_store):
    (removed,) = (job for job in install_store("finished")["jobs"] if job["state"] == "removed")
    with pytest.raises(LearnobsError, match="removed"):
        collect(removed["id"])


@pytest.mark.parametrize("name", EXPECTED["queued"]["results"])
def test_collect_downloads_all_samples_of_a_queued_job(name, install_store, standin):
    expected = install_store("queued")["results"][name]
    assert_measurements_match(collect(expected["id"]), expected["measurements"])
    assert standin.calls["submit"] == 0

    request_count = standin.calls.total()
    assert_measurements_match(collect(expected["id"]), expected["measurements"])
    assert standin.calls.total() == request_count


def test_fit_collects_the_job_of_submit_and_sends_no_other(install_store, standin):
    expected = install_store("submitted-fit")
    model = build_ibm_classifier("submitted-fit").fit(X, LABELS)
    assert (standin.calls["submit"], [job.id for job in model.jobs_]) == (0, ["job0"])
    assert_matches(snapshot_usage(model.usage_), expected["usage"])
    model.set_params(backend="statevector", max_qpu_seconds=None)
    assert_matches(snapshot_predictions(model, TEST_X), expected["predictions"])


@pytest.mark.parametrize("name", ["interrupted-fit", "killed-fit", "session-fit"])
def test_fit_resumes_without_paying_again_for_stored_jobs(name, install_store, standin):
    expected, steps = install_store(name), []
    stored_count = expected["stored_job_count"]
    model = build_ibm_classifier(name, callback=steps.append).fit(X, LABELS)

    # Equal steps show that the fit used the stored seed, and every sample of the stored jobs.
    assert_matches([snapshot_step(step) for step in steps[:stored_count]], expected["steps"])
    assert standin.calls["submit"] == expected["total_job_count"] - stored_count
    assert [job.id for job in model.jobs_] == [job.id for job in standin.completed]
    # A session is billed by wall-clock time, and the stored one includes 7 idle seconds.
    assert model.usage_.qpu_seconds == pytest.approx(standin.billed, abs=2)
    assert standin.open_sessions == []
