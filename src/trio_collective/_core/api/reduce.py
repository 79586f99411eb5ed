"""The operators, and reductions of Python numbers as pure encoding around `rows`."""

import array
import enum
import functools
import math
import numbers
import operator
import struct
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from typing import Any, Final

import attrs

from ..engine.call import Call
from . import patterns, rows
from .arguments import Label, as_list, check_size, is_array, is_ordered
from .patterns import Spans
from .seat import Seat


class Reduce(enum.Enum):
    """How a reduction combines the members' values, element by element.

    `AND`, `OR` and `XOR` are bitwise, and refuse floats. `MEAN` refuses arrays of ints and
    bools. On an array of bools, `SUM` is `OR` and `PRODUCT` is `AND`, as in numpy.
    """

    MAX = "MAX"
    MIN = "MIN"
    SUM = "SUM"
    PRODUCT = "PRODUCT"
    MEAN = "MEAN"
    AND = "AND"
    OR = "OR"
    XOR = "XOR"


Fold = Callable[[Sequence[Any]], Any]


@attrs.frozen
class Operator:
    """What one member of `Reduce` does, to every kind of value."""

    #: Combine one column of Python ints, or of floats if it takes them.
    ints: Fold
    floats: Fold | None
    #: numpy's name for it, and the kinds of dtype that it takes.
    ufunc: str
    array_kinds: str = "biufc"
    #: Turns a column's total and length into the result, on the member that gets it.
    finish: Callable[[Any, int], Any] | None = None

    def refusal(self, op: str, what: str) -> TypeError:
        if self.floats is None:
            return TypeError(f"Reduce.{op} is bitwise, and cannot combine {what}")
        return TypeError(f"Reduce.{op} cannot combine {what}; convert it to floats")


def _in_order(combine: Callable[[Any, Any], Any]) -> Fold:
    # For floats, not sum(), whose rounding differs between Python versions.
    return functools.partial(functools.reduce, combine)


def _first_nan_or(choose: Fold) -> Fold:
    return lambda column: next(filter(math.isnan, column), None) or choose(column)


def _capped_product(column: Sequence[int]) -> int:
    return max(-(2**64), min(math.prod(column), 2**64))


def _check_product(product: float, _: int) -> float:
    if type(product) is int and not -(2**63) <= product < 2**63:
        raise OverflowError("the product of the members' ints does not fit 64 bits; pass floats")
    return product


OPERATORS: Final = {
    "MAX": Operator(max, _first_nan_or(max), "maximum"),
    "MIN": Operator(min, _first_nan_or(min), "minimum"),
    "SUM": Operator(sum, _in_order(operator.add), "add"),
    "PRODUCT": Operator(
        _capped_product, _in_order(operator.mul), "multiply", finish=_check_product
    ),
    "MEAN": Operator(sum, _in_order(operator.add), "add", "fc", finish=operator.truediv),
    "AND": Operator(_in_order(operator.and_), None, "bitwise_and", "biu"),
    "OR": Operator(_in_order(operator.or_), None, "bitwise_or", "biu"),
    "XOR": Operator(_in_order(operator.xor), None, "bitwise_xor", "biu"),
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
    if numpy is not None and isinstance(value, numpy.generic):
        if value.dtype.name == "bool":
            return int(value)
        if value.dtype.name in ("float16", "bfloat16", "float32"):
            return float(value)
    raise TypeError(f"cannot reduce a {type(value).__name__}{_advice(value)}")


def _advice(value: object) -> str:
    if is_array(value):
        return " inside a list: stack them into one array"
    if isinstance(value, list | tuple | range):
        return " inside a list: flatten it, or make a numpy array of it"
    if isinstance(value, Mapping):
        return ": pass a list of its values, in the same order on every member"
    if isinstance(value, Iterator | MappingView | deque | array.array):
        return ": pass list(...) of it"
    return ": the values must be an int, a float, a flat list of those, or an array"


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


def _encode_row(values: Any, op: str) -> tuple[str, tuple[int, ...], bytes]:
    """The element type, shape and bytes of a number or a list."""
    is_list = isinstance(values, list | tuple | range)
    dtype, row = encode(values if is_list else (values,))
    if dtype == "float64" and OPERATORS[op].floats is None:
        raise OPERATORS[op].refusal(op, "floats")
    return dtype, (len(values),) if is_list else (), row


async def reduce_int(seat: Seat, kind: str, value: int, op: str, label: Label) -> Any:
    """`reduce_numbers` for the commonest case, one int, which must have under 64 bits."""
    row, how = _ONE_INT.pack(value), OPERATORS[op]
    if seat.max_payload < 8:
        check_size(8, seat.max_payload)
    call, unpack = seat.call(kind, label, None, op, "int64", ()), _layout("int64", seat.size).unpack
    if rows.suits_tree(seat, row):
        wide = await rows.over_tree(
            seat, call, row, functools.partial(_widen_total, how, unpack), _WIDE
        )
        total = int.from_bytes(wide, "little", signed=True)
    else:
        with call:
            parts = await call.exchange(((row, seat.others),), seat.others)
            for part in parts.values():
                if len(part) != 8:
                    seat.check_lengths(call, parts, seat.others, 8)
                row += part  # Ints may be combined in any order.
        total = how.ints(unpack(row))
    return total if how.finish is None else how.finish(total, seat.size)


def _widen_total(how: Operator, unpack: Callable[[bytes], Sequence[int]], joined: bytes) -> bytes:
    return int.to_bytes(how.ints(unpack(joined)), _WIDE, "little", signed=True)


async def reduce_numbers(seat: Seat, kind: str, values: Any, op: str, label: Label) -> Any:
    """Reduce a number to a number, or a list to a list, on every member."""
    dtype, shape, row = _encode_row(values, op)
    check_size(len(row), seat.max_payload)
    call = seat.call(kind, label, None, op, dtype, shape)
    if rows.suits_tree(seat, row):
        return _finish(await _over_tree(seat, call, row, dtype, op), op, seat.size, shape)
    return _combine(await rows.in_one_hop(seat, call, row), dtype, op, seat.size, shape)


async def reduce_spans(
    seat: Seat, kind: str, values: Any, op: str, root: int | None, spans: Spans, label: Label
) -> Any:
    """`reduce` and `scan`."""
    dtype, shape, row = _encode_row(values, op)
    check_size(len(row), seat.max_payload)
    call, span = seat.call(kind, label, root, op, dtype, shape), spans[seat.index]
    if _may_overflow(dtype, op):
        joined = await rows.in_one_hop(seat, call, row)
        results = {n: _combine(joined[: n * len(row)], dtype, op, n, shape) for n in {*spans} - {0}}
        return results.get(span)
    joined = await patterns.gather_spans(seat, call, row, spans)
    return _combine(joined, dtype, op, span, shape) if span else None


async def reduce_scatter(seat: Seat, values: Any, op: str, label: Label) -> Any:
    items = as_list(values, "values", seat.size)
    shapes = {(len(item),) if isinstance(item, list | tuple | range) else () for item in items}
    if len(shapes) > 1:
        raise ValueError("values must be a number for each member, or lists of one length")
    shape: tuple[int, ...] = shapes.pop()
    dtype, (count, *_), table = _encode_row([n for i in items for n in i] if shape else items, op)
    check_size(len(table), seat.max_payload)
    call = seat.call("reduce_scatter", label, None, op, dtype, (seat.size, *shape))
    if _may_overflow(dtype, op):
        totals = _combine(await rows.in_one_hop(seat, call, table), dtype, op, seat.size, (count,))
        width = count // seat.size
        return totals[seat.index * width :][:width] if shape else totals[seat.index]
    length = len(table) // seat.size
    each = [table[member * length : (member + 1) * length] for member in range(seat.size)]
    return _combine(await patterns.trade_rows(seat, call, each), dtype, op, seat.size, shape)


def _may_overflow(dtype: str, op: str) -> bool:
    """If so, every member works out every result, so that all raise or none does."""
    return dtype == "int64" and op == "PRODUCT"


def _combine(joined: bytes, dtype: str, op: str, members: int, shape: tuple[int, ...]) -> Any:
    return _finish(_fold_columns(joined, dtype, op, math.prod(shape)), op, members, shape)


def _fold_columns(joined: bytes, dtype: str, op: str, count: int) -> list[Any]:
    fold = OPERATORS[op].ints if dtype == "int64" else OPERATORS[op].floats
    assert fold is not None
    flat = _layout(dtype, len(joined) // 8).unpack(joined)
    return [fold(flat[column::count]) for column in range(count)]


def _finish(totals: list[Any], op: str, members: int, shape: tuple[int, ...]) -> Any:
    if (finish := OPERATORS[op].finish) is not None:
        totals = [finish(total, members) for total in totals]
    return totals if shape else totals[0]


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


async def gather_ints(seat: Seat, values: Any, label: Label) -> list[list[int]]:
    if not is_ordered(values):
        raise TypeError(f"values must be a list of ints, not {type(values).__name__}")
    values = values.tolist() if is_array(values) and hasattr(values, "tolist") else list(values)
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
