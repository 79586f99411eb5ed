"""A frame that stops at any byte is never taken as data."""

import tracemalloc

import pytest
import trio

from trio_collective import Abandoned, PeerClosed, causes

from ..transports import Fake, KiB, MiB, cause, pattern
from ..valves import Valved

SMALL, LARGE = pattern(16), pattern(MiB + 5)


def offsets(payload, settings):
    """Every offset in a small frame; in a large one, those about the joints of its pieces."""
    valved = Valved()

    async def body(mesh):
        await trio.sleep(1)
        before = valved.ends[0][1].sent
        await mesh.world.broadcast(payload)
        return valved.ends[0][1].sent - before

    size = valved.run(2, body, settings)[0]
    assert size > len(payload)
    if payload is SMALL:
        return range(size)
    return [1, 100, MiB // 2, *range(MiB, size, 7), size - 1]


def cancel_the_sender(transport, payload, settings, *, hold, release):
    """The root's bytes are held from second 1, and it is cancelled at second 2."""
    received, left_at = [], {}

    async def main(rank, opening):
        try:
            async with opening as mesh:
                await trio.sleep_until(1)
                if rank == 1:
                    received.append(await mesh.world.broadcast())
                    return
                hold()
                lent = bytearray(payload)
                with trio.move_on_at(2):
                    await mesh.world.broadcast(lent)
                assert trio.current_time() == 2
                lent[:] = b"the caller's again"
                release()
        finally:
            left_at[rank] = trio.current_time()

    root, other = transport.launch(2, main, settings)
    assert cause(root, Abandoned).rank == 0
    assert left_at[0] <= 4
    assert received in ([], [payload])
    if not received:
        assert [(type(e), e.rank) for e in causes(other)] in ([(Abandoned, 0)], [(PeerClosed, 0)])


def over_a_valve(offset, resumes):
    valved = Valved()
    return valved, {
        "hold": lambda: valved.ends[0][1].hold_after(offset),
        "release": lambda: resumes and valved.ends[0][1].release(),
    }


payloads = pytest.mark.parametrize("payload", [SMALL, LARGE], ids=["small", "large"])


@payloads
@pytest.mark.parametrize("resumes", [False, True], ids=["stalled", "resuming"])
def test_a_sender_is_cancelled_at_every_offset(either_wire, payload, resumes):
    for offset in offsets(payload, either_wire):
        valved, faults = over_a_valve(offset, resumes)
        cancel_the_sender(valved, payload, either_wire, **faults)


def test_a_sender_is_cancelled_at_every_offset_of_an_inline_send():
    for room in offsets(SMALL, None)[1:]:
        fake = Fake(buffer_size=room)
        network = fake.network
        faults = {"hold": lambda network=network: network.partition(0, 1), "release": network.heal}
        cancel_the_sender(fake, SMALL, None, **faults)


def cancel_the_receiver(offset, payload, settings):
    valved = Valved()

    async def body(mesh):
        await trio.sleep_until(1 + mesh.rank)
        if mesh.rank == 0:
            valved.ends[0][1].hold_after(offset)
        else:
            with trio.move_on_after(1) as scope:
                await mesh.world.broadcast()
            assert scope.cancelled_caught
            valved.ends[0][1].release()
        return await mesh.world.broadcast(payload)

    return valved.run(2, body, settings)


@payloads
def test_a_receiver_cancelled_at_every_offset_loses_nothing(either_wire, payload):
    for offset in offsets(payload, either_wire):
        assert cancel_the_receiver(offset, payload, either_wire) == [payload] * 2


def close_after(offset, settings):
    valved = Valved()

    async def body(mesh):
        await trio.sleep_until(1)
        if mesh.rank == 1:
            pytest.fail(f"took {await mesh.world.broadcast()!r}")
        valved.ends[0][1].hold_after(offset)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.world.broadcast, SMALL)
            await trio.sleep(1)
            valved.cut(0)

    return valved.outcomes(2, body, settings)[1]


def test_a_connection_that_closes_at_any_offset_is_a_closed_peer(either_wire):
    for offset in offsets(SMALL, either_wire):
        assert cause(close_after(offset, either_wire), PeerClosed).rank == 0


@payloads
def test_a_frame_of_which_a_full_socket_took_nothing_did_not_happen(payload):
    fake = Fake(buffer_size=len(offsets(SMALL, None)))

    async def body(mesh):
        await trio.sleep_until(10)
        if mesh.rank == 0:
            fake.network.partition(0, 1)
            await mesh.world.broadcast(SMALL)  # fills the socket exactly
            with trio.move_on_after(0.5) as scope:
                await mesh.world.broadcast(payload)
            assert scope.cancelled_caught
            fake.network.heal()
        else:
            assert await mesh.world.broadcast() == SMALL
        return await mesh.world.broadcast(b"next")

    assert fake.run(2, body) == [b"next"] * 2


def test_a_payload_that_was_cut_off_is_freed_though_the_mesh_is_kept(either_wire):
    valved, payload, kept = Valved(), bytes(32 * MiB), []

    async def body(mesh):
        kept.append(mesh)
        await trio.sleep_until(1)
        valved.ends[0][1].hold_after(KiB)
        with trio.move_on_after(1 + 100 * mesh.rank):
            await mesh.world.broadcast(payload)

    tracemalloc.start()
    try:
        assert all(map(causes, valved.outcomes(2, body, either_wire)))
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 16 * MiB < 32 * MiB <= peak
