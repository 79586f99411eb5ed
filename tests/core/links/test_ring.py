"""The rings and slots: nonsense from a peer is an error, and a slow peer holds up no other."""

import random
from unittest import mock

import pytest
import trio

from trio_collective import Abandoned, TransportError, causes
from trio_collective._core.links.shared import moving, ring, slots

from ..transports import MiB, Neighbours, cause, pattern
from ..wire import spec

pytestmark = pytest.mark.skipif(not moving.RINGS, reason="rings need Linux on x86-64")


def link_to(mesh, rank):
    return mesh._engine.peers[rank].link


def lend(link, offset=0, slot=0, length=100):
    """Write the head of a frame with 100 bytes of mail, and a loan that may not fit it."""
    head = spec.mail(b"box", bytes(100))[:-100]
    position = link._out[ring.HEAD] + len(head) + offset
    for index, word in enumerate((position, slot, length)):
        link._out[ring.LOANS + index] = word
    link._out[ring.LENT] = 1
    link.send_nowait(head)


def put(word, value):
    def write(link):
        link._out[word] = value(link._out[word])

    return write


NONSENSE = {
    "a head far ahead": put(ring.HEAD, lambda head: head + ring.RING_SIZE + 1),
    "the highest head": put(ring.HEAD, lambda _: 2**64 - 1),
    "a head that goes back": put(ring.HEAD, lambda head: head - 1),
    "a head over nothing": put(ring.HEAD, lambda head: head + 100),
    "a loan behind the reader": lambda link: lend(link, offset=-40),
    "a loan inside a header": lambda link: lend(link, offset=-10),
    "a slot that is none": lambda link: lend(link, slot=slots.SLOTS),
    "a loan longer than a slot": lambda link: lend(link, length=2**63),
    "a loan of another length": lambda link: lend(link, length=99),
}


def outcomes_after(corrupt):
    async def body(mesh):
        await trio.sleep(1)
        if mesh.rank == 1:
            corrupt(link := link_to(mesh, 0))
            link._wake_peer()
        await trio.sleep(1)
        if mesh.rank == 0:
            await mesh.mailbox("box").send(bytes(MiB // 2), to=1)
        await trio.sleep(10)

    return Neighbours(rings=True).outcomes(2, body)


@pytest.mark.parametrize("name", NONSENSE)
def test_nonsense_from_the_writer_is_a_transport_error(name):
    assert cause(outcomes_after(NONSENSE[name])[0], TransportError).rank == 1


def test_a_tail_beyond_what_was_written_is_one_too():
    def corrupt(link):
        link._in[ring.TAIL] = 2**40

    error = cause(outcomes_after(corrupt)[0], TransportError)
    assert error.rank == 1
    assert "outside its ring" in error.reason


@pytest.mark.parametrize("seed", range(20))
def test_random_words_cause_only_typed_errors(seed):
    luck = random.Random(seed)

    def corrupt(link):
        for word in (ring.HEAD, ring.LENT, *range(ring.LOANS, ring.LOANS + 3)):
            near = link._out[ring.HEAD] + luck.randrange(-20, 200)
            link._out[word] = luck.choice([max(near, 0), 1, luck.getrandbits(64)])

    for error in causes(outcomes_after(corrupt)[0] or Exception()):
        assert (type(error), error.rank) == (TransportError, 1)


def test_a_large_payload_is_written_once_for_all_its_readers(monkeypatch):
    lent, original = [], slots.Slots.lend

    def lend(*args):
        lent.append(original(*args))
        return lent[-1]

    async def body(mesh):
        return await mesh.world.broadcast(pattern(MiB)) == pattern(MiB)

    monkeypatch.setattr(slots.Slots, "lend", lend)
    assert Neighbours(rings=True).run(4, body) == [True] * 4
    assert lent == [0, 0, 0]


def test_a_slow_reader_of_few_slots_gets_every_byte(monkeypatch):
    monkeypatch.setattr(ring, "_STEP", 7)
    for module in (slots, ring, moving):
        monkeypatch.setattr(module, "SLOTS", 2)
    payload = pattern(6 * MiB + 5)

    async def body(mesh):
        return await mesh.world.broadcast(payload) == payload

    assert Neighbours(rings=True).run(2, body) == [True, True]


def test_peers_that_hold_every_slot_do_not_hold_up_one_that_reads():
    deaf = range(2, 2 + slots.SLOTS // ring.MOST_LOANS)

    async def body(mesh):
        box = mesh.mailbox("box")
        await trio.sleep(1)
        if mesh.rank == 0:
            for rank in deaf:
                for number in range(ring.MOST_LOANS):
                    # With no bell, the peer sleeps on and reads nothing.
                    link_to(mesh, rank)._out[ring.ASLEEP_AT] = 0
                    await box.send(pattern(MiB // 2, rank + number), to=rank)
            await box.send(pattern(3 * MiB), to=1)
            return True
        if mesh.rank == 1:
            return (await box.receive()).value == pattern(3 * MiB) and trio.current_time() == 1
        await trio.sleep(5)
        wake[mesh.rank]._wake_peer()
        return all(
            [
                (await box.receive()).value == pattern(MiB // 2, mesh.rank + number)
                for number in range(ring.MOST_LOANS)
            ]
        )

    async def main(rank, opening):
        async with opening as mesh:
            if rank == 0:
                wake.update({other: link_to(mesh, other) for other in deaf})
            return await body(mesh)

    wake = {}
    assert Neighbours(rings=True).launch(deaf.stop, main) == [True] * deaf.stop


def test_a_call_that_is_cancelled_at_a_full_ring_lets_go_of_its_buffer():
    async def body(mesh):
        await trio.sleep(1)
        if mesh.rank == 1:
            await trio.sleep_forever()
        buffer, link = bytearray(8 * MiB), link_to(mesh, 1)
        with mock.patch.object(link, "_wake_peer"), trio.move_on_after(1):
            await mesh.world.broadcast(buffer)
        buffer.clear()

    assert cause(Neighbours(rings=True).outcomes(2, body)[0], Abandoned).rank == 0
