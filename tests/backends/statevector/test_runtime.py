import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from joblib import Parallel, delayed

import qiskit_learnobs
from qiskit_learnobs.backends.base import PauliPub
from qiskit_learnobs.backends.statevector import kernel_program, kernels, runtime
from tests.backends.statevector.reference import (
    build_brickwork,
    compile_program,
    generate_paulis,
    run_pubs,
)

SCRIPT = """
from qiskit_learnobs import QNN, Observables, layered_circuit
import qiskit_learnobs
print(qiskit_learnobs.__file__)
print(QNN(layered_circuit(1, 0), Observables.fixed_z(1, 1)).forward([[0.5]]).item())
"""


def run_workload(num_qubits=9, compiled=None):
    """Compute values, samples and gradients on enough rows to use multiple threads."""
    rng, program = np.random.default_rng(0), build_brickwork(num_qubits, 2)
    compiled = compiled or compile_program(program)
    paulis = generate_paulis(rng, num_qubits, 20, same_basis=True)
    pub = PauliPub(paulis, rng.normal(size=(301 if num_qubits < 10 else 7, program.num_slots)))
    exact, sampled = (run_pubs(compiled, [pub], shots, 0)[0] for shots in (None, 100))
    gradient = compiled.compute_adjoint_gradient(pub, sampled, np.ones(program.num_slots, bool))
    return np.hstack([exact, sampled, gradient])


@pytest.mark.parametrize("num_qubits", [9, 16])
def test_results_are_independent_of_thread_count(monkeypatch, num_qubits):
    expected = run_workload(num_qubits)
    monkeypatch.setattr(runtime, "MIN_PARALLEL_WORK", 1)
    for num_threads in (1, 2, 5):
        monkeypatch.setattr(runtime, "NUM_THREADS", num_threads)
        assert np.array_equal(run_workload(num_qubits), expected)


def test_compiled_program_is_thread_safe():
    compiled, expected = compile_program(build_brickwork(9, 2)), run_workload()
    tasks = (delayed(run_workload)(9, compiled) for _ in range(8))
    for actual in Parallel(4, backend="threading")(tasks):
        assert np.array_equal(actual, expected)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_fork_after_thread_pool_start(monkeypatch):
    monkeypatch.setattr(runtime, "NUM_THREADS", 2)
    expected = run_workload()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(run_workload).get(60), expected)


def test_compiled_program_is_picklable():
    compiled = compile_program(build_brickwork(9, 2))
    expected = run_workload(9, compiled)
    assert np.array_equal(run_workload(9, pickle.loads(pickle.dumps(compiled))), expected)


def test_block_exception_propagates_to_caller(monkeypatch):
    def process_rows(start, stop):
        if start <= 50 < stop:
            raise MemoryError

    monkeypatch.setattr(runtime, "NUM_THREADS", 3)
    with pytest.raises(MemoryError):
        runtime.dispatch_rows(process_rows, (), 100, runtime.MAX_BLOCK_WORK)


def test_keyboard_interrupt_cancels_other_threads_mid_row(monkeypatch):
    started, finished, iterations = threading.Event(), threading.Event(), []

    def process_rows(start, stop):
        if threading.current_thread() is threading.main_thread():
            assert started.wait(30)
            raise KeyboardInterrupt
        try:
            while len(iterations) < 3000:
                started.set()
                iterations.append(finished.wait(0.01))
                yield
        finally:
            finished.set()

    monkeypatch.setattr(runtime, "NUM_THREADS", 2)
    with pytest.raises(KeyboardInterrupt):
        runtime.dispatch_rows(process_rows, (), 2, runtime.MAX_BLOCK_WORK, step=1)
    assert finished.wait(60)
    assert len(iterations) < 3000


def test_call_work_limits_tiles_per_kernel_call(monkeypatch):
    expected, simulate_tiles, tile_counts = run_workload(16), kernels.simulate_tiles, []

    def record_tile_count(ops, z_masks, offsets, origins, *arguments):
        tile_counts.append(len(origins))
        simulate_tiles(ops, z_masks, offsets, origins, *arguments)

    monkeypatch.setattr(kernel_program, "MAX_CALL_WORK", 1)
    monkeypatch.setattr(kernels, "simulate_tiles", record_tile_count)
    np.testing.assert_allclose(run_workload(16), expected, atol=1e-12)
    assert set(tile_counts) == {8}


def test_any_memory_layout_is_accepted_and_wrong_shape_raises():
    rng, slot_mask = np.random.default_rng(0), np.ones(3, bool)
    compiled = compile_program(build_brickwork(3, 0))
    paulis, angles = generate_paulis(rng, 3, 9), rng.normal(size=(5, 3))
    cotangent = rng.normal(size=(5, 9))
    expected = compiled.compute_adjoint_gradient(PauliPub(paulis, angles), cotangent, slot_mask)
    cotangent.flags.writeable = False
    actual = compiled.compute_adjoint_gradient(
        PauliPub(paulis, np.asfortranarray(angles)), cotangent, slot_mask
    )
    assert np.array_equal(actual, expected)
    with pytest.raises(ValueError, match=r"cotangent must have shape \(5, 9\)"):
        compiled.compute_adjoint_gradient(PauliPub(paulis, angles), cotangent[:4], slot_mask)
    with pytest.raises(ValueError, match=r"angles must have shape \(5, 3\)"):
        run_pubs(compiled, [PauliPub(paulis, angles[:, :2])], None, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="requires XDG_CACHE_HOME")
def test_read_only_install_compiles_once_and_logs_notice(tmp_path):
    package = tmp_path / "qiskit_learnobs"
    source = Path(qiskit_learnobs.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(Path(__file__).parents[3] / "backends.yaml", package)
    # Root ignores permissions, so block the cache directory with a regular file.
    blocking_file = package / "backends" / "statevector" / "__pycache__"
    blocking_file.touch()

    def count_compilations(cache_directory):
        env = {**os.environ, "PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(cache_directory)}
        env.pop("NUMBA_CACHE_DIR", None)
        process = subprocess.run(
            [sys.executable, "-c", SCRIPT], env=env, cwd=tmp_path, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        origin, value = process.stdout.splitlines()
        assert Path(origin).parent == package
        assert float(value) == pytest.approx(-np.sin(0.5))
        return process.stderr.count("Compiling")

    assert [count_compilations(tmp_path / "cache") for _ in range(2)] == [1, 0]
    assert count_compilations(blocking_file) == 1
