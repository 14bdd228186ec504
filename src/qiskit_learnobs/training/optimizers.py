"""First-order optimisers, with PyTorch's constants. Settings and state are kept apart."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qiskit_learnobs.arrays import Array

OPTIMIZERS = ("sgd", "rmsprop", "adam")
_EPSILON = 1e-8


class Memory(NamedTuple):
    """Running means of the gradient and of its square, after so many ``steps``."""

    steps: int
    mean: Array
    square: Array

    @classmethod
    def blank(cls, parameters: Array) -> Memory:
        return cls(0, np.zeros(parameters.shape), np.zeros(parameters.shape))


@dataclass(frozen=True)
class Optimizer:
    name: str
    rate: float

    def at_rest(self, parameters: Array, curvature: float) -> Memory:
        """A memory for going on from an optimum, where the loss has at most that ``curvature``.

        From a blank one, RMSProp and Adam move every parameter by their whole rate however small
        the gradient. From this one they start as plain descent with a stable step.
        """
        size = max(1.0, self.rate * curvature)
        return Memory(10_000, np.zeros(parameters.shape), np.full(parameters.shape, size**2))

    def step(self, parameters: Array, gradient: Array, memory: Memory) -> tuple[Array, Memory]:
        steps, mean, square = memory.steps + 1, memory.mean, memory.square
        if self.name == "sgd":
            direction = gradient
        elif self.name == "rmsprop":
            square = 0.99 * square + 0.01 * gradient**2
            direction = gradient / (np.sqrt(square) + _EPSILON)
        else:
            mean = 0.9 * mean + 0.1 * gradient
            square = 0.999 * square + 0.001 * gradient**2
            direction = mean / (1 - 0.9**steps) / (np.sqrt(square / (1 - 0.999**steps)) + _EPSILON)
        return parameters - self.rate * direction, Memory(steps, mean, square)
