"""Names the difference between two calls that should have been one."""

import math

import attrs

from .._errors import ConnectTimeout, Desync, LengthMismatch, PeerClosed, PeerFailed, TransportError
from .._tag import Tag
from .._wire.control import Cause
from .._wire.limits import WireError
from .channel import Channel
from .core import Engine


def explain_mismatch(
    engine: Engine, ours: Tag, channel: Channel, signature: bytes, sequence: int
) -> Cause:
    try:
        theirs = engine.wire.tag(signature, sequence, channel.route.name)
    except WireError as fault:
        return TransportError(f"it sent {fault}", channel.rank)
    if ours.shape is not None and theirs.shape is not None:
        expected, found = math.prod(ours.shape), math.prod(theirs.shape)
        # An empty list has no element type of its own.
        dtype = theirs.dtype if 0 in (expected, found) else ours.dtype
        if expected != found and attrs.evolve(ours, shape=theirs.shape, dtype=dtype) == theirs:
            return LengthMismatch(channel.rank, expected, min(found, 2**63), engine.rank, ours)
    if not engine.wire.has_control and ours.sequence:
        ours = engine.wire.narrow(ours)
    return Desync(channel.rank, ours, theirs, engine.rank, {engine.rank: engine.recent_calls()})


def retell(cause: Cause, finder: int, engine: Engine) -> Cause:
    """Turn another rank's account around, if this rank is on the other side of it.

    Otherwise a rank at one end of a broken link would report itself as gone, and a rank that
    strayed, should it notice first, would get an innocent one blamed.
    """
    if finder == engine.rank or not 0 <= finder < engine.size:
        return cause
    if isinstance(cause, PeerClosed) and not isinstance(cause, PeerFailed):
        if cause.rank == engine.rank and cause.call is None:
            return type(cause)(finder)
        return cause
    if isinstance(cause, ConnectTimeout) and engine.rank in cause.missing:
        # At the rendezvous a rank has no connections yet, and only rank 0 knows who is missing.
        lacking = engine.unconnected() if engine.peers else ()
        others = tuple(r for r in cause.missing if r != engine.rank and not engine.peers)
        return ConnectTimeout(lacking or others or (finder,), cause.details)
    if type(cause) is Desync and cause.observer is not None:
        own_calls = (*engine.recent_calls(), *(wait.tag for wait in engine.waits()))
        if cause.rank == engine.rank or (
            cause.received in own_calls and cause.expected not in own_calls
        ):
            return Desync(cause.observer, cause.received, cause.expected, cause.rank, cause.recent)
    if type(cause) is LengthMismatch and cause.observer is not None and cause.call is not None:
        for tag in (*engine.recent_calls(), *(wait.tag for wait in engine.waits())):
            same_call = attrs.evolve(cause.call, shape=tag.shape, dtype=tag.dtype) == tag
            if same_call and math.prod(tag.shape or ()) == cause.found:
                return LengthMismatch(cause.observer, cause.found, cause.expected, cause.rank, tag)
    return cause
