import pytest

from .peer import WHY_MISSING, find_peer


@pytest.fixture(scope="session")
def binary():
    return find_peer() or pytest.skip(WHY_MISSING)
