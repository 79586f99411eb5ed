"""The handshake, as another implementation or another release would meet it."""

import hmac

import pytest
import trio
from trio.testing import memory_stream_pair

from trio_collective import (
    CollectiveErrorGroup,
    HandshakeError,
    PeerClosed,
    Settings,
    Wire,
    wrap_streams,
)

from . import spec
from .script import QUICKLY, cause_of


async def read(stream, size):
    data = b""
    while len(data) < size:
        chunk = await stream.receive_some(size - len(data))
        assert chunk
        data += chunk
    return data


async def refusal_by_dialler(*answer, settings=None):
    near, far = memory_stream_pair()
    await far.send_all(b"".join(answer))
    with trio.fail_after(QUICKLY), pytest.raises(CollectiveErrorGroup) as caught:
        async with wrap_streams(1, {0: near}, settings=settings):
            pass
    [cause] = caught.value.exceptions
    assert type(cause) is HandshakeError
    return str(cause)


@pytest.mark.parametrize("version", [0, 1, 2, 4, 2**16 - 1])
async def test_an_acceptor_tells_another_version_its_own_and_names_both(autojump_clock, version):
    async def script(peer):
        await peer.send(spec.greeting(version))
        assert (await peer.expect("Greeting"))["version"] == 3

    cause = await cause_of(script)
    assert type(cause) is HandshakeError
    assert f"version {version} of the native wire, and this rank version 3" in str(cause)


async def test_a_dialler_names_both_versions(autojump_clock):
    refusal = await refusal_by_dialler(spec.greeting(2))
    assert "version 2 of the native wire, and this rank version 3" in refusal


async def test_each_wire_names_the_other(autojump_clock):
    cause = await cause_of(lambda peer: peer.send(spec.ts_hello(1, 2)))
    assert "speaks Wire.TS_COLLECTIVE, and this rank Wire.NATIVE" in str(cause)
    settings = Settings(wire=Wire.TS_COLLECTIVE)

    async def greet(peer):
        await peer.send(spec.greeting())
        answer = await read(peer.stream, 4)
        assert "speaks Wire.TS_COLLECTIVE" in await refusal_by_dialler(answer)

    cause = await cause_of(greet, settings=settings)
    assert "speaks Wire.NATIVE, and this rank Wire.TS_COLLECTIVE" in str(cause)


@pytest.mark.parametrize(
    ("role", "key", "accepted"),
    [(b"dial", "sésame", True), (b"dial", "other", False), (b"accept", "sésame", False)],
)
async def test_proofs_are_as_specified(autojump_clock, role, key, accepted):
    async def script(peer):
        ours = spec.greeting(has_secret=True)
        await peer.send(ours)
        both = ours + await read(peer.stream, spec.GREETING_SIZE)
        await peer.send(hmac.digest(key.encode(), role + both, "sha256"))
        welcome = hmac.digest(key.encode(), b"accept" + both, "sha256")
        assert await read(peer.stream, 32) == (welcome if accepted else bytes(32))
        await peer.stream.aclose()

    cause = await cause_of(script, settings=Settings(secret="sésame"))
    assert type(cause) is (PeerClosed if accepted else HandshakeError)


async def test_a_dialler_checks_the_acceptors_proof(autojump_clock):
    answer = spec.greeting(has_secret=True), b"x" * 32
    assert "different secret" in await refusal_by_dialler(*answer, settings=Settings(secret="s"))


BAD_HELLOS = {
    "no window": spec.hello(1, 2, window=0),
    "no max_payload": spec.hello(1, 2, max_payload=-1),
    "a long host": spec.hello(1, 2, host="h" * 256),
    "text for a rank": spec.hello("1", 2),
    "a negative rank": spec.hello(-1, 2),
    "a huge size": spec.hello(1, 2**63),
    "another attempt": spec.hello(1, 2, attempt="old"),
    "a control message": spec.record("Ready"),
    "out of turn": spec.record("RollCall"),
    "no record": None,
}


@pytest.mark.parametrize("message", BAD_HELLOS.values(), ids=BAD_HELLOS)
async def test_a_bad_hello_is_a_handshake_error(autojump_clock, message):
    async def script(peer):
        await peer.send(spec.greeting(), spec.handshake(message))

    assert type(await cause_of(script)) is HandshakeError


@pytest.mark.parametrize(
    "message", [spec.record("RollCall"), spec.record("Failure", causes=[]), spec.hello(5, 2), []]
)
async def test_a_bad_welcome_is_a_handshake_error(autojump_clock, message):
    assert "rank 0" in await refusal_by_dialler(spec.greeting(), spec.handshake(message))
