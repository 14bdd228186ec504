import numpy as np
import pandas as pd
import pytest

from qiskit_learnobs.tables import (
    Dialect,
    TableEncoder,
    hold_out,
    load_dataset,
    load_target,
    sample_rows,
)

N = 40
X = np.random.default_rng(0).normal(size=N).round(3)


def read(target=None, task=None, options=None, **columns):
    columns = {"x": X, **columns}
    columns.setdefault("y", ["a", "b"] * (N // 2))
    return load_dataset(pd.DataFrame(columns), target, task, **(options or {}))


def cycled(*values):
    return [values[i % len(values)] for i in range(N)]


@pytest.mark.parametrize(
    ("file", "target", "task", "shape", "classes", "rows_with_gaps"),
    [
        ("data_banknote_authentication.txt", None, "classification", (1372, 4), 2, 0),
        ("penguins.csv", "species", "classification", (344, 7), 3, 11),
        ("penguins_raw.csv", "species", "classification", (344, 10), 3, 20),
        ("winequality-red.csv", None, "classification", (1599, 11), 6, 0),
        ("seeds_dataset.txt", None, "classification", (210, 7), 3, 0),
        ("processed.cleveland.data", None, "classification", (303, 13), 5, 6),
        ("auto-mpg.data", 0, "regression", (398, 7), 129, 6),
        ("airfoil_self_noise.dat", None, "regression", (1503, 5), 1456, 0),
    ],
)
def test_real_tables(shared_data, file, target, task, shape, classes, rows_with_gaps):
    data = load_dataset(shared_data / "tables" / file, target)
    assert (data.task, data.features.shape, len(set(data.target))) == (task, shape, classes)
    assert data.features.isna().any(axis=1).sum() == rows_with_gaps


def test_real_tables_with_awkward_rows_and_columns(shared_data):
    tables = shared_data / "tables"
    seeds = np.loadtxt(tables / "seeds_dataset.txt")
    np.testing.assert_allclose(load_dataset(tables / "seeds_dataset.txt").features, seeds[:, :-1])
    left_out = load_dataset(tables / "penguins_raw.csv", "Species").left_out
    assert {name: reason.split()[0] for name, reason in left_out.items()} == {
        "Sample Number": "identifiers",
        "Region": "constant",
        "Stage": "constant",
        "Individual ID": "identifiers",
        "Date Egg": "dates",
        "Comments": "free",
    }
    with pytest.raises(
        ValueError, match=r"last column, '8': identifiers.*--target, such as 0 \(18\.0"
    ):
        load_dataset(tables / "auto-mpg.data")
    with pytest.raises(ValueError, match="last column, 'Comments': free text"):
        load_dataset(tables / "penguins_raw.csv")
    assert "last column, 'year'" in load_dataset(tables / "penguins.csv").notes[0]


def test_a_surveys_second_header_is_no_class(shared_data):
    data = load_dataset(shared_data / "tables" / "steak-risk-survey.csv", "Do you eat steak?")
    assert set(data.target) == {"Yes", "No"}
    assert data.notes[0] == "Left out line 2: headings, not data."


def test_two_tables_in_one_file_stop_at_the_cell_that_is_wrong(shared_data):
    path = shared_data / "tables" / "Algerian_forest_fires_dataset_UPDATE.csv"
    with pytest.raises(ValueError, match=r"line 171, column 'DC': '14\.6 9' is not a number"):
        load_dataset(path)
    data = load_dataset(path, dialect=Dialect(missing=("14.6 9",)))
    assert (len(data.target), set(data.target)) == (244, {"fire", "not fire"})


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("c", [7] * N, "constant"),
        ("c", ["here"] * N, "constant"),
        ("c", [np.nan] * N, "empty"),
        ("c", np.arange(N)[::-1] + 100, "row numbers"),
        ("", np.arange(N) * 7, "row numbers"),
        ("PassengerId", np.arange(N) * 7 // 10, "identifiers"),
        ("c", [f"P{i:03}x{i}" for i in range(N)], "identifiers or names"),
        ("c", cycled("2024-01-31", "2024-02-01 10:00"), "dates"),
        ("c", cycled("31/01/2024", "1.2.2024", "3 Feb 2024", "Feb 4, 2024"), "dates"),
        ("c", cycled("3. März 2024", "4 février 2024", "5-gen-24"), "dates"),
        ("c", [f"row-{i * 37 % 101}" for i in range(N)], "identifiers or names"),
        ("start_date", 45_000 + np.arange(N) * 3, "dates"),
        ("c", [f"seen near the nest {i % 30} times" for i in range(N)], "free text"),
    ],
)
def test_useless_columns_are_left_out_with_the_reason(name, values, reason):
    data = read(**{name: values})
    assert list(data.features) == ["x"]
    assert [each[: len(reason)] for each in data.left_out.values()] == [reason]
    assert any(reason in note for note in data.notes)


@pytest.mark.parametrize(
    ("name", "values", "numeric"),
    [
        ("NO", np.arange(N) * 7 // 10, True),
        ("refractive index", 1 + np.arange(N) / 100, True),
        ("acid", np.arange(N) * 3, True),
        ("c", cycled("1.5", "-", "2.5", "None"), True),
        ("c", cycled("2", "3", "4", "5more"), False),
        ("c", cycled("-", "+"), False),
        ("year", np.arange(N) + 1950, True),
        ("age", np.arange(N) + 18, True),
        ("c", cycled("Group 1", "Group 2", "Group 3"), False),
        ("c", cycled("A320", "A330", "A380"), False),
        ("c", cycled("PAL0708", "PAL0809", "PAL0910"), False),
        ("c", cycled("1st", "2nd", "3rd", "4th"), False),
        ("c", cycled("$0 - $24,999", "$25,000 - $49,999", "$150,000+"), False),
        ("c", cycled(True, False), False),
        ("c", cycled("I agree with all of it", "I agree with none of it"), False),
    ],
)
def test_useful_columns_are_kept(name, values, numeric):
    assert (read(**{name: values}).features[name].dtype == float) == numeric


def test_options_overrule_the_choice_of_columns():
    options = {"ignore": ["X"], "numeric": ["id"], "categorical": [2]}
    data = read(options=options, id=np.arange(N), zone=cycled(1, 2, 3))
    assert data.features.to_dict("list") == {"id": list(range(N)), "zone": cycled("1", "2", "3")}
    assert data.left_out == {"x": "ignored on request"}
    assert read(x=np.arange(N), y=X).features["x"].tolist() == list(range(N))
    with pytest.raises(
        ValueError, match=r"no column to learn from\. Left out column 'x': constant"
    ):
        read(x=[1] * N)


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (cycled(0, 1), "classification"),
        (cycled(-0.5, 0.5), "classification"),
        (cycled(3, 5, 8), "classification"),
        (cycled(0.5, 1.5, 2.5), "regression"),
        (np.arange(N) ** 2, "regression"),
    ],
)
def test_a_numeric_target_says_what_was_assumed(y, task):
    data = read(y=y)
    assert data.task == task
    assert f"so {task} is assumed" in data.notes[0]


def test_fifty_numbered_classes_are_classes():
    frame = pd.DataFrame({"x": np.arange(500) / 7, "y": np.arange(500) % 50})
    assert load_dataset(frame).task == "classification"
    assert load_dataset(frame, task="regression").target.dtype == float


@pytest.mark.parametrize(
    ("written", "labels"),
    [
        (("0", "-1"), [0, -1]),
        (("01", "02"), ["01", "02"]),
        (("1.0", "2.50"), ["1.0", "2.50"]),
        (("TRUE", "FALSE"), ["TRUE", "FALSE"]),
        (("-", "+"), ["-", "+"]),
        (("None", "=1+1"), ["None", "=1+1"]),
        (("AA", "Aa", "aa"), ["AA", "Aa", "aa"]),
        (("yes", "no", "Yes", "NO", "yes", "no"), ["yes", "no"] * 3),
        (("1", "2", "1.0", "1"), [1, 2, 1, 1]),
        (("é", "e\u0301", "é", "x"), ["é", "é", "é", "x"]),
    ],
)
def test_labels_stay_as_written_and_spellings_of_one_are_merged(written, labels):
    assert read(y=cycled(*written)).target.tolist() == cycled(*labels)


@pytest.mark.parametrize("labels", [("a", "b"), ("1", "2"), ("1.5", "2.5", "3.5")])
def test_rows_without_a_target_are_left_out_and_named(labels):
    y = cycled(*labels)
    y[3], y[8] = "?", "-" if labels[0] != "a" else ""
    data = read(y=y)
    assert data.left_out_lines == (5, 10)
    assert data.features["x"].tolist() == np.delete(X, [3, 8]).tolist()
    assert "Left out 2 rows (lines 5, 10): no target." in data.notes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": ["a"] * N}, "one value only, 'a'"),
        ({"y": [f"name {i}a" for i in range(N)]}, "identifiers or names.*such as 'x'"),
        ({"y": X, "task": "classification"}, "nearly a class for every row"),
        ({"task": "regression"}, "line 2, column 'y': 'a' is not a number"),
        ({"target": "sise", "size": X}, "Unknown column 'sise'. Did you mean 'size'"),
        ({"target": "2"}, "index from 0 to 1, got '2'"),
        ({"task": "clustering"}, "Unknown task"),
    ],
)
def test_a_bad_target_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        read(**arguments)


def test_the_held_out_quarter_is_seeded_and_leaves_every_class_a_training_row():
    y = np.repeat(list("abcde"), [60, 20, 1, 2, 1])
    for seed in range(10):
        train, test = hold_out(y, True, seed)
        assert sorted([*train, *test]) == list(range(len(y)))
        assert set(y[train]) == set(y)
        assert ((y[test] == "a").sum(), (y[test] == "b").sum()) == (15, 5)
        assert set(y[sample_rows(y, train, 8, True, seed)]) == set(y)
    assert hold_out(y, True, 1)[1].tolist() == hold_out(y, True, 1)[1].tolist() != test.tolist()
    with pytest.raises(ValueError, match="at least 8 rows, got 7"):
        hold_out(np.arange(7.0), False, 0)


def test_the_encoder_learns_from_its_training_rows_only():
    train = pd.DataFrame(
        {
            "colour": ["red"] * 3 + ["blue"] * 3 + ["pink"],
            "size": [1, 2, 3, np.nan, 9, 9, 1],
            "ripe": ["yes"] * 5 + ["no"] * 2,
        }
    )
    encoder = TableEncoder().fit(train)
    test = pd.DataFrame(
        {"ripe": ["no", "yes", None], "colour": ["red", "pink", "teal"], "size": [np.nan, 50, 60]}
    )
    assert encoder.get_feature_names_out() == ["size", "colour=blue", "colour=red", "ripe=no"]
    assert encoder.transform(test).tolist() == [[2.5, 0, 1, 1], [50, 0, 0, 0], [60, 0, 0, 0]]


AMOUNTS = [(-1) ** (i % 3 == 0) * (5 + i**2 * 91.0) for i in range(N)]


@pytest.mark.parametrize(
    ("positive", "negative"),
    [
        ("${:,.2f}", "(${:,.2f})"),
        ("$ {:,.2f}", "$ ({:,.2f})"),
        ("USD {:.0f}", "USD -{:.0f}"),
        ("{:.0f} USD", "({:.0f} USD)"),
        ("₹{:.0f}", "-₹{:.0f}"),
        ("Rs.{:.0f}", "Rs.-{:.0f}"),
        ("R$ {:.1f}", "R$ {:.1f}-"),
        ("{:.0f}円", "-{:.0f}円"),
        ("{:.0f} m²", "-{:.0f} m²"),
    ],
)
def test_numbers_with_a_shared_mark_are_numbers(positive, negative):
    written = [(negative if each < 0 else positive).format(abs(each)) for each in AMOUNTS]
    assert read(price=written).features["price"].tolist() == AMOUNTS
    data = read(y=written)
    assert (data.task, data.target.tolist()) == ("regression", AMOUNTS)


@pytest.mark.parametrize(
    ("written", "values"),
    [
        (("USD 5", "USD 6", "USD 7"), (5, 6, 7)),
        (("CHF5", "CHF20", "CHF100"), (5, 20, 100)),
        (("kr 5", "kr 20", "kr 100"), (5, 20, 100)),
        (("₹5", "₹6"), (5, 6)),
        (("₹1,20,000", "₹999", "12"), (120_000, 999, 12)),
    ],
)
def test_a_few_whole_amounts_are_no_categories(written, values):
    assert read(price=cycled(*written)).features["price"].tolist() == cycled(*values)


@pytest.mark.parametrize(
    "forms", [("${}", "€{}"), ("{} kg", "{} g"), ("USD {}", "USD {}", "EUR {}")]
)
def test_amounts_in_several_units_stop_by_name(forms):
    with pytest.raises(ValueError, match=r"column 'price': .* is not a number"):
        read(price=[form.format(3 * i) for i, form in enumerate(cycled(*forms))])


def test_a_code_is_an_amount_on_request():
    data = read(price=cycled("Rp5000", "Rp7500", "Rp9000"), options={"numeric": ["price"]})
    assert data.features["price"].tolist() == cycled(5_000, 7_500, 9_000)


def test_na_is_a_class_among_codes_and_a_question_where_it_is_common():
    assert read(y=cycled("EU", "NA", "AS")).target.tolist() == cycled("EU", "NA", "AS")
    assert read(y=cycled("EU", "NA")).target.tolist() == cycled("EU", "NA")
    assert set(read(y=cycled("0", "NA", "1"), task="classification").target) == {0, 1}
    regions = cycled("EMEA", "NA", "APAC")
    with pytest.raises(ValueError, match=r"is 'NA' in 13 rows.*--missing NA.*--categorical 'y'"):
        read(y=regions)
    assert read(y=regions, options={"categorical": ["y"]}).target.tolist() == regions
    assert len(read(y=regions, options={"dialect": Dialect(missing=("NA",))}).target) == N - 13
    assert read(y=["NA", *cycled("M", "F")[1:]]).left_out_lines == (2,)
    assert set(read(y=cycled("EU", None, "AS")).target) == {"EU", "AS"}


def test_a_column_of_labels_alone_keeps_every_row():
    labels, task = load_target(pd.DataFrame({"y": cycled("a", "b")}), None, None)
    assert (labels.tolist(), task) == (cycled("a", "b"), "classification")
    with pytest.raises(ValueError, match="has no target in line 4"):
        load_target(pd.DataFrame({"y": ["a", "b", None, "a"]}), "y", None)


def test_a_repeated_header_is_no_class_in_a_table_of_words():
    y = [*cycled("a", "b")[:20], "y", *cycled("a", "b")[21:]]
    colour = [*cycled("red", "blue", "pink")[:20], "colour", *cycled("red", "blue")[21:]]
    assert set(load_dataset(pd.DataFrame({"colour": colour, "y": y})).target) == {"a", "b"}
    ticked = pd.DataFrame({"tea": cycled("tea", None, "tea"), "milk": cycled("milk", "no")})
    assert len(load_dataset(ticked).target) == N
