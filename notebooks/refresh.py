"""Run notebooks from top to bottom and store their output: python notebooks/refresh.py [FILE...]"""

import os
import re
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))

_HIDE = """
import sys
from importlib.machinery import PathFinder

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *more):
        return None if name in {} else super().find_spec(name, *more)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""


def execute(path, absent=()):
    """The notebook with fresh output, less progress bars. It must leave no file behind.

    The modules named in ``absent`` cannot be imported, as if they were not installed.
    """
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as name:
        folder = Path(name).resolve()
        places = {"TMPDIR": name, "LEARNOBS_STORE": str(folder / "store")}
        options = {"timeout": 600, "record_timing": False, "coalesce_streams": True}
        client = NotebookClient(notebook, resources={"metadata": {"path": name}}, **options)
        client.extra_arguments = [f"--IPKernelApp.exec_lines={[_HIDE.format(set(absent))]}"]
        client.execute(env=os.environ | places)
        caches = set(folder.glob("torchinductor_*"))  # PyTorch makes one whenever it trains
        if left := sorted(each.name for each in folder.iterdir() if each not in caches):
            raise RuntimeError(f"{path.name} leaves {', '.join(left)} behind.")
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.output_type == "stream":
                text = output.text.replace(f"{folder}/", "")
                output.text = _without_bars(text) if output.name == "stderr" else text
        if "outputs" in cell:
            cell.outputs = [each for each in cell.outputs if each.get("text") != ""]
    return notebook


def _without_bars(text):
    lines = re.split(r"[\r\n]", text.replace("\x1b[A", ""))
    kept = [re.sub(r"^.*\d+%\|.*?\|( \S+)? \[.*?\]", "", line).strip() for line in lines]
    return "".join(f"{line}\n" for line in kept if line)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        start = time.perf_counter()
        nbformat.write(execute(path), path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s")
