"""Time one training step in one library, and print the result as JSON.

usage: python step.py LIBRARY WORKLOAD

A step gives the mean cross-entropy and its gradients by the weights and the Hermitians, in
float64. The first call, which may compile, is left out of the timing.
"""

import json
import resource
import sys
from functools import partial, reduce
from itertools import cycle, product
from time import perf_counter

import numpy as np
from workloads import MAX_GB, TOO_LARGE_FOR_PEERS, WORKLOADS, layered, zz_su2

PAULIS = {
    "I": [[1, 0], [0, 1]],
    "X": [[0, 1], [1, 0]],
    "Y": [[0, -1j], [1j, 0]],
    "Z": [[1, 0], [0, -1]],
}
PENNYLANE = {"h": "H", "cx": "CNOT", "rx": "RX", "ry": "RY", "rz": "RZ", "rzz": "IsingZZ"}


def learnobs(load):
    from qiskit.circuit import ParameterVector, QuantumCircuit
    from qiskit.circuit.library import efficient_su2, zz_feature_map

    from qiskit_learnobs import QNN, Observables, layered_circuit
    from qiskit_learnobs.training.losses import LOSSES

    X, y, w, b = load.data()
    n = load.qubits
    if load.model is layered:
        circuit = layered_circuit(n, load.layers)
    elif load.model is zz_su2:
        circuit = zz_feature_map(n).compose(efficient_su2(n, reps=load.layers))
    else:
        circuit = QuantumCircuit(n)
        for name, qubits, *angle in load.gates(
            ParameterVector("x", n), ParameterVector("w", len(w))
        ):
            getattr(circuit, name)(*angle, *qubits)
    qnn = QNN(circuit, (Observables.full if load.whole else Observables.local)(n, load.outputs))
    targets, cross_entropy = np.eye(load.outputs)[y], LOSSES["cross_entropy"]
    # As in training, the parameters change at every step, so that nothing can be recalled.
    points = cycle([(w, b), (w + 0.1, b + 0.1)])

    def step():
        w, b = next(points)
        loss, cotangent = cross_entropy(qnn.forward(X, w, b), targets)
        gradients = qnn.backward(X, w, b, cotangent)
        return loss, gradients.weights, gradients.observable

    return step


def pauli_words(load):
    return ["".join(word) for word in product("IXYZ", repeat=load.qubits if load.whole else 1)]


def pauli_terms(load):
    """The Paulis to measure, as (word, qubits)."""
    places = [range(load.qubits)] if load.whole else [[k] for k in range(load.outputs)]
    return [(word, qubits) for qubits in places for word in pauli_words(load)[1:]]


def readout(load, xp, by_state):
    """The logits, from b and either states or Paulis. Whole Hermitians are quicker on states."""
    real, imag, sign = load.layout()
    if by_state:
        real, imag, sign = map(xp.asarray, (real, imag, sign))

        def logits(states, b):
            matrices = b.ravel()[real] + 1j * (sign * b.ravel()[imag])
            return xp.einsum("ri,kij,rj->rk", states.conj(), matrices, states).real

        return logits

    unit = np.eye(real.size).reshape(real.size, load.outputs, -1)
    basis = (unit[real] + 1j * sign[..., None, None] * unit[imag]).sum(axis=3)
    paulis = [reduce(np.kron, [PAULIS[p] for p in word[::-1]]) for word in pauli_words(load)]
    to_paulis = xp.asarray(np.einsum("kijm,pji->kmp", basis, paulis).real / real.shape[1])

    def logits(measured, b):
        coefficients = (b[:, :, None] * to_paulis).sum(1)
        measured = measured.reshape(load.batch, 1 if load.whole else load.outputs, -1)
        return (measured * coefficients[:, 1:]).sum(-1) + coefficients[:, 0]

    return logits


def pennylane_model(load, device, xp, **options):
    import pennylane as qml

    by_state = load.whole and device == "default.qubit"
    observables = [
        qml.pauli.string_to_pauli_word(word, {qubit: at for at, qubit in enumerate(qubits)})
        for word, qubits in pauli_terms(load)
    ]

    @qml.qnode(qml.device(device, wires=list(range(load.qubits))[::-1]), **options)
    def circuit(X, w):
        for name, qubits, *angle in load.gates(X.T if load.batch > 1 else X[0], w):
            getattr(qml, PENNYLANE[name])(*angle, wires=qubits)
        return qml.state() if by_state else [qml.expval(each) for each in observables]

    def measure(X, w):
        found = circuit(X, w)
        return (found if by_state else xp.stack(found, -1)).reshape(load.batch, -1)

    return measure


def pennylane_torch(load, device, **options):
    import torch

    torch.set_default_dtype(torch.float64)
    measure = pennylane_model(load, device, torch, interface="torch", **options)
    X, y, w, b = (torch.tensor(array) for array in load.data())
    w.requires_grad = b.requires_grad = True
    logits = readout(load, torch, by_state=load.whole and device == "default.qubit")

    def step():
        loss = torch.nn.functional.cross_entropy(logits(measure(X, w), b), y)
        return loss.detach(), *torch.autograd.grad(loss, (w, b))

    return step


def tensorcircuit_model(load):
    import jax
    import tensorcircuit as tc

    tc.set_backend("jax")
    tc.set_dtype("complex128")
    last = load.qubits - 1  # its qubit 0 is the highest bit

    def one_row(x, w):
        circuit = tc.Circuit(load.qubits)
        for name, qubits, *angle in load.gates(x, w):
            getattr(circuit, name)(
                *(last - q for q in qubits), **({"theta": angle[0]} if angle else {})
            )
        if load.whole:
            return circuit.state()
        terms = [{word.lower(): [last - qubit]} for word, (qubit,) in pauli_terms(load)]
        return jax.numpy.stack([circuit.expectation_ps(**term).real for term in terms])

    return jax.vmap(one_row, (0, None))


def jitted(load, library):
    import jax

    jax.config.update("jax_enable_x64", True)
    if library == "pennylane":
        measure = pennylane_model(load, "default.qubit", jax.numpy, interface="jax")
    else:
        measure = tensorcircuit_model(load)
    logits = readout(load, jax.numpy, by_state=load.whole)

    def loss(w, b, X, y):
        return -jax.nn.log_softmax(logits(measure(X, w), b))[np.arange(load.batch), y].mean()

    compiled = jax.jit(jax.value_and_grad(loss, (0, 1)))
    X, y, w, b = (jax.numpy.asarray(array) for array in load.data())

    def step():
        value, gradients = jax.block_until_ready(compiled(w, b, X, y))
        return value, *gradients

    return step


LIBRARIES = {
    "learnobs": learnobs,
    "pl-backprop": partial(pennylane_torch, device="default.qubit", diff_method="backprop"),
    "pl-lightning": partial(
        pennylane_torch, device="lightning.qubit", diff_method="adjoint", device_vjp=True
    ),
    "pl-jax": partial(jitted, library="pennylane"),
    "tc-jax": partial(jitted, library="tensorcircuit"),
}


def main(library, workload):
    # Backpropagation keeps every state, and on 20 qubits would take all the machine has.
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_GB << 30, MAX_GB << 30))
    step = LIBRARIES[library]((WORKLOADS | TOO_LARGE_FOR_PEERS)[workload])
    results = np.concatenate([np.ravel(np.asarray(each)) for each in step()])
    times, end = [], perf_counter() + 1.0
    while perf_counter() < end:
        start = perf_counter()
        step()
        times.append(perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"seconds": min(times), "peak_mb": peak, "results": results.tolist()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
