"""Random faults, after which every history must be linearizable and the team must serve.

model.py is fast, and says what it leaves out. `disturbed` runs everything but the kernel's sockets:
`python -m tests.replica.test_simulation FIRST_SEED COUNT` runs more seeds of it.
"""

import logging
import random
import sys
from unittest import mock

import pytest
import trio

from trio_collective import ResultLost, Settings, open_replica
from trio_collective.testing import FakeNetwork, open_cluster, simulated

from . import history, model, safeguards

long = pytest.mark.long


@pytest.mark.parametrize("seeds", [range(200), pytest.param(range(200, 4000), marks=long)], ids=str)
def test_the_protocol_keeps_its_promises(seeds):
    counts = model.run_seeds(seeds)
    rare = ["ResultLost", "members ended by apply", "wiped disks", "crashes inside writes"]
    assert all(counts[what] for what in rare) and counts["commands"] > 5 * len(seeds)


@long
@pytest.mark.parametrize("safeguard", safeguards.EDITS)
def test_the_simulator_misses_each_safeguard(safeguard):
    found = safeguards.first_failure(safeguard, range(20_000))
    assert found is not None and isinstance(found[1], AssertionError)


def calls(*steps):
    """A history from steps such as "begin a" and ("a", its result). "read" is a `catch_up`."""
    made, running = history.History(), {}
    for step in steps:
        if isinstance(step, str):
            name = step.removeprefix("begin ")
            running[name] = made.begin(None if name == "read" else name)
        else:
            made.end(running[step[0]], step[1])
    return made


@pytest.mark.parametrize(
    ("steps", "final", "words"),
    [
        (["begin a", ("a", 0)], [], "is lost"),
        (["begin a"], ["a", "a"], "twice"),
        (["begin a", ("a", 1), "begin b", ("b", 0)], ["b", "a"], "missed it"),
        (["begin a", ("a", 0), "begin read", ("read", [])], ["a"], "missed it"),
        (["begin read", ("read", ["a"]), "begin a"], ["a"], "missed it"),
        (["begin a", "begin b", "begin read", ("read", ["b"])], ["a", "b"], "no prefix"),
        (["begin a", ("a", history.Refused())], ["a"], "run again"),
    ],
)
def test_the_check_refuses_a_history_that_is_not_linearizable(steps, final, words):
    with pytest.raises(AssertionError, match=words):
        calls(*steps).check(final)


async def disturbed(seed):
    luck, made, replicas = random.Random(seed), history.History(), {}
    size, settings = luck.choice([3, 3, 4]), Settings(liveness=luck.choice([2, 30]))

    async def client(replica):
        while True:
            await trio.sleep(luck.uniform(0, luck.choice([0.001, 0.01, 8])))
            if luck.random() < 0.3:
                call = made.begin()
                await replica.catch_up()
                made.end(call, list(replica.state))
                continue
            call = made.begin(f"{luck.choice(['a'] * 9 + ['bad'])}{len(made.calls)}")
            with trio.move_on_after(luck.choice([0.003, 1000, 1000, 1000])):
                try:
                    made.end(call, await replica.submit(call.command))
                except (history.Refused, ResultLost) as error:
                    made.end(call, error)

    async def member(rank):
        where = cluster.address(rank), voters, cluster.directory(rank)
        options = {"state": [], "apply": history.apply, "settings": settings, "timeout": 10_000}
        while True:
            async with open_replica(*where, **options) as replicas[rank]:
                with trio.move_on_after(luck.expovariate(1 / 60)) as stay:
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(client, replicas[rank])
                        await is_over.wait()
                        stay.deadline = float("inf")
                        nursery.cancel_scope.cancel()
                if is_over.is_set():
                    await all_are_over.wait()
                    await replicas[rank].catch_up()
                    finals.append(replicas[rank].state)
                    await trio.sleep_forever()

    is_over, all_are_over, finals = trio.Event(), trio.Event(), []
    async with open_cluster(size, network=FakeNetwork(latency=(0, 0.003))) as cluster:
        voters = [cluster.address(rank) for rank in range(3)]
        for rank in range(size):
            cluster.start(member, rank, ranks=[rank])
        await cluster.disturb(luck.choice([0.2, 20]))
        await cluster.wait_connected()
        # Every voter now has its record, so one disk may go. Then the power does.
        cluster.crash(victim := luck.randrange(size))
        await trio.sleep(0.001)
        for file in cluster.directory(victim).iterdir():
            file.unlink()
        await trio.sleep(luck.uniform(0, 0.1))
        for rank in range(size):
            cluster.restart(rank)
        await cluster.disturb(luck.choice([1, 40]))
        is_over.set()
        await trio.sleep(1)
        all_are_over.set()
        with trio.fail_after(200):
            while len(finals) < size:  # noqa: ASYNC110
                await trio.sleep(1)
        for rank in range(size):
            cluster.crash(rank)
    assert finals == finals[:1] * size
    made.check(finals[0])
    return len(made.finished)


def run_disturbed(seeds):
    with mock.patch("trio_collective._replica.log._LEAST_BYTES", 200):
        return sum(simulated([seed])(disturbed, seed) for seed in seeds)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 40), marks=long)], ids=str)
def test_the_whole_stack_keeps_its_promises(seeds):
    assert run_disturbed(seeds) > 3 * len(seeds)


if __name__ == "__main__":
    logging.getLogger().addHandler(logging.NullHandler())
    first, count = map(int, sys.argv[1:])
    print(f"{run_disturbed(range(first, first + count)):,} calls in {count:,} seeds passed")
