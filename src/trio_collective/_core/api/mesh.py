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
from .objects import Coder, check_trust
from .seat import Seat, open_route
from .statistics import MeshStatistics, snapshot

_SEATS_KEPT: Final = 256


class Mesh:
    """One rank's connections to all the others: a nursery that spans processes.

    Get one from `join_mesh`, `open_mesh` or `wrap_streams`. Its block ends normally only when
    every rank's does. When any rank fails, the block is cancelled on every rank, and every
    waiting call raises `CollectiveErrorGroup`.

    Collectives are methods of a `Group`, such as `world`. Messages between two ranks go through a
    `Mailbox`.
    """

    def __init__(self, engine: Engine, *, strangers_can_join: bool = False) -> None:
        self._engine, self._strangers_can_join = engine, strangers_can_join
        self._request_stop: Callable[[], None] = engine.session.stop.request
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
        """This process's rank, from 0 to `size - 1`."""
        return self._engine.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._engine.size

    @property
    def world(self) -> Group:
        """The group of all ranks, whose id is 0."""
        return self._world

    @property
    def failure(self) -> CollectiveErrorGroup | None:
        """The error group that ended the mesh, or None if it has not failed."""
        return self._engine.state.failure

    @property
    def stop_requested(self) -> bool:
        """Whether this rank has requested a stop, or has heard that another has.

        Ranks hear at different moments, so this cannot decide a last round. `Group.ticks` can.
        """
        return self._engine.session.stop.requested

    def group(self, id: int | str, ranks: Iterable[int], *, codec: Codec | None = None) -> Group:
        """Return the group of these ranks. Only its members call this, and it sends nothing.

        Args:
            id: An int or a string that all members use. Asking for the same id again continues
                that group's order of calls. Groups with no rank in common may share an id.
            ranks: The members' ranks in the mesh, in member order.
            codec: The codec for the group's `_object` calls, in place of `Settings.codec`.

        Raises:
            InvalidGroup: The ranks repeat, are not of this mesh or lack this rank, or the id
                already stands for other ranks.
        """
        id, members, coder = as_key(id, "a group's id"), self._check(ranks), self._coder(codec)
        self._engine.session.check_group_id(id)
        known = self._members.setdefault(id, self._lists.setdefault(members, members))
        if known != members:
            which = "group 0, the world," if id == 0 else f"group {id!r}"
            raise InvalidGroup(f"{which} has ranks {list(known)}, not {list(members)}")
        return Group(self._seat(id, DEFAULT_LANE), coder, functools.partial(self._seat, id))

    def mailbox(self, name: str, *, codec: Codec | None = None) -> Mailbox:
        """Return the mailbox of this name. This sends nothing, and mail that came earlier is kept.

        Args:
            name: Ranks that ask for the same name get the same mailbox.
            codec: The codec for its messages, in place of `Settings.codec`.

        Raises:
            ValueError: This rank has too many lanes and mailboxes, or the wire is
                `Wire.TS_COLLECTIVE`.
        """
        name, coder = as_name(name, "a mailbox's name"), self._coder(codec)
        if name not in self._mail:
            route = open_route(self._engine, MAILBOX + name.encode(), "mailboxes")
            self._mail[name] = self._engine.open_mail(route)
        return Mailbox(name, self.size, self._mail[name], coder)

    def request_stop(self) -> None:
        """Ask every rank to stop, so that `Group.ticks` ends and `wait_stop_requested` returns.

        It cancels nothing, and may be called any number of times, from any thread or signal
        handler.

        Raises:
            ValueError: The wire is `Wire.TS_COLLECTIVE`.
        """
        self._engine.session.require("stop requests")
        self._request_stop()

    async def wait_stop_requested(self) -> None:
        """Wait until any rank has called `request_stop`. It is safe to cancel.

        Raises:
            CollectiveErrorGroup: The mesh has failed.
            ValueError: The wire is `Wire.TS_COLLECTIVE`.
        """
        self._engine.session.require("stop requests")
        await self._engine.session.stop.wait()

    def statistics(self) -> MeshStatistics:
        """Return a snapshot of this rank's traffic, waits and recent calls. It sends nothing."""
        return snapshot(self._engine)

    def _coder(self, codec: Codec | None) -> Coder:
        settings = self._engine.settings
        if codec is None:
            codec = settings.codec
        else:
            check_trust(codec, strangers_can_join=self._strangers_can_join)
        return Coder(self._engine.state, codec, settings.max_payload)

    def _new_seat(self, id: int | str, lane: bytes) -> Seat:
        return Seat(self._engine, id, self._members[id], open_route(self._engine, lane, "lanes"))

    def _check(self, ranks: Iterable[int]) -> tuple[int, ...]:
        if isinstance(ranks, str | bytes | set | frozenset) or not isinstance(ranks, Iterable):
            raise TypeError(f"ranks must be a list of ints in member order, not {ranks!r}")
        # Each is checked as it comes, since a range or an iterator can be longer than memory.
        members: dict[int, None] = {}
        for given in ranks:
            rank = as_int(given, "a rank")
            if not 0 <= rank < self.size:
                raise InvalidGroup(f"{rank} is no rank of this mesh of {self.size}")
            if rank in members:
                raise InvalidGroup(f"rank {rank} is in {[*members, rank]} twice")
            members[rank] = None
        if self.rank not in members:
            raise InvalidGroup(f"this rank, {self.rank}, is not among {list(members)}")
        return tuple(members)


def on_stop_request(mesh: Mesh, callback: Callable[[], None]) -> Callable[[], None]:
    """Have `mesh.request_stop()` call `callback` in place of its own work, on the caller's thread.

    Returns:
        The function that does ask this mesh's ranks to stop.
    """
    mesh._request_stop = callback
    return mesh._engine.session.stop.request
