"""Brings together one row of equal length from each member: in one hop, or over a tree.

All-to-all costs each member a message per member. Past `ONE_HOP_MEMBERS` that outweighs the three
further hops of a tree, even on a real network; docs/performance.md has the arithmetic. On one
host a hop costs no more than a message, so a tree of one level, a star, pays sooner.
"""

import math
from collections.abc import Callable
from typing import Final

from ..engine.call import Call
from .seat import Seat, Tree

ONE_HOP_MEMBERS: Final = 16
ONE_HOP_NEIGHBOURS: Final = 5
_MAX_FAN_OUT: Final = 16
MAX_TREE_ROW: Final = 2**16


def suits_tree(seat: Seat, row: bytes) -> bool:
    """Members whose tags are equal all decide alike."""
    return (
        seat.size > (ONE_HOP_NEIGHBOURS if seat.on_one_host else ONE_HOP_MEMBERS)
        and len(row) <= MAX_TREE_ROW
        and len(row) * seat.size <= seat.engine.session.relay_limit
    )


async def in_one_hop(seat: Seat, call: Call, row: bytes) -> bytes:
    """Return all the rows, joined in member order."""
    with call:
        parts = await call.exchange(((row, seat.others),), seat.others)
        seat.check_lengths(call, parts, seat.others, len(row))
    parts[seat.rank] = row
    return b"".join(map(parts.__getitem__, seat.ranks))


async def over_tree(
    seat: Seat, call: Call, row: bytes, conclude: Callable[[bytes], bytes], result_length: int
) -> bytes:
    """Return what `conclude`, on the first member, makes of all the rows in member order.

    Rows go up whole, so that floats are combined in the same order as in one hop.
    """
    above, children, counts = seat.tree or _find_place(seat)
    call.relayed = True
    with call:
        rows = row
        if children:
            parts, each = await call.exchange((), children), [row]
            for child, count in zip(children, counts, strict=True):
                each.append(part := parts[child.rank])
                if len(part) != len(row) * count:
                    seat.check_lengths(call, parts, (child,), len(row) * count)
            rows = b"".join(each)
        if above:
            parts = await call.exchange(((rows, above),), above)
            if len(result := parts[above[0].rank]) != result_length:
                seat.check_lengths(call, parts, above, result_length)
        else:
            result = conclude(rows)
        if children:
            await call.exchange(((result, children),), ())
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
