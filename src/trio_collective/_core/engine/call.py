"""The one primitive under every collective: hold a lane, and exchange frames under one tag."""

import math
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Final, Self

import attrs
import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from ..errors import Abandoned, PeerClosed
from ..links.polling import Poller
from ..tag import Tag, locate, spell
from ..wire.base import Format, Payload
from ..wire.limits import OVERHEAD
from .channel import Channel
from .mismatch import explain_mismatch
from .state import State
from .waits import Route, Wait, Waits
from .writer import SMALL, Outgoing, Parcel

#: Seconds without progress after which a call looks for a deadlock.
PROBE_DELAY: Final = 1.0

#: Each payload, with the channels on which it goes.
Sends = Sequence[tuple[Payload, Sequence[Channel]]]


class Plan:
    """All that is the same each time a group makes one kind of call. Groups reuse these."""

    __slots__ = (
        "frame",
        "lane",
        "overhead",
        "poller",
        "signature",
        "state",
        "tag",
        "waits",
        "wire",
    )

    def __init__(
        self, tag: Tag, lane: Route, wire: Format, state: State, waits: Waits, poller: Poller | None
    ) -> None:
        self.tag, self.lane, self.wire = tag, lane, wire
        self.state, self.waits, self.poller = state, waits, poller
        self.signature = wire.signature(tag)
        self.frame = wire.framer(lane.key, self.signature)
        self.overhead = len(self.signature) + OVERHEAD


class Call(Wait):
    """One collective on this rank: `with call:`, around one `exchange` or several.

    Invariants:
    - It *happens* once it has begun to send a frame, or has taken one. Until then it can be
      cancelled without trace; afterwards it must complete, or fail the mesh.
    - It takes a frame only to compare its signature and sequence number with its own.
    - Once it has exited, nothing in the engine refers to the caller's buffers.
    """

    __slots__ = (
        "_borrowed",
        "_errands",
        "_last",
        "happened",
        "missing",
        "plan",
        "probe_at",
        "probes",
        "relayed",
        "sequence",
        "since",
        "unsent",
    )

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._task = None
        #: The rank that it waited for last.
        self._last: int | None = None
        self.happened = self.quiet = False
        #: Whether members wait on each other through others, so that `awaited` is only a part.
        self.relayed = False
        #: Peers whose frame has not come, and parcels that have yet to leave the process.
        self.missing: Sequence[Channel] = ()
        self.unsent: Sequence[tuple[Channel, Outgoing]] = ()
        self._borrowed: Sequence[memoryview] = ()
        #: When it is next worth looking for a deadlock that it is part of.
        self.probe_at = math.inf
        #: Once it has stood still long enough: the latest probe's serial, by the rank that sent it.
        self.probes: dict[int, int] | None = None

    @property
    def tag(self) -> Tag:
        return attrs.evolve(self.plan.tag, sequence=self.sequence)

    def awaited(self) -> list[int]:
        unsent = (channel for channel, outgoing in self.unsent if not outgoing.done)
        return sorted({channel.rank for channel in (*self.missing, *unsent)})

    def release_on_exit(self, view: memoryview) -> None:
        """A traceback would otherwise keep the view, and its owner could not resize its buffer."""
        self._borrowed = [*self._borrowed, view]

    def run_in_task(self, errand: Callable[[], None]) -> None:
        """Have the sleeping caller do something: only it can see its deadline."""
        self._errands.append(errand)
        self.wake()

    @enable_ki_protection
    def __enter__(self) -> Self:
        plan = self.plan
        lane = plan.lane
        if lane.call is None:
            lane.call = self
        elif not plan.state.closed:
            raise trio.BusyResourceError(
                f"another task is in {spell(lane.call.tag)}, so {plan.tag.kind}"
                f"{locate(plan.tag)} cannot start: a lane carries one call at a time. "
                "Give each concurrent task its own with group.on_lane(name)"
            )
        self.sequence: int = lane.sequences.get(plan.tag.group, 0) + 1
        # `since` is when the present exchange began.
        self.began = self.since = plan.waits.now()
        return self

    @enable_ki_protection
    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        plan = self.plan
        lane, waits = plan.lane, plan.waits
        if lane.call is self:
            lane.call = None
        if kind is not None:
            self._give_up()
        for view in self._borrowed:
            view.release()
        if kind is None or self.happened:
            lane.sequences[plan.tag.group] = self.sequence
            lane.calls += 1
            waits.recent.append((plan.tag, self.sequence))
        if waits.listeners:
            for listener in waits.listeners:
                listener(plan.tag, self.sequence, self.began, waits.now(), self._last)

    def _give_up(self) -> None:
        for channel, outgoing in self.unsent:
            self.happened |= outgoing.started
            if not outgoing.done:
                channel.withdraw(outgoing)
        if self.happened:
            state = self.plan.state
            cause = Abandoned(state.rank, self.tag, tuple(self.awaited()))
            state.abandon(cause, relayed=self.relayed)
        # Each refers back to this call, and the cycle would keep its payload.
        self.unsent = ()

    @enable_ki_protection
    async def exchange(self, sends: Sends, sources: Sequence[Channel]) -> dict[int, bytes]:
        """Send each payload to its channels, and return one frame from each source, by rank."""
        plan = self.plan
        state = plan.state
        if state.halted:
            await (state.evict() if self.happened else state.refuse())
        self.missing = sources
        if not self.happened:
            await checkpoint_if_cancelled()
            # Which members send first depends on the algorithm; what a cancellation does must not.
            self.happened = self.relayed
        else:
            self.since = plan.waits.now()
            # A call that has only to pass its result on may as well do that as be abandoned.
            if sources:
                await checkpoint_if_cancelled()

        for payload, targets in sends:
            size = len(payload)
            if size > SMALL:
                self._send_parcel(payload, targets, b"")
                continue
            frame, cost = plan.frame(self.sequence, payload), size + plan.overhead
            for channel in targets:
                sent = channel.send_frame(frame, size, cost)
                if sent == len(frame):
                    self.happened = True
                else:
                    self._send_parcel(payload, (channel,), frame[sent:] if sent else b"")

        parts: dict[int, bytes] = {}
        poller = plan.poller
        if sources and poller is not None and not self.unsent and poller.begin(len(sources)):
            done = False
            try:
                while True:
                    for channel in self.missing:
                        if not channel.ready:
                            self._last = channel.rank
                            channel.peer.link.poll(poller)
                    # The receive tasks run in this turn or the next.
                    await cancel_shielded_checkpoint()
                    if state.closed:
                        break
                    if done := self._collect(parts):
                        return parts
                    if not poller.another_turn():
                        break
            finally:
                poller.end(hit=done)
        elif self._collect(parts):
            # A relay has yielded already, while it waited for what it now passes on.
            if sources or not self.relayed:
                await cancel_shielded_checkpoint()
            return parts
        await self._sleep_until_done(parts)
        return parts

    def _send_parcel(self, payload: Payload, targets: Sequence[Channel], rest: bytes) -> None:
        parcel = Parcel(self.plan.lane.key, self.plan.signature, self.sequence, payload)
        for channel in targets:
            outgoing = Outgoing(parcel, self)
            channel.send(outgoing, rest)
            if outgoing.done:
                self.happened = True
            else:
                self.unsent = [*self.unsent, (channel, outgoing)]

    def _collect(self, parts: dict[int, bytes]) -> bool:
        """Take the frames that are here, in any order, and say whether the exchange is done."""
        plan, missing = self.plan, []
        waited = plan.waits.now() - self.since
        for channel in self.missing:
            if not channel.ready:
                missing.append(channel)
                continue
            signature, sequence, parts[channel.rank] = channel.take()
            self.happened = True
            if signature != plan.signature or sequence != self.sequence:
                found = (channel, signature, sequence)
                cause = explain_mismatch(plan.wire, plan.state.rank, plan.waits, self.tag, *found)
                raise plan.state.failing(cause)
            channel.waited += waited
        self.missing = missing
        if self.unsent:
            self._forget_sent(waited)
        if missing or self.unsent:
            return False
        plan.lane.waited += waited
        return True

    def _forget_sent(self, waited: float) -> None:
        for channel, outgoing in self.unsent:
            self.happened |= outgoing.started
            if outgoing.done and self.plan.tag.root is not None:
                # Only where no frame comes back, whose wait would count the same time again.
                channel.waited += waited
        self.unsent = [pair for pair in self.unsent if not pair[1].done]

    async def _sleep_until_done(self, parts: dict[int, bytes]) -> None:
        state, waits = self.plan.state, self.plan.waits
        waits.watch(self)
        self._errands: list[Callable[[], None]] = []
        taken = None
        try:
            while not state.closed:
                self._check_peers()
                if taken != len(parts):
                    taken = len(parts)
                    self.probe_after(PROBE_DELAY)
                while self._errands:
                    self._errands.pop(0)()
                if state.closed:
                    break
                self._last = (self.missing[-1] if self.missing else self.unsent[-1][0]).rank
                try:
                    await self.sleep()
                except trio.Cancelled:
                    # If all that was needed came in the same instant, nothing need be abandoned.
                    if state.closed or not self._complete_anyway(parts):
                        raise
                    return
                if not state.closed and self._collect(parts):
                    return
            await state.evict()
        except BaseException:
            self.plan.lane.waited += waits.now() - self.since
            raise
        finally:
            self.probe_at, self.probes = math.inf, None
            self._errands.clear()

    def _complete_anyway(self, parts: dict[int, bytes]) -> bool:
        self._forget_sent(self.plan.waits.now() - self.since)
        return self.happened and self._collect(parts)

    def _check_peers(self) -> None:
        for channel in self.missing:
            if channel.peer.finished:
                raise self.plan.state.failing(PeerClosed(channel.rank, self.tag))
        for channel, outgoing in self.unsent:
            if channel.never_takes(outgoing):
                raise self.plan.state.failing(PeerClosed(channel.rank, self.tag))

    def moved(self) -> None:
        if self.unsent:
            self.probe_after(PROBE_DELAY)
            self.wake()

    def probe_after(self, seconds: float) -> None:
        waits = self.plan.waits
        self.probe_at, self.probes = waits.now() + seconds, None
        waits.alarm.ring_by(self.probe_at)
