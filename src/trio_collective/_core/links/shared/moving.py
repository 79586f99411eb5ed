"""Moves a connection between two ranks of one host off TCP, before any frame is sent on it.

The lower rank listens on an abstract Unix socket. It sends that socket's name and a token over the
TCP connection, whose handshake has shown who is at the other end. If the higher rank can reach the
socket, the two share a kernel. It calls with the token and offers its shared memory, and the lower
rank answers with its own. Memory is handed only to a caller that has the token.

The two take turns. Each step does some local work, and then says over TCP whether that worked.
After a "no", both stay on TCP. If only the memory is lacking, they send their frames over the Unix
socket. The reason for either is logged at DEBUG.
"""

import contextlib
import errno
import hmac
import logging
import os
import platform
import secrets
import socket
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Final

import trio

from ...wire.base import Decoder, Payload
from ..base import Link, Pause
from ..kernel import NO_SIGNAL, is_kernel_socket, try_option
from ..sockets import KernelSocket, SocketLink
from ..streams import close_now, open_link, send_all, socket_under
from .memory import Memory, spare_address_space
from .ring import MEMORY_SIZE, RingLink
from .slots import SLOT_SIZE, SLOTS, Slots

POSSIBLE: Final = sys.platform == "linux"
#: Other processors order their stores more loosely than a ring needs, so they use the Unix socket.
RINGS = platform.machine() == "x86_64" and sys.maxsize > 2**32

_TOKEN_SIZE: Final = 16
_YES, _NO = b"Y", b"N"
_BACKLOG: Final = 16
_SOCKET_BUFFER: Final = 2**21
#: The most descriptors that a neighbour takes during its move, and those left for the program.
_DESCRIPTORS_EACH: Final = 7
_DESCRIPTORS_SPARED: Final = 64
#: Under `ulimit -v`, the most of what is left that a mesh may map. The rest is the program's.
_SHARE_OF_ADDRESS_SPACE: Final = 1 / 16

logger = logging.getLogger("trio_collective")


class Neighbourhood:
    """What one rank's links to the other ranks of its host have in common."""

    def __init__(self, mesh_size: int) -> None:
        self._mesh_size = mesh_size
        self._slots: Slots | None = None

    def slots(self) -> Slots:
        """Raises `OSError` if this rank cannot use shared memory, or had better not."""
        if self._slots is None:
            if not RINGS:
                raise OSError(errno.ENOTSUP, "shared memory needs an x86-64 processor")
            mapped = self._mesh_size * (SLOTS * SLOT_SIZE + MEMORY_SIZE)
            if mapped > _SHARE_OF_ADDRESS_SPACE * spare_address_space():
                raise OSError(errno.ENOMEM, "ulimit -v leaves too little for shared memory")
            self._slots = Slots()
        return self._slots

    def new_socket(self) -> KernelSocket:
        """Raises `OSError` unless there are descriptors for every rank to be a neighbour."""
        sock = KernelSocket(socket.socket(socket.AF_UNIX))
        needed = _DESCRIPTORS_EACH * self._mesh_size + _DESCRIPTORS_SPARED
        # A new descriptor is the lowest that is free, so it tells how many are in use.
        if sock.fileno() + needed > os.sysconf("SC_OPEN_MAX"):
            sock.close()
            raise OSError(errno.EMFILE, "too few descriptors to spare")
        return sock

    def close(self) -> None:
        if self._slots is not None:
            self._slots.memory.close()


class _Stay(Exception):
    """One of the two ranks could not take its step, for this reason."""


class MovingLink(Link):
    """Stands for a connection until `settle` has moved it, or has found that it cannot."""

    def __init__(
        self, stream: trio.abc.Stream, shared: Neighbourhood, rank: int, peer: int
    ) -> None:
        super().__init__("tcp")
        self._stream, self._shared, self._rank, self._peer = stream, shared, rank, peer
        #: What the new link will own, and what only the move needs.
        self._kept, self._temporary = contextlib.ExitStack(), contextlib.ExitStack()
        self._name = self._token = bytes(_TOKEN_SIZE)
        self._rings, self._their_slots = Memory(), Memory()
        #: Why this rank offered no memory, if it is the higher one and did not.
        self._not_offered: str | None = None

    async def settle(self) -> Link:
        with self._temporary, self._kept:
            self._kept.callback(self._rings.close)
            self._kept.callback(self._their_slots.close)
            try:
                await (self._lead() if self._rank < self._peer else self._follow())
            except _Stay as reason:
                logger.debug(
                    "rank %d stays on TCP with rank %d: %s", self._rank, self._peer, reason
                )
                return open_link(self._stream)
            await close_now(self._stream)
            self._kept.pop_all()
            return self._link

    async def _lead(self) -> None:
        await self._step(self._listen)
        await send_all(self._stream, self._name + self._token)
        await self._their_step()
        await self._step(self._accept)
        await self._their_step()

    async def _follow(self) -> None:
        await self._their_step()
        self._name, self._token = await self._read(_TOKEN_SIZE), await self._read(_TOKEN_SIZE)
        await self._step(self._connect)
        await self._their_step()
        await self._step(self._take_answer)

    async def _step(self, work: Callable[[], None]) -> None:
        try:
            sock = socket_under(self._stream)
            if sock is None or not is_kernel_socket(sock):
                raise OSError(errno.ENOTSOCK, "the network is a fake")
            work()
        except OSError as error:
            await send_all(self._stream, _NO)
            raise _Stay(error) from None
        await send_all(self._stream, _YES)

    async def _their_step(self) -> None:
        if await self._read(1) != _YES:
            raise _Stay("that rank could not move, and its log says why")

    async def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self._stream.receive_some(size - len(data))):
                raise trio.BrokenResourceError
            data += more
        return data

    def _address(self) -> bytes:
        return b"\0trio-collective-" + self._name.hex().encode()

    def _listen(self) -> None:
        self._name, self._token = secrets.token_bytes(_TOKEN_SIZE), secrets.token_bytes(_TOKEN_SIZE)
        self._listener = self._temporary.enter_context(self._shared.new_socket())
        self._listener.bind(self._address())
        self._listener.listen(_BACKLOG)

    def _connect(self) -> None:
        self._socket = self._kept.enter_context(self._shared.new_socket())
        self._socket.connect(self._address())
        try:
            slots = self._shared.slots()
            self._rings.create(MEMORY_SIZE, peers_write=True)
            fds = [self._rings.fd, slots.memory.fd]
        except OSError as error:
            fds, self._not_offered = [], str(error)
        _send_descriptors(self._socket, self._token, fds)
        self._rings.close_descriptor()

    def _accept(self) -> None:
        # The peer's call is in the backlog by now, perhaps behind those of strangers.
        for _ in range(_BACKLOG + 1):
            with KernelSocket(self._listener.accept()[0]) as caller, _received(caller) as heard:
                said, fds = heard
                if hmac.compare_digest(said, self._token):
                    self._socket = self._kept.enter_context(KernelSocket(caller))
                    return self._answer(fds)
        raise OSError(errno.EACCES, "no caller has the token")

    def _answer(self, fds: list[int]) -> None:
        try:
            if len(fds) != 2:
                raise OSError(errno.ENOTSUP, "that rank offered no memory, and its log says why")
            slots = self._shared.slots()
            self._rings.adopt(fds[0], MEMORY_SIZE, writable=True)
            self._use_rings(0, fds[1])
        except OSError as error:
            self._use_socket(str(error))
            _send_descriptors(self._socket, _NO, [])
        else:
            _send_descriptors(self._socket, _YES, [slots.memory.fd])

    def _take_answer(self) -> None:
        with _received(self._socket) as (said, fds):
            if said == _YES and len(fds) == 1 and self._not_offered is None:
                self._use_rings(1, fds[0])
            elif said == _NO:
                self._use_socket(self._not_offered or "that rank declined, and its log says why")
            else:
                raise OSError(errno.EPROTO, "no answer came with the memory")

    def _use_rings(self, side: int, their_slots: int) -> None:
        self._their_slots.adopt(their_slots, SLOTS * SLOT_SIZE, writable=False)
        slots = self._shared.slots()
        self._link: Link = RingLink(self._socket, side, self._rings, slots, self._their_slots)

    def _use_socket(self, reason: str) -> None:
        logger.debug("rank %d uses a Unix socket with rank %d: %s", self._rank, self._peer, reason)
        self._rings.close()
        try_option(self._socket, socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        self._link = SocketLink(self._socket, "unix socket")

    async def read_all(self, decoder: Decoder, pause: Pause | None) -> None:
        raise trio.BrokenResourceError

    async def send_some(self, buffers: list[Payload], key: Hashable) -> int:
        raise trio.BrokenResourceError

    async def send_eof(self) -> None:
        raise trio.BrokenResourceError

    async def _close(self) -> None:
        await close_now(self._stream)


def _send_descriptors(sock: socket.socket, data: bytes, fds: list[int]) -> None:
    # socket.send_fds would drop the flag against SIGPIPE.
    packed = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
    sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)] if fds else [], NO_SIGNAL)


@contextlib.contextmanager
def _received(sock: socket.socket) -> Iterator[tuple[bytes, list[int]]]:
    """What has come on a Unix socket, with descriptors that last as long as the block."""
    try:
        data, extras, flags, _ = sock.recvmsg(
            _TOKEN_SIZE, socket.CMSG_LEN(8), socket.MSG_CMSG_CLOEXEC
        )
    except (BlockingIOError, ConnectionError):
        data, extras, flags = b"", [], 0
    fds = [fd for *_, packed in extras for fd in memoryview(packed).cast("i")]
    try:
        # The kernel drops the descriptors for which this process has no room.
        yield (b"" if flags & socket.MSG_CTRUNC else data), fds
    finally:
        for fd in fds:
            os.close(fd)
