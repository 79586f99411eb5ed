"""A rank that departs, as those of the torch backend do, fails only a call that needs it."""

import pytest
import trio

from trio_collective import PeerClosed

from ..transports import MiB, cause, pattern


def depart(mesh):
    """What opening with `departs` does, but for one rank of a running mesh."""
    mesh._engine.session.departs = True


def test_a_departing_rank_waits_for_nobody_and_loses_nothing(virtual):
    async def main(rank, opening):
        async with opening as mesh:
            depart(mesh)
            await trio.sleep(100 * rank)
            received = await mesh.world.broadcast(pattern(3 * MiB))
            if rank:
                await mesh.group("rest", [1, 2]).barrier()
        return received == pattern(3 * MiB), trio.current_time() < 5

    assert virtual.launch(3, main) == [(True, True), (True, False), (True, False)]


def test_the_others_may_end_in_the_usual_way(virtual):
    async def body(mesh):
        if mesh.rank == 0:
            depart(mesh)
        await trio.sleep(10 * mesh.rank)
        return mesh.rank

    assert virtual.run(3, body) == [0, 1, 2]


@pytest.mark.parametrize("root", [0, 1], ids=["taking", "sending"])
def test_a_call_that_needs_a_departed_rank_fails(virtual, root):
    async def body(mesh):
        depart(mesh)
        if mesh.rank == 1:
            await trio.sleep(10)
            await mesh.world.broadcast(b"", root=root)

    left, stayed = virtual.outcomes(2, body)
    error = cause(stayed, PeerClosed)
    assert (left, error.rank, error.call.kind) == (None, 0, "broadcast")
