import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf
from types import SimpleNamespace

import numpy as np
import pytest
from joblib.externals.loky import get_reusable_executor
from qiskit.primitives import BackendEstimatorV2
from qiskit_ibm_runtime import Batch, Estimator, QiskitRuntimeService, Session
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV, cross_validate

from qiskit_learnobs import BudgetError, load, shared_cap, stored_jobs
from qiskit_learnobs.backends import allowance_left
from tests.backends.ibm.test_stored import submit_job
from tests.standin import schedules


def test_all_hardware_backends_share_one_allowance(ibm, run_forward, make_classifier, dataset):
    device = QiskitRuntimeService(instance="auto").least_busy()
    backends = ["ibm", device, Batch(device), Estimator(device), BackendEstimatorV2(backend=device)]
    for count, backend in enumerate(backends, 1):
        run_forward(backend)
        assert len(ibm.jobs) == count
        assert allowance_left() == 120 - ibm.billed
    make_classifier().fit(*dataset).predict(dataset[0])
    assert allowance_left() == 120 - ibm.billed
    job_count = len(ibm.jobs)
    for backend in [*backends, Session(device), "ibm_session"]:
        with pytest.raises(BudgetError, match=r"default allowance.*would fit.*shared_cap"):
            run_forward(backend, rows=1, shots=420_000, tiling=False)  # 114 s
    assert (len(ibm.jobs), len(ibm.sessions)) == (job_count, 2)


def test_suggested_shots_fit_with_50_percent_overrun(ibm, run_forward):
    ibm.slowdown = 1.5
    with pytest.raises(BudgetError, match=r"about 56\.0 QPU seconds.*shots=6225 would fit"):
        run_forward(
            shots=100_000, max_qpu_seconds=9, tiling=False
        )  # (9 / 1.5 - 2.7) / 265e-6 / 2 rows
    with pytest.raises(BudgetError, match="a bill above the estimate could take 11"):
        run_forward(shots=6226, max_qpu_seconds=9, tiling=False)
    run_forward(shots=6225, max_qpu_seconds=9, tiling=False)
    assert [(job.status, job.max_execution_time) for job in ibm.jobs] == [("Completed", 9)]


def test_grid_search_clones_share_allowance(ibm, make_classifier, dataset):
    ibm.slowdown = 4.0
    search = GridSearchCV(
        make_classifier(solver="observable"), {"shots": [8, 16, 24, 32]}, cv=2, error_score="raise"
    )
    with pytest.raises(BudgetError):
        search.fit(*dataset)
    assert 100 < ibm.billed <= 120


@pytest.mark.parametrize(("cap", "max_seconds"), [(30, 120), (150, 150)])
def test_process_limit_is_max_of_default_and_call_cap(ibm, run_forward, cap, max_seconds):
    with pytest.raises(BudgetError, match="shared_cap"):
        for _ in range(12):
            run_forward(rows=1, shots=62_000, tiling=False, max_qpu_seconds=cap)  # 20 s
    assert max_seconds - 30 < ibm.billed <= max_seconds
    with shared_cap(30):
        run_forward(rows=1, shots=62_000, tiling=False)


def test_network_cap_covers_its_lifetime(ibm, run_forward):
    qnn = run_forward(max_qpu_seconds=9.5)
    qnn.forward(np.ones((2, 2)), np.ones(2))
    with pytest.raises(BudgetError, match=r"max_qpu_seconds=9\.5"):
        qnn.forward(np.ones((2, 2)), np.ones(2))
    assert len(ibm.completed) == 2  # the repeated call submitted a new job
    assert [job.max_execution_time for job in ibm.jobs] == [9, 6]


def test_concurrent_threads_cannot_exceed_shared_cap(ibm, run_forward):
    ibm.fates = dict.fromkeys(range(20), "hang")
    with shared_cap(20) as cap, ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(run_forward, rows=rows, max_qpu_seconds=100) for rows in range(1, 5)]
        assert all(isinstance(future.exception(), BudgetError) for future in futures)
    assert 0 < ibm.billed == cap.spent <= 20
    assert allowance_left() == 120


def test_call_waits_for_seconds_reserved_by_another_thread(ibm, run_forward):
    ibm.queued_polls = 15
    with shared_cap(16) as cap, ThreadPoolExecutor(4) as pool:  # each reserves 10 s and bills 3
        list(pool.map(lambda rows: run_forward(rows=rows), range(1, 5)))
    assert ibm.billed == cap.spent == 12


def test_budget_error_reports_seconds_reserved_by_tickets(ibm, run_forward):
    ibm.queued_polls = inf
    with shared_cap(12):
        submit_job()
        with pytest.raises(BudgetError, match=r"leaves 2\.0\. It holds 10\.0 more for jobs"):
            run_forward()


def test_open_session_reserves_its_idle_time(ibm, run_forward, make_classifier, dataset):
    def exhaust_cap(step):
        with suppress(BudgetError):
            while step.step == 1:
                run_forward(rows=1, shots=25_000, tiling=False)
        ibm.sessions[0].idle(50)

    with shared_cap(70), suppress(BudgetError):
        make_classifier("ibm_session", callback=exhaust_cap).fit(*dataset)
    assert 50 < ibm.billed <= 70


@pytest.mark.filterwarnings("ignore:Scoring failed")
def test_shared_cap_covers_joblib_workers(ibm, make_classifier):
    X, y = np.random.default_rng(0).normal(size=(20, 2)), np.arange(20) % 2
    classifier = make_classifier(solver="observable", max_qpu_seconds=20)
    get_reusable_executor().shutdown()  # idle workers would still use an earlier stand-in
    with shared_cap(20) as cap, pytest.warns(FitFailedWarning, match="the shared cap of 20"):
        cross_validate(classifier, X, y, cv=5, n_jobs=2)
    get_reusable_executor().shutdown()
    assert 0 < ibm.billed == cap.spent <= 20


@pytest.mark.skipif("forkserver" not in multiprocessing.get_all_start_methods(), reason="POSIX")
@pytest.mark.parametrize(("cap", "jobs"), [(None, 0), (20, 3)])
def test_worker_requires_cap_and_uses_parent_allowance(ibm, tmp_path, cap, jobs):
    arguments = dict(os.environ), tmp_path / "model.json", cap
    worker = schedules.processes.Process(target=schedules.fit_and_score, args=arguments)
    worker.start()
    worker.join()
    assert (len(ibm.jobs), allowance_left()) == (jobs, 120 - ibm.billed)


def test_dask_task_requires_shared_cap(ibm, run_forward, monkeypatch):
    dask_utils = SimpleNamespace(thread_state=SimpleNamespace(execution_state={}))
    monkeypatch.setitem(sys.modules, "distributed.utils", dask_utils)
    with pytest.raises(BudgetError, match="worker processes do not get"):
        run_forward(max_qpu_seconds=20)
    with shared_cap(20):
        run_forward()
    assert len(ibm.jobs) == 1


def test_job_time_limit_leaves_budget_for_remaining_plan(ibm, make_classifier, dataset):
    make_classifier(max_qpu_seconds=14).fit(*dataset)
    assert ibm.jobs[0].max_execution_time == 9  # leaves 1.5 * 3 s for the second job


def test_overrun_increases_next_estimate(ibm, run_forward):
    ibm.slowdown = 2.0
    assert run_forward().estimate_cost(2).qpu_seconds == ibm.billed == 5  # the first estimate was 3


def test_session_closes_after_last_submission(ibm, run_forward):
    ibm.faults["results", 0] = lambda: ibm.sessions[0].idle(30)  # a slow download
    run_forward("ibm_session")
    assert ibm.billed < 30


def test_plan_over_cap_submits_and_stores_nothing(ibm, make_classifier, dataset, tmp_path):
    with pytest.raises(BudgetError, match=r"60 jobs.*default allowance"):
        make_classifier("ibm_session", max_epochs=30).fit(*dataset)
    assert (ibm.jobs, ibm.sessions, list(tmp_path.glob("store/*/*.json"))) == ([], [], [])


def test_resuming_charges_allowance_once(ibm, make_classifier, dataset):
    ibm.fates = {1: "cancel"}
    with shared_cap(9) as cap:
        with pytest.raises(RuntimeError, match="cancelled"):
            make_classifier().fit(*dataset)
        make_classifier().fit(*dataset)
    assert cap.spent == ibm.billed == 6


@pytest.mark.parametrize("reads_zero", [False, True])
def test_unbilled_job_counts_at_its_time_limit(ibm, run_forward, reads_zero):
    ibm.late_bills, ibm.late_bills_read_zero, ibm.slowdown = inf, reads_zero, 2.0
    with shared_cap(30) as cap:
        with pytest.raises(BudgetError):
            for _ in range(10):
                run_forward()
        assert 0 < ibm.billed < cap.spent <= 30
        assert {job.job.qpu_seconds for job in stored_jobs()} == {None}
        ibm.late_bills = 0
        run_forward()
        assert cap.spent == ibm.billed


def test_run_waits_for_delayed_billing_before_raising(ibm, run_forward):
    ibm.late_bills = 7
    with shared_cap(12):
        for _ in range(3):
            run_forward()
    assert ibm.billed == 9


def test_retry_waits_for_billing_of_failed_attempt(ibm, run_forward):
    ibm.late_bills, ibm.fates = 6, {0: "fail"}
    run_forward(max_qpu_seconds=12)
    assert [job.status for job in ibm.jobs] == ["Failed", "Completed"]


@pytest.mark.parametrize("is_user_session", [False, True])
def test_session_is_billed_wall_clock_time(ibm, make_classifier, dataset, is_user_session):
    device = QiskitRuntimeService(instance="auto").least_busy()
    spec = Session(device) if is_user_session else "ibm_session"
    classifier = make_classifier(
        spec, callback=lambda step: step.step == 1 and ibm.sessions[0].idle(20)
    )
    classifier.fit(*dataset)
    (session,) = ibm.sessions
    assert classifier.usage_.qpu_seconds == pytest.approx(session.elapsed, abs=0.5)
    assert 120 - allowance_left() == pytest.approx(session.elapsed, abs=0.5)
    assert session.elapsed > 24
    assert session.accepting == is_user_session
    assert is_user_session or session.max_time + ibm.jobs[-1].max_execution_time <= 120


def test_idle_session_cannot_exceed_cap(ibm, make_classifier, dataset):
    classifier = make_classifier(
        "ibm_session", max_qpu_seconds=25, callback=lambda _: ibm.sessions[0].idle(50)
    )
    ibm.fates = {1: "hang", 2: "hang"}
    with suppress(BudgetError):  # the fit may instead stop early, after its first step
        classifier.fit(*dataset)
    assert 16 < ibm.billed <= 25


@pytest.mark.parametrize("profile_name", ["ibm", "ibm_session"])
def test_missing_billed_seconds_use_estimate_for_usage_and_time_limit_for_cap(
    ibm, run_forward, profile_name
):
    ibm.reports_usage, ibm.slowdown = False, 2.0
    assert 3 <= run_forward(profile_name, tiling=False).usage.qpu_seconds < 5
    assert allowance_left() <= 120 - ibm.jobs[0].max_execution_time


def test_loaded_model_does_not_contact_ibm(ibm, make_classifier, dataset, tmp_path):
    make_classifier().fit(*dataset).save(tmp_path / "model.json")
    request_count = ibm.calls.total()
    load(tmp_path / "model.json").predict(dataset[0])
    assert ibm.calls.total() == request_count
