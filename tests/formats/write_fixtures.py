"""Write the fixtures that tests/formats opens. This script runs on commit eceebf5 (release 0.2).

The fixtures are evidence of what that commit stored, so never write them with later code. From the
repository's root, with a checkout of eceebf5 in the directory CHECKOUT:

    PYTHONPATH=CHECKOUT/src python -m tests.formats.write_fixtures

Each expected.json holds what eceebf5 returned. IBM jobs go to the stand-in on 127.0.0.1, behind
its socket guard. Ids, timestamps and unseeded angles differ from run to run.

Modules that import the IBM client are imported inside functions, after `isolate` has run.
"""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from math import inf
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import yaml
from qiskit import QuantumCircuit, qasm3
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.library import real_amplitudes

import qiskit_learnobs as learnobs
from qiskit_learnobs import Measurements, QNNClassifier, QNNRegressor, layered_circuit, measure
from qiskit_learnobs.backends import get_profile
from tests.formats import inputs, snapshots
from tests.formats.inputs import LABELS, TARGETS, TEST_X, X, build_circuits, build_rows
from tests.standin.isolation import isolate, take_refusals

COMMIT = "eceebf5"
PAULIS = ["ZZ", "IZ", "XX", "XI"]


def check_commit():
    directory = Path(learnobs.__file__).parent
    difference = subprocess.run(["git", "diff", "--quiet", COMMIT, "--", "."], cwd=directory)
    if difference.returncode:
        raise SystemExit(f"The package in {directory} differs from commit {COMMIT}.")


def write_expected(directory, expected):
    """Write expected.json, with one line for each top-level key."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items()]
    (directory / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


@contextmanager
def start_standin(store_directory=None, device="ibm_lagos"):
    """A stand-in with one ``device`` that has readout errors, and an empty default store."""
    from tests.standin.ledger import Instance
    from tests.standin.server import StandIn

    with tempfile.TemporaryDirectory() as temporary_directory, StandIn() as standin:
        standin.instances = [Instance("paid", devices=(device,))]
        standin.readout_error, standin.error_per_gate = 0.03, 0.01
        store = {"LEARNOBS_STORE": str(store_directory or temporary_directory)}
        with patch.dict(os.environ, standin.environment | store):
            yield standin


def measure_on_ibm(paulis=PAULIS, shots=100, wait=True, **profile_keys):
    backend = replace(get_profile("ibm"), **profile_keys)
    states = build_circuits(TEST_X)
    with learnobs.one_run():
        return measure(states, paulis, backend, shots, seed=0, wait=wait, max_qpu_seconds=60)


def write_measurements(directory):
    states = build_circuits(TEST_X)
    counts = [[{"00": 70, "11": 9}, {"01": 3, "00": 2}], [{"10": 4}, {"10": 40, "11": 90}]]
    table = [[1.08, 0.5, -0.25, 0.0], [-0.5, 0.125, 0.75, -1.0]]
    variants = {
        "shadows": measure(states, "shadows", shots=70, seed=0),
        "exact-expectations": measure(states, PAULIS),
        "sampled-expectations": Measurements.from_expectations(table, PAULIS, [10, 20, 30, 40]),
        "unequal-shots": Measurements.from_counts(counts, ["ZZ", "XX"]),
        "real-states": measure(
            build_circuits(TEST_X * [1, 0]), learnobs.Observables.full(2, 1), shots=20, seed=0
        ),
    }
    with start_standin():
        variants["ibm-bits"] = Measurements.concatenate([measure_on_ibm(), measure_on_ibm()])
        variants["ibm-mitigated"] = measure_on_ibm(resilience_level=1)
    expected = {}
    for name, measurements in variants.items():
        measurements.save(directory / f"{name}.npz")
        paulis = [*PAULIS, "YZ"] if name in ("shadows", "real-states") else PAULIS
        expected[name] = snapshots.snapshot_measurements(measurements, paulis)
    write_expected(directory, expected)


def build_labelled_circuit():
    features, angle = ParameterVector("x", 2), Parameter("angle")
    circuit = QuantumCircuit(2)
    circuit.ry(features[0], 0, label="encoding")
    circuit.ry(2 * features[1] * angle.sin(), 1)
    circuit.cx(0, 1, label="entangler")
    circuit.rx(angle + 0.25, 0)
    circuit.rz(0.5, 1)
    return circuit


def write_table(path):
    colors = np.array(["red", "green", "blue"])[np.arange(len(X)) % 3]
    lengths = [f"{10 + value:.2f} mm" for value in X[:, 0]]
    lengths[5] = "NA"
    species = np.array(["fern", "moss"])[LABELS]
    columns = {"length": lengths, "width": X[:, 1], "color": colors, "species": species}
    pd.DataFrame(columns).to_csv(path, index=False)


def write_models(directory):
    from tests.standin.devices import chip

    expected = {}

    def save_model(name, model, row_type="numbers"):
        model.save(directory / f"{name}.json")
        attributes = snapshots.snapshot_model(model)
        if row_type == "measurements":
            rows = Measurements.load(directory / "test-rows.npz")
        else:
            rows = build_rows(row_type, TEST_X)
            model.set_params(backend="statevector", shots=None, max_qpu_seconds=None)
        predictions = snapshots.snapshot_predictions(model, rows)
        expected[name] = {"row_type": row_type, "model": attributes, "predictions": predictions}

    def fit_model(name, model, y, row_type="numbers"):
        model.set_params(random_state=0).fit(build_rows(row_type, X), y)
        save_model(name, model, row_type)
        return model

    fit_model("regressor", QNNRegressor(), TARGETS, "data frame")
    fit_model("multi-output", QNNRegressor(), np.column_stack([TARGETS, X[:, 1]]))
    fit_model("multi-label", QNNClassifier(), (X > 0).astype(int))
    names = np.array(["low", "middle", "high"])[np.digitize(X[:, 0], [-0.6, 0.6])]
    model = QNNClassifier(build_labelled_circuit(), class_weight={"low": 2.0}, max_epochs=3)
    fit_model("own-circuit", model, names)
    model = QNNClassifier(real_amplitudes(2, reps=1), max_epochs=3)
    fit_model("states", model, LABELS, "statevectors")
    fit_model("chain", QNNClassifier(observable="chain"), LABELS, "4-qubit circuits")
    fit_model("amplitudes", QNNClassifier(inputs="amplitudes"), LABELS, "amplitudes")
    model = QNNClassifier(observable="full", max_settings=1)
    fit_model("learned-settings", model, LABELS, "circuits")

    # One batch holds all rows, so a further epoch does not depend on their random order.
    model = QNNClassifier("layered", num_qubits=2, solver="gradient", batch_size=24, max_epochs=3)
    fit_model("gradient", model, LABELS).partial_fit(X, LABELS)
    expected["gradient"]["after_partial_fit"] = {
        "weights": model.weights_.tolist(),
        "observable": model.observable_.tolist(),
    }

    fit_model("aer-noisy", QNNClassifier(backend="aer_noisy", shots=100), LABELS)
    with start_standin() as standin:
        # This calibration moves the tiles away from those of the device's default calibration.
        standin.recalibrated["ibm_lagos"] = properties = deepcopy(chip("ibm_lagos").properties)
        for qubit in properties["qubits"][:2]:
            next(entry for entry in qubit if entry["name"] == "readout_error")["value"] = 1.0
        model = QNNClassifier(layered_circuit(2, 1), solver="observable", backend="ibm", shots=101)
        fit_model("ibm", model, LABELS)
        training_rows = measure(build_circuits(X), PAULIS, "ibm", 100, max_qpu_seconds=60)
    measure(build_circuits(TEST_X), PAULIS, shots=100, seed=0).save(directory / "test-rows.npz")
    model = learnobs.ObservableRegressor(penalty="l1").fit(training_rows, TARGETS)
    save_model("observable-regressor", model, "measurements")
    errors = model.predict(Measurements.load(directory / "test-rows.npz"), return_std=True)[1]
    expected["observable-regressor"]["errors"] = errors.tolist()
    write_expected(directory, expected)

    (directory := directory / "table").mkdir()
    write_table(table_path := directory / "plants.csv")
    snapshots.run_cli("fit", table_path, "--out", directory / "model.json")
    report = snapshots.run_cli("predict", directory / "model.json", table_path, "--probabilities")
    write_expected(directory, {"columns": report["columns"]})


def list_jobs(store_directory):
    return [snapshots.snapshot_stored_job(job) for job in learnobs.stored_jobs(store_directory)]


def copy_store(source, directory):
    shutil.copytree(source, directory / "store", ignore=shutil.ignore_patterns("locks"))


def finish_and_save_jobs(standin, directory):
    """Save the queued jobs with their results, so that no test samples them again."""
    from tests.formats.standin_state import save_standin

    standin.drain()
    save_standin(standin, directory / "standin.json.gz")


def write_finished_store(directory, store_directory, standin):
    from qiskit_learnobs.backends.ibm import device

    ids, results = {}, {}
    for name, options in {
        "tiled": {"shots": 101},
        "resilience-level-1": {"resilience_level": 1},
        "resilience-level-2": {"resilience_level": 2},
        "shadows": {"paulis": "shadows", "shots": 40},
        "batch": {"mode": "batch"},
    }.items():
        results[name] = measure_on_ibm(**options)
        ids[name] = learnobs.stored_jobs()[-1].id
    with patch.object(device, "MAX_UPLOAD_BYTES", 64):
        ticket = measure_on_ibm(wait=False)
    ids["split-ticket"], results["split-ticket"] = ticket.id, ticket.result()
    ticket = measure(build_circuits(TEST_X), PAULIS, "aer_shots", 50, seed=0, wait=False)
    ids["simulator"], results["simulator"] = ticket.id, ticket.result()

    measure_on_ibm(shots=10)
    learnobs.stored_jobs()[-1].remove()
    standin.queued_polls = inf
    measure_on_ibm(shots=20, wait=False)
    learnobs.stored_jobs()[-1].cancel()
    standin.fates[len(standin.jobs)] = "fail"
    ticket = measure_on_ibm(shots=30, wait=False)
    standin.drain()
    assert ticket.done()
    copy_store(store_directory, directory)
    return {"billed_seconds": standin.billed, "results": snapshot_results(ids, results)}


def snapshot_results(ids, results):
    return {
        name: {"id": ids[name], "measurements": snapshots.snapshot_measurements(result, PAULIS)}
        for name, result in results.items()
    }


def write_queued_store(directory, store_directory, standin):
    standin.queued_polls = inf
    tickets = {
        "tiled": measure_on_ibm(shots=101, wait=False),
        "resilience-level-1": measure_on_ibm(resilience_level=1, wait=False),
        "resilience-level-2": measure_on_ibm(resilience_level=2, wait=False),
        "shadows": measure_on_ibm("shadows", 40, wait=False),
    }
    copy_store(store_directory, directory)
    finish_and_save_jobs(standin, directory)
    ids = {name: ticket.id for name, ticket in tickets.items()}
    results = snapshot_results(ids, {name: ticket.result() for name, ticket in tickets.items()})
    for result in results.values():
        del result["measurements"]["jobs"][0]["finished"]  # the time of the download
    return {"results": results}


def check_uneven_tiling(model):
    """The fixtures must cover a chosen shot count that is not a multiple of the tile count."""
    shots, tile_count = model.trained_with_["shots"], len(model.jobs_[0].qubits)
    assert shots % tile_count, f"shots={shots} is a multiple of tile_count={tile_count}"


def write_submitted_store(directory, store_directory, standin):
    standin.queued_polls, standin.slowdown = inf, 1.2
    with learnobs.one_run():
        inputs.build_ibm_classifier(directory.name).submit(X, LABELS)
    copy_store(store_directory, directory)
    finish_and_save_jobs(standin, directory)
    model = inputs.build_ibm_classifier(directory.name).fit(X, LABELS)
    assert len(standin.jobs) == 1
    check_uneven_tiling(model)
    expected = {
        "shots": model.trained_with_["shots"],
        "usage": snapshots.snapshot_usage(model.usage_),
    }
    model.set_params(backend="statevector", max_qpu_seconds=None)
    return expected | {"predictions": snapshots.snapshot_predictions(model, TEST_X)}


def write_interrupted_store(directory, store_directory, standin):
    """Stop a fit of four steps while the job of its third step is queued, and then resume it."""
    is_killed = directory.name == "killed-fit"

    def interrupt_fit():
        if is_killed:  # a killed process leaves its files as they are at this moment
            copy_store(store_directory, directory)
        for session in standin.sessions:
            session.idle(7)  # billed time that belongs to no job
        standin.faults["status", standin.calls["status"]] = 401

    def schedule_interruption():
        standin.queued_polls = inf
        standin.faults["status", standin.calls["status"]] = interrupt_fit

    standin.faults["submit", 2] = schedule_interruption
    with pytest.raises(learnobs.LearnobsError), learnobs.one_run():
        inputs.build_ibm_classifier(directory.name).fit(X, LABELS)
    if not is_killed:
        copy_store(store_directory, directory)
    standin.queued_polls = 1
    finish_and_save_jobs(standin, directory)

    steps, stored_count = [], len(standin.completed)
    model = inputs.build_ibm_classifier(directory.name, callback=steps.append).fit(X, LABELS)
    check_uneven_tiling(model)
    return {
        "shots": model.trained_with_["shots"],
        "total_job_count": len(standin.completed),
        "stored_job_count": stored_count,
        "steps": [snapshots.snapshot_step(step) for step in steps[:stored_count]],
    }


def write_stores(parent_directory):
    writers = {
        "finished": write_finished_store,
        "queued": write_queued_store,
        "submitted-fit": write_submitted_store,
        "interrupted-fit": write_interrupted_store,
        "killed-fit": write_interrupted_store,
        "session-fit": write_interrupted_store,
    }
    for name, write_store in writers.items():
        (directory := parent_directory / name).mkdir()
        device = "ibm_algiers" if name.endswith("-fit") else "ibm_lagos"
        with tempfile.TemporaryDirectory() as store, start_standin(store, device) as standin:
            expected = write_store(directory, Path(store), standin)
        write_expected(directory, expected | {"jobs": list_jobs(directory / "store")})
        shutil.rmtree(directory / "store" / "locks", ignore_errors=True)


def write_studies(directory):
    write_table(directory / "plants.csv")
    (directory / "circuit.qasm").write_text(qasm3.dumps(layered_circuit(2, 1)))
    np.save(directory / "states.npy", [state.data for state in build_rows("statevectors", X)])
    measure(build_circuits(X), PAULIS, shots=64, seed=0).save(directory / "recorded.npz")
    moons = {"name": "moons", "train_rows": 20, "test_rows": 20}
    labels = {"file": "plants.csv", "target": "species"}
    # Unlike accuracy, this score changes with any change of the test rows.
    common = {"scoring": "neg_log_loss", "seeds": 1}
    studies = {
        "data-sources": {
            "data": [moons, {"name": "iris", "train_rows": 30}, labels],
            "model": {"num_qubits": 2},
            "seeds": [3],
        },
        "regression": {"data": {"name": "diabetes", "train_rows": 30}, "scoring": "r2"}
        | {"model": {"num_qubits": 2}},
        # eceebf5 omits an argument from the task hash if it has its default value, and includes
        # it otherwise, even if the solver does not read it.
        "solver-arguments": {
            "data": moons,
            "model": {"circuit": "layered", "num_qubits": 2, "max_epochs": 2},
            "variants": {
                "stated defaults": {"solver": "gradient", "optimizer": "rmsprop", "num_layers": 2}
                | {"learning_rate": 0.01, "batch_size": 20, "gradient": "auto"},
                "adam": {"solver": "gradient", "optimizer": "adam", "observable": "z"},
                "unread max_epochs": {"solver": "observable"},
                "automatic solver": {"learning_rate": 0.05},
            },
        },
        "aer-noisy": {
            "data": moons,
            "model": {"backend": "aer_noisy", "shots": 100},
            "sweep": {"backend.noise_scale": [1.0, 2.0], "predict_shots": [10, 100]},
        },
        "aer-shots": {
            "data": moons,
            "model": {"backend": "aer_shots", "shots": 16, "predict_backend": "statevector"},
            "sweep": {"backend.readout_error": [0.05]},
            "repeats": 2,
        },
        "openqasm": {"data": moons, "model": {"circuit": "circuit.qasm", "solver": "observable"}},
        "states": {"data": {"states": "states.npy", **labels}},
        "recorded": {"data": {"measurements": "recorded.npz", **labels}, "sweep": {"shots": [16]}},
        "ibm": {"data": moons, "model": {"backend": "ibm", "shots": 101}, "max_qpu_seconds": 60},
    }
    expected = {}
    for name, study in studies.items():
        path = directory / f"{name}.yaml"
        path.write_text(
            yaml.safe_dump(
                study | {k: v for k, v in common.items() if k not in study}, sort_keys=False
            )
        )
        with start_standin():
            table = learnobs.run_study(path, directory / name, workers=1)
        assert table["error"].isna().all(), table["error"].tolist()
        expected[name] = snapshots.snapshot_table(table)
    write_expected(directory, expected)


def write_reproductions(directory):
    expected = {}
    for name, command in inputs.REPRODUCE_COMMANDS.items():
        report = snapshots.run_cli(*command.split(), "--out", directory / name)
        expected[name] = {key: report[key] for key in ("summary", "gains")}
    for path in list(directory.rglob("figure*")):  # large, and written again by every run
        path.unlink()
    write_expected(directory, expected)


def write_fixtures():
    isolate()
    check_commit()
    for directory, write_directory in {
        inputs.MEASUREMENTS: write_measurements,
        inputs.MODELS: write_models,
        inputs.STORES: write_stores,
        inputs.STUDIES: write_studies,
        inputs.REPRODUCE: write_reproductions,
    }.items():
        with suppress(FileNotFoundError):
            shutil.rmtree(directory)
        directory.mkdir()
        write_directory(directory)
    assert take_refusals() == []


if __name__ == "__main__":
    write_fixtures()
