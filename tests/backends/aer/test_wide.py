"""Circuits that would crash Aer, or block signals for minutes."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import AerSimulator

from qiskit_learnobs import QNN, Observables, layered_circuit
from qiskit_learnobs.backends.aer import AerEstimator
from qiskit_learnobs.backends.primitives import shots_to_precision

LONG_RUN_SCRIPT = """
import signal
import sys
import numpy as np
from qiskit_learnobs import QNN, Observables, layered_circuit

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores Ctrl-C
backend, width, layers, row_count = sys.argv[1], *map(int, sys.argv[2:])
qnn = QNN(layered_circuit(width, layers, 1), Observables.fixed_z(width, width), backend=backend)
X, w = np.random.default_rng(0).normal(size=(row_count, 1)), np.ones(qnn.num_weights)
if row_count > 1:
    qnn.forward(X[:1], w)
print("running", flush=True)
try:
    qnn.forward(X, w)
except KeyboardInterrupt:
    print("stopped", flush=True)
"""


@pytest.mark.parametrize("backend", ["aer_statevector", "aer_shots", "mps"])
def test_deep_wide_circuit_is_rejected_with_its_size(backend):
    backend = AerSimulator(method="matrix_product_state") if backend == "mps" else backend
    qnn = QNN(layered_circuit(28, 14, 1), Observables.fixed_z(28, 28), backend=backend)
    with pytest.raises(ValueError, match=r"entangles 28 qubits.* 16,384"):
        qnn.forward([[0.3]], np.random.default_rng(0).normal(size=qnn.num_weights))


@pytest.mark.parametrize("shots", [None, 100])
def test_many_gates_across_a_cut_run_if_entanglement_is_low(shots):
    circuit = QuantumCircuit(40)
    circuit.ry(1, 0)
    circuit.cx(0, range(1, 40))
    pub = circuit, ["Z" + "I" * 38 + "Z", "X" * 40], None, shots_to_precision(shots) if shots else 0
    values = AerEstimator(seed=0).run([pub]).result()[0].data.evs
    assert values == pytest.approx([1, np.sin(1)], abs=0.25 if shots else 1e-10)


def test_shuffled_qubits_are_reordered_into_a_chain():
    order, circuit = np.random.default_rng(0).permutation(40).tolist(), layered_circuit(40, 4, 1)
    values = np.random.default_rng(0).normal(size=circuit.num_parameters)
    pauli = SparsePauliOp.from_sparse_list([("ZX", [20, 21], 1)], 40)
    shuffled = QuantumCircuit(40).compose(circuit, order), pauli.apply_layout(order), values
    first, second = AerEstimator().run([(circuit, pauli, values), shuffled]).result()
    assert first.data.evs == pytest.approx(second.data.evs, abs=1e-10)


def test_worker_process_gives_the_same_values(monkeypatch):
    pub = layered_circuit(13, 1, 1), "Z" * 13, np.linspace(0, 1, 14)
    pubs = [pub, (*pub, shots_to_precision(100))]

    def estimate_values():
        return [result.data.evs.item() for result in AerEstimator(seed=0).run(pubs).result()]

    expected = estimate_values()
    monkeypatch.setattr("qiskit_learnobs.backends.aer.execution.MAX_CALL_SECONDS", 0)
    monkeypatch.setattr(AerSimulator, "run", None)  # only in this process
    assert estimate_values() == pytest.approx(expected, abs=1e-12)


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
@pytest.mark.parametrize(
    "case", ["aer_statevector 28 10 1", "aer_noisy 4 2 100000", "statevector_noisy 12 8 100000"]
)
def test_sigint_interrupts_a_run_of_many_minutes(case):
    command = [sys.executable, "-c", LONG_RUN_SCRIPT, *case.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "running\n"
            time.sleep(3)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30)[0] == "stopped\n"
        finally:
            process.kill()
