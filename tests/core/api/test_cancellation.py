"""A cancelled call either did not happen, or fails the mesh."""

import itertools

import numpy as np
import pytest
import trio
import trio.testing

from trio_collective import Abandoned, PeerFailed, Reduce, Settings

from ..calls import COLLECTIVES
from ..transports import cause, leaves, messages_sent

CALLS = {
    **COLLECTIVES,
    "empty array": lambda group: group.all_reduce(np.zeros(0), Reduce.SUM),
    "large array": lambda group: group.all_reduce(np.zeros(140_000), Reduce.SUM),
}


@pytest.mark.parametrize("size", [1, 2])
def test_every_call_checkpoints_even_when_it_need_not_wait(virtual, size):
    async def body(mesh):
        for late, call in itertools.product(range(size), CALLS.values()):
            await trio.sleep(0.1 if mesh.rank == late else 0)
            with trio.testing.assert_checkpoints():
                await call(mesh.world)

    virtual.run(size, body)


@pytest.mark.parametrize("size", [1, 2])
def test_a_call_that_starts_cancelled_did_not_happen(transport, size):
    async def body(mesh):
        for call in CALLS.values() if mesh.rank == 0 else []:
            with trio.CancelScope() as scope:
                scope.cancel()
                await call(mesh.world)
            assert scope.cancelled_caught
        assert messages_sent(mesh) == 0
        await mesh.world.barrier()
        return [call.sequence for call in mesh.statistics().recent_calls]

    assert transport.run(size, body) == [[1]] * size


def test_a_call_that_starts_cancelled_leaves_a_frame_that_has_come(virtual):
    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep(1)
            with trio.move_on_after(0):
                await mesh.world.broadcast()
        return await mesh.world.broadcast(b"kept")

    assert virtual.run(2, body) == [b"kept"] * 2


@pytest.mark.parametrize("patience", [0.25, 0.3, 1.5])
def test_an_idle_worker_may_poll_a_broadcast(virtual, either_wire, patience):
    async def body(mesh):
        received, polls = [], 0
        while len(received) < 4:
            if mesh.rank == 0:
                await trio.sleep(3)
            with trio.move_on_after(patience):
                polls += 1
                received.append(await mesh.world.broadcast_object(len(received)))
        return received, polls > 4

    expected = [([0, 1, 2, 3], rank > 0) for rank in range(3)]
    assert virtual.run(3, body, either_wire) == expected


def test_a_send_cancelled_while_it_waits_for_credit_did_not_happen(virtual):
    async def body(mesh):
        await trio.sleep(10 * mesh.rank)
        first = await mesh.world.broadcast(b"first")
        if mesh.rank == 0:
            with trio.move_on_after(5) as scope:
                await mesh.world.broadcast(b"withdrawn")
            assert scope.cancelled_caught
        return first, await mesh.world.broadcast(b"second")

    assert virtual.run(2, body, Settings(window=1)) == [(b"first", b"second")] * 2


@pytest.mark.parametrize("call", ["all_gather", "gather"], ids=["has sent", "has taken"])
def test_a_call_cancelled_half_way_is_abandoned_on_every_rank(virtual, call):
    async def body(mesh):
        if mesh.rank < 2:
            with trio.move_on_after(5 if mesh.rank == 0 else 100):
                await CALLS[call](mesh.world)
        await trio.sleep_forever()

    for outcome in virtual.outcomes(3, body):
        error = cause(outcome, Abandoned)
        assert (error.rank, error.call.kind, error.waiting_for) == (0, call, (2,))


def test_a_broadcast_that_reached_only_some_members_is_abandoned(virtual):
    async def body(mesh):
        if mesh.rank == 2:
            await trio.sleep_forever()
        with trio.move_on_after(5 if mesh.rank == 0 else 100):
            while True:
                await mesh.world.broadcast(b"")

    for outcome in virtual.outcomes(3, body, Settings(window=1)):
        error = cause(outcome, Abandoned)
        assert (error.rank, error.call.sequence, error.waiting_for) == (0, 2, (2,))


def test_a_body_that_ignores_an_abandoned_call_cannot_end_normally(transport):
    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep_forever()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.world.barrier)
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()

    assert [cause(outcome, Abandoned).rank for outcome in transport.outcomes(2, body)] == [0, 0]


@pytest.mark.parametrize("cleanup", [0, 0.01, 0.9])
def test_a_timeout_comes_out_as_itself_however_long_the_way_out_takes(virtual, cleanup):
    async def keep_calling(group):
        while True:
            await group.barrier()
            await trio.sleep(0.25)

    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep_forever()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_calling, mesh.group("own", [0]).on_lane("other"))
            with trio.fail_after(5):
                try:
                    await mesh.world.barrier()
                finally:
                    with trio.CancelScope(shield=True):
                        await trio.sleep(cleanup)

    own, other = virtual.outcomes(2, body)
    assert [type(leaf) for leaf in leaves(own)] == [trio.TooSlowError]
    assert cause(other, Abandoned).culprits == (1,)


@pytest.mark.parametrize(("cleanup", "told"), [(0.6, PeerFailed), (1.1, Abandoned)])
def test_peers_hear_of_the_error_that_cancelled_a_call_if_it_leaves_within_a_second(
    virtual, cleanup, told
):
    async def slow_to_cancel():
        with trio.CancelScope(shield=True):
            await trio.sleep(1 + cleanup)

    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep_forever()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.world.barrier)
            nursery.start_soon(slow_to_cancel)
            await trio.sleep(1)
            raise KeyError

    own, other = virtual.outcomes(2, body)
    assert [type(leaf) for leaf in leaves(own)] == [KeyError]
    assert cause(other, told).rank == 0
