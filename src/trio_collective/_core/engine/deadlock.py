"""Finds cycles of waits within a lane, by passing a probe along them.

This is the edge-chasing algorithm of Chandy, Misra and Haas. A call that has not moved for
`PROBE_DELAY` sends a probe to each rank that it waits for. That rank passes the probe on, to the
ranks that it waits for in turn, but only if its own call has stood still as long and nothing is
on its way back to the sender. A probe that returns to its origin has found a deadlock. One probe
for each standstill is enough, since the last rank of a cycle to stop finds all the others stopped.

The error lists every rank's call. If each of n probes collected n calls on its way, the work would
grow with the cube of the cycle's length. So an ordinary probe notes only the lowest rank that it
has passed. When it returns, that one rank is asked to send a second probe, which collects the
calls, and that rank fails the mesh.

A call that a deadline would withdraw does not count as stopped. No event says that a deadline has
changed, and only the caller's task can see one, so each step here runs in the caller's task.
"""

import itertools
import math
from functools import partial
from typing import Final

import attrs
import trio

from ..errors import Deadlock
from ..wire.control import CycleFound, Probe
from ..wire.limits import WireError
from .call import PROBE_DELAY, Call
from .channel import Channel
from .peer import Peers
from .state import State
from .waits import Route, Waits

#: A call under a deadline checks again after this part of its age, in case that has been lifted.
_CHECK_AGAIN: Final = 1 / 8


class DeadlockFinder:
    def __init__(self, state: State, peers: Peers, waits: Waits) -> None:
        self._state, self._peers, self._waits, self._rank = state, peers, waits, state.rank
        self._serials = itertools.count(1)
        #: A deadline this late, or later, ends the whole block, so no call can outlive it.
        self._outer_deadline = trio.current_effective_deadline()
        #: For each lane, when this rank may next send a probe that collects the calls.
        self._next_collection: dict[Route, float] = {}

    def probe(self, call: Call) -> None:
        call.run_in_task(partial(self._start, call))

    def on_probe(self, channel: Channel, probe: Probe) -> None:
        size = self._peers.size
        ranks = (probe.origin, probe.lowest, *(rank for rank, _ in probe.path))
        if len(probe.path) > size or not all(0 <= rank < size for rank in ranks):
            raise WireError(f"a probe whose path is not within the mesh's {size} ranks")
        call = channel.route.call
        if isinstance(call, Call) and call.probes is not None:
            call.run_in_task(partial(self._take, call, channel, probe))

    def on_cycle_found(self, lane: Route) -> None:
        """Send a probe that collects the calls, since this rank is the lowest of a cycle."""
        now, call = trio.current_time(), lane.call
        if not isinstance(call, Call) or call.probes is None:
            return
        if now >= self._next_collection.get(lane, -math.inf):
            self._next_collection[lane] = now + PROBE_DELAY
            call.run_in_task(partial(self._start, call, collect=True))
        else:
            # Many ranks report each cycle. But this may be a new one, so look again later.
            call.probe_at = self._next_collection[lane]
            self._waits.alarm.ring_by(call.probe_at)

    def _is_stopped(self, call: Call) -> bool:
        if call.happened or trio.current_effective_deadline() >= self._outer_deadline:
            return True
        # Its deadline will withdraw it without trace, and the body may then do anything.
        call.probe_after(max(PROBE_DELAY, (trio.current_time() - call.began) * _CHECK_AGAIN))
        return False

    def _start(self, call: Call, *, collect: bool = False) -> None:
        # A call that moves forgets its probes, and its timer starts again.
        has_moved = call.probes is None and (collect or call.probe_at < math.inf)
        if not has_moved and self._is_stopped(call):
            serial = next(self._serials)
            # This rank's own entry is its first serial since the call stopped.
            call.probes = {self._rank: serial, **(call.probes or {})}
            # `_pass_on` fills in what this rank waits for.
            probe = Probe(call.plan.lane.key, self._rank, serial, self._rank, False, 0)
            self._pass_on(call, probe, collect=collect)

    def _take(self, call: Call, channel: Channel, probe: Probe) -> None:
        if call.probes is None or not _really_waits(probe, channel, call):
            return
        if not self._is_stopped(call):
            return
        seen = call.probes.get(probe.origin, 0)
        if probe.origin == self._rank:
            if probe.serial >= seen:
                self._on_return(call, probe)
        elif probe.serial > seen and all(rank != self._rank for rank, _ in probe.path):
            call.probes[probe.origin] = probe.serial
            self._pass_on(call, probe, collect=bool(probe.path))

    def _on_return(self, call: Call, probe: Probe) -> None:
        if len(probe.path) > 1:
            cycle, calls = zip(*probe.path, strict=True)
            self._state.fail(Deadlock(cycle[1], calls[0], calls[1], self._rank, {}, cycle, calls))
        elif probe.lowest == self._rank:
            self.on_cycle_found(call.plan.lane)
        else:
            self._peers[probe.lowest].tell(CycleFound(probe.route), probe.route)

    def _pass_on(self, call: Call, probe: Probe, *, collect: bool) -> None:
        path = (*probe.path, (self._rank, attrs.evolve(call.tag, members=()))) if collect else ()
        lowest = min(probe.lowest, self._rank)
        edges = [(channel, False, channel.consumed) for channel in call.missing]
        edges += [(c, True, c.credited) for c, _ in call.unsent if c.blocked]
        for channel, for_credit, count in edges:
            onward = Probe(probe.route, probe.origin, probe.serial, lowest, for_credit, count, path)
            channel.peer.tell(onward, probe.route, probe.origin, for_credit, collect)


def _really_waits(probe: Probe, channel: Channel, call: Call) -> bool:
    """Whether the probe's sender can get nothing from this rank until `call` has moved."""
    if probe.for_credit:
        return channel.consumed == probe.count and channel not in call.missing
    return channel.sent == probe.count and not channel.blocked
