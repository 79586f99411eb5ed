"""The promises in asyncio's terms, on its own event loop and on uvloop."""

import asyncio
import contextlib
import itertools
import random
import sys
import threading

import pytest
import trio

from trio_collective import Abandoned, CollectiveErrorGroup, PeerFailed, Reduce, Settings
from trio_collective.asyncio import Listener, join_mesh, open_mesh

from ..core.transports import cause
from .transports import DEADLINE, Asyncio


@pytest.fixture(params=["asyncio"] if sys.platform == "win32" else ["asyncio", "uvloop"])
def loop(request):
    return Asyncio(pytest.importorskip(request.param).new_event_loop)


@pytest.fixture(params=["waiting in place", "not"])
def _either_way_of_waiting(request, monkeypatch):
    """A call that ends while its task waits in place leaves no moment at which to cancel it."""
    if request.param == "not":
        monkeypatch.setattr("trio_collective._threads.awaiting._SECONDS_IN_PLACE", 0)


async def until_waiting(mesh, calls=1):
    while len(mesh.statistics().waits) != calls:  # noqa: ASYNC110
        await asyncio.sleep(0.001)


async def by_timeout(call, seconds):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return [await call()]
    return []


async def by_wait_for(call, seconds):
    with contextlib.suppress(TimeoutError):
        return [await asyncio.wait_for(call(), seconds)]
    return []


async def by_repeated_cancel(call, seconds):
    task = asyncio.create_task(call())
    await asyncio.sleep(seconds)
    # A loop that spins for long can keep the GIL from the mesh's thread.
    pauses = itertools.chain([0] * 10, itertools.repeat(0.001))
    while task.cancel():  # noqa: ASYNC110
        await asyncio.sleep(next(pauses))
    return [] if task.cancelled() else [task.result()]


@pytest.mark.usefixtures("_either_way_of_waiting")
@pytest.mark.parametrize("give_up", [by_timeout, by_wait_for, by_repeated_cancel])
@pytest.mark.parametrize("kind", ["mail", "broadcast"])
def test_no_cancellation_loses_or_repeats_a_message(loop, give_up, kind):
    async def body(mesh):
        box, luck, done = mesh.mailbox("box"), random.Random(mesh.rank), []

        async def mail():
            return await box.send(len(done), to=1) if mesh.rank == 0 else (await box.receive())[1]

        call = mail if kind == "mail" else lambda: mesh.world.broadcast_object(len(done))
        patience = 0.001
        while len(done) < 60:
            # On Windows a send takes several turns, so a root can be cancelled half-way.
            if sys.platform == "win32" and (kind, mesh.rank) == ("broadcast", 0):
                done.append(await call())
            else:
                got = await give_up(call, luck.choice([0, 0.1, 0.5, 2]) * patience)
                # The timeouts follow the length of a call, so that any machine completes some.
                done, patience = done + got, patience / 2 if got else min(patience * 1.3, 0.1)
        assert asyncio.current_task().cancelling() == 0
        await mesh.world.on_lane("end").barrier()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(box.receive(source=mesh.rank), 0.001)
        return done, mesh.statistics().peers[1 - mesh.rank].bytes_unconsumed

    assert loop.run(2, body, Settings(window=1))[1] == (list(range(60)), 0)


class Gate:
    """A codec that, once `shut`, keeps a call from completing until the event loop is held."""

    shut = False

    def __init__(self):
        self._opened = threading.Semaphore(0)

    def encode(self, value):
        self._pass()
        return bytes([value])

    def decode(self, payload):
        self._pass()
        return payload[0]

    def _pass(self):
        if self.shut:
            self.shut = False
            self._loop.call_soon_threadsafe(self._hold_the_loop)
            assert self._opened.acquire(timeout=DEADLINE)

    def _hold_the_loop(self):
        self._opened.release()
        while self._mesh.statistics().mailboxes["box"].calls == self._calls:
            pass
        self._interrupt()

    def after_next_call(self, mesh, interrupt):
        """Call `interrupt` after that has completed, and before its task has heard of it."""
        self._mesh, self._interrupt, self._loop = mesh, interrupt, asyncio.get_running_loop()
        self._calls, self.shut = mesh.statistics().mailboxes["box"].calls, True


def test_a_call_that_completes_as_it_is_cancelled_returns_and_the_next_call_is_cancelled(loop):
    async def body(mesh):
        box, task = mesh.mailbox("box", codec=(gate := Gate())), asyncio.current_task()
        gate.after_next_call(mesh, lambda: task.cancel("why"))
        await box.send(7, to=0)
        with pytest.raises(asyncio.CancelledError, match="why"):
            await box.receive(source=0)
        assert task.uncancel() == 0
        return (await box.receive(source=0)).value

    assert loop.run(1, body) == [7]


def test_a_timeout_that_expires_as_its_call_completes_leaks_no_cancellation(loop):
    async def body(mesh):
        box = mesh.mailbox("box", codec=(gate := Gate()))
        async with asyncio.timeout(None) as timeout:
            gate.after_next_call(mesh, lambda: timeout.reschedule(0))
            await box.send(7, to=0)
        await asyncio.sleep(0.001)
        return timeout.expired(), asyncio.current_task().cancelling()

    assert loop.run(1, body) == [(True, 0)]


def test_a_receive_whose_task_is_cancelled_too_late_leaves_its_message_for_the_next(loop):
    async def body(mesh):
        box = mesh.mailbox("box", codec=(gate := Gate()))
        for n in range(2):
            await box.send(n, to=0)
        dropped = asyncio.create_task(box.receive(source=0))
        gate.after_next_call(mesh, dropped.cancel)
        await asyncio.wait([dropped])
        assert dropped.cancelled()
        mesh.statistics()  # By its answer, the mesh's thread has heard of the cancellation.
        # One turn of the loop is enough to take it, so short timeouts cannot starve a caller.
        with contextlib.closing(box.receive(source=0)) as receiving:
            receiving.send(None)
            with pytest.raises(StopIteration) as returned:
                receiving.send(None)
        return [returned.value.value.value, (await box.receive(source=0)).value]

    assert loop.run(1, body) == [[0, 1]]


def test_a_message_that_is_put_back_and_never_taken_is_logged_as_unread(caplog):
    async def body(mesh):
        box = mesh.mailbox("box", codec=(gate := Gate()))
        await box.send(7, to=0)
        dropped = asyncio.create_task(box.receive(source=0))
        gate.after_next_call(mesh, dropped.cancel)
        await asyncio.wait([dropped])

    Asyncio().run(1, body)
    assert caplog.messages == ["rank 0 left 1 unread in mailbox 'box'"]


def test_a_message_that_is_put_back_goes_to_a_receive_that_is_already_waiting(loop):
    async def body(mesh):
        box = mesh.mailbox("box", codec=(gate := Gate()))
        await box.send(7, to=0)
        dropped, waiting = (asyncio.create_task(box.receive(source=0)) for _ in range(2))

        def cancel_once_the_other_waits():
            while not mesh.statistics().waits:
                pass
            dropped.cancel()

        gate.after_next_call(mesh, cancel_once_the_other_waits)
        return (await waiting).value

    assert loop.run(1, body) == [7]


@pytest.mark.usefixtures("_either_way_of_waiting")
def test_tasks_that_are_cancelled_and_forgotten_lose_and_reorder_no_mail(loop):
    async def body(mesh):
        box, luck, got = mesh.mailbox("box"), random.Random(0), []
        for n in range(100):
            await box.send(n, to=0)
        while got[-1:] != [99]:
            task = asyncio.create_task(box.receive(source=0))
            for _ in range(luck.randrange(6)):
                await asyncio.sleep(0)
            if not task.cancel():
                got.append(task.result().value)
            elif luck.random() < 0.3:
                got.append((await box.receive(source=0)).value)
        return got

    assert loop.run(1, body) == [list(range(100))]


def test_a_small_call_ends_without_waking_the_event_loop(monkeypatch):
    monkeypatch.setattr("trio_collective._threads.awaiting._SECONDS_IN_PLACE", DEADLINE)

    async def body(mesh):
        with contextlib.closing(mesh.world.all_reduce(3, Reduce.SUM)) as call:
            call.send(None)
            with pytest.raises(StopIteration) as returned:
                call.send(None)
        return returned.value.value

    assert Asyncio().run(1, body) == [3]


def test_a_call_that_has_to_wait_for_a_peer_gives_the_event_loop_back(monkeypatch):
    monkeypatch.setattr("trio_collective._threads.awaiting._SECONDS_IN_PLACE", 10 * DEADLINE)
    assert Asyncio().run(2, lambda mesh: mesh.world.all_reduce(1, Reduce.SUM)) == [2, 2]


def test_a_call_that_starts_cancelled_did_not_happen(loop):
    async def body(mesh):
        if mesh.rank == 0:
            assert await by_timeout(mesh.world.barrier, 0) == []
        return await mesh.world.all_reduce(1, Reduce.SUM)

    assert loop.run(2, body) == [2, 2]


@pytest.mark.parametrize("where", ["around the call", "around the block"])
def test_a_timeout_half_way_is_a_timeout_here_and_abandoned_on_the_peers(loop, where):
    async def main(rank, opening):
        async with asyncio.timeout(None) as outer, opening as mesh, asyncio.timeout(None) as inner:
            if rank == 1:
                await loop.sleep_forever()
            expiring = asyncio.create_task(until_waiting(mesh))
            timeout = inner if where == "around the call" else outer
            expiring.add_done_callback(lambda _: timeout.reschedule(0))
            await mesh.world.barrier()

    own, other = loop.launch(2, main)
    assert type(own) is TimeoutError
    noted = own if where == "around the call" else own.__context__
    assert "waiting for rank 1" in noted.__notes__[0]
    assert cause(other, Abandoned).culprits == (1,)


def test_a_failure_cancels_the_body_once_and_leaves_the_task_uncancelled(loop):
    async def main(rank, opening):
        with pytest.raises(ValueError if rank else CollectiveErrorGroup):
            async with opening as mesh:
                if rank == 1:
                    raise ValueError
                with pytest.raises(asyncio.CancelledError):
                    await loop.sleep_forever()
                await mesh.world.barrier()
        await asyncio.sleep(0.001)
        return asyncio.current_task().cancelling()

    assert loop.launch(2, main) == [0, 0]


def test_each_waiting_task_gets_the_group_and_the_block_has_each_cause_once(loop):
    seen = []

    async def wait(group):
        try:
            await group.barrier()
        except CollectiveErrorGroup as error:
            seen.append(cause(error, PeerFailed).rank)
            raise

    async def body(mesh):
        if mesh.rank == 1:
            await mesh.wait_stop_requested()
            raise ValueError
        async with asyncio.TaskGroup() as tasks:
            for lane in "abc":
                tasks.create_task(wait(mesh.world.on_lane(lane)))
            await until_waiting(mesh, 3)
            mesh.request_stop()

    assert cause(loop.outcomes(2, body)[0], PeerFailed).rank == 1
    assert seen == [1, 1, 1]


def test_a_task_that_raises_is_the_cause_and_not_the_call_that_it_cancelled(loop):
    async def body(mesh):
        if mesh.rank == 1:
            await loop.sleep_forever()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(mesh.world.barrier())
            await until_waiting(mesh)
            raise KeyError

    own, other = loop.outcomes(2, body)
    assert [type(error) for error in own.exceptions] == [KeyError]
    assert cause(other, PeerFailed).type_name == "KeyError"


@pytest.mark.parametrize("when", ["in the body", "at the end"])
def test_cancellation_leaves_the_block_as_cancellation(loop, when):
    async def main(rank, opening):
        async with opening as mesh:
            if rank == 0:
                task = asyncio.current_task()
                cancelling = asyncio.create_task(until_waiting(mesh))
                cancelling.add_done_callback(lambda _: task.cancel())
            if rank == 1 or when == "in the body":
                await mesh.wait_stop_requested()

    own, other = loop.launch(2, main)
    assert type(own) is asyncio.CancelledError
    assert cause(other, PeerFailed).rank == 0


def test_a_failure_goes_before_a_cancellation_which_comes_again(loop):
    async def main(rank, opening):
        with pytest.raises(ValueError if rank else CollectiveErrorGroup):
            async with opening:
                if rank == 1:
                    raise ValueError
                try:
                    await loop.sleep_forever()
                finally:
                    asyncio.current_task().cancel()
                    await asyncio.sleep(0)
        if rank == 0:
            await loop.sleep_forever()

    assert type(loop.launch(2, main)[0]) is asyncio.CancelledError


def test_joining_can_be_cancelled_and_frees_the_port():
    async def main():
        listener = await Listener.bind("127.0.0.1")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.02), open_mesh(0, listener, [listener.address, "[::1]:1"]):
                pytest.fail("rank 1 never came")
        (await Listener.bind("127.0.0.1", listener.port)).close()

    asyncio.run(main())


def test_a_second_task_on_a_busy_lane_is_refused(loop):
    async def body(mesh):
        if mesh.rank == 1:
            await mesh.wait_stop_requested()
            return await mesh.world.barrier()
        first = asyncio.create_task(mesh.world.barrier())
        await until_waiting(mesh)
        with pytest.raises(trio.BusyResourceError, match="on_lane"):
            await mesh.world.barrier()
        mesh.request_stop()
        return await first

    loop.run(2, body)


def test_concurrent_sends_go_in_the_order_of_their_tasks(loop):
    async def body(mesh):
        box = mesh.mailbox("box")
        await asyncio.gather(*(box.send(n, to=1 - mesh.rank) for n in range(20)))
        return [(await box.receive()).value for _ in range(20)]

    assert loop.run(2, body) == [list(range(20))] * 2


def test_calls_that_have_not_begun_are_no_deadlock():
    async def body(mesh):
        assert await by_timeout(lambda: mesh.world.broadcast(root=1 - mesh.rank), 1.3) == []
        await mesh.world.on_lane("both gave up").barrier()

    Asyncio().run(2, body)


async def test_under_trio_the_error_says_what_to_use():
    with pytest.raises(RuntimeError, match="use trio_collective itself"):
        async with join_mesh(rank=0, size=1):
            pass
