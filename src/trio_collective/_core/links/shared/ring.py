"""A link through shared memory.

Each direction is a ring of bytes, with one writer and one reader, that carries the usual frames.
A large piece goes in one of the writer's slots instead. The writer then records a *loan*, which
says which slot that is, and where in the ring the piece belongs. docs/wire.md has the layout.

A Unix socket joins the two ranks too. A byte on it wakes a rank that sleeps for data or for room,
and its closing tells that the peer has gone.

Memory ordering. Python has no atomics, so this relies on x86-64, and is used nowhere else:

1. An aligned word of 8 bytes is loaded and stored whole.
2. Stores become visible in order, and loads are made in order. So a reader that sees `HEAD` sees
   the bytes, slots and loans before it; glibc fences the copies that bypass the cache.
3. A store is not visible before an earlier load is made. So a writer that sees `TAIL` may
   overwrite all that lies before it.
4. A load *can* overtake an earlier store. Where each side stores one word and then loads the
   other's (`HEAD` and `ASLEEP_AT`; `TAIL` and `WANTS_ROOM`), both could miss, and sleep for ever.
   So both take and release a lock in between, which takes an atomic instruction: a full fence.

The peer can write anything here. So each word that it writes is loaded once and checked before it
is used, and bytes are copied out before they are parsed.
"""

import errno
import socket
import threading
from collections.abc import Hashable
from typing import Final

import trio

from ...wire.base import Decoder, Payload
from ...wire.limits import WireError
from ..base import InlineLink
from ..sockets import KernelSocket
from .memory import Memory
from .slots import SLOT_SIZE, SLOTS, Slots

RING_SIZE: Final = 2**18
_WORDS_SIZE: Final = 2**11
#: The words of both directions, and then their rings.
MEMORY_SIZE: Final = 2 * (_WORDS_SIZE + RING_SIZE)

# One direction's words. Positions count bytes since the link was made. Words that different
# sides write often are on different cache lines.
HEAD: Final = 0  # The writer has written up to here,
LENT: Final = 1  # and has made this many loans.
TAIL: Final = 16  # The reader has read up to here, with the loans at that position.
ASLEEP_AT: Final = 32  # One more than the position at which the reader last went to sleep.
WANTS_ROOM: Final = 48  # Set by the writer, and cleared by the reader, which wakes the writer.
LOANS: Final = 64  # The last loans, each as a position, a slot and a length.

#: The slots that one peer may hold, so that one which does not read holds up no other.
MOST_LOANS: Final = 4
#: Bytes of the ring that are parsed in one scheduler turn.
_STEP: Final = 2**17


class RingLink(InlineLink):
    def __init__(
        self, sock: KernelSocket, side: int, memory: Memory, slots: Slots, their_slots: Memory
    ) -> None:
        """`memory` holds both rings, and `side` says which of the two this rank writes."""
        super().__init__("shared memory", self._has_data, None)
        self._socket, self._map, self._memories = sock, memory.map, (memory, their_slots)
        words = [memory.view(at, at + _WORDS_SIZE, words=True) for at in (0, _WORDS_SIZE)]
        starts = [2 * _WORDS_SIZE, 2 * _WORDS_SIZE + RING_SIZE]
        self._out, self._in = words[side], words[1 - side]
        self._out_start, self._in_start = starts[side], starts[1 - side]
        self._fence = threading.Lock()

        self._head = self._lent = 0
        #: Up to this position, a write need neither look for room nor wrap around.
        self._fast_until = 0
        self._slots, self._loans = slots, slots.add_link(lambda: self._out[TAIL])
        self._room = trio.lowlevel.ParkingLot()
        self._wants_room = False
        #: The tail that the last write found, if it found no room.
        self._last_tail = 0

        self._their_slots = their_slots.view(0, SLOTS * SLOT_SIZE)
        self._borrowed = 0
        self._hung_up = False

    # Writing

    def send_nowait(self, frame: bytes, /) -> int:
        start = self._head
        head = start + len(frame)
        if head > self._fast_until:
            return self.send_some_nowait([frame], None)
        # The map's own position follows the head: that is quicker than a slice.
        self._map.write(frame)
        words = self._out
        words[HEAD] = self._head = head
        with self._fence:
            if words[ASLEEP_AT] == start + 1:
                self._wake_peer()
        return head - start

    def send_some_nowait(self, buffers: list[Payload], key: Hashable) -> int:
        if self._hung_up:
            raise BrokenPipeError(errno.EPIPE, "the other rank has closed its end")
        start = self._head
        self._last_tail = tail = self._out[TAIL]
        if not start - RING_SIZE <= tail <= start:
            raise OSError(errno.EPROTO, "it gave a position outside its ring")
        limit, lent = tail + RING_SIZE, 0
        if key is not None and self._lend(buffers[1], key, start + len(buffers[0]), limit):
            buffers, lent = buffers[:1], len(buffers[1])
        head = start
        for buffer in buffers:
            head = self._copy_in(buffer, head, limit)
        if head == start:
            raise BlockingIOError
        self._map.seek(self._out_start + head % RING_SIZE)
        self._fast_until = min(limit, head - head % RING_SIZE + RING_SIZE)
        self._out[HEAD] = self._head = head
        with self._fence:
            if self._out[ASLEEP_AT] == start + 1:
                self._wake_peer()
        return head - start + lent

    def _copy_in(self, buffer: Payload, head: int, limit: int) -> int:
        with memoryview(buffer) as view:
            done = 0
            while count := min(len(view) - done, limit - head, RING_SIZE - head % RING_SIZE):
                at = self._out_start + head % RING_SIZE
                self._map[at : at + count] = view[done : done + count]
                head, done = head + count, done + count
        return head

    def _lend(self, piece: Payload, key: Hashable, position: int, limit: int) -> bool:
        """Put a piece in a slot, or return False if it must go through the ring."""
        self._slots.reclaim()
        if position > limit or len(self._loans) >= MOST_LOANS:
            raise BlockingIOError
        slot = self._slots.lend(piece, key, self._loans, position)
        if slot is None:
            # Wait only for slots that this peer holds, since the others may never read.
            if self._loans:
                raise BlockingIOError
            return False
        words, at = self._out, LOANS + 3 * (self._lent % MOST_LOANS)
        words[at], words[at + 1], words[at + 2] = position, slot, len(piece)
        words[LENT] = self._lent = self._lent + 1
        return True

    async def _wait_writable(self) -> None:
        self._out[WANTS_ROOM] = 1
        with self._fence:
            unchanged = self._out[TAIL] == self._last_tail
        if unchanged:
            self._wants_room = True
            await self._room.park()
        else:
            await trio.lowlevel.checkpoint()

    def _wake_peer(self) -> None:
        try:  # noqa: SIM105
            self._socket.send_nowait(b"\0")
        except OSError:
            pass  # It has wake-ups waiting already, or the reader is about to find the peer gone.

    async def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def delivered(self) -> bool:
        return True

    # Reading

    def _has_data(self) -> bool:
        return self._in[HEAD] != self.bytes_read

    async def _wait_readable(self) -> None:
        self._in[ASLEEP_AT] = self.bytes_read + 1
        with self._fence:
            more = self._hung_up or self._in[HEAD] != self.bytes_read
        if more:
            return await trio.lowlevel.checkpoint()
        await self._socket.wait_readable()
        try:
            self._hung_up = not self._socket.recv_nowait(4096)
        except BlockingIOError:
            pass
        except ConnectionError:
            self._hung_up = True

    def _read(self, decoder: Decoder) -> bool:
        words, tail = self._in, self.bytes_read
        if self._wants_room:
            # Only this task reads the socket, and it cannot tell whether a wake-up was for room.
            self._wants_room = False
            self._room.unpark_all()
        head = words[HEAD]
        if head == tail:
            if self._hung_up:
                self._fast_until = 0
            return not self._hung_up
        if not tail < head <= tail + _STEP:
            if not tail < head <= tail + RING_SIZE:
                raise WireError("a position outside its ring")
            head = tail + _STEP
        if words[LENT] == self._borrowed:
            decoder.feed(self._copy_out(tail, head))
        else:
            head = self._read_with_loan(decoder, tail, head)
        words[TAIL] = self.bytes_read = head
        with self._fence:
            if words[WANTS_ROOM]:
                words[WANTS_ROOM] = 0
                self._wake_peer()
        return True

    def _copy_out(self, tail: int, head: int) -> bytes:
        base = self._in_start
        start = tail % RING_SIZE
        end = start + head - tail
        if end <= RING_SIZE:
            return self._map[base + start : base + end]
        return self._map[base + start : base + RING_SIZE] + self._map[base : base + end - RING_SIZE]

    def _read_with_loan(self, decoder: Decoder, tail: int, head: int) -> int:
        """Read up to the next loan and take it, if it lies before `head`. Returns the new tail."""
        at = LOANS + 3 * (self._borrowed % MOST_LOANS)
        position, slot, length = self._in[at : at + 3].tolist()
        if position <= tail or slot >= SLOTS or not 0 < length <= SLOT_SIZE:
            raise WireError("a loan outside its ring or its slots")
        decoder.feed(self._copy_out(tail, min(position, head)))
        if position > head:
            return head
        if length != decoder.due:
            raise WireError(f"a loan of {length} bytes where {decoder.due} are due")
        with decoder.space() as space:
            space[:] = self._their_slots[slot * SLOT_SIZE : slot * SLOT_SIZE + length]
        self._borrowed += 1
        decoder.advance(length)
        return position

    async def _close(self) -> None:
        self._hung_up, self._fast_until = True, 0
        for memory in self._memories:
            memory.close()
        self._socket.close()
