"""Each side notices the other leaving, or falling out of step."""

import attrs
import pytest
import trio

from trio_collective import (
    CollectiveErrorGroup,
    ConnectTimeout,
    Desync,
    HandshakeError,
    LengthMismatch,
    Listener,
    PeerClosed,
    Settings,
    Tag,
    TransportError,
    open_mesh,
)

from .mixed import TS, Call, RustError, run_mixed, start_rust

BOTH = (0, 1)
GATHER = Call("all_gather", 0, BOTH, {0: b"a", 1: b"b"})

either_way = pytest.mark.parametrize(("layout", "python", "rust"), [("PR", 0, 1), ("RP", 1, 0)])


def lone_cause(outcome, kind):
    assert type(outcome) is CollectiveErrorGroup
    [cause] = outcome.exceptions
    assert type(cause) is kind
    return cause


async def nothing(_):
    pass


@either_way
async def test_python_notices_rust_leaving(binary, layout, python, rust):
    async def twice(mesh):
        assert await GATHER.in_python(mesh) == [b"a", b"b"]
        await GATHER.in_python(mesh)

    outcomes = await run_mixed(binary, layout, twice, GATHER.in_rust)
    assert lone_cause(outcomes[python], PeerClosed).rank == rust


@either_way
async def test_python_notices_rust_being_killed(binary, layout, python, rust):
    async def die(peer):
        peer.process.kill()

    outcomes = await run_mixed(binary, layout, GATHER.in_python, die)
    assert lone_cause(outcomes[python], PeerClosed).rank == rust


@either_way
async def test_rust_notices_python_leaving(binary, layout, python, rust):
    outcomes = await run_mixed(binary, layout, nothing, GATHER.in_rust)
    assert outcomes[python] is None
    assert str(outcomes[rust]) == f"PeerClosed({python})"


@either_way
async def test_rust_notices_python_raising(binary, layout, python, rust):
    error = ExceptionGroup("the body's own", [ValueError()])

    async def fail(mesh):
        raise error

    outcomes = await run_mixed(binary, layout, fail, GATHER.in_rust)
    assert outcomes[python] is error
    assert str(outcomes[rust]) == f"PeerClosed({python})"


async def test_a_rust_rank_that_has_left_fails_no_call_that_does_not_need_it(binary):
    left = trio.Event()

    async def carry_on(mesh):
        await left.wait()
        last_words = await mesh.world.broadcast(root=1)
        return last_words, await mesh.group(1, [0, 2]).all_gather_i64([mesh.rank])

    async def speak_and_leave(peer):
        await peer.ask("broadcast 0 0,1,2 1 6869")
        status = await peer.leave()
        left.set()
        return status

    result = (b"hi", [[0], [2]])
    assert await run_mixed(binary, "PRP", carry_on, speak_and_leave) == [result, 0, result]


@either_way
async def test_what_python_sent_before_leaving_still_arrives(binary, layout, python, rust):
    left = trio.Event()
    call = Call("broadcast", 0, BOTH, {python: bytes(range(256)) * 2**12, rust: b""}, python)

    async def speak(mesh):
        await call.in_python(mesh)
        left.set()

    async def listen_late(peer):
        await left.wait()
        return await call.in_rust(peer) == call.expected()

    outcomes = await run_mixed(binary, layout, speak, listen_late)
    assert (outcomes[python], outcomes[rust]) == (None, True)


@either_way
async def test_both_notice_calls_in_different_groups(binary, layout, python, rust):
    elsewhere = attrs.evolve(GATHER, group=7)
    outcomes = await run_mixed(binary, layout, GATHER.in_python, elsewhere.in_rust)
    cause = lone_cause(outcomes[python], Desync)
    assert cause.rank == rust
    assert (cause.expected, cause.received) == (Tag("all_gather", 0, 1), Tag("all_gather", 7, 1))
    assert str(outcomes[rust]) == (
        f"Desync {{ rank: {python}, expected: Tag {{ kind: 2, group: 7, sequence: 1 }}, "
        "received: Tag { kind: 2, group: 0, sequence: 1 } }"
    )


@either_way
async def test_python_notices_another_kind_of_call(binary, layout, python, rust):
    async def stray(peer):
        await Call("broadcast", 0, BOTH, GATHER.inputs, rust).in_rust(peer)
        # Rust has not taken Python's frame, so this call meets it one number late.
        await GATHER.in_rust(peer)

    outcomes = await run_mixed(binary, layout, GATHER.in_python, stray)
    assert lone_cause(outcomes[python], Desync).received == Tag("broadcast", 0, 1)
    assert isinstance(outcomes[rust], RustError)


@either_way
async def test_rust_notices_another_kind_of_call(binary, layout, python, rust):
    noticed = trio.Event()

    async def stray(mesh):
        await mesh.world.broadcast(b"", root=python)
        await noticed.wait()

    async def gather(peer):
        try:
            await GATHER.in_rust(peer)
        finally:
            noticed.set()

    outcomes = await run_mixed(binary, layout, stray, gather)
    assert str(outcomes[rust]).endswith("received: Tag { kind: 1, group: 0, sequence: 1 } }")


@either_way
async def test_both_notice_reductions_of_different_lengths(binary, layout, python, rust):
    call = Call("all_reduce", 0, BOTH, {python: [1, 2], rust: [1, 2, 3, 4]}, "sum")
    outcomes = await run_mixed(binary, layout, call.in_python, call.in_rust)
    cause = lone_cause(outcomes[python], LengthMismatch)
    assert (cause.rank, cause.expected, cause.found) == (rust, 2, 4)
    assert str(outcomes[rust]) == f"LengthMismatch {{ rank: {python}, expected: 4, found: 2 }}"


async def test_a_rust_payload_over_max_payload_is_refused(binary):
    call = Call("broadcast", 0, BOTH, {0: b"", 1: bytes(101)}, 1)
    small = attrs.evolve(TS, max_payload=100)
    outcomes = await run_mixed(binary, "PR", call.in_python, call.in_rust, small)
    assert "max_payload (100)" in str(lone_cause(outcomes[0], TransportError))


async def test_a_rust_rank_of_another_size_is_refused(binary):
    async with start_rust(binary, 1) as (peer, address):
        listener = await Listener.bind("127.0.0.1")
        addresses = [listener.address, address]
        await peer.write_line(" ".join([*addresses, address]))
        with pytest.raises(CollectiveErrorGroup) as caught:
            async with open_mesh(0, listener, addresses, settings=TS):
                pass
    assert "says that the mesh has 3 ranks" in str(lone_cause(caught.value, HandshakeError))


async def test_a_rust_rank_is_turned_away_from_the_native_wire_and_named(binary, autojump_clock):
    async with start_rust(binary, 1) as (peer, address):
        listener = await Listener.bind("127.0.0.1")
        addresses = [listener.address, address]
        await peer.write_line(" ".join(addresses))
        # The Rust rank has sent its hello once it has connected, and the kernel keeps that.
        await peer.read_line()
        with pytest.raises(CollectiveErrorGroup) as caught:
            async with open_mesh(0, listener, addresses, settings=Settings(secret="hush")):
                pass
    assert "speaks Wire.TS_COLLECTIVE" in str(lone_cause(caught.value, ConnectTimeout))
