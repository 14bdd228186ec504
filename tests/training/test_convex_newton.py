import numpy as np
import pytest

from qiskit_learnobs.training.convex_newton import (
    Problem,
    held_out_outputs,
    invert_hessian,
    minimise,
)


def unweighted(table, targets, free, loss):
    return Problem(table, targets, free, loss, np.ones(len(table)), np.ones(len(table)))


def fit(problem, penalty):
    start = np.zeros(problem.free.shape)
    return minimise(problem, penalty, start, invert_hessian(problem, penalty, start), 1e-14)


def held_out_both_ways(problem, penalty):
    c = fit(problem, penalty)
    refitted = []
    for row, values in enumerate(problem.table):
        table, targets = np.delete(problem.table, row, 0), np.delete(problem.targets, row, 1)
        rest = unweighted(table, targets, problem.free, problem.loss)
        refitted.append(fit(rest, penalty) @ values)
    estimated = held_out_outputs(problem, c, invert_hessian(problem, penalty, c))
    return c @ problem.table.T, estimated, np.transpose(refitted)


@pytest.mark.parametrize("columns", [6, 40])
def test_held_out_outputs_are_exact_for_squared_error(columns):
    rng = np.random.default_rng(0)
    free = rng.random((3, columns)) < 0.8
    problem = unweighted(
        rng.normal(size=(20, columns)), rng.normal(size=(3, 20)), free, "squared_error"
    )
    _, estimated, refitted = held_out_both_ways(problem, rng.uniform(0.5, 2, columns))
    np.testing.assert_allclose(estimated, refitted, atol=1e-8)


@pytest.mark.parametrize("classes", [2, 4])
def test_held_out_loss_is_close_for_cross_entropy(classes):
    rng = np.random.default_rng(1)
    table = rng.normal(size=(60, 10))
    labels = (table[:, :classes] + rng.normal(size=(60, classes))).argmax(axis=1)
    free = np.ones((classes, 10), dtype=bool)
    free[0] = classes > 2
    problem = unweighted(table, np.eye(classes)[:, labels], free, "cross_entropy")
    outputs = held_out_both_ways(problem, np.full(10, 2.0))
    training, estimated, refitted = (problem.losses(each)[0].mean() for each in outputs)
    assert abs(estimated - refitted) < 0.25 * (refitted - training)
