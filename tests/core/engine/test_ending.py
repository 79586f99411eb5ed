"""Ending is collective, and nothing outlives the block."""

import contextlib
import gc
import logging
import os
import threading
import weakref

import pytest
import trio
import trio.testing

from trio_collective import Desync, PeerClosed, PeerFailed, Reduce, Settings

from ..transports import Fake, cause, pattern


def test_a_rank_that_finishes_first_waits_for_the_others(virtual):
    async def main(rank, opening):
        async with opening as mesh:
            if rank:
                await trio.sleep_until(30)
                await mesh.group("late", [1, 2]).barrier()
        return trio.current_time(), mesh.failure

    assert virtual.launch(3, main) == [(30, None)] * 3


def test_a_broadcast_outlives_its_roots_body(virtual, either_wire):
    payload = pattern(10_000_000)

    async def body(mesh):
        await trio.sleep(2 if mesh.rank == 2 else 0)
        return await mesh.world.broadcast(payload) == payload

    assert virtual.run(3, body, either_wire) == [True] * 3


def test_a_rank_that_has_finished_still_hears_of_a_failure(virtual):
    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep(30)
            raise ValueError

    assert cause(virtual.outcomes(2, body)[0], PeerFailed).rank == 1


def test_a_rank_that_has_finished_still_hears_of_a_crash():
    fake = Fake()

    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep(30)
            fake.cluster.crash(1)
            await trio.sleep_forever()

    assert cause(fake.outcomes(2, body)[0], PeerClosed).rank == 1


def test_a_deadline_ends_the_wait_at_the_end_and_fails_the_others(virtual):
    async def main(rank, opening):
        with trio.move_on_at(10 if rank == 0 else 1000):
            async with opening:
                await trio.sleep(100 * rank)
        return trio.current_time()

    left_at, other = virtual.launch(2, main)
    assert 10 <= left_at <= 12
    assert cause(other, PeerFailed).rank == 0


@pytest.mark.front_ends
def test_a_call_that_needs_a_finished_rank_fails_and_names_it(transport):
    async def body(mesh):
        if mesh.rank != 2:
            await mesh.world.all_gather(b"")

    for outcome in transport.outcomes(3, body):
        error = cause(outcome, PeerClosed)
        assert (error.rank, error.call.kind) == (2, "all_gather")
        assert "has finished" in str(error)


@pytest.mark.parametrize("lane", ["", "never opened there"])
@pytest.mark.front_ends
def test_a_frame_left_over_is_a_desync_on_every_rank(transport, lane):
    async def body(mesh):
        if mesh.rank == 0:
            await mesh.group("g", [0, 1]).on_lane(lane).broadcast(b"unwanted")

    for outcome in transport.outcomes(3, body):
        text = str(cause(outcome, Desync))
        assert "broadcast(root=0)" in text
        assert "the end of the block" in text


@pytest.mark.front_ends
def test_sending_beyond_the_window_to_a_finished_rank_is_no_hang(transport):
    async def body(mesh):
        while mesh.rank == 0:
            await mesh.world.broadcast(bytes(600))

    assert cause(transport.outcomes(2, body, Settings(window=1000))[0], PeerClosed).rank == 1


CALLS = {
    "barrier": lambda mesh: mesh.world.barrier(),
    "broadcast": lambda mesh: mesh.world.broadcast(b"", root=1 - mesh.rank),
    "alone": lambda mesh: mesh.group("alone", [mesh.rank]).all_reduce(1, Reduce.SUM),
    "object": lambda mesh: mesh.world.on_lane("new").all_gather_object(1),
    "ticks": lambda mesh: anext(mesh.world.ticks()),
    "send": lambda mesh: mesh.mailbox("box").send(1, to=0),
    "receive": lambda mesh: mesh.mailbox("box").receive(),
    "stop": lambda mesh: mesh.wait_stop_requested(),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.front_ends
def test_a_call_after_the_block_is_a_closed_resource_error(memory, call):
    async def main(rank, opening):
        async with opening as mesh:
            await mesh.world.barrier()
        with pytest.raises(trio.ClosedResourceError):
            await CALLS[call](mesh)
        mesh.request_stop()
        return mesh.failure, mesh.statistics().lanes[""].calls

    assert memory.launch(2, main) == [(None, 1)] * 2


@pytest.mark.parametrize("call", ["broadcast", "receive", "stop"])
def test_an_idle_call_from_outside_the_block_is_closed_when_it_ends(virtual, call):
    async def wait(mesh):
        with pytest.raises(trio.ClosedResourceError):
            await CALLS[call](mesh)

    async def main(rank, opening):
        async with trio.open_nursery() as outer, opening as mesh:
            if rank == 0:
                outer.start_soon(wait, mesh)
            await trio.sleep(1 + rank)
        return mesh.failure

    assert virtual.launch(2, main) == [None, None]


def _tasks_below(task):
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return children + [below for child in children for below in _tasks_below(child)]


def _system_tasks():
    return {t for n in trio.lowlevel.current_root_task().child_nurseries for t in n.child_tasks}


async def _end(mesh, how):
    await mesh.world.barrier()
    if how == "raising" and mesh.rank == 1:
        raise ValueError
    if how == "desync":
        await mesh.world.barrier(label=mesh.rank)
    if how == "abandoned" and mesh.rank == 1:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.world.all_gather, bytes(10**6))
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
    if how != "normally":
        await trio.sleep_forever()


endings = pytest.mark.parametrize("how", ["normally", "raising", "desync", "abandoned"])


@endings
def test_no_task_thread_or_descriptor_outlives_the_block_and_nothing_is_printed(
    transport, how, capfd
):
    async def main(rank, opening):
        before = _system_tasks()
        with contextlib.suppress(Exception):
            async with opening as mesh:
                assert _tasks_below(trio.lowlevel.current_task())
                await _end(mesh, how)
        assert not _tasks_below(trio.lowlevel.current_task())
        # The fake network's timers are a system task, which outlives any one rank.
        assert isinstance(transport, Fake) or _system_tasks() <= before
        return mesh  # kept, so that no finaliser does the closing

    descriptors, threads = set(os.listdir("/dev/fd")), set(threading.enumerate())
    meshes = transport.launch(3, main)
    assert [mesh.failure is None for mesh in meshes] == [how == "normally"] * 3
    assert set(os.listdir("/dev/fd")) <= descriptors
    assert set(threading.enumerate()) <= threads
    assert capfd.readouterr() == ("", "")


@endings
def test_wrapped_streams_are_closed(valved, how):
    valved.outcomes(3, lambda mesh: _end(mesh, how))
    assert [end.closed for ends in valved.ends for end in ends.values()] == [True] * 6


@pytest.mark.front_ends
def test_a_mesh_that_has_ended_can_be_collected(transport):
    async def body(mesh):
        await mesh.world.barrier()
        return weakref.ref(mesh)

    references = transport.run(2, body)
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_each_peer_has_one_receive_task_in_the_blocks_nursery(transport):
    async def body(mesh):
        names = [task.name for task in _tasks_below(trio.lowlevel.current_task())]
        return sum("receive" in name for name in names)

    assert transport.run(4, body) == [3] * 4


@pytest.mark.front_ends
def test_a_healthy_mesh_logs_only_that_it_connected(transport, caplog):
    caplog.set_level(logging.INFO, "trio_collective")
    transport.run(2, lambda mesh: mesh.world.barrier())
    assert sorted(caplog.record_tuples) == [
        ("trio_collective", logging.INFO, f"rank {rank} of 2 is connected") for rank in range(2)
    ]
