import re

import numpy
import pytest
import trio

from docs.examples import scheduling_loop
from trio_collective import PeerClosed, causes
from trio_collective._core.engine.hooks import identity
from trio_collective.testing import FakeNetwork, open_cluster

from ...cli.support import linux_only
from ...trace.support import merged
from .support import for_each_seed, processes


def test_a_stop_at_any_moment_ends_every_rank_after_the_same_round(monkeypatch):
    taken, take_ready = [], scheduling_loop.take_ready

    async def record(*args):
        requests = await take_ready(*args)
        taken.extend(request.id for request in requests)
        return requests

    monkeypatch.setattr(scheduling_loop, "take_ready", record)

    async def scenario(luck):
        taken.clear()
        stops = [trio.Event() for _ in range(4)]
        async with open_cluster(4, network=FakeNetwork(latency=(0.001, 0.01))) as cluster:
            for rank, stop in enumerate(stops):
                cluster.start(scheduling_loop.serve, stop, ranks=[rank])
            await trio.sleep(luck.uniform(0, 0.35))
            luck.choice(stops).set()
            outcomes = await cluster.outcomes()

        assert [outcome.error for outcome in outcomes] == [None] * 4
        a, partner_of_a, b, partner_of_b = (outcome.value for outcome in outcomes)
        assert (a, b) == (partner_of_a, partner_of_b)
        assert a.rounds == b.rounds
        assert sorted(a.finished + a.unfinished + b.finished + b.unfinished) == taken
        return a

    summaries = for_each_seed(range(40), scenario)
    if len(summaries) > 1:
        assert any(summary.rounds == 0 for summary in summaries), "no stop came while joining"
        assert any(summary.finished and summary.unfinished for summary in summaries)


async def test_the_survivors_of_a_crash_name_the_dead_rank(autojump_clock):
    async with open_cluster(4) as cluster:
        cluster.start(scheduling_loop.serve, trio.Event())
        await cluster.wait_connected()
        await trio.sleep(0.1)
        cluster.crash(3)
        *survivors, _ = await cluster.outcomes()

    for outcome in survivors:
        assert [(type(c), c.rank) for c in causes(outcome.error)] == [(PeerClosed, 3)]


async def test_an_idle_engine_rests_yet_takes_a_request_at_once(autojump_clock, monkeypatch):
    stop = trio.Event()

    async def one_late_request(front_door):
        await trio.sleep(10.1)
        priority = scheduling_loop.Priority.BATCH
        await front_door.send(scheduling_loop.Request(0, priority, numpy.arange(8), new_tokens=2))
        await trio.sleep(0.01)
        stop.set()

    monkeypatch.setattr(scheduling_loop, "invent_requests", one_late_request)
    async with open_cluster(2) as cluster:
        cluster.start(scheduling_loop.serve, stop)
        leader, _ = await cluster.outcomes()
    assert leader.value.finished == [0] and leader.value.rounds < 25


async def test_a_trace_names_the_slow_rank(autojump_clock, monkeypatch, tmp_path):
    step, stop = scheduling_loop.Shard.step, trio.Event()

    async def slow_on_rank_3(shard, padded_size):
        await trio.sleep(0.05 * (identity.get()[0] == "rank3"))
        return await step(shard, padded_size)

    monkeypatch.setattr(scheduling_loop.Shard, "step", slow_on_rank_3)
    monkeypatch.setenv("TRIO_COLLECTIVE_TRACE", str(tmp_path))
    async with open_cluster(4, network=FakeNetwork(latency=(0, 0.0002))) as cluster:
        cluster.start(scheduling_loop.serve, stop)
        await trio.sleep(1)
        stop.set()
    (worst, seconds), *others = merged(tmp_path)[0].delays
    assert worst.startswith("rank 3 ") and seconds > 10 * sum(time for _, time in others)


async def test_an_odd_number_of_ranks_is_refused(autojump_clock):
    with pytest.RaisesGroup(pytest.RaisesExc(ValueError, match="3 ranks do not make replicas")):
        async with open_cluster(3) as cluster:
            cluster.start(scheduling_loop.serve, trio.Event())


@linux_only
def test_sigterm_to_one_process_ends_all_after_the_same_round():
    with processes(scheduling_loop, 4) as engine:
        engine.wait_for(3, "finished request 5\n")
        engine.ranks[3].terminate()
        logs = engine.last_logs()

    ends = [re.search(r"stopped after (\d+) rounds; unfinished: (.*)", log) for log in logs]
    assert len({end[1] for end in ends}) == 1
    assert (ends[0][2], ends[2][2]) == (ends[1][2], ends[3][2])
