"""A fixture that holds live meshes, so that the test drives every rank itself.

Calls that must meet each other run in tasks of their own.
"""

import pytest
import trio

from trio_collective.testing import run_ranks


@pytest.fixture
async def meshes():
    held, ready, done = {}, trio.Event(), trio.Event()

    async def hold(mesh):
        held[mesh.rank] = mesh
        if len(held) == mesh.size:
            ready.set()
        await done.wait()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_ranks, 3, hold)
        await ready.wait()
        yield [held[rank] for rank in sorted(held)]
        done.set()


async def test_mail_arrives(meshes):
    await meshes[0].mailbox("jobs").send("build", to=2)
    assert await meshes[2].mailbox("jobs").receive() == (0, "build")


async def test_a_barrier(meshes):
    async with trio.open_nursery() as nursery:
        for mesh in meshes:
            nursery.start_soon(mesh.world.barrier)
