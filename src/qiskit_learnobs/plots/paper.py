"""The paper's figures 3 to 7."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from qiskit_learnobs.experiments.paper.results import LABELS, Results
from qiskit_learnobs.plots.canvas import legend_below, look, new_axes, set_title, write_figure
from qiskit_learnobs.plots.fits import plot_eigenvalues, plot_training

MOONS_FIGURES = {0.1: "figure3", 0.2: "figure4", 0.3: "figure5"}


def write_paper_plots(results: Results) -> list[Path]:
    """Write the figures of an experiment into its folder, as PNG and PDF, and return their paths.

    For moons they are figures 3 to 5, one for each noise level, and figure 6, the extreme
    eigenvalues. For speakers it is figure 7.
    """
    noises = sorted({trial.noise for trial in results.trials if trial.noise is not None})
    if not noises:
        figures = {"figure7": _accuracies(results, None, "Speaker recognition")}
    else:
        figures = {
            MOONS_FIGURES.get(noise, f"figure-noise{noise}"): _accuracies(
                results, noise, f"Moons, noise {noise}"
            )
            for noise in noises
        }
        if any(trial.history for trial in results.trials):
            figures["figure6"] = _eigenvalues(results, noises)
    return [path for name, ax in figures.items() for path in write_figure(ax, results.folder, name)]


def _accuracies(results: Results, noise: float | None, title: str) -> Axes:
    """Training accuracy by epoch and, right of the last epoch, each variant's on the test rows."""
    ax = new_axes(height=2.6)[0]
    table = results.table()
    scores = (table if noise is None else table[table["noise"] == noise]).groupby("variant")[
        "score"
    ]
    variants = [name for name in LABELS if name in scores.groups]
    variants.sort(key=lambda name: not results.histories(name, noise))
    epochs = max(max(len(trial.history) for trial in results.trials), 1)
    places = epochs + max(epochs - 1, 1) * np.linspace(0.08, 0.27, len(variants))
    for variant in variants:
        if histories := results.histories(variant, noise):
            plot_training(histories, ax, "score")
    for number, (variant, place) in enumerate(zip(variants, places, strict=True)):
        own = scores.get_group(variant)
        style: dict[str, Any] = look(number) | {
            "markersize": 3.5,
            "elinewidth": 0.7,
            "linestyle": "none",
        }
        ax.errorbar(place, own.mean(), np.nan_to_num(own.std()), label=LABELS[variant], **style)
    ticks = sorted({1, *np.linspace(0, epochs, 4)[1:].round().astype(int).clip(1).tolist()})
    ax.set_xticks([*ticks, places.mean()], [*map(str, ticks), "test"])
    ax.axvline((epochs + places[0]) / 2, color="0.75", linewidth=0.6)
    ax.set_ylim(top=min(ax.get_ylim()[1], 1.02))
    ax.set(xlabel="epoch", ylabel="accuracy ± standard deviation")
    set_title(ax, title)
    legend_below(ax)
    return ax


def _eigenvalues(results: Results, noises: list[float]) -> Axes:
    axes = new_axes(len(noises), height=1.6)
    for ax, noise in zip(axes, noises, strict=True):
        ax.sharey(axes[0])
        for variant, label in LABELS.items():
            if histories := results.histories(variant, noise):
                plot_eigenvalues(histories, ax, label if ax is axes[-1] else None)
        set_title(ax, f"Moons, noise {noise}")
        ax.label_outer()
    return axes[-1]
