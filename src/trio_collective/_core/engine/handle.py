"""What the layers outside the core may ask of a mesh, beyond its public methods."""

from collections.abc import Collection
from typing import Protocol, TypeVar

from ..errors import Cause, CollectiveError
from ..tag import MAIL_RECEIVE, MAIL_SEND, Tag
from .call import Call
from .engine import Engine
from .inquiry import PATIENCE
from .waits import Wait

_E = TypeVar("_E", bound=CollectiveError)


class _Mesh(Protocol):
    """`Mesh` itself is defined a layer above the engine."""

    _engine: Engine


class MeshHandle:
    """Lets a front end say what a mesh waits for, and fail it. Use it on the mesh's own thread.

    Ranks in arguments and results are the mesh's own. Only text has the numbers that people know.
    """

    def __init__(self, mesh: _Mesh | Engine) -> None:
        self._engine = engine = mesh if isinstance(mesh, Engine) else mesh._engine
        self._state, self._waits, self._names = engine.state, engine.waits, engine.names
        self.entered, self.places = engine.state.entered, engine.places

    # Waits

    def describe_waits(self, *, lane: str | None = None, mailbox: str | None = None) -> str:
        """Describe the waits in progress on one lane, on one mailbox, or else all of them."""

        def is_wanted(wait: Wait) -> bool:
            if mailbox is not None:
                return wait.tag.kind in (MAIL_SEND, MAIL_RECEIVE) and wait.tag.group == mailbox
            return lane is None or (isinstance(wait, Call) and wait.tag.lane == lane)

        waits = filter(is_wanted, self._waits)
        return "; and in ".join(self.describe_wait(wait.tag, wait.awaited()) for wait in waits)

    def describe_wait(self, call: Tag, awaited: Collection[int]) -> str:
        whom = f", waiting for {self._names.several(awaited)}" if awaited else ""
        return self._names.call(call) + whom

    async def find_absent(self) -> dict[int, str]:
        """Ask which ranks hold up the collective in progress, and what each of them is doing."""
        for wait in self._waits:
            if isinstance(wait, Call):
                return await self._engine.session.find_absent(wait.tag, wait.awaited(), PATIENCE)
        return {}

    # Failures

    def fail(self, cause: Cause) -> None:
        """Fail the mesh on every rank, for a cause that the front end has found."""
        self._state.fail(cause)

    async def explained(self) -> None:
        """If the mesh has failed, wait until `mesh.failure` has what the peers could add to it."""
        if self._state.failure is not None:
            await self._state.explained.wait()

    def renumber(self, cause: _E) -> _E:
        """`cause.renumbered()`, for a cause that did not come from this mesh."""
        return self._names.adopt(cause).renumbered()

    # For the tests' kit: see `hooks.Observed`

    @property
    def closed(self) -> bool:
        return self._state.closed

    def describe(self) -> str:
        names = self._names
        if not self.entered.is_set():
            return f"connecting, not yet to {names.several(self._engine.peers.unconnected())}"
        if waits := self.describe_waits():
            return f"waiting in {waits}".replace(", waiting for rank", ", for rank")
        recent = self._waits.recent_calls()
        return f"in no call; its last was {names.call(recent[-1])}" if recent else "in no call yet"
