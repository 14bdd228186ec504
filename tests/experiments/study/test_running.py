from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
from qiskit.primitives import StatevectorEstimator
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from qiskit_learnobs import Observables, QNNClassifier, layered_circuit, load
from qiskit_learnobs.experiments.study import estimate_study, read_study, run_study, summarize
from qiskit_learnobs.experiments.study.spec import load_study


def run(study, out=None):
    return run_study(study, out, workers=1)


def test_a_row_is_what_the_same_fit_gives_by_hand(small, tmp_path):
    small["model"]["predict_shots"] = None
    row = run(small, tmp_path).iloc[3]
    X, y, X_test, y_test, seeded = load_study(small).rows[0].cell.data.split(1)
    model = QNNClassifier("layered", num_qubits=2, solver="observable", shots=64)
    model.set_params(**seeded).fit(X, y)
    classical = [make_pipeline(StandardScaler(), each) for each in (SVC(), LogisticRegression())]
    assert (row["shots"], row["seed"], row["metric"]) == (64, 1, "accuracy")
    assert row["score"] == model.set_params(shots=None).score(X_test, y_test)
    assert row["baseline_score"] == max(c.fit(X, y).score(X_test, y_test) for c in classical)
    assert (row["fit_shots"], row["test_shots"]) == (model.usage_.shots, 0)
    assert row["qiskit_version"] == version("qiskit")
    assert load(tmp_path / "models" / f"{row['task']}.json").score(X_test, y_test) == row["score"]


def test_results_do_not_depend_on_order_or_company(small):
    small["sweep"]["predict_shots"] = [2, 16]
    whole = run(small)
    small |= {"sweep": {"predict_shots": [16], "shots": [64, 4]}, "seeds": [1]}
    part = run(small)
    assert len(whole.merge(part, on=list(whole.columns))) == len(part) == 2
    assert whole["score"].nunique() > 4


def test_a_rerun_does_only_what_is_missing(small, tmp_path, fits):
    first = run(small, tmp_path)
    stored = (tmp_path / "results.jsonl").read_bytes()
    small["model"]["num_layers"] = 2  # the default, spelled out
    pd.testing.assert_frame_equal(run(small, tmp_path), first)
    assert (len(fits), (tmp_path / "results.jsonl").read_bytes()) == (4, stored)
    small["seeds"] = 3
    pd.testing.assert_frame_equal(read_study(small, tmp_path), first)
    assert (len(run(small, tmp_path)), len(fits)) == (6, 6)


def test_prediction_shots_share_a_fit_even_when_added_later(small, tmp_path, fits):
    small["sweep"]["predict_shots"] = [1, 8]
    run(small, tmp_path)
    small["sweep"]["predict_shots"] += [512, None]
    table = run(small, tmp_path)
    assert len(fits) == 4
    assert (table["test_shots"] == table["predict_shots"].fillna(0) * table["test_circuits"]).all()
    pd.testing.assert_frame_equal(table, run(small))


def test_a_deleted_model_is_fitted_again_only_when_needed(small, tmp_path, fits):
    small["sweep"]["predict_shots"] = [1]
    run(small, tmp_path)
    next((tmp_path / "models").iterdir()).unlink()
    run(small, tmp_path)
    assert len(fits) == 4
    small["sweep"]["predict_shots"] += [8]
    assert (run(small, tmp_path)["score"].count(), len(fits)) == (8, 5)


def test_a_failed_task_is_recorded_once_and_stops_no_other(small, tmp_path, records, caplog):
    del small["model"]["solver"]
    small["model"]["max_epochs"] = 1
    small["sweep"] = {"observable": ["z", "local"], "solver": ["observable", "gradient"]}
    table = run(small, tmp_path)
    failed = table[table["error"].notna()]
    assert failed[["observable", "solver"]].to_numpy().tolist() == [["z", "observable"]] * 2
    assert table["score"].count() == 6
    assert summarize(table)["failed"].tolist() == [2, 0, 0, 0]
    assert "2 of 8 rows failed" in caplog.text
    run(small, tmp_path)
    assert sum(record["error"] is not None for record in records(tmp_path)) == 2


def test_a_failed_prediction_is_retried_without_its_fit(small, tmp_path, fits, monkeypatch):
    def predict(self, X):
        return 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr(QNNClassifier, "predict", predict)
        assert run(small, tmp_path)["error"].str.startswith("ZeroDivisionError").all()
    assert (run(small, tmp_path)["score"].count(), len(fits)) == (4, 4)


def test_an_interrupt_keeps_what_was_finished(small, tmp_path, monkeypatch):
    real, answers = QNNClassifier.predict, [True, True]

    def predict(self, X, **options):
        if not answers:
            raise KeyboardInterrupt
        return answers.pop() and real(self, X, **options)

    monkeypatch.setattr(QNNClassifier, "predict", predict)
    with pytest.raises(KeyboardInterrupt):
        run(small, tmp_path)
    assert len(read_study(small, tmp_path)) == 2
    assert estimate_study(small, tmp_path)[["fits", "tests"]].sum().tolist() == [1, 2]


def test_a_changed_profile_is_another_task(small, tmp_path, monkeypatch, fits):
    monkeypatch.chdir(tmp_path)
    small |= {"sweep": {"backend": ["mine"]}, "seeds": 1}
    spent = []
    for keys in ("shots: 8", "shots: 8, description: same", "shots: 16"):
        (tmp_path / "backends.yaml").write_text(f"mine: {{kind: statevector, {keys}}}")
        spent.append(run(small, "out")["fit_shots"][0])
    assert (spent[1], spent[2], len(fits)) == (spent[0], 2 * spent[0], 2)


def test_noise_can_be_swept_for_the_prediction_alone(small, fits):
    small["model"] |= {"predict_backend": "aer_shots", "gradient": "adjoint"}
    small["sweep"] = {"predict_backend.readout_error": [0, 0.5]}
    clean, coin = summarize(run(small))["score"]
    assert len(fits) == 2
    assert clean > 0.75 and abs(coin - 0.5) < 0.11  # 3 standard errors of 200 tosses


def test_simulators_are_told_apart_by_their_noise(small):
    def simulator(flip):
        noise = NoiseModel()
        noise.add_all_qubit_readout_error(ReadoutError([[1 - flip, flip], [flip, 1 - flip]]))
        return AerSimulator(noise_model=noise)

    def name(flip):
        return load_study(small | {"model": {"backend": simulator(flip)}}).rows[0].cell.fit_name

    assert name(0.1) == name(0.1) != name(0.2)


def test_the_users_own_objects_are_used_in_this_process(small):
    class Counting(StatevectorEstimator):
        jobs = 0

        def run(self, pubs, *, precision=None):
            self.jobs += 1
            return super().run(pubs, precision=precision)

    backend = Counting()
    small["data"] |= {"train_rows": 8, "test_rows": 4}
    small["model"] = {"backend": backend, "circuit": layered_circuit(2, 1), "solver": "observable"}
    small["sweep"] = {"observable": [Observables.from_paulis(["ZI", "IZ"], 2), "diagonal"]}
    table = run_study(small, workers=2)
    assert backend.jobs == table["fit_jobs"].sum() + table["test_jobs"].sum() == 8


def test_variants_and_regression(small):
    X = np.random.default_rng(0).uniform(-1, 1, (60, 1))
    variants = {"one": {"observable": "local"}, "all": {"observable": "diagonal"}}
    table = run({"data": {"X": X, "y": np.sin(X[:, 0])}, "variants": variants, "seeds": 1})
    assert table[["variant", "metric"]].to_numpy().tolist() == [["one", "R²"], ["all", "R²"]]
    assert table["score"].min() > 0.9


def test_the_estimate_is_the_cost_and_runs_nothing(small, tmp_path, fits):
    small["sweep"]["predict_shots"] = [8, 16]
    small["model"]["observable"] = "diagonal"  # for others, the test's cost is an upper bound
    plan = estimate_study(small, tmp_path / "out")
    assert not fits and not (tmp_path / "out").exists()
    table = run(small)
    assert plan["fit_shots"].sum() == table.drop_duplicates("task")["fit_shots"].sum()
    assert plan["test_shots"].sum() == table["test_shots"].sum() > 0
