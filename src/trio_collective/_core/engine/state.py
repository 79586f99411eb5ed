"""A mesh's life cycle: its phase, why it failed, and the cancel scope around its body."""

import enum
from collections.abc import Callable, Mapping
from typing import Final, NoReturn

import trio

from ..errors import Abandoned, CollectiveErrorGroup, PeerClosed, TransportError, situate
from ..wire.control import Cause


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
    """Only `_move` writes the phase, and what follows from it.

    Invariants:
    - The first failure stands; but an abandoned call gives way to the error that cancelled it.
    - Failing wakes the waiting calls before it cancels the scope, so they raise the error group.
    - Once `closed`, no call starts, and none sleeps on a peer.
    - A suspect always leads to a failure. Calls that start meanwhile wait for it.
    """

    def __init__(
        self, rank: int, places: Mapping[int, tuple[str, int]], wake_all: Callable[[], None]
    ) -> None:
        self.rank, self._places, self._wake_all = rank, places, wake_all
        self.phase = Phase.FORMING
        self.closed = False
        #: Closed, or about to be for a suspect. Calls look at this one flag.
        self.halted = False
        self.entered, self.body_ended = trio.Event(), trio.Event()
        #: Set when it is certain whether the mesh fails; and when it is certain why, too.
        self.decided, self._settled = trio.Event(), trio.Event()
        self.scope = trio.CancelScope()

        self.causes: tuple[Cause, ...] = ()
        self.failure: CollectiveErrorGroup | None = None
        #: This rank's own cancelled call, and whether its members wait through others.
        self.abandoned: Abandoned | None = None
        self.abandoned_relayed = False
        #: Connections that have ended, by rank, while the others are read for an earlier cause.
        self.suspects: dict[int | None, PeerClosed | TransportError] = {}

    def _move(self, phase: Phase, *causes: Cause) -> None:
        if phase not in _NEXT[self.phase]:
            return
        if causes:
            # First, so that if this raises, the mesh can still fail for that.
            self.causes = tuple(situate(cause, self.rank, self._places) for cause in causes)
            self.failure = self.error()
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

    # The transitions

    def open(self) -> None:
        self._move(Phase.OPEN)

    def begin_ending(self) -> None:
        self._move(Phase.ENDING)

    def end(self) -> None:
        self._move(Phase.ENDED)

    def fail(self, *causes: Cause) -> None:
        if not self.decided.is_set():
            self._move(Phase.FAILED, *causes)

    def abandon(self, cause: Abandoned, *, relayed: bool) -> None:
        """Doom the mesh for a cancelled call, but interrupt nobody yet.

        Cancelling the scope now would carry the `Cancelled` past the caller's own scope, and
        its `fail_after` would never raise.
        """
        if not self.decided.is_set():
            self.abandoned, self.abandoned_relayed = cause, relayed
            self._move(Phase.ABANDONED, cause)

    def fail_abandoned(self, *instead: Cause) -> None:
        """Fail for the abandoned call, if there is one, or for what it was cancelled for."""
        if self.phase is Phase.ABANDONED:
            self._move(Phase.FAILED, *instead)

    def suspect(self, cause: PeerClosed | TransportError) -> None:
        self.suspects.setdefault(cause.rank, cause)
        self.halted = True

    def disown(self) -> None:
        self._move(Phase.DISOWNED)

    # What calls raise

    def error(self) -> CollectiveErrorGroup:
        """A new group of the same causes, since each task gives its own a traceback."""
        what = "failed" if self.entered.is_set() else "could not be formed"
        return CollectiveErrorGroup(f"rank {self.rank}'s mesh {what}", self.causes)

    def failing(self, *causes: Cause) -> CollectiveErrorGroup:
        """Fail the mesh, and return what the call that found the causes should raise."""
        self.fail(*causes)
        return self.error()

    async def refuse(self) -> NoReturn:
        """End a call that starts on a halted mesh."""
        if self.phase is not Phase.DISOWNED:
            await trio.lowlevel.checkpoint_if_cancelled()
            await self._await_verdict()
            await trio.lowlevel.checkpoint()
        raise self._why_closed()

    async def evict(self) -> NoReturn:
        """End a call that was under way when the mesh halted."""
        await self._await_verdict()
        if not self.scope.cancel_called:
            # What cancelled another call may have cancelled this one too, and must see it.
            await trio.lowlevel.checkpoint_if_cancelled()
        raise self._why_closed()

    async def _await_verdict(self) -> None:
        if not self.closed:
            # New traffic would keep the search for an earlier cause going.
            with trio.CancelScope(shield=True):
                await self.decided.wait()
        if self.phase is Phase.ABANDONED:
            # Not shielded: the verdict may be waiting for this very task to unwind.
            await self._settled.wait()

    def _why_closed(self) -> Exception:
        if self.phase is Phase.DISOWNED:
            return trio.ClosedResourceError("a mesh cannot be used in a forked child")
        if self.failure is not None:
            return self.error()
        return trio.ClosedResourceError("this mesh's block has ended")
