"""A frozen snapshot of a mesh's traffic and waits."""

from collections.abc import Mapping, Sequence

import attrs

from .._engine.channel import Channel
from .._engine.core import Engine
from .._engine.waiting import Route
from .._tag import Tag


@attrs.frozen
class PeerStatistics:
    """Traffic with one rank. Bytes are those of payloads."""

    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    #: What it has sent and no call here has taken, overhead included.
    bytes_unconsumed: int
    #: How long calls here have waited for it. A straggler has the most.
    seconds_waited: float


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
    peers: Mapping[int, PeerStatistics]
    #: By name; the default lane's is "".
    lanes: Mapping[str, LaneStatistics]
    mailboxes: Mapping[str, LaneStatistics]
    #: The calls in progress.
    waiting_in: tuple[Tag, ...]
    #: The last few collectives, oldest first.
    recent_calls: tuple[Tag, ...]


def _total(channels: Sequence[Channel]) -> PeerStatistics:
    return PeerStatistics(
        sum(channel.messages_sent for channel in channels),
        sum(channel.messages_received for channel in channels),
        sum(channel.bytes_sent for channel in channels),
        sum(channel.bytes_received for channel in channels),
        sum(channel.admitted - channel.consumed for channel in channels),
        sum(channel.waited for channel in channels),
    )


def _of_route(engine: Engine, route: Route) -> LaneStatistics:
    channels = {
        rank: peer.channels[route.key]
        for rank, peer in sorted(engine.peers.items())
        if route.key in peer.channels
    }
    total = _total(list(channels.values()))
    peers = {rank: _total([channel]) for rank, channel in channels.items()}
    return LaneStatistics(route.calls, total.bytes_sent, total.bytes_received, route.waited, peers)


def snapshot(engine: Engine) -> MeshStatistics:
    routes = engine.routes.values()
    return MeshStatistics(
        {rank: _total(list(peer.channels.values())) for rank, peer in sorted(engine.peers.items())},
        {route.name: _of_route(engine, route) for route in routes if not route.is_mailbox},
        {route.name: _of_route(engine, route) for route in routes if route.is_mailbox},
        tuple(wait.tag for wait in engine.waits()),
        engine.recent_calls(),
    )
