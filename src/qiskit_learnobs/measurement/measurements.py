"""Immutable measurement data that can be saved, sliced and reused for training."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike
from qiskit.quantum_info import Pauli

from qiskit_learnobs.arrays import AnyArray, Array, Indices, Mask, real_array
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.files import PathLike
from qiskit_learnobs.limits import MAX_QUBITS, MAX_TABLE_ENTRIES
from qiskit_learnobs.measurement.grouping import group_by_basis
from qiskit_learnobs.measurement.importers import pack_counts, pack_shadows
from qiskit_learnobs.measurement.packed_bits import (
    Words,
    compute_parity_means,
    count_words,
    pack_bits,
    slice_shots,
    sum_shadow_outcomes,
    unpack_bits,
)
from qiskit_learnobs.measurement.serialization import Header, read_archive, write_archive
from qiskit_learnobs.measurement.serialization import Job as Job
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.measurement.validation import as_shot_counts, check_arrays
from qiskit_learnobs.observables.paulis import Paulis, Y, Z, distinct

type PaulisLike = Paulis | str | Pauli | Iterable[str | Pauli]

_NO_USAGE = Usage()
_MAX_ABS_VALUE = 2.0  # error-mitigated values can exceed ±1, but not by this much


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Measurements:
    """Immutable results from a device or a simulator, one row per state, with their provenance.

    Create one with `measure`, `from_counts`, `from_shadows`, `from_expectations` or `load`.
    ``len(data)`` is the number of rows, and ``data[rows]`` selects rows.

    Attributes:
        jobs: The jobs that produced the data. Selecting rows or shots keeps all of them.
        usage: The total usage of those jobs.
        paulis: The measurement bases, or the Paulis of ``values``. Shadows have one entry, all Z.
        samples: Shot counts, shaped (rows, len(paulis)). 0 means not measured with ``bits``, and
            exact with ``values``.
        bits: Outcomes packed 64 shots to a word, shaped (rows, bases, qubits, words), or None.
        bases: For shadows, masks of the shots that measured each qubit in X, Y and Z, shaped
            (rows, 3, qubits, words).
        values: Expectation values, shaped (rows, Paulis), if ``bits`` is None.
        real: Whether the amplitudes are known to be real, so that an unmeasured Pauli with an odd
            number of Y has expectation value 0.
    """

    paulis: Paulis
    samples: Indices
    bits: Words | None = None
    bases: Words | None = None
    values: Array | None = None
    real: bool = False
    jobs: tuple[Job, ...] = ()
    usage: Usage = field(default_factory=Usage)

    def __post_init__(self) -> None:
        for array in self._get_arrays().values():
            array.flags.writeable = False

    @classmethod
    def from_counts(
        cls,
        counts: Any,
        settings: PaulisLike,
        *,
        jobs: Iterable[Job] = (),
        usage: Usage = _NO_USAGE,
    ) -> Measurements:
        """Create measurements from a Sampler's results.

        Args:
            counts: ``counts[row][basis]`` is a dict of counts or a ``BitArray``, in Qiskit's
                order: the last bit is qubit 0. Shot counts may differ between entries. A
                ``BitArray`` keeps its shot order; the shots of a dict are shuffled.
            settings: The measurement bases, as labels such as ``["ZZ", "XZ"]``. I marks an
                unmeasured qubit, whose bit may be omitted.
            jobs: The jobs that produced the data.
            usage: Their total usage.
        """
        paulis = as_paulis(settings)
        bits, shots = pack_counts(counts, paulis)
        return cls(paulis=paulis, samples=shots, bits=bits, jobs=tuple(jobs), usage=usage)

    @classmethod
    def from_shadows(
        cls,
        bits: ArrayLike,
        bases: ArrayLike,
        *,
        jobs: Iterable[Job] = (),
        usage: Usage = _NO_USAGE,
    ) -> Measurements:
        """Create measurements from classical shadows, which have one basis per shot.

        Args:
            bits: 0 for the outcome +1 and 1 for -1, shaped (rows, shots, qubits). Column q is
                qubit q.
            bases: 0, 1 and 2 for X, Y and Z, in the same shape.
            jobs: The jobs that produced the data.
            usage: Their total usage.
        """
        outcomes, basis_masks, shots = pack_shadows(bits, bases)
        return cls(
            paulis=Paulis(np.full((1, outcomes.shape[2]), Z)),
            samples=np.full((len(outcomes), 1), shots),
            bits=outcomes,
            bases=basis_masks,
            jobs=tuple(jobs),
            usage=usage,
        )

    @classmethod
    def from_expectations(
        cls,
        values: ArrayLike,
        paulis: PaulisLike,
        shots: ArrayLike | None = None,
        *,
        real: bool = False,
        jobs: Iterable[Job] = (),
        usage: Usage = _NO_USAGE,
    ) -> Measurements:
        """Create measurements from expectation values.

        Args:
            values: Shaped (rows, Paulis). Error-mitigated values may slightly exceed ±1.
            paulis: The label of each column.
            shots: Shots per value: a scalar, one per column, or one per value. None means exact.
            real: Whether the amplitudes are known to be real.
            jobs: The jobs that produced the data.
            usage: Their total usage.
        """
        try:
            means = np.array(values)
        except ValueError:
            raise ValueError("values is ragged: every row must have one value per Pauli.") from None
        means, columns = real_array("values", means), as_paulis(paulis)
        if means.ndim != 2 or not len(means) or means.shape[1] != len(columns):
            raise ValueError(
                f"values must be shaped (rows, {len(columns)}), with a column for each Pauli; "
                f"got {means.shape}."
            )
        # Backend results are already billed, so they are accepted however noisy they are.
        if usage == _NO_USAGE and max(means.max(initial=0), -means.min(initial=0)) > _MAX_ABS_VALUE:
            row, column = np.argwhere(np.abs(means) > _MAX_ABS_VALUE)[0]
            raise ValueError(
                f"values must be between -1 and 1, or within ±{_MAX_ABS_VALUE:g} after error "
                f"mitigation; got values[{row}, {column}]={means[row, column]:g}."
            )
        counts = as_shot_counts("shots", 0 if shots is None else shots, means.shape)
        if shots is not None and not counts.all():
            raise ValueError("shots must be at least 1, or None for exact values; got 0.")
        data = cls(
            paulis=columns, samples=counts, values=means, real=real, jobs=tuple(jobs), usage=usage
        )
        return data._check_arrays()

    @classmethod
    def from_bits(
        cls,
        bits: Words,
        settings: PaulisLike,
        samples: ArrayLike,
        *,
        real: bool = False,
        jobs: Iterable[Job] = (),
        usage: Usage = _NO_USAGE,
    ) -> Measurements:
        """Create measurements from packed outcomes, as backends return them.

        Args:
            bits: Outcomes packed 64 shots to a word, shaped (rows, bases, qubits, words).
            settings: The measurement bases.
            samples: Shot counts that broadcast to (rows, bases). 0 means not measured.
            real: Whether the amplitudes are known to be real.
            jobs: The jobs that produced the data.
            usage: Their total usage.
        """
        words = np.array(bits, np.uint64)
        data = cls(
            paulis=as_paulis(settings),
            samples=as_shot_counts("samples", samples, words.shape[:2]),
            bits=words,
            real=real,
            jobs=tuple(jobs),
            usage=usage,
        )
        return data._check_arrays()

    @classmethod
    def concatenate(cls, parts: Iterable[Measurements]) -> Measurements:
        """Concatenate measurements along the row axis.

        Args:
            parts: Measurements with the same measurement bases or Paulis, in any order.
        """
        parts = list(parts)
        if not parts or not all(isinstance(part, Measurements) for part in parts):
            types = sorted({type(part).__name__ for part in parts})
            raise ValueError(f"parts must be one or more Measurements; got the types {types}.")
        num_words = max(0 if part.bits is None else part.bits.shape[-1] for part in parts)
        aligned = [parts[0]._align_arrays(part, num_words) for part in parts]
        # Parts with the same jobs are slices of one measurement, whose usage counts once.
        usages = {(part.jobs or index): part.usage for index, part in enumerate(parts)}
        arrays = {name: np.concatenate([part[name] for part in aligned]) for name in aligned[0]}
        return replace(
            parts[0]._replace_arrays(arrays),
            real=all(part.real for part in parts),
            jobs=tuple(dict.fromkeys(job for part in parts for job in part.jobs)),
            usage=sum(usages.values(), Usage()),
        )

    @classmethod
    def load(cls, path: PathLike) -> Measurements:
        """Load measurements without executing any of the file's content.

        Args:
            path: A file written by `save`.

        Raises:
            ValueError: The file is damaged, too large, or in another or a newer format.
        """
        header, arrays = read_archive(path)
        try:
            codes, shots = arrays.pop("paulis"), arrays.pop("samples")
            if codes.ndim != 2 or codes.max(initial=0) > Z:
                raise ValueError(
                    f"paulis must be a 2-D array of Pauli codes <= {Z}; got shape {codes.shape} "
                    f"and maximum {codes.max(initial=0)}."
                )
            data = cls(
                paulis=as_paulis(Paulis(codes)),
                samples=shots,
                real=header.real,
                jobs=header.jobs,
                usage=header.usage,
                **arrays,
            )
            return data._check_arrays()
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it has no array {error}.") from None
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from None

    def save(self, path: PathLike) -> None:
        """Write the data, the jobs and their usage atomically to one file.

        Args:
            path: The output file.
        """
        header = Header(real=self.real, jobs=self.jobs, usage=self.usage)
        write_archive(path, header, {"paulis": self.paulis.codes, **self._get_arrays()})

    @property
    def num_qubits(self) -> int:
        """The number of qubits in each row's state."""
        return self.paulis.num_qubits

    @property
    def shape(self) -> tuple[int]:
        """The tuple ``(rows,)``, which makes scikit-learn index this object as an array."""
        return (len(self),)

    @property
    def settings(self) -> list[str] | None:
        """The labels of the measurement bases, or None for shadows and expectation values."""
        return self.paulis.labels() if self.bits is not None and self.bases is None else None

    @property
    def shots(self) -> int | None:
        """The maximum shot count over rows and bases, or None for exact values."""
        return int(self.samples.max(initial=0)) or None

    @property
    def fewest_shots(self) -> int:
        """The minimum nonzero shot count over rows and bases, or 0 for exact values."""
        return int(self.samples.min(initial=self.shots or 0, where=self.samples > 0))

    @property
    def digest(self) -> str:
        """The SHA-256 hash of the data, excluding the jobs. It is stable across releases."""
        sha256 = hashlib.sha256(b"real" * self.real)
        for name, array in {"paulis": self.paulis.codes, **self._get_arrays()}.items():
            sha256.update(f"{name}{array.shape}".encode())
            sha256.update(np.ascontiguousarray(array).data)
        return sha256.hexdigest()

    def expectations(self, labels: PaulisLike, return_std: bool = False) -> Any:
        """Return each Pauli's mean over all shots that measure it, shaped (rows, labels).

        In shadows, a row whose random bases never match a Pauli has the value 0 ± 1.

        Args:
            labels: Pauli labels in Qiskit's order, or ``Pauli`` objects.
            return_std: Whether to also return the standard errors. They are positive for every
                sampled value, even if all its outcomes are equal.

        Raises:
            ValueError: A Pauli was not measured.
        """
        paulis = as_paulis(labels)
        means, shots = self.estimate(paulis)
        if self.bases is not None and len(self) and not (covered := shots.any(axis=0)).all():
            label = paulis[np.flatnonzero(~covered)].labels()[0]
            raise ValueError(f"{label} was not measured: no basis in these shadows matches it.")
        return (means, np.sqrt(compute_sampling_variance(means, shots))) if return_std else means

    def estimate(self, paulis: Paulis) -> tuple[Array, Array]:
        """Return the means and their shot counts, both (rows, Paulis).

        Args:
            paulis: The Paulis to estimate. Exactly known values have an infinite shot count.
        """
        if paulis.num_qubits != self.num_qubits:
            raise ValueError(
                f"The Pauli {paulis[:1].labels()[0]} has {paulis.num_qubits} qubits, but the "
                f"measurements have num_qubits={self.num_qubits}."
            )
        check_count("Rows × Paulis", len(self) * len(paulis), 0, MAX_TABLE_ENTRIES)
        means, shots = self._compute_means(paulis)
        identity = ~paulis.codes.any(axis=1)
        if identity.any():
            means[:, identity], shots[:, identity] = 1.0, np.inf
        if self.bases is None and not shots.all():
            shots[(shots == 0) & self.vanishing(paulis)] = np.inf
            if not shots.all():
                self._raise_unmeasured_error(paulis, shots == 0)
        return means, shots

    def measured(self, paulis: Paulis) -> Mask:
        """Return a mask of the Paulis that are measured in every row.

        Args:
            paulis: The Paulis to test. For shadows, each single-qubit factor only has to occur in
                some shot.
        """
        if self.bases is not None:
            # With under 64 shots in total, random bases may omit X, Y or Z on a qubit.
            occurs = self.bases.any(axis=(0, 3)) | (self.samples.sum() < 64)
            available = np.vstack([np.ones(self.num_qubits, bool), occurs])
            return np.asarray(available[paulis.codes, np.arange(self.num_qubits)].all(axis=1))
        if self.values is not None:
            return self._find_columns(paulis) >= 0
        coverage = np.zeros((len(self.paulis), len(paulis)), np.float32)
        for basis, members in enumerate(group_by_basis(self.paulis, paulis)):
            coverage[basis, members] = 1
        row_patterns = distinct((self.samples > 0).view(np.uint8))[0].codes
        return np.asarray((row_patterns @ coverage).all(axis=0))

    def vanishing(self, paulis: Paulis) -> Mask:
        """Return a mask of the Paulis whose expectation value is 0 because ``real`` is true.

        Args:
            paulis: The Paulis to test.
        """
        return ((paulis.codes == Y).sum(axis=1) % 2 == 1) & self.real

    def known(self, paulis: Paulis) -> Mask:
        """Return a mask of the Paulis that have an expectation value in every row.

        Args:
            paulis: The Paulis to test.
        """
        return self.measured(paulis) | self.vanishing(paulis) | (paulis.weights == 0)

    def require(self, paulis: Paulis) -> None:
        """Raise a ``ValueError`` that names the first Pauli without a value in some row, if any.

        Args:
            paulis: The required Paulis.
        """
        if len(missing := paulis[~self.known(paulis)]):
            self.expectations(missing)

    def first_shots(self, n: int, skip: int = 0) -> Measurements:
        """Keep the shots ``skip`` to ``skip + n - 1`` of each row and basis.

        Args:
            n: Number of shots to keep.
            skip: Number of leading shots to discard.
        """
        self._check_shots("n + skip", check_count("n", n) + check_count("skip", skip, 0))
        arrays = {
            name: slice_shots(array, int(skip), int(n)) for name, array in self._get_packed_arrays()
        }
        return self._replace_arrays({**arrays, "samples": np.clip(self.samples - skip, 0, n)})

    def sample_shots(self, n: int, seed: int | np.random.Generator | None = None) -> Measurements:
        """Sample shots of each row and basis without replacement.

        Args:
            n: Number of shots to keep.
            seed: Seed or generator for the sampling.
        """
        num_words, rng = count_words(self._check_shots("n", n)), np.random.default_rng(seed)
        packed = self._get_packed_arrays()
        arrays = {name: np.zeros((*a.shape[:3], num_words), np.uint64) for name, a in packed}
        for row, basis in np.ndindex(self.samples.shape):
            shots = int(self.samples[row, basis])
            selected = rng.choice(shots, min(n, shots), replace=False)
            for name, array in packed:
                index = (row, basis) if name == "bits" else (row,)
                sampled = pack_bits(unpack_bits(array[index], shots)[..., selected])
                arrays[name][index][..., : sampled.shape[-1]] = sampled
        return self._replace_arrays({**arrays, "samples": np.minimum(self.samples, n)})

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: Any) -> Measurements:
        """Select rows by a slice, a mask or indices. An integer gives one-row measurements."""
        if isinstance(rows, tuple):
            if len(rows) != 2 or rows[1] is not Ellipsis:
                raise IndexError(
                    f"Measurements take only a row index; got {rows!r}. To select Paulis, use "
                    "expectations."
                )
            rows = rows[0]
        if isinstance(rows, int | np.integer):
            rows = [rows]
        if not isinstance(rows, slice) and np.ndim(rows) != 1:
            raise IndexError(f"The row index must be a slice, a mask or integers; got {rows!r}.")
        return self._replace_arrays({name: a[rows] for name, a in self._get_arrays().items()})

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "Measurements cannot be converted to an array. Call data.expectations(labels), or pass "
            "them to ObservableClassifier or ObservableRegressor."
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Measurements):
            return NotImplemented
        arrays, other_arrays = self._get_arrays(), other._get_arrays()
        return (
            (self.paulis, self.real, self.jobs, self.usage, arrays.keys())
            == (other.paulis, other.real, other.jobs, other.usage, other_arrays.keys())
        ) and all(np.array_equal(array, other_arrays[name]) for name, array in arrays.items())

    def __repr__(self) -> str:
        minimum = self.fewest_shots
        shots = f"{minimum:,} to " * (minimum != self.shots)
        shots += _format_count(self.shots or 0, "shot")
        parts = [_format_count(len(self), "row"), _format_count(self.num_qubits, "qubit")]
        parts += [self._describe_content(), shots if self.shots else "exact"]
        if self.jobs:
            devices = ", ".join(dict.fromkeys(job.device for job in self.jobs))
            parts.append(f"{_format_count(len(self.jobs), 'job')} on {devices}")
        return f"Measurements({', '.join(parts)})"

    def _describe_content(self) -> str:
        if self.bases is not None:
            return "shadows"
        labels = self.paulis[: min(4, 40 // self.num_qubits)].labels()
        preview = f" ({', '.join(labels + ['...'] * (len(labels) < len(self.paulis)))})"
        noun = "setting" if self.values is None else "Pauli"
        return _format_count(len(self.paulis), noun) + preview * bool(labels)

    def _get_arrays(self) -> dict[str, AnyArray]:
        """Return the fields that have a row axis and are not None."""
        fields = {name: getattr(self, name) for name in ("samples", "bits", "bases", "values")}
        return {name: array for name, array in fields.items() if array is not None}

    def _get_packed_arrays(self) -> list[tuple[str, Words]]:
        return [item for item in self._get_arrays().items() if item[0] in ("bits", "bases")]

    def _replace_arrays(self, arrays: dict[str, Any]) -> Measurements:
        return replace(self, **arrays)

    def _compute_means(self, paulis: Paulis) -> tuple[Array, Array]:
        if self.bits is None:
            columns = self._find_columns(paulis)
            shots = np.where(self.samples[:, columns], self.samples[:, columns], np.inf)
            means = np.asarray(self.values)[:, columns]
            means[:, columns < 0] = shots[:, columns < 0] = 0
            return means, shots
        if self.bases is not None:
            sums, shots = sum_shadow_outcomes(self.bits[:, 0], self.bases, paulis.codes)
            return np.divide(sums, shots, out=sums, where=shots > 0), shots
        support, is_single_basis = paulis.codes > 0, len(self.paulis) == 1 and self.samples.all()
        if is_single_basis and (paulis.codes == support * self.paulis.codes).all():
            means = compute_parity_means(self.bits[:, 0], support, self.samples[:, 0])
            return means, self.samples + np.zeros(len(paulis))
        sums, shots = np.zeros((2, len(paulis), len(self)))
        for basis, members in enumerate(group_by_basis(self.paulis, paulis)):
            if len(members):
                counts = self.samples[:, basis]
                sums[members] += (
                    compute_parity_means(self.bits[:, basis], support[members], counts).T * counts
                )
                shots[members] += counts
        return np.divide(sums, shots, out=sums, where=shots > 0).T, shots.T

    def _find_columns(self, paulis: Paulis) -> Indices:
        """Return the index of each Pauli in ``self.paulis``, or -1 if it is absent."""
        indices = distinct(np.vstack([self.paulis.codes, paulis.codes]))[1][len(self.paulis) :]
        return np.where(indices < len(self.paulis), indices, -1)

    def _raise_unmeasured_error(self, paulis: Paulis, missing: Mask) -> NoReturn:
        columns = np.flatnonzero(missing.any(axis=0))
        rows = missing[:, columns[0]]
        location = "" if rows.all() else f" in row {rows.argmax()}"
        others = f", nor were {len(columns) - 1:,} more" if len(columns) > 1 else ""
        raise ValueError(
            f"The Pauli {paulis[columns[:1]].labels()[0]} was not measured{location}{others}. The "
            f"measurements contain {self._describe_content()}. A label's last character is qubit 0."
        )

    def _check_shots(self, name: str, shots: int) -> int:
        if self.bits is None:
            raise ValueError("Cannot select shots: these measurements contain only expectations.")
        if check_count(name, shots) > (self.shots or shots):
            raise ValueError(
                f"{name} must not exceed the {self.shots:,} recorded shots; got {shots:,}."
            )
        return int(shots)

    def _align_arrays(self, other: Measurements, num_words: int) -> dict[str, AnyArray]:
        """Return the arrays of ``other``, ordered as ``self.paulis``, padded to ``num_words``."""
        arrays = other._get_arrays()
        if other.paulis != self.paulis or arrays.keys() != self._get_arrays().keys():
            labels, other_labels = self.paulis.labels(), other.paulis.labels()
            if sorted(labels) != sorted(other_labels) or arrays.keys() != self._get_arrays().keys():
                raise ValueError(
                    "parts must be of one kind and have the same measurement bases or Paulis; "
                    f"got {self!r} and {other!r}."
                )
            ranks = np.argsort(np.argsort(labels, stable=True))
            order = np.argsort(other_labels, stable=True)[ranks]
            arrays = {name: array[:, order] for name, array in arrays.items()}
        for name, array in other._get_packed_arrays():
            if padding := num_words - array.shape[-1]:
                arrays[name] = np.pad(arrays[name], [(0, 0)] * 3 + [(0, padding)])
        return arrays

    def _check_arrays(self) -> Measurements:
        check_arrays(self.paulis, self.samples, self.bits, self.bases, self.values)
        return self


def as_paulis(labels: PaulisLike) -> Paulis:
    """Convert to ``Paulis``, and check the number of qubits.

    Args:
        labels: One or more labels or Qiskit ``Pauli`` objects.
    """
    if not isinstance(labels, Paulis):
        items: Sequence[Any] = [labels] if isinstance(labels, str | Pauli) else list(labels)
        labels = Paulis.from_labels(p.to_label() if isinstance(p, Pauli) else p for p in items)
    check_count("The number of qubits", labels.num_qubits, 1, MAX_QUBITS)
    return labels


def compute_sampling_variance(means: Array, shots: Array) -> Array:
    """Compute ``(1 - m²) / shots``, where ``m`` is the mean with one pseudocount of each sign.

    Args:
        means: Means of ±1 outcomes.
        shots: The shot count of each mean.
    """
    counts = np.maximum(shots, 1)
    return (1 - (np.clip(means, -1, 1) / (1 + 2 / counts)) ** 2) / counts


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
