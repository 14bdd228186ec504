"""The ``learnobs`` command. Modules that are slow to import are imported lazily."""

import click

from qiskit_learnobs import __version__
from qiskit_learnobs.cli.commands import cost, demo, fit, predict, refit
from qiskit_learnobs.cli.jobs import backends, jobs
from qiskit_learnobs.cli.messages import OneLineErrors
from qiskit_learnobs.cli.reproduce import reproduce
from qiskit_learnobs.cli.study import study


@click.group(
    "learnobs",
    cls=OneLineErrors,
    commands=[fit, predict, refit, cost, jobs, backends, demo, reproduce, study],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="qiskit-learnobs")
def main() -> None:
    """Quantum neural networks that learn what to measure, on simulators and IBM Quantum.

    Start with `learnobs demo`, then `learnobs fit your.csv --target COLUMN --out model.json`.
    """
