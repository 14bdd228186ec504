"""Estimators that fit an observable to `Measurements`. They have no backend, and send nothing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations, product
from math import comb
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from qiskit.quantum_info import SparsePauliOp
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from qiskit_learnobs.arrays import AnyArray, Array, Codes, Indices
from qiskit_learnobs.errors import check_amount, check_choice, check_count
from qiskit_learnobs.estimators.design import NAMES, chains_for, named_family
from qiskit_learnobs.estimators.encoding import Encoding
from qiskit_learnobs.estimators.storage import (
    Document,
    Record,
    Saved,
    plain_arguments,
    restored_arguments,
)
from qiskit_learnobs.estimators.targets import (
    Classes,
    Coding,
    coding_from_record,
    read_targets,
)
from qiskit_learnobs.limits import MAX_PAULIS
from qiskit_learnobs.measurement.early_stopping import (
    compute_stopping_points,
    measure_until_decided,
)
from qiskit_learnobs.measurement.grouping import group_by_basis, select_bases
from qiskit_learnobs.measurement.measurements import Job, Measurements, as_paulis
from qiskit_learnobs.measurement.statistics import (
    compute_output_variances,
    compute_unbiased_expectations,
)
from qiskit_learnobs.observables import Observables, Paulis
from qiskit_learnobs.observables.forms import to_operators
from qiskit_learnobs.observables.paulis import X, Y, Z, distinct
from qiskit_learnobs.training.convex import check_penalty
from qiskit_learnobs.training.convex_rows import blocks
from qiskit_learnobs.training.settings import Learned, solve_measurements

AUTO_PAULIS = 2_000  # "auto" looks beyond three neighbours only while it has at most so many
# Rows × Paulis² × outputs, up to which it tries a larger family: always, and if the last gained.
CHEAP_WORK, MOST_WORK = 3e8, 5e10
LEAST_GAIN = 0.02  # of the loss, for which a larger family is preferred


@dataclass(frozen=True, eq=False)
class _Fitted:
    """Output k is ``coefficients[k] · <family.paulis>``, in the units of the targets.

    Attributes:
        deviations: Each Pauli's standard deviation over the training rows.
        settings: Those that were learned or recorded, or None if any will do.
        resizable: Whether it is a chain that takes measurements of any width.
    """

    family: Observables
    coefficients: Array
    coding: Coding
    strength: float
    deviations: Array
    settings: Paulis | None
    jobs: tuple[Job, ...]
    resizable: bool

    def terms(self, num_qubits: int) -> tuple[Paulis, Array]:
        """The Paulis that a prediction needs, the identity first, and the reported coefficients."""
        family, c = self.family, self.coefficients
        if num_qubits != family.num_qubits:
            if not self.resizable:
                raise ValueError(
                    f"The model was fitted on {family.num_qubits} qubits, and cannot take "
                    f'{num_qubits}. Only observable="chain" carries over to another width.'
                )
            family = family.resized(num_qubits)
            assert self.family.sharing is not None
            c = family.coefficients(c @ (self.family.sharing != 0))
        c = self.coding.reported(c)
        used = c.any(axis=0) | (family.paulis.weights == 0)
        return family.paulis[used], c[:, used]


class _Stored(Record):
    arguments: dict[str, Any]
    family: dict[str, Any]
    coefficients: list[list[float]]
    alpha: float
    deviations: list[float]
    settings: list[str] | None
    jobs: tuple[Job, ...]
    resizable: bool


class _ObservableEstimator(Saved, BaseEstimator):
    observable: Any
    locality: int | None
    alpha: float | str
    penalty: str
    max_settings: int | None
    predict_shots: int | None

    def fit(self, X: Measurements, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit an observable for each output to the measurements ``X``."""
        strength, data = check_penalty(self.alpha, self.penalty), _measurements(X)
        classify = isinstance(self, ClassifierMixin)
        if y is not None and np.shape(y)[:1] != data.shape:
            raise ValueError(f"X has {len(data):,} rows, but y is shaped {np.shape(y)}.")
        coding, targets, weights, class_weights, rows = read_targets(
            y, sample_weight, classify=classify, class_weight=getattr(self, "class_weight", None)
        )
        data, outputs = data[rows], targets.shape[1]
        offset, scale = np.zeros(outputs), np.ones(outputs)
        if not classify:
            standard = Encoding.standard(targets, sample_weight=weights)
            offset, scale = standard.center, standard.scale

        solve = partial(
            solve_measurements,
            data,
            (targets - offset) / scale,
            loss=coding.loss,
            max_settings=self.max_settings,
            predict_shots=self.predict_shots,
            strength=strength,
            penalty=self.penalty,
            sample_weight=weights,
            class_weight=class_weights,
        )
        family, (solution, settings) = self._best_family(data, outputs, solve)
        c = solution.coefficients * scale[:, None]
        c[:, 0] += offset
        used = np.asarray(c.any(axis=0))
        if settings is None and data.settings is not None:
            needed = family.paulis[used & (family.paulis.weights > 0)]
            kept = [len(members) > 0 for members in group_by_basis(data.paulis, needed)]
            settings = distinct(data.paulis.codes[kept])[0] if any(kept) else None
        deviations = np.zeros(len(used))
        some = data[:: 1 + len(data) * int(used.sum()) // 2**22]
        deviations[used] = compute_unbiased_expectations(some, family.paulis[used]).std(axis=0)
        resizable = family.kind == "chain" and not self._named("auto")
        self._fitted = _Fitted(
            family, c, coding, solution.strength, deviations, settings, data.jobs, resizable
        )
        return self

    @property
    def observables_(self) -> list[SparsePauliOp]:
        """The learned operator of each class or target, without the terms that are 0."""
        fitted = self._model()
        held = (fitted.coefficients != 0) | (fitted.family.paulis.weights == 0)
        return to_operators(fitted.family.paulis, fitted.coefficients, held)

    @property
    def observable_family_(self) -> Observables:
        """The Paulis that the fit could use."""
        return self._model().family

    @property
    def settings_(self) -> list[str]:
        """The labels of the settings that a prediction needs."""
        return self.settings_for(self._model().family.num_qubits)

    def settings_for(self, num_qubits: int) -> list[str]:
        """The labels of the settings that a chain needs to predict on so many qubits."""
        fitted = self._model()
        paulis, settings = fitted.terms(check_count("num_qubits", num_qubits))[0], fitted.settings
        if settings is not None and num_qubits != settings.num_qubits:
            settings = Paulis(settings.codes[:, np.arange(num_qubits) % fitted.family.period])
            if not set(range(1, len(paulis))) <= set(
                np.concatenate(group_by_basis(settings, paulis))
            ):
                settings = None
        return (select_bases(paulis[1:]) if settings is None else settings).labels()

    @property
    def alpha_(self) -> float:
        """The strength of the penalty."""
        return self._model().strength

    @property
    def jobs_(self) -> tuple[Job, ...]:
        """The jobs that measured the training rows."""
        return self._model().jobs

    def top_paulis(self, n: int = 10) -> dict[str, float]:
        """The labels of the ``n`` Paulis that matter most, in order, with their importance.

        A Pauli's importance is how far its term moves the outputs: its standard deviation over the
        training rows, times the length of its coefficients.
        """
        fitted = self._model()
        lengths = np.linalg.norm(fitted.coding.reported(fitted.coefficients), axis=0)
        sizes = lengths * fitted.deviations
        order = np.argsort(-sizes, stable=True)[: check_count("n", n)]
        order = order[sizes[order] > 0]
        return dict(zip(fitted.family.paulis[order].labels(), sizes[order].tolist(), strict=True))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.target_tags.multi_output = True
        return tags

    def _model(self) -> _Fitted:
        check_is_fitted(self)
        return self._fitted

    def _named(self, name: str) -> bool:
        return isinstance(self.observable, str) and self.observable == name

    def _best_family(
        self, data: Measurements, outputs: int, solve: Callable[[Observables], Learned]
    ) -> tuple[Observables, Learned]:
        """A later family must gain, and a costly one is tried only if the last one did."""
        first, *others = self._families(data, outputs)
        best, gained, last = (first, solve(first)), True, first
        cheap = CHEAP_WORK / (10 if self.max_settings else 1)  # which fits each family many times
        for family in others:
            work = len(data) * family.shape[1] ** 2 * outputs
            optional = self.locality is None and last.kind != "chain"
            if optional and work > (MOST_WORK if gained else cheap):
                break
            learned, last = solve(family), family
            gained = learned.solution.score < (1 - LEAST_GAIN) * best[1].solution.score
            best = (family, learned) if gained else best
        return best

    def _families(self, data: Measurements, outputs: int) -> list[Observables]:
        """The families to choose among, which are several only for "auto"."""
        family, width = self.observable, data.num_qubits
        if self.locality is not None:
            check_count("locality", self.locality)
        if self._named("auto"):
            chains = []
            if width >= 6 and (data.bases is not None or len(data.paulis) >= 9):
                chains = [c for c in self._chains(width, outputs) if data.known(c.paulis).all()]
            return [*chains, *_light_families(data, outputs, self.locality)]
        if isinstance(family, str):
            name = check_choice("observable", family, NAMES)
            family = named_family(name, width, outputs, self.locality)
        elif not isinstance(family, Observables):
            if not np.iterable(family) or isinstance(family, SparsePauliOp):
                raise ValueError(
                    f"observable must be a name, Pauli labels or an Observables, got {family!r}."
                )
            family = _family_of(as_paulis(family).codes, outputs)
        if family.is_fixed:
            raise ValueError(f"{family!r} is fixed, so there is nothing to fit.")
        if (family.num_qubits, family.num_outputs) != (width, outputs):
            raise ValueError(
                f"observable has {family.num_qubits} qubits and {family.num_outputs} outputs, but "
                f"X has {width} qubits, and y needs {outputs} outputs, one a class or target."
            )
        if self._named("chain") and data.measured(family.paulis[1:]).any():
            return self._chains(width, outputs)
        data.require(family.paulis)
        return [family]

    def _chains(self, width: int, outputs: int) -> list[Observables]:
        locality = min(self.locality or 3, 3) if self._named("auto") else self.locality
        return chains_for(named_family("chain", width, outputs, locality), self.max_settings)

    def _outputs(self, X: Measurements, errors: bool = False, between: bool = False) -> list[Array]:
        """The reported outputs (rows, outputs), and with ``errors`` their variances."""
        fitted, data = self._model(), _measurements(X)
        paulis, c = fitted.terms(data.num_qubits)
        data.require(paulis)
        parts = [data[rows] for rows in blocks(len(data), len(paulis))]
        found = [np.vstack([compute_unbiased_expectations(part, paulis) @ c.T for part in parts])]
        if errors:
            found.append(
                np.vstack([compute_output_variances(part, paulis, c, between) for part in parts])
            )
        return found

    def _shaped(self, X: Measurements, return_std: bool) -> Any:
        values, *variances = map(self._model().coding.shaped, self._outputs(X, return_std))
        return (values, np.sqrt(variances[0])) if return_std else values

    def _to_record(self) -> Document:
        fitted, arguments = self._model(), self.get_params()
        if not isinstance(self.observable, str | Observables):
            arguments["observable"] = as_paulis(self.observable).labels()
        return {
            "arguments": plain_arguments(arguments),
            "family": fitted.family.to_record(),
            "coefficients": fitted.coefficients,
            "alpha": fitted.strength,
            "deviations": fitted.deviations,
            "settings": None if fitted.settings is None else fitted.settings.labels(),
            "jobs": [job.model_dump(mode="json") for job in fitted.jobs],
            "resizable": fitted.resizable,
            **fitted.coding.to_record(),
        }

    @classmethod
    def _from_record(cls, record: Document) -> Self:
        stored, coding = _Stored.model_validate(record), coding_from_record(record)
        family = Observables.from_record(stored.family)
        fitted = _Fitted(
            family,
            np.array(stored.coefficients),
            coding,
            stored.alpha,
            np.array(stored.deviations),
            None if stored.settings is None else as_paulis(stored.settings),
            stored.jobs,
            stored.resizable and family.kind == "chain",
        )
        outputs = len(coding.labels) if isinstance(coding, Classes) else family.num_outputs
        shapes = family.used.shape, fitted.coefficients.shape, (outputs, *fitted.deviations.shape)
        if len(set(shapes)) > 1 or isinstance(coding, Classes) != issubclass(cls, ClassifierMixin):
            raise ValueError("its coefficients do not match its Paulis, classes or targets.")
        estimator = cls(**restored_arguments(stored.arguments))
        estimator._fitted = fitted
        return estimator


class ObservableClassifier(ClassifierMixin, _ObservableEstimator):
    """A classifier of `Measurements`: each class's logit is a learned sum of Paulis.

    ``y`` holds labels, or a column of 0 and 1 for each class, with any number set in a row.

    Args:
        observable: "auto" is the light Paulis that the data can give, and all the columns of a
            table of expectations. "chain" shares one Hermitian along the qubits, as far as the data
            can give it, and then predicts at any width. Or give Pauli labels, an `Observables`, or
            another of `QNNClassifier`'s names; each of their Paulis must have been measured.
        locality: The most qubits that a Pauli acts on.
        alpha: The strength of the penalty. "auto" chooses it by leave-one-out loss.
        penalty: "l2", or "l1" for an observable of few terms.
        class_weight: None, "balanced", or a dict from labels to weights.
        max_settings: Learn at most so many measurement settings, and use only Paulis that fit them.
        predict_shots: The shots of each setting that predictions will take, which the fit allows
            for. None means as many as in training.

    Attributes:
        classes_: The labels.
        observables_: The learned ``SparsePauliOp`` of each class.
        observable_family_: The `Observables` that they were chosen from.
        settings_: The labels of the settings that a prediction needs.
        alpha_: The strength of the penalty.
        jobs_: The jobs that measured the training rows.
    """

    _kind = "observable classifier"

    def __init__(
        self,
        observable: Any = "auto",
        locality: int | None = None,
        alpha: float | str = "auto",
        penalty: str = "l2",
        class_weight: Any = None,
        max_settings: int | None = None,
        predict_shots: int | None = None,
    ) -> None:
        self.observable = observable
        self.locality = locality
        self.alpha = alpha
        self.penalty = penalty
        self.class_weight = class_weight
        self.max_settings = max_settings
        self.predict_shots = predict_shots

    @property
    def classes_(self) -> AnyArray:
        return self._classes().labels

    def predict(self, X: Measurements) -> AnyArray:
        """The label of each row."""
        return self._classes().predictions(self._outputs(X)[0])

    def predict_proba(self, X: Measurements) -> Array:
        """The probabilities (rows, classes): a softmax, or a sigmoid each if multi-label."""
        return self._classes().probabilities(self._outputs(X)[0])

    def decision_function(self, X: Measurements, return_std: bool = False) -> Any:
        """The logits (rows, classes); for two classes, the second less the first, (rows,).

        With ``return_std``, also their standard errors from shot noise.
        """
        return self._shaped(X, return_std)

    def replay(self, X: Measurements, growth: float = 2**0.5) -> tuple[AnyArray, Indices]:
        """The labels that early stopping would have given, and the shots that each row took.

        The recorded shots are read in order, and a row stops once its class is clear, by the rule
        of `QNNClassifier`. The shots are those of each setting. Their total grows by a factor
        ``growth`` between two looks. On a device each look is a job, and the factor is 4 or more.
        """
        classes, data = self._classes(), _measurements(X)
        if check_amount("growth", growth) < 1.1:
            raise ValueError(f"growth must be at least 1.1, got {growth!r}.")
        data.first_shots(1)  # a table of expectations has no shots to replay

        def measure(rows: Indices, done: int, more: int) -> tuple[Array, Array]:
            values, variances = self._outputs(data[rows].first_shots(more, done), True, True)
            return values, more * variances

        totals = compute_stopping_points(data.fewest_shots, growth)
        values, shots = measure_until_decided(
            measure, len(data), totals, classes.form == "multi-label"
        )
        return classes.predictions(values), shots

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        tags.classifier_tags.multi_label = True
        return tags

    def _classes(self) -> Classes:
        coding = self._model().coding
        assert isinstance(coding, Classes)
        return coding


class ObservableRegressor(RegressorMixin, _ObservableEstimator):
    """A regressor of `Measurements`: each target is the expectation of a learned sum of Paulis.

    The arguments and attributes are those of `ObservableClassifier`. ``y`` may have many columns,
    and `observables_` are in its units.
    """

    _kind = "observable regressor"

    def __init__(
        self,
        observable: Any = "auto",
        locality: int | None = None,
        alpha: float | str = "auto",
        penalty: str = "l2",
        max_settings: int | None = None,
        predict_shots: int | None = None,
    ) -> None:
        self.observable = observable
        self.locality = locality
        self.alpha = alpha
        self.penalty = penalty
        self.max_settings = max_settings
        self.predict_shots = predict_shots

    def predict(self, X: Measurements, return_std: bool = False) -> Any:
        """The predictions and, with ``return_std``, their standard errors from shot noise."""
        return self._shaped(X, return_std)


def _measurements(X: Any) -> Measurements:
    if isinstance(X, list | tuple) and X and isinstance(X[0], Measurements):
        X = Measurements.concatenate(X)
    if not isinstance(X, Measurements):
        raise ValueError(
            f"X must be Measurements, got {type(X).__name__}. For a table of expectations, use "
            "Measurements.from_expectations. For features or states, use a QNN estimator."
        )
    if not len(X):
        raise ValueError("X has no rows.")
    return X


def _light_families(
    data: Measurements, outputs: int, locality: int | None
) -> Iterator[Observables]:
    """Ever larger families of the Paulis that ``data`` can give."""
    width, heaviest = data.num_qubits, min(locality or data.num_qubits, data.num_qubits)
    if data.values is not None:
        yield _family_of(_useful(data, data.paulis.codes[data.paulis.weights <= heaviest]), outputs)
        return
    codes = _useful(data, _strings(data, min(heaviest, 3), reach=3))
    yield _family_of(codes, outputs)
    for weight in range(2, heaviest + 1):
        most = AUTO_PAULIS if locality is None else MAX_PAULIS
        letters = 3**weight if data.bases is not None else min(3**weight, len(data.paulis))
        if len(codes) + comb(width, weight) * letters > most:
            break
        more = distinct(np.vstack([codes, _useful(data, _strings(data, weight, width))]))[0].codes
        if len(more) > len(codes):
            yield _family_of(codes := more, outputs)


def _strings(data: Measurements, weight: int, reach: int) -> Codes:
    """The Paulis on up to ``weight`` qubits that lie within ``reach`` of a setting's measured."""
    found = []
    for setting in distinct(data.paulis.codes)[0].codes:
        qubits = np.flatnonzero(setting).tolist()
        for size in range(1, min(weight, len(qubits)) + 1):
            supports = [
                (first, *rest)
                for place, first in enumerate(qubits)
                for rest in combinations(qubits[place + 1 : place + reach], size - 1)
            ]
            choices = [setting[supports]] if data.bases is None else product((X, Y, Z), repeat=size)
            for letters in choices:
                codes = np.zeros((len(supports), len(setting)), np.uint8)
                np.put_along_axis(codes, np.array(supports), letters, axis=1)
                found.append(codes)
    return distinct(np.vstack(found))[0].codes if found else data.paulis.codes


def _useful(data: Measurements, codes: Codes) -> Codes:
    paulis = Paulis(codes)
    return codes[data.measured(paulis) & ~data.vanishing(paulis)]


def _family_of(codes: Codes, outputs: int) -> Observables:
    """Every output weighs the identity and these Paulis."""
    if not codes.any():
        raise ValueError("No Pauli within locality was measured in every row: nothing to fit.")
    paulis = distinct(np.vstack([np.zeros_like(codes[:1]), codes]))[0]
    return Observables.from_paulis(paulis.labels(), outputs)
