"""A mesh's life cycle: its phase, why it failed, and the cancel scope around its body.

Every other part of the engine reports here, and nothing else writes the phase or the causes. A
mesh is *decided* once it is certain whether it ends well, and after that new reports are ignored.

Two kinds of failure take a moment. When a call is cancelled half-way, the mesh is certain to fail,
but the body may be about to raise the error for which that call was cancelled, and that error is
the better cause. And when a connection ends, its rank is only a *suspect* while the other links
are read for a notice of an earlier cause. Calls that start during either moment wait for its end.
"""

import enum
from collections.abc import Callable
from typing import Final, NoReturn

import trio

from ..errors import Abandoned, Cause, CollectiveErrorGroup, PeerClosed, TransportError
from .names import RankNames


class Phase(enum.Enum):
    FORMING = enum.auto()
    #: The body runs, and may make calls.
    OPEN = enum.auto()
    #: The body has ended normally, and this rank waits for the others.
    ENDING = enum.auto()
    #: A call was cancelled half-way. The mesh will fail, once it is known what for.
    ABANDONED = enum.auto()
    FAILED = enum.auto()
    ENDED = enum.auto()
    #: This is a forked child's copy.
    DISOWNED = enum.auto()


_NEXT: Final = {
    Phase.FORMING: {Phase.OPEN, Phase.FAILED, Phase.DISOWNED},
    Phase.OPEN: {Phase.ENDING, Phase.ABANDONED, Phase.FAILED, Phase.DISOWNED},
    Phase.ENDING: {Phase.ENDED, Phase.ABANDONED, Phase.FAILED, Phase.DISOWNED},
    Phase.ABANDONED: {Phase.FAILED, Phase.DISOWNED},
    Phase.FAILED: {Phase.DISOWNED},
    Phase.ENDED: {Phase.DISOWNED},
    Phase.DISOWNED: set(),
}


class State:
    """Invariants:

    - The first failure stands, except that an abandoned call gives way to the error that
      cancelled it. One that is held until the body starts counts as first.
    - Failing wakes the waiting calls before it cancels the scope, so that they raise the error
      group and not `Cancelled`.
    - Once the mesh is `closed`, no call starts, and none sleeps on a peer.
    - A suspect always leads to a failure.
    """

    def __init__(self, rank: int, names: RankNames, wake_all: Callable[[], None]) -> None:
        self.rank, self.names, self._wake_all = rank, names, wake_all
        self.phase = Phase.FORMING
        self.closed = False
        #: Whether the mesh is closed or has a suspect. It saves each call a second check.
        self.halted = False
        self.entered, self.body_ended = trio.Event(), trio.Event()
        #: Set when it is certain whether the mesh fails.
        self.decided = trio.Event()
        #: Set when it is also certain why. This comes later only for an abandoned call.
        self._settled = trio.Event()
        #: Set when the peers have been asked about a failure, and `causes` has their answers.
        self.explained = trio.Event()
        self.scope = trio.CancelScope()

        self.causes: tuple[Cause, ...] = ()
        self.failure: CollectiveErrorGroup | None = None
        #: Every cause that there has been, since the body may have caught one that was replaced.
        self.all_causes: list[Cause] = []
        #: The causes of a failure that waits for the body to start.
        self.held: tuple[Cause, ...] = ()
        #: This rank's own cancelled call.
        self.abandoned: Abandoned | None = None
        #: Connections that have ended, by rank, while the others are read for an earlier cause.
        self.suspects: dict[int | None, PeerClosed | TransportError] = {}

    def _move(self, phase: Phase, *causes: Cause) -> None:
        if phase not in _NEXT[self.phase]:
            return
        if causes:
            # This comes first: should it raise, the mesh can still fail for that error.
            self._set_causes(causes)
        self.phase = phase
        if phase is Phase.OPEN:
            return self.entered.set()
        self.closed = self.halted = True
        if phase in (Phase.ABANDONED, Phase.FAILED, Phase.ENDED):
            self.decided.set()
        if phase in (Phase.FAILED, Phase.ENDED):
            self._settled.set()
        if phase in (Phase.ENDING, Phase.FAILED):
            self._wake_all()
        if phase is Phase.FAILED:
            self.scope.cancel()

    def _set_causes(self, causes: tuple[Cause, ...]) -> None:
        self.causes = tuple(map(self.names.adopt, causes))
        self.all_causes += causes
        self.failure = self.error()

    # The transitions

    def open(self) -> None:
        self._move(Phase.OPEN)
        if self.held:
            self.fail(*self.held)

    def begin_ending(self) -> None:
        self._move(Phase.ENDING)

    def end(self) -> None:
        self._move(Phase.ENDED)

    def fail(self, *causes: Cause) -> None:
        if not self.decided.is_set():
            self._move(Phase.FAILED, *(self.held or causes))

    def fail_once_open(self, *causes: Cause) -> None:
        """Fail for what has happened in the body of a rank that was quicker to start it.

        The mesh has formed, so entering must succeed here too. Otherwise a race would decide
        whether a program's error came from opening the mesh or from using it.
        """
        if self.phase is Phase.FORMING:
            self.held = causes
        else:
            self.fail(*causes)

    def abandon(self, cause: Abandoned) -> None:
        """Note that a cancelled call will fail the mesh, but interrupt nobody yet.

        Cancelling the scope now would carry the `Cancelled` past the caller's own scope, and
        its `fail_after` would never raise.
        """
        if not self.decided.is_set():
            self.abandoned = cause
            self._move(Phase.ABANDONED, cause)

    def fail_abandoned(self, *instead: Cause) -> None:
        """Fail for the abandoned call, if there is one, or `instead` for what cancelled it."""
        if self.phase is Phase.ABANDONED:
            self._move(Phase.FAILED, *instead)

    def replace_cause(self, old: Cause, new: Cause) -> None:
        """Put a fuller account in the place of a cause, without changing the first."""
        if old is self.abandoned and isinstance(new, Abandoned):
            self.abandoned = self.names.adopt(new)
        if old is self.causes[0]:
            self._set_causes((new, *self.causes[1:]))

    def suspect(self, cause: PeerClosed | TransportError) -> None:
        self.suspects.setdefault(cause.rank, cause)
        self.halted = True

    def disown(self) -> None:
        self._move(Phase.DISOWNED)

    # What calls raise

    def error(self) -> CollectiveErrorGroup:
        """A new group of the same causes, since each task gives its own a traceback."""
        what = "failed" if self.entered.is_set() else "could not be formed"
        return CollectiveErrorGroup(
            f"rank {self.names.number(self.rank)}'s mesh {what}", self.causes
        )

    def failing(self, *causes: Cause) -> CollectiveErrorGroup:
        """Fail the mesh, and return what the call that found the causes should raise."""
        self.fail(*causes)
        return self.error()

    async def refuse(self) -> NoReturn:
        """End a call that starts on a halted mesh."""
        if self.phase is not Phase.DISOWNED:
            await trio.lowlevel.checkpoint_if_cancelled()
            await self._wait_for_cause()
            await trio.lowlevel.checkpoint()
        raise self._why_closed()

    async def evict(self) -> NoReturn:
        """End a call that was under way when the mesh halted."""
        await self._wait_for_cause()
        if not self.scope.cancel_called:
            # The scope that cancelled another call may cover this one, and must catch it too.
            await trio.lowlevel.checkpoint_if_cancelled()
        raise self._why_closed()

    async def _wait_for_cause(self) -> None:
        if not self.closed:
            # There is a suspect. New traffic would prolong the search for an earlier cause.
            with trio.CancelScope(shield=True):
                await self.decided.wait()
        if self.phase is Phase.ABANDONED:
            # This is not shielded, since the mesh may be waiting for this very task to unwind.
            await self._settled.wait()

    def _why_closed(self) -> Exception:
        if self.phase is Phase.DISOWNED:
            return trio.ClosedResourceError("a mesh cannot be used in a forked child")
        if self.failure is not None:
            return self.error()
        return trio.ClosedResourceError("this mesh's block has ended")
