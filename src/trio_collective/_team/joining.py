"""Opens a member: checks its arguments, listens, and runs its own connections."""

import math
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Final

import attrs
import trio

from .._checks import Duration, as_seconds
from .._core import (
    Address,
    Endpoint,
    Settings,
    Wire,
    as_name,
    open_block_nursery,
    protected_context,
)
from .member import Member
from .messages import MAX_MEMBERS, VERSION, Introduction
from .safety import Keeper

#: Seconds after which a frozen member of a plain team is dropped. It is long, as a body may block.
FROZEN_AFTER: Final = 300.0


@protected_context
async def open_member(
    address: str,
    voters: Iterable[str],
    open_keeper: Callable[[str, tuple[str, ...], Settings], AbstractAsyncContextManager[Keeper]],
    *,
    name: str = "",
    bind: str | None = None,
    timeout: Duration = 300,
    give_up_after: Duration = math.inf,
    settings: Settings | None = None,
    caller: str = "open_replica",
    durable: bool = True,
) -> AsyncIterator[Member]:
    """Like `join_team`, with any keeper.

    `open_keeper` is given the address, the voters and the settings, once they are checked and
    complete. `durable` says whether that keeper outlasts the process. `caller` is for errors.
    """
    own = Address.parse(address, "address")
    listed, name = _parse_voters(voters), as_name(name, "name")
    timeout = as_seconds(timeout, "timeout")
    give_up_after = as_seconds(give_up_after, "give_up_after")
    settings = Settings() if settings is None else settings
    is_usable = isinstance(settings, Settings) and settings.wire is Wire.NATIVE
    if is_usable and settings.unresponsive is None:
        frozen_after = settings.liveness if durable else FROZEN_AFTER
        settings = attrs.evolve(settings, unresponsive=frozen_after)

    with await Endpoint.open(own, bind, settings, what=caller) as endpoint:
        patience = math.ceil(1000 * min(endpoint.settings.unresponsive or math.inf, 2**40))
        life = f"{own}#{secrets.token_hex(8)}"
        introduction = Introduction(VERSION, life, name, listed, patience, durable)
        async with (
            open_keeper(str(own), listed, endpoint.settings) as keeper,
            open_block_nursery() as nursery,
        ):
            member, normally = Member(introduction, endpoint, keeper, timeout, give_up_after), False
            # Like a mesh's tasks, these outlive a cancelled block, to say its last words.
            background = trio.CancelScope(shield=True)
            nursery.start_soon(member.presence.run, background, name="team")
            try:
                yield member
                normally = True
            finally:
                try:
                    await member.finish(normally=normally)
                finally:
                    background.cancel()


def _parse_voters(voters: Iterable[str]) -> tuple[str, ...]:
    if isinstance(voters, str | bytes) or not isinstance(voters, Iterable):
        raise TypeError(f"voters must be a list of host:port strings, not {voters!r}")
    listed = tuple(str(Address.parse(text, f"voters[{n}]")) for n, text in enumerate(voters))
    if not 0 < len(listed) <= MAX_MEMBERS:
        raise ValueError(f"a team needs from 1 to {MAX_MEMBERS} voters, not {len(listed)}")
    for voter in listed:
        if listed.count(voter) > 1:
            raise ValueError(f"{voter} is in voters twice")
    return listed
