import os
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.primitives import BaseEstimatorV2
from qiskit.quantum_info import Pauli, Statevector
from qiskit_ibm_runtime import Batch, Estimator, QiskitRuntimeService, Session
from qiskit_ibm_runtime.accounts import management
from sklearn.datasets import load_iris

import qiskit_learnobs
from qiskit_learnobs import QNN, LearnobsError, Observables, QNNClassifier, layered_circuit
from qiskit_learnobs.backends import get_profile
from qiskit_learnobs.backends.ibm import backend as ibm_backend
from tests.reference import random_circuit
from tests.standin import devices
from tests.standin.ledger import TOKEN, Instance


def make_profile(**overrides):
    return replace(get_profile("ibm"), **overrides)


def get_backend():
    return QiskitRuntimeService(instance="auto").least_busy()


def make_networks(spec, shots, num_qubits=3):
    circuit = random_circuit(1, num_qubits, 6)
    observables = Observables.from_paulis(
        [f"{'I' * (num_qubits - 2)}{p}" for p in ("XY", "XI", "ZZ")], 1
    )
    return QNN(circuit, observables, backend=spec, shots=shots), QNN(circuit, observables)


@pytest.mark.parametrize(
    ("profile_name", "mode"), [("ibm", None), ("ibm_batch", "batch"), ("ibm_session", "dedicated")]
)
def test_default_model_fits_in_each_mode_on_large_device(standin, profile_name, mode):
    X, y = load_iris(return_X_y=True)
    classifier = QNNClassifier(backend=profile_name, random_state=0)
    estimate = classifier.estimate_cost(X[::3], y[::3])
    assert (standin.jobs, standin.sessions) == ([], [])
    classifier.fit(X[::3], y[::3])
    (job,) = standin.jobs
    assert (job.session and job.session.mode) == mode
    assert estimate.shots == classifier.usage_.shots == job.executions
    assert classifier.usage_.qpu_seconds == pytest.approx(standin.billed)
    assert classifier.trained_with_["backend"] == "ibm_fez"
    assert classifier.score(X[1::3], y[1::3]) >= 0.9
    assert standin.open_sessions == []


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"tiling": False, "initial_layout": (6, 0, 3), "optimization_level": 0},
        {"twirling": True, "dynamical_decoupling": "XY4"},
        {"resilience_level": 1},
        {"resilience_level": 2},
    ],
    ids=str,
)
def test_values_match_statevector_and_usage_matches_executions(ibm, overrides):
    qnn, exact = make_networks(make_profile(**overrides), 1000)
    X, w = np.random.default_rng(0).normal(size=(3, 2)), [0.3, 1.1, -0.7]
    error_factor = 3 if overrides.get("resilience_level") == 2 else 1  # extrapolation adds variance
    assert qnn.expectations(X, w) == pytest.approx(
        exact.expectations(X, w), abs=4 * error_factor / 1000**0.5
    )
    assert (qnn.usage.jobs, qnn.usage.shots) == (1, ibm.jobs[0].executions)


def test_bit_decoding_matches_runtime_client(ibm):
    observables = Observables.from_paulis(["ZZ", "IZ"], 1)
    qnn = QNN(
        layered_circuit(2, 1, 2),
        observables,
        backend=make_profile(initial_layout=(5, 3)),
        shots=200,
    )
    expectations = qnn.expectations([[0.1, 0.7], [1.0, -1.0]], [0.4, 0.9])
    (bits,) = get_backend().service.job(ibm.jobs[0].id).result()[0].data.values()
    assert (bits.num_bits, ibm.jobs[0].qubits) == (2, {3, 5})
    assert pytest.approx(bits.expectation_values([["ZZ"], ["ZI"]])) == expectations[:, 1:].T


@pytest.mark.parametrize("level", [0, 1])
def test_each_tile_is_decoded_and_mitigated_with_its_calibration(ibm, level):
    ibm.readout_error = readout_errors = np.linspace(0, 0.3, 7)
    circuit = QuantumCircuit(1)
    circuit.ry(Parameter("x"), 0)
    qnn = QNN(
        circuit,
        Observables.fixed_z(1, 1),
        backend=make_profile(resilience_level=level),
        shots=10**5,
    )
    value, used_qubits = qnn.forward([[0.0]]).item(), sorted(ibm.jobs[0].qubits)
    assert len(used_qubits) > 2
    assert value == pytest.approx(
        1 if level else 1 - 2 * readout_errors[used_qubits].mean(), abs=0.025
    )


def test_cost_estimate_includes_circuit_duration(ibm):
    def estimate_seconds(layers):
        observables = Observables.fixed_z(2, 2)
        qnn = QNN(
            layered_circuit(2, layers, 2), observables, backend="ibm", shots=10**5, tiling=False
        )
        return qnn.estimate_cost(1).qpu_seconds

    assert estimate_seconds(1) == 30
    assert estimate_seconds(400) > 30 + 10**5 * 400 * 250e-9  # every CNOT takes at least 250 ns


@pytest.mark.parametrize(
    "overrides", [{}, {"twirling": True, "dynamical_decoupling": "XY4"}], ids=str
)
def test_non_operational_qubit_is_not_used(ibm, run_forward, overrides):
    ibm.recalibrated["ibm_lagos"] = properties = deepcopy(devices.chip("ibm_lagos").properties)
    flag = {"date": properties["last_update_date"], "name": "operational", "unit": "", "value": 0}
    properties["qubits"][5].append(flag)
    run_forward(make_profile(**overrides))
    assert 5 not in ibm.jobs[0].qubits


def test_model_on_faulty_qubit_suggests_refit(ibm, make_classifier, dataset):
    fitted = make_classifier(solver="observable").fit(*dataset)
    faulty_qubit = fitted.jobs_[0].qubits[0][0]
    ibm.recalibrated["ibm_lagos"] = properties = deepcopy(devices.chip("ibm_lagos").properties)
    flag = {"date": properties["last_update_date"], "name": "operational", "unit": "", "value": 0}
    properties["qubits"][faulty_qubit].append(flag)
    with pytest.raises(LearnobsError, match=r"now broken.*refit_observables"):
        fitted.predict(dataset[0])
    fitted.refit_observables(*dataset).predict(dataset[0])
    assert [faulty_qubit in job.qubits for job in ibm.jobs] == [True, False, False]


def test_heterogeneous_states_and_their_model_share_qubits(ibm):
    states = [QuantumCircuit(3) for _ in range(4)]
    for count, state in enumerate(states):
        for qubit in range(3):
            state.ry(0.4 + count + qubit, qubit)
        for qubit in range(count):
            state.cx(qubit, (qubit + 1) % 3)
            state.rx(0.7, qubit)
    labels = ["ZZZ", "IIZ", "ZII", "XXI", "IYX"]
    exact = [[Statevector(s).expectation_value(Pauli(p)).real for p in labels] for s in states]
    ticket = qiskit_learnobs.measure(states, labels, backend="ibm", shots=2500, wait=False)
    assert ticket.result().expectations(labels) == pytest.approx(np.array(exact), abs=0.08)
    fitted = QNNClassifier(backend="ibm").fit(states * 3, [0, 1] * 6)
    fitted.predict(states[1:2])
    tiles = fitted.jobs_[0].qubits
    assert tiles
    assert [job.job.qubits for job in qiskit_learnobs.stored_jobs()[1:]] == [tiles, tiles]


def test_shadows_with_mitigation_raise_before_submission(ibm):
    with pytest.raises(ValueError, match="resilience_level 0"):
        qiskit_learnobs.measure([QuantumCircuit(1)], "shadows", backend=Estimator(get_backend()))
    assert ibm.jobs == []


@pytest.mark.parametrize(("shots", "executions"), [(None, 10), (33, 35)])
def test_fixed_twirling_sets_shots_to_at_least_the_requested_count(
    ibm, run_forward, shots, executions
):
    twirling = {"enable_measure": True, "num_randomizations": 2, "shots_per_randomization": 5}
    estimator = Estimator(get_backend(), {"resilience_level": 0, "twirling": twirling})
    run_forward(estimator, rows=1, shots=shots, tiling=False)
    assert ibm.jobs[0].executions == executions


def test_tracking_tag_counts_toward_limit_of_eight_tags(ibm, run_forward, caplog):
    run_forward(make_profile(tags=tuple("abcdefgh")))
    assert ibm.jobs[0].tags[:-1] == list("abcdefg")
    assert "left off: h." in caplog.text
    with pytest.raises(ValueError, match="86 characters"):
        run_forward(make_profile(tags=("x y " * 30,)))


def test_device_selection_prefers_cost_to_queue_length(standin, run_forward):
    standin.instances = [Instance("paid", devices=("ibm_berlin", "ibm_lagos", "ibm_perth"))]
    standin.queues = {"ibm_berlin": 0, "ibm_lagos": 2, "ibm_perth": 1}
    run_forward()
    assert standin.jobs[0].device == "ibm_perth"


def test_mitigation_removes_readout_error(ibm):
    ibm.readout_error = 0.1
    X, w = [[0.3, 0.2]], [0.3, 0.1, -0.2]
    unmitigated, exact = make_networks("ibm", 20_000, 2)
    mitigated, _ = make_networks(make_profile(resilience_level=1), 20_000, 2)
    assert abs(unmitigated.expectations(X, w) - exact.expectations(X, w)).max() > 0.1
    assert mitigated.expectations(X, w) == pytest.approx(exact.expectations(X, w), abs=0.05)


@pytest.mark.parametrize(("device", "level"), [("ibm_lagos", 1), ("ibm_berlin", 0)])
def test_estimate_approximates_billed_seconds_with_mitigation_or_long_repetition_delay(
    ibm, make_classifier, dataset, device, level
):
    ibm.instances = [Instance("paid", devices=(device,))]
    classifier = make_classifier(make_profile(resilience_level=level), shots=300)
    estimate = classifier.estimate_cost(*dataset)
    classifier.fit(*dataset)
    assert (estimate.jobs, estimate.shots) == (2, sum(job.executions for job in ibm.jobs))
    assert estimate.qpu_seconds == pytest.approx(ibm.billed, rel=0.15)


def test_profile_options_are_applied_to_job(ibm, run_forward):
    run_forward(make_profile(tags=("thesis",), dynamical_decoupling="XpXm", initial_layout=(5, 6)))
    (job,) = ibm.jobs
    post_processor = job.params["quantum_program"]["passthrough_data"]["post_processor"]
    assert job.tags[0] == "thesis"
    assert post_processor["options"]["dynamical_decoupling"]["enable"]
    assert post_processor["options"]["dynamical_decoupling"]["sequence_type"] == "XpXm"
    assert job.params["quantum_program"]["items"][0]["item_type"] == "circuit"
    with pytest.raises(ValueError, match="resilience_level: 0"):
        run_forward(make_profile(twirling=False, resilience_level=1))


def test_user_estimator_options_are_applied_and_not_mutated(ibm, run_forward):
    options = {"default_shots": 100, "twirling": {"num_randomizations": 4}, "max_execution_time": 6}
    estimator = Estimator(get_backend(), options | {"execution": {"rep_delay": 0.0005}})
    original_options = deepcopy(estimator.options)
    qnn = run_forward(estimator, shots=None, tiling=False)
    assert estimator.options == original_options
    assert qnn.usage.shots == ibm.jobs[0].executions == 3 * 100  # two rows and a calibration
    assert ibm.jobs[0].max_execution_time == 6
    with pytest.raises(LearnobsError, match="max_execution_time=6"):
        run_forward(estimator, shots=10_000, tiling=False)
    estimator.options.resilience.pec_mitigation = True
    with pytest.raises(ValueError, match="pec_mitigation"):
        run_forward(estimator)


def test_estimator_wrapper_that_hides_jobs_raises(ibm, run_forward):
    class Wrapper(BaseEstimatorV2):
        def __init__(self, inner):
            self.inner = inner

        def run(self, pubs, *, precision=None):
            return self.inner.run(pubs, precision=precision)

    with pytest.raises(ValueError, match="neither capped nor resumed"):
        run_forward(Wrapper(Estimator(get_backend())))
    assert ibm.jobs == []


@pytest.mark.parametrize("session_class", [Session, Batch])
def test_user_session_is_used_and_not_closed(ibm, run_forward, session_class):
    device = get_backend()
    with session_class(device) as session:
        for spec in session, device, Estimator(session), "ibm":
            run_forward(spec).close()
        assert [job.session is not None for job in ibm.jobs] == [True, True, True, False]
        assert len(ibm.open_sessions) == len(ibm.sessions) == 1


def test_jobs_are_split_by_result_size(ibm, monkeypatch):
    monkeypatch.setattr(ibm_backend, "MAX_RESULT_BYTES", 3 * 5_000)
    ibm.max_executions = 5_000
    qnn, exact = make_networks(make_profile(tiling=False), 1000)
    X, w = np.random.default_rng(1).normal(size=(6, 2)), [0.3, 1.1, -0.7]
    assert qnn.expectations(X, w) == pytest.approx(exact.expectations(X, w), abs=4 / 1000**0.5)
    assert [job.executions for job in ibm.jobs] == [5_000, 5_000, 2_000]
    with pytest.raises(ValueError, match="fewer shots"):
        make_networks(make_profile(tiling=False), 6_000)[0].expectations(X, w)


def test_large_plans_stay_within_ibm_limits(standin, make_classifier):
    X, y = np.random.default_rng(0).normal(size=(3000, 2)), np.arange(3000) % 2
    cost = make_classifier(solver="observable", shots=10_000, tiling=False).estimate_cost(X, y)
    assert cost.shots == 30_000_000
    assert cost.shots / cost.jobs <= 10**7


@pytest.mark.parametrize(("limit", "value"), [("MAX_SECONDS", 0.3), ("MAX_INSTRUCTIONS", 100)])
def test_jobs_are_split_by_duration_and_instruction_count(ibm, monkeypatch, limit, value):
    monkeypatch.setattr(ibm_backend, limit, value)
    qnn = QNN(layered_circuit(1, 0), Observables.fixed_z(1, 1), backend="ibm", tiling=False)
    assert qnn.estimate_cost(3).jobs == 3


def test_fitted_model_rejects_different_device(ibm, make_classifier, dataset):
    ibm.instances = [Instance("paid", devices=("ibm_lagos", "ibm_perth"))]
    fitted = make_classifier(make_profile(device="ibm_lagos"), solver="observable").fit(*dataset)
    with pytest.raises(LearnobsError, match=r"noise of ibm_lagos.*is ibm_perth.*refit"):
        fitted.set_params(backend=make_profile(device="ibm_perth")).predict(dataset[0])
    assert len(ibm.jobs) == 1


def test_user_backend_uses_latest_calibration_for_layout(ibm, run_forward):
    run_forward(device := get_backend(), tiling=False)
    ibm.recalibrated["ibm_lagos"] = properties = deepcopy(devices.chip("ibm_lagos").properties)
    properties["last_update_date"] = "2030-01-01T00:00:00+00:00"
    faulty_qubit = min(ibm.jobs[0].qubits)
    next(v for v in properties["qubits"][faulty_qubit] if v["name"] == "readout_error")["value"] = (
        1.0
    )
    run_forward(device, tiling=False)
    assert faulty_qubit not in ibm.jobs[1].qubits


def test_resilience_level_2_extrapolates_two_qubit_gate_noise(ibm):
    ibm.error_per_gate = 0.05
    circuit = QuantumCircuit(2)
    circuit.ry(Parameter("x"), 0)
    circuit.cx(0, 1)
    observables = Observables.from_paulis(["ZI"], 1)
    for level, value in (0, 0.9), (2, 1.0):
        qnn = QNN(circuit, observables, backend=make_profile(resilience_level=level), shots=10_000)
        assert qnn.expectations([[0.0]])[0, -1] == pytest.approx(value, abs=0.03)


def test_least_busy_device_of_free_instance_is_selected(ibm, run_forward):
    ibm.instances = [
        Instance("paid", devices=("ibm_lagos", "ibm_manila")),
        Instance("open", "free", ("ibm_lagos", "ibm_perth")),
    ]
    ibm.queues = {"ibm_manila": 0, "ibm_perth": 5, "ibm_lagos": 9}
    for overrides in {}, {"device": "ibm_lagos"}, {"instance": "paid"}:
        run_forward(make_profile(**overrides))
    assert [(job.instance.name, job.device) for job in ibm.jobs] == [
        ("open", "ibm_perth"),
        ("open", "ibm_lagos"),
        ("paid", "ibm_manila"),
    ]
    with pytest.raises(LearnobsError, match=r"no device 'ibm_manila'.*ibm_lagos, ibm_perth"):
        run_forward(make_profile(device="ibm_manila"))


def test_multiple_paid_instances_require_explicit_instance(ibm, run_forward):
    ibm.instances = [Instance(name, devices=("ibm_lagos",)) for name in ("lab", "grant")]
    with pytest.raises(LearnobsError, match="Choose from: lab, grant"):
        run_forward()


def test_saved_account_is_used_with_its_instance(ibm, run_forward, monkeypatch, tmp_path):
    ibm.instances.append(Instance("open", "free", ("ibm_lagos",)))
    monkeypatch.setattr(management, "_DEFAULT_ACCOUNT_CONFIG_JSON_FILE", str(tmp_path / "saved"))
    monkeypatch.delenv("QISKIT_IBM_TOKEN")
    with pytest.raises(LearnobsError, match=r"No IBM Quantum account is saved\..*save_account"):
        run_forward()
    QiskitRuntimeService.save_account(
        token=TOKEN, url=os.environ["QISKIT_IBM_URL"], instance=ibm.instances[0].crn, name="lab"
    )
    with pytest.raises(LearnobsError, match="under the name 'lob'"):
        run_forward(make_profile(account="lob"))
    run_forward(make_profile(account="lab"))
    assert [job.instance.name for job in ibm.jobs] == ["paid"]


def test_invalid_api_key_and_too_wide_circuit_raise_before_any_job(ibm, run_forward, monkeypatch):
    with pytest.raises(ValueError, match="8 qubits, but the device has 7"):
        QNN(layered_circuit(8, 1, 2), Observables.fixed_z(8, 2), backend="ibm")
    monkeypatch.setenv("QISKIT_IBM_TOKEN", "a-wrong-key")
    with pytest.raises(LearnobsError, match="did not accept"):
        run_forward()
    assert ibm.jobs == []


def test_resumed_fit_keeps_device_and_tiles(ibm, make_classifier, dataset):
    ibm.instances = [Instance("paid", devices=("ibm_lagos", "ibm_perth"))]
    ibm.queues = {"ibm_perth": 1}
    uninterrupted = make_classifier(shots=None, max_qpu_seconds=9).fit(*dataset)
    ibm.fates = {3: "cancel"}
    with pytest.raises(LearnobsError, match="cancelled"):
        make_classifier(shots=None, max_qpu_seconds=9, reuse=False).fit(*dataset)
    ibm.queues = {"ibm_lagos": 1}
    ibm.recalibrated["ibm_lagos"] = properties = deepcopy(devices.chip("ibm_lagos").properties)
    properties["last_update_date"] = "2030-01-01T00:00:00+00:00"
    for qubit, values in enumerate(properties["qubits"]):
        next(v for v in values if v["name"] == "readout_error")["value"] = 0.01 * (1 + qubit % 3)
    resumed = make_classifier(shots=None, max_qpu_seconds=60).fit(*dataset)
    assert [job.device for job in ibm.completed] == ["ibm_lagos"] * 4
    assert len({frozenset(job.qubits) for job in ibm.completed}) == 1
    assert np.array_equal(resumed.weights_, uninterrupted.weights_)


def test_runtime_client_is_imported_lazily():
    code = (
        "import sys, qiskit_learnobs.backends.executor, qiskit_learnobs.backends as b; "
        "b.load_profiles(); sys.exit('qiskit_ibm_runtime' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
