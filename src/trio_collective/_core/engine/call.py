"""The one primitive under every collective: hold a lane, and exchange frames under one tag.

A collective is a `with call:` block. It first checks and encodes its arguments, and then makes
one `exchange` or several. How the block ends decides what becomes of the call's place in its
group's order:

- If it ends normally, the call has used its place.
- If it raises before the first exchange, the call was *refused*. It uses up its place all the
  same, since the other members may have made it, and this rank's next call must not be taken for
  that one.
- If it is cancelled before anything has been sent or taken, the call did not happen.
- If it stops at any later point, the other members have seen half a call, so the mesh fails.

A small exchange starts no task and no timer. The caller writes its frames to the links itself,
before it first yields. It then polls briefly while the receive tasks run, and sleeps only if its
peers are late.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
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
from .mismatch import explain_mismatch, with_other_numbers
from .state import State
from .waits import Route, Wait, Waits
from .writer import SMALL, Outgoing, Parcel

#: Seconds without progress after which a call looks for a deadlock.
PROBE_DELAY: Final = 1.0
_VARIANTS_KEPT: Final = 256
_REFUSAL_NOTE: Final = (
    "Nothing was sent, but the call has used up its place in the group's order. Unless every "
    "member refused it too, the next call fails with Desync. A call with a new int label, such "
    "as the step's number, can be tried again."
)

#: Each payload, with the channels on which it goes.
Sends = Sequence[tuple[Payload, Sequence[Channel]]]


class Plan:
    """All that is the same each time a group makes one kind of call, so that it is made once.

    The label is left out, because it may be new on every call.
    """

    def __init__(
        self, tag: Tag, lane: Route, wire: Format, state: State, waits: Waits, poller: Poller | None
    ) -> None:
        self.tag, self.lane, self.wire = tag, lane, wire
        self.state, self.waits, self.poller = state, waits, poller
        self.signature = wire.signature(tag)
        #: The plans for this kind of call with a root, an operator, a dtype or a shape.
        self.variants: dict[Hashable, Plan] = {}
        #: The label of the last call of this kind that had one and used its place.
        self.last_label: int | str | None = None


class Call(Wait):
    """One collective on this rank.

    It takes a frame only to compare the frame's signature and sequence number with its own. Once
    it has exited, nothing in the engine refers to the caller's buffers.
    """

    __slots__ = (
        "_actions",
        "_bare",
        "_borrowed",
        "_last",
        "_messages",
        "_refused",
        "_signature",
        "communicated",
        "label",
        "missing",
        "mixed_numbers",
        "plan",
        "probe_at",
        "probes",
        "sequence",
        "since",
        "unsent",
    )

    def __init__(self, plan: Plan, label: int | str | None) -> None:
        self.plan = self._bare = plan
        self.label = label
        self._task = None
        self.quiet = self._refused = False
        #: Empty until the first exchange begins.
        self._signature = b""
        #: How many messages it has set out to send or take, in all its exchanges.
        self._messages = 0
        #: Those of them whose frame has not come, and those that have yet to leave the process.
        self.missing: Sequence[Channel] = ()
        self.unsent: Sequence[tuple[Channel, Outgoing]] = ()
        #: Set after the last exchange, by a call whose arithmetic may raise without harm.
        self.communicated = False
        #: Whether a peer has passed Python floats where this rank passed ints, or the reverse.
        self.mixed_numbers = False
        #: The rank that it waited for last.
        self._last: int | None = None
        self._borrowed: Sequence[memoryview] = ()
        #: When it is next worth looking for a deadlock that it is part of.
        self.probe_at = math.inf
        #: Once it has stood still long enough: the latest probe's serial, by the rank that sent it.
        self.probes: dict[int, int] | None = None

    @property
    def tag(self) -> Tag:
        tag = self.plan.tag
        return attrs.evolve(tag, sequence=self.sequence, label=self.label, refused=self._refused)

    @property
    def happened(self) -> bool:
        """Whether it has taken a frame or begun to send one, and so cannot be taken back."""
        untouched = len(self.missing) + sum(not outgoing.started for _, outgoing in self.unsent)
        return self._messages > untouched

    def awaited(self) -> list[int]:
        unsent = (channel for channel, outgoing in self.unsent if not outgoing.done)
        return sorted({channel.rank for channel in (*self.missing, *unsent)})

    def describe(
        self,
        root: int | None,
        op: str | None = None,
        dtype: str | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        """Add what else the members must agree on. Call it at most once, before any exchange.

        Raises:
            ValueError: The wire cannot carry such a call.
        """
        bare, key = self._bare, (root, op, dtype, shape)
        plan = bare.variants.get(key)
        if plan is None:
            if len(bare.variants) >= _VARIANTS_KEPT:
                bare.variants.clear()
            tag = bare.tag
            tag = Tag(tag.kind, tag.group, 0, tag.members, root, op, dtype, shape, None, tag.lane)
            plan = Plan(tag, bare.lane, bare.wire, bare.state, bare.waits, bare.poller)
            bare.variants[key] = plan
        self.plan = plan

    def release_on_exit(self, view: memoryview) -> None:
        """A traceback would otherwise keep the view, and its owner could not resize its buffer."""
        self._borrowed = [*self._borrowed, view]

    def run_in_task(self, action: Callable[[], None]) -> None:
        """Have the sleeping caller do something, because only its task can see its deadline."""
        self._actions.append(action)
        self.wake()

    @enable_ki_protection
    def __enter__(self) -> Self:
        plan = self.plan
        lane = plan.lane
        self.sequence: int = lane.sequences.get(plan.tag.group, 0) + 1
        # `since` is when the present exchange began.
        self.began = self.since = plan.waits.now()
        if lane.call is None:
            lane.call = self
        elif not plan.state.closed:
            raise trio.BusyResourceError(
                f"another task is in {spell(lane.call.tag)}, so {plan.tag.kind}"
                f"{locate(plan.tag)} cannot start: a lane carries one call at a time. "
                "Give each concurrent task its own with group.on_lane(name)"
            )
        return self

    @enable_ki_protection
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        plan = self.plan
        lane, waits = plan.lane, plan.waits
        if lane.call is self:
            lane.call = None
        if error is None or self.communicated or self._end_early(error):
            lane.sequences[plan.tag.group] = self.sequence
            lane.calls += 1
            waits.recent.append(self)
            if self.label is not None:
                self._bare.last_label = self.label
        for view in self._borrowed:
            view.release()
        if waits.listeners and self._signature:
            for listener in waits.listeners:
                listener(plan.tag, self.sequence, self.began, waits.now(), self._last, self.label)

    def _end_early(self, error: BaseException) -> bool:
        """Clean up after `error`, and return whether the call has used its place."""
        if not self._signature:
            return isinstance(error, Exception) and self._refuse(error)
        for channel, outgoing in self.unsent:
            if not outgoing.done:
                channel.withdraw(outgoing)
        if happened := self.happened:
            state = self.plan.state
            state.abandon(Abandoned(state.rank, self.tag, tuple(self.awaited())))
        # Each refers to its payload, which must not live as long as this call is a recent one.
        self.unsent = ()
        return happened

    def _refuse(self, error: Exception) -> bool:
        """Return whether a refused call uses up its place, and if so, note that on `error`."""
        plan = self.plan
        # An int label tells a second try from the next step, provided that the wire carries it,
        # and that it is not a constant which the last such call had too.
        label = plan.wire.narrow(self.tag).label
        if plan.state.closed or (isinstance(label, int) and label != self._bare.last_label):
            return False
        self._refused = True
        # A codec may raise the same exception again, or one that forbids new attributes.
        with contextlib.suppress(Exception):
            if len(plan.tag.members) > 1 and _REFUSAL_NOTE not in getattr(error, "__notes__", ()):
                error.add_note(_REFUSAL_NOTE)
        return True

    @enable_ki_protection
    async def exchange(
        self, sends: Sends, sources: Sequence[Channel], commits: bool = False
    ) -> dict[int, bytes]:
        """Send each payload to its channels, and return one frame from each source, by rank.

        With `commits`, the call counts as having happened even if this sends nothing.
        """
        plan = self.plan
        state, signature = plan.state, self._signature
        self.since = plan.waits.now()
        if is_first := not signature:
            signature = plan.signature
            if self.label is not None:
                signature = plan.wire.with_label(signature, self.label)
            # The time spent on encoding is not time spent waiting for the others.
            self._signature, self.began = signature, self.since
        if state.halted:
            await (state.refuse() if is_first else state.evict())
        self.missing = sources
        self._messages += len(sources)
        # A call that has only to pass its result on may as well do that as be abandoned.
        if is_first or sources:
            await checkpoint_if_cancelled()
        self._messages += commits

        must_yield = is_first
        for payload, targets in sends:
            self._messages += len(targets)
            size = len(payload)
            if size > SMALL:
                self._send_parcel(payload, targets, b"")
                must_yield = True
                continue
            frame = plan.wire.head(plan.lane.key, signature, self.sequence, size, size) + payload
            cost = size + len(signature) + OVERHEAD
            for channel in targets:
                sent = channel.send_frame(frame, size, cost)
                if sent != len(frame):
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
            # Passing a small result on needs no turn: the call has yielded while it waited for it.
            if must_yield or sources:
                await cancel_shielded_checkpoint()
            return parts
        await self._sleep_until_done(parts)
        return parts

    def _send_parcel(self, payload: Payload, targets: Sequence[Channel], rest: bytes) -> None:
        parcel = Parcel(self.plan.lane.key, self._signature, self.sequence, payload)
        for channel in targets:
            outgoing = Outgoing(parcel, self)
            channel.send(outgoing, rest)
            if not outgoing.done:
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
            if signature != self._signature or sequence != self.sequence:
                self._check_difference(channel, signature, sequence)
            channel.waited += waited
        self.missing = missing
        if self.unsent:
            self._forget_sent(waited)
        if missing or self.unsent:
            return False
        plan.lane.waited += waited
        return True

    def _check_difference(self, channel: Channel, signature: bytes, sequence: int) -> None:
        """Fail the mesh, unless the peer's call differs only as `0` does from `0.5`."""
        plan, tag = self.plan, self.tag
        other = with_other_numbers(plan.wire.narrow(tag))
        if sequence == self.sequence and other and signature == plan.wire.signature(other):
            self.mixed_numbers = True
            return
        self.missing = ()
        found = (channel, signature, sequence)
        raise plan.state.failing(
            explain_mismatch(plan.wire, plan.state.rank, plan.waits, tag, *found)
        )

    def _forget_sent(self, waited: float) -> None:
        for channel, outgoing in self.unsent:
            if outgoing.done and self.plan.tag.root is not None:
                # Only where no frame comes back, whose wait would count the same time again.
                channel.waited += waited
        self.unsent = [pair for pair in self.unsent if not pair[1].done]

    async def _sleep_until_done(self, parts: dict[int, bytes]) -> None:
        state, waits = self.plan.state, self.plan.waits
        waits.watch(self)
        self._actions: list[Callable[[], None]] = []
        taken = None
        try:
            while not state.closed:
                self._check_peers()
                if taken != len(parts):
                    taken = len(parts)
                    self.probe_after(PROBE_DELAY)
                while self._actions:
                    self._actions.pop(0)()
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
            self._actions.clear()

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
