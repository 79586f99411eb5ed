"""The one primitive under every collective: hold a lane, and exchange frames under one tag.

A call *happens* once it has begun to send a frame, or has taken one. Until then it can be
cancelled without trace; afterwards it has a sequence number, and must complete or fail the mesh.
"""

import math
from collections.abc import Sequence
from types import TracebackType
from typing import Final, Self

import attrs
import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._errors import PeerClosed
from .._tag import Tag, locate, spell
from .._wire.base import Payload
from .channel import Channel
from .core import Engine
from .mismatch import explain_mismatch
from .waiting import Route, Wait
from .writer import Message, Outgoing

#: Seconds without progress after which a call looks for a deadlock.
PROBE_DELAY: Final = 1.0

#: Each payload, with the channels on which it goes.
Sends = Sequence[tuple[Payload, Sequence[Channel]]]


@attrs.frozen
class Signature:
    """A call's tag, less the sequence number, and its encoding. Groups reuse these."""

    tag: Tag
    encoded: bytes


class Call(Wait):
    __slots__ = (
        "_borrowed",
        "_signature",
        "deadline",
        "engine",
        "happened",
        "lane",
        "missing",
        "probes",
        "relayed",
        "sequence",
        "unsent",
    )

    def __init__(self, engine: Engine, lane: Route, signature: Signature) -> None:
        Wait.__init__(self)
        self.engine, self.lane, self._signature = engine, lane, signature
        self.sequence = lane.sequences.get(signature.tag.group, 0) + 1
        self.happened = False
        #: Whether members wait on each other through others, so that `awaited` is only a part.
        self.relayed = False
        #: Peers whose frame has not come, and messages that are not yet with the kernel.
        self.missing: Sequence[Channel] = ()
        self.unsent: Sequence[tuple[Channel, Outgoing]] = ()
        #: Once it has stood still long enough: the latest probe's serial, by the rank that sent it.
        self.probes: dict[int, int] | None = None
        #: The caller's deadline when the call last went to sleep.
        self.deadline = math.inf
        self._borrowed: Sequence[memoryview] = ()

    @property
    def tag(self) -> Tag:
        return attrs.evolve(self._signature.tag, sequence=self.sequence)

    def awaited(self) -> list[int]:
        unsent = (channel for channel, outgoing in self.unsent if not outgoing.done)
        return sorted({channel.rank for channel in (*self.missing, *unsent)})

    def release_on_exit(self, view: memoryview) -> None:
        """A traceback would otherwise keep the view, and its owner could not resize its buffer."""
        self._borrowed = [*self._borrowed, view]

    @enable_ki_protection
    def __enter__(self) -> Self:
        waits = self.lane.waits
        if waits and not self.engine.closed:
            raise trio.BusyResourceError(
                f"another task is in {spell(next(iter(waits)).tag)}, so {self.tag.kind}"
                f"{locate(self.tag)} cannot start: a lane carries one call at a time. "
                "Give each concurrent task its own with group.on_lane(name)"
            )
        waits[self] = None
        return self

    @enable_ki_protection
    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        lane = self.lane
        del lane.waits[self]
        if kind is not None:
            self._withdraw()
        for view in self._borrowed:
            view.release()
        if kind is not None:
            if not self.happened:
                return
            self.engine.abandon(self.tag, self.awaited(), relayed=self.relayed)
        tag = self._signature.tag
        lane.sequences[tag.group] = self.sequence
        lane.calls += 1
        self.engine.recent.append((tag, self.sequence))

    @enable_ki_protection
    async def exchange(self, sends: Sends, sources: Sequence[Channel]) -> dict[int, bytes]:
        """Send each payload to its channels, and return one frame from each source, by rank."""
        engine = self.engine
        if engine.closed or engine.suspects:
            await (engine.evict() if self.happened else engine.refuse())
        self.missing = sources
        # A call that has only to pass its result on may as well do that as be abandoned.
        if sources or not self.happened:
            await checkpoint_if_cancelled()
        if self.relayed:
            # Which members send first depends on the algorithm; what a cancellation does must not.
            self.happened = True

        for payload, targets in sends:
            message = Message(
                engine.wire, self.lane.key, self._signature.encoded, self.sequence, payload
            )
            for channel in targets:
                outgoing = channel.send(message, self)
                if outgoing is None:
                    self.happened = True
                else:
                    self.unsent = [*self.unsent, (channel, outgoing)]

        parts: dict[int, bytes] = {}
        started = engine.now()
        if self._collect(parts, started):
            await cancel_shielded_checkpoint()
            return parts
        if engine.poller.enabled and not self.unsent and engine.poller.poll(self.missing):
            # The receive tasks run in the next turn, either before this task or after it.
            for _ in range(2):
                await cancel_shielded_checkpoint()
                if engine.closed:
                    await engine.evict()
                if self._collect(parts, started):
                    self.lane.waited += engine.now() - started
                    return parts
        await self._sleep_until_done(parts, started)
        return parts

    def _collect(self, parts: dict[int, bytes], started: float) -> bool:
        """Take the frames that are here, in any order, and say whether the exchange is done."""
        missing = []
        waited = None
        for channel in self.missing:
            if not channel.ready:
                missing.append(channel)
                continue
            signature, sequence, parts[channel.rank] = channel.take()
            self.happened = True
            if signature != self._signature.encoded or sequence != self.sequence:
                raise self.engine.failing(
                    explain_mismatch(self.engine, self.tag, channel, signature, sequence)
                )
            if waited is None:
                waited = self.engine.now() - started
            channel.waited += waited
        self.missing = missing
        if self.unsent:
            self._forget_sent(started)
        return not missing and not self.unsent

    def _forget_sent(self, started: float) -> None:
        for channel, outgoing in self.unsent:
            self.happened |= outgoing.started
            if outgoing.done and self._signature.tag.root is not None:
                # Only where no frame comes back, whose wait would count the same time again.
                channel.waited += self.engine.now() - started
        self.unsent = [pair for pair in self.unsent if not pair[1].done]

    async def _sleep_until_done(self, parts: dict[int, bytes], started: float) -> None:
        engine = self.engine
        engine.watch(self)
        self.deadline = trio.current_effective_deadline()
        taken = None
        try:
            while True:
                self._check_peers()
                if taken != len(parts):
                    taken = len(parts)
                    self._restart_probe_timer()
                try:
                    await self.sleep()
                except trio.Cancelled:
                    # If all that was needed came in the same instant, nothing need be abandoned.
                    if engine.closed or not self._complete_anyway(parts, started):
                        raise
                    return
                if engine.closed:
                    await engine.evict()
                if self._collect(parts, started):
                    return
        finally:
            self.probe_at, self.probes = math.inf, None
            self.lane.waited += engine.now() - started

    def _complete_anyway(self, parts: dict[int, bytes], started: float) -> bool:
        self._forget_sent(started)
        return self.happened and self._collect(parts, started)

    def _check_peers(self) -> None:
        peers = self.engine.peers
        needed = [*self.missing]
        for channel, _ in self.unsent:
            # A finished rank still reads, on the native wire, but returns no more credit.
            if channel.blocked or not self.engine.wire.has_control:
                needed.append(channel)
        for channel in needed:
            if peers[channel.rank].finished:
                raise self.engine.failing(PeerClosed(channel.rank, self.tag))

    def moved(self) -> None:
        self._restart_probe_timer()
        self.wake()

    def _restart_probe_timer(self) -> None:
        if self.engine.wire.has_control:
            self.probe_at, self.probes = self.engine.now() + PROBE_DELAY, None
            self.engine.alarm.ring_by(self.probe_at)

    def _withdraw(self) -> None:
        for channel, outgoing in self.unsent:
            self.happened |= outgoing.started
            if not outgoing.done:
                channel.withdraw(outgoing)
