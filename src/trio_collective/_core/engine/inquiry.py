"""Asks other ranks what they are doing, for a stall report or for an error.

The answers come from their receive tasks, so a rank answers whatever its body is waiting for. Only
a rank whose event loop is blocked stays silent, and that is worth reporting too.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Final

import attrs
import trio

from ..tag import END, Tag
from ..wire.control import Inquiry, Status
from ..wire.native import DEFAULT_LANE, LANE
from .names import RankNames
from .peer import Peer, Peers
from .waits import Waits

#: Seconds, beyond two round trips, by which asking the other ranks may delay a failure.
PATIENCE: Final = 0.25
#: The most waits in one answer, and the most characters that describe one rank's activity.
_WAITS_TOLD: Final = 6
_ACTIVITY_LENGTH: Final = 600
#: A round trip that seems longer says more about a busy peer than about the network.
_LONGEST_ROUND_TRIP: Final = 10.0


def two_round_trips(peers: Iterable[Peer]) -> float:
    """The seconds to allow for the network, when waiting for an answer from any of `peers`."""
    return 2 * min(max((peer.round_trip for peer in peers), default=0), _LONGEST_ROUND_TRIP)


def needs_every_member(call: Tag) -> bool:
    """Whether any member can hold up a call, even one that this rank is not waiting for.

    In a collective with no root, the rank that this one waits for may only be passing data on.
    """
    return call.root is None and bool(call.members)


def summarise(tags: Iterable[Tag]) -> tuple[Tag, ...]:
    """Shorten tags for sending, by leaving out their members, who can be many."""
    return tuple(attrs.evolve(tag, members=()) for tag in tags)


@attrs.define(eq=False)
class _Question:
    route: bytes
    serial: int
    answers: dict[int, Status] = attrs.Factory(dict)


class Inquirer:
    def __init__(self, peers: Peers, waits: Waits, names: RankNames) -> None:
        self._peers, self._waits, self._names = peers, waits, names
        self._serials = itertools.count(1)
        self._open: list[_Question] = []

    async def ask(self, ranks: Iterable[int], about: Tag, patience: float) -> dict[int, Status]:
        """Return the status of each of `ranks` that answers in `patience` and two round trips."""
        peers = [self._peers[rank] for rank in ranks if rank in self._peers]
        # The tag may have come from a peer as JSON, which can hold text that UTF-8 cannot.
        route = LANE + about.lane.encode(errors="replace") if about.lane else DEFAULT_LANE
        question = _Question(route, next(self._serials))
        for peer in peers:
            if not peer.signed_off:
                peer.tell(Inquiry(route, about.group, question.serial), route)

        def all_in() -> bool:
            return all(p.rank in question.answers or p.signed_off or p.read_to_end for p in peers)

        self._open.append(question)
        try:
            with trio.move_on_after(patience + two_round_trips(peers)):
                await self._peers.wait_until(all_in)
        finally:
            self._open.remove(question)
        return question.answers

    def on_inquiry(self, peer: Peer, inquiry: Inquiry) -> None:
        route = self._waits.route(inquiry.route)
        entered = route.sequences.get(inquiry.group, 0)
        if route.call is not None and route.call.tag.group == inquiry.group:
            entered = route.call.tag.sequence
        status = Status(
            inquiry.route,
            inquiry.serial,
            entered,
            summarise(wait.tag for wait in itertools.islice(self._waits, _WAITS_TOLD)),
            summarise(self._waits.recent_calls()),
        )
        peer.tell(status, inquiry.route)

    def on_status(self, peer: Peer, status: Status) -> None:
        # A newer inquiry may have replaced an unsent one, so an answer serves earlier serials too.
        for question in self._open:
            if question.route == status.route and question.serial <= status.serial:
                question.answers[peer.rank] = status
        self._peers.changed()

    async def find_absent(self, tag: Tag, awaited: list[int], patience: float) -> dict[int, str]:
        """Return the ranks that hold up a call, each with what it is doing."""
        if needs_every_member(tag):
            others = sorted(rank for rank in tag.members if rank in self._peers)
            answers = await self.ask(others, tag, patience)
            absent = [rank for rank in others if self._stays_away(rank, answers, tag)] or awaited
        else:
            answers, absent = await self.ask(awaited, tag, patience), awaited
        return {rank: self._activity(rank, answers)[:_ACTIVITY_LENGTH] for rank in absent}

    def _stays_away(self, rank: int, answers: Mapping[int, Status], tag: Tag) -> bool:
        if rank in answers:
            return answers[rank].entered < tag.sequence
        return not self._peers[rank].signed_off

    def _activity(self, rank: int, answers: Mapping[int, Status]) -> str:
        if rank == self._peers.rank:
            return "that is this rank, whose own mail no task is taking"
        if rank not in answers:
            peer = self._peers[rank]
            if peer.signed_off or peer.read_to_end:
                return "it has left the mesh"
            return "its event loop does not answer"
        status = answers[rank]
        if any(tag.kind == END for tag in status.waiting_in):
            return "it has finished"
        doing = [f"it is in {self._names.call(tag)}" for tag in status.waiting_in] or [
            "it is in no call"
        ]
        if status.recent:
            doing.append(f"its last was {self._names.call(status.recent[-1])}")
        elif not status.waiting_in:
            doing.append("it has made none yet")
        return "; ".join(doing)
