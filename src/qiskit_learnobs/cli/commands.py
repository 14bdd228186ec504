"""The commands that take a table: ``fit``, ``predict``, ``refit``, ``cost`` and ``demo``."""

from pathlib import Path
from typing import Any

import click
lazy from sklearn import datasets

from qiskit_learnobs.cli import options as shared
lazy from qiskit_learnobs.backends import get_profile
lazy from qiskit_learnobs.cli import predicting, training
lazy from qiskit_learnobs.cli.predicting import write_predictions
lazy from qiskit_learnobs.cli.training import new_lesson, refit_lesson, train

DEMOS = ("wine", "iris", "breast_cancer", "digits", "diabetes")


@click.command()
@click.argument("data", type=shared.FILE)
@shared.out_option("Save the model here. A model trained on IBM is always saved.")
@shared.column_options
@shared.backend_options()
@shared.row_options
@shared.model_options
@shared.wait_option
@shared.fresh_option
@shared.checkpoint_option
@shared.plots_option
@shared.dialect_options
@shared.json_option
def fit(data: Path, **options: Any) -> None:
    """Train on a table, and score a held-out quarter.

    DATA is a text file with a row for each example, such as a CSV. The score stands beside that
    of a classical model on the same rows.
    """
    _check_outputs(options, data)
    train(new_lesson(data, options), options)


@click.command()
@click.argument("model", type=shared.FILE)
@click.argument("data", type=shared.FILE)
@shared.out_option("Write the CSV here. [default: standard output]", "FILE")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy a column of DATA. Repeatable.")
@click.option("--probabilities", is_flag=True, help="Add each class's probability.")
@click.option("--error-bars", is_flag=True, help="Add standard errors from shot noise.")
@shared.backend_options()
@shared.checkpoint_option
@shared.dialect_options
@shared.json_option
def predict(model: Path, data: Path, **options: Any) -> None:
    """Print a model's prediction for each row of a table, as CSV.

    Columns are matched by name, or by position without a header; the target may be among them.
    It runs on the exact simulator unless you name a backend. With an IBM one, a model that was
    fitted to a chip runs on that chip.
    """
    write_predictions(model, data, options)


@click.command()
@click.argument("model", type=shared.FILE)
@click.argument("data", type=shared.FILE)
@shared.out_option("Save the new model here. [default: MODEL's name + -refit]")
@click.option("--target", metavar="COLUMN", help="[default: as in training]")
@shared.backend_options()
@shared.row_options
@shared.wait_option
@shared.checkpoint_option
@shared.plots_option
@shared.dialect_options
@shared.json_option
def refit(model: Path, data: Path, **options: Any) -> None:
    """Fit a model's observables to a backend's noise, in one job.

    The angles stay. With the table that it was trained on, the same quarter is held out.
    """
    options["out"] = options["out"] or shared.unused_name(model.parent, f"{model.stem}-refit")
    _check_outputs(options, data)
    train(refit_lesson(model, data, options), options)


@click.command()
@click.argument("files", nargs=-1, required=True, type=shared.FILE, metavar="[MODEL] DATA")
@click.option("--refit", is_flag=True, help="With MODEL: the cost of a refit.")
@shared.column_options
@shared.backend_options()
@shared.row_options
@shared.model_options
@shared.dialect_options
@shared.json_option
def cost(files: tuple[Path, ...], refit: bool, **options: Any) -> None:
    """Say what a command would spend, and send no job.

    With DATA it prices `fit`, and with MODEL DATA it prices `predict`, under the same options.
    """
    *model, data = files
    if len(model) > 1 or (refit and not model):
        raise click.UsageError("Give DATA, or MODEL DATA; --refit needs both.")
    idle = ["task", "ignore", "categorical", "numeric", *shared.MODEL_ARGUMENTS]
    idle += [] if refit else ["target", "max_shots", "max_rows", "all_rows"]
    for option in cost.params if model else ():
        if option.name in idle and options[option.name] not in (None, False, ()):
            raise click.UsageError(f"{option.opts[0]} does not apply here, with a MODEL.")
    if model and not refit:
        predicting.price(model[0], data, options)
    elif refit:
        training.price(training.refit_lesson(model[0], data, options), options)
    else:
        training.price(training.new_lesson(data, options), options)


@click.command()
@click.argument("name", type=click.Choice(DEMOS), default=DEMOS[0], metavar="[DATA_SET]")
@shared.out_option("Save the model here.")
@shared.backend_options("aer_shots")
@shared.row_options
@shared.wait_option
@shared.fresh_option
@shared.plots_option
@shared.json_option
def demo(name: str, **options: Any) -> None:
    """Learn observables for a data set that scikit-learn embeds.

    DATA_SET is wine (the default), iris, breast_cancer, digits or diabetes. A backend that
    samples takes 256 shots a circuit, unless you set --shots or a cap.
    """
    _check_outputs(options)
    bunch = getattr(datasets, f"load_{name}")(as_frame=True)
    if "target_names" in bunch:
        bunch.frame["target"] = bunch.target_names[bunch.target]
    task = "classification" if "target_names" in bunch else "regression"
    lesson = new_lesson(bunch.frame, options | {"target": "target", "task": task})
    budgets = shared.chosen(options, ("shots", "max_shots", "max_qpu_seconds"))
    if not budgets and not get_profile(options["backend"]).exact:
        lesson.estimator.set_params(shots=256)
    train(lesson._replace(origin=f"scikit-learn's {name}"), options)
    if not options["as_json"]:
        click.echo("\nNow with your own table: learnobs fit DATA --target COLUMN --out model.json")


def _check_outputs(options: shared.Options, *inputs: Path) -> None:
    if options["out"] is not None:
        shared.check_model_output(options["out"], inputs)
    if options["plots"] is not None:
        shared.check_folder(options["plots"])
