"""Lists of Pauli strings, as small integers."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from qiskit.quantum_info import PauliList

from qiskit_learnobs.arrays import AnyArray, Codes, Indices

LETTERS = "IXYZ"
X, Y, Z = 1, 2, 3


class Paulis:
    """An immutable, hashable list of Pauli strings.

    ``codes[p, q]`` is the letter of Pauli ``p`` on qubit ``q``: 0 for I, 1 for X, 2 for Y and 3
    for Z. Up to a phase, the product of two letters is the XOR of their codes.
    """

    def __init__(self, codes: ArrayLike) -> None:
        self.codes: Codes = np.array(codes, dtype=np.uint8, order="C")
        self.codes.flags.writeable = False

    @classmethod
    def from_labels(cls, labels: Iterable[str]) -> Paulis:
        """From labels in Qiskit's order, where the last letter is qubit 0."""
        names = list(labels)
        if not names:
            raise ValueError("At least one Pauli label is needed, got none.")
        for name in names:
            if not isinstance(name, str) or not name or name.strip(LETTERS):
                raise ValueError(f"A Pauli label is made of I, X, Y and Z, got {name!r}.")
            if len(name) != len(names[0]):
                raise ValueError(f"Pauli labels must be equally long: {names[0]!r}, {name!r}.")
        letters = np.frombuffer("".join(names).encode(), np.uint8).reshape(len(names), -1)
        return cls(np.searchsorted(_ASCII, letters[:, ::-1]))

    def labels(self) -> list[str]:
        """Labels in Qiskit's order."""
        return [row.tobytes().decode() for row in _ASCII[self.codes[:, ::-1]]]

    def to_list(self) -> PauliList:
        return PauliList.from_symplectic(self.codes >= Y, (self.codes == X) | (self.codes == Y))

    @property
    def num_qubits(self) -> int:
        return self.codes.shape[1]

    @cached_property
    def weights(self) -> Indices:
        """The number of qubits that each Pauli acts on."""
        return np.count_nonzero(self.codes, axis=1)

    @cached_property
    def share_one_basis(self) -> bool:
        """Whether no qubit is asked for two different letters."""
        return bool(np.all((self.codes == 0) | (self.codes == self.codes.max(axis=0, initial=0))))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: AnyArray | slice) -> Paulis:
        return Paulis(self.codes[rows])

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Paulis)
            and self.codes.shape == other.codes.shape
            and self._bytes == other._bytes
        )

    def __repr__(self) -> str:
        return f"Paulis({', '.join(self[:6].labels())}{', ...' if len(self) > 6 else ''})"

    @cached_property
    def _bytes(self) -> bytes:
        return self.codes.tobytes()


def distinct(codes: Codes) -> tuple[Paulis, Indices]:
    """The distinct rows of ``codes`` in order of first appearance, and each row's place there."""
    rows = np.ascontiguousarray(codes).view(np.dtype((np.void, codes.shape[1]))).ravel()
    _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
    return Paulis(codes[np.sort(first)]), np.argsort(np.argsort(first))[inverse]


_ASCII = np.frombuffer(LETTERS.encode(), np.uint8)
