"""The paper's first task, as a study: two interleaved half circles, on 4 qubits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError
from sklearn.datasets import make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from qiskit_learnobs import LearnobsError, Usage, layered_circuit
from qiskit_learnobs.errors import check_amount, check_count
from qiskit_learnobs.experiments.paper import experiment
from qiskit_learnobs.experiments.paper.results import (
    History,
    Results,
    Trial,
    choose_variants,
    paper_observables,
)
from qiskit_learnobs.experiments.study.data import Data, Split
from qiskit_learnobs.experiments.study.results import Ledger, read_ledger
from qiskit_learnobs.experiments.study.running import complete, estimate
from qiskit_learnobs.experiments.study.spec import Row, load_study
from qiskit_learnobs.files import PathLike, read_json
from qiskit_learnobs.limits import MAX_EPOCHS, MAX_MODEL_BYTES, MAX_MOONS_ROWS, MAX_TRIALS

NOISES = (0.1, 0.2, 0.3)
QUBITS, LAYERS = 4, 2
QUANTUM = ("z", "shared", "separate", "scaled-z")
CLASSICAL = {"classical": LogisticRegression, "baseline": SVC}
TRAINING = {
    "solver": "gradient",
    "optimizer": "rmsprop",
    "learning_rate": 0.01,
    "observable_learning_rate": 0.1,
    "batch_size": 20,
    "scale": None,
    "adaptive_shots": False,
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Moons(Data):
    """Standardised moons. A trial's number picks its rows, and where every variant starts."""

    noise: float
    seed: int

    def split(self, seed: int, train_rows: int | None = None) -> Split:
        first, second = np.random.SeedSequence([self.seed, seed]).generate_state(2)
        X, y = make_moons(train_rows or self.train_rows, noise=self.noise, random_state=first)
        X_test, y_test = make_moons(self.test_rows, noise=self.noise, random_state=second)
        scale, rng = StandardScaler().fit(X).transform, np.random.default_rng([self.seed, seed, 1])
        start = {
            "initial_weights": rng.normal(size=QUBITS * LAYERS),
            "random_state": int(rng.integers(2**63)),
            "initial_observable": paper_observables("separate", QUBITS, 2)[0].random(rng),
        }
        return Split(scale(X), y, scale(X_test), y_test, start)


class StoredTrial(BaseModel):
    """A file of trials/, where release 0.1 kept each result. It is read, and never written."""

    run: str
    noise: float
    variant: str
    number: int
    score: float
    history: History


def reproduce_moons(
    out: PathLike | None = None,
    *,
    repeats: int = 5,
    epochs: int = 30,
    train_rows: int = 200,
    test_rows: int = 100,
    noises: Sequence[float] = NOISES,
    variants: Sequence[str] | None = None,
    backend: Any = "statevector",
    shots: int | None = None,
    max_qpu_seconds: float | None = None,
    seed: int = 0,
    workers: int = 1,
) -> Results:
    """Train each variant ``repeats`` times at each noise level, and write the tables to ``out``.

    Trials that ``out`` already holds are read, not run again. The cap is for all the others
    together, and a plan that passes it raises `BudgetError` before any job.
    """
    check_count("repeats", repeats, most=MAX_TRIALS)
    levels = sorted({check_amount("noise", noise) for noise in noises} or NOISES)
    names = choose_variants(variants, (*QUANTUM, *CLASSICAL))
    settings: dict[str, Any] = {
        "task": "moons",
        "epochs": check_count("epochs", epochs, most=MAX_EPOCHS),
        "train_rows": check_count("train_rows", train_rows, 2, MAX_MOONS_ROWS),
        "test_rows": check_count("test_rows", test_rows, 2, MAX_MOONS_ROWS),
        "seed": check_count("seed", seed, 0),
        **experiment.backend_settings(backend, shots, max_qpu_seconds),
    }
    folder = experiment.locate(out, settings)
    wanted = list(product(levels, names, range(repeats)))
    trials = {key: trial for key in wanted if (trial := _stored(folder, settings, *key))}
    study = load_study(moons_study(settings, backend, levels, names, repeats))
    missing = set(wanted) - trials.keys()
    study = replace(study, rows=tuple(row for row in study.rows if _key(row) in missing))

    def cost() -> Usage:
        return estimate(study, read_ledger(folder / "study", quiet=True)).total

    advice = "Use fewer --repeats, --epochs, --train-rows or --shots, or one --noise."
    cap = experiment.one_cap(backend, max_qpu_seconds, cost, advice)
    with cap, experiment.claim(folder, settings):
        ledger = complete(study, folder / "study", workers)
        trials |= {_key(row): _trained(row, ledger) for row in study.rows}
        done = tuple(trials.get(key) or _classical(settings, *key) for key in wanted)
        results = Results(done, folder, ledger.spent)
        results.write_tables()
    return results


def moons_study(
    settings: dict[str, Any],
    backend: Any,
    noises: Sequence[float],
    names: Sequence[str],
    seeds: int,
) -> dict[str, Any]:
    """The paper's model and optimisers, as the mapping that `run_study` takes."""
    circuit = layered_circuit(QUBITS, LAYERS, num_features=2)
    where = {"backend": backend, "shots": settings["shots"]}
    return {
        "data": [_moons(settings, noise) for noise in noises],
        "model": TRAINING | where | {"circuit": circuit, "max_epochs": settings["epochs"]},
        "variants": {name: _variant(name) for name in QUANTUM if name in names},
        "seeds": seeds,
    }


def _variant(name: str) -> dict[str, Any]:
    family, start = paper_observables(name, QUBITS, 2)
    optimizer = "shared" if name == "shared" else "adam"
    own_start = {} if name in ("shared", "separate") else {"initial_observable": start}
    return {"observable": family, "observable_optimizer": optimizer, **own_start}


def _moons(settings: dict[str, Any], noise: float) -> Moons:
    keys = {key: settings[key] for key in ("train_rows", "test_rows", "seed")}
    keys["noise"] = noise
    return Moons(digest=experiment.fingerprint(keys), label=f"noise {noise}", **keys)


def _key(row: Row) -> tuple[Any, Any, int]:
    assert isinstance(row.cell.data, Moons)
    return row.cell.data.noise, row.cell.labels.get("variant"), row.seed


def _trained(row: Row, ledger: Ledger) -> Trial:
    noise, variant, number = _key(row)
    record: Any = ledger.get(row.task, row.cell.test_name) or ledger.get(row.task)
    if record.error is not None:
        raise LearnobsError(
            f"Trial {number} of {variant} at noise {noise} failed. The same command goes on from "
            f"there. {record.error}"
        )
    path = ledger.model_path(row.task)
    history = read_json(path, MAX_MODEL_BYTES)["history"] if path.exists() else []
    return Trial(variant, number, record.values["score"], history, noise)


def _classical(settings: dict[str, Any], noise: float, variant: str, number: int) -> Trial:
    X, y, X_test, y_test, _ = _moons(settings, noise).split(number)
    score = CLASSICAL[variant]().fit(X, y).score(X_test, y_test)
    return Trial(variant, number, float(score), [], noise)


def _stored(
    folder: Path, settings: dict[str, Any], noise: float, variant: str, number: int
) -> Trial | None:
    path = folder / "trials" / f"noise{noise}-{variant}-{number}.json"
    if not path.exists():
        return None
    content = read_json(path, MAX_MODEL_BYTES)
    experiment.check_format(path, content, "a trial's result. Delete it to run the trial again")
    try:
        found = StoredTrial.model_validate(content)
    except ValidationError:
        raise ValueError(f"{path} is damaged. Delete it to run this trial again.") from None
    expected = experiment.fingerprint(settings), noise, variant, number
    if (found.run, found.noise, found.variant, found.number) != expected:
        raise ValueError(f"{path} is from another run or trial. Delete it to run this one.")
    return Trial(variant, number, found.score, found.history, noise)
