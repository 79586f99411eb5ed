import logging

import pytest

from trio_collective import Settings, Wire

from .transports import EVERY, VIRTUAL
from .valves import Valved


@pytest.fixture(params=EVERY)
def transport(request):
    """Each transport. A test that takes this must not wait for time to pass."""
    return EVERY[request.param]()


@pytest.fixture(params=VIRTUAL)
def virtual(request):
    """Each transport that runs on a virtual clock."""
    return VIRTUAL[request.param]()


@pytest.fixture
def memory():
    """One transport, for what is decided before any byte is sent, or after all have come."""
    return VIRTUAL["memory"]()


@pytest.fixture
def valved():
    return Valved()


@pytest.fixture(params=Wire, ids=lambda wire: wire.value)
def either_wire(request):
    return Settings(wire=request.param)


@pytest.fixture
def warnings_logged(caplog):
    """A function that returns the library's warnings so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "trio_collective" and record.levelno >= logging.WARNING
    ]
