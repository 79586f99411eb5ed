"""The calls on arrays keep the promises of all calls: mismatches, cancellation and memory."""

import tracemalloc

import numpy as np
import pytest
import trio

from trio_collective import Abandoned, Desync, PeerFailed, Reduce

from ...transports import TS, Fake, Loopback, MiB, cause, messages_sent
from .model import BFLOAT16, BY_ROW, CALLS, REDUCTIONS, ROOTED, assert_same, in_tiny_blocks, make

NEW_CALLS = [call for call in CALLS if call != "all_reduce"]


def ones(call, size, shape, dtype="f4"):
    return np.ones((size, *shape) if call in BY_ROW else shape, dtype)


@pytest.mark.parametrize("call", NEW_CALLS)
@pytest.mark.parametrize(
    ("shape", "dtype", "shown"),
    [((3, 2), "f4", "3, 2]"), ((2, 3), "i4", "int32"), ((40,), "f4", "40]"), ((0,), "f4", "0]")],
)
@pytest.mark.front_ends
def test_another_shape_or_dtype_is_a_desync_that_shows_both(memory, call, shape, dtype, shown):
    async def body(mesh):
        values = ones(call, 2, shape, dtype) if mesh.rank else ones(call, 2, (2, 3))
        await make(mesh.world, call, values)

    with in_tiny_blocks():
        for outcome in memory.outcomes(2, body):
            text = str(cause(outcome, Desync))
            assert shown in text
            assert "2, 3]" in text


@pytest.mark.parametrize(
    "dtypes",
    [
        ("u2", BFLOAT16),
        ("M8[s]", "M8[ms]"),
        ("S4", "U1"),
        ("i4,f4", "f4,i4"),
        ([("a" * 200, "i4")], [("a" * 199 + "b", "i4")]),
    ],
    ids=lambda dtypes: str(dtypes[1])[:20],
)
@pytest.mark.front_ends
def test_dtypes_of_one_width_are_told_apart(memory, dtypes):
    async def body(mesh):
        await mesh.world.all_gather_array(np.zeros(2, dtypes[mesh.rank]))

    for outcome in memory.outcomes(2, body):
        cause(outcome, Desync)


@pytest.mark.front_ends
def test_a_scan_and_an_exclusive_one_are_told_apart(memory):
    async def body(mesh):
        await mesh.world.scan(1, Reduce.SUM, exclusive=mesh.rank == 1)

    for outcome in memory.outcomes(2, body):
        assert "exclusive_scan(SUM" in str(cause(outcome, Desync))


@pytest.mark.parametrize("call", ROOTED)
@pytest.mark.front_ends("blocking")  # Under asyncio, a call that has not begun is in no deadlock.
def test_members_that_each_take_themselves_for_the_root_do_not_hang(memory, call):
    async def body(mesh):
        await make(mesh.world, call, ones(call, 2, (50,)), root=mesh.rank)

    with in_tiny_blocks():
        for outcome in memory.outcomes(2, body):
            assert isinstance(outcome.exceptions[0], Desync)


@pytest.mark.parametrize(
    ("call", "waiter"), [("broadcast_array", 1), ("scatter_array", 1), ("gather_array", 0)]
)
def test_a_receiver_may_poll_and_its_out_is_untouched_meanwhile(virtual, call, waiter):
    async def body(mesh):
        values = ones(call, 2, (50,))
        if mesh.rank != waiter:
            await trio.sleep(10)
            return await make(mesh.world, call, values)
        out = np.zeros((2, 50) if call == "gather_array" else 50, "f4")
        for _ in range(3):
            with trio.move_on_after(2):
                await make(mesh.world, call, values, out=out)
            assert not out.any()
        assert_same(await make(mesh.world, call, values, out=out), np.ones_like(out))

    with in_tiny_blocks():
        virtual.run(2, body)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_that_is_cancelled_half_way_names_the_absent_member(memory, call):
    sender = int(call == "gather_array")

    async def body(mesh):
        if mesh.rank != sender:
            await trio.sleep_forever()
        with trio.move_on_after(5):
            await make(mesh.world, call, ones(call, 2, (50,)))
        await trio.sleep_forever()

    with in_tiny_blocks():
        for outcome in memory.outcomes(2, body):
            assert cause(outcome, Abandoned).waiting_for == (1 - sender,)


def test_a_worker_that_idles_in_a_broadcast_logs_no_stall(caplog):
    async def body(mesh):
        await trio.sleep(0 if mesh.rank else 100)
        await mesh.world.broadcast_array(np.ones(300))

    with in_tiny_blocks():
        Fake(latency=1).run(2, body)
    assert not caplog.records


def test_a_readers_failure_reaches_a_root_that_waits_for_it(virtual):
    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep(5)
            raise KeyError("mine")
        await mesh.world.broadcast_array(np.ones(50))

    with in_tiny_blocks():
        assert cause(virtual.outcomes(2, body)[0], PeerFailed).type_name == "KeyError"


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.front_ends
def test_the_rust_wire_refuses_before_anything_is_sent(memory, call):
    async def body(mesh):
        for values in [ones(call, 2, (1,), "i8")] + [[1, 2]] * (call in REDUCTIONS[1:]):
            with pytest.raises(ValueError, match="TS_COLLECTIVE cannot carry"):
                await make(mesh.world, call, values)
        assert messages_sent(mesh) == 0
        return await mesh.world.all_reduce(mesh.rank + 2, Reduce.PRODUCT)

    assert memory.run(2, body, TS) == [6, 6]


@pytest.mark.parametrize("call", CALLS)
def test_a_late_member_is_sent_four_blocks_at_most(memory, call):
    late = int(call != "gather_array")

    async def body(mesh):
        waiting = None
        if mesh.rank == late:
            await trio.sleep(5)
            waiting = mesh.statistics().peers[1 - late].messages_received
        await make(mesh.world, call, ones(call, 2, (100,)))
        return waiting

    with in_tiny_blocks():
        assert 1 <= memory.run(2, body)[late] <= 4


@pytest.mark.parametrize("step", [1, -1], ids=["contiguous", "reversed"])
@pytest.mark.parametrize("call", ["broadcast_array", "all_gather_array", "reduce_scatter"])
def test_with_out_nothing_of_the_payloads_size_is_allocated(call, step):
    count = 4 * MiB
    tables = np.ones((2, 2, count), "i8")[:, :, ::step]
    peaks = []

    async def body(mesh):
        table = tables[mesh.rank]
        row = table[mesh.rank]
        values, out = {"all_gather_array": (row, table), "reduce_scatter": (table, row)}.get(
            call, (row, row)
        )
        await make(mesh.world, call, values, out=out)
        peaks.append(tracemalloc.get_traced_memory()[1])

    tracemalloc.start()
    try:
        Loopback().run(2, body)
    finally:
        tracemalloc.stop()
    # Both ranks' together, against one payload of 32 MiB.
    assert max(peaks) < 16 * MiB
