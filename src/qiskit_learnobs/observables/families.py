"""Families of trainable observables."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qiskit.quantum_info import Pauli, PauliList, SparsePauliOp
from scipy.sparse import csr_array
lazy from pydantic import TypeAdapter

from qiskit_learnobs.arrays import AnyArray, Array, Complex, Indices, Mask, real_array
from qiskit_learnobs.errors import check_choice, check_count
from qiskit_learnobs.limits import MAX_COEFFICIENTS, MAX_PAULIS, MAX_QUBITS
from qiskit_learnobs.observables import blocks as maps
from qiskit_learnobs.observables import forms
from qiskit_learnobs.observables.paulis import Paulis, distinct

KINDS = ("local", "diagonal", "pairs", "z", "paulis", "blocks", "chain", "fixed")


@dataclass(frozen=True, repr=False)
class Observables:
    """One observable per output, ``B_k = Σ_P c_kP·P``, with ``c`` linear in the parameters ``b``.

    Make one with `local`, `full`, `diagonal`, `pairs`, `blocks`, `chain`, `from_paulis`, `fixed` or
    `fixed_z`. It holds no parameters itself: methods take ``b``, shaped (outputs, parameters per
    output).
    """

    kind: str
    num_qubits: int
    num_outputs: int
    locality: int
    labels: tuple[str, ...] = ()
    groups: tuple[tuple[int, ...], ...] = ()
    period: int = 1
    values: tuple[tuple[float, ...], ...] = ()

    @classmethod
    def local(cls, num_qubits: int, num_outputs: int, locality: int = 1) -> Observables:
        """Output j is any Hermitian on qubits j to j+locality-1, wrapping; j is its lowest bit.

        Its ``4^locality`` parameters are the paper's: the diagonal ``d``, then the real parts
        ``a`` and the imaginary parts ``c`` of the upper triangle, row by row.
        """
        return cls("local", num_qubits, num_outputs, locality)

    @classmethod
    def full(cls, num_qubits: int, num_outputs: int) -> Observables:
        """Any Hermitian on all qubits: `local` with ``locality=num_qubits``."""
        return cls.local(num_qubits, num_outputs, num_qubits)

    @classmethod
    def diagonal(
        cls, num_qubits: int, num_outputs: int, locality: int | None = None
    ) -> Observables:
        """Like `local` with only the ``2^locality`` eigenvalues (by default, on all qubits).

        It needs a single measurement setting.
        """
        return cls(
            "diagonal", num_qubits, num_outputs, num_qubits if locality is None else locality
        )

    @classmethod
    def pairs(cls, num_qubits: int, num_outputs: int) -> Observables:
        """Every output sums a 4×4 Hermitian over each pair of qubits: (0,1), (0,2), ..."""
        return cls("pairs", num_qubits, num_outputs, 2)

    @classmethod
    def blocks(
        cls, num_qubits: int, groups: Iterable[Iterable[int]], num_outputs: int = 1
    ) -> Observables:
        """Every output sums a Hermitian on each group of qubits, such as ``[(0, 1), (4, 7)]``.

        Groups may overlap and differ in size. Each has the parameters of `local`, in turn, and its
        first qubit is its matrix's lowest bit.
        """
        try:
            listed = tuple(tuple(check_count("A qubit", q, 0) for q in group) for group in groups)
        except TypeError:
            raise ValueError(
                f"groups must be groups of qubits, such as [(0, 1), (4,)], got {groups!r}."
            ) from None
        if not listed or not all(listed):
            raise ValueError(f"groups needs a group or more, and none empty, got {groups!r}.")
        return cls("blocks", num_qubits, num_outputs, max(map(len, listed)), groups=listed)

    @classmethod
    def chain(
        cls, num_qubits: int, num_outputs: int = 1, locality: int = 3, period: int = 1
    ) -> Observables:
        """One Hermitian, shared by all windows of ``locality`` neighbours on an open chain.

        A parameter weighs the mean of one Pauli string over its places along the chain, which lie
        ``period`` qubits apart. So ``b`` means the same, at the same scale, on a chain of any
        length: see `resized`.
        """
        return cls("chain", num_qubits, num_outputs, locality, period=period)

    @classmethod
    def fixed(cls, operators: SparsePauliOp | Iterable[SparsePauliOp]) -> Observables:
        """Output j is ``operators[j]``, which is not learned: there are no parameters."""
        is_one = isinstance(operators, SparsePauliOp | Pauli | str)
        listed = list(operators) if isinstance(operators, Iterable) and not is_one else [operators]
        paulis, coefficients = forms.terms_of(listed)
        n, values = paulis.num_qubits, tuple(map(tuple, coefficients.tolist()))
        return cls("fixed", n, len(values), n, tuple(paulis.labels()), values=values)

    @classmethod
    def fixed_z(cls, num_qubits: int, num_outputs: int) -> Observables:
        """The usual baseline, with no parameters: output j is Z on qubit j."""
        return cls("z", num_qubits, num_outputs, 1)

    @classmethod
    def from_paulis(cls, labels: Iterable[str], num_outputs: int = 1) -> Observables:
        """Every output weighs the same Paulis; the parameters are their coefficients, in order."""
        if isinstance(labels, PauliList):
            labels = labels.to_labels()
        names = (labels,) if isinstance(labels, str) else tuple(labels)
        width = Paulis.from_labels(names).num_qubits
        return cls("paulis", width, num_outputs, width, names)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Observables:
        """The inverse of `to_record`. It raises ``ValueError`` for anything else."""
        return TypeAdapter(cls).validate_python(record)

    def to_record(self) -> dict[str, Any]:
        """The family as values that JSON can hold."""
        return {
            name: value.item() if isinstance(value, np.integer) else value
            for name, value in asdict(self).items()
        }

    def resized(self, num_qubits: int) -> Observables:
        """The same `chain` on so many qubits. It takes the same ``b``."""
        if num_qubits != self.num_qubits and self.kind != "chain":
            raise ValueError(
                f"{self!r} acts on {self.num_qubits} qubits, not on {num_qubits}. Only "
                "Observables.chain carries over to another width."
            )
        return self if num_qubits == self.num_qubits else replace(self, num_qubits=num_qubits)

    def __post_init__(self) -> None:
        check_choice("family of observables", self.kind, KINDS)
        n = check_count("num_qubits", self.num_qubits, 1 + (self.kind == "pairs"), MAX_QUBITS)
        outputs = check_count("num_outputs", self.num_outputs)
        k = check_count(f"locality, on {n} qubits,", self.locality, most=n)
        if self.kind == "z" and outputs > n:
            raise ValueError(f"Fixed Z reads a qubit per output: {outputs} outputs, {n} qubits.")
        check_count(f"period, on {n} qubits,", self.period, most=n)
        for group in self.groups:
            if len(set(group)) < len(group) or not set(group) <= set(range(n)):
                raise ValueError(f"A group needs distinct qubits from 0 to {n - 1}, got {group}.")
        if self.kind == "fixed" and np.shape(self.values) != (outputs, len(self.labels)):
            raise ValueError("Fixed observables need a value for each output and label.")
        windows = 1 if k == n else min(outputs, n)
        count = {
            "local": 4**k * windows,
            "diagonal": 2**k * windows,
            "pairs": 9 * n * (n - 1) // 2 + 3 * n,
            "z": outputs,
            "paulis": len(self.labels),
            "blocks": sum(4 ** len(group) for group in self.groups),
            "chain": 3 * 4 ** (k - 1) * (n - k + 1) + 4 ** (k - 1),
            "fixed": len(self.labels),
        }[self.kind]
        if count > MAX_PAULIS or count * outputs > MAX_COEFFICIENTS:
            size = f"{count:,}" if count < 10**12 else f"about 2^{count.bit_length() - 1}"
            raise ValueError(
                f"{self!r} has {size} Paulis; the limits are {MAX_PAULIS:,} Paulis and "
                f"{MAX_COEFFICIENTS:,} coefficients in all. Use a smaller locality, "
                "Observables.pairs or Observables.from_paulis."
            )

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The shape of ``b``."""
        return self.num_outputs, 0 if self.is_fixed else self._summands * self._block.size

    @cached_property
    def is_fixed(self) -> bool:
        """Whether there is nothing to learn."""
        return self.kind in ("z", "fixed")

    @property
    def paulis(self) -> Paulis:
        """All the Paulis that any output uses. The first is the identity."""
        return self._expansion[0]

    @cached_property
    def free(self) -> Mask:
        """Which coefficients the parameters reach, shaped (outputs, Paulis)."""
        return (self._uses > 0) & (not self.is_fixed)

    @cached_property
    def used(self) -> Mask:
        """Which Paulis each output holds, whether trained or fixed."""
        if self.kind == "fixed":
            held = self._constants != 0
            held[:, 0] |= ~held.any(axis=1)
            return held
        return self._uses > 0

    @cached_property
    def sharing(self) -> csr_array | None:
        """For a `chain`, the matrix (Paulis, parameters) with ``coefficients(b) = b @ sharing.T``.

        Each Pauli belongs to one parameter, and each column takes a mean, so ``table @ sharing``
        holds the features that ``b`` weighs. It is None where `free` coefficients are independent.
        """
        if self.kind != "chain":
            return None
        size, count = self._block.size, len(self.paulis)
        shares, numbered = self._block.to_coefficients(np.array([np.ones(size), np.arange(size)]))
        owners = np.rint(numbered / shares).astype(np.intp)
        return csr_array((shares, (np.arange(count), owners)), (count, size))

    def qubits(self, output: int) -> list[int]:
        """The qubits that an output's matrix acts on, lowest bit first."""
        if self.kind == "blocks":
            return list(dict.fromkeys(qubit for group in self.groups for qubit in group))
        if self.kind in ("pairs", "paulis", "chain", "fixed"):
            return list(range(self.num_qubits))
        return [(output + step) % self.num_qubits for step in range(self.locality)]

    def random(self, seed: int | np.random.Generator | None = None) -> Array:
        """Normal parameters, scaled so that outputs are of order 1."""
        by_coefficients = self.kind in ("paulis", "chain")
        summands = self.shape[1] if by_coefficients else len(self.groups) or self._summands
        return np.random.default_rng(seed).normal(size=self.shape) / np.sqrt(summands)

    def check(self, b: ArrayLike | None, rows: int | None = None, name: str = "b") -> Array:
        """``b`` as a finite array of the right shape, or of one such for each of ``rows``."""
        array = real_array(name, () if b is None else b)
        if array.shape == self.shape or array.shape == (rows, *self.shape):
            return array
        if array.shape == (self.shape[0] * self.shape[1],):
            return array.reshape(self.shape)
        raise ValueError(f"{name} must be shaped {self.shape} for {self!r}, got {array.shape}.")

    def coefficients(self, b: Array) -> Array:
        """``c`` over `paulis`, shaped (..., outputs, Paulis), for ``b`` that passed `check`."""
        if self.is_fixed:
            return self._constants * np.ones((*b.shape[:-1], 1))
        terms = self._block.to_coefficients(b.reshape(-1, self._block.size))
        if b.ndim == 2:
            return self._gather(terms.ravel())
        return np.stack([self._gather(row) for row in terms.reshape(len(b), -1)])

    def pull_back(self, gradient: Array) -> Array:
        """A gradient by the coefficients, as a gradient by ``b``."""
        if self.is_fixed:
            return gradient[..., :0]
        return self._apply(self._block.transpose, gradient)

    def from_coefficients(self, coefficients: Array) -> Array:
        """The ``b`` that gives these coefficients; the shortest, where several do."""
        shares = coefficients / np.maximum(self._uses, 1)
        b = shares[:, :0] if self.is_fixed else self._apply(self._block.to_parameters, shares)
        forms.check_in_family(self.coefficients(b) - coefficients, coefficients, repr(self))
        return b

    def to_operators(self, b: ArrayLike | None = None) -> list[SparsePauliOp]:
        """A ``SparsePauliOp`` on all qubits for each output, with no term dropped."""
        return forms.to_operators(self.paulis, self.coefficients(self.check(b)), self.used)

    def from_operators(self, operators: SparsePauliOp | Sequence[SparsePauliOp]) -> Array:
        """The ``b`` for one Hermitian ``SparsePauliOp`` per output."""
        listed = [operators] if isinstance(operators, SparsePauliOp) else list(operators)
        if len(listed) != self.num_outputs:
            raise ValueError(f"Expected {self.num_outputs} operators, got {len(listed)}.")
        return self.from_coefficients(forms.from_operators(self.paulis, listed, repr(self)))

    def to_matrices(self, b: ArrayLike | None = None) -> Complex:
        """The matrix of each output j on its `qubits`, shaped (outputs, 2^k, 2^k)."""
        return forms.to_matrices(self._matrix_codes, self._own_terms(b))

    def from_matrices(self, matrices: ArrayLike) -> Array:
        """The inverse of `to_matrices`. Matrices must be Hermitian and within the family."""
        terms = forms.from_matrices(self._matrix_codes, matrices, self.num_outputs, repr(self))
        coefficients = np.zeros(self.used.shape)
        np.put_along_axis(coefficients, self._own_columns, terms, axis=1)
        return self.from_coefficients(coefficients)

    def eigenvalues(self, b: ArrayLike | None = None) -> Array:
        """Each output's eigenvalues in ascending order, shaped (outputs, 2^k)."""
        return np.sort(forms.eigenvalues(self._matrix_codes, self._own_terms(b)))

    def spectral_range(self, coefficients: Array) -> tuple[float, float]:
        """The least and greatest eigenvalue of any output; NaN where they would take long."""
        if not forms.spectrum_is_cheap(self._matrix_codes, self.num_outputs):
            return np.nan, np.nan
        terms = np.take_along_axis(coefficients, self._own_columns, axis=1)
        values = forms.eigenvalues(self._matrix_codes, terms)
        values += np.where(self._uses[:, 0], 0, coefficients[:, 0])[:, None]
        return float(values.min()), float(values.max())

    def __repr__(self) -> str:
        if self.kind == "paulis":
            shown = (
                repr(list(self.labels)) if len(self.labels) <= 6 else f"<{len(self.labels)} Paulis>"
            )
            return f"Observables.from_paulis({shown}, num_outputs={self.num_outputs})"
        if self.kind == "fixed":
            return f"Observables.fixed(<{self.num_outputs} operators on {self.num_qubits} qubits>)"
        if self.kind == "blocks":
            groups = list(self.groups) if len(self.groups) <= 6 else f"<{len(self.groups)} groups>"
            return f"Observables.blocks({self.num_qubits}, {groups}, {self.num_outputs})"
        if self.kind == "chain":
            window = f"locality={self.locality}, period={self.period}"
            return f"Observables.chain({self.num_qubits}, {self.num_outputs}, {window})"
        if self.kind == "local" and self.locality == self.num_qubits > 1:
            return f"Observables.full({self.num_qubits}, {self.num_outputs})"
        name = "fixed_z" if self.kind == "z" else self.kind
        locality = f", locality={self.locality}" if self.kind in ("local", "diagonal") else ""
        return f"Observables.{name}({self.num_qubits}, {self.num_outputs}{locality})"

    def _repr_markdown_(self) -> str:
        shown = ", ".join(f"`{label}`" for label in self.paulis[:8].labels())
        return (
            f"`{self!r}`: {self.num_outputs} outputs × {self.shape[1]:,} parameters, over "
            f"{len(self.paulis):,} Paulis ({shown}{', …' if len(self.paulis) > 8 else ''})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), astuple(self)

    @cached_property
    def _block(self) -> maps.Block:
        if self.kind in ("local", "pairs"):
            return maps.whole(self.locality)
        if self.kind == "diagonal":
            return maps.diagonal(self.locality)
        if self.kind == "chain":
            return maps.chain(self.num_qubits, self.locality, self.period)
        if self.kind == "blocks":
            place = {qubit: bit for bit, qubit in enumerate(self.qubits(0))}
            return maps.summed([[place[q] for q in group] for group in self.groups], len(place))
        return maps.listed(Paulis.from_labels(self.labels or ["Z"]).codes)

    @property
    def _summands(self) -> int:
        """How many times each output holds the block."""
        return self._columns.shape[1] // len(self._block.codes)

    @cached_property
    def _constants(self) -> Array:
        """The coefficients of a fixed family."""
        return (
            self._gather(real_array("values", self.values).ravel()) if self.values else self._uses
        )

    @cached_property
    def _expansion(self) -> tuple[Paulis, Indices]:
        """The distinct Paulis, and which of them each term of each output is."""
        n, local = self.num_qubits, self._block.codes
        if self.kind == "pairs":
            supports = np.array([list(combinations(range(n), 2))])
        else:
            windows = min(self.num_outputs, n) if self.kind in ("local", "diagonal", "z") else 1
            supports = np.array([[self.qubits(output)] for output in range(windows)])
        flat = supports.reshape(-1, local.shape[1])
        codes = np.zeros((1 + len(flat) * len(local), n), dtype=np.uint8)
        np.put_along_axis(codes[1:].reshape(len(flat), -1, n), flat[:, None], local, axis=2)
        paulis, places = distinct(codes)
        by_window = places[1:].reshape(len(supports), -1)
        return paulis, by_window[np.arange(self.num_outputs) % len(supports)]

    @property
    def _columns(self) -> Indices:
        return self._expansion[1]

    @cached_property
    def _places(self) -> Indices:
        """Where each term lies in the flattened coefficients."""
        return (self._columns + len(self.paulis) * np.arange(self.num_outputs)[:, None]).ravel()

    @cached_property
    def _size(self) -> int:
        return self.num_outputs * len(self.paulis)

    @cached_property
    def _uses(self) -> Array:
        return self._gather(np.ones(self._columns.size))

    @cached_property
    def _own_columns(self) -> Indices:
        """Each output's Paulis without repeats, in an order that all outputs share."""
        return self._columns[:, np.unique(self._columns[0], return_index=True)[1]]

    @cached_property
    def _matrix_codes(self) -> Paulis:
        return Paulis(self.paulis.codes[self._own_columns[0]][:, self.qubits(0)])

    def _own_terms(self, b: ArrayLike | None) -> Array:
        return np.take_along_axis(self.coefficients(self.check(b)), self._own_columns, axis=1)

    def _gather(self, terms: Array) -> Array:
        summed: AnyArray = np.bincount(self._places, terms, self._size)
        return summed.reshape(self.num_outputs, -1)

    def _apply(self, linear: maps.Linear, coefficients: Array) -> Array:
        leading = coefficients.shape[:-2]
        terms = coefficients.reshape(*leading, self._size).take(self._places, axis=-1)
        return linear(terms.reshape(-1, len(self._block.codes))).reshape(*leading, *self.shape)
