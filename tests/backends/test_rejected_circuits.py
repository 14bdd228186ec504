"""Circuits and sizes that a backend cannot run as written raise an error before any job."""

import pytest
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.primitives import StatevectorEstimator
from qiskit_aer.primitives import EstimatorV2

from qiskit_learnobs import QNN, Observables, measure
from qiskit_learnobs.backends import Profile
from qiskit_learnobs.backends.aer import fake_backend
from tests.backends.test_dynamic_circuits import build_if_else, build_measure, build_reset

TWIRLING_OPTIONS = [{"twirling": True}, {"resilience_level": 1}, {"resilience_level": 2}]


def build_separated_pulses(separator):
    circuit = QuantumCircuit(2)
    circuit.x(0)
    circuit.barrier() if separator == "barrier" else circuit.delay(1600, 0)
    circuit.x(0)
    return circuit


@pytest.mark.parametrize("options", TWIRLING_OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("instruction", "row"),
    [
        ("measure", build_measure(0.9, 0.8)),
        ("if_else", build_if_else(0.9, 0.8)),
        ("barrier", build_separated_pulses("barrier")),
    ],
)
def test_twirling_rejects_instructions_that_it_cannot_keep(lagos, options, instruction, row):
    with pytest.raises(ValueError, match=f"'{instruction}'.*twirling.*'aer_shots'"):
        measure([row], ["ZZ"], backend=Profile("p", "ibm", **options), shots=64)
    assert not lagos.jobs


def test_dynamical_decoupling_rejects_control_flow(lagos):
    profile = Profile("p", "ibm", dynamical_decoupling="XY4")
    with pytest.raises(ValueError, match=r"'if_else'.*dynamical_decoupling"):
        measure([build_if_else(0.9, 0.8)], ["ZZ"], backend=profile, shots=64)
    assert not lagos.jobs


@pytest.mark.parametrize("options", TWIRLING_OPTIONS, ids=str)
def test_twirling_keeps_delays_and_resets(lagos, options):
    row = build_separated_pulses("delay")
    row.reset(0)
    row.x(0)
    profile = Profile("p", "ibm", **options)

    measurements = measure([row], ["IZ"], backend=profile, shots=64, tiling=False)

    assert measurements.expectations(["IZ"]).item() == pytest.approx(-1)
    assert {"delay", "reset"} <= set(lagos.jobs[0].circuits[0].count_ops())


@pytest.mark.parametrize("estimator", [StatevectorEstimator, EstimatorV2])
def test_stock_estimators_reject_a_reset(estimator):
    with pytest.raises(ValueError, match=r"'reset'.*'aer_statevector'"):
        measure([build_reset(0.9, 0.8)], ["ZZ"], backend=estimator())


def test_profile_layout_must_match_a_transpiled_circuit():
    device = fake_backend("fake_manila")
    row = transpile(build_separated_pulses("delay"), device, initial_layout=[3, 4])
    profile = Profile("p", "statevector", device="fake_manila", initial_layout=(0, 1), shots=8)
    with pytest.raises(ValueError, match=r"qubits \[3, 4\].*initial_layout=\[0, 1\]"):
        measure([row], ["ZZ"], backend=profile)


def test_unbound_delay_is_rejected_under_noise():
    circuit = QuantumCircuit(1)
    circuit.delay(Parameter("duration"), 0)
    with pytest.raises(ValueError, match=r"'delay'.*unbound.*'statevector'"):
        QNN(circuit, Observables.fixed_z(1, 1), backend="statevector_noisy")


def append_stretch(circuit):
    circuit.delay(circuit.add_stretch("gap"), 0)


def append_variable(circuit):
    circuit.add_var("flag", True)


def append_timed_box(circuit):
    with circuit.box(duration=100):
        circuit.x(0)


@pytest.mark.parametrize(
    ("append_instruction", "name"),
    [(append_stretch, "delay"), (append_variable, "store"), (append_timed_box, "box")],
)
def test_instructions_that_no_backend_runs_are_named(append_instruction, name):
    row = QuantumCircuit(1)
    append_instruction(row)
    with pytest.raises(ValueError, match=f"'{name}'.*no backend"):
        measure([row], ["Z"], backend="aer_shots")


def test_samples_of_one_circuit_are_limited():
    qnn = QNN(real_amplitudes(9), Observables.fixed_z(9, 1), backend="aer_shots", shots=2**29 + 1)
    with pytest.raises(ValueError, match="1 GiB of samples"):
        qnn.expectations([[]], [0.0] * qnn.num_weights)


def test_trajectory_width_is_limited():
    circuit = zz_feature_map(21, 1, "linear").compose(real_amplitudes(21, reps=1))
    observables = Observables.from_paulis(["Z" * 21])
    profile = Profile("p", "statevector", gate_error=0.01, shots=1)
    qnn = QNN(circuit, observables, backend=profile)
    with pytest.raises(ValueError, match=r"21 qubits.*at most 20.*'aer_noisy'"):
        qnn.expectations([[0.1] * 21], [0.1] * qnn.num_weights)
