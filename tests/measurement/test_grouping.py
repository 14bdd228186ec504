import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qiskit_learnobs import Observables
from qiskit_learnobs.measurement.grouping import select_bases
from qiskit_learnobs.measurement.plan import MeasurementPlan
from qiskit_learnobs.observables import Paulis


@pytest.mark.parametrize(
    ("observables", "max_complex_bases", "max_real_bases"),
    [
        (Observables.local(100, 100), 3, 2),
        (Observables.local(6, 6, 2), 9, 5),
        (Observables.diagonal(8, 2), 1, 1),
        (Observables.pairs(4, 2), 9, 6),
        (Observables.pairs(10, 2), 17, 8),
        (Observables.full(4, 2), 81, 41),
        (Observables.pairs(22, 1), 21, 9),
        (Observables.pairs(60, 1), 27, 11),
        (Observables.pairs(100, 1), 33, 11),
        (Observables.chain(100, 1, locality=2), 9, 5),
        (Observables.chain(100, 1, locality=3), 27, 14),
    ],
    ids=repr,
)
def test_basis_count_is_within_bound(observables, max_complex_bases, max_real_bases):
    assert len(select_bases(observables.paulis[1:])) <= max_complex_bases
    real_plan = MeasurementPlan.from_paulis(observables.paulis, real=True, by_basis=True)
    assert len(real_plan.groups) <= max_real_bases
    assert real_plan.basis_counts[real_plan.active].all()
    assert (
        MeasurementPlan.from_paulis(observables.paulis, real=False, by_basis=True)
        .basis_counts[1:]
        .all()
    )


@given(st.lists(st.text("IXYZ", min_size=4, max_size=4), min_size=1, max_size=25, unique=True))
def test_every_pauli_is_covered_by_a_basis(labels):
    bases = select_bases(Paulis.from_labels(labels)).labels()
    for label in labels:
        assert any(all(a in ("I", b) for a, b in zip(label, basis, strict=True)) for basis in bases)
    assert np.all(Paulis.from_labels(bases).weights == 4)


@pytest.mark.parametrize(("weight", "num_codes"), [(2, 2), (2, 3), (3, 3), (30, 3)])
def test_large_random_pauli_lists_are_covered(weight, num_codes):
    rng = np.random.default_rng(weight)
    codes = np.zeros((400, 40), int)
    for row in codes:
        row[rng.permutation(40)[:weight]] = rng.integers(1, 1 + num_codes, weight)
    bases = select_bases(Paulis(codes)).codes
    assert ((codes[:, None] == bases) | (codes[:, None] == 0)).all(axis=2).any(axis=1).all()
    assert len(bases) <= 3**weight * np.log(400)
