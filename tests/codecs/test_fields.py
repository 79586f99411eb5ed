"""A class may gain fields between the sender and the receiver, and never reads another's value."""

import collections
import dataclasses
import enum
import functools
import pickle
import sys

import attrs
import msgspec
import pytest

from trio_collective import Pickle

THIS_MODULE = sys.modules[__name__]
REQUIRED = object()


def as_dataclass(fields, **options):
    def declare(default):
        return dataclasses.field() if default is REQUIRED else dataclasses.field(default=default)

    declared = [(name, int, declare(default)) for name, default in fields.items()]
    return dataclasses.make_dataclass("Job", declared, **options)


def as_attrs(fields, **options):
    declared = {
        name: attrs.field(default=attrs.NOTHING if default is REQUIRED else default)
        for name, default in fields.items()
    }
    return attrs.make_class("Job", declared, **options)


def as_named_tuple(fields):
    defaults = [default for default in fields.values() if default is not REQUIRED]
    return collections.namedtuple("Job", fields, defaults=defaults)


def as_struct(fields):
    declared = [(n, int) if d is REQUIRED else (n, int, d) for n, d in fields.items()]
    return msgspec.defstruct("Job", declared)


KINDS = {
    "dataclass": as_dataclass,
    "dataclass with slots": functools.partial(as_dataclass, slots=True),
    "frozen dataclass": functools.partial(as_dataclass, frozen=True),
    "frozen dataclass with slots": functools.partial(as_dataclass, frozen=True, slots=True),
    "dataclass exception": functools.partial(as_dataclass, bases=(Exception,), slots=True),
    "attrs": as_attrs,
    "frozen attrs with slots": functools.partial(as_attrs, frozen=True, slots=True),
    "named tuple": as_named_tuple,
    "struct": as_struct,
}
FIRST = {"id": REQUIRED, "attempts": 0}


@pytest.fixture(params=["allow", "trust"])
def send(request, monkeypatch):
    """Encodes a value, and decodes it where its class's name stands for another class."""

    def codec_where(cls):
        cls.__module__, cls.__qualname__ = __name__, "Job"
        monkeypatch.setattr(THIS_MODULE, "Job", cls, raising=False)
        return Pickle(allow=[cls]) if request.param == "allow" else Pickle(trust=True)

    def send(value, cls):
        data = codec_where(type(value)).encode(value)
        return codec_where(cls).decode(data)

    return send


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


def test_a_new_field_in_the_middle_takes_its_default(make, send):
    newer = make({"id": REQUIRED, "priority": 5, "attempts": 0})
    job = send(make(FIRST)(7, 3), newer)
    assert (type(job), job.id, job.priority, job.attempts) == (newer, 7, 5, 3)


def test_fields_may_change_places(make, send):
    job = send(make(FIRST)(7, 3), make({"attempts": REQUIRED, "id": REQUIRED}))
    assert (job.id, job.attempts) == (7, 3)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        pytest.param({"id": REQUIRED}, "attempts", id="removed"),
        pytest.param({"id": REQUIRED, "tries": 0}, "attempts", id="renamed"),
        pytest.param({"id": REQUIRED, "owner": REQUIRED, "attempts": 0}, "owner", id="no default"),
    ],
)
def test_any_other_difference_is_refused_and_names_the_field(make, send, fields, named):
    # msgspec raises its own error for a struct.
    with pytest.raises(TypeError if make is as_struct else pickle.UnpicklingError, match=named):
        send(make(FIRST)(7, 3), make(fields))


@pytest.mark.parametrize("newer", ["dataclass", "frozen attrs with slots"])
@pytest.mark.parametrize("older", ["frozen dataclass with slots", "attrs"])
def test_a_class_may_gain_or_lose_slots(send, older, newer):
    cls = KINDS[newer](FIRST)
    assert send(KINDS[older](FIRST)(7, 3), cls) == cls(7, 3)


def test_a_dataclass_factory_is_called_for_each_instance(send):
    @dataclasses.dataclass
    class Newer:
        id: int
        attempts: int
        tags: list = dataclasses.field(default_factory=list)

    first, second = (send(as_dataclass(FIRST)(7), Newer) for _ in range(2))
    assert first.tags == [] and first.tags is not second.tags


def test_an_attrs_default_is_made_as_init_would_make_it(send):
    @attrs.frozen
    class Newer:
        id: int
        attempts: int
        tags: tuple = attrs.field(factory=list, converter=tuple)
        _name: str = attrs.Factory(lambda self: f"job {self.id}", takes_self=True)
        limit: int = attrs.field(default="3", converter=[str.strip, int])

    assert send(as_attrs(FIRST)(7, 3), Newer) == Newer(7, 3)


def test_a_class_with_its_own_setstate_gets_the_fields_to_migrate(send):
    @dataclasses.dataclass(slots=True)
    class Newer:
        id: int
        tries: int

        def __getstate__(self):
            return {"id": self.id, "attempts": self.tries}

        def __setstate__(self, fields):
            self.id, self.tries = fields["id"], fields["attempts"]

    assert send(KINDS["frozen dataclass with slots"](FIRST)(7, 3), Newer) == Newer(7, 3)


def test_a_class_that_gains_a_setstate_for_a_list_does_not_take_the_names_for_values(send):
    @dataclasses.dataclass
    class Newer:
        id: int
        attempts: int

        def __getstate__(self):
            return [self.id, self.attempts]

        def __setstate__(self, values):
            self.id, self.attempts = values

    with pytest.raises(pickle.UnpicklingError, match="must work on a dict"):
        send(as_dataclass(FIRST)(7, 3), Newer)


def test_a_class_that_pickles_itself_is_left_to_it(send):
    @dataclasses.dataclass
    class Job:
        id: int

        def __getstate__(self):
            return str(self.id)

        def __setstate__(self, text):
            self.id = int(text)

    assert send(Job(7), Job) == Job(7)


def test_attributes_that_are_no_fields_travel_and_unset_fields_stay_unset(send):
    @dataclasses.dataclass
    class Job(list):
        id: int
        result: str = dataclasses.field(init=False)

    job = Job(7)
    job.note = "extra"
    job.append(job)
    result = send(job, Job)
    assert vars(result) == {"id": 7, "note": "extra"} and result[0] is result


def test_caches_of_an_attrs_class_are_made_anew(send):
    @attrs.frozen(cache_hash=True)
    class Job:
        name: str

        @functools.cached_property
        def handler(self):
            return lambda: self.name

    hash(job := Job("a"))
    result = send(job, Job)
    assert (hash(result), result.handler()) == (hash(job), "a")


def test_combined_flags_go_by_name(send):
    older, newer = enum.IntFlag("Job", "READ WRITE"), enum.IntFlag("Job", "LIST READ WRITE")
    assert send(older.READ | older.WRITE | 64, newer) == newer.READ | newer.WRITE | 64
