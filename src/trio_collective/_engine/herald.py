"""Passes a failure on: finds out what only other ranks know of it, then tells them all."""

import traceback
from typing import Final

import trio

from .._errors import Abandoned, Desync, PeerFailed
from .._wire.control import Failure
from .._wire.limits import MAX_RANKS, WireError
from .core import Engine, let_others_run
from .inquiry import Inquirer, summarise
from .mismatch import retell
from .peer import Peer

#: Seconds by which asking the other ranks may delay the notice.
_PATIENCE: Final = 0.25
#: Scheduler turns in which a cancelled call's `Cancelled` can reach the scope that caused it.
_UNWINDING_TURNS: Final = 8
_CALLS_SHOWN: Final = 8
_MESSAGE_LENGTH: Final = 2000
_TRACEBACK_LENGTH: Final = 16000


def lone_error(error: BaseException) -> BaseException:
    """What nurseries have wrapped, if it is one error, or nothing but cancellations."""
    while isinstance(error, BaseExceptionGroup):
        rest = error.split(trio.Cancelled)[1]
        if rest is not None and len(rest.exceptions) > 1:
            return rest
        error = (rest or error).exceptions[0]
    return error


def own_failure(rank: int, error: BaseException) -> PeerFailed:
    """What the other ranks are told when this one's block ends with `error`."""
    text = "".join(traceback.format_exception(error))
    if len(text) > _TRACEBACK_LENGTH:
        text = "...\n" + text[-_TRACEBACK_LENGTH:]
    error = lone_error(error)
    try:
        message = "" if isinstance(error, trio.Cancelled) else str(error)
    except Exception:
        message = "<its str() failed>"
    return PeerFailed(rank, None, type(error).__name__, message[:_MESSAGE_LENGTH], text)


class Herald:
    def __init__(self, engine: Engine, inquirer: Inquirer) -> None:
        self._engine, self._inquirer = engine, inquirer
        self._notices: dict[int, Failure] = {}
        #: Who found the failure, if it is another rank's news and needs no more explaining.
        self._finder: int | None = None
        self.told = False
        engine.handlers[Failure] = self._on_failure

    def _on_failure(self, peer: Peer, notice: Failure) -> None:
        if not 0 < len(notice.causes) <= MAX_RANKS:
            raise WireError(f"a failure notice with no cause, or more than {MAX_RANKS}")
        engine = self._engine
        peer.signed_off = True
        self._notices[peer.rank] = notice
        if not engine.decided.is_set():
            self._finder = finder = peer.rank if notice.finder is None else notice.finder
            causes = [retell(cause, finder, engine) for cause in notice.causes]
            if causes != list(notice.causes):
                self._finder = engine.rank
            engine.fail(*causes)
        engine.peer_changed()

    async def announce(self) -> None:
        engine = self._engine
        if engine.abandoned is not None:
            await let_others_run(_UNWINDING_TURNS)
        engine.interrupt()
        started = engine.now()
        cause = engine.causes[0]
        if cause is engine.abandoned:
            await self._explain_abandoned(cause)
        elif type(cause) is Desync and self._finder is None:
            await self._explain_desync(cause)
        if engine.abandoned is not None or not engine.entered.is_set():
            # The body may yet raise the error for which its call was cancelled; and connecting
            # may yet hand over a connection.
            with trio.move_on_at(started + _PATIENCE):
                await engine.body_ended.wait()
        self.told = True
        engine.tell_all(Failure(engine.causes, summarise(engine.recent_calls()), self._finder))

    async def _explain_abandoned(self, cause: Abandoned) -> None:
        absent = await self._inquirer.find_absent(
            cause.call,
            list(cause.waiting_for),
            relayed=self._engine.abandoned_relayed,
            patience=_PATIENCE,
        )
        # Ranks share deadlines. One that was quicker to ask has made the others leave.
        for notice in self._notices.values():
            told = notice.causes[0]
            if isinstance(told, Abandoned) and told.call == cause.call:
                if self._engine.abandoned_relayed:
                    absent = dict.fromkeys(told.waiting_for, "")
                    absent.pop(self._engine.rank, None)
                absent = {rank: told.activity.get(rank, what) for rank, what in absent.items()}
                break
        cause.waiting_for = tuple(absent) or cause.waiting_for
        cause.activity = {rank: what for rank, what in absent.items() if what}

    async def _explain_desync(self, cause: Desync) -> None:
        engine = self._engine
        # The call that met the mismatch has by now joined the recent ones.
        cause.recent[engine.rank] = summarise(engine.recent_calls())
        if not engine.wire.has_control:
            return
        answers = await self._inquirer.ask([cause.rank], cause.received, _PATIENCE)
        if answer := answers.get(cause.rank):
            in_progress = tuple(tag for tag in answer.waiting_in if tag.sequence)
            cause.recent[cause.rank] = summarise((answer.recent + in_progress)[-_CALLS_SHOWN:])
        elif cause.rank in self._notices:
            cause.recent[cause.rank] = summarise(self._notices[cause.rank].recent[-_CALLS_SHOWN:])
