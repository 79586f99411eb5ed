"""`join_team`: its arguments, where it listens, and the nursery of its own connections."""

import contextlib
import math
import secrets
from collections.abc import AsyncIterator, Iterable
from typing import Any

import trio

from .._checks import as_seconds
from .._core import (
    Address,
    Bind,
    Settings,
    Wire,
    as_name,
    check_trust,
    complete_settings,
    is_literal,
    is_loopback,
    is_wildcard,
    listen_at,
    listen_everywhere,
    load_tls,
    parse_address,
    parse_bind,
    protected_context,
    raise_unchanged,
    require_trio,
)
from .changes import logger
from .member import Member, Options
from .messages import MAX_MEMBERS, VERSION, Introduction
from .state import State
from .team import Team


@protected_context
async def join_team(
    address: str,
    voters: Iterable[str],
    *,
    state: Any = None,
    name: str = "",
    bind: str | None = None,
    timeout: float = 300,
    settings: Settings | None = None,
) -> AsyncIterator[Team]:
    """Be the member at `address`, a `host:port`, of a team that outlives any of its members.

    `voters` are the addresses that found the team and decide who is in it. Others may join with
    no vote. Every member needs the same `voters` and `name`. `state` is what the first generation
    starts from. Each wait for a generation may take `timeout` seconds.

    The member listens at `address`, or on every interface if its host is a name. `bind`, as `host`
    or `host:port`, overrides that. Each generation's mesh takes one more port, which is any free
    one, or one from the range in `bind="host:5000-5010"`.

    Entering waits for nobody. A normal exit leaves the team, and an exception is a loss to it.

    Raises:
        TypeError, ValueError: naming the argument, variable or TLS file that is wrong.
        OSError: if the address cannot be listened on, or a TLS file cannot be read.
    """
    require_trio("join_team")
    own = _parse_member(address, "address")
    listed, name = _parse_voters(voters), as_name(name, "name")
    bound = None if bind is None else parse_bind(bind, "bind")
    timeout = as_seconds(timeout, "timeout")
    if isinstance(settings, Settings) and settings.wire is not Wire.NATIVE:
        raise ValueError("a team needs Wire.NATIVE: the Rust wire cannot say why a mesh ended")
    settings = complete_settings(settings, secret=True, tls=True)
    tls, exposed = load_tls(settings.tls), settings.secret is None and settings.tls is None
    check_trust(settings.codec, strangers_can_join=exposed)
    saved = State(state, settings)
    patience = math.ceil(1000 * settings.unresponsive) if settings.unresponsive < 2**40 else 0
    introduction = Introduction(VERSION, f"{own}#{secrets.token_hex(8)}", name, listed, patience)

    # The user's error is held here, and raised outside the nursery, which would wrap it.
    escaped: BaseException | None = None
    with await _listen(own, bound) as sock:
        here = Address(*sock.getsockname()[:2])
        if exposed and not is_loopback(here.host):
            logger.warning(
                "%s listens on %s with no secret, so whoever can reach it can join the team; "
                "set Settings.secret or TRIO_COLLECTIVE_SECRET",
                own,
                here,
            )
        ports = bound.ports if bound is not None and len(bound.ports) > 1 else range(1)
        options = Options(introduction, Bind(here.host, ports), timeout, settings, tls)
        with contextlib.closing(Member(options, saved)) as member:
            try:
                async with trio.open_nursery() as nursery:
                    member.contacts.start(nursery, sock)
                    try:
                        yield Team(member)
                    except BaseException as error:
                        escaped = error
                    try:
                        await member.finish(normally=escaped is None)
                    finally:
                        member.contacts.stop()
            except BaseExceptionGroup as group:
                # The user's error goes before a cancellation, which is delivered again.
                if escaped is None or group.split(trio.Cancelled)[1] is not None:
                    escaped = _unwrapped(group)
    if escaped is not None:
        try:
            raise_unchanged(escaped)
        finally:
            del escaped


def _unwrapped(group: BaseExceptionGroup[BaseException]) -> BaseException:
    """What the nursery wrapped: the one error beside any cancellations, or one of those."""
    errors = group.split(trio.Cancelled)[1]
    if errors is not None and len(errors.exceptions) > 1:
        return errors
    return (errors or group).exceptions[0]


def _parse_member(text: object, what: str) -> Address:
    address = parse_address(text, what)
    if is_wildcard(address.host):
        raise ValueError(
            f"{what} is {text!r}, which other members cannot dial; to listen on every interface, "
            "pass it as bind="
        )
    return address


def _parse_voters(voters: Iterable[str]) -> tuple[str, ...]:
    if isinstance(voters, str | bytes) or not isinstance(voters, Iterable):
        raise TypeError(f"voters must be a list of host:port strings, not {voters!r}")
    listed = tuple(str(_parse_member(text, f"voters[{n}]")) for n, text in enumerate(voters))
    if not 0 < len(listed) <= MAX_MEMBERS:
        raise ValueError(f"a team needs from 1 to {MAX_MEMBERS} voters, not {len(listed)}")
    for voter in listed:
        if listed.count(voter) > 1:
            raise ValueError(f"{voter} is in voters twice")
    return listed


async def _listen(own: Address, bind: Bind | None) -> trio.socket.SocketType:
    if bind is not None:
        # A range is for the meshes: the others must know this port beforehand.
        return await listen_at(
            (Bind.at(bind.host, 0) if bind.ports[1:] else bind).or_port(own.port)
        )
    if is_literal(own.host) or is_loopback(own.host):
        return await listen_at(Bind.at(own.host, own.port))
    # A pod's own name may not resolve yet, and Debian maps a machine's own to loopback.
    return await listen_everywhere(own.port)
