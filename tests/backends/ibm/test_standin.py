"""Tests of the stand-in and its socket guard, using only the Runtime client."""

import socket
import subprocess
import sys

import numpy as np
import pytest
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter
from qiskit_ibm_runtime import Estimator, QiskitRuntimeService, Session
from qiskit_ibm_runtime.api.exceptions import RequestsApiError
from qiskit_ibm_runtime.exceptions import IBMRuntimeError

from tests.standin.guard import OutsideAccess
from tests.standin.isolation import take_refusals
from tests.standin.ledger import Instance

OPTIONS = {"resilience_level": 0, "default_shots": 100}


def get_backend():
    return QiskitRuntimeService(instance="auto").least_busy()


def submit_x_circuit(device):
    circuit = QuantumCircuit(7)
    circuit.x(0)
    return Estimator(device, OPTIONS).run([(circuit, "IIIIIIZ")])


@pytest.mark.parametrize(
    "event",
    [
        ("socket.getaddrinfo", "example.invalid", 443, 0, 0, 0),
        ("socket.gethostbyname", "quantum.127.0.0.1"),
        ("socket.connect", None, ("192.0.2.1", 443)),
        ("socket.sendto", None, ("2001:db8::1", 53, 0, 0)),
    ],
)
def test_guard_rejects_and_records_external_addresses(event):
    with pytest.raises(OutsideAccess):
        sys.audit(*event)  # raises only the audit event; no socket is opened
    assert len(take_refusals()) == 1
    assert socket.getaddrinfo("127.0.0.1", 80)


def test_subprocesses_start_with_guard():
    code = "import sys; sys.audit('socket.gethostbyname', 'example.invalid')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "OutsideAccess" in result.stderr
    assert take_refusals() == ["socket.gethostbyname example.invalid"]


@pytest.mark.parametrize("width", [3, 14])
def test_standin_measures_entangled_states_of_any_width(standin, width):
    standin.instances = [Instance("paid", devices=("ibm_guadalupe",))]
    device, circuit = get_backend(), QuantumCircuit(width)
    circuit.ry(Parameter("a"), 0)
    circuit.cx(range(width - 1), range(1, width))
    circuit.x(1)
    isa = transpile(circuit, device, seed_transpiler=0, optimization_level=1)
    last, second = np.array(isa.layout.final_index_layout())[[-1, 1]]
    labels = [["I" * (15 - qubit) + "Z" + "I" * qubit] for qubit in (last, second)]
    job = Estimator(device, OPTIONS | {"default_shots": 400}).run([(isa, labels, [[0.0], [2.0]])])
    expected = np.outer([1, -1], np.cos([0.0, 2.0]))
    assert job.result(poll_interval=0.1)[0].data.evs == pytest.approx(expected, abs=4 / 20)
    assert job.usage() == 3


def test_standin_rejects_same_requests_as_ibm(ibm):
    device, uncoupled = get_backend(), QuantumCircuit(7)
    uncoupled.cx(0, 6)
    with pytest.raises(IBMRuntimeError, match="1517"):
        Estimator(device, OPTIONS).run([(uncoupled, "ZIIIIIZ")])
    with pytest.raises(IBMRuntimeError, match="exceed the limit"):
        Estimator(device, OPTIONS | {"default_shots": 10**7 + 1}).run(
            [(QuantumCircuit(7), "Z" * 7)]
        )
    ibm.rate_window = 60
    for _ in range(5):
        submit_x_circuit(device)
    with pytest.raises(IBMRuntimeError, match="429"):
        submit_x_circuit(device)
    ibm.instances[0].pricing = "free"
    with pytest.raises(RequestsApiError, match="1352"):
        Session(device)


def test_runtime_client_submits_twice_after_late_502(ibm):
    ibm.faults["submit", 0] = "late 502"
    assert submit_x_circuit(get_backend()).job_id() == "job1"
    assert [job.twin for job in ibm.jobs] == [None, ibm.jobs[0]]
