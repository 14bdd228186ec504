import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from qiskit_learnobs import Measurements, ObservableRegressor, QNNRegressor, load
from qiskit_learnobs.tables import TableModel
from tests.cli.commands import beside_the_plants, refusal, report, run  # noqa: F401


def table(command):
    return pd.read_csv(io.StringIO(run(command).stdout))


def test_a_row_for_each_row_with_labels_that_stay_text():
    assert run("predict model.json plants.csv").stdout == "prediction\n" + "oak\n'=1+1\n" * 12
    assert report("predict model.json plants.csv")["columns"] == {
        "prediction": ["oak", "=1+1"] * 12
    }


def test_kept_columns_are_copied_as_written_and_empty_rows_keep_their_place():
    Path("new.csv").write_text("no,height,width,soil\n007,11,2.10,NA\n,,,\n\n@x,19,3.5,peat\n,,,\n")
    result = run("predict model.json new.csv --keep no --keep width --keep soil --out out.csv")
    written = "no,width,soil,prediction\n007,2.10,NA,oak\n,,,\n'@x,3.5,peat,'=1+1\n"
    assert (Path("out.csv").read_text(), result.stdout) == (written, "")
    assert "'peat' in line 5: not seen" in result.stderr


def test_probabilities_and_error_bars():
    model = load("model.json")
    X = TableModel(model).transform("plants.csv")
    exact = table("predict model.json plants.csv --probabilities --error-bars")
    np.testing.assert_allclose(exact.filter(like="probability"), model.predict_proba(X))
    assert (exact["std"] == 0).all()
    command = "predict model.json plants.csv --error-bars --shots 500"
    sampled = table(command)
    assert 0.5 < np.std((sampled["score"] - model.decision_function(X)) / sampled["std"]) < 1.6
    assert sampled.equals(table(command))
    assert not sampled.equals(table(f"{command} --seed 1"))
    quoted = report("cost model.json plants.csv --shots 500")
    assert quoted["usage"] == report("predict model.json plants.csv --shots 500")["usage"]


def test_several_classes_have_a_column_each():
    run("fit plants.csv --target soil --out m.json")
    answers = table("predict m.json plants.csv --error-bars --shots 100")
    best = answers.filter(like="score_").idxmax(axis=1).str.removeprefix("score_")
    assert best.tolist() == answers["prediction"].tolist()
    assert (answers[["std_clay", "std_loam", "std_sand"]] > 0).all(axis=None)


def test_a_regressor_saved_from_python_with_negative_values_and_two_targets():
    X = np.random.default_rng(0).normal(size=(20, 2))
    model = QNNRegressor().fit(X, X - 5)
    model.save("m.json")
    np.savetxt("rows.txt", X)
    np.testing.assert_allclose(table("predict m.json rows.txt"), model.predict(X))
    assert "needs a classifier" in refusal("predict m.json rows.txt --probabilities")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("plants.csv model.json", "The model comes first"),
        ("model.json absent.csv", "does not exist"),
        ("cut.json plants.csv", "damaged or cut short"),
        ("model.json plants.csv --out plants.csv", "would overwrite the input"),
        ("model.json plants.csv --out cut.json", "not predictions"),
        ("model.json plants.csv --keep hight", "Did you mean 'height'"),
        ("model.json plants.csv --shots 999 --max-qpu-seconds 3", "--max-qpu-seconds 3 leaves"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause):
    Path("cut.json").write_text(Path("model.json").read_text()[:300])
    assert cause in refusal(f"predict {arguments}")


@pytest.mark.parametrize(
    "header",
    ["Plant ID,height,width,soil,kind", "height,width,prediction", "prediction,height", "a"],
)
def test_out_never_replaces_a_table(header):
    Path("train.csv").write_text(f"{header}\n1,2,3\n")
    assert "not predictions" in refusal("predict model.json plants.csv --out train.csv")
    assert Path("train.csv").read_text() == f"{header}\n1,2,3\n"


def test_out_replaces_earlier_predictions():
    command = "predict model.json plants.csv --out out.csv"
    for options in (
        "--keep 'Plant ID' --probabilities",
        "--error-bars",
        "--keep soil",
        "--keep soil",
    ):
        run(f"{command} {options}")
    assert list(pd.read_csv("out.csv")) == ["soil", "prediction"]


def test_a_model_of_measurements_says_that_it_reads_no_table():
    data = Measurements.from_expectations(np.linspace(-1, 1, 8)[:, None], ["Z"])
    ObservableRegressor().fit(data, np.arange(8)).save("m.json")
    assert "not a table" in refusal("predict m.json plants.csv")
