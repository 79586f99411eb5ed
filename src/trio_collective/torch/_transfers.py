"""`send` and `recv`, with tags, over one mailbox.

A sender *offers* a tensor, and the receive that matches *accepts* it. So a send ends only once its
receive has been posted, as on gloo. A small tensor travels inside its offer. A large one follows
the acceptance in *pieces*, so that a receiver never has to keep it for a receive yet to come.

The offers from one rank must meet receives in the order in which both were posted, but trio runs
their tasks in any order. So the order is fixed on the caller's thread: each send gets a serial
number there, and each receive joins a queue.

No task is set aside to read the mailbox. Each transfer that waits reads it, and handles whatever it
finds, even if that is for another transfer. A transfer whose partner has left the group fails
alone, since no later one could be mistaken for it.
"""

import enum
import functools
import itertools
import struct
from collections import defaultdict, deque
from typing import Any, Final, NamedTuple

import attrs
import trio

from .._core import CollectiveError, Desync, Group, Mesh, PeerClosed, Tag
from ._tensors import Flat, Step, Tensors

_IN_OFFER_UP_TO: Final = 2**16
#: With its header this stays under the 1 MiB up to which a send is safe to cancel.
_PIECE: Final = 2**20 - 2**10
_HEADER: Final = struct.Struct("<BQqQ32p")


class _Kind(enum.IntEnum):
    OFFER = 0
    ACCEPTANCE = 1
    PIECE = 2


class _Note(NamedTuple):
    kind: int
    serial: int
    tag: int = 0
    #: An offer's number of elements; a piece's first element.
    elements: int = 0
    dtype: bytes = b""
    data: bytes | memoryview = b""


class _NoteCodec:
    def encode(self, note: _Note, /) -> bytes:
        return _HEADER.pack(*note[:-1]) + note.data

    def decode(self, data: bytes, /) -> _Note:
        return _Note._make((*_HEADER.unpack_from(data), memoryview(data)[_HEADER.size :]))


class Unanswered(Exception):
    """The ranks that a transfer needs have left the group in good order."""

    def __init__(self, causes: list[CollectiveError]) -> None:
        self.causes = causes


@attrs.define(eq=False)
class Transfer:
    """One `send` or `recv`."""

    kind: str
    #: None while a receive from any rank has met no offer.
    peer: int | None
    tag: int
    flat: Flat = attrs.field(init=False)
    #: A send's place among this rank's sends to the same peer.
    serial: int = 0
    #: For a send, the acceptance; for a receive, the offer.
    answer: _Note | None = None
    elements_received: int = 0
    _reading: trio.CancelScope | None = None

    def call(self, group: int | str) -> Tag:
        dtype, shape = self.flat.element.name, (self.flat.count,)
        return Tag(self.kind, group, 0, op=f"tag={self.tag}", dtype=dtype, shape=shape)

    def wake(self) -> None:
        if self._reading is not None:
            self._reading.cancel()


class Transfers:
    """`step` and `post` are for the caller's thread, and everything else runs on trio's."""

    def __init__(self, mesh: Mesh, group: int | str, *, exact_sizes: bool) -> None:
        """Without `exact_sizes`, a receive may have room to spare, as gloo allows."""
        self._box, self._rank = mesh.mailbox("send/recv", codec=_NoteCodec()), mesh.rank
        self._group, self._exact_sizes = group, exact_sizes
        self._others = [rank for rank in range(mesh.size) if rank != mesh.rank]
        self._serials = [itertools.count() for _ in range(mesh.size)]
        self._posted: deque[Transfer] = deque()
        #: The receives and the offers that have found no match yet, by tag and in order.
        self._receives: defaultdict[int, list[Transfer]] = defaultdict(list)
        self._offers: defaultdict[int, list[tuple[int, _Note]]] = defaultdict(list)
        #: By peer and serial: offers that overtook earlier ones, and transfers under way.
        self._early: dict[tuple[int, int], _Note] = {}
        self._sending: dict[tuple[int, int], Transfer] = {}
        self._receiving: dict[tuple[int, int], Transfer] = {}
        self._next_serials = [0] * mesh.size

    def step(self, outputs: Tensors, inputs: Tensors, transfer: Transfer) -> Step:
        transfer.flat = Flat(inputs[0])
        return functools.partial(self._send if transfer.kind == "send" else self._receive, transfer)

    def post(self, transfer: Transfer) -> None:
        """Give a transfer its place in the order. Its step must then be run."""
        if transfer.kind == "recv":
            self._posted.append(transfer)
        else:
            assert transfer.peer is not None
            transfer.serial = next(self._serials[transfer.peer])

    def awaited(self, transfer: Transfer) -> list[int]:
        return self._others if transfer.peer is None else [transfer.peer]

    async def _send(self, send: Transfer, group: Group) -> None:
        flat, peer, serial = send.flat, send.peer, send.serial
        assert peer is not None
        self._sending[peer, serial] = send
        fits_in_offer = flat.array.nbytes <= _IN_OFFER_UP_TO
        data = flat.array.tobytes() if fits_in_offer else b""
        offer = _Note(_Kind.OFFER, serial, send.tag, flat.count, flat.element.name.encode(), data)
        await self._box.send(offer, to=peer)
        while send.answer is None:
            await self._read_for(send)
        if not fits_in_offer:
            length = _PIECE // flat.array.itemsize
            for start in range(0, flat.count, length):
                piece = flat.array[start : start + length].view("u1").data
                await self._box.send(_Note(_Kind.PIECE, serial, 0, start, data=piece), to=peer)

    async def _receive(self, receive: Transfer, group: Group) -> None:
        while self._posted:
            self._find_offer(self._posted.popleft())
        while (offer := receive.answer) is None:
            await self._read_for(receive)
        flat, peer = receive.flat, receive.peer
        assert peer is not None
        dtype, spare = offer.dtype.decode(errors="replace"), flat.count - offer.elements
        if dtype != flat.element.name or spare < 0 or (spare and self._exact_sizes):
            ours = receive.call(group.id)
            theirs = attrs.evolve(ours, kind="send", dtype=dtype, shape=(offer.elements,))
            raise Desync(peer, ours, theirs, group.index)
        receive.elements_received = flat.write(offer.data)
        self._receiving[peer, offer.serial] = receive
        await self._box.send(_Note(_Kind.ACCEPTANCE, offer.serial), to=peer)
        while receive.elements_received < offer.elements:
            await self._read_for(receive)
        del self._receiving[peer, offer.serial]

    async def _read_for(self, transfer: Transfer) -> None:
        """Handle one note, or return early if another reader has had news for `transfer`."""
        source = transfer.peer if self._others else self._rank
        with trio.CancelScope() as transfer._reading:
            async for peer, note in self._box.messages(source):
                return self._handle(peer, note)
        if not transfer._reading.cancel_called:
            if transfer in (unmatched := self._receives.get(transfer.tag, [])):
                _remove(self._receives, transfer.tag, unmatched.index(transfer))
            call = transfer.call(self._group)
            raise Unanswered([PeerClosed(rank, call) for rank in self.awaited(transfer)])

    def _handle(self, peer: int, note: _Note) -> None:
        match note.kind:
            case _Kind.OFFER:
                self._early[peer, note.serial] = note
                while offer := self._early.pop((peer, self._next_serials[peer]), None):
                    self._next_serials[peer] += 1
                    self._find_receive(peer, offer)
            case _Kind.ACCEPTANCE:
                send = self._sending.pop((peer, note.serial))
                send.answer = note
                send.wake()
            case _Kind.PIECE:
                receive = self._receiving[peer, note.serial]
                receive.elements_received += receive.flat.write(note.data, note.elements)
                receive.wake()

    def _find_offer(self, receive: Transfer) -> None:
        for position, (peer, offer) in enumerate(self._offers.get(receive.tag, ())):
            if receive.peer in (None, peer):
                _remove(self._offers, receive.tag, position)
                return _match(receive, peer, offer)
        self._receives[receive.tag].append(receive)

    def _find_receive(self, peer: int, offer: _Note) -> None:
        for position, receive in enumerate(self._receives.get(offer.tag, ())):
            if receive.peer in (None, peer):
                _remove(self._receives, offer.tag, position)
                return _match(receive, peer, offer)
        self._offers[offer.tag].append((peer, offer))


def _match(receive: Transfer, peer: int, offer: _Note) -> None:
    receive.peer, receive.answer = peer, offer
    receive.wake()


def _remove(by_tag: dict[int, list[Any]], tag: int, position: int) -> None:
    # Programs use step numbers as tags, so an empty list must not stay.
    del by_tag[tag][position]
    if not by_tag[tag]:
        del by_tag[tag]
