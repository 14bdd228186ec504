"""A study's scores against a setting or a cost, and a scan of gradient variances."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from qiskit_learnobs.errors import check_choice
from qiskit_learnobs.experiments.study.summary import (
    COSTS,
    SHOT_SETTINGS,
    grouped,
    settings_of,
    shot_setting,
    summarize,
)
from qiskit_learnobs.files import PathLike
from qiskit_learnobs.plots.canvas import (
    DASHES,
    axes_or_new,
    font_size,
    legend_below,
    literal,
    look,
    new_axes,
    set_spaced_ticks,
    write_figure,
)

# The counts and costs, which get a logarithmic axis.
AXIS_NAMES = {
    "shots": "shots per circuit",
    "max_shots": "cap on the fit's shots",
    "predict_shots": "prediction shots per circuit",
    "train_rows": "training rows",
    "fit_jobs": "jobs of the fit",
    "fit_shots": "shots of the whole fit",
    "fit_qpu_seconds": "QPU seconds to fit (estimated unless on IBM)",
    "test_shots": "shots of the whole prediction",
    "test_qpu_seconds": "QPU seconds to test (estimated unless on IBM)",
}
SCAN_AXES = ("qubits", "layers", "locality")

_BARS: dict[str, Any] = {"markersize": 3.5, "capsize": 1.5, "elinewidth": 0.7, "linewidth": 1}
_BASELINE: dict[str, Any] = {"linestyle": ":", "linewidth": 1.1}


def write_study_plots(table: pd.DataFrame, folder: PathLike) -> list[Path]:
    """Write a study's pictures as PNG and PDF, and return their paths.

    They show the scores against the swept setting and, if any cost something, against QPU seconds.
    Each metric has a panel of its own.
    """
    parts = [part for _, part in grouped(table, ["metric"]) if part["score"].notna().any()]
    cost = "test_qpu_seconds" if shot_setting(table) == "predict_shots" else "fit_qpu_seconds"
    figures: dict[str, str | None] = {"scores": None} if parts else {}
    if parts and (table[cost] > 0).any():
        figures["costs"] = cost
    written = []
    for name, x in figures.items():
        axes = new_axes(len(parts))
        for part, ax in zip(parts, axes, strict=True):
            plot_study(part, ax, x)
        written += write_figure(axes[0], folder, name)
    return written


def plot_study(
    table: pd.DataFrame, ax: Axes | None = None, x: str | None = None, confidence: float = 0.95
) -> Axes:
    """Draw the mean score with its interval, a line for each combination of the other settings.

    ``x`` is a swept setting, or a cost such as "fit_shots" or "fit_qpu_seconds"; by default, the
    shots that were swept. Runs without a number there, such as exact ones, have a place of their
    own at the right. A dotted line is the classical baseline.
    """
    summary, settings = summarize(table, confidence), settings_of(table)
    varying = [key for key in settings if table[key].nunique(dropna=False) > 1]
    x = check_choice("x", x or _usual_axis(table, varying or settings), [*settings, *COSTS])
    along = x
    if x in COSTS:
        of_test = "predict_shots" in varying and x.startswith("test")
        along = "predict_shots" if of_test else shot_setting(table) or x
    others = [key for key in varying if key != along]
    summary = summary[summary["seeds"] > 0]
    if summary.empty:
        raise ValueError("There is nothing to draw: no task of this study has a score.")
    ax = axes_or_new(ax)
    points = _placed(ax, summary, x)
    names = pd.DataFrame({key: _names(summary, key) for key in others}, summary.index)
    curves = grouped(points.assign(**names), others)
    styles, handles = _styles([values for values, _ in curves], others)
    for number, ((values, curve), style) in enumerate(zip(curves, styles, strict=True)):
        aside = (number - (len(curves) - 1) / 2) / len(curves)
        _draw_curve(ax, curve, aside, style | {"label": ", ".join(values)})
    if _draw_baselines(ax, [curve for _, curve in curves], styles):
        handles.append(Line2D([], [], color="0.2", label="classical baseline", **_BASELINE))
    if summary["score"].max() <= 1:
        ax.set_ylim(top=min(ax.get_ylim()[1], 1 + 0.03 * np.ptp(ax.get_ylim())))
    ax.set_xlabel(_axis_name(x, settings))
    metrics = table["metric"].unique()
    metric = _in_words(metrics[0]) if len(metrics) == 1 else "score"
    ax.set_ylabel(fill(f"test {metric}, {confidence:.0%}\N{NO-BREAK SPACE}interval", 30))
    legend_below(ax, handles)
    return ax


def plot_gradient_variance(scan: pd.DataFrame, ax: Axes | None = None, x: str = "qubits") -> Axes:
    """Draw a `plateau_scan` against "qubits", "layers" or "locality", with standard errors."""
    others = [key for key in SCAN_AXES if key != check_choice("x", x, SCAN_AXES)]
    ax = axes_or_new(ax)
    for number, (values, curve) in enumerate(grouped(scan, others)):
        label = ", ".join(f"{key}: {value}" for key, value in zip(others, values, strict=True))
        places = curve[x].where(curve[x] != "global", curve["qubits"]).astype(int)
        ax.errorbar(places, curve["variance"], curve["error"], label=label, **look(number), **_BARS)
    ax.set(xlabel=x, ylabel="variance of a derivative", yscale="log")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    legend_below(ax)
    return ax


def _usual_axis(table: pd.DataFrame, keys: Sequence[str]) -> str:
    counts = [key for key in keys if key in AXIS_NAMES]
    others = [key for key in keys if key not in ("scoring", "defaults")]
    return shot_setting(table) or (counts or others or keys)[-1]


def _axis_name(x: str, settings: Sequence[str]) -> str:
    name = AXIS_NAMES.get(x, _in_words(x))
    return f"training {name}" if x == "shots" and "predict_shots" in settings else name


def _in_words(key: str) -> str:
    return key.removeprefix("backend.").replace("_", " ").replace(".", "'s ")


def _names(summary: pd.DataFrame, key: str) -> pd.Series:
    """Each row's value of ``key`` in words. What None meant is read from what it cost."""
    unset: Any = {"train_rows": "all", "max_shots": "no cap"}.get(key, "default")
    if key in (*COSTS, "shots", "predict_shots"):
        shots = summary["test_shots" if key.startswith(("test", "predict")) else "fit_shots"]
        unset = np.select([summary["fit_jobs"] == 0, shots == 0], ["all", "exact"], "auto")
    values = summary[key].where(summary[key] != 0) if key in COSTS else summary[key]
    return values.astype(object).map(_shown).where(values.notna(), unset)


def _shown(value: Any) -> str:
    if isinstance(value, bool | np.bool_) or not isinstance(value, int | float | np.number):
        return literal(value)
    return f"{value / 1e6:g}M" if value >= 1e6 and not float(value) % 1e5 else f"{value:,.10g}"


def _placed(ax: Axes, summary: pd.DataFrame, x: str) -> pd.DataFrame:
    """Set the axis up, and add each row's ``place`` on it.

    A row that is named, and not counted, also has a ``width`` that it shares with the other
    curves' rows of that name.
    """
    values, names = summary[x], _names(summary, x)
    if x in AXIS_NAMES and (counts := values.astype(float).where(values.fillna(0) > 0)).any():
        return summary.assign(**_logarithmic(ax, counts, names, swept=x not in COSTS))
    if x not in AXIS_NAMES and values.dtype.kind in "iuf" and values.notna().all():
        if values.min() > 0 and values.max() >= 100 * values.min():
            return summary.assign(**_logarithmic(ax, values.astype(float), names, swept=True))
        set_spaced_ticks(ax, _ends_first(values.astype(float)))
        return summary.assign(place=values.astype(float), width=0.0)
    codes, labels = names.factorize()
    letters = int(ax.bbox.width / ax.figure.dpi * 72 / (0.55 * font_size(ax)) / len(labels)) - 1
    if max(len(word) for label in labels for word in label.split() or [""]) <= letters:
        ax.set_xticks(range(len(labels)), [fill(label, letters) for label in labels])
    else:
        slanted: dict[str, Any] = {
            "rotation": 40 if len(labels) <= 10 else 90,
            "rotation_mode": "xtick",
        }
        wrapped = [fill(label, 18 if len(labels) <= 5 else 36) for label in labels]
        ax.set_xticks(range(len(labels)), wrapped, **slanted)
    ax.set_xlim(-0.5, len(labels) - 0.5)
    return summary.assign(place=codes.astype(float), width=0.6)


def _logarithmic(ax: Axes, counts: pd.Series, names: pd.Series, swept: bool) -> dict[str, Any]:
    ax.set_xscale("log")
    least, most = counts.min(), counts.max()
    step = max(most / least, 10) ** 0.2  # a factor: from the largest count to the first name
    unset = names[counts.isna()].unique()
    slots = {name: most * step ** (number + 1.3) for number, name in enumerate(unset)}
    ticks = _ends_first(counts.dropna()) if swept else _round_numbers(least, most, step**0.25)
    set_spaced_ticks(ax, {place: name for name, place in slots.items()} | ticks)
    ax.set_xlim(
        least / step**0.25, max(slots.values()) * step**0.55 if slots else most * step**0.25
    )
    if slots:
        ax.axvline(most * step**0.65, color="0.75", linewidth=0.6)
    places = counts.fillna(names.map(slots).astype(float))
    return {"place": places, "width": counts.isna() * places * 0.7 * np.log(step)}


def _ends_first(values: pd.Series) -> dict[float, str]:
    places = np.unique(values).tolist()
    tens = [place for place in places if place > 0 and not np.log10(place) % 1]
    return {place: _shown(place) for place in (places[0], places[-1], *tens, *places)}


def _round_numbers(least: float, most: float, margin: float) -> dict[float, str]:
    powers = range(int(np.floor(np.log10(least))) - 1, int(np.log10(most)) + 2)
    digits = (1,) if most > 300 * least else (1, 3) if most > 20 * least else (1, 2, 5, 3, 7)
    places = (float(f"{digit}e{power}") for digit in digits for power in powers)
    return {place: _shown(place) for place in places if least / margin <= place <= most * margin}


def _styles(curves: Sequence[tuple[str, ...]], keys: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """Each curve's style, and the legend's entries.

    The first setting picks the colour and the marker. The others pick the dashes and the marker's
    filling, so the legend needs an entry for each value, and not for each combination.
    """
    firsts = list(dict.fromkeys(values[:1] for values in curves))
    rests = list(dict.fromkeys(values[1:] for values in curves))

    def line(number: int) -> dict[str, Any]:
        filling = {"markerfacecolor": "white"} if number % 2 else {}
        return {"linestyle": DASHES[number % len(DASHES)], **filling}

    def entry(values: Sequence[str], names: Iterable[str], **style: Any) -> Line2D:
        label = ", ".join(map(_labelled, names, values, strict=False)) or "learned model"
        return Line2D([], [], label=fill(label, 44), markersize=3.5, linewidth=1, **style)

    handles = [entry(first, keys, **look(number)) for number, first in enumerate(firsts)]
    if len(keys) > 1:
        plain = {"color": "0.2", "marker": "o"}
        handles += [entry(rest, keys[1:], **plain, **line(n)) for n, rest in enumerate(rests)]
    styles = [look(firsts.index(values[:1])) | line(rests.index(values[1:])) for values in curves]
    return styles, handles


def _labelled(key: str, value: str) -> str:
    """``value`` with its setting's name, unless it speaks for itself."""
    if key in ("data", "variant", "scoring") or (key == "shots" and value == "exact"):
        return value
    name = _in_words(key)
    return f"{value} {name}" if key in SHOT_SETTINGS and value[0].isdigit() else f"{name}: {value}"


def _draw_curve(ax: Axes, curve: pd.DataFrame, aside: float, style: dict[str, Any]) -> None:
    """Counted rows are joined by a line. Named ones stand alone, ``aside`` of their width."""
    for is_named, part in curve.sort_values("place").groupby(curve["width"] > 0):
        places = (part["place"] + aside * part["width"]).to_numpy()
        margin = (part["high"] - part["score"]).fillna(0).to_numpy()
        own = style | {"linestyle": "none"} if is_named else style
        ax.errorbar(places, part["score"].to_numpy(), margin, **_BARS, **own)


def _draw_baselines(ax: Axes, curves: Sequence[pd.DataFrame], styles: Sequence[Any]) -> bool:
    """Draw each different baseline once, and say whether there is any."""
    different: dict[tuple[float, ...], tuple[pd.DataFrame, Any]] = {}
    for curve, style in zip(curves, styles, strict=True):
        known = curve.dropna(subset="baseline_score").sort_values("place")
        if levels := tuple(known["baseline_score"].round(9).unique()):
            different.setdefault(levels, (known, style))
    for levels, (curve, style) in different.items():
        own: dict[str, Any] = _BASELINE | {"color": style["color"] if len(different) > 1 else "0.2"}
        if len(levels) == 1:
            ax.axhline(levels[0], **own)
            continue
        counted, named = curve[curve["width"] == 0], curve[curve["width"] > 0]
        ax.plot(counted["place"], counted["baseline_score"], **own)
        reach = named["width"] / 2
        ax.hlines(named["baseline_score"], named["place"] - reach, named["place"] + reach, **own)
    return bool(different)
