"""Time new processes that import the package and fit moons, first with no compiled kernels."""

import os
import resource
import subprocess
import sys
from tempfile import TemporaryDirectory
from time import perf_counter

FIT = """
from sklearn.datasets import make_moons
from qiskit_learnobs import QNNClassifier
QNNClassifier({}).fit(*make_moons(200, noise=0.2, random_state=0))
"""


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    print("| seconds (of processor time) | first ever | afterwards |\n|---|---|---|")
    for arguments in ["", "shots=256", 'circuit="layered", observable="local", solver="gradient"']:
        cells = []
        with TemporaryDirectory() as cache:
            for _ in range(2):
                start, used = perf_counter(), processor_seconds()
                command = [sys.executable, "-c", FIT.format(arguments)]
                subprocess.run(command, env={**os.environ, "NUMBA_CACHE_DIR": cache}, check=True)
                cells.append(f"{perf_counter() - start:.1f} ({processor_seconds() - used:.1f})")
        print(f"| `QNNClassifier({arguments})` |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
