"""Splitting, caps and the store, on a backend whose results are its inputs."""

import json
import os
import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from qiskit_learnobs import BudgetError, LearnobsError, QNNClassifier, Usage, one_run, stored_jobs
from qiskit_learnobs.backends import counting, resuming, store
from qiskit_learnobs.backends.base import Backend, CompiledProgram, PauliPub, PauliPubResult
from qiskit_learnobs.backends.executor import Executor
from qiskit_learnobs.backends.resolution import create_executor
from qiskit_learnobs.circuits.program import Gate, Program
from qiskit_learnobs.measurement.usage import BillingRates
from qiskit_learnobs.observables import Paulis

FIXTURES = Path(__file__).parents[1] / "fixtures"
PROGRAM = Program(1, (Gate("ry", (0,), 0),), 1)
Z = Paulis.from_labels(["Z"])


class EchoBackend(Backend, CompiledProgram):
    """A backend, and its only compiled program, that returns the angles plus seeded noise."""

    name = "echo"

    def __init__(self, failing_job_index=None, noise=1.0):
        self.jobs, self.failing_job_index, self.noise = [], failing_job_index, noise

    def compile_program(self, program, tiles=None):
        return self

    def get_max_circuits(self, shots):
        return 100

    def estimate_usage(self, circuit_count, shots):
        return BillingRates().estimate_usage(circuit_count, circuit_count * shots)

    def run(self, request, booking=None):
        if len(self.jobs) == self.failing_job_index:
            raise ConnectionError
        self.jobs.append(request.circuit_count)
        rng = np.random.default_rng(request.seed)
        angles = [pub.angles for _, pub in request.pubs]
        return [PauliPubResult(each + self.noise * rng.random(each.shape)) for each in angles]


def run_job_chain(
    backend, store_directory, identity="walk", seed=None, reuse=False, start=0.0, **caps
):
    """Run four jobs, each on the results of the previous one.

    The stored fixtures contain the default ``identity`` and the decision's name.
    """
    executor = Executor(backend, checkpoint=store_directory, **caps)
    with executor.open_run(identity, seed, reuse=reuse) as run:
        handle, angles = executor.compile_program(PROGRAM), np.full((2, 1), start)
        shots = int(min(executor.get_or_set_decision("room", [run.budget.shots])[0] / 8, 10))
        executor.budget.require(executor.estimate_usage([handle], 2, shots) * 4)
        for _ in range(4):
            (angles,) = executor.compute_expectations([(handle, PauliPub(Z, angles))], shots)
    return angles, run.seed, executor.budget.usage


def interrupt_job_chain(store_directory, **options):
    with pytest.raises(ConnectionError):
        run_job_chain(EchoBackend(failing_job_index=3), store_directory, **options)


def test_pubs_are_split_into_jobs_and_results_keep_their_order():
    backend = EchoBackend(noise=0)
    executor = Executor(backend)
    handle = executor.compile_program(PROGRAM)
    angles = np.split(np.arange(340.0)[:, None], [30, 100, 330])
    values = executor.compute_expectations([(handle, PauliPub(Z, each)) for each in angles], 10)
    assert backend.jobs == [100, 100, 100, 40]
    assert all(map(np.array_equal, values, angles, strict=True))
    assert executor.budget.usage == executor.estimate_usage([handle], 340, 10)
    assert executor.budget.usage == Usage(4, 340, 3400, 12)


def test_cap_is_checked_before_the_first_job():
    backend = EchoBackend()
    executor = Executor(backend, max_shots=3399)
    handle = executor.compile_program(PROGRAM)
    with pytest.raises(BudgetError, match=r"3,400 shots.*max_shots=3,399.*shots=9 would fit"):
        executor.compute_expectations([(handle, PauliPub(Z, np.zeros((340, 1))))], 10)
    assert backend.jobs == []


def test_resumed_run_restores_its_seed_and_decisions_and_repeats_no_job(tmp_path, caplog):
    interrupt_job_chain(tmp_path, max_shots=40)
    backend = EchoBackend()
    with counting() as counter:
        angles, seed, usage = run_job_chain(backend, tmp_path, max_shots=500)
    assert (backend.jobs, usage.shots) == ([2], 40)
    assert "Resuming an unfinished run" in caplog.text
    uninterrupted = run_job_chain(EchoBackend(), None, seed=seed, max_shots=40)
    assert np.array_equal(angles, uninterrupted[0])
    assert usage == uninterrupted[2] == counter.usage


def test_diverging_rerun_counts_the_usage_of_the_earlier_run(tmp_path):
    interrupt_job_chain(tmp_path)
    assert run_job_chain(EchoBackend(), tmp_path, start=1.0)[2].jobs == 3 + 4


def test_lower_cap_applies_to_a_resumed_run(tmp_path):
    interrupt_job_chain(tmp_path)
    backend = EchoBackend()
    with pytest.raises(BudgetError, match="work done is kept"):
        run_job_chain(backend, tmp_path, max_shots=79)
    assert backend.jobs == []


def test_finished_run_is_repeated_unless_reuse_is_enabled(tmp_path, caplog):
    backend = EchoBackend()
    first, second = (run_job_chain(backend, tmp_path, seed=0) for _ in range(2))
    assert (len(backend.jobs), len(stored_jobs(tmp_path))) == (8, 8)
    angles, _, usage = run_job_chain(backend, tmp_path, seed=0, reuse=True, max_shots=80)
    assert (len(backend.jobs), usage) == (8, Usage())
    assert np.array_equal(angles, first[0]) and np.array_equal(angles, second[0])
    assert "Pass reuse=False" in caplog.text
    run_job_chain(backend, tmp_path, seed=1, reuse=True)
    assert len(backend.jobs) == 12


def test_finished_job_is_reused_for_24_hours(tmp_path, monkeypatch):
    backend, start = EchoBackend(), store.now()
    for hours, job_count in (0, 4), (23, 4), (25, 8):
        later = start + timedelta(hours=hours)
        monkeypatch.setattr(resuming, "now", lambda later=later: later)
        run_job_chain(backend, tmp_path, seed=0, reuse=True)
        assert len(backend.jobs) == job_count


def test_stored_jobs_are_matched_by_circuits_and_backend(tmp_path):
    interrupt_job_chain(tmp_path, seed=0)
    other = EchoBackend()
    run_job_chain(other, tmp_path, seed=0, start=1e-4)
    other.name = "another"
    run_job_chain(other, tmp_path, seed=0)
    assert len(other.jobs) == 8
    rerun = EchoBackend()
    run_job_chain(rerun, tmp_path, identity="other parameters", seed=0, start=1e-8)
    assert len(rerun.jobs) == 1


def test_reuse_requires_the_same_seed_and_the_store_is_private(tmp_path):
    backend = EchoBackend(noise=0.0)
    for seed in 0, 1, None, 1:
        run_job_chain(backend, tmp_path / "store", seed=seed, reuse=True)
    assert len(backend.jobs) == 12
    assert os.name != "posix" or (tmp_path / "store").stat().st_mode & 0o077 == 0


def test_store_distinguishes_circuits_by_gate_matrix(tmp_path):
    backend = EchoBackend()
    for matrix in np.eye(2), np.eye(2)[::-1], np.eye(2):
        executor = Executor(backend, checkpoint=tmp_path)
        with executor.open_run("a fit", 0, reuse=True):
            program = Program(1, (*PROGRAM.gates, Gate("u", (0,), matrix=matrix)), 1)
            handle = executor.compile_program(program)
            executor.compute_expectations([(handle, PauliPub(Z, np.ones((1, 1))))], 10)
    assert len(backend.jobs) == 2


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        lambda content: b"[]",
        lambda content: bytes(len(content)),
    ],
)
def test_corrupt_file_does_not_invalidate_other_files(tmp_path, corrupt):
    expected = run_job_chain(EchoBackend(), None, seed=5)[0]
    for index, pattern in enumerate(
        ["calls/*", "jobs/*.json", "*/*.requests.npz", "*/*.answers.npz"]
    ):
        store_directory = tmp_path / str(index)
        interrupt_job_chain(store_directory, seed=5)
        path = next(store_directory.glob(pattern))
        path.write_bytes(corrupt(path.read_bytes()))
        backend = EchoBackend()
        assert np.array_equal(run_job_chain(backend, store_directory, seed=5)[0], expected)
        assert len(backend.jobs) == (2 if "answers" in pattern else 1)


def test_newer_format_is_rejected_and_not_modified(tmp_path):
    interrupt_job_chain(tmp_path)
    path = next(tmp_path.glob("jobs/*.json"))
    path.write_text(json.dumps({"format": 3}))
    with pytest.raises(LearnobsError, match="format 3"):
        run_job_chain(EchoBackend(), tmp_path)
    assert json.loads(path.read_text()) == {"format": 3}


@pytest.mark.parametrize("fixture", ["journal-format-1", "store-format-2"])
def test_unfinished_run_of_each_format_resumes(tmp_path, fixture):
    shutil.copytree(FIXTURES / fixture, tmp_path / "old")
    backend = EchoBackend()
    angles, seed, usage = run_job_chain(backend, tmp_path / "old", reuse=True)
    assert (backend.jobs, usage.jobs) == ([2], 4)
    assert np.array_equal(angles, run_job_chain(EchoBackend(), None, seed=seed)[0])
    assert [job.state for job in stored_jobs(tmp_path / "old")] == ["finished"] * 4


def test_interrupted_one_run_block_replays_its_results_once_in_order(tmp_path):
    def run_script(backend, results):
        with one_run():
            results += (run_job_chain(backend, tmp_path)[0].tobytes() for _ in range(3))

    first, second, backend = [], [], EchoBackend()
    with pytest.raises(ConnectionError):
        run_script(EchoBackend(failing_job_index=9), first)
    run_script(backend, second)
    assert (len(backend.jobs), second[:2], len(set(second))) == (3, first, 3)
    run_script(backend, [])
    assert len(backend.jobs) == 15


@pytest.mark.parametrize("checkpoint", [True, 3, "", __file__])
def test_checkpoint_must_be_a_directory(checkpoint):
    with pytest.raises(ValueError, match="checkpoint must be"):
        Executor(EchoBackend(), checkpoint=checkpoint)


@pytest.mark.parametrize("backend", ["statevector", "aer_shots"])
def test_one_job_measures_many_programs_into_their_rows(backend):
    executor = create_executor(backend)
    flip = Gate("u", (0,), matrix=np.array([[0, 1], [1, 0]], complex))
    plain = executor.compile_program(PROGRAM)
    flipped = executor.compile_program(Program(1, (flip, *PROGRAM.gates), 1))
    angles = np.array([[0.0], [np.pi]])
    pubs = [
        (plain, PauliPub(Z, angles, np.array([2, 0]))),
        (flipped, PauliPub(Z, angles[:1], np.array([1]))),
    ]
    data = executor.measure(pubs, 70)
    assert data.expectations(["Z"]).ravel().tolist() == [-1, -1, 1]
    assert data.usage == executor.budget.usage == Usage(1, 3, 210, 3)


@pytest.mark.parametrize("solver", ["gradient", "alternating", "observable"])
def test_sampled_fit_resumes_exactly_and_only_with_the_same_circuits(tmp_path, caplog, solver):
    X, y = np.random.default_rng(0).normal(size=(12, 2)), np.arange(12) % 2
    parameters = {
        "solver": solver,
        "max_epochs": 3,
        "shots": 16,
        "random_state": 1,
        "num_qubits": 2,
    }

    def fit_model(X=X, **overrides):
        return QNNClassifier("layered", **parameters | {"checkpoint": tmp_path} | overrides).fit(
            X, y
        )

    with pytest.raises(ZeroDivisionError):
        fit_model(callback=lambda _: 1 / 0)
    for overrides in {"X": X**3}, {"shots": 170}, {"random_state": 2}, {"backend": "aer_shots"}:
        fit_model(**overrides)
    assert "Resuming" not in caplog.text
    resumed, uninterrupted = fit_model(), fit_model(checkpoint=None)
    assert "Resuming" in caplog.text
    assert np.array_equal(resumed.weights_, uninterrupted.weights_)
    assert np.array_equal(resumed.observable_, uninterrupted.observable_)
    assert resumed.history_ == uninterrupted.history_
