"""A second implementation of the wires, from docs/wire.md. It shares no code with the library."""

import json
import struct
from typing import NamedTuple

FIRST, MORE, CONTROL = 0xF5, 0xF6, 0xF7
HEADER = struct.Struct("<BBHIQQ")
TS_HEADER = struct.Struct("<BIQQ")
GREETING_SIZE = 40
OVERHEAD = 256


def to_json(value):
    return json.dumps(value, separators=(",", ":")).encode()


def record(type, **fields):
    return {"type": type, **fields}


def tag(kind="barrier", group=0, sequence=1, **fields):
    return record("Tag", kind=kind, group=group, sequence=sequence, **fields)


def greeting(version=3, has_secret=False, nonce=bytes(32)):
    return b"TRCO" + struct.pack("<HBB", version, has_secret, 0) + nonce


def hello(rank, size, **changes):
    fields = {"attempt": "", "host": "script", "pid": 7, "window": 2**26, "max_payload": 2**32}
    return record("Hello", rank=rank, size=size, **fields | changes)


def handshake(message):
    body = to_json(message)
    return struct.pack("<I", len(body)) + body


def signature(
    kind, group=0, members=(0, 1), root=None, op=None, dtype=None, shape=None, label=None
):
    return to_json([kind, group, members, root, op, dtype, shape, label])


def first(route, signature, sequence, piece, size=None):
    size = len(piece) if size is None else size
    header = HEADER.pack(FIRST, len(route), len(signature), len(piece), sequence, size)
    return header + route + signature + piece


def more(route, piece):
    return HEADER.pack(MORE, len(route), 0, len(piece), 0, 0) + route + piece


def mail(name, payload):
    return first(b"M" + name, b"", 0, payload)


def raw_control(body):
    return HEADER.pack(CONTROL, 0, 0, len(body), 0, len(body)) + body


def control(type, **fields):
    return raw_control(to_json(record(type, **fields)))


def ts_hello(rank, size):
    return struct.pack("<III", 0x5453434D, rank, size)


def ts_frame(kind, group, sequence, payload, size=None):
    return TS_HEADER.pack(kind, group, sequence, len(payload) if size is None else size) + payload


class Data(NamedTuple):
    """A whole message, however it was cut into pieces."""

    route: bytes
    signature: bytes
    sequence: int
    payload: bytes


class Reader:
    """Turns all that one side of a connection with no secret says into records and `Data`."""

    def __init__(self, *, native=True, dialler=True):
        self._buffer = bytearray()
        self._items = []
        self._parser = self._native() if native else self._ts(dialler)
        self._wanted = next(self._parser)

    def feed(self, data):
        self._buffer += data
        while len(self._buffer) >= self._wanted:
            chunk = bytes(self._buffer[: self._wanted])
            del self._buffer[: self._wanted]
            self._wanted = self._parser.send(chunk)
        items = self._items.copy()
        self._items.clear()
        return items

    def _native(self):
        magic, version, has_secret, _, _ = struct.unpack("<4sHBB32s", (yield GREETING_SIZE))
        assert magic == b"TRCO"
        self._items.append(record("Greeting", version=version, has_secret=has_secret))
        self._items.append(json.loads((yield int.from_bytes((yield 4), "little"))))
        unfinished = {}
        while True:
            kind, route_size, signature_size, piece_size, sequence, size = HEADER.unpack(
                (yield HEADER.size)
            )
            route, signature, piece = (yield route_size), (yield signature_size), (yield piece_size)
            if kind == CONTROL:
                self._items.append(json.loads(piece))
                continue
            if kind == FIRST:
                unfinished[route] = (signature, sequence, size, bytearray())
            signature, sequence, size, payload = unfinished[route]
            payload += piece
            if len(payload) == size:
                self._items.append(Data(route, signature, sequence, bytes(payload)))
                del unfinished[route]

    def _ts(self, dialler):
        if dialler:
            self._items.append(record("TsHello", data=(yield 12)))
        while True:
            header = yield TS_HEADER.size
            _, _, sequence, size = TS_HEADER.unpack(header)
            self._items.append(Data(b"", header[:5], sequence, (yield size)))
