"""Study results of format 1, as commit eceebf5 wrote them."""

import json
import shutil

import pytest

from qiskit_learnobs import load, run_study
from tests.formats.inputs import STUDIES
from tests.formats.snapshots import assert_matches, read_expected, snapshot_table

EXPECTED = read_expected(STUDIES)
EXACT_STUDIES = ["data-sources", "regression", "openqasm", "states", "recorded"]


@pytest.fixture
def study_directory(tmp_path):
    return shutil.copytree(STUDIES, tmp_path / "studies")


def read_models(output_directory):
    return {path.name: path.read_bytes() for path in (output_directory / "models").iterdir()}


@pytest.mark.parametrize("name", EXPECTED)
def test_rerun_returns_the_stored_rows_and_computes_nothing(name, study_directory, standin):
    output_directory = study_directory / name
    table = run_study(study_directory / f"{name}.yaml", output_directory, workers=1)

    assert_matches(snapshot_table(table), EXPECTED[name])
    records = (output_directory / "results.jsonl").read_bytes()
    assert records == (STUDIES / name / "results.jsonl").read_bytes()
    assert read_models(output_directory) == read_models(STUDIES / name)
    assert standin.jobs == []
    for task in table["task"]:
        assert load(output_directory / "models" / f"{task}.json").observables_


@pytest.mark.parametrize("name", EXACT_STUDIES)
def test_stored_models_are_scored_on_the_same_split_again(name, study_directory):
    """Without its test records, a study scores the stored models on rows that it splits anew."""
    output_directory = study_directory / name
    results_path = output_directory / "results.jsonl"
    lines = results_path.read_text().splitlines(keepends=True)
    results_path.write_text("".join(line for line in lines if not json.loads(line).get("test")))

    table = run_study(study_directory / f"{name}.yaml", output_directory, workers=1)

    columns = ("task", "score", "baseline_score", "train_score")
    expected = [{column: row[column] for column in columns} for row in EXPECTED[name]]
    assert_matches(snapshot_table(table), expected)
    assert read_models(output_directory) == read_models(STUDIES / name)
