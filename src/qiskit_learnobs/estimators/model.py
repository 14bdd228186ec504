"""A trained model, apart from how it was trained and where it runs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from qiskit_learnobs.arrays import Array, real_array
from qiskit_learnobs.circuits import lower_circuit, split_parameters
from qiskit_learnobs.circuits.serialization import circuit_from_record, circuit_to_record
from qiskit_learnobs.circuits.state_preparation import States
from qiskit_learnobs.estimators.encoding import Encoding
from qiskit_learnobs.estimators.storage import Record
from qiskit_learnobs.estimators.targets import Classes, Coding, coding_from_record
from qiskit_learnobs.measurement.plan import MeasurementPlan
from qiskit_learnobs.observables import Observables, Paulis, forms
from qiskit_learnobs.qnn.evaluator import stack_parameter_values
from qiskit_learnobs.qnn.shot_allocation import ShotRequirement
from qiskit_learnobs.training.optimizers import Memory
from qiskit_learnobs.training.task import State

Reads = Literal["numbers", "amplitudes", "states"]


@dataclass(frozen=True, eq=False)
class Model:
    """Output k is ``scale_k·<B_k> + offset_k``, on the state of ``circuit`` at ``encoding(x)``.

    Attributes:
        input_names: The circuit's parameters that take ``encoding(x)``, in order.
        coding: What the outputs stand for: classes or quantities.
        scale, offset: They undo the standardisation of a regressor's targets.
        reads: What a row is: numbers for the inputs, amplitudes, or a state. ``circuit`` follows
            the last two, and then has no inputs.
        fitted_to_noise: Whether the observables may make up for a device's errors.
        placement: The device and qubits that they were fitted on, if it was a chip.
        need: The shots that predictions call for; None if it is not known.
    """

    circuit: QuantumCircuit
    input_names: tuple[str, ...]
    family: Observables
    encoding: Encoding
    state: State
    coding: Coding
    scale: Array
    offset: Array
    reads: Reads = "numbers"
    fitted_to_noise: bool = False
    placement: dict[str, Any] | None = None
    need: ShotRequirement | None = None

    @cached_property
    def parameters(self) -> list[Parameter]:
        """The circuit's inputs, then its weights."""
        named = {parameter.name: parameter for parameter in self.circuit.parameters}
        # A circuit may skip an element of its input vector.
        inputs = [
            named.pop(name) if name in named else Parameter(name) for name in self.input_names
        ]
        return inputs + list(named.values())

    @property
    def coefficients(self) -> Array:
        """The outputs' coefficients over ``family.paulis``, with the scale and offset folded in."""
        coefficients = self.family.coefficients(self.state.observable) * self.scale[:, None]
        coefficients[:, 0] += self.offset
        return coefficients

    @property
    def settings(self) -> Paulis:
        """The measurement settings that give all the Paulis in use."""
        if self.state.settings is not None:
            return self.state.settings
        used = np.abs(self.coding.reported(self.coefficients)).sum(axis=0) > 0
        used[0] = True
        real = self.reads != "states" and lower_circuit(self.circuit)[0].is_real
        settings = MeasurementPlan.from_paulis(self.family.paulis[used], real, by_basis=True).bases
        assert settings is not None
        return settings

    def on(self, states: States | None) -> Model:
        """The model for these states. A chain with nothing before it takes any width."""
        width = self.family.num_qubits
        if states is None or states.num_qubits == width:
            return self
        if self.family.sharing is None or self.circuit.size():
            raise ValueError(
                f"The states have {states.num_qubits} qubits, but the model was fitted to {width}. "
                'Only observable="chain", with no circuit, carries over to another width.'
            )
        if (settings := self.state.settings) is not None:
            settings = Paulis(settings.codes[:, np.arange(states.num_qubits) % self.family.period])
        return replace(
            self,
            circuit=QuantumCircuit(states.num_qubits),
            family=self.family.resized(states.num_qubits),
            state=self.state._replace(settings=settings),
            placement=None,
        )

    def operators(self) -> list[SparsePauliOp]:
        return forms.to_operators(self.family.paulis, self.coefficients, self.family.used)

    def inputs(self, X: Array) -> Array:
        """What the meter takes for each row: its encoded features, or its state's number."""
        if self.reads != "numbers":
            return X
        with np.errstate(all="ignore"):
            inputs = self.encoding(X)
        if not np.isfinite(inputs).all():
            raise ValueError(
                "X holds a value so far from the training data that scaling overflows."
            )
        return inputs

    def values(self, X: Array) -> Array:
        return stack_parameter_values(self.inputs(X), self.state.weights)

    def to_pub(self, X: Array) -> tuple[QuantumCircuit, list[SparsePauliOp], Array]:
        if self.reads != "numbers":
            raise ValueError(
                "Rows that are states do not fit one pub. Compose each with circuit_, bind "
                "weights_, and measure observables_."
            )
        values = dict(zip(self.parameters, self.values(X).T, strict=True))
        bindings = np.column_stack([values[each] for each in self.circuit.parameters])
        qubits, width = range(self.family.num_qubits), self.circuit.num_qubits
        operators = [each.apply_layout(list(qubits), width) for each in self.operators()]
        return self.circuit.copy(), operators, bindings[:, None, :]

    def to_record(self) -> dict[str, Any]:
        settings = self.state.settings
        return self.coding.to_record() | {
            "circuit": circuit_to_record(self.circuit, from_zero=self.reads == "numbers"),
            "inputs": self.input_names,
            "reads": self.reads,
            "encoding": vars(self.encoding),
            "family": self.family.to_record(),
            "weights": self.state.weights,
            "observable": self.state.observable,
            "optimizers": self.state.memories,
            "alpha": self.state.strength,
            "settings": None if settings is None else settings.labels(),
            "scale": self.scale,
            "offset": self.offset,
            "fitted_to_noise": self.fitted_to_noise,
            "placement": self.placement,
            "need": self.need,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Model:
        stored = _ModelRecord.model_validate(record)
        circuit, family = (
            circuit_from_record(stored.circuit),
            Observables.from_record(stored.family),
        )
        if (names := stored.inputs) is None:
            names = tuple(each.name for each in split_parameters(circuit, "x")[0])
        model = cls(
            circuit,
            names,
            family,
            Encoding(**{name: real_array(name, each) for name, each in stored.encoding.items()}),
            _state(stored, family),
            coding_from_record(record),
            np.reshape(stored.scale, family.num_outputs),
            np.reshape(stored.offset, family.num_outputs),
            stored.reads,
            stored.fitted_to_noise,
            stored.placement,
            stored.need and ShotRequirement(*stored.need),
        )
        inputs = model.inputs(model.encoding.center[None]).shape[1] if names else 0
        counts = len(names), len(model.parameters) - len(names)
        if counts != (inputs, len(stored.weights)) or family.num_qubits > circuit.num_qubits:
            raise ValueError("its circuit does not match its weights, encoding or observables.")
        if isinstance(model.coding, Classes) and len(model.coding.labels) != family.num_outputs:
            raise ValueError("its classes do not match its outputs.")
        return model


class _ModelRecord(Record):
    """The defaults are what format 1, which lacks those keys, meant."""

    circuit: dict[str, Any]
    inputs: tuple[str, ...] | None = None
    reads: Reads = "numbers"
    encoding: dict[str, list[Any]]
    family: dict[str, Any]
    weights: list[float]
    observable: list[list[float]]
    optimizers: list[tuple[NonNegativeInt, list[Any], list[Any]]] | None
    alpha: float | None = None
    settings: list[str] | None = None
    scale: list[float]
    offset: list[float]
    fitted_to_noise: bool
    placement: dict[str, Any] | None = None
    need: tuple[PositiveInt, PositiveInt] | None = None


def _state(stored: _ModelRecord, family: Observables) -> State:
    weights, observable = np.array(stored.weights), family.check(stored.observable)
    memories = None
    if stored.optimizers is not None:
        gates, observables = (
            Memory(steps, *(real_array("optimizers", each).reshape(like.shape) for each in means))
            for (steps, *means), like in zip(stored.optimizers, (weights, observable), strict=True)
        )
        memories = gates, observables
    settings = Paulis.from_labels(stored.settings) if stored.settings else None
    if settings is not None and settings.num_qubits != family.num_qubits:
        raise ValueError("its settings do not match its observables.")
    return State(weights, observable, memories, stored.alpha, settings)
