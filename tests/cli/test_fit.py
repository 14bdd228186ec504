import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

from qiskit_learnobs import QNNClassifier, load
from qiskit_learnobs.backends import counting
from qiskit_learnobs.tables import TableModel, hold_out
from tests.cli.commands import beside_the_plants, refusal, report, run  # noqa: F401


def test_the_score_is_the_saved_models_on_rows_that_it_has_not_met():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2)).round(4)
    y = (X[:, 0] + rng.normal(size=60) > 0).astype(int)
    pd.DataFrame(X).assign(y=y).to_csv("noisy.csv", header=False, index=False)
    result = report("fit noisy.csv --seed 3 --out m.json")
    train, test = hold_out(y, True, 3)
    model, twin = load("m.json"), QNNClassifier(random_state=3).fit(X[train], y[train])
    np.testing.assert_allclose(model.decision_function(X), twin.decision_function(X), atol=1e-9)
    assert result["test_score"] == model.score(X[test], y[test]) < 1
    assert (result["rows"], result["train_rows"], result["test_rows"]) == (60, 45, 15)
    assert model.table_["numbers"][0]["median"] == np.median(X[train, 0]) != np.median(X[:, 0])


def test_regression_and_the_summary():
    result = report("fit plants.csv --target HEIGHT")
    assert (result["task"], result["metric"], result["classes"]) == ("regression", "r2", None)
    assert min(result["test_score"], result["baseline_score"]) > 0.5
    assert list(result["left_out_columns"]) == ["Plant ID"]
    shown = run("fit plants.csv --target 1 --epochs 5")
    assert f"{result['test_score']:.3f}" in shown.stdout
    assert "--epochs had no effect" in shown.stderr
    assert "so regression is assumed" in shown.stderr
    assert "Left out column 'Plant ID': identifiers" in shown.stderr
    assert sorted(map(str, Path().iterdir())) == ["model.json", "plants.csv"]


def test_a_spreadsheets_copy_gives_the_same_model():
    lines = Path("plants.csv").read_text().replace(",", ";").replace(".", ",").splitlines()
    saved = "\r\n".join(["Plants;;;;", ";;;;", *lines[:9], ";;;;", *lines[9:], ";;;;", ""])
    Path("excel.csv").write_bytes(saved.encode("utf-8-sig"))
    run("fit plants.csv --shots 50 --out clean.json")
    run("fit excel.csv --shots 50 --out excel.json")
    assert Path("excel.json").read_bytes() == Path("clean.json").read_bytes()


def test_model_options_and_plots():
    result = report(
        "fit plants.csv --ignore soil --circuit layered --qubits 2 --layers 1 --solver gradient "
        "--observable local --locality 1 --epochs 2 --all-rows --out m.json --plots new/pictures"
    )
    model = load("m.json")
    assert (len(model.weights_), len(model.history_), model.observable_.shape) == (2, 2, (2, 4))
    assert (result["train_rows"], result["test_score"]) == (24, None)
    assert len(result["plots"]) == 8
    assert all(imread(path).std() > 0 for path in result["plots"][::2])
    assert report("fit plants.csv --max-rows 12")["train_rows"] == 9


@pytest.mark.parametrize("backend", ["aer_statevector", "aer_shots", "aer_noisy"])
def test_only_the_backends_name_changes(backend):
    result = report(f"fit plants.csv --ignore soil --backend {backend}")
    assert result["test_score"] == 1
    assert (result["usage"]["shots"] > 0) == (backend != "aer_statevector")


@pytest.mark.parametrize(
    ("file", "target", "least"),
    [
        ("data_banknote_authentication.txt", "4 --backend aer_shots", 0.98),
        ("penguins.csv", "species", 0.95),
        ("penguins_raw.csv", "Species", 0.95),
        ("winequality-red.csv", "quality", 0.55),
        ("seeds_dataset.txt", "7", 0.88),
        ("processed.cleveland.data", "13", 0.5),
        ("auto-mpg.data", "0", 0.8),
        ("airfoil_self_noise.dat", "5", 0.7),
        ("abalone.csv", "8", 0.45),
        ("breast-cancer-wisconsin.data", "10", 0.92),
        ("Carseats.csv", "Sales", 0.75),
        ("ecoli.data", "8", 0.78),
        ("glass.data", "10", 0.55),
        ("ionosphere.csv", "34", 0.82),
        ("sonar.csv", "60", 0.68),
        ("Algerian_forest_fires_dataset_UPDATE.csv", "Classes --missing '14.6 9'", 0.88),
        ("steak-risk-survey.csv", "'Do you eat steak?'", 0.9),
    ],
)
def test_real_tables_as_they_are(shared_data, file, target, least):
    path = shared_data / "tables" / file
    result = report(f"fit '{path}' --target {target} --out m.json")
    assert result["test_score"] >= least
    predictions = report(f"predict m.json '{path}'")["columns"]["prediction"]
    answered = sum(each is not None for each in predictions)
    assert answered == result["rows"] + len(result["left_out_lines"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--out plants.csv", "would overwrite the input"),
        ("--out notes.txt", "a file that is not a model"),
        ("--out nowhere/m.json", "does not exist"),
        ("--out .", "is a directory"),
        ("--plots notes.txt/pictures", "Cannot write"),
        ("--backend aer_shot", "Did you mean 'aer_shots'"),
        ("--solver gradiant", "Did you mean 'gradient'"),
        ("--target knd", "Did you mean 'kind'"),
        ("--layers 3", "needs --circuit layered"),
        ("--shots 0", "at least 1, got 0"),
        ("--max-qpu-seconds nan", "finite number"),
        ("--max-shots 10", "--max-shots 10 leaves"),
        ("--shot 5", "No such option"),
        ("--qubits 99999", "--qubits"),
        ("--alpha -1", "at least 0"),
        ("--penalty l3", "Unknown penalty"),
        ("--class-weight oak", "LABEL=WEIGHT"),
        ("--class-weight oka=2", "Did you mean 'oak'"),
        ("--class-weight oak=-2", "--class-weight"),
        ("--class-weight balanced --target height", "needs classes"),
    ],
)
def test_bad_options_get_one_line_before_any_job(options, cause):
    Path("notes.txt").write_text("keep me")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with counting() as tally:
        assert cause in refusal(f"fit plants.csv {options}")
    assert tally.usage.jobs == 0
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_model_is_saved_before_anything_else_can_fail(monkeypatch):
    def fail(*_, **__):
        raise OSError("The disk is full.")

    monkeypatch.setattr("qiskit_learnobs.cli.training.write_fit_plots", fail)
    assert "saved in m.json" in refusal("fit plants.csv --out m.json --plots pictures")
    assert len(TableModel(load("m.json")).predict("plants.csv")) == 24


@pytest.mark.parametrize("options", ["--shots 100", "--max-qpu-seconds 5", "--max-shots 900"])
def test_cost_sends_nothing_and_matches_what_fit_spends(options):
    with counting() as tally:
        quoted = report(f"cost plants.csv {options}")
    assert (tally.usage.jobs, quoted["refusal"]) == (0, None)
    with counting() as tally:
        spent = report(f"fit plants.csv {options}")
    assert quoted["usage"] == spent["usage"]
    assert quoted["total_usage"]["shots"] >= spent["total_usage"]["shots"] == tally.usage.shots > 0


@pytest.mark.parametrize("cap", [4.2, 4.7, 6])
def test_the_cap_covers_training_and_scoring(cap):
    assert report(f"fit plants.csv --max-qpu-seconds {cap}")["total_usage"]["qpu_seconds"] <= cap


def test_a_cap_that_pays_for_training_alone_is_refused_at_once():
    options = "plants.csv --shots 1000 --max-qpu-seconds 8"
    with counting() as tally:
        advice = re.search(r"24,000 shots.* (--shots \d+) would", refusal(f"fit {options}"))[1]
    assert tally.usage.jobs == 0
    assert "Over the cap" in run(f"cost {options}").stdout
    assert report(f"fit {options} {advice}")["total_usage"]["qpu_seconds"] <= 8


def test_refit_keeps_the_angles_the_columns_and_the_first_file():
    run("fit plants.csv --circuit layered --qubits 2 --epochs 2 --seed 5 --out m.json")
    before = Path("m.json").read_bytes()
    pd.read_csv("plants.csv").iloc[:, ::-1].to_csv("reversed.csv", index=False)
    quoted = report("cost m.json reversed.csv --refit --shots 64")
    result = report("refit m.json reversed.csv --shots 64")
    old, new = load("m.json"), load(result["model"])
    assert (result["model"], result["usage"]["jobs"]) == ("m-refit.json", 1)
    assert (Path("m.json").read_bytes(), new.table_) == (before, old.table_)
    assert new.weights_.tolist() == old.weights_.tolist()
    assert new.observable_.tolist() != old.observable_.tolist()
    assert quoted["usage"] == result["usage"]
    assert report("refit m.json plants.csv")["model"] == "m-refit-2.json"


def test_demo():
    result = report("demo iris")
    assert (result["backend"], result["classes"][0]) == ("aer_shots", "setosa")
    assert result["test_score"] > 0.85
    assert 0 < result["usage"]["shots"] <= 256 * result["train_rows"]


def test_the_observables_options_reach_the_model():
    options = (
        "--alpha 0.05 --penalty l1 --max-settings 1 --predict-shots 32 --class-weight balanced"
    )
    result = report(f"fit plants.csv {options} --out m.json")
    model = load("m.json")
    assert (model.penalty, model.predict_shots, model.class_weight) == ("l1", 32, "balanced")
    assert (result["alpha"], result["settings"]) == (0.05, 1)


def test_a_class_weight_moves_the_doubtful_rows_to_its_class():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200).round(3)
    pd.DataFrame({"x": x, "y": (x + rng.normal(0, 0.6, 200) > 1) * 1}).to_csv(
        "rare.csv", index=False
    )
    found = []
    for option in ("", "--class-weight 1=8"):
        run(f"fit rare.csv --out m.json {option}")
        found.append(sum(report("predict m.json rare.csv")["columns"]["prediction"]))
    assert found[1] > 1.5 * found[0] > 0


def test_the_demo_spends_less_on_scoring_than_on_training():
    result = report("demo")
    for measure in ("shots", "qpu_seconds"):
        assert 0 < result["test_usage"][measure] < result["usage"][measure]
