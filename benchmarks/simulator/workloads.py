"""The models that are timed, described with NumPy alone so that every library can build them."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

MAX_GB = 10  # for each library


def bricks(n):
    for control in [*range(0, n - 1, 2), *range(1, n - 1, 2)]:
        yield "cx", (control, control + 1)


def layered(n, layers, x, w):
    """The paper's model. Like the others, it yields (gate, qubits) or (gate, qubits, angle)."""
    for q in range(n):
        yield from [("h", (q,)), ("ry", (q,), x[q])]
    for layer in range(layers):
        yield from bricks(n)
        yield from (("ry", (q,), w[layer * n + q]) for q in range(n))


def reuploading(n, layers, x, w):
    for layer in range(layers):
        for q in range(n):
            first = 2 * (layer * n + q)
            yield from [("rx", (q,), x[q]), ("ry", (q,), w[first]), ("rz", (q,), w[first + 1])]
        yield from bricks(n)


def zz_su2(n, layers, x, w):
    """Qiskit's ``zz_feature_map(n)``, then ``efficient_su2(n, reps=layers)``, in few gates."""
    for _ in range(2):
        for q in range(n):
            yield from [("h", (q,)), ("rz", (q,), 2 * x[q])]
        for a, b in combinations(range(n), 2):
            yield "rzz", (a, b), 2 * (np.pi - x[a]) * (np.pi - x[b])
    for layer in range(layers + 1):
        if layer:
            yield from (("cx", (q, q + 1)) for q in reversed(range(n - 1)))
        for q in range(n):
            yield from [
                ("ry", (q,), w[2 * layer * n + q]),
                ("rz", (q,), w[(2 * layer + 1) * n + q]),
            ]


class Workload(NamedTuple):
    """Output k reads a Hermitian on qubit k, or on all qubits if ``whole``, as a logit."""

    model: Callable
    qubits: int
    layers: int
    batch: int
    outputs: int
    whole: bool = False

    def gates(self, x, w):
        return self.model(self.qubits, self.layers, x, w)

    def data(self):
        """X, the labels, the weights and the Hermitians' parameters."""
        rng = np.random.default_rng(0)
        per_qubit = {
            layered: self.layers,
            reuploading: 2 * self.layers,
            zz_su2: 2 * self.layers + 2,
        }
        return (
            rng.normal(size=(self.batch, self.qubits)),
            rng.integers(self.outputs, size=self.batch),
            rng.normal(size=self.qubits * per_qubit[self.model]),
            rng.normal(size=(self.outputs, 4**self.qubits if self.whole else 4)),
        )

    def layout(self):
        """Where the Hermitians' entries are: ``H = b.ravel()[real] + 1j·sign·b.ravel()[imag]``.

        The parameters are all d, then a, then c, and output k counts its bits from qubit k.
        """
        bits = self.qubits if self.whole else 1
        size = 2**bits
        upper = np.triu_indices(size, 1)
        real, sign = np.zeros((2, size, size), int)
        real[upper], sign[upper] = size + np.arange(len(upper[0])), 1
        real, sign = real + real.T + np.diag(np.arange(size)), sign - sign.T
        i, k = np.arange(size), np.arange(self.outputs)[:, None]
        order = (i >> k % bits | i << bits - k % bits) % size
        entries = order[:, :, None], order[:, None, :]
        real = real[entries] + size**2 * k[:, None]
        return real, real + len(upper[0]), sign[entries]


WORKLOADS = {
    "4q": Workload(layered, 4, 2, 20, 2),
    "10q": Workload(layered, 10, 2, 32, 10),
    "12q": Workload(layered, 12, 8, 32, 4),
    "16q": Workload(layered, 16, 6, 16, 4),
    "complex": Workload(zz_su2, 8, 3, 32, 4),
    "reuploading": Workload(reuploading, 8, 4, 32, 4),
    "hermitian": Workload(layered, 4, 2, 20, 2, whole=True),
    "20q": Workload(layered, 20, 12, 4, 10),
    "batch1": Workload(layered, 12, 8, 1, 4),
    "batch1-4q": Workload(layered, 4, 2, 1, 2),
    "batch4096": Workload(layered, 8, 4, 4096, 4),
    "batch4096-4q": Workload(layered, 4, 2, 4096, 2),
}
TOO_LARGE_FOR_PEERS = {
    "100q": Workload(layered, 100, 2, 32, 100),
    "20q-batch256": Workload(layered, 20, 12, 256, 10),
}
