"""How good the default estimators are, beside the classical models that one would try first.

usage: python -m benchmarks.defaults FOLDER_OF_TABLES [tables|budget|banknote|moons|large ...]
"""

import resource
import sys
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd
from qiskit.primitives import DataBin, PubResult
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from benchmarks.counting import REPORT_SEEDS, CountingEstimator, SamplingEstimator, moons, shots_of
from qiskit_learnobs import QNNClassifier, QNNRegressor
from qiskit_learnobs.tables import TableEncoder, load_dataset

SEED = REPORT_SEEDS[0]
BUILT_IN = {
    "iris": lambda: datasets.load_iris(return_X_y=True),
    "wine": lambda: datasets.load_wine(return_X_y=True),
    "breast cancer": lambda: datasets.load_breast_cancer(return_X_y=True),
    "digits": lambda: datasets.load_digits(return_X_y=True),
    "moons": lambda: datasets.make_moons(1000, noise=0.2, random_state=SEED),
    "circles": lambda: datasets.make_circles(1000, noise=0.1, factor=0.6, random_state=SEED),
    "diabetes": lambda: datasets.load_diabetes(return_X_y=True),
}
FILES = {
    "banknote": ("data_banknote_authentication.txt", None),
    "seeds": ("seeds_dataset.txt", None),
    "penguins": ("penguins.csv", "species"),
    "penguins, raw": ("penguins_raw.csv", "Species"),
    "heart disease": ("processed.cleveland.data", None),
    "wine quality": ("winequality-red.csv", None),
    "glass": ("glass.data", None),
    "ionosphere": ("ionosphere.csv", None),
    "sonar": ("sonar.csv", None),
    "ecoli": ("ecoli.data", None),
    "breast cancer, original": ("breast-cancer-wisconsin.data", None),
    "forest fires": ("Algerian_forest_fires_dataset_UPDATE.csv", "Classes"),
    "steak survey": ("steak-risk-survey.csv", "Do you eat steak?"),
    "abalone": ("abalone.csv", None),
    "car seats": ("Carseats.csv", "Sales"),
    "auto-mpg": ("auto-mpg.data", 0),
    "airfoil": ("airfoil_self_noise.dat", None),
}
QUANTITIES = ("abalone", "car seats", "auto-mpg", "airfoil", "diabetes")
IGNORED = {"breast cancer, original": [0], "steak survey": ["How do you like your steak prepared?"]}


def load(folder, name):
    if name in BUILT_IN:
        return BUILT_IN[name]()
    file, target = FILES[name]
    task = "regression" if name in QUANTITIES else "classification"
    source = forest_fires(folder / file) if name == "forest fires" else folder / file
    dataset = load_dataset(source, target, task, ignore=IGNORED.get(name, ()))
    return dataset.features, dataset.target


def forest_fires(path):
    """Both regions' rows, without their titles and the one row whose cells have slipped."""
    frame = pd.read_csv(path, skiprows=1).rename(columns=str.strip).dropna()
    frame = frame[frame["day"] != "day"]
    labels = frame.pop("Classes").str.strip()
    return frame.astype(float).assign(Classes=labels)


def parts(X, y, train, test):
    """X_train, X_test, y_train, y_test, with imputing and encoding fitted on the training rows."""
    if isinstance(X, np.ndarray):
        return X[train], X[test], y[train], y[test]
    encoder = TableEncoder().fit(X.iloc[train])
    return encoder.transform(X.iloc[train]), encoder.transform(X.iloc[test]), y[train], y[test]


def quarter(X, y, seed):
    return parts(X, y, *train_test_split(np.arange(len(y)), stratify=y, random_state=seed))


def baselines(classify):
    """A linear model and an RBF machine, on standardised features and targets."""
    if classify:
        return [
            make_pipeline(StandardScaler(), each)
            for each in (LogisticRegression(max_iter=1000), SVC())
        ]
    return [
        TransformedTargetRegressor(
            make_pipeline(StandardScaler(), each), transformer=StandardScaler()
        )
        for each in (Ridge(), SVR())
    ]


def compare(classify, X, X_test, y, y_test):
    start = process_time()
    model = (QNNClassifier if classify else QNNRegressor)(random_state=SEED).fit(X, y)
    seconds = process_time() - start
    linear, rbf = (each.fit(X[:10_000], y[:10_000]) for each in baselines(classify))
    boosting = (HistGradientBoostingClassifier if classify else HistGradientBoostingRegressor)(
        random_state=SEED
    )
    projected = baselines(classify)[0].fit(model.encoding_(X), y)
    row = {
        "qubits": model.circuit_.num_qubits,
        "ours": model.score(X_test, y_test),
        "linear": linear.score(X_test, y_test),
        "RBF": rbf.score(X_test, y_test),
        "boosting": boosting.fit(X[:10_000], y[:10_000]).score(X_test, y_test),
        "no circuit": projected.score(model.encoding_(X_test), y_test),
        "CPU seconds": seconds,
    }
    if classify:
        for name, each in {"log loss": model, "linear's": linear}.items():
            row[name] = log_loss(y_test, each.predict_proba(X_test), labels=each.classes_)
    return row | {"moved to 1,024 shots": model.set_params(shots=1024).score(X_test, y_test)}


def show(title, rows):
    means = {name: np.mean([row[name] for row in rows]) for name in rows[0]}
    print(f"{title}:", ", ".join(f"{name} {mean:.5g}" for name, mean in means.items()), flush=True)
    return means


def tables(folder):
    """Five folds of each table, on the exact simulator."""
    scores = {}
    for name in [*sorted(FILES, key=QUANTITIES.__contains__), *BUILT_IN]:
        X, y = load(folder, name)
        classify = name not in QUANTITIES
        folds = (StratifiedKFold if classify else KFold)(5, shuffle=True, random_state=SEED)
        scores[name] = show(
            name, [compare(classify, *parts(X, y, *rows)) for rows in folds.split(X, y)]
        )
    for title, names in {"files": FILES, "scikit-learn's": BUILT_IN}.items():
        for rivals in (["linear", "RBF"], ["linear", "RBF", "boosting"]):
            gaps = [100 * (scores[n]["ours"] - max(scores[n][r] for r in rivals)) for n in names]
            print(
                f"{title}, points over the best of {rivals}:",
                f"mean {np.mean(gaps):+.2f}, worst {min(gaps):+.2f}",
            )


class ProductSampler(SamplingEstimator):
    """Draws each qubit of a product state by itself, since 2^16 outcomes a row are too many."""

    def _measure(self, pub):
        circuit, shots = pub.circuit.copy(), shots_of(pub)
        assert not circuit.num_nonlocal_gates()
        values = pub.parameter_values.as_array(circuit.parameters)
        values = values.reshape(pub.parameter_values.size, -1)
        for qubit in range(circuit.num_qubits):
            circuit.save_probabilities([qubit], label=str(qubit))
        binds = [dict(zip(circuit.parameters, values.T, strict=True))]
        result = self.simulator.run(
            circuit, parameter_binds=binds, shots=1, method="matrix_product_state"
        ).result()
        labels = [label for terms in pub.observables.ravel() for label in terms]
        assert len(labels) == pub.observables.size and set("".join(labels)) <= set("IZ")
        support = np.array([[letter == "Z" for letter in label[::-1]] for label in labels], "f4")
        table = np.empty((len(labels), len(values)))
        for row in range(len(values)):
            ones = [result.data(row)[str(qubit)][1] for qubit in range(circuit.num_qubits)]
            bits = (self.rng.random((shots, len(ones))) < ones).astype("f4")
            table[:, row] = 1 - 2 * ((bits @ support.T).astype("i1") & 1).mean(axis=0)
        which = np.arange(len(labels)).reshape(pub.observables.shape)
        evs = table[which, np.arange(len(values)).reshape(pub.parameter_values.shape)]
        return PubResult(DataBin(evs=evs, stds=np.full_like(evs, pub.precision), shape=pub.shape))


def sampled(seed, X, X_test, y, y_test, **settings):
    """Train with real sampling and count it, then predict with 1,024 shots."""
    counter = CountingEstimator(ProductSampler(seed))
    model = QNNClassifier(backend=counter, random_state=seed, **settings).fit(X, y)
    counts = counter.take()
    return {
        "ours": model.set_params(shots=1024, adaptive_shots=False).score(X_test, y_test),
        "RBF": baselines(True)[1].fit(X, y).score(X_test, y_test),
        **counts,
        "shots a training row": counts["shots"] / len(X),
    }


def budget(folder):
    """At most 256 shots a training row."""
    gaps = []
    for name in ("iris", "wine", "breast cancer", "banknote", "seeds", "penguins"):
        X, y = load(folder, name)
        splits = {seed: quarter(X, y, seed) for seed in REPORT_SEEDS}
        rows = [sampled(seed, *data, max_shots=256 * len(data[0])) for seed, data in splits.items()]
        means = show(name, rows)
        gaps.append(100 * (means["ours"] - means["RBF"]))
    print(f"Points over the RBF machine: mean {np.mean(gaps):+.2f}, worst {min(gaps):+.2f}")


def banknote(folder):
    X, y = load(folder, "banknote")
    rows = [sampled(seed, *quarter(X, y, seed), shots=1024) for seed in REPORT_SEEDS]
    show("banknote, 1,024 shots", rows)
    print(f"  worst seed {min(row['ours'] for row in rows):.4f}")


def small_budget(_):
    rows = [sampled(seed, *moons(seed), max_shots=15_000) for seed in REPORT_SEEDS]
    show("moons, max_shots=15,000", rows)
    print(
        f"  standard error {np.std([row['ours'] for row in rows], ddof=1) / len(rows) ** 0.5:.4f}"
    )


def large(_):
    """The classical models get the first 10,000 rows only."""
    one = {"n_clusters_per_class": 1, "class_sep": 2}
    for title, shape in {
        "100,000 × 20": {"n_samples": 102_000, "n_features": 20, "n_informative": 10},
        "2,000 × 500": {"n_samples": 4_000, "n_features": 500, "n_informative": 10},
        "200 × 500": {"n_samples": 2_200, "n_features": 500, "n_informative": 10},
        "4,000 × 30, 50 classes": one
        | {"n_samples": 6_000, "n_features": 30, "n_informative": 20, "n_classes": 50},
        "1,000,000 × 4": {
            "n_samples": 1_002_000,
            "n_features": 4,
            "n_informative": 4,
            "n_redundant": 0,
        },
    }.items():
        X, y = datasets.make_classification(**shape, random_state=SEED)
        show(title, [compare(True, *train_test_split(X, y, test_size=2_000, random_state=SEED))])
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    PARTS = {part.__name__: part for part in (tables, budget, banknote, large)}
    PARTS["moons"] = small_budget
    for part in sys.argv[2:] or PARTS:
        PARTS[part](Path(sys.argv[1]))
