"""Reductions of Python numbers, as pure encoding around `rows`."""

import enum
import functools
import math
import numbers
import operator
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, Final

from .._engine.call import Call
from . import rows
from .arguments import check_size
from .seat import Seat


class Reduce(enum.Enum):
    """How `all_reduce` combines the members' values, element by element."""

    MAX = "MAX"
    MIN = "MIN"
    SUM = "SUM"


def _first_nan_or(choose: Callable[[Sequence[float]], float]) -> Callable[[Sequence[float]], float]:
    return lambda column: next(filter(math.isnan, column), None) or choose(column)


_FOLDS: Final[dict[str, dict[str, Callable[[Sequence[Any]], Any]]]] = {
    "int64": {"MAX": max, "MIN": min, "SUM": sum},
    "float64": {
        "MAX": _first_nan_or(max),
        "MIN": _first_nan_or(min),
        # Not sum(), whose rounding differs between Python versions.
        "SUM": functools.partial(functools.reduce, operator.add),
    },
}
_ONE_INT: Final = struct.Struct("<q")
_CODES: Final = {"int64": "q", "float64": "d"}
#: Bytes for each int of a result that is passed down a tree: a sum can outgrow 64 bits.
_WIDE: Final = 16


@functools.lru_cache(maxsize=256)
def _layout(dtype: str, count: int) -> struct.Struct:
    return struct.Struct(f"<{count}{_CODES[dtype]}")


def _plain_number(value: Any) -> int | float:
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, float):
        return float(value)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.bool_ | numpy.float16 | numpy.float32):
        return int(value) if isinstance(value, numpy.bool_) else float(value)
    raise TypeError(
        f"cannot reduce a {type(value).__name__}: pass an int, a float, a list of them, "
        "or a numpy array"
    )


def encode(values: Sequence[Any]) -> tuple[str, bytes]:
    """The element type and bytes of some numbers. One float makes them all floats."""
    kinds = set(map(type, values))
    if not kinds <= {int, float}:
        values = [_plain_number(value) for value in values]
        kinds = set(map(type, values))
    if int in kinds:
        for value in values:
            if type(value) is int and not -(2**63) <= value < 2**63:
                shown = value if value.bit_length() <= 256 else f"of {value.bit_length()} bits"
                raise ValueError(f"the int {shown} does not fit 64 bits")
    dtype = "float64" if float in kinds else "int64"
    return dtype, _layout(dtype, len(values)).pack(*values)


async def reduce_numbers(
    seat: Seat, kind: str, values: Any, op: str, label: int | str | None
) -> Any:
    """Reduce a number to a number, or a list to a list."""
    shape: tuple[int, ...] = ()
    if type(values) is int and values.bit_length() < 64:
        dtype, row = "int64", _ONE_INT.pack(values)
    elif isinstance(values, list | tuple | range):
        shape = (len(values),)
        dtype, row = encode(values)
    else:
        dtype, row = encode((values,))
    check_size(len(row), seat.max_payload)
    call = seat.call(kind, label, None, op, dtype, shape)
    if rows.suits_tree(seat, row):
        result = await _over_tree(seat, call, row, dtype, op)
        return result if shape else result[0]
    joined = await rows.in_one_hop(seat, call, row)
    if shape:
        return _fold_columns(joined, dtype, op, *shape)
    return _FOLDS[dtype][op](_layout(dtype, seat.size).unpack(joined))


def _fold_columns(joined: bytes, dtype: str, op: str, count: int) -> list[Any]:
    fold, flat = _FOLDS[dtype][op], _layout(dtype, len(joined) // 8).unpack(joined)
    return [fold(flat[column::count]) for column in range(count)]


async def _over_tree(seat: Seat, call: Call, row: bytes, dtype: str, op: str) -> list[Any]:
    count = len(row) // 8

    def conclude(joined: bytes) -> bytes:
        return _pack_result(dtype, _fold_columns(joined, dtype, op, count))

    length = count * _WIDE if dtype == "int64" else len(row)
    return _unpack_result(dtype, await rows.over_tree(seat, call, row, conclude, length))


def _pack_result(dtype: str, result: list[Any]) -> bytes:
    if dtype == "int64":
        return b"".join(value.to_bytes(_WIDE, "little", signed=True) for value in result)
    return _layout(dtype, len(result)).pack(*result)


def _unpack_result(dtype: str, packed: bytes) -> list[Any]:
    if dtype == "int64":
        starts = range(0, len(packed), _WIDE)
        return [int.from_bytes(packed[at : at + _WIDE], "little", signed=True) for at in starts]
    return list(_layout(dtype, len(packed) // 8).unpack(packed))


async def gather_ints(seat: Seat, values: Any, label: int | str | None) -> list[list[int]]:
    if isinstance(values, str | bytes | dict | set) or not hasattr(values, "__iter__"):
        raise TypeError(f"values must be a list of ints, not {type(values).__name__}")
    values = list(values)
    for value in values:
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"values must be ints, and {value!r} is not one")
    dtype, row = encode(values)
    count = len(values)
    check_size(len(row), seat.max_payload)
    call = seat.call("all_gather_i64", label, None, None, dtype, (count,))
    # Every row comes down the tree as well, so here it is all of them that must be small.
    if rows.suits_tree(seat, row) and len(row) * seat.size <= rows.MAX_TREE_ROW:
        joined = await rows.over_tree(seat, call, row, bytes, len(row) * seat.size)
    else:
        joined = await rows.in_one_hop(seat, call, row)
    flat = _layout(dtype, count * seat.size).unpack(joined)
    return [list(flat[member * count : (member + 1) * count]) for member in range(seat.size)]
