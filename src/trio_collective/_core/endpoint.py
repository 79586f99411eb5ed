"""A fixed address at which a process meets others, and forms one mesh after another with them."""

import contextlib
from collections.abc import Sequence
from typing import Self

import trio

from .api.mesh import Mesh
from .connect.address import Address, Bind, is_literal, is_own_machine, parse_bind
from .connect.connector import Connector, Introduce, T, Talk
from .connect.credentials import Credentials, find_credentials
from .connect.listener import Listener, listen_at, listen_everywhere, require_trio
from .connect.secret import Source
from .connect.variables import read_settings
from .opening import open_at_addresses
from .settings import Settings, Wire

#: Callers that may be in their handshake at once, on top of the connector's spare places.
_EXPECTED_CALLERS = 192


class Endpoint(Connector):
    """All that a team needs of the network. Every connection is authenticated.

    As a context manager, it closes its socket and its connections on exit.
    """

    def __init__(
        self,
        sock: trio.socket.SocketType,
        ports: range,
        settings: Settings,
        credentials: Credentials,
    ) -> None:
        super().__init__(credentials, settings.liveness, _EXPECTED_CALLERS)
        #: The caller's settings, completed from the environment.
        self.settings = settings
        self._socket, self._meshes = sock, Bind(sock.getsockname()[0], ports)

    @classmethod
    async def open(
        cls, own: Address, bind: str | None, settings: Settings | None, *, what: str
    ) -> Self:
        """Listen so as to be reached at `own`. `what` names the public function, for errors.

        A range of ports in `bind` is for the meshes: the others must know this port beforehand.

        Raises:
            TypeError, ValueError: naming the argument, variable or TLS file that is wrong.
            OSError: if the address cannot be listened on, or a key or TLS file cannot be read.
        """
        require_trio(what)
        bound = None if bind is None else parse_bind(bind, "bind")
        settings = read_settings(settings)
        if settings.wire is not Wire.NATIVE:
            raise ValueError(f"{what} needs Wire.NATIVE: the Rust wire cannot say why a mesh ended")
        credentials, ports = find_credentials(settings, Source.KEY_FILE), range(1)
        if bound is not None and len(bound.ports) > 1:
            bound, ports = Bind.at(bound.host, 0), bound.ports
        if bound is not None:
            sock = await listen_at(bound.or_port(own.port))
        elif is_literal(own.host) or is_own_machine(own.host):
            sock = await listen_at(Bind.at(own.host, own.port))
        else:
            # A pod's own name may not resolve yet, and Debian maps a machine's own to loopback.
            sock = await listen_everywhere(own.port)
        return cls(sock, ports, settings, credentials)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()
        super().close()

    async def serve(self, introduce: Introduce[T], talk: Talk[T]) -> None:
        """Serve those who dial this address, until cancelled."""
        await self.accept(self._socket, introduce, talk)

    async def listen_for_mesh(self) -> Listener:
        """Listen on one more port of the same interface. Raises `OSError`."""
        return Listener(await listen_at(self._meshes))

    def open_mesh(
        self,
        rank: int,
        listener: Listener,
        addresses: Sequence[Address],
        timeout: float,
        identity: str,
    ) -> contextlib.AbstractAsyncContextManager[Mesh]:
        """As the function `open_mesh`, but callers with another `identity` are turned away."""
        return open_at_addresses(
            rank, listener, addresses, timeout, self.settings, self.credentials, identity
        )
