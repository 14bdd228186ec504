import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.stats import ttest_rel

from qiskit_learnobs import BudgetError, LearnobsError, load, run_study
from qiskit_learnobs.experiments.paper import experiment
from qiskit_learnobs.experiments.paper.lesson import LABELS, POINTS, reproduce_lesson
from qiskit_learnobs.experiments.paper.moons import reproduce_moons

TINY = {"repeats": 2, "epochs": 2, "train_rows": 20, "test_rows": 10, "noises": [0.2]}


def test_the_lesson_follows_the_closed_form():
    theta = 2.0
    for _ in range(30):
        theta += 0.3 * np.mean(2 * (np.cos(POINTS + theta) - LABELS) * np.sin(POINTS + theta))
    lesson = reproduce_lesson()
    assert lesson.slope == pytest.approx(-np.sin(0.8), abs=1e-12)
    assert lesson.theta == pytest.approx(theta, abs=1e-10)
    assert (lesson.accuracy_before, lesson.accuracy_after) == (1 / 3, 1)


def test_the_papers_order_and_a_widening_spectrum(tmp_path):
    results = reproduce_moons(tmp_path, repeats=4, test_rows=500, noises=[0.1])
    summary = pd.read_csv(tmp_path / "summary.csv", index_col="variant")
    accuracy = summary["accuracy"]
    assert accuracy["z"] < accuracy["shared"] < accuracy["separate"]
    assert summary.loc["z", "last_range"] == 2
    assert summary.loc["separate", "last_range"] > 3 * summary.loc["separate", "first_range"]
    scores = results.table().pivot(index="trial", columns="variant", values="score")
    low, high = ttest_rel(scores["separate"], scores["z"]).confidence_interval()
    gain = results.gains().set_index(["variant", "over"]).loc["separate", "z"]
    assert (gain["gain"], gain["margin"]) == pytest.approx(((low + high) / 2, (high - low) / 2))


def models(folder):
    """The study's fitted models of trial 0, by variant."""
    lines = map(json.loads, (folder / "study" / "results.jsonl").read_text().splitlines()[1:])
    tasks = {
        line["labels"]["variant"]: line["task"] for line in lines if not line["labels"]["seed"]
    }
    return {
        name: load(folder / "study" / "models" / f"{task}.json") for name, task in tasks.items()
    }


def test_variants_are_paired_and_the_scaled_control_measures_only_z(tmp_path):
    z, shared, separate, scaled = models(reproduce_moons(tmp_path, **TINY).folder).values()
    assert np.array_equal(z.initial_weights, separate.initial_weights)
    assert np.array_equal(shared.initial_observable, separate.initial_observable)
    assert (separate.weights_.size, separate.observable_.size) == (8, 8)
    labels = [operator.paulis.to_labels() for operator in scaled.observables_]
    assert labels == [["IIII", "IIIZ"], ["IIII", "IIZI"]]


def test_the_shipped_study_file_trains_the_same_models(tmp_path):
    study = yaml.safe_load((Path(__file__).parents[3] / "studies" / "paper_moons.yaml").read_text())
    study["model"]["max_epochs"] = 2
    run_study(study | {"data": "moons", "seeds": 1}, tmp_path / "file" / "study", workers=1)
    ours, theirs = (
        models(reproduce_moons(tmp_path / "own", **TINY).folder),
        models(tmp_path / "file"),
    )
    same = ["optimizer", "observable_optimizer", "learning_rate", "observable_learning_rate"]
    for own, other in zip(ours.values(), theirs.values(), strict=True):
        assert own.observable_family_ == other.observable_family_
        assert own.circuit_.count_ops() == other.circuit_.count_ops()
        assert [getattr(own, key) for key in same] == [getattr(other, key) for key in same]


def test_a_second_call_runs_only_what_is_missing(tmp_path):
    whole = reproduce_moons(tmp_path / "whole", shots=8, **TINY)
    half = reproduce_moons(tmp_path / "parts", shots=8, **TINY | {"repeats": 1})
    rest = reproduce_moons(tmp_path / "parts", shots=8, **TINY)
    assert rest.trials == whole.trials
    assert half.usage.shots + rest.usage.shots == whole.usage.shots


@pytest.mark.parametrize(
    "change", [{"epochs": 3}, {"seed": 1}, {"shots": 8}, {"backend": "aer_statevector"}]
)
def test_a_folder_never_mixes_settings(tmp_path, change):
    reproduce_moons(tmp_path, variants=["z"], **TINY)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(ValueError, match=f"holds results for {next(iter(change))} ="):
        reproduce_moons(tmp_path, variants=["z"], **TINY | change)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_default_folders_differ_and_trials_cannot_move_between_them(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (reproduce_moons(variants=["z"], seed=s, **TINY).folder for s in (0, 1))
    assert first != second
    shutil.copytree(stored / "moons" / "trials", second / "trials")
    with pytest.raises(ValueError, match="from another run"):
        reproduce_moons(variants=["separate"], seed=1, **TINY)


def test_a_users_own_file_is_not_overwritten(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(ValueError, match="not from this experiment"):
        reproduce_moons(tmp_path, **TINY)
    assert (tmp_path / "summary.csv").read_text() == "mine"


def test_two_runs_do_not_share_a_folder(tmp_path):
    reproduce_moons(tmp_path, variants=["z"], **TINY)
    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    with experiment.claim(tmp_path, settings), pytest.raises(LearnobsError, match="Another run"):
        reproduce_moons(tmp_path, variants=["z"], **TINY)


def test_one_cap_covers_all_trials(tmp_path):
    needed = reproduce_moons(tmp_path / "free", shots=8, **TINY).usage.qpu_seconds
    with pytest.raises(BudgetError, match="--repeats"):
        reproduce_moons(tmp_path / "capped", shots=8, max_qpu_seconds=needed - 0.1, **TINY)
    assert not (tmp_path / "capped").exists()
    capped = reproduce_moons(tmp_path / "capped", shots=8, max_qpu_seconds=needed + 1, **TINY)
    assert capped.usage.qpu_seconds == pytest.approx(needed)


@pytest.mark.parametrize(
    "bad",
    [{"repeats": 0}, {"epochs": 10**9}, {"noises": [np.nan]}, {"variants": ["zz"]}, {"shots": 0}],
)
def test_bad_settings_leave_no_folder(tmp_path, bad):
    with pytest.raises(ValueError, match=next(iter(bad))[:5]):
        reproduce_moons(tmp_path / "out", **TINY | bad)
    assert not (tmp_path / "out").exists()


def test_a_format_1_folder_opens_and_a_later_format_is_refused(stored, tmp_path):
    out = shutil.copytree(stored / "moons", tmp_path / "moons")
    settings = TINY | {"repeats": 1, "variants": ["separate"]}
    results = reproduce_moons(out, **settings)
    record = json.loads((stored / "moons/trials/noise0.2-separate-0.json").read_text())
    assert (results.usage.jobs, results.trials[0].history) == (0, record["history"])
    (out / "run.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="format 2"):
        reproduce_moons(out, **settings)


def test_a_format_1_folder_goes_on_as_it_would_have(stored, tmp_path):
    settings = TINY | {"variants": ["z", "separate"]}
    resumed = reproduce_moons(shutil.copytree(stored / "moons", tmp_path / "old"), **settings)
    whole = reproduce_moons(tmp_path / "new", **settings)
    assert resumed.usage.jobs < whole.usage.jobs
    pd.testing.assert_frame_equal(resumed.table(), whole.table())
    assert resumed.trials[2].history[-1] == pytest.approx(whole.trials[2].history[-1])
