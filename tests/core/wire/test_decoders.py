"""What a decoder finds does not depend on how the bytes were split."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_collective import Tag
from trio_collective._core.wire.limits import MAX_RANKS
from trio_collective._core.wire.native import NativeFormat
from trio_collective._core.wire.ts import TsFormat

from . import golden, spec
from .decoding import decode, split

NATIVE, TS = NativeFormat(), TsFormat()
BODIES = [body for _, body in golden.CONTROL.values()]
sequences = st.integers(0, 2**64 - 1)
payloads = st.binary(max_size=40)


@st.composite
def native_streams(draw):
    """Frames in which the routes' pieces and control messages interleave, and what they hold."""
    frames, items, unfinished = [], [], {}
    for route in draw(st.lists(st.sampled_from([None, b"", b"Lx", b"M"]), max_size=10)):
        if route is None:
            items.append(draw(st.sampled_from(BODIES)))
            frames.append(spec.raw_control(items[-1]))
            continue
        message, start = unfinished.pop(route, None) or (
            spec.Data(route, draw(st.binary(max_size=9)), draw(sequences), draw(payloads)),
            0,
        )
        size = len(message.payload)
        end = draw(st.just(size) | st.integers(min(start + 1, size), size))
        piece = message.payload[start:end]
        frames.append(spec.more(route, piece) if start else spec.first(*message[:3], piece, size))
        if end < size:
            unfinished[route] = message, end
        else:
            items.append(message)
    return NATIVE, b"".join(frames), items


@st.composite
def ts_streams(draw):
    fields = st.tuples(st.sampled_from([1, 2]), st.integers(0, 2**32 - 1), sequences, payloads)
    frames = [(spec.ts_frame(*call), call) for call in draw(st.lists(fields, max_size=6))]
    items = [spec.Data(b"", frame[:5], *call[2:]) for frame, call in frames]
    return TS, b"".join(frame for frame, _ in frames), items


def draw_split(draws, data):
    return split(data, draws.draw(st.lists(st.integers(0, len(data)), max_size=8)))


either_wire = pytest.mark.parametrize("streams", [native_streams, ts_streams])


@either_wire
@given(draws=st.data(), in_place=st.booleans())
def test_whole_byte_by_byte_and_at_any_split(streams, draws, in_place):
    wire, data, items = draws.draw(streams())
    for chunks in ([data], split(data, range(len(data))), draw_split(draws, data)):
        assert decode(wire, chunks, in_place=in_place) == (items, "clean")


@either_wire
@given(draws=st.data())
def test_damaged_bytes_are_judged_alike_at_any_split(streams, draws):
    wire, data, _ = draws.draw(streams())
    at = draws.draw(st.integers(0, len(data)))
    data = data[:at] + draws.draw(st.binary(max_size=3)) + data[at + 1 :]
    assert decode(wire, draw_split(draws, data), in_place=True) == decode(wire, [data])


@pytest.mark.parametrize(
    ("wire", "frame"),
    [
        (NATIVE, spec.first(b"Lx", b"signature", 1, b"payload")),
        (NATIVE, spec.control("Stop")),
        (TS, spec.ts_frame(1, 0, 1, b"payload")),
    ],
    ids=["data", "control", "rust"],
)
def test_part_of_a_frame_delivers_nothing(wire, frame):
    for cut in range(1, len(frame)):
        assert decode(wire, [frame[:cut]]) == ([], "torn")


keys = st.integers(-(2**63), 2**63 - 1) | st.text(max_size=5)
members = st.lists(st.integers(0, 9) | st.integers(0, MAX_RANKS - 1), unique=True, max_size=12)
shapes = st.lists(st.integers(0, 2**63 - 1), max_size=3).map(tuple)


@given(keys, members, st.none() | st.integers(0, 9), st.none() | shapes, st.none() | keys)
def test_a_signature_gives_its_tag_back(group, members, root, shape, label):
    tag = Tag("all_reduce", group, 7, tuple(members), root, "SUM", "int64", shape, label, "lane")
    assert NATIVE.tag(NATIVE.signature(tag), 7, "lane") == tag
