"""`join_mesh`'s way to a mesh: find the rendezvous, choose where to listen, and register.

Rank 0 is the leader. It serves the rendezvous, either at a fixed address or at a free port that
it publishes in a store. Every other rank is a follower: it dials the rendezvous, listens on the
interface by which it got there, registers that address, and waits for the table of all addresses.
`Forming` then connects the remaining pairs.
"""

import contextlib
import errno
import hmac
import itertools
import math
import secrets
import socket
from collections.abc import AsyncIterator
from typing import Final

import attrs
import trio

from ..engine.session import GRACE
from ..errors import HandshakeError
from ..wire.control import Failure
from ..wire.hello import Redirect, Register, RollCall, Table
from ..wire.limits import WireError
from .address import Address, Bind, is_literal, is_own_machine, is_wildcard
from .attempt import Attempt
from .connector import no_introduction
from .conversation import Conversation, HungUp
from .forming import Forming, act_on_refusal, peer_address
from .listener import (
    NOT_LOCAL,
    Sockets,
    close_all,
    host_of,
    listen,
    listen_at,
    listen_everywhere,
    resolve,
    route_to,
)
from .rendezvous import Rendezvous
from .request import JoinRequest
from .secret import Source
from .stores import Invitation, MasterKey, StoreKey

_WHO: Final = "the rendezvous"
#: Seconds for which an invitation that cannot be followed is taken for an earlier attempt's.
_MAYBE_STALE: Final = 10.0
#: How many looks at a store come before the usual pauses, each half as long as the next.
_QUICK_LOOKS: Final = 4
#: The rendezvous that this run serves, each with its mesh's name and an event for its end.
_serving: Final = trio.lowlevel.RunVar[dict[Address, tuple[str, trio.Event]]]("serving")


async def join(attempt: Attempt, request: JoinRequest) -> None:
    """Attach a connection to every other rank, or fail the engine."""
    engine = attempt.engine
    awaited = [0] if engine.rank > 0 else range(1, engine.size)
    engine.session.overdue = lambda: attempt.timed_out(awaited)
    if engine.size == 1:
        return
    role = (_Follower if engine.rank > 0 else _Leader)(attempt, request)
    try:
        await role.run()
    except HandshakeError as error:
        engine.fail(error)
    except OSError as error:
        attempt.fail_for(error)
    finally:
        role.close()


class _Role:
    """What rank 0 and the others share: the store, if there is one, and listening sockets."""

    def __init__(self, attempt: Attempt, request: JoinRequest) -> None:
        self._attempt, self._engine = attempt, attempt.engine
        self._leader, self._own_secret = attempt.name(0), attempt.credentials.secret
        self._request, self._launch = request, request.launch
        self._sockets: Sockets = []
        on_loopback = request.interface is not None and is_own_machine(request.interface)
        self._may_span_hosts = request.launch.may_span_hosts and not on_loopback
        self._key: StoreKey | None = None
        if request.store is not None:
            self._key = StoreKey(request.store, request.name)
        elif request.launch.master is not None:
            self._key = MasterKey(request.launch.master, request.name)

    def close(self) -> None:
        close_all(self._sockets)
        if self._key is not None:
            self._key.close()

    def _use_invitation(self, invitation: Invitation) -> None:
        """Tie the secret to the published address, since strangers may write to the store too.

        Otherwise one could publish its own address, and pass a rank's proof on to rank 0.
        """
        attempt = self._attempt
        shared = attempt.credentials.source is Source.STORE
        if secret := (invitation.secret.encode() if shared else self._own_secret):
            # In lower case, since reading an address puts its host name in lower case.
            tied = hmac.digest(secret, str(invitation.address).lower().encode(), "sha256")
            attempt.credentials = attempt.credentials._replace(secret=tied)
        attempt.identity = invitation.identity

    def _may_have_outer_address(self, host: str, resolved: str) -> bool:
        """Whether `host` means loopback here, while ranks elsewhere may know another address.

        Debian maps a machine's own name to 127.0.1.1, and some launchers tell the first node of a
        torch job that the master is localhost.
        """
        return is_own_machine(resolved) and (not is_own_machine(host) or self._may_span_hosts)

    async def _listen_on(self, local_host: str, *, everywhere: bool) -> Address:
        """Listen on the interface that has `local_host`; return what to advertise."""
        bind, advertise = self._request.bind, self._request.advertise
        if self._request.interface is not None:
            local_host, everywhere = self._request.interface, False
        close_all(self._sockets)
        # Nothing could forward an advertised port to one that is chosen at random.
        port = advertise.port if advertise is not None else 0
        if bind is not None:
            sock = await listen_at(bind.or_port(port))
        elif everywhere:
            sock = await listen_everywhere(port)
        else:
            sock = await listen_at(Bind.at(local_host, port))
        self._sockets.append(sock)
        host, port = sock.getsockname()[:2]
        if advertise is not None:
            return Address(advertise.host, advertise.port or port)
        # A rank that got here over loopback does not know its outer address. It advertises the
        # wildcard, and the others put in the address by which they reached this machine.
        known = is_wildcard(host) and not is_own_machine(local_host)
        return Address(local_host if known else host, port)


class _Leader(_Role):
    async def run(self) -> None:
        self._attempt.identity = secrets.token_hex(16)
        await self._serve_rendezvous()
        await Forming(self._attempt).over_tcp(None, {})

    async def _serve_rendezvous(self) -> None:
        attempt, launch, redirect = self._attempt, self._launch, None
        async with contextlib.AsyncExitStack() as stack:
            with trio.move_on_at(attempt.deadline) as timeout:
                if launch.rendezvous is not None:
                    await stack.enter_async_context(self._take_turn(launch.rendezvous))
                    await self._listen_for(launch.rendezvous, self._request.bind, self._sockets)
                    redirect = await self._listen_on_interface()
                elif isinstance(self._key, MasterKey) and not launch.agent_serves:
                    await self._serve_store(self._key)
                if self._key is not None:
                    await self._publish(self._key)
            if timeout.cancelled_caught:
                return self._engine.fail(self._engine.session.overdue())
            published = self._key is not None
            rendezvous = Rendezvous(attempt, self._request, redirect, published=published)
            await rendezvous.serve(self._sockets)
            # Free MASTER_PORT before any rank enters, since one may then serve a store there.
            self.close()

    async def _listen_on_interface(self) -> Address | None:
        """Listen on the chosen interface too, and return where to send the other ranks.

        A `bind` with a single port goes first, since the rendezvous may be forwarded to that port.
        """
        interface, bind = self._request.interface, self._request.bind
        is_served = {sock.getsockname()[0] for sock in self._sockets} == {interface}
        if not interface or is_served or (bind is not None and len(bind.ports) == 1):
            return None
        sock = await listen_at(Bind(interface, range(1) if bind is None else bind.ports))
        self._sockets.append(sock)
        return Address(host_of(sock.getsockname()), sock.getsockname()[1])

    @contextlib.asynccontextmanager
    async def _take_turn(self, address: Address) -> AsyncIterator[None]:
        """Let meshes of different names, joined at once, share one port."""
        serving = _serving.get({})
        _serving.set(serving)
        while address in serving and serving[address][0] != self._request.name:
            other, served = serving[address]
            self._attempt.note("turn", f"{address} was still serving the mesh named {other!r}")
            await served.wait()
        self._attempt.note("turn", None)
        turn = (self._request.name, trio.Event())
        serving.setdefault(address, turn)
        try:
            yield
        finally:
            self.close()
            if serving.get(address) is turn:
                del serving[address]
            turn[1].set()

    async def _resolve_patiently(self, address: Address) -> list[tuple[int, object]]:
        retries = map(self._attempt.pause, itertools.count())
        while True:
            try:
                targets = await resolve(address)
            except socket.gaierror as error:
                self._attempt.note(address, f"{self._leader} cannot look up {address}: {error}")
                await trio.sleep(next(retries))
            else:
                self._attempt.note(address, None)
                return targets

    async def _listen_for(self, address: Address, bind: Bind | None, sockets: Sockets) -> None:
        """Listen wherever the callers of a fixed `address` arrive, adding to `sockets`."""
        if bind is not None:
            # The others could not know which port of a range was free, so a range is no port.
            port = bind.ports[0] if len(bind.ports) == 1 else 0
            sockets.append(await listen_at(Bind.at(bind.host, port or address.port)))
            if is_wildcard(bind.host) and port in (0, address.port):
                return
        targets = await self._resolve_patiently(address)
        if bind is None and any(
            self._may_have_outer_address(address.host, host_of(t)) for _, t in targets
        ):
            return sockets.append(await listen_everywhere(address.port))
        bound = [sock.getsockname() for sock in sockets]
        for family, target in targets:
            try:
                if target not in bound:
                    sockets.append(await listen(family, target))
            except OSError as error:
                if error.errno not in NOT_LOCAL:
                    raise
        if sockets:
            return
        own = self._attempt.hello().host
        foreign = f"{address}, which is not an address of its own machine, {own}"
        self._attempt.note("foreign", f"rank 0 is looked for at {foreign}")
        if is_literal(address.host):
            raise OSError(
                errno.EADDRNOTAVAIL,
                f"rank 0 cannot serve the rendezvous at {foreign}; if connections to it are "
                "forwarded here, pass bind=",
            )
        # The name may be that of a load balancer, or mean something else on other machines.
        sockets.append(await listen_everywhere(address.port))

    async def _serve_store(self, key: MasterKey) -> None:
        """Serve the store at MASTER_ADDR, as `init_process_group` would, unless that has."""
        try:
            await key.serve(lambda sockets: self._listen_for(key.address, None, sockets))
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                raise

    async def _publish(self, key: StoreKey) -> None:
        attempt = self._attempt
        host = attempt.hello().host
        address = await (
            self._listen_by_name(host) if key.address is None else self._listen_towards(key)
        )
        if is_own_machine(address.host):
            attempt.note("loopback", f"{self._leader} listens at {address}, on loopback only")
        secret = secrets.token_hex(32) if attempt.credentials.source is Source.STORE else ""
        invitation = Invitation(attempt.identity, address, host, secret)
        self._use_invitation(invitation)
        for tries in itertools.count():
            try:
                await key.publish(invitation)
                return attempt.note("store", None)
            except OSError as error:
                attempt.note("store", str(error))
            await trio.sleep(attempt.pause(tries))

    async def _listen_towards(self, key: StoreKey) -> Address:
        """Listen on the interface by which the store is reached."""
        assert key.address is not None
        local_host = await route_to(*(await self._resolve_patiently(key.address))[0])
        everywhere = self._may_have_outer_address(key.address.host, local_host)
        return await self._listen_on(local_host, everywhere=everywhere)

    async def _listen_by_name(self, host: str) -> Address:
        """Listen where this machine's name leads: a store in a file says nothing of the network."""
        try:
            local_host = host_of((await resolve(Address(host, 0)))[0][1])
        except (socket.gaierror, UnicodeError):
            host = local_host = "127.0.0.1"
        everywhere = is_own_machine(local_host) and not is_own_machine(host)
        address = await self._listen_on(local_host, everywhere=everywhere)
        return Address(host, address.port) if is_wildcard(address.host) else address


class _Follower(_Role):
    #: An invitation that could not be followed, and when that first happened.
    _failing: tuple[Invitation, float] | None = None
    #: Where the rendezvous has just told this rank to register.
    _redirect: Address | None = None
    #: Whom to dial, once the rendezvous has said so.
    _addresses: dict[int, Address] | None = None

    async def run(self) -> None:
        attempt = self._attempt
        for tries in itertools.count():
            await self._visit(tries)
            if self._addresses is not None:
                return await Forming(attempt).over_tcp(self._sockets[0], self._addresses)
            # Ranks that share a store tend to arrive together, so their first looks come quickly.
            pause = attempt.pause(tries if self._key is None else tries - _QUICK_LOOKS)
            await trio.sleep_until(min(trio.current_time() + pause, attempt.deadline))
            if trio.current_time() >= attempt.deadline:
                return self._engine.fail(self._engine.session.overdue())

    async def _visit(self, tries: int) -> None:
        """Make one try at the rendezvous."""
        attempt = self._attempt
        with trio.move_on_at(attempt.deadline) as reaching:
            invitation = None if self._key is None else await self._read_invitation(self._key)
            address = self._launch.rendezvous if invitation is None else invitation.address
            if address is None:
                return
            who, began = _WHO, trio.current_time()
            if self._redirect is not None:
                # Only for this try, since a rank 0 that restarts listens at another port.
                who, address, self._redirect = "rank 0's interface", self._redirect, None

            async def talk(conversation: Conversation, _: None) -> None:
                # From here on the deadline must leave the connection open for one last question.
                reaching.deadline, round_trips = math.inf, trio.current_time() - began
                with trio.move_on_at(attempt.deadline):
                    return await self._register(conversation, address)
                await self._ask_who_is_missing(conversation, GRACE + round_trips)

            try:
                answered = await attempt.dial(who, address, no_introduction, talk, tries=tries)
            except HandshakeError:
                if invitation is None or self._has_stood(invitation):
                    raise
            else:
                if not answered and invitation is not None:
                    self._check_reach(invitation)

    async def _read_invitation(self, key: StoreKey) -> Invitation | None:
        """Keys outlive restarts, so this may be an old attempt's: it is read anew for each try."""
        attempt = self._attempt
        try:
            invitation = await key.read()
        except OSError as error:
            attempt.note("store", str(error))
            return None
        attempt.note("store", None if invitation else f"{self._leader} has published no address")
        if invitation is None:
            return None
        if attempt.credentials.source is Source.STORE and not invitation.secret:
            attempt.note("store", f"{self._leader} has a secret or TLS set, unlike this rank")
            return None
        self._use_invitation(invitation)
        # Rank 0 publishes a wildcard if ranks on other machines may have to dial its machine.
        self._may_span_hosts = is_wildcard(invitation.address.host)
        if is_wildcard(invitation.address.host) and key.address is not None:
            address = Address(key.address.host, invitation.address.port)
            return attrs.evolve(invitation, address=address, host="")
        return invitation

    def _check_reach(self, invitation: Invitation) -> None:
        here = self._attempt.hello().host
        if not is_own_machine(invitation.address.host) or invitation.host in ("", here):
            return
        problem = (
            f"{self._leader} listens at {invitation.address} on {invitation.host}, which "
            f"{self._attempt.name(self._engine.rank)} cannot reach from {here}: on "
            f"{self._leader}, {self._request.advice}"
        )
        self._attempt.note("store", problem)
        if self._has_stood(invitation):
            raise HandshakeError(problem)

    def _has_stood(self, invitation: Invitation) -> bool:
        """Whether an invitation that leads nowhere has lasted too long to be an old attempt's."""
        if self._failing is None or self._failing[0] != invitation:
            self._failing = (invitation, trio.current_time())
        return trio.current_time() - self._failing[1] >= _MAYBE_STALE

    async def _register(self, conversation: Conversation, rendezvous: Address) -> None:
        attempt, engine = self._attempt, self._engine
        here = conversation.own_address().host
        own = await self._listen_on(
            here, everywhere=self._may_have_outer_address(rendezvous.host, here)
        )
        name, job, wire = self._request.name, self._launch.job, engine.settings.wire.name
        await conversation.send(Register(attempt.hello(), name, job, wire, (own.host, own.port)))
        attempt.note(_WHO, f"{conversation.where} answers, and its log names who is missing")
        try:
            while isinstance(answer := await conversation.receive(), RollCall):
                # If rank 0 has gone, what it said last is still to be read.
                with contextlib.suppress(HungUp):
                    await conversation.send(answer)
        finally:
            attempt.note(_WHO, None)
        if isinstance(answer, Redirect):
            self._redirect = peer_address(*answer.address)
            return
        if not isinstance(answer, Table):
            return act_on_refusal(attempt, conversation, answer, 0)
        if len(answer.addresses) != engine.rank - 1:
            raise WireError(f"a table of {len(answer.addresses)} addresses")
        table = [peer_address(*address) for address in answer.addresses]
        attempt.note(conversation.where, None)
        attempt.identity = answer.hello.attempt
        engine.attach(0, conversation.hand_over(), answer.hello, conversation.round_trip)
        self._addresses = {
            rank: Address(conversation.host, address.port) if is_wildcard(address.host) else address
            for rank, address in enumerate(table, start=1)
        }

    async def _ask_who_is_missing(self, conversation: Conversation, patience: float) -> None:
        self._attempt.note(_WHO, f"{conversation.where} answered, but did not say who is missing")
        with trio.move_on_after(patience):
            conversation.half_close()
            while isinstance(answer := await conversation.receive(), RollCall):
                pass
            if isinstance(answer, Failure) and answer.causes:
                act_on_refusal(self._attempt, conversation, answer, 0)
