"""A signal handler that raises, or uses the mesh, wherever the caller may be."""

import asyncio
import contextlib
import threading
from functools import partial

import pytest
import trio

from trio_collective import asyncio as for_asyncio
from trio_collective import blocking

from .signals import Alarm, Signal, at_every_point, interrupt
from .test_blocking import until
from .transports import DEADLINE


def alone():
    return blocking.join_mesh(rank=0, size=1)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name == "trio-collective"]


@pytest.mark.parametrize("mail_is_there", [False, True])
@pytest.mark.parametrize("how", ["direct", "submitted"])
def test_an_interrupted_receive_takes_nothing(how, mail_is_there):
    def attempt(point):
        signal = Signal(point)
        if mail_is_there:
            box.send(point, to=0)
        if how == "submitted":
            taken = interrupt(signal, partial(mesh.submit, box.receive, source=0))
        else:
            taken = []
            with contextlib.suppress(TimeoutError), mesh.timeout(10 if mail_is_there else 0.01):
                taken = interrupt(signal, partial(box.receive, source=0))
        if not mail_is_there:
            box.send(point, to=0)
        with mesh.timeout(DEADLINE):
            [got] = taken or [box.receive(source=0)]
        assert (got if isinstance(got, tuple) else got.result()).value == point
        return signal

    with alone() as mesh:
        box = mesh.mailbox("box")
        at_every_point(attempt)


@pytest.mark.parametrize("how", ["direct", "submitted"])
def test_an_interrupted_send_did_not_happen_or_fails_the_mesh(how):
    def attempt(point):
        signal, mesh = Signal(point), alone()
        box = mesh.mailbox("box")
        send = box.send if how == "direct" else partial(mesh.submit, box.send)
        if not interrupt(signal, partial(send, "first", to=0)) and mesh.failure is None:
            box.send("second", to=0)
            assert box.receive(source=0).value == "second"
        mesh.close(error=Alarm())
        return signal

    at_every_point(attempt)


def test_an_interrupted_asyncio_receive_takes_nothing():
    async def attempt(point):
        async with for_asyncio.join_mesh(rank=0, size=1) as mesh:
            signal, box = Signal(point), mesh.mailbox("box")
            with contextlib.closing(box.receive(source=0)) as receiving:
                receiving.send(None)
                interrupt(signal, partial(receiving.send, None))
            await box.send(point, to=0)
            async with asyncio.timeout(DEADLINE):
                assert (await box.receive(source=0)).value == point
        return signal

    at_every_point(lambda point: asyncio.run(attempt(point)))


def test_an_asyncio_block_that_is_dropped_as_it_joins_leaves_no_thread():
    async def main():
        own = await for_asyncio.Listener.bind("127.0.0.1")
        entering = for_asyncio.open_mesh(0, own, [own.address, "127.0.0.1:1"]).__aenter__()
        entering.send(None)
        entering.close()

    asyncio.run(main())
    until(lambda: not our_threads())


# Like any socket, a listener that nobody was given is closed by the collector.
@pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")
@pytest.mark.parametrize("opening", ["mesh", "listener"])
def test_an_interrupted_opening_leaves_no_thread(opening):
    def attempt(point):
        signal = Signal(point)
        function = alone if opening == "mesh" else partial(blocking.Listener.bind, "127.0.0.1")
        for opened in interrupt(signal, function):
            opened.close()
        until(lambda: not our_threads())
        return signal

    at_every_point(attempt)


@pytest.mark.parametrize("look", ["done", "cancelled", "result", "exception"])
def test_an_interrupted_look_at_a_future_holds_up_nothing(look):
    def attempt(point):
        signal, future = Signal(point), mesh.submit(box.receive, source=0)
        arguments = [0.001] if look in ("result", "exception") else []
        with contextlib.suppress(TimeoutError):
            interrupt(signal, partial(getattr(future, look), *arguments))
        box.send(point, to=0)
        assert future.result(DEADLINE).value == point
        return signal

    with alone() as mesh:
        box = mesh.mailbox("box")
        at_every_point(attempt)


@pytest.mark.parametrize("during", ["a call", "a wait for a future", "closing"])
def test_a_handler_may_close_the_mesh(during):
    def attempt(point):
        mesh = alone()
        signal, future = Signal(point, mesh.close), mesh.submit(mesh.wait_stop_requested)
        functions = {"a call": mesh.world.barrier, "closing": mesh.close}
        with contextlib.suppress(TimeoutError, trio.ClosedResourceError):
            signal.run(functions.get(during, partial(future.result, 0.001)))
        mesh.close()
        assert not our_threads()
        return signal

    at_every_point(attempt)


def test_a_handler_may_open_a_mesh_while_another_is_being_opened():
    def attempt(point):
        signal = Signal(point, lambda: alone().close())
        signal.run(alone).close()
        until(lambda: not our_threads())
        return signal

    at_every_point(attempt)
