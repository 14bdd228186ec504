"""Measurement of the states that a user passes."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from math import pi
from typing import Any, Literal, overload

import numpy as np
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from qiskit_learnobs.backends.base import PauliPub
from qiskit_learnobs.backends.budget import find_max_shots
from qiskit_learnobs.backends.executor import Executor
from qiskit_learnobs.backends.jobs import Ticket
from qiskit_learnobs.backends.resolution import create_executor
from qiskit_learnobs.circuits.state_preparation import States
from qiskit_learnobs.circuits.state_validation import as_states, states_from_vectors
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.limits import DEFAULT_SHOTS, MAX_SHADOW_ANGLES
from qiskit_learnobs.measurement.measurements import Measurements, as_paulis
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.observables import Observables
from qiskit_learnobs.observables.paulis import Paulis, Z, distinct
from qiskit_learnobs.qnn.evaluator import ExpectationEvaluator, get_observed_width, resolve_shots

type PauliSelection = str | Iterable[str] | Observables | SparsePauliOp

# For each Pauli code, the angles of the RZ and then the RY that rotate it into Z.
_ROTATION_ANGLES = np.array([[0, 0], [0, -pi / 2], [-pi / 2, -pi / 2], [0, 0]])


@overload
def measure(
    states: Any,
    paulis: PauliSelection,
    backend: Any = ...,
    shots: int | None = ...,
    seed: int | None = ...,
    wait: Literal[True] = ...,
    **options: Any,
) -> Measurements: ...


@overload
def measure(
    states: Any, paulis: PauliSelection, *, wait: Literal[False], **options: Any
) -> Ticket: ...


def measure(  # type: ignore[misc]
    states: Any,
    paulis: PauliSelection,
    backend: Any = "statevector",
    shots: int | None = None,
    seed: int | None = None,
    wait: bool = True,
    *,
    max_qpu_seconds: float | None = None,
    tiling: bool = True,
) -> Measurements | Ticket:
    """Measure some states, all in one job, and return the `Measurements`.

    Args:
        states: ``QuantumCircuit``s of any shapes, ``Statevector``s, or rows of amplitudes.
        paulis: Pauli labels or an `Observables`, which are measured in as few bases as we can
            find; or "shadows", for classical shadows, where every shot has a random basis.
        backend: As for `QNN`.
        shots: The exact number of samples of each state in each basis, or in total for shadows.
            None uses the backend's default. Exact values have no bits, and hold only ``paulis``.
        seed: Repeats the bases of shadows, and a simulator's noise.
        wait: If False, the job is sent and a ticket is returned, with ``id``, ``done()`` and
            ``result()``. ``collect(id)`` gives the result in any later process.
        max_qpu_seconds: A cap for this call, in place of IBM's default one.
        tiling: Whether to run copies side by side on a device wider than the states. Shadows are
            never tiled, since the copies would share their bases.
    """
    parsed, seed = _parse_paulis(paulis), None if seed is None else check_count("seed", seed, 0)
    states = list(states) if isinstance(states, Iterator) else states
    if isinstance(paulis, Observables):
        rows = as_states(states, get_observed_width(paulis))
    else:
        rows = as_states(states, None if parsed is None else parsed.num_qubits)
    if rows is None:
        rows = states_from_vectors(states)
    tiling = tiling and parsed is not None
    with closing(
        create_executor(backend, max_qpu_seconds=max_qpu_seconds, tiling=tiling)
    ) as executor:
        executor.reseed(seed)
        shots = resolve_shots(shots, executor, executor.budget.room)
        if parsed is None:
            return _measure_shadows(rows, executor, shots or DEFAULT_SHOTS, seed, wait)
        circuit = QuantumCircuit(parsed.num_qubits)
        evaluator = ExpectationEvaluator(circuit, [], parsed, executor, states=rows)
        # Labels are measured as given, even those that are 0 for real amplitudes.
        return evaluator.measure(
            rows.inputs, shots, wait, include_zeros=not isinstance(paulis, Observables)
        )


def _parse_paulis(paulis: PauliSelection) -> Paulis | None:
    """Return the distinct Paulis, the identity first, or None for shadows."""
    if isinstance(paulis, Observables):
        return paulis.paulis
    if isinstance(paulis, str) and paulis == "shadows":
        return None
    is_name = isinstance(paulis, str) and paulis.islower()
    if is_name or not isinstance(paulis, Iterable | SparsePauliOp):
        raise ValueError(
            "paulis must be labels such as ['ZZ', 'XI'], an Observables or 'shadows', "
            f"got {paulis!r}."
        )
    codes = as_paulis(paulis.paulis if isinstance(paulis, SparsePauliOp) else paulis).codes
    return distinct(np.vstack([0 * codes[:1], codes]))[0]


def _measure_shadows(
    states: States, executor: Executor, shots: int, seed: int | None, wait: bool
) -> Measurements | Ticket:
    """Run one binding for each shot, of rotations from its random basis into Z."""
    width, circuit_count = states.num_qubits, len(states) * shots
    state_angles = max(group.values.shape[1] if group.template else 0 for group in states.groups)
    angle_count = circuit_count * (2 * width + state_angles)
    check_count("States × shots × angles, for shadows,", angle_count, most=MAX_SHADOW_ANGLES)
    circuit, parameters = QuantumCircuit(width), ParameterVector("rotation", 2 * width)
    for qubit in range(width):
        circuit.rz(parameters[2 * qubit], qubit)
        circuit.ry(parameters[2 * qubit + 1], qubit)
    paulis = Paulis(Z * np.eye(width + 1, width, -1, np.uint8))
    evaluator = ExpectationEvaluator(circuit, list(parameters), paulis, executor, states=states)

    def estimate_usage(state_shots: int) -> Usage:
        return evaluator.estimate_usage(len(states) * state_shots, 1)

    # As a run of its own, so that a rerun after a crash draws the same bases.
    identity = f"shadows {states.digest} {shots}" if executor.store else ""
    with executor.open_run(identity, seed) as run:
        max_shots = find_max_shots(estimate_usage, executor.budget.fits, shots)
        advice = f"shots={max_shots} would fit." if max_shots else "Measure fewer states."
        executor.budget.require(estimate_usage(shots), advice)
        bases = np.random.default_rng([run.seed, 1]).integers(
            1, 4, (circuit_count, width), np.uint8
        )
        rows = np.repeat(np.arange(len(states)), shots)
        rotations = _ROTATION_ANGLES[bases].reshape(circuit_count, -1)
        pub = PauliPub(
            evaluator.paulis[1:], np.column_stack([rotations, rows.astype(float)]), rows, bases
        )
        return evaluator.measure_pubs([pub], 1, wait, real=False)
