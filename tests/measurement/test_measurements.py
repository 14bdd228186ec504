import dataclasses
import io
import json
import pickle
import zipfile
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.primitives import BitArray, StatevectorSampler
from qiskit.quantum_info import Pauli, PauliList, Statevector
from sklearn.model_selection import train_test_split

from qiskit_learnobs import Job, Measurements, Usage
from qiskit_learnobs.limits import MAX_MEASUREMENT_BYTES
from qiskit_learnobs.measurement.packed_bits import pack_bits

FIXTURE = Path(__file__).parents[1] / "fixtures" / "measurements-format-1.npz"
JOB = Job(
    id="d1",
    device="ibm_fez",
    qubits=((3, 4), (7, 8)),
    qpu_seconds=4.0,
    calibration=datetime(2026, 5, 1, tzinfo=UTC),
    versions={"qiskit": "2.5.0"},
)


def make_examples():
    rng = np.random.default_rng(0)
    provenance = {"jobs": [JOB], "usage": Usage(1, 12, 900, 4.0)}
    counts = [[{"00": 70 + row, "01": 9}, {"10": 5, "11": 1 + row}] for row in range(6)]
    shadows = rng.integers(2, size=(6, 90, 2)), rng.integers(3, size=(6, 90, 2))
    values = rng.uniform(-1, 1, (6, 2))
    return [
        Measurements.from_counts(counts, ["ZZ", "XZ"], **provenance),
        Measurements.from_shadows(*shadows, **provenance),
        Measurements.from_expectations(values, ["IZ", "XZ"], 100, **provenance),
    ]


parametrize_data_kinds = pytest.mark.parametrize(
    "data", make_examples(), ids=["counts", "shadows", "values"]
)


def test_sampler_results_match_statevector_expectations():
    state = QuantumCircuit(3)
    state.ry(0.4, 0), state.rx(1.1, 1), state.ry(2.3, 2), state.cx(0, 1), state.rz(0.5, 0)
    bases, circuits = ["ZZX", "ZYZ"], [state.copy(), state.copy()]
    circuits[0].h(0), circuits[1].sdg(1), circuits[1].h(1)
    circuits = [circuit.measure_all(inplace=False) for circuit in circuits]
    arrays = [r.data.meas for r in StatevectorSampler(seed=1).run(circuits, shots=4000).result()]
    labels = ["IIX", "IYI", "ZII", "IIZ", "IZX", "ZYZ", "III"]
    expected = [Statevector(state).expectation_value(Pauli(label)).real for label in labels]
    for row in arrays, [array.get_counts() for array in arrays]:
        data = Measurements.from_counts([row], bases)
        means, errors = data.expectations(labels, return_std=True)
        assert np.all(np.abs(means - expected) <= 4 * errors + 1e-12)
        assert errors.max() < 0.016


@pytest.mark.parametrize("num_qubits", [1, 7, 8, 9, 70])
def test_bit_arrays_match_qiskit_expectation_values(num_qubits):
    rng = np.random.default_rng(num_qubits)
    array = BitArray.from_bool_array(rng.random((3, 1, 70, num_qubits)) < rng.random(num_qubits))
    labels = ["".join(rng.choice(["I", "Z"], num_qubits)) for _ in range(5)]
    for counts in array, [array[row, 0].get_counts() for row in range(3)]:
        data = Measurements.from_counts(counts, ["Z" * num_qubits])
        assert np.allclose(data.expectations(PauliList(labels)), array.expectation_values(labels))


def test_covering_bases_are_weighted_by_shot_count():
    data = Measurements.from_counts([[{"0 0": 30}, {"11": 10}, {"1": 5}]], ["ZZ", "XZ", "YI"])
    means, errors = data.expectations(["IZ", "ZI", "XZ", "YI"], return_std=True)
    assert means.tolist() == [[0.5, 1, 1, -1]]
    assert errors[0, 0] == pytest.approx(np.sqrt(0.75 / 40), rel=0.03)
    assert errors.min() > 0.05
    assert "3 settings (ZZ, XZ, YI), 5 to 30 shots" in repr(data)


def test_counts_accept_integer_and_hexadecimal_keys():
    data = Measurements.from_counts([{"0x1": 3, 2: 1.0}], "ZZ")
    assert data.expectations(["IZ", "ZI"]).tolist() == [[-0.5, 0.5]]


def test_first_shots_is_unbiased_for_counts_and_ordered_for_bit_arrays():
    data = Measurements.from_counts([[{"00": 700, "11": 300}]] * 500, ["ZZ"]).first_shots(20)
    means = data.expectations(["IZ", "ZZ"])
    assert means[:, 0].mean() == pytest.approx(0.4, abs=0.035)
    assert means[:, 0].std() == pytest.approx(np.sqrt(0.84 / 20), rel=0.15)
    assert np.all(means[:, 1] == 1)
    ordered = Measurements.from_counts([[BitArray.from_samples([1] * 70 + [0] * 70, 1)]], ["Z"])
    assert ordered.first_shots(80).expectations("Z") == pytest.approx(-0.75)
    assert ordered.first_shots(80, skip=60).expectations("Z") == pytest.approx(0.75)


def test_sample_shots_is_seeded_and_without_replacement():
    for data in make_examples()[:2]:
        labels = ["IZ", "XZ"]
        all_shots = data.sample_shots(data.shots, seed=0)
        assert np.allclose(all_shots.expectations(labels), data.expectations(labels))
        assert data.sample_shots(30, seed=1) == data.sample_shots(30, seed=1)
        assert data.sample_shots(30, seed=1) != data.sample_shots(30, seed=2)
        assert data.sample_shots(30, seed=1).shots == 30


def test_shadow_column_index_is_qubit_index():
    bases = np.array([list(product(range(3), repeat=2)) * 2])
    bits = np.zeros_like(bases)
    bits[..., 0] = np.where(bases[..., 0] == 2, 1, np.arange(18) // 9)  # qubit 0 is |1>
    bits[..., 1] = np.where(bases[..., 1] == 0, 0, np.arange(18) // 9)  # qubit 1 is |+>
    data = Measurements.from_shadows(bits, bases)
    assert data.expectations(["IZ", "XI", "XZ", "IX", "ZI"]).tolist() == [[-1, 1, -1, 0, 0]]
    with pytest.raises(ValueError, match="IZ was not measured"):
        data.first_shots(6).expectations("IZ")


@pytest.mark.parametrize("expected_mean", [0.0, 0.6, 0.97])
def test_confidence_intervals_have_nominal_coverage(expected_mean):
    outcomes = np.random.default_rng(0).random((4000, 1, 1, 100)) < (1 - expected_mean) / 2
    means, errors = Measurements.from_bits(pack_bits(outcomes), "Z", 100).expectations("Z", True)
    assert (
        0.93
        < np.mean(np.abs(means - expected_mean) < 1.96 * errors)
        <= (0.97 if expected_mean < 0.9 else 1)
    )


def test_mitigated_values_are_not_clipped():
    values = np.array([[1.07, 0.0]])
    data = Measurements.from_expectations(values, ["IZ", "XI"], shots=[100, 400])
    values[:] = 0
    means, errors = data.expectations(["XI", "IZ"], return_std=True)
    assert means.tolist() == [[0, 1.07]]
    assert errors[0] == pytest.approx([0.05, 0.02], rel=0.02)
    assert not Measurements.from_expectations([[0.3]], ["Z"]).expectations("Z", True)[1].any()


def test_real_states_imply_zero_y_and_unmeasured_rows_raise():
    bits = np.zeros((2, 2, 1, 1), np.uint64)
    data = Measurements.from_bits(bits, ["Z", "X"], [[8, 8], [8, 0]], real=True)
    assert data.expectations(["Y", "Z"]).tolist() == [[0, 1], [0, 1]]
    with pytest.raises(ValueError, match="X was not measured in row 1"):
        data.expectations("X")


@parametrize_data_kinds
def test_row_indexing_and_concatenation(data):
    expected = data.expectations(["IZ", "XZ"])
    for rows in slice(1, 4), [5, 0], np.arange(6) % 2 == 0, -1:
        assert np.array_equal(data[rows].expectations(["IZ", "XZ"]), np.atleast_2d(expected[rows]))
    train, _, rows, _ = train_test_split(data, np.arange(6), random_state=0)
    assert train == data[rows]
    assert Measurements.concatenate([data[:2], data[2:]]) == data
    assert len(list(data)) == 6
    assert pickle.loads(pickle.dumps(data)) == data


def test_concatenate_aligns_bases_and_shot_counts():
    first = Measurements.from_counts([[{"0": 200}, {"1": 3}, {"0": 1, "1": 1}]], ["Z", "X", "Y"])
    second = Measurements.from_counts([[{"0": 4}, {"1": 2}, {"0": 1, "1": 3}]], ["X", "Y", "Z"])
    concatenated = Measurements.concatenate([first, second])
    assert concatenated.expectations(["X", "Y", "Z"]).tolist() == [[-1, 0, 1], [1, -1, -0.5]]
    with pytest.raises(ValueError, match="same measurement bases"):
        Measurements.concatenate([first, make_examples()[0]])


@parametrize_data_kinds
def test_measurements_are_immutable(data):
    with pytest.raises(dataclasses.FrozenInstanceError):
        data.jobs = ()
    with pytest.raises(ValueError, match="read-only"):
        (data.values if data.bits is None else data.bits)[0] = 0


ZEROS = np.zeros((2, 3, 2), int)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_examples()[0].expectations(["IZ", "YZ"]), "YZ was not measured"),
        (lambda: make_examples()[2].expectations("ZZ"), "ZZ was not measured"),
        (lambda: make_examples()[0].expectations("ZZZ"), "num_qubits=2"),
        (lambda: make_examples()[0].first_shots(85), "the 84 recorded shots"),
        (lambda: make_examples()[0].first_shots(0), "at least 1"),
        (lambda: make_examples()[2].first_shots(5), "only expectations"),
        (lambda: Measurements.from_counts([], ["Z"]), "at least one row"),
        (lambda: Measurements.from_counts({"0": 1}, ["Z"]), "got dict"),
        (lambda: Measurements.from_counts([[{"0": 1}]], ["Z", "X"]), r"len\(settings\)=2"),
        (lambda: Measurements.from_counts([[{"0": 1}] * 2], ["Z", "XX"]), "equally long"),
        (lambda: Measurements.from_counts([[{"0": 1}]], ["ZZ"]), r"\[0\]\[0\].*wrong width"),
        (lambda: Measurements.from_counts([[{4: 1}]], ["ZZ"]), "wrong width"),
        (lambda: Measurements.from_counts([[BitArray.from_samples([1], 3)]], "ZZ"), "3 bits"),
        (lambda: Measurements.from_counts([[{"02": 1}]], ["ZZ"]), "0s and 1s"),
        (lambda: Measurements.from_counts([[{"0": 0.5}]], ["Z"]), "from_expectations"),
        (lambda: Measurements.from_counts([[{"0": 2, "1": -1}]], ["Z"]), "got -1"),
        (lambda: Measurements.from_counts([[{}]], ["Z"]), "number of shots"),
        (lambda: Measurements.from_counts([[{"0": 10**12}]], ["Z"]), "limited"),
        (lambda: Measurements.from_counts([[{"0": 10**9}]] * 99, ["Z"]), "GiB"),
        (lambda: Measurements.from_counts([[None]], ["Z"]), "dict or a BitArray"),
        (lambda: Measurements.from_shadows(ZEROS, ZEROS[:1]), "same shape"),
        (lambda: Measurements.from_shadows(ZEROS[0], ZEROS[0]), "rows, shots, qubits"),
        (lambda: Measurements.from_shadows(ZEROS - 1, ZEROS), "0 or 1.*got -1"),
        (lambda: Measurements.from_shadows(ZEROS, ZEROS + 3), "0, 1 or 2.*got 3"),
        (lambda: Measurements.from_shadows(ZEROS + np.nan, ZEROS), "got nan"),
        (lambda: Measurements.from_shadows([[[0]], [[0], [1]]], ZEROS), "ragged"),
        (lambda: Measurements.from_expectations([[0], [0, 1]], ["Z"]), "ragged"),
        (lambda: Measurements.from_expectations([[0, 1]], ["Z"]), "a column for each"),
        (lambda: Measurements.from_expectations([[np.nan]], ["Z"]), "finite"),
        (lambda: Measurements.from_expectations([[512]], ["Z"]), "between -1 and 1"),
        (lambda: Measurements.from_expectations([[0, 1]], ["Z", "Z"]), "twice"),
        (lambda: Measurements.from_expectations([[0]], ["Z"], shots=0), "at least 1"),
        (lambda: Measurements.from_bits(np.full((1, 1, 1, 1), 4), "Z", 2), "beyond the last"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@parametrize_data_kinds
def test_save_and_load_round_trip(data, tmp_path):
    data.save(tmp_path / "data")
    assert Measurements.load(tmp_path / "data") == data
    with np.load(tmp_path / "data", allow_pickle=False) as file:
        assert np.array_equal(file["samples"], data.samples)


def test_format_version_1_loads():
    data = Measurements.load(FIXTURE)
    assert data.jobs == (JOB,)
    assert data.usage.qpu_seconds == 4
    assert data.digest.startswith("6997a9d360b2")
    assert data[::-1].digest != data.digest
    assert data[0].expectations(["ZZ", "XZ"])[0] == pytest.approx([61 / 79, -4 / 6])


def test_corruption_and_truncation_never_change_data_silently(tmp_path):
    content, original, path = FIXTURE.read_bytes(), Measurements.load(FIXTURE), tmp_path / "data"
    for index in range(len(content)):
        flipped = content[:index] + bytes([content[index] ^ 0x41]) + content[index + 1 :]
        path.write_bytes(flipped if index % 8 else content[:index])
        try:
            assert Measurements.load(path) == original
        except ValueError as error:
            assert "damaged" in str(error), index


def encode_npy(array, shape=None):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue().replace(b"(6, 2), }" + b" " * 10, (shape or b"(6, 2), }").ljust(19))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2, "unknown_key": 1}, "newer.*Upgrade"),
        ({"format": "other"}, "does not name"),
        ({"jobs": [{"id": 3}]}, "header is damaged"),
        ({"header.json": b"[" * 10**5}, "header is damaged"),
        ({"bits.npy": encode_npy(np.array([print], object))}, "must hold <u8"),
        (
            {"samples.npy": encode_npy(np.ones((6, 2), int), b"(6, 20000000000), }")},
            "does not match its shape",
        ),
        (
            {"bits.npy": encode_npy(np.zeros((0, 2, 2, 10**12), np.uint64))},
            "does not match its shape",
        ),
        ({"samples.npy": encode_npy(np.full((6, 2), 999))}, "bits must be shaped"),
        ({"samples.npy": encode_npy(np.full((6, 2), -1))}, "integers from 0"),
        ({"paulis.npy": encode_npy(np.full((2, 2), 9, np.uint8))}, "Pauli codes"),
        ({"bits.npy": None}, "either bits or values"),
        ({"compression": zipfile.ZIP_DEFLATED, "bits.npy": bytes(10**7)}, "compressed"),
    ],
)
def test_invalid_file_raises_descriptive_error(changes, message, tmp_path):
    with zipfile.ZipFile(FIXTURE) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(members["header.json"])
    header |= {key: value for key, value in changes.items() if "." not in key}
    compression = header.pop("compression", zipfile.ZIP_STORED)
    members |= {"header.json": json.dumps(header)} | {k: v for k, v in changes.items() if "." in k}
    with zipfile.ZipFile(tmp_path / "data", "w", compression) as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)
    with pytest.raises(ValueError, match=message):
        Measurements.load(tmp_path / "data")


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "data").open("wb") as file:
        file.truncate(2 * MAX_MEASUREMENT_BYTES)
    with pytest.raises(ValueError, match="too large"):
        Measurements.load(tmp_path / "data")
