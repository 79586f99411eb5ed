"""A failure reaches every rank, with its first cause; and your exception stays yours."""

import os
import pickle
import socket

import pytest
import trio
import trio.testing

from trio_collective import CollectiveErrorGroup, Desync, PeerClosed, PeerFailed, causes

from ..transports import Fake, MiB, cause, leaves
from ..valves import Valved


async def fail_on_cue(mesh):
    await mesh.mailbox("cue").receive()
    raise ValueError


async def give_cue(mesh):
    """Make rank 1 fail, once this rank's other tasks wait, and after this has returned."""
    await trio.testing.wait_all_tasks_blocked()
    await mesh.mailbox("cue").send(None, to=1)


def test_a_closed_peer_cancels_the_scope_whether_or_not_a_call_waits():
    fake, left_at = Fake(), []

    async def body(mesh):
        try:
            if mesh.rank == 0:
                await mesh.world.all_gather(b"")
            if mesh.rank == 2:
                await trio.sleep_until(10)
                fake.cluster.crash(2)
            await trio.sleep_forever()
        finally:
            left_at.append(trio.current_time())

    assert [cause(o, PeerClosed).rank for o in fake.outcomes(3, body)[:2]] == [2, 2]
    assert left_at == [10] * 3


def test_a_desync_fails_the_mesh_only_when_a_call_meets_it(virtual):
    async def body(mesh):
        if mesh.rank == 0:
            await mesh.world.broadcast(b"", label="a")
            await trio.sleep_forever()
        await trio.sleep(30)
        assert mesh.failure is None
        await mesh.world.broadcast(label="b")

    assert [cause(o, Desync).rank for o in virtual.outcomes(2, body)] == [1, 0]


WAITS = [
    lambda mesh: mesh.world.barrier(),
    lambda mesh: mesh.world.on_lane("other").broadcast(root=1),
    lambda mesh: mesh.mailbox("box").receive(),
    lambda mesh: anext(mesh.mailbox("box")),
    lambda mesh: mesh.wait_stop_requested(),
]


@pytest.mark.parametrize("inside", [True, False], ids=["inside the scope", "outside it"])
def test_each_waiting_call_raises_the_group_and_so_does_the_block(transport, inside):
    raised = []

    async def wait(mesh, call):
        try:
            await call(mesh)
        except CollectiveErrorGroup as error:
            raised.append(error)

    async def main(rank, opening):
        if rank == 1:
            async with opening as mesh:
                await fail_on_cue(mesh)
        async with trio.open_nursery() as outer:
            with pytest.raises(CollectiveErrorGroup) as block:
                async with opening as mesh, trio.open_nursery() as inner:
                    for call in WAITS:
                        (inner if inside else outer).start_soon(wait, mesh, call)
                    await give_cue(mesh)
                    await trio.sleep_forever()
        return block.value

    block, _ = transport.launch(2, main)
    assert [cause(error, PeerFailed) for error in raised] == [cause(block, PeerFailed)] * len(WAITS)


def test_a_cause_that_many_tasks_raise_leaves_the_block_once(transport):
    async def body(mesh):
        if mesh.rank == 1:
            await fail_on_cue(mesh)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            async with trio.open_nursery() as deeper:
                for call in WAITS:
                    deeper.start_soon(call, mesh)
                await give_cue(mesh)

    assert cause(transport.outcomes(2, body)[0], PeerFailed).rank == 1


def test_a_later_call_is_cancelled_inside_the_scope_and_raises_the_group_outside(transport):
    async def main(rank, opening):
        if rank == 1:
            async with opening as mesh:
                await fail_on_cue(mesh)
        with pytest.raises(CollectiveErrorGroup) as block:
            async with opening as mesh:
                await give_cue(mesh)
                with pytest.raises(CollectiveErrorGroup):
                    await mesh.world.barrier()
                for call in WAITS:
                    with pytest.raises(trio.Cancelled):
                        await call(mesh)
                    with trio.CancelScope(shield=True), pytest.raises(CollectiveErrorGroup):
                        await call(mesh)
        assert causes(mesh.failure) == causes(block.value)
        for call in WAITS:
            with pytest.raises(CollectiveErrorGroup) as later:
                await call(mesh)
            assert causes(later.value) == causes(block.value)
        return block.value

    assert cause(transport.launch(2, main)[0], PeerFailed).rank == 1


@pytest.mark.front_ends
def test_the_group_keeps_its_type_under_except_star_and_pickling(memory):
    async def main(rank, opening):
        try:
            async with opening as mesh:
                if rank == 1:
                    raise KeyError("gone")
                await mesh.world.barrier()
        except* PeerClosed as failure:
            caught = failure
        return caught

    caught = memory.launch(2, main)[0]
    copy = pickle.loads(pickle.dumps(caught))
    assert str(cause(copy, PeerFailed)) == str(cause(caught, PeerFailed))


def test_survivors_name_the_first_cause_and_not_a_follower(valved):
    async def body(mesh):
        if mesh.rank == 2:
            await trio.sleep(1)
            valved.ends[2][0].hold_after(0)
            valved.cut(2, [1])
        await trio.sleep_forever()

    assert [cause(o, PeerClosed).rank for o in valved.outcomes(3, body)[:2]] == [2, 2]


def test_a_notice_that_has_come_is_read_before_a_closed_connection_is_blamed():
    valved = Valved(splits=[64])

    async def body(mesh):
        await trio.sleep_until(1)
        if mesh.rank == 1:
            before = valved.ends[2][0].sent
            valved.ends[1][0].hold_after(0)
            await trio.sleep_until(2)
            while valved.ends[2][0].sent == before:
                await trio.lowlevel.checkpoint()
            valved.cut(1, [0])
        if mesh.rank == 2:
            await trio.sleep_until(2)
            raise ValueError
        await trio.sleep_forever()

    assert cause(valved.outcomes(3, body)[0], PeerFailed).rank == 2


@pytest.mark.parametrize("seed", range(5))
def test_the_first_cause_survives_uneven_links(seed):
    fake = Fake(seed=seed, latency=(0, 0.1))

    async def body(mesh):
        while True:
            await mesh.world.all_gather(b"x" * 1000)
            if mesh.rank == 3 and trio.current_time() > 2:
                fake.cluster.crash(3)

    assert [cause(o, PeerClosed).rank for o in fake.outcomes(4, body)[:3]] == [3] * 3


@pytest.mark.front_ends
def test_the_others_get_the_traceback_of_a_rank_that_raises(transport):
    mistake = ValueError("bad batch")

    async def load_batch(mesh):
        if mesh.rank == 1:
            raise mistake
        await mesh.world.all_gather(b"")

    first, own, last = transport.outcomes(3, load_batch)
    assert own is mistake
    for outcome in (first, last):
        error = cause(outcome, PeerFailed)
        assert (error.rank, error.type_name, error.message) == (1, "ValueError", "bad batch")
        assert "in load_batch" in error.traceback
        assert "raise mistake" in str(error)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ValueError("mine"),
        KeyboardInterrupt,
        lambda: SystemExit(3),
        lambda: ExceptionGroup("mine", [ValueError()]),
        lambda: BaseExceptionGroup("mine", [KeyboardInterrupt(), ExceptionGroup("", [OSError()])]),
        lambda: CollectiveErrorGroup("another mesh's", [PeerClosed(7)]),
        StopAsyncIteration,
        trio.TooSlowError,
    ],
    ids=lambda make: type(make()).__name__,
)
def test_what_the_body_raises_leaves_the_block_as_itself(transport, make):
    mine = make()

    async def body(mesh):
        if mesh.rank == 0:
            raise mine
        await trio.sleep_forever()

    own, other = transport.outcomes(2, body)
    assert own is mine
    assert (own.__context__, own.__cause__) == (None, None)
    assert cause(other, PeerFailed).rank == 0


def test_cancellation_leaves_the_block_as_cancellation(transport):
    async def main(rank, opening):
        with trio.CancelScope() as scope:
            try:
                async with opening:
                    if rank == 0:
                        scope.cancel()
                    await trio.sleep_forever()
            except trio.Cancelled:
                seen = "bare Cancelled"
                raise
        return seen, scope.cancelled_caught

    own, other = transport.launch(2, main)
    assert own == ("bare Cancelled", True)
    assert cause(other, PeerFailed).type_name == "Cancelled"


def test_an_error_raised_while_handling_a_failure_stays_the_bodys_own(transport):
    mine = RuntimeError("could not clean up")

    async def body(mesh):
        if mesh.rank == 1:
            await fail_on_cue(mesh)
        await give_cue(mesh)
        try:
            await mesh.world.barrier()
        finally:
            raise mine

    assert transport.outcomes(2, body)[0] is mine
    assert cause(mine.__context__, PeerFailed).rank == 1


def test_a_task_that_raises_is_the_cause_and_not_the_call_that_it_cancelled(transport):
    mine = OSError("disk full")

    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep_forever()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.world.barrier)
            await trio.testing.wait_all_tasks_blocked()
            raise mine

    own, other = transport.outcomes(2, body)
    assert leaves(own) == [mine]
    assert cause(other, PeerFailed).message == "disk full"


def test_a_notice_gets_through_between_the_pieces_of_a_large_payload():
    received = []

    async def body(mesh):
        if mesh.rank == 1:
            received.append(await mesh.world.broadcast())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.world.broadcast, bytes(64 * MiB))
            await trio.sleep(0.1)
            raise OSError("disk full")

    assert cause(Fake(latency=0.01).outcomes(2, body)[1], PeerFailed).message == "disk full"
    assert not received


@pytest.mark.front_ends
def test_a_peers_message_cannot_drive_the_terminal(memory):
    async def body(mesh):
        if mesh.rank == 1:
            raise ValueError("\x1b[2J\rforged \udc80" + "!" * 10**6)
        await trio.sleep_forever()

    text = str(cause(memory.outcomes(2, body)[0], PeerFailed))
    assert "forged" in text
    assert text.replace("\n", "").isprintable()
    assert len(text) < 50_000


@pytest.mark.front_ends
def test_errors_give_the_peers_host_and_pid(transport):
    async def body(mesh):
        if mesh.rank == 1:
            raise ValueError
        await trio.sleep_forever()

    error = cause(transport.outcomes(2, body)[0], PeerFailed)
    if isinstance(transport, Fake):
        assert (error.host, type(error.pid)) == ("rank1", int)
    else:
        assert (error.host, error.pid) == (socket.gethostname(), os.getpid())
    assert f"rank 1 ({error.host}, pid {error.pid})" in str(error)


def test_traffic_between_survivors_does_not_put_off_the_failure():
    fake, sent = Fake(), [0, 0]

    async def body(mesh):
        await trio.sleep_until(10)
        if mesh.rank == 2:
            fake.cluster.crash(2)
            await trio.sleep_forever()
        while sent[mesh.rank] < 500:
            await mesh.mailbox("box").send(None, to=1 - mesh.rank)
            sent[mesh.rank] += 1

    outcomes = fake.outcomes(3, body)
    assert [cause(outcome, PeerClosed).rank for outcome in outcomes[:2]] == [2, 2]
    assert max(sent) < 10


def test_a_buffer_whose_send_broke_can_be_resized():
    fake, lent = Fake(latency=0.1), bytearray(4 * MiB)

    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep(0.5)
            fake.cluster.crash(1)
            await trio.sleep_forever()
        try:
            await mesh.world.broadcast(lent)
        finally:
            lent.clear()

    assert cause(fake.outcomes(2, body)[0], PeerClosed).rank == 1


def test_a_broken_write_does_not_overrule_a_notice_that_is_being_read():
    valved = Valved(splits=[50])

    async def body(mesh):
        await trio.sleep_until(1)
        if mesh.rank == 1:
            raise ValueError("the first cause")
        # Stand-ins for a reset, and for tasks that block the loop for 0.3 s a turn.
        valved.ends[0][1].stream.send_stream.send_all_hook = break_write
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.world.barrier)
            while True:
                trio.lowlevel.current_clock().jump(0.3)
                await trio.lowlevel.checkpoint()

    async def break_write():
        raise trio.BrokenResourceError

    assert cause(valved.outcomes(2, body)[0], PeerFailed).message == "the first cause"
