"""The source files that run in a one-job IBM fit on the stand-in, and its deepest stack.

    python -m benchmarks.call_depth [--baseline PATH_TO_A_CHECKOUT] [--verbose]

Only frames of qiskit_learnobs count, in any thread. Code that runs during an import does not.
"""

import argparse
import json
import sys
import threading
import traceback
from pathlib import Path

from benchmarks.standin_process import start_standin
from benchmarks.timing import ROOT, print_header, print_row, run_worker


def trace_fit():
    """Return the files whose functions run in a default fit, and the deepest stack."""
    from sklearn.datasets import make_moons

    import qiskit_learnobs

    package_directory = f"{Path(qiskit_learnobs.__file__).parent}/"
    files, deepest_stack = set(), []

    def record_call(frame, event, _):
        if event != "call" or not frame.f_code.co_filename.startswith(package_directory):
            return
        codes = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
        if any("importlib._bootstrap" in code.co_filename for code in codes):
            return
        stack = [
            f"{code.co_filename.removeprefix(package_directory)}: {code.co_qualname}"
            for code in reversed(codes)
            if code.co_filename.startswith(package_directory)
        ]
        files.add(frame.f_code.co_filename.removeprefix(package_directory))
        if len(stack) > len(deepest_stack):
            deepest_stack[:] = stack

    X, y = make_moons(100, noise=0.2, random_state=0)
    model = qiskit_learnobs.QNNClassifier(backend="ibm", random_state=0)
    threading.setprofile(record_call)
    sys.setprofile(record_call)
    try:
        model.fit(X, y)
    finally:
        threading.setprofile_all_threads(None)
    if model.usage_.jobs != 1:
        raise RuntimeError(f"Expected a fit of 1 job, got {model.usage_.jobs}.")
    return {"files": sorted(files), "stack": deepest_stack}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baseline", metavar="PATH_TO_A_CHECKOUT")
    parser.add_argument("--verbose", action="store_true", help="list the files and the frames")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        with start_standin():
            print(json.dumps(trace_fit()))
        return
    checkouts = {"this checkout": ROOT, "baseline": options.baseline}
    command = ["-m", "benchmarks.call_depth", "--worker"]
    traces = {name: run_worker(command, path) for name, path in checkouts.items() if path}
    print_header("tree", "source files", "deepest stack")
    for name, trace in traces.items():
        print_row(name, len(trace["files"]), len(trace["stack"]))
    if options.verbose:
        print(json.dumps(traces, indent=2))


if __name__ == "__main__":
    main()
