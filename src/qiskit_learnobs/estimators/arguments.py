"""The arguments of `QNNClassifier` and `QNNRegressor`, as one plain value."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qiskit.circuit import QuantumCircuit

from qiskit_learnobs.arrays import Array
from qiskit_learnobs.errors import check_amount, check_choice, check_count
from qiskit_learnobs.files import PathLike
from qiskit_learnobs.limits import MAX_SHOTS
from qiskit_learnobs.observables import Observables
from qiskit_learnobs.qnn.gradients import GRADIENT_METHODS
from qiskit_learnobs.training.convex import check_penalty
from qiskit_learnobs.training.optimizers import OPTIMIZERS

AMPLITUDES = "amplitudes"


@dataclass(eq=False, repr=False)
class Arguments:
    """What `QNNClassifier` and `QNNRegressor` take. Only ``circuit`` may be passed by position.

    Args:
        circuit: "auto", "layered" (the paper's), or a ``QuantumCircuit``, all of whose parameters
            but the ``inputs`` are trained. When rows are states, it is what follows them.
        inputs: The circuit's parameters that take the columns of ``X``: a vector's name, or a list
            of names or parameters. With "amplitudes", each row, padded and normalised, is the
            state that the circuit starts from.
        num_qubits: The circuit's width. None chooses it from the data.
        num_layers: The depth of the "layered" circuit.
        observable: "auto", "z" (fixed), "local", "full", "diagonal", "pairs", "chain", or an
            `Observables`.
        locality: How many qubits a "local", "diagonal" or "chain" observable acts on.
        backend: A profile's name, a ``BackendV2``, a Runtime ``Session`` or ``Batch``, or any
            ``BaseEstimatorV2``. A fitted model predicts on whatever is set now.
        shots: Samples of each circuit. With None they are chosen by need under a cap, and are
            otherwise the backend's own setting.
        predict_shots: The samples that predictions take, in place of ``shots``. The fit allows
            for their noise.
        solver: "observable" (frozen angles, one job), "alternating" (a few jobs), "gradient"
            (the paper's, a job a step), or "auto".
        alpha: The strength of the penalty on the Paulis' coefficients. "auto" chooses it from the
            data in a convex solve, and means none in the gradient solver.
        penalty: "l2", or "l1" for an observable with few terms.
        max_settings: Learn which so many measurement settings predict best, and use only those.
        class_weight: For a classifier: None, "balanced", or a dict from labels to weights.
        gradient: "parameter-shift", "spsa", "adjoint", or "auto", which is parameter-shift
            everywhere but on the exact built-in simulator.
        optimizer: What moves the angles in the gradient solver: "sgd", "rmsprop" or "adam".
        learning_rate: The rate of ``optimizer``.
        observable_optimizer: What moves the observables, or "shared" for the angles' optimiser at
            their rate.
        observable_learning_rate: The rate of ``observable_optimizer``.
        batch_size: Rows a step in the gradient solver.
        max_epochs: Passes over the data in the gradient solver, and jobs in the alternating one.
        early_stopping: Whether to stop when the validation loss no longer falls, and keep the best
            epoch. "auto" does so when ``fit`` is given ``X_val``.
        validation_fraction: The share of rows held out for ``early_stopping=True`` without
            ``X_val``.
        n_iter_no_change: How many epochs early stopping waits for a better loss.
        warm_start: Whether ``fit`` goes on from the fitted model, with its circuit and scaling.
        loss: "cross_entropy" (classifier only), "squared_error", or "auto" for the first of these
            that applies. For the gradient solver it may be a function of ``(outputs, targets)``,
            both shaped (rows, outputs), that returns each row's loss or their mean.
        scale: "auto" scales the features for our own circuits, gives a ``QuantumCircuit`` your
            numbers as they are, and standardises a regressor's targets. "standard" standardises
            the features for a ``QuantumCircuit`` too. None leaves features and targets untouched.
        initial_weights: Angles to start from.
        initial_observable: Observable parameters for the gradient solver to start from.
        max_shots: A cap on the executions of each fit.
        max_qpu_seconds: A cap for each fit or prediction, in place of IBM's default one.
        checkpoint: A folder that keeps each job's result, so that an interrupted run goes on. On
            IBM there is one by default.
        reuse: Whether a fit reads a matching stored job of the last day and sends no new one.
        random_state: Repeats a whole run, simulated shot noise included.
        variance_penalty: Adds this times ``mean Σ_kP c_kP²·(1 - <P>²)`` to the loss: the
            outputs' one-shot variance without the covariances between Paulis.
        tiling: Whether to run copies side by side on a device wider than the circuit.
        adaptive_shots: Whether the classifier's ``predict`` stops measuring a row once its class
            is settled. "auto" does so when the shots are ours to choose and it saves QPU time.
        callback: Called with a `Progress` after each step. Returning True stops the fit.
    """

    circuit: str | QuantumCircuit = "auto"
    _: KW_ONLY
    inputs: Any = "x"
    num_qubits: int | None = None
    num_layers: int = 2
    observable: str | Observables = "auto"
    locality: int | None = None
    backend: Any = "statevector"
    shots: int | None = None
    predict_shots: int | None = None
    solver: str = "auto"
    alpha: float | str = "auto"
    penalty: str = "l2"
    max_settings: int | None = None
    class_weight: Any = None
    gradient: str = "auto"
    optimizer: str = "rmsprop"
    learning_rate: float = 0.01
    observable_optimizer: str = "adam"
    observable_learning_rate: float = 0.1
    batch_size: int = 20
    max_epochs: int = 30
    early_stopping: bool | str = "auto"
    validation_fraction: float = 0.1
    n_iter_no_change: int = 5
    warm_start: bool = False
    loss: str | Callable[[Array, Array], Any] = "auto"
    scale: str | None = "auto"
    initial_weights: ArrayLike | None = None
    initial_observable: ArrayLike | None = None
    max_shots: int | None = None
    max_qpu_seconds: float | None = None
    checkpoint: PathLike | None = None
    reuse: bool = True
    random_state: Any = None
    variance_penalty: float = 0.0
    tiling: bool = True
    adaptive_shots: bool | str = "auto"
    callback: Any = None


def check_arguments(arguments: Arguments, classify: bool) -> None:
    """Refuse bad arguments, even those that this call would not use."""
    values = vars(arguments)
    losses = ("auto", "cross_entropy", "squared_error") if classify else ("auto", "squared_error")
    choices = {
        "gradient": GRADIENT_METHODS,
        "optimizer": OPTIMIZERS,
        "observable_optimizer": (*OPTIMIZERS, "shared"),
    }
    for name, allowed in choices.items():
        check_choice(name, values[name], allowed)
    if not callable(arguments.loss):
        check_choice("loss", arguments.loss, losses)
    for name in ("learning_rate", "observable_learning_rate", "variance_penalty"):
        check_amount(name, values[name])
    for name in ("batch_size", "max_epochs", "n_iter_no_change"):
        check_count(name, values[name])
    for name in ("shots", "predict_shots", "max_settings"):
        if values[name] is not None:
            check_count(name, values[name], most=MAX_SHOTS)
    for name in ("max_shots", "max_qpu_seconds"):
        if values[name] is not None:
            check_amount(name, values[name])
    for name in ("tiling", "reuse", "warm_start"):
        if values[name] not in (True, False):
            raise ValueError(f"{name} must be True or False, got {values[name]!r}.")
    for name in ("adaptive_shots", "early_stopping"):
        if values[name] not in (True, False, "auto"):
            raise ValueError(f'{name} must be True, False or "auto", got {values[name]!r}.')
    check_penalty(arguments.alpha, arguments.penalty)
    fraction = arguments.validation_fraction
    if not (isinstance(fraction, Real) and 0 < float(fraction) < 1):
        raise ValueError(f"validation_fraction must lie between 0 and 1, got {fraction!r}.")
    if not (arguments.callback is None or callable(arguments.callback)):
        raise ValueError(f"callback must be callable or None, got {arguments.callback!r}.")
    if arguments.class_weight is not None and not classify:
        raise ValueError("class_weight is for classifiers. Pass sample_weight to fit instead.")


def first_seed(random_state: Any) -> int | None:
    """The seed that a ``random_state`` stands for. A generator moves on by it."""
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(7), "little")
    return None if random_state is None else check_count("random_state", random_state, 0)
