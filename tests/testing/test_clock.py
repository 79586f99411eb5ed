import sys
import threading
import time

import pytest
import trio

from trio_collective.testing import _clock, simulated

pytestmark = pytest.mark.usefixtures("patient")


@pytest.fixture
def patient(monkeypatch):
    """On a busy machine, even a short thread could outlast the clock's standstill."""
    monkeypatch.setattr(_clock, "_LONGEST_STANDSTILL", 100)


@pytest.mark.trio(run=simulated([0]))
async def test_the_clock_waits_for_a_thread_and_then_jumps_again():
    with trio.fail_after(0.001):
        await trio.to_thread.run_sync(time.sleep, 0.05)
    assert trio.current_time() == 0
    await trio.sleep(3600)
    assert trio.current_time() == 3600


@pytest.mark.trio(run=simulated([0]))
async def test_the_clock_waits_for_a_subprocess():
    with trio.fail_after(0.001):
        done = await trio.run_process([sys.executable, "-Sc", "print(6 * 7)"], capture_stdout=True)
    assert (done.stdout.strip(), trio.current_time()) == (b"42", 0)


@pytest.mark.trio(run=simulated([0]))
async def test_the_clock_jumps_for_a_thread_that_waits_in_trio():
    await trio.to_thread.run_sync(trio.from_thread.run, trio.sleep, 3600)
    assert trio.current_time() == 3600


@pytest.mark.trio(run=simulated([0]))
async def test_a_thread_that_needs_a_timer_to_pass_does_not_hang(monkeypatch):
    monkeypatch.setattr(_clock, "_LONGEST_STANDSTILL", 0.01)
    released = threading.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, released.wait)
        await trio.sleep(0.01)
        released.set()
    await trio.sleep(1)
    stopped_at = trio.current_time()
    await trio.lowlevel.checkpoint()
    assert trio.current_time() == stopped_at
