"""Progress bars and notices, always on standard error."""

import logging
import multiprocessing
import sys
import threading
from typing import Any

from tqdm import tqdm


class _Bar(tqdm):
    _lock = threading.RLock()  # tqdm's own is a semaphore, which a killed worker leaks


def progress_bar(description: str, total: float | None = None, **options: Any) -> tqdm:
    """A bar that shows in a terminal or a notebook after half a second, and never in a pipe."""
    watched = sys.stderr is not None and (
        sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    )
    # A worker's bars would overwrite its parent's.
    watched = watched and multiprocessing.current_process().name == "MainProcess"
    settings = {"delay": 0.5, "leave": False, **options}
    return _Bar(desc=description, total=total, disable=not watched, **settings)


def notify(message: str) -> None:
    """Tell the user one line, through the ``qiskit_learnobs`` logger."""
    logging.getLogger("qiskit_learnobs").warning(message)
