"""Brings together one row of equal length from each member, in one hop or over a tree.

In one hop every member sends its row to every other, which costs each a message per member. Past
`ONE_HOP_MEMBERS` that outweighs the further hops of a tree, even on a real network.

A tree of one level, a star, gives its centre as much work as one hop gives every member, so it
is never quicker while each member has a core of its own. But it needs far fewer messages in all,
and so it pays early where members take turns on the same cores.
"""

import math
from collections.abc import Callable, Sequence
from typing import Final

from ..engine.call import Call
from .patterns import one_each
from .seat import Seat, Tree

ONE_HOP_MEMBERS: Final = 16
ONE_HOP_NEIGHBOURS: Final = 5
_MAX_FAN_OUT: Final = 16
MAX_TREE_ROW: Final = 2**16

#: For each member, how many members' rows its result combines, counted from the first.
Spans = Sequence[int]


def suits_tree(seat: Seat, length: int) -> bool:
    """Whether rows of this length go over the tree. Members whose calls match all decide alike."""
    return (
        seat.size > (ONE_HOP_NEIGHBOURS if seat.shares_cores else ONE_HOP_MEMBERS)
        and length <= MAX_TREE_ROW
        and length * seat.size <= seat.relay_limit
    )


def split(joined: bytes, count: int) -> list[bytes]:
    """Cut `joined` into so many rows of equal length."""
    length = len(joined) // count
    return [joined[row * length : (row + 1) * length] for row in range(count)]


async def in_one_hop(seat: Seat, call: Call, row: bytes) -> list[bytes]:
    """Return every member's row, in member order."""
    parts = await call.exchange(((row, seat.others),), seat.others)
    return _in_order(seat, call, parts, row, seat.ranks)


async def gather_spans(seat: Seat, call: Call, row: bytes, spans: Spans) -> list[bytes]:
    """Return the rows of this member's span, in member order."""
    span, channels = spans[seat.index], seat.channels.items()
    targets = [channel for index, channel in channels if seat.index < spans[index]]
    sources = [channel for index, channel in channels if index < span]
    parts = await call.exchange(((row, targets),), sources)
    return _in_order(seat, call, parts, row, seat.ranks[:span])


async def trade(seat: Seat, call: Call, rows: Sequence[bytes]) -> list[bytes]:
    """Send each member its row, and return those that were sent here, in member order."""
    parts = await call.exchange(one_each(seat, rows), seat.others)
    return _in_order(seat, call, parts, rows[seat.index], seat.ranks)


def _in_order(
    seat: Seat, call: Call, parts: dict[int, bytes], own: bytes, ranks: Sequence[int]
) -> list[bytes]:
    call.communicated = True
    parts[seat.rank], rows, length = own, [], len(own)
    for rank in ranks:
        row = parts[rank]
        # A row of Python floats is one byte longer than a row of as many ints.
        if len(row) != length and not (call.mixed_numbers and len(row) == length ^ 1):
            raise seat.wrong_length(call, rank, length, len(row))
        rows.append(row)
    return rows


async def over_tree(
    seat: Seat, call: Call, row: bytes, conclude: Callable[[bytes], bytes], result_length: int
) -> bytes:
    """Return what `conclude`, on the first member, makes of all the rows in member order.

    Rows go up whole, so that floats are combined in the same order as in one hop.
    """
    above, children, counts = seat.tree or _find_place(seat)
    rows = row
    if children:
        # In one hop this member would have sent its row by now. What a cancellation does must not
        # depend on the size of the group, so the call commits.
        parts, each = await call.exchange((), children, commits=True), [row]
        for child, count in zip(children, counts, strict=True):
            each.append(part := parts[child.rank])
            if len(part) != len(row) * count:
                raise seat.wrong_length(call, child.rank, len(row) * count, len(part))
        rows = b"".join(each)
    if above:
        parts = await call.exchange(((rows, above),), above, commits=True)
        if len(result := parts[above[0].rank]) != result_length:
            raise seat.wrong_length(call, above[0].rank, result_length, len(result))
    else:
        result = conclude(rows)
    if children:
        await call.exchange(((result, children),), ())
    call.communicated = True
    return result


def _find_place(seat: Seat) -> Tree:
    parent, branches = _place_in_tree(seat.index, seat.size)
    above = [] if parent is None else [seat.channels[parent]]
    children = [seat.channels[branch.start] for branch in branches]
    seat.tree = (above, children, [len(branch) for branch in branches])
    return seat.tree


def _place_in_tree(index: int, size: int) -> tuple[int | None, tuple[range, ...]]:
    """A member's parent and branches. A branch is a run of members, led by its first."""
    fan_out = size if size <= ONE_HOP_MEMBERS else min(math.isqrt(size - 1) + 1, _MAX_FAN_OUT)
    parent, branch = None, range(size)
    while True:
        below = branch[1:]
        step = max(1, math.ceil(len(below) / fan_out))
        branches = tuple(below[start : start + step] for start in range(0, len(below), step))
        if branch.start == index:
            return parent, branches
        parent, branch = branch.start, next(inner for inner in branches if index in inner)
