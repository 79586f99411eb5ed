import threading

import pytest

_SLOW = ("test_large_groups__", "test_against_numpy__", "test_reduce_", "test_memory__")


def pytest_collection_modifyitems(items):
    """Without --long, the behaviour suite runs here with each test's first parameters only."""
    seen = set()
    for item in items:
        if item.path.name == "test_behaviour.py" and item.path.parent.name == "frontends":
            key = item.originalname, item.callspec.params["transport"]
            if key in seen or item.originalname.startswith(_SLOW):
                item.add_marker(pytest.mark.long)
            seen.add(key)


@pytest.fixture(autouse=True)
def _no_thread_outlives_a_test():
    yield
    assert [t for t in threading.enumerate() if t.name.startswith("trio-collective")] == []
