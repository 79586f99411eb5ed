"""Memory is bounded, and a call that returns has let go of its arguments."""

import struct
import sys

import numpy as np
import pytest
import trio

from trio_collective import PeerFailed, Reduce, Settings, TransportError, Wire, causes

from ..transports import Fake, KiB, MiB, cause, pattern
from ..wire.script import memory_under

#: More than a message counts against the window beyond its payload.
OVERHEAD = KiB


def test_a_root_that_runs_ahead_is_held_and_another_lane_keeps_working(virtual):
    window, payload, count = 2 * MiB, pattern(250_000), 160
    sent = []

    async def keep_talking(mesh):
        for _ in range(4):
            await trio.sleep(1)
            assert await mesh.world.on_lane("side").all_reduce(1, Reduce.SUM) == 2
            assert len(sent) == window // len(payload) + 1

    async def body(mesh):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_talking, mesh)
            await trio.sleep(5 * mesh.rank)
            for _ in range(count):
                unconsumed = mesh.statistics().peers[1 - mesh.rank].bytes_unconsumed
                assert unconsumed <= window + len(payload) + OVERHEAD
                assert await mesh.world.broadcast(payload) == payload
                if mesh.rank == 0:
                    sent.append(True)

    # Memory streams may hold a second copy of what is in flight.
    with memory_under(3 * window):
        virtual.run(2, body, Settings(window=window))
    assert len(sent) == count


@pytest.mark.parametrize(("size", "kept"), [(MiB // 2, 4), (3 * MiB // 2, 2), (4 * MiB, 0)])
def test_only_a_peers_last_few_payloads_are_kept_and_none_after_the_block(size, kept):
    taken, unshared = [], [bytes(size)]

    def count_kept():
        usual = max(map(sys.getrefcount, unshared))
        return sum(references > usual for references in map(sys.getrefcount, taken))

    async def body(mesh):
        for _ in range(6):
            if mesh.rank == 0:
                await mesh.world.broadcast(bytes(size))
            else:
                taken.append(await mesh.world.broadcast())
        await mesh.world.barrier()
        return mesh, count_kept()

    _, (_mesh, kept_in_the_block) = Fake().run(2, body)
    assert (kept_in_the_block, count_kept()) == (kept, 0)


def test_payloads_that_the_caller_has_dropped_do_not_pile_up():
    async def body(mesh):
        for _ in range(6):
            await mesh.world.broadcast(payload)
            await mesh.world.barrier()

    payload = bytes(MiB)
    with memory_under(3.5 * MiB):  # The fake network holds copies of what is in flight.
        Fake().run(2, body)


@pytest.mark.parametrize("by_mail", [False, True], ids=["lane", "mailbox"])
def test_empty_messages_count_against_the_receivers_window(virtual, by_mail):
    sent = []

    async def body(mesh):
        box = mesh.mailbox("box")
        if mesh.rank == 1:
            await trio.sleep(5)
            assert 1 < len(sent) < 50
        for _ in range(100):
            if by_mail:
                await (box.receive() if mesh.rank else box.send(None, to=1))
            else:
                await mesh.world.broadcast(b"")
            sent.append(True)

    virtual.run(2, body, [Settings(), Settings(window=4 * KiB)])


def test_a_payload_larger_than_the_window_goes_without_waiting_for_its_call(virtual):
    async def body(mesh):
        await trio.sleep(5 * mesh.rank)
        assert len(await mesh.world.broadcast(bytes(MiB))) == MiB
        return trio.current_time()

    assert virtual.run(2, body, Settings(window=1)) == [0, 5]


def test_a_sender_within_its_window_is_not_starved_of_credit(virtual):
    async def body(mesh):
        # The first is too small for a batch of credit, but taking it leaves room for the third.
        for length, taken_at in [(10 * KiB, 5), (95 * KiB, 50), (1, 50)]:
            await trio.sleep_until(taken_at * mesh.rank)
            await mesh.world.broadcast(bytes(length))
        return trio.current_time()

    assert virtual.run(2, body, Settings(window=100 * KiB)) == [5, 50]


def test_a_notice_gets_past_a_full_window(virtual):
    async def flood(group):
        while True:
            await group.broadcast(bytes(KiB))

    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep_forever()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(flood, mesh.world)
            await trio.sleep(5)
            raise OSError("disk full")

    outcome = virtual.outcomes(2, body, Settings(window=4 * KiB))[1]
    assert cause(outcome, PeerFailed).message == "disk full"


def test_another_lane_gets_through_between_the_pieces_of_a_large_payload():
    async def move(group, done):
        await group.broadcast(bytes(16 * MiB))
        done.set()

    async def body(mesh):
        done = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(move, mesh.world, done)
            for _ in range(5):
                await mesh.world.on_lane("side").barrier()
            return done.is_set()

    assert Fake(latency=0.01).run(2, body) == [False, False]


def _header(wire, size):
    if wire is Wire.TS_COLLECTIVE:
        return struct.pack("<BIQQ", 1, 0, 1, size)
    return struct.pack("<BBHIQQ", 0xF5, 0, 0, KiB, 1, size)


@pytest.mark.parametrize("size", [2**50, 2**64 - 1, 2**32 + 1])
def test_a_header_that_claims_too_much_allocates_nothing(valved, either_wire, size):
    async def body(mesh):
        await trio.sleep(1)
        if mesh.rank == 0:
            await valved.ends[0][1].stream.send_all(_header(either_wire.wire, size))
        else:
            await trio.sleep_forever()

    with memory_under(MiB):
        error = cause(valved.outcomes(2, body, either_wire)[1], TransportError)
    assert error.rank == 0
    assert f"{size} bytes is over max_payload" in str(error)


@pytest.mark.front_ends
def test_a_payload_over_the_receivers_limit_is_a_transport_error(transport):
    settings = [Settings(), Settings(max_payload=100)]

    async def body(mesh):
        assert len(await mesh.world.broadcast(bytes(100))) == 100
        await mesh.world.broadcast(bytes(101))

    sender, receiver = transport.outcomes(2, body, settings)
    assert "max_payload (100)" in str(cause(receiver, TransportError))
    assert "max_payload (100)" in str(*causes(sender))


@pytest.mark.parametrize("length", [10, MiB])
def test_a_call_returns_only_when_its_last_byte_has_gone(valved, either_wire, length):
    async def body(mesh):
        await trio.sleep_until(1 + 9 * mesh.rank)
        if mesh.rank == 0:
            valved.ends[0][1].hold_after(length)
        else:
            valved.ends[0][1].release()
        await mesh.world.broadcast(bytes(length))
        return trio.current_time()

    assert valved.run(2, body, either_wire) == [10, 10]


@pytest.mark.parametrize("length", [10, 2 * MiB])
@pytest.mark.front_ends
def test_a_buffer_is_the_callers_again_and_unchanged_when_the_call_returns(transport, length):
    data = pattern(length)
    calls = [
        lambda group, lent: group.broadcast(lent),
        lambda group, lent: group.all_gather(lent),
        lambda group, lent: group.gather(lent, root=1),
        lambda group, lent: group.scatter([lent, lent]),
        lambda group, lent: group.all_to_all([lent, lent]),
    ]

    async def body(mesh):
        results = []
        for call in calls:
            lent = bytearray(data)
            results.append(await call(mesh.world, lent))
            assert lent == data
            lent[:] = bytes(length)
            lent.clear()  # a BufferError, while any view of it is left
        return results

    both = [data, data]
    assert transport.run(2, body) == [[data, both, root, data, both] for root in (None, both)]


@pytest.mark.front_ends
def test_an_array_and_its_result_may_be_overwritten_as_soon_as_the_call_returns(transport):
    async def body(mesh):
        for _ in range(3):
            values = np.ones(100_000)
            result = await mesh.world.all_reduce(values, Reduce.SUM)
            assert (values == 1).all()
            assert (result == 3).all()
            values[...] = result[...] = -1

    transport.run(3, body)


def test_a_buffer_is_the_callers_again_after_a_failure(virtual):
    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep(1)
            raise ValueError
        lent = bytearray(MiB)
        try:
            await mesh.world.all_gather(lent)
        finally:
            lent.clear()

    assert cause(virtual.outcomes(2, body)[0], PeerFailed).rank == 1
