"""Runs the behaviour suite's bodies, which are written for trio, through the other front ends."""

import asyncio
import contextvars
import functools
import inspect
import itertools
import threading
import time

import pytest
import trio

import trio_collective.asyncio
from trio_collective import blocking

from ..core.transports import Transport, leaves

DEADLINE = 30

_current_mesh = contextvars.ContextVar("mesh")


def in_threads(*functions):
    """Return what each function returns or raises, on a thread of its own."""
    outcomes = [None] * len(functions)

    def live(index):
        try:
            outcomes[index] = functions[index]()
        except BaseException as error:
            outcomes[index] = error

    threads = [threading.Thread(target=live, args=(n,), daemon=True) for n in range(len(functions))]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + DEADLINE
    for thread in threads:
        thread.join(deadline - time.monotonic())
    check(outcomes)
    assert not any(thread.is_alive() for thread in threads), f"some never ended: {outcomes}"
    return outcomes


def until_failure(mesh):
    mesh.mailbox("never").receive(source=mesh.rank)


def check(outcomes):
    for leaf in itertools.chain.from_iterable(map(leaves, outcomes)):
        if isinstance(leaf, AssertionError | pytest.fail.Exception):
            raise leaf


def _openers(module, listeners, settings):
    addresses = [listener.address for listener in listeners]
    each = settings if isinstance(settings, list) else [settings] * len(listeners)
    return [
        functools.partial(module.open_mesh, rank, listener, addresses, settings=each[rank])
        for rank, listener in enumerate(listeners)
    ]


class Threads(Transport):
    """A thread for each rank. Bodies and mains are plain functions, and `opening` is called."""

    virtual = False

    def outcomes(self, size, body, settings=None):
        def main(rank, opening):
            with opening() as mesh:
                return body(mesh)

        return self.launch(size, main, settings)

    def launch(self, size, main, settings=None):
        listeners = [blocking.Listener.bind("127.0.0.1") for _ in range(size)]
        openers = _openers(blocking, listeners, settings)
        return in_threads(*(functools.partial(main, *pair) for pair in enumerate(openers)))


class Blocking(Transport):
    """`Threads` for an `async def` whose every `await` is really a blocking call."""

    virtual = False

    def launch(self, size, main, settings=None):
        def live(rank, opening):
            try:
                main(rank, _Opening(opening)).send(None)
            except StopIteration as stop:
                return stop.value
            pytest.fail("the body awaited something that is no call of the mesh")

        return Threads().launch(size, live, settings)

    @staticmethod
    async def sleep_forever():
        until_failure(_current_mesh.get())


class _Opening:
    def __init__(self, opening):
        self._opening = opening

    async def __aenter__(self):
        self._mesh = self._opening().__enter__()
        _current_mesh.set(self._mesh)
        return _Awaitable(self._mesh)

    async def __aexit__(self, *details):
        return self._mesh.__exit__(*details)


class _Awaitable:
    """A blocking object, with `async def` wherever its trio namesake has it."""

    def __init__(self, real):
        self._real = real

    def __repr__(self):
        return repr(self._real)

    def __getattr__(self, name):
        found = getattr(self._real, name)
        if not inspect.ismethod(found):
            return _dressed(found)
        if not inspect.iscoroutinefunction(getattr(self._real._inner, name)):
            return lambda *args, **kwargs: _dressed(found(*args, **kwargs))

        async def call(*args, **kwargs):
            return found(*args, **kwargs)

        return call

    def __aiter__(self):
        return self

    async def __anext__(self):
        try:
            return next(self._real)
        except StopIteration:
            raise StopAsyncIteration from None


def _dressed(value):
    return _Awaitable(value) if type(value).__module__ == blocking.__name__ else value


class Asyncio(Transport):
    """A task for each rank, on one event loop."""

    virtual = False

    def __init__(self, loop_factory=None):
        self._loop_factory = loop_factory

    def launch(self, size, main, settings=None):
        outcomes = [None] * size

        async def live(rank, opener):
            try:
                outcomes[rank] = await main(rank, opener())
            except BaseException as error:
                outcomes[rank] = error

        async def supervise():
            module = trio_collective.asyncio
            listeners = [await module.Listener.bind("127.0.0.1") for _ in range(size)]
            openers = _openers(module, listeners, settings)
            tasks = [asyncio.create_task(live(*pair)) for pair in enumerate(openers)]
            return (await asyncio.wait(tasks, timeout=DEADLINE))[1]

        with asyncio.Runner(loop_factory=self._loop_factory) as runner:
            hung = runner.run(supervise())
        check(outcomes)
        assert not hung, f"the ranks never ended: {outcomes}"
        return outcomes

    @staticmethod
    async def sleep_forever():
        await asyncio.Event().wait()


class TrioNames:
    """Stands for `trio` in a module of the behaviour suite."""

    ClosedResourceError, BusyResourceError = trio.ClosedResourceError, trio.BusyResourceError

    def __init__(self, transport):
        self.sleep_forever = transport.sleep_forever
