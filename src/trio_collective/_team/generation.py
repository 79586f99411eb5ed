"""What each turn of a team's loop gives to the user."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import final

import trio

from .._core import Mesh
from .changes import Change

_Block = AbstractAsyncContextManager[tuple[Mesh, Change]]


@final
class Generation:
    """One mesh of a team. Enter it once, with `async with generation as mesh`.

    Entering retries until a mesh has formed and every member has the state. When another member
    is lost or fails, the body is cancelled and the block absorbs the error. An exception of the
    body's own comes out as itself, and to the others it is the loss of this member. So is
    cancellation, after which the team's loop may be taken up again.

    Raises:
        CollectiveErrorGroup: With `NoQuorum`, if the wait for a mesh is given up. With `Desync`,
            `Deadlock`, `DecodeError` or the like, on the youngest member that was involved in it.
        RuntimeError: If it is entered twice, or an attribute is read before it is entered.
    """

    def __init__(self, open_block: Callable[[], _Block]) -> None:
        self._open_block = open_block
        self._block: _Block | None = None
        self._change: Change | None = None
        self._has_ended = False

    def __repr__(self) -> str:
        if self._change is None:
            return "<Generation, not yet begun>"
        return f"<Generation {self.number}, of {len(self.members)}>"

    @property
    def number(self) -> int:
        """Rises with each generation, and skips the meshes that never began.

        A replica's never repeats. That of a team in memory can fall back when the team recovers,
        or starts again from nothing.
        """
        return self._begun().number

    @property
    def members(self) -> tuple[str, ...]:
        """The members' addresses in rank order, which is oldest first."""
        return self._begun().members

    @property
    def joined(self) -> tuple[str, ...]:
        """Who was not in the team's last generation. It is the same on every member."""
        return self._begun().joined

    @property
    def left(self) -> tuple[str, ...]:
        """Who was in the last and is not in this. One that restarted has both left and joined."""
        return tuple(self._begun().left)

    @property
    def recovered(self) -> bool:
        """Whether saves that every member had made may have been lost before this generation.

        That is so if the team went on without a majority of voters that remembered it, or if a
        member came back with a copy from before such a recovery. It is the same on every member,
        and never true in a replica.
        """
        return self._begun().recovered

    def _begun(self) -> Change:
        if self._change is None:
            raise RuntimeError(
                "a generation's number and members are known only once `async with generation` "
                "has been entered"
            )
        return self._change

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> Mesh:
        if self._block is not None:
            raise RuntimeError("a generation is entered once; take the next from the team")
        self._block = self._open_block()
        try:
            mesh, self._change = await self._block.__aenter__()
        except BaseException:
            self._has_ended = True
            raise
        return mesh

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        assert self._block is not None
        try:
            return await self._block.__aexit__(kind, error, traceback)
        finally:
            self._has_ended = True
