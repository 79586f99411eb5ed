"""Sending a signal to one rank of a cluster."""

import signal

import trio

from trio_collective import join_mesh
from trio_collective.testing import open_cluster


async def service():
    async def stop_on(signals, mesh):
        await anext(signals)
        mesh.request_stop()

    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with join_mesh() as mesh, trio.open_nursery() as nursery:
            nursery.start_soon(stop_on, signals, mesh)
            rounds = [tick async for tick in mesh.world.ticks(1)]
            nursery.cancel_scope.cancel()
    return len(rounds)


async def test_sigterm_to_one_rank_stops_all(autojump_clock):
    async with open_cluster(3) as cluster:
        cluster.start(service)
        await trio.sleep(9.5)
        cluster.signal(1, signal.SIGTERM)
        assert [outcome.value for outcome in await cluster.outcomes()] == [10, 10, 10]
