"""Running commands in this process, on the small table of plants."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from qiskit_learnobs.cli import main

FIXTURE = Path(__file__).parents[1] / "fixtures" / "table-format-1"


@pytest.fixture(autouse=True)
def beside_the_plants(tmp_path, monkeypatch):
    """Work in a folder that holds plants.csv and its model.json."""
    shutil.copytree(FIXTURE, tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")


def invoke(command):
    return CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)


def run(command):
    result = invoke(command)
    assert result.exit_code == 0, result.output
    return result


def report(command):
    return json.loads(run(command + " --json").stdout)


def refusal(command):
    """The one line that a failing command prints."""
    result = invoke(command)
    assert result.exit_code != 0
    assert (result.stdout, result.stderr.count("\n")) == ("", 1), result.output
    return result.stderr
