import json
from pathlib import Path

import numpy as np
import pytest
from qiskit.primitives import BitArray
from scipy.special import softmax
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score

from qiskit_learnobs import (
    Job,
    Measurements,
    ObservableClassifier,
    ObservableRegressor,
    Observables,
    from_dict,
    load,
)

FIXTURE = Path(__file__).parents[1] / "fixtures" / "model-format-2.observable.json"


def sampled(means, shots, seed=0, **origin):
    """Product states with these <Z>, shaped (rows, qubits), measured in Z."""
    flips = np.random.default_rng(seed).random((len(means), shots, means.shape[1]))
    bits = BitArray.from_bool_array(flips < (1 - means[:, None]) / 2, order="little")
    return Measurements.from_counts(bits, "Z" * means.shape[1], **origin)


def uniform(rows, qubits, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (rows, qubits))


def exact(means):
    labels = [("I" * q + "Z").ljust(means.shape[1], "I")[::-1] for q in range(means.shape[1])]
    return Measurements.from_expectations(means, labels)


def test_a_regressor_finds_the_operator_in_the_targets_units():
    z = uniform(400, 4)
    y = np.column_stack([100 + 30 * z[:, 0] * z[:, 3], -2 * z[:, 1]])
    model = ObservableRegressor().fit(sampled(z, 2000), y)
    first, second = (dict(each.to_list()) for each in model.observables_)
    assert (first["IIII"], first["ZIIZ"]) == pytest.approx((100, 30), abs=0.5)
    assert second["IIZI"] == pytest.approx(-2, abs=0.03)
    assert list(model.top_paulis(2)) == ["ZIIZ", "IIZI"]
    assert model.settings_ == ["ZZZZ"]
    assert model.score(sampled(z, 2000, seed=1), y) > 0.99


def test_a_given_alpha_is_ridge_regression():
    z = uniform(50, 3)
    y = z @ [1, 2, 3] + np.sin(9 * z[:, 0])
    model = ObservableRegressor(alpha=0.1).fit(exact(z), y)
    assert model.alpha_ == 0.1
    assert np.allclose(model.predict(exact(z)), Ridge(0.1 * 50).fit(z, y).predict(z), atol=1e-6)


def test_auto_goes_to_heavy_paulis_when_the_labels_need_them():
    z = np.sign(uniform(200, 5))
    model = ObservableClassifier().fit(sampled(z, 8), z.prod(axis=1))
    assert list(model.top_paulis(1)) == ["ZZZZZ"]
    light = ObservableClassifier(locality=2).fit(sampled(z, 8), z.prod(axis=1))
    assert light.observable_family_.paulis.weights.max() == 2


def test_l1_names_few_paulis():
    z = uniform(200, 8)
    model = ObservableRegressor(penalty="l1", alpha=0.05).fit(exact(z), z[:, 2] - z[:, 5] / 2)
    assert list(model.top_paulis()) == ["IIIIIZII", "IIZIIIII"]
    assert len(model.observables_[0]) == 3


def test_a_classifiers_outputs_are_its_observables():
    z = uniform(150, 3)
    y, data = np.array(["a", "b", "c"])[z.argmax(axis=1)], sampled(z, 500)
    model = ObservableClassifier().fit(data, y)
    logits = np.transpose([data.expectations(b.paulis) @ b.coeffs.real for b in model.observables_])
    assert np.allclose(model.predict_proba(data), softmax(logits, axis=1))
    assert model.classes_.tolist() == ["a", "b", "c"]
    assert model.score(sampled(z, 500, seed=1), y) > 0.9


def test_multi_label():
    z = uniform(200, 3)
    y = (z[:, :2] > 0).astype(int)
    model = ObservableClassifier().fit(sampled(z, 1000), y)
    assert model.score(sampled(z, 1000, seed=1), y) > 0.93
    assert np.mean(model.replay(sampled(z, 1000, seed=1))[0] == y) > 0.95


@pytest.mark.parametrize("kind", [ObservableClassifier, ObservableRegressor])
def test_weights_equal_repeated_rows(kind):
    z, weights = uniform(60, 3), np.random.default_rng(1).integers(4, size=60)
    data, y = sampled(z, 50), (z[:, 0] > z[:, 1]) * 1
    rows = np.repeat(np.arange(60), weights)
    models = kind().fit(data, y, weights), kind().fit(data[rows], y[rows])
    assert models[0].observables_[0].equiv(models[1].observables_[0], atol=1e-6)


def test_balanced_classes_find_the_rare_one():
    z = uniform(400, 1)
    data, y = sampled(z, 4), z[:, 0] > 0.85
    recalls = [
        ObservableClassifier(class_weight=each).fit(data, y).predict(data)[y].mean()
        for each in (None, "balanced")
    ]
    assert recalls[0] < 0.3 and recalls[1] > 0.8


def test_scikit_learns_tools_take_measurements():
    z = uniform(120, 3)
    data, y = sampled(z, 300), z[:, 0] + z[:, 1] > 0
    assert cross_val_score(ObservableClassifier(), data, y, cv=3).min() > 0.85
    search = GridSearchCV(ObservableRegressor(), {"alpha": [100.0, 1e-3]}, cv=2, n_jobs=2)
    assert search.fit(data, z[:, 0]).best_params_ == {"alpha": 1e-3}
    for ensemble in True, False:
        calibrated = CalibratedClassifierCV(ObservableClassifier(), cv=3, ensemble=ensemble)
        assert calibrated.fit(data, y).score(data, y) > 0.9
    predicted = cross_val_predict(ObservableRegressor(locality=1), list(data), z, cv=2)
    assert np.abs(predicted - z).mean() < 0.06


def test_early_stopping_spends_shots_near_the_boundary():
    z = uniform(300, 1)
    model = ObservableClassifier().fit(exact(z), z[:, 0] > 0)
    data = sampled(z, 1024)
    labels, shots = model.replay(data, growth=4)
    assert set(shots) == {16, 64, 256, 1024}
    assert shots[np.abs(z[:, 0]) > 0.8].mean() < 20 < 300 < shots[np.abs(z[:, 0]) < 0.05].mean()
    for count in set(shots):
        rows = shots == count
        assert np.array_equal(labels[rows], model.predict(data[rows].first_shots(count)))
    assert np.mean(labels == (z[:, 0] > 0)) > 0.96


def test_error_bars_match_the_scatter():
    z = uniform(200, 2)
    model = ObservableRegressor().fit(sampled(z, 2000), z[:, 0] + z[:, 0] * z[:, 1])
    values, errors = model.predict(sampled(np.full((3000, 2), 0.6), 100), return_std=True)
    assert errors.mean() == pytest.approx(values.std(), rel=0.05)


def test_a_chain_predicts_at_any_width():
    field = uniform(100, 1)
    model = ObservableRegressor("chain").fit(sampled(np.tile(field, 6), 2000), field[:, 0] ** 2)
    assert model.score(sampled(np.tile(field, 41), 500), field[:, 0] ** 2) > 0.99
    assert (model.settings_, model.settings_for(41)) == (["Z" * 6], ["Z" * 41])


def small_model():
    z = uniform(40, 2)
    data = sampled(z, 100, jobs=[Job(id="d1", device="ibm_fez", qpu_seconds=4)])
    model = ObservableClassifier(["IZ", "ZZ"], class_weight={3: 2.0})
    return model.fit(data, np.where(z[:, 0] > 0, 3, 7)), data


def test_a_model_file_keeps_the_model_and_its_jobs(tmp_path):
    model, data = small_model()
    model.save(tmp_path / "model.json")
    copy = load(tmp_path / "model.json")
    assert np.array_equal(copy.predict_proba(data), model.predict_proba(data))
    assert copy.get_params() == model.get_params()
    assert (copy.jobs_, copy.top_paulis()) == (data.jobs, model.top_paulis())
    assert np.mean(load(FIXTURE).predict(data) == model.predict(data)) > 0.95
    regressor = ObservableRegressor().fit(data, np.arange(40.0))
    assert np.array_equal(from_dict(regressor.to_dict()).predict(data), regressor.predict(data))
    with pytest.raises(ValueError, match="do not match"):
        from_dict(json.loads(FIXTURE.read_text()) | {"deviations": [0.0]})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"observable": ["XZ"]}, "XZ was not measured"),
        ({"observable": "pairs"}, "was not measured"),
        ({"observable": "z"}, "nothing to fit"),
        ({"observable": "chian"}, "Did you mean 'chain'"),
        ({"observable": 3}, "a name, Pauli labels"),
        ({"observable": Observables.diagonal(2, 3)}, "y needs 2 outputs"),
        ({"alpha": -1}, "alpha"),
        ({"locality": 0}, "locality"),
        ({"max_settings": 0}, "max_settings"),
        ({"predict_shots": 0.5}, "predict_shots"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        ObservableClassifier(**arguments).fit(sampled(uniform(6, 2), 8), [0, 1] * 3)


def test_bad_data_names_its_cause():
    model, data = small_model()
    only_x = Measurements.from_shadows(*np.zeros((2, 3, 50, 2)))
    for call, cause in [
        (lambda: model.predict(np.zeros((2, 2))), "from_expectations"),
        (lambda: model.predict(sampled(uniform(2, 3), 8)), "fitted on 2 qubits"),
        (lambda: model.predict(exact(uniform(2, 2))), "ZZ was not measured"),
        (lambda: model.predict(only_x), "IZ was not measured"),
        (lambda: model.predict(data[:0]), "no rows"),
        (lambda: model.replay(exact(uniform(2, 2))), "only expectations"),
        (lambda: clone(model).fit(data, [0, 1]), "40 rows"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    with pytest.raises(NotFittedError):
        clone(model).predict(data)


def test_auto_shares_a_chain_only_where_the_qubits_are_alike():
    rng = np.random.default_rng(0)
    field, bases = uniform(40, 1), rng.integers(3, size=(40, 60, 8))
    kinds = []
    for means in np.tile(field, 8), np.hstack([field, uniform(40, 7, seed=1)]):
        bits = rng.random(bases.shape) < (1 - means[:, None] * (bases == 2)) / 2
        model = ObservableRegressor().fit(Measurements.from_shadows(bits, bases), field[:, 0])
        kinds.append(model.observable_family_.kind)
    assert kinds == ["chain", "paulis"]
