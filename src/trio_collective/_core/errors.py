"""The errors that end a mesh, or keep it from forming.

Each holds its facts in attributes, and builds its text from them on demand. Ranks send these
errors to each other by the names of their classes and fields, so those are part of the wire format.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, Self, TypeVar

import attrs

from .._text import name_ranks, printable
from .tag import END, MAIL_SEND, Tag, locate, spell

_E = TypeVar("_E", bound="CollectiveError")
#: The attributes of errors that hold a rank, or a tuple of ranks.
_RANK_FIELDS: Final = ("rank", "observer", "waiting_for", "missing", "cycle")


class InvalidGroup(ValueError):
    """The ranks given do not form a group, or a mesh, that this rank can be in.

    This is the caller's own mistake, so it is raised by itself and does not fail the mesh.
    """


@attrs.define(slots=False)
class CollectiveError(Exception):
    """The base class of the reasons for which a mesh fails.

    These errors are always raised inside a `CollectiveErrorGroup`. Catch them with ``except*``,
    and list them with `causes`. They can be pickled.
    """

    # `situate` sets these. They are not sent to peers, since each rank has its own.
    _here: int | None = attrs.field(default=None, init=False, repr=False)
    _places: Mapping[int, tuple[str, int]] = attrs.field(factory=dict, init=False, repr=False)
    _numbers: Mapping[int, int] | None = attrs.field(default=None, init=False, repr=False)

    @property
    def host(self) -> str | None:
        """The host name of the rank that this error is about, if known."""
        return self._places.get(getattr(self, "rank", -1), (None, None))[0]

    @property
    def pid(self) -> int | None:
        """The process id of the rank that this error is about, if known."""
        return self._places.get(getattr(self, "rank", -1), (None, None))[1]

    @property
    def culprits(self) -> tuple[int, ...]:
        """The ranks whose logs or machines to look at.

        This is the error's ``rank``, unless its class says otherwise. It is empty if the error
        points at no rank.
        """
        rank = getattr(self, "rank", None)
        return () if rank is None else (rank,)

    def renumbered(self) -> Self:
        """A copy in which each rank has the number that people know it by.

        Only the torch backend needs this: there, a mesh serves a part of a larger job.

        :meta private:
        """

        def number(rank: int) -> int:
            return (self._numbers or {}).get(rank, rank)

        def convert(value: Any, *, is_rank: bool = False) -> Any:
            match value:
                case Tag():
                    return renumber_call(value, number)
                case tuple():
                    return tuple(convert(item, is_rank=is_rank) for item in value)
                case dict():
                    return {number(rank): convert(item) for rank, item in value.items()}
                case int() if is_rank:
                    return number(value)
            return value

        fields = [field.name for field in attrs.fields(type(self)) if field.init]
        values = {f: convert(getattr(self, f), is_rank=f in _RANK_FIELDS) for f in fields}
        copy = type(self)(**values)
        copy.__cause__ = self.__cause__
        places = {number(rank): place for rank, place in self._places.items()}
        return situate(copy, convert(self._here, is_rank=True), places, numbers={})

    def _name(self, rank: int) -> str:
        return name_rank(rank, self._places)

    def _short_name(self, rank: int | None) -> str:
        if rank is None:
            return "this rank"
        return f"this rank ({rank})" if rank == self._here else f"rank {rank}"


def name_rank(rank: int, places: Mapping[int, tuple[str, int]]) -> str:
    """A rank, with its host and process id where those are known."""
    if rank not in places:
        return f"rank {rank}"
    host, pid = places[rank]
    return f"rank {rank} ({printable(host)}, pid {pid})"


def renumber_call(call: Tag, number: Callable[[int], int]) -> Tag:
    root = None if call.root is None else number(call.root)
    return attrs.evolve(call, members=tuple(map(number, call.members)), root=root)


def situate(
    error: _E,
    here: int,
    places: Mapping[int, tuple[str, int]],
    numbers: Mapping[int, int] | None = None,
) -> _E:
    """Tell an error which rank reports it, where the ranks run, and any other numbers they have."""
    error._here, error._places, error._numbers = here, places, numbers
    return error


def _table(rows: Sequence[tuple[str, str]]) -> list[str]:
    width = max((len(who) for who, _ in rows), default=0) + 1
    return [f"  {who + ':':{width}} {printable(what)}" for who, what in rows]


def _quote(text: str) -> list[str]:
    # The margin keeps a peer's lines from passing as lines of our own log.
    return [f"  | {printable(line)}" for line in text.rstrip("\n").split("\n")]


@attrs.define(slots=False)
class PeerClosed(CollectiveError):
    """A rank's connection closed, or that rank has finished and a call still needs it.

    Attributes:
        rank: The rank that has gone.
        call: The call that needs it, or `None` if its connection closed without a reason, as it
            does after a crash.
    """

    rank: int
    call: Tag | None = None

    def __str__(self) -> str:
        if self.call is None:
            return (
                f"{self._name(self.rank)} left the mesh: its connection closed without a "
                "reason, so look for a crash or a kill in its log"
            )
        return f"{self._name(self.rank)} has finished, but {spell(self.call)} still needs it"


@attrs.define(slots=False)
class PeerFailed(PeerClosed):
    """A rank's block raised an exception, or was cancelled. This is a kind of `PeerClosed`.

    Attributes:
        type_name: The name of the exception's class.
        message: The exception's text, up to 2,000 characters.
        traceback: Its traceback as that rank would print it, up to the last 16,000 characters.
    """

    type_name: str = ""
    message: str = ""
    traceback: str = ""

    def __str__(self) -> str:
        what = printable(f"{self.type_name}: {self.message}" if self.message else self.type_name)
        lines = [f"{self._name(self.rank)} failed with {what}"]
        return "\n".join(lines + (_quote(self.traceback) if self.traceback else []))


@attrs.define(slots=False)
class PeerLost(PeerClosed):
    """A rank has stopped answering. This is a kind of `PeerClosed`.

    Either its host has been unreachable for `Settings.liveness` seconds, or its event loop has
    been silent for `Settings.unresponsive` seconds.
    """

    def __str__(self) -> str:
        return (
            f"{self._name(self.rank)} is lost: it stopped answering, "
            "so check its process, its machine and the network to it"
        )


@attrs.define(slots=False)
class Desync(CollectiveError):
    """Two ranks made different calls where they had to make the same one.

    The end of a block raises this too, if a call's frame was left over, or if mail came for a
    mailbox that its receiver never opened.

    Attributes:
        rank: The rank that is out of step, as the observer sees it.
        expected: The `Tag` of the observer's call.
        received: The `Tag` of the other rank's call.
        observer: The rank from whose side this is told.
        recent: The last few calls of both ranks, by rank and oldest first. The error that a call
            raises may lack the other rank's, which the error that leaves the block has.
    """

    rank: int
    expected: Tag
    received: Tag
    observer: int | None = None
    recent: dict[int, tuple[Tag, ...]] = attrs.field(factory=dict, repr=False)

    def __str__(self) -> str:
        ours, theirs = self.expected, self.received
        shared = locate(ours) == locate(theirs)
        show_members = ours.members != theirs.members and END not in (ours.kind, theirs.kind)

        def show(tag: Tag) -> str:
            members = f" with members {list(tag.members)}" if show_members else ""
            return (str(tag) if shared else spell(tag)) + members

        lines = [f"{self._name(self.rank)} is out of step{locate(ours) if shared else ''}:"]
        lines += _table(
            [
                (self._short_name(self.observer), show(ours)),
                (self._short_name(self.rank), show(theirs)),
            ]
        )
        for rank, calls in sorted(self.recent.items()):
            if calls:
                lines.append(f"last calls of {self._short_name(rank)}:")
                lines += [f"  {spell(call)}{' (refused)' * call.refused}" for call in calls]
        lines += self._skipped_calls()
        if MAIL_SEND in (ours.kind, theirs.kind):
            lines.append("the receiver never opened that mailbox; check its name on both ranks")
        else:
            lines.append("every member must make the same calls in the same order")
        return "\n".join(lines)

    def _skipped_calls(self) -> list[str]:
        """Name each refused call that may be what put the two ranks out of step."""
        met = [tag for tag in (self.expected, self.received) if tag.sequence]
        return [
            f"{self._short_name(rank)} skipped {call}: it refused its arguments, "
            "and a refused call still uses up its place"
            for rank, calls in sorted(self.recent.items())
            for call in calls
            if call.refused
            and any(locate(call) == locate(tag) and call.sequence >= tag.sequence for tag in met)
        ]


@attrs.define(slots=False)
class Deadlock(Desync):
    """Some ranks wait for each other in a circle. This is a kind of `Desync`.

    Attributes:
        cycle: The ranks, each of which waits for the next, and the last for the first. They are
            also the error's ``culprits``.
        calls: The `Tag` of the call in which each of them waits.
    """

    cycle: tuple[int, ...] = ()
    calls: tuple[Tag, ...] = ()

    @property
    def culprits(self) -> tuple[int, ...]:
        return tuple(sorted(self.cycle)) or (self.rank,)

    def __str__(self) -> str:
        awaited = self.cycle[1:] + self.cycle[:1]
        rows = [
            (self._name(rank), f"{spell(call)}, waits for rank {other}")
            for rank, call, other in zip(self.cycle, self.calls, awaited, strict=False)
        ]
        advice = "make the calls on one lane in the same order on every rank, or use on_lane"
        return "\n".join([f"{name_ranks(self.cycle)} wait on each other:", *_table(rows), advice])


@attrs.define(slots=False)
class LengthMismatch(CollectiveError):
    """Two ranks passed different numbers of values to one call.

    Attributes:
        rank: The rank that passed ``found`` values.
        expected: How many values the observer passed.
        found: How many values the other rank passed.
        observer: The rank from whose side this is told.
        call: The `Tag` of the observer's call.
    """

    rank: int
    expected: int
    found: int
    observer: int | None = None
    call: Tag | None = None

    def __str__(self) -> str:
        call = f" to {spell(self.call)}" if self.call else ""
        return (
            f"{self._name(self.rank)} passed {self.found} values where "
            f"{self._short_name(self.observer)} passed {self.expected}{call}; "
            "every member must pass the same number"
        )


@attrs.define(slots=False)
class Abandoned(CollectiveError):
    """A rank was cancelled half-way through a call, of which other members have a part.

    Attributes:
        rank: The rank that was cancelled.
        call: The `Tag` of that call.
        waiting_for: The ranks that held the call up. They are also the error's ``culprits``.
        activity: What each of them was doing, in words and by rank. Finding that out takes a
            moment, so read this and ``waiting_for`` once the block has ended.
    """

    rank: int
    call: Tag
    waiting_for: tuple[int, ...]
    activity: dict[int, str] = attrs.field(factory=dict, repr=False)

    @property
    def culprits(self) -> tuple[int, ...]:
        return self.waiting_for

    def __str__(self) -> str:
        lines = [
            f"{self._name(self.rank)} was cancelled half-way through {spell(self.call)}, "
            f"waiting for {name_ranks(self.waiting_for)}"
        ]
        lines += _table([(self._name(rank), what) for rank, what in self.activity.items()])
        # Users of torch, whose meshes have other numbers, could not follow this advice.
        if self._numbers is None:
            lines.append(
                "a call cannot be resumed; to stop a loop cleanly, use request_stop and ticks"
            )
        return "\n".join(lines)


@attrs.define(slots=False)
class DecodeError(CollectiveError):
    """An object that one rank sent could not be decoded by another.

    Attributes:
        rank: The sender.
        reason: What the codec said.
        observer: The rank that could not decode the object.
    """

    rank: int
    reason: str = ""
    observer: int | None = None

    def __str__(self) -> str:
        sender = self._name(self.rank)
        return f"an object from {sender} could not be decoded: {printable(self.reason)}"


@attrs.define(slots=False)
class ConnectTimeout(CollectiveError):
    """Some ranks did not connect in time.

    Attributes:
        missing: Those ranks. They are also the error's ``culprits``.
        details: Lines that say what went wrong meanwhile, such as dials that failed and callers
            that were turned away.
    """

    missing: tuple[int, ...]
    details: tuple[str, ...] = ()

    @property
    def culprits(self) -> tuple[int, ...]:
        return self.missing

    def __str__(self) -> str:
        lines = [f"{name_ranks(self.missing)} did not connect in time"]
        return "\n".join(lines + [f"  {printable(detail)}" for detail in self.details])


@attrs.define(slots=False)
class HandshakeError(CollectiveError):
    """Ranks disagree about the mesh that they are forming.

    They may differ on its size, on who is which rank, on the wire's version, on the secret or on
    TLS. The members of a team may also differ on its voters or its name.

    Attributes:
        reason: What differs, and what to do about it.
    """

    reason: str

    def __str__(self) -> str:
        return printable(self.reason)


@attrs.define(slots=False)
class TransportError(CollectiveError):
    """A socket failed in some other way, or a peer broke the wire's format or one of its limits.

    Attributes:
        reason: What happened.
        rank: The peer, or `None` if the fault is not in one connection.
    """

    reason: str
    rank: int | None = None

    def __str__(self) -> str:
        if self.rank is None:
            return printable(self.reason)
        return f"the connection to {self._name(self.rank)} failed: {printable(self.reason)}"


@attrs.define(slots=False)
class NoQuorum(CollectiveError):
    """A team could form no generation in time.

    Attributes:
        reached: The addresses of the voters that this member could count on.
        voters: The addresses of all the voters.
    """

    reached: tuple[str, ...]
    voters: tuple[str, ...]

    def __str__(self) -> str:
        def listed(addresses: Iterable[str]) -> str:
            return printable(", ".join(addresses)) or "none"

        unreached = [voter for voter in self.voters if voter not in self.reached]
        return "the team could form no generation in time" + (
            f": of its voters, this member could count on {listed(self.reached)}, "
            f"and not on {listed(unreached)}"
            if unreached
            else f", though this member reached every voter: {listed(self.reached)}"
        )


#: The errors that can end a mesh, and that ranks therefore send to each other.
Cause = (
    Abandoned
    | ConnectTimeout
    | Deadlock
    | DecodeError
    | Desync
    | HandshakeError
    | LengthMismatch
    | PeerClosed
    | PeerFailed
    | PeerLost
    | TransportError
)


class CollectiveErrorGroup(ExceptionGroup[CollectiveError]):
    """The `ExceptionGroup` that says why a mesh ended, or never formed.

    Its leaves are `CollectiveError` instances. It keeps its type when ``except*`` splits it.
    """

    def derive(self, excs: Sequence[CollectiveError], /) -> Self:  # type: ignore[override]
        """:meta private:"""
        return type(self)(self.message, excs)


def causes(exception: BaseException) -> list[CollectiveError]:
    """List each `CollectiveError` in an exception once, however deep in groups it lies.

    The list is empty if there is none, so this also tells a mesh's failure from any other error.
    """
    if isinstance(exception, BaseExceptionGroup):
        return list(dict.fromkeys(leaf for part in exception.exceptions for leaf in causes(part)))
    return [exception] if isinstance(exception, CollectiveError) else []
