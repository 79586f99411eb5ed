"""`join_team`, and the team that it gives."""

import contextlib
import math
from collections.abc import AsyncIterator, Iterable
from typing import Any, Self, final

from .._checks import Duration
from .._core import Settings, protected_context
from .generation import Generation
from .joining import open_member
from .member import Member
from .messages import address_of
from .state import SavedState


@final
class Team:
    """A mesh that outlives its members. Get one from `join_team`, and iterate over it.

    The loop goes round when a member is lost, leaves or joins. It ends on every member after a
    stop request, or after a generation in which every body returned with no change pending.
    """

    def __init__(self, member: Member, saved: SavedState) -> None:
        self._member, self._saved = member, saved

    def __repr__(self) -> str:
        return f"<Team, at {address_of(self._member.life)}>"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Generation:
        """Wait for the next generation. If it is cancelled or gives up, it may be called again.

        Raises:
            CollectiveErrorGroup: With `NoQuorum`, after `timeout` or `give_up_after`. Its notes say
                what is wrong with each address. With `HandshakeError`, if this member disagrees
                with a voter, and finds no running team within a second.
            OSError: If there is no port for the next mesh to listen on.
            RuntimeError: If the last generation's block was never entered, or has not ended.
        """
        return await anext(self._member)

    @property
    def state(self) -> Any:
        """What was last saved here. Each generation starts from its own copy of the newest save."""
        return self._saved.value

    def save(self, state: Any) -> None:
        """Make `state` what this member offers to the next generation.

        It is encoded at once, with the settings' codec. The newest save is the one from the latest
        generation, then that of the member with the most saves in it, then that of the lowest rank.
        It is not decoded until the next generation, and ends any member that then cannot decode it.

        Raises:
            RuntimeError: Outside a generation's block.
            TypeError: Or what else the codec raises, if it refuses `state`. The last save stands.
            ValueError: If the encoding is over `max_payload`.
        """
        if not self._member.in_generation:
            raise RuntimeError("a team's state can be saved only inside `async with generation`")
        self._saved.save(state)

    def leave(self) -> None:
        """End this member's loop with the current generation. The others carry on.

        It is safe at any time, from any thread or signal handler.
        """
        self._member.leave()

    def request_stop(self) -> None:
        """End the loop of every member. The request outlasts failures, and beats any change.

        It is safe at any time, from any thread or signal handler. The `request_stop` of a
        generation's mesh does the same.
        """
        self._member.request_stop()

    @property
    def stop_requested(self) -> bool:
        """Whether this member has heard of a request to end the team.

        It may turn true a moment after `ticks` has ended.
        """
        return self._member.stop_requested


@protected_context
async def join_team(
    address: str,
    voters: Iterable[str],
    *,
    state: Any = None,
    name: str = "",
    bind: str | None = None,
    timeout: Duration = 300,
    give_up_after: Duration = math.inf,
    settings: Settings | None = None,
) -> AsyncIterator[Team]:
    """Be one member of a team, which is a mesh that outlives any of its members.

    Entering waits for nobody. A normal exit leaves the team. An exception or a cancellation is the
    loss of this member to the others.

    Args:
        address: This member's `host:port`, which is also its identity, so spell it in the same way
            everywhere. A DNS name may resolve late, or move.
        voters: The addresses of which a generation needs a majority, in any order. Every member
            needs the same. Other members join with no vote.
        state: What the team starts from, if no member holds a copy. Rank 0's is used.
        name: Tells apart teams that could meet.
        bind: The `host` or `host:port` to listen on. By default it is `address`, or every
            interface if that has a DNS name. Each generation's mesh takes one more port, which is
            any free one, or one from the range in `bind="host:5000-5010"`.
        timeout: Seconds for which to wait for this member's first generation.
        give_up_after: Seconds for which to wait for any later one. A member that gives up may take
            the last copy of the state with it, so leave this infinite in a service.
        settings: For every generation's mesh, and for the team's own connections. Unless it sets
            `unresponsive`, a frozen member is dropped after 300 s.

    Raises:
        TypeError, ValueError: Naming the argument, variable or TLS file that is wrong.
        OSError: If the address cannot be listened on, or a TLS file cannot be read.
    """
    async with open_member(
        address,
        voters,
        lambda _address, _voters, settings: contextlib.nullcontext(SavedState(state, settings)),
        name=name,
        bind=bind,
        timeout=timeout,
        give_up_after=give_up_after,
        settings=settings,
        caller="join_team",
        durable=False,
    ) as member:
        assert isinstance(member.keeper, SavedState)
        yield Team(member, member.keeper)
