"""Train on circuits of 12 qubits, and tell cluster states from product states on 100.

usage: python wide_states.py [--backend statevector_noisy] [--qubits 100]

Both kinds of state lie behind a random shallow layer that commutes with X on all even qubits and
with X on all odd ones, which is the symmetry that protects the cluster phase.
"""

import argparse
from time import process_time

import numpy as np
from qiskit import QuantumCircuit

from qiskit_learnobs import QNNClassifier


def state(qubits, is_cluster, rng):
    circuit = QuantumCircuit(qubits)
    circuit.h(range(qubits))
    for first in (0, 1) * is_cluster:
        circuit.cz(range(first, qubits - 1, 2), range(first + 1, qubits, 2))
    for qubit in range(0, qubits - 1, 2):
        circuit.rxx(rng.uniform(-0.6, 0.6), qubit, qubit + 1)
    for qubit in range(qubits):
        circuit.rx(rng.uniform(-0.6, 0.6), qubit)
    return circuit


def rows(count, qubits, rng):
    labels = np.arange(count) % 2
    return [state(qubits, label, rng) for label in labels], labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="statevector_noisy")
    parser.add_argument("--qubits", type=int, default=100)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    print("| arguments | settings | accuracy | jobs | executions | QPU s | processor s |")
    print("|---" * 7 + "|")
    for arguments in ({"predict_shots": 8}, {"predict_shots": 8, "max_settings": 1}):
        model = QNNClassifier(observable="chain", random_state=0, **arguments)
        model.fit(*rows(40, 12, rng)).set_params(backend=options.backend)
        (states, labels), start = rows(100, options.qubits, rng), process_time()
        found = model.evaluate(states)
        usage, seconds = found.usage, process_time() - start
        print(
            f"| {arguments} | {len(model.settings_)} | {np.mean(found.values == labels):.2f}",
            f"| {usage.jobs} | {usage.shots:,} | {usage.qpu_seconds:.0f} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
