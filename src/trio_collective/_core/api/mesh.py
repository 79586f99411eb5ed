"""What the `async with` gives: one rank's connections to all the others."""

import functools
from collections.abc import Callable, Iterable
from typing import Final

from ..._checks import as_int
from ..._codecs import Codec
from ..engine.engine import Engine
from ..engine.mail import MailEnd
from ..errors import CollectiveErrorGroup, InvalidGroup
from ..wire.native import DEFAULT_LANE, MAILBOX
from .arguments import as_key, as_name
from .group import Group
from .mailbox import Mailbox
from .objects import Coder
from .seat import Seat, open_route
from .statistics import MeshStatistics, snapshot

_SEATS_KEPT: Final = 256


class Mesh:
    """A nursery that spans processes: its block ends normally only when every rank's does.

    Get one from `join_mesh`, `open_mesh` or `wrap_streams`.
    """

    def __init__(self, engine: Engine, check_codec: Callable[[Codec], None]) -> None:
        self._engine, self._check_codec = engine, check_codec
        self._members: dict[int | str, tuple[int, ...]] = {}
        #: One tuple for each distinct list of members, which many ids may share.
        self._lists: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._seat = functools.lru_cache(_SEATS_KEPT)(self._new_seat)
        self._mail: dict[str, MailEnd] = {}
        self._world = self.group(0, range(engine.size))

    def __repr__(self) -> str:
        return f"<Mesh, rank {self.rank} of {self.size}>"

    @property
    def rank(self) -> int:
        return self._engine.rank

    @property
    def size(self) -> int:
        return self._engine.size

    @property
    def world(self) -> Group:
        """Group 0, of all ranks."""
        return self._world

    @property
    def failure(self) -> CollectiveErrorGroup | None:
        """Why the mesh failed, if it has."""
        return self._engine.state.failure

    @property
    def stop_requested(self) -> bool:
        """Whether this rank has requested a stop, or has heard that another has."""
        return self._engine.session.stop.requested

    def group(self, id: int | str, ranks: Iterable[int], *, codec: Codec | None = None) -> Group:
        """The group `id` of these global ranks, in member order. It sends nothing.

        Only members call this. The same id again continues that group's sequence of calls.
        Groups with no rank in common may share an id.

        Raises:
            InvalidGroup: if the ranks repeat, are not of this mesh or lack this one, or if the
                id has other ranks already.
        """
        id, members, coder = as_key(id, "a group's id"), self._check(ranks), self._coder(codec)
        self._engine.session.check_group_id(id)
        known = self._members.setdefault(id, self._lists.setdefault(members, members))
        if known != members:
            which = "group 0, the world," if id == 0 else f"group {id!r}"
            raise InvalidGroup(f"{which} has ranks {list(known)}, not {list(members)}")
        return Group(self._seat(id, DEFAULT_LANE), coder, functools.partial(self._seat, id))

    def mailbox(self, name: str, *, codec: Codec | None = None) -> Mailbox:
        """The mailbox of this name. It sends nothing, and mail that came earlier is kept.

        Raises:
            ValueError: past the limit on lanes and mailboxes, or on `Wire.TS_COLLECTIVE`.
        """
        name, coder = as_name(name, "a mailbox's name"), self._coder(codec)
        if name not in self._mail:
            route = open_route(self._engine, MAILBOX + name.encode(), "mailboxes")
            self._mail[name] = self._engine.open_mail(route)
        return Mailbox(name, self.size, self._mail[name], coder)

    def request_stop(self) -> None:
        """Ask every rank to stop: `ticks` end, and `wait_stop_requested` returns.

        It cancels nothing, and may be called any number of times, from any thread or signal
        handler.

        Raises:
            ValueError: on `Wire.TS_COLLECTIVE`.
        """
        self._engine.session.require("stop requests")
        self._engine.session.stop.request()

    async def wait_stop_requested(self) -> None:
        """Wait until any rank has called `request_stop`. It is safe to cancel.

        Raises:
            CollectiveErrorGroup: if the mesh fails meanwhile.
            ValueError: on `Wire.TS_COLLECTIVE`.
        """
        self._engine.session.require("stop requests")
        await self._engine.session.stop.wait()

    def statistics(self) -> MeshStatistics:
        """A snapshot of traffic and waiting time, by peer and by lane, and of recent calls."""
        return snapshot(self._engine)

    def _coder(self, codec: Codec | None) -> Coder:
        if codec is None:
            return Coder(self._engine, self._engine.settings.codec)
        self._check_codec(codec)
        return Coder(self._engine, codec)

    def _new_seat(self, id: int | str, lane: bytes) -> Seat:
        return Seat(self._engine, id, self._members[id], open_route(self._engine, lane, "lanes"))

    def _check(self, ranks: Iterable[int]) -> tuple[int, ...]:
        if isinstance(ranks, str | bytes | set | frozenset) or not isinstance(ranks, Iterable):
            raise TypeError(f"ranks must be a list of ints in member order, not {ranks!r}")
        members = tuple(as_int(rank, "a rank") for rank in ranks)
        seen: set[int] = set()
        for rank in members:
            if not 0 <= rank < self.size:
                raise InvalidGroup(f"{rank} is no rank of this mesh of {self.size}")
            if rank in seen:
                raise InvalidGroup(f"rank {rank} is in {list(members)} twice")
            seen.add(rank)
        if self.rank not in seen:
            raise InvalidGroup(f"this rank, {self.rank}, is not among {list(members)}")
        return members


def depart(mesh: Mesh) -> None:
    """Have a normal end of this rank's block close without waiting for the other ranks.

    They carry on, and only a call that needs this rank fails. That gives up the promise that
    ending is collective, so it is only for callers that must end their meshes in any order.
    """
    mesh._engine.session.departs = True
