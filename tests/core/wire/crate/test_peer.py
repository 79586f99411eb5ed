"""Where the Rust peer comes from, and when its tests may skip."""

import sys
from pathlib import Path

import pytest

from . import peer


def test_the_variable_names_the_binary(monkeypatch):
    monkeypatch.setenv(peer.VARIABLE, sys.executable)
    assert peer.find_peer() == Path(sys.executable).resolve()


def test_a_variable_that_names_no_program_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv(peer.VARIABLE, str(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError, match=peer.VARIABLE):
        peer.find_peer()


def test_there_is_no_peer_without_its_source(monkeypatch, tmp_path):
    monkeypatch.delenv(peer.VARIABLE, raising=False)
    monkeypatch.setattr(peer, "BUILD", tmp_path / "absent")
    assert peer.find_peer() is None


def test_there_is_no_peer_without_rustc(monkeypatch, tmp_path):
    monkeypatch.delenv(peer.VARIABLE, raising=False)
    monkeypatch.setattr(peer, "BUILD", Path(__file__))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert peer.find_peer() is None
