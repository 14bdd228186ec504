import pytest

from tests.standin.ledger import Instance


@pytest.fixture
def lagos(standin):
    """Return the stand-in with a 7-qubit device, which loads quickly and fits several tiles."""
    standin.instances = [Instance("paid", devices=("ibm_lagos",))]
    return standin
