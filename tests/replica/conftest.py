import pytest


@pytest.fixture
def small_logs(monkeypatch):
    """Snapshots are due after a few commands."""
    monkeypatch.setattr("trio_collective._replica.log._LEAST_BYTES", 200)
