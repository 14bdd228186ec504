"""On the PYTHONPATH of tests' subprocesses, where it installs the socket guard at start-up."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

# Under its usual name, so that a pytest worker, which imports it again, has one guard.
_spec = spec_from_file_location("tests.standin.guard", Path(__file__).parents[1] / "guard.py")
sys.modules[_spec.name] = _guard = module_from_spec(_spec)
_spec.loader.exec_module(_guard)
_guard.install()
