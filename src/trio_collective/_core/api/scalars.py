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
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence, Sized
from typing import Any, Final

from ..engine.call import Call
from . import rows
from .arguments import as_list, check_size, is_array, is_ordered, length_of
from .reduce import OPERATORS
from .seat import Seat
from .tree import MAX_TREE_ROW

Shape = tuple[int, ...]

_LISTS: Final = (list, tuple, range)

# In a tree all rows must have one length, so a row of ints gets a last byte too. The result that
# comes down the tree begins with one of these.
_FLOATS, _INTS, _INEXACT = b"\0", b"\1", b"\2"
#: Bytes for each int of that result, since a sum can outgrow 64 bits.
_WIDE: Final = 16


class _Reduction:
    """How one operator combines `members` rows, each of `count` ints or floats.

    A small call's time is nearly all the interpreter's, so whatever can be worked out beforehand
    is kept here.
    """

    def __init__(self, op: str, is_float: bool, count: int, members: int) -> None:
        operator = OPERATORS[op]
        fold = operator.floats if is_float else operator.ints
        if fold is None:
            raise operator.refusal(op, "floats")
        self._count, self._members = count, members
        self.dtype = "float64" if is_float else "int64"
        self.pack = _layout(is_float, count).pack
        self._unpack = _layout(is_float, count, members).unpack
        self._fold, self._finish = fold, operator.finish

    def fold(self, table: Sequence[bytes]) -> list[Any]:
        """The total of each column."""
        flat, count, totals = self._unpack(b"".join(table)), self._count, []
        for column in range(count):
            totals.append(self._fold(flat[column::count]))
        return totals

    def finish(self, totals: list[Any], shape: Shape) -> Any:
        """The result that the caller gets for these totals."""
        if self._finish is not None:
            totals = list(map(self._finish, totals, itertools.repeat(self._members)))
        return totals if shape else totals[0]


_reduction: Final = functools.lru_cache(maxsize=256)(_Reduction)


@functools.lru_cache(maxsize=256)
def _layout(is_float: bool, count: int, members: int = 1) -> struct.Struct:
    """How so many rows are packed, one after another."""
    return struct.Struct("<" + f"{count}dx" * members if is_float else f"<{count * members}q")


def _decode(row: bytes) -> tuple[Any, ...]:
    return _layout(len(row) % 8 == 1, len(row) // 8).unpack(row)


def _first_inexact(values: Iterable[float]) -> int | None:
    """The first int among `values` that no float can hold."""
    return next((v for v in values if isinstance(v, int) and float(v) != v), None)


def _inexact(value: int) -> ValueError:
    return ValueError(
        f"the int {value} is combined with floats, and no float can hold it exactly; "
        "reduce the ints in a call of their own, or round it with float()"
    )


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


def _plain_numbers(values: Sequence[Any]) -> tuple[Sequence[Any], bool]:
    """Check some numbers, and return them ready to be packed, and whether they go as floats."""
    kind = type(values[0]) if values else int
    if kind is int or kind is float:
        for value in values:
            if type(value) is not kind or (kind is int and value.bit_length() > 63):
                break
        else:
            return values, kind is float
    values = list(map(_plain_number, values))
    is_float = float in map(type, values)
    if is_float and (inexact := _first_inexact(values)) is not None:
        raise _inexact(inexact)
    return values, is_float


def _prepare(
    seat: Seat, call: Call, values: Any, root: int | None, op: str, as_shape: Shape = ()
) -> tuple[_Reduction, bytes, Shape]:
    """Describe the call. Return its reduction, and the row and shape of a number or a list."""
    if not isinstance(values, _LISTS):
        values, shape = (values,), as_shape
    else:
        if type(values) is range:
            check_size(8 * length_of(values), seat.max_payload)  # It may be longer than memory.
        shape = as_shape or (len(values),)
    values, is_float = _plain_numbers(values)
    reduction = _reduction(op, is_float, len(values), seat.size)
    if len(row := reduction.pack(*values)) > seat.max_payload:
        check_size(len(row), seat.max_payload)
    call.describe(root, op, reduction.dtype, shape)
    return reduction, row, shape


def _in_one_type(table: Sequence[bytes], op: str) -> tuple[_Reduction, Sequence[bytes]]:
    """The reduction for any rows, and those rows, with ints made floats if there are both."""
    count, lengths = len(table[0]) // 8, set(map(len, table))
    reduction = _reduction(op, lengths != {8 * count}, count, len(table))
    if len(lengths) > 1:
        decoded = list(map(_decode, table))
        if (inexact := _first_inexact(itertools.chain(*decoded))) is not None:
            raise _inexact(inexact)
        table = list(itertools.starmap(reduction.pack, decoded))
    return reduction, table


def _combine(table: Sequence[bytes], op: str, shape: Shape) -> Any:
    reduction, table = _in_one_type(table, op)
    return reduction.finish(reduction.fold(table), shape)


async def all_reduce(seat: Seat, call: Call, values: Any, op: str) -> Any:
    reduction, row, shape = _prepare(seat, call, values, None, op)
    if len(row) | 1 <= seat.longest_tree_row:
        return reduction.finish(await _fold_over_tree(seat, call, row, op), shape)
    parts = await call.exchange(((row, seat.others),), seat.others)
    table = rows.in_order(seat, call, parts, row, seat.ranks)
    if call.mixed_numbers:
        return _combine(table, op, shape)
    return reduction.finish(reduction.fold(table), shape)


async def reduce_spans(
    seat: Seat, call: Call, values: Any, op: str, root: int | None, spans: rows.Spans
) -> Any:
    """`reduce` and `scan`."""
    _, row, shape = _prepare(seat, call, values, root, op)
    span = spans[seat.index]
    if op == "PRODUCT":
        # It may overflow. Every member works out every result, so that all raise or none does.
        table = await rows.in_one_hop(seat, call, row)
        return {n: _combine(table[:n], op, shape) for n in {*spans} - {0}}.get(span)
    table = await rows.gather_spans(seat, call, row, spans)
    return _combine(table, op, shape) if span else None


async def reduce_scatter(seat: Seat, call: Call, values: Any, op: str) -> Any:
    items = as_list(values, "values", seat.size)
    shapes = {(length_of(item),) if isinstance(item, _LISTS) else () for item in items}
    if len(shapes) > 1:
        raise ValueError("values must be a number for each member, or lists of one length")
    shape: Shape = shapes.pop()
    width = math.prod(shape)
    check_size(end := 8 * width * seat.size, seat.max_payload)
    flat = list(itertools.chain(*items)) if shape else items
    _, whole, whole_shape = _prepare(seat, call, flat, None, op, (seat.size, *shape))
    if op == "PRODUCT":
        # As in `reduce_spans`, every member works out every result.
        totals = _combine(await rows.in_one_hop(seat, call, whole), op, whole_shape)
        return totals[seat.index * width :][:width] if shape else totals[seat.index]
    each = [row + whole[end:] for row in rows.split(whole[:end], seat.size)]
    return _combine(await rows.trade(seat, call, each), op, shape)


async def _fold_over_tree(seat: Seat, call: Call, row: bytes, op: str) -> list[Any]:
    count = len(row) // 8
    length = 1 + count * _WIDE

    def conclude(joined: bytes) -> bytes:
        table: Sequence[bytes] = [row.removesuffix(_INTS) for row in rows.split(joined, seat.size)]
        try:
            reduction, table = _in_one_type(table, op)
        except ValueError:
            inexact = _first_inexact(itertools.chain(*map(_decode, table))) or 0
            return (_INEXACT + _widen(inexact)).ljust(length, b"\0")
        totals = reduction.fold(table)
        if reduction.dtype == "int64":
            return _INTS + b"".join(map(_widen, totals))
        return (_FLOATS + reduction.pack(*totals)).ljust(length, b"\0")

    result = await rows.over_tree(seat, call, row.ljust(len(row) | 1, _INTS), conclude, length)
    if count and result[:1] == _FLOATS:
        return list(_layout(True, count).unpack_from(result, 1))
    starts = range(1, length, _WIDE)
    totals = [int.from_bytes(result[at : at + _WIDE], "little", signed=True) for at in starts]
    if count and result[:1] != _INTS:
        raise _inexact(totals[0])
    return totals


def _widen(value: int) -> bytes:
    return value.to_bytes(_WIDE, "little", signed=True)


def _as_list_of_ints(values: Any, max_payload: int) -> list[Any]:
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
    if type(values) is not list or not set(map(type, values)) <= {int}:
        values = _as_list_of_ints(values, seat.max_payload)
    layout = _layout(False, len(values))
    check_size(layout.size, seat.max_payload)
    row = layout.pack(*_plain_numbers(values)[0])
    call.describe(None, None, "int64", (len(values),))
    # Every row comes down the tree as well, so here it is all of them that must be small.
    if len(row) <= seat.longest_tree_row and len(row) * seat.size <= MAX_TREE_ROW:
        joined = await rows.over_tree(seat, call, row, bytes, len(row) * seat.size)
        table = rows.split(joined, seat.size)
    else:
        table = await rows.in_one_hop(seat, call, row)
    return list(map(list, map(layout.unpack, table)))
