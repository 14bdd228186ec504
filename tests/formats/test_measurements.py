"""Measurements files of format 1, as commit eceebf5 wrote them."""

import shutil

import pytest

from qiskit_learnobs import Measurements
from tests.formats.inputs import MEASUREMENTS
from tests.formats.snapshots import assert_matches, read_expected, snapshot_measurements

EXPECTED = read_expected(MEASUREMENTS)


@pytest.mark.parametrize("name", EXPECTED)
def test_file_keeps_its_samples_jobs_and_usage_when_loaded_and_saved_again(name, tmp_path):
    expected, path = EXPECTED[name], shutil.copy(MEASUREMENTS / f"{name}.npz", tmp_path)
    measurements = Measurements.load(path)
    assert_matches(snapshot_measurements(measurements, expected["paulis"]), expected)

    measurements.save(path)
    assert_matches(snapshot_measurements(Measurements.load(path), expected["paulis"]), expected)
