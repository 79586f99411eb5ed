"""Values whose bytes each release has stored in `samples`, and every later one must decode.

The bytes name this module and its classes, so those stay as they are, and values are only added.
To store a release's bytes: `python -m tests.codecs.stored > tests/codecs/samples/VERSION.json`.
"""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import importlib
import json
import pathlib
import sys
import uuid
from typing import NamedTuple

import attrs
import numpy as np

from trio_collective import Pickle


class Color(enum.Enum):
    RED = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass
class Request:
    name: str
    tokens: list


@dataclasses.dataclass(frozen=True, slots=True)
class Job:
    id: int
    attempts: int


@dataclasses.dataclass(slots=True)
class Counts:
    done: int


@attrs.frozen
class Lease:
    holder: str
    seconds: float


class Point(NamedTuple):
    x: int
    y: int


class JobError(Exception):
    def __init__(self, job, *, reason):
        super().__init__(f"job {job}: {reason}")


def torch():
    return importlib.import_module("torch")


MOMENT = datetime.datetime(2020, 2, 29, 1, 2, 3, 4, datetime.UTC)
VALUES = {
    "scalars": lambda: [None, True, -(2**70), 0.1, 1j, "é", b"\xff", bytearray(1), ...],
    "containers": lambda: {(1, 2): [{3}, frozenset([4])], "r": range(5), "s": slice(1, None)},
    "times": lambda: [MOMENT, MOMENT.date(), MOMENT.time(), datetime.timedelta(1, 2)],
    "collections": lambda: [collections.OrderedDict(a=1), collections.deque([1], 2)],
    "counter": lambda: collections.Counter("aab"),
    "uuid": lambda: uuid.UUID(int=7),
    "array.array": lambda: array.array("h", [-1, 2]),
    "decimal": lambda: decimal.Decimal("9.50"),
    "path": lambda: pathlib.PurePosixPath("a/b"),
    "enums": lambda: [Color.RED, Access.READ, Access.READ | Access.WRITE],
    "dataclasses": lambda: [Request("a", [1, 2]), Job(7, 3), Counts(4)],
    "attrs": lambda: Lease("rank 0", 1.5),
    "named tuple": lambda: Point(1, 2),
    "exception": lambda: JobError(7, reason="too big"),
    "arrays": lambda: [np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(["ab"]), np.float32(2)],
    "structure": lambda: np.array([(1, [0.5, 2])], [("a", "u1"), ("b", "<f8", (2,))]),
    "x86 longdouble": lambda: np.longdouble([1.5, 3]),
    "torch": lambda: [torch().arange(4, dtype=torch().bfloat16), torch().int8],
}


def codec():
    entries = [sys.modules[__name__], decimal, pathlib, uuid, collections, array]
    return Pickle(allow=entries)


def encode_all():
    """Each value that this release admits, in hexadecimal."""
    samples = {}
    for name, make in VALUES.items():
        try:
            samples[name] = codec().encode(make()).hex()
        except TypeError as error:
            print(f"left out {name}: {error}", file=sys.stderr)
    return samples


if __name__ == "__main__":
    # Through an import, so that the classes are not stored as those of `__main__`.
    print(json.dumps(importlib.import_module("tests.codecs.stored").encode_all(), indent=1))
