"""The state that a mesh's tasks share, and the one way in which it fails.

Invariants:
- The first failure stands. From then on `closed` is set, and no call starts.
- Failing wakes the waiting calls before it cancels the scope, so they raise the error group.
- No call sleeps once `closed` is set.
- A suspect always leads to a failure. Calls that start meanwhile wait for it.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Final, NoReturn

import attrs
import trio

from .._errors import (
    Abandoned,
    CollectiveErrorGroup,
    ConnectTimeout,
    PeerClosed,
    TransportError,
    situate,
)
from .._settings import Settings, Wire
from .._tag import Tag, spell
from .._text import name_ranks
from .._wire.base import Format
from .._wire.control import Cause, Control, Stop
from .._wire.hello import Hello
from .._wire.limits import MAX_ROUTES, WireError
from .._wire.native import NativeFormat
from .._wire.ts import TsFormat
from .channel import Inbox
from .fork import disown_in_children
from .hooks import whereabouts
from .link import open_link
from .peer import Peer
from .polling import Poller
from .waiting import Alarm, Route, Wait

logger: Final = logging.getLogger("trio_collective")
# Otherwise the logging module would print our warnings itself.
logger.addHandler(logging.NullHandler())

_RECENT_CALLS: Final = 6
#: Bounds the reading that is done before a closed connection is blamed.
_SETTLING_ROUNDS: Final = 64
_NOTICE_WHILE_FORMING: Final = 0.5


class Engine:
    def __init__(self, rank: int, size: int, settings: Settings, nursery: trio.Nursery) -> None:
        self.rank, self.size, self.settings, self._nursery = rank, size, settings, nursery
        self.wire: Format = NativeFormat() if settings.wire is Wire.NATIVE else TsFormat()
        self.now = trio.lowlevel.current_clock().current_time
        self.peers: dict[int, Peer] = {}
        self.places = {rank: whereabouts()}
        self.routes: dict[bytes, Route] = {}
        #: Mail from this rank to itself.
        self.own_inboxes: list[Inbox] = []
        #: The least `max_payload` of any rank, for choices that all must make alike.
        self.common_max_payload = settings.max_payload
        #: The last calls that happened, each as its tag and its sequence number.
        self.recent: deque[tuple[Tag, int]] = deque(maxlen=_RECENT_CALLS)
        self.handlers: dict[type, Callable[[Peer, Any], None]] = {Stop: self._on_stop}
        self.alarm, self.poller = Alarm(), Poller()
        #: While connecting: the error that there would be if time ran out now.
        self.holdup: Callable[[], ConnectTimeout] = lambda: ConnectTimeout(self.unconnected())

        #: Around the body. A failure cancels it.
        self.scope = trio.CancelScope()
        #: A deadline this late, or later, is not one that the body could outlive.
        self.outer_deadline = trio.current_effective_deadline()
        self.entered, self.body_ended = trio.Event(), trio.Event()
        #: Set when the mesh has failed, or has ended well.
        self.decided = trio.Event()
        self.stop_requested = False
        self.closed = False
        #: Whether the peers have been told that the body has ended normally.
        self.finished = False
        self.causes: tuple[Cause, ...] = ()
        self.failure: CollectiveErrorGroup | None = None
        #: Set if the failure is this rank's own cancelled call.
        self.abandoned: Abandoned | None = None
        self.abandoned_relayed = False
        #: Waits that are on no route: for the other ranks to finish, or for a stop.
        self.other_waits: dict[Wait, None] = {}
        #: Connections that have ended, by rank, while the others are read for an earlier cause.
        self.suspects: dict[int | None, PeerClosed | TransportError] = {}

        self._peer_changes = trio.lowlevel.ParkingLot()
        self._task_scopes: list[trio.CancelScope] = []
        self._forked = False
        disown_in_children(self)

    # Tasks and peers

    def spawn(self, name: str, task: Callable[..., Any], *args: object) -> None:
        """Start a task that outlives a cancelled body, until `stop_tasks`."""
        scope = trio.CancelScope(shield=True)
        self._task_scopes.append(scope)
        self._nursery.start_soon(_run_in, scope, task, args, name=f"rank {self.rank}: {name}")

    def stop_tasks(self) -> None:
        for scope in self._task_scopes:
            scope.cancel()

    def attach(self, rank: int, stream: trio.abc.Stream, hello: Hello | None) -> None:
        """Take over a connection whose handshake is done."""
        if hello is not None:
            self.places[rank] = (hello.host, hello.pid)
            self.common_max_payload = min(self.common_max_payload, hello.max_payload)
        peer = self.peers[rank] = Peer(self, rank, open_link(stream), hello.window if hello else 0)
        self.spawn(f"receive from rank {rank}", peer.receive)
        self.spawn(f"send to rank {rank}", peer.send)
        self.peer_changed()

    def unconnected(self) -> tuple[int, ...]:
        return tuple(r for r in range(self.size) if r != self.rank and r not in self.peers)

    def peer_changed(self) -> None:
        if self._peer_changes:
            self._peer_changes.unpark_all()

    async def wait_for_peers(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._peer_changes.park()

    def tell_all(self, message: Control) -> None:
        for peer in self.peers.values():
            peer.writer.send_control(message)

    def dispatch(self, peer: Peer, message: Control) -> None:
        self.handlers[type(message)](peer, message)

    # Routes and waits

    def route(self, key: bytes) -> Route:
        route = self.routes.get(key)
        if route is None:
            if len(self.routes) >= MAX_ROUTES:
                raise WireError(f"more lanes and mailboxes than the limit of {MAX_ROUTES}")
            route = self.routes[key] = Route(key)
        return route

    def waits(self) -> list[Wait]:
        return [*self.other_waits, *(w for route in self.routes.values() for w in route.waits)]

    def wake_all(self) -> None:
        for wait in self.waits():
            wait.wake()

    def watch(self, wait: Wait) -> None:
        """Have the watchdog look at a wait that is about to sleep."""
        if wait.since == math.inf:
            wait.since = self.now()
            if not wait.quiet:
                self.alarm.ring_by(wait.since + self.settings.stall_warning)

    def recent_calls(self) -> tuple[Tag, ...]:
        return tuple(attrs.evolve(tag, sequence=sequence) for tag, sequence in self.recent)

    # Stopping

    @trio.lowlevel.enable_ki_protection
    def request_stop(self) -> None:
        # Also while this rank waits at the end of its block, perhaps for that very stop.
        if not (self.stop_requested or self.decided.is_set() or self._forked):
            self.tell_all(Stop())
        self._on_stop()

    def _on_stop(self, *_: object) -> None:
        self.stop_requested = True
        for wait in self.other_waits:
            wait.wake()

    # Failing

    def record(self, *causes: Cause) -> None:
        """Make `causes` the mesh's failure, without interrupting anyone yet."""
        self.causes = tuple(situate(cause, self.rank, self.places) for cause in causes)
        self.failure, self.closed = self.error(), True
        self.decided.set()

    def fail(self, *causes: Cause) -> None:
        if not self.decided.is_set():
            self.record(*causes)
            self.interrupt()

    def abandon(self, tag: Tag, waiting_for: list[int], *, relayed: bool) -> None:
        """Fail the mesh for a cancelled call, but leave the interrupting to the herald.

        Cancelling the scope now would carry the `Cancelled` past the caller's own scope, and
        its `fail_after` would never raise.
        """
        if not self.decided.is_set():
            self.abandoned = Abandoned(self.rank, tag, tuple(sorted(waiting_for)))
            self.abandoned_relayed = relayed
            self.record(self.abandoned)

    def interrupt(self) -> None:
        self.wake_all()
        self.scope.cancel()

    async def suspect(self, cause: PeerClosed | TransportError) -> None:
        """Blame a connection that ended, unless what the others hold gives an earlier cause."""
        settling = bool(self.suspects)
        self.suspects.setdefault(cause.rank, cause)
        if settling:
            return
        peer = self.peers.get(-1 if cause.rank is None else cause.rank)
        if self.wire.has_control and peer is not None and not peer.ready and not peer.lost:
            # A rank that hears of a failure in mid-handshake hangs up without passing it on.
            with trio.move_on_after(_NOTICE_WHILE_FORMING):
                await self.decided.wait()
        before = None
        for _ in range(_SETTLING_ROUNDS):
            progress = len(self.suspects) + sum(p.link.bytes_read for p in self.peers.values())
            if progress == before or self.decided.is_set():
                break
            before = progress
            await let_others_run(4)
        self.fail(*sorted(self.suspects.values(), key=lambda suspect: suspect.rank or 0))

    def error(self) -> CollectiveErrorGroup:
        """A new group of the same causes, since each task gives its own a traceback."""
        what = "failed" if self.entered.is_set() else "could not be formed"
        return CollectiveErrorGroup(f"rank {self.rank}'s mesh {what}", self.causes)

    def failing(self, cause: Cause) -> CollectiveErrorGroup:
        """Fail the mesh, and return what the call that found the cause should raise."""
        self.fail(cause)
        return self.error()

    async def start_call(self) -> None:
        if self.closed or self.suspects:
            await self.refuse()
        await trio.lowlevel.checkpoint_if_cancelled()

    async def refuse(self) -> NoReturn:
        """End a call that starts on a closed mesh."""
        if not self._forked:
            await trio.lowlevel.checkpoint_if_cancelled()
            await self._await_verdict()
            if self.failure is not None:
                self.interrupt()
            await trio.lowlevel.checkpoint()
        raise self._why_closed()

    async def evict(self) -> NoReturn:
        """End a call that was waiting when the mesh closed."""
        await self._await_verdict()
        if not self.scope.cancel_called:
            # What cancelled another call may have cancelled this one too, and must see it.
            await trio.lowlevel.checkpoint_if_cancelled()
        raise self._why_closed()

    async def _await_verdict(self) -> None:
        """New traffic would keep `suspect` reading, and so put the failure off."""
        if not self.closed:
            with trio.CancelScope(shield=True):
                await self.decided.wait()

    def _why_closed(self) -> Exception:
        if self._forked:
            return trio.ClosedResourceError("a mesh cannot be used in a forked child")
        if self.failure is not None:
            return self.error()
        return trio.ClosedResourceError("this mesh's block has ended")

    def disown(self) -> None:
        self._forked = self.closed = True

    # For the test harness

    def describe(self) -> str:
        if not self.entered.is_set():
            return f"connecting, not yet to {name_ranks(self.unconnected())}"
        waits = [
            f"{spell(wait.tag)}, for {name_ranks(wait.awaited())}"
            if wait.awaited()
            else spell(wait.tag)
            for wait in self.waits()
        ]
        if waits:
            return "waiting in " + "; and in ".join(waits)
        recent = self.recent_calls()
        return f"in no call; its last was {spell(recent[-1])}" if recent else "in no call yet"

    @contextmanager
    def stall_timer_paused(self) -> Iterator[None]:
        deadline = self.alarm.deadline
        self.alarm.set(min((wait.probe_at for wait in self.waits()), default=math.inf))
        try:
            yield
        finally:
            self.alarm.set(deadline)


@trio.lowlevel.enable_ki_protection
async def _run_in(
    scope: trio.CancelScope, task: Callable[..., Any], args: tuple[object, ...]
) -> None:
    with scope:
        await task(*args)


async def let_others_run(turns: int) -> None:
    for _ in range(turns):
        await trio.lowlevel.cancel_shielded_checkpoint()
