"""Time a training step here and in the peers, check that they agree, and print a table.

Each peer runs in the Python that is named for it; docs/simulator.md says how to install them.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from workloads import MAX_GB, TOO_LARGE_FOR_PEERS, WORKLOADS

PEERS = ["pl-backprop", "pl-lightning", "pl-jax", "tc-jax"]


def measure(python, library, workload, timeout):
    """What step.py reports, or a few words on why it did not."""
    command = [python, Path(__file__).with_name("step.py"), library, workload]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return f"not done in {timeout:g} s"
    if done.returncode and re.search("out of memory|allocate|bad_alloc", done.stderr, re.I):
        return f"over {MAX_GB} GB"
    if done.returncode:
        print(f"{library} on {workload}: {done.stderr[-1000:]}", file=sys.stderr)
        return f"failed ({done.returncode})"
    return json.loads(done.stdout.splitlines()[-1])


def compare(workload, pythons, timeout):
    """The cells of one row of the table."""
    ours = measure(sys.executable, "learnobs", workload, None)
    if isinstance(ours, str):
        sys.exit(1)
    peers = {
        peer: measure(python, peer, workload, timeout) if workload in WORKLOADS else "not run"
        for peer, python in pythons.items()
    }
    finished = {peer: result for peer, result in peers.items() if isinstance(result, dict)}
    for peer, result in finished.items():
        np.testing.assert_allclose(
            result["results"], ours["results"], rtol=0, atol=1e-9, err_msg=f"{peer} on {workload}"
        )
    fastest = min((result["seconds"] for result in finished.values()), default=None)
    return [
        workload,
        *(r if isinstance(r, str) else milliseconds(r["seconds"]) for r in [ours, *peers.values()]),
        f"{fastest / ours['seconds']:.1f}" if fastest else "",
        f"{ours['peak_mb']:.0f}",
    ]


def milliseconds(seconds):
    return f"{float(f'{seconds * 1e3:.3g}'):,g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*WORKLOADS, *TOO_LARGE_FOR_PEERS]
    parser.add_argument("--workloads", nargs="+", choices=known, default=known)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--pennylane", metavar="PYTHON")
    parser.add_argument("--tensorcircuit", metavar="PYTHON")
    parser.add_argument("--timeout", type=float, default=120, help="seconds, compilation included")
    options = parser.parse_args()
    pythons = {
        peer: python
        for peer in options.peers
        if (python := options.pennylane if peer.startswith("pl") else options.tensorcircuit)
    }
    header = ["ms a step", "learnobs", *pythons, "fastest peer / learnobs", "our peak MB"]
    print("|", " | ".join(header), "|\n|" + "---|" * len(header))
    for workload in options.workloads:
        print("|", " | ".join(compare(workload, pythons, options.timeout)), "|", flush=True)


if __name__ == "__main__":
    main()
