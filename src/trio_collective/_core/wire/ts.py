"""The format of the Rust crate `ts_collective`, byte for byte."""

import struct
from typing import Final

from ..tag import Tag
from .base import Decoder, Format, Receiver
from .limits import WireError

MAGIC: Final = struct.pack("<I", 0x5453434D)
#: What follows the magic in a hello: the dialler's rank, and the size of the mesh.
CLAIM: Final = struct.Struct("<II")

_SIGNATURE: Final = struct.Struct("<BI")
_SEQUENCE_AND_SIZE: Final = struct.Struct("<QQ")
_HEADER_SIZE: Final = _SIGNATURE.size + _SEQUENCE_AND_SIZE.size

_CODES: Final = {"broadcast": 1, "all_gather": 2}
_KINDS: Final = {code: kind for kind, code in _CODES.items()}
_CARRIED_AS: Final = {
    "broadcast": "broadcast",
    "broadcast_object": "broadcast",
    "all_gather": "all_gather",
    "all_gather_i64": "all_gather",
    "all_gather_object": "all_gather",
    "all_reduce": "all_gather",
    "barrier": "all_gather",
}


def unsupported(what: str) -> ValueError:
    return ValueError(f"Wire.TS_COLLECTIVE cannot carry {what}; that needs Wire.NATIVE")


class TsFormat(Format):
    def narrow(self, tag: Tag) -> Tag:
        if tag.kind not in _CARRIED_AS:
            raise unsupported(tag.kind)
        if tag.dtype not in (None, "int64"):
            raise unsupported(f"{tag.kind} of {tag.dtype}, only of Python ints")
        return Tag(_CARRIED_AS[tag.kind], tag.group, tag.sequence)

    def signature(self, tag: Tag) -> bytes:
        return _SIGNATURE.pack(_CODES[self.narrow(tag).kind], tag.group)

    def with_label(self, signature: bytes, label: int | str) -> bytes:
        return signature

    def tag(self, signature: bytes, sequence: int, lane: str) -> Tag:
        code, group = _SIGNATURE.unpack(signature)
        return Tag(_KINDS[code], group, sequence)

    def head(self, route: bytes, signature: bytes, sequence: int, size: int, piece: int) -> bytes:
        return signature + _SEQUENCE_AND_SIZE.pack(sequence, size)

    def continuation(self, route: bytes, piece: int) -> bytes:
        # With one lane and no control frames, nothing can come between two pieces.
        return b""

    def decoder(self, receiver: Receiver, max_payload: int) -> Decoder:
        return _TsDecoder(receiver, max_payload)


class _TsDecoder(Decoder):
    def _parse(self, data: bytes, start: int) -> int:
        if data[start] not in _KINDS:
            raise WireError(f"bytes that are no frame: {data[start : start + 24]!r}")
        body = start + _HEADER_SIZE
        if body > len(data):
            return 0
        signature = data[start : start + _SIGNATURE.size]
        numbers: tuple[int, ...] = _SEQUENCE_AND_SIZE.unpack_from(data, start + _SIGNATURE.size)
        sequence, size = numbers
        if size > self._max_payload:
            raise self._too_long(size)
        destination = self._receiver.admit(b"", len(signature) + size)
        if body + size <= len(data):
            destination.deliver(signature, sequence, data[body : body + size])
            return _HEADER_SIZE + size
        self._filling, self.due = self._assemble(destination, signature, sequence, size), size
        return _HEADER_SIZE
