"""Rows of sums and means are left out, and rows of data never are."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from qiskit_learnobs.tables import learn_schema, load_dataset, read_like


def birds(rows=36):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "kind": np.repeat(["tern", "gull", "skua"], rows // 3),
            "bill": rng.normal(44, 5, rows).round(1),
            "wing": rng.integers(170, 230, rows),
            "sex": rng.choice(["f", "m"], rows),
            "mass": rng.integers(108, 252, rows) * 25.0,
        }
    )
    frame.loc[4, "bill"] = np.nan
    return frame


def summary(frame, how, digits=2, only=None, **labels):
    numbers = frame[only or frame.select_dtypes("number").columns]
    return numbers.agg([how]).round(digits).assign(**labels)


def with_subtotals(frame, *hows, **labels):
    groups = [group for _, group in frame.groupby(np.arange(len(frame)) * 3 // len(frame))]
    return [part for g in groups for part in (g, *(summary(g, how, **labels) for how in hows))]


def mean_of_all(*parts):
    return [*parts, summary(pd.concat(parts), "mean", kind="Mean")]


REPORTS = {
    "sums without a label": lambda f: [f, summary(f, "sum")],
    "Summe": lambda f: [f, summary(f, "sum", kind="Summe")],
    "one sum": lambda f: [f, summary(f, "sum", only=["mass"], kind="合計")],
    "a label among numbers": lambda f: [f, summary(f, "sum", bill="Итого")],
    "rounded means": lambda f: [f, summary(f, "mean", 1, kind="Moyenne")],
    "sums, then means": lambda f: [f, summary(f, "sum"), summary(f, "mean")],
    "means, then sums": lambda f: [f, summary(f, "mean"), summary(f, "sum")],
    "a mean that counts the sums": lambda f: mean_of_all(f, summary(f, "sum")),
    "sums first": lambda f: [summary(f, "sum", kind="All"), f],
    "subtotals": lambda f: with_subtotals(f, "sum", kind="Subtotal"),
    "subtotals and a total": lambda f: [*with_subtotals(f, "sum"), summary(f, "sum")],
    "means and sums of groups": lambda f: with_subtotals(f, "mean", "sum"),
    "sums and means of groups": lambda f: with_subtotals(f, "sum", "mean"),
}


@pytest.mark.parametrize("report", REPORTS)
@pytest.mark.parametrize("source", ["birds", "penguins"])
def test_sums_and_means_are_left_out_and_named(request, source, report):
    frame = birds()
    if source == "penguins":
        frame = pd.read_csv(request.getfixturevalue("shared_data") / "tables" / "penguins.csv")
        frame = frame.rename(columns={"species": "kind", "bill_length_mm": "bill"})
        frame = frame.rename(columns={"body_mass_g": "mass"})
    clean = load_dataset(frame, "mass")
    data = load_dataset(pd.concat(REPORTS[report](frame))[frame.columns], "mass")
    assert data.features.reset_index(drop=True).equals(clean.features.reset_index(drop=True))
    assert data.target.tolist() == clean.target.tolist()
    assert data.notes[0].endswith("sums or means of other rows.")


@pytest.mark.parametrize("report", ["sums, then means", "subtotals and a total"])
def test_a_table_of_numbers_alone_needs_no_label_on_them(report):
    frame = pd.DataFrame(np.random.default_rng(1).normal(3, 2, (90, 4)).round(3)).add_prefix("x")
    frame["y"] = np.arange(90) % 2
    data = load_dataset(pd.concat(REPORTS[report](frame)))
    assert data.task == "classification"
    assert data.target.astype(float).tolist() == frame["y"].tolist()


def test_a_total_that_does_not_add_up_stops_by_its_line():
    frame = birds()
    with pytest.raises(ValueError, match="line 36 looks like a total"):
        load_dataset(pd.concat([frame[2:], summary(frame, "sum", kind="Total")]), "mass")


def test_a_subtotal_gets_no_prediction_and_keeps_its_place():
    frame = birds()
    schema = learn_schema(load_dataset(frame, "kind"))
    rows = read_like(schema, pd.concat(with_subtotals(frame, "sum")))
    assert rows.slots.tolist() == [i + i // 12 for i in range(36)]


def coincidences():
    counted = np.arange(12.0)
    yield {"x": counted, "z": 2.5371 * counted, "y": 7 * counted}  # 0 + 1 + 2 = 3
    long = np.arange(500.0)
    yield {"a": long / 2, "b": 2 * long, "c": np.where(long == 3, np.nan, 3 * long), "y": 5 * long}
    yield {"x": [1, 2, 4, 8, 16, 32, 63], "z": [5, 3, 8, 1, 9, 4, 7], "y": [2, 9, 4, 7, 1, 8, 3]}
    corners = np.array([*product([100, 200], [1, 2], [0.25, 1]), (150, 1.5, 0.625)])
    yield dict(zip("abc", corners.T, strict=True)) | {"y": corners @ [1, 10, 8]}  # and the centre
    imputed = birds().dropna()
    yield pd.concat([imputed, summary(imputed, "mean", kind="gull", sex="f")])
    yield pd.concat([imputed, imputed.tail(1).assign(kind="Total", mass=99_000)])


@pytest.mark.parametrize("columns", list(coincidences()))
def test_data_that_looks_like_a_total_is_kept(columns):
    frame = pd.DataFrame(columns)
    assert len(load_dataset(frame, task="regression").target) == len(frame)


def test_no_row_of_small_whole_numbers_is_lost_by_chance():
    rng = np.random.default_rng(0)
    for rows, width, mean in product([8, 20, 300], [1, 2, 4], [0.5, 2, 20] * 3):
        frame = pd.DataFrame(rng.poisson(mean, (rows, width))).add_prefix("x")
        frame["z"], frame["y"] = frame["x0"] * 2.5371, frame["x0"] + np.arange(rows) % 2
        frame["x0"] = frame["x0"].mask(rng.random(rows) < 0.05)
        assert len(load_dataset(frame, "y", "regression", numeric=["z"]).target) == rows
