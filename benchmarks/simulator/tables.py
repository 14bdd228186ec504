"""Time `QNN.expectations` on the tables that fits ask for, exact and sampled."""

from itertools import combinations
from time import perf_counter

import numpy as np

from qiskit_learnobs import QNN, Observables, layered_circuit


def z_strings(qubits, weight):
    supports = [s for size in range(1, weight + 1) for s in combinations(range(qubits), size)]
    return Observables.from_paulis(["".join("IZ"[q in s] for q in range(qubits)) for s in supports])


CASES = [  # name, layers, observables, rows
    ("20 unentangled qubits, Z strings up to weight 3", 0, z_strings(20, 3), 100_000),
    ("8 unentangled qubits, whole diagonal", 0, Observables.diagonal(8, 1), 200),
    ("4 qubits, 2 layers, one-qubit Hermitians", 2, Observables.local(4, 2), 340),
    ("4 qubits, 2 layers, whole Hermitian", 2, Observables.full(4, 2), 200),
    ("10 qubits, 2 layers, one-qubit Hermitians", 2, Observables.local(10, 10), 200),
    ("12 qubits, 2 layers, whole diagonal", 2, Observables.diagonal(12, 1), 200),
    ("100 qubits, 2 layers, one-qubit Hermitians", 2, Observables.local(100, 100), 4),
]
SHOTS = [None, 16, 1024]


def main():
    rng = np.random.default_rng(0)
    print("| ms (first call, with planning) | rows | Paulis | exact | 16 shots | 1,024 shots |")
    print("|---" * 6 + "|")
    for shots in SHOTS:  # load the kernels
        QNN(layered_circuit(2, 0), Observables.diagonal(2, 1), shots=shots).expectations([[0, 0]])
    for name, layers, observables, rows in CASES:
        circuit, cells = layered_circuit(observables.num_qubits, layers), []
        for shots in SHOTS:
            qnn = QNN(circuit, observables, shots=shots, seed=0)
            X, w = rng.normal(size=(rows, qnn.num_inputs)), rng.normal(size=qnn.num_weights)
            times = []
            while len(times) < 3 or sum(times[1:]) < 0.2:
                start = perf_counter()
                qnn.expectations(X, w)
                times.append(perf_counter() - start)
            cells.append(f"{min(times) * 1e3:,.2f} ({times[0] * 1e3:,.0f})")
        print(f"| {name} | {rows:,} | {len(observables.paulis):,} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
