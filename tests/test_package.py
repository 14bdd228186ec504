import io
import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import pytest

from qiskit_learnobs.errors import require_extra
from qiskit_learnobs.files import read_json
from qiskit_learnobs.progress import progress_bar


def test_a_default_fit_loads_neither_torch_matplotlib_nor_the_ibm_client():
    program = (
        "import sys; from qiskit_learnobs import *; "
        "QNNClassifier().fit([[0], [1]], [0, 1]).predict([[1]]); "
        "print(sorted({'torch', 'matplotlib', 'qiskit_ibm_runtime'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_no_file_imports_its_caller_even_for_types():
    graph = grimp.build_graph("qiskit_learnobs", cache_dir=None)
    files = {module for module in graph.modules if not graph.find_children(module)}
    imports = {file: graph.find_modules_directly_imported_by(file) & files for file in files}
    assert len(list(TopologicalSorter(imports).static_order())) == len(files)


def test_a_missing_extra_is_named_with_its_install_command():
    with pytest.raises(ImportError, match=r'pip install "\.\[speech\]"'):
        require_extra("a_module_that_is_not_installed", "speech")


@pytest.mark.parametrize(
    ("members", "shown"),
    [({}, False), ({"isatty": lambda _: True}, True), ({"__module__": "ipykernel.iostream"}, True)],
    ids=["pipe", "terminal", "notebook"],
)
def test_where_progress_shows(monkeypatch, members, shown):
    stream = type("Stream", (io.StringIO,), members)()
    monkeypatch.setattr(sys, "stderr", stream)
    with progress_bar("Training", 2, delay=0) as bar:
        bar.update()
    assert ("Training" in stream.getvalue()) == shown


def test_brackets_in_text_are_not_nesting(tmp_path):
    path = tmp_path / "file.json"
    path.write_text('["\\\\", "\\"' + "[" * 100 + '"]')
    assert read_json(path, 1000) == ["\\", '"' + "[" * 100]
    with pytest.raises(ValueError, match="larger than"):
        read_json(path, 10)
