"""The bytes of both wires, pinned in both directions."""

import typing

import pytest

from trio_collective import Tag
from trio_collective._core.errors import Cause
from trio_collective._core.wire import control, hello, native, ts

from . import golden, spec
from .decoding import decode

NATIVE, TS = native.NativeFormat(), ts.TsFormat()
DIALLER = hello.Greeting(1, True, bytes(range(32)))
ACCEPTOR = hello.Greeting(1, True, bytes(range(32, 64)))


@pytest.mark.parametrize(
    ("union", "table"),
    [
        (Cause, golden.CAUSES),
        (control.Control, golden.CONTROL),
        (hello.Handshake, golden.HANDSHAKE),
    ],
    ids=["causes", "control", "handshake"],
)
def test_every_message_is_pinned(union, table):
    assert {type(message) for message, _ in table.values()} == set(typing.get_args(union))


def test_the_greeting():
    data = bytes.fromhex("5452434f 0300 01 00") + bytes(range(32))
    assert hello.Greeting(hello.VERSION, True, bytes(range(32))).encode() == data
    data = data[:4] + b"\1" + data[5:]  # every version's has this layout
    assert hello.Greeting.decode(data) == DIALLER
    assert hello.Greeting(258, False, bytes(32)).encode()[:8].hex() == "5452434f02010000"


@pytest.mark.parametrize("secret", ["sésame", "sésame".encode()])
def test_the_proofs(secret):
    assert hello.proof(secret, b"dial", DIALLER, ACCEPTOR).hex() == (
        "8069771eb7e62c2fc8551f1ec1023d1e0114b5453d8f71b1e4a012dd53b2be57"
    )
    assert hello.proof(secret, b"accept", DIALLER, ACCEPTOR).hex() == (
        "8bbc214e584c06bdff6ddb86691ae46312d6c20ed048ab9ca5ce877c48a19aec"
    )


@pytest.mark.parametrize(("message", "body"), golden.HANDSHAKE.values(), ids=golden.HANDSHAKE)
def test_handshake_messages(message, body):
    data = len(body).to_bytes(4, "little") + body
    assert hello.encode(message) == data
    # Errors compare by identity, so it is the fields that are compared.
    assert repr(hello.decode(body)) == repr(message)
    assert hello.encode(hello.decode(body)) == data


@pytest.mark.parametrize(("message", "body"), golden.CONTROL.values(), ids=golden.CONTROL)
def test_control_messages(message, body):
    assert native.control_frame(message) == spec.raw_control(body)
    assert decode(NATIVE, [spec.raw_control(body)]) == ([body], "clean")


def test_a_control_frame():
    header = bytes.fromhex("f7 00 0000 0f000000 0000000000000000 0f00000000000000")
    assert native.control_frame(control.Stop()) == header + b'{"type":"Stop"}'


@pytest.mark.parametrize(("signature", "tag"), golden.SIGNATURES.items())
def test_signatures(signature, tag):
    assert NATIVE.signature(tag) == signature
    assert NATIVE.tag(signature, 1, "") == tag


def test_a_whole_frame():
    head = bytes.fromhex("f5 00 0300 02000000 0102030405060708 0200000000000000") + b"sig"
    assert NATIVE.head(b"", b"sig", 0x0807060504030201, 2, 2) == head
    assert decode(NATIVE, [head + b"hi"])[0] == [(b"", b"sig", 0x0807060504030201, b"hi")]


def test_a_payload_in_pieces():
    head = bytes.fromhex("f5 02 0300 02000000 0900000000000000 0500000000000000") + b"Lxsig"
    more = bytes.fromhex("f6 02 0000 03000000 0000000000000000 0000000000000000") + b"Lx"
    assert (NATIVE.head(b"Lx", b"sig", 9, 5, 2), NATIVE.continuation(b"Lx", 3)) == (head, more)
    assert decode(NATIVE, [head + b"he" + more + b"llo"])[0] == [(b"Lx", b"sig", 9, b"hello")]


def test_the_rust_hello():
    assert ts.MAGIC + ts.CLAIM.pack(1, 258) == bytes.fromhex("4d435354 01000000 02010000")


@pytest.mark.parametrize(
    ("kind", "code", "carried_as"),
    [
        ("broadcast", "01", "broadcast"),
        ("broadcast_object", "01", "broadcast"),
        ("all_gather", "02", "all_gather"),
        ("all_gather_i64", "02", "all_gather"),
        ("all_gather_object", "02", "all_gather"),
        ("all_reduce", "02", "all_gather"),
        ("barrier", "02", "all_gather"),
    ],
)
def test_rust_frames(kind, code, carried_as):
    head = bytes.fromhex(f"{code} 01020304 0900000000000000 0200000000000000")
    signature = TS.signature(Tag(kind, 0x04030201, 9, (0, 1), label="dropped"))
    assert TS.head(b"", signature, 9, 2, 1) + TS.continuation(b"", 1) == head
    assert decode(TS, [head + b"hi"]) == ([(b"", signature, 9, b"hi")], "clean")
    assert TS.tag(signature, 9, "") == Tag(carried_as, 0x04030201, 9)
