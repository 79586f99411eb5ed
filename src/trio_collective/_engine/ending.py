"""Beginning and ending together, and closing connections without losing their last bytes."""

import contextlib
from collections import Counter
from typing import Final

import trio

from .._tag import END, Tag
from .._wire.control import Finished, Goodbye, Ready
from .._wire.limits import WireError
from .channel import Channel
from .core import Engine, let_others_run, logger
from .mismatch import explain_mismatch
from .peer import Peer
from .tcp import KernelSocket
from .waiting import Wait

#: Seconds for which connections stay open so that what was sent last can arrive.
GRACE: Final = 1.0
_DELIVERY_CHECK: Final = 0.02

_END: Final = Tag(END, 0, 0)


async def begin(engine: Engine) -> None:
    """Wait until every rank is connected to every other."""
    if engine.wire.has_control:
        engine.tell_all(Ready())
        await engine.wait_for_peers(lambda: all(peer.ready for peer in engine.peers.values()))


class _Ending(Wait):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._peers = engine.peers.values()

    @property
    def tag(self) -> Tag:
        return _END

    def awaited(self) -> list[int]:
        working = [peer.rank for peer in self._peers if not peer.finished]
        return sorted(working or [peer.rank for peer in self._peers if not peer.signed_off])


async def end(engine: Engine) -> None:
    """After a body that ended normally: wait for the others, and check that nothing is left."""
    engine.closed = True
    while engine.waits():
        # Calls in tasks from outside the block. They never sleep again, so this is brief.
        engine.wake_all()
        await let_others_run(1)
    if engine.failure is None and engine.wire.has_control:
        ending = _Ending(engine)
        engine.other_waits[ending] = None
        engine.watch(ending)
        try:
            await _agree_to_end(engine)
        finally:
            del engine.other_waits[ending]
    engine.decided.set()


async def _agree_to_end(engine: Engine) -> None:
    peers = engine.peers.values()
    channels = [channel for peer in peers for channel in peer.channels.values()]
    for channel in channels:
        # So that a sender which then finds itself without credit really has none to come.
        channel.report()
    engine.finished = True
    engine.tell_all(Finished())
    await engine.wait_for_peers(lambda: all(peer.finished for peer in peers))

    # Only now, so that a rank whose call needs this one gets to say so.
    for peer in peers:
        for channel in peer.channels.values():
            if channel.ready and not channel.route.is_mailbox:
                _fail_for_leftover(engine, channel)
    if engine.failure is not None:
        return
    for peer in peers:
        peer.writer.send_control(Goodbye())
    await engine.wait_for_peers(lambda: all(p.signed_off and p.writer.flushed for p in peers))


def _fail_for_leftover(engine: Engine, channel: Channel) -> None:
    signature, sequence, _ = channel.take()
    ours = _END
    with contextlib.suppress(WireError):
        theirs = engine.wire.tag(signature, sequence, channel.route.name)
        # If this rank made that call too, but took nothing in it, show how the two differ.
        for tag in engine.recent_calls():
            if (tag.lane, tag.group, tag.sequence) == (theirs.lane, theirs.group, sequence):
                ours = tag
    engine.fail(explain_mismatch(engine, ours, channel, signature, sequence))


def discard_unread(engine: Engine) -> None:
    """Free what no call took, since the user may keep the mesh object."""
    unread: Counter[str] = Counter()
    channels = [channel for peer in engine.peers.values() for channel in peer.channels.values()]
    for inbox in (*engine.own_inboxes, *channels):
        if inbox.ready and inbox.route.is_mailbox:
            unread[inbox.route.name] += inbox.ready
        inbox.discard()
    for peer in engine.peers.values():
        peer.decoder.discard()
    if engine.failure is None:
        for name, count in unread.items():
            logger.warning("rank %d left %d unread in mailbox %r", engine.rank, count, name)


async def drain(engine: Engine) -> None:
    """Half-close, then read on: closing with unread data sends a reset, which can destroy ours."""
    peers = engine.peers.values()
    for peer in peers:
        peer.writer.finish()
    # No event says that the other kernel has acknowledged everything.
    kernel = any(isinstance(peer.link.inline, KernelSocket) for peer in peers)
    with trio.move_on_after(GRACE):
        while not all(map(_may_close, peers)):
            with trio.move_on_after(_DELIVERY_CHECK if kernel else GRACE):
                await engine.wait_for_peers(lambda: all(map(_may_close, peers)))


def _may_close(peer: Peer) -> bool:
    if peer.lost:
        return True
    if not peer.writer.ended:
        return False
    sock = peer.link.inline
    return (
        peer.signed_off or peer.read_to_end or (isinstance(sock, KernelSocket) and sock.delivered())
    )
