"""Cuts this process and its children off from the network and from any real IBM account."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.standin import guard

_CLEARED = (
    "QISKIT_IBM_",
    "IAM_URL",
    "GLOBAL_SEARCH_",
    "GLOBAL_CATALOG_",
    "LEARNOBS_BACKENDS",
    "LEARNOBS_STORE",
)


def isolate():
    """Call this before the IBM client is imported, which is when it reads ``HOME``."""
    if "qiskit_ibm_runtime" in sys.modules:
        raise RuntimeError("The IBM client was imported before the tests were isolated.")
    guard.install()
    home = Path(tempfile.mkdtemp(prefix="learnobs-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    for name in list(os.environ):
        if name.startswith(_CLEARED) or name.lower().endswith("_proxy"):
            del os.environ[name]
    (home / "credentials.env").touch()  # the SDK lets such a file outrank the environment
    (home / "refused.log").touch()
    search_path = [str(Path(__file__).parent / "site"), os.environ.get("PYTHONPATH")]
    os.environ.setdefault("MPLCONFIGDIR", str(Path.home() / ".cache" / "matplotlib"))
    os.environ.update(
        {
            "HOME": str(home),
            "USERPROFILE": str(home),
            "XDG_CACHE_HOME": str(home / "cache"),
            "XDG_DATA_HOME": str(home / "data"),
            "IBM_CREDENTIALS_FILE": str(home / "credentials.env"),
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            guard.LOG_VARIABLE: str(home / "refused.log"),
        }
    )


def take_refusals():
    """What the guard refused since the last call, here or in a subprocess."""
    log = Path(os.environ[guard.LOG_VARIABLE])
    refused = log.read_text().splitlines()
    if refused:
        log.write_text("")
    return refused
