"""A peer that breaks a rule of the wire is named at once, and one that keeps them is served."""

import json
import struct

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_collective import (
    Deadlock,
    DecodeError,
    Desync,
    LengthMismatch,
    PeerClosed,
    Reduce,
    Settings,
    Wire,
)
from trio_collective._core.api import arrays, tree
from trio_collective._core.wire import limits, records
from trio_collective._core.wire.control import Control

from . import golden, spec
from .script import assert_refused, cause_of, nothing, play, saying

BROADCAST = spec.signature("broadcast", root=1)
BEGUN = spec.first(b"", BROADCAST, 1, b"ab", 4)
FINISHED = spec.control("Finished")


def probe(ranks, **changes):
    fields = {"route": "", "origin": 1, "serial": 1, "lowest": 1, "for_credit": False, "count": 0}
    return spec.control(
        "Probe", **{"path": [[rank, spec.tag()] for rank in ranks]} | fields | changes
    )


def notice(cause):
    return spec.control("Failure", causes=[cause])


BREACHES = {
    "http": (b"GET / HTTP/1.1\r\n\r\n", "no frame"),
    "one stray byte": (b"\x00", "no frame"),
    "the other wire": (spec.ts_frame(1, 0, 1, b""), "no frame"),
    "a piece of nothing begun": (spec.more(b"", b"x"), "fits no payload"),
    "a piece on another route": (BEGUN + spec.more(b"Lx", b"x"), "fits no payload"),
    "a piece past the end": (BEGUN + spec.more(b"", b"cde"), "fits no payload"),
    "an empty piece": (BEGUN + spec.more(b"", b""), "fits no payload"),
    "an empty first piece": (spec.first(b"", BROADCAST, 1, b"", 4), "piece of 0 bytes"),
    "a first piece past the end": (spec.first(b"", BROADCAST, 1, b"abc", 2), "piece of 3 bytes"),
    "a payload inside another": (BEGUN * 2, "inside another"),
    "an unknown kind of route": (spec.first(b"Xa", b"", 1, b""), "names no lane"),
    "a lane with no name": (spec.first(b"L", b"", 1, b""), "names no lane"),
    "a name that is not UTF-8": (spec.mail(b"\xff", b""), "names no lane"),
    "a route that is not Unicode": (spec.control("WantCredit", route="L\ud800"), "malformed"),
    "an empty control frame": (spec.raw_control(b""), "malformed control"),
    "a routed control frame": (spec.HEADER.pack(spec.CONTROL, 1, 0, 2, 0, 2), "malformed control"),
    "a control frame in pieces": (
        spec.HEADER.pack(spec.CONTROL, 0, 0, 1, 0, 2),
        "malformed control",
    ),
    "not JSON": (spec.raw_control(b"{"), "malformed"),
    "not ASCII": (spec.raw_control('{"type":"Stop","é":1}'.encode()), "malformed"),
    "not a record": (spec.raw_control(b"[]"), "malformed"),
    "deep nesting": (spec.raw_control(b"[" * 100_000), "malformed"),
    "a number of many digits": (spec.raw_control(b"9" * 100_000), "malformed"),
    "an unknown message": (spec.control("Gossip"), "unexpected 'Gossip'"),
    "a handshake message": (spec.raw_control(spec.to_json(spec.hello(1, 2))), "unexpected 'Hello'"),
    "a missing field": (spec.control("Credit", route=""), "not a whole Credit"),
    "a float for an int": (spec.control("Credit", route="", consumed=0.0), "float in place of"),
    "a bool for an int": (spec.control("Credit", route="", consumed=False), "bool in place of"),
    "a wide int": (spec.control("Credit", route="", consumed=2**64), "more than 64 bits"),
    "credit for nothing sent": (spec.control("Credit", route="", consumed=1), "never sent"),
    "negative credit": (spec.control("Credit", route="", consumed=-1), "never sent"),
    "data after finishing": (FINISHED + spec.first(b"", BROADCAST, 1, b""), "after the end"),
    "mail after finishing": (FINISHED + spec.mail(b"m", b""), "after the end"),
    "finishing inside a payload": (BEGUN + FINISHED, "inside a payload"),
    "goodbye before finishing": (spec.control("Goodbye"), "goodbye before"),
    "goodbye before this rank has finished": (FINISHED + spec.control("Goodbye"), "goodbye before"),
    "a probe from no rank": (probe([], origin=2), "probe whose path"),
    "a probe whose lowest is no rank": (probe([], lowest=-1), "probe whose path"),
    "a notice that refers to no rank": (spec.control("Failure", causes=[], finder=2), "no cause"),
    "a probe longer than the mesh": (probe([1, 0, 1]), "probe whose path"),
    "a probe through no rank": (probe([2]), "probe whose path"),
    "a probe through a negative rank": (probe([-1]), "probe whose path"),
    "a cause that is no error": (notice(spec.tag()), "unexpected 'Tag'"),
    "a cause of Python's own": (notice(spec.record("SystemExit")), "unexpected 'SystemExit'"),
}


@pytest.mark.parametrize(("data", "words"), BREACHES.values(), ids=BREACHES)
async def test_a_breach_is_a_transport_error(autojump_clock, data, words):
    await assert_refused(words, saying(data))


@pytest.mark.parametrize("kind", [0, 3, spec.FIRST])
async def test_an_unknown_kind_on_the_rust_wire_is_no_frame(autojump_clock, kind):
    settings = Settings(wire=Wire.TS_COLLECTIVE)
    await assert_refused("no frame", saying(bytes([kind])), settings=settings)


@pytest.mark.parametrize("wire", Wire)
async def test_a_frame_cut_short_at_any_byte_is_never_data(autojump_clock, wire):
    frame = spec.ts_frame(1, 0, 1, b"abcd")
    if wire is Wire.NATIVE:
        frame = BEGUN + spec.more(b"", b"cd")
    for cut in range(1, len(frame)):

        async def script(peer, cut=cut):
            await saying(frame[:cut])(peer)
            await peer.stream.send_eof()

        async def body(mesh):
            raise AssertionError(await mesh.world.broadcast(root=1))

        assert type(await cause_of(script, body=body, settings=Settings(wire=wire))) is PeerClosed


@pytest.mark.parametrize("changes", [[+1], [0, -1]], ids=["too much", "taken back"])
async def test_credit_stays_within_what_was_sent(autojump_clock, changes):
    async def script(peer):
        await peer.join()
        message = await peer.expect("Data")
        cost = len(message.signature) + len(message.payload) + spec.OVERHEAD
        await peer.send(*(spec.control("Credit", route="", consumed=cost + c) for c in changes))

    await assert_refused("never sent", script, body=lambda mesh: mesh.world.all_gather(b"abc"))


async def test_a_sender_keeps_to_the_window_in_the_hello_and_asks_for_credit(autojump_clock):
    cost = len(spec.signature("broadcast", root=0)) + spec.OVERHEAD

    async def script(peer):
        await peer.join(window=2 * cost)
        assert await peer.expect("WantCredit") == {"type": "WantCredit", "route": ""}
        assert [item.sequence for item in peer.heard if isinstance(item, spec.Data)] == [1, 2, 3]
        await peer.send(spec.control("Credit", route="", consumed=cost))
        assert [(await peer.expect("Data")).sequence for _ in range(4)] == [1, 2, 3, 4]
        await peer.finish()

    async def body(mesh):
        for _ in range(4):
            await mesh.world.broadcast(b"")

    await play(script, body=body)


async def test_unknown_keys_are_ignored(autojump_clock):
    async def script(peer):
        await saying(spec.control("Stop", reason={"added": "later"}), colour="blue")(peer)
        await peer.finish()

    await play(script, body=lambda mesh: mesh.wait_stop_requested())


SIGNATURES = {
    "empty": b"",
    "not JSON": b"\xff\x00",
    "too short": b'["barrier",0]',
    "too deep": b"[" * 60_000,
    "a number for a kind": spec.signature(1),
    "no group": spec.signature("barrier", None),
    "a short run": spec.signature("barrier", members=[[0, 2]]),
    "a negative member": spec.signature("barrier", members=[[0, 3, -1]]),
    "a member past any mesh": spec.signature("barrier", members=[limits.MAX_RANKS]),
    "a wide label": spec.signature("barrier", label=2**64),
    "a shape of text": spec.signature("all_reduce", shape=["1"]),
}


@pytest.mark.parametrize("signature", SIGNATURES.values(), ids=SIGNATURES)
@pytest.mark.parametrize("met_by", ["a call", "the end"])
async def test_a_malformed_signature_is_a_transport_error(autojump_clock, signature, met_by):
    async def body(mesh):
        if met_by == "a call":
            await mesh.world.barrier()

    await assert_refused("it sent", saying(spec.first(b"", signature, 1, b""), FINISHED), body=body)


@pytest.mark.parametrize("sequence", [0, 2, 2**64 - 1])
async def test_another_sequence_number_is_a_desync(autojump_clock, sequence):
    frame = spec.first(b"", spec.signature("barrier"), sequence, b"")
    cause = await cause_of(saying(frame), body=lambda mesh: mesh.world.barrier())
    assert (type(cause), cause.received.sequence) == (Desync, sequence)


ROWS = {
    "barrier": (spec.signature("barrier"), lambda world: world.barrier()),
    "int": (
        spec.signature("all_reduce", op="SUM", dtype="int64", shape=[]),
        lambda world: world.all_reduce(1, Reduce.SUM),
    ),
    "floats": (
        spec.signature("all_reduce", op="MAX", dtype="float64", shape=[2]),
        lambda world: world.all_reduce([1.0, 2.0], Reduce.MAX),
    ),
    "all_gather_i64": (
        spec.signature("all_gather_i64", dtype="int64", shape=[1]),
        lambda world: world.all_gather_i64([1]),
    ),
    "ticks": (
        spec.signature("ticks", op="MAX", dtype="int64", shape=[]),
        lambda world: anext(world.ticks()),
    ),
    "array": (
        spec.signature("all_reduce", op="SUM", dtype="numpy.int32", shape=[2]),
        lambda world: world.all_reduce(np.ones(2, np.int32), Reduce.SUM),
    ),
}


@pytest.mark.parametrize("length", [1, 24])
@pytest.mark.parametrize(("signature", "call"), ROWS.values(), ids=ROWS)
async def test_a_row_must_be_as_long_as_its_signature_says(autojump_clock, signature, call, length):
    script = saying(spec.first(b"", signature, 1, bytes(length)))
    await assert_refused(f"{length} bytes for a call", script, body=lambda mesh: call(mesh.world))


@pytest.mark.parametrize("good_rounds", [0, 1])
async def test_a_share_must_be_as_long_as_its_signature_says(autojump_clock, good_rounds):
    async def script(peer):
        await peer.join()
        for round in range(good_rounds + 1):
            share = await peer.expect("Data")
            payload = share.payload if round < good_rounds else b"abc"
            await peer.send(spec.first(b"", share.signature, 1, payload))

    values = np.ones(arrays.PAIR_SHARES_ABOVE + 2, np.uint8)
    await assert_refused(
        "3 bytes for a call", script, body=lambda mesh: mesh.world.all_reduce(values, Reduce.SUM)
    )


async def test_a_branch_of_a_tree_must_bring_a_row_for_each_member(autojump_clock):
    size = tree.ONE_HOP_MEMBERS + 1
    signature = spec.signature("all_reduce", 0, [[0, size, 1]], None, "SUM", "int64", [])
    scripts = [saying(spec.first(b"", signature, 1, bytes(8)))] * (size - 1)
    await assert_refused(
        "8 bytes for a call", *scripts, body=lambda mesh: mesh.world.all_reduce(1, Reduce.SUM)
    )


async def test_a_row_of_another_length_on_the_rust_wire_is_a_length_mismatch(autojump_clock):
    cause = await cause_of(
        saying(spec.ts_frame(2, 0, 1, struct.pack("<3q", 1, 2, 3))),
        body=lambda mesh: mesh.world.all_reduce(1, Reduce.SUM),
        settings=Settings(wire=Wire.TS_COLLECTIVE),
    )
    assert (type(cause), cause.expected, cause.found) == (LengthMismatch, 1, 3)


async def test_mail_that_is_no_object_is_a_decode_error(autojump_clock):
    script = saying(spec.mail(b"m", b"no pickle"))
    cause = await cause_of(script, body=lambda mesh: mesh.mailbox("m").receive())
    assert (type(cause), cause.rank) == (DecodeError, 1)


@pytest.mark.parametrize(
    ("lie", "outcome"),
    [({}, Deadlock), ({"serial": 0}, PeerClosed), ({"count": 1}, PeerClosed)],
    ids=["as it left", "an old serial", "a frame on its way"],
)
async def test_only_a_current_probe_that_comes_home_is_a_deadlock(autojump_clock, lie, outcome):
    async def script(peer):
        await peer.join()
        first = await peer.expect("Probe")
        assert "path" not in first
        await peer.send(probe([], origin=0, lowest=0, serial=first["serial"]))
        sent = await peer.expect("Probe")
        path = [*sent["path"], [1, spec.tag()]]
        await peer.send(probe([], **{"origin": 0, "path": path, "serial": sent["serial"]} | lie))
        await wait_all_tasks_blocked()
        await peer.stream.send_eof()

    cause = await cause_of(script, body=lambda mesh: mesh.world.broadcast(root=1), within=3)
    assert type(cause) is outcome


@pytest.mark.parametrize(("delay", "kind"), [(0.5, Deadlock), (1.5, PeerClosed)])
async def test_a_notice_with_no_cause_means_to_wait_for_its_finder(autojump_clock, delay, kind):
    async def follower(peer):
        await peer.join()
        await trio.sleep(1)
        await peer.send(spec.control("Failure", causes=[], finder=2))
        await peer.stream.send_eof()

    async def finder(peer):
        await peer.join()
        await trio.sleep(1 + delay)
        await peer.send(notice(golden.parsed_cause("Deadlock")))

    cause = await cause_of(follower, finder, within=4)
    assert (type(cause), cause.rank) == (kind, 1 if kind is Deadlock else 2)


# What one peer says must not make this rank break a rule towards another, and take the blame.


def bystander(heard):
    async def script(peer):
        await peer.join()
        await peer.hear_out()
        heard.extend(item for item in peer.heard if not isinstance(item, spec.Data))

    return script


def assert_acceptable(messages, type):
    assert type in [message["type"] for message in messages]
    for message in messages:
        if message["type"] != "Hello":
            body = spec.to_json(message)
            assert len(body) <= limits.MAX_CONTROL
            records.loads(Control, body)


def filled(template):
    """The largest control frame that is made by replacing "FILL" with a longer text."""
    body = template[spec.HEADER.size :]
    assert json.loads(body)
    return spec.raw_control(body.replace(b"FILL", b"x" * (limits.MAX_CONTROL - len(body) + 4)))


async def test_a_notice_that_is_passed_on_stays_within_the_limit(autojump_clock):
    heard = []
    largest = filled(notice(spec.record("PeerFailed", rank=1, message="FILL")))

    async def script(peer):
        await peer.join()
        await peer.expect("Data")
        await peer.send(largest)

    async def body(mesh):
        await mesh.world.broadcast(b"")
        await trio.sleep_forever()

    await cause_of(script, bystander(heard), body=body)
    assert_acceptable(heard, "Failure")


async def test_a_huge_probe_is_not_passed_on(autojump_clock):
    heard = []

    async def script(peer):
        await peer.join()
        await trio.sleep(1.5)
        await peer.send(filled(probe([], path=[[1, spec.tag(label="FILL")]])))
        await wait_all_tasks_blocked()
        await peer.stream.send_eof()

    async def body(mesh):
        await mesh.world.broadcast(root=2)

    await cause_of(script, bystander(heard), body=body, within=4)
    assert_acceptable(heard, "Probe")


@pytest.mark.parametrize(
    "shape", [[2**63] * 3, [-(2**63)] * 3, [2**63] * 3000], ids=["huge", "negative", "long"]
)
async def test_an_absurd_shape_gives_a_notice_that_others_can_read(autojump_clock, shape):
    heard = []
    signature = spec.signature("all_reduce", 0, [[0, 3, 1]], None, "SUM", "int64", shape)
    cause = await cause_of(
        saying(spec.first(b"", signature, 1, b"")),
        bystander(heard),
        body=lambda mesh: mesh.world.all_reduce([1], Reduce.SUM),
    )
    assert cause.rank == 1
    assert_acceptable(heard, "Failure")


async def test_a_peer_cannot_have_started_its_body_before_every_rank_was_connected():
    async def early(peer):
        await peer.send(spec.greeting())
        await peer.expect("Greeting")
        await peer.send(spec.handshake(spec.hello(peer.rank, peer.size)))
        cause = spec.record("PeerLost", rank=2)
        await peer.send(spec.control("Failure", causes=[cause], formed=True))

    await assert_refused("before every rank was connected", early, nothing)
