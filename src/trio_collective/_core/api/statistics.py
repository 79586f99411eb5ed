"""A frozen snapshot of a mesh's traffic and waits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs

from ..engine.call import Call
from ..engine.channel import Channel
from ..engine.engine import Engine
from ..engine.peer import Peer
from ..engine.waits import Route, Wait
from ..links.base import Kind
from ..tag import MAIL_RECEIVE, MAIL_SEND, Tag
from ..wire.native import MAILBOX

#: Seconds of the waits in progress, by route and by rank; under None, for the route as a whole.
_Unfinished = dict[tuple[bytes, int | None], float]


@attrs.frozen
class WaitStatistics:
    """One call in progress, as listed in `MeshStatistics.waits`."""

    #: Which call it is. Only a collective has a sequence number; for other waits that is 0.
    call: Tag
    #: How long it has waited so far.
    seconds: float
    #: The ranks that it needs next. In a large group, they may be waiting for others in turn.
    ranks: tuple[int, ...]


@attrs.frozen
class PeerStatistics:
    """This rank's traffic with one other rank, since the mesh formed."""

    #: The number of messages sent to it. A large array counts once for each block.
    messages_sent: int
    #: The number of messages received from it.
    messages_received: int
    #: Bytes of payload sent to it.
    bytes_sent: int
    #: Bytes of payload received from it.
    bytes_received: int
    #: Bytes that it has sent and no call here has taken yet, as counted against the window.
    bytes_unconsumed: int
    #: How long calls here have waited for it, including those in progress. A straggler has most.
    seconds_waited: float
    #: What it runs over: `"tcp"`, `"tls"`, `"shared memory"`, `"unix socket"` or `"stream"`.
    link: Kind


@attrs.frozen
class LaneStatistics:
    """This rank's traffic on one lane or mailbox, since the mesh formed."""

    #: The number of collectives made on the lane, or of sends and receives on the mailbox.
    calls: int
    #: Bytes of payload sent, to all ranks together.
    bytes_sent: int
    #: Bytes of payload received, from all ranks together.
    bytes_received: int
    #: How long its calls have waited, including those in progress.
    seconds_waited: float
    #: The traffic with each other rank, on this lane or mailbox alone.
    peers: Mapping[int, PeerStatistics]


@attrs.frozen
class MeshStatistics:
    """A frozen snapshot of one rank's traffic and waits, from `Mesh.statistics`."""

    #: The traffic with each other rank, over all lanes and mailboxes.
    peers: Mapping[int, PeerStatistics]
    #: The traffic on each lane, by name. The default lane's name is `""`.
    lanes: Mapping[str, LaneStatistics]
    #: The traffic on each mailbox, by name.
    mailboxes: Mapping[str, LaneStatistics]
    #: The last few collectives, oldest first.
    recent_calls: tuple[Tag, ...]
    #: The calls in progress, with how long and for whom each has waited.
    waits: tuple[WaitStatistics, ...]


def _waiting_now(waits: Sequence[Wait], now: float) -> _Unfinished:
    seconds: _Unfinished = defaultdict(float)
    for wait in waits:
        if isinstance(wait, Call):
            seconds[wait.plan.lane.key, None] += now - wait.since
            for rank in wait.awaited():
                seconds[wait.plan.lane.key, rank] += now - wait.since
        elif wait.tag.kind in (MAIL_SEND, MAIL_RECEIVE):
            key = MAILBOX + str(wait.tag.group).encode()
            seconds[key, None] += now - wait.began
            for rank in wait.awaited() if wait.tag.kind == MAIL_SEND else ():
                seconds[key, rank] += now - wait.began
    return seconds


def _total(peer: Peer, channels: Sequence[Channel], unfinished: _Unfinished) -> PeerStatistics:
    return PeerStatistics(
        sum(channel.messages_sent for channel in channels),
        sum(channel.messages_received for channel in channels),
        sum(channel.bytes_sent for channel in channels),
        sum(channel.bytes_received for channel in channels),
        sum(channel.admitted - channel.consumed for channel in channels),
        sum(c.waited + unfinished.get((c.route.key, c.rank), 0.0) for c in channels),
        peer.link.kind,
    )


def _of_route(route: Route, peers: Sequence[Peer], unfinished: _Unfinished) -> LaneStatistics:
    by_rank = {
        peer.rank: _total(peer, [peer.channels[route.key]], unfinished)
        for peer in peers
        if route.key in peer.channels
    }
    return LaneStatistics(
        route.calls,
        sum(traffic.bytes_sent for traffic in by_rank.values()),
        sum(traffic.bytes_received for traffic in by_rank.values()),
        route.waited + unfinished.get((route.key, None), 0.0),
        by_rank,
    )


def snapshot(engine: Engine) -> MeshStatistics:
    now, waits = engine.waits.now(), list(engine.waits)
    routes, unfinished = engine.waits.routes.values(), _waiting_now(waits, now)
    peers = [engine.peers[rank] for rank in sorted(engine.peers)]
    return MeshStatistics(
        {peer.rank: _total(peer, list(peer.channels.values()), unfinished) for peer in peers},
        {r.name: _of_route(r, peers, unfinished) for r in routes if not r.is_mailbox},
        {r.name: _of_route(r, peers, unfinished) for r in routes if r.is_mailbox},
        engine.waits.recent_calls(),
        tuple(WaitStatistics(wait.tag, now - wait.began, tuple(wait.awaited())) for wait in waits),
    )
