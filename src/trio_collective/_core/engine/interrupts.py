"""Building blocks for an `async with` that survives Ctrl-C, and passes exceptions on unchanged."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import NoReturn, ParamSpec, TypeVar, cast

import trio
from trio.lowlevel import enable_ki_protection

from .outcome import raise_unchanged, without

P = ParamSpec("P")
T = TypeVar("T")


def protected_context(
    generator: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """Like `asynccontextmanager`, which has two faults here.

    A KeyboardInterrupt in its own `__aexit__` would skip the generator, and orphan its nursery.
    And it assigns to the body's exception, so a frozen one would be replaced by an error.
    """

    @functools.wraps(generator)
    def protected(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[T]:
        return _Protected(cast("AsyncGenerator[T, None]", generator(*args, **kwargs)))

    return protected


class _Protected(AbstractAsyncContextManager[T]):
    def __init__(self, steps: AsyncGenerator[T, None]) -> None:
        self._steps, self._entered = steps, False

    def __enter__(self) -> NoReturn:
        raise TypeError("use `async with`; or, without trio, trio_collective.blocking")

    def __exit__(self, *_: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    @enable_ki_protection
    async def __aenter__(self) -> T:
        if self._entered:
            raise RuntimeError("this can be entered only once; call the function again")
        self._entered = True
        return await anext(self._steps)

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        try:
            await (anext(self._steps) if error is None else self._steps.athrow(error))
        except BaseException as raised:
            # Python wraps these two in a RuntimeError when they leave a generator.
            wrapped = isinstance(error, StopIteration | StopAsyncIteration)
            if error is not None and (raised is error or (wrapped and raised.__cause__ is error)):
                # Let it go on as it was raised, without the generator's frames.
                BaseException.with_traceback(error, traceback)
                return False
            if isinstance(raised, StopAsyncIteration):
                return error is not None
            raise
        raise RuntimeError("the generator yielded twice")


@protected_context
@enable_ki_protection
async def open_block_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery that wraps errors in a group only if there are several.

    Put a user's block inside it, and that block's exception comes out as itself.
    """
    errors: list[BaseException] = []
    try:
        async with trio.open_nursery() as nursery:
            try:
                yield nursery
            except BaseException as error:
                if without(error, trio.Cancelled) is not error:
                    raise
                # The nursery would rebuild a group that passed through it, so hold the error here.
                errors.append(error)
                nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        rest = without(group, trio.Cancelled)
        if isinstance(rest, BaseExceptionGroup):
            errors += rest.exceptions
        elif not errors:
            # An error would go before a cancellation, which is delivered again.
            errors.append(group.exceptions[0])
    try:
        if errors:
            raise_unchanged(BaseExceptionGroup("", errors) if len(errors) > 1 else errors[0])
    finally:
        errors.clear()
