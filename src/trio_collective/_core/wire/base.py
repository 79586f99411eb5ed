"""What the engine needs from a wire format, and the part of decoding that both formats share."""

import sys
from abc import ABC, abstractmethod
from typing import Final, Protocol

from ..tag import Tag
from .control import Control
from .limits import WireError
from .memory import new_buffer

#: Bytes to send: immutable, or a flat view that the caller lends until the call returns.
Payload = bytes | memoryview
#: How many of a peer's latest payloads are kept, and how many bytes of them. Larger payloads get
#: huge pages, which make fresh memory cheap enough.
PAYLOADS_KEPT: Final = 4
BYTES_KEPT: Final = 4 * 2**20
#: The reference count of an item that only its list holds. It differs between Python versions.
_UNSHARED: Final = next(map(sys.getrefcount, [bytearray()]))


class Destination(Protocol):
    def deliver(self, signature: bytes, sequence: int, payload: bytes) -> None: ...


class Receiver(Protocol):
    """Takes what a decoder finds. Either method may raise `WireError`."""

    def admit(self, route: bytes, size: int) -> Destination:
        """Accept a message of `size` bytes, signature included, before it is allocated."""

    def control(self, message: Control) -> None: ...


class Assembly:
    """A payload that arrives in several reads, filled in place and handed over with no copy."""

    __slots__ = ("_file", "destination", "filled", "sequence", "signature", "size")

    def __init__(
        self, destination: Destination, signature: bytes, sequence: int, size: int
    ) -> None:
        self.destination, self.signature, self.sequence = destination, signature, sequence
        self.size, self.filled = size, 0
        self._file = new_buffer(size)

    def buffer(self) -> memoryview:
        """All of the payload. A view that is not released would force a copy in `deliver`."""
        return self._file.getbuffer()

    def deliver(self) -> bytes:
        payload = self._file.getvalue()
        self.destination.deliver(self.signature, self.sequence, payload)
        return payload


class Decoder(ABC):
    """Turns one connection's bytes into calls on a `Receiver`.

    While `due` is not zero, that many payload bytes come next, and the reader may put them
    straight into `space()` and report them to `advance` instead of calling `feed`.
    """

    def __init__(self, receiver: Receiver, max_payload: int) -> None:
        self._receiver, self._max_payload = receiver, max_payload
        self._held = b""
        self._filling: Assembly | None = None
        self._kept: list[bytes] = []
        self.due = 0
        #: How much to read next, so as not to copy much that could have been read in place.
        self.read_size = 2**16

    @property
    def between_frames(self) -> bool:
        return not self._held and not self.due

    @property
    def between_messages(self) -> bool:
        """Whether no payload is waiting for more pieces."""
        return self.between_frames

    def feed(self, data: bytes) -> None:
        if self._held:
            data, self._held = self._held + data, b""
        start, end = 0, len(data)
        while start < end:
            if self.due:
                count = min(self.due, end - start)
                with self.space() as space:
                    space[:count] = memoryview(data)[start : start + count]
                self.advance(count)
            elif not (count := self._parse(data, start)):
                self._held = data[start:]
                return
            start += count

    def space(self) -> memoryview:
        """Where the `due` bytes go. Release it before calling `advance`."""
        assert self._filling is not None
        with self._filling.buffer() as whole:
            return whole[self._filling.filled : self._filling.filled + self.due]

    def advance(self, count: int) -> None:
        assembly = self._filling
        assert assembly is not None
        assembly.filled += count
        self.due -= count
        if assembly.filled == assembly.size:
            self._filling = None
            self._complete(assembly)

    def discard(self) -> None:
        """Free all that is held, once nothing more will be read."""
        self._filling, self._kept = None, []

    def _assemble(self, to: Destination, signature: bytes, sequence: int, size: int) -> Assembly:
        # An old payload is let go only now, so that this one gets its memory. Otherwise a caller
        # would free every member's payload at once, `malloc` would return that much to the kernel,
        # and the next call would spend most of its time on page faults. More than one is kept only
        # while callers still hold the older ones.
        kept = self._kept
        if kept and next(map(sys.getrefcount, kept)) == _UNSHARED:
            del kept[0]
        while kept and (len(kept) >= PAYLOADS_KEPT or size + sum(map(len, kept)) > BYTES_KEPT):
            del kept[0]
        return Assembly(to, signature, sequence, size)

    def _complete(self, assembly: Assembly) -> None:
        payload = assembly.deliver()
        if assembly.size < BYTES_KEPT:
            self._kept.append(payload)

    def _too_long(self, size: int) -> WireError:
        return WireError(f"a payload of {size} bytes is over max_payload ({self._max_payload})")

    @abstractmethod
    def _parse(self, data: bytes, start: int) -> int:
        """Take a frame, or its head, from `data` at `start`; return the bytes used, if any."""


class Format(ABC):
    """One wire format's frames."""

    @abstractmethod
    def narrow(self, tag: Tag) -> Tag:
        """What a frame can say of `tag`. Raises `ValueError` for a call that it cannot carry."""

    @abstractmethod
    def signature(self, tag: Tag) -> bytes:
        """Encode a tag, less its sequence number and lane. Equal calls give equal bytes."""

    @abstractmethod
    def with_label(self, signature: bytes, label: int | str) -> bytes:
        """Add a label to the signature of a tag that has none. This is quicker than `signature`."""

    @abstractmethod
    def tag(self, signature: bytes, sequence: int, lane: str) -> Tag:
        """The reverse of `signature`. Raises `WireError`."""

    @abstractmethod
    def head(self, route: bytes, signature: bytes, sequence: int, size: int, piece: int) -> bytes:
        """What goes before the first `piece` bytes of a payload of `size`."""

    @abstractmethod
    def continuation(self, route: bytes, piece: int) -> bytes:
        """What goes before each later piece."""

    @abstractmethod
    def decoder(self, receiver: Receiver, max_payload: int) -> Decoder: ...
