import functools
import logging
import os
import subprocess
import sys

import numpy as np
import pytest
import trio
import trio.testing

from trio_collective.testing import FakeNetwork, run_ranks, simulated
from trio_collective.testing._simulated import current_seed

from . import traced
from .hosts import fake_hosts

pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def no_seed_from_outside(monkeypatch):
    monkeypatch.delenv("TRIO_COLLECTIVE_SEED", raising=False)


async def order_of_tasks():
    order = []

    async def note(number):
        await trio.sleep(1)
        order.append(number)

    async with trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(note, number)
    return tuple(order)


async def luck_of(network):
    async with fake_hosts(network) as hosts:
        client, _ = await hosts.pair()
        return tuple(client.send_nowait(bytes(100)) for _ in range(100))


def test_the_seed_decides_the_order_of_tasks():
    orders = [simulated([seed])(order_of_tasks) for seed in (1, 2, -1, 1)]
    assert len(set(orders)) == 3 and orders[0] == orders[3]


def test_a_network_takes_the_runs_seed_unless_it_has_one():
    def lucks(network):
        return {simulated([seed])(luck_of, network) for seed in range(3)}

    assert len(lucks(FakeNetwork())) == 3
    assert len(lucks(FakeNetwork(seed=9))) == 1
    assert trio.run(luck_of, FakeNetwork()) == trio.run(luck_of, FakeNetwork(seed=0))


def test_the_same_seed_gives_the_same_trace_and_others_differ():
    first, second = (
        [repr(simulated([seed])(traced.trace_a_run)) for seed in range(8)] for _ in range(2)
    )
    assert first == second
    assert len(set(first)) == 8
    assert all("PeerClosed" in trace for trace in first)


def test_a_seed_does_not_depend_on_those_before_it():
    shared = functools.partial(traced.trace_a_run, traced.new_network())
    clock = trio.testing.MockClock(autojump_threshold=0)
    assert simulated(range(4))(shared, clock=clock) == simulated([3])(traced.trace_a_run)


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_another_process_replays_a_seed(hash_seed):
    replay = subprocess.run(
        [sys.executable, traced.__file__],
        env={**os.environ, "TRIO_COLLECTIVE_SEED": "123", "PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
        check=True,
    )
    assert replay.stdout == f"{simulated([123])(traced.trace_a_run)}\n"


def test_the_first_failure_ends_the_runs_and_names_its_seed(monkeypatch):
    ran = []

    async def main():
        ran.append(current_seed.get())
        assert ran[-1] != 3

    with pytest.raises(AssertionError, match="TRIO_COLLECTIVE_SEED=3"):
        simulated(range(10))(main)
    monkeypatch.setenv("TRIO_COLLECTIVE_SEED", "77")
    simulated(range(10))(main)
    assert ran == [0, 1, 2, 3, 77]


def test_the_failing_seeds_log_stands_apart(caplog):
    async def main(mesh):
        await trio.sleep(2 + mesh.rank)
        logging.getLogger("service").warning("in run %d", current_seed.get())
        assert (current_seed.get(), mesh.rank) != (17, 1)

    factory = logging.getLogRecordFactory()
    with pytest.raises(AssertionError) as caught:
        simulated(range(15, 20))(run_ranks, 2, main)
    assert caught.value.__notes__[-2].splitlines() == [
        "the log of seed 17 alone:",
        "  2.000 s rank0 WARNING in run 17",
        "  3.000 s rank1 WARNING in run 17",
    ]
    assert len(caplog.messages) == 6 and logging.getLogRecordFactory() is factory


def test_a_clock_that_cannot_be_rewound_is_named(monkeypatch):
    clock = trio.testing.MockClock(autojump_threshold=0)
    monkeypatch.setattr(trio.testing.MockClock, "__init__", lambda self: None)
    with pytest.raises(RuntimeError, match="cannot rewind the MockClock of trio"):
        simulated([1, 2])(order_of_tasks, clock=clock)


def test_the_scheduler_is_left_as_it_was_found():
    scheduler = trio._core._run
    before = scheduler._r.getstate(), scheduler._ALLOW_DETERMINISTIC_SCHEDULING
    simulated([1])(order_of_tasks)
    assert (scheduler._r.getstate(), scheduler._ALLOW_DETERMINISTIC_SCHEDULING) == before


def test_a_trio_that_cannot_be_seeded_is_named(monkeypatch):
    monkeypatch.delattr(trio._core._run, "_r")
    with pytest.raises(RuntimeError, match="cannot seed the scheduler of trio"):
        simulated([1])(order_of_tasks)


def test_under_pytest_trio(pytester):
    pytester.makepyfile("""
        import pytest, trio
        from trio_collective.testing import simulated

        seeds = pytest.mark.trio(run=simulated(range(3)))

        @seeds
        async def test_clock(autojump_clock):
            assert trio.lowlevel.current_clock() is autojump_clock
            assert trio.current_time() == 0
            await trio.sleep(3600)

        @seeds
        async def test_stuck():
            await trio.sleep_forever()

        @seeds
        async def test_fixture(nursery):
            pass
    """)
    result = pytester.runpytest_subprocess("-o", "trio_mode=true", "--tb=short")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        [
            "E*RuntimeError: this test can never finish*",
            "*in test_stuck: await trio.sleep_forever()",
            "*TRIO_COLLECTIVE_SEED=0",
            "E*cannot use the trio fixture 'nursery'*",
        ]
    )


def test_bad_input(monkeypatch):
    with pytest.raises(TypeError, match=r"range\(100\)"):
        simulated(100)
    with pytest.raises(TypeError, match="must be an int"):
        simulated("12")
    with pytest.raises(ValueError, match="empty"):
        simulated([])
    with pytest.raises(TypeError, match="MockClock"):
        simulated([1])(order_of_tasks, clock=object())
    monkeypatch.setenv("TRIO_COLLECTIVE_SEED", "twelve")
    with pytest.raises(ValueError, match="TRIO_COLLECTIVE_SEED must be an integer"):
        simulated([1])(order_of_tasks)


def test_numpy_ints_serve_as_seeds():
    def order(seeds):
        return simulated(seeds)(order_of_tasks)

    assert order(np.arange(5, 6)) == order([5]) != order([6])
