"""An idle TCP link is kept open through proxies, and that hides no stuck test."""

import math
import threading

import pytest
import trio

from trio_collective import Listener, PeerClosed, Reduce, causes, open_mesh
from trio_collective._core.engine.hooks import keep_open_every
from trio_collective.testing import FakeNetwork, open_cluster, run_ranks

HOUR = 3600
#: The tests' kit turns these messages off, so each rank here turns them on again.
REAL_INTERVAL = keep_open_every.get()


async def proxy(client):
    """Pass bytes to and from rank 0, and hang up when either direction is quiet for a minute."""

    async def pump(source, sink):
        with trio.move_on_after(60) as quiet:
            async for data in source:
                quiet.deadline = trio.current_time() + 60
                await sink.send_all(data)
            return await sink.send_eof()
        nursery.cancel_scope.cancel()

    server = await trio.open_tcp_stream("rank0", 7000)
    async with client, server, trio.open_nursery() as nursery:
        nursery.start_soon(pump, client, server)
        nursery.start_soon(pump, server, client)


async def idle_behind_a_proxy(late_by=0, every=REAL_INTERVAL):
    """Return each rank's sum, or its causes. Rank 1 reaches rank 0 through the proxy."""

    async def rank_main(rank):
        keep_open_every.set(every)
        listener = await Listener.bind(f"rank{rank}", 7000)
        await trio.sleep(1 + late_by * (rank == 2))
        addresses = ["rank3:7000" if rank == 1 else "rank0:7000", "rank1:7000", "rank2:7000"]
        try:
            async with open_mesh(rank, listener, addresses, timeout=HOUR) as mesh:
                await trio.sleep(2 * HOUR)
                return await mesh.world.all_reduce(1, Reduce.SUM)
        except ExceptionGroup as failure:
            return {type(cause) for cause in causes(failure)}

    async def serve_once():
        [listener] = await trio.open_tcp_listeners(7000, host="rank3")
        async with listener:
            await proxy(await listener.accept())

    async with open_cluster(4) as cluster:
        for rank in range(3):
            cluster.start(rank_main, rank, ranks=[rank])
        cluster.start(serve_once, ranks=[3])
        return [outcome.value for outcome in await cluster.outcomes()][:3]


@pytest.mark.parametrize("late_by", [0, 600], ids=["formed", "still forming"])
async def test_an_idle_mesh_outlasts_a_proxy_that_closes_quiet_connections(autojump_clock, late_by):
    assert await idle_behind_a_proxy(late_by) == [3, 3, 3]


async def test_that_proxy_would_end_a_silent_mesh(autojump_clock):
    assert await idle_behind_a_proxy(every=math.inf) == [{PeerClosed}] * 3


async def test_on_the_fake_network_a_century_passes_at_once(autojump_clock):
    async def body(mesh):
        await trio.sleep(100 * 365 * 24 * HOUR)
        return await mesh.world.all_reduce(1, Reduce.SUM)

    assert await run_ranks(2, body) == [2, 2]


async def test_a_test_that_can_never_finish_is_still_ended(autojump_clock):
    async def body(mesh):
        await trio.sleep(200)
        await trio.sleep_forever()

    with pytest.raises(Exception, match="can never finish"):
        await run_ranks(2, body, network=FakeNetwork(latency=0.01))
    assert trio.current_time() < 300


@pytest.fixture
def older_thread():
    """Such as a test runner's. The kit gives it a moment to wake a task, in real time."""
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    yield
    done.set()
    thread.join()


@pytest.mark.long
async def test_it_is_ended_beside_another_thread_too(older_thread, autojump_clock):
    with pytest.raises(Exception, match="can never finish"):
        await run_ranks(2, lambda mesh: mesh.wait_stop_requested())
    assert trio.current_time() < 55
