"""Calls of Aer that Ctrl-C can interrupt, although Aer does not release the interpreter."""

from collections.abc import Callable
from typing import Any

from joblib import Parallel, delayed, parallel_config
from qiskit import QuantumCircuit
from qiskit_aer import AerSimulator
from threadpoolctl import threadpool_info

from qiskit_learnobs.errors import LearnobsError

MAX_CALL_SECONDS = 0.5  # by our estimate; rows are divided into calls of this length


def count_rows_per_call(row_seconds: float, call_seconds: float = 0.0) -> int:
    """Return how many rows fit in a call of ``call_seconds``, or of the usual length."""
    return max(1, int(max(call_seconds, MAX_CALL_SECONDS) / row_seconds))


def call_interruptibly[T](row_seconds: float, function: Callable[..., T], *args: Any) -> T:
    """Call ``function``, in a worker process that Ctrl-C ends if even one row takes long."""
    if row_seconds <= 4 * MAX_CALL_SECONDS:
        return function(*args)
    thread_count = max(pool["num_threads"] for pool in threadpool_info())
    with parallel_config("loky", n_jobs=2, inner_max_num_threads=thread_count):
        return Parallel()([delayed(function)(*args)])[0]


def run_circuits(
    simulator: AerSimulator,
    circuits: list[QuantumCircuit],
    binds: list[dict[Any, Any]],
    options: dict[str, Any],
) -> list[Any]:
    """Return Aer's data for each circuit and each row of its ``binds``."""
    result = simulator.run(circuits, parameter_binds=binds, **options).result()
    if not result.success:
        raise LearnobsError(f"Aer could not run the circuit: {result.status}")
    return [experiment.data for experiment in result.results]
