import signal
from signal import SIGHUP, SIGTERM

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_collective import join_mesh
from trio_collective.testing import Cluster, open_cluster, simulated


async def hear(count, *signals):
    with trio.open_signal_receiver(*signals) as receiver:
        return [await anext(receiver) for _ in range(count)]


async def endings(cluster):
    return ["crashed" if each.crashed else each.value for each in await cluster.outcomes()]


@pytest.mark.trio(run=simulated(range(5)))
async def test_sigterm_for_one_rank_stops_a_service():
    async def service():
        with trio.open_signal_receiver(SIGTERM) as signals:
            async with join_mesh() as mesh:
                with trio.move_on_after(100) as unsignalled:
                    await anext(signals)
                    mesh.request_stop()
                await mesh.wait_stop_requested()
        return not unsignalled.cancelled_caught

    async with open_cluster(3) as cluster:
        assert isinstance(cluster, Cluster)
        cluster.start(service)
        await cluster.wait_connected()
        cluster.signal(1, SIGTERM)
        assert await endings(cluster) == [False, True, False]


async def test_signals_come_in_order_and_a_pending_one_counts_once():
    async with open_cluster(1) as cluster:
        cluster.start(hear, 2, SIGTERM, SIGHUP)
        await wait_all_tasks_blocked()
        for signum in SIGTERM, SIGTERM, SIGHUP:
            cluster.signal(0, signum)
        assert await endings(cluster) == [[SIGTERM, SIGHUP]]


async def test_a_signal_with_no_receiver_takes_its_default_action():
    async with open_cluster(3) as cluster:
        cluster.start(hear, 1, SIGHUP)
        await wait_all_tasks_blocked()
        for rank, signum in enumerate([SIGTERM, signal.SIGKILL, signal.SIGWINCH]):
            cluster.signal(rank, signum)
        with pytest.raises(ValueError, match="SIGSTOP would suspend"):
            cluster.signal(2, signal.SIGSTOP)
        with pytest.raises(ValueError, match="1000 is not a valid"):
            cluster.signal(2, 1000)
        cluster.signal(2, SIGHUP)
        assert await endings(cluster) == ["crashed", "crashed", [SIGHUP]]
        cluster.signal(2, SIGTERM)
        assert await endings(cluster) == ["crashed", "crashed", [SIGHUP]]


async def test_a_signal_that_was_never_taken_kills_only_its_rank():
    async with open_cluster(1) as cluster:
        cluster.start(hear, 1, SIGHUP, SIGTERM)
        await wait_all_tasks_blocked()
        cluster.signal(0, SIGHUP)
        cluster.signal(0, SIGTERM)
        assert await endings(cluster) == ["crashed"]


async def test_a_real_signal_still_reaches_a_rank_and_trio_is_left_as_found():
    found = trio.open_signal_receiver
    async with open_cluster(1) as cluster, open_cluster(1):
        cluster.start(hear, 1, signal.SIGWINCH)
        await wait_all_tasks_blocked()
        signal.raise_signal(signal.SIGWINCH)
        assert await endings(cluster) == [[signal.SIGWINCH]]
    assert trio.open_signal_receiver is found


async def test_blocks_that_overlap_leave_no_dead_ranks_handler(autojump_clock):
    async def listen(seconds):
        with trio.open_signal_receiver(SIGTERM):
            await trio.sleep(seconds)

    async def job():
        async with open_cluster(1) as cluster:
            cluster.start(listen, 2)

    found = signal.getsignal(SIGTERM)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(job)
        await trio.sleep(1)
        await job()
    assert signal.getsignal(SIGTERM) == found
