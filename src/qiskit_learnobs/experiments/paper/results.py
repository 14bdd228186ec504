"""The variants that both tasks compare, and tables of their scores."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qiskit_learnobs import Observables, Usage
from qiskit_learnobs.errors import check_choice
from qiskit_learnobs.experiments.study import compare
from qiskit_learnobs.files import write_atomically

LABELS = {
    "z": "fixed Z",
    "shared": "learned, one optimiser",
    "separate": "learned, separate optimisers",
    "scaled-z": "control: Z with scale and offset",
    "classical": "control: no circuit",
    "tuned": "our recipe",
    "tuned-classical": "control: our recipe, no circuit",
    "baseline": "classical baseline",
}
COMPARISONS = (
    ("shared", "z"),
    ("separate", "shared"),
    ("separate", "z"),
    ("separate", "scaled-z"),
    ("separate", "classical"),
    ("separate", "baseline"),
    ("tuned", "tuned-classical"),
)

History = list[dict[str, Any]]


@dataclass(frozen=True)
class Trial:
    """One training run. Trials with the same ``number`` share their data and starting angles.

    Attributes:
        score: The accuracy on the held-out rows, after the last epoch.
        history: A record for each epoch; empty for a model that has no epochs.
        noise: Of the moons.
    """

    variant: str
    number: int
    score: float
    history: History
    noise: float | None = None


@dataclass(frozen=True)
class Results:
    """An experiment's trials, its output folder, and what this call spent on the backend."""

    trials: tuple[Trial, ...]
    folder: Path
    usage: Usage

    def histories(self, variant: str, noise: float | None = None) -> list[History]:
        wanted = (t for t in self.trials if (t.variant, t.noise) == (variant, noise))
        return [trial.history for trial in wanted if trial.history]

    def table(self) -> pd.DataFrame:
        """A row for each trial, with the width of its spectrum after the first and last epoch."""
        rows = [
            {"noise": t.noise, "variant": t.variant, "trial": t.number, "score": t.score}
            | {"first_range": _range(t.history[:1]), "last_range": _range(t.history[-1:])}
            for t in self.trials
        ]
        return pd.DataFrame(rows).dropna(axis=1, how="all")

    def summary(self) -> pd.DataFrame:
        """A row for each variant: statistics of its scores, and its mean ranges."""
        table = self.table()
        columns = {
            "trials": ("score", "size"),
            "accuracy": ("score", "mean"),
            "std": ("score", "std"),
            "median": ("score", "median"),
            "worst": ("score", "min"),
        } | {name: (name, "mean") for name in ("first_range", "last_range") if name in table}
        keys = [key for key in ("noise", "variant") if key in table]
        return table.groupby(keys, sort=False).agg(**columns).reset_index()

    def gains(self) -> pd.DataFrame:
        """Mean differences between paired trials, each ± the half-width of its 95% interval."""
        table = pd.DataFrame(
            [(t.noise, t.variant, t.number, t.score) for t in self.trials],
            columns=["noise", "variant", "seed", "score"],
        )
        rows = []
        for variant, other in COMPARISONS:
            if {variant, other} <= set(table["variant"]):
                found = compare(table, variant, other, by="variant").dropna(subset="high")
                rows += [
                    (noise, variant, other, gain, high - gain)
                    for noise, gain, high in found[["noise", "difference", "high"]].to_numpy()
                ]
        gains = pd.DataFrame(rows, columns=["noise", "variant", "over", "gain", "margin"])
        if self.trials[0].noise is None:
            return gains.drop(columns="noise")
        return gains.sort_values("noise", kind="stable", ignore_index=True)

    def write_tables(self) -> None:
        tables = {"trials": self.table(), "summary": self.summary(), "gains": self.gains()}
        for name, table in tables.items():
            write_atomically(self.folder / f"{name}.csv", table.to_csv(index=False))


def choose_variants(variants: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """The named ``variants``, or all, in the order of the tables."""
    chosen = {check_choice("variant", name, known) for name in variants or known}
    return [name for name in LABELS if name in chosen]


def paper_observables(variant: str, qubits: int, classes: int) -> tuple[Observables, Any]:
    """A variant's family, and the parameters it starts from unless those are random."""
    if variant == "z":
        return Observables.fixed_z(qubits, classes), None
    if variant == "scaled-z":  # two free eigenvalues are a scale and an offset
        return Observables.diagonal(qubits, classes, 1), np.tile([1.0, -1.0], (classes, 1))
    return Observables.local(qubits, classes, 1), None


def _range(records: History) -> float:
    if not records or records[0].get("max_eigenvalue") is None:
        return np.nan
    return records[0]["max_eigenvalue"] - records[0]["min_eigenvalue"]
