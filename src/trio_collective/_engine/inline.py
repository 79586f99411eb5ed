"""What a socket must offer for the engine to use it without awaiting."""

from abc import ABC, abstractmethod
from collections.abc import Sequence


class InlineSocket(ABC):
    """A connected stream socket with non-blocking calls.

    The kernel's sockets and the fake network's both provide this, so that simulations run the
    same code as production. The `_nowait` methods raise `BlockingIOError` when they can do
    nothing, and any other `OSError` as the system call would.
    """

    __slots__ = ()

    @abstractmethod
    def send_nowait(self, data: bytes, /) -> int:
        """Send a prefix of `data` and return its length."""

    @abstractmethod
    def sendmsg_nowait(self, buffers: Sequence[bytes | memoryview], /) -> int:
        """Send a prefix of the buffers, taken as one, keeping no reference to them."""

    @abstractmethod
    def recv_nowait(self, size: int, /) -> bytes:
        """Return up to `size` bytes; none at the end of the stream."""

    @abstractmethod
    def recv_into_nowait(self, buffer: memoryview, /) -> int:
        """Fill a prefix of `buffer` and return its length; 0 at the end of the stream."""

    @abstractmethod
    async def wait_readable(self) -> None:
        """Checkpoint, and wait until there is data, an end of stream or an error."""

    @abstractmethod
    async def wait_writable(self) -> None:
        """Checkpoint, and wait until there is room or an error."""

    @abstractmethod
    def shutdown(self, flag: int, /) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Close the socket. Tasks that wait on it get `trio.ClosedResourceError`."""
