from itertools import pairwise, product

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from qiskit_learnobs.experiments.diagnostics import plateau_scan
from qiskit_learnobs.experiments.study import run_study, summarize
from qiskit_learnobs.plots import plot_gradient_variance, plot_study
from qiskit_learnobs.plots.canvas import new_axes


@pytest.fixture(scope="module")
def table():
    study = {
        "data": {"name": "moons", "train_rows": 40, "test_rows": 50},
        "model": {"circuit": "layered", "solver": "observable"},
        "variants": {"$x_$": {"observable": "local"}, "_two": {"observable": "diagonal"}},
        "sweep": {"shots": [64, 4, None]},
        "seeds": 2,
    }
    return run_study(study, workers=1)


@pytest.mark.parametrize("x", [None, "fit_qpu_seconds"])
def test_each_variant_is_a_line_of_means_with_its_intervals(ax, table, x):
    plot_study(table, ax, x).figure.draw_without_rendering()
    rows = summarize(table).iloc[[4, 3]]
    line, _, (bars,) = ax.containers[2]
    assert line.get_xydata().tolist() == rows[[x or "shots", "score"]].to_numpy().tolist()
    assert bars.get_segments()[0][:, 1] == pytest.approx(rows.iloc[0][["low", "high"]].tolist())
    exact, _, (bars,) = ax.containers[3]
    assert exact.get_xdata()[0] > line.get_xdata().max()
    assert bars.get_segments()[0][:, 1] == pytest.approx(
        summarize(table).loc[5, ["low", "high"]].tolist()
    )
    assert ax.get_xticklabels()[-1].get_text() == "exact"


def crowded(x, values):
    """Three observables × two solvers, against ``x``."""
    rng = np.random.default_rng(0)
    combinations = product(["local", "diagonal", "pairs"], ["observable", "alternating"], values)
    rows = [
        {"data": "moons", "observable": observable, "solver": solver, x: value, "seed": seed}
        | {"metric": "accuracy", "score": rng.uniform(0.8, 1), "baseline_score": 0.9}
        | {"fit_jobs": 1, "fit_shots": int(value is not None)}
        for observable, solver, value in combinations
        for seed in range(2)
    ]
    return pd.DataFrame(rows)


@pytest.mark.parametrize("own_axes", [False, True])
@pytest.mark.parametrize(
    ("x", "values"),
    [
        ("shots", [1, 10, 20, 50, 1_000, 1_024, 4_096, 100_000, None]),
        ("backend.gate_error", [0, 0.0001, 0.001, 0.003, 0.03]),
        ("variant", ["fixed Z", "learned, one optimiser", "learned, two optimisers"]),
    ],
)
def test_a_crowded_figure_is_legible_in_one_column_and_in_grey(x, values, own_axes):
    ax = Figure((3.4, 3.2), layout="constrained").subplots() if own_axes else new_axes()[0]
    plot_study(crowded(x, values), ax).figure.draw_without_rendering()
    ticks = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert len(ticks) >= 2 and all(left.x1 < right.x0 for left, right in pairwise(ticks))
    legend, whole = ax.get_legend().get_window_extent(), ax.figure.bbox
    assert legend.y1 < ax.xaxis.label.get_window_extent().y0
    assert ax.figure.get_figwidth() == 3.4 and legend.x0 >= 0 and legend.y0 >= 0
    assert ax.bbox.width > 0.7 * whole.width and ax.bbox.height > whole.height / 3
    lines = [container[0] for container in ax.containers]
    assert len({(line.get_marker(), line.get_markerfacecolor() == "white") for line in lines}) == 6


@pytest.mark.parametrize(
    ("jobs", "shots", "word"), [(1, 0, "exact"), (1, 1_024, "auto"), (0, 0, "all")]
)
def test_only_a_run_without_shots_is_called_exact(ax, jobs, shots, word):
    table = crowded("shots", [8, None]).assign(fit_jobs=jobs, fit_shots=shots)
    plot_study(table, ax, "observable")
    labels = " ".join(text.get_text() for text in ax.get_legend().get_texts())
    assert word in labels and "None" not in labels


def test_a_baseline_that_follows_the_axis_is_a_curve(ax):
    table = crowded("train_rows", [10, 100])
    plot_study(table.assign(baseline_score=table["train_rows"] / 200), ax)
    (dotted,) = [line for line in ax.lines if line.get_linestyle() == ":"]
    assert dotted.get_xydata().tolist() == [[10, 0.05], [100, 0.5]]


def test_names_can_be_the_axis(ax, table):
    plot_study(table, ax, "variant").figure.draw_without_rendering()
    assert (len(ax.get_xticks()), len(ax.containers)) == (2, 3)
    with pytest.raises(ValueError, match="Did you mean 'fit_shots'"):
        plot_study(table, ax, "fit_shot")


def test_a_global_observable_is_placed_at_the_number_of_qubits(ax):
    scan = plateau_scan(3, 1, [1, "global"], samples=10)
    line = plot_gradient_variance(scan, ax, "locality").containers[0][0]
    assert line.get_xydata().tolist() == [[1, scan["variance"][0]], [3, scan["variance"][1]]]
