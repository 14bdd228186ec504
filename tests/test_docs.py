"""Every Python example in the manual runs, page by page, and every link leads somewhere."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^(<!-- not run: .* -->\n+)?```python\n((?s:.*?))^```", re.MULTILINE)


def name(page):
    return page.name


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "example"}
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python")
    for example in examples:
        code = compile("\n" * text.count("\n", 0, example.start(2)) + example[2], str(page), "exec")
        if not example[1]:
            exec(code, namespace)
    plt.close("all")


def anchors(page):
    prose = re.sub(r"^```(?s:.*?)^```", "", page.read_text("utf-8"), flags=re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for file, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
    ):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((file, anchor))
    assert broken == []


@pytest.fixture(scope="module")
def builder():
    pytest.importorskip("torch")
    return runpy.run_path(str(ROOT / "docs" / "build_api.py"))


def test_the_api_reference_is_current(builder):
    assert builder["PAGE"].read_text("utf-8") == builder["page"](), "run python docs/build_api.py"


def test_what_the_manual_and_the_notebooks_import_is_in_the_api_reference(builder):
    public, missing = builder["public_names"](), set()
    for path in [*PAGES, *(ROOT / "notebooks").glob("*.ipynb")]:
        imports = re.findall(
            r"from (qiskit_learnobs[\w.]*) import ([\w, ]+)", path.read_text("utf-8")
        )
        for module, names in imports:
            for each in names.strip().split(", "):
                if each not in public.get(module, ()) and f"{module}.{each}" not in public:
                    missing.add(f"{module}.{each}")
    assert missing == set()
