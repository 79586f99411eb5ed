"""The core's tests that are marked `front_ends`, run again through `blocking` and `asyncio`.

Mark a test if it takes the fixture `transport` or `memory`, and needs nothing of trio's: no virtual
time, nursery or cancel scope. The mark may name the one front end to which the test applies.
"""

import importlib
import pkgutil

import pytest

from ..core import api, engine
from ..core.api import arrays
from ..core.conftest import either_wire, warnings_logged  # noqa: F401
from .transports import Asyncio, Blocking, TrioNames

FRONT_ENDS = {"blocking": Blocking, "asyncio": Asyncio}


def pytest_generate_tests(metafunc):
    names = metafunc.definition.get_closest_marker("front_ends").args or list(FRONT_ENDS)
    metafunc.parametrize("transport", names, indirect=True)


@pytest.fixture
def transport(request, monkeypatch):
    transport = FRONT_ENDS[request.param]()
    if "trio" in request.function.__globals__:
        monkeypatch.setitem(request.function.__globals__, "trio", TrioNames(transport))
    return transport


@pytest.fixture
def memory(transport):
    return transport


def _marked_tests():
    for package in (api, arrays, engine):
        for found in pkgutil.iter_modules(package.__path__):
            # Importing torch is slow, and a tensor crosses threads like any other value.
            if not found.name.startswith("test_") or found.name in ("test_tensors", "test_gloo"):
                continue
            module = importlib.import_module(f"{package.__name__}.{found.name}")
            for name, test in vars(module).items():
                marks = getattr(test, "pytestmark", ()) if name.startswith("test_") else ()
                if any(mark.name == "front_ends" for mark in marks):
                    yield f"{found.name}__{name.removeprefix('test_')}", test


globals().update(_marked_tests())
