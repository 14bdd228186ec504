"""The client's CPU time for one unmitigated IBM job, with the real client on the stand-in.

    python -m benchmarks.ibm_client [--baseline PATH_TO_A_CHECKOUT]

Each job is tiled on ibm_fez. The time covers submission, polling, the job store and decoding, and
is the lowest of three jobs after a warm-up job. It leaves out the stand-in's own work.
"""

import argparse
import json
from functools import partial

import numpy as np

from benchmarks.standin_process import start_standin
from benchmarks.timing import (
    compare_checkouts,
    format_time,
    measure_cpu_seconds,
    print_header,
    print_row,
    run_worker,
)

SHOTS = 256
SMALL_ROW_COUNT = 100


def time_jobs(scales):
    """Return CPU seconds by the title of each case."""
    from qiskit_learnobs import QNN, Observables, layered_circuit

    models = {
        "paper's model, 4 qubits": (layered_circuit(4), Observables.local(4, 2)),
        "255 Z strings, 8 qubits": (layered_circuit(8, 0), Observables.diagonal(8, 1)),
    }
    rng, seconds = np.random.default_rng(0), {}
    for title, model in models.items():
        with QNN(*model, backend="ibm", shots=SHOTS, max_qpu_seconds=10_000) as qnn:
            weights = rng.normal(size=qnn.num_weights)
            qnn.expectations(rng.normal(size=(1, qnn.num_inputs)), weights)
            for scale in scales:
                batches = rng.normal(size=(3, SMALL_ROW_COUNT * scale, qnn.num_inputs))
                seconds[f"{title}, {SMALL_ROW_COUNT * scale:,} rows"] = min(
                    measure_cpu_seconds(partial(qnn.expectations, X, weights), min_seconds=0)
                    for X in batches
                )
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baseline", metavar="PATH_TO_A_CHECKOUT")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="row multipliers")
    parser.add_argument("--repeats", type=int, default=2, help="processes for each checkout")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    command = ["-m", "benchmarks.ibm_client", "--worker", "--scales", *map(str, options.scales)]
    if options.worker:
        with start_standin():
            print(json.dumps(time_jobs(options.scales)))
    elif options.baseline:
        compare_checkouts(command, options.baseline, command, options.repeats)
    else:
        print_header("case", "CPU time")
        for title, seconds in run_worker(command).items():
            print_row(title, format_time(seconds))


if __name__ == "__main__":
    main()
