import array
import collections
import copyreg
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import os
import pathlib
import pickle
import re
import subprocess
import sys
import textwrap
import threading
import types
import uuid
import zoneinfo
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import attrs
import ml_dtypes
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

from trio_collective._codecs import Codec, Pickle, encode_within, v1
from trio_collective._codecs.allow_list import PLAIN_CLASSES

THIS_MODULE = sys.modules[__name__]
PLAIN = Pickle()
OURS = Pickle(allow=[THIS_MODULE])
TRUSTING = Pickle(trust=True)
T = TypeVar("T")

listed_codecs = pytest.mark.parametrize("codec", [PLAIN, OURS], ids=["plain", "allow"])
all_codecs = pytest.mark.parametrize(
    "codec", [PLAIN, OURS, TRUSTING], ids=["plain", "allow", "trust"]
)
seeded = settings(derandomize=True, deadline=None, database=None)


class Color(enum.Enum):
    RED = 1
    OPAQUE = object()


class Level(enum.IntEnum):
    LOW = 1


class Word(enum.StrEnum):
    YES = "yes"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Bits(enum.IntFlag):
    ONE = 1


@dataclasses.dataclass
class Request:
    body: object

    @dataclasses.dataclass(frozen=True)
    class Nested:
        number: int


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Slotted:
    number: int


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


@attrs.frozen
class Record:
    number: int


class Point(NamedTuple):
    x: int
    y: int


class Struct(msgspec.Struct, frozen=True):
    number: int


class KeywordStruct(msgspec.Struct, kw_only=True):
    number: int


class Tags(list):
    pass


class Text(str):
    pass


class Real(np.float64):
    pass


class Meta(type):
    pass


class WithMeta(metaclass=Meta):
    pass


class SimpleError(Exception):
    pass


class JobError(Exception):
    def __init__(self, job, *, reason):
        super().__init__(f"job {job}: {reason}")
        self.job = job


class MissingShard(FileNotFoundError):
    def __init__(self, shard):
        super().__init__(2, "no such shard", f"shard-{shard}")


@attrs.frozen(kw_only=True)
class FrozenError(Exception):
    job: int


class Reduces:
    """Pickles as whatever reduction it is given."""

    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction if len(self.reduction) > 1 else self.reduction[0]


class Envelope:
    """Uses the codec from inside the codec."""

    def __init__(self, content):
        self.content = content

    def __getstate__(self):
        return OURS.encode(self.content)

    def __setstate__(self, state):
        self.content = OURS.decode(state)


def helper():
    pytest.fail("a pickle called a function")


def round_trip(codec, value):
    return codec.decode(codec.encode(value))


def named(module, qualname):
    """The opcodes that push a global."""
    parts = [part.encode() for part in (module, qualname)]
    pushes = [pickle.SHORT_BINUNICODE + bytes([len(part)]) + part for part in parts]
    return b"".join(pushes) + pickle.STACK_GLOBAL


def pushed(value):
    """The opcodes that push a value."""
    return pickle.dumps(value, 3)[2:-1]


def program(*opcodes):
    return b"\x80\x05" + b"".join(opcodes) + pickle.STOP


def run_python(tmp_path, source):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(source))
    subprocess.run([sys.executable, script], check=True, timeout=100)


# Plain data

plain_keys = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False),
    st.text(),
    st.binary(),
    st.just(...),
    st.builds(range, st.integers(), st.integers()),
    st.dates(),
    st.times(),
    st.datetimes(timezones=st.sampled_from([None, dt.UTC, dt.timezone(dt.timedelta(0, 60), "X")])),
    st.timedeltas(),
)
plain_data = st.recursive(
    plain_keys | st.slices(9) | st.builds(bytearray, st.binary()),
    lambda inner: st.one_of(
        st.lists(inner),
        st.tuples(inner, inner),
        st.dictionaries(plain_keys, inner),
        st.sets(plain_keys),
        st.frozensets(plain_keys),
    ),
    max_leaves=8,
)


@seeded
@given(plain_data)
def test_plain_data_survives(value):
    for codec in PLAIN, OURS, TRUSTING:
        result = round_trip(codec, value)
        assert (type(result), result) == (type(value), value)


STANDARD = [
    uuid.UUID(int=7),
    collections.deque([1, 2], maxlen=3),
    collections.OrderedDict(a=1),
    collections.Counter("aab"),
    array.array("q", [-(2**63)]),
    array.array("f", [0.1]),
    array.array("B"),
]


@all_codecs
@pytest.mark.parametrize("value", STANDARD, ids=repr)
def test_the_standard_librarys_containers_and_uuids_are_plain_data(codec, value):
    assert repr(round_trip(codec, {"deep": [value]})) == repr({"deep": [value]})


@pytest.mark.parametrize("value", STANDARD[:4], ids=repr)
def test_pickles_that_name_those_classes_still_decode_where_they_are_allowed(value):
    assert Pickle(allow=[type(value)]).decode(pickle.dumps(value, 5)) == value


@all_codecs
def test_the_protocol_is_5(codec):
    assert codec.encode(None) == b"\x80\x05N."


@all_codecs
@pytest.mark.parametrize("buffer", [bytearray, memoryview])
def test_any_buffer_decodes(codec, buffer):
    assert codec.decode(buffer(codec.encode([1, 2j]))) == [1, 2j]


def test_cycles_and_shared_objects_keep_their_shape():
    request = Request([np.arange(3)] * 2)
    request.body.append(request)
    result = round_trip(OURS, request)
    assert result.body[0] is result.body[1]
    assert result.body[2] is result


# Arrays

GRID = np.arange(24, dtype="i4").reshape(4, 6)
NESTED = np.dtype([("a", "u1"), (("title", "b"), ">f8", (2, 3)), ("c", [("d", "M8[s]")])], True)


def check_array(codec, array):
    result = round_trip(codec, array)
    assert type(result) is np.ndarray
    assert (result.dtype, result.shape) == (array.dtype, array.shape)
    assert result.dtype.isalignedstruct == array.dtype.isalignedstruct
    assert result.flags.writeable
    assert result.flags.aligned
    assert not np.shares_memory(result, array)
    return result


@all_codecs
@pytest.mark.parametrize(
    "array",
    [
        GRID,
        GRID.T,
        GRID[::-1, ::2],
        GRID[:0],
        GRID.astype(">i8"),
        GRID.astype(np.clongdouble),
        GRID.astype("m8[25ms]"),
        GRID.astype(ml_dtypes.bfloat16).T,
        np.broadcast_to(7, (2, 3)),
        np.frombuffer(b"read-only", "i2", 4, 1),
        np.array(1.5),
        np.arange(100_000),
        np.ones(3, NESTED),
        np.ones(3, NESTED)[["c", "a"]],
        np.zeros(3, []),
        np.zeros(3, "V0"),
        np.zeros(3, [("empty", "S0"), ("number", "i1")])["empty"],
    ],
)
def test_arrays_come_back_equal_and_writable(codec, array):
    assert np.array_equal(check_array(codec, array), array)


@seeded
@given(np_st.arrays(np_st.nested_dtypes(max_leaves=4), np_st.array_shapes(min_dims=0, min_side=0)))
def test_arrays_of_any_dtype_keep_their_bytes(array):
    assert check_array(PLAIN, array).tobytes() == array.tobytes()


@pytest.mark.parametrize(
    "scalar",
    [
        np.True_,
        np.int8(-3),
        np.uint64(2**64 - 1),
        np.float16(0.5),
        ml_dtypes.bfloat16(0.5),
        np.float64(0.1),
        np.longdouble(1) / 3,
        np.complex64(1j),
        np.str_("héllo"),
        np.str_(""),
        np.bytes_(b""),
        np.void(b"ab"),
        np.datetime64("2020-02-29"),
        np.timedelta64(3, "ns"),
        np.ones(1, NESTED)[0],
    ],
)
def test_numpy_scalars_keep_their_type(scalar):
    result = round_trip(PLAIN, scalar)
    assert (type(result), result.dtype) == (type(scalar), scalar.dtype)
    assert result == scalar


@pytest.mark.parametrize(
    ("dtype", "shape", "data", "message"),
    [
        ("|O", (1,), bytes(8), "no admitted dtype"),
        ("ml_dtypes.finfo", (1,), bytes(8), "no admitted dtype"),
        ("|O8", (1,), bytes(8), "no admitted dtype"),
        ("T", (1,), bytes(16), "no admitted dtype"),
        ("<i8,O", (1,), bytes(16), "no admitted dtype"),
        ([("a", "O")], (1,), bytes(8), "no admitted dtype"),
        (("|O", (1,)), (1,), bytes(8), "no admitted dtype"),
        ({"names": ["a"], "formats": ["<i8"]}, (1,), bytes(8), "no admitted dtype"),
        (("<i8", (1,)), (1,), bytes(8), "subarray"),
        ("<i8", (-1,), bytes(8), "shape"),
        ("<i8", (1.0,), bytes(8), "shape"),
        ("<i8", 1, bytes(8), "shape"),
        ("<i8", (1,), 8, "must be bytes"),
        ("<i8", (2,), bytes(8), "needs 16 bytes but has 8"),
        ("<i8", (), bytes(9), "needs 8 bytes but has 9"),
        ("<i8", (2**32, 2**32), b"", "but has 0"),
    ],
)
def test_a_malformed_array_is_refused(dtype, shape, data, message):
    with pytest.raises(pickle.UnpicklingError, match=message):
        PLAIN.decode(pickle.dumps(Reduces(v1.array, (dtype, shape, data))))


@all_codecs
@pytest.mark.parametrize("dtype", ["g", "G", ">g", [("a", "g", (2,))]], ids=str)
def test_long_doubles_of_another_processor_are_refused(codec, dtype):
    ours = np.finfo(np.longdouble).nmant
    if ours == 52:
        assert PLAIN.encode(np.ones(2, "g")) == PLAIN.encode(np.ones(2, "d"))
        data = pickle.dumps(Reduces(v1.array, ("<f16/63", (), bytes(16))))
    else:
        data = codec.encode(np.ones(2, dtype)).replace(b"/%d" % ours, b"/%d" % (ours + 1))
    with pytest.raises(pickle.UnpicklingError, match=r"another processor's format.*as float64"):
        codec.decode(data)


@all_codecs
def test_arrays_over_a_limit_are_refused_before_they_are_copied(codec):
    huge, small = np.broadcast_to(np.uint8(7), (2**50,)), np.zeros(600, "u1")
    with pytest.raises(ValueError, match=f"hold {2**50} bytes"):
        encode_within(codec, {"deep": [huge]}, 2**30)
    with pytest.raises(ValueError, match="hold 1200 bytes"):
        encode_within(codec, [small, small.copy()], 1000)
    assert encode_within(codec, [small, small], 1000) == codec.encode([small, small])


def test_an_object_field_is_refused_at_the_receiver():
    dtype = {"names": ["a"], "formats": ["|O"], "offsets": [0], "titles": [None]}
    dtype |= {"itemsize": 8, "aligned": False}
    with pytest.raises(pickle.UnpicklingError, match="no admitted dtype"):
        PLAIN.decode(pickle.dumps(Reduces(v1.array, (dtype, (1,), bytes(8)))))


def test_an_arrays_memory_cannot_be_resized_under_it():
    data = bytearray(8)
    _array, shared = PLAIN.decode(pickle.dumps([Reduces(v1.array, ("<i8", (1,), data)), data], 5))
    with pytest.raises(BufferError):
        shared.extend(bytes(1000))


def test_numpy_is_imported_only_when_an_array_arrives(tmp_path):
    run_python(
        tmp_path,
        f"""
        import decimal, sys
        from trio_collective._codecs import Pickle

        codec = Pickle(allow=[decimal])
        codec.decode(codec.encode([1j, decimal.Decimal(1)]))
        assert "numpy" not in sys.modules
        assert codec.decode({PLAIN.encode(np.arange(3))!r}).tolist() == [0, 1, 2]
        """,
    )


# The format: these bytes must decode for ever.

V1 = b"\x80\x05\x8c\x1atrio_collective._codecs.v1"


def test_golden_array():
    data = V1 + b"\x8c\x05array\x93\x8c\x03>i2K\x02K\x01\x86C\x04\x00\x01\x01\x00\x87R."
    result = PLAIN.decode(data)
    assert (result.dtype.str, result.tolist()) == (">i2", [[1], [256]])


def test_golden_structured_scalar():
    result = PLAIN.decode(
        V1 + b"\x8c\x06scalar\x93}(\x8c\x05names]\x8c\x01aa\x8c\x07formats]\x8c\x03|u1K\x02\x85"
        b"\x86a\x8c\x07offsets]K\x01a\x8c\x06titles]Na\x8c\x08itemsizeK\x03\x8c\x07aligned\x89u"
        b"C\x03\x00\x07\x08\x86R."
    )
    assert type(result) is np.void
    assert result["a"].tolist() == [7, 8]


def test_golden_member_exception_and_instance():
    def call(function, cls, rest):
        return OURS.decode(V1 + function + b"\x93(" + named(__name__, cls) + rest + b"tR.")

    assert call(b"\x8c\x06member", "Color", b"\x8c\x03RED") is Color.RED
    error = call(b"\x8c\x09exception", "JobError", b"\x8c\x02no\x85}\x8c\x03jobK\x07s")
    assert (type(error), error.args, error.job) == (JobError, ("no",), 7)
    struct = call(b"\x8c\x08instance", "KeywordStruct", b"}\x8c\x06numberK\x07s")
    assert struct == KeywordStruct(number=7)


def test_golden_counter_uuid_and_typed_list():
    def call(function, arguments):
        return PLAIN.decode(V1 + function + b"\x93(" + arguments + b"tR.")

    assert call(b"\x8c\x07counter", b"}K\x01K\x02s") == collections.Counter([1, 1])
    assert call(b"\x8c\x0aidentifier", b"K\x07N") == uuid.UUID(int=7)
    assert call(b"\x8c\x0atyped_list", b"\x8c\x01h]K\x07a") == array.array("h", [7])


# Allowed classes


@pytest.mark.parametrize(
    "value",
    [
        Request([1]),
        Request.Nested(1),
        Slotted(number=1),
        Box[int](1),
        Record(1),
        Point(1, 2),
        Struct(1),
        KeywordStruct(number=1),
        Tags([1, 2]),
        Text("a"),
        Color.RED,
        Color.OPAQUE,
        Level.LOW,
        Word.YES,
        Access.READ,
        Access.READ | Access.WRITE,
        Access(0),
        Bits(9),
        decimal.Decimal("1.10"),
        fractions.Fraction(1, 3),
        types.SimpleNamespace(a=1),
        pathlib.Path("a/b"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_class_is_refused_at_both_ends_until_it_is_allowed(value):
    cls = type(value)
    codec = Pickle(allow=[cls])
    for each in codec, TRUSTING:
        result = round_trip(each, value)
        assert (type(result), result) == (cls, value)
    with pytest.raises(TypeError, match=rf"Pickle\(allow=\[.*\.{cls.__qualname__}\]\)"):
        PLAIN.encode({"deep": [(value,)]})
    with pytest.raises(pickle.UnpicklingError, match=f"{cls.__qualname__} is not admitted"):
        PLAIN.decode(codec.encode(value))


@pytest.mark.parametrize(
    "error",
    [
        KeyError("a"),
        SimpleError(1, 2),
        FileNotFoundError(2, "missing", "name"),
        JobError(7, reason="too big"),
        MissingShard(3),
        FrozenError(job=7),
        ExceptionGroup("several", [SimpleError()]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_exceptions_survive_whatever_their_init_takes(error):
    for codec in Pickle(allow=[type(error), SimpleError]), TRUSTING:
        result = round_trip(codec, error)
        assert (type(result), str(result), repr(result)) == (type(error), str(error), repr(error))
        assert getattr(result, "job", None) == getattr(error, "job", None)


@pytest.mark.parametrize("entry", [pathlib.Path, pathlib])
def test_path_stands_for_the_platforms_class(entry):
    assert round_trip(Pickle(allow=[entry]), pathlib.Path("a")) == pathlib.Path("a")


@pytest.mark.parametrize("codec", [Pickle(allow=[pathlib.Path]), Pickle(allow=[pathlib]), TRUSTING])
@pytest.mark.parametrize("module", ["pathlib", "pathlib._local"])
def test_a_path_arrives_from_any_python(codec, module):
    data = program(named(module, type(pathlib.Path()).__name__), pushed(("a/b",)), pickle.REDUCE)
    assert codec.decode(data) == pathlib.Path("a/b")


def test_a_class_from_another_processs_main_works_if_allowed_and_is_explained_if_trusted():
    # What cloudpickle makes of a driver's class in one of Ray's workers.
    job = dataclasses.make_dataclass("Job", ["number"])
    job.__module__ = "__main__"
    codec = Pickle(allow=[job])
    assert round_trip(codec, [job(1), job]) == [job(1), job]
    with pytest.raises(pickle.UnpicklingError, match=r"__main__\.Job is not admitted"):
        PLAIN.decode(codec.encode(job(1)))
    with pytest.raises(TypeError, match=r"another __main__.*move it to a module"):
        TRUSTING.encode(job(1))


def test_a_datetime_may_have_an_allowed_zone():
    try:
        moment = dt.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    except zoneinfo.ZoneInfoNotFoundError:
        pytest.skip("no time zone database")
    assert round_trip(Pickle(allow=[zoneinfo.ZoneInfo]), moment).tzinfo is moment.tzinfo


def test_an_allowed_class_may_be_a_value():
    codec = Pickle(allow=[collections.defaultdict, list])
    assert round_trip(codec, collections.defaultdict(list)).default_factory is list
    assert round_trip(OURS, [Request.Nested, WithMeta]) == [Request.Nested, WithMeta]


def test_classes_in_main_reach_a_spawned_process_and_return(tmp_path):
    run_python(
        tmp_path,
        """
        import dataclasses, multiprocessing, sys
        from trio_collective._codecs import Pickle

        by_module = Pickle(allow=[sys.modules[__name__]])

        @dataclasses.dataclass
        class Job:
            number: int

        def advance(data):
            return by_module.encode(Job(Pickle(allow=[Job]).decode(data).number + 1))

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                reply = pool.apply(advance, [by_module.encode(Job(1))])
            assert by_module.decode(reply) == Job(2)
        """,
    )


# Refusals at the sender


def local_instance():
    class Local:
        pass

    return Local()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (helper, "function helper.*trust=True"),
        (lambda: None, "lambda.*pickle itself refuses"),
        (len, "function len"),
        ([].append, "method append"),
        (os, "module 'os'"),
        (int, r"the class int.*allow=\[\.\.\., int\]"),
        (type(None), "the class NoneType"),
        (Meta, "metaclass"),
        (np.ndarray, "numpy's array classes"),
        (object(), "instance of object"),
        (NotImplemented, "NotImplementedType"),
        (memoryview(b""), "memoryview"),
        (ThreadPoolExecutor, "the class concurrent"),
        (local_instance(), "Local: it is defined inside a function"),
        (Request(decimal.Decimal(1)), r"allow=\[\.\.\., decimal.Decimal\]"),
        (Reduces(helper, ()), "Reduces: it pickles itself through <function helper"),
        (Reduces(Request, (1,), 2, None, None, helper), "Reduces: it pickles itself through"),
        (Reduces(decimal.Decimal, (1,)), "the class decimal.Decimal"),
        (Reduces("OURS"), "as the global 'OURS'"),
        (Reduces(7), "must return a string or tuple"),
        (Real(1), "Real: it pickles itself through"),
        (np.array([None]), "holds objects"),
        (np.zeros(1, [("a", [("b", "O", (2,))])]), "holds objects"),
        (np.zeros(1, [("a", "O")])[0], "holds objects"),
        (np.zeros(1, ("i4", [("low", "i2"), ("high", "i2")])), "is a union"),
        (np.ma.masked_array([1], [True]), "MaskedArray"),
        (np.zeros(1, [("a", "i1")]).view(np.recarray), "recarray"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_the_sender_refuses(value, message):
    with pytest.raises(TypeError, match=message):
        OURS.encode({"deep": [value]})


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="new in numpy 2")
def test_variable_length_string_arrays_are_refused():
    with pytest.raises(TypeError, match="StringDType"):
        PLAIN.encode(np.array(["a"], "T"))


def test_allowing_a_class_does_not_allow_its_subclasses():
    with pytest.raises(TypeError, match="SimpleError"):
        Pickle(allow=[Exception]).encode(SimpleError())


def test_a_namesake_of_an_allowed_class_is_refused():
    namesake = type("Request", (), {"__module__": __name__})
    with pytest.raises(TypeError, match="Request"):
        OURS.encode(namesake())


# Refusals at the receiver


@listed_codecs
@pytest.mark.parametrize(
    ("module", "qualname"),
    [
        ("builtins", "getattr"),
        ("builtins", "bytearray"),
        ("numpy", "ndarray"),
        ("datetime", "datetime.now"),
        ("this", "s"),
        (v1.__name__, "_dtype"),
        (v1.__name__, "array.__globals__"),
        (__name__, "helper"),
        (__name__, "Meta"),
        (__name__, "OURS"),
        (__name__, "ThreadPoolExecutor"),
        (__name__, "decimal.Decimal"),
        (__name__, "Request.__init__"),
        (__name__, "Request.__class__"),
        (__name__, "Color.RED"),
        (__name__, ""),
    ],
)
def test_the_receiver_finds_no_other_name(codec, module, qualname):
    modules = set(sys.modules)
    with pytest.raises(pickle.UnpicklingError, match=f"{module}.{qualname} is not admitted"):
        codec.decode(program(named(module, qualname)))
    assert set(sys.modules) == modules


def test_allowing_numpy_does_not_allow_its_array_class():
    with pytest.raises(pickle.UnpicklingError, match="ndarray is not admitted"):
        Pickle(allow=[np]).decode(program(named("numpy", "ndarray")))


@pytest.mark.parametrize("protocol", range(6))
def test_a_function_is_not_called_in_any_protocol(protocol):
    with pytest.raises(pickle.UnpicklingError, match="helper is not admitted"):
        OURS.decode(pickle.dumps(Reduces(helper, ()), protocol))


@listed_codecs
@pytest.mark.parametrize("builder", v1.BUILDERS)
def test_a_pickle_cannot_modify_our_functions(codec, builder):
    target = named(v1.__name__, builder.__name__)
    with pytest.raises(pickle.UnpicklingError, match="tries to modify"):
        codec.decode(program(target, pushed((None, {"changed": True})), pickle.BUILD))
    assert not hasattr(builder, "changed")


@pytest.mark.parametrize(("module", "qualname"), PLAIN_CLASSES)
def test_a_pickle_cannot_modify_a_plain_class(module, qualname):
    with pytest.raises(TypeError):
        PLAIN.decode(program(named(module, qualname), pushed((None, {"new": 1})), pickle.BUILD))
    assert not hasattr(PLAIN_CLASSES[module, qualname], "new")


@pytest.mark.parametrize(
    ("builder", "args", "message"),
    [
        (v1.member, (Color, "BLUE"), "Color has no member 'BLUE'"),
        (v1.member, (Request, "body"), "no enum"),
        (v1.exception, (Request, (), {}), "exception of a class that is none"),
        (v1.instance, (v1.array, {}), "no class"),
        (v1.flags, (Color, [], 1), "flags of a class that has none"),
        (v1.named_tuple, (Request, (), ()), "named tuple of a class that is none"),
        (v1.set_fields, (Request, ((), {"changed": True})), "has none here"),
        (v1.set_fields, (v1.array, ((), {"_function": None})), "has none here"),
    ],
)
def test_builders_check_their_arguments(builder, args, message):
    with pytest.raises(pickle.UnpicklingError, match=message):
        OURS.decode(pickle.dumps(Reduces(builder, args)))


@listed_codecs
def test_an_extension_code_is_checked_like_a_name_even_when_cached(codec):
    copyreg.add_extension("decimal", "Decimal", 240)
    try:
        data = pickle.dumps(decimal.Decimal(1))
        assert pickle.EXT1 in data
        assert pickle.loads(data) == round_trip(Pickle(allow=[decimal]), decimal.Decimal(1)) == 1
        with pytest.raises(pickle.UnpicklingError, match="Decimal is not admitted"):
            codec.decode(data)
    finally:
        copyreg.remove_extension("decimal", "Decimal", 240)


@listed_codecs
def test_persistent_ids_are_refused(codec):
    with pytest.raises(pickle.UnpicklingError, match="persistent ids are not admitted"):
        codec.decode(program(pickle.NONE, pickle.BINPERSID))


@all_codecs
@pytest.mark.parametrize("value", [None, [1, "two"], 1j, bytes(100_000)], ids=type)
def test_trailing_bytes_are_refused(codec, value):
    data = codec.encode(value)
    with pytest.raises(pickle.UnpicklingError, match=f"trailing bytes at offset {len(data)}"):
        codec.decode(data + b".")


@all_codecs
def test_every_truncation_is_refused(codec):
    data = codec.encode({"a": np.arange(2), "b": dt.date.min})
    for length in range(len(data)):
        with pytest.raises((pickle.UnpicklingError, EOFError)):
            codec.decode(data[:length])


def test_a_peers_name_stays_text():
    with pytest.raises(pickle.UnpicklingError, match=r"^\\x1b\[2J\.a\\nb is"):
        PLAIN.decode(program(named("\x1b[2J", "a\nb")))


# The codec itself


def test_trust_admits_anything_that_pickles():
    assert round_trip(TRUSTING, [helper, os.getcwd, int]) == [helper, os.getcwd, int]
    assert round_trip(TRUSTING, np.array([None, 1])).tolist() == [None, 1]
    assert round_trip(TRUSTING, np.ma.masked_array([1, 2], [True, False])).tolist() == [None, 2]


@pytest.mark.parametrize("value", [lambda: None, local_instance(), threading.Lock()], ids=type)
def test_what_cannot_be_pickled_is_a_type_error_under_trust_too(value):
    with pytest.raises(TypeError, match=r"pickle|local object"):
        TRUSTING.encode(value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"allow": Request}, "must be a list"),
        ({"allow": Color}, "must be a list"),
        ({"allow": decimal}, "must be a list"),
        ({"allow": "decimal"}, "must be a list"),
        ({"allow": ["decimal"]}, "takes classes and modules"),
        ({"allow": [helper]}, "takes classes and modules"),
        ({"allow": [list[int]]}, "takes classes and modules"),
        ({"allow": [type(local_instance())]}, "inside a function"),
        ({"allow": [type]}, "metaclass"),
        ({"allow": [np.ndarray]}, "plain arrays are admitted"),
        ({"trust": "no"}, "True or False"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(TypeError, match=message):
        Pickle(**arguments)


def test_two_classes_of_one_name_cannot_both_be_allowed():
    with pytest.raises(ValueError, match="two different classes"):
        Pickle(allow=[Request, type("Request", (), {"__module__": __name__})])


def test_a_pickle_is_a_frozen_value():
    codec = Pickle(allow=iter([uuid, decimal.Decimal]))
    same = Pickle(allow=[decimal.Decimal, uuid, uuid])
    assert len({codec, same, PLAIN, Pickle(), TRUSTING}) == 3
    assert (codec.trust, TRUSTING.trust) == (False, True)
    assert repr(codec) == "Pickle(allow=[decimal.Decimal, uuid])"
    assert (repr(PLAIN), repr(TRUSTING)) == ("Pickle()", "Pickle(trust=True)")
    with pytest.raises(AttributeError):
        codec.trust = True


def test_a_codec_may_be_used_from_inside_itself():
    first, envelope, last = round_trip(OURS, [1, Envelope(Envelope(Point(2, 3))), 4])
    assert (first, envelope.content.content, last) == (1, Point(2, 3), 4)


def test_threads_may_be_inside_one_codec_at_once(monkeypatch):
    together = threading.Barrier(4, timeout=60)

    def get_state(envelope):
        together.wait()
        return vars(envelope)

    def set_state(envelope, state):
        together.wait()
        vars(envelope).update(state)

    monkeypatch.setattr(Envelope, "__getstate__", get_state)
    monkeypatch.setattr(Envelope, "__setstate__", set_state)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(round_trip, [OURS] * 4, map(Envelope, range(4)))
    assert [result.content for result in results] == [0, 1, 2, 3]


def test_msgpack_and_pickle_are_codecs():
    assert isinstance(msgspec.msgpack, Codec)
    assert isinstance(PLAIN, Codec)
    assert not isinstance(pickle, Codec)


def test_a_refusal_says_what_to_type():
    job = type("Job", (), {"__module__": "__main__"})
    with pytest.raises(TypeError, match=r"Settings\(codec=Pickle\(allow=\[Job\]\)\)"):
        Pickle().encode(job())

    async def compute():
        pass

    unawaited = compute()
    with pytest.raises(TypeError, match="await"):
        Pickle().encode(unawaited)
    unawaited.close()


def follow_advice(value):
    """Do what the refusal says, and return the codec and value that result, or None."""
    with pytest.raises(TypeError) as refusal:
        PLAIN.encode(value)
    advice = str(refusal.value)
    if found := re.search(r"Pickle\((allow=\[.*\]|trust=True)\)", advice):
        return eval(found[0], {**sys.modules, "Pickle": Pickle}), value
    if found := re.search(r"send (\w+)\(\.\.\.\)", advice):
        return PLAIN, eval(found[1])(value)
    return None


@pytest.mark.parametrize(
    "make",
    [
        lambda: (n for n in range(3)),
        lambda: {1: 2}.keys(),
        lambda: collections.OrderedDict(a=1).items(),
        lambda: map(abs, [1]),
        lambda: iter([1]),
        lambda: memoryview(b"a"),
        lambda: types.MappingProxyType({1: 2}),
        lambda: collections.defaultdict(list),
        lambda: Request([decimal.Decimal(1), Color.RED, pathlib.Path("a")]),
        lambda: re.compile("a"),
        lambda: Request(helper),
        lambda: np.dtype("f4"),
        lambda: np.random.default_rng(0),
    ],
)
def test_advice_works_the_first_time_it_is_followed(make):
    codec, value = follow_advice(make())
    assert type(round_trip(codec, value)) is type(value)


@pytest.mark.parametrize(
    ("value", "obstacle"),
    [
        (threading.Lock(), "cannot pickle '_thread.lock'"),
        (Request(threading.Lock()), "Request, and allowing it would not be enough.*lock"),
        (lambda: None, "pickle itself refuses"),
        (os, "pickle itself refuses"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_no_advice_is_given_where_none_would_work(value, obstacle):
    assert follow_advice(value) is None
    with pytest.raises(TypeError, match=obstacle):
        PLAIN.encode(value)
