"""Brings together one small row of bytes from each member, in one hop or over a tree.

All rows of a call have one length.
"""

from collections.abc import Callable, Sequence

from ..engine.call import Call
from .patterns import one_each
from .seat import Seat, Tree
from .tree import place_in_tree

#: For each member, how many members' rows its result combines, counted from the first.
Spans = Sequence[int]


def split(joined: bytes, count: int) -> list[bytes]:
    """Cut `joined` into so many rows of equal length."""
    length = len(joined) // count
    return [joined[row * length : (row + 1) * length] for row in range(count)]


async def in_one_hop(seat: Seat, call: Call, row: bytes) -> list[bytes]:
    """Return every member's row, in member order."""
    parts = await call.exchange(((row, seat.others),), seat.others)
    return in_order(seat, call, parts, row, seat.ranks)


async def gather_spans(seat: Seat, call: Call, row: bytes, spans: Spans) -> list[bytes]:
    """Return the rows of this member's span, in member order."""
    span, channels = spans[seat.index], seat.channels.items()
    targets = [channel for index, channel in channels if seat.index < spans[index]]
    sources = [channel for index, channel in channels if index < span]
    parts = await call.exchange(((row, targets),), sources)
    return in_order(seat, call, parts, row, seat.ranks[:span])


async def trade(seat: Seat, call: Call, rows: Sequence[bytes]) -> list[bytes]:
    """Send each member its row, and return those that were sent here, in member order."""
    parts = await call.exchange(one_each(seat, rows), seat.others)
    return in_order(seat, call, parts, rows[seat.index], seat.ranks)


def in_order(
    seat: Seat, call: Call, parts: dict[int, bytes], own: bytes, ranks: Sequence[int]
) -> list[bytes]:
    """After the call's last exchange: the rows of these ranks, which must be as long as `own`."""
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
    parent, branches = place_in_tree(seat.index, seat.size)
    above = [] if parent is None else [seat.channels[parent]]
    children = [seat.channels[branch.start] for branch in branches]
    seat.tree = (above, children, [len(branch) for branch in branches])
    return seat.tree
