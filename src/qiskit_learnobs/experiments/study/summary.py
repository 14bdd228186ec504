"""Means and paired differences with their intervals, and the shots that a score needs."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from qiskit_learnobs.errors import check_choice

SHOT_SETTINGS = ("shots", "max_shots", "predict_shots")
COSTS = ("fit_jobs", "fit_shots", "fit_qpu_seconds", "test_shots", "test_qpu_seconds")


def settings_of(table: pd.DataFrame) -> list[str]:
    """The columns that say what was run: all those before ``seed``."""
    if not isinstance(table, pd.DataFrame) or not {"seed", "score"} <= set(table.columns):
        raise ValueError("table must be what run_study returned, with columns seed and score.")
    return list(table.columns[: table.columns.get_loc("seed")])


def summarize(table: pd.DataFrame, confidence: float = 0.95) -> pd.DataFrame:
    """One row for each combination of settings, over its seeds.

    ``score`` is the mean, and ``low`` and ``high`` are ``mean ∓ t·s/√seeds`` with Student's t.
    ``gain`` is the score less the baseline's on the same split, with its own paired interval.
    Costs are means. Failed tasks are counted in ``failed`` and left out of all the rest.

    Repeats share their split, so they are averaged within each seed first, and ``repeat_std`` is
    their standard deviation. With one seed alone, the interval is over its repeats.
    """
    if not isinstance(confidence, Real) or not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, got {confidence!r}.")
    settings, scored = settings_of(table), table["score"].notna()
    values = table.reindex(columns=["score", "baseline_score", *COSTS]).astype(float).where(scored)
    values["gain"] = values["score"] - values["baseline_score"]

    def by(frame: Any, *more: str) -> Any:
        return frame.groupby([table[key] for key in (*settings, *more)], dropna=False, sort=False)

    unit = "repeat" if "repeat" in table and table["seed"].nunique() == 1 else "seed"
    once = ~table.duplicated([*settings, unit])
    groups = by(by(values, unit).transform("mean").where(once))
    mean = groups.mean()
    margin = stdtrit(groups.count() - 1, (1 + confidence) / 2) * groups.sem()
    columns = {
        "seeds": by(table["seed"].where(scored)).nunique(),
        "failed": by(~scored).sum(),
        "score": mean["score"],
        "low": (mean - margin)["score"],
        "high": (mean + margin)["score"],
        "baseline_score": mean["baseline_score"],
        "gain": mean["gain"],
        "gain_low": (mean - margin)["gain"],
        "gain_high": (mean + margin)["gain"],
    }
    if "repeat" in table:
        columns["repeat_std"] = by(by(values["score"], "seed").transform("var")).mean() ** 0.5
    return pd.DataFrame({**columns, **{cost: mean[cost] for cost in COSTS}}).reset_index()


def compare(
    table: pd.DataFrame, first: Any, second: Any, by: str | None = None, confidence: float = 0.95
) -> pd.DataFrame:
    """The score of ``first`` less that of ``second``, for each combination of the other settings.

    They are two variants, or two values of the swept key ``by``. Rows are paired by seed and
    repeat, so that the luck of a split, which both share, leaves the interval from ``low`` to
    ``high``. A pair in which either has failed is left out.
    """
    settings = settings_of(table)
    by = setting_with(table[settings], first, second, by)
    shared = [key for key in (*settings, "seed", "repeat") if key in table and key != by]
    ours, theirs = (table[_is(table[by], value)] for value in (first, second))
    other = theirs[[*shared, "score"]].rename(columns={"score": "baseline_score"})
    pairs = ours[[*shared, "score"]].merge(other.dropna(subset="baseline_score"))
    names = {"score": "first", "baseline_score": "second", "gain": "difference"}
    names |= {"gain_low": "low", "gain_high": "high"}
    kept = [key for key in settings if key != by]
    return summarize(pairs, confidence)[[*kept, "seeds", *names]].rename(columns=names)


def setting_with(settings: pd.DataFrame, first: Any, second: Any, by: str | None = None) -> str:
    """The column of ``settings`` that takes both values. It is ``by``, if that is given."""
    keys = list(settings) if by is None else [check_choice("by", by, list(settings))]
    found = [k for k in keys if _is(settings[k], first).any() and _is(settings[k], second).any()]
    if not found or first == second:
        known = (f"{k}: {', '.join(map(str, settings[k].unique()))}" for k in keys)
        raise ValueError(
            f"{first!r} and {second!r} must be two values of one setting. The study has "
            f"{'; '.join(known)}."
        )
    if len(found) > 1:
        raise ValueError(f"{' and '.join(found)} each take both values. Name one, as 'by'.")
    return found[0]


def _is(column: pd.Series, value: Any) -> pd.Series:
    """Where ``column`` holds ``value``, which may be text from the command line."""
    if value is None or value == "null":
        return column.isna()
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    return (column.astype(str) == str(value)) | (numbers == pd.to_numeric(value, errors="coerce"))


def shot_setting(table: pd.DataFrame) -> str | None:
    """The first of shots, max_shots and predict_shots that the study sweeps."""
    swept = table[settings_of(table)].nunique(dropna=False)
    return next((key for key in SHOT_SETTINGS if swept.get(key, 0) > 1), None)


def shots_needed(
    table: pd.DataFrame, score: float, over: str | None = None, confidence: float = 0.95
) -> pd.DataFrame:
    """The fewest shots that reach ``score``, for each combination of the other settings.

    ``over`` is "shots", "max_shots" or "predict_shots"; by default, the first that was swept. A
    count suffices if the lower end of its interval reaches ``score``, and those of all larger
    counts do too, so that one lucky point decides nothing. Returns the rows of `summarize` at
    those counts, cheapest first. Where none suffices, ``reached`` is False and the row is that of
    the largest count.
    """
    check_score(score)
    summary = summarize(table, confidence)
    over = over or shot_setting(table)
    if over not in settings_of(table):
        raise ValueError(f"The study must sweep {over or 'shots, max_shots or predict_shots'}.")
    check_choice("over", over, SHOT_SETTINGS)
    sampled = summary[summary[over].notna() & (summary["seeds"] > 0)].sort_values(over)
    if sampled["low"].isna().all():
        raise ValueError("An interval needs results from at least 2 seeds or repeats.")
    others = [key for key in settings_of(table) if key != over]
    chosen = []
    for _, curve in grouped(sampled, others):
        from_here_on = np.logical_and.accumulate((curve["low"] >= score).to_numpy()[::-1])[::-1]
        chosen.append(curve.index[from_here_on.argmax() if from_here_on.any() else -1])
    answer = summary.loc[chosen]
    answer.insert(len(others) + 1, "reached", answer["low"] >= score)
    order = ["reached", *(["test_shots"] if over == "predict_shots" else []), "fit_shots"]
    ascending = [key != "reached" for key in order]
    return answer.sort_values(order, ascending=ascending, kind="stable", ignore_index=True)


def check_score(score: Any) -> None:
    """Refuse a target that no score can be, such as 95 for 95%."""
    if isinstance(score, bool) or not isinstance(score, Real) or not -np.inf < float(score) <= 1:
        raise ValueError(f"The score to reach must be at most 1, such as 0.95; got {score!r}.")


def grouped(frame: pd.DataFrame, keys: Sequence[str]) -> list[tuple[Any, pd.DataFrame]]:
    """``frame`` split by ``keys`` in order of appearance, with missing values as a group."""
    if not keys:
        return [((), frame)] if len(frame) else []
    return list(frame.groupby(list(keys), dropna=False, sort=False))
