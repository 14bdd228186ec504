import os
import subprocess
import sys
from pathlib import Path

import pytest

from qiskit_learnobs import __version__
from qiskit_learnobs.cli import main
from tests.cli.commands import beside_the_plants, invoke, refusal, report, run  # noqa: F401

HEAVY = {"numpy", "pandas", "qiskit", "sklearn", "matplotlib", "torch"}


def in_a_new_process(*arguments, **environment):
    """The result, and the packages that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "qiskit_learnobs", *arguments]
    result = subprocess.run(command, capture_output=True, env=os.environ | environment)
    lines = result.stderr.decode().splitlines()
    return result, {line.split("|")[-1].strip() for line in lines if line.startswith("import time")}


def test_help_imports_nothing_heavy():
    result, imported = in_a_new_process("--help")
    assert all(name.encode() in result.stdout for name in main.commands)
    assert "click" in imported
    assert imported & HEAVY == set()


def test_a_bad_file_is_refused_before_qiskit_loads():
    Path("book.xlsx").write_bytes(b"PK\x03\x04\x00\x00")
    result, imported = in_a_new_process("fit", "book.xlsx")
    assert (result.returncode, imported & HEAVY) == (1, {"numpy", "pandas"})
    assert b"save it as CSV" in result.stderr


def test_predict_in_a_new_process_writes_utf8_in_any_locale():
    Path("plants.csv").write_text(Path("plants.csv").read_text().replace("oak", "дуб"), "utf-8")
    run("fit plants.csv --out m.json")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result, _ = in_a_new_process("predict", "m.json", "plants.csv", **ascii_only)
    assert result.stdout.decode() == "prediction\n" + "дуб\n'=1+1\n" * 12


def test_version_and_usage():
    assert __version__ in run("--version").stdout
    assert "Commands:" in invoke("").output
    assert "No such command" in refusal("fitt")
    assert "does not apply" in refusal("cost model.json plants.csv --solver gradient")


def test_text_from_a_file_cannot_steer_the_terminal():
    Path("plants.csv").write_text(Path("plants.csv").read_text().replace("kind", "k\x1b[2Jind"))
    assert "k\\x1b[2Jind" in run("fit plants.csv").stdout
    assert "k\\x1b[2Jind" in refusal("fit plants.csv --target other")


def test_debugging_shows_the_exception(monkeypatch):
    monkeypatch.setenv("LEARNOBS_DEBUG", "1")
    with pytest.raises(ValueError, match="Unknown column"):
        invoke("fit plants.csv --target other")


def test_backends_lists_the_users_profiles_too():
    Path("backends.yaml").write_text("mine:\n  kind: aer\n  shots: 77\n")
    assert "aer [77 shots]" in run("backends").stdout
    listed = report("backends")["backends"]
    assert (listed["mine"]["shots"], listed["ibm_batch"]["mode"]) == (77, "batch")
    Path("backends.yaml").write_text("mine:\n  kind: aer\n  shot: 77\n")
    assert "'shots'" in refusal("backends")
