"""Time and peak memory of each command, in a new process, from small tables to large ones.

    python benchmarks/command_line.py [CASE ...]

Each table has numeric columns, an identifier and a text column, with 1% of one column missing.
"""

import os
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

from qiskit_learnobs.limits import MAX_MODEL_BYTES, MAX_TABLE_BYTES

CASES = {  # rows, numeric columns, classes
    "small": (1_000, 20, 2),
    "rows": (10_000, 20, 2),
    "large": (100_000, 20, 2),
    "columns": (1_000, 500, 2),
    "classes": (5_000, 20, 50),
}
COMMANDS = {
    "fit": "fit table.csv --out model.json",
    "predict": "predict model.json table.csv",
    "refit": "refit model.json table.csv --shots 256",
    "cost": "cost table.csv --shots 256",
}
MEMORY_CAP = 2 * 10**9


def measure(command, folder, refused=False):
    """Wall-clock seconds, CPU seconds and peak memory, as text."""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))

    start = perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "qiskit_learnobs", *command.split()],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=cap if refused else None,
    )
    with process:
        message = process.stderr.read().decode()
        _, status, used = os.wait4(process.pid, 0)
        process.returncode = status
    seconds, cpu = perf_counter() - start, used.ru_utime + used.ru_stime
    if bool(status) != refused or (refused and "limit" not in message):
        raise RuntimeError(f"{command}: {message}")
    return f"{seconds:6.2f} s {cpu:6.2f} s CPU {used.ru_maxrss / 1000:6.0f} MB"


def write_table(path, rows, columns, classes):
    # In a process of its own, since a command's peak memory starts from its parent's.
    import numpy as np
    import pandas as pd
    from sklearn.datasets import make_classification

    X, y = make_classification(rows, columns, n_informative=10, n_classes=classes, random_state=0)
    rng = np.random.default_rng(0)
    X[rng.random(rows) < 0.01, 0] = np.nan
    frame = pd.DataFrame(X.round(5)).add_prefix("x")
    frame.insert(0, "id", [f"row-{i}" for i in range(rows)])
    frame = frame.assign(site=rng.choice(["north", "south"], rows), label=[f"c{k}" for k in y])
    frame.to_csv(path, index=False)


def refusals(folder):
    for name, size in (("huge.csv", MAX_TABLE_BYTES), ("huge.json", MAX_MODEL_BYTES)):
        with (folder / name).open("wb") as file:
            file.truncate(size + 1)
    for name, piece in (("long.csv", b"1,2\n"), ("wide.csv", b"1,"), ("deep.json", b"[")):
        with (folder / name).open("wb") as file:
            for _ in range(60):
                file.write(piece * 10**6)
    commands = [f"fit {name}.csv" for name in ("huge", "long", "wide")]
    for command in commands + [f"predict {name}.json long.csv" for name in ("huge", "deep")]:
        print(f"refuse {command:30}{measure(command, folder, refused=True)}", flush=True)


def main(names):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"{'--help':37}{measure('--help', folder)}")
        for case in names:
            if case == "refusals":
                refusals(folder)
                continue
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_table, folder / "table.csv", *CASES[case]).result()
            for label, command in COMMANDS.items():
                print(f"{CASES[case]!s:28}{label:9}{measure(command, folder)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["refusals", *CASES])
