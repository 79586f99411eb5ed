"""Finds cycles of waits within a lane, by passing a probe along them."""

import itertools
import math
from functools import partial
from typing import Final

import attrs
import trio

from ..errors import Deadlock
from ..tag import Tag
from ..wire.control import Probe
from ..wire.limits import WireError
from .call import PROBE_DELAY, Call
from .channel import Channel
from .state import State

_Path = tuple[tuple[int, Tag], ...]
#: The part of its age after which a call looks again whether its deadline has been lifted.
_LOOK_AGAIN: Final = 1 / 8


class DeadlockFinder:
    """A call that has not moved for `PROBE_DELAY` sends a probe to each rank that it waits for.

    That rank passes it on only if nothing is on its way back, and its own call has stood still as
    long. A probe that comes home has found a deadlock. One probe per standstill is enough: the
    last rank of a cycle to come to rest finds all the others resting.

    A call that a deadline would withdraw is not at rest. No event tells that a deadline has
    changed, and only the caller's task can see it, so each step is taken in that task.
    """

    def __init__(self, state: State, size: int) -> None:
        self._state, self._size = state, size
        self._serials = itertools.count(1)
        #: A deadline this late, or later, is not one that the body could outlive.
        self._outer_deadline = trio.current_effective_deadline()

    def probe(self, call: Call) -> None:
        call.run_in_task(partial(self._send_probe, call))

    def on_probe(self, channel: Channel, probe: Probe) -> None:
        size = self._size
        if not 0 < len(probe.path) <= size or not all(0 <= rank < size for rank, _ in probe.path):
            raise WireError(f"a probe whose path is not within the mesh's {size} ranks")
        call = channel.route.call
        if isinstance(call, Call) and call.probes is not None:
            call.run_in_task(partial(self._take_probe, call, channel, probe))

    def _at_rest(self, call: Call) -> bool:
        happened = call.happened or any(outgoing.started for _, outgoing in call.unsent)
        if happened or trio.current_effective_deadline() >= self._outer_deadline:
            return True
        # Its deadline will withdraw it without trace, and the body may then do anything.
        call.probe_after(max(PROBE_DELAY, (trio.current_time() - call.began) * _LOOK_AGAIN))
        return False

    def _send_probe(self, call: Call) -> None:
        # If it has moved since the watchdog looked, its timer runs again.
        if call.probe_at == math.inf and self._at_rest(call):
            serial = next(self._serials)
            call.probes = {self._state.rank: serial}
            self._pass_on(call, serial, ())

    def _take_probe(self, call: Call, channel: Channel, probe: Probe) -> None:
        if call.probes is None or not _really_waits(probe, channel, call):
            return
        if not self._at_rest(call):
            return
        rank, (cycle, calls) = self._state.rank, zip(*probe.path, strict=True)
        origin = cycle[0]
        if origin == rank:
            if probe.serial == call.probes[origin] and len(cycle) > 1:
                self._state.fail(Deadlock(cycle[1], calls[0], calls[1], origin, {}, cycle, calls))
        elif rank not in cycle and call.probes.get(origin, 0) < probe.serial:
            call.probes[origin] = probe.serial
            self._pass_on(call, probe.serial, probe.path)

    def _pass_on(self, call: Call, serial: int, path: _Path) -> None:
        path, route = (
            (*path, (self._state.rank, attrs.evolve(call.tag, members=()))),
            call.plan.lane,
        )
        edges = [(channel, False, channel.consumed) for channel in call.missing]
        edges += [(c, True, c.credited) for c, _ in call.unsent if c.blocked]
        for channel, for_credit, count in edges:
            probe = Probe(route.key, serial, path, for_credit, count)
            channel.peer.tell(probe, route.key, path[0][0], for_credit)


def _really_waits(probe: Probe, channel: Channel, call: Call) -> bool:
    """Whether the probe's sender can get nothing from us until `call` has moved."""
    if probe.for_credit:
        return channel.consumed == probe.count and channel not in call.missing
    return channel.sent == probe.count and not channel.blocked
