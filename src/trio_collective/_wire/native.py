"""The native wire's frames. docs/wire.md is the specification."""

import struct
from collections.abc import Callable, Sequence
from typing import Final

from .._tag import Tag
from . import records
from .base import Assembly, Decoder, Format, Sink
from .control import Control, Failure, encode_failure
from .limits import MAX_CONTROL, MAX_NAME, MAX_PIECE, MAX_RANKS, WireError, check_tag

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
    tuple[int | tuple[int, int, int], ...],
    int | None,
    str | None,
    str | None,
    tuple[int, ...] | None,
    int | str | None,
]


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


def _runs(members: Sequence[int]) -> tuple[int | tuple[int, int, int], ...]:
    """Shorten evenly spaced ranks to (first, count, step): every frame carries the members."""
    runs: list[int | tuple[int, int, int]] = []
    start = 0
    while start < len(members):
        end = start + 1
        step = members[end] - members[start] if end < len(members) else 0
        while end < len(members) and members[end] - members[end - 1] == step:
            end += 1
        if end - start < 3:
            end = start + 1
            runs.append(members[start])
        else:
            runs.append((members[start], end - start, step))
        start = end
    return tuple(runs)


def _members(runs: Sequence[int | tuple[int, int, int]]) -> tuple[int, ...]:
    members: list[int] = []
    for run in runs:
        first, count, step = (run, 1, 0) if isinstance(run, int) else run
        if len(members) + count > MAX_RANKS:
            raise WireError(f"a group of more than {MAX_RANKS} members")
        members += (first + index * step for index in range(count))
    return tuple(members)


class NativeFormat(Format):
    has_control = True

    def narrow(self, tag: Tag) -> Tag:
        return tag

    def signature(self, tag: Tag) -> bytes:
        runs = _runs(tag.members)
        return records.dumps(
            (tag.kind, tag.group, runs, tag.root, tag.op, tag.dtype, tag.shape, tag.label)
        )

    def tag(self, signature: bytes, sequence: int, lane: str) -> Tag:
        kind, group, runs, root, op, dtype, shape, label = records.loads(_Signature, signature)
        members = _members(runs)
        return check_tag(Tag(kind, group, sequence, members, root, op, dtype, shape, label, lane))

    def head(self, route: bytes, signature: bytes, sequence: int, size: int, piece: int) -> bytes:
        header = _HEADER.pack(_FIRST, len(route), len(signature), piece, sequence, size)
        return header + route + signature

    def continuation(self, route: bytes, piece: int) -> bytes:
        return _HEADER.pack(_MORE, len(route), 0, piece, 0, 0) + route

    def decoder(self, sink: Sink, max_payload: int) -> Decoder:
        return _NativeDecoder(sink, max_payload)


class _NativeDecoder(Decoder):
    def __init__(self, sink: Sink, max_payload: int) -> None:
        super().__init__(sink, max_payload)
        # At most one for each route, whose number the sink bounds.
        self._unfinished: dict[bytes, Assembly] = {}
        self._route: bytes | None = None

    @property
    def between_messages(self) -> bool:
        return not self._unfinished

    def discard(self) -> None:
        super().discard()
        self._unfinished.clear()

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
            destination = self._sink.admit(route, signature_size + size)
            signature, end = data[signature_start:body], body + size
            if piece == size and end <= len(data):
                destination.deliver(signature, sequence, data[body:end])
                return end - start
            if not 0 < piece <= size:
                raise WireError(f"a piece of {piece} bytes in a payload of {size}")
            spare = self._spare(size)
            self._unfinished[route] = Assembly(destination, signature, sequence, size, spare)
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
        self._sink.control(records.loads(Control, payload))

    def _complete(self, assembly: Assembly) -> None:
        if self._route is not None:
            del self._unfinished[self._route]
            if not self._unfinished:
                self.read_size = 2**16
        assembly.deliver()
