"""Every notebook runs with no account, on the extras that it names, and leaves no file behind."""

import re
import tomllib
from importlib import metadata
from pathlib import Path

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from notebooks.refresh import NOTEBOOKS, execute

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def absent_modules(notebook):
    """What is installed here, but not by Jupyter and the extras that the first cell names."""
    extras = re.findall(r"`(\w+)` extra", notebook.cells[0].source)
    wanted = ["ipykernel", *PROJECT["dependencies"]]
    wanted += [each for extra in extras for each in PROJECT["optional-dependencies"][extra]]
    waiting, seen = list(map(Requirement, wanted)), {(PROJECT["name"], "")}
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, metadata.requires(name) or ())
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return [
        module
        for module, names in metadata.packages_distributions().items()
        if not any((canonicalize_name(name), "") in seen for name in names)
    ]


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def check_clean(notebook):
    for output in outputs(notebook):
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        assert not re.search(r"(^|\s)/\w+/|\d%\||\r|Warning|Traceback", text), text


@each_notebook
def test_it_runs_and_draws_the_pictures_that_are_stored(path):
    stored = nbformat.read(path, as_version=4)
    fresh = execute(path, absent_modules(stored))
    check_clean(fresh)
    assert pictures(fresh) == pictures(stored) > 0


@each_notebook
def test_it_is_stored_as_run_from_top_to_bottom(path):
    stored = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in stored.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    check_clean(stored)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("import hypothesis", CellExecutionError, "ModuleNotFoundError"),
        ("open('notes.txt', 'w').close()", RuntimeError, "leaves notes.txt behind"),
    ],
)
def test_an_undeclared_import_or_a_stray_file_is_noticed(tmp_path, code, error, message):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbformat.write(notebook, tmp_path / "careless.ipynb")
    with pytest.raises(error, match=message):
        execute(tmp_path / "careless.ipynb", absent_modules(notebook))
