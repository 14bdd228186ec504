"""Seconds for each call of the estimators, at a usual size and at ten times one dimension.

usage: python -m benchmarks.scaling [BACKEND ...]    ("sampled" is statevector with 1,024 shots)
"""

import sys
import tempfile
import time
from itertools import islice, product
from pathlib import Path

import psutil
from sklearn.datasets import make_classification

from qiskit_learnobs import Observables, QNNClassifier, load

USUAL = {"rows": 300, "features": 8, "classes": 2, "paulis": None}
SIZES = {
    "usual": {},
    "rows × 10": {"rows": 3000},
    "features × 10": {"features": 80},
    "classes × 10": {"classes": 20},
    "60 Paulis": {"paulis": 60},
    "600 Paulis": {"paulis": 600},
}
BACKENDS = ["statevector", "sampled", "aer_statevector", "aer_shots", "statevector_noisy"]


def timings(backend, rows, features, classes, paulis):
    X, y = make_classification(
        rows, features, n_informative=6, n_classes=classes, n_clusters_per_class=1, random_state=7
    )
    model = QNNClassifier(backend=backend, random_state=0)
    if backend == "sampled":
        model.set_params(backend="statevector", shots=1024)
    if paulis:
        labels = map("".join, islice(product("IZ", repeat=10), paulis))
        family = Observables.from_paulis(labels, classes)
        model.set_params(circuit="layered", observable=family, solver="observable")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.json"
        calls = {
            "cost": lambda: model.estimate_cost(X, y),
            "fit": lambda: model.fit(X, y),
            "predict": lambda: model.predict(X),
            "error bars": lambda: model.decision_function(X, return_std=True),
            "refit": lambda: model.refit_observables(X, y),
            "save": lambda: model.save(path),
            "load": lambda: load(path),
        }
        seconds = {}
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name] = time.perf_counter() - start
    return seconds


def memory_over_fits(count=30):
    X, y = make_classification(2000, 20, random_state=7)
    sizes = []
    for _ in range(count):
        QNNClassifier().fit(X, y)
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    return f"MB after the 2nd and the {count}th fit in a row: {sizes[1]:.0f}, {sizes[-1]:.0f}"


if __name__ == "__main__":
    columns = list(timings("statevector", **USUAL))
    print(memory_over_fits(), end="\n\n")
    print("| backend | size |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 2) + "|")
    for backend in sys.argv[1:] or BACKENDS:
        timings(backend, **USUAL | {"rows": 10})  # imports and caches
        for size, change in SIZES.items():
            cells = (f"{value:.3f}" for value in timings(backend, **USUAL | change).values())
            print(f"| {backend} | {size} |", " | ".join(cells), "|", flush=True)
