"""`join_mesh`'s way to a mesh: find the rendezvous, choose where to listen, and register."""

import contextlib
import errno
import secrets
import socket
from collections.abc import AsyncIterator
from typing import Final

import attrs
import trio

from .._engine.ending import GRACE
from .._errors import HandshakeError
from .._wire.control import Failure
from .._wire.hello import Register, RollCall, Table
from .._wire.limits import WireError
from .address import Address, is_literal, is_loopback, is_wildcard, parse_address
from .attempt import Attempt, pauses
from .conversation import Conversation, HungUp
from .forming import Forming, dialable, obey
from .launchers import RENDEZVOUS_VARIABLE, Placement
from .listener import NOT_LOCAL, host_of, listen, listen_at, listen_everywhere, new_socket, resolve
from .rendezvous import Rendezvous
from .torch_store import AgentStore

_WHO: Final = "the rendezvous"
#: The rendezvous that this run serves, each with its mesh's name and an event for its end.
_serving: Final = trio.lowlevel.RunVar[dict[Address, tuple[str, trio.Event]]]("serving")


@attrs.frozen
class Options:
    placement: Placement
    name: str
    #: A port of 0 stands for none given.
    bind: Address | None
    advertise: Address | None


def _loopback_by_accident(host: str, resolved: str) -> bool:
    """Debian maps a machine's own name to 127.0.1.1, while other machines get its real address."""
    return is_loopback(resolved) and not is_literal(host) and not is_loopback(host)


class Joining:
    def __init__(self, attempt: Attempt, options: Options) -> None:
        self._attempt, self._engine, self._options = attempt, attempt.engine, options
        self._placement = placement = options.placement
        self._store = AgentStore(placement.store, options.name) if placement.store else None
        self._sockets: list[trio.socket.SocketType] = []

    async def run(self) -> None:
        awaited = [0] if self._engine.rank > 0 else range(1, self._engine.size)
        self._engine.holdup = lambda: self._attempt.timed_out(awaited)
        try:
            if self._engine.rank > 0:
                await self._follow()
            elif self._engine.size > 1:
                await self._lead()
        except HandshakeError as error:
            self._engine.fail(error)
        except OSError as error:
            self._attempt.fail_for(error)
        finally:
            self._stop_listening()
            if self._store is not None:
                self._store.close()

    def _stop_listening(self) -> None:
        while self._sockets:
            self._sockets.pop().close()

    async def _listen_near(self, local_host: str, target: Address) -> Address:
        """Listen on the interface by which `target` is reached; return what to advertise."""
        bind, advertise = self._options.bind, self._options.advertise
        self._stop_listening()
        # Nothing could forward an advertised port to one that is chosen at random.
        port = advertise.port if advertise is not None else 0
        if bind is not None:
            sock = await listen_at(Address(bind.host, bind.port or port))
        elif _loopback_by_accident(target.host, local_host):
            sock = await listen_everywhere(port)
        else:
            sock = await listen_at(Address(local_host, port))
        self._sockets.append(sock)
        host, port = sock.getsockname()[:2]
        if advertise is not None:
            return Address(advertise.host, advertise.port or port)
        return Address(local_host if is_wildcard(host) else host, port)

    def _store_failed(self, error: OSError) -> None:
        if not self._placement.store_is_agents:
            raise ValueError(
                f"nothing serves torch's store at {self._placement.store} ({error}): set "
                f"{RENDEZVOUS_VARIABLE} to a free host:port on rank 0's machine"
            ) from error
        self._attempt.note("store", f"torchrun's store at {self._placement.store}: {error}")

    # Rank 0

    async def _lead(self) -> None:
        attempt, placement = self._attempt, self._placement
        attempt.identity = secrets.token_hex(16)
        async with contextlib.AsyncExitStack() as stack:
            with trio.move_on_at(attempt.deadline) as timeout:
                if placement.rendezvous is None:
                    await self._publish()
                else:
                    await stack.enter_async_context(self._take_turn(placement.rendezvous))
                    await self._listen_at_rendezvous(placement.rendezvous)
            if timeout.cancelled_caught:
                return self._engine.fail(self._engine.holdup())
            name, published = self._options.name, placement.rendezvous is None
            await Rendezvous(attempt, name, placement.job, published=published).serve(self._sockets)
            self._stop_listening()
        await Forming(attempt).over_tcp(None, {})

    @contextlib.asynccontextmanager
    async def _take_turn(self, address: Address) -> AsyncIterator[None]:
        """Let meshes of different names, joined at once, share one port."""
        serving = _serving.get({})
        _serving.set(serving)
        while address in serving and serving[address][0] != self._options.name:
            other, served = serving[address]
            self._attempt.note("turn", f"{address} was still serving the mesh named {other!r}")
            await served.wait()
        self._attempt.note("turn", None)
        turn = (self._options.name, trio.Event())
        serving.setdefault(address, turn)
        try:
            yield
        finally:
            self._stop_listening()
            if serving.get(address) is turn:
                del serving[address]
            turn[1].set()

    async def _resolve_patiently(self, address: Address) -> list[tuple[int, object]]:
        retries = pauses()
        while True:
            try:
                targets = await resolve(address)
            except socket.gaierror as error:
                self._attempt.note(address, f"rank 0 itself cannot look up {address}: {error}")
                await trio.sleep(next(retries)[1])
            else:
                self._attempt.note(address, None)
                return targets

    async def _listen_at_rendezvous(self, address: Address) -> None:
        bind = self._options.bind
        if bind is not None:
            bind = Address(bind.host, bind.port or address.port)
            self._sockets.append(await listen_at(bind))
            if is_wildcard(bind.host) and bind.port == address.port:
                return
        targets = await self._resolve_patiently(address)
        if bind is None and any(
            _loopback_by_accident(address.host, host_of(t)) for _, t in targets
        ):
            targets = []
        bound = [sock.getsockname() for sock in self._sockets]
        for family, target in targets:
            try:
                if target not in bound:
                    self._sockets.append(await listen(family, target))
            except OSError as error:
                if error.errno not in NOT_LOCAL:
                    raise
        if self._sockets:
            return
        if is_literal(address.host):
            raise OSError(
                errno.EADDRNOTAVAIL,
                f"rank 0 cannot serve the rendezvous at {address}, which is not an address of its "
                "machine; if connections to it are forwarded here, pass bind=",
            )
        # The name may be that of a load balancer, or mean something else on other machines.
        self._sockets.append(await listen_everywhere(address.port))

    async def _publish(self) -> None:
        store = self._placement.store
        assert self._store is not None and store is not None
        family, target = (await self._resolve_patiently(store))[0]
        with new_socket(family, socket.SOCK_DGRAM) as probe:
            await probe.connect(target)  # this only picks a route
            address = await self._listen_near(host_of(probe.getsockname()), store)
        overridden = self._options.bind or self._options.advertise
        if _loopback_by_accident(store.host, address.host) and not overridden:
            address = Address(store.host, address.port)
        for _, pause in pauses():
            try:
                await self._store.publish(f"{self._attempt.identity} {address}")
                return
            except OSError as error:
                self._store_failed(error)
            await trio.sleep(pause)

    # The other ranks

    async def _follow(self) -> None:
        attempt = self._attempt
        for tries, pause in pauses():
            if (addresses := await self._visit(tries)) is not None:
                return await Forming(attempt).over_tcp(self._sockets[0], addresses)
            await trio.sleep_until(min(trio.current_time() + pause, attempt.deadline))
            if trio.current_time() >= attempt.deadline:
                return self._engine.fail(self._engine.holdup())

    async def _find_rendezvous(self) -> Address | None:
        if self._store is None:
            return self._placement.rendezvous
        # Keys outlive restarts, so this may be an old attempt's: read it anew for each try.
        try:
            value = await self._store.read()
        except OSError as error:
            self._store_failed(error)
            return None
        self._attempt.note("store", None if value else "rank 0 has published no address")
        if value is None:
            return None
        self._attempt.identity, _, address = value.partition(" ")
        return parse_address(address, "the address in torchrun's store")

    async def _visit(self, tries: int) -> dict[int, Address] | None:
        """One try at the rendezvous. Returns the addresses to dial, if it gave them."""
        async with contextlib.AsyncExitStack() as stack:
            conversation = None
            with trio.move_on_at(self._attempt.deadline) as timeout:
                if (address := await self._find_rendezvous()) is not None:
                    began = trio.current_time()
                    dialling = self._attempt.dial(_WHO, address, tries, greet=True)
                    if conversation := await stack.enter_async_context(dialling):
                        round_trips = trio.current_time() - began
                        return await self._register(conversation, address)
            if timeout.cancelled_caught and conversation is not None:
                await self._ask_who_is_missing(conversation, GRACE + round_trips)
        return None

    async def _register(
        self, conversation: Conversation, rendezvous: Address
    ) -> dict[int, Address] | None:
        attempt, engine = self._attempt, self._engine
        assert isinstance(conversation.stream, trio.SocketStream)
        try:
            sock = conversation.stream.socket
            here, there = host_of(sock.getsockname()), host_of(sock.getpeername())
        except OSError as error:
            raise HungUp(f"the connection broke ({error})") from error
        own = await self._listen_near(here, rendezvous)
        name, job, wire = self._options.name, self._placement.job, engine.settings.wire.name
        await conversation.send(Register(attempt.hello(), name, job, wire, (own.host, own.port)))
        attempt.note(_WHO, f"{conversation.where} answers, and rank 0's log names who is missing")
        try:
            while isinstance(answer := await conversation.receive(), RollCall):
                # If rank 0 has gone, what it said last is still to be read.
                with contextlib.suppress(HungUp):
                    await conversation.send(answer)
        finally:
            attempt.note(_WHO, None)
        if not isinstance(answer, Table):
            obey(engine, answer, 0)
            return None
        if len(answer.addresses) != engine.rank - 1:
            raise WireError(f"a table of {len(answer.addresses)} addresses")
        table = [dialable(*address) for address in answer.addresses]
        attempt.identity = answer.hello.attempt
        engine.attach(0, conversation.hand_over(), answer.hello)
        # A rank that reached the rendezvous by loopback is on the rendezvous's machine.
        remote = not is_loopback(there)
        return {
            rank: Address(there, address.port) if remote and is_loopback(address.host) else address
            for rank, address in enumerate(table, start=1)
        }

    async def _ask_who_is_missing(self, conversation: Conversation, patience: float) -> None:
        assert isinstance(conversation.stream, trio.SocketStream)
        self._attempt.note(_WHO, f"{conversation.where} answered, but did not say who is missing")
        with trio.move_on_after(patience), contextlib.suppress(trio.BrokenResourceError):
            await conversation.stream.send_eof()
            while isinstance(answer := await conversation.receive(), RollCall):
                pass
            if isinstance(answer, Failure) and answer.causes:
                obey(self._engine, answer, 0)
