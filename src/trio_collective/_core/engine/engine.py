"""The parts of one mesh, wired together. The connecting code and the API each hold this object."""

from collections.abc import Awaitable, Callable, Iterable, Sequence

import trio

from ..errors import Cause
from ..links.fork import disown_in_children
from ..links.linker import Linker
from ..links.polling import Poller
from ..settings import Settings, Wire
from ..tag import Tag
from ..wire.hello import Hello
from .blame import retell
from .call import Plan
from .channel import Inbox
from .hooks import identity, whereabouts
from .mail import MailEnd
from .names import RankNames
from .native import NativeSession
from .peer import Peer, Peers
from .session import BareSession, Session
from .state import State
from .waits import Route, Waits

#: Starts a named task that lasts until the mesh has closed.
Spawn = Callable[[str, Callable[[], Awaitable[None]]], None]


class Engine:
    """Builds the parts. Its one choice is the kind of session, which follows from the wire."""

    def __init__(
        self, rank: int, size: int, settings: Settings, spawn: Spawn, numbers: Sequence[int] | None
    ) -> None:
        self.rank, self.size, self.settings, self._spawn = rank, size, settings, spawn
        self.names = RankNames(rank, whereabouts(), numbers)
        self.places = self.names.places
        self.waits = Waits(settings.stall_warning)
        self.state = State(rank, self.names, self.waits.wake_all)
        self.peers = Peers(rank, size)
        native = settings.wire is Wire.NATIVE
        session = NativeSession if native else BareSession
        self.session: Session = session(settings, self.state, self.waits, self.peers)
        self.linker = Linker(
            rank,
            size,
            host=self.places[rank][0],
            shared_memory=native and settings.shared_memory,
            simulated=identity.get() is not None,
        )
        disown_in_children(self.state)

    # For connecting

    def hello(self, attempt: str) -> Hello:
        """What this rank says of itself in a handshake."""
        host, pid = self.places[self.rank]
        limits = (self.settings.window, self.settings.max_payload)
        abilities = (self.linker.features, self.linker.process)
        return Hello(self.rank, self.size, attempt, host, pid, *limits, *abilities)

    def attach(
        self, rank: int, stream: trio.abc.Stream, hello: Hello | None, round_trip: float = 0.0
    ) -> None:
        """Take over a connection whose handshake is done. The crate's wire has no `hello`."""
        if hello is not None:
            self.places[rank] = (hello.host, hello.pid)
            self.session.relay_limit = min(self.session.relay_limit, hello.max_payload)
        link, window = self.linker.open(rank, stream, hello), hello.window if hello else 0
        peer = self.peers[rank] = Peer(self.session, rank, link, window, round_trip)
        self._spawn(f"receive from rank {rank}", peer.receive)
        self._spawn(f"send to rank {rank}", peer.send)
        self.peers.changed()

    def fail(self, *causes: Cause) -> None:
        self.state.fail(*causes)

    def fail_as_told(self, sender: int, causes: Iterable[Cause]) -> None:
        """Fail for the causes that another rank has reported during a handshake."""
        self.fail(*(retell(cause, sender, self.peers, self.waits) for cause in causes))

    # For calls

    def poller_for(self, ranks: Iterable[int]) -> Poller | None:
        links = {rank: self.peers[rank].link for rank in ranks if rank != self.rank}
        return self.linker.poller_for(links)

    def plan(self, tag: Tag, lane: Route, poller: Poller | None) -> Plan:
        return Plan(tag, lane, self.session.wire, self.state, self.waits, poller)

    def open_mail(self, route: Route) -> MailEnd:
        own = self.session.mailboxes[route] = Inbox(self.rank, route, self.settings.window)
        channels = [self.peers[rank].channel(route.key) for rank in sorted(self.peers)]
        poller = self.poller_for(self.peers)
        return MailEnd(own, channels, self.session.wire, self.state, self.waits, poller)
