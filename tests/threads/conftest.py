import threading

import pytest

_SLOW = (
    "test_against_numpy_",
    "test_growth_",
    "test_large_groups_",
    "test_memory_",
    "test_reduce_",
)


def pytest_collection_modifyitems(config, items):
    """Without --long, the behaviour suite runs here with each test's first parameters only."""
    if config.getoption("long"):
        return
    seen, kept, left = set(), [], []
    for item in items:
        if item.path.parts[-2:] == ("threads", "test_behaviour.py"):
            key = item.originalname, item.callspec.params["transport"]
            if key in seen or item.originalname.startswith(_SLOW):
                left.append(item)
                continue
            seen.add(key)
        kept.append(item)
    config.hook.pytest_deselected(items=left)
    items[:] = kept


@pytest.fixture(autouse=True)
def _no_thread_outlives_a_test():
    yield
    assert [t for t in threading.enumerate() if t.name.startswith("trio-collective")] == []
