"""``learnobs fit`` trains the paper's model on real tables, on Aer and in each IBM mode."""

import shlex

import pytest
from sklearn.datasets import load_iris

from qiskit_learnobs import load
from tests.cli.commands import report
from tests.standin.ledger import Instance

PAPER_MODEL = "--circuit layered --qubits 4 --layers 2 --observable local --solver gradient"
SESSION_MODES = {"aer_shots": [], "ibm": [], "ibm_batch": ["batch"], "ibm_session": ["dedicated"]}
EPOCHS = 2


@pytest.fixture(params=["iris", "banknote"])
def table(request, tmp_path):
    if request.param == "banknote":
        return request.getfixturevalue("shared_data") / "tables/data_banknote_authentication.txt"
    path = tmp_path / "iris.csv"
    load_iris(as_frame=True).frame.to_csv(path, index=False)
    return path


@pytest.mark.parametrize("backend", SESSION_MODES)
def test_fit_trains_the_paper_model(standin, table, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    standin.instances, standin.queued_polls = [Instance("paid", devices=("ibm_lagos",))], 0

    result = report(
        f"fit {shlex.quote(str(table))} {PAPER_MODEL} --backend {backend} --epochs {EPOCHS} "
        "--max-rows 53 --shots 64 --max-qpu-seconds 600 --out model.json"
    )

    model = load("model.json")
    assert (model.circuit_.num_qubits, len(model.weights_)) == (4, 8)
    assert (model.trained_with_["solver"], model.trained_with_["shots"]) == ("gradient", 64)
    losses = [record["loss"] for record in model.history_]
    assert len(losses) == EPOCHS
    assert losses[-1] < losses[0]
    assert [session.mode for session in standin.sessions][:1] == SESSION_MODES[backend]
    assert standin.open_sessions == []
    if backend == "aer_shots":
        assert standin.jobs == []
    else:
        assert result["total_usage"]["jobs"] == len(standin.completed)
        assert result["total_usage"]["shots"] == sum(job.executions for job in standin.jobs)
        assert standin.billed <= 600
