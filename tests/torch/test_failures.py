"""What a failure says, in torch's terms, and that it reaches every rank."""

import contextlib
import functools
import logging
import os
import signal
import threading
from datetime import timedelta
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

import trio_collective as tc  # noqa: E402
from trio_collective._core.engine.native import NativeSession  # noqa: E402
from trio_collective.torch import _internals as internals  # noqa: E402

from ..threads.signals import Signal, at_every_point, interrupt  # noqa: E402
from .ranks import on_ranks  # noqa: E402


def failure_of(call, *arguments, **options):
    """The text of the error that the call must raise, and its one cause."""
    with pytest.raises(dist.DistBackendError) as raised:
        call(*arguments, **options)
    assert isinstance(raised.value.__cause__, tc.CollectiveErrorGroup)
    (cause,) = raised.value.__cause__.exceptions
    return str(raised.value), cause


def hasty(ranks=None):
    """A group that has all the time it needs to form, and then little."""
    group = dist.new_group(ranks)
    if group != dist.GroupMember.NON_GROUP_MEMBER:
        group.set_timeout(timedelta(seconds=0.2))
    return group


@on_ranks(4)
def test_a_desync_names_global_ranks_and_the_group(job):
    group, tensor = dist.new_group([2, 3], group_desc="tp"), torch.ones(3)
    if job.rank == 2:
        text, cause = failure_of(dist.all_reduce, tensor, group=group)
        assert text.startswith("process group '1' (tp) failed: rank 3 (")
        assert "this rank (2): call 1, all_reduce(SUM, " in text
        assert "broadcast_array(" in text and "root=3" in text
        assert "rank 0" not in text and "rank 1" not in text
        assert (type(cause), cause.culprits, cause.expected.members) == (tc.Desync, (3,), (2, 3))
    elif job.rank == 3:
        dist.broadcast(tensor, 3, group)
        assert type(failure_of(dist.recv, tensor, 2, group)[1]) is tc.Desync
    # The other groups live on.
    dist.all_reduce(tensor)
    assert tensor.tolist() == [4, 4, 4]


@on_ranks(2)
def test_tensors_that_differ_between_ranks_fail_the_group(job):
    dtype = torch.bfloat16 if job.rank else torch.float16
    text, _ = failure_of(dist.all_reduce, torch.ones(1, dtype=dtype), group=dist.new_group())
    assert "bfloat16[1]" in text

    group, transfer = dist.new_group(), dist.recv if job.rank else dist.send
    text, cause = failure_of(transfer, torch.ones(2 + job.rank), 1 - job.rank, group, 5)
    assert "send(tag=5, float32[2])" in text and "recv(tag=5, float32[3])" in text
    assert type(cause) is tc.Desync

    def trade_and_go_on():
        outputs = [torch.ones(1), torch.ones(2 - job.rank)]
        dist.all_to_all(outputs, [torch.ones(1), torch.ones(1)])
        dist.barrier()

    text, cause = failure_of(trade_and_go_on)
    assert "passed 1 values where" in text
    assert type(cause) is tc.LengthMismatch


@on_ranks(2)
def test_ranks_that_wait_for_each_other_are_a_deadlock_long_before_the_timeout(job):
    _, cause = failure_of(dist.broadcast, torch.ones(1), 1 - job.rank)
    assert (type(cause), cause.culprits) == (tc.Deadlock, (0, 1))


@on_ranks(3, dying=[2])
def test_a_killed_rank_is_named_by_every_waiting_and_later_call(job):
    group, pids = dist.new_group([1, 2]), [None] * 3
    dist.all_gather_object(pids, os.getpid())
    if job.rank == 1:
        works = [dist.all_reduce(torch.ones(1), group=group, async_op=True) for _ in range(2)]
        works.append(dist.irecv(torch.ones(1), 2, group))
        future = works[0].get_future()
    job.meet()
    if job.rank == 1:
        for call in [*(work.wait for work in works), lambda: dist.barrier(group)]:
            _, cause = failure_of(call)
            assert (type(cause), cause.rank, cause.pid) == (tc.PeerClosed, 2, pids[2])
        with pytest.raises(RuntimeError, match=r"rank 2 .* left the mesh"):
            future.wait()
        dist.destroy_process_group()
    elif job.rank == 2:
        # By itself, or it might die holding the lock of the barrier at which all have met.
        signal.raise_signal(signal.SIGKILL)


@on_ranks(4)
def test_a_timeout_names_the_absent_rank_on_every_rank(job):
    group = hasty([1, 2, 3])
    job.meet()
    if job.rank in (1, 2):
        text, cause = failure_of(dist.all_reduce, torch.ones(1), group=group)
        assert type(cause) is tc.Abandoned and 3 in cause.culprits
        assert "request_stop" not in text
    job.meet()
    if job.rank == 3:
        assert 3 in failure_of(dist.barrier, group)[1].culprits


@on_ranks(3)
def test_every_way_of_waiting_has_the_groups_timeout(job):
    tensor = torch.ones(1)
    calls = {
        "all_reduce": lambda group: dist.all_reduce(tensor, group=group),
        "root=2": lambda group: dist.broadcast(tensor, 2, group),
        "send": lambda group: dist.send(tensor, 2, group),
        "recv": lambda group: dist.recv(tensor, group=group),
    }
    for name, call in calls.items():
        group = hasty([1, 2])
        if job.rank == 1:
            text, cause = failure_of(call, group)
            assert "timeout of 0.2 s" in text and name in text
            assert cause.culprits == (2,)
        job.meet()
        if job.rank == 2:
            assert "waiting for rank 2" in failure_of(dist.barrier, group)[0]


@on_ranks(4)
def test_a_monitored_barrier_names_the_absent_ranks(job):
    for wait_all_ranks, named in [(False, "Rank 2 failed"), (True, "Ranks 2, 3 failed")]:
        group = dist.new_group()
        group.monitored_barrier()
        if job.rank < 2:
            text, cause = failure_of(
                group.monitored_barrier, timedelta(seconds=1), wait_all_ranks=wait_all_ranks
            )
            assert text.startswith("Rank 1 successfully reached" if job.rank else named)
            assert cause.culprits == (2, 3)
        job.meet()


@on_ranks(2)
def test_only_the_first_member_keeps_to_a_monitored_barriers_timeout(job):
    clock = hasty()
    if job.rank == 0:
        failure_of(dist.barrier, clock)
    dist.group.WORLD.monitored_barrier(timedelta(seconds=0.001 if job.rank else 60))


@on_ranks(2)
def test_a_queued_call_never_takes_the_place_of_one_that_timed_out(job):
    group, first, second = hasty(), torch.zeros(1), torch.zeros(1)
    if job.rank == 0:
        futures = [dist.broadcast(t, 1, group, async_op=True).get_future() for t in (first, second)]
        for future in futures:
            with pytest.raises(RuntimeError, match=r"timeout of 0.2 s.*call 1"):
                future.wait()
    job.meet()


@on_ranks(2)
def test_a_calls_own_timeout_replaces_the_groups(job):
    dist.barrier()
    if job.rank == 0:
        text, _ = failure_of(dist.barrier, timeout=timedelta(seconds=0.1))
        assert "timeout of 0.1 s" in text
    job.meet()


@on_ranks(2)
def test_only_waiting_counts_towards_the_timeout(job):
    group, clock, tensor = hasty(), hasty(), torch.tensor(job.rank)
    work = dist.irecv(tensor, 1, group) if job.rank == 0 else None
    if job.rank == 0:
        failure_of(dist.barrier, clock)
    job.meet()
    group.set_timeout(timedelta(minutes=1))
    (work or dist.isend(tensor, 0, group)).wait()
    assert tensor == 1


@on_ranks(3)
def test_a_rank_that_does_not_join_is_named(job):
    if job.rank == 1:
        text, cause = failure_of(dist.new_group, [1, 2], timedelta(seconds=0.3))
        assert text.startswith("process group '1' could not be formed: rank 2 did not connect")
        assert cause.missing == (2,)
    job.meet()


@on_ranks(2)
def test_a_group_that_fails_at_once_on_a_quicker_rank_is_still_made(job):
    begin = NativeSession.begin

    async def begin_after_the_failure(session):
        await begin(session)
        await session.peers.wait_until(lambda: session.peers[0].signed_off)

    with mock.patch.object(NativeSession, "begin", begin_after_the_failure if job.rank else begin):
        group = dist.new_group()
    text, cause = failure_of(group.monitored_barrier, timedelta(0))
    assert (type(cause), cause.rank) == (tc.Abandoned, 0)
    assert "could not be formed" not in text
    job.meet()
    dist.destroy_process_group()


@on_ranks(2)
def test_ctrl_c_fails_the_group_and_leaves_nothing_to_wait_for(job):
    class Interrupter(logging.Handler):
        def emit(self, record):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for async_op in (False, True):
        group = dist.new_group(pg_options=tc.Settings(stall_warning=0.2))
        if job.rank == 0:
            logging.getLogger("trio_collective").addHandler(handler := Interrupter())
            handler.addFilter(lambda record: "in call 1, barrier" in record.getMessage())
            with pytest.raises(KeyboardInterrupt):
                dist.barrier(group, async_op).wait()
            logging.getLogger("trio_collective").removeHandler(handler)
            dist.destroy_process_group(group)
        else:
            _, cause = failure_of(dist.recv, torch.ones(1), 0, group)
            assert (cause.rank, cause.type_name) == (0, "KeyboardInterrupt")


@on_ranks(1)
def test_ctrl_c_lets_no_profiler_event_end_after_its_caller_has_gone_on(job):
    ended, gone_on = threading.Event(), threading.Event()

    def end_event():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        # A caller that does not wait for this has that long to show it.
        gone_on.wait(0.1)
        ended.set()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    internals.is_profiling, internals.begin_profiler_event = lambda: True, lambda *_: end_event
    with pytest.raises(KeyboardInterrupt):
        dist.barrier()
    assert ended.is_set()
    gone_on.set()


@pytest.mark.long
@pytest.mark.parametrize("call", ["send", "recv", "broadcast"])
@on_ranks(1)
def test_a_call_that_is_interrupted_as_it_is_posted_did_not_happen_or_fails_the_group(job, call):
    def attempt(point):
        alarm, group, lost = Signal(point), dist.new_group(), torch.tensor(1)
        if not interrupt(alarm, functools.partial(getattr(group, call), [lost], 0)):
            with contextlib.suppress(dist.DistBackendError):
                found = torch.tensor(0)
                works = [group.recv([found], 0), group.send([torch.tensor(2)], 0)]
                assert [work.wait() for work in works] and (found, lost) == (2, 1)
                group.barrier().wait()
                recent = group.mesh._driver.mesh.statistics().recent_calls
                assert "broadcast" not in str(recent)
        dist.destroy_process_group(group)
        return alarm

    at_every_point(attempt)


@on_ranks(3)
def test_the_log_has_global_ranks(job):
    lines = []

    class Listener(logging.Handler):
        def emit(self, record):
            if "in call 1, barrier" in record.getMessage():
                lines.append(record.getMessage())
                job.signal()

    group = dist.new_group([1, 2], pg_options=tc.Settings(stall_warning=0.05))
    if job.rank == 1:
        logging.getLogger("trio_collective").addHandler(Listener())
        dist.barrier(group)
        assert lines[0].startswith("rank 1 has waited") and "in group '1', for rank 2" in lines[0]
    elif job.rank == 2:
        job.wait_for_signal()
        dist.barrier(group)
