"""`QNNClassifier` and `QNNRegressor`: plan, measure and solve behind scikit-learn's interface."""

import sys
from copy import copy, deepcopy
from dataclasses import asdict, fields, replace
from html import escape
from math import isnan, nan
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from qiskit.circuit import QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    MultiOutputMixin,
    RegressorMixin,
    is_classifier,
)
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.utils import Tags
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from qiskit_learnobs.arrays import AnyArray, Array
from qiskit_learnobs.backends.executor import Executor
from qiskit_learnobs.backends.jobs import Pending, Ticket
from qiskit_learnobs.circuits.state_preparation import States
from qiskit_learnobs.circuits.state_validation import as_states, states_from_amplitudes
from qiskit_learnobs.errors import check_count
from qiskit_learnobs.estimators.arguments import AMPLITUDES, Arguments, check_arguments, first_seed
from qiskit_learnobs.estimators.calls import check_search, identity, is_exact, open_call
from qiskit_learnobs.estimators.encoding import Encoding
from qiskit_learnobs.estimators.fitting import Fit, note_many_turns
from qiskit_learnobs.estimators.model import Model
from qiskit_learnobs.estimators.plan import Data, Mode, Plan, plan_training, refusal
from qiskit_learnobs.estimators.prediction import Prediction, Wanted, plan_prediction
from qiskit_learnobs.estimators.storage import Record, Saved, plain_arguments, restored_arguments
from qiskit_learnobs.estimators.targets import Classes, read_targets
from qiskit_learnobs.measurement.measurements import Job, Measurements
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.observables import Observables
from qiskit_learnobs.qnn.evaluator import get_observed_width
from qiskit_learnobs.training.task import Examples

# These say where and at what cost a model runs, which is for whoever loads it to say.
_NOT_STORED = {"backend", "shots", "max_qpu_seconds", "checkpoint", "callback"}


class Progress(NamedTuple):
    """What ``callback`` receives after each step. If it returns True, the fit stops there.

    ``estimator`` holds the model in training, and so can predict, score and save.
    """

    step: int
    epoch: int
    loss: float
    weights: Array
    observable: Array
    usage: Usage
    estimator: Any


class QNNEstimator(Arguments, Saved, CallbackSupportMixin, BaseEstimator):
    """The attributes and methods of `QNNClassifier` and `QNNRegressor`, which take `Arguments`.

    ``X`` is a table of numbers, or a list of ``QuantumCircuit`` or ``Statevector`` objects.

    Attributes:
        observables_: The learned ``SparsePauliOp`` of each output.
        observable_family_, observable_: The same as an `Observables` and its parameters.
        circuit_, weights_, encoding_: The circuit, its angles, and the map to its inputs.
        alpha_: The penalty's strength, given or chosen; None if there was no penalty.
        settings_: The labels of the measurement settings that a prediction needs.
        history_: A dict for each epoch, with the training ``loss`` and ``score``, any
            ``validation_loss`` and ``validation_score``, the outputs' ``min_eigenvalue`` and
            ``max_eigenvalue``, and the usage so far.
        usage_: What the last ``fit`` or ``refit_observables`` spent, and any ``partial_fit`` since.
        jobs_: The `Job` of each device run behind the model.
        measurements_: The `Measurements` of the last pass over the rows. It is always there after
            a fit on IBM, and is None after `load` or where a simulation did not keep them.
        trained_with_: The ``backend``, ``solver`` and ``shots`` that it used.
        model_: All that a prediction needs, as one immutable value.
    """

    model_: Model
    history_: list[dict[str, Any]]
    usage_: Usage
    jobs_: list[Job]
    measurements_: Measurements | None
    trained_with_: dict[str, Any]
    _stream: np.random.Generator

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Any = None,
        y_val: ArrayLike | None = None,
    ) -> Self:
        """Train a new model. A plan over a cap raises `BudgetError` before any job.

        ``X_val`` and ``y_val`` are scored after each epoch, for ``early_stopping``. If a fit is
        cut short, the estimator holds the model of its last finished step.
        """
        self._train("fit", X, y, sample_weight, X_val=X_val, y_val=y_val)
        return self

    def refit_observables(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Keep the angles and the scaling, and fit the observables to the backend, in one job."""
        self._train("refit", X, y, sample_weight)
        return self

    def fit_and_predict(
        self,
        X: Any,
        y: ArrayLike,
        X_test: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        refit: bool = False,
        wait: bool = True,
    ) -> Prediction | None:
        """`fit`, or with ``refit`` `refit_observables`, and then `evaluate`, under one cap.

        The test rows share the last training job where the solver allows it, which saves a job's
        fixed cost and a wait in the queue. They have no say in the model.
        The prediction's ``usage`` is their share of the cost, and ``usage_`` the rest. Without
        test rows it returns None.

        With ``wait=False``, the first job that is not in yet is sent and `Pending` is raised.
        """
        mode: Mode = "refit" if refit else "fit"
        return self._train(mode, X, y, sample_weight, X_test=X_test, wait=wait)

    def submit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_test: Any = None,
        refit: bool = False,
    ) -> Ticket | None:
        """Send the next job of a fit, and return its ticket without waiting.

        The same `fit`, `refit_observables` or `fit_and_predict` collects it later, from any
        process. If no job was left to wait for, the estimator is now fitted, and it returns None.
        """
        try:
            self.fit_and_predict(X, y, X_test, sample_weight, refit=refit, wait=False)
        except Pending as pending:
            return pending.ticket
        return None

    def evaluate(self, X: Any, return_std: bool = False) -> Prediction:
        """The predictions, probabilities, any error bars and the cost, from one measurement."""
        outputs, errors, usage = self._measure(X, "errors" if return_std else "values")
        return Prediction.of(self.model_, outputs, usage, errors if return_std else None)

    def plan(
        self,
        X: Any,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        refit: bool = False,
        X_val: Any = None,
        y_val: ArrayLike | None = None,
        X_test: Any = None,
        predict_rows: int = 0,
        predict_with: dict[str, Any] | None = None,
    ) -> Plan:
        """The `Plan` of ``fit(X, y)`` or, without ``y``, of ``predict(X)``. It sends nothing.

        Args:
            refit: Plans `refit_observables` in place of `fit`.
            X_test: Plans `fit_and_predict`.
            predict_rows: Adds a later prediction of so many rows, at the most shots that a
                model usually needs.
            predict_with: Arguments that will have changed by then, such as ``backend``.
        """
        if y is None:
            check_is_fitted(self, msg="Fit this %(name)s first, or pass y for the cost of a fit.")
            (rows,), states = self._rows([X])
            model = self.model_.on(states)
            return _prediction_plan(self._arguments(), model, len(rows), states, None)
        check_count("predict_rows", predict_rows, 0)
        mode: Mode = "refit" if refit else "fit"
        draft, arguments, start = self._draft(mode)
        data = draft._data(mode, X, y, sample_weight, X_val=X_val, y_val=y_val, X_test=X_test)
        seed = first_seed(deepcopy(self.random_state)) or 0
        with open_call(arguments, training=True, placement=_placement(start, mode)) as executor:
            plan = plan_training(arguments, data, mode, start, executor, seed).plan
        if not predict_rows:
            return plan
        later = replace(arguments, **(predict_with or {}))
        check_arguments(later, is_classifier(self))
        return _prediction_plan(later, plan.model, predict_rows, data.states, plan)

    def estimate_cost(
        self, X: Any, y: ArrayLike | None = None, *, refit: bool = False, predict_rows: int = 0
    ) -> Usage:
        """What ``fit(X, y)`` would spend or, without ``y``, ``predict(X)``: the cost of `plan`."""
        return self.plan(X, y, refit=refit, predict_rows=predict_rows).cost

    def output_variance(self, X: Any) -> Array:
        """The one-shot variance of the decision function or prediction, as it is measured.

        The error with ``shots`` is ``sqrt(variance / shots)``. It is exact on an exact backend.
        """
        variances = self._measure(X, "variances")[1]
        return self.model_.coding.shaped(variances)

    def to_pub(self, X: ArrayLike) -> tuple[QuantumCircuit, list[SparsePauliOp], Array]:
        """(circuit, `observables_`, bindings): any Estimator's ``evs`` are (rows, outputs)."""
        return self._model().to_pub(self._rows([X])[0][0])

    def set_params(self, **params: Any) -> Self:
        """Change arguments. A ``random_state`` also restarts a fitted model's simulated noise."""
        super().set_params(**params)
        if "random_state" in params and self.__sklearn_is_fitted__():
            self._stream = np.random.default_rng(first_seed(deepcopy(self.random_state)))
        return self

    @property
    def circuit_(self) -> QuantumCircuit:
        return self._model().circuit

    @property
    def weights_(self) -> Array:
        return self._model().state.weights

    @property
    def encoding_(self) -> Encoding:
        return self._model().encoding

    @property
    def observable_family_(self) -> Observables:
        return self._model().family

    @property
    def observable_(self) -> Array:
        return self._model().state.observable

    @property
    def observables_(self) -> list[SparsePauliOp]:
        return self._model().operators()

    @property
    def alpha_(self) -> float | None:
        return self._model().state.strength

    @property
    def settings_(self) -> list[str]:
        return self._model().settings.labels()

    # Training

    @with_callbacks
    def _train(
        self, mode: Mode, X: Any, y: Any, sample_weight: Any, wait: bool = True, **more: Any
    ) -> Prediction | None:
        """Train, and hold the model of the last finished step, come what may."""
        draft, arguments, start = self._draft(mode)
        data = draft._data(mode, X, y, sample_weight, **more)
        seed = first_seed(self.random_state) if start is None else self._next_seed()
        reuse = bool(self.reuse) and mode == "fit"
        with open_call(arguments, training=True, placement=_placement(start, mode)) as executor:
            name = identity(executor, [mode, data, start], arguments)
            with executor.open_run(
                name, seed, reuse=reuse, wait=wait, kind="refit" * (mode == "refit")
            ) as run:
                training = plan_training(arguments, data, mode, start, executor, run.seed)
                if start is None:
                    draft._stream = np.random.default_rng([run.seed, 2])
                    if isinstance(self.circuit, QuantumCircuit) and not data.states:
                        note_many_turns(training)
                fit = Fit(training, getattr(draft, "history_", []))
                try:
                    self._follow(fit, draft, mode, data.training.inputs, y)
                finally:
                    # A fit that was only sent on its way has no model yet.
                    if fit.step is not None and not isinstance(sys.exception(), Pending):
                        self._hold(fit, draft, mode)
        # A session's last seconds are billed as it closes.
        self._hold_bills(executor, draft, mode)
        return None if data.test is None else self._predict_test(fit, data, wait)

    def _predict_test(self, fit: Fit, data: Data, wait: bool) -> Prediction:
        """From the fit's last pass if that measured the test rows, and else from a further job."""
        assert fit.step is not None and data.test is not None
        model, plan, spent = self.model_, fit.training.plan, self.usage_.qpu_seconds
        if fit.step.test is None:
            outputs, _, usage = self._measure_rows(data.test, data.states, "labels", spent, wait)
            return Prediction.of(model, outputs, usage)
        share = Usage()
        if self.usage_.jobs:
            part = plan.prediction.qpu_seconds / max(plan.cost.qpu_seconds, 1)
            share = replace(plan.prediction, qpu_seconds=float(round(part * spent)))
        self.usage_ -= share
        outputs = model.coding.reported((fit.step.test * model.scale + model.offset).T).T
        return Prediction.of(model, outputs, share)

    def _follow(self, fit: Fit, draft: Self, mode: Mode, X: Any, y: Any) -> None:
        """Run the steps, and show each to ``callback`` and to scikit-learn's callbacks."""
        root = self._init_callback_context(max_subtasks=fit.total)
        check_search(root, fit.training)
        root.call_on_fit_task_begin(estimator=self, X=X, y=y)
        watched = hasattr(self, "_skl_callbacks")
        task, epoch = fit.training.task, len(fit.history) + 1

        def attributes() -> dict[str, Any]:
            self._hold(fit, draft, mode)
            return self._fitted()

        for number, step in enumerate(fit.steps(), 1):
            stop = False
            if watched:
                context = root.subcontext(task_name="step")
                context.call_on_fit_task_begin(estimator=self, X=X, y=y)
                stop = context.call_on_fit_task_end(
                    estimator=self, X=X, y=y, reconstruction_attributes=attributes
                )
            if self.callback is not None:
                self._hold(fit, draft, mode)
                loss = task.loss_of(step.outputs, step.seen.targets, None)[0]
                parameters = step.state.weights.copy(), step.state.observable.copy()
                usage = task.evaluator.executor.budget.usage
                answer = self.callback(Progress(number, epoch, loss, *parameters, usage, self))
                stop = stop or (isinstance(answer, bool | np.bool_) and bool(answer))
            epoch += step.ends_epoch
            if stop:
                break
        fit.close_epoch()
        root.call_on_fit_task_end(estimator=self, X=X, y=y, reconstruction_attributes=attributes)

    def _hold(self, fit: Fit, draft: Self, mode: Mode) -> None:
        """Become the model of the fit's latest step."""
        assert fit.step is not None
        plan = fit.training.plan
        self._forget()
        self.__dict__.update(draft._fitted(), _stream=draft._stream)
        self.model_, self.history_ = fit.model(), fit.history
        device = (self.model_.placement or {}).get("device") if plan.billed else None
        self.trained_with_ = {
            "backend": device or plan.device,
            "solver": plan.solver,
            "shots": plan.shots,
        }
        self.measurements_ = fit.measurements()
        self._hold_bills(fit.training.task.evaluator.executor, draft, mode)

    def _hold_bills(self, executor: Executor, draft: Self, mode: Mode) -> None:
        before = getattr(draft, "usage_", Usage()) if mode == "partial_fit" else Usage()
        self.usage_ = before + executor.budget.usage
        self.jobs_ = [*getattr(draft, "jobs_", []), *executor.jobs]

    def _draft(self, mode: Mode) -> tuple[Self, Arguments, Model | None]:
        """A copy on which bad input does no harm, the arguments, and the model to go on from."""
        arguments, draft = self._arguments(), copy(self)
        if mode == "refit":
            check_is_fitted(self)
        if mode == "fit" and not self.warm_start:
            draft._forget()
        start = getattr(draft, "model_", None)
        if start is not None and isinstance(self.solver, str) and self.solver == "auto":
            arguments.solver = "gradient" if callable(self.loss) else self.trained_with_["solver"]
        return draft, arguments, start

    def _data(
        self,
        mode: Mode,
        X: Any,
        y: Any,
        sample_weight: Any,
        *,
        classes: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        X_test: Any = None,
    ) -> Data:
        """Check a call's data. Without a model, this also takes note of the features."""
        model = getattr(self, "model_", None)
        parts = [X, *(each for each in (X_val, X_test) if each is not None)]
        (rows, *others), states = self._rows(parts, reset=model is None)
        read = read_targets(
            y,
            sample_weight,
            classify=is_classifier(self),
            class_weight=self.class_weight,
            known=None if model is None else model.coding,
            classes=classes,
        )
        check_consistent_length(rows, y)
        coding, outputs = read.coding, read.targets.shape[1]
        if model is not None and outputs != model.family.num_outputs:
            raise ValueError(
                f"y has {outputs} targets, but the model has {model.family.num_outputs}."
            )
        if mode == "refit" and isinstance(coding, Classes) and not read.targets.any(axis=0).all():
            absent = coding.labels[~read.targets.any(axis=0)].tolist()
            raise ValueError(f"y has no row of {absent}, so a refit would forget those classes.")
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val go together, but only one of them was passed.")
        validation = None
        if X_val is not None:
            check_consistent_length(others[0], y_val)
            held = read_targets(y_val, classify=is_classifier(self), known=coding).targets
            if held.shape[1] != outputs:
                raise ValueError(f"y_val has {held.shape[1]} targets, but y has {outputs}.")
            validation = Examples(others[0], held)
        return Data(
            coding,
            Examples(rows[read.rows], read.targets, read.weights),
            read.class_weights,
            validation,
            None if X_test is None else others[-1],
            states,
            getattr(self, "n_features_in_", 0) if states else 0,
        )

    # Predicting

    def _measure(self, X: Any, wanted: Wanted) -> tuple[Array, Array, Usage]:
        check_is_fitted(self)
        (rows,), states = self._rows([X])
        return self._measure_rows(rows, states, wanted)

    def _measure_rows(
        self,
        rows: Array,
        states: States | None,
        wanted: Wanted,
        spent: float = 0.0,
        wait: bool = True,
    ) -> tuple[Array, Array, Usage]:
        """The reported outputs, their errors or variances if ``wanted``, and the cost."""
        arguments, model = self._arguments(), self.model_.on(states)
        with open_call(arguments, training=False, placement=model.placement) as executor:
            name = identity(executor, [wanted, model, rows, states], arguments)
            with executor.open_run(name, self._next_seed(), wait=wait):
                work = plan_prediction(
                    arguments, model, len(rows), wanted, executor, states, spent=spent
                )
                outputs, spread = work.run(model.values(rows))
        return outputs, spread, executor.budget.usage

    def _rows(self, parts: list[Any], reset: bool = False) -> tuple[list[Array], States | None]:
        """Each part's checked rows. States come joined, and a row is then its number among them."""
        model = None if reset else self.model_
        observed = None
        if isinstance(self.observable, Observables):
            observed = get_observed_width(self.observable)
        try:
            found = [as_states(part, observed) for part in parts]
        except ValueError as error:
            if getattr(parts[0], "dtype", None) not in (np.complex64, np.complex128):
                raise
            raise ValueError(f"Complex data not supported, except as states. {error}") from None
        of_states = found[0] is not None if model is None else model.reads == "states"
        if any((each is not None) != of_states for each in found):
            kinds = ("quantum states", "numbers") if of_states else ("numbers", "quantum states")
            raise ValueError("This model takes rows of {}, but it was given {}.".format(*kinds))
        if of_states:
            sizes = [len(each or ()) for each in found]
            joined = [row for part in parts for row in part] if parts[1:] else found[0]
            states = as_states(joined, observed)
        else:
            tables = [
                validate_data(self, part, reset=reset and not place, dtype=np.float64)
                for place, part in enumerate(parts)
            ]
            if model is None and not (isinstance(self.inputs, str) and self.inputs == AMPLITUDES):
                return tables, None
            if model is not None and model.reads == "numbers":
                return tables, None
            source = self if model is None else model.family
            source = self.circuit if isinstance(self.circuit, QuantumCircuit) else source
            sizes = [len(table) for table in tables]
            states = states_from_amplitudes(np.vstack(tables), source.num_qubits)
        assert states is not None
        return np.split(states.inputs, np.cumsum(sizes[:-1], dtype=int)), states

    def _next_seed(self) -> int | None:
        """A seed that differs from call to call, in a sequence that ``random_state`` repeats."""
        return None if self.random_state is None else int(self._stream.integers(2**63))

    # What scikit-learn, notebooks and model files ask for

    def _arguments(self) -> Arguments:
        arguments = Arguments(**{each.name: getattr(self, each.name) for each in fields(Arguments)})
        check_arguments(arguments, is_classifier(self))
        return arguments

    def _model(self) -> Model:
        check_is_fitted(self)
        return self.model_

    def _fitted(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name.endswith("_")}

    def _forget(self) -> None:
        for name in self._fitted():
            delattr(self, name)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        sampling = self.shots, self.predict_shots, self.max_shots, self.max_qpu_seconds
        tags.non_deterministic = sampling != (None,) * 4 or not is_exact(self.backend)
        return tags

    def __sklearn_clone__(self) -> Self:
        # A copied Session outlives the original and a copied counter counts nothing: share them.
        live = {"backend": self.backend, "callback": self.callback}
        shell = copy(self)
        shell.__dict__.update(dict.fromkeys(live))
        twin = BaseEstimator.__sklearn_clone__(shell)
        twin.__dict__.update(live)
        return twin

    def _repr_html_inner(self) -> str:
        summary = self._summary() if self.__sklearn_is_fitted__() else {}
        rows = "".join(
            f'<tr><th>{name}</th><td style="text-align:left">{escape(fact)}</td></tr>'
            for name, fact in summary.items()
        )
        return super()._repr_html_inner() + (rows and f"<table>{rows}</table>")

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        bundle = super()._repr_mimebundle_(**options)
        return bundle | {"text/html": self._repr_html_inner()} if "text/html" in bundle else bundle

    def _summary(self) -> dict[str, str]:
        used, family = self.trained_with_, self.observable_family_
        shots = "exact" if used["shots"] is None else f"{used['shots']:,} shots a circuit"
        facts = {
            "circuit": f"{self.circuit_.num_qubits} qubits, {len(self.weights_)} angles",
            "observables": f"{family!r}, {len(family.paulis):,} Paulis",
            "trained": f"{used['solver']} solver on {used['backend']}, {shots}",
            "usage": str(self.usage_),
        }
        for last in self.history_[-1:]:
            facts["training score"] = f"{last['score']:.3f}"
            facts["eigenvalues"] = f"{last['min_eigenvalue']:.3g} to {last['max_eigenvalue']:.3g}"
        return facts

    def _to_record(self) -> dict[str, Any]:
        model = self._model()
        arguments = {
            each.name: getattr(self, each.name)
            for each in fields(Arguments)
            if each.name not in _NOT_STORED
        }
        if callable(self.loss):
            del arguments["loss"]
        if not isinstance(self.inputs, str | None):
            arguments["inputs"] = list(model.input_names)
        return model.to_record() | {
            "arguments": plain_arguments(arguments),
            "trained_with": self.trained_with_,
            "usage": asdict(self.usage_),
            "jobs": [job.model_dump(mode="json") for job in self.jobs_],
            "history": [
                {name: None if isnan(value) else value for name, value in epoch.items()}
                for epoch in self.history_
            ],
            "feature_names": getattr(self, "feature_names_in_", None),
        }

    @classmethod
    def _from_record(cls, record: dict[str, Any]) -> Self:
        stored, model = _EstimatorRecord.model_validate(record), Model.from_record(record)
        arguments = restored_arguments(
            {name: value for name, value in stored.arguments.items() if name not in _NOT_STORED}
        )
        own_circuit = isinstance(arguments.get("circuit"), QuantumCircuit)
        if stored.version == 1 and own_circuit and arguments.get("scale") == "auto":
            arguments["scale"] = "standard"  # which is what "auto" did then
        self = cls(**arguments)
        if is_classifier(self) != isinstance(model.coding, Classes):
            raise ValueError("its kind does not match its outputs.")
        self.model_, self.trained_with_, self.usage_ = model, stored.trained_with, stored.usage
        self.jobs_, self.measurements_ = stored.jobs, None
        self.history_ = [
            {name: nan if value is None else value for name, value in epoch.items()}
            for epoch in stored.history
        ]
        self._stream = np.random.default_rng(self.random_state)
        if len(model.encoding.center):
            self.n_features_in_ = len(model.encoding.center)
        if stored.feature_names is not None:
            self.feature_names_in_ = np.array(stored.feature_names, dtype=object)
        return self


class QNNClassifier(ClassifierMixin, QNNEstimator):
    """A classifier that learns one observable for each class.

    Its arguments are in `Arguments`, and its other attributes and methods in `QNNEstimator`. ``y``
    holds a label a row, or a column of 0 and 1 for each class (one-hot or multi-label).

    Attributes:
        classes_: The labels, sorted. Output k is the logit of ``classes_[k]``.
    """

    _kind = "classifier"

    def partial_fit(
        self,
        X: Any,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """One epoch of the gradient solver. The first call fixes ``classes`` and the scaling."""
        if classes is None and not self.__sklearn_is_fitted__():
            raise ValueError("classes must be passed on the first call to partial_fit.")
        self._train("partial_fit", X, y, sample_weight, classes=classes)
        return self

    def predict(self, X: Any, return_usage: bool = False) -> Any:
        """The label of each row, and with ``return_usage`` also the `Usage` of this call."""
        outputs, _, usage = self._measure(X, "labels")
        labels = self._classes().predictions(outputs)
        return (labels, usage) if return_usage else labels

    def predict_proba(self, X: Any) -> Array:
        """The probabilities (rows, classes): a softmax, or a sigmoid each if multi-label."""
        outputs = self._measure(X, "values")[0]
        return self._classes().probabilities(outputs)

    def decision_function(self, X: Any, return_std: bool = False) -> Any:
        """The outputs (rows, classes); for two classes, the second less the first, (rows,).

        With ``return_std``, also their standard errors from shot noise.
        """
        outputs, errors, _ = self._measure(X, "errors" if return_std else "values")
        shaped = self._classes().shaped
        return (shaped(outputs), shaped(errors)) if return_std else shaped(outputs)

    @property
    def classes_(self) -> AnyArray:
        return self._classes().labels

    def _classes(self) -> Classes:
        coding = self._model().coding
        assert isinstance(coding, Classes)
        return coding

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class QNNRegressor(MultiOutputMixin, RegressorMixin, QNNEstimator):
    """A regressor that learns one observable for each target.

    Its arguments are in `Arguments`, and its other attributes and methods in `QNNEstimator`. A
    prediction is the expectation of `observables_`, which are in the targets' own units.

    Attributes:
        target_ndim_: 1 or 2, as ``y`` was in the fit, and as predictions are.
    """

    _kind = "regressor"

    def partial_fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """One epoch of the gradient solver. The first call fixes the scaling."""
        self._train("partial_fit", X, y, sample_weight)
        return self

    def predict(self, X: Any, return_std: bool = False, return_usage: bool = False) -> Any:
        """The predictions; then, if asked, their shot-noise standard errors and the `Usage`."""
        outputs, errors, usage = self._measure(X, "errors" if return_std else "values")
        shaped = self.model_.coding.shaped
        extras = [shaped(errors)] * return_std + [usage] * return_usage
        return (shaped(outputs), *extras) if extras else shaped(outputs)

    @property
    def target_ndim_(self) -> int:
        return self._model().coding.to_record()["target_ndim"]


class _EstimatorRecord(Record):
    version: int
    arguments: dict[str, Any]
    trained_with: dict[str, Any]
    usage: Usage
    jobs: list[Job] = []  # noqa: RUF012 (pydantic copies it)
    history: list[dict[str, int | float | None]]
    feature_names: list[str] | None


def _placement(start: Model | None, mode: Mode) -> dict[str, Any] | None:
    """Further training stays on a model's qubits, and a refit is the way off them."""
    return None if start is None or mode == "refit" else start.placement


def _prediction_plan(
    arguments: Arguments, model: Model, rows: int, states: States | None, after: Plan | None
) -> Plan:
    """The plan of ``predict`` on so many rows, alone or ``after`` that of the model's training."""
    wanted: Wanted = "labels" if isinstance(model.coding, Classes) else "values"
    with open_call(arguments, training=False, placement=model.placement) as executor:
        work = plan_prediction(
            arguments, model, rows, wanted, executor, states, trained=after is None
        )
        cost, device = work.cost(work.shots), executor.backend
        refused = refusal(executor.budget, cost, work.advice)
    if after is None:
        return Plan(
            model, None, None, work.shots, device.name, device.billed, Usage(), cost, refused
        )
    return replace(
        after,
        predict_shots=work.shots,
        prediction=after.prediction + cost,
        refusal=after.refusal or refused,
    )
