"""One key in the store of torchrun's agent, through which rank 0 says where it listens."""

import importlib.util
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import trio

from .._text import printable
from .address import Address
from .launchers import RENDEZVOUS_VARIABLE

T = TypeVar("T")

# torch's calls cannot be interrupted, so this bounds the life of a thread that was abandoned.
_CALL_TIMEOUT = timedelta(seconds=30)


class AgentStore:
    """A client of torch's ``TCPStore``, for one task at a time.

    A failure of the store is an `OSError`, and the next call connects afresh. A torch that cannot
    be imported is an `ImportError`. A cancelled call returns at once; a cancelled `publish` may
    still take effect.
    """

    def __init__(self, address: Address, name: str) -> None:
        self._address = address
        self._key = f"trio_collective/{name!a}"
        self._client: Any = None

    async def publish(self, value: str) -> None:
        """Overwrite the key."""

        def write(client: Any) -> None:
            client.set(self._key, value)
            # set() waits for no answer, so by itself it would not notice a broken store.
            client.check([self._key])

        await self._call(write)

    async def read(self) -> str | None:
        """The key's value, or `None` while nobody has published one."""

        def fetch(client: Any) -> str | None:
            # get() alone would wait for the key, and print when it gave up.
            if not client.check([self._key]):
                return None
            return bytes(client.get(self._key)).decode(errors="replace")

        return await self._call(fetch)

    def close(self) -> None:
        # A TCPStore has no close(); its socket goes with the last reference.
        self._client = None

    async def _call(self, operation: Callable[[Any], T]) -> T:
        # Put back only on success, so that no later call shares it with an abandoned thread.
        client, self._client = self._client, None
        if client is None and importlib.util.find_spec("torch") is None:
            raise _needs_torch("it is not installed")
        await self._probe()
        self._client, result = await trio.to_thread.run_sync(
            self._call_blocking, client, operation, abandon_on_cancel=True
        )
        return result

    async def _probe(self) -> None:
        """Raise if nothing listens. torch would retry, and print a stack trace each time."""
        try:
            stream = await trio.open_tcp_stream(self._address.host, self._address.port)
        except OSError as error:
            raise OSError(f"cannot reach torch's store at {self._address}: {error}") from error
        await trio.aclose_forcefully(stream)

    def _call_blocking(self, client: Any, operation: Callable[[Any], T]) -> tuple[Any, T]:
        try:
            from torch.distributed import TCPStore
        except (ImportError, OSError) as error:
            raise _needs_torch(f"importing it failed ({error})") from error
        try:
            if client is None:
                client = TCPStore(
                    self._address.host,
                    self._address.port,
                    is_master=False,
                    timeout=_CALL_TIMEOUT,
                    wait_for_workers=False,
                )
            return client, operation(client)
        except (RuntimeError, ValueError) as error:
            # The rest of torch's message is a C++ stack trace.
            reason = printable(str(error).partition("\n")[0])
        # Raised out here and without the client, so that no traceback keeps its socket open.
        del client
        raise OSError(f"torch's store at {self._address} failed: {reason}")


def _needs_torch(problem: str) -> ImportError:
    return ImportError(
        f"meeting through MASTER_ADDR and MASTER_PORT needs torch, but {problem}: set "
        f"{RENDEZVOUS_VARIABLE} on every rank to rank 0's host and a free port, as in node0:29400",
        name="torch",
    )
