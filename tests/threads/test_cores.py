"""The trio thread moves to its caller's core, and pins nothing."""

import itertools
import os
from types import SimpleNamespace

import pytest

from trio_collective import blocking
from trio_collective._threads import cores, gil

from ..cli.support import linux_only
from .test_blocking import until
from .transports import in_threads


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


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    """One that allows cores 0 to 3, has no filter, and keeps each list that it is given."""
    kernel = SimpleNamespace(lists=[{0, 1, 2, 3}], status=tmp_path / "status")
    kernel.status.write_text("NoNewPrivs:\t0\nSeccomp:\t0\nSeccomp_filters:\t0\n")
    monkeypatch.setattr(cores, "Path", lambda _: kernel.status)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: kernel.lists[-1])
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, allowed: kernel.lists.append(allowed))
    return kernel


@linux_only
def test_a_move_goes_only_to_an_allowed_core_and_then_allows_the_others_again(kernel):
    cores._move_to(2)
    cores._move_to(4)
    assert kernel.lists == [{0, 1, 2, 3}, {2}, {0, 1, 2, 3}]


@linux_only
def test_cores_that_are_set_from_outside_during_a_move_stay(kernel, monkeypatch):
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, own: kernel.lists.extend([own, {0, 1}]))
    cores._move_to(2)
    assert kernel.lists == [{0, 1, 2, 3}, {2}, {0, 1}]


@linux_only
def test_no_move_is_tried_under_a_seccomp_filter(kernel):
    kernel.status.write_text("NoNewPrivs:\t1\nSeccomp:\t2\nSeccomp_filters:\t1\n")
    cores._move_to(2)
    assert kernel.lists == [{0, 1, 2, 3}]


@linux_only
def test_a_real_move_leaves_the_allowed_cores_as_they_were():
    def move():
        for core in (*allowed, max(allowed) + 1):
            cores._move_to(core)
            assert os.sched_getaffinity(0) == allowed
            assert cores.current_core() in allowed

    allowed = os.sched_getaffinity(0)
    # Not on this thread, since the kernel remembers its list, and later tests would inherit that.
    assert in_threads(move) == [None]
