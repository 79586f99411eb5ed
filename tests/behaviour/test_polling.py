"""A poll is bounded, backs off while it does not pay, and runs only between processes."""

import itertools
from types import SimpleNamespace

import pytest

from trio_collective._engine import polling

from ..cli.support import complete, ranks


class Socket:
    """Stands in for a channel and its link, and counts the looks at it."""

    def __init__(self, *, has_data):
        self.link, self.has_data, self.looks = self, has_data, 0

    def readable(self, timeout):
        assert timeout == 0
        self.looks += 1
        return self.has_data


@pytest.fixture
def clock(monkeypatch):
    """Each yield of the core takes `clock.step` seconds, and nothing else takes any."""
    clock = SimpleNamespace(now=0, step=0)

    def yield_cpu():
        clock.now += clock.step

    monkeypatch.setattr(polling, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(polling, "_yield_cpu", yield_cpu)
    return clock


def waits_sat_out(poller, socket):
    """How many waits pass before the poller next looks at the socket."""
    before = socket.looks
    for waits in range(1000):
        poller.poll([socket])
        if socket.looks > before:
            return waits
    pytest.fail("it never polled again")


@pytest.mark.parametrize(("step", "yields"), [(0, 100), (0.0015, 2)], ids=["looks", "seconds"])
def test_a_poll_that_finds_nothing_is_bounded(clock, step, yields):
    clock.step, silent = step, Socket(has_data=False)
    assert not polling.Poller().poll([Socket(has_data=True), silent])
    assert silent.looks == yields + 1


def test_misses_back_off_and_hits_bring_polling_back(clock):
    poller, silent, busy = polling.Poller(), Socket(has_data=False), Socket(has_data=True)
    gaps = [waits_sat_out(poller, silent) for _ in range(10)]
    assert gaps == [0, 0, 1, 3, 7, 15, 31, 63, 64, 64]

    assert waits_sat_out(poller, busy) == 64
    assert all(map(poller.poll, itertools.repeat([busy], 7)))
    assert [waits_sat_out(poller, silent) for _ in range(3)] == [0, 0, 1]


def test_ranks_in_one_process_do_not_poll(transport):
    async def body(mesh):
        return mesh._engine.poller.enabled

    assert transport.run(2, body) == [False, False]


def test_ranks_in_separate_processes_do():
    source = """
        import trio
        from trio_collective import join_mesh

        async def main():
            async with join_mesh() as mesh:
                print(mesh._engine.poller.enabled)

        trio.run(main)
    """
    assert sorted(complete(ranks(2, source)).stdout.splitlines()) == ["[0] True", "[1] True"]
