"""When a group's small rows go over a tree, and the shape of that tree.

In one hop every member sends its row to every other, which costs each a message per member. Past
`ONE_HOP_MEMBERS` that outweighs the further hops of a tree, even on a real network.

A tree of one level, a star, gives its centre as much work as one hop gives every member, so it
is no quicker while each member has a core of its own. But it needs far fewer messages in all, and
so it pays early where members take turns on the same cores.

Every member must choose alike, so these rules are part of the wire format.
"""

import math
from typing import Final

ONE_HOP_MEMBERS: Final = 16
ONE_HOP_NEIGHBOURS: Final = 5
MAX_FAN_OUT: Final = 16
MAX_TREE_ROW: Final = 2**16


def longest_tree_row(size: int, relay_limit: int, *, shares_cores: bool) -> int:
    """The most bytes in a row that goes over the tree, or a negative number if none does.

    `relay_limit` is the most that a member may pass on for others, and is negative if the wire
    does not allow that at all.
    """
    if size <= (ONE_HOP_NEIGHBOURS if shares_cores else ONE_HOP_MEMBERS):
        return -1
    return min(MAX_TREE_ROW, relay_limit // size)


def place_in_tree(index: int, size: int) -> tuple[int | None, tuple[range, ...]]:
    """A member's parent and branches. A branch is a run of members, led by its first."""
    fan_out = size if size <= ONE_HOP_MEMBERS else min(math.isqrt(size - 1) + 1, MAX_FAN_OUT)
    parent, branch = None, range(size)
    while True:
        below = branch[1:]
        step = max(1, math.ceil(len(below) / fan_out))
        branches = tuple(below[start : start + step] for start in range(0, len(below), step))
        if branch.start == index:
            return parent, branches
        parent, branch = branch.start, next(inner for inner in branches if index in inner)
