"""Running calls on this machine's cores or on a Dask cluster, yielding each result as it comes.

A call whose process dies, from lack of memory say, yields `Crash` and stops no other.
"""

import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from joblib import Parallel, delayed

from qiskit_learnobs.errors import LearnobsError, require_extra
from qiskit_learnobs.progress import notify

CONNECT_SECONDS = 10


class Crash(NamedTuple):
    """Stands for the result of a call that never returned."""

    reason: str


def on_cores[Item](
    function: Callable[[Item], Any], items: Iterable[Item], workers: int
) -> Generator[tuple[Item, Any]]:
    """``(item, function(item))`` in order of finishing, from two or more joblib processes."""
    waiting = iter(items)
    while True:
        suspects: dict[int, Item] = {}
        try:
            yield from _until_broken(function, waiting, workers, suspects)
            return
        except BrokenProcessPool:
            pass
        # One death takes the whole pool down. Alone, a call can be blamed for it.
        for suspect in suspects.values():
            try:
                yield from _until_broken(function, iter([suspect]), workers, {})
            except BrokenProcessPool:
                yield suspect, Crash("Its process died, perhaps for lack of memory.")


def _until_broken[Item](
    function: Callable[[Item], Any], items: Iterator[Item], workers: int, sent: dict[int, Item]
) -> Generator[tuple[Item, Any]]:
    def calls() -> Iterator[Any]:
        for number, item in enumerate(items):
            sent[number] = item
            yield delayed(_numbered)(number, function, item)

    pool = Parallel(
        workers,
        backend="loky",
        return_as="generator_unordered",
        batch_size=1,
        initializer=_follow_parent,
        initargs=(os.getpid(),),
    )
    for number, result in pool(calls()):
        yield sent.pop(number), result


def _numbered[Item](number: int, function: Callable[[Item], Any], item: Item) -> tuple[int, Any]:
    return number, function(item)


def _follow_parent(parent: int) -> None:
    """End this worker when its parent is killed, which joblib would leave running for minutes."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def dask_client(address: str) -> Iterator[Any]:
    """A client of the scheduler at ``address``. The cluster itself is left running."""
    distributed = require_extra("distributed", "dask")
    if not isinstance(address, str) or not address.strip():
        raise ValueError(f"scheduler must be an address like tcp://host:8786, got {address!r}.")
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except OSError as error:
        raise LearnobsError(f"No Dask scheduler answers at {address}: {error}") from None
    with client:
        yield client


def on_cluster[Item](
    function: Callable[[Item], Any], items: Iterable[Item], client: Any
) -> Generator[tuple[Item, Any]]:
    """Like `on_cores`, on a Dask cluster, which gives a lost worker's calls to the others."""
    distributed = require_extra("distributed", "dask")
    waiting = iter(items)
    sent: dict[Any, Item] = {}
    finished = distributed.as_completed(loop=client.loop)
    try:
        if not client.nthreads():
            notify("The Dask cluster has no workers yet. Waiting for one.")
        while True:
            # A short queue keeps the data of thousands of tasks out of the scheduler's memory.
            room = 4 * max(1, sum(client.nthreads().values())) - len(sent)
            for item in islice(waiting, max(0, room)):
                future = client.submit(function, item, pure=False)
                sent[future] = item
                finished.add(future)
            if not sent:
                return
            for future in finished.next_batch():
                try:
                    result = future.result()
                except distributed.KilledWorker:
                    result = Crash("Several workers died running it, perhaps for lack of memory.")
                yield sent.pop(future), result
    except (CancelledError, distributed.comm.CommClosedError) as error:
        raise LearnobsError(f"The Dask cluster was lost or cancelled the work: {error}") from None
