"""The default classifier on the synthetic sets of "Better than classical?" (arXiv 2403.07059).

usage: python -m benchmarks.better_than_classical FOLDER

FOLDER holds a FAMILY.npz for each family, with arrays NAME_train and NAME_test whose last column is
the label, and published_best.csv with the paper's best quantum and classical score on each set.
The sets and scores come from github.com/XanaduAI/qml-benchmarks (Bowles, Ahmed and Schuld).
"""

import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.defaults import baselines
from qiskit_learnobs import QNNClassifier

FAMILIES = (
    "linearly_separable",
    "hidden_manifold",
    "hidden_manifold_diff",
    "hyperplanes_diff",
    "two_curves",
    "two_curves_diff",
)


def scores(train, test):
    """Ours, and logistic regression on the circuit's own inputs and on the features."""
    X, y, X_test, y_test = train[:, :-1], train[:, -1], test[:, :-1], test[:, -1]
    model = QNNClassifier().fit(X, y)
    control = baselines(True)[0].fit(model.encoding_(X), y)
    return {
        "ours": model.score(X_test, y_test),
        "no circuit": control.score(model.encoding_(X_test), y_test),
        "linear": baselines(True)[0].fit(X, y).score(X_test, y_test),
        "qubits": model.circuit_.num_qubits,
    }


def main(folder):
    rows = []
    for family in FAMILIES:
        with np.load(folder / f"{family}.npz") as sets:
            for name in (each[:-6] for each in sets.files if each.endswith("_train")):
                size = int(re.findall(r"\d+", name)[-1])  # or degree: what the family varies
                half = "odd, untouched" if size % 2 else "even, tuned on"
                found = scores(sets[f"{name}_train"], sets[f"{name}_test"])
                rows.append({"family": family, "dataset": name, "half": half} | found)
    published = pd.read_csv(folder / "published_best.csv")
    table = pd.DataFrame(rows).merge(published, on=["family", "dataset"])
    columns = ["ours", "best_quantum", "best_classical", "no circuit", "linear", "qubits"]
    for keys in (["family"], ["half", "family"], ["half"]):
        print(table.groupby(keys, sort=False)[columns].mean().round(3).to_string(), end="\n\n")
    print(f"all {len(table)} sets:", table[columns].mean().round(4).to_dict())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
