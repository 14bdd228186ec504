"""Studies on recorded shots, and on states."""

import numpy as np
import pandas as pd
import pytest
from qiskit.circuit import QuantumCircuit
from qiskit.quantum_info import Statevector
from scipy.stats import binom

from qiskit_learnobs import Measurements
from qiskit_learnobs.experiments.study import estimate_study, run_study, summarize
from qiskit_learnobs.experiments.study.spec import load_study

ROWS, SHOTS = 400, 45
Y = np.arange(ROWS) % 2


def recorded(ones):
    """One qubit in Z, from booleans shaped (rows, shots)."""
    return Measurements.from_shadows(ones[:, :, None], np.full((*ones.shape, 1), 2))


@pytest.fixture
def study(tmp_path):
    """Coins that show 1 with probability 0.35 or 0.65."""
    ones = np.random.default_rng(0).random((ROWS, SHOTS)) < (0.35 + 0.3 * Y)[:, None]
    recorded(ones).save(tmp_path / "coins.npz")
    pd.DataFrame({"coin": np.array(["tails", "heads"])[Y]}).to_csv(tmp_path / "y.csv", index=False)

    def write(text):
        (tmp_path / "s.yaml").write_text(f"data: {{measurements: coins.npz, file: y.csv}}\n{text}")
        return tmp_path / "s.yaml"

    return write


def test_accuracy_against_recorded_shots_is_that_of_a_majority_vote(study):
    path = study("sweep: {shots: [1, 9, null]}\nseeds: 6")
    assert estimate_study(path)["fit_qpu_seconds"].sum() == 0
    summary = summarize(run_study(path, workers=1))
    votes = [binom.sf(shots // 2, shots, 0.65) for shots in (1, 9, SHOTS)]
    assert summary["score"].tolist() == pytest.approx(votes, abs=0.07)  # 3 errors of 400 rows
    assert summary["baseline_score"].tolist() == pytest.approx(votes, abs=0.07)


def test_no_two_repeats_share_a_shot():
    ones = np.random.default_rng(0).random((ROWS, 12)) < 0.5
    ones[:, 4:8] = Y[:, None]  # only the second four shots tell the class
    study = {"data": {"X": recorded(ones), "y": Y}, "seeds": 1}
    study["model"] = {"shots": 4, "observable": ["Z"]}
    scores = run_study(study | {"repeats": 3}, workers=1)["score"]
    assert scores[1] == 1 and max(scores[0], scores[2]) < 0.7
    with pytest.raises(ValueError, match="Each repeat takes further shots"):
        run_study(study | {"repeats": 4}, workers=1)


def test_prediction_shots_are_cut_for_the_test_alone(study):
    table = run_study(study("sweep: {predict_shots: [1, 45]}\nseeds: 1"), workers=1)
    assert table["task"].nunique() == 1 and table["train_score"][0] > 0.95
    assert table["score"][0] < 0.8 < 0.9 < table["score"][1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sweep: {shots: [4, 46]}", "sweep.shots: 46"),
        ("model: {circuit: layered}", "circuit does not apply to recorded shots"),
        ("model: {backend: aer_shots}", "backend does not apply to recorded shots"),
        ("sweep: {penalty: [l1, l3]}", "sweep.penalty: 'l3'"),
    ],
)
def test_a_mistake_is_refused_before_any_task(text, message, study, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_study(study(text), workers=1)
    assert not (tmp_path / "s.results").exists()


def test_labels_must_match_the_rows(study, tmp_path):
    (tmp_path / "y.csv").write_text("coin\n" + "heads\ntails\n" * 100)
    with pytest.raises(ValueError, match=r"has 400 rows, but .* has 200 labels"):
        run_study(study(""))


def bell(sign):
    """Only XX tells these two states apart."""
    circuit = QuantumCircuit(2)
    circuit.ry(sign * np.pi / 2, 0)
    circuit.cx(0, 1)
    return circuit


def test_states_are_rows_as_circuits_or_from_a_file(tmp_path):
    y = Y[:24]
    circuits = [bell(1 - 2 * label) for label in y]
    np.save(tmp_path / "bell.npy", [Statevector(each).data for each in circuits])
    pd.DataFrame({"sign": y}).to_csv(tmp_path / "y.csv", index=False)
    data = [{"X": circuits, "y": y}, {"states": tmp_path / "bell.npy", "file": tmp_path / "y.csv"}]
    sweep = {"observable": ["full", "diagonal"]}
    table = run_study({"data": data, "model": {"shots": 32}, "sweep": sweep, "seeds": 2}, workers=1)
    scores = table.groupby("observable")["score"]
    assert scores.min()["full"] == 1 and scores.mean()["diagonal"] < 0.85
    assert (table["baseline_score"] == 1).all()
    assert (table["test_jobs"] == 1).all()  # the baseline's simulation is no part of it


def test_states_are_the_same_data_in_any_container():
    states = [Statevector(bell(1 - 2 * label)) for label in Y[:12]]
    forms = states, pd.Series(states), np.array([state.data for state in states])
    assert len({load_study({"data": {"X": X, "y": Y[:12]}}).rows[0].task for X in forms}) == 1


def test_a_states_file_is_never_unpickled(tmp_path):
    np.save(tmp_path / "s.npy", np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="not an array written by numpy"):
        run_study({"data": {"states": tmp_path / "s.npy", "file": "y.csv"}})
