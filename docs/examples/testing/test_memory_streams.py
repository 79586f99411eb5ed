"""A mesh on the streams of `trio.testing`, where you control each connection yourself."""

import trio
import trio.testing

from trio_collective import wrap_streams


async def test_two_ranks_on_memory_streams():
    left, right = trio.testing.memory_stream_pair()

    async def run(rank, streams):
        async with wrap_streams(rank, streams) as mesh:
            assert await mesh.world.all_gather_object(rank) == [0, 1]

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run, 0, {1: left})
        nursery.start_soon(run, 1, {0: right})
