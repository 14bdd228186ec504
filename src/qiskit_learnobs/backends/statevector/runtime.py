"""Compilation, caching and multithreaded execution of kernels."""

import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.resources import files
from threading import Event
from typing import Any

import numba
import numpy as np
from numba.core import event

from qiskit_learnobs.arrays import Array
from qiskit_learnobs.backends.statevector.simd import NUM_LANES
from qiskit_learnobs.progress import notify

# Work is measured in SIMD vector operations, of about 0.5 ns each.
MIN_PARALLEL_WORK = 2**19  # below this, waking a thread costs more than it saves
MAX_BLOCK_WORK = 2**24  # between two cancellation points, if the rows can be split that finely
MAX_CALL_WORK = 2**28  # a row that exceeds this is split into several kernel calls
MAX_PARALLEL_BYTES = 2**30  # the thread count is reduced until all threads' states fit in this
NUM_THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]

_SIMD_CHECKSUM = zlib.crc32(files(__package__).joinpath("simd.py").read_bytes())


def kernel(function: Callable[..., Any]) -> Any:
    """Compile ``function`` on first use, to run without the GIL, and cache it on disk."""
    # numba invalidates its cache only when the kernel's source file changes. It names the cache
    # after __qualname__, so this suffix also invalidates it when simd.py changes.
    function.__qualname__ += f"_{_SIMD_CHECKSUM:x}"
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # neither the package directory nor the user's cache directory is writable
        return numba.njit(function, nogil=True, error_model="numpy")


@kernel
def allocate_vectors(count: int) -> Array:
    """Allocate an uninitialized (count, NUM_LANES) array with rows aligned to cache lines."""
    buffer = np.empty((count + 1) * NUM_LANES)
    start = -(np.int64(buffer.ctypes.data) // 8) % NUM_LANES
    return buffer[start : start + count * NUM_LANES].reshape(count, NUM_LANES)


def dispatch_rows(
    function: Callable[..., Iterator[None] | None],
    arguments: tuple[Any, ...],
    num_rows: int,
    step_work: int,
    step: int = NUM_LANES,
    bytes_per_call: int = 0,
) -> None:
    """Call ``function(*arguments, start, stop)`` on blocks of rows, in threads if that is faster.

    Args:
        function: A long-running function should be a generator that yields at cancellation points.
        arguments: Leading arguments of every call.
        num_rows: The blocks partition ``range(num_rows)``.
        step_work: Vector operations per ``step`` rows.
        step: Every ``start`` is a multiple of this.
        bytes_per_call: Memory that one call holds.
    """
    num_steps = -(-num_rows // step)
    if num_steps * step_work < MIN_PARALLEL_WORK:
        for _ in function(*arguments, 0, num_rows) or ():
            pass
        return
    num_threads = max(1, min(NUM_THREADS, num_steps, MAX_PARALLEL_BYTES // (bytes_per_call + 1)))
    block_size = step * max(1, min(-(-num_steps // (2 * num_threads)), MAX_BLOCK_WORK // step_work))
    starts, cancelled = iter(range(0, num_rows, block_size)), Event()

    def process_blocks() -> None:
        for start in starts:
            for _ in function(*arguments, start, min(start + block_size, num_rows)) or [None]:
                if cancelled.is_set():
                    return

    futures = []
    try:
        with suppress(RuntimeError):  # the pool rejects tasks after the main thread has exited
            for _ in range(num_threads - 1):
                futures.append(_get_thread_pool(os.getpid()).submit(process_blocks))
        process_blocks()
        for future in futures:
            if not future.cancel():  # under load, do not wait for a task that never started
                future.result()
    finally:
        cancelled.set()  # stops the other threads after an exception or Ctrl-C


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return one pool per ``process_id``, because a forked process inherits no threads."""
    return ThreadPoolExecutor(NUM_THREADS, "learnobs")


class _CompilationListener(event.Listener):
    def on_start(self, compile_event: Any) -> None:
        if compile_event.data["dispatcher"].py_func.__module__.startswith(__package__):
            _notify_compilation()

    def on_end(self, compile_event: Any) -> None:
        pass


@cache
def _notify_compilation() -> None:
    notify("Compiling the simulator's kernels. This takes a few seconds, on first use only.")


event.register("numba:compile", _CompilationListener())
