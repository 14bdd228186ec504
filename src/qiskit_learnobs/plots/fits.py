"""Pictures of a fitted model: its training, its observables and its decision boundary."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from qiskit.quantum_info import SparsePauliOp
from sklearn.base import is_classifier

from qiskit_learnobs.arrays import real_array
from qiskit_learnobs.errors import check_choice, check_count, unknown
from qiskit_learnobs.experiments.spectrum import SETTLED_ERRORS, margins
from qiskit_learnobs.files import PathLike
from qiskit_learnobs.plots.canvas import (
    COLORS,
    axes_or_new,
    font_size,
    legend_below,
    literal,
    look,
    new_axes,
    set_title,
    write_figure,
)

PARTS = ("real", "imag", "abs")
MAX_DRAWN_QUBITS = 8
MAX_PANELS = 4
BOUNDARY_SHOTS = 1_024
MATRIX_HEIGHT = 2.8

History = Sequence[Mapping[str, Any]]


def write_fit_plots(
    model: Any, folder: PathLike, X: ArrayLike | None = None, y: ArrayLike | None = None
) -> list[Path]:
    """Write the pictures that apply to a fitted estimator as PNG and PDF, and return their paths.

    They are the curves of a fit with several epochs, the first outputs' Paulis and matrices, and
    the boundary of a classifier of two features. None sends a job.
    """
    family, operators = model.observable_family_, model.observables_[:MAX_PANELS]
    classes = getattr(model, "classes_", [])
    titles = [f"class {literal(label)}" for label in classes]
    titles += [f"output {number}" for number in range(len(titles), len(operators))]
    figures = {}
    if len(history := getattr(model, "history_", ())) > 1:
        loss, score, spectrum = new_axes(3, height=1.6)
        plot_training(history, loss)
        plot_training(history, score, "score")
        figures["training"] = plot_eigenvalues(history, spectrum)
    for ax, operator, title in zip(new_axes(len(operators)), operators, titles, strict=False):
        figures["paulis"] = plot_pauli_bars(operator, ax)
        set_title(ax, title)
    supports = [family.qubits(output) for output in range(len(operators))]
    if max(map(len, supports)) <= MAX_DRAWN_QUBITS:
        for output, ax in enumerate(new_axes(len(operators), MATRIX_HEIGHT)):
            figures["hermitians"] = plot_hermitian(_on(supports[output], operators[output]), ax)
            set_title(ax, titles[output])
    if X is not None and is_classifier(model) and _has_two_features(X):
        figures["boundary"] = plot_decision_boundary(model, X, y, new_axes(1, MATRIX_HEIGHT)[0])
    return [path for name, ax in figures.items() for path in write_figure(ax, folder, name)]


def _on(qubits: Sequence[int], operator: SparsePauliOp) -> SparsePauliOp:
    """``operator`` without the qubits that it leaves alone."""
    terms = operator.to_sparse_list()
    narrow = [(letters, [qubits.index(q) for q in where], c) for letters, where, c in terms]
    return SparsePauliOp.from_sparse_list(narrow, len(qubits))


def _has_two_features(X: Any) -> bool:
    """Whether ``X`` is numbers in two columns, and not states or measurements."""
    first = X.iloc[0] if isinstance(X, pd.DataFrame) else X[0]
    is_row = isinstance(first, np.ndarray | pd.Series | list | tuple)
    return is_row and len(first) == 2 and not np.iscomplexobj(first)


def plot_training(
    history: History | Sequence[History],
    ax: Axes | None = None,
    metric: str = "loss",
    label: str | None = None,
) -> Axes:
    """Draw ``metric``, any key of the records, by epoch.

    Several histories give their mean, in a band of one standard deviation.
    """
    records = _records(history, metric)
    ax = axes_or_new(ax)
    _draw(ax, records, metric, label, _next_look(ax))
    return _finish(ax, metric.replace("_", " "), label)


def plot_eigenvalues(
    history: History | Sequence[History], ax: Axes | None = None, label: str | None = None
) -> Axes:
    """Draw the largest (solid) and smallest (dashed) eigenvalue of the observables by epoch."""
    records = _records(history, "max_eigenvalue", "min_eigenvalue")
    ax = axes_or_new(ax)
    style = _next_look(ax)
    _draw(ax, records, "max_eigenvalue", label, style)
    _draw(ax, records, "min_eigenvalue", None, style | {"linestyle": "--"})
    return _finish(ax, "extreme eigenvalues", label)


def _records(history: Any, *keys: str) -> pd.DataFrame:
    if not isinstance(history, Sequence) or not history:
        raise ValueError(f"history must be a history_, or a list of them, got {history!r}.")
    runs = [history] if isinstance(history[0], Mapping) else history
    records = pd.DataFrame([record for run in runs for record in run])
    for key in ("epoch", *keys):
        if key not in records:
            raise unknown("history key", key, records.columns)
    return records


def _next_look(ax: Axes) -> dict[str, Any]:
    """A colour and marker that no curve on ``ax`` has, with markers out of step with theirs."""
    number = len({line.get_marker() for line in ax.lines} - {"None"})
    return look(number) | {"markevery": (0.04 * (number % 5), 0.2)}


def _draw(ax: Axes, records: pd.DataFrame, key: str, label: str | None, style: Any) -> None:
    by_epoch = records[key].astype(float).groupby(records["epoch"])
    mean, spread = by_epoch.mean(), by_epoch.std()
    name = None if label is None else literal(label)
    style = style | {"markevery": None} if len(mean) <= 10 else style
    ax.plot(mean.index, mean, label=name, markersize=3.5, linewidth=1, **style)
    if spread.notna().any():
        low, high = mean - spread, mean + spread
        ax.fill_between(mean.index, low, high, color=style["color"], alpha=0.15, linewidth=0)


def _finish(ax: Axes, quantity: str, label: str | None) -> Axes:
    ax.set(xlabel="epoch", ylabel=quantity)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    if label is not None:
        legend_below(ax)
    return ax


def plot_hermitian(
    matrix: ArrayLike | SparsePauliOp, ax: Axes | None = None, part: str = "real"
) -> Axes:
    """Draw a matrix, such as ``observables.to_matrices(b)[k]``, as a heat map.

    ``part`` is "real", "imag" or "abs". Real and imaginary parts share one colour scale. Cells
    that are negative have a dash, which tells the sign in grey.
    """
    check_choice("part", part, PARTS)
    if isinstance(matrix, SparsePauliOp):
        check_count("The qubits of a heat map", matrix.num_qubits, most=MAX_DRAWN_QUBITS)
        matrix = matrix.to_matrix()
    entries = np.asarray(matrix, dtype=complex)
    size = len(entries) if entries.ndim else 0
    if entries.shape != (size, size) or size < 2 or size & (size - 1):
        raise ValueError(f"matrix must be shaped (2^k, 2^k), got {entries.shape}.")
    values, limit = getattr(np, part)(entries), np.abs(entries).max() or 1.0
    ax = axes_or_new(ax, MATRIX_HEIGHT)
    colors = {"cmap": "Reds", "vmin": 0} if part == "abs" else {"cmap": "RdBu_r", "vmin": -limit}
    image = ax.imshow(values, vmax=limit, **colors)
    name = {"real": "real part", "imag": "imaginary part", "abs": "magnitude"}[part]
    bar = ax.figure.colorbar(image, ax=ax, fraction=0.05, pad=0.04)
    bar.set_label(name, fontsize=font_size(ax))
    bar.ax.tick_params(labelsize=font_size(ax))
    ticks = range(0, size, max(1, size // 8))
    states = [f"{index:0{size.bit_length() - 1}b}" for index in ticks]
    ax.set_xticks(ticks, states, rotation=90 * (size > 4), family="monospace")
    ax.set_yticks(ticks, states, family="monospace")
    if size <= 4:
        for (row, column), value in np.ndenumerate(values):
            color = "white" if abs(value) > 0.6 * limit else "black"
            style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": font_size(ax)}
            ax.text(column, row, f"{value:z.2f}", color=color, **style)
    else:
        rows, columns = np.nonzero(values < -0.05 * limit)
        ink = np.where(values[rows, columns] < -0.6 * limit, "white", "black")
        dashes = np.stack([columns[:, None] + [-0.3, 0.3], rows[:, None] + [0, 0]], axis=-1)
        ax.add_collection(LineCollection(list(dashes), colors=list(ink), lw=min(0.8, 25 / size)))
    return ax


def plot_pauli_bars(operator: SparsePauliOp, ax: Axes | None = None, top: int = 16) -> Axes:
    """Draw the ``top`` largest coefficients of one of a model's ``observables_``.

    Labels are in Qiskit's order; above 6 qubits they name the qubits, as in ``X3 Z4``.
    """
    if not isinstance(operator, SparsePauliOp):
        raise ValueError(f"operator must be one SparsePauliOp, got {type(operator).__name__}.")
    coefficients = operator.coeffs.real
    order = np.argsort(-np.abs(coefficients), kind="stable")[: check_count("top", top)]
    shown = operator[order]
    labels = shown.paulis.to_labels()
    if operator.num_qubits > 6:
        labels = [
            " ".join(f"{letter}{qubit}" for letter, qubit in zip(letters, qubits, strict=True))
            or "I"
            for letters, qubits, _ in shown.to_sparse_list()
        ]
    ax = axes_or_new(ax)
    heights = coefficients[order]
    ax.bar(range(len(order)), heights, color=np.where(heights < 0, COLORS[0], COLORS[1]))
    ax.axhline(0, color="black", linewidth=0.8)
    crowded = len(labels) * (max(map(len, labels)) + 1) > 30
    ax.set_xticks(range(len(order)), labels, rotation=90 * crowded, family="monospace")
    left_out = len(order) < len(operator)
    ax.set_xlabel(f"the {len(order)} largest of {len(operator):,} Paulis" if left_out else "Pauli")
    ax.set_ylabel("coefficient")
    return ax


def plot_decision_boundary(
    model: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    ax: Axes | None = None,
    shots: int | None = None,
    resolution: int = 150,
) -> Axes:
    """Draw a fitted `QNNClassifier` of two features, around the points ``X`` of classes ``y``.

    In the grey band, the leading class is ahead by less than two standard errors at ``shots``
    (by default the model's own, or 1,024). All of it is computed on the exact simulator, whatever
    the model's backend: it sends no job, and shows no device noise.
    """
    points = real_array("X", X)
    if not is_classifier(model) or points.ndim != 2 or points.shape[1] != 2 or not len(points):
        raise ValueError(
            "A decision boundary needs a classifier and X shaped (rows, 2), got a "
            f"{type(model).__name__} and {points.shape}."
        )
    shots = check_count("shots", (model.shots or BOUNDARY_SHOTS) if shots is None else shots)
    steps = check_count("resolution", resolution, 2, 1_000)
    pad = 0.08 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    across, up = np.linspace(points.min(axis=0) - pad, points.max(axis=0) + pad, steps).T
    grid = np.stack(np.meshgrid(across, up), axis=-1).reshape(-1, 2)
    names = getattr(model, "feature_names_in_", None)
    found = margins(model, grid if names is None else pd.DataFrame(grid, columns=names))
    leader, lead, deviation = (values.reshape(steps, steps) for values in found)
    half_width = SETTLED_ERRORS * deviation / np.sqrt(shots)

    ax = axes_or_new(ax, MATRIX_HEIGHT)
    for number, label in enumerate(model.classes_):
        # Signed, the lead is smooth across the boundary, so contours fall between grid points.
        ahead = np.where(leader == number, lead, -lead)
        top = 2 * (lead.max() + half_width.max()) + 1
        ax.contourf(across, up, ahead, [0, top], colors="0.72")
        ax.contourf(across, up, ahead - half_width, [0, top], colors="white")
        ax.contourf(
            across, up, ahead - half_width, [0, top], colors=look(number)["color"], alpha=0.16
        )
        if ahead.min() < 0 < ahead.max():
            ax.contour(across, up, ahead, [0], colors="black", linewidths=0.9, zorder=1.5)
        if y is not None:
            own = points[np.asarray(y) == label]
            style: dict[str, Any] = {"s": 10, "linewidths": 0.6, "zorder": 2}
            style |= {"facecolors": "white"} if number % 2 else {}
            ax.scatter(own[:, 0], own[:, 1], label=literal(label), **style, **look(number))
    band = Patch(color="0.72", label=f"±{SETTLED_ERRORS} standard errors, {shots:,} shots")
    classes = ax.get_legend_handles_labels()[0] if len(model.classes_) <= 10 else []
    shown = getattr(X, "columns", ("feature 0", "feature 1"))
    ax.set(xlabel=literal(shown[0]), ylabel=literal(shown[1]))
    legend_below(ax, [*classes, band])
    return ax
