from io import StringIO

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from qiskit_learnobs.experiments.study import compare, run_study, shots_needed, summarize
from qiskit_learnobs.experiments.study.summary import COSTS


def table(curves, spread=0.001):
    rows = [
        {"data": name, "shots": shots, "seed": seed, "score": score + spread * (seed - 1)}
        | {"baseline_score": 0.9 + 0.01 * seed**2}
        | dict.fromkeys(COSTS, shots)
        for name, curve in curves.items()
        for shots, score in curve.items()
        for seed in range(3)
    ]
    return pd.DataFrame(rows)


def test_intervals_are_students_and_the_gain_is_paired():
    rows = table({"a": {8: 0.8}}, spread=0.03)
    found = summarize(rows, confidence=0.9).iloc[0]
    own = stats.ttest_1samp(rows["score"], 0).confidence_interval(0.9)
    paired = stats.ttest_rel(rows["score"], rows["baseline_score"]).confidence_interval(0.9)
    assert [found["low"], found["high"]] == pytest.approx(own)
    assert [found["gain_low"], found["gain_high"]] == pytest.approx(paired)


def test_a_difference_is_paired_by_seed_whatever_the_order_and_without_failed_pairs():
    scores = np.random.default_rng(0).uniform(size=(2, 2, 6))
    rows = pd.DataFrame(
        {"variant": "ab"[v], "shots": (8, None)[s], "seed": seed, "score": score}
        for (v, s, seed), score in np.ndenumerate(scores)
    )
    rows.loc[12, "score"] = np.nan
    found = compare(rows.sample(frac=1, random_state=0), "a", "b").sort_values("shots")
    for (_, row), (a, b) in zip(found.iterrows(), [scores[:, 0, 1:], scores[:, 1]], strict=True):
        assert (row["seeds"], row["difference"]) == (len(a), pytest.approx(np.mean(a - b)))
        assert [row["low"], row["high"]] == pytest.approx(
            stats.ttest_rel(a, b).confidence_interval()
        )
    by_shots = compare(rows, "8", None)["difference"][0]
    assert by_shots == pytest.approx(np.mean(scores[0, 0] - scores[0, 1]))
    with pytest.raises(ValueError, match=r"two values of one setting.*variant: a, b"):
        compare(rows, "a", "c")


def test_repeats_of_one_split_do_not_count_as_seeds():
    scores = np.random.default_rng(0).uniform(size=(4, 5))
    rows = pd.DataFrame(
        {"data": "a", "seed": seed, "repeat": repeat, "score": score}
        for (seed, repeat), score in np.ndenumerate(scores)
    )
    for part, sample in ((rows, scores.mean(axis=1)), (rows.query("seed == 2"), scores[2])):
        found = summarize(part).iloc[0]
        expected = stats.ttest_1samp(sample, 0).confidence_interval()
        assert [found["low"], found["high"]] == pytest.approx(expected)
    assert summarize(rows)["repeat_std"][0] == pytest.approx(scores.var(1, ddof=1).mean() ** 0.5)


def test_one_seed_has_no_interval_and_answers_nothing():
    rows = table({"a": {8: 0.8, 16: 0.9}}).query("seed == 0")
    assert summarize(rows)["low"].isna().all()
    with pytest.raises(ValueError, match="at least 2 seeds"):
        shots_needed(rows, 0.5)


def test_the_fewest_shots_from_which_on_the_score_is_reached():
    curves = {
        "never": {1: 0.5, 4: 0.6, None: 0.99},
        "lucky": {1: 0.95, 4: 0.8, 16: 0.95, 64: 0.96},
        "mean only": {1: 0.901, 4: 0.95},
    }
    answer = shots_needed(table(curves), 0.9)[["data", "shots", "reached"]]
    expected = [["mean only", 4, True], ["lucky", 16, True], ["never", 4, False]]
    assert answer.to_numpy().tolist() == expected


def test_a_percentage_is_refused():
    with pytest.raises(ValueError, match="at most 1"):
        shots_needed(table({"a": {1: 0.5, 2: 0.6}}), 95)


def test_a_table_that_went_through_csv_or_gained_a_column_summarises_the_same(small):
    small["sweep"] = {"shots": [4, None], "predict_shots": [1, 256]}
    rows = run_study(small, workers=1)
    again = pd.read_csv(StringIO(rows.to_csv(index=False))).assign(mine=np.arange(len(rows)))
    pd.testing.assert_frame_equal(summarize(again), summarize(rows), check_dtype=False)
    assert len(shots_needed(rows, 0.0, over="predict_shots")) == 2
