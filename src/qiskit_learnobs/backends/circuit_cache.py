"""A cache keyed by the identity of a circuit, since circuits are not hashable."""

from collections.abc import Callable
from typing import Any
from weakref import finalize

from qiskit import QuantumCircuit


class CircuitCache[Value]:
    """Values that live as long as their circuit. A value must not refer to its own circuit."""

    def __init__(self) -> None:
        self._values: dict[int, Value] = {}

    def get(
        self,
        circuit: QuantumCircuit,
        build: Callable[[QuantumCircuit], Value],
        is_valid: Callable[[Value], bool] = lambda _: True,
    ) -> Value:
        """Return the cached value if it ``is_valid``, or else cache ``build(circuit)``."""
        key = id(circuit)
        if key not in self._values:
            self._values[key] = build(circuit)
            finalize(circuit, self._values.pop, key, None)
        elif not is_valid(self._values[key]):
            self._values[key] = build(circuit)
        return self._values[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # identities do not survive a copy
