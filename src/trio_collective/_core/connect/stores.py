"""One key in a store of torch's, through which rank 0 says where it listens.

A store's calls block and cannot be interrupted, so each runs in a worker thread, which is abandoned
if the caller is cancelled. Much of the care here keeps such a thread from harming a later attempt.
`StoreKey` uses a store that the program has. `MasterKey` connects to the one at MASTER_ADDR by
itself, and on rank 0 serves it if nothing else does.
"""

import importlib.util
import json
import socket
import threading
import weakref
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, Final, Protocol, TypeVar

import attrs
import trio

from ..._text import printable
from .address import Address, parse_address
from .listener import Sockets, close_all
from .variables import RENDEZVOUS_VARIABLE

T = TypeVar("T")

# torch's calls cannot be interrupted, so this bounds the life of a thread that was abandoned.
_CALL_TIMEOUT: Final = timedelta(seconds=30)
#: Held while a key is written, so that an abandoned thread cannot undo the next attempt's write.
_writing: Final = weakref.WeakValueDictionary[str, threading.Lock]()


class Store(Protocol):
    """What `join_mesh` uses of a `torch.distributed.Store`. It calls these in worker threads."""

    def set(self, key: str, value: str, /) -> object: ...
    def get(self, key: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...


@attrs.frozen
class Invitation:
    """What rank 0 publishes. It is one value, so that no reader mixes two attempts."""

    identity: str
    #: With a wildcard for its host, it is on the store's machine.
    address: Address
    #: The name of rank 0's machine.
    host: str
    #: Empty, except for a process group of torch's that has no secret of its own.
    secret: str = attrs.field(repr=False)

    def encode(self) -> str:
        return json.dumps([self.identity, str(self.address), self.host, self.secret])

    @classmethod
    def decode(cls, value: bytes) -> "Invitation":
        """Raises `ValueError`."""
        match json.loads(value):
            case [str(identity), str(address), str(host), str(secret), *_] if secret.isascii():
                return cls(identity, parse_address(address, "the store's address"), host, secret)
        raise ValueError("no invitation")


class StoreKey:
    """A mesh's key in a store that the program has, for one task at a time.

    A failure of the store is an `OSError`. A cancelled call returns at once; a cancelled `publish`
    may still take effect, but not after a later one.
    """

    def __init__(self, store: Any, name: str) -> None:
        self._store, self._key = store, f"trio_collective/{name!a}"
        #: Where the store is served, if that is by TCP.
        self.address = _address_of(store)

    async def publish(self, invitation: Invitation) -> None:
        """Overwrite the key."""
        writing, given_up = _writing.setdefault(self._key, threading.Lock()), threading.Event()

        def write(store: Store) -> None:
            with writing:
                if not given_up.is_set():
                    store.set(self._key, invitation.encode())
                    # set() waits for no answer, so by itself it would not notice a broken store.
                    store.check([self._key])

        try:
            await self._call(write)
        finally:
            given_up.set()

    async def read(self) -> Invitation | None:
        """The key's value, or `None` while nobody has published one."""

        def fetch(store: Store) -> bytes | None:
            # get() alone would wait for the key, and print when it gave up.
            return bytes(store.get(self._key)) if store.check([self._key]) else None

        value = await self._call(fetch)
        try:
            return None if value is None else Invitation.decode(value)
        except (ValueError, RecursionError):
            # Not shown, since it may hold a secret.
            raise OSError(
                f"the store's key {self._key} holds no address; every rank needs the same release"
            ) from None

    def close(self) -> None:
        # A store has no close(); its sockets go with the last reference.
        self._store = None

    async def _call(self, operation: Callable[[Store], T]) -> T:
        store = self._store
        return await _in_thread(lambda: operation(store), "the store")


@attrs.define(eq=False)
class _Server:
    """A store that rank 0 serves. Meshes that are joined at once share it."""

    store: Any = None
    users: int = 0
    starting: trio.Lock = attrs.Factory(trio.Lock)


_servers: Final = trio.lowlevel.RunVar[dict[Address, _Server]]("servers")


class MasterKey(StoreKey):
    """The same, in the store at MASTER_ADDR. After a failure, the next call connects afresh.

    A torch that cannot be imported is an `ImportError`.
    """

    address: Address

    def __init__(self, address: Address, name: str) -> None:
        super().__init__(None, name)
        self.address = address
        self._server: _Server | None = None

    async def serve(self, listen: Callable[[Sockets], Awaitable[None]]) -> None:
        """Serve the store until `close`, on the first socket that `listen` adds to its list.

        Raises:
            OSError: from `listen`, as when something else serves that port.
        """
        servers = _servers.get({})
        _servers.set(servers)
        server = self._server = servers.setdefault(self.address, _Server())
        server.users += 1
        async with server.starting:
            if server.store is not None:
                return
            what, sockets = f"torch's store at {self.address}", Sockets()
            make = await _in_thread(_import_tcp_store, what)
            try:
                await listen(sockets)
                handed = socket.socket(fileno=sockets.pop(0).detach())
            finally:
                close_all(sockets)
            handed.setblocking(True)
            descriptor = handed.detach()
            # As torch's own is made, so that `init_process_group` in another thread can share it.
            options = {"is_master": True, "multi_tenant": True, "master_listen_fd": descriptor}
            # Not abandoned, or the port could still be taken when the caller tries again.
            with trio.CancelScope(shield=True):
                server.store = await _in_thread(lambda: self._open(make, **options), what)

    def close(self) -> None:
        super().close()
        server, self._server = self._server, None
        if server is not None:
            server.users -= 1
            if not server.users:
                server.store = None
                del _servers.get()[self.address]

    async def _call(self, operation: Callable[[Store], T]) -> T:
        # Put back only on success, so that no later call shares it with an abandoned thread.
        held, self._store = [self._store], None
        if held[0] is None and importlib.util.find_spec("torch") is None:
            raise _needs_torch("it is not installed")
        await self._probe()

        def call() -> tuple[Any, T]:
            client = held.pop() or self._open(_import_tcp_store(), is_master=False)
            return client, operation(client)

        self._store, result = await _in_thread(call, f"torch's store at {self.address}")
        return result

    async def _probe(self) -> None:
        """Raise if nothing listens. torch would retry, and print a stack trace each time."""
        try:
            stream = await trio.open_tcp_stream(self.address.host, self.address.port)
        except OSError as error:
            raise OSError(f"cannot reach torch's store at {self.address}: {error}") from error
        stream.socket.close()

    def _open(self, make: Any, **options: object) -> Any:
        host, port = self.address.host, self.address.port
        return make(host, port, timeout=_CALL_TIMEOUT, wait_for_workers=False, **options)


def check_store(store: object) -> None:
    if not all(callable(getattr(store, method, None)) for method in ("set", "get", "check")):
        raise TypeError(f"store must be a torch.distributed.Store, not {type(store).__name__}")


def _address_of(store: Any) -> Address | None:
    while hasattr(store, "underlying_store"):  # a PrefixStore
        store = store.underlying_store
    if not getattr(store, "host", None):
        return None
    return parse_address(store.host, "the store's host", default_port=store.port)


async def _in_thread(call: Callable[[], T], what: str) -> T:
    def translated() -> T:
        try:
            return call()
        except (RuntimeError, ValueError) as error:
            # The rest of torch's message is a C++ stack trace.
            reason = printable(str(error).partition("\n")[0])
        # Raised out here, so that no traceback keeps a client's socket open.
        raise OSError(f"{what} failed: {reason}")

    return await trio.to_thread.run_sync(translated, abandon_on_cancel=True)


def _import_tcp_store() -> Any:
    try:
        from torch.distributed import TCPStore
    except (ImportError, OSError) as error:
        raise _needs_torch(f"importing it failed ({error})") from error
    return TCPStore


def _needs_torch(problem: str) -> ImportError:
    return ImportError(
        f"meeting through MASTER_ADDR and MASTER_PORT needs torch, but {problem}: set "
        f"{RENDEZVOUS_VARIABLE} on every rank to rank 0's host and a free port, as in node0:29400",
        name="torch",
    )
