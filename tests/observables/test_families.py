import copy
import itertools
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.quantum_info import Operator, SparsePauliOp

from qiskit_learnobs import Observables
from tests.reference import families

FAMILIES = [
    *families(3, 3),
    Observables.full(5, 1),
    Observables.diagonal(9, 2),
    Observables.local(2, 5),
    Observables.chain(6, 2, 3, 2),
    Observables.blocks(6, [(4, 1), (0, 5, 1), (2, 4)], 2),
]


def embedded(matrix, qubits, num_qubits):
    return Operator(np.eye(2**num_qubits)).compose(Operator(matrix), qargs=list(qubits)).data


def test_the_papers_parameters_fill_the_upper_triangle_row_by_row():
    matrix = Observables.local(3, 1, 2).to_matrices(np.arange(16.0)[None])[0]
    expected = [
        [0, 4 + 10j, 5 + 11j, 6 + 12j],
        [4 - 10j, 1, 7 + 13j, 8 + 14j],
        [5 - 11j, 7 - 13j, 2, 9 + 15j],
        [6 - 12j, 8 - 14j, 9 - 15j, 3],
    ]
    assert_allclose(matrix, expected, atol=1e-14)


def test_a_diagonals_parameters_are_its_eigenvalues():
    assert_allclose(
        Observables.diagonal(3, 1, 2).to_matrices([[3.0, 1, 4, 2]])[0], np.diag([3, 1, 4, 2])
    )


def test_pairs_sum_a_hermitian_over_each_pair():
    family, one_pair = Observables.pairs(3, 1), Observables.full(2, 1)
    b = family.random(0)
    blocks = zip(b.reshape(3, 1, 16), itertools.combinations(range(3), 2), strict=True)
    expected = sum(embedded(one_pair.to_matrices(part)[0], pair, 3) for part, pair in blocks)
    assert_allclose(family.to_operators(b)[0].to_matrix(), expected, atol=1e-13)


def test_blocks_sum_a_hermitian_on_each_group():
    groups = [(3, 0), (1,), (0, 2)]
    family = Observables.blocks(4, groups, num_outputs=2)
    b = family.random(0)
    expected = sum(
        embedded(Observables.full(len(group), 1).to_matrices(part)[0], group, 4)
        for part, group in zip(np.split(b[1], [16, 20]), groups, strict=True)
    )
    assert_allclose(family.to_operators(b)[1].to_matrix(), expected, atol=1e-13)


def test_a_chain_weighs_means_along_it_at_any_width():
    def staggered(n):
        bonds = [("XZ", [q, q + 1], 3 / len(range(1, n - 1, 2))) for q in range(1, n - 1, 2)]
        sites = [("Y", [q], -2 / (n // 2)) for q in range(0, n, 2)]
        return SparsePauliOp.from_sparse_list([*bonds, *sites, ("", [], 0.5)], n)

    family = Observables.chain(8, locality=3, period=2)
    b = family.from_operators(staggered(8))
    assert_allclose(np.sort(b[b != 0]), [-2, 0.5, 3])
    wide = family.resized(100)
    assert wide.to_operators(b)[0].simplify().equiv(staggered(100))
    assert_allclose(b @ wide.sharing.T, wide.coefficients(b))
    with pytest.raises(ValueError, match="cannot hold"):
        family.from_operators(SparsePauliOp("IIIIIIIZ"))


def test_fixed_operators_are_kept_as_given():
    operators = [SparsePauliOp(["ZZ", "XI", "ZZ", "II"], [1, -2, 0.5, 3]), SparsePauliOp("IY")]
    family = Observables.fixed(operators)
    assert family.shape == (2, 0)
    assert not family.free.any()
    for ours, given in zip(family.to_operators(), operators, strict=True):
        assert ours.equiv(given)
    assert Observables.fixed(SparsePauliOp("ZZ")) == Observables.fixed(["ZZ"])


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_records_pass_through_json(family):
    assert Observables.from_record(json.loads(json.dumps(family.to_record()))) == family


def test_a_record_of_format_1_is_read():
    record = {"kind": "local", "num_qubits": 3, "num_outputs": 2, "locality": 2, "labels": []}
    assert Observables.from_record(record) == Observables.local(3, 2, 2)


def test_outputs_wrap_round_the_qubits():
    assert Observables.local(4, 5, 2).qubits(3) == [3, 0]
    assert [op.paulis.to_labels() for op in Observables.fixed_z(3, 2).to_operators()] == [
        ["IIZ"],
        ["IZI"],
    ]


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_operators_matrices_and_spectra_agree_with_qiskit(family):
    b = family.random(0)
    operators, matrices = family.to_operators(b), family.to_matrices(b)
    for output, (operator, matrix) in enumerate(zip(operators, matrices, strict=True)):
        whole = embedded(matrix, family.qubits(output), family.num_qubits)
        assert_allclose(operator.to_matrix(), whole, atol=1e-12)
    spectra = np.linalg.eigvalsh(matrices)
    assert_allclose(family.eigenvalues(b), spectra, atol=1e-12)
    shifted = family.coefficients(b)
    shifted[:, 0] += 5
    assert_allclose(family.spectral_range(shifted), [spectra.min() + 5, spectra.max() + 5])


@pytest.mark.parametrize("size", [1.0, 1e-9, 0.0])
@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_round_trips_drop_no_term(family, size):
    b = size * family.random(0)
    for back in (
        family.from_matrices(family.to_matrices(b)),
        family.from_operators(family.to_operators(b)),
    ):
        assert_allclose(family.coefficients(back), family.coefficients(b), atol=1e-13 * size)
        if family.kind not in ("pairs", "blocks"):  # which overlap: several b give one operator
            assert_allclose(back, b, atol=1e-13 * size)
    assert list(map(len, family.to_operators(b))) == list(
        map(len, family.to_operators(family.random(1)))
    )


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_pull_back_is_the_transpose(family):
    b, zero = family.random(0), np.zeros(family.shape)
    gradient = np.random.default_rng(1).normal(size=family.free.shape)
    moved = family.coefficients(b) - family.coefficients(zero)
    assert_allclose(np.vdot(family.pull_back(gradient), b), np.vdot(gradient, moved), atol=1e-12)
    assert copy.deepcopy(family) == family


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Observables.full(1, 1).from_matrices([[[0, 1], [0, 0]]]), "Hermitian"),
        (lambda: Observables.full(1, 1).from_matrices([[[np.nan, 0], [0, 0]]]), "finite"),
        (lambda: Observables.full(1, 1).from_matrices([np.eye(4)]), r"\(1, 2, 2\)"),
        (lambda: Observables.diagonal(1, 1).from_matrices([[[0, 1], [1, 0]]]), "cannot hold"),
        (lambda: Observables.local(2, 1).from_operators(SparsePauliOp("ZI")), "cannot hold"),
        (lambda: Observables.local(2, 2).from_operators([SparsePauliOp("ZI")] * 2), "cannot hold"),
        (lambda: Observables.local(2, 1, 3), "locality"),
        (lambda: Observables.full(1000, 1), "Paulis; the limits.*smaller locality"),
        (lambda: Observables.blocks(3, [(0, 3)]), "from 0 to 2"),
        (lambda: Observables.blocks(3, [(1, 1)]), "distinct"),
        (lambda: Observables.blocks(3, [0, 1]), "groups of qubits"),
        (lambda: Observables.blocks(30, [range(20)]), "limits"),
        (lambda: Observables.chain(8, period=0), "period"),
        (lambda: Observables.pairs(3, 1).resized(4), "Only Observables.chain"),
        (lambda: Observables.fixed([SparsePauliOp("Z", 1j)]), "Hermitian"),
        (lambda: Observables.fixed(["Z", "ZZ"]), "equally long"),
        (lambda: Observables.fixed([np.eye(2)]), "from_operator"),
        (lambda: Observables.fixed_z(2, 3), "3 outputs, 2 qubits"),
        (lambda: Observables.from_paulis(["ZZ", "X"]), "equally long"),
        (lambda: Observables.from_paulis(["ZaZ"]), "I, X, Y and Z"),
        (lambda: Observables.pairs(30, 1).to_matrices(np.ones((1, 6960))), "limit of 12"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
