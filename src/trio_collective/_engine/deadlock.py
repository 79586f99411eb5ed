"""Finds cycles of waits within a lane, by passing a probe along them.

A call that has not moved for `PROBE_DELAY` sends a probe to each rank that it waits for. That
rank passes it on only if nothing is on its way back, and its own call has stood still as long.
A probe that comes home has found a deadlock. One probe per standstill is enough: the last rank
of a cycle to come to rest finds all the others resting.
"""

import itertools
import math

import attrs

from .._errors import Deadlock
from .._tag import Tag
from .._wire.control import Probe
from .._wire.limits import WireError
from .call import Call
from .channel import Channel
from .core import Engine
from .peer import Peer

_Path = tuple[tuple[int, Tag], ...]


class DeadlockFinder:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._serials = itertools.count(1)
        engine.handlers[Probe] = self._on_probe

    def probe(self, call: Call) -> None:
        call.probe_at = math.inf
        happened = call.happened or any(outgoing.started for _, outgoing in call.unsent)
        if not happened and call.deadline < self._engine.outer_deadline:
            # Its deadline will withdraw it without trace, and the body may then do anything.
            return
        serial = next(self._serials)
        call.probes = {self._engine.rank: serial}
        self._pass_on(call, serial, ())

    def _pass_on(self, call: Call, serial: int, path: _Path) -> None:
        path = (*path, (self._engine.rank, attrs.evolve(call.tag, members=())))
        edges = [(channel, False, channel.consumed) for channel in call.missing]
        edges += [(c, True, c.credited) for c, _ in call.unsent if c.blocked]
        for channel, for_credit, count in edges:
            probe = Probe(call.lane.key, serial, path, for_credit, count)
            channel.writer.send_control(probe, call.lane.key, path[0][0], for_credit)

    def _on_probe(self, peer: Peer, probe: Probe) -> None:
        engine = self._engine
        cycle = tuple(rank for rank, _ in probe.path)
        if not 0 < len(cycle) <= engine.size or not all(0 <= r < engine.size for r in cycle):
            raise WireError(f"a probe whose path is not within the mesh's {engine.size} ranks")
        channel = peer.channel(probe.route)
        call = next(iter(channel.route.waits), None)
        if not isinstance(call, Call) or call.probes is None:
            return
        if engine.closed or not _really_waits(probe, channel, call):
            return
        origin = cycle[0]
        if origin == engine.rank:
            if probe.serial == call.probes[origin] and len(cycle) > 1:
                calls = tuple(tag for _, tag in probe.path)
                engine.fail(Deadlock(cycle[1], calls[0], calls[1], origin, {}, cycle, calls))
        elif engine.rank not in cycle and call.probes.get(origin, 0) < probe.serial:
            call.probes[origin] = probe.serial
            self._pass_on(call, probe.serial, probe.path)


def _really_waits(probe: Probe, channel: Channel, call: Call) -> bool:
    """Whether the probe's sender can get nothing from us until `call` has moved."""
    if probe.for_credit:
        return channel.consumed == probe.count and channel not in call.missing
    return channel.sent == probe.count and not channel.blocked
