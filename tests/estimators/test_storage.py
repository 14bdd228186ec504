import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit_aer import AerSimulator
from sklearn.base import clone
from sklearn.datasets import make_moons

from qiskit_learnobs import Observables, QNNClassifier, QNNRegressor, from_dict, load
from qiskit_learnobs.estimators.storage import read_document, write_document
from tests.reference import random_circuit

X, y = make_moons(40, noise=0.15, random_state=0)
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def path(tmp_path):
    QNNClassifier(random_circuit(0, 2), max_epochs=2, random_state=0).fit(X, y).save(
        tmp_path / "m.json"
    )
    return tmp_path / "m.json"


def test_a_live_backend_and_a_lambda_are_left_out_and_a_new_process_predicts_the_same(tmp_path):
    model = QNNClassifier(
        random_circuit(0, 3),
        observable=Observables.pairs(3, 2),
        solver="observable",
        backend=AerSimulator(),
        shots=64,
        callback=lambda _: None,
        max_qpu_seconds=500,
    ).fit(X, y)
    model.save(tmp_path / "model.json")
    program = f"import qiskit_learnobs as q; m = q.load('model.json'); X = {X.tolist()}; "
    program += "print(m.decision_function(X).tolist())"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    model.set_params(backend="statevector", shots=None, max_qpu_seconds=None)
    assert_allclose(json.loads(printed), model.decision_function(X), atol=1e-12)
    loaded = load(tmp_path / "model.json")
    assert (loaded.backend, loaded.shots, loaded.max_qpu_seconds) == ("statevector", None, None)
    assert loaded.trained_with_["shots"] == 64
    assert "aer" in loaded.trained_with_["backend"].lower()


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        (QNNClassifier(), np.array(["é=1", "b"])[y]),
        (QNNClassifier(), np.array(["a", "b"], dtype=object)[y]),
        (QNNClassifier(num_qubits=np.int64(4)), y.astype(bool)),
        (
            QNNClassifier("layered", observable="z", initial_weights=np.ones(8)),
            y.astype(np.float32),
        ),
        (QNNRegressor(), 5 + X[:, 0]),
        (QNNRegressor(random_circuit(1, 2), solver="gradient"), X * 7),
    ],
)
def test_a_round_trip_keeps_everything(tmp_path, model, targets):
    frame = pd.DataFrame(X, columns=["left", "right"])
    model = clone(model).set_params(max_epochs=2, random_state=0).fit(frame, targets)
    model.save(tmp_path / "first.json")
    loaded = load(tmp_path / "first.json")
    assert_array_equal(loaded.predict(frame), model.predict(frame), strict=True)
    assert (loaded.history_, loaded.usage_) == (model.history_, model.usage_)
    assert loaded.observables_ == model.observables_
    loaded.save(tmp_path / "second.json")
    assert_allclose(load(tmp_path / "second.json").weights_, model.weights_)
    assert_array_equal(clone(loaded).fit(frame, targets).predict(frame), model.predict(frame))
    for each in (model, loaded):
        each.set_params(batch_size=len(X)).partial_fit(frame, targets)
    assert_allclose(loaded.weights_, model.weights_, atol=1e-6)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: text.replace('"ry"', '"rx"', 1), "edited or damaged"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3.*upgrade"),
        (lambda text: "[1]", "not a qiskit-learnobs model"),
        (lambda text: "[" * 10**5, "nested deeper"),
    ],
)
def test_damaged_files(path, damage, message):
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=message):
        load(path)


@pytest.mark.parametrize(
    "edit",
    [
        lambda document: document["circuit"]["gates"].append(["measure", [0], []]),
        lambda document: document["circuit"]["gates"].append(["h", [7], []]),
        lambda document: document["circuit"]["gates"].append(["rx", [0], [["print(p0)", [0]]]]),
        lambda document: document["weights"].append(0.5),
        lambda document: document["family"].update(num_qubits=10**9),
        lambda document: document["classes"].update(dtype="U999999999"),
        lambda document: document.pop("encoding"),
    ],
)
def test_invalid_content_under_a_valid_checksum(path, edit):
    document = read_document(path)
    edit(document)
    write_document(path, document)
    with pytest.raises(ValueError, match="not a valid model"):
        load(path)


def test_a_file_cannot_select_hardware_or_raise_the_cap(path):
    document = read_document(path)
    document["arguments"] |= {"backend": "ibm", "max_qpu_seconds": 1e6}
    write_document(path, document)
    assert (load(path).backend, load(path).max_qpu_seconds) == ("statevector", None)


def test_an_interrupted_save_leaves_the_old_file_whole(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    before, other = path.read_bytes(), QNNClassifier().fit(X, y)
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        other.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["classifier", "regressor"])
def test_format_1_still_opens(name):
    expected = json.loads((FIXTURES / "model-format-1.expected.json").read_text())
    model = load(FIXTURES / f"model-format-1.{name}.json")
    outputs = getattr(model, "decision_function", model.predict)(expected["X"])
    assert_allclose(outputs, expected[name], atol=1e-10)


def test_format_1_keeps_standardising_a_users_circuit_when_it_is_fitted_again():
    model = load(FIXTURES / "model-format-1.regressor.json")
    assert model.scale == "standard"
    assert model.set_params(max_qpu_seconds=1e4).plan(X).predict_shots == 4096


def test_format_2_opens_with_its_jobs_and_placement():
    expected = json.loads((FIXTURES / "model-format-2.expected.json").read_text())
    model = load(FIXTURES / "model-format-2.classifier.json")
    assert_allclose(model.decision_function(expected["X"]), expected["classifier"], atol=1e-10)
    (job,) = model.jobs_
    placement = model.model_.placement
    assert (placement["device"], placement["tiles"]) == (job.device, [*map(list, job.qubits)])


def test_a_loaded_model_that_was_fitted_to_noise_keeps_its_settings():
    model = QNNClassifier("layered", observable="local", solver="observable", shots=64).fit(X, y)
    assert from_dict(model.to_dict(), shots=64).estimate_cost(X).circuits == len(X)
    refitted = model.refit_observables(X, y).to_dict()
    assert from_dict(refitted, shots=64).estimate_cost(X).circuits == 2 * len(X)
