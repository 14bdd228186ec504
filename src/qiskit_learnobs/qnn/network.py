"""The public quantum neural network."""

import os
from functools import partial
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self, overload
from weakref import finalize

import numpy as np
from numpy.typing import ArrayLike
from qiskit.circuit import QuantumCircuit

from qiskit_learnobs.arrays import Array, Mask, real_array
from qiskit_learnobs.backends.budget import RemainingBudget
from qiskit_learnobs.backends.jobs import Ticket
from qiskit_learnobs.backends.resolution import create_executor
from qiskit_learnobs.circuits.layout import get_logical_width, normalize_trainable_circuit
from qiskit_learnobs.circuits.parameter_selection import (
    ParameterSelection,
    format_parameters,
    index_parameters,
    split_parameters,
)
from qiskit_learnobs.circuits.state_preparation import States
from qiskit_learnobs.circuits.state_validation import as_states, states_from_amplitudes
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.measurement.measurements import Measurements
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.measurement.variance import MomentPlan
from qiskit_learnobs.observables import Observables
from qiskit_learnobs.qnn.evaluator import (
    ExpectationEvaluator,
    get_observed_width,
    resolve_shots,
    stack_parameter_values,
)
from qiskit_learnobs.qnn.gradients import GradientMethod, select_gradient_method

# An array of shape (rows, inputs), or a list of QuantumCircuits or Statevectors.
InputData = Any

# The fork index of each process from the root to this one, followed by this one's fork count.
_fork_path = [0]


def _count_fork() -> None:
    _fork_path[-1] += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=lambda: _fork_path.append(0))


class Gradients(NamedTuple):
    """The result of `QNN.backward` and `QNN.jacobian`. Gradients not requested are None."""

    weights: Array | None
    observable: Array
    inputs: Array | None


class _Binding(NamedTuple):
    """Validated parameter values, their gate angles, and the cache key of ``X`` and ``w``."""

    key: tuple[Any, ...]
    values: Array
    angles: Array


class QNN:
    """The network ``f_k(x) = <ψ(x, w)| B_k(b) |ψ(x, w)>``, differentiable in ``w``, ``b``, ``x``.

    Each row of ``X`` holds values for the circuit's inputs. If the circuit has no inputs, the rows
    may be quantum states (``QuantumCircuit``s or ``Statevector``s), to which it is applied.

    Args:
        circuit: A unitary ``QuantumCircuit``, or None to measure states directly. If it is
            transpiled, the observables refer to its original qubits.
        observables: The parameterized observables ``B_k``.
        inputs: The input parameters: a name, or a list of names, vectors or parameters in the
            column order of ``X``. With "amplitudes", each row of ``X`` is zero-padded and
            normalized to give the circuit's initial state.
        weights: The parameters for ``w``, in the same format as ``inputs``. None selects all
            remaining parameters, in Qiskit's order.
        backend: A profile name, a ``BackendV2``, a Runtime ``Session`` or ``Batch``, or any
            ``BaseEstimatorV2``.
        shots: Shots per circuit. None uses the backend's default.
        gradient: "parameter-shift", "spsa" or "adjoint". "auto" selects the adjoint method on the
            exact built-in simulator, and parameter-shift elsewhere.
        seed: Makes a sequence of calls reproducible. Each call still draws independent noise.
        max_qpu_seconds: Cap on QPU seconds over this object's lifetime. It replaces the default
            cap on IBM backends.
        tiling: Whether to run copies of the circuit in parallel on a wider device.
    """

    def __init__(
        self,
        circuit: QuantumCircuit | None,
        observables: Observables,
        inputs: ParameterSelection = "x",
        weights: ParameterSelection = None,
        backend: Any = "statevector",
        shots: int | None = None,
        gradient: str = "auto",
        seed: int | None = None,
        *,
        max_qpu_seconds: float | None = None,
        tiling: bool = True,
    ) -> None:
        if not isinstance(observables, Observables):
            raise ValueError(
                f"observables must be an Observables, got {type(observables).__name__}. For a "
                "fixed operator, use Observables.fixed([operator])."
            )
        circuit = QuantumCircuit(observables.num_qubits) if circuit is None else circuit
        self.uses_amplitude_encoding = _is_unmatched_name(inputs, "amplitudes", circuit)
        has_no_inputs = self.uses_amplitude_encoding or _is_unmatched_name(inputs, "x", circuit)
        self.inputs, self.weights = split_parameters(
            circuit, None if has_no_inputs else inputs, weights
        )
        self.num_inputs, self.num_weights = len(self.inputs), len(self.weights)
        self.circuit, self._backend, self._tiling = circuit.copy(), backend, tiling
        self._logical_circuit = _get_logical_circuit(self.circuit, observables)
        self.observables, self.gradient = observables, gradient
        executor = create_executor(backend, max_qpu_seconds=max_qpu_seconds, tiling=tiling)
        self._executor, self._finalizer = executor, finalize(self, executor.close)
        self.shots = resolve_shots(shots, executor, executor.budget.room)
        self._gradient_methods: dict[tuple[bool, bool], tuple[GradientMethod, Mask]] = {}
        self._evaluator: ExpectationEvaluator
        self._states: States | None = None
        self._forward_cache: tuple[_Binding, Array] | None = None
        self._coefficient_cache: tuple[tuple[Any, ...], Array] | None = None
        self._set_states(
            states_from_amplitudes([[1]], observables.num_qubits)
            if self.uses_amplitude_encoding
            else None
        )
        self._rng = np.random.default_rng()
        self.reseed(seed)
        if gradient != "auto":
            self._get_gradient_method(False, True)

    @property
    def usage(self) -> Usage:
        """The total usage of this network."""
        return self._executor.budget.usage

    @property
    def room(self) -> RemainingBudget:
        """The shots and QPU seconds that remain under this network's caps."""
        return self._executor.budget.room

    def reseed(self, seed: int | None) -> None:
        """Reseed the simulated shot noise and the SPSA perturbations.

        Args:
            seed: The new seed, or None for an unpredictable one.
        """
        self._seed, self._fork_depth = seed, len(_fork_path)
        self._executor.reseed(seed)
        self._rng.bit_generator.state = np.random.default_rng(seed).spawn(1)[0].bit_generator.state

    def samples_per_pauli(self) -> Array:
        """Return the sample count of each column of `expectations`, or infinity if it is exact."""
        return self._evaluator.count_samples_per_pauli(self.shots)

    def estimate_cost(
        self, rows: int | InputData, input_gradients: bool = False, weight_gradients: bool = False
    ) -> Usage:
        """Estimate the usage of one `forward` and, if gradients are requested, its `backward`.

        Args:
            rows: The number of rows. For states, pass the states themselves: their circuits
                determine the measurement bases and the tiles.
            input_gradients: Whether to include the gradient with respect to ``X``.
            weight_gradients: Whether to include the gradient with respect to ``w``.
        """
        if (states := self.states_of(rows, encode=False)) is not None:
            self._set_states(states)
        row_count = len(states) if states else check_count("rows", rows)
        basis_count = len(self._evaluator.get_plan_for_shots(self.shots).groups)
        method, _ = self._get_gradient_method(input_gradients, weight_gradients)
        forward_usage = self._evaluator.estimate_usage(row_count * basis_count, self.shots)
        backward_circuits = row_count * method.backward_circuits_per_row
        return forward_usage + self._evaluator.estimate_usage(backward_circuits, self.shots)

    def expectations(self, X: InputData, w: ArrayLike | None = None) -> Array:
        """Compute ``<P>`` for every ``P`` in ``observables.paulis``, with shape (rows, Paulis).

        Args:
            X: Inputs of shape (rows, inputs), or a list of states.
            w: Weights of shape (weights,), or None if the circuit has none.
        """
        angles = self._bind_parameters(X, w).angles
        return self._evaluator.compute_expectations(angles, self.shots)

    @overload
    def measure(
        self, X: InputData, w: ArrayLike | None = ..., wait: Literal[True] = ...
    ) -> Measurements: ...

    @overload
    def measure(
        self, X: InputData, w: ArrayLike | None = ..., *, wait: Literal[False]
    ) -> Ticket: ...

    def measure(
        self, X: InputData, w: ArrayLike | None = None, wait: bool = True
    ) -> Measurements | Ticket:
        """Run the circuits of `expectations` in one job, and return the `Measurements`.

        Args:
            X, w: As in `forward`.
            wait: If False, submit the job and return a `Ticket`. See `qiskit_learnobs.measure`.
        """
        angles = self._bind_parameters(X, w).angles
        return self._evaluator.measure(angles, self.shots, wait)

    @overload
    def forward(
        self,
        X: InputData,
        w: ArrayLike | None = ...,
        b: ArrayLike | None = ...,
        return_std: Literal[False] = ...,
    ) -> Array: ...

    @overload
    def forward(
        self, X: InputData, w: ArrayLike | None, b: ArrayLike | None, return_std: Literal[True]
    ) -> tuple[Array, Array]: ...

    def forward(
        self,
        X: InputData,
        w: ArrayLike | None = None,
        b: ArrayLike | None = None,
        return_std: bool = False,
    ) -> Array | tuple[Array, Array]:
        """Compute the outputs ``f_k(x)`` for every row, with shape (rows, outputs).

        Args:
            X: Inputs of shape (rows, inputs), or a list of states.
            w: Weights of shape (weights,), or None if the circuit has none.
            b: Observable parameters of shape (outputs, parameters), or None for fixed observables.
                Shape (rows, outputs, parameters) sets them per row, and needs no extra circuits.
            return_std: If True, return a tuple of the outputs and their standard errors.
        """
        binding = self._bind_parameters(X, w)
        if return_std and self.shots is not None:
            outputs, variances = self._compute_moments(binding, b)
            return outputs, np.sqrt(variances / self.shots)
        coefficients = self._get_coefficients(b, len(binding.values))
        expectations = self._evaluator.compute_expectations(binding.angles, self.shots)
        self._forward_cache = binding, expectations
        if coefficients.ndim == 2:
            outputs = expectations.dot(coefficients.T)
        else:
            outputs = np.einsum("rp,rkp->rk", expectations, coefficients)
        return (outputs, np.zeros(outputs.shape)) if return_std else outputs

    def variance(
        self, X: InputData, w: ArrayLike | None = None, b: ArrayLike | None = None
    ) -> Array:
        """Compute the variance of each output at one shot per circuit, with shape (rows, outputs).

        The standard error is ``sqrt(variance / shots)``. The variance is exact on an exact backend.

        Args:
            X, w, b: As in `forward`.
        """
        return self._compute_moments(self._bind_parameters(X, w), b)[1]

    def backward(
        self,
        X: InputData,
        w: ArrayLike | None,
        b: ArrayLike | None,
        cotangent: ArrayLike,
        input_gradients: bool = False,
        weight_gradients: bool = True,
    ) -> Gradients:
        """Compute the gradients of ``Σ cotangent·outputs``, in at most one job.

        Directly after `forward` with the same ``X`` and ``w``, its expectation values are reused.

        Args:
            X, w, b: As in `forward`.
            cotangent: The gradient with respect to the outputs, of shape (rows, outputs).
            input_gradients: Whether to compute the gradient with respect to ``X``.
            weight_gradients: Whether to compute the gradient with respect to ``w``.

        Returns:
            `Gradients`, where ``inputs`` has shape (rows, inputs) and ``weights`` is summed over
            the rows. ``observable`` is also summed over the rows, unless ``b`` is given per row.
        """
        binding = self._bind_parameters(X, w)
        row_count = len(binding.values)
        coefficients = self._get_coefficients(b, row_count)
        cotangent = real_array("cotangent", cotangent)
        if cotangent.shape != (row_count, self.observables.num_outputs):
            shape = (row_count, self.observables.num_outputs)
            raise ValueError(f"cotangent must have shape {shape}, got {cotangent.shape}.")
        method, parameter_mask = self._get_gradient_method(input_gradients, weight_gradients)
        expectations, pull_back, _ = method(
            binding.angles, self.shots, self._pop_cached_expectations(binding)
        )
        if coefficients.ndim == 2:
            expectation_gradient = cotangent.dot(coefficients)
            coefficient_gradient = cotangent.T.dot(expectations)
        else:
            expectation_gradient = np.einsum("rk,rkp->rp", cotangent, coefficients)
            coefficient_gradient = cotangent[:, :, None] * expectations[:, None, :]
        angle_gradient = pull_back(expectation_gradient)
        weight_gradient, input_gradient = self._pull_back_angles(
            binding, angle_gradient, parameter_mask, input_gradients, weight_gradients
        )
        return Gradients(
            weight_gradient, self.observables.pull_back(coefficient_gradient), input_gradient
        )

    def jacobian(
        self,
        X: InputData,
        w: ArrayLike | None = None,
        b: ArrayLike | None = None,
        input_gradients: bool = False,
        weight_gradients: bool = True,
    ) -> Gradients:
        """Compute the derivatives of every output in every row, at the cost of one `backward`.

        Args:
            X, w, b: As in `forward`.
            input_gradients, weight_gradients: As in `backward`.

        Returns:
            `Gradients`, where ``weights`` has shape (rows, outputs, weights) and ``inputs`` has
            shape (rows, outputs, inputs). ``observable[r, k]`` is the derivative with respect to
            ``b[k]``, since output k depends on no other row of ``b``.
        """
        binding = self._bind_parameters(X, w)
        row_count = len(binding.values)
        coefficients = self._get_coefficients(b, row_count)
        method, parameter_mask = self._get_gradient_method(input_gradients, weight_gradients)
        expectations, pull_back, _ = method(
            binding.angles, self.shots, self._pop_cached_expectations(binding)
        )
        shape = row_count, self.observables.num_outputs, expectations.shape[1]
        parameter_map = self._evaluator.parameter_map
        output_gradients = [
            parameter_map.pull_back(binding.values, pull_back(cotangent), parameter_mask)
            for cotangent in np.broadcast_to(coefficients, shape).swapaxes(0, 1)
        ]
        input_jacobian, weight_jacobian = np.split(
            np.stack(output_gradients, axis=1), [len(parameter_mask) - self.num_weights], axis=2
        )
        return Gradients(
            weight_jacobian if weight_gradients else None,
            self.observables.pull_back(np.broadcast_to(expectations[:, None], shape)),
            input_jacobian if input_gradients else None,
        )

    def pull_back(
        self,
        X: InputData,
        w: ArrayLike | None,
        table: Array,
        cotangent: Array,
        input_gradients: bool = False,
        weight_gradients: bool = True,
    ) -> tuple[Array | None, Array | None]:
        """Compute the gradients of ``Σ cotangent·table`` with respect to ``w`` and ``X``.

        Args:
            X, w: As in `forward`.
            table: The result of ``expectations(X, w)``, of shape (rows, Paulis).
            cotangent: The gradient with respect to ``table``, of the same shape.
            input_gradients, weight_gradients: As in `backward`.

        Returns:
            The weight gradient of shape (weights,) and the input gradient of shape (rows, inputs).
            A gradient that is not requested is None.
        """
        binding = self._bind_parameters(X, w)
        method, parameter_mask = self._get_gradient_method(input_gradients, weight_gradients)
        angle_gradient = method(binding.angles, self.shots, table).pull_back(cotangent)
        return self._pull_back_angles(
            binding, angle_gradient, parameter_mask, input_gradients, weight_gradients
        )

    def states_of(self, X: InputData, encode: bool = True) -> States | None:
        """Return the validated states in ``X``, or None if ``X`` holds numeric inputs.

        Args:
            X: As in `forward`.
            encode: Whether to convert numeric rows to states when ``inputs="amplitudes"``.

        Raises:
            ValueError: If ``X`` holds invalid states, or holds states and the circuit has inputs.
        """
        states = as_states(X, get_observed_width(self.observables))
        if states is not None and self.num_inputs:
            raise ValueError(
                f"X holds states, but the circuit has inputs ({format_parameters(self.inputs)}). "
                "Pass inputs=None to train them as weights, or use a circuit without inputs."
            )
        if states is None and self.uses_amplitude_encoding and encode:
            return states_from_amplitudes(X, self.observables.num_qubits)
        return states

    def close(self) -> None:
        """Close any session or batch that this network opened, as leaving a ``with`` block does."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild a copy with a new executor, zero usage and an independent seed."""
        if self.room.capped:
            raise TypeError("A QNN under a cap cannot be copied, as that would double the cap.")
        seed = int(self._rng.integers(2**63))
        inputs = "amplitudes" if self.uses_amplitude_encoding else self.inputs
        arguments = self.circuit, self.observables, inputs, self.weights, self._backend
        return partial(QNN, tiling=self._tiling), (*arguments, self.shots, self.gradient, seed)

    def __repr__(self) -> str:
        return (
            f"<QNN: {self.num_inputs} inputs, {self.num_weights} weights, {self.observables!r}, "
            f"on {self._executor.backend.name}, shots={self.shots}>"
        )

    def _bind_parameters(self, X: InputData, w: ArrayLike | None) -> _Binding:
        if self._fork_depth != len(_fork_path):
            self._reseed_after_fork()
        is_numeric = self.num_inputs and type(X) is np.ndarray and not X.dtype.hasobject
        states = None if is_numeric else self.states_of(X)
        if states is not self._states:
            self._set_states(states)
        rows = np.asarray(X) if states is None else states.inputs
        weights = np.asarray(() if w is None else w)
        key = (rows.shape, rows.dtype, rows.tobytes(), weights.dtype, weights.tobytes(), states)
        cached = self._forward_cache
        if (
            cached is not None
            and cached[0].key == key
            and not (rows.dtype.hasobject or weights.dtype.hasobject)
        ):
            return cached[0]
        if states is None and (rows.ndim != 2 or rows.shape[1] != self.num_inputs or not len(rows)):
            hint = (
                " The circuit has no inputs: select them with inputs= "
                f"(its parameters are: {format_parameters(self.weights)}), pass states as X, "
                'or set inputs="amplitudes".'
            )
            raise ValueError(
                f"X must have shape (rows, {self.num_inputs}) with rows >= 1, got {rows.shape}."
                + hint * (not self.num_inputs)
            )
        if weights.size != self.num_weights:
            raise ValueError(f"w must contain {self.num_weights} weights, got {weights.size}.")
        if rows.dtype != float or weights.dtype != float:
            rows, weights = real_array("X", rows), real_array("w", weights)
        values = stack_parameter_values(rows, weights.ravel())
        # One fast check covers both arrays; real_array then names the invalid one.
        if 0 in np.isfinite(values).tobytes():
            real_array("X", rows)
            real_array("w", weights)
        return _Binding(key, values, self._evaluator.parameter_map(values))

    def _set_states(self, states: States | None) -> None:
        """Prepare the evaluator for ``states``, or for numeric inputs if None."""
        if (
            states is not None
            and self._states is not None
            and self._evaluator.accepts_states(states)
        ):
            self._evaluator.load_states(states)
        else:
            parameters, paulis = self.inputs + self.weights, self.observables.paulis
            self._evaluator = ExpectationEvaluator(
                self._logical_circuit, parameters, paulis, self._executor, states=states
            )
            self._gradient_methods.clear()
        self._states = states

    def _reseed_after_fork(self) -> None:
        """Derive an independent seed, since a fork copies its parent's generator state."""
        seed, spawn_key = self._seed, _fork_path[self._fork_depth - 1 : -1]
        if seed is not None:
            seed = int(np.random.SeedSequence(seed, spawn_key=spawn_key).generate_state(1)[0])
        self.reseed(seed)

    def _pop_cached_expectations(self, binding: _Binding) -> Array | None:
        """Clear the cache of `forward`, and return its values if they belong to ``binding``."""
        cached, self._forward_cache = self._forward_cache, None
        return cached[1] if cached is not None and cached[0] is binding else None

    def _get_coefficients(self, b: ArrayLike | None, row_count: int) -> Array:
        parameters = np.asarray(() if b is None else b)
        key = (row_count, parameters.shape, parameters.dtype, parameters.tobytes())
        cached = self._coefficient_cache
        if cached is None or cached[0] != key or parameters.dtype.hasobject:
            validated = self.observables.check(parameters, row_count)
            cached = self._coefficient_cache = key, self.observables.coefficients(validated)
        return cached[1]

    def _get_gradient_method(
        self, input_gradients: bool, weight_gradients: bool
    ) -> tuple[GradientMethod, Mask]:
        key = input_gradients, weight_gradients
        if key not in self._gradient_methods:
            if input_gradients and self._states is not None:
                raise ValueError(
                    "input_gradients=True requires circuit inputs: there is no gradient by rows "
                    "of X that are states or amplitudes."
                )
            column_count = self.num_inputs if self._states is None else 1
            parameter_mask = np.repeat(
                [bool(input_gradients), bool(weight_gradients)], [column_count, self.num_weights]
            )
            method = select_gradient_method(
                self.gradient, self._evaluator, parameter_mask, self.shots, self._rng
            )
            self._gradient_methods[key] = method, parameter_mask
        return self._gradient_methods[key]

    def _pull_back_angles(
        self,
        binding: _Binding,
        angle_gradient: Array,
        parameter_mask: Mask,
        input_gradients: bool,
        weight_gradients: bool,
    ) -> tuple[Array | None, Array | None]:
        gradient = self._evaluator.parameter_map.pull_back(
            binding.values, angle_gradient, parameter_mask
        )
        weight_offset = len(parameter_mask) - self.num_weights
        return (
            np.add.reduce(gradient)[weight_offset:] if weight_gradients else None,
            gradient[:, : self.num_inputs] if input_gradients else None,
        )

    def _compute_moments(self, binding: _Binding, b: ArrayLike | None) -> tuple[Array, Array]:
        row_count, evaluator = len(binding.values), self._evaluator
        coefficients = self._get_coefficients(b, row_count)
        plan = MomentPlan.from_plan(
            evaluator.get_plan(by_basis=True), coefficients.reshape(-1, len(evaluator.paulis))
        )
        expectations = evaluator.measure_groups(plan.groups, binding.angles, self.shots)
        outputs, variances = plan.estimate_outputs(expectations, row_count, self.shots or np.inf)
        if coefficients.ndim == 2:
            return outputs, variances
        indices = np.arange(outputs.shape[1]).reshape(row_count, -1)
        return np.take_along_axis(outputs, indices, 1), np.take_along_axis(variances, indices, 1)


def _get_logical_circuit(circuit: QuantumCircuit, observables: Observables) -> QuantumCircuit:
    """Check the widths, and undo any layout so that the observables act on the first qubits."""
    logical_circuit = normalize_trainable_circuit(circuit, get_observed_width(observables, circuit))
    if observables.num_qubits not in (circuit.num_qubits, get_logical_width(circuit)):
        raise ValueError(
            "observables and circuit must have the same number of qubits, got "
            f"{observables.num_qubits} and {get_logical_width(circuit)}."
        )
    return logical_circuit


def _is_unmatched_name(inputs: ParameterSelection, name: str, circuit: QuantumCircuit) -> bool:
    """Check whether ``inputs`` equals ``name`` and ``circuit`` has no parameter of that name."""
    is_name = isinstance(inputs, str) and inputs == name
    return is_name and isinstance(circuit, QuantumCircuit) and name not in index_parameters(circuit)
