"""Results that others measured, read as benchmarks/measured.py reads them."""

import numpy as np
import pytest
from sklearn.model_selection import train_test_split

from benchmarks.measured import load_fingerprint, shadow_coverage
from qiskit_learnobs import ObservableClassifier


def test_devices_are_told_apart_by_their_noise(shared_data):
    data, y = load_fingerprint(shared_data / "measured")
    train, test, known, truth = train_test_split(data, y, stratify=y, random_state=0)
    model = ObservableClassifier().fit(train.first_shots(250), known)
    assert model.score(test.first_shots(250), truth) > 0.97
    labels, shots = model.replay(test)
    assert np.mean(labels == truth) > 0.98
    assert shots.mean() < 160


def test_error_bars_of_shadows_cover_the_exact_correlations(shared_data):
    path = shared_data / "measured" / "heisenberg_shadows" / "heisenberg_5x5.npz"
    assert shadow_coverage(path) == pytest.approx(0.95, abs=0.01)
