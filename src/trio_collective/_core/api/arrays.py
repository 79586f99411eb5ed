"""Reductions of arrays: small ones whole, and large ones in shares.

A small array travels whole, as a row, and each member combines all the rows itself. A large one is
cut into a share for each member, who combines that share alone and passes the totals on, so that
the work and the traffic do not grow with the size of the group.

Every algorithm combines the members' values in member order, so all give the same bits.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from ..._codecs.views import Array, View, result_for, view_of
from ..engine.call import Call, Sends
from . import rows
from .arguments import check_size
from .arithmetic import Arithmetic, arithmetic_for
from .blocks import cut, describe, payload_of, row_shape
from .rows import Spans
from .seat import Seat

#: Arrays with more bytes than this are reduced in shares.
SHARES_ABOVE: Final = 2**16
#: With two members, shares save no traffic. They only bound memory and the time between turns.
PAIR_SHARES_ABOVE: Final = 2**20


async def all_reduce(seat: Seat, call: Call, array: Any, op: str, out: Any) -> Any:
    values = view_of(array, "values")
    arithmetic, in_shares = arithmetic_for(op, values.element), _suits_shares(seat, values)
    describe(call, values, values.shape, None, op)
    result = result_for(values, values.shape, out)
    if in_shares:
        await _in_shares(seat, call, values, result, arithmetic, [seat.size] * seat.size)
    elif len(row := values.tobytes()) <= seat.longest_tree_row:
        conclude = functools.partial(_fold_joined, arithmetic, seat.size)
        total = await rows.over_tree(seat, call, row, conclude, len(row))
        result.write(0, np.frombuffer(total, values.element.dtype))
    else:
        parts = await call.exchange(((row, seat.others),), seat.others)
        _fold_rows(rows.in_order(seat, call, parts, row, seat.ranks), arithmetic, result)
    return result.owner


async def reduce_spans(
    seat: Seat, call: Call, array: Any, op: str, root: int | None, spans: Spans, out: Any
) -> Any:
    """`reduce` and `scan`."""
    values = view_of(array, "values")
    arithmetic, in_shares = arithmetic_for(op, values.element), _suits_shares(seat, values)
    describe(call, values, values.shape, root, op)
    result = result_for(values, values.shape, out) if spans[seat.index] else None
    if in_shares:
        await _in_shares(seat, call, values, result, arithmetic, spans)
    else:
        table = await rows.gather_spans(seat, call, values.tobytes(), spans)
        if result is not None:
            _fold_rows(table, arithmetic, result)
    return None if result is None else result.owner


async def reduce_scatter(seat: Seat, call: Call, array: Any, op: str, out: Any) -> Any:
    values = view_of(array, "values")
    arithmetic, shape = arithmetic_for(op, values.element), row_shape(seat, values, "values")
    describe(call, values, values.shape, None, op)
    rounds, count = cut(seat, values, shape), math.prod(shape)
    result = result_for(values, shape, out)
    values = values.safe_from(result, seat.index)
    for run in rounds:
        starts = (row * count + run.start for row in range(seat.size))
        shares = [range(start, start + len(run)) for start in starts]
        parts, operands = await _trade_shares(seat, call, values, result, shares)
        _fold_into(result, run.start, arithmetic, operands)
        del operands
        parts.clear()
    return result.owner


def _suits_shares(seat: Seat, values: View) -> bool:
    """Call this before allocating the result, since it refuses an array that is too large."""
    nbytes = values.memory.nbytes
    if nbytes > seat.max_payload:
        check_size(nbytes, seat.max_payload)
    return nbytes > (SHARES_ABOVE if seat.size > 2 else PAIR_SHARES_ABOVE)


def _fold_rows(table: list[bytes], arithmetic: Arithmetic, result: View) -> None:
    operands = []
    for row in table:
        operands.append(np.frombuffer(row, arithmetic.dtype))
    total = arithmetic.fold(operands, result.flat)
    if result.flat is None:
        result.write(0, total)


def _fold_joined(arithmetic: Arithmetic, count: int, joined: bytes) -> bytes:
    table = np.frombuffer(joined, arithmetic.dtype)
    return arithmetic.fold(list(table.reshape(count, len(table) // count))).tobytes()


def _fold_into(result: View, start: int, arithmetic: Arithmetic, operands: list[Array]) -> Array:
    window = result.window(start, start + len(operands[0]))
    total = arithmetic.fold(operands, window)
    if window is None:
        result.write(start, total)
    return total


async def _trade_shares(
    seat: Seat, call: Call, values: View, result: View | None, shares: Sequence[range]
) -> tuple[dict[int, bytes], list[Array]]:
    """Send each member its share. Return what came, and this member's operands, which view it."""
    blocks = [values.read(share.start, share.stop) for share in shares]
    own = blocks[seat.index]
    sends = [(payload_of(blocks[index]), (channel,)) for index, channel in seat.channels.items()]
    parts = await call.exchange(sends, seat.others)
    seat.check_lengths(call, parts, seat.others, own.nbytes)
    if seat.index > 1 and result is not None and np.may_share_memory(own, result.memory):
        own = own.copy()  # The first two operands' total would overwrite it.
    return parts, [
        own if rank == seat.rank else np.frombuffer(parts[rank], own.dtype) for rank in seat.ranks
    ]


async def _in_shares(
    seat: Seat, call: Call, values: View, result: View | None, arithmetic: Arithmetic, spans: Spans
) -> None:
    """Reduce a few blocks at a time. Each member combines a share, and sends the totals out."""
    if result is not None:
        values = values.safe_from(result, seat.index)
    dtype, span = values.element.dtype, spans[seat.index]
    wanting = {index: channel for index, channel in seat.channels.items() if spans[index]}
    is_scan = any(0 < other < seat.size for other in spans)

    def hand_out(start: int, operands: list[Array]) -> Sends:
        if is_scan:
            totals = arithmetic.prefixes(operands[: max(spans)])
            if result is not None:
                result.write(start, totals[span - 1])
            return [(payload_of(totals[spans[i] - 1]), (c,)) for i, c in wanting.items()]
        if result is None:
            total = arithmetic.fold(operands)
        else:
            total = _fold_into(result, start, arithmetic, operands)
        return [(payload_of(total), [*wanting.values()])]

    for run in cut(seat, values, values.shape, blocks=seat.size):
        cuts = [run.start + len(run) * member // seat.size for member in range(seat.size + 1)]
        shares = list(itertools.starmap(range, itertools.pairwise(cuts)))
        parts, operands = await _trade_shares(seat, call, values, result, shares)
        sends = hand_out(shares[seat.index].start, operands)
        del operands
        parts.clear()

        parts = await call.exchange(sends, seat.others if span else ())
        if result is not None:
            for index, channel in seat.channels.items():
                seat.check_lengths(call, parts, (channel,), len(shares[index]) * dtype.itemsize)
                result.write(shares[index].start, np.frombuffer(parts[channel.rank], dtype))
            parts.clear()
