"""A peer that reaches each limit is served, and one that passes it is refused by name."""

import pytest
from trio.testing import lockstep_stream_pair, wait_all_tasks_blocked

from trio_collective import HandshakeError, PeerClosed, Settings, Wire
from trio_collective._core.wire import limits

from . import spec
from .script import assert_refused, cause_of, memory_under, play, saying

MIB = 2**20
TS = Wire.TS_COLLECTIVE
BROADCAST = spec.signature("broadcast", root=1)


async def assert_served(*parts, settings=None):
    """The mesh reads all these bytes, and then ends well."""

    async def script(peer):
        await saying(*parts, spec.control("Stop"))(peer)
        await peer.finish()

    await play(script, body=lambda mesh: mesh.wait_stop_requested(), settings=settings)


@pytest.mark.parametrize("size", [2**32 + 1, 2**50, 2**64 - 1])
@pytest.mark.parametrize("wire", Wire)
async def test_a_length_over_max_payload_allocates_nothing(autojump_clock, wire, size):
    frame = spec.ts_frame(1, 0, 1, b"", size) if wire is TS else spec.first(b"", b"", 1, b"x", size)
    with memory_under(MIB):
        await assert_refused(
            f"{size} bytes is over max_payload ({2**32})",
            saying(frame),
            settings=Settings(wire=wire),
        )


async def test_max_payload_is_exact(autojump_clock):
    settings = Settings(max_payload=100)
    await assert_served(spec.mail(b"m", bytes(100)), settings=settings)
    too_long = saying(spec.mail(b"m", bytes(101)))
    await assert_refused("max_payload (100)", too_long, settings=settings)


async def test_a_payload_that_no_memory_could_hold_is_the_receivers_failure(autojump_clock):
    frame = spec.first(b"", BROADCAST, 1, b"x", 2**62)
    cause = await cause_of(saying(frame), settings=Settings(max_payload=2**62))
    assert (cause.culprits, cause.type_name) == ((0,), "MemoryError")
    assert cause.message == f"no memory for a payload of {2**62} bytes"


async def test_the_window_is_exact_and_counts_overhead(autojump_clock):
    settings, empty = Settings(window=10 * spec.OVERHEAD), spec.mail(b"m", b"")
    await assert_served(empty * 11, settings=settings)
    await assert_refused("window (2560 bytes)", saying(empty * 12), settings=settings)


async def test_the_window_counts_signatures(autojump_clock):
    frame = spec.first(b"", bytes(2000), 1, b"")
    await assert_refused("window", saying(frame * 2), settings=Settings(window=2000))


async def test_each_route_has_a_window_that_lets_any_one_payload_through(autojump_clock):
    frames = [spec.mail(name, bytes(5000)) for name in (b"a", b"b")]
    await assert_served(*frames, settings=Settings(window=1))


@pytest.mark.parametrize("size", [0, 1000, 100_000])
async def test_a_peer_that_ignores_the_window_holds_about_that_much(autojump_clock, size):
    async def flood(peer):
        await peer.join()
        batch = spec.first(b"", BROADCAST, 1, bytes(size)) * (2**14 // (size + 100) + 1)
        for _ in range(32 * MIB // len(batch)):
            await peer.send(batch)

    with memory_under(2 * MIB):
        await assert_refused(
            "window", flood, settings=Settings(window=MIB), pair=lockstep_stream_pair
        )


async def test_the_rust_wire_stops_reading_at_a_full_window_and_loses_nothing(autojump_clock):
    count, sent = 100, []

    async def flood(peer):
        await peer.join()
        for sequence in range(1, count + 1):
            await peer.send(spec.ts_frame(1, 0, sequence, bytes([sequence]) * 10_000))
            sent.append(sequence)

    async def read_late(mesh):
        await wait_all_tasks_blocked()
        assert len(sent) == 3
        return [(await mesh.world.broadcast(root=1))[0] for _ in range(count)]

    settings = Settings(wire=TS, window=30_000)
    assert await play(flood, body=read_late, settings=settings, pair=lockstep_stream_pair) == sent


def names_a_route(how, name):
    fields = {
        "Credit": {"consumed": 0},
        "WantCredit": {},
        "Inquiry": {"group": 0, "serial": 1},
        "Probe": {"origin": 1, "serial": 1, "lowest": 1, "for_credit": False, "count": 0},
        "CycleFound": {},
    }
    if how in fields:
        return spec.control(how, route=name, **fields[how])
    return spec.first(name.encode(), b"", 0, b"x", 1 if how == "frame" else 2)


WAYS_TO_NAME_A_ROUTE = [
    "frame",
    "first piece",
    "Credit",
    "WantCredit",
    "Inquiry",
    "Probe",
    "CycleFound",
]


@pytest.mark.parametrize("how", WAYS_TO_NAME_A_ROUTE)
async def test_lanes_and_mailboxes_are_limited_however_they_are_named(autojump_clock, how):
    frames = [names_a_route(how, f"{'LM'[n % 2]}{n}") for n in range(limits.MAX_ROUTES)]
    await assert_refused(f"mailboxes than the limit of {limits.MAX_ROUTES}", saying(*frames))


async def test_the_default_lane_is_one_of_the_routes_allowed(autojump_clock):
    await assert_served(*(spec.mail(b"%d" % n, b"") for n in range(limits.MAX_ROUTES - 1)))


@pytest.mark.parametrize("how", WAYS_TO_NAME_A_ROUTE)
async def test_a_name_is_limited_however_it_is_sent(autojump_clock, how):
    frame = names_a_route(how, "M" + "n" * (limits.MAX_NAME + 1))
    await assert_refused(f"at most {limits.MAX_NAME} bytes", saying(frame))


async def test_the_longest_name_piece_and_control_message_are_served(autojump_clock):
    await assert_served(
        spec.mail(b"n" * limits.MAX_NAME, bytes(limits.MAX_PIECE)),
        spec.raw_control(b'{"type":"Ready"}'.ljust(limits.MAX_CONTROL)),
    )


@pytest.mark.parametrize("kind", [spec.FIRST, spec.MORE])
async def test_a_long_piece_is_refused_from_its_header(autojump_clock, kind):
    header = spec.HEADER.pack(kind, 0, 0, limits.MAX_PIECE + 1, 0, 2**30 * (kind == spec.FIRST))
    with memory_under(MIB):
        await assert_refused(f"over the limit of {limits.MAX_PIECE}", saying(header))


@pytest.mark.parametrize("size", [limits.MAX_CONTROL + 1, 2**32 - 1])
async def test_a_long_control_message_is_refused_from_its_header(autojump_clock, size):
    header = spec.HEADER.pack(spec.CONTROL, 0, 0, size, 0, size)
    with memory_under(MIB):
        await assert_refused(f"over the limit of {limits.MAX_CONTROL}", saying(header))


@pytest.mark.parametrize("size", [limits.MAX_HANDSHAKE + 1, 2**32 - 1])
async def test_a_long_handshake_is_refused_from_its_length(autojump_clock, size):
    with memory_under(MIB):
        cause = await cause_of(lambda peer: peer.send(spec.greeting(), size.to_bytes(4, "little")))
    assert type(cause) is HandshakeError
    assert f"over the limit of {limits.MAX_HANDSHAKE}" in str(cause)


@pytest.mark.parametrize("count", [limits.MAX_RANKS + 1, 2**63])
async def test_a_signature_cannot_unfold_into_a_huge_group(autojump_clock, count):
    frame = spec.first(b"", spec.signature("barrier", members=[[0, count, 0]]), 1, b"")
    with memory_under(MIB):
        await assert_refused(
            f"more than {limits.MAX_RANKS} members",
            saying(frame),
            body=lambda mesh: mesh.world.barrier(),
        )


@pytest.mark.parametrize(
    ("field", "value", "limit"),
    [
        *(
            (field, "é" * (limits.MAX_NAME // 2 + 1), limits.MAX_NAME)
            for field in ("kind", "group", "op", "dtype", "label")
        ),
        ("shape", [1] * (limits.MAX_DIMENSIONS + 1), limits.MAX_DIMENSIONS),
        ("members", [0] * (limits.MAX_RANKS + 1), limits.MAX_RANKS),
    ],
    ids=["kind", "group", "op", "dtype", "label", "shape", "members"],
)
async def test_a_tag_is_bounded_in_a_signature_and_in_a_record(autojump_clock, field, value, limit):
    fields = {"kind": "barrier", field: value}
    frame = spec.first(b"", spec.signature(**fields), 1, b"")
    notice = spec.control(
        "Failure", causes=[spec.record("PeerClosed", rank=1, call=spec.tag(**fields))]
    )
    for data in (frame, notice):
        await assert_refused(f" {limit} ", saying(data), body=lambda mesh: mesh.world.barrier())


@pytest.mark.parametrize("count", [0, limits.MAX_RANKS + 1])
async def test_a_notice_has_a_bounded_number_of_causes(autojump_clock, count):
    notice = spec.control("Failure", causes=[spec.record("PeerClosed", rank=1)] * count)
    await assert_refused(f"no cause, or more than {limits.MAX_RANKS}", saying(notice))


async def test_inquiries_whose_answers_are_never_read_do_not_pile_up(autojump_clock):
    count = 3000

    async def flood(peer):
        await peer.join()
        for serial in range(count):
            await peer.send(spec.control("Inquiry", route="", group=serial, serial=serial))
        await wait_all_tasks_blocked()
        # One answer was already on its way; of the rest, only the newest is kept.
        answers = [(await peer.expect("Status"))["serial"] for _ in range(2)]
        assert answers == [0, count - 1]
        await peer.stream.aclose()

    with memory_under(MIB // 4):
        assert type(await cause_of(flood, pair=lockstep_stream_pair)) is PeerClosed


async def test_credit_that_is_never_read_does_not_pile_up(autojump_clock):
    count = 1000
    frames = [spec.first(b"", BROADCAST, n + 1, b"") for n in range(count)]
    cost = len(BROADCAST) + spec.OVERHEAD

    async def flood(peer):
        await peer.join()
        for frame in frames:
            await peer.send(frame, spec.control("WantCredit", route=""))
        await wait_all_tasks_blocked()
        credit = [(await peer.expect("Credit"))["consumed"] for _ in range(2)]
        assert credit[1] == count * cost
        await peer.stream.aclose()

    async def consume(mesh):
        while True:
            await mesh.world.broadcast(root=1)

    assert type(await cause_of(flood, body=consume, pair=lockstep_stream_pair)) is PeerClosed


@pytest.mark.parametrize(
    "message",
    [
        spec.control("Stop"),
        spec.control("Ready"),
        spec.control("Status", route="Lx", serial=1, entered=0, waiting_in=[], recent=[]),
        names_a_route("Probe", ""),
    ],
    ids=["Stop", "Ready", "Status", "Probe"],
)
async def test_a_flood_of_control_messages_leaves_nothing_behind(autojump_clock, message):
    async def flood(peer):
        await peer.join()
        for _ in range(30):
            await peer.send(message * 100)
        await peer.stream.aclose()

    with memory_under(MIB // 4):
        assert type(await cause_of(flood, pair=lockstep_stream_pair)) is PeerClosed
