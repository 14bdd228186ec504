"""The public content of stored objects as JSON values, and their comparison.

write_fixtures.py saves these snapshots in expected.json, and the tests take them again.
"""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from qiskit_learnobs.cli import main


def read_expected(directory):
    return json.loads((directory / "expected.json").read_text())


def assert_matches(actual, expected, path="snapshot"):
    """Compare nested JSON values, floats with a tolerance. ``actual`` may have further keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path} lacks the key {key!r}"
            assert_matches(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path} has {len(actual)} items, not {len(expected)}"
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{path}[{index}]")
    else:
        if isinstance(expected, float):
            expected = pytest.approx(expected, rel=1e-7, abs=1e-9)
        assert actual == expected, f"{path} is {actual!r}, expected {expected!r}"


def run_cli(*arguments):
    """Run ``learnobs`` with ``--json`` in this process, and return the object that it prints."""
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def snapshot_usage(usage):
    return {name: getattr(usage, name) for name in ("jobs", "circuits", "shots", "qpu_seconds")}


def snapshot_job(job):
    times = {name: getattr(job, name) for name in ("submitted", "finished", "calibration")}
    return {
        "id": job.id,
        "device": job.device,
        "qubits": [list(tile) for tile in job.qubits],
        "qpu_seconds": job.qpu_seconds,
        "versions": dict(job.versions),
        **{name: time and time.isoformat() for name, time in times.items()},
    }


def snapshot_stored_job(stored_job):
    return {
        "id": stored_job.id,
        "state": stored_job.state,
        "billed": stored_job.billed,
        "estimate": snapshot_usage(stored_job.estimate),
        "usage": snapshot_usage(stored_job.usage),
        "job": snapshot_job(stored_job.job),
    }


def snapshot_measurements(measurements, paulis):
    values, errors = measurements.expectations(paulis, return_std=True)
    return {
        "digest": measurements.digest,
        "num_qubits": measurements.num_qubits,
        "settings": measurements.settings,
        "shots": measurements.shots,
        "paulis": paulis,
        "values": values.tolist(),
        "errors": errors.tolist(),
        "jobs": [snapshot_job(job) for job in measurements.jobs],
        "usage": snapshot_usage(measurements.usage),
    }


def snapshot_predictions(model, rows):
    methods = ("predict", "predict_proba", "decision_function")
    return {
        name: np.asarray(getattr(model, name)(rows)).tolist()
        for name in methods
        if hasattr(model, name)
    }


def snapshot_model(model):
    """The fitted attributes of a QNN estimator or an observable estimator."""
    snapshot = {
        "class": type(model).__name__,
        "alpha": model.alpha_,
        "settings": model.settings_,
        "observables": [
            {label: value.real for label, value in operator.to_list() if abs(value) > 1e-9}
            for operator in model.observables_
        ],
        "jobs": [snapshot_job(job) for job in model.jobs_],
    }
    for name in ("classes_", "feature_names_in_", "weights_"):
        if hasattr(model, name):
            snapshot[name] = np.asarray(getattr(model, name)).tolist()
    if hasattr(model, "trained_with_"):
        document = model.to_dict()
        snapshot |= {key: document[key] for key in ("placement", "need", "history")}
        snapshot |= {"trained_with": model.trained_with_, "usage": snapshot_usage(model.usage_)}
    return snapshot


def snapshot_step(progress):
    """The state that a fit's ``callback`` receives after a step."""
    return {
        "loss": progress.loss,
        "weights": progress.weights.tolist(),
        "observable": progress.observable.tolist(),
    }


def snapshot_table(table):
    return json.loads(table.to_json(orient="records", double_precision=15))
