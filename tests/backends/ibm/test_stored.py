"""Tests that paid results are stored and reused by reruns, tickets and format 1 journals."""

import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from math import inf
from pathlib import Path

import numpy as np
import pytest
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import SparsePauliOp
from qiskit_ibm_runtime import Estimator, QiskitRuntimeService
from sklearn.model_selection import GridSearchCV

from qiskit_learnobs import (
    QNN,
    LearnobsError,
    Measurements,
    ObservableClassifier,
    Observables,
    QNNClassifier,
    Usage,
    collect,
    layered_circuit,
    one_run,
    shared_cap,
    stored_jobs,
)
from qiskit_learnobs.backends import get_profile
from qiskit_learnobs.backends.base import PauliPub
from qiskit_learnobs.backends.ibm import backend as ibm_backend
from qiskit_learnobs.backends.jobs import Pending
from qiskit_learnobs.backends.resolution import create_executor
from qiskit_learnobs.circuits.program import Gate, Program
from qiskit_learnobs.observables import Paulis
from tests.standin import schedules
from tests.standin.devices import chip
from tests.standin.ledger import TOKEN, Instance

FIXTURE = Path(__file__).parents[2] / "fixtures" / "journal-format-1-ibm"
LEGACY_TAG = "learnobs-adb4258f3fa956e39b4b0477"
RY_PROGRAM, Z = Program(1, (Gate("ry", (0,), 0),), 1), Paulis.from_labels(["Z"])
ANGLES = np.array([[0.0], [np.pi], [0.0]])


def run_pub(executor, program, pub, shots):
    return executor.compute_expectations([(executor.compile_program(program), pub)], shots)[0]


def submit_job(backend="ibm", angles=ANGLES):
    executor = create_executor(backend)
    return executor.submit([(executor.compile_program(RY_PROGRAM), PauliPub(Z, angles))], 50)


def run_script(ibm, model_path):
    """Fit and score twice in a subprocess, save to ``model_path``, and return the exit code."""
    process = schedules.processes.Process(
        target=schedules.fit_and_score, args=(dict(os.environ), model_path)
    )
    process.start()
    ibm.script = process
    process.join()
    return process.exitcode


@pytest.mark.skipif("forkserver" not in multiprocessing.get_all_start_methods(), reason="POSIX")
@pytest.mark.parametrize("failure", ["killed while scoring", "missing directory"])
def test_rerun_of_crashed_script_pays_for_no_job_twice(ibm, tmp_path, failure):
    if failure == "killed while scoring":
        ibm.faults["submit", 2] = lambda: os.kill(ibm.script.pid, signal.SIGKILL)
    assert run_script(ibm, tmp_path / "missing" / "model.json") != 0
    assert run_script(ibm, tmp_path / "model.json") == 0
    assert [(job.status, job.fetched) for job in ibm.jobs] == [("Completed", True)] * 3
    assert run_script(ibm, tmp_path / "model.json") == 0
    assert len(ibm.jobs) == 5  # the fit is reused, but scoring submits new jobs


def measure_and_terminate(environment):
    os.environ.update(environment)
    qnn = QNN(layered_circuit(1, 0), Observables.fixed_z(1, 1), backend="ibm", max_qpu_seconds=9)
    qnn.forward([[0.5]])
    os.kill(os.getpid(), signal.SIGTERM)  # as at the end of `with Pool():`


@pytest.mark.skipif("forkserver" not in multiprocessing.get_all_start_methods(), reason="POSIX")
def test_result_received_by_pool_worker_is_not_reused(ibm):
    for _ in range(2):
        arguments = (dict(os.environ),)
        worker = schedules.processes.Process(None, measure_and_terminate, None, arguments)
        worker.daemon = True
        worker.start()
        worker.join()
    assert len(ibm.completed) == 2


def test_refit_does_not_reuse_fit_job_of_crashed_script(ibm, make_classifier, dataset):
    def run_refit(should_fail):
        with one_run():
            fitted.refit_observables(*dataset)
            assert not should_fail

    with pytest.raises(ZeroDivisionError), one_run():
        fitted = make_classifier(solver="observable").fit(*dataset)
        1 / 0  # noqa: B018
    with pytest.raises(AssertionError):
        run_refit(should_fail=True)
    assert len(ibm.jobs) == 2
    run_refit(should_fail=False)
    assert len(ibm.jobs) == 2


def test_run_continues_on_another_device_if_original_is_removed(
    ibm, make_classifier, dataset, caplog
):
    ibm.fates = {1: "cancel"}
    with pytest.raises(LearnobsError, match="cancelled"):
        make_classifier().fit(*dataset)
    ibm.instances = [Instance("paid", devices=("ibm_perth",))]
    assert make_classifier().fit(*dataset).trained_with_["backend"] == "ibm_perth"
    assert [job.device for job in ibm.completed] == ["ibm_lagos", "ibm_perth"]
    assert "ibm_lagos, where this run began, is gone" in caplog.text


def test_uncaught_exception_counts_as_crash(ibm):
    code = "from tests.backends.ibm.test_stored import submit_job; submit_job().result(); 1 / {}"
    for divisor in 0, 1:
        command = [sys.executable, "-c", code.format(divisor)]
        process = subprocess.run(command, capture_output=True, cwd=FIXTURE.parents[2])
    assert (process.returncode, len(ibm.jobs)) == (0, 1)
    submit_job()
    assert len(ibm.jobs) == 2


@pytest.mark.parametrize("change", [{"learning_rate": 0.5}, {"X": 1e-8}, {"reuse": False}], ids=str)
def test_unfetched_job_is_reused_by_rerun_with_same_circuits(ibm, make_classifier, dataset, change):
    (X, y), parameters = dataset, {"solver": "observable", "scale": None, "random_state": None}
    ibm.faults["status", 0] = 401
    with pytest.raises(LearnobsError, match="work done is kept"):
        make_classifier(**parameters).fit(X, y)
    ibm.drain()
    shift = change.pop("X", 0)
    fitted = make_classifier(**parameters | change).fit(X + shift, y)
    assert [job.fetched for job in ibm.jobs] == [True]
    assert fitted.usage_.qpu_seconds == ibm.billed


def test_unused_paid_job_with_different_angles_is_reported(ibm, make_classifier, dataset, caplog):
    ibm.faults["status", 0] = 401
    with pytest.raises(LearnobsError):
        make_classifier(solver="observable", scale=None).fit(*dataset)
    make_classifier(solver="observable", scale=None).fit(dataset[0] + 0.01, dataset[1])
    assert "left job job0 on ibm_lagos" in caplog.text


def test_submitted_job_skipped_by_rerun_is_reported(ibm, caplog):
    for shots in 10, 20:
        executor = create_executor("ibm")
        with suppress(Pending), executor.open_run("a call", 0, reuse=True, wait=False):
            run_pub(executor, RY_PROGRAM, PauliPub(Z, ANGLES), shots)
    assert "left job job0 on ibm_lagos" in caplog.text


def test_repeated_fit_is_free_even_with_exhausted_cap(ibm, make_classifier, dataset, caplog):
    with shared_cap(5):
        first = make_classifier(solver="observable").fit(*dataset)
        repeated = make_classifier(solver="observable").fit(dataset[0], 1 - dataset[1])
    assert (len(ibm.jobs), repeated.usage_, repeated.jobs_) == (1, Usage(), first.jobs_)
    assert (
        f"job job0 on ibm_lagos, of {first.jobs_[0].submitted.astimezone():%Y-%m-%d}" in caplog.text
    )
    make_classifier(solver="observable", reuse=False).fit(*dataset)
    make_classifier(solver="observable", random_state=1).fit(*dataset)
    assert len(ibm.jobs) == 3


def test_fit_does_not_reuse_job_with_different_device_or_options(ibm, make_classifier, dataset):
    ibm.instances = [Instance("paid", devices=("ibm_lagos", "ibm_perth"))]
    lagos_overrides = {"device": "ibm_lagos"}
    for overrides in (
        lagos_overrides,
        {"device": "ibm_perth"},
        lagos_overrides | {"twirling": True},
        lagos_overrides,
    ):
        make_classifier(replace(get_profile("ibm"), **overrides), solver="observable").fit(*dataset)
    assert [job.device for job in ibm.jobs] == ["ibm_lagos", "ibm_perth", "ibm_lagos"]


@pytest.mark.parametrize(("level", "jobs"), [(0, 1), (1, 2)])
def test_raw_bits_are_reused_for_other_paulis_but_mitigated_values_are_not(ibm, level, jobs):
    program = Program(2, (Gate("ry", (0,), 0),), 1)
    for labels, values in (["ZZ"], [-1]), (["IZ", "ZI"], [-1, 1]):
        executor = create_executor(replace(get_profile("ibm"), resilience_level=level))
        with executor.open_run("a fit", 0, reuse=True):
            pub = PauliPub(Paulis.from_labels(labels), ANGLES[1:2])
            assert run_pub(executor, program, pub, 10).tolist() == [values]
    assert len(ibm.jobs) == jobs


def test_fit_reusing_first_job_submits_next_to_same_device(ibm, make_classifier, dataset):
    ibm.instances = [Instance("paid", devices=("ibm_lagos", "ibm_perth"))]
    ibm.queues = {"ibm_perth": 1}
    make_classifier().fit(*dataset)
    ibm.queues = {"ibm_lagos": 1}
    make_classifier().fit(dataset[0], np.arange(8) // 4)
    assert [job.device for job in ibm.jobs] == ["ibm_lagos"] * 3


def test_fit_collects_job_of_ticket_from_finished_script(ibm):
    with one_run():
        submit_job()
    executor = create_executor("ibm")
    with executor.open_run("a fit", 0, reuse=True):
        run_pub(executor, RY_PROGRAM, PauliPub(Z, ANGLES), 50)
    assert len(ibm.jobs) == 1


def test_ticket_is_collected_from_its_original_instance(ibm):
    ibm.instances.append(Instance("open", "free", ("ibm_lagos",)))
    assert len(collect(submit_job(replace(get_profile("ibm"), instance="paid")).id)) == 3


def test_removed_result_is_not_reused(ibm, make_classifier, dataset):
    make_classifier(solver="observable").fit(*dataset)
    stored_jobs()[0].remove()
    assert make_classifier(solver="observable").fit(*dataset).jobs_[0].id == "job1"


def test_grid_searches_on_sixty_qubits_share_one_job(standin):
    X = np.random.default_rng(0).normal(size=(100, 60))
    observables = Observables.from_paulis(["I" * q + "Z" + "I" * (59 - q) for q in range(60)])
    qnn = QNN(layered_circuit(60, 0), observables, backend="ibm", shots=256)
    measurements, parameter_grid = qnn.measure(X / 2), {"alpha": [1e-3, 1e-2, 1e-1, 1.0]}
    for feature in 0, 30, 59:
        search = GridSearchCV(ObservableClassifier(locality=1, penalty="l1"), parameter_grid, cv=5)
        assert search.fit(measurements, X[:, feature] > 0).best_score_ > 0.9
    assert (len(standin.jobs), measurements.usage.qpu_seconds) == (1, standin.billed)


def test_threads_fitting_same_circuits_share_one_job(ibm, make_classifier, dataset):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: make_classifier(solver="observable").fit(*dataset), range(3)))
    assert len(ibm.jobs) == 1


def test_unwritable_store_raises_before_submission(ibm, run_forward, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LEARNOBS_STORE", str(tmp_path / "file" / "store"))
    with pytest.raises(LearnobsError, match="cannot be written"):
        run_forward("ibm_session")
    monkeypatch.setenv("LEARNOBS_STORE", str(tmp_path))
    (tmp_path / "jobs").touch()
    with shared_cap(20) as cap, pytest.raises(LearnobsError, match="cannot be written"):
        run_forward()
    assert (ibm.jobs, ibm.sessions, cap.spent) == ([], [], 0)


@pytest.mark.parametrize("backend", ["ibm", "ibm_session"])
def test_ticket_is_collected_later_with_provenance(ibm, backend):
    ibm.queued_polls = inf
    with shared_cap(60) as cap:
        ticket = submit_job(backend)
        assert not ticket.done()
        assert ([job.state for job in stored_jobs()], ibm.open_sessions) == (["queued"], [])
        assert cap.spent >= ibm.jobs[0].max_execution_time
        ibm.drain()
        measurements = collect(ticket.id)
        assert cap.spent == pytest.approx(ibm.billed, abs=0.5)
    assert measurements.expectations(["Z"]).ravel().tolist() == [1, -1, 1]
    (job,) = measurements.jobs
    assert (job.id, job.device, job.qpu_seconds) == ("job0", "ibm_lagos", ibm.jobs[0].seconds)
    assert {qubit for tile in job.qubits for qubit in tile} == ibm.jobs[0].qubits
    assert job.calibration < job.submitted <= job.finished
    assert TOKEN.encode() not in pickle.dumps(ticket)
    request_count = ibm.calls.total()
    assert ticket.done() and ticket.result() == collect("job0") == measurements
    assert (ibm.calls.total(), len(ibm.jobs)) == (request_count, 1)


def test_ticket_covers_all_jobs_of_split_batch_and_is_unique_per_call(ibm, monkeypatch):
    monkeypatch.setattr(ibm_backend, "MAX_UPLOAD_BYTES", 16)
    tickets = [submit_job(), submit_job()]
    assert len(ibm.jobs) == 4
    assert [job.id for job in tickets[1].result().jobs] == ["job2", "job3"]
    assert tickets[0].result().expectations(["Z"]).ravel().tolist() == [1, -1, 1]


def test_multi_job_ticket_is_submitted_atomically(ibm, monkeypatch):
    monkeypatch.setattr(ibm_backend, "MAX_UPLOAD_BYTES", 8)
    with shared_cap(11), pytest.raises(LearnobsError, match="time limits"):
        submit_job()
    assert ibm.jobs == []


@pytest.mark.parametrize("change", ["queues", "calibration"])
@pytest.mark.parametrize("first", ["submit", "fit"])
def test_fit_reuses_job_although_new_device_or_layout_would_change_shots(ibm, first, change):
    def call_method(method, **overrides):
        parameters = {
            "observable": "diagonal",
            "solver": "observable",
            "initial_weights": [0.3, 0.6],
        }
        classifier = QNNClassifier(
            layered_circuit(2, 1), backend="ibm", max_qpu_seconds=6, **parameters
        )
        return getattr(classifier.set_params(**overrides), method)(X, X[:, 0] > 0)

    X = np.random.default_rng(0).normal(size=(400, 2))
    ibm.instances = [Instance("paid", devices=("ibm_lagos", "ibm_algiers"))]
    ibm.queues, ibm.queued_polls = {"ibm_lagos": 1}, 3
    ibm.recalibrated["ibm_algiers"] = properties = deepcopy(chip("ibm_algiers").properties)
    for qubit in properties["qubits"][:12]:
        next(value for value in qubit if value["name"] == "readout_error")["value"] = 1.0
    call_method(first)
    if change == "queues":
        ibm.queues = {"ibm_algiers": 1}
    else:
        ibm.recalibrated.clear()
    repeated = call_method("fit")
    assert len(ibm.jobs) == 1
    assert call_method("fit", reuse=False).trained_with_["shots"] != repeated.trained_with_["shots"]


def test_simulator_ticket_is_stored(ibm):
    assert collect(submit_job("aer_shots").id).expectations(["Z"]).ravel().tolist() == [1, -1, 1]
    with pytest.raises(ValueError, match="no job 'nothing'"):
        collect("nothing")


def test_collecting_failed_job_does_not_resubmit(ibm):
    ibm.fates, ibm.queued_polls = {0: "fail"}, 3
    with pytest.raises(LearnobsError, match=r"has no result.*9707"):
        submit_job().result()
    ibm.fates[1] = "fail"
    ticket = submit_job()
    ibm.drain()
    assert ticket.done()
    assert ([job.state for job in stored_jobs()], len(ibm.jobs)) == (["failed"] * 2, 2)


def test_stored_jobs_are_exported_cancelled_and_removed(ibm, tmp_path):
    measurements = submit_job().result()
    ibm.queued_polls = inf
    submit_job()
    finished, queued = stored_jobs()
    for invalid_operation in (
        queued.remove,
        finished.cancel,
        lambda: queued.export(tmp_path / "no.npz"),
    ):
        with pytest.raises(LearnobsError, match=r"queued|finished"):
            invalid_operation()
    queued.cancel()
    finished.export(tmp_path / "data.npz")
    assert Measurements.load(tmp_path / "data.npz") == measurements
    finished.remove()
    states = [(job.state, job.usage.qpu_seconds) for job in stored_jobs()]
    assert states == [("removed", ibm.billed), ("cancelled", 0)]
    assert ibm.jobs[1].status == "Cancelled"
    with pytest.raises(LearnobsError, match="removed"):
        collect(finished.id)


def resume_legacy_run(store_directory, shots=64):
    """Resume the fixture's run: one job is complete, the next submitted but unconfirmed."""
    shutil.copytree(FIXTURE, store_directory)
    executor = create_executor("ibm_session", checkpoint=store_directory)
    with executor.open_run("two jobs", None, reuse=True):
        handle = executor.compile_program(RY_PROGRAM)
        values = [
            executor.compute_expectations([(handle, PauliPub(Z, np.array([[a]])))], shots)[0].item()
            for a in (np.pi, 0.0)
        ]
    return values, executor.budget.usage


@pytest.mark.parametrize("shots", [64, 100])
def test_format_1_journal_resumes_with_same_tag(ibm, tmp_path, shots):
    values, usage = resume_legacy_run(tmp_path / "old", shots)
    assert values == [-1, 1]
    assert ([job.tags for job in ibm.jobs], usage.jobs) == ([[LEGACY_TAG]], 2)


@pytest.mark.parametrize("level", [0, 2])
def test_estimator_job_from_format_1_journal_is_fetched(ibm, tmp_path, level):
    backend, circuit = QiskitRuntimeService(instance="auto").least_busy(), QuantumCircuit(7)
    circuit.ry(ParameterVector("angle", 1)[0], [2, 6])
    circuit = transpile(circuit, backend, initial_layout=list(range(7)))
    circuit.metadata = {"qubits": [[2], [6]]}
    options = {"resilience_level": level, "environment": {"job_tags": [LEGACY_TAG]}}
    basis = SparsePauliOp("ZIIIZII")
    Estimator(backend, options).run([(circuit, basis, [[2 * np.pi / 3]])])
    values, _ = resume_legacy_run(tmp_path / "old")
    assert values == [-1, pytest.approx(-0.5, abs=0.06)]
    shutil.copytree(FIXTURE, tmp_path / "unmatched")
    (queued,) = (job for job in stored_jobs(tmp_path / "unmatched") if job.state == "queued")
    measurements = collect(queued.id, tmp_path / "unmatched")
    assert (measurements.shots, measurements.expectations(["Z"]).item()) == (
        8192,
        pytest.approx(-0.5, abs=0.04),
    )
    assert len(ibm.jobs) == 1
