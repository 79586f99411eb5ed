"""Who is at fault when a connection ends or a notice comes, and telling the other ranks."""

from typing import Final

import trio

from ..errors import Abandoned, ConnectTimeout, Desync, PeerClosed, PeerFailed
from ..wire.control import Cause, Failure
from ..wire.limits import MAX_RANKS, WireError
from .inquiry import Inquirer, summarise
from .mismatch import from_own_side
from .peer import Peer, Peers
from .state import State
from .waits import Waits

#: Seconds, beyond two round trips, by which asking the other ranks may delay the notice.
_PATIENCE: Final = 0.25
#: Seconds in which the body may yet raise the error for which one of its calls was cancelled.
UNWINDING: Final = 1.0
#: Bound the reading of what has already arrived, before a closed connection is blamed.
_READING_ROUNDS, _TURNS_PER_READ = 64, 6
_CALLS_SHOWN: Final = 8


async def blame_suspects(state: State, peers: Peers) -> None:
    """Fail for the connections that ended, unless what the others hold gives an earlier cause.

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
    state.fail(*sorted(state.suspects.values(), key=lambda suspect: suspect.rank or 0))


def retell(cause: Cause, finder: int, peers: Peers, waits: Waits) -> Cause:
    """Turn another rank's account around, if this rank is on the other side of it.

    Otherwise a rank at one end of a broken link would report itself as gone, and a rank that
    strayed, should it notice first, would get an innocent one blamed.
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
    """Owns the failure notices, those heard and the one that this rank sends."""

    def __init__(self, state: State, peers: Peers, waits: Waits, inquirer: Inquirer) -> None:
        self._state, self._peers, self._waits, self._inquirer = state, peers, waits, inquirer
        self._notices: dict[int, Failure] = {}
        #: Who found the failure, if it is another rank's news and needs no more explaining.
        self._finder: int | None = None

    def on_notice(self, peer: Peer, notice: Failure) -> None:
        if not 0 < len(notice.causes) <= MAX_RANKS:
            raise WireError(f"a failure notice with no cause, or more than {MAX_RANKS}")
        peer.signed_off = True
        self._notices[peer.rank] = Failure(notice.causes[:1], notice.recent[-_CALLS_SHOWN:])
        if not self._state.decided.is_set():
            finder = peer.rank if notice.finder is None else notice.finder
            causes = [retell(cause, finder, self._peers, self._waits) for cause in notice.causes]
            self._finder = finder if causes == list(notice.causes) else self._state.rank
            self._state.fail(*causes)

    async def explain(self) -> None:
        """Complete this rank's own finding with what only other ranks know."""
        state, cause = self._state, self._state.causes[0]
        if cause is state.abandoned:
            await self._explain_abandoned(cause)
        elif type(cause) is Desync and self._finder is None:
            await self._explain_desync(cause)
        elif not state.entered.is_set():
            # Connecting may yet hand over a connection, which should be told too.
            with trio.move_on_after(_PATIENCE):
                await state.body_ended.wait()

    def announce(self) -> None:
        recent = summarise(self._waits.recent_calls())
        self._peers.tell_all(Failure(self._state.causes, recent, self._finder))

    async def _explain_abandoned(self, cause: Abandoned) -> None:
        relayed = self._state.abandoned_relayed
        absent = await self._inquirer.find_absent(
            cause.call, list(cause.waiting_for), relayed=relayed, patience=_PATIENCE
        )
        # Ranks share deadlines. One that was quicker to ask has made the others leave.
        for notice in self._notices.values():
            told = notice.causes[0]
            if isinstance(told, Abandoned) and told.call == cause.call:
                if relayed:
                    absent = dict.fromkeys(told.waiting_for, "")
                    absent.pop(self._state.rank, None)
                absent = {rank: told.activity.get(rank, what) for rank, what in absent.items()}
                break
        cause.waiting_for = tuple(absent) or cause.waiting_for
        cause.activity = {rank: what for rank, what in absent.items() if what}

    async def _explain_desync(self, cause: Desync) -> None:
        answers = await self._inquirer.ask([cause.rank], cause.received, _PATIENCE)
        if answer := answers.get(cause.rank):
            in_progress = tuple(tag for tag in answer.waiting_in if tag.sequence)
            cause.recent[cause.rank] = summarise((answer.recent + in_progress)[-_CALLS_SHOWN:])
        elif cause.rank in self._notices:
            cause.recent[cause.rank] = summarise(self._notices[cause.rank].recent)
