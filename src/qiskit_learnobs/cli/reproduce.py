"""``learnobs reproduce``: the paper's experiments."""

import json
from contextlib import closing
from math import sin
from typing import Any

import click

from qiskit_learnobs.cli.messages import options_named, print_json, printable
from qiskit_learnobs.cli.options import SEED, json_option, stack
lazy from qiskit_learnobs.experiments.paper.lesson import PROBE, START, reproduce_lesson
lazy from qiskit_learnobs.experiments.paper.moons import reproduce_moons
lazy from qiskit_learnobs.experiments.paper.results import LABELS, Results
lazy from qiskit_learnobs.experiments.paper.speakers import load_network, reproduce_speakers
lazy from qiskit_learnobs.plots import write_paper_plots


def _listed(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


_backend_options = stack(
    click.option("--backend", default="statevector", help="A profile; see `learnobs backends`."),
    click.option("--shots", type=int, help="Samples per circuit. [default: the backend's]"),
    click.option(
        "--max-qpu-seconds", type=float, help="A cap for the whole command, in place of IBM's."
    ),
    click.option("--seed", type=SEED, default=0, metavar="INTEGER"),
    json_option,
)
_experiment_options = stack(
    click.option(
        "--out", metavar="FOLDER", help="[default: one in learnobs-results, named by the settings]"
    ),
    click.option("--epochs", default=30, help="Passes over the training data."),
    click.option(
        "--variants",
        multiple=True,
        callback=_listed,
        metavar="A,B",
        help="Which to run. [default: all]",
    ),
)


@click.group(context_settings={"show_default": True})
def reproduce() -> None:
    """Run the experiments of the paper, arXiv 2501.05663."""


@reproduce.command()
@click.option("--steps", default=30, help="Of gradient descent.")
@_backend_options
@options_named()
def lesson(as_json: bool, **options: Any) -> None:
    """Train a one-qubit classifier by the parameter-shift rule."""
    result = reproduce_lesson(**options)
    if as_json:
        print_json(result._asdict())
        return
    click.echo(
        f"d<Z>/dtheta at {PROBE}: {result.slope:.4f} by parameter shift, "
        f"{-sin(PROBE):.4f} in closed form\n"
        f"Accuracy before: {result.accuracy_before:.2f} (theta = {START:.4f})\n"
        f"Accuracy after:  {result.accuracy_after:.2f} (theta = {result.theta:.4f})\n"
        f"Usage: {result.usage}"
    )


@reproduce.command()
@click.option("--repeats", default=5, help="Trials of each variant at each noise level.")
@click.option("--noise", "noises", type=float, multiple=True, default=(0.1, 0.2, 0.3))
@click.option("--train-rows", default=200)
@click.option("--test-rows", default=100)
@click.option("--workers", default=1, help="Processes on this machine.")
@_experiment_options
@_backend_options
@options_named()
def moons(as_json: bool, **options: Any) -> None:
    """Classify two moons: a table, and figures 3 to 6.

    The variants are the paper's z, shared and separate, and the controls scaled-z, classical
    and baseline. Run it again to go on after an interruption.
    """
    _report(reproduce_moons(**options), as_json)


@reproduce.command()
@click.argument("recordings", metavar="FOLDER")
@click.option("--trials", default=5, help="Of each variant.")
@click.option(
    "--speakers",
    multiple=True,
    callback=_listed,
    metavar="A,B",
    help="[default: all, or 5 female and 5 male of more than 10]",
)
@click.option(
    "--speaker-info",
    type=click.Path(exists=True, dir_okay=False),
    help="A table with ID and GENDER. [default: speaker-info.txt beside the audio]",
)
@click.option(
    "--amplitudes",
    type=click.Choice(["log", "raw"]),
    default="log",
    help="What the paper's variants read.",
)
@click.option(
    "--validation", is_flag=True, help="Score on part of the training data, not on the test set."
)
@_experiment_options
@_backend_options
@options_named()
def speakers(as_json: bool, **options: Any) -> None:
    """Recognise speakers: a table, figure 7 and a trained model.

    FOLDER holds a folder per speaker, VCTK 0.80 or 0.92, or VoiceBank. The variants are the
    paper's z, shared and separate, our tuned, and the controls scaled-z, classical,
    tuned-classical and baseline. Run it again to go on after an interruption.
    """
    _report(reproduce_speakers(**options), as_json)


@reproduce.command()
@click.argument("model")
@click.argument("recordings", nargs=-1, required=True)
@_backend_options
@options_named()
def identify(model: str, recordings: tuple[str, ...], as_json: bool, **where: Any) -> None:
    """Name the speaker of each recording, with a model.npz from `speakers`.

    The answer is always one of the speakers that the model was trained on.
    """
    with closing(load_network(model, **where)) as network:
        rows: list[dict[str, Any]] = [
            {"file": path, "speaker": speaker, "probability": chance}
            for path, (speaker, chance) in zip(
                recordings, network.identify(recordings), strict=True
            )
        ]
    if as_json:
        print_json({"recordings": rows, "usage": network.usage})
        return
    for row in rows:
        click.echo(printable("{file}: {speaker} (probability {probability:.2f})".format(**row)))
    if network.usage.shots:
        click.echo(f"Usage: {network.usage}", err=True)


def _report(results: Results, as_json: bool) -> None:
    write_paper_plots(results)
    tables = {"summary": results.summary(), "gains": results.gains()}
    if as_json:
        records = {
            name: json.loads(table.to_json(orient="records")) for name, table in tables.items()
        }
        print_json(records | {"usage": results.usage, "folder": str(results.folder)})
        return
    titles = {
        "summary": "Held-out accuracy, and the eigenvalues' range after the first and last epoch",
        "gains": "Paired gains in accuracy, with the margin of a 95% interval",
    }
    for name, table in tables.items():
        if len(table):
            shown = table.replace(LABELS).astype({"noise": str} if "noise" in table else {})
            text = shown.to_string(index=False, na_rep="-", float_format="{:.3f}".format)
            click.echo(f"{titles[name]}\n{text}\n")
    click.echo(f"Usage: {results.usage}\nTables and figures are in {results.folder}")
