"""Output directories of `learnobs reproduce moons`, as commit eceebf5 wrote them."""

import shutil

import pandas as pd
import pytest

from tests.formats.inputs import REPRODUCE, REPRODUCE_COMMANDS
from tests.formats.snapshots import assert_matches, read_expected, run_cli, snapshot_table

EXPECTED = read_expected(REPRODUCE)


@pytest.mark.parametrize("name", REPRODUCE_COMMANDS)
def test_rerun_reports_the_stored_trials_and_trains_nothing(name, tmp_path):
    output_directory = shutil.copytree(REPRODUCE / name, tmp_path / name)
    report = run_cli(*REPRODUCE_COMMANDS[name].split(), "--out", output_directory)

    assert_matches(report, EXPECTED[name])
    assert report["usage"]["jobs"] == 0
    records = (output_directory / "study" / "results.jsonl").read_bytes()
    assert records == (REPRODUCE / name / "study" / "results.jsonl").read_bytes()
    assert_matches(
        snapshot_table(pd.read_csv(output_directory / "trials.csv")),
        snapshot_table(pd.read_csv(REPRODUCE / name / "trials.csv")),
    )
