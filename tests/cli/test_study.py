import json
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from qiskit_learnobs.cli import main

STUDY = """
data: {name: moons, train_rows: 60, test_rows: 200, label: "=1+1"}
model: {circuit: layered, observable: diagonal, solver: observable}
sweep:
  shots: [1, 1024]
seeds: 3
"""


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*options, text=STUDY):
        Path("s.yaml").write_text(text)
        return CliRunner().invoke(main, ["study", "s.yaml", "--workers", "1", *options])

    return run


def test_it_writes_tables_and_pictures_and_says_how_many_shots(study):
    result = study("--json", "--target-score", "0.75")
    report = json.loads(result.stdout)
    table = pd.read_csv("s.results/results.csv")
    means = table.groupby("shots")["score"].mean().tolist()
    assert [row["score"] for row in report["summary"]] == pytest.approx(means)
    assert [(row["shots"], row["reached"]) for row in report["shots_needed"]] == [(1024, True)]
    assert set(table["data"]) == {"'=1+1"}
    assert {path.name for path in Path("s.results").glob("*.png")} == {"scores.png", "costs.png"}
    assert b"/MediaBox [ 0 0 244.8 " in Path("s.results/scores.pdf").read_bytes()  # 3.4 inches
    (pair,) = json.loads(study("--no-plots", "--json", "--compare", "1024", "1").stdout)[
        "comparison"
    ]
    assert pair["difference"] == pytest.approx(means[1] - means[0])
    assert f"{pair['low']:.3f}" in study("--no-plots", "--compare", "1024", "1").stdout
    assert f"{means[1]:.3f}" in study("--no-plots").stdout
    assert study("--dry-run").stdout == "Every task is done.\n"


def test_a_dry_run_writes_nothing(study):
    assert "To do: 6 fits and 6 tests" in study("--dry-run").stdout
    assert [path.name for path in Path().iterdir()] == ["s.yaml"]


def test_a_mistake_is_one_line(study):
    result = study(text=STUDY.replace("shots", "shot"))
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert "s.yaml, sweep: Unknown key 'shot'. Did you mean 'shots'?" in result.stderr


def test_it_fails_if_every_task_did(study):
    result = study(text=STUDY.replace("circuit: layered", "max_shots: 2"))
    assert result.exit_code == 1 and "Every task failed" in result.stderr
    assert pd.read_csv("s.results/results.csv")["error"].str.startswith("BudgetError").all()


@pytest.mark.parametrize("name", ["summary.csv", "scores.pdf"])
def test_a_users_file_is_not_overwritten(study, name):
    Path(name).write_text("mine")
    assert "would be overwritten" in study("--out", ".").stderr
    assert Path(name).read_text() == "mine"
