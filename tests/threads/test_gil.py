"""The switch interval is short only while a call moves beside a busy thread."""

import asyncio
import contextlib
import math
import sys
import threading
import time
from functools import partial

import pytest
import trio

from trio_collective import asyncio as for_asyncio
from trio_collective import blocking
from trio_collective._threads import gil

from .signals import Signal, at_every_point, interrupt
from .test_blocking import until, until_waiting
from .transports import DEADLINE, in_threads


@pytest.fixture(autouse=True)
def own(monkeypatch, request):
    """The program's own interval. Python would round this one down if it were set again."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(getattr(request, "param", 0.0400015))
    monkeypatch.setattr(gil, "_busy_until", 0.0)
    monkeypatch.setattr(gil, "_own_cpu", 1000.0)  # As an earlier mesh's thread may have left it.
    yield (interval := sys.getswitchinterval())
    after = sys.getswitchinterval()
    sys.setswitchinterval(before + 0.5e-6)
    assert (after, gil.awaited) == (interval, set())


@pytest.fixture
def _busy(monkeypatch):
    monkeypatch.setattr(gil, "_busy_until", math.inf)
    monkeypatch.setattr(gil, "_BUSY_FOR", math.inf)


@pytest.fixture
def mesh():
    with blocking.join_mesh(rank=0, size=1) as mesh:
        yield mesh


class Gauge:
    """A codec that notes the interval in the middle of each call."""

    def __init__(self):
        self.seen = []

    def encode(self, value):
        self.seen.append(sys.getswitchinterval())
        return b""

    def decode(self, payload):
        self.seen.append(sys.getswitchinterval())


def compute_for(seconds):
    ends = time.thread_time() + seconds
    while time.thread_time() < ends:
        pass


@pytest.mark.parametrize("delay", ["its own work", "another process"])
def test_a_call_that_is_slow_for_another_reason_leaves_the_interval_alone(mesh, own, delay):
    class Slow(Gauge):
        def encode(self, value):
            (compute_for if delay == "its own work" else time.sleep)(2 * own)
            return super().encode(value)

    group = mesh.group(1, [0], codec=(gauge := Slow()))
    for _ in range(5):
        group.broadcast_object(0)
        compute_for(own)
    assert set(gauge.seen) == {own}


# On a loaded machine, the busy thread would not get half of a longer interval in one piece.
@pytest.mark.parametrize("own", [0.0050015], indirect=True)
def test_a_busy_thread_is_found_and_each_call_then_restores_the_interval(mesh, own):
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        gil._busy_until = math.inf  # Here a busy thread keeps nobody waiting.
    group, found = mesh.group(1, [0], codec=(gauge := Gauge())), threading.Event()

    def call_until_found():
        try:
            deadline = time.monotonic() + DEADLINE
            while min(gauge.seen, default=own) == own and time.monotonic() < deadline:
                group.broadcast_object(0)
                until(lambda: sys.getswitchinterval() == own)
        finally:
            found.set()

    def compute():
        while not found.is_set():
            pass

    assert in_threads(call_until_found, compute) == [None, None]
    assert min(gauge.seen) < own / 100


@pytest.mark.usefixtures("_busy")
@pytest.mark.parametrize("how", ["direct", "future", "asyncio"])
def test_a_call_that_idles_leaves_the_interval_alone_until_something_comes(how, own):
    gauge, opened = Gauge(), []

    def wait():
        with blocking.join_mesh(rank=0, size=1) as mesh:
            opened.append(mesh)
            receive = partial(mesh.mailbox("box", codec=gauge).receive, source=0)
            if how == "direct":
                return receive()
            return mesh.submit(receive.func, source=0).result()

    async def wait_in_a_task():
        async with for_asyncio.join_mesh(rank=0, size=1) as mesh:
            opened.append(mesh)
            return await mesh.mailbox("box", codec=gauge).receive(source=0)

    def send_once_idle():
        until(lambda: opened)
        [mesh] = opened
        until_waiting(mesh)
        # Only the mesh's thread can restore it, since the caller is still waiting.
        until(lambda: gil.awaited and sys.getswitchinterval() == own)
        box = mesh._driver.run_sync(partial(mesh._inner.mailbox, "box", codec=gauge))
        mesh._driver.thread.post(mesh._driver.submit, partial(box.send, 0, to=0))

    waiter = (lambda: asyncio.run(wait_in_a_task())) if how == "asyncio" else wait
    assert in_threads(waiter, send_once_idle) == [(0, None), None]
    assert gauge.seen[0] < own


@pytest.mark.usefixtures("_busy")
def test_a_timer_is_no_progress_for_a_call_that_idles(mesh, own, monkeypatch):
    monkeypatch.setattr(gil, "_IDLE_AFTER", 0)

    async def look_after_sleeping():
        # Windows can end a sleep early, which looks as if something had arrived.
        seen = []
        for _ in range(5):
            await trio.sleep(0.02)
            await trio.lowlevel.checkpoint()
            seen.append(sys.getswitchinterval())
        return max(seen)

    assert mesh._driver.run(look_after_sleeping) == own


@pytest.mark.usefixtures("_busy")
def test_a_submitted_call_that_nobody_waits_for_leaves_the_interval_alone(mesh, own):
    mesh.submit(mesh.mailbox("box").receive, source=0)
    mesh.statistics()
    assert sys.getswitchinterval() == own


@pytest.mark.usefixtures("_busy")
def test_an_interval_that_the_program_sets_during_a_call_stays(mesh, own):
    class Meddling(Gauge):
        def decode(self, payload):
            sys.setswitchinterval(0.25)

    mesh.group(1, [0], codec=Meddling()).broadcast_object(0)
    assert sys.getswitchinterval() == 0.25
    sys.setswitchinterval(own + 0.5e-6)


@pytest.mark.usefixtures("_busy")
def test_an_interrupted_call_restores_the_interval(mesh, own):
    box = mesh.mailbox("box")

    def attempt(point):
        signal = Signal(point)
        with contextlib.suppress(TimeoutError), mesh.timeout(0.001):
            interrupt(signal, partial(box.receive, source=0))
        assert not gil.awaited
        until(lambda: sys.getswitchinterval() == own)
        return signal

    at_every_point(attempt)
