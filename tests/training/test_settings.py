import numpy as np
import pytest
from qiskit.quantum_info import Statevector

from qiskit_learnobs import (
    Measurements,
    ObservableClassifier,
    ObservableRegressor,
    Observables,
    measure,
)
from qiskit_learnobs.measurement.packed_bits import pack_bits
from qiskit_learnobs.observables import Paulis


def bloch_table(vectors, paulis):
    """Exact values of product states with these Bloch vectors, shaped (rows, qubits, 3)."""
    letters = np.concatenate([np.ones((*vectors.shape[:2], 1)), vectors], axis=2)
    values = letters[:, np.arange(paulis.num_qubits), paulis.codes].prod(axis=2)
    return Measurements.from_expectations(values, paulis)


def bloch_shadows(vectors, shots):
    rng = np.random.default_rng(0)
    bases = rng.integers(3, size=(len(vectors), shots, vectors.shape[1]))
    means = vectors[np.arange(len(vectors))[:, None, None], np.arange(vectors.shape[1]), bases]
    return Measurements.from_shadows(rng.random(bases.shape) < (1 - means) / 2, bases)


def random_vectors(rows, qubits):
    vectors = np.random.default_rng(0).normal(size=(rows, qubits, 3))
    return vectors / np.linalg.norm(vectors, axis=2, keepdims=True)


def singles(qubits):
    return Paulis(np.vstack([letter * np.eye(qubits) for letter in (1, 2, 3)]))


def fits_a_setting(model):
    used = [label for each in model.observables_ for label in each.paulis.to_labels()]
    return all(
        any(all(a in ("I", b) for a, b in zip(label, s, strict=True)) for s in model.settings_)
        for label in used
    )


@pytest.mark.parametrize("source", ["exact", "shadows"])
def test_each_qubit_gets_the_axis_that_the_target_needs(source):
    vectors, axes = random_vectors(200, 5), [0, 2, 1, 1, 0]
    y = vectors[:, range(5), axes].sum(axis=1)
    data = bloch_table(vectors, singles(5)) if source == "exact" else bloch_shadows(vectors, 600)
    model = ObservableRegressor(max_settings=1, predict_shots=64).fit(data, y)
    assert model.settings_ == ["XYYZX"]
    assert fits_a_setting(model)


def test_a_hundred_qubits():
    vectors, axes = random_vectors(600, 100), np.random.default_rng(1).integers(3, size=100)
    y = vectors[:, range(0, 100, 5), axes[::5]].sum(axis=1)
    model = ObservableRegressor(max_settings=1).fit(bloch_table(vectors, singles(100)), y)
    assert list(model.settings_[0][::-5]) == ["XYZ"[axis] for axis in axes[::5]]


def test_further_settings_take_what_the_first_cannot():
    vectors = random_vectors(150, 2)
    y = 2 * vectors[:, 0, 0] * vectors[:, 1, 1] + vectors[:, 0, 2] * vectors[:, 1, 0]
    data = bloch_table(vectors, Observables.pairs(2, 1).paulis)
    one, two = (ObservableRegressor(max_settings=k).fit(data, y) for k in (1, 2))
    assert (one.settings_, sorted(two.settings_)) == (["YX"], ["XZ", "YX"])
    assert one.score(data, y) < 0.9 < 0.999 < two.score(data, y)
    assert len(ObservableRegressor(max_settings=50).fit(data, y).settings_) <= 9


def test_few_shots_choose_a_large_signal_over_a_clean_one():
    y = np.arange(200) % 2
    sign, jitter = 2 * y - 1, np.random.default_rng(0).normal(size=200)
    values = np.column_stack([0.08 * sign, np.clip(0.4 * sign + 0.25 * jitter, -0.99, 0.99)])
    data = Measurements.from_expectations(values, ["X", "Z"])
    chosen = [
        ObservableClassifier(max_settings=1, predict_shots=shots).fit(data, y).settings_
        for shots in (8, 10_000)
    ]
    assert chosen == [["Z"], ["X"]]


def test_paulis_whose_shots_agree_count_once():
    # Z on three qubits that always agree is one signal of 0.4. X is three separate ones of 0.3.
    y = np.arange(100) % 2
    paulis = Observables.full(3, 1).paulis
    paulis = paulis[np.isin(paulis.codes, (0, 1)).all(1) | np.isin(paulis.codes, (0, 3)).all(1)]
    sign, weights, in_z = (2 * y - 1)[:, None], paulis.weights, (paulis.codes == 3).any(axis=1)
    values = np.where(in_z, (0.4 * sign) ** (weights % 2), (0.3 * sign) ** weights)
    model = ObservableClassifier(max_settings=1, predict_shots=8)
    model.fit(Measurements.from_expectations(values, paulis), y)
    assert sorted(model.settings_[0]) == ["X", "X", "Z"]


def test_recorded_shots_teach_a_fit_to_cancel_shared_noise():
    # Qubit 1 says nothing of the target, but qubit 0 mostly copies it.
    rng = np.random.default_rng(0)
    y = rng.uniform(0, 0.1, 200)
    noise = rng.random((200, 2048)) < 0.5
    bits = pack_bits(np.stack([noise | (rng.random(noise.shape) < y[:, None]), noise], axis=1))
    data = Measurements.from_bits(bits[:, None], "ZZ", 2048)
    model = ObservableRegressor(locality=1, predict_shots=64).fit(data, y)
    terms = dict(model.observables_[0].to_list())
    assert terms["ZI"] / terms["IZ"] == pytest.approx(-0.95, abs=0.05)
    plain = ObservableRegressor(locality=1).fit(data, y)
    assert model.score(data.first_shots(64), y) > max(0.25, plain.score(data.first_shots(64), y))


def test_separate_circuits_are_chosen_and_never_merged():
    y = np.arange(60) % 2
    counts = [[{"0": 50 + size * each, "1": 50} for size in (20, 200, 0, 90)] for each in y]
    data = Measurements.from_counts(counts, ["IIIZ", "IIZI", "IZII", "ZIII"])
    model = ObservableClassifier(max_settings=2, predict_shots=8).fit(data, y)
    assert sorted(model.settings_) == ["IIZI", "ZIII"]
    assert fits_a_setting(model)


def test_a_chain_learns_the_setting_of_the_cluster_state():
    y = np.arange(20) % 2

    def states(qubits):
        """Cluster states, whose ZXZ are all 1, and the same with all of them -1."""
        bits = np.arange(2**qubits)
        flips = np.bitwise_count(bits & bits >> 1) + y[:, None] * np.bitwise_count(bits)
        return [Statevector(row) for row in (-1.0) ** flips / 2 ** (qubits / 2)]

    model = ObservableClassifier("chain", max_settings=1, predict_shots=2)
    model.fit(measure(states(6), "shadows", shots=500, seed=0), y)
    assert model.settings_ in (["XZ" * 3], ["ZX" * 3])
    assert model.score(measure(states(12), model.settings_for(12), shots=2, seed=0), y) == 1


def test_rows_that_do_not_differ_still_give_a_model():
    data = Measurements.from_expectations(np.full((8, 2), 0.5), ["X", "Z"])
    model = ObservableClassifier(max_settings=1, predict_shots=8).fit(data, [0, 1] * 4)
    assert np.allclose(model.predict_proba(data), 0.5, atol=0.05)


def test_a_chain_takes_a_longer_period_where_its_setting_needs_one():
    vectors = np.repeat(random_vectors(100, 1), 8, axis=1)
    y = vectors[:, 0, 0] ** 2 - vectors[:, 0, 2] ** 2
    model = ObservableRegressor("chain", locality=2, max_settings=1, predict_shots=1000)
    model.fit(bloch_table(vectors, Observables.chain(8, locality=2).paulis), y)
    (setting,) = model.settings_for(11)
    assert "XX" in setting and "ZZ" in setting and setting.endswith(model.settings_[0])
