import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

from qiskit_learnobs import LearnobsError, Observables, layered_circuit
from qiskit_learnobs.experiments.study import read_study, run_study, summarize
from qiskit_learnobs.experiments.study.results import open_ledger

FIXTURE = Path(__file__).parents[2] / "fixtures" / "study_format_1"


@pytest.mark.parametrize(("cut", "refits"), [(1, 0), (40, 0), (None, 1)])
def test_a_half_written_line_loses_only_itself(cut, refits, small, tmp_path, fits):
    whole = run_study(small, tmp_path, workers=1)
    path = tmp_path / "results.jsonl"
    content = path.read_bytes()
    into_the_last_fit = len(content.splitlines()[-1]) + 40
    path.write_bytes(content[: -(cut or into_the_last_fit)])
    pd.testing.assert_frame_equal(run_study(small, tmp_path, workers=1), whole)
    pd.testing.assert_frame_equal(read_study(small, tmp_path), whole)
    assert len(fits) == 4 + refits


def test_a_second_run_is_turned_away(small, tmp_path, fits):
    with open_ledger(tmp_path), pytest.raises(LearnobsError, match="Another run"):
        run_study(small, tmp_path, workers=1)
    assert not fits


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"mine": 1}\n', "does not hold a study's results"),
        ("[" * 5_000, "does not hold a study's results"),
        ('{"kind": "qiskit-learnobs study", "format": 2}\n', "has format 2"),
        ('{"kind": "qiskit-learnobs study", "format": 1}\n' + "x" * 2**21, "too long"),
    ],
    ids=["foreign", "deep", "newer", "long"],
)
def test_a_file_that_is_not_ours_is_left_as_it_is(content, message, small, tmp_path):
    (tmp_path / "results.jsonl").write_text(content)
    with pytest.raises(ValueError, match=message):
        run_study(small, tmp_path, workers=1)
    assert (tmp_path / "results.jsonl").read_text() == content


def test_results_of_format_1_are_still_found_and_their_model_still_predicts(tmp_path, fits):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    stored = pd.read_json(folder / "out" / "results.jsonl", lines=True)["values"][2]
    path = folder / "study.yaml"
    path.write_text(path.read_text().replace("[8]", "[8, null]"))
    table = run_study(path, folder / "out", workers=1)
    assert not fits
    assert table["score"][0] == stored["score"] and table["error"].isna().all()


def test_format_1_rows_whose_defaults_have_changed_are_kept_out_of_the_new_means(
    tmp_path, fits, caplog
):
    own = {"circuit": layered_circuit(4, 1), "observable": Observables.local(4, 3, 1)}
    layered = {"circuit": "layered", "observable": "diagonal", "locality": 1}
    study = {
        "data": {"name": "iris", "train_rows": 24, "test_rows": 12},
        "model": {"solver": "observable"},
        "variants": {"own": own, "default": {"num_qubits": 2}, "layered": layered},
    }
    folder = shutil.copytree(FIXTURE / "defaults", tmp_path / "copy")
    stored = run_study(study | {"seeds": 1}, folder, workers=1)
    assert not fits and "defaults" not in stored and "2 rows are from release 0.1" in caplog.text
    table = run_study(study | {"seeds": 3}, folder, workers=1)
    assert len(fits) == 6 and table["score"][::3].tolist() == stored["score"].tolist()
    assert summarize(table)[["variant", "defaults", "seeds"]].to_numpy().tolist() == [
        ["own", "0.1", 1],
        ["own", "0.3", 2],
        ["default", "0.1", 1],
        ["default", "0.3", 2],
        ["layered", "0.3", 3],
    ]


def test_rows_with_rounded_shots_are_kept_out_of_the_new_means(tmp_path, caplog):
    source = FIXTURE.parent / "study-format-1-variants" / "aer-noisy"
    study = yaml.safe_load(source.with_suffix(".yaml").read_text())
    study["sweep"] = {"backend.noise_scale": [1.0], "predict_shots": [10]}
    directory = shutil.copytree(source, tmp_path / "copy")

    stored = run_study(study, directory, workers=1)
    table = run_study(study | {"seeds": 2}, directory, workers=1)

    assert "defaults" not in stored and "1 rows are from release 0.2" in caplog.text
    assert table["score"][0] == stored["score"][0]
    assert summarize(table)[["defaults", "seeds"]].to_numpy().tolist() == [["0.2", 1], ["0.3", 1]]


def test_results_of_another_version_are_kept_and_pointed_out(small, tmp_path, caplog):
    run_study(small, tmp_path, workers=1)
    assert "other versions" not in caplog.text
    path = tmp_path / "results.jsonl"
    path.write_text(path.read_text().replace('"qiskit":"', '"qiskit":"0.'))
    assert run_study(small, tmp_path, workers=1)["qiskit_version"].str.startswith("0.").all()
    assert "other versions of qiskit." in caplog.text
