"""Groups of more than 16, whose barriers and small reductions go over a tree."""

import functools
import math
import operator

import numpy as np
import pytest
import trio

from trio_collective import Abandoned, Deadlock, Desync, LengthMismatch, Reduce, Settings, causes
from trio_collective._core.links import linker
from trio_collective._core.wire.process import ProcessInfo

from ..transports import TS, Fake, KiB, cause, messages_sent

SIZE = 17


@pytest.mark.front_ends
def test_a_tree_gives_what_one_hop_would(transport):
    order = [(5 * index + 3) % SIZE for index in range(SIZE)]
    floats = [(-7.3) ** rank for rank in range(SIZE)]
    total = functools.reduce(operator.add, (floats[rank] for rank in order))
    assert total != functools.reduce(operator.add, floats)

    async def body(mesh):
        group, rank = mesh.group("shuffled", order), mesh.rank
        await group.barrier()
        assert await group.all_reduce(rank, Reduce.MAX) == SIZE - 1
        assert await group.all_reduce([rank, -rank], Reduce.MIN) == [0, 1 - SIZE]
        assert await group.all_reduce([], Reduce.SUM) == []
        assert await group.all_reduce(-(2**63), Reduce.SUM) == -(2**63) * SIZE
        assert await group.all_reduce(floats[rank], Reduce.SUM) == total
        assert math.isnan(await group.all_reduce(math.nan if rank == 9 else 1.0, Reduce.MIN))
        assert await group.all_gather_i64([rank]) == [[member] for member in order]
        for length in (0, 3, 9000):
            array = np.full(length, floats[rank])
            await group.all_reduce(array, Reduce.SUM, out=array)
            assert array.tolist() == [total] * length

    transport.run(SIZE, body)


@pytest.mark.parametrize("size", [17, pytest.param(26, marks=pytest.mark.long)])
@pytest.mark.front_ends
def test_small_calls_take_far_fewer_messages_than_all_to_all(memory, size):
    async def body(mesh):
        await mesh.world.barrier()
        assert await mesh.world.all_reduce(1, Reduce.SUM) == size
        assert (await mesh.world.all_reduce(np.ones(4), Reduce.SUM) == size).all()
        return messages_sent(mesh)

    assert sum(memory.run(size, body)) <= 3 * 2 * (size - 1)


def test_a_small_group_keeps_one_hop():
    async def body(mesh):
        await trio.sleep_until(10)
        await mesh.world.all_reduce(1, Reduce.SUM)
        return trio.current_time() - 10

    assert Fake(latency=0.25).run(8, body) == [0.25] * 8


@pytest.mark.parametrize(("cores", "messages"), [(1, 2 * 7), (7, 2 * 7), (8, 8 * 7)])
def test_neighbours_use_a_star_only_if_they_share_cores(memory, monkeypatch, cores, messages):
    # Each rank is pinned to one core, so none could tell by looking at itself alone.
    masks = ({"cores": f"{1 << rank % cores:x}"} for rank in range(8))
    monkeypatch.setattr(linker, "describe_this_process", lambda: ProcessInfo(**next(masks)))

    async def body(mesh):
        assert await mesh.world.all_reduce(1, Reduce.SUM) == 8
        return messages_sent(mesh)

    assert sum(memory.run(8, body)) == messages


def test_a_barrier_holds_everyone_for_a_leaf(memory):
    async def body(mesh):
        await trio.sleep_until(50 if mesh.rank == SIZE - 1 else 0)
        await mesh.world.barrier()
        return trio.current_time()

    assert memory.run(SIZE, body) == [50] * SIZE


@pytest.mark.front_ends
def test_the_rust_wire_has_no_tree(memory):
    async def body(mesh):
        return await mesh.world.all_reduce(1, Reduce.SUM), messages_sent(mesh)

    assert memory.run(SIZE, body, TS) == [(SIZE, SIZE - 1)] * SIZE


@pytest.mark.front_ends
def test_a_small_max_payload_does_not_break_the_tree(memory):
    async def body(mesh):
        return await mesh.world.all_reduce([1, 2], Reduce.SUM)

    assert memory.run(SIZE, body, Settings(max_payload=16)) == [[SIZE, 2 * SIZE]] * SIZE


@pytest.mark.parametrize("stray", [0, 1, 16], ids=["top", "inner", "leaf"])
@pytest.mark.parametrize(("usual", "odd"), [(2, 3), (2, 64 * KiB + 1), (64 * KiB + 1, 2)])
def test_lengths_that_pick_different_algorithms_are_a_length_mismatch(memory, stray, usual, odd):
    async def body(mesh):
        values = np.zeros(odd if mesh.rank == stray else usual, "u1")
        await mesh.world.all_reduce(values, Reduce.SUM)

    for rank, outcome in enumerate(memory.outcomes(SIZE, body)):
        error = cause(outcome, LengthMismatch)
        if rank != stray:
            assert (error.rank, error.expected, error.found) == (stray, usual, odd)


@pytest.mark.parametrize("stray", [0, 1, 16], ids=["top", "inner", "leaf"])
def test_everyone_else_names_the_rank_that_strays(memory, stray):
    async def body(mesh):
        await mesh.world.all_reduce(1, Reduce.MIN if mesh.rank == stray else Reduce.MAX)

    named = [cause(outcome, Desync).rank for outcome in memory.outcomes(SIZE, body)]
    del named[stray]
    assert named == [stray] * (SIZE - 1)


@pytest.mark.front_ends("blocking")  # Under asyncio, a call that has not begun is in no deadlock.
def test_a_deadlock_through_a_tree_is_found(memory):
    async def body(mesh):
        if mesh.rank == SIZE - 1:
            await mesh.world.broadcast(root=0)
        await mesh.world.barrier()

    for outcome in memory.outcomes(SIZE, body):
        assert [type(error) for error in causes(outcome)] == [Deadlock]
        assert {0, SIZE - 1} <= set(causes(outcome)[0].cycle)


@pytest.mark.parametrize("early", [0, 16], ids=["top", "leaf"])
def test_a_cancelled_barrier_is_abandoned_whether_or_not_the_member_sends_first(memory, early):
    async def body(mesh):
        if mesh.rank == early:
            with trio.move_on_after(1):
                await mesh.world.barrier()
        await trio.sleep_forever()

    for outcome in memory.outcomes(SIZE, body):
        error = cause(outcome, Abandoned)
        assert (error.rank, set(error.waiting_for)) == (early, set(range(SIZE)) - {early})
