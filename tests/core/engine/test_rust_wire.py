"""Where `Wire.TS_COLLECTIVE` gives the Rust crate's guarantees instead of ours."""

import numpy as np
import pytest
import trio
import trio.testing

from trio_collective import Desync, InvalidGroup, PeerClosed, Reduce, Settings, Wire

from ..transports import TS, Fake, KiB, MiB, Streams, cause, messages_sent, pattern

REFUSED = {
    "gather": lambda mesh: mesh.world.gather(b""),
    "scatter": lambda mesh: mesh.world.scatter([b"", b""]),
    "all_to_all": lambda mesh: mesh.world.all_to_all([b"", b""]),
    "gather_object": lambda mesh: mesh.world.gather_object(1),
    "scatter_object": lambda mesh: mesh.world.scatter_object([1, 2]),
    "all_to_all_object": lambda mesh: mesh.world.all_to_all_object([1, 2]),
    "float64": lambda mesh: mesh.world.all_reduce(1.0, Reduce.SUM),
    "numpy.int64": lambda mesh: mesh.world.all_reduce(np.arange(2), Reduce.SUM),
    "ticks": lambda mesh: mesh.world.ticks(),
    "lanes": lambda mesh: mesh.world.on_lane("other"),
    "mailboxes": lambda mesh: mesh.mailbox("box"),
    "stop": lambda mesh: mesh.request_stop(),
    "stop requests": lambda mesh: mesh.wait_stop_requested(),
}


@pytest.mark.parametrize("what", REFUSED)
@pytest.mark.front_ends
def test_what_it_cannot_carry_is_refused_before_sending(memory, what):
    async def body(mesh):
        with pytest.raises(ValueError, match=f"TS_COLLECTIVE.*{what}"):
            await REFUSED[what](mesh)
        assert messages_sent(mesh) == 0
        return await mesh.world.all_reduce(1, Reduce.SUM)

    assert memory.run(2, body, TS) == [2, 2]


@pytest.mark.parametrize("id", ["tp", -1, 2**32])
@pytest.mark.front_ends
def test_a_group_id_must_fit_32_bits(memory, id):
    async def body(mesh):
        with pytest.raises(InvalidGroup, match=repr(id)):
            mesh.group(id, [0, 1])
        return await mesh.group(2**32 - 1, [0, 1]).all_reduce(1, Reduce.SUM)

    assert memory.run(2, body, TS) == [2, 2]


@pytest.mark.front_ends
def test_large_payloads_get_through(transport):
    parts = [pattern(3 * MiB + 1), b"", pattern(MiB, 1)]

    async def body(mesh):
        assert await mesh.world.broadcast(parts[0]) == parts[0]
        assert await mesh.world.all_gather(parts[mesh.rank]) == parts

    transport.run(3, body, Settings(wire=Wire.TS_COLLECTIVE, window=KiB))


@pytest.mark.front_ends
def test_labels_are_dropped(transport):
    async def body(mesh):
        return await mesh.world.all_reduce(1, Reduce.SUM, label=mesh.rank)

    assert transport.run(2, body, TS) == [2, 2]


@pytest.mark.front_ends
def test_another_kind_of_frame_is_a_desync(transport):
    async def body(mesh):
        if mesh.rank == 0:
            await mesh.world.all_gather(b"")
        await mesh.world.broadcast(b"", root=1)

    error = cause(transport.outcomes(2, body, TS)[0], Desync)
    assert (error.rank, error.expected.kind, error.received.kind) == (1, "all_gather", "broadcast")


def test_leaving_waits_for_nobody_and_what_was_sent_still_arrives(virtual):
    async def main(rank, opening):
        async with opening as mesh:
            await trio.sleep(100 * rank)
            payload = await mesh.world.broadcast(b"last words")
        return payload, trio.current_time() < 50

    assert virtual.launch(2, main, TS) == [(b"last words", True), (b"last words", False)]


def test_a_rank_that_left_fails_only_a_call_that_needs_it(virtual):
    async def body(mesh):
        if mesh.rank < 2:
            await trio.sleep(10)
            assert await mesh.group(1, [0, 1]).all_reduce(1, Reduce.SUM) == 2
        if mesh.rank == 0:
            await mesh.group(2, [0, 2]).barrier()

    first, *others = virtual.outcomes(3, body, TS)
    assert cause(first, PeerClosed).rank == 2
    assert others == [None, None]


def test_memory_is_bounded_by_pausing_the_reader():
    window, payload = 100 * KiB, pattern(50 * KiB)

    async def body(mesh):
        if mesh.rank == 1:
            await trio.sleep(5)
            assert 0 < mesh.statistics().peers[0].bytes_unconsumed <= window + 128 * KiB
        for _ in range(40):
            assert await mesh.world.broadcast(payload) == payload
        return trio.current_time() >= 5

    assert Fake().run(2, body, Settings(wire=Wire.TS_COLLECTIVE, window=window)) == [True, True]


def test_a_rank_may_take_a_payload_and_leave_before_its_send_returns():
    near, far = trio.testing.memory_stream_pair()
    deliver = near.send_stream.send_all_hook

    async def deliver_then_linger():
        await deliver()
        await trio.sleep(0.001)

    async def body(mesh):
        return await mesh.world.broadcast(b"last words")

    near.send_stream.send_all_hook = deliver_then_linger
    assert Streams(lambda: (near, far)).run(2, body, TS) == [b"last words"] * 2
