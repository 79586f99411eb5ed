"""Context managers that Ctrl-C cannot leave half-way out."""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from types import TracebackType
from typing import ParamSpec, TypeVar

from trio.lowlevel import enable_ki_protection

P = ParamSpec("P")
T = TypeVar("T")


def protected_context(
    generator: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """`asynccontextmanager`, except that a KeyboardInterrupt waits for a checkpoint.

    One raised in contextlib's own `__aexit__` would skip the generator, and orphan its nursery.
    """
    make = asynccontextmanager(generator)

    @functools.wraps(generator)
    def protected(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[T]:
        return _Protected(make(*args, **kwargs))

    return protected


class _Protected(AbstractAsyncContextManager[T]):
    def __init__(self, inner: AbstractAsyncContextManager[T]) -> None:
        self._inner = inner

    @enable_ki_protection
    async def __aenter__(self) -> T:
        return await self._inner.__aenter__()

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        return await self._inner.__aexit__(kind, error, traceback)
