from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.standin.plugin"]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets in ../shared/data are not beside this checkout")
    return folder
