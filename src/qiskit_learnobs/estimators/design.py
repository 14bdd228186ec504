"""What "auto" picks: the circuit, observable, scaling, solver and shots."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product
from math import comb, log2

import numpy as np
from qiskit.circuit import Parameter, QuantumCircuit

from qiskit_learnobs.arrays import Array, Indices
from qiskit_learnobs.circuits import layered_circuit, split_parameters
from qiskit_learnobs.errors import check_choice, check_count
from qiskit_learnobs.estimators.design_product import (
    MOST_QUBITS,
    USUAL_QUBITS,
    choose_product,
    product_circuit,
    z_strings,
)
from qiskit_learnobs.estimators.design_projection import PROJECTION_ROWS, deviations, directions
from qiskit_learnobs.estimators.encoding import Encoding
from qiskit_learnobs.limits import MAX_PAULIS, MAX_QUBITS
from qiskit_learnobs.observables import Observables
from qiskit_learnobs.training.convex_rows import Rows, merge_rows, sample_rows

NAMES = ("auto", "z", "local", "full", "diagonal", "pairs", "chain")
PAULI_BUDGET = 400
SOLVERS = ("auto", "gradient", "observable", "alternating")
PAPER_QUBITS = 4
USUAL_SHOTS = 1_024
LAYERED_ANGLE = 1.0  # deviation in radians of the widest projected input
WIDEST = {"full": 4, "diagonal": 8, "pairs": 8}  # qubits that we pick for a family that grows fast


@dataclass(frozen=True, eq=False)
class Design:
    """A model before training.

    Attributes:
        circuit: Its inputs take ``encoding(X)``; all other parameters are weights.
        solver: Never "auto".
        shots_per_row: The shots worth taking for a training row in one pass, summed over
            settings; None for exact values.
        weights: The angles to start from, or None for random ones.
    """

    circuit: QuantumCircuit
    observables: Observables
    encoding: Encoding
    solver: str
    shots_per_row: float | None
    weights: Array | None = None


def design_model(
    X: Array,
    targets: Array,
    *,
    classify: bool,
    circuit: str | QuantumCircuit,
    num_qubits: int | None,
    num_layers: int,
    observable: str | Observables,
    locality: int | None,
    scale: str | None,
    solver: str,
    shots_per_row: float | None,
    max_qubits: int | None,
    sample_weight: Array | None = None,
    inputs: str | Iterable[Parameter] | None = "x",
    observed: int | None = None,
    loss: str | None = None,
    shots: int | None = None,
    predict_shots: int | None = None,
) -> Design:
    """Check an estimator's arguments and settle every "auto" among them. No job is sent.

    Args:
        X: Shaped (rows, features).
        targets: Shaped (rows, outputs): classes as 0 or 1, or standardised quantities.
        shots_per_row: What the budget affords a training row in one pass; None for exact values
            and infinity for no cap.
        max_qubits: The device's width, if it has one.
        sample_weight: Without class weights, so that a change of those keeps the circuits.
        inputs: Which parameters of a ``QuantumCircuit`` take the features.
        observed: The observables act on the first so many qubits of a ``QuantumCircuit``.
        loss: As for `solve_observable`; by default, the usual one for ``classify``.
        shots, predict_shots: What training and predictions will take, if the user has said.
    """
    outputs, features = targets.shape[1], X.shape[1]
    check_choice("solver", solver, SOLVERS)
    check_count("num_layers", num_layers, 0)
    if scale is not None and not (isinstance(scale, str) and scale in ("auto", "standard")):
        raise ValueError(f'scale must be "auto", "standard" or None, got {scale!r}.')
    own = circuit if isinstance(circuit, QuantumCircuit) else None
    if own is None:
        check_choice("circuit", circuit, ("auto", "layered"))
    _check_observable(observable, locality, outputs)
    read = None if own is None else observed or own.num_qubits
    width = _stated_width(read, num_qubits, observable)
    is_product = own is None and circuit == "auto" and not _reads_few_qubits(observable, locality)
    if width is None and not (is_product and observable == "auto" and scale is not None):
        wanted = _product_width(features, scale) if is_product else None
        width = _chosen_width(wanted, features, outputs, observable, locality, max_qubits)
        width = max(width, features if scale is None else 1)
    needed = width if own is None else own.num_qubits
    if needed is not None and max_qubits is not None and needed > max_qubits:
        raise ValueError(f"The model needs {needed} qubits, but the device has {max_qubits}.")

    weights = None
    if is_product:
        strings = locality if observable == "auto" else None
        _check_locality(strings or 1, width or min(max_qubits or MOST_QUBITS, MOST_QUBITS), 1)
        if scale is None and width is not None:
            encoding = _untouched(features, width)
            supports = z_strings(width, PAULI_BUDGET, strings)
        else:
            train_shots = shots or _one_setting(shots_per_row, len(X), classify)
            encoding, supports = choose_product(
                merge_rows(X, targets, sample_weight),
                loss or ("cross_entropy" if classify else "squared_error"),
                width=width,
                max_qubits=max_qubits,
                locality=strings,
                samples=_samples(train_shots, predict_shots),
                settled=solver != "gradient",
            )
            width = len(encoding.offset)
        if observable == "auto":
            observable = Observables.from_paulis(_labels("Z", width, supports), outputs)
    assert width is not None
    family = named_family(observable, width, outputs, locality)
    if is_product:
        circuit, weights = product_circuit(width, encoding(X[:1]).shape[1])
        angles = []
    elif own is None:
        seen = _seen_qubits(layered_circuit(width, num_layers), family)
        encoding = _layered_encoding(merge_rows(X, targets, sample_weight), width, seen, scale)
        circuit = layered_circuit(width, num_layers, encoding(X[:1]).shape[1])
        angles = split_parameters(circuit)[1]
    else:
        circuit, (taken, angles) = own, split_parameters(own, inputs)
        if len(taken) != features:
            raise ValueError(
                f"The circuit has {len(taken)} inputs, but X has {features} features. "
                "Name the parameters that take the features with inputs=."
            )
        encoding = Encoding.identity(features)
        if scale == "standard":
            encoding = Encoding.standard(X, sample_weight=sample_weight)

    solver = _solver(solver, family, len(angles), shots_per_row, len(X))
    shots_per_row = _shots_worth_taking(shots_per_row, family, len(X), classify)
    return Design(circuit, family, encoding, solver, shots_per_row, weights)


def design_for_states(
    num_qubits: int,
    rows: int,
    outputs: int,
    *,
    classify: bool,
    circuit: QuantumCircuit,
    observable: str | Observables,
    locality: int | None,
    solver: str,
    shots_per_row: float | None,
) -> Design:
    """Like `design_model`, for rows that are states. ``circuit`` follows them, and has no input."""
    check_choice("solver", solver, SOLVERS)
    _check_observable(observable, locality, outputs)
    stated = {"circuit": circuit.num_qubits}
    if isinstance(observable, Observables):
        stated["observable"] = observable.num_qubits
    for name, count in stated.items():
        if count != num_qubits:
            raise ValueError(f"The states have {num_qubits} qubits, but {name} has {count}.")
    if observable == "auto" and locality is None:
        family = Observables.from_paulis(state_labels(num_qubits), outputs)
    else:
        family = named_family(observable, num_qubits, outputs, locality)
    solver = _solver(solver, family, circuit.num_parameters, shots_per_row, rows)
    shots_per_row = _shots_worth_taking(shots_per_row, family, rows, classify)
    return Design(circuit, family, Encoding.identity(0), solver, shots_per_row)


def state_labels(num_qubits: int) -> list[str]:
    """The Paulis on three neighbours in a row and, up to 12 qubits, those on any two qubits."""
    supports = {
        support
        for first in range(num_qubits)
        for length in range(4)
        for support in combinations(range(first, min(first + 3, num_qubits)), length)
    }
    supports.update(combinations(range(num_qubits if num_qubits <= 12 else 0), 2))
    return list(_labels("XYZ", num_qubits, sorted(supports, key=lambda each: (len(each), each))))


def light_strings(
    letters: str, num_qubits: int, outputs: int, locality: int | None, heaviest: int
) -> Observables:
    """All strings of ``letters`` on at most ``locality`` qubits, shared by all outputs.

    Without a locality, lengths up to ``heaviest`` are taken while they fit `PAULI_BUDGET`.
    """
    if locality is None:
        counts = {k: _count(num_qubits, k, len(letters)) for k in range(2, heaviest + 1)}
        locality = max((k for k, count in counts.items() if count <= PAULI_BUDGET), default=1)
    _check_locality(locality, num_qubits, len(letters))
    supports = (each for k in range(locality + 1) for each in combinations(range(num_qubits), k))
    return Observables.from_paulis(_labels(letters, num_qubits, supports), outputs)


def _count(num_qubits: int, locality: int, letters: int) -> int:
    return sum(comb(num_qubits, length) * letters**length for length in range(1, locality + 1))


def _check_locality(locality: int, num_qubits: int, letters: int) -> None:
    if _count(num_qubits, locality, letters) > MAX_PAULIS:
        raise ValueError(
            f"locality={locality} on {num_qubits} qubits needs more than {MAX_PAULIS:,} "
            "Paulis, which is the limit. Use a smaller locality."
        )


def _labels(letters: str, num_qubits: int, supports: Iterable[tuple[int, ...]]) -> Iterator[str]:
    for support in supports:
        for chosen in product(letters, repeat=len(support)):
            label = ["I"] * num_qubits
            for qubit, letter in zip(support, chosen, strict=True):
                label[-1 - qubit] = letter
            yield "".join(label)


def chains_for(chain: Observables, max_settings: int | None) -> list[Observables]:
    """A chain's settings repeat with its period, so learning them calls for a longer one too."""
    return [chain, replace(chain, period=4)] if max_settings and chain.num_qubits >= 8 else [chain]


def named_family(
    observable: str | Observables, width: int, outputs: int, locality: int | None
) -> Observables:
    if isinstance(observable, Observables):
        return observable
    if observable == "auto":
        return light_strings("XYZ", width, outputs, locality, heaviest=2)
    if observable == "local":
        return Observables.local(width, outputs, locality or 1)
    if observable == "diagonal":
        return Observables.diagonal(width, outputs, locality)
    if observable == "chain":
        return Observables.chain(width, outputs, locality=locality or min(3, width), period=2)
    make = {"z": Observables.fixed_z, "full": Observables.full, "pairs": Observables.pairs}
    return make[observable](width, outputs)


def _product_width(features: int, scale: str | None) -> int:
    """The qubits of a product state that is not validated for its width."""
    if scale is not None:
        return min(2 * features + 4, USUAL_QUBITS)
    return 2 * features if 2 * features <= USUAL_QUBITS else features


def _check_observable(observable: str | Observables, locality: int | None, outputs: int) -> None:
    if locality is not None:
        check_count("locality", locality, most=MAX_QUBITS)
    if not isinstance(observable, Observables):
        check_choice("observable", observable, NAMES)
    elif observable.num_outputs != outputs:
        raise ValueError(
            f"observable has {observable.num_outputs} outputs, but y needs {outputs}: "
            "one for each class or target."
        )


def _stated_width(
    circuit: int | None, num_qubits: int | None, observable: str | Observables
) -> int | None:
    """The number of qubits, if any argument fixes it."""
    stated = {}
    if num_qubits is not None:
        stated["num_qubits"] = check_count("num_qubits", num_qubits, most=MAX_QUBITS)
    if circuit is not None:
        stated["circuit"] = circuit
    if isinstance(observable, Observables):
        stated["observable"] = observable.num_qubits
    if len(set(stated.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in stated.items())
        raise ValueError(f"The arguments must agree on the number of qubits, but {listed}.")
    return next(iter(stated.values()), None)


def _reads_few_qubits(observable: str | Observables, locality: int | None) -> bool:
    """Whether an output sees only some qubits, so that entangling gates must bring it the rest."""
    if isinstance(observable, Observables):
        return not all(observable.paulis.codes[used].any(0).all() for used in observable.used)
    return observable in ("z", "local") or (observable == "diagonal" and locality is not None)


def _chosen_width(
    wanted: int | None,
    features: int,
    outputs: int,
    observable: str | Observables,
    locality: int | None,
    max_qubits: int | None,
) -> int:
    """The qubits for a named observable, given those ``wanted`` by a product state."""
    if _reads_few_qubits(observable, locality):
        wanted = max(PAPER_QUBITS, outputs)
    else:
        wanted = wanted or int(np.clip(features, PAPER_QUBITS, 8))
        wanted = min(wanted, WIDEST.get(str(observable), wanted))
    needed = {"z": outputs, "full": 1, "pairs": 2}.get(str(observable), locality or 1)
    return max(min(wanted, max_qubits or MAX_QUBITS), needed)


def _untouched(features: int, width: int) -> Encoding:
    if features > width:
        raise ValueError(
            f"With scale=None each feature needs a qubit: got {features} features and {width} "
            'qubits. Use more qubits, or scale="auto", which projects the features.'
        )
    return Encoding.identity(features)


def _seen_qubits(circuit: QuantumCircuit, family: Observables) -> Indices:
    """The qubits whose first gates can change an output."""
    seen = np.array(family.paulis.codes.any(axis=0))
    for gate in reversed(circuit.data):
        qubits = [circuit.find_bit(qubit).index for qubit in gate.qubits]
        seen[qubits] = seen[qubits].any()
    return np.flatnonzero(seen)


def _layered_encoding(rows: Rows, width: int, seen: Indices, scale: str | None) -> Encoding:
    """Standardised features, projected on to the ``seen`` qubits unless each has one of those."""
    features = rows.values.shape[1]
    unseen = np.setdiff1d(np.arange(features), seen % features if features <= width else seen)
    if scale is None:
        if features <= width and unseen.size:
            raise ValueError(
                f"{unseen.size} features, from number {unseen[0]}, could never change an output: "
                "the layers do not link their qubits to the observables. Use more layers, a wider "
                'observable, or scale="auto", which projects the features.'
            )
        return _untouched(features, width)
    scaling = Encoding.standard(rows.values, sample_weight=rows.weight)
    if not unseen.size or not seen.size:
        return scaling
    count = min(len(seen), features)
    rows = rows.take(*sample_rows(rows, PROJECTION_ROWS))
    scaled = scaling(rows.values)
    basis = directions(scaled - scaled.mean(axis=0), rows.targets, rows.weight, count).projection
    projection = np.zeros((features, seen.max() + 1))
    projection[:, seen] = basis[:, np.arange(len(seen)) % count]
    return replace(scaling, projection=LAYERED_ANGLE * projection / deviations(scaled, basis).max())


def _solver(
    solver: str, family: Observables, angles: int, shots_per_row: float | None, rows: int
) -> str:
    """The solver, for a circuit with so many ``angles`` that start at random."""
    if family.is_fixed:
        if solver not in ("auto", "gradient"):
            raise ValueError(
                f"solver={solver!r} fits the observable, but a fixed one has no parameters. "
                'Use solver="gradient".'
            )
        return "gradient"
    if solver != "auto":
        return solver
    # The least that its rounds can do with: a few shots of each shifted circuit.
    least = 24 * (2 * angles + 1) * _settings(family) * min(1, 256 / rows)
    affordable = shots_per_row is None or shots_per_row >= least
    return "alternating" if angles and affordable else "observable"


def _shots_worth_taking(
    affordable: float | None, family: Observables, rows: int, classify: bool
) -> float | None:
    enough = _one_setting(np.inf, rows, classify) or 0
    return affordable and min(affordable, enough * min(_settings(family), 4))


def _one_setting(affordable: float | None, rows: int, classify: bool) -> float | None:
    """Many rows need fewer shots each. A quantity shows noise that a class's margin hides."""
    enough = float(np.clip(2**18 // rows, 64, 256)) * (1 if classify else 2)
    return affordable and min(affordable, enough)


def _samples(train: float | None, predict: int | None) -> float:
    """One number of samples that stands for the noise of both training and predictions."""
    if train is None:
        return predict or np.inf
    train = 2.0 ** round(log2(max(train, 1)))  # a slightly other cap keeps the circuits
    return 1 / (1 / (predict or max(train, USUAL_SHOTS)) + 1 / train)


def _settings(family: Observables) -> int:
    """Roughly how many measurement settings the family needs."""
    letters = max(len(np.unique(column[column > 0])) for column in family.paulis.codes.T)
    return int(min(letters ** int(family.paulis.weights.max()), len(family.paulis)))
