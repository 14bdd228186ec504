"""Assignment of Paulis to measurement bases, and assembly of the results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qiskit_learnobs.arrays import Array, Indices, Mask
from qiskit_learnobs.circuits import Program
from qiskit_learnobs.measurement.grouping import group_by_basis, select_bases
from qiskit_learnobs.observables.paulis import Paulis, Y


def mask_nontrivial_paulis(
    program: Program, paulis: Paulis, real_initial_state: bool = True
) -> Mask:
    """Mask all Paulis except the identity and, for real amplitudes, those with an odd Y count.

    Args:
        program: The circuit that prepares the state.
        paulis: The Paulis to test.
        real_initial_state: Whether the state that ``program`` acts on has real amplitudes.
    """
    return _mask_nonconstant_paulis(paulis, program.is_real and real_initial_state)


def _mask_nonconstant_paulis(paulis: Paulis, real: bool) -> Mask:
    return (paulis.weights > 0) & ~(((paulis.codes == Y).sum(axis=1) % 2 == 1) & real)


@dataclass(frozen=True, eq=False)
class MeasurementPlan:
    """A grouping of Paulis by measurement basis.

    Attributes:
        paulis: All Paulis, with the identity first.
        active: Mask of the ``paulis`` to measure.
        bases: The basis of each group. None means a single group, which requires a simulator.
        real: Whether the amplitudes are real.
    """

    paulis: Paulis
    active: Mask
    bases: Paulis | None
    real: bool

    @classmethod
    def from_paulis(
        cls, paulis: Paulis, real: bool, by_basis: bool, bases: Paulis | None = None
    ) -> MeasurementPlan:
        """Build the plan for the Paulis whose expectation values are not constant.

        Args:
            paulis: All Paulis, with the identity first.
            real: Whether the amplitudes are real.
            by_basis: Whether to form one group per basis instead of a single group.
            bases: Bases to use instead of `select_bases`. Paulis that they miss become inactive.
        """
        active = _mask_nonconstant_paulis(paulis, real)
        if bases is not None:
            initial = cls(paulis, active, bases, real)
            active = initial.basis_counts > 0
            bases = bases[np.array([len(columns) > 0 for columns in initial.columns])]
        elif by_basis:
            bases = select_bases(paulis[active])
        return cls(paulis, active, bases if by_basis else None, real)

    def mask_required(self, paulis: Paulis) -> Mask:
        """Mask the Paulis whose expectation values are not constant for this plan's states.

        Args:
            paulis: Any Paulis, not necessarily this plan's.
        """
        return _mask_nonconstant_paulis(paulis, self.real)

    def extend(self, paulis: Paulis) -> MeasurementPlan:
        """Return a plan for more Paulis, with any new bases after the existing ones.

        Args:
            paulis: ``self.paulis``, followed by the additional Paulis.
        """
        extended = replace(
            self,
            paulis=paulis,
            active=np.append(self.active, self.mask_required(paulis[len(self.active) :])),
        )
        if self.bases is None:
            return extended
        new_bases = select_bases(paulis[extended.active & (extended.basis_counts == 0)])
        return replace(extended, bases=Paulis(np.vstack([self.bases.codes, new_bases.codes])))

    @cached_property
    def columns(self) -> list[Indices]:
        """For each group, the indices of all active Paulis that its basis covers."""
        active = np.flatnonzero(self.active)
        if self.bases is None:
            return [active] if len(active) else []
        return [active[members] for members in group_by_basis(self.bases, self.paulis[active])]

    @cached_property
    def groups(self) -> list[Paulis]:
        return [self.paulis[columns] for columns in self.columns]

    @cached_property
    def basis_counts(self) -> Indices:
        """The number of groups that contain each Pauli."""
        all_columns = np.concatenate([np.empty(0, np.intp), *self.columns])
        return np.bincount(all_columns, minlength=len(self.paulis))

    def select_groups(self, required: Mask) -> Mask:
        """Greedily select groups that cover some Paulis, and return a mask over the groups.

        Args:
            required: Mask of the ``paulis`` to cover.
        """
        missing = required.copy()
        selected = np.zeros(len(self.columns), dtype=bool)
        for group, columns in enumerate(self.columns):
            selected[group] = missing[columns].any()
            missing[columns] = False
        return selected

    def assemble_values(
        self, group_values: Sequence[Array], num_rows: int, groups: Mask | None = None
    ) -> Array:
        """Average each Pauli over its groups, and return expectation values (rows, Paulis).

        Args:
            group_values: One array (rows, the group's Paulis) per measured group.
            num_rows: Number of rows.
            groups: Mask of the measured groups, or None for all.
        """
        values = np.zeros((num_rows, len(self.paulis)))
        values[:, 0] = 1.0
        columns = (
            self.columns if groups is None else [self.columns[g] for g in np.flatnonzero(groups)]
        )
        if len(columns) == 1 and len(columns[0]) == len(self.paulis) - 1:
            values[:, 1:] = group_values[0]
            return values
        basis_counts = np.zeros(len(self.paulis))
        for members, means in zip(columns, group_values, strict=True):
            values[:, members] += means
            basis_counts[members] += 1
        values /= np.maximum(basis_counts, 1)
        return values
