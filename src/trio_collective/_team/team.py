"""What the user holds: the team, and each of its generations."""

from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Self, final

import trio

from .._core import Mesh
from .changes import Change
from .member import Member
from .messages import address_of


@final
class Generation:
    """One mesh of a team. Enter it once, with `async with generation as mesh`.

    Entering retries until a mesh has formed and every member has the state. The block absorbs
    the loss of a member. Any other failure comes out of it, and ends the team on every member.

    Raises:
        CollectiveErrorGroup: with `NoQuorum`, if no mesh formed within the team's `timeout`; or
            with the cause that ended the team.
        RuntimeError: if it is entered twice, or an attribute is read before it is entered.
    """

    def __init__(self, member: Member) -> None:
        self._member = member
        self._block: AbstractAsyncContextManager[tuple[Mesh, Change]] | None = None
        self._change: Change | None = None
        self._is_open = False

    def __repr__(self) -> str:
        if self._change is None:
            return "<Generation, not yet begun>"
        return f"<Generation {self.number}, of {len(self.members)}>"

    @property
    def number(self) -> int:
        """Counts up from 1 within one founding, and skips the meshes that never began."""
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
        self._member.check_open()
        self._block, self._is_open = self._member.generation(), True
        try:
            mesh, self._change = await self._block.__aenter__()
        except BaseException:
            self._is_open = False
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
            self._is_open = False


@final
class Team:
    """A mesh that outlives its members. Get one from `join_team`, and iterate over it.

    The loop goes round when a member is lost, leaves or joins. It ends on every member after a
    stop request, or after a generation that ended normally with no change pending.
    """

    def __init__(self, member: Member) -> None:
        self._member = member
        self._latest: Generation | None = None
        self._one_task = trio.Lock()

    def __repr__(self) -> str:
        return f"<Team, at {address_of(self._member.life)}>"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Generation:
        """Wait for the next generation. It is safe to cancel.

        Raises:
            CollectiveErrorGroup: with `NoQuorum`, if none is agreed within `timeout`; with
                `HandshakeError`, if this member disagrees with a voter and finds no team; or
                with the cause that ended the team.
            OSError: if there is no port for the next mesh to listen on.
            RuntimeError: if the last generation's block was never entered, or has not ended.
        """
        self._member.check_open()
        latest = self._latest
        if self._one_task.locked() or (latest and (latest._block is None or latest._is_open)):
            raise RuntimeError(
                "run each generation, with `async with generation as mesh`, before the next"
            )
        async with self._one_task:
            if not await self._member.next_generation():
                raise StopAsyncIteration
            self._latest = Generation(self._member)
        return self._latest

    @property
    def state(self) -> Any:
        """What was last saved here. Each generation starts from its own copy of the newest save."""
        return self._member.state.value

    def save(self, state: Any) -> None:
        """Make `state` what this member offers to the next generation. It is encoded at once.

        Raises:
            RuntimeError: outside a generation's block.
            TypeError: or what else the codec raises, if it refuses `state`. The last save stands.
            ValueError: if the encoding is over `max_payload`.
        """
        if self._member.stop_mesh is None:
            raise RuntimeError("a team's state can be saved only inside `async with generation`")
        self._member.state.save(state)

    def leave(self) -> None:
        """End this member's loop with the current generation. The others carry on.

        It is safe at any time, from any thread or signal handler.
        """
        self._member.leave()

    def request_stop(self) -> None:
        """End the loop of every member. The request outlasts failures, and beats any change.

        It is safe at any time, from any thread or signal handler.
        """
        self._member.request_stop()

    @property
    def stop_requested(self) -> bool:
        """Whether this member has heard of a request to end the team."""
        return self._member.stop_requested
