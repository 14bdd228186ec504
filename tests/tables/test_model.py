import copy
import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from qiskit_learnobs import QNNRegressor, load
from qiskit_learnobs.tables import TableModel, learn_schema, load_dataset, read_like

FIXTURE = Path(__file__).parents[1] / "fixtures" / "table-format-1"
NAMES = ["Plant ID", "height", "width", "soil", "kind"]
ROWS = [["p1", "11.5", "2.0", "clay", "oak"], ["p2", "19", "3.5", "sand", "=1+1"]]
X = [[11.5, 2.0, 1, 0, 0], [19, 3.5, 0, 0, 1]]  # the numbers, then clay, loam and sand


@pytest.fixture(scope="module")
def model():
    return TableModel(load(FIXTURE / "model.json"))


@pytest.fixture
def save(tmp_path):
    def save(*rows):
        with (tmp_path / "new.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
        return tmp_path / "new.csv"

    return save


def picked(*columns, names=NAMES):
    return [[row[j] for j in columns] for row in ([names] if names else []) + ROWS]


def test_a_format_1_model_predicts_its_table(model):
    plants = pd.read_csv(FIXTURE / "plants.csv")
    assert model.predict(FIXTURE / "plants.csv").tolist() == plants["kind"].tolist()
    assert model.predict(plants.iloc[:, ::-1]).tolist() == plants["kind"].tolist()


@pytest.mark.parametrize(
    "rows",
    [
        picked(0, 1, 2, 3, 4),
        picked(4, 3, 2, 1),
        picked(3, 1, 2, names=["", " HEIGHT", "Width", "Soil ", ""]),
        [["Measured in May"], [], *picked(2, 1, 3)],
        [[*row, "other"] for row in picked(1, 2, 3)[:1]] + [[*r, 7] for r in picked(1, 2, 3)[1:]],
        picked(0, 1, 2, 3, 4, names=None),
        picked(0, 1, 2, 3, names=None),
        picked(1, 2, 3, names=None),
        [[*row, ""] for row in picked(0, 1, 2, 3, names=None)],
        [NAMES[1:4], ["11.5", "2", " CLAY"], ["1.9e1", "3.5", "Sand"]],
    ],
)
def test_columns_are_found_by_name_or_by_position(model, save, rows):
    assert model.read(save(*rows)).X.tolist() == X
    assert model.read(save(*rows[:-1])).X.tolist() == X[:1]


def test_gaps_unseen_categories_and_far_values_are_handled_and_named(model, save):
    median = model.schema.numbers[0].median
    rows = model.read(
        save(NAMES[1:4], ["?", "2", "peat"], ["NA", "NA", "NA"], ["12", "900", "loam"])
    )
    assert rows.X[:, [0, 2, 3, 4]].tolist() == [[median, 0, 0, 0], [median, 0, 0, 0], [12, 0, 1, 0]]
    far, unseen, gaps = rows.notes
    assert "'width' lie far outside" in far
    assert "'peat' in line 2: not seen in training" in unseen
    assert "in 2 rows (lines 2, 3) get the training median" in gaps


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (picked(0, 1, 3), "no column 'width', which the model needs"),
        (picked(1, 2, names=None), "has 2 columns.*takes 4, or 5 with the target"),
        ([NAMES[1:4], ["tall", "2", "clay"]], "line 2, column 'height': 'tall' is not a number"),
        ([NAMES[1:4], ["3 ft", "2", "clay"]], "'3 ft' is not a number"),
        ([["11.5", "2", "clay", ""]], "missing value or a stray separator"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(model, save, rows, message):
    with pytest.raises(ValueError, match=message):
        model.read(save(*rows))


def test_targets_are_read_as_the_models_classes(model, save):
    rows = model.read(
        save(NAMES, [*ROWS[0][:4], "OAK"], [*ROWS[0][:4], ""], ROWS[1]), with_target=True
    )
    assert (rows.X.tolist(), rows.y.tolist()) == (X, ["oak", "=1+1"])
    with pytest.raises(ValueError, match="line 2: 'ash' is not one of the model's classes"):
        model.read(save(NAMES, [*ROWS[0][:4], "ash"]), with_target=True)
    with pytest.raises(ValueError, match="needs the target, 'kind'"):
        model.read(save(*picked(1, 2, 3)), with_target=True)


def test_the_table_section_survives_load_refit_and_save(model, tmp_path):
    rows = model.read(FIXTURE / "plants.csv", with_target=True)
    load(FIXTURE / "model.json").refit_observables(rows.X, rows.y).save(tmp_path / "again.json")
    assert TableModel(load(tmp_path / "again.json")).schema == model.schema


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade qiskit-learnobs"),
        ({"numbers": [{"name": "height", "median": "tall"}]}, "table.numbers.0.median"),
        ({"numbers": [{"name": "age"}]}, "listed once among the names"),
        ({"target": "height"}, "not a feature"),
        ({"categories": []}, "gives 2 inputs, but it takes 5"),
        ({"script": "x"}, "table.script"),
    ],
)
def test_a_damaged_table_section_is_refused(model, change, message):
    estimator = copy.copy(model.estimator)
    estimator.table_ = estimator.table_ | change
    with pytest.raises(ValueError, match=message):
        TableModel(estimator)


def test_a_model_fitted_in_python_reads_tables_too(save):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)).round(3), columns=["a", "b"])
    y = frame["a"] - frame["b"]
    named, plain = QNNRegressor().fit(frame, y), QNNRegressor().fit(frame.to_numpy(), y)
    np.testing.assert_allclose(TableModel(named).predict(frame[["b", "a"]]), named.predict(frame))
    path = save(*frame.assign(y=y).to_numpy())
    np.testing.assert_allclose(TableModel(plain).predict(path), plain.predict(frame.to_numpy()))
    with pytest.raises(ValueError, match="line 2: column 'b' is missing a value"):
        TableModel(named).predict(save(["a", "b"], [1, "NA"]))


@pytest.mark.parametrize(
    ("trained", "met", "far"),
    [
        ((2_700, 4_000, 6_300), [3.75], True),
        ((2_700, 4_000, 6_300), [3_750_000], True),
        ((0, 900, 5_000), [0.1 * k for k in range(10)], True),
        ((2_700, 4_000, 6_300), [2_000, 7_500], False),
        ((0, 900, 5_000), [0, 3], False),
    ],
)
def test_numbers_in_another_unit_get_a_note(trained, met, far):
    schema = learn_schema(load_dataset(pd.DataFrame({"mass": trained * 3, "y": list("abc") * 3})))
    notes = read_like(schema, pd.DataFrame({"mass": met})).notes
    assert any("'mass' lie far outside" in note for note in notes) == far


def test_another_file_is_read_with_the_first_ones_units_and_labels():
    first = pd.DataFrame({"fee": ["USD 5", "USD 9", "USD 12"] * 3, "y": ["EU", "NA", "AS"] * 3})
    data = load_dataset(first)
    options = {"with_target": True, "classes": np.unique(data.target)}
    rows = read_like(learn_schema(data), first.iloc[1:2, ::-1], **options)
    assert (rows.features["fee"].tolist(), rows.y.tolist()) == ([9], ["NA"])
