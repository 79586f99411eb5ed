"""Listening sockets, which are bound and closed on the trio thread before there is a mesh."""

import functools
from collections.abc import Awaitable, Callable, Sequence

from .._core import Listener, Settings, open_mesh
from .block import Opener
from .jobs import Reply
from .thread import TrioThread, refuse_trio_thread, spawn


class TrioCall(Reply):
    """The outcome of one short call that needs trio but no mesh."""

    thread: TrioThread

    def __init__(self, function: Callable[..., Awaitable[object]], *args: object) -> None:
        super().__init__()
        self._function, self._args = function, args

    def start(self) -> None:
        adopt = functools.partial(setattr, self, "thread")
        spawn(self._run, lambda: self.settle(self.value, self.error), adopt)

    async def _run(self) -> None:
        try:
            self.value = await self._function(*self._args)
        except BaseException as error:
            self.error = error

    def run(self) -> object:
        refuse_trio_thread()
        self.start()
        self.wait()
        self.thread.join_if_idle()
        return self.unwrap()


class BaseListener:
    def __init__(self, inner: Listener) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def port(self) -> int:
        return self._inner.port

    @property
    def address(self) -> str:
        """The `host:port` that is bound, for other ranks to dial."""
        return self._inner.address

    def close(self) -> None:
        """Stop listening. It may be called more than once."""

        async def close() -> None:
            self._inner.close()

        TrioCall(close).run()


def opener_with(
    rank: int,
    listener: BaseListener,
    addresses: Sequence[str],
    timeout: float,
    settings: Settings | None,
) -> Opener:
    if not isinstance(listener, BaseListener):
        raise TypeError(
            f"listener must come from the `Listener.bind` of this open_mesh's own module, "
            f"not {listener!r}"
        )
    inner = listener._inner
    return lambda: open_mesh(rank, inner, addresses, timeout=timeout, settings=settings)
