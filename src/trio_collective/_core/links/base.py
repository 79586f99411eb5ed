"""What the engine may ask of a connection, and what its errors say of the rank at the other end."""

import contextlib
import errno
import ssl
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable
from typing import Final, Literal

import trio
from trio.lowlevel import cancel_shielded_checkpoint

from ..errors import PeerClosed, PeerLost, TransportError
from ..wire.base import Decoder, Payload
from .kernel import LinuxTcp
from .polling import Poller

Kind = Literal["tcp", "tls", "shared memory", "unix socket", "stream"]
Pause = Callable[[], Awaitable[None]]

#: How a connection fails. Anything else that comes out of a link is this rank's own fault.
BROKEN: Final = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)

_CLOSED: Final = {errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE, errno.ENOTCONN}
_UNREACHABLE: Final = {errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN}
#: Turns of the event loop for which a reader stays awake after a poll. They are enough for the call
#: that took the last frame to return, and for the next call to poll.
_LINGERING_TURNS: Final = 4


class StreamError(trio.BrokenResourceError):
    """Wraps whatever a user's stream raised, so that it counts as a broken connection."""


class Link(ABC):
    """One connection's bytes. One task at a time reads it, and one writes."""

    #: The link itself, if a caller may write to it without awaiting.
    inline: "InlineLink | None" = None
    #: Whether `poll` can see bytes that another process has sent.
    pollable = False

    def __init__(self, kind: Kind, tcp: LinuxTcp | None = None) -> None:
        self.kind, self._tcp = kind, tcp
        #: Whether `delivered` and `silent_for` are worth asking now and then. No event tells when
        #: their answers change.
        self.watchable = tcp is not None
        #: Grows whenever something has come.
        self.bytes_read = 0

    async def settle(self) -> "Link":
        """Return the link to use in place of this one. Call it before any read or write."""
        return self

    @abstractmethod
    async def read_all(self, decoder: Decoder, pause: Pause | None) -> None:
        """Pass bytes to `decoder` until the stream ends, awaiting `pause` after each read."""

    @abstractmethod
    async def send_some(self, buffers: list[Payload], key: Hashable) -> int:
        """Send a prefix of `buffers`, whose items may be copied or dropped meanwhile.

        With a `key`, they are a frame's head and a large piece. Equal keys mean equal pieces.
        """

    @abstractmethod
    async def send_eof(self) -> None: ...

    @abstractmethod
    async def _close(self) -> None: ...

    async def aclose(self, *, lost: bool) -> None:
        """Close at once. If the other end is `lost`, drop what it has yet to get."""
        if self._tcp is not None:
            self._tcp.prepare_to_close(lost=lost)
        await self._close()

    def poll(self, poller: Poller) -> None:  # noqa: B027
        """A call expects bytes soon: try to have them read in the next scheduler turn."""

    def delivered(self) -> bool:
        """Whether the other end is known to have all that was sent."""
        return self._tcp is not None and self._tcp.delivered()

    def silent_for(self) -> float:
        """Seconds since the other host was heard from, if it owes an answer; otherwise 0."""
        return 0.0 if self._tcp is None else self._tcp.silent_for()


class InlineLink(Link):
    """A link with calls that do not wait, which raise `BlockingIOError` if they can do nothing.

    Its reader, the peer's receive task, normally sleeps in the kernel. After a call has polled, the
    reader stays awake for a few turns of the event loop, since that is cheaper than being woken
    while calls come back to back. A poll only looks: the reader alone takes bytes from the link.
    """

    def __init__(
        self, kind: Kind, readable: Callable[[], object] | None, tcp: LinuxTcp | None
    ) -> None:
        """`readable` says whether there is something to read. Without it, nothing polls."""
        super().__init__(kind, tcp)
        self.pollable, self._readable = readable is not None, readable or (lambda: False)
        self.inline = self
        self._polled_by: Poller | None = None
        self._asleep = True

    @abstractmethod
    def send_nowait(self, frame: bytes, /) -> int:
        """Send a prefix of `frame` and return its length."""

    @abstractmethod
    def send_some_nowait(self, buffers: list[Payload], key: Hashable) -> int:
        """As `send_some`, keeping no reference to the buffers."""

    @abstractmethod
    def _read(self, decoder: Decoder) -> bool:
        """Read what has come, if anything, and return whether more may follow."""

    @abstractmethod
    async def _wait_readable(self) -> None: ...

    @abstractmethod
    async def _wait_writable(self) -> None: ...

    def poll(self, poller: Poller) -> None:
        self._polled_by = poller
        # A reader that is awake does the looking itself, so that its turn overlaps with the wait.
        if self._asleep and not self._readable():
            poller.spin(self._readable)

    async def read_all(self, decoder: Decoder, pause: Pause | None) -> None:
        readable, read, lingering = self._readable, self._read, 0
        while True:
            if lingering:
                await cancel_shielded_checkpoint()
                poller = self._polled_by
                if poller is None:
                    lingering -= 1
                    continue
                self._polled_by, lingering = None, _LINGERING_TURNS
                if not (readable() or poller.spin(readable)):
                    continue
            else:
                self._asleep = True
                await self._wait_readable()
                self._asleep = False
                if self._polled_by is not None:
                    self._polled_by, lingering = None, _LINGERING_TURNS
            if not read(decoder):
                return
            if pause is not None:
                await pause()

    async def send_some(self, buffers: list[Payload], key: Hashable) -> int:
        while buffers:
            with contextlib.suppress(BlockingIOError):
                return self.send_some_nowait(buffers, key)
            # The wait is outside any `except`, whose traceback would keep the caller's buffer.
            await self._wait_writable()
        return 0


def diagnose(rank: int, error: BaseException | None) -> PeerClosed | TransportError:
    """The cause to report when the link to `rank` has ended, with `error` or cleanly."""
    if isinstance(error, StreamError):
        error = error.__cause__
    if error is None:
        return PeerClosed(rank)
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    if isinstance(root, trio.BrokenResourceError | ssl.SSLEOFError | ssl.SSLSyscallError):
        return PeerClosed(rank)
    if isinstance(root, OSError) and not isinstance(root, ssl.SSLError):
        if root.errno in _CLOSED:
            return PeerClosed(rank)
        if root.errno in _UNREACHABLE:
            return PeerLost(rank)
    cause = TransportError(f"{type(root).__name__}: {root}"[:1000], rank)
    cause.__cause__ = error
    return cause
