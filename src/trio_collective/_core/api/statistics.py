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
    """One call in progress."""

    call: Tag
    seconds: float
    #: Those that it needs next. Where a large group relays, they may be waiting for others.
    ranks: tuple[int, ...]


@attrs.frozen
class PeerStatistics:
    """Traffic with one rank. Bytes are those of payloads."""

    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    #: What it has sent and no call here has taken, overhead included.
    bytes_unconsumed: int
    #: How long calls here have waited for it, those in progress too. A straggler has the most.
    seconds_waited: float
    link: Kind


@attrs.frozen
class LaneStatistics:
    """Traffic on one lane or mailbox."""

    calls: int
    bytes_sent: int
    bytes_received: int
    seconds_waited: float
    peers: Mapping[int, PeerStatistics]


@attrs.frozen
class MeshStatistics:
    """What `Mesh.statistics` returns."""

    peers: Mapping[int, PeerStatistics]
    #: By name; the default lane's is "".
    lanes: Mapping[str, LaneStatistics]
    mailboxes: Mapping[str, LaneStatistics]
    #: The calls in progress.
    waiting_in: tuple[Tag, ...]
    #: The last few collectives, oldest first.
    recent_calls: tuple[Tag, ...]
    #: The calls in progress again, with how long and for whom each has waited.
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
        tuple(wait.tag for wait in waits),
        engine.waits.recent_calls(),
        tuple(WaitStatistics(wait.tag, now - wait.began, tuple(wait.awaited())) for wait in waits),
    )
