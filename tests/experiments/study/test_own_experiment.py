"""A circuit from a file, another scorer, a fixed test set, training rows and repeats."""

import numpy as np
import pandas as pd
import pytest
from qiskit import qasm3
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import Statevector
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from qiskit_learnobs import layered_circuit, load
from qiskit_learnobs.experiments.study import run_study
from qiskit_learnobs.experiments.study.qasm import read_qasm
from qiskit_learnobs.experiments.study.spec import load_study

HEAD = 'OPENQASM 3.0;\ninclude "stdgates.inc";\n'


def run(study, out=None):
    return run_study(study, out, workers=1)


def data_of(study):
    return load_study(study).rows[0].cell.data


def test_twelve_inputs_and_weights_keep_their_order_through_a_file(tmp_path):
    circuit = QuantumCircuit(2)
    for number, (x, w) in enumerate(zip(*(ParameterVector(n, 12) for n in "xθ"), strict=True)):
        circuit.ry(x, number % 2)
        circuit.crx(2 * w, number % 2, 1 - number % 2)
    text = qasm3.dumps(circuit.measure_all(inplace=False))
    (tmp_path / "mine.qasm").write_text(text, "utf-8-sig", newline="\r\n")
    values = np.random.default_rng(0).normal(size=24)
    right, ours, plain = (
        Statevector(each.assign_parameters(values).remove_final_measurements(inplace=False))
        for each in (circuit, read_qasm(tmp_path / "mine.qasm"), qasm3.loads(text))
    )
    assert ours.equiv(right) and not plain.equiv(right)


def test_a_study_on_a_file_equals_one_on_the_circuit(small, tmp_path):
    circuit = layered_circuit(3, 4, 2)
    (tmp_path / "deep.qasm").write_text(qasm3.dumps(circuit))
    small["model"] = {"solver": "observable"}
    small["sweep"] = {"circuit": [circuit, str(tmp_path / "deep.qasm")]}
    scores = run(small).groupby("circuit")["score"].agg(list)
    assert scores["deep"] == scores["layered"]


def test_inputs_that_people_number_from_one_are_in_the_order_of_their_numbers(tmp_path):
    names = [f"x{number}" for number in range(1, 12)]
    lines = [f"input float {name};" for name in sorted(names)] + ["qubit q;"]
    (tmp_path / "c.qasm").write_text(HEAD + "\n".join(lines + [f"rx({n}) q;" for n in names]))
    found = [str(step.params[0]) for step in read_qasm(tmp_path / "c.qasm")]
    assert found == [f"x[{place}]" for place in range(11)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEAD + "qubit[2] q;\nrx(0.1 q[0];", "line 4 goes wrong"),
        (HEAD + "qubit q;\nnope q;", "'nope' is not defined"),
        (HEAD + "qubit[1000000000] q;", "limited to 1,024"),
        (HEAD + "qubit[10**9] q;", "size as a number"),
        (HEAD + "input float x1; input float x_1; qubit q; rx(x1 + x_1) q;", "same name"),
        (HEAD + "input float _x_99999999999_; qubit q; rx(_x_99999999999_) q;", "limited to"),
        (" " * 2**20, "larger than the limit"),
        (HEAD.encode("utf-16"), "not UTF-8"),
        ("// to do\n", "is empty"),
    ],
    ids=range(9),
)
def test_a_bad_circuit_file_is_refused_by_name(content, message, tmp_path, capsys):
    (tmp_path / "c.qasm").write_bytes(content if isinstance(content, bytes) else content.encode())
    (tmp_path / "s.yaml").write_text("data: moons\nmodel: {circuit: c.qasm}")
    with pytest.raises(ValueError, match=rf"s.yaml, model: .*c\.qasm.*{message}"):
        run(tmp_path / "s.yaml")
    assert not capsys.readouterr().err


def test_two_depths_of_one_circuit_get_labels_of_their_own(small):
    small["model"] = {"solver": "observable"}
    small["sweep"] = {"circuit": [layered_circuit(2, 1), layered_circuit(2, 3)]}
    table = run(small)
    assert table["circuit"].unique().tolist() == ["layered (depth 4)", "layered (depth 8)"]
    assert table["task"].nunique() == table["score"].count() == 4
    with pytest.raises(ValueError, match="listed twice"):
        run(small | {"sweep": {"circuit": [layered_circuit(2), layered_circuit(2)]}})


def test_scorers_share_a_fit_and_score_the_baseline_too(small, tmp_path, fits):
    small |= {"sweep": {}, "seeds": 1, "scoring": ["f1", "neg_log_loss"]}
    table = run(small, tmp_path)
    X, y, X_test, y_test, _ = data_of(small).split(0)
    model = load(next((tmp_path / "models").iterdir()))
    linear = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, y)
    expected = (
        f1_score(y_test, model.predict(X_test)),
        -log_loss(y_test, model.predict_proba(X_test)),
    )
    assert (len(fits), table["metric"].tolist()) == (1, small["scoring"])
    assert table["score"].tolist() == pytest.approx(expected)
    assert table["baseline_score"][1] == pytest.approx(
        -log_loss(y_test, linear.predict_proba(X_test))
    )


def test_a_scorer_that_does_not_suit_the_targets_is_refused_before_any_fit(fits):
    with pytest.raises(ValueError, match="'f1' does not suit these targets"):
        run({"data": "iris", "scoring": "f1"})
    assert not fits


@pytest.mark.parametrize("name", ["moons", "iris"])
def test_a_test_seed_fixes_the_test_rows_alone(name):
    data = data_of({"data": {"name": name, "train_rows": 20, "test_rows": 10, "test_seed": 3}})
    first, second = data.split(0), data.split(1)
    assert np.array_equal(first.X_test, second.X_test)
    assert not np.array_equal(first.X_train, second.X_train)


def test_a_test_file_is_read_by_column_name_and_encoded_from_the_training_rows(tmp_path):
    train = pd.DataFrame(
        {"size": np.arange(12) / 7, "colour": list("rg") * 6, "kind": list("aab") * 4}
    )
    train.to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "test.csv").write_text("kind;colour;size\nb;g;9.5\na;g;\n")
    (tmp_path / "s.yaml").write_text("data: {file: train.csv, test_file: test.csv}")
    data = data_of(tmp_path / "s.yaml")
    split = data.split(0)
    assert (len(split.X_train), split.y_test.tolist()) == (12, ["b", "a"])
    assert split.X_test[:, 0] == pytest.approx([9.5, train["size"].median()])
    assert split.X_test[0, 1:].tolist() == split.X_train[1, 1:].tolist()
    (tmp_path / "test.csv").write_text("kind;colour;size\nb;g;9.6\na;g;\n")
    assert data_of(tmp_path / "s.yaml") != data


def test_more_training_rows_hold_the_fewer_and_meet_the_same_test_rows(small, fits):
    X, y = load_iris(return_X_y=True)
    small["data"] = {"X": X + np.arange(150)[:, None] * 1e-6, "y": y}
    small["model"] |= {"num_qubits": 4, "shots": 2, "observable": "diagonal"}
    small["sweep"] = {}
    few, many = data_of(small).split(0, 12), data_of(small).split(0, 60)
    assert set(few.X_train[:, 0]) < set(many.X_train[:, 0])
    assert np.array_equal(few.X_test, many.X_test)
    table = run(small | {"sweep": {"train_rows": [12, 60]}, "seeds": 1})
    assert (table["fit_shots"].tolist(), table["test_shots"].nunique()) == ([24, 120], 1)
    with pytest.raises(ValueError, match=r"sweep.train_rows: 140.* leaves only 113"):
        run(small | {"sweep": {"train_rows": [12, 140]}})


def test_repeats_change_the_shot_noise_and_nothing_else(small, tmp_path):
    small |= {"sweep": {"shots": [2, None], "predict_shots": [2, None]}, "seeds": 1}
    once, table = run(small), run(small | {"repeats": 4}, tmp_path)
    assert table.query("repeat == 0")["score"].tolist() == once["score"].tolist()
    different = table.groupby(["shots", "predict_shots"], dropna=False)["score"].nunique()
    assert (different > 1).tolist() == [True, True, True, False]
    assert table["baseline_score"].nunique() == 1
    assert len({load(path).weights_.tobytes() for path in (tmp_path / "models").iterdir()}) == 1


def test_repeats_of_the_default_model_keep_its_design(small, fits):
    run(small | {"model": {"shots": 4}, "sweep": {}, "seeds": 1, "repeats": 2})
    first, second = fits
    assert first.observable_family_ == second.observable_family_
    assert np.array_equal(first.weights_, second.weights_)
    assert np.array_equal(*(model.encoding_(np.eye(2)) for model in fits))
    assert not np.array_equal(first.observable_, second.observable_)
