"""The calls that move arrays: block by block, straight into the result.

In each round of a call, one block of each row goes to those that need it. No member gets more
than `AHEAD` blocks ahead of another, so what waits in the channels does not grow with the array.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from ..._codecs.views import Array, Shape, View, result_for, view_of
from ..engine.call import Call
from ..engine.channel import Channel
from ..wire.base import Payload
from .arguments import check_size
from .seat import Seat

#: Bytes of one block: small enough to be used while it is still in cache.
BLOCK: Final = 2**20
#: Blocks that a sender may be ahead of a reader. Fewer would leave cores idle. With more than 5
#: and a tiny window, the reader could wait to send an empty message while the sender waits to send
#: a block, and neither would go on.
AHEAD: Final = 4
#: Up to this many bytes, a copy or an allocation costs less than avoiding it.
_SMALL: Final = 2**16


def describe(
    call: Call, values: View, shape: Shape, root: int | None = None, op: str | None = None
) -> None:
    call.describe(root, op, _name_in_tags(values.element.name), shape)


@functools.lru_cache(maxsize=256)
def _name_in_tags(element: str) -> str:
    # Named apart from Python's numbers, because their arithmetic differs: numpy's ints wrap.
    return f"numpy.{element}"


def row_shape(seat: Seat, values: View, what: str) -> Shape:
    """The shape of one member's row, in an array that has one for each."""
    if values.shape[:1] != (seat.size,):
        raise ValueError(f"{what} must have a row for each of {seat.size} members, and is {values}")
    return values.shape[1:]


def cut(seat: Seat, values: View, shape: Shape, blocks: int = 1) -> list[range]:
    """The elements of a row of this shape, in runs of so many blocks. There is at least one.

    Call this before allocating the result, since it refuses a row that is too large.
    """
    count, itemsize = math.prod(shape), values.element.dtype.itemsize
    check_size(count * itemsize, seat.max_payload)
    step = max(1, BLOCK // itemsize) * blocks
    if count <= step:
        return [range(count)]
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def payload_of(block: Array) -> Payload:
    return block.tobytes() if block.nbytes <= _SMALL else block.view(np.uint8).data


def _write(result: View, start: int, payload: bytes) -> None:
    if result.flat is None or len(payload) > _SMALL:
        result.write(start, np.frombuffer(payload, result.element.dtype))
    else:
        # numpy would give up the GIL for this copy, and a busy thread is slow to give it back.
        result.flat[start:].view(np.uint8).data[: len(payload)] = payload


async def broadcast(seat: Seat, call: Call, array: Any, root: int, out: Any) -> Any:
    values = _view_of_out(out) if array is None and seat.index != root else view_of(array, "array")
    describe(call, values, values.shape, root)
    rounds, result = cut(seat, values, values.shape), result_for(values, values.shape, out)
    if seat.index == root:
        await _move(seat, call, values, result, rounds, [(0, seat.others)], [], (0, 0))
    else:
        call.quiet = True  # Waiting for a root is how a worker idles, so it is no stall.
        await _move(seat, call, values, result, rounds, [], [(0, seat.channels[root])], None)
    return result.owner


async def gather(seat: Seat, call: Call, array: Any, root: int | None, out: Any) -> Any:
    """With no root, every member gathers."""
    values = view_of(array, "array")
    describe(call, values, values.shape, root)
    rounds = cut(seat, values, values.shape)
    if root is not None and root != seat.index:
        return await _move(seat, call, values, None, rounds, [(0, [seat.channels[root]])], [], None)
    result = result_for(values, (seat.size, *values.shape), out)
    gives, takes = [(0, seat.others)] if root is None else [], [*seat.channels.items()]
    await _move(seat, call, values, result, rounds, gives, takes, (0, seat.index))
    return result.owner


async def scatter(seat: Seat, call: Call, array: Any, root: int, out: Any) -> Any:
    if array is None and seat.index != root:
        values = _view_of_out(out)
        shape = values.shape
    else:
        values = view_of(array, "array")
        shape = row_shape(seat, values, "array")
    describe(call, values, (seat.size, *shape), root)
    rounds, result = cut(seat, values, shape), result_for(values, shape, out)
    if seat.index == root:
        await _move(seat, call, values, result, rounds, _row_each(seat), [], (root, 0))
    else:
        await _move(seat, call, values, result, rounds, [], [(0, seat.channels[root])], None)
    return result.owner


async def all_to_all(seat: Seat, call: Call, array: Any, out: Any) -> Any:
    values = view_of(array, "array")
    rounds = cut(seat, values, row_shape(seat, values, "array"))
    describe(call, values, values.shape)
    result = result_for(values, values.shape, out)
    takes, keeps = [*seat.channels.items()], (seat.index, seat.index)
    await _move(seat, call, values, result, rounds, _row_each(seat), takes, keeps)
    return result.owner


def _view_of_out(out: Any) -> View:
    if out is None:
        raise TypeError("array is None, so pass out=: every member must know the dtype and shape")
    return view_of(out, "out")


def _row_each(seat: Seat) -> list[tuple[int, Sequence[Channel]]]:
    return [(index, (channel,)) for index, channel in seat.channels.items()]


async def _move(
    seat: Seat,
    call: Call,
    values: View,
    result: View | None,
    rounds: Sequence[range],
    gives: Sequence[tuple[int, Sequence[Channel]]],
    takes: Sequence[tuple[int, Channel]],
    keeps: tuple[int, int] | None,
) -> None:
    """Move rows of equal length.

    Args:
        rounds: The elements of a row that go in each round, from `cut`.
        gives: Rows of `values`, each with the channels on which it goes.
        takes: Rows of `result`, each with the channel from which it comes.
        keeps: A row of `values`, and the row of `result` that is a copy of it.
    """
    count, dtype = rounds[-1].stop, values.element.dtype
    if result is not None and keeps is not None:
        in_place = values.owner is result.owner
        values, keeps = values.safe_from(result, seat.index), None if in_place else keeps
    sources = [channel for _, channel in takes]
    # Where blocks go only one way, empty messages go the other, to hold the sender back.
    to_tell = [] if gives else sources
    to_hear = [] if takes else [channel for _, channels in gives for channel in channels]

    def read(row: int, run: range) -> Array:
        return values.read(row * count + run.start, row * count + run.stop)

    for number, run in enumerate(rounds):
        sends = [(payload_of(read(row, run)), channels) for row, channels in gives]
        tells = to_tell and 0 < number <= len(rounds) - AHEAD
        hears = to_hear if AHEAD <= number + 1 < len(rounds) else []
        parts = await call.exchange([(b"", to_tell)] if tells else sends, hears or sources)
        seat.check_lengths(call, parts, hears, 0)
        if result is None:
            continue
        seat.check_lengths(call, parts, sources, len(run) * dtype.itemsize)
        if keeps is not None:
            result.write(keeps[1] * count + run.start, read(keeps[0], run))
        for row, channel in takes:
            _write(result, row * count + run.start, parts[channel.rank])
        parts.clear()
