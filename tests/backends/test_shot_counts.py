"""A stated shot count is the exact number of samples, whatever the number of tiles."""

from math import ceil

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from sklearn.datasets import make_moons

from qiskit_learnobs import (
    QNN,
    Observables,
    QNNClassifier,
    QNNRegressor,
    collect,
    layered_circuit,
    measure,
)
from qiskit_learnobs.backends import Profile, tiles_of
from qiskit_learnobs.backends.aer import fake_backend
from qiskit_learnobs.backends.store import Store
from tests.standin.ledger import Instance

TILE_COUNT = 7  # copies of a one-qubit circuit on Lagos
Z = Observables.fixed_z(1, 1)


def create_backend(kind, request, device="lagos"):
    if kind != "ibm":
        return Profile(device, kind, device=f"fake_{device}", shots=1024)
    request.getfixturevalue("standin").instances = [Instance("paid", devices=(f"ibm_{device}",))]
    return "ibm"


@pytest.fixture(params=["aer", "statevector", "ibm"])
def backend(request):
    return create_backend(request.param, request)


def build_rotation():
    circuit = QuantumCircuit(1)
    circuit.ry(ParameterVector("x", 1)[0], 0)
    return circuit


def get_angles(row_count):
    return np.linspace(0, np.pi, row_count)[:, None]


def assert_sample_count(z_values, shots):
    """Assert that each value is a mean of ``shots`` outcomes of ±1, and not of fewer."""
    plus_counts = (np.ravel(z_values) + 1) * shots / 2
    assert plus_counts == pytest.approx(plus_counts.round(), abs=1e-6)
    assert np.gcd.reduce([shots, *plus_counts.round().astype(int)]) == 1


def recover_z(model, predictions):
    """Return the <Z> behind each prediction of a regressor with a one-qubit diagonal observable."""
    coefficients = dict(model.observables_[0].to_list())
    return (predictions - coefficients.get("I", 0).real) / coefficients["Z"].real


@pytest.mark.parametrize("shots", [1, 4, 16])
def test_measure_returns_the_stated_samples(backend, shots):
    rows = [build_rotation().assign_parameters(row) for row in get_angles(30)]

    data = measure(rows, ["Z"], backend=backend, shots=shots, seed=0)

    assert (data.shots, data.fewest_shots) == (shots, shots)
    assert_sample_count(data.expectations(["Z"]), shots)
    assert data.usage.shots == len(rows) * ceil(shots / TILE_COUNT)


def test_profile_shots_are_the_exact_sample_count(backend):
    data = measure([build_rotation().assign_parameters([1.0])], ["Z"], backend=backend)

    assert data.shots == 1024


@pytest.mark.parametrize("shots", [1, 9])
def test_qnn_averages_the_stated_samples(backend, shots):
    qnn = QNN(build_rotation(), Z, backend=backend, shots=shots, seed=0)

    assert_sample_count(qnn.forward(get_angles(30)), shots)
    assert qnn.samples_per_pauli()[-1] == shots


def test_gradient_uses_the_stated_samples(backend):
    qnn = QNN(build_rotation(), Z, backend=backend, shots=1, seed=0)

    derivatives = qnn.jacobian(get_angles(30), input_gradients=True).inputs

    # Half the difference of two outcomes of ±1.
    assert set(derivatives.round(9).ravel()) <= {-1, 0, 1}


def test_error_bars_are_those_of_the_stated_samples(backend):
    shots, X = 8, np.linspace(1.5, 1.6, 60)[:, None]

    def compute_errors_by_value(backend):
        qnn = QNN(build_rotation(), Z, backend=backend, shots=shots, seed=0)
        values, errors = qnn.forward(X, return_std=True)
        return dict(zip(values.round(9).ravel(), errors.ravel(), strict=True))

    untiled = compute_errors_by_value("aer_shots")
    assert untiled[0] == pytest.approx(1 / np.sqrt(shots), rel=1 / shots)
    assert compute_errors_by_value(backend)[0] == pytest.approx(untiled[0], abs=1e-10)


@pytest.mark.parametrize("predict_shots", [1, 9])
def test_prediction_takes_predict_shots_samples(backend, predict_shots):
    X = get_angles(30)
    model = QNNRegressor(build_rotation(), observable="diagonal", random_state=0)
    model.fit(X, np.cos(X[:, 0])).set_params(backend=backend, predict_shots=predict_shots)

    assert_sample_count(recover_z(model, model.predict(X)), predict_shots)


@pytest.mark.parametrize(("shots", "predict_shots"), [(9, None), (9, 20)])
def test_fit_and_predict_takes_the_stated_samples(backend, shots, predict_shots):
    X = get_angles(30)
    model = QNNRegressor(build_rotation(), observable="diagonal", backend=backend, random_state=0)
    model.set_params(shots=shots, predict_shots=predict_shots)

    prediction = model.fit_and_predict(X, np.cos(X[:, 0]), X + 0.01)

    assert_sample_count(recover_z(model, prediction.values), predict_shots or shots)
    assert model.trained_with_["shots"] == shots


@pytest.mark.parametrize("kind", ["aer", "statevector", "ibm"])
def test_single_shots_come_from_all_tiles_equally(kind, request):
    backend, row_count = create_backend(kind, request), 400
    readout = fake_backend("fake_lagos").target["measure"]
    errors = [readout[qubit,].error for qubit in range(TILE_COUNT)]  # from 0.017 to 0.46
    if kind == "ibm":
        request.getfixturevalue("standin").readout_error = errors
    X = np.linspace(0.001, 0.01, row_count)[:, None]

    values = QNN(build_rotation(), Z, backend=backend, shots=1, seed=0).forward(X)

    expected = 1 - 2 * np.mean(errors)
    assert_sample_count(values, 1)
    assert values.mean() == pytest.approx(expected, abs=4 * np.sqrt((1 - expected**2) / row_count))


@pytest.mark.parametrize("kind", ["aer", "statevector", "ibm"])
def test_chosen_shots_are_a_multiple_of_the_tile_count(kind, request):
    X, y = make_moons(12, noise=0.1, random_state=0)
    backend = create_backend(kind, request, "guadalupe")
    options = {"observable": "diagonal", "solver": "observable", "max_qpu_seconds": 60}
    model = QNNClassifier(layered_circuit(2, 1), backend=backend, random_state=0, **options)

    plan = model.plan(X, y)
    model.fit(X, y)

    tile_count = len(tiles_of(model.circuit_, fake_backend("fake_guadalupe")))
    assert tile_count == 5  # which divides no power of two
    assert plan.shots % tile_count == 0
    assert model.trained_with_["shots"] == plan.shots
    assert model.usage_.shots * tile_count == model.usage_.circuits * plan.shots


def test_device_noise_does_not_improve_accuracy_at_few_shots():
    options = {"observable": "local", "solver": "gradient", "max_epochs": 10, "random_state": 0}
    model = QNNClassifier("layered", **options).fit(*make_moons(200, noise=0.2, random_state=0))
    X, y = make_moons(800, noise=0.2, random_state=1)
    max_standard_error = np.sqrt(2 * 0.25 / len(X))  # of a difference of two accuracies

    for shots in (1, 4, 16):
        ideal, noisy = (
            model.set_params(backend=name, predict_shots=shots).score(X, y)
            for name in ("aer_shots", "statevector_noisy")
        )
        assert noisy <= ideal + 4 * max_standard_error, f"predict_shots={shots}"


def test_store_keeps_the_surplus_and_replays_the_same_samples(standin):
    standin.instances = [Instance("paid", devices=("ibm_lagos",))]
    row = QuantumCircuit(1)
    row.h(0)
    ticket = measure([row], ["Z"], backend="ibm", shots=100, wait=False)

    first, second = ticket.result(), collect(ticket.id)

    (path,) = Store().folder.rglob("*.answers.npz")
    assert 105 in np.concatenate([array.ravel() for array in np.load(path).values()])  # 7 tiles
    assert first.shots == 100 and np.array_equal(first.bits, second.bits)
