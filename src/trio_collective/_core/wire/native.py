"""The native wire's frames. docs/wire.md is the specification.

A frame is a header, a route that names its lane or mailbox, a signature that describes its call,
and a piece of payload. Large payloads go in several pieces, between which other routes' frames
and control messages may come, so the decoder assembles one payload for each route.
"""

import functools
import json
import struct
from collections.abc import Callable
from typing import Final

from ..tag import Tag
from . import records
from .base import Assembly, Decoder, Format, Receiver
from .control import Control, Failure, encode_failure
from .limits import MAX_CONTROL, MAX_NAME, MAX_PIECE, WireError, check_tag
from .members import Runs, from_runs, to_runs

# Frame type, route length, signature length, piece length, sequence number, payload length.
_HEADER: Final = struct.Struct("<BBHIQQ")
_HEADER_SIZE: Final = _HEADER.size
_unpack_header: Final[Callable[[bytes, int], tuple[int, ...]]] = _HEADER.unpack_from
_FIRST: Final = 0xF5
_MORE: Final = 0xF6
_CONTROL: Final = 0xF7

DEFAULT_LANE: Final = b""
LANE: Final = b"L"
MAILBOX: Final = b"M"

# Kind, group, members, root, operator, element type, shape, label.
_Signature = tuple[
    str,
    int | str,
    Runs,
    int | None,
    str | None,
    str | None,
    tuple[int, ...] | None,
    int | str | None,
]
#: Where the label stands in a signature that has none.
_LABEL_START: Final = -len(b"null]")


def route_name(route: bytes) -> str:
    """The name of the lane or mailbox for which `route` stands. Raises `WireError`."""
    if route == DEFAULT_LANE:
        return ""
    if route[:1] in (LANE, MAILBOX) and route != LANE and len(route) <= 1 + MAX_NAME:
        try:
            return route[1:].decode()
        except UnicodeDecodeError:
            pass
    raise WireError(f"{route[:40]!r} names no lane or mailbox of at most {MAX_NAME} bytes")


def control_frame(message: Control) -> bytes:
    """The frame for a message; nothing, for a probe that has grown too long to go further."""
    body = (
        encode_failure(message, MAX_CONTROL)
        if isinstance(message, Failure)
        else records.dumps(message)
    )
    if len(body) > MAX_CONTROL:
        return b""
    return _HEADER.pack(_CONTROL, 0, 0, len(body), 0, len(body)) + body


@functools.lru_cache(maxsize=256)
def _signature_start(kind: str, group: int | str, members: tuple[int, ...], *rest: object) -> bytes:
    """A signature up to its shape, which like the label may be new on every call."""
    return records.dumps((kind, group, to_runs(members), *rest)).removesuffix(b"]")


class NativeFormat(Format):
    def narrow(self, tag: Tag) -> Tag:
        return tag

    def signature(self, tag: Tag) -> bytes:
        start = _signature_start(tag.kind, tag.group, tag.members, tag.root, tag.op, tag.dtype)
        shape = "null" if tag.shape is None else f"[{','.join(map(str, tag.shape))}]"
        signature = b"%b,%b,null]" % (start, shape.encode())
        return signature if tag.label is None else self.with_label(signature, tag.label)

    def with_label(self, signature: bytes, label: int | str) -> bytes:
        if isinstance(label, int):
            return b"%b%d]" % (signature[:_LABEL_START], label)
        return b"%b%b]" % (signature[:_LABEL_START], json.dumps(label).encode())

    def tag(self, signature: bytes, sequence: int, lane: str) -> Tag:
        kind, group, runs, root, op, dtype, shape, label = records.loads(_Signature, signature)
        members = from_runs(runs)
        return check_tag(Tag(kind, group, sequence, members, root, op, dtype, shape, label, lane))

    def head(self, route: bytes, signature: bytes, sequence: int, size: int, piece: int) -> bytes:
        header = _HEADER.pack(_FIRST, len(route), len(signature), piece, sequence, size)
        return header + route + signature

    def continuation(self, route: bytes, piece: int) -> bytes:
        return _HEADER.pack(_MORE, len(route), 0, piece, 0, 0) + route

    def decoder(self, receiver: Receiver, max_payload: int) -> Decoder:
        return _NativeDecoder(receiver, max_payload)


class _NativeDecoder(Decoder):
    def __init__(self, receiver: Receiver, max_payload: int) -> None:
        super().__init__(receiver, max_payload)
        # At most one for each route, whose number the receiver bounds.
        self._unfinished: dict[bytes, Assembly] = {}
        self._route: bytes | None = None
        self._largest_whole = min(max_payload, MAX_PIECE)

    @property
    def between_messages(self) -> bool:
        return not self._unfinished

    def discard(self) -> None:
        super().discard()
        self._unfinished.clear()

    def feed(self, data: bytes) -> None:
        # Nearly every read is one whole message, and nothing else.
        if len(data) >= _HEADER_SIZE and not (self._held or self.due or self._unfinished):
            frame_type, route_size, signature_size, piece, sequence, size = _unpack_header(data, 0)
            signature_start = _HEADER_SIZE + route_size
            body = signature_start + signature_size
            if frame_type == _FIRST and len(data) - body == size == piece <= self._largest_whole:
                route = data[_HEADER_SIZE:signature_start]
                destination = self._receiver.admit(route, signature_size + size)
                return destination.deliver(data[signature_start:body], sequence, data[body:])
        super().feed(data)

    def _parse(self, data: bytes, start: int) -> int:
        if not _FIRST <= data[start] <= _CONTROL:
            raise WireError(f"bytes that are no frame: {data[start : start + 24]!r}")
        route_start = start + _HEADER_SIZE
        if route_start > len(data):
            return 0
        frame_type, route_size, signature_size, piece, sequence, size = _unpack_header(data, start)
        if frame_type == _CONTROL:
            self._begin_control(size, well_formed=piece == size and not route_size | signature_size)
            return _HEADER_SIZE
        if size > self._max_payload:
            raise self._too_long(size)
        if piece > MAX_PIECE:
            raise WireError(f"a piece of {piece} bytes is over the limit of {MAX_PIECE}")

        signature_start = route_start + route_size
        body = signature_start + signature_size
        if body > len(data):
            return 0
        route = data[route_start:signature_start]
        if frame_type == _FIRST:
            if route in self._unfinished:
                raise WireError("a payload began inside another")
            destination = self._receiver.admit(route, signature_size + size)
            signature, end = data[signature_start:body], body + size
            if piece == size and end <= len(data):
                destination.deliver(signature, sequence, data[body:end])
                return end - start
            if not 0 < piece <= size:
                raise WireError(f"a piece of {piece} bytes in a payload of {size}")
            self._unfinished[route] = self._assemble(destination, signature, sequence, size)
        self._begin_piece(route, piece)
        return body - start

    def _begin_piece(self, route: bytes, piece: int) -> None:
        assembly = self._unfinished.get(route)
        if assembly is None or not 0 < piece <= assembly.size - assembly.filled:
            raise WireError(f"a piece of {piece} bytes fits no payload")
        self._route, self._filling, self.due = route, assembly, piece
        self.read_size = 2**12

    def _begin_control(self, size: int, *, well_formed: bool) -> None:
        if size > MAX_CONTROL:
            raise WireError(f"a control message of {size} bytes is over the limit of {MAX_CONTROL}")
        if not size or not well_formed:
            raise WireError("a malformed control frame")
        self._route, self._filling, self.due = None, Assembly(self, b"", 0, size), size

    def deliver(self, signature: bytes, sequence: int, payload: bytes) -> None:
        """Take a whole control message, as its `Destination`."""
        self._receiver.control(records.loads(Control, payload))

    def _complete(self, assembly: Assembly) -> None:
        if self._route is None:
            assembly.deliver()
            return
        del self._unfinished[self._route]
        if not self._unfinished:
            self.read_size = 2**16
        super()._complete(assembly)
