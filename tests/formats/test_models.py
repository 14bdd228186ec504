"""Model files of format 2, as commit eceebf5 wrote them."""

import json
import shutil

import numpy as np
import pytest

from qiskit_learnobs import Measurements, load
from tests.formats.inputs import LABELS, MODELS, TEST_X, X, build_rows
from tests.formats.snapshots import (
    assert_matches,
    read_expected,
    run_cli,
    snapshot_model,
    snapshot_predictions,
)
from tests.standin.ledger import Instance

EXPECTED = read_expected(MODELS)


def assert_model_matches(path, expected):
    if expected["row_type"] == "measurements":
        model, rows = load(path), Measurements.load(MODELS / "test-rows.npz")
    else:
        model, rows = load(path, backend="statevector"), build_rows(expected["row_type"], TEST_X)
    assert_matches(snapshot_model(model), expected["model"])
    assert_matches(snapshot_predictions(model, rows), expected["predictions"])


@pytest.mark.parametrize("name", EXPECTED)
def test_model_keeps_its_attributes_and_predictions_when_loaded_and_saved_again(name, tmp_path):
    path = shutil.copy(MODELS / f"{name}.json", tmp_path)
    assert_model_matches(path, EXPECTED[name])

    load(path).save(path)
    assert_model_matches(path, EXPECTED[name])


def test_own_circuit_keeps_its_gate_labels_and_class_weight():
    model = load(MODELS / "own-circuit.json")
    labels = [instruction.label for instruction in model.circuit_.data]
    assert labels == ["encoding", None, "entangler", None, None]
    assert model.class_weight == {"low": 2.0}


def test_partial_fit_continues_from_the_stored_optimizer_state():
    model = load(MODELS / "gradient.json").partial_fit(X, LABELS)
    actual = {"weights": model.weights_.tolist(), "observable": model.observable_.tolist()}
    assert_matches(actual, EXPECTED["gradient"]["after_partial_fit"])


def test_observable_regressor_keeps_its_standard_errors():
    rows = Measurements.load(MODELS / "test-rows.npz")
    _, errors = load(MODELS / "observable-regressor.json").predict(rows, return_std=True)
    assert_matches(errors.tolist(), EXPECTED["observable-regressor"]["errors"])


def test_ibm_model_predicts_on_the_device_and_qubits_of_its_placement(standin):
    standin.instances = [Instance("paid", devices=("ibm_perth", "ibm_lagos"))]
    standin.queues = {"ibm_lagos": 5}
    load(MODELS / "ibm.json", backend="ibm", shots=16, max_qpu_seconds=60).predict(TEST_X)
    (job,) = standin.jobs
    tiles = EXPECTED["ibm"]["model"]["placement"]["tiles"]
    assert (job.device, job.qubits) == ("ibm_lagos", set(np.ravel(tiles)))


def test_table_model_predicts_from_a_csv_file_and_keeps_its_table_section(tmp_path):
    directory = shutil.copytree(MODELS / "table", tmp_path / "table")
    model_path = directory / "model.json"
    report = run_cli("predict", model_path, directory / "plants.csv", "--probabilities")
    assert_matches(report, read_expected(directory))
    assert_matches(load(model_path).table_, json.loads(model_path.read_text())["table"])
