"""Collectives on Python's own numbers, alone or in flat lists. They need no numpy.

A member's values travel as one row: 64-bit ints, or doubles if any of its values is a float. A row
of doubles has one more byte at its end, so that a row's length tells its type. Members need not
agree on the type, since a value such as `sum(losses)` is an int wherever the list is empty. Where
a row of ints meets a row of floats, the ints become floats, as they would within one list.
"""

import array
import functools
import itertools
import math
import numbers
import struct
import sys
from collections import deque
from collections.abc import Iterator, Mapping, MappingView, Sequence, Sized
from typing import Any, Final

from ..engine.call import Call
from . import rows
from .arguments import as_list, check_size, is_array, is_ordered, length_of
from .reduce import OPERATORS
from .seat import Seat

_LISTS: Final = (list, tuple, range)
_ONLY_INTS: Final = frozenset({int})
_ONLY_FLOATS: Final = frozenset({float})

# In a tree all rows must have one length, so a row of ints gets a last byte too. The result that
# comes down the tree begins with one of these.
_FLOATS, _INTS, _INEXACT = b"\0", b"\1", b"\2"
#: Bytes for each int of that result, since a sum can outgrow 64 bits.
_WIDE: Final = 16


class _Inexact(Exception):
    """An int had to become a float, and no float has its value."""

    def __init__(self, value: int) -> None:
        self.value = value

    def explained(self) -> ValueError:
        return ValueError(
            f"the int {self.value} is combined with floats, and no float can hold it exactly; "
            "reduce the ints in a call of their own, or round it with float()"
        )


@functools.lru_cache(maxsize=256)
def _layout(length: int) -> struct.Struct:
    """How a row of so many bytes is packed."""
    return struct.Struct(f"<{length // 8}{'dx' if length % 8 else 'q'}")


def _as_float(value: float) -> float:
    if isinstance(value, int) and float(value) != value:
        raise _Inexact(value)
    return float(value)


def _plain_number(value: Any) -> int | float:
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= (number := int(value)) < 2**63:
            shown = number if number.bit_length() <= 256 else f"of {number.bit_length()} bits"
            raise ValueError(f"the int {shown} does not fit 64 bits")
        return number
    if isinstance(value, float):
        return float(value)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.generic):
        if value.dtype.name == "bool":
            return int(value)
        if value.dtype.name in ("float16", "bfloat16", "float32"):
            return float(value)
    raise TypeError(f"cannot reduce a {type(value).__name__}{_advice(value)}")


def _advice(value: object) -> str:
    if is_array(value):
        return " inside a list: stack them into one array"
    if isinstance(value, _LISTS):
        return " inside a list: flatten it, or make a numpy array of it"
    if isinstance(value, Mapping):
        return ": pass a list of its values, in the same order on every member"
    if isinstance(value, Iterator | MappingView | deque | array.array):
        return ": pass list(...) of it"
    return ": the values must be an int, a float, a flat list of those, or an array"


def _encode(values: Sequence[Any]) -> bytes:
    """The row for some numbers. One float makes them all floats."""
    kinds, length = {*map(type, values)}, 8 * len(values)
    if kinds <= _ONLY_INTS:
        try:
            return _layout(length).pack(*values)
        except struct.error:
            pass  # The slow way names the int that is too large.
    elif kinds == _ONLY_FLOATS:
        return _layout(length + 1).pack(*values)
    values = [_plain_number(value) for value in values]
    if {*map(type, values)} == _ONLY_INTS:
        return _layout(length).pack(*values)
    try:
        return _layout(length + 1).pack(*map(_as_float, values))
    except _Inexact as inexact:
        raise inexact.explained() from None


def _describe(
    seat: Seat, call: Call, row: bytes, root: int | None, op: str, shape: tuple[int, ...]
) -> None:
    if len(row) > seat.max_payload:
        check_size(len(row), seat.max_payload)
    if not len(row) % 8:
        return call.describe(root, op, "int64", shape)
    if OPERATORS[op].floats is None:
        raise OPERATORS[op].refusal(op, "floats")
    return call.describe(root, op, "float64", shape)


def _prepare(
    seat: Seat, call: Call, values: Any, root: int | None, op: str
) -> tuple[bytes, tuple[int, ...]]:
    """Describe the call, and return the row and the shape of a number or a list."""
    shape: tuple[int, ...] = ()
    if isinstance(values, _LISTS):
        # Before anything loops over it, since a range can be longer than memory.
        check_size(8 * length_of(values), seat.max_payload)
        row, shape = _encode(values), (len(values),)
    else:
        row = _encode((values,))
    _describe(seat, call, row, root, op, shape)
    return row, shape


def _fold(table: Sequence[bytes], op: str, mixed: bool) -> list[Any]:
    """Combine rows column by column. Only if `mixed` may their types differ."""
    length = len(table[0])
    if mixed and any(len(row) != length for row in table):
        length |= 1
        decoded: Any = ([*map(_as_float, _layout(len(row)).unpack(row))] for row in table)
    else:
        decoded = map(_layout(length).unpack, table)
    fold: Any = OPERATORS[op].floats if length % 8 else OPERATORS[op].ints
    return [*map(fold, zip(*decoded))]  # noqa: B905


def _finish(totals: list[Any], op: str, members: int, shape: tuple[int, ...]) -> Any:
    if (finish := OPERATORS[op].finish) is not None:
        totals = [finish(total, members) for total in totals]
    return totals if shape else totals[0]


def _combine(call: Call, table: Sequence[bytes], op: str, shape: tuple[int, ...]) -> Any:
    try:
        return _finish(_fold(table, op, call.mixed_numbers), op, len(table), shape)
    except _Inexact as inexact:
        raise inexact.explained() from None


async def all_reduce(seat: Seat, call: Call, values: Any, op: str) -> Any:
    row, shape = _prepare(seat, call, values, None, op)
    if rows.suits_tree(seat, len(row) | 1):
        return _finish(await _fold_over_tree(seat, call, row, op), op, seat.size, shape)
    return _combine(call, await rows.in_one_hop(seat, call, row), op, shape)


async def reduce_spans(
    seat: Seat, call: Call, values: Any, op: str, root: int | None, spans: rows.Spans
) -> Any:
    """`reduce` and `scan`."""
    row, shape = _prepare(seat, call, values, root, op)
    span = spans[seat.index]
    if op == "PRODUCT":
        # It may overflow. Every member works out every result, so that all raise or none does.
        table = await rows.in_one_hop(seat, call, row)
        return {n: _combine(call, table[:n], op, shape) for n in {*spans} - {0}}.get(span)
    table = await rows.gather_spans(seat, call, row, spans)
    return _combine(call, table, op, shape) if span else None


async def reduce_scatter(seat: Seat, call: Call, values: Any, op: str) -> Any:
    items = as_list(values, "values", seat.size)
    shapes = {(length_of(item),) if isinstance(item, _LISTS) else () for item in items}
    if len(shapes) > 1:
        raise ValueError("values must be a number for each member, or lists of one length")
    shape: tuple[int, ...] = shapes.pop()
    width = math.prod(shape)
    check_size(8 * width * seat.size, seat.max_payload)
    whole = _encode([*itertools.chain(*items)] if shape else items)
    _describe(seat, call, whole, None, op, (seat.size, *shape))
    if op == "PRODUCT":
        # As in `reduce_spans`, every member works out every result.
        totals = _combine(call, await rows.in_one_hop(seat, call, whole), op, (len(whole) // 8,))
        return totals[seat.index * width :][:width] if shape else totals[seat.index]
    end = 8 * width * seat.size
    each = [row + whole[end:] for row in rows.split(whole[:end], seat.size)]
    return _combine(call, await rows.trade(seat, call, each), op, shape)


async def _fold_over_tree(seat: Seat, call: Call, row: bytes, op: str) -> list[Any]:
    count = len(row) // 8
    length = 1 + count * _WIDE

    def conclude(joined: bytes) -> bytes:
        table = [row.removesuffix(_INTS) for row in rows.split(joined, seat.size)]
        try:
            totals = _fold(table, op, mixed=True)
        except _Inexact as inexact:
            return (_INEXACT + _widen(inexact.value)).ljust(length, b"\0")
        if totals and isinstance(totals[0], float):
            return (_FLOATS + _encode(totals)).ljust(length, b"\0")
        return _INTS + b"".join(map(_widen, totals))

    result = await rows.over_tree(seat, call, row.ljust(len(row) | 1, _INTS), conclude, length)
    if result.startswith(_FLOATS):
        return [*_layout(len(row) | 1).unpack_from(result, 1)] if count else []
    starts = range(1, length, _WIDE)
    totals = [int.from_bytes(result[at : at + _WIDE], "little", signed=True) for at in starts]
    if totals and result.startswith(_INEXACT):
        raise _Inexact(totals[0]).explained()
    return totals


def _widen(value: int) -> bytes:
    return value.to_bytes(_WIDE, "little", signed=True)


def _as_ints(values: Any, max_payload: int) -> Sequence[Any]:
    if type(values) is list and {*map(type, values)} <= _ONLY_INTS:
        return values
    if not is_ordered(values):
        raise TypeError(f"values must be a list of ints, not {type(values).__name__}")
    if is_array(values) and hasattr(values, "tolist"):
        check_size(8 * math.prod(values.shape), max_payload)
        values = values.tolist()
    elif isinstance(values, Sized):
        check_size(8 * length_of(values), max_payload)
    ints = list(itertools.islice(values, max_payload // 8 + 1))
    for value in ints:
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"values must be ints, and {value!r} is not one")
    return ints


async def all_gather_ints(seat: Seat, call: Call, values: Any) -> list[list[int]]:
    row = _encode(_as_ints(values, seat.max_payload))
    check_size(len(row), seat.max_payload)
    call.describe(None, None, "int64", (len(row) // 8,))
    # Every row comes down the tree as well, so here it is all of them that must be small.
    if rows.suits_tree(seat, len(row)) and len(row) * seat.size <= rows.MAX_TREE_ROW:
        joined = await rows.over_tree(seat, call, row, bytes, len(row) * seat.size)
        table = rows.split(joined, seat.size)
    else:
        table = await rows.in_one_hop(seat, call, row)
    return [*map(list, map(_layout(len(row)).unpack, table))]
