"""Making groups, and ending them."""

import concurrent.futures
import functools
import gc
import multiprocessing
import os
import pkgutil
import sys
import threading
import tomllib
import warnings
from datetime import timedelta
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

import trio_collective as tc  # noqa: E402
from trio_collective.torch._internals import HAS_PYTHON_BACKENDS  # noqa: E402

from .fake_nccl import stand_in_for_nccl  # noqa: E402
from .ranks import on_ranks  # noqa: E402
from .test_failures import failure_of  # noqa: E402


def total(value, group=None):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


@on_ranks(3, init=False)
def test_subgroups_of_another_backends_world(job):
    job.init("gloo")
    pairs = [[0, 1], [1, 2], [0, 2], [1]]
    groups = [dist.new_group(ranks, backend="trio") for ranks in pairs]
    for ranks, group in zip(pairs, groups, strict=True):
        if job.rank in ranks:
            assert (dist.get_backend(group), total(job.rank, group)) == ("trio", sum(ranks))
            dist.broadcast(tensor := torch.tensor(job.rank), ranks[-1], group)
            assert tensor == ranks[-1]
    job.meet()


@on_ranks(2, init=False)
def test_a_subgroup_of_a_world_that_is_bound_to_a_device(job):
    with stand_in_for_nccl():
        job.init("fake", device_id=torch.device("cuda:0"))
    assert total(job.rank + 1, dist.new_group(backend="trio")) == 3


@on_ranks(2, init=False)
def test_a_group_shared_with_another_backend_keeps_both_or_is_refused(job):
    with stand_in_for_nccl():
        job.init()
    with pytest.raises(ValueError, match="never with gloo"):
        dist.new_group(backend="cpu:trio,cuda:gloo")
    for backend in ("cpu:trio,cuda:fake", "cuda:fake,cpu:trio"):
        if not HAS_PYTHON_BACKENDS:
            with pytest.raises(ValueError, match=r"only from torch 2.14.*new_group"):
                dist.new_group(backend=backend)
            continue
        group = dist.new_group(backend=backend)
        gc.collect()
        names = [group._get_backend(torch.device(device)).name() for device in ("cpu", "cuda")]
        assert (names, total(job.rank + 1, group)) == (["trio", "fake"], 3)
        dist.all_gather_object(ranks := [None, None], job.rank, group)
        assert ranks == [0, 1]
        dist.monitored_barrier(group)
        (dist.recv if job.rank else dist.send)(
            tensor := torch.tensor(job.rank), 1 - job.rank, group
        )
        assert tensor == 0
        swapped = group.split_group([1, 0], group_name=f"swapped {backend}")
        gc.collect()
        swapped.broadcast(tensor := torch.tensor(job.rank), 0).wait()
        assert (swapped.rank(), tensor) == (1 - job.rank, 1)
        if job.rank == 0:
            with pytest.raises(ValueError, match="every rank in a group"):
                group.split_group([1], group_name="without rank 0")
            group.set_timeout(timedelta(seconds=0.1))
            assert failure_of(dist.barrier, group)[1].culprits == (1,)
        job.meet()


@on_ranks(3)
def test_a_group_may_be_split(job):
    group = dist.group.WORLD.split_group([2, 1], group_name="pair", group_desc="tp")
    if job.rank == 0:
        assert group is None
        return
    assert (group.rank(), group.size(), group.group_name) == (2 - job.rank, 2, "pair")
    group.broadcast(tensor := torch.tensor(job.rank), 0).wait()
    assert tensor == 2


@on_ranks(2)
def test_torchs_own_operators_reach_the_group_where_torch_allows(job):
    def all_gather_out():
        arguments = torch.tensor([job.rank]), 2, dist.group.WORLD.group_name
        out = torch.empty(2, dtype=torch.int64)
        torch.ops._c10d_functional.all_gather_into_tensor_out(*arguments, out=out)
        return torch.ops._c10d_functional.wait_tensor(out).tolist()

    if HAS_PYTHON_BACKENDS:
        assert all_gather_out() == [0, 1]
    else:
        with pytest.raises(RuntimeError, match="backend"):
            all_gather_out()


@on_ranks(2)
def test_the_private_calls_that_programs_make_on_gloo(job):
    warnings.simplefilter("ignore", FutureWarning)
    world, c10d = dist.group.WORLD, dist.distributed_c10d
    backend = world._get_backend(torch.device("cpu"))
    assert (backend.name(), backend.rank(), backend.size()) == ("trio", job.rank, 2)
    assert (backend.options.group_name, backend.options.global_ranks_in_group) == ("0", [0, 1])

    before = world._get_sequence_number_for_group()
    backend.allreduce([tensor := torch.ones(1)]).wait()
    assert (tensor, world._get_sequence_number_for_group()) == (2, before + 1)

    backend._set_default_timeout(timedelta(seconds=7))
    assert backend.options._timeout == timedelta(seconds=7)
    c10d._set_pg_timeout(timedelta(seconds=0.1))
    if job.rank == 0:
        assert "timeout of 0.1 s" in failure_of(dist.barrier)[0]
    job.meet()


@on_ranks(2)
def test_calls_of_different_groups_may_be_started_in_any_order(job):
    groups = [dist.new_group(), dist.new_group(use_local_synchronization=True)]
    tensors = {group: torch.tensor(n + 1) for n, group in enumerate(groups)}
    order = groups[::-1] if job.rank else groups
    for work in [dist.all_reduce(tensors[g], group=g, async_op=True) for g in order]:
        work.wait()
    assert [*tensors.values()] == [2, 4]


@on_ranks(2)
def test_groups_may_be_destroyed_in_any_order_and_at_any_time(job):
    groups = [dist.new_group() for _ in range(3)]
    tensor = torch.tensor(job.rank)
    if job.rank == 1:
        dist.broadcast(tensor, 1, groups[0], async_op=True)
        for group in [*groups, None]:
            dist.destroy_process_group(group)
    job.meet()
    if job.rank == 0:
        dist.broadcast(tensor, 1, groups[0])
        assert tensor == 1
        text, cause = failure_of(dist.barrier, groups[1])
        assert (type(cause), cause.rank) == (tc.PeerClosed, 1) and "has finished" in text
        assert failure_of(dist.send, tensor, 1, groups[2])[1].rank == 1
        for group in [*reversed(groups), None]:
            dist.destroy_process_group(group)


@on_ranks(3)
def test_two_ranks_go_on_after_the_third_has_left(job):
    listener = dist.irecv(torch.ones(1), 2, tag=9) if job.rank == 0 else None
    dist.barrier()
    if job.rank == 2:
        dist.destroy_process_group()
    job.meet()
    if job.rank == 0:
        assert "has finished, but recv(tag=9, float32[1])" in failure_of(listener.wait)[0]
    if job.rank < 2:
        tensor = torch.tensor(job.rank)
        (dist.recv if job.rank == 0 else dist.send)(tensor, 1 - job.rank)
        assert tensor == 1


@on_ranks(2, init=False)
def test_destroying_leaves_nothing_and_the_same_store_serves_again(job):
    def resources():
        return len(os.listdir("/proc/self/fd")), {thread.name for thread in threading.enumerate()}

    counts = []
    for _ in range(3):
        job.init()
        assert total(1, dist.new_group()) == 2
        world, unanswered = dist.group.WORLD, dist.irecv(torch.ones(1), 1 - job.rank)
        dist.destroy_process_group()
        counts.append(resources())
        for call in (unanswered.wait, lambda: world.barrier().wait()):  # noqa: B023
            with pytest.raises(dist.DistBackendError, match=r"has been destroyed|has finished"):
                call()
    assert counts[0][0] == counts[-1][0]
    assert not any("trio-collective" in name for name in counts[-1][1])


def broadcast_and_end(job, error, idle_thread):
    job.init()
    if idle_thread:
        job.pool = concurrent.futures.ThreadPoolExecutor()
        job.pool.submit(int).result()
    dist.broadcast(torch.tensor(5), 1)
    if error:
        raise error


@pytest.mark.parametrize(
    ("error", "idle_thread"),
    [
        (None, False),
        (None, True),
        (KeyError(7), False),
        (KeyError(7), True),
        (SystemExit(7), False),
    ],
)
@on_ranks(2, init=False)
def test_a_process_may_end_without_destroying(job, error, idle_thread):
    if job.rank == 1:
        body = functools.partial(broadcast_and_end, job, error, idle_thread)
        child = multiprocessing.get_context("fork").Process(target=body)
        child.start()
        child.join()
        job.meet()
        return
    job.init()
    job.meet()
    if error is None:
        dist.broadcast(tensor := torch.tensor(0), 1)
        assert tensor == 5
        assert "has finished" in failure_of(dist.barrier)[0]
    else:
        text, cause = failure_of(dist.recv, torch.ones(1), 1)
        # Later releases of multiprocessing have dropped the exception before any hook runs.
        assert cause.rank == 1
        assert f"{type(error).__name__}: 7" in text or sys.version_info >= (3, 12)


@on_ranks(2)
def test_a_data_loaders_workers_leave_the_group_alone(job):
    warnings.simplefilter("ignore")

    def collate(batch):
        with pytest.raises(dist.DistBackendError, match="forked child"):
            dist.barrier()
        return batch[0]

    loader = torch.utils.data.DataLoader(
        [1, 2], num_workers=1, collate_fn=collate, multiprocessing_context="fork"
    )
    assert [total(value) for value in loader] == [2, 4]
    assert total(1) == 2


@on_ranks(2)
def test_aborting_ends_the_waits_on_every_rank(job):
    if job.rank == 0:
        work = dist.barrier(async_op=True)
        dist.distributed_c10d._abort_process_group()
        assert "aborted" in failure_of(work.wait)[0]
    else:
        assert "aborted" in failure_of(dist.recv, torch.ones(1), 0)[0]


@on_ranks(2, init=False)
def test_settings_come_as_pg_options_and_subgroups_inherit_them(job):
    with pytest.raises(TypeError, match=r"must be a trio_collective.Settings"):
        job.init(pg_options={"max_payload": 1000})
    dist.distributed_c10d._world.group_count = 0
    job.init(pg_options=tc.Settings(max_payload=1000))
    text, _ = failure_of(dist.all_reduce, torch.ones(1000), group=dist.new_group())
    assert "max_payload (1000)" in text
    dist.all_reduce(torch.ones(1000), group=dist.new_group(pg_options=tc.Settings()))


@on_ranks(1, init=False)
def test_the_entry_point_registers_the_backend(job):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    del dist.Backend._plugins["TRIO"]
    pkgutil.resolve_name(project["entry-points"]["torch.distributed.backends"]["trio"])()
    job.init()
    assert total(5) == 5
