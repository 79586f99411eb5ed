"""The promises in the terms of threads: `submit`, `timeout`, `on_failure` and `close`."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import errno
import gc
import os
import queue
import sys
import threading
import time
import weakref
from functools import partial

import attrs
import numpy as np
import pytest
import trio

from trio_collective import (
    Abandoned,
    CollectiveErrorGroup,
    ConnectTimeout,
    Deadlock,
    Desync,
    Listener,
    PeerFailed,
    Reduce,
    Settings,
    blocking,
    join_mesh,
    open_mesh,
)
from trio_collective import asyncio as for_asyncio
from trio_collective._threads import Driver

from ..core.transports import cause, pattern
from .transports import DEADLINE, Threads, in_threads, until_failure

threads = Threads()


def until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def until_waiting(mesh, calls=1):
    until(lambda: len(mesh.statistics().waits) == calls)


# The thread


def test_ranks_of_all_three_kinds_share_a_mesh():
    addresses, all_bound = [None] * 3, threading.Barrier(3, timeout=DEADLINE)

    def publish(rank, listener):
        addresses[rank] = listener.address
        all_bound.wait()
        return rank, listener, addresses

    async def with_await(rank, bind, opener):
        async with opener(*publish(rank, await bind("127.0.0.1"))) as mesh:
            return await mesh.world.all_gather_object(rank)

    def plain():
        with blocking.open_mesh(*publish(2, blocking.Listener.bind("127.0.0.1"))) as mesh:
            return mesh.world.all_gather_object(2)

    assert in_threads(
        partial(trio.run, with_await, 0, Listener.bind, open_mesh),
        lambda: asyncio.run(with_await(1, for_asyncio.Listener.bind, for_asyncio.open_mesh)),
        plain,
    ) == [[0, 1, 2]] * 3  # fmt: skip


def test_peers_are_served_while_the_caller_makes_no_call():
    sent, payload = threading.Event(), pattern(3 * 2**20)

    def body(mesh):
        if mesh.rank == 1:
            assert sent.wait(DEADLINE)
        result = mesh.world.broadcast(payload)
        sent.set()
        return result == payload

    assert threads.run(2, body, Settings(shared_memory=False)) == [True, True]


def test_meshes_share_one_thread_which_ends_with_the_last_and_leaves_no_descriptor():
    def ours():
        return [thread for thread in threading.enumerate() if thread.name == "trio-collective"]

    def descriptors():
        return set() if sys.platform == "win32" else set(os.listdir("/dev/fd"))

    before = descriptors()
    first, second = (blocking.join_mesh(rank=0, size=1) for _ in range(2))
    first.close()
    assert len(ours()) == 1
    assert second.world.all_gather_object("still") == ["still"]
    second.close()
    assert ours() == []
    assert descriptors() <= before


def test_meshes_may_open_and_close_on_many_threads_at_once():
    def churn():
        for n in range(10):
            with blocking.join_mesh(rank=0, size=1) as mesh:
                assert mesh.world.all_reduce(n, Reduce.SUM) == n

    assert in_threads(*[churn] * 4) == [None] * 4


def test_a_mesh_that_cannot_form_raises_and_closes_its_listener():
    listener = blocking.Listener.bind("127.0.0.1")
    with pytest.raises(CollectiveErrorGroup) as caught:
        blocking.open_mesh(0, listener, [listener.address, "127.0.0.1:1"], timeout=0.05)
    assert cause(caught.value, ConnectTimeout).missing == (1,)
    again = blocking.Listener.bind("127.0.0.1", listener.port)
    again.close()
    with pytest.raises(trio.ClosedResourceError):
        blocking.open_mesh(0, again, [again.address])


def test_closing_a_listener_that_a_mesh_has_taken_over_does_nothing():
    first, second = (blocking.Listener.bind("127.0.0.1") for _ in range(2))
    addresses = [first.address, second.address]

    def join(rank, listener):
        if rank == 1:
            until(lambda: first._is_handed_over)
            first.close()
        with blocking.open_mesh(rank, listener, addresses) as mesh:
            return mesh.world.all_reduce(1, Reduce.SUM)

    assert in_threads(partial(join, 0, first), partial(join, 1, second)) == [2, 2]


def test_a_thread_whose_event_loop_cannot_start_is_an_error_and_no_hang(monkeypatch):
    def no_descriptors():
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(trio, "run", lambda *_, **__: no_descriptors())
        [error] = in_threads(partial(blocking.join_mesh, rank=0, size=1))
    assert error.errno == errno.EMFILE
    blocking.join_mesh(rank=0, size=1).close()


def test_a_meshs_context_variables_reach_its_own_calls_and_no_other_meshs():
    owner, inherited = contextvars.ContextVar("owner", default=None), []

    @contextlib.asynccontextmanager
    async def opener(name):
        inherited.append(owner.get())
        owner.set(name)
        async with join_mesh(rank=0, size=1) as mesh:
            yield mesh

    async def read():
        return owner.get()

    async def post(function, *args):
        """What this posts is run by this mesh's worker, as it waits for the next call."""
        return function(*args)

    first, second = (Driver(partial(opener, name)) for name in ("first", "second"))
    first.open(id)
    first.run(post, second.begin)
    second.block.joined.wait()
    found = first.run(read), first.run(post, second.submit, read).result()
    for driver in (first, second):
        driver.leave(None)
    assert (inherited, found) == ([None, None], ("first", "second"))


def test_mistakes_in_opening_are_raised_as_they_are():
    with pytest.raises(ValueError, match="timeout"):
        blocking.join_mesh(rank=0, size=1, timeout=-1)
    with pytest.raises(TypeError, match=r"Listener\.bind"):
        blocking.open_mesh(0, "127.0.0.1:1", ["127.0.0.1:1"])
    with pytest.raises(ValueError, match="port"):
        blocking.Listener.bind("127.0.0.1", 2**16)


def test_a_blocking_call_from_a_codec_is_an_error_and_no_hang():
    class Meddling:
        def encode(self, value):
            return mesh.world.on_lane("inner").broadcast(b"")

        def decode(self, payload):
            return payload

    with blocking.join_mesh(rank=0, size=1) as mesh:
        with pytest.raises(RuntimeError, match="wait for itself"):
            mesh.mailbox("box", codec=Meddling()).send(1, to=0)
        mesh.world.barrier()


@pytest.mark.parametrize("how", ["direct", "submitted", "refused"])
def test_nothing_keeps_an_argument_once_its_call_has_ended(how):
    array = np.zeros(3)
    reference = weakref.ref(array)
    gc.disable()
    try:
        with blocking.join_mesh(rank=0, size=1) as mesh:
            if how == "submitted":
                mesh.submit(mesh.world.all_reduce, array, Reduce.SUM).result()
            else:
                try:
                    mesh.world.all_reduce(array, Reduce.SUM if how == "direct" else None)
                except TypeError:
                    assert how == "refused"
            del array
            # On free-threaded Python, a thread frees what it made only when it next runs.
            until(lambda: mesh.statistics() and reference() is None)
    finally:
        gc.enable()


# Lanes


def test_threads_each_take_a_lane():
    def count(group, step):
        return [group.all_reduce(n * step, Reduce.SUM) for n in range(20)]

    def body(mesh):
        return in_threads(*(partial(count, mesh.world.on_lane(str(k)), k) for k in range(3)))

    assert threads.run(2, body) == [[[2 * n * k for n in range(20)] for k in range(3)]] * 2


def test_a_second_thread_on_a_busy_lane_is_refused_and_harms_nothing():
    def intrude(mesh):
        until_waiting(mesh)
        with pytest.raises(trio.BusyResourceError, match=r"barrier.*all_gather.*on_lane"):
            mesh.group("alone", [0]).all_gather(b"")
        mesh.request_stop()

    def body(mesh):
        if mesh.rank == 0:
            return in_threads(mesh.world.barrier, partial(intrude, mesh))
        mesh.wait_stop_requested()
        return mesh.world.barrier()

    assert threads.run(2, body) == [[None, None], None]


def test_a_cycle_of_calls_that_have_not_begun_is_a_deadlock():
    outcomes = threads.outcomes(2, lambda mesh: mesh.world.broadcast(root=1 - mesh.rank))
    assert [set(cause(outcome, Deadlock).cycle) for outcome in outcomes] == [{0, 1}] * 2


# submit


def test_submitted_calls_keep_their_order_and_direct_ones_wait_behind_them():
    def body(mesh):
        if mesh.rank == 1:
            mesh.wait_stop_requested()
            return [mesh.world.all_reduce(n, Reduce.SUM, label=n) for n in range(21)]
        pending = [mesh.submit(mesh.world.all_reduce, n, Reduce.SUM, label=n) for n in range(20)]
        mesh.group("alone", [0]).on_lane("free").barrier()
        mesh.request_stop()
        last = mesh.world.all_reduce(20, Reduce.SUM, label=20)
        return [future.result(0) for future in pending] + [last]

    assert threads.run(2, body) == [list(range(0, 42, 2))] * 2


def test_submitted_mail_keeps_its_order_and_a_full_window_holds_up_one_receiver_only():
    def body(mesh):
        box = mesh.mailbox("box")
        if mesh.rank == 0:
            for n in range(10):
                mesh.submit(box.send, n, to=1)
            box.send("go", to=2)
        elif mesh.rank == 1:
            mesh.wait_stop_requested()
            return [f.result().value for f in [mesh.submit(box.receive) for _ in range(10)]]
        else:
            box.receive()
            mesh.request_stop()

    assert threads.run(3, body, Settings(window=1))[1] == list(range(10))


def test_cancel_works_only_while_a_call_is_queued():
    def body(mesh):
        if mesh.rank == 1:
            mesh.wait_stop_requested()
            first = mesh.world.all_gather(b"")
            with pytest.raises(TypeError):
                mesh.world.all_gather("a call that counts as the one that rank 0 cancelled")
            return [first, mesh.world.all_gather(b"")]
        first, second, third = (mesh.submit(mesh.world.all_gather, p) for p in (b"1", b"2", b"3"))
        until_waiting(mesh)
        assert (first.cancel(), second.cancel()) == (False, True)
        mesh.request_stop()
        assert not concurrent.futures.wait([first, second, third], DEADLINE).not_done

    assert threads.run(2, body)[1] == [[b"1", b""], [b"3", b""]]


def test_a_collective_that_one_member_cancels_is_a_desync_and_mixes_no_steps():
    def body(mesh):
        if mesh.rank == 1:
            mesh.wait_stop_requested()
        steps = [mesh.submit(mesh.world.all_gather_object, step) for step in range(3)]
        if mesh.rank == 0:
            assert steps.pop(1).cancel()
            mesh.request_stop()
        assert steps[0].result() == [0, 0]
        assert isinstance(steps[1].exception(), CollectiveErrorGroup)

    assert "skipped call 2" in str(cause(threads.outcomes(2, body)[0], Desync))


@pytest.mark.parametrize("how", ["direct", "submitted"])
@pytest.mark.parametrize("mistake", [(threading.Lock(),), (), (1, 2)], ids=["value", "few", "many"])
@pytest.mark.parametrize("refusers", [{0}, {0, 1}], ids=["one member", "all members"])
def test_a_refused_call_uses_up_its_place(how, mistake, refusers):
    def body(mesh):
        gather = mesh.world.all_gather_object
        call = gather if how == "direct" else lambda *args: mesh.submit(gather, *args).result()
        if mesh.rank in refusers:
            with pytest.raises(TypeError):
                call(*mistake)
        else:
            call("step 0")
        return call("step 1")

    outcomes = threads.outcomes(2, body)
    if len(refusers) == 2:
        assert outcomes == [["step 1"] * 2] * 2
    else:
        assert all(cause(outcome, Desync) for outcome in outcomes)


@pytest.mark.parametrize("call", ["broadcast", "all_gather", "send"])
def test_a_small_call_has_sent_its_frames_when_submit_returns(call, monkeypatch):
    monkeypatch.setattr("trio_collective._threads.driver._SEND_WITHIN", DEADLINE)

    def body(mesh):
        box = mesh.mailbox("box")
        function = getattr(box if call == "send" else mesh.world, call)
        if mesh.rank == 1:
            assert looked.wait(DEADLINE)
            return box.receive() if call == "send" else function(b"")
        mesh.submit(function, b"early", **{"to": 1} if call == "send" else {})
        # Read on this thread, since a trip to the mesh's would give the call another chance.
        sent = mesh._inner.statistics().peers[1].bytes_sent
        looked.set()
        return sent

    looked = threading.Event()
    assert threads.run(2, body)[0] >= len(b"early")


def test_submit_waits_neither_for_a_peer_nor_for_long_for_a_codec():
    may_encode = threading.Event()

    class Slow:
        decode = staticmethod(bytes)

        def encode(self, value):
            assert may_encode.wait(DEADLINE)
            return value

    with blocking.join_mesh(rank=0, size=1) as mesh:
        box = mesh.mailbox("box", codec=Slow())
        received = mesh.submit(box.receive, source=0)
        assert not mesh.submit(box.send, b"late", to=0).done()
        may_encode.set()
        assert received.result().value == b"late"


@pytest.mark.parametrize("sends", ["direct", "submitted, and then closing"])
def test_the_work_for_submitted_receives_and_their_sends_grows_linearly(sends):
    def lines_run(count):
        def trace(*_):
            lines[0] += 1
            return trace

        lines = [0]
        with blocking.join_mesh(rank=0, size=1) as mesh:
            box, idle = mesh.mailbox("box"), mesh.mailbox("idle")
            mesh._driver.run_sync(sys.settrace, trace)
            for _ in range(count):
                mesh.submit(idle.receive, source=0)
                mesh.submit(box.receive, source=0)
            for n in range(count):
                box.send(n, to=0) if sends == "direct" else mesh.submit(box.send, n, to=0)
        return lines[0]

    assert lines_run(800) < 1.5 * 8 * lines_run(100)


def test_a_future_wakes_every_thread_that_waits_for_it_also_when_it_is_cancelled():
    with blocking.join_mesh(rank=0, size=1) as mesh:
        box = mesh.mailbox("box")
        running, queued = (mesh.submit(box.receive, source=0) for _ in range(2))
        for wait in (running.result, queued.exception):
            with pytest.raises(TimeoutError):
                wait(0.001)

        def end_both():
            time.sleep(0.01)  # most often the others sleep by now; either order must work
            assert queued.cancel()
            box.send("mail", to=0)

        *results, error, _ = in_threads(running.result, running.result, queued.result, end_both)
        assert (results, type(error)) == ([(0, "mail")] * 2, concurrent.futures.CancelledError)
        assert (running.cancelled(), queued.cancelled(), queued.done()) == (False, True, True)


def test_threads_that_wait_for_one_future_do_not_take_each_others_wake_up(monkeypatch):
    monkeypatch.setattr("trio_collective._threads.thread._ON_SOCKET", 0)  # This means for ever.
    with blocking.join_mesh(rank=0, size=1) as mesh:
        box = mesh.mailbox("box")
        for n in range(10):
            future = mesh.submit(box.receive, source=0)

            def send(n=n):
                time.sleep(0.005)  # Most often the others sleep by now; either order must work.
                box.send(n, to=0)

            assert in_threads(future.result, future.result, send) == [(0, n), (0, n), None]


def test_a_callback_may_wait_for_another_calls_callback():
    def body(mesh):
        results = queue.SimpleQueue()

        def chain(_):
            done = threading.Event()
            mesh.submit(mesh.world.barrier).add_done_callback(lambda _: done.set())
            results.put(done.wait(DEADLINE) and mesh.world.all_reduce(1, Reduce.SUM))

        mesh.submit(mesh.wait_stop_requested).add_done_callback(chain)
        mesh.world.barrier()
        mesh.request_stop()
        return results.get(timeout=DEADLINE)

    assert threads.run(2, body) == [2, 2]


def test_a_failure_reaches_running_queued_and_later_calls():
    def body(mesh):
        if mesh.rank == 1:
            mesh.wait_stop_requested()
            raise ValueError
        pending = [mesh.submit(mesh.world.barrier) for _ in range(3)]
        mesh.request_stop()
        errors = [future.exception() for future in pending]
        errors.append(mesh.submit(mesh.world.barrier).exception())
        assert [cause(error, PeerFailed).rank for error in errors] == [1] * 4
        assert len(set(map(id, errors))) == 4

    assert cause(threads.outcomes(2, body)[0], PeerFailed).rank == 1


def test_submit_takes_only_calls_of_its_own_mesh():
    with blocking.join_mesh(rank=0, size=1) as mesh, blocking.join_mesh(rank=0, size=1) as other:
        for call in (print, None, lambda: 0, other.world.barrier, mesh.close, mesh.world.ticks):
            with pytest.raises(TypeError, match="a call of this mesh"):
                mesh.submit(call)
        assert isinstance(mesh.submit(mesh.world.all_gather, "text").exception(), TypeError)


# timeout


@pytest.mark.parametrize("seconds", [0, 0.02])
def test_a_call_that_times_out_before_it_has_begun_did_not_happen(seconds):
    def body(mesh):
        box = mesh.mailbox("box")
        if mesh.rank == 0:
            mesh.wait_stop_requested()
            box.send("mail", to=1)
        else:
            for call in (mesh.world.broadcast, partial(box.receive, source=0)):
                with pytest.raises(TimeoutError, match="timed out"), mesh.timeout(seconds):
                    call()
            mesh.request_stop()
            assert box.receive().value == "mail"
        return mesh.world.broadcast(b"kept")

    assert threads.run(2, body) == [b"kept"] * 2


@pytest.mark.parametrize("size", [2, 8])
def test_a_timeout_half_way_names_the_absent_rank_here_and_on_every_peer(size):
    absent, impatient = size - 1, size - 2
    others_are_in = threading.Barrier(size - 1, timeout=DEADLINE)

    def body(mesh):
        if mesh.rank == absent:
            until_failure(mesh)
        if mesh.rank != impatient:
            pending = mesh.submit(mesh.world.barrier)
            until_waiting(mesh)
            others_are_in.wait()
            pending.result()
        others_are_in.wait()
        with mesh.timeout(0.3):
            mesh.world.barrier()

    outcomes = threads.outcomes(size, body)
    error = outcomes.pop(impatient)
    assert type(error) is TimeoutError
    assert str(error) == f"timed out in call 1, barrier() in group 0, waiting for rank {absent}"
    for outcome in [error.__cause__, *outcomes]:
        assert cause(outcome, Abandoned).culprits == (absent,)


def test_a_call_that_times_out_in_the_queue_leaves_the_one_ahead_alone():
    def body(mesh):
        if mesh.rank == 1:
            mesh.wait_stop_requested()
            return mesh.world.all_gather(b"")
        ahead = mesh.submit(mesh.world.all_gather, b"ahead")
        until_waiting(mesh)
        words = "before barrier could start, behind call 1, all_gather.*waiting for rank 1"
        with pytest.raises(TimeoutError, match=words), mesh.timeout(0.01):
            mesh.world.barrier()
        mesh.request_stop()
        return ahead.result()

    assert threads.run(2, body) == [[b"ahead", b""]] * 2


def test_timeouts_nest_and_cover_only_this_threads_direct_calls():
    with blocking.join_mesh(rank=0, size=1) as mesh:
        with mesh.timeout(0), mesh.timeout(1000):
            with pytest.raises(TimeoutError):
                mesh.world.barrier()
            mesh.submit(mesh.world.barrier).result()
            assert in_threads(mesh.world.barrier) == [None]
        mesh.world.barrier()
        with pytest.raises(ValueError, match="seconds"):
            mesh.timeout(-1)


def test_calls_under_a_timeout_that_have_not_begun_are_no_deadlock():
    def body(mesh):
        with pytest.raises(TimeoutError), mesh.timeout(1.3):
            mesh.world.broadcast(root=1 - mesh.rank)
        mesh.world.on_lane("both gave up").barrier()

    threads.run(2, body)


# on_failure and close


def test_on_failure_runs_each_callback_once_while_the_body_is_busy(caplog):
    heard = queue.SimpleQueue()

    def body(mesh):
        if mesh.rank == 1:
            mesh.wait_stop_requested()
            raise ValueError
        mesh.on_failure(lambda _: 1 / 0)
        mesh.on_failure(lambda error: heard.put((error, threading.current_thread().name)))
        mesh.request_stop()
        error, thread = heard.get(timeout=DEADLINE)
        assert cause(error, PeerFailed).rank == 1
        assert thread == "trio-collective callbacks"
        late = []
        mesh.on_failure(late.append)
        assert len(late) == 1

    assert cause(threads.outcomes(2, body)[0], PeerFailed).rank == 1
    assert heard.empty()
    assert "ZeroDivisionError" in caplog.text


def test_a_callback_may_close_the_mesh_and_the_block_still_raises():
    closed = threading.Event()

    def body(mesh):
        if mesh.rank == 1:
            mesh.wait_stop_requested()
            raise ValueError
        mesh.on_failure(lambda error: (mesh.close(error=error), closed.set()))
        mesh.request_stop()
        assert closed.wait(DEADLINE)

    assert cause(threads.outcomes(2, body)[0], PeerFailed).rank == 1


def test_close_waits_for_submitted_calls_but_not_for_idle_ones():
    def main(rank, opening):
        mesh, failures = opening(), []
        mesh.on_failure(failures.append)
        receive = mesh.mailbox("box").receive
        idle = [mesh.submit(receive, source=rank), mesh.submit(mesh.wait_stop_requested)]
        pending = [mesh.submit(mesh.world.all_reduce, n, Reduce.SUM) for n in range(5)]
        mesh.close()
        mesh.close()
        assert [type(future.exception(0)) for future in idle] == [trio.ClosedResourceError] * 2
        return [future.result(0) for future in pending], failures

    assert threads.launch(2, main) == [([0, 2, 4, 6, 8], [])] * 2


def test_threads_that_close_at_once_each_keep_their_own_exception():
    def leave(mesh, error):
        with mesh:
            if error is not None:
                raise error

    def main(rank, opening):
        mesh = opening()
        if rank == 1:
            with mesh:
                until_failure(mesh)

        def late(error):
            until(lambda: mesh.failure or mesh.statistics().waits)
            leave(mesh, error)

        return in_threads(partial(leave, mesh, None), *(partial(late, e) for e in errors))

    errors = [KeyError(), ValueError()]
    (innocent, *own), _ = threads.launch(2, main)
    assert own == errors
    assert cause(innocent, PeerFailed).rank == 0


def test_close_ends_another_threads_idle_call():
    mesh = blocking.join_mesh(rank=0, size=1)
    error, _ = in_threads(partial(until_failure, mesh), lambda: (until_waiting(mesh), mesh.close()))
    assert type(error) is trio.ClosedResourceError


@pytest.mark.parametrize("submitted", [False, True])
def test_close_with_an_error_or_at_its_timeout_fails_the_peers(submitted):
    def run(**arguments):
        def main(rank, opening):
            with opening() as mesh:
                if rank == 1:
                    until_failure(mesh)
                if submitted:
                    mesh.submit(mesh.world.barrier)
                    until_waiting(mesh)
                return mesh.close(**arguments)

        return threads.launch(2, main)

    own, other = run(error=KeyError("why"))
    assert (own, cause(other, PeerFailed).type_name) == (None, "KeyError")
    own, other = run(timeout=0.5)
    assert type(own) is TimeoutError
    assert "waiting for rank 1" in str(own)
    assert cause(other, PeerFailed).rank == 0


@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration, GeneratorExit, SystemExit])
def test_an_exception_that_python_treats_specially_leaves_the_block_as_itself(kind):
    def body(mesh):
        if mesh.rank == 0:
            raise kind
        until_failure(mesh)

    own, other = threads.outcomes(2, body)
    assert type(own) is kind
    assert cause(other, PeerFailed).type_name == kind.__name__


def test_an_exception_that_is_frozen_or_false_leaves_the_block_as_itself():
    @attrs.frozen
    class Odd(Exception):
        def __bool__(self):
            return False

    error = Odd()

    def body(mesh):
        with mesh.timeout(DEADLINE):
            if mesh.rank == 0:
                raise error
            until_failure(mesh)

    own, other = threads.outcomes(2, body)
    assert own is error
    assert cause(other, PeerFailed).type_name == "Odd"
