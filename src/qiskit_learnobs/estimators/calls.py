"""Opening an estimator's backend for one call, naming the call, and seeing it in its search."""

from contextlib import closing
from hashlib import sha256
from json import dumps
from math import ceil
from typing import Any, Literal
from uuid import UUID

import numpy as np
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from sklearn.callback import CallbackContext

from qiskit_learnobs.backends.budget import WORST_BILL
from qiskit_learnobs.backends.executor import Executor
from qiskit_learnobs.backends.profiles import Profile, load_profiles
from qiskit_learnobs.backends.resolution import create_executor
from qiskit_learnobs.circuits.serialization import circuit_to_record
from qiskit_learnobs.circuits.state_preparation import States
from qiskit_learnobs.errors import BudgetError
from qiskit_learnobs.estimators.arguments import Arguments
from qiskit_learnobs.estimators.model import Model
from qiskit_learnobs.estimators.plan import Training
from qiskit_learnobs.estimators.targets import Classes, Quantities
from qiskit_learnobs.observables import Observables

# What shapes a call's first job. A rerun that changes another argument is still the same call.
_SHAPING = (
    *("circuit", "inputs", "num_qubits", "num_layers", "observable", "locality", "scale"),
    *("shots", "predict_shots", "solver", "gradient", "batch_size", "initial_weights", "tiling"),
)
_verdicts: dict[UUID, str | Literal[False]] = {}  # why each search so far was refused, if it was


def open_call(
    arguments: Arguments, *, training: bool, placement: dict[str, Any] | None = None
) -> closing[Executor]:
    """The connection for one call, to use in a ``with`` block. Opening it sends nothing.

    With a model's ``placement`` it goes back to the chip and the qubits that it was fitted on.
    """
    return closing(
        create_executor(
            arguments.backend,
            max_shots=arguments.max_shots if training else None,
            max_qpu_seconds=arguments.max_qpu_seconds,
            tiling=bool(arguments.tiling),
            checkpoint=arguments.checkpoint,
            placement=placement,
        )
    )


def check_search(context: CallbackContext, training: Training) -> None:
    """Refuse all the fits of a scikit-learn search that would run out of QPU seconds halfway.

    The first fit decides for all, as if each cost as much and were scored on a quarter as many
    rows. So no fit is paid for unless the search can end with a result.
    """
    task, plan, fits = training.task, training.plan, 1
    parent = context.parent
    while parent is not None:
        fits *= (parent.max_subtasks or 1) if parent.task_name == "search" else 1
        parent = parent.parent
    caps = task.evaluator.executor.budget.parents
    if fits == 1 or not caps:
        return
    if context.root_uuid not in _verdicts:
        scored = task.table_circuits(len(task.training.inputs) // 4 + 1, plan.shots)
        each = plan.training + task.evaluator.estimate_usage(scored, plan.shots)
        total, tightest = each * fits + plan.training, min(caps, key=lambda cap: cap.left)
        _verdicts[context.root_uuid] = total.qpu_seconds > tightest.left and (
            f"This search fits and scores {fits:,} times, which needs {total}, but "
            f"{tightest.name} leaves {tightest.left:,.1f}. Allow it with `with "
            f"shared_cap({ceil(WORST_BILL * total.qpu_seconds)}):`, search on the simulator, or "
            "measure once and search over an ObservableClassifier or ObservableRegressor."
        )
    if refusal := _verdicts[context.root_uuid]:
        raise BudgetError(refusal)


def identity(executor: Executor, work: list[Any], arguments: Arguments) -> str:
    """The name under which an unfinished call gets its seed and its decisions back."""
    if executor.store is None:
        return ""
    settings = [getattr(arguments, name) for name in _SHAPING]
    return sha256(dumps([work, settings], default=_describe, sort_keys=True).encode()).hexdigest()


def is_exact(backend: Any) -> bool:
    """Whether a backend is known, without opening it, to give the same values every time."""
    profile = load_profiles().get(backend) if isinstance(backend, str) else backend
    return isinstance(profile, Profile) and profile.exact


def _describe(value: Any) -> Any:
    if isinstance(value, QuantumCircuit):
        return circuit_to_record(value)
    if isinstance(value, Parameter | ParameterVector):
        return value.name
    if isinstance(value, Observables):
        return value.to_record()
    if isinstance(value, States):
        return value.digest
    if isinstance(value, Model):
        return [value.circuit, value.family, vars(value.encoding), *value.state[:2]]
    if isinstance(value, Classes | Quantities):
        return None
    if not hasattr(value, "__array__"):
        return list(value)
    array = np.asarray(value, dtype=float)
    return [array.shape, sha256(array.tobytes()).hexdigest()]
