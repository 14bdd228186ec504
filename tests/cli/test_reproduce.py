import json

import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib.image import imread

from qiskit_learnobs.cli import main
from tests.experiments.paper.voices import record, record_speakers
from tests.standin.ledger import Instance

SMALL_MOONS = "--repeats 2 --epochs 2 --train-rows 20 --test-rows 10"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, succeeds=True):
    result = CliRunner().invoke(main, ["reproduce", *command.split()], catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.output
    return result.stdout if succeeds else result.stderr


def test_lesson():
    text = run("lesson")
    assert "-0.7174 by parameter shift, -0.7174 in closed form" in text
    assert "before: 0.33" in text
    assert "after:  1.00" in text
    sampled = json.loads(run("lesson --backend aer_shots --steps 1 --json"))
    assert sampled["slope"] == pytest.approx(-0.7174, abs=4 * 0.7 / 32)
    assert sampled["usage"]["shots"] == 1024 * sampled["usage"]["circuits"]


def test_moons_writes_tables_and_four_figures(tmp_path):
    text = run(f"moons {SMALL_MOONS} --out out")
    assert text.count("control: Z with scale and offset") == 6
    for number in (3, 4, 5, 6):
        assert imread(tmp_path / "out" / f"figure{number}.png").std() > 0.05
        assert (tmp_path / "out" / f"figure{number}.pdf").read_bytes().startswith(b"%PDF")
    report = json.loads(
        run(f"moons {SMALL_MOONS} --out out --variants z,separate --noise 0.2 --json")
    )
    assert report["usage"]["jobs"] == 0
    trials = pd.read_csv(tmp_path / "out" / "trials.csv")
    assert {row["variant"]: row["accuracy"] for row in report["summary"]} == pytest.approx(
        trials.groupby("variant")["score"].mean().to_dict()
    )


def test_moons_with_only_a_classical_variant_and_another_noise(tmp_path):
    run("moons --repeats 1 --variants baseline --noise 0.15")
    assert [path.name for path in tmp_path.glob("learnobs-results/*/*.png")] == [
        "figure-noise0.15.png"
    ]


def test_speakers_then_identify(tmp_path):
    record_speakers(tmp_path / "voices", sentences=6)
    text = run("speakers voices --out out --trials 1 --epochs 4 --speakers ann,bob")
    assert len(pd.read_csv(tmp_path / "out" / "summary.csv")) == 8
    assert "our recipe" in text
    assert imread(tmp_path / "out" / "figure7.png").std() > 0.05
    record(tmp_path / "new.flac", pitch=120, sentence=99, rate=48_000)
    assert run("identify out/model.npz new.flac").startswith("new.flac: bob (probability ")
    report = json.loads(run("identify out/model.npz new.flac --shots 256 --json"))
    assert (report["recordings"][0]["speaker"], report["usage"]["shots"]) == ("bob", 512)
    assert "out/run.json" in run("identify out/model.npz out/run.json", succeeds=False)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("moons --backend aer_shot", "Did you mean 'aer_shots'"),
        ("moons --variants seperate", "Did you mean 'separate'"),
        ("lesson --steps 0", "steps must be"),
        ("speakers nowhere", "nowhere is not a folder"),
        ("identify nothing.npz a.wav", "nothing.npz"),
    ],
)
def test_errors_are_one_line(command, message, tmp_path):
    error = run(command, succeeds=False)
    assert message in error
    assert error.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "lesson",
        # Each of these fits would pass alone.
        "moons --epochs 2 --train-rows 20 --test-rows 10 --shots 16",
        "speakers voices --epochs 1 --shots 16",
    ],
)
def test_a_command_that_cannot_fit_the_default_cap_sends_nothing(standin, tmp_path, command):
    if "speakers" in command:
        record_speakers(tmp_path / "voices", sentences=2)
    else:
        standin.instances = [Instance("paid", devices=("ibm_lagos",))]
    assert "default allowance" in run(f"{command} --backend ibm", succeeds=False)
    assert standin.jobs == []
    assert not (tmp_path / "learnobs-results").exists()


def test_an_interrupted_command_on_ibm_pays_for_nothing_twice(standin):
    standin.instances = [Instance("paid", devices=("ibm_lagos",))]
    command = "moons --repeats 1 --epochs 1 --train-rows 4 --test-rows 4 --noise 0.1 --shots 16"
    command += " --variants separate --backend ibm --json"
    standin.fates[1] = "cancel"  # the prediction, after the fit's one job
    assert "cancel" in run(command, succeeds=False).lower()
    first, second = (json.loads(run(command)) for _ in range(2))
    assert (first["usage"]["jobs"], len(standin.completed)) == (1, 2)
    assert (second["usage"]["jobs"], second["summary"]) == (0, first["summary"])


def test_bills_far_above_their_estimates_stop_a_command_at_its_cap(standin):
    standin.instances = [Instance("paid", devices=("ibm_lagos",))]
    standin.slowdown = 3.0
    run("lesson --steps 1 --shots 8 --backend ibm --max-qpu-seconds 23", succeeds=False)
    assert 0 < standin.billed <= 23
