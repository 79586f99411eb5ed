"""A caller's mistake is a plain error that names it; nothing is sent, and the mesh goes on."""

import collections
import itertools
import math

import attrs
import numpy as np
import pytest
import trio
import trio.testing

from trio_collective import InvalidGroup, Pickle, Reduce, Settings, Wire, wrap_streams

from .arrays.model import CALLS, make

SUM = Reduce.SUM
LIMIT = 1000


def _released():
    view = memoryview(b"")
    view.release()
    return view


def _read_only():
    return np.frombuffer(bytes(8))


class OnAnotherDevice:
    def __dlpack_device__(self):
        return 2, 0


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
    (lambda m: m.world.scatter_object(collections.UserDict(a=1, b=2, c=3)), TypeError, "UserDict"),
    (lambda m: m.world.all_to_all_object(frozenset("abc")), TypeError, "values .* frozenset"),
    (lambda m: m.world.all_gather_i64(frozenset([1])), TypeError, "ints, not frozenset"),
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
    (lambda m: m.world.all_reduce([[1]], SUM), TypeError, "list inside a list: flatten"),
    (lambda m: m.world.all_reduce([np.ones(1)], SUM), TypeError, "stack them"),
    (lambda m: m.world.all_reduce(iter([1]), SUM), TypeError, r"iterator: pass list\("),
    (lambda m: m.world.all_reduce({1: 2}.keys(), SUM), TypeError, r"keys: pass list\("),
    (lambda m: m.world.all_reduce({1: 2}, SUM), TypeError, "list of its values"),
    (lambda m: m.world.all_reduce([1, 0.5], Reduce.AND), TypeError, "AND is bitwise"),
    (lambda m: m.world.scan(np.ones(1), Reduce.XOR), TypeError, "XOR is bitwise.*float64"),
    (lambda m: m.world.reduce(np.ones(1, "i4"), Reduce.MEAN), TypeError, "MEAN .*int32; convert"),
    (lambda m: m.world.reduce(1, SUM, root=3), ValueError, "root 3"),
    (lambda m: m.world.scan(1, "SUM"), TypeError, "op .* Reduce"),
    (lambda m: m.world.reduce_scatter(1, SUM), TypeError, "member order, not int"),
    (lambda m: m.world.reduce_scatter([[1], [1], [1, 2]], SUM), ValueError, "one length"),
    (lambda m: m.world.reduce_scatter(np.ones(6), SUM), ValueError, r"row for each .*\[6\]"),
    (lambda m: m.world.all_to_all_array(np.ones(())), ValueError, r"3 members.*\[\]"),
    (lambda m: m.world.broadcast_array([1]), TypeError, "array must be .* not list"),
    (lambda m: m.world.broadcast_array(None, out=np.ones(1)), TypeError, "not NoneType"),
    (lambda m: m.world.scatter_array(None, root=1), TypeError, "array is None, so pass out="),
    (lambda m: m.world.gather_array(np.array([None])), TypeError, "holds Python objects"),
    (lambda m: m.world.gather_array(np.zeros(1, "V0")), TypeError, "no bytes"),
    (lambda m: m.world.gather_array(OnAnotherDevice()), TypeError, "device 2; copy it"),
    (lambda m: m.world.all_gather_array(np.ones(126)), ValueError, "1008 bytes"),
    (lambda m: m.world.all_gather_array(np.ones(1), out=np.ones(3)), ValueError, r"is .*\[3, 1\]"),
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
    (lambda m: m.world.all_reduce([2**60 + 1, 0.5], Reduce.MAX), ValueError, "no float can hold"),
    (lambda m: m.world.scan([np.int64(2**60 + 1), 0.5], SUM), ValueError, "no float can hold"),
    (lambda m: m.world.reduce_scatter([0.5, 1, 2**53 + 1], SUM), ValueError, "no float can hold"),
    (lambda m: m.world.all_reduce(np.ones(1, bool), SUM), TypeError, "Reduce.OR .* ints"),
    (lambda m: m.world.reduce_scatter(np.ones(3, bool), SUM), TypeError, "SUM .* of bool"),
    (lambda m: m.world.scan(np.ones(1, bool), SUM), TypeError, "SUM .* of bool"),
    (lambda m: m.world.ticks(-1), ValueError, "interval .* -1"),
    (lambda m: m.world.ticks(math.nan), ValueError, "interval .* nan"),
    (lambda m: m.world.ticks("1"), TypeError, "interval .* '1'"),
    (lambda m: m.mailbox(1), TypeError, "mailbox's name"),
    (lambda m: m.mailbox("box").send(1, to=3), ValueError, "to=3"),
    (lambda m: m.mailbox("box").send(1, to=None), TypeError, "to .* None"),
    (lambda m: m.mailbox("box").send("x" * LIMIT, to=1), ValueError, "max_payload"),
    (lambda m: m.mailbox("box").receive(source=-1), ValueError, "source=-1"),
    (lambda m: m.mailbox("box").messages(source=3), ValueError, "source=3"),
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
        # In another group, since a refused collective has used up a place in the world's order.
        return await mesh.group("next", range(3)).all_reduce(1, SUM)

    assert valved.run(3, body, Settings(max_payload=LIMIT)) == [3] * 3


def _without_strides(*shape, dtype="u1"):
    return np.broadcast_to(np.zeros((), dtype), shape)


HUGE = {
    "all_reduce of a range": lambda m: m.world.all_reduce(range(10**10), SUM),
    "beyond len()": lambda m: m.world.all_reduce(range(10**30), SUM),
    "scan of a range": lambda m: m.world.scan(range(10**10, 0, -1), SUM),
    "reduce_scatter of a range": lambda m: m.world.reduce_scatter(range(10**30), SUM),
    "reduce_scatter of ranges": lambda m: m.world.reduce_scatter([range(10**10)] * 2, SUM),
    "all_gather_i64 of a range": lambda m: m.world.all_gather_i64(range(10**10)),
    "scatter_object of a range": lambda m: m.world.scatter_object(range(10**10), root=m.rank),
    "an endless iterator": lambda m: m.world.all_to_all(itertools.repeat(b"")),
    "a group of a range": lambda m: m.group(5, range(10**10)),
    "a group of an iterator": lambda m: m.group(5, itertools.repeat(0)),
    "all_gather_i64 of a view": lambda m: m.world.all_gather_i64(_without_strides(2**40)),
    "all_gather": lambda m: m.world.all_gather(_without_strides(2**50)),
    "an object": lambda m: m.world.all_gather_object(_without_strides(2**50)),
    "inside an object": lambda m: m.world.all_gather_object({"a": [_without_strides(2**50)]}),
    "mail": lambda m: m.mailbox("box").send(_without_strides(2**50), to=0),
    "with no buffer": lambda m: m.world.all_gather(_without_strides(2**50, dtype="M8[s]")),
    **{
        call: lambda m, call=call: make(m.world, call, _without_strides(2, 2**50)) for call in CALLS
    },
}


@pytest.mark.parametrize("mistake", HUGE.values(), ids=HUGE)
@pytest.mark.front_ends
def test_what_is_larger_than_memory_is_refused_at_once(memory, mistake):
    async def body(mesh):
        with pytest.raises(ValueError, match=r"max_payload|2 members|no rank|twice"):
            await mistake(mesh)
        return await mesh.world.all_reduce(1, SUM)

    assert memory.run(2, body) == [2, 2]


@pytest.mark.front_ends
def test_a_refused_group_does_not_take_its_id(memory):
    async def body(mesh):
        with pytest.raises(TypeError):
            mesh.group("g", [mesh.rank], codec="json")
        return await mesh.group("g", [0, 1]).all_reduce(1, SUM)

    assert memory.run(2, body) == [2, 2]


@pytest.mark.front_ends
def test_numpy_ints_serve_as_ids_ranks_roots_and_labels(memory):
    async def body(mesh):
        one = np.int64(1) if mesh.rank else 1
        group = mesh.group(one, np.arange(2) if mesh.rank else range(2))
        return await group.broadcast(bytes([mesh.rank]), root=one, label=one)

    assert memory.run(2, body) == [b"\1"] * 2


def test_numpy_numbers_serve_as_an_interval(memory):
    async def body(mesh):
        for interval in np.int64(2), np.float32(0.5):
            ticks = mesh.world.ticks(interval)
            assert [await anext(ticks), await anext(ticks)] == [0, 1]
        return trio.current_time()

    assert memory.run(2, body) == [2.5, 2.5]


@pytest.mark.front_ends
def test_dict_views_serve_as_lists(memory):
    async def body(mesh):
        table = {"a": 1, "b": 2}
        views = table.keys(), table.values(), table.items()
        return [await mesh.world.scatter_object(view) for view in views]

    assert memory.run(2, body) == [["a", 1, ("a", 1)], ["b", 2, ("b", 2)]]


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
