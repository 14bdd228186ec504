"""Learning from results that others measured on IBM devices, with default arguments.

    python benchmarks/measured.py FOLDER [fingerprint mlqem pqk shadows]

FOLDER holds ibm_fingerprint, ibm_mlqem, ibm_pqk and heisenberg_shadows. docs/measurements.md
credits each of them, and says where it comes from.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from qiskit.primitives import BitArray
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from qiskit_learnobs import Measurements, ObservableClassifier, ObservableRegressor


def label(qubits, letters, width):
    return "".join(letters if q in qubits else "I" for q in reversed(range(width)))


def singles(values, letters="Z", shots=None):
    """A table whose columns are one letter on each qubit, then the next letter."""
    width = values.shape[1] // len(letters)
    labels = [label([q], letter, width) for letter in letters for q in range(width)]
    return Measurements.from_expectations(values, labels, shots)


def load_fingerprint(folder):
    """The jobs, with each one's nine two-bit circuits as one setting of 18 qubits, and devices."""
    with np.load(folder / "ibm_fingerprint" / "fast.npz") as file:
        shots, devices = file["shots"], file["device"]
    bits = np.stack([shots & 1, shots >> 1], axis=2).reshape(len(shots), 18, -1).swapaxes(1, 2)
    array = BitArray.from_bool_array(bits.astype(bool), order="little")
    return Measurements.from_counts(array, "Z" * 18), devices


def fingerprint(folder):
    data, y = load_fingerprint(folder)
    folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(data, y))
    own = [label(qubits, "Z", 18) for q in range(0, 18, 2) for qubits in ([q], [q + 1], [q, q + 1])]
    for shots in 250, 1000:
        some = data.first_shots(shots)
        ours = cross_val_score(ObservableClassifier(), some, y, cv=folds).mean()
        print(f"fingerprint, {shots} shots: ours {ours:.3f}", end="")
        for peer in LogisticRegression(max_iter=1000), SVC():
            scaled = make_pipeline(StandardScaler(), peer)
            score = cross_val_score(scaled, some.expectations(own), y, cv=folds).mean()
            print(f", {type(peer).__name__} {score:.3f}", end="")
        print()
    for name, trained, arguments in [
        ("250 shots", data.first_shots(250), {}),
        ("1000 shots", data, {}),
        ("1000 shots, predict_shots=128", data, {"predict_shots": 128}),
    ]:
        models = [ObservableClassifier(**arguments).fit(trained[a], y[a]) for a, _ in folds]
        for growth in 2**0.5, 2, 4:
            right, shots = np.empty((2, len(y)))
            for model, (_, test) in zip(models, folds, strict=True):
                labels, shots[test] = model.replay(data[test], growth)
                right[test] = labels == y[test]
            print(
                f"fingerprint, fitted to {name}, stopping early with growth {growth:.2g}: "
                f"{right.mean():.3f} at a mean of {shots.mean():.0f} shots"
            )


def mlqem(folder):
    table = pd.read_csv(folder / "ibm_mlqem" / "ising_4q.csv")
    raw, ideal = (table.filter(like=name).to_numpy() for name in ("noisy", "ideal"))
    mitigate("4 qubits", table, raw, ideal)
    table = pd.read_csv(folder / "ibm_mlqem" / "ising_100q.csv")
    raw, noisier = (
        table.filter(like=name).to_numpy().reshape(-1, 5, 5).mean(axis=2) for name in ("nf1", "nf3")
    )
    mitigate("100 qubits", table, raw, (raw - (noisier - raw) / 2)[:, :4])


def mitigate(name, table, raw, targets):
    train, steps = (table["split"] == "train").to_numpy(), table["step"].to_numpy()
    data = singles(raw, shots=10_000)
    predictions = {"raw": raw[:, :4]}
    predictions["ours"] = ObservableRegressor().fit(data[train], targets[train]).predict(data)
    predictions["ours, a model a step"] = by_step = np.empty(targets.shape)
    for step in np.unique(steps):
        rows = steps == step
        model = ObservableRegressor().fit(data[rows & train], targets[rows & train])
        by_step[rows] = model.predict(data[rows])
    for peer in LinearRegression(), RandomForestRegressor(random_state=0):
        predictions[type(peer).__name__] = peer.fit(raw[train], targets[train]).predict(raw)
    errors = {
        key: np.sqrt(np.mean((value - targets)[~train] ** 2)) for key, value in predictions.items()
    }
    print(f"mlqem, {name}, RMSE:", "; ".join(f"{key} {value:.4f}" for key, value in errors.items()))


def pqk(folder):
    folder, parts = folder / "ibm_pqk", ("train", "test")
    values = np.vstack([np.loadtxt(folder / f"projections_{part}.csv") for part in parts])
    table = pd.concat([pd.read_csv(folder / f"{part}_data.csv") for part in parts])
    y = table["Nalm 6 Cytotoxicity"].to_numpy() > 0.62
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=4, random_state=0)
    motifs = pd.get_dummies(table.filter(like="motif").iloc[:, :4].astype(str)).to_numpy(float)
    for name, model, X in [
        ("ours", ObservableClassifier(), singles(values, "XYZ")),
        ("the tutorial's SVC", SVC(C=8.5, gamma=0.01), values),
        ("LogisticRegression", LogisticRegression(), values),
        ("LogisticRegression on the motifs, with no device", LogisticRegression(), motifs),
    ]:
        print(f"pqk, {name}: {cross_val_score(model, X, y, cv=folds).mean():.3f}")


def shadow_coverage(path):
    """How often 1.96 standard errors reach the exact XX correlations."""
    with np.load(path) as file:
        shadows, exact = file["shadows"], file["XX"]
    data = Measurements.from_shadows(shadows % 2, shadows // 2)
    first, second = np.triu_indices(data.num_qubits, 1)
    labels = [label(pair, "X", data.num_qubits) for pair in zip(first, second, strict=True)]
    means, errors = data.expectations(labels, return_std=True)
    return np.mean(np.abs(means - exact[:, first, second]) <= 1.96 * errors)


def shadows(folder):
    for path in sorted((folder / "heisenberg_shadows").glob("*.npz")):
        print(f"{path.stem}: 95% error bars cover {shadow_coverage(path):.1%}")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (fingerprint, mlqem, pqk, shadows)}
    for chosen in sys.argv[2:] or studies:
        studies[chosen](Path(sys.argv[1]))
