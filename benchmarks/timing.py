"""Side-by-side timing of functions, and of two checkouts in interleaved subprocesses."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SINGLE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS"), "1"
)


def measure_cpu_seconds(function, min_seconds=0.2):
    """Return the lowest CPU time of a call, from calls that take ``min_seconds`` together."""
    times = []
    while not times or sum(times) < min_seconds:
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def compare_functions(functions, repeats):
    """Return the lowest CPU time of each function, from ``repeats`` interleaved rounds."""
    rounds = [[measure_cpu_seconds(function) for function in functions] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


def run_worker(arguments, checkout=ROOT, python=sys.executable):
    """Run ``python *arguments`` on one thread, and return the JSON that it prints.

    The worker imports qiskit_learnobs from ``checkout``. Entries of PYTHONPATH are kept after it.
    """
    source_directory = Path(checkout).resolve() / "src"
    if not (source_directory / "qiskit_learnobs").is_dir():
        raise SystemExit(f"{checkout} is not a checkout: it has no src/qiskit_learnobs.")
    search_path = filter(None, [str(source_directory), str(ROOT), os.environ.get("PYTHONPATH")])
    environment = os.environ | SINGLE_THREAD | {"PYTHONPATH": os.pathsep.join(search_path)}
    # The working directory's backends.yaml is read, so it must be that of the same checkout.
    output = subprocess.check_output([python, "-P", *arguments], env=environment, cwd=checkout)
    return json.loads(output)


def compare_checkouts(arguments, baseline, baseline_arguments, repeats):
    """Print a table of this checkout against ``baseline``, whose workers run alternately.

    Each worker prints a JSON object of CPU seconds by the title of a case.
    """
    rounds = [
        (run_worker(arguments), run_worker(baseline_arguments, baseline)) for _ in range(repeats)
    ]
    print_header("case", "this checkout", "baseline", "time / baseline's")
    for title in rounds[0][0]:
        current, previous = (
            min(each[title] for each in side) for side in zip(*rounds, strict=True)
        )
        print_row(title, format_time(current), format_time(previous), f"{current / previous:.2f}")


def format_time(seconds):
    """Return ``seconds`` in milliseconds, with at least three significant digits from 0.1 ms."""
    decimals = sum(seconds < limit for limit in (0.1, 0.01, 0.001))
    return f"{seconds * 1e3:,.{decimals}f} ms"


def print_header(*titles):
    """Print the first two lines of a Markdown table."""
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells):
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
