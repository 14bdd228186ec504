"""Time a forward and backward pass through QNNLayer and through PennyLane's TorchLayer.

Both compute the paper's model and its gradients by inputs, angles and observables, and must
agree. PennyLane is not asked for the Y expectations, which vanish on this circuit.
"""

import argparse
import json
import subprocess
import sys
from time import perf_counter

import numpy as np
import torch

SIZES = {4: (20, 2), 10: (32, 10)}  # qubits: rows, outputs
LAYERS = 2
PEER_SETTINGS = {
    "default.qubit, backprop": ("default.qubit", {"diff_method": "backprop"}),
    "lightning.qubit, adjoint": ("lightning.qubit", {"diff_method": "adjoint"}),
    "lightning.qubit, adjoint, device_vjp": (
        "lightning.qubit",
        {"diff_method": "adjoint", "device_vjp": True},
    ),
}


def ours(qubits, outputs, weights, b):
    from qiskit_learnobs import QNN, Observables, layered_circuit
    from qiskit_learnobs.torch import QNNLayer

    qnn = QNN(layered_circuit(qubits, LAYERS), Observables.local(qubits, outputs))
    layer = QNNLayer(qnn, weights, b, dtype=b.dtype)
    return layer, [layer.weights, layer.observable]


def pennylane(qubits, outputs, weights, b, device, options):
    import pennylane as qml

    @qml.qnode(qml.device(device, wires=qubits), interface="torch", **options)
    def circuit(inputs, theta):
        for q in range(qubits):
            qml.Hadamard(q)
            qml.RY(inputs[..., q], q)
        for layer in range(LAYERS):
            for q in [*range(0, qubits - 1, 2), *range(1, qubits - 1, 2)]:
                qml.CNOT([q, q + 1])
            for q in range(qubits):
                qml.RY(theta[layer * qubits + q], q)
        return [qml.expval(pauli(q)) for pauli in (qml.X, qml.Z) for q in range(outputs)]

    layer = qml.qnn.TorchLayer(circuit, {"theta": len(weights)}, {"theta": weights})
    b = torch.nn.Parameter(b)

    def model(inputs):
        x, z = layer(inputs).chunk(2, dim=1)
        return (b[:, 0] + b[:, 1]) / 2 + (b[:, 0] - b[:, 1]) / 2 * z + b[:, 2] * x

    return model, [layer.theta, b]


def measure(qubits, dtype, setting=None):
    """The least seconds of a step in 1.5 s of them, and the gradients."""
    rows, outputs = SIZES[qubits]
    rng = np.random.default_rng(0)
    x, weights, b = (
        torch.tensor(rng.normal(size=shape), dtype=dtype)
        for shape in [(rows, qubits), LAYERS * qubits, (outputs, 4)]
    )
    y = torch.tensor(rng.integers(outputs, size=rows))
    build = ours if setting is None else lambda *common: pennylane(*common, *setting)
    model, parameters = build(qubits, outputs, weights, b)
    leaves = [x.requires_grad_(), *parameters]

    def step():
        start = perf_counter()
        gradients = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x), y), leaves)
        return perf_counter() - start, gradients

    gradients, times = step()[1], []
    while sum(times) < 1.5:
        times.append(step()[0])
    return min(times), torch.cat([g.flatten() for g in gradients]).tolist()


def measure_all(settings):
    return [
        (qubits, f"{name}, {dtype}", *measure(qubits, getattr(torch, dtype), setting))
        for qubits in SIZES
        for name, setting in settings.items()
        for dtype in ("float32", "float64")
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pennylane", metavar="PYTHON", help="a Python with PennyLane and torch")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.as_peer:
        return print(json.dumps(measure_all(PEER_SETTINGS)))
    own, peers = measure_all({"QNNLayer": None}), []
    if options.pennylane:
        peers = json.loads(subprocess.check_output([options.pennylane, __file__, "--as-peer"]))
    for qubits in SIZES:
        mine, theirs = ([row for row in rows if row[0] == qubits] for rows in (own, peers))
        for _, name, seconds, gradients in mine + theirs:
            np.testing.assert_allclose(gradients, mine[-1][3], atol=1e-5, err_msg=name)
            print(f"{qubits:2} qubits  {name:48}{seconds * 1e3:9.3f} ms")
        if theirs:
            ratio = min(row[2] for row in theirs) / max(row[2] for row in mine)
            print(f"{qubits:2} qubits  PennyLane's fastest / our slowest: {ratio:.1f}")
    return None


if __name__ == "__main__":
    sys.exit(main())
