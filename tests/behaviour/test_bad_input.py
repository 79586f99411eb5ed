"""A caller's mistake is a plain error that names it; nothing is sent, and the mesh goes on."""

import math

import attrs
import numpy as np
import pytest
import trio
import trio.testing

from trio_collective import InvalidGroup, Pickle, Reduce, Settings, Wire, wrap_streams

SUM = Reduce.SUM
LIMIT = 1000


def _released():
    view = memoryview(b"")
    view.release()
    return view


def _read_only():
    return np.frombuffer(bytes(8))


# Rank 0 of 3 makes each.
MISTAKES = [
    (lambda m: m.group(1, []), InvalidGroup, r"0, is not among \[\]"),
    (lambda m: m.group(1, [1, 2]), InvalidGroup, r"not among \[1, 2\]"),
    (lambda m: m.group(1, [0, 3]), InvalidGroup, "3 is no rank"),
    (lambda m: m.group(1, [0, -1]), InvalidGroup, "-1 is no rank"),
    (lambda m: m.group(1, [0, 1, 1]), InvalidGroup, "rank 1 .* twice"),
    (lambda m: m.group(0, [0, 1]), InvalidGroup, "the world"),
    (lambda m: (m.group("g", [0, 1]), m.group("g", [1, 0])), InvalidGroup, r"'g'.*\[1, 0\]"),
    (lambda m: m.group(1, {0, 1}), TypeError, "member order"),
    (lambda m: m.group(1, 2), TypeError, "ranks .* not 2"),
    (lambda m: m.group(1, [0, 1.0]), TypeError, "rank .* 1.0"),
    (lambda m: m.group(None, [0]), TypeError, "id .* None"),
    (lambda m: m.group(True, [0]), TypeError, "id .* True"),
    (lambda m: m.group(2**63, [0]), ValueError, "id must fit 64 bits"),
    (lambda m: m.group("é" * 101, [0]), ValueError, "id .* limit is 200"),
    (lambda m: m.group("\udc80", [0]), ValueError, "id .* Unicode"),
    (lambda m: m.group(1, [0], codec="json"), TypeError, "codec .* 'json'"),
    (lambda m: m.group(1, [0], codec=Pickle), TypeError, "codec"),
    (lambda m: m.group(1, [0, 1]).index_of(2), ValueError, "rank 2 is not in group 1"),
    (lambda m: m.world.on_lane(1), TypeError, "lane's name"),
    (lambda m: m.world.on_lane("x" * 201), ValueError, "lane's name .* limit"),
    (lambda m: m.world.broadcast(b"", root=3), ValueError, "root 3"),
    (lambda m: m.world.gather(b"", root=-1), ValueError, "root -1"),
    (lambda m: m.group(1, [0, 2]).scatter_object(root=2), ValueError, "rank 2 is index 1"),
    (lambda m: m.world.broadcast_object(1, root="0"), TypeError, "root .* '0'"),
    (lambda m: m.world.gather_object(1, root=True), TypeError, "root .* True"),
    (lambda m: m.world.broadcast(), TypeError, "buffer .* NoneType"),
    (lambda m: m.world.all_gather("text"), TypeError, "not str; the _object calls"),
    (lambda m: m.world.all_gather(5), TypeError, "not int"),
    (lambda m: m.world.all_gather(_released()), TypeError, "buffer"),
    (lambda m: m.world.all_gather(np.array([{}])), TypeError, "Python objects"),
    (lambda m: m.world.gather(bytes(LIMIT + 1)), ValueError, "1001 bytes .* max_payload"),
    (lambda m: m.world.all_gather_object("x" * LIMIT), ValueError, "max_payload"),
    (lambda m: m.world.scatter(), TypeError, "payloads .* NoneType"),
    (lambda m: m.world.scatter(b"abc"), TypeError, "payloads .* bytes"),
    (lambda m: m.world.scatter([b""] * 2), ValueError, "3 members, not 2"),
    (lambda m: m.world.all_to_all([b"", b"", "text"]), TypeError, "not str"),
    (lambda m: m.world.all_to_all([b"", b"", bytearray(LIMIT + 1)]), ValueError, "max_payload"),
    (lambda m: m.world.scatter_object("abc"), TypeError, "values .* str"),
    (lambda m: m.world.all_to_all_object({0: 0, 1: 1, 2: 2}), TypeError, "values .* dict"),
    (lambda m: m.world.all_to_all_object([1] * 4), ValueError, "3 members, not 4"),
    (lambda m: m.world.barrier(label=1.5), TypeError, "label .* 1.5"),
    (lambda m: m.world.barrier(label=[]), TypeError, r"label .* \[\]"),
    (lambda m: m.world.barrier(label="x" * 201), ValueError, "label .* limit"),
    (lambda m: m.world.all_gather_i64(1), TypeError, "values .* int"),
    (lambda m: m.world.all_gather_i64([1.0]), TypeError, "1.0"),
    (lambda m: m.world.all_gather_i64([2**63]), ValueError, f"{2**63} does not fit"),
    (lambda m: m.world.all_gather_i64([0] * 126), ValueError, "max_payload"),
    (lambda m: m.world.all_reduce(1, "SUM"), TypeError, "op .* 'SUM'"),
    (lambda m: m.world.all_reduce(2**63, SUM), ValueError, f"{2**63} does not fit"),
    (lambda m: m.world.all_reduce([0, -(2**63) - 1], SUM), ValueError, "does not fit"),
    (lambda m: m.world.all_reduce([0.5, 10**5000], SUM), ValueError, "does not fit"),
    (lambda m: m.world.all_reduce(None, SUM), TypeError, "NoneType"),
    (lambda m: m.world.all_reduce("1", SUM), TypeError, "str"),
    (lambda m: m.world.all_reduce(1j, SUM), TypeError, "complex"),
    (lambda m: m.world.all_reduce([[1]], SUM), TypeError, "list"),
    (lambda m: m.world.all_reduce([0] * 126, SUM), ValueError, "max_payload"),
    (lambda m: m.world.all_reduce([1], SUM, out=[0]), TypeError, "out is for numpy arrays"),
    (lambda m: m.world.all_reduce(np.array(["a"]), SUM), TypeError, "array of str32"),
    (lambda m: m.world.all_reduce(np.array([None]), SUM), TypeError, "object"),
    (lambda m: m.world.all_reduce(np.ma.array([1]), SUM), TypeError, "MaskedArray"),
    (lambda m: m.world.all_reduce(np.ones(126), SUM), ValueError, "max_payload"),
    (lambda m: m.world.all_reduce(np.ones(1), SUM, out=[0]), TypeError, "out .* list"),
    (lambda m: m.world.all_reduce(np.ones(1), SUM, out=np.ones(2)), ValueError, r"float64\[2\]"),
    (lambda m: m.world.all_reduce(np.ones(1), SUM, out=np.ones(1, "f4")), ValueError, "float32"),
    (lambda m: m.world.all_reduce(np.ones(1), SUM, out=_read_only()), ValueError, "read-only"),
    (lambda m: m.world.ticks(-1), ValueError, "interval .* -1"),
    (lambda m: m.world.ticks(math.nan), ValueError, "interval .* nan"),
    (lambda m: m.world.ticks("1"), TypeError, "interval .* '1'"),
    (lambda m: m.mailbox(1), TypeError, "mailbox's name"),
    (lambda m: m.mailbox("box").send(1, to=3), ValueError, "to=3"),
    (lambda m: m.mailbox("box").send(1, to=None), TypeError, "to .* None"),
    (lambda m: m.mailbox("box").send("x" * LIMIT, to=1), ValueError, "max_payload"),
    (lambda m: m.mailbox("box").receive(source=-1), ValueError, "source=-1"),
]


@pytest.mark.parametrize(("mistake", "kind", "words"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named_sends_nothing_and_leaves_the_mesh_usable(valved, mistake, kind, words):
    async def body(mesh):
        if mesh.rank == 0:
            await trio.sleep(1)
            before = [end.sent for end in valved.ends[0].values()]
            with pytest.raises(kind, match=words):
                await mistake(mesh)
            await trio.sleep(1)
            assert [end.sent for end in valved.ends[0].values()] == before
        await trio.sleep_until(3)
        return await mesh.world.all_reduce(1, SUM)

    assert valved.run(3, body, Settings(max_payload=LIMIT)) == [3] * 3


def test_a_refused_group_does_not_take_its_id(memory):
    async def body(mesh):
        with pytest.raises(TypeError):
            mesh.group("g", [mesh.rank], codec="json")
        return await mesh.group("g", [0, 1]).all_reduce(1, SUM)

    assert memory.run(2, body) == [2, 2]


def test_numpy_ints_serve_as_ids_ranks_roots_and_labels(memory):
    async def body(mesh):
        one = np.int64(1) if mesh.rank else 1
        group = mesh.group(one, np.arange(2) if mesh.rank else range(2))
        return await group.broadcast(bytes([mesh.rank]), root=one, label=one)

    assert memory.run(2, body) == [b"\1"] * 2


@pytest.mark.parametrize(
    ("rank", "streams", "kind", "words"),
    [
        (2, lambda a, b: {0: a}, InvalidGroup, "2 is no rank"),
        (0, lambda a, b: {0: a}, InvalidGroup, r"streams to \[1\]"),
        (0, lambda a, b: [a], TypeError, "streams must map"),
        ("0", lambda a, b: {1: a}, TypeError, "rank .* '0'"),
        (0, lambda a, b: {1: a.send_stream}, TypeError, r"streams\[1\]"),
        (0, lambda a, b: {1: a, 2: a}, ValueError, "its own"),
    ],
)
async def test_wrap_streams_names_a_bad_argument(rank, streams, kind, words):
    with pytest.raises(kind, match=words):
        async with wrap_streams(rank, streams(*trio.testing.memory_stream_pair())):
            pytest.fail("it opened")


def test_settings_have_the_documented_defaults():
    settings = Settings()
    assert (settings.wire, type(settings.codec), settings.secret) == (Wire.NATIVE, Pickle, None)
    assert (settings.max_payload, settings.window) == (4 * 2**30, 64 * 2**20)
    assert (settings.liveness, settings.stall_warning) == (30, 60)


def test_settings_are_frozen_and_keyword_only_and_hide_the_secret():
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        Settings().window = 1
    with pytest.raises(TypeError):
        Settings(Wire.NATIVE)
    assert "sesame" not in repr(Settings(secret="sesame"))


@pytest.mark.parametrize(
    ("field", "value", "kind"),
    [
        ("wire", "native", TypeError),
        ("codec", None, TypeError),
        ("codec", Pickle, TypeError),
        ("secret", 5, TypeError),
        ("secret", "", ValueError),
        *((field, v, TypeError) for field in ("max_payload", "window") for v in (1.5, True, None)),
        *((field, v, ValueError) for field in ("max_payload", "window") for v in (0, -1, 2**63)),
        *((field, v, TypeError) for field in ("liveness", "stall_warning") for v in ("1", None)),
        *((f, v, ValueError) for f in ("liveness", "stall_warning") for v in (0, -1, math.nan)),
    ],
)
def test_settings_name_a_bad_value(field, value, kind):
    with pytest.raises(kind, match=field):
        Settings(**{field: value})


def test_a_secret_needs_the_native_wire():
    with pytest.raises(ValueError, match=r"TS_COLLECTIVE.*secret"):
        Settings(wire=Wire.TS_COLLECTIVE, secret="sesame")
