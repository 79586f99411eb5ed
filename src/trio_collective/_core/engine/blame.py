"""Decides who is at fault when a connection ends or a notice comes, and tells the other ranks.

When one rank fails, the others soon close their connections too, and each could be mistaken for
the cause. So a failing rank sends every peer a notice of the first cause before it closes, and a
rank whose connection just ends is only a suspect until the other links have been read.

Some causes are incomplete when they are found. Only other ranks know who really stayed away from
an abandoned call, or what they last did before a desync. This rank asks them briefly, and then has
the state replace the cause with a fuller one. An error that has been made is never changed.
"""

from typing import Final

import attrs
import trio

from ..errors import Abandoned, Cause, ConnectTimeout, Deadlock, Desync, PeerClosed, PeerFailed
from ..wire.control import Failure
from ..wire.limits import MAX_RANKS, WireError
from .inquiry import PATIENCE, Inquirer, needs_every_member, summarise
from .mismatch import from_own_side
from .peer import Peer, Peers
from .state import State
from .waits import Waits

#: These bound the reading of what has already arrived, before a closed connection is blamed.
_READING_ROUNDS, _TURNS_PER_READ = 64, 6
_CALLS_SHOWN: Final = 8
#: A deadlock of more ranks than this is reported only by its finder, and the others refer to that
#: rank. If each of n ranks sent n calls to n peers, the work would grow with the cube.
_LONGEST_CYCLE_PASSED_ON: Final = 8


async def blame_suspects(state: State, peers: Peers) -> None:
    """Fail for the connections that ended, unless another link holds a notice of an earlier cause.

    A stream cannot say whether it holds anything, so the receive tasks run until they find no more.
    """
    before = None
    for _ in range(_READING_ROUNDS):
        progress = len(state.suspects) + sum(peer.link.bytes_read for peer in peers.values())
        if progress == before or state.decided.is_set():
            break
        before = progress
        for _ in range(_TURNS_PER_READ):
            await trio.lowlevel.cancel_shielded_checkpoint()
    # A held failure is that earlier cause, and takes effect as the body starts.
    if not state.held:
        state.fail(*sorted(state.suspects.values(), key=lambda suspect: suspect.rank or 0))


def retell(cause: Cause, finder: int, peers: Peers, waits: Waits) -> Cause:
    """Turn another rank's account around, if this rank is on the other side of it.

    Otherwise a rank at one end of a broken link would report itself as gone. And if the rank that
    made the wrong call were the first to notice, everyone would blame an innocent rank.
    """
    if finder == peers.rank or not 0 <= finder < peers.size:
        return cause
    if isinstance(cause, PeerClosed) and not isinstance(cause, PeerFailed):
        return type(cause)(finder) if cause.rank == peers.rank and cause.call is None else cause
    if isinstance(cause, ConnectTimeout) and peers.rank in cause.missing:
        # At the rendezvous a rank has no connections yet, and only rank 0 knows who is missing.
        lacking = peers.unconnected() if peers else ()
        others = tuple(rank for rank in cause.missing if rank != peers.rank and not peers)
        return ConnectTimeout(lacking or others or (finder,), cause.details)
    return from_own_side(cause, peers.rank, waits)


class Blame:
    """Holds the failure notices that this rank has heard, and sends its own."""

    def __init__(self, state: State, peers: Peers, waits: Waits, inquirer: Inquirer) -> None:
        self._state, self._peers, self._waits, self._inquirer = state, peers, waits, inquirer
        self._notices: dict[int, Failure] = {}
        #: The rank that found the failure, if this rank has only heard of it.
        self._finder: int | None = None

    def on_notice(self, peer: Peer, notice: Failure) -> None:
        # A notice may leave the causes to their finder. If that is this rank, it has failed.
        known_otherwise = notice.finder in self._peers or self._state.decided.is_set()
        if not (notice.causes or known_otherwise) or len(notice.causes) > MAX_RANKS:
            raise WireError(f"a failure notice with no cause, or more than {MAX_RANKS}")
        peer.signed_off = True
        recent = notice.recent[-_CALLS_SHOWN:]
        self._notices[peer.rank] = Failure(notice.causes[:1], recent, notice.finder)
        if notice.causes and self._finder is None and not self._state.decided.is_set():
            finder = peer.rank if notice.finder is None else notice.finder
            causes = [retell(cause, finder, self._peers, self._waits) for cause in notice.causes]
            self._finder = finder if causes == list(notice.causes) else self._state.rank
            fail = self._state.fail_once_open if notice.formed else self._state.fail
            fail(*causes)

    def referred_to(self, peer: Peer) -> int | None:
        """The rank whose notice to wait for, if `peer` has failed without giving the cause."""
        notice = self._notices.get(peer.rank)
        return notice.finder if notice is not None and not notice.causes else None

    async def explain(self) -> None:
        """Complete this rank's own finding with what only other ranks know."""
        state, cause = self._state, self._state.causes[0]
        if cause is state.abandoned:
            state.replace_cause(cause, await self._with_absent_ranks(cause))
        elif type(cause) is Desync and self._finder is None:
            state.replace_cause(cause, await self._with_peers_calls(cause))
        elif not state.entered.is_set():
            # Connecting may yet hand over a connection, which should be told too.
            with trio.move_on_after(PATIENCE):
                await state.body_ended.wait()

    def announce(self) -> None:
        causes, first = self._state.causes, self._state.causes[0]
        is_long = isinstance(first, Deadlock) and len(first.cycle) > _LONGEST_CYCLE_PASSED_ON
        if is_long and self._finder is not None:
            causes = ()
        recent = summarise(self._waits.recent_calls())
        formed = self._state.entered.is_set() or bool(self._state.held)
        self._peers.tell_all(Failure(causes, recent, self._finder, formed))

    async def _with_absent_ranks(self, cause: Abandoned) -> Abandoned:
        absent = await self._inquirer.find_absent(cause.call, list(cause.waiting_for), PATIENCE)
        # Ranks often share a deadline. One that asked sooner has made the others leave the call,
        # so its account is better than the answers that this rank got.
        for told in (first for notice in self._notices.values() for first in notice.causes):
            if isinstance(told, Abandoned) and told.call == cause.call:
                if needs_every_member(cause.call):
                    absent = {rank: "" for rank in told.waiting_for if rank != self._state.rank}
                absent = {rank: told.activity.get(rank, what) for rank, what in absent.items()}
                break
        activity = {rank: what for rank, what in absent.items() if what}
        return Abandoned(cause.rank, cause.call, tuple(absent) or cause.waiting_for, activity)

    async def _with_peers_calls(self, cause: Desync) -> Desync:
        answers = await self._inquirer.ask([cause.rank], cause.received, PATIENCE)
        if answer := answers.get(cause.rank):
            in_progress = tuple(tag for tag in answer.waiting_in if tag.sequence)
            calls = (answer.recent + in_progress)[-_CALLS_SHOWN:]
        elif cause.rank in self._notices:
            calls = self._notices[cause.rank].recent
        else:
            return cause
        return attrs.evolve(cause, recent={**cause.recent, cause.rank: summarise(calls)})
