"""The trio thread moves to its caller's core, and pins nothing."""

import itertools
import os

import pytest

from trio_collective import blocking
from trio_collective._threads import cores, gil

from ..cli.support import linux_only
from .test_blocking import until


@pytest.fixture
def moves(monkeypatch):
    """Each look at the clock takes a millisecond, and the thread never leaves core 0."""
    monkeypatch.setattr(cores, "current_core", lambda: 0)
    monkeypatch.setattr(cores, "perf_counter", itertools.count(1, 0.001).__next__)
    monkeypatch.setattr(cores, "_move_to", (moves := []).append)
    return moves


def test_moves_that_the_kernel_undoes_become_rare(moves):
    follower = cores.Follower()
    follower.callers_core = 1
    for _ in range(5000):
        follower.follow()
    assert 5 < len(moves) < 15


def test_a_thread_that_is_on_its_callers_core_stays(moves):
    cores.Follower().follow()
    assert moves == []


def test_calls_that_come_back_to_back_bring_the_thread_to_their_core(moves, monkeypatch):
    monkeypatch.setattr(gil, "EXISTS", True)
    monkeypatch.setattr("trio_collective._threads.thread._LINGER", 0.05)
    monkeypatch.setattr("trio_collective._threads.thread.current_core", lambda: 3)
    with blocking.join_mesh(rank=0, size=1) as mesh:
        until(lambda: mesh.world.barrier() or moves)
    assert set(moves) == {3}


@linux_only
def test_a_move_leaves_the_allowed_cores_as_they_were():
    allowed = os.sched_getaffinity(0)
    for core in (*allowed, max(allowed) + 1):
        cores._move_to(core)
        assert os.sched_getaffinity(0) == allowed
        assert cores.current_core() in allowed
