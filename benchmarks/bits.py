"""Expectations from recorded bits, beside Qiskit's BitArray and PennyLane's ClassicalShadow.

    python benchmarks/bits.py

PennyLane is left out unless it is installed. Times are CPU seconds, the best of a few calls. At the
large size the peers get a few rows, and their time is scaled to all. The Paulis are Z on each
qubit and ZZ on each pair of neighbours.
"""

import time
import tracemalloc
from importlib.util import find_spec

import numpy as np
from qiskit.primitives import BitArray

from qiskit_learnobs import Measurements

SIZES = [(20, 100, 4), (100, 1000, 10), (1000, 1000, 100)]  # rows, shots, qubits


def seconds(call):
    times = []
    while len(times) < 200 and sum(times) < 0.5:
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def report(name, shape, labels, read, peer, peer_rows):
    data = read()
    reading, ours = seconds(read), seconds(lambda: data.expectations(labels))
    theirs = seconds(peer) * shape[0] / peer_rows
    tracemalloc.start()
    read().expectations(labels, return_std=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{name} {shape}: peer {theirs:.3g} s; ours {ours:.2g} s ({theirs / ours:.0f}×), and "
        f"{reading:.2g} s to read ({theirs / (ours + reading):.0f}×), in {peak / 1e6:.1f} MB"
    )


def compare(shape):
    rows, _, qubits = shape
    rng, few = np.random.default_rng(0), min(rows, 200 // qubits)
    supports = [[q] for q in range(qubits)] + [[q, q + 1] for q in range(qubits - 1)]
    labels = ["".join("IZ"[q in each] for q in reversed(range(qubits))) for each in supports]
    bits, bases = (rng.integers(most, size=shape, dtype=np.int8) for most in (2, 3))

    array = BitArray.from_bool_array(bits[:, None].view(bool), order="little")
    ours = Measurements.from_counts(array[:1], "Z" * qubits).expectations(labels)
    assert np.allclose(ours, array[:1].expectation_values(labels))
    report(
        "BitArray",
        shape,
        labels,
        lambda: Measurements.from_counts(array, "Z" * qubits),
        lambda: array[:few].expectation_values(labels),
        few,
    )
    if find_spec("pennylane"):
        import pennylane as qml

        words = [qml.prod(*map(qml.Z, each)) for each in supports]
        report(
            "ClassicalShadow",
            shape,
            labels,
            lambda: Measurements.from_shadows(bits, bases),
            lambda: [qml.ClassicalShadow(bits[r], bases[r]).expval(words) for r in range(few)],
            few,
        )


if __name__ == "__main__":
    for size in SIZES:
        compare(size)
