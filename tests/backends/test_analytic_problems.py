"""One suite of closed-form problems, run on every backend.

The circuit is ``ry(x, 0); cx(0, 1); ry(theta, 1); rz(phi, 0)``.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pytest
from numpy import cos, sin
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.primitives import BackendEstimatorV2, StatevectorEstimator, StatevectorSampler
from qiskit.quantum_info import SparsePauliOp, Statevector
from qiskit_aer import AerSimulator
from qiskit_aer.primitives import EstimatorV2, SamplerV2

from qiskit_learnobs import QNN, Observables, measure
from qiskit_learnobs.backends import Profile, SamplerEstimator, load_profiles, tiles_of
from qiskit_learnobs.backends.aer import AerEstimator, fake_backend
from tests.standin.ledger import Instance

SHOTS = 4096
LABELS = ["IZ", "ZI", "ZZ", "XX", "XY"]
X = np.array([[0.7], [2.2]])
WEIGHTS = np.array([0.5, 0.9])

EXACT_BACKENDS = {
    "statevector": lambda: "statevector",
    "aer_statevector": lambda: "aer_statevector",
    "aer_device_exact": lambda: create_noiseless_profile("aer"),
    "statevector_device_exact": lambda: create_noiseless_profile("statevector"),
    "AerEstimator": AerEstimator,
    "StatevectorEstimator": StatevectorEstimator,
    "EstimatorV2": EstimatorV2,
}
SAMPLED_BACKENDS = {
    "statevector_sampled": lambda: "statevector",
    "aer_shots": lambda: "aer_shots",
    "aer_noisy": lambda: "aer_noisy",
    "statevector_noisy": lambda: "statevector_noisy",
    "ibm": lambda: "ibm",
    "ibm_batch": lambda: "ibm_batch",
    "ibm_session": lambda: "ibm_session",
    "aer_device": lambda: create_noiseless_profile("aer"),
    "statevector_device": lambda: create_noiseless_profile("statevector"),
    "AerSimulator": lambda: AerSimulator(method="density_matrix"),
    "fake_device": lambda: fake_backend("fake_perth", noise_scale=0),
    "StatevectorSampler": lambda: SamplerEstimator(
        StatevectorSampler(seed=np.random.default_rng(0))
    ),
    "SamplerV2": lambda: SamplerEstimator(SamplerV2(seed=0)),
    "BackendEstimatorV2": lambda: BackendEstimatorV2(backend=AerSimulator()),
}


@dataclass(frozen=True)
class BackendCase:
    """The keyword arguments that select a backend, and the largest error of one Pauli on it."""

    options: dict[str, Any]
    tolerance: float


def create_noiseless_profile(kind):
    return Profile("noiseless", kind, device="fake_manila", noise_scale=0)


def build_circuit():
    (x,), (theta, phi) = ParameterVector("x", 1), ParameterVector("w", 2)
    circuit = QuantumCircuit(2)
    circuit.ry(x, 0)
    circuit.cx(0, 1)
    circuit.ry(theta, 1)
    circuit.rz(phi, 0)
    return circuit


def compute_values(x, theta, phi):
    """Return the expectation values of LABELS."""
    coherence = sin(x) * cos(theta)
    return np.array(
        [cos(x), cos(x) * cos(theta), cos(theta), coherence * cos(phi), coherence * sin(phi)]
    )


def compute_derivatives(*angles):
    """Return the derivatives by (x, theta, phi), shaped (labels, 3), by the complex step."""
    step = 1e-30
    return (
        np.transpose([compute_values(*row).imag for row in angles + 1j * step * np.eye(3)]) / step
    )


VALUES = np.array([compute_values(*row, *WEIGHTS) for row in X])
DERIVATIVES = np.array([compute_derivatives(*row, *WEIGHTS) for row in X])


@cache
def compute_kingston_bias_bound(tiling):
    """Return twice the probability of any error in one shot, averaged over the tiles."""
    device = fake_backend("fake_kingston")
    target, max_sx_count = device.target, 5
    probabilities = [
        # An average gate infidelity r means an error with probability r·(d + 1)/d.
        1.25 * target["cz"][tile].error
        + sum(
            target["measure"][q,].error + 1.5 * max_sx_count * target["sx"][q,].error for q in tile
        )
        for tile in tiles_of(build_circuit(), device, tiling=tiling)
    ]
    return 2 * np.mean(probabilities)


@pytest.fixture(params=[*EXACT_BACKENDS, *SAMPLED_BACKENDS])
def case(request):
    name = request.param
    if name in EXACT_BACKENDS:
        return BackendCase({"backend": EXACT_BACKENDS[name]()}, 1e-10)
    if name.startswith("ibm"):
        request.getfixturevalue("standin").instances = [Instance("paid", devices=("ibm_lagos",))]
    tiling = name != "aer_noisy"  # 41 tiles take seconds on Aer; aer_device is tiled
    bias = compute_kingston_bias_bound(tiling) if name.endswith("_noisy") else 0
    options = {"backend": SAMPLED_BACKENDS[name](), "shots": SHOTS, "seed": 0, "tiling": tiling}
    return BackendCase(options, 5 / np.sqrt(SHOTS) + bias)


def test_suite_covers_every_shipped_profile():
    assert set(load_profiles()) <= {*EXACT_BACKENDS, *SAMPLED_BACKENDS}


def test_values_and_jacobian(case):
    observables = Observables.fixed([SparsePauliOp(label) for label in LABELS])

    with QNN(build_circuit(), observables, **case.options) as qnn:
        values = qnn.forward(X, WEIGHTS)
        jacobian = qnn.jacobian(X, WEIGHTS, input_gradients=True)

    assert values == pytest.approx(VALUES, abs=case.tolerance)
    assert jacobian.inputs == pytest.approx(DERIVATIVES[..., :1], abs=case.tolerance)
    assert jacobian.weights == pytest.approx(DERIVATIVES[..., 1:], abs=case.tolerance)


def test_learned_observable_and_its_gradients(case):
    columns = [LABELS.index("ZI"), LABELS.index("XY")]
    coefficients, cotangent = np.array([[0.4, -0.6]]), np.array([[0.7], [-0.3]])
    values, derivatives = VALUES[:, columns], DERIVATIVES[:, columns, 1:]

    with QNN(build_circuit(), Observables.from_paulis(["ZI", "XY"]), **case.options) as qnn:
        outputs = qnn.forward(X, WEIGHTS, coefficients)
        gradients = qnn.backward(X, WEIGHTS, coefficients, cotangent)

    # The coefficients and the cotangent have an L1 norm of 1, so one Pauli's tolerance applies.
    assert outputs == pytest.approx(values @ coefficients.T, abs=case.tolerance)
    assert gradients.observable == pytest.approx(cotangent.T @ values, abs=case.tolerance)
    assert gradients.weights == pytest.approx(
        np.einsum("rk,kp,rpw->w", cotangent, coefficients, derivatives), abs=case.tolerance
    )


def test_circuits_and_statevectors_as_rows(case):
    circuit = build_circuit()
    first, second = (circuit.assign_parameters([*WEIGHTS, *row]) for row in X)
    flipped = first.copy()
    flipped.x(1)

    data = measure([first, Statevector(second), flipped], LABELS, **case.options)

    expected = np.vstack([VALUES, VALUES[0] * [1, -1, -1, 1, 1]])
    assert data.expectations(LABELS) == pytest.approx(expected, abs=case.tolerance)
