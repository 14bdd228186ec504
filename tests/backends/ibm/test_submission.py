import io
import logging
import signal
import sys
import threading
import traceback
from math import inf

import numpy as np
import pytest
from qiskit_ibm_runtime import QiskitRuntimeService, Session

from qiskit_learnobs import QNN, BudgetError, LearnobsError, Observables, layered_circuit, one_run
from qiskit_learnobs.backends.ibm import retry
from tests.standin.ledger import TOKEN, Instance


def get_statuses(ibm):
    return [job.status for job in ibm.jobs]


def send_sigint():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture(autouse=True)
def _enable_sigint():
    """Restore the SIGINT handler, since shells start background commands with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_duplicate_submission_is_cancelled(ibm, run_forward):
    ibm.faults["submit", 0] = "late 502"
    assert run_forward().usage.jobs == 1
    assert get_statuses(ibm) == ["Completed", "Cancelled"]


def test_completed_duplicate_is_billed_and_reported(ibm, run_forward, caplog):
    ibm.faults["submit", 0], ibm.queued_polls = "late 502", 0
    usage = run_forward().usage
    assert (usage.jobs, usage.qpu_seconds) == (2, pytest.approx(ibm.billed))
    assert "ran before it could be cancelled" in caplog.text


@pytest.mark.parametrize(
    ("route", "fault"),
    [
        *[("submit", fault) for fault in ("drop", "late drop", 429, 502, "stall")],
        *[("status", fault) for fault in ("drop", 429, "stall")],
        *[(route, 429) for route in ("list", "usage", "metrics", "results", "search")],
    ],
)
def test_transient_error_adds_no_cost(ibm, run_forward, monkeypatch, route, fault):
    if fault == "stall":
        monkeypatch.setattr(
            retry, "RETRY_POLICY", retry.RetryPolicy(0.002, 0.005, request_timeout=0.4)
        )
    ibm.faults[route, 0] = fault
    assert run_forward().usage.qpu_seconds == pytest.approx(ibm.billed)
    assert get_statuses(ibm) == ["Completed"]


def test_fit_waits_for_rate_limit(ibm, make_classifier, dataset):
    ibm.rate_window = inf
    ibm.faults["submit", 8] = lambda: setattr(ibm, "rate_window", 0)
    make_classifier(max_epochs=3).fit(*dataset)
    assert (get_statuses(ibm), ibm.calls["submit"]) == (["Completed"] * 6, 10)


def test_session_does_not_bill_rate_limit_wait(ibm, make_classifier, dataset):
    ibm.faults.update({("submit", 1): 429, ("submit", 2): 429})
    ibm.faults["submit", 3] = lambda: ibm.sessions[0].idle(50)
    make_classifier("ibm_session").fit(*dataset)
    assert (len(ibm.sessions), ibm.open_sessions) == (2, [])
    assert ibm.billed < 20


def test_rejected_submissions_raise(ibm, run_forward):
    ibm.faults["submit", 0] = 400
    with pytest.raises(LearnobsError, match=r"submission to IBM failed.*400"):
        run_forward()
    assert ibm.calls["submit"] == 1
    ibm.faults.update({("submit", index): 429 for index in range(99)})
    with pytest.raises(LearnobsError, match="429"):
        run_forward()
    assert ibm.calls["submit"] == 1 + retry.MAX_ATTEMPTS


def test_failing_job_has_bounded_and_billed_retries(ibm):
    ibm.fates = dict.fromkeys(range(99), "fail")
    qnn = QNN(
        layered_circuit(2, 1, 2), Observables.fixed_z(2, 2), backend="ibm", max_qpu_seconds=10
    )
    with pytest.raises(LearnobsError, match=r"failed 3 times.*9707"):
        qnn.forward([[0, 1]], [0, 1])
    assert (qnn.usage.jobs, qnn.usage.qpu_seconds) == (3, pytest.approx(ibm.billed))
    with pytest.raises(BudgetError):
        qnn.forward([[0, 1]], [0, 1])
    assert qnn.usage.qpu_seconds == pytest.approx(ibm.billed)
    assert ibm.billed <= 10


def test_invalid_job_is_not_retried(ibm, run_forward):
    ibm.fates = dict.fromkeys(range(3), "invalid")
    with pytest.raises(LearnobsError, match=r"invalid.*1517"):
        run_forward()
    assert len(ibm.jobs) == 1


def test_instance_allocation_is_not_enforced(ibm, run_forward):
    ibm.instances[0].allocation_seconds = 2
    run_forward()
    run_forward()
    assert len(ibm.completed) == 2


def test_timed_out_job_is_retried_with_higher_time_limit(ibm, run_forward):
    ibm.slowdown = 6.0
    assert run_forward().usage.qpu_seconds == pytest.approx(ibm.billed)
    assert get_statuses(ibm) == ["Cancelled", "Completed"]


def test_user_cancellation_is_not_retried(ibm, make_classifier, dataset):
    ibm.fates = {1: "cancel"}
    with pytest.raises(LearnobsError, match="job1 was cancelled"):
        make_classifier("ibm_session").fit(*dataset)
    assert (get_statuses(ibm), ibm.open_sessions) == (["Completed", "Cancelled"], [])


def test_cancellation_between_runs_is_not_retried(ibm, run_forward):
    ibm.faults["status", 0] = 401
    with pytest.raises(LearnobsError):
        run_forward()
    ibm.cancel(ibm.jobs[0])
    with pytest.raises(LearnobsError, match="job0 was cancelled"):
        run_forward()
    assert len(ibm.jobs) == 1


@pytest.mark.parametrize("missing", ["job", "result"])
def test_missing_job_or_result_fails_one_run_and_is_resubmitted_by_the_next(
    ibm, run_forward, missing
):
    ibm.faults["status", 0] = 401
    with pytest.raises(LearnobsError):
        run_forward()
    ibm.drain()
    setattr(ibm.jobs[0], *(("result", "") if missing == "result" else ("id", "gone")))
    if missing == "job":
        ibm.jobs[0].tags = []
    with pytest.raises(LearnobsError, match=r"deleted|no longer available"):
        run_forward()
    run_forward()
    assert len(ibm.jobs) == 2


@pytest.mark.parametrize("profile_name", ["ibm_session", "ibm_batch"])
@pytest.mark.parametrize("failure", ["closed", "expired in the queue"])
def test_session_ending_at_job_5_is_reopened(ibm, make_classifier, dataset, profile_name, failure):
    def close_session(step):
        if step.step == 4 and failure == "closed":
            ibm.close_session(ibm.sessions[0])

    ibm.fates = {} if failure == "closed" else {4: "expire"}
    interrupted = make_classifier(profile_name, max_epochs=3, callback=close_session).fit(*dataset)
    assert [job.session.id for job in ibm.completed] == ["session0"] * 4 + ["session1"] * 2
    assert ibm.open_sessions == []
    assert np.array_equal(
        interrupted.weights_, make_classifier(max_epochs=3, reuse=False).fit(*dataset).weights_
    )


def test_closed_user_session_stops_fit_and_new_session_resumes_it(ibm, make_classifier, dataset):
    device = QiskitRuntimeService(instance="auto").least_busy()
    session = Session(device)
    with pytest.raises(LearnobsError, match="Pass a new one"):
        make_classifier(session, callback=lambda _: session.close()).fit(*dataset)
    make_classifier(Session(device)).fit(*dataset)
    assert [job.session.id for job in ibm.jobs] == ["session0", "session1"]


def test_plan_without_sessions_falls_back_to_job_mode(ibm, make_classifier, dataset, caplog):
    ibm.instances[0].pricing = "free"
    make_classifier("ibm_session").fit(*dataset)
    assert (len(ibm.completed), ibm.sessions, ibm.calls["open"]) == (2, [], 1)
    assert "does not support mode 'session'" in caplog.text


def test_exhausted_instance_stops_fit_and_another_instance_resumes_it(
    ibm, make_classifier, dataset
):
    ibm.instances[0].limit_seconds = 4
    with pytest.raises(BudgetError, match=r"instance's usage limit leaves 1\.0"):
        make_classifier().fit(*dataset)
    ibm.instances.insert(0, Instance("open", "free", ("ibm_lagos",)))
    make_classifier().fit(*dataset)
    assert [job.instance.name for job in ibm.jobs] == ["paid", "open"]


@pytest.mark.parametrize("request_key", [("submit", 1), ("status", 2)])
def test_sigint_cancels_queued_jobs_and_closes_session(ibm, make_classifier, dataset, request_key):
    ibm.faults[request_key] = lambda: (setattr(ibm, "queued_polls", inf), send_sigint())
    with pytest.raises(KeyboardInterrupt):
        make_classifier("ibm_session", max_epochs=2).fit(*dataset)
    assert (get_statuses(ibm), ibm.open_sessions) == (["Completed", "Cancelled"], [])
    ibm.queued_polls = 1
    resumed = make_classifier("ibm_session", max_epochs=2).fit(*dataset)
    assert len(ibm.completed) == resumed.usage_.jobs == 4


def test_sigint_while_opening_session_closes_it(ibm, run_forward):
    ibm.faults["open", 0] = send_sigint
    with pytest.raises(KeyboardInterrupt):
        run_forward("ibm_session")
    assert (len(ibm.sessions), ibm.open_sessions) == (1, [])


@pytest.mark.parametrize("operation", ["predict", "refit", "forward"])
def test_interrupted_running_job_is_fetched_by_rerun(
    ibm, make_classifier, run_forward, dataset, operation
):
    fitted = make_classifier("statevector").fit(*dataset).set_params(backend="ibm")
    run_operation = {
        "predict": lambda: fitted.predict(dataset[0]),
        "refit": lambda: fitted.refit_observables(*dataset),
        "forward": run_forward,
    }[operation]
    ibm.running_polls, ibm.faults["status", 1] = inf, send_sigint
    with pytest.raises(KeyboardInterrupt):
        run_operation()
    assert get_statuses(ibm) == ["Running"]
    ibm.drain()
    run_operation()
    assert [job.fetched for job in ibm.jobs] == [True]


def test_corrupted_job_record_is_recovered_by_tag(ibm, make_classifier, dataset, tmp_path):
    with pytest.raises(ZeroDivisionError), one_run():
        first = make_classifier(random_state=None).fit(*dataset)
        raise ZeroDivisionError
    for path in [*tmp_path.glob("store/jobs/*.json"), *tmp_path.glob("store/jobs/*.answers.npz")]:
        path.write_bytes(path.read_bytes()[:50])
    assert np.array_equal(make_classifier(random_state=None).fit(*dataset).weights_, first.weights_)
    assert len(ibm.jobs) == 2


def test_terminal_shows_job_status_and_usage(ibm, make_classifier, dataset, monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    make_classifier().fit(*dataset)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys, "stderr", Terminal())
    ibm.faults["status", 6] = lambda: threading.Event().wait(0.6)  # the bar appears after 0.5 s
    make_classifier(max_qpu_seconds=50, reuse=False).fit(*dataset)
    assert "ibm_lagos: job job3 is queued; 3.0 of 50 QPU seconds spent" in sys.stderr.getvalue()


@pytest.mark.parametrize("route", ["token", "search", "properties", "open", "submit", "results"])
def test_token_is_absent_from_errors_logs_files_and_reprs(
    ibm, make_classifier, dataset, tmp_path, caplog, route
):
    caplog.set_level(logging.DEBUG, "qiskit_learnobs")
    ibm.faults.update({(route, n): 403 for n in range(route in ("submit", "results"), 9)})
    classifier = make_classifier("ibm_session")
    with pytest.raises(LearnobsError) as exc_info:
        classifier.fit(*dataset)
    assert exc_info.value.__context__ is None
    trace = traceback.TracebackException.from_exception(exc_info.value)
    texts = [
        *trace.format(),
        str(exc_info.getrepr(showlocals=True, funcargs=True)),
    ]
    texts += [path.read_text() for path in tmp_path.rglob("*.json")]
    ibm.faults.clear()
    classifier.set_params(backend=QiskitRuntimeService(instance="auto").least_busy()).fit(*dataset)
    classifier.save(tmp_path / "model.json")
    texts += [(tmp_path / "model.json").read_text(), caplog.text]
    texts += [repr(classifier), classifier._repr_html_(), repr(vars(classifier))]
    assert [text for text in texts if TOKEN in text] == []
