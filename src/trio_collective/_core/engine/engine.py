"""The parts of one mesh, wired together, as the layers above hold them. It decides nothing."""

import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager

import trio

from ..._text import name_ranks
from ..links.base import Link
from ..links.fork import disown_in_children
from ..links.polling import Poller, count_rivals
from ..links.shared import moving
from ..links.streams import open_link
from ..settings import Settings, Wire
from ..tag import Tag, spell
from ..wire.control import Cause
from ..wire.hello import SHARED_MEMORY, Hello
from .blame import retell
from .call import Call, Plan
from .channel import Inbox
from .hooks import whereabouts
from .mail import MailEnd
from .native import NativeSession
from .peer import Peer, Peers
from .session import BareSession, Session
from .state import State
from .waits import Route, Waits

#: Starts a named task that lasts until the mesh has closed.
Spawn = Callable[[str, Callable[[], Awaitable[None]]], None]


class Engine:
    def __init__(self, rank: int, size: int, settings: Settings, spawn: Spawn) -> None:
        self.rank, self.size, self.settings, self._spawn = rank, size, settings, spawn
        #: Each rank's host name and process id.
        self.places = {rank: whereabouts()}
        self.waits = Waits(settings.stall_warning)
        self.state = State(rank, self.places, self.waits.wake_all)
        self.peers = Peers(rank, size)
        native = settings.wire is Wire.NATIVE
        session = NativeSession if native else BareSession
        self.session: Session = session(settings, self.state, self.waits, self.peers)
        self.neighbourhood = moving.Neighbourhood(size)
        #: What this rank's hello lists.
        self.features = (SHARED_MEMORY,) * (native and settings.shared_memory and moving.POSSIBLE)
        self._poller: Poller | None = None
        disown_in_children(self.state)

    # For connecting

    def attach(
        self, rank: int, stream: trio.abc.Stream, hello: Hello | None, round_trip: float = 0.0
    ) -> None:
        """Take over a connection whose handshake is done."""
        link: Link | None = None
        if hello is not None:
            self.places[rank] = (hello.host, hello.pid)
            self.session.relay_limit = min(self.session.relay_limit, hello.max_payload)
            both_allow = SHARED_MEMORY in self.features and SHARED_MEMORY in hello.features
            if both_allow and self.on_one_host((self.rank, rank)):
                link = moving.MovingLink(stream, self.neighbourhood, lower=self.rank < rank)
        window = hello.window if hello else 0
        peer = Peer(self.session, rank, link or open_link(stream), window, round_trip)
        self.peers[rank] = peer
        self._spawn(f"receive from rank {rank}", peer.receive)
        self._spawn(f"send to rank {rank}", peer.send)
        self.peers.changed()

    def fail(self, *causes: Cause) -> None:
        self.state.fail(*causes)

    def fail_as_told(self, sender: int, causes: Iterable[Cause]) -> None:
        self.fail(*(retell(cause, sender, self.peers, self.waits) for cause in causes))

    # For calls

    def on_one_host(self, ranks: Iterable[int]) -> bool:
        """Each of them finds the same, having heard the others' hosts."""
        return len({self.places[r][0] if r in self.places else r for r in ranks}) == 1

    def poller_for(self, ranks: Iterable[int]) -> Poller | None:
        """Virtual time stands still during a poll, and a peer in this process needs no waking."""
        here = self.places[self.rank]
        for rank in ranks:
            if rank != self.rank and (
                not self.peers[rank].link.pollable or self.places.get(rank) == here
            ):
                return None
        if self._poller is None:
            others = (place for rank, place in self.places.items() if rank != self.rank)
            self._poller = Poller(count_rivals([pid for host, pid in others if host == here[0]]))
        return self._poller

    def plan(self, tag: Tag, lane: Route, poller: Poller | None) -> Plan:
        return Plan(tag, lane, self.session.wire, self.state, self.waits, poller)

    def open_mail(self, route: Route) -> MailEnd:
        own = Inbox(self.rank, route, self.settings.window)
        self.session.own_inboxes.append(own)
        channels = [self.peers[rank].channel(route.key) for rank in sorted(self.peers)]
        poller = self.poller_for(self.peers)
        return MailEnd(own, channels, self.session.wire, self.state, self.waits, poller)

    # For the test harness

    @property
    def entered(self) -> trio.Event:
        return self.state.entered

    @property
    def closed(self) -> bool:
        return self.state.closed

    def describe(self) -> str:
        if not self.entered.is_set():
            return f"connecting, not yet to {name_ranks(self.peers.unconnected())}"
        waits = [
            spell(wait.tag) + (f", for {name_ranks(wait.awaited())}" if wait.awaited() else "")
            for wait in self.waits
        ]
        if waits:
            return "waiting in " + "; and in ".join(waits)
        recent = self.waits.recent_calls()
        return f"in no call; its last was {spell(recent[-1])}" if recent else "in no call yet"

    @contextmanager
    def stall_timer_paused(self) -> Iterator[None]:
        alarm, deadline = self.waits.alarm, self.waits.alarm.deadline
        alarm.set(min((w.probe_at for w in self.waits if isinstance(w, Call)), default=math.inf))
        try:
            yield
        finally:
            alarm.set(deadline)
