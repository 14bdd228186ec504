from pathlib import Path

import pytest

from tests.experiments.paper.voices import record_speakers


@pytest.fixture(scope="session")
def voices(tmp_path_factory):
    return record_speakers(tmp_path_factory.mktemp("voices"))


@pytest.fixture(scope="session")
def stored():
    return Path(__file__).parents[2] / "fixtures" / "paper-format-1"
