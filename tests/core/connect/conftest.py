import pytest

from trio_collective._core.connect import address, attempt


@pytest.fixture
def far_apart(monkeypatch):
    """Have the fake hosts count as other machines, though their addresses are inside 127/8."""

    def is_loopback(host):
        return address.is_loopback(host) and not host.startswith("127.1.")

    monkeypatch.setattr(attempt, "is_loopback", is_loopback)
