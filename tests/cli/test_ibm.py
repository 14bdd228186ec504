"""The commands against the stand-in for IBM."""

import json
import shlex
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from math import inf
from pathlib import Path

import pytest

from qiskit_learnobs import Measurements, load
from qiskit_learnobs.backends import store
from tests.cli.commands import beside_the_plants, invoke, refusal, report, run  # noqa: F401
from tests.standin.ledger import Instance

FIT = "fit plants.csv --ignore soil --backend ibm --shots 64"


def in_a_new_process(command):
    arguments = [sys.executable, "-m", "qiskit_learnobs", *shlex.split(command), "--json"]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("backend", ["ibm", "ibm_batch", "ibm_session"])
def test_training_and_scoring_share_one_job_and_the_model_is_kept(standin, backend):
    first = Path("model.json").read_bytes()
    result = report(f"{FIT} --backend {backend} --max-qpu-seconds 60")
    assert (result["model"], Path("model.json").read_bytes()) == ("model-2.json", first)
    assert result["test_score"] == 1
    assert result["total_usage"]["jobs"] == len(standin.jobs) == 1
    assert result["total_usage"]["shots"] == standin.jobs[0].executions
    assert [job["id"] for job in result["jobs"]] == [standin.jobs[0].id]
    assert standin.billed <= 60


def test_a_refusal_sends_nothing(standin):
    assert "--max-qpu-seconds" in refusal(f"{FIT} --shots 1000000")
    assert "--max-qpu-seconds" in refusal(f"{FIT} --max-qpu-seconds 2")
    assert standin.jobs == []


def test_a_job_is_paid_for_once_unless_fresh(standin):
    first = report(f"{FIT} --out m.json")
    again = report(f"{FIT} --out m.json --alpha 3 --penalty l1 --class-weight balanced")
    assert (len(standin.jobs), again["jobs"], again["alpha"]) == (1, first["jobs"], 3)
    assert "nothing to spend" in run(f"{FIT} --out m.json").stdout
    assert report(f"{FIT} --out m.json --fresh")["jobs"] != first["jobs"]
    assert len(standin.jobs) == 2


def test_no_wait_sends_and_a_later_process_collects(standin):
    standin.queued_polls, command = inf, f"{FIT} --no-wait --fresh --out m.json"
    sent = in_a_new_process(command)
    assert (sent["status"], Path("m.json").exists()) == ("queued", False)
    assert sent["job"] in run(command).stdout
    listed = report("jobs")
    assert [(job["id"], job["state"]) for job in listed["jobs"]] == [(sent["job"], "queued")]
    assert listed["qpu_seconds"] == 0 < listed["queued_qpu_seconds"]
    standin.drain()
    assert in_a_new_process(command)["test_score"] == 1
    assert (len(standin.jobs), report("jobs")["qpu_seconds"]) == (1, standin.billed)


def test_no_wait_takes_a_fit_of_many_jobs_one_at_a_time_under_one_cap(standin):
    options = "--circuit layered --qubits 2 --solver alternating --epochs 3 --max-qpu-seconds 40"
    standin.queued_polls = inf
    for sent in range(1, 20):
        standin.drain()
        if (result := report(f"{FIT} {options} --no-wait --fresh"))["status"] == "finished":
            break
        assert len(standin.jobs) == sent
    assert result["total_usage"]["jobs"] == len(standin.jobs) > 1
    assert result["total_usage"]["qpu_seconds"] == standin.billed <= 40


def test_a_failure_after_the_job_does_not_pay_twice(standin, monkeypatch):
    def fail(*_):
        raise OSError("The disk is full.")

    command = "refit model.json plants.csv --backend ibm --shots 64"
    with monkeypatch.context() as patch:
        patch.setattr("qiskit_learnobs.QNNClassifier.save", fail)
        assert invoke(command).exit_code == 1
    assert report(command)["model"] == "model-refit.json"
    assert len(standin.jobs) == 1


def test_a_model_predicts_on_its_own_chip_with_new_samples_each_time(standin):
    standin.instances = [Instance("paid", devices=["ibm_fez", "ibm_kingston"])]
    standin.queues = {"ibm_fez": 0, "ibm_kingston": 50}
    run(f"{FIT} --out m.json")
    standin.queues = {"ibm_fez": 500, "ibm_kingston": 0}
    command = "predict m.json plants.csv --backend ibm --shots 64"
    assert in_a_new_process(command)["columns"] == report(command)["columns"]
    assert [job.device for job in standin.jobs] == ["ibm_fez"] * 3
    assert standin.jobs[0].qubits == standin.jobs[1].qubits
    assert "Trained on ibm_fez" in run("predict m.json plants.csv").stderr


def test_jobs_are_listed_exported_and_removed(standin):
    assert "0.0 QPU seconds" in run("jobs").stdout
    run(f"{FIT} --out m.json")
    (job,) = report("jobs")["jobs"]
    assert (job["state"], job["ibm_id"]) == ("finished", standin.jobs[0].id)
    listed = run("jobs").stdout.splitlines()
    assert listed[1].split()[3:5] == ["ibm_fez", "finished"]
    assert f"28 days: {standin.billed:.1f} QPU" in listed[2]

    assert "not measurements" in refusal(f"jobs export {job['id']} --out plants.csv")
    for name in (job["id"][:8], job["ibm_id"]):
        run(f"jobs export {name} --out data.npz")
    data = Measurements.load("data.npz")
    assert (len(data), data.jobs[0].id) == (24, load("m.json").jobs_[0].id)

    assert "0 jobs with the id" in refusal(f"jobs remove {job['id'][:2]}")
    assert "since it is finished" in refusal(f"jobs cancel {job['id']}")
    assert report(f"jobs remove {job['id']}")["state"] == "removed"
    assert "removed" in refusal(f"jobs export {job['id']}")
    assert report("jobs")["qpu_seconds"] == standin.billed


def test_a_queued_job_is_cancelled_in_its_own_store(standin):
    standin.queued_polls = inf
    job = report(f"{FIT} --no-wait --checkpoint mine")["job"]
    assert report("jobs")["jobs"] == []
    assert "Cancel it before" in refusal(f"jobs remove {job} --checkpoint mine")
    assert "still queued" in refusal(f"jobs export {job} --checkpoint mine")
    assert "cancelled" in run(f"jobs --checkpoint mine cancel {job}").stdout
    assert ([job.status for job in standin.jobs], standin.billed) == (["Cancelled"], 0)


def test_only_the_last_28_days_count(standin):
    run(FIT)
    stored = store.Store()
    (record,) = stored.find(store.Record)
    record.created = record.finished = datetime.now(UTC) - timedelta(days=29)
    stored.write(record)
    run(f"{FIT} --seed 1")
    listed = report("jobs")
    assert (len(listed["jobs"]), listed["qpu_seconds"]) == (1, standin.jobs[1].seconds)
    assert len(report("jobs --all")["jobs"]) == 2


def test_jobs_are_listed_when_ibm_is_not_reached(standin, monkeypatch):
    standin.queued_polls = inf
    run(f"{FIT} --no-wait")
    calls = standin.calls.total()
    assert "Queued: 1 job" in run("jobs --offline").stdout
    assert standin.calls.total() == calls
    monkeypatch.delenv("QISKIT_IBM_TOKEN")
    result = run("jobs")
    assert "Queued: 1 job" in result.stdout
    assert "as they last stood" in result.stderr
