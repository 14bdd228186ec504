"""The paper's second task: who is speaking?"""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from qiskit_learnobs import Usage
from qiskit_learnobs.arrays import Indices
from qiskit_learnobs.errors import check_count, require_extra
from qiskit_learnobs.experiments.paper import experiment
from qiskit_learnobs.experiments.paper.recordings import (
    Corpus,
    Floats,
    find_corpus,
    hold_out,
    read_spectrograms,
)
from qiskit_learnobs.experiments.paper.results import History, Results, Trial, choose_variants
from qiskit_learnobs.files import PathLike, write_atomically
from qiskit_learnobs.limits import MAX_EPOCHS, MAX_TRIALS
from qiskit_learnobs.progress import progress_bar

require_extra("torch", "speech")

from qiskit_learnobs.experiments.paper import trial as training  # noqa: E402
from qiskit_learnobs.experiments.paper.network import (  # noqa: E402
    VARIANTS,
    Recipe,
    SpeakerNetwork,
    load_network,
)

__all__ = ["load_network", "reproduce_speakers"]

# model.npz is the first trial of the first of these that ran: test scores have no say in it.
_KEPT = ("tuned", "separate", "shared", "scaled-z", "z", "tuned-classical", "classical")


class _Job(NamedTuple):
    """A trial, with the epochs that it has finished already."""

    recipe: Recipe
    number: int
    epochs: int
    path: Path
    run: str
    history: History

    @property
    def epochs_left(self) -> int:
        return self.epochs - len(self.history)


def reproduce_speakers(
    recordings: PathLike,
    out: PathLike | None = None,
    *,
    trials: int = 5,
    epochs: int = 30,
    variants: Sequence[str] | None = None,
    speakers: Sequence[str] = (),
    speaker_info: PathLike | None = None,
    amplitudes: str = "log",
    validation: bool = False,
    backend: Any = "statevector",
    shots: int | None = None,
    max_qpu_seconds: float | None = None,
    seed: int = 0,
) -> Results:
    """Train each variant ``trials`` times on one split; write tables and model.npz to ``out``.

    A second call goes on from the last finished epoch. The cap is for all that is left to do,
    and a plan that passes it raises `BudgetError` before any job. With ``validation``, the test
    recordings are not used: scores are for a further 15%, held out of the training recordings.
    """
    check_count("trials", trials, most=MAX_TRIALS)
    names = choose_variants(variants, (*VARIANTS, "baseline"))
    recipes = [Recipe(name, amplitudes) for name in names if name != "baseline"]
    settings: dict[str, Any] = {
        "task": "speakers",
        "epochs": check_count("epochs", epochs, most=MAX_EPOCHS),
        "amplitudes": amplitudes,
        "validation": validation,
        "seed": check_count("seed", seed, 0),
    }
    corpus = find_corpus(recordings, speakers, speaker_info)
    train_rows, test_rows = split_rows(corpus, seed, validation)
    settings |= experiment.backend_settings(backend, shots, max_qpu_seconds)
    settings |= {"speakers": corpus.speakers, "recordings": corpus.digest}
    folder = experiment.locate(out, settings)
    where = {"backend": backend, "shots": settings["shots"]}

    def cost() -> Usage:
        jobs = _jobs(folder, settings, recipes, trials)
        return _cost(jobs, corpus, len(train_rows), len(test_rows), where)

    advice = "Train on a simulator, and run the model here with `learnobs reproduce identify`."
    with ExitStack() as stack:
        stack.enter_context(experiment.one_cap(backend, max_qpu_seconds, cost, advice))
        data = training.Split(*_read(corpus, train_rows), *_read(corpus, test_rows))
        stack.enter_context(experiment.claim(folder, settings))
        (folder / "trials").mkdir(exist_ok=True)
        done, usage = _run(_jobs(folder, settings, recipes, trials), corpus, data, where, seed)
        if "baseline" in names:
            done.append(Trial("baseline", 0, _baseline(data), []))
        results = Results(tuple(done), folder, usage)
        results.write_tables()
        if kept := next((name for name in _KEPT if name in names), None):
            write_atomically(folder / "model.npz", _path(folder, kept, 0).read_bytes())
    return results


def split_rows(corpus: Corpus, seed: int = 0, validation: bool = False) -> tuple[Indices, Indices]:
    """The recordings to train on, and those to score."""
    rows = np.arange(len(corpus.labels))
    for _ in range(1 + validation):
        held = hold_out(corpus.labels[rows], seed)
        rows, scored = rows[~held], rows[held]
    if len(set(corpus.labels[rows])) < len(corpus.speakers):
        raise ValueError("A validation split needs 3 recordings or more of each speaker.")
    return rows, scored


def _read(corpus: Corpus, rows: Indices) -> tuple[Floats, Indices]:
    return read_spectrograms([corpus.files[row] for row in rows]), corpus.labels[rows]


def _path(folder: Path, variant: str, number: int) -> Path:
    return folder / "trials" / f"{variant}-{number}.npz"


def _jobs(folder: Path, settings: dict[str, Any], recipes: list[Recipe], trials: int) -> list[_Job]:
    jobs = []
    for recipe in recipes:
        for number in range(trials):
            path = _path(folder, recipe.variant, number)
            run = experiment.fingerprint(settings | {"variant": recipe.variant, "trial": number})
            epochs, history = recipe.epochs(settings["epochs"]), training.read_history(path, run)
            jobs.append(_Job(recipe, number, epochs, path, run, history))
    return jobs


def _cost(
    jobs: list[_Job], corpus: Corpus, rows: int, test_rows: int, where: dict[str, Any]
) -> Usage:
    total = Usage()
    for recipe in {job.recipe for job in jobs if job.epochs_left}:
        with closing(SpeakerNetwork(corpus.speakers, recipe, **where)) as network:
            for job in jobs:
                if job.recipe == recipe:
                    total += training.cost(network, rows, test_rows, job.epochs_left)
    return total


def _run(
    jobs: list[_Job], corpus: Corpus, data: training.Split, where: dict[str, Any], seed: int
) -> tuple[list[Trial], Usage]:
    done, usage = [], Usage()
    with progress_bar("Epochs", sum(job.epochs_left for job in jobs)) as bar:
        for recipe, number, epochs, path, run, history in jobs:
            if len(history) < epochs:
                bar.set_description(f"{recipe.variant}, trial {number + 1}")
                own_seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
                own = data._replace(X=recipe.features(data.X), X_test=recipe.features(data.X_test))
                network = SpeakerNetwork(corpus.speakers, recipe, own_seed, **where)
                with closing(network):
                    for record in training.train(network, own, epochs, own_seed, path, run):
                        history.append(record)
                        bar.set_postfix(accuracy=record["score"], refresh=False)
                        bar.update()
                usage += network.usage
            done.append(Trial(recipe.variant, number, history[-1]["test_score"], history))
    return done, usage


def _baseline(data: training.Split) -> float:
    """Logistic regression on the mean log spectrum."""
    X, X_test = (
        np.array([np.log(each + 1e-4).mean(axis=1, dtype=float) for each in stack])
        for stack in (data.X, data.X_test)
    )
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2_000))
    return float(model.fit(X, data.y).score(X_test, data.y_test))
