from pathlib import Path

import numpy as np
import pytest

from qiskit_learnobs.experiments.study import run_study
from qiskit_learnobs.experiments.study.spec import load_study

THOUSAND = list(range(1, 1001))
TESTED = {"X": np.ones((4, 1)), "y": [0, 1, 0, 1], "X_test": np.ones((2, 1)), "y_test": [0, 1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 3", "Unknown key 'seed'. Did you mean 'seeds'"),
        ("swep: {}", "Did you mean 'sweep'"),
        ("shots: [1, 2]", "'shots' belongs under 'model' or 'sweep'"),
        ("sweep: {shot: [1]}", "sweep: Unknown key 'shot'. Did you mean 'shots'"),
        ("model: {n_layers: 1}", "model: Unknown key 'n_layers'. Did you mean 'num_layers'"),
        ("variants: {a: {solvr: auto}}", "variants.a: .* Did you mean 'solver'"),
        ("sweep: {gate_error: [0]}", "Did you mean 'backend.gate_error'"),
        ("sweep: {backend.gate_eror: [0]}", "Did you mean 'backend.gate_error'"),
        ("sweep: {backend.resilience_level: [1]}", "resilience_level does not apply"),
        ("sweep: {observable: [local, diagnal]}", "sweep.observable.* Did you mean 'diagonal'"),
        ("sweep: {backend: [aer_shot]}", "sweep.backend: .* Did you mean 'aer_shots'"),
        ("sweep: {backend: [{kind: aer, devise: x}]}", "Did you mean 'device'"),
        ("model: {optimizer: adm}", "Did you mean 'adam'"),
        ("model: {predict_backend: {kind: aer, device: fake_manilla}}", "'fake_manila'"),
        ("sweep: {shots: [16, 0], solver: [auto, observable]}", "sweep.shots.* got 0"),
        ("sweep: {predict_shots: [many]}", "predict_shots must be a whole number"),
        ("sweep: {shots: [8, 8]}", "8 is listed twice"),
        ("sweep: {shots: []}", "sweep.shots: The list is empty"),
        ("sweep: [shots]", "sweep: It must hold indented"),
        ("model: {shots: [1, 2]}", "Lists belong under sweep"),
        ("model: {shots: 1}\nsweep: {shots: [2]}", "under both model and sweep"),
        ("variants: {a: {shots: 1}}\nsweep: {shots: [2]}", "also under sweep"),
        ("model: {random_state: 1}", "list seeds"),
        ("model: {backend: ibm, max_qpu_seconds: 9}", "one cap for all tasks"),
        ("model: {reuse: true}", "each seed and repeat is a new measurement"),
        ("scoring: f1_makro", "Did you mean 'f1_macro'"),
        ("scoring: f1\nmodel: {scoring: f1}", "scoring is given twice"),
        ("sweep: {train_rows: [20, 1]}", "train_rows must be a whole number of at least 2"),
        ("repeats: 0", "repeats must be a whole number"),
        ("seeds: 0", "seeds must be a whole number"),
        ("seeds: [1, 1]", "1 is listed twice"),
        ("seeds: 10000000000", "limited to 100,000"),
        ("max_qpu_seconds: -1", "max_qpu_seconds must be"),
        (f"sweep: {{shots: {THOUSAND}, max_epochs: {THOUSAND}}}", "rows .* limited to 100,000"),
        ("description: " + "[" * 99, "nested deeper"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_refused_before_any_task(text, message, tmp_path, fits):
    path = tmp_path / "study.yaml"
    path.write_text(f"data: moons\n{text}\n")
    with pytest.raises(ValueError, match=f"study.yaml.*{message}"):
        run_study(path, workers=1)
    assert not fits and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "'data' is missing"),
        ([], "The list is empty"),
        ("mons", "Did you mean 'moons'"),
        ({"nme": "moons"}, "Did you mean 'name'"),
        ({"name": "moons", "nois": 1}, "Did you mean 'noise'"),
        ({"name": "iris", "noise": 1}, "noise applies to"),
        ({"name": "iris", "train_rows": 140}, "the split leaves only 113"),
        (
            {"X": np.ones((9, 1)), "y": [0, 1, 0] * 3, "y_test": [1]},
            "X_test and y_test go together",
        ),
        (TESTED | {"X_test": np.ones((2, 2))}, "equally many columns"),
        (TESTED | {"y_test": [1, 7]}, "the class 7, which no training row has"),
        ("shots.npz", "Give recorded shots as"),
        ({"measurements": "shots.npz"}, "file is missing"),
        (["iris", "iris"], "Give each a label"),
        ({"X": np.ones((30, 1)), "y": np.arange(30)}, "say task"),
        ({"X": np.full((30, 1), np.nan), "y": np.arange(30) % 2}, "NaN"),
    ],
)
def test_a_mistake_in_the_data_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        load_study({"data": data})


def test_a_cap_too_small_is_a_result_and_no_mistake(small):
    small["sweep"] = {"max_shots": [1, 4_000]}
    errors = run_study(small, workers=1)["error"]
    assert errors[:2].str.startswith("BudgetError").all() and errors[2:].isna().all()


def test_a_table_is_named_by_its_values_and_not_by_its_spelling(tmp_path):
    rows = [(f"{i / 7:.2f}", "ab"[i % 3 == 0], "uv"[i % 2]) for i in range(3, 27)]
    (tmp_path / "study.yaml").write_text("data: {file: t.csv, target: kind}")

    def name(separator, end):
        lines = [separator.join(row) for row in [("size", "colour", "kind"), *rows]]
        (tmp_path / "t.csv").write_text(end.join(lines), newline="")
        return load_study(tmp_path / "study.yaml").rows[0].task

    first = name(",", "\n")
    assert name(";", "\r\n") == first
    rows[5] = ("9.99", *rows[5][1:])
    assert name(",", "\n") != first


def test_splits_keep_the_classes_and_share_no_row():
    X, y = np.arange(200.0)[:, None], np.repeat([0, 1, 2], [150, 45, 5])
    data = load_study({"data": {"X": X, "y": y, "train_rows": 40}}).rows[0].cell.data
    split = data.split(0)
    assert np.bincount(split.y_train).tolist() == pytest.approx([30, 9, 1], abs=1)
    assert (len(split.X_train), len(split.X_test), set(split.y_train)) == (40, 50, {0, 1, 2})
    assert not np.intersect1d(split.X_train, split.X_test).size
    assert not np.array_equal(split.X_test, data.split(1).X_test)


def test_the_shipped_study_has_300_fits():
    study = load_study(Path(__file__).parents[3] / "studies" / "shot_noise.yaml")
    assert len({row.task for row in study.rows}) == 300
