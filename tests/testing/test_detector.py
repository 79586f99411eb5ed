"""A test that can never finish fails; one that still can is left alone."""

import logging
import socket
import sys
import threading

import pytest
import trio
import trio.testing

from trio_collective.testing import FakeNetwork, _detector, open_cluster, simulated

CLOCKS = {
    "real": lambda: None,
    "jumping": lambda: trio.testing.MockClock(autojump_threshold=0),
    "frozen": trio.testing.MockClock,
}
on_every_clock = pytest.mark.parametrize("make_clock", CLOCKS.values(), ids=CLOCKS)
# Long enough for a wrong verdict, which would come in the first idle pass of the loop.
A_MOMENT = 0.05


async def wait_in_vain():
    await trio.Event().wait()  # nobody sets it


async def on_a_rank(main, *args):
    async with open_cluster(1) as cluster:
        cluster.start(main, *args)
    return (await cluster.outcomes())[0].value


@on_every_clock
def test_the_report_gives_each_ranks_line(make_clock):
    async def test():
        async with open_cluster(4) as cluster:
            cluster.start(wait_in_vain, ranks=[0, 2])
            cluster.start(trio.sleep, 0, ranks=[1])
            await cluster.outcomes()

    with pytest.raises(RuntimeError, match="can never finish") as caught:
        trio.run(test, clock=make_clock())
    line = wait_in_vain.__code__.co_firstlineno + 1
    assert str(caught.value).splitlines()[1:6] == [
        "  ranks 0 and 2: not in a mesh",
        f"    at {__file__}:{line} in wait_in_vain: await trio.Event().wait()  # nobody sets it",
        "  rank 1: finished",
        "  rank 3: never started",
        "  the test: waiting",
    ]
    assert str(caught.value).endswith("in test: await cluster.outcomes()")


def test_simulated_notices_with_no_cluster():
    with pytest.raises(RuntimeError, match=r"(?s)can never finish.*nobody sets it.*with seed"):
        simulated([5])(wait_in_vain)


@pytest.mark.trio(run=simulated([0]))
async def test_the_innermost_block_fails_and_the_test_can_go_on():
    for _ in range(2):
        with pytest.raises(RuntimeError, match="rank 0: not in a mesh"):
            await on_a_rank(wait_in_vain)


async def test_a_deadline_on_a_frozen_clock_wakes_nobody(mock_clock):
    with pytest.raises(RuntimeError, match="can never finish"):
        await on_a_rank(trio.sleep, 1)


async def test_the_report_mentions_a_partition():
    network = FakeNetwork()
    with pytest.raises(RuntimeError, match="the network is partitioned"):
        async with open_cluster(2, network=network):
            network.partition(0, 1)
            await wait_in_vain()


async def test_a_failure_that_left_the_test_waiting_is_the_cause():
    async def fail():
        raise KeyError("the reason")

    with pytest.raises(RuntimeError, match="rank 0: raised KeyError") as caught:
        async with open_cluster(1) as cluster:
            cluster.start(fail)
            await wait_in_vain()
    assert isinstance(caught.value.__cause__, KeyError)


def test_virtual_idling_costs_no_passes_of_the_loop():
    class Passes(trio.abc.Instrument):
        count = 0

        def before_io_wait(self, timeout):
            self.count += 1

    simulated([0])(on_a_rank, trio.sleep, 1000 * 3600, instruments=[passes := Passes()])
    assert 0 < passes.count < 50


async def sleep():
    await trio.sleep(A_MOMENT)


async def wait_for_idleness():
    await trio.testing.wait_all_tasks_blocked(A_MOMENT)


async def wait_for_a_worker():
    await trio.to_thread.run_sync(threading.Event().wait, A_MOMENT)


async def wait_for_a_subprocess():
    await trio.run_process([sys.executable, "-S", "-c", "pass"])


async def wait_for_a_plain_thread():
    done = trio.Event()
    token = trio.lowlevel.current_trio_token()
    thread = threading.Timer(A_MOMENT, token.run_sync_soon, [done.set])
    thread.start()
    await done.wait()
    thread.join()


@pytest.mark.parametrize("clock", ["real", "jumping"])
@pytest.mark.parametrize(
    "wait",
    [sleep, wait_for_idleness, wait_for_a_worker, wait_for_a_subprocess, wait_for_a_plain_thread],
)
def test_a_wait_that_can_end_is_left_alone(clock, wait, monkeypatch):
    monkeypatch.setattr(_detector, "_PATIENCE_WITH_OLDER_THREADS", 0)

    async def main():
        await wait()
        return "woken"

    assert trio.run(on_a_rank, main, clock=CLOCKS[clock]()) == "woken"


async def test_a_wait_on_a_real_socket_is_left_alone(monkeypatch):
    monkeypatch.setattr(_detector, "_PATIENCE_WITH_OLDER_THREADS", -1)
    left, right = socket.socketpair()
    with left, right:
        (thread := threading.Timer(A_MOMENT, left.send, [b"x"])).start()
        await on_a_rank(trio.lowlevel.wait_readable, right)
        thread.join()
        assert right.recv(1) == b"x"


@on_every_clock
def test_a_thread_that_ends_in_silence_does_not_hide_a_stuck_test(make_clock):
    async def main():
        threading.Timer(A_MOMENT, lambda: None).start()
        await wait_in_vain()

    with pytest.raises(RuntimeError, match="can never finish"):
        trio.run(on_a_rank, main, clock=make_clock())


async def test_a_thread_that_holds_up_the_verdict_is_named(monkeypatch, caplog):
    monkeypatch.setattr(_detector, "_PATIENCE_WITH_OLDER_THREADS", -1)
    named = threading.Event()
    monkeypatch.setattr(_detector.logger, "filters", [lambda record: named.set() or True])

    async def main():
        threading.Thread(target=named.wait, args=[30], name="dawdler").start()
        await wait_in_vain()

    with pytest.raises(RuntimeError, match="can never finish"):
        await on_a_rank(main)
    [message] = caplog.messages
    assert "only these threads can wake one" in message and "'dawdler'" in message


async def test_an_idle_worker_of_trios_does_not_hold_up_the_verdict(monkeypatch):
    worker = await trio.to_thread.run_sync(threading.current_thread)
    monkeypatch.setattr(_detector, "_PATIENCE_WITH_OLDER_THREADS", 60)
    monkeypatch.setattr(threading, "enumerate", lambda: [worker])
    with pytest.raises(RuntimeError, match="can never finish"):
        await on_a_rank(wait_in_vain)
    assert worker.is_alive()


async def test_an_older_thread_only_delays_the_verdict(monkeypatch):
    monkeypatch.setattr(_detector, "_PATIENCE_WITH_OLDER_THREADS", A_MOMENT)
    release = threading.Event()
    (thread := threading.Thread(target=release.wait)).start()
    try:
        with pytest.raises(RuntimeError, match="can never finish"):
            await on_a_rank(wait_in_vain)
    finally:
        release.set()
        thread.join()


async def test_a_shielded_wait_is_at_least_logged():
    shield = trio.CancelScope(shield=True)
    token = trio.lowlevel.current_trio_token()
    messages = []

    class Rescuer(logging.Handler):
        def emit(self, record):
            messages.append(record.getMessage())
            token.run_sync_soon(shield.cancel)

    async def main():
        with shield:
            await wait_in_vain()

    _detector.logger.addHandler(rescuer := Rescuer())
    try:
        with pytest.raises(RuntimeError, match="can never finish"):
            await on_a_rank(main)
    finally:
        _detector.logger.removeHandler(rescuer)
    [message] = messages
    assert "shielded" in message and "nobody sets it" in message


@pytest.mark.parametrize("where", ["outside", "inside"])
async def test_the_tests_own_deadline_logs_the_report_once(autojump_clock, caplog, where):
    outer, inner = (5, 10) if where == "outside" else (10, 5)
    with pytest.raises(trio.TooSlowError), trio.fail_after(outer):
        async with open_cluster(2) as cluster:
            cluster.start(wait_in_vain)
            with trio.fail_after(inner):
                await cluster.outcomes()
    [message] = caplog.messages
    assert "ranks 0 and 1: not in a mesh" in message and "nobody sets it" in message
