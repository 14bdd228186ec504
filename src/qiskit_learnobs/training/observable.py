"""Frozen angles: one pass over the data, then a convex fit of the observables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.measurement.measurements import Measurements
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.qnn.evaluator import stack_parameter_values
from qiskit_learnobs.training.convex import HELD_ENTRIES, thin_table
from qiskit_learnobs.training.task import State, Step, Task

_MOST_BITS = 1_024  # shots up to which a row's bits take less room than its table


@dataclass(frozen=True)
class ObservableSolver:
    """One job, which measures any validation and test rows along with the training rows."""

    def num_steps(self, task: Task, shots: int | None) -> int:
        return 1

    def cost(self, task: Task, shots: int | None) -> Usage:
        rows = sum(map(len, _parts(task)))
        return task.evaluator.estimate_usage(task.table_circuits(rows, shots), shots)

    def steps(
        self, task: Task, state: State, shots: int | None, rng: np.random.Generator
    ) -> Iterator[Step]:
        rows, parts = task.training, _parts(task)
        large = len(rows.inputs) * len(task.observables.paulis) > HELD_ENTRIES
        table_of, data = _measure(task, np.concatenate(parts), state.weights, shots, large)
        own, held, *tests = np.split(
            np.arange(sum(map(len, parts))), np.cumsum([len(each) for each in parts[:-1]])
        )
        if large:
            assert isinstance(task.loss, str)
            kept, table, weights = thin_table(
                table_of, rows.targets, task.observables, loss=task.loss, sample_weight=rows.weights
            )
            rows = rows.take(kept)._replace(weights=weights)
        else:
            table = table_of(own)
        data = data[own] if data is not None and len(data) > len(own) else data
        if task.max_settings is None or data is None:
            solution, settings = (
                task.solve(table, rows, task.evaluator.count_samples_per_pauli(shots)),
                None,
            )
        else:
            solution, settings = task.learn_settings(data)
        coefficients = solution.coefficients
        observable = task.observables.from_coefficients(coefficients)
        yield Step(
            State(state.weights, observable, strength=solution.strength, settings=settings),
            table,
            table @ coefficients.T,
            rows,
            validation=None if task.validation is None else table_of(held) @ coefficients.T,
            test=np.mean([table_of(test) @ coefficients.T for test in tests], axis=0)
            if tests
            else None,
            measurements=data,
        )


def _measure(
    task: Task, inputs: Array, weights: Array, shots: int | None, large: bool
) -> tuple[Callable[[Indices], Array], Measurements | None]:
    """A function from some rows to their table, and the measurements if their bits are kept.

    A ``large`` table is never held whole. Exact values then come in blocks, since they cost no QPU
    time, and sampled ones are kept as bits.
    """
    evaluator, paulis = task.evaluator, task.observables.paulis
    readout = evaluator.get_plan_for_shots(shots)

    def angles(rows: Indices | slice) -> Array:
        return evaluator.parameter_map(stack_parameter_values(inputs[rows], weights))

    is_wanted = task.max_settings is not None or evaluator.executor.backend.billed
    if readout.groups and (is_wanted or (large and shots is not None and shots <= _MOST_BITS)):
        data = evaluator.measure(angles(slice(None)), shots)

        def from_data(rows: Indices) -> Array:
            table = np.zeros((len(rows), len(paulis)))
            table[:, 0], table[:, readout.active] = (
                1,
                data[rows].expectations(paulis[readout.active]),
            )
            return table

        return from_data, data
    if large and shots is None:
        return lambda rows: evaluator.compute_expectations(angles(rows), None), None
    return evaluator.compute_expectations(angles(slice(None)), shots).__getitem__, None


def _parts(task: Task) -> list[Array]:
    tests = [] if task.test is None else [task.test] * task.test_repeats
    return [task.training.inputs, task.validation_inputs, *tests]
