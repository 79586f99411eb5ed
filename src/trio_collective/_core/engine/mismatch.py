"""Names the difference between two calls that should have been one."""

import math

import attrs

from ..errors import Cause, Desync, LengthMismatch, TransportError
from ..tag import Tag
from ..wire.base import Format
from ..wire.limits import WireError
from .channel import Channel
from .waits import Waits

#: The calls in which another number of values is a `LengthMismatch`, as in the Rust crate.
_OF_LISTS = ("all_reduce", "all_gather_i64")
_OTHER_NUMBERS = {"int64": "float64", "float64": "int64"}


def with_other_numbers(tag: Tag) -> Tag | None:
    """The same reduction of Python floats in place of ints, or the reverse, if `tag` is one.

    The two match, because a value such as `sum(losses)` is an int when the list is empty.
    """
    if tag.op in (None, "AND", "OR", "XOR") or tag.dtype not in _OTHER_NUMBERS:
        return None
    return attrs.evolve(tag, dtype=_OTHER_NUMBERS[tag.dtype])


def explain_mismatch(
    wire: Format,
    rank: int,
    waits: Waits,
    ours: Tag,
    channel: Channel,
    signature: bytes,
    sequence: int,
) -> Cause:
    """The error for a frame on `channel` that does not belong to this rank's call, `ours`."""
    try:
        theirs = wire.tag(signature, sequence, channel.route.name)
    except WireError as fault:
        return TransportError(f"it sent {fault}", channel.rank)
    if ours.kind in _OF_LISTS and ours.shape is not None and theirs.shape is not None:
        expected, found = math.prod(ours.shape), math.prod(theirs.shape)
        # An empty list has no element type of its own.
        dtype = theirs.dtype if 0 in (expected, found) else ours.dtype
        resized = attrs.evolve(ours, shape=theirs.shape, dtype=dtype)
        if expected != found and theirs in (resized, with_other_numbers(resized)):
            return LengthMismatch(channel.rank, expected, min(found, 2**63), rank, ours)
    if ours.sequence:
        ours = wire.narrow(ours)
    return Desync(channel.rank, ours, theirs, rank, {rank: waits.recent_calls()})


def from_own_side(cause: Cause, rank: int, waits: Waits) -> Cause:
    """Restate a mismatch that another rank found, if this rank made the call that it was shown.

    Each rank then reads "this rank" beside its own call, and blames a rank that differs from it.
    """
    own_calls = (*waits.recent_calls(), *(wait.tag for wait in waits))
    if type(cause) is Desync and cause.observer is not None:
        if cause.rank == rank or (cause.received in own_calls and cause.expected not in own_calls):
            return Desync(cause.observer, cause.received, cause.expected, cause.rank, cause.recent)
    elif type(cause) is LengthMismatch and cause.observer is not None and cause.call is not None:
        for tag in own_calls:
            same_call = attrs.evolve(cause.call, shape=tag.shape, dtype=tag.dtype) == tag
            if same_call and math.prod(tag.shape or ()) == cause.found:
                return LengthMismatch(cause.observer, cause.found, cause.expected, cause.rank, tag)
    return cause
