"""Time Pauli expectations of given state vectors, and their shadows, beside Qiskit and PennyLane.

usage: python states.py [--pennylane PYTHON] [--qubits 16] [--states 200]

Times are processor seconds, so more threads do not help any library. The script stops unless all
tables agree to 1e-9. The peers take every tenth state, and their times are scaled up.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np

STRIDE = 10
SHADOW_STATES, SHADOW_SHOTS = 2, 200


def timed(work):
    start = process_time()
    return work(), process_time() - start


def learnobs(vectors, labels):
    """From Statevectors to the table, with checking and planning."""
    from qiskit.quantum_info import Statevector

    from qiskit_learnobs import measure

    states = [Statevector(vector) for vector in vectors]
    measure(states[:3], ["X" * len(labels[0])])  # load the kernels
    return timed(lambda: measure(states, labels).expectations(labels))


def qiskit(vectors, labels):
    from qiskit.quantum_info import Pauli, Statevector

    states, paulis = [Statevector(vector) for vector in vectors], list(map(Pauli, labels))
    return timed(lambda: [[psi.expectation_value(p).real for p in paulis] for psi in states])


def lightning(vectors, labels):
    import pennylane as qml

    wires = range(len(labels[0]))
    words = [qml.pauli.string_to_pauli_word(label) for label in labels]

    @qml.qnode(qml.device("lightning.qubit", wires=wires), diff_method=None)
    def circuit(vector):
        qml.StatePrep(vector, wires)
        return [qml.expval(word) for word in words]

    circuit(vectors[0])
    return timed(lambda: [circuit(vector) for vector in vectors])


def pennylane_shadows(vectors, labels):
    import pennylane as qml

    wires = range(len(labels[0]))

    @qml.set_shots(SHADOW_SHOTS)
    @qml.qnode(qml.device("default.qubit", wires=wires), diff_method=None)
    def circuit(vector):
        qml.StatePrep(vector, wires)
        return qml.classical_shadow(wires)

    return timed(lambda: [circuit(vector) for vector in vectors])


def elsewhere(python, work, vectors, labels):
    """What ``work`` gives in another Python."""
    with TemporaryDirectory() as folder:
        path = Path(folder) / "exchange.npz"
        np.savez(path, work=work.__name__, vectors=vectors, labels=labels)
        subprocess.run([python, __file__, "--serve", path], check=True)
        with np.load(path) as result:
            return result["table"], float(result["seconds"])


def serve(path):
    with np.load(path) as given:
        work = {each.__name__: each for each in (lightning, pennylane_shadows)}[str(given["work"])]
        table, seconds = work(given["vectors"], given["labels"].tolist())
    np.savez(path, table=table, seconds=seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pennylane", metavar="PYTHON")
    parser.add_argument("--qubits", type=int, default=16)
    parser.add_argument("--states", type=int, default=200)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        sys.exit(serve(options.serve))

    from qiskit_learnobs import Observables, measure

    n, rng = options.qubits, np.random.default_rng(0)
    print("| seconds | Paulis | learnobs | Qiskit | Lightning | fastest peer / learnobs |")
    print("|---" * 6 + "|")
    for kind, locality in (("complex", 3), ("complex", 2), ("complex", 1), ("real", 3)):
        vectors = rng.normal(size=(options.states, 2**n, 2)) @ [1, 1j * (kind == "complex")]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        labels = Observables.chain(n, locality=locality).paulis.labels()[1:]
        table, ours = learnobs(vectors, labels)
        some = vectors[::STRIDE]
        peers = [qiskit(some, labels)]
        if options.pennylane:
            peers.append(elsewhere(options.pennylane, lightning, some, labels))
        for theirs, _ in peers:
            np.testing.assert_allclose(theirs, table[::STRIDE], rtol=0, atol=1e-9)
        times = [seconds * len(vectors) / len(some) for _, seconds in peers]
        cells = [f"{seconds:.3g}" for seconds in (ours, *times)] + ["not run"] * (2 - len(times))
        name = f"{kind} states, windows of {locality}"
        print(f"| {name} | {len(labels)} |", " | ".join(cells), f"| {min(times) / ours:.1f} |")

    some = vectors[:SHADOW_STATES]
    ours = timed(lambda: measure(some, "shadows", shots=SHADOW_SHOTS))[1]
    print(f"\n{SHADOW_SHOTS} shadows of each of {len(some)} states: {ours:.3g} s")
    if options.pennylane:
        theirs = elsewhere(options.pennylane, pennylane_shadows, some, labels)[1]
        print(f"PennyLane's default.qubit: {theirs:.3g} s")


if __name__ == "__main__":
    main()
