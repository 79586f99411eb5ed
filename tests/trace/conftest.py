import pytest


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """The directory in which every mesh of the test records."""
    monkeypatch.setenv("TRIO_COLLECTIVE_TRACE", str(tmp_path / "traces"))
    return tmp_path / "traces"
