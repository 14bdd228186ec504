import pytest

from qiskit_learnobs import BudgetError
from qiskit_learnobs.backends import DEFAULT_QPU_SECONDS
from qiskit_learnobs.experiments.study import estimate_study, run_study
from qiskit_learnobs.experiments.study.results import Ledger
from tests.standin.ledger import TOKEN, Instance


@pytest.fixture
def paid(standin):
    """Two tasks of two jobs, each estimated at 3 QPU seconds."""
    standin.instances = [Instance("paid", devices=("ibm_lagos",))]
    model = {
        "circuit": "layered",
        "num_qubits": 2,
        "observable": "diagonal",
        "solver": "observable",
    }
    return {
        "data": {"name": "moons", "train_rows": 8, "test_rows": 4},
        "model": model | {"backend": "ibm", "shots": 8},
        "seeds": 2,
    }


def test_one_cap_covers_all_tasks_and_all_runs(paid, standin, tmp_path):
    paid["max_qpu_seconds"] = 20
    table = run_study(paid, tmp_path / "out", workers=2)
    assert (table["score"].count(), len(standin.jobs)) == (2, 4)
    spent = table["fit_qpu_seconds"].sum() + table["test_qpu_seconds"].sum()
    assert spent == standin.billed
    assert run_study(paid, tmp_path / "out").equals(table)
    with pytest.raises(BudgetError, match=rf"need up to 2 jobs.* leaves {20 - spent:.1f}"):
        run_study(paid | {"seeds": 3}, tmp_path / "out")
    assert len(standin.jobs) == 4
    assert not any(TOKEN in path.read_text() for path in (tmp_path / "out").rglob("*.json*"))


def test_a_study_past_the_default_allowance_sends_nothing(paid, standin, tmp_path):
    paid["seeds"] = 20
    assert estimate_study(paid)["fit_qpu_seconds"].sum() < DEFAULT_QPU_SECONDS
    with pytest.raises(BudgetError, match="max_qpu_seconds: 180"):
        run_study(paid, tmp_path / "out")
    assert not standin.jobs


def test_a_slow_device_stops_at_the_cap(paid, standin, tmp_path):
    standin.slowdown = 2.0
    table = run_study(paid | {"max_qpu_seconds": 18}, tmp_path / "out")
    assert 0 < standin.billed <= 18 and table["error"].notna().any()
    assert run_study(paid | {"max_qpu_seconds": 60}, tmp_path / "out")["score"].count() == 2
    assert len(standin.completed) == 4


def test_repeats_and_other_folders_are_new_measurements(paid, standin, tmp_path):
    paid |= {"seeds": 1, "repeats": 2}
    for folder in ("first", "second"):
        run_study(paid, tmp_path / folder)
    assert len(standin.completed) == 8


@pytest.mark.parametrize("stage", range(4))
def test_a_stage_that_was_paid_but_not_stored_is_not_paid_again(
    stage, paid, standin, tmp_path, monkeypatch
):
    append = Ledger.append

    def interrupt(ledger, record):
        if len(standin.jobs) > stage:
            raise KeyboardInterrupt
        append(ledger, record)

    paid |= {"seeds": 1, "repeats": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Ledger, "append", interrupt)
        run_study(paid, tmp_path / "out")
    table = run_study(paid, tmp_path / "out")
    assert (table["score"].count(), len(standin.jobs)) == (2, 4)
    assert table[["fit_qpu_seconds", "test_qpu_seconds"]].to_numpy().sum() == standin.billed


def test_paid_results_need_a_folder(paid, standin):
    with pytest.raises(ValueError, match="needs out=FOLDER"):
        run_study(paid)
    assert not standin.jobs
