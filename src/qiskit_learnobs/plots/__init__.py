"""Pictures. Each ``plot_*`` draws on the caller's axes, or on new ones, and returns them."""

from qiskit_learnobs.plots.chip import plot_tiles
from qiskit_learnobs.plots.fits import (
    plot_decision_boundary,
    plot_eigenvalues,
    plot_hermitian,
    plot_pauli_bars,
    plot_training,
    write_fit_plots,
)
from qiskit_learnobs.plots.paper import write_paper_plots
from qiskit_learnobs.plots.studies import plot_gradient_variance, plot_study, write_study_plots

__all__ = [
    "plot_decision_boundary",
    "plot_eigenvalues",
    "plot_gradient_variance",
    "plot_hermitian",
    "plot_pauli_bars",
    "plot_study",
    "plot_tiles",
    "plot_training",
    "write_fit_plots",
    "write_paper_plots",
    "write_study_plots",
]
