import numpy as np
import pytest
from numpy.testing import assert_allclose

from qiskit_learnobs.training.losses import LOSSES, whiten
from qiskit_learnobs.training.optimizers import Memory, Optimizer
from tests.reference import finite_differences


@pytest.mark.parametrize(
    ("name", "twin"), [("sgd", "SGD"), ("rmsprop", "RMSprop"), ("adam", "Adam")]
)
def test_steps_equal_pytorchs(name, twin):
    torch = pytest.importorskip("torch")
    ours, memory = np.ones(3), Memory.blank(np.ones(3))
    theirs = torch.ones(3, dtype=torch.float64, requires_grad=True)
    optimizer = getattr(torch.optim, twin)([theirs], lr=0.05)
    for gradient in np.random.default_rng(0).normal(size=(5, 3)):
        ours, memory = Optimizer(name, 0.05).step(ours, gradient, memory)
        theirs.grad = torch.tensor(gradient)
        optimizer.step()
    assert_allclose(ours, theirs.detach(), atol=1e-12)


@pytest.mark.parametrize("name", LOSSES)
def test_losses_give_their_own_first_and_second_derivatives(name):
    loss, outputs, targets = LOSSES[name], np.array([[0.3, -1.0, 2.0]]), np.eye(3)[[1]]
    assert_allclose(
        loss(outputs, targets)[1],
        finite_differences(lambda f: loss(f, targets)[0], outputs),
        atol=1e-8,
    )
    root = whiten(name, outputs, np.eye(3)[None])[0]
    hessian = [
        finite_differences(lambda f, k=k: loss(f, targets)[1][0, k], outputs)[0] for k in range(3)
    ]
    assert_allclose(root.T @ root, hessian, atol=1e-8)
