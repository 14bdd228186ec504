import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import StandardScaler

from qiskit_learnobs.estimators.encoding import Encoding

X = np.random.default_rng(0).normal(3, 2, (200, 3))


@pytest.mark.parametrize("unit", [1, 1e-300, 1e300])
def test_standard_is_scikit_learns_scaler_in_any_unit(unit):
    encoded = Encoding.standard(X * unit)(X * unit)
    np.testing.assert_allclose(encoded, StandardScaler().fit_transform(X), atol=1e-12)


def test_identity_changes_nothing():
    np.testing.assert_array_equal(Encoding.identity(3)(X), X)


def test_a_feature_that_never_varied_is_ignored():
    encoding = Encoding.standard(np.c_[X, np.full(200, 0.1)])
    assert not encoding(np.c_[X, np.full(200, 7.0)])[:, 3].any()


def test_weights_are_those_of_scikit_learns_scaler():
    weight = np.arange(200.0) % 4
    theirs = StandardScaler().fit(X, sample_weight=weight).transform(X)
    np.testing.assert_allclose(Encoding.standard(X, weight)(X), theirs, atol=1e-12)


def test_a_data_frame_is_encoded_like_its_values():
    encoding = Encoding.standard(np.c_[X, np.ones(200)])
    np.testing.assert_array_equal(
        encoding(pd.DataFrame(X[:, [0, 1, 2, 2]])), encoding(X[:, [0, 1, 2, 2]])
    )


def test_the_four_arrays_of_the_first_format_clip_and_project():
    stored = {"center": [1, 0], "scale": [2, 1], "limit": [3, 3], "projection": [[1], [10]]}
    encoding = Encoding(**{name: np.array(each, float) for name, each in stored.items()})
    np.testing.assert_array_equal(encoding([[5, 0.5], [99, -99]]), [[7], [-27]])


def test_a_single_row_ignores_no_feature():
    np.testing.assert_allclose(Encoding.standard(X[:1])(X), X - X[0], atol=1e-12)


def test_one_wild_value_does_not_flatten_its_feature():
    wild = X.copy()
    wild[0, 0] = 1e9
    encoded = Encoding.robust(wild)(wild)
    np.testing.assert_allclose(encoded[1:], Encoding.robust(X)(X)[1:], atol=0.2)


def test_a_rare_indicator_survives_robust_scaling():
    rare = np.zeros((500, 1))
    rare[:2] = 1
    assert np.ptp(Encoding.robust(np.c_[rare, np.arange(500)])(np.c_[rare, rare])[:, 0]) > 3
