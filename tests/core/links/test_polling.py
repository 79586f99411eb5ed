"""A poll is bounded, stops while it does not pay, and runs only between processes."""

import os
from types import SimpleNamespace

import pytest

from trio_collective._core.links import polling

from ...cli.support import complete, linux_only, ranks
from ..transports import EVERY


@pytest.fixture
def clock(monkeypatch):
    """Each yield of the core takes `clock.step` seconds, and nothing else takes any."""
    clock = SimpleNamespace(now=1.0, step=1e-6)

    def yield_cpu():
        clock.now += clock.step

    monkeypatch.setattr(polling, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(polling, "_yield_cpu", yield_cpu)
    return clock


def wait(poller, clock, *, comes, frames=1):
    """Return for how long each turn of a poll held the event loop; None if there was no poll."""
    if not poller.begin(frames):
        return None
    holds = []
    while True:
        began = clock.now
        hit = poller.spin(lambda: comes)
        holds.append(clock.now - began)
        if hit or not poller.another_turn():
            poller.end(hit=hit)
            return holds


def waits_sat_out(poller, clock, *, comes):
    return next(count for count in range(1000) if wait(poller, clock, comes=comes))


@pytest.mark.parametrize("seconds_a_look", [0.5e-6, 1e-6, 3e-6, 20e-6])
def test_a_poll_that_finds_nothing_lets_the_loop_turn_and_soon_ends(clock, seconds_a_look):
    clock.step = seconds_a_look
    holds = wait(polling.Poller(rivals=0), clock, comes=False)
    assert max(holds) < 100e-6 < sum(holds) < 600e-6


@pytest.mark.parametrize("seconds_a_look", [1e-6, 3e-6, 20e-6])
def test_a_poll_with_looks_to_spare_uses_most_of_its_time(clock, seconds_a_look):
    clock.step = seconds_a_look
    assert sum(wait(polling.Poller(rivals=0), clock, comes=False)) > 400e-6


@pytest.mark.parametrize("rivals", [1, 3])
def test_a_poll_outlasts_the_steps_of_ranks_on_its_core(clock, rivals):
    clock.step = 300e-6
    assert len(wait(polling.Poller(rivals), clock, comes=False)) > 10


def test_one_wait_polls_at_a_time(clock):
    poller = polling.Poller(rivals=0)
    assert [poller.begin(1), poller.begin(1)] == [True, False]


def test_misses_back_off_and_hits_bring_polling_back(clock):
    poller = polling.Poller(rivals=0)
    gaps = [waits_sat_out(poller, clock, comes=False) for _ in range(10)]
    assert gaps == sorted(gaps)
    assert (gaps[0], gaps[-1]) == (0, gaps[-2])
    assert waits_sat_out(poller, clock, comes=True) == gaps[-1] > 30
    assert all(wait(poller, clock, comes=True) for _ in range(10))
    assert waits_sat_out(poller, clock, comes=False) == 0


def test_yielding_to_a_busy_process_soon_takes_little_of_the_time(clock):
    poller, clock.step, lost = polling.Poller(rivals=0), 0.004, 0
    for _ in range(30_000):
        clock.now += 100e-6
        lost += sum(wait(poller, clock, comes=True) or [])
    assert 0 < lost < 0.03 * clock.now


def test_a_rare_slow_yield_does_not_stop_polling_that_pays(clock):
    poller = polling.Poller(rivals=0)
    for number in range(1, 5000):
        clock.step = 1e-6 if number % 1000 else 0.004
        assert wait(poller, clock, comes=True)


def test_yielding_to_other_ranks_is_no_loss(clock):
    poller, clock.step = polling.Poller(rivals=63), 0.004
    assert all(wait(poller, clock, comes=True) for _ in range(100))


def test_ranks_that_crowd_a_core_may_each_take_longer(clock):
    def always_polls(ranks_on_core):
        poller = polling.Poller(rivals=ranks_on_core - 1)
        clock.step = 280e-6 * ranks_on_core
        return all(wait(poller, clock, comes=True) for _ in range(100))

    assert always_polls(16)
    assert not always_polls(8)


def test_other_ranks_may_take_longer_over_more_frames(clock):
    def always_polls(frames):
        poller = polling.Poller(rivals=3)
        return all(wait(poller, clock, comes=True, frames=frames) for _ in range(100))

    clock.step = 0.0015
    assert always_polls(frames=7)
    assert not always_polls(frames=1)


@linux_only
@pytest.mark.parametrize(("cores", "rivals"), [(2, 0), (1, 1)])
def test_pinned_processes_poll_by_whether_they_share_a_core(cores, rivals):
    if len(os.sched_getaffinity(0)) < cores:
        pytest.skip("needs two cores")
    source = f"""
        import trio
        from unittest import mock
        from trio_collective import join_mesh
        from trio_collective._core.links.polling import Poller

        async def main():
            async with join_mesh() as mesh:
                await mesh.world.barrier()

        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank % {cores}]])
        with mock.patch.object(
            Poller, "__init__", autospec=True, side_effect=Poller.__init__
        ) as made:
            trio.run(main)
        print(made.call_args.args[1])
    """
    lines = complete(ranks(2, source)).stdout.splitlines()
    assert sorted(lines) == [f"[0] {rivals}", f"[1] {rivals}"]


@pytest.mark.parametrize("name", ["fake", "tcp", "rings"])
def test_ranks_in_one_process_do_not_poll(monkeypatch, name):
    async def body(mesh):
        return await mesh.world.all_gather(b"x")

    monkeypatch.setattr(polling.Poller, "begin", lambda *_: pytest.fail("it polled"))
    assert EVERY[name]().run(2, body) == [[b"x", b"x"]] * 2


@linux_only
@pytest.mark.parametrize(
    ("prepare", "polls"),
    [
        pytest.param("pass", True, id="as they are"),
        pytest.param("os.getpid = lambda: 1", True, id="each is pid 1, as in two containers"),
        pytest.param("processors._quotas = lambda: [64_000]", True, id="under an ample quota"),
        pytest.param("processors._quotas = lambda: [500]", False, id="but not under a short one"),
    ],
)
def test_ranks_in_separate_processes_do(prepare, polls):
    source = f"""
        import trio
        from unittest import mock
        from trio_collective import join_mesh
        from trio_collective._core.links import processors
        from trio_collective._core.links.polling import Poller

        async def main():
            async with join_mesh() as mesh:
                with mock.patch.object(Poller, "begin", return_value=False) as begin:
                    await mesh.world.barrier()
                print(begin.called)

        {prepare}
        trio.run(main)
    """
    lines = sorted(complete(ranks(2, source)).stdout.splitlines())
    assert lines == [f"[0] {polls}", f"[1] {polls}"]
