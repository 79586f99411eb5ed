"""Every collective gives what it gives on gloo."""

import itertools
import threading
import warnings
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.distributed import ReduceOp  # noqa: E402

from .ranks import on_ranks  # noqa: E402

SIZE = 3
INTS = [torch.uint8, torch.int8, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def numbers(dtype, *shape):
    """This rank's own, and so small that no order of combining them rounds."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randint(0, 5, shape, generator=generator).to(dtype)


def every_collective(dtype, shape, group, async_op, device="cpu"):
    """The results of one call of each kind. With `async_op`, all are made before any is awaited."""
    rank, results, works = dist.get_rank(), [], []

    def call(function, result, *arguments, **options):
        results.extend(result if isinstance(result, list) else [] if result is None else [result])
        works.append(function(*arguments, **options, group=group, async_op=async_op))

    def mine(*rows):
        return numbers(dtype, *rows, *shape).to(device)

    def blanks():
        return [torch.zeros(shape, dtype=dtype, device=device) for _ in range(SIZE)]

    def joined():
        return mine(SIZE).flatten(0, 1) if shape else mine(SIZE)

    call(dist.broadcast, tensor := mine(), tensor, src=1)
    call(dist.all_reduce, tensor := mine(), tensor)
    call(dist.reduce, (tensor := mine()) if rank == 2 else None, tensor if rank == 2 else mine(), 2)
    call(dist.all_gather, outputs := blanks(), outputs, mine())
    outputs = blanks() if rank == 1 else None
    call(dist.gather, outputs, mine(), outputs, dst=1)
    call(dist.scatter, tensor := mine(), tensor, [*mine(SIZE)] if rank == 2 else None, src=2)
    call(dist.barrier, None)
    if shape:
        call(dist.all_gather_single, tensor := joined(), tensor, mine())
        call(dist.reduce_scatter, tensor := mine(), tensor, [*mine(SIZE)])
        call(dist.reduce_scatter_single, tensor := mine(), tensor, joined())
        call(dist.all_to_all_single, tensor := joined(), tensor, joined())
    for work in works:
        assert work.wait() if async_op else work is None
    return results


@on_ranks(SIZE)
def test_each_call_gives_what_gloo_gives(job):
    gloo = dist.new_group(backend="gloo")
    cases = [(dtype, (2, 3)) for dtype in (torch.uint8, torch.int64, torch.bfloat16, torch.float64)]
    cases += [(torch.float32, ()), (torch.float32, (0,)), (torch.float32, (3, 100_001))]
    for dtype, shape in cases:
        expected = every_collective(dtype, shape, gloo, async_op=False)
        for async_op in (False, True):
            found = every_collective(dtype, shape, None, async_op)
            for number, (ours, gloos) in enumerate(zip(found, expected, strict=True)):
                assert torch.equal(ours, gloos), (dtype, shape, async_op, number)


@on_ranks(SIZE)
def test_each_operator_gives_what_gloo_gives(job):
    gloo = dist.new_group(backend="gloo")
    arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    cases = [(op, dtype) for op in arithmetic for dtype in [*INTS, *FLOATS, torch.bool]]
    cases += [(op, dtype) for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR) for dtype in INTS]
    cases += [(ReduceOp.SUM, torch.complex64)]
    for op, dtype in cases:
        found, expected = numbers(dtype, 40), numbers(dtype, 40)
        dist.all_reduce(found, op)
        dist.all_reduce(expected, op, gloo)
        assert torch.equal(
            found, expected.view(torch.uint8).bool() if dtype is torch.bool else expected
        ), (op, dtype)


@on_ranks(SIZE)
def test_averages_and_premultiplied_sums(job):
    for dtype in FLOATS:
        mean, weighted = torch.full((2, 2), job.rank * 2, dtype=dtype), torch.ones(2, dtype=dtype)
        dist.all_reduce(mean, ReduceOp.AVG)
        dist.all_reduce(weighted, ReduceOp.PREMUL_SUM(job.rank + 0.5))
        assert (mean.tolist(), weighted.tolist()) == ([[2, 2], [2, 2]], [4.5, 4.5])
        tensor, share = torch.arange(SIZE, dtype=dtype), torch.empty(1, dtype=dtype)
        dist.reduce_scatter_single(share, tensor, ReduceOp.PREMUL_SUM(torch.tensor([2.0])))
        assert (share.item(), tensor.tolist()) == (6 * job.rank, [0, 1, 2])


@on_ranks(SIZE)
def test_ranks_may_have_shares_of_different_sizes(job):
    rank, ranks = job.rank, range(SIZE)
    gathered = [torch.empty(n) for n in ranks]
    dist.all_gather(gathered, torch.full((rank,), float(rank)))
    assert [part.tolist() for part in gathered] == [[], [1], [2, 2]]

    share = torch.empty(rank)
    dist.reduce_scatter(share, [torch.full((n,), float(n)) for n in ranks])
    assert share.tolist() == [SIZE * rank] * rank

    received = [torch.empty(rank + n, dtype=torch.bfloat16) for n in ranks]
    dist.all_to_all(received, [torch.full((rank + n,), 10 * rank + n).bfloat16() for n in ranks])
    assert [part.tolist() for part in received] == [[10 * n + rank] * (rank + n) for n in ranks]

    # Rank 0's own shares are even, so it passes no sizes.
    sizes = [[1, 1, 1], [1, 0, 2], [1, 2, 3]][rank]
    output = torch.empty(sum(sizes), 2, dtype=torch.int64)
    splits = sizes if rank else None
    dist.all_to_all_single(output, torch.full_like(output, rank), splits, splits)
    assert output.tolist() == [[n, n] for n in ranks for _ in range(sizes[n])]


@on_ranks(SIZE)
def test_coalesced_calls(job):
    warnings.simplefilter("ignore", FutureWarning)
    tensors = [torch.ones(2), torch.ones(2, 2).t(), torch.ones(1, dtype=torch.int64)]
    with dist.distributed_c10d._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    assert [tensor.tolist() for tensor in tensors] == [[3, 3], [[3, 3], [3, 3]], [3]]

    outputs = [[torch.empty(1), torch.empty(2)] for _ in range(SIZE)]
    dist.all_gather_coalesced(outputs, [torch.full((n,), float(job.rank)) for n in (1, 2)])
    assert [torch.cat(own).tolist() for own in outputs] == [[n] * 3 for n in range(SIZE)]


@on_ranks(SIZE)
def test_sparse_tensors_are_summed(job):
    dense = torch.zeros(4, 2)
    dense[: job.rank] = job.rank
    for sparse_dim in (1, 2):
        tensor = dense.to_sparse(sparse_dim)
        dist.all_reduce(tensor)
        assert tensor.to_dense().tolist() == [[3, 3], [2, 2], [0, 0], [0, 0]]


@on_ranks(SIZE)
def test_object_calls(job):
    rank, gathered, objects, share = job.rank, [None] * SIZE, [{"from": job.rank}], [None]
    dist.all_gather_object(gathered, "x" * rank)
    dist.broadcast_object_list(objects, src=2)
    dist.scatter_object_list(share, ["a", "b", "c"] if rank == 1 else None, src=1)
    assert (gathered, objects, share) == (["", "x", "xx"], [{"from": 2}], ["abc"[rank]])
    at_root = [None] * SIZE if rank == 0 else None
    dist.gather_object(rank, at_root)
    assert at_root == ([0, 1, 2] if rank == 0 else None)


@on_ranks(2)
def test_tensors_of_every_make(job):
    grid = torch.full((2, 4), job.rank + 1.0)
    dist.all_reduce(grid[:, ::2])
    assert grid[0].tolist() == [3, job.rank + 1] * 2

    parameter = torch.nn.Parameter(torch.tensor([job.rank + 1.0]))
    dist.broadcast(parameter, 1)
    assert (parameter.item(), parameter.grad_fn) == (2, None)

    with torch.inference_mode():
        outputs = [torch.empty(1), torch.empty(1)]
        dist.all_gather(outputs, torch.tensor([float(job.rank)]))
    assert torch.cat(outputs).tolist() == [0, 1]

    tiny = torch.tensor([job.rank + 1.0]).to(torch.float8_e4m3fn)
    dist.broadcast(tiny, 1)
    assert tiny.float().item() == 2

    scalar_or_list = torch.tensor([1] if job.rank else 1)
    dist.all_reduce(scalar_or_list)
    assert scalar_or_list.item() == 2

    table = torch.full((2,), float(job.rank))
    dist.all_gather_single(table, table[job.rank : job.rank + 1])
    assert table.tolist() == [0, 1]
    # FSDP frees what it has gathered in this way.
    table.untyped_storage().resize_(0)


@on_ranks(2)
def test_the_expanded_gradient_of_a_sum_is_reduced(job):
    class SumOverRanks(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            return tensor.clone()

        @staticmethod
        def backward(context, gradient):
            assert gradient.stride() == (0, 0)
            dist.all_reduce(gradient)
            return gradient

    weights = torch.ones(2, 3, requires_grad=True)
    (SumOverRanks.apply(weights).sum() * (job.rank + 1)).backward()
    assert weights.grad.tolist() == [[3] * 3] * 2

    rows = torch.tensor([float("nan"), job.rank + 1]).expand(3, 2)
    dist.all_reduce(rows)
    assert rows[:, 0].isnan().all() and rows[:, 1].tolist() == [3] * 3


@on_ranks(2)
def test_an_expanded_tensor_that_cannot_hold_its_result_is_an_error(job):
    if job.rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"pass tensor.contiguous\(\) instead"):
            dist.broadcast(torch.zeros(1).expand(2), 1)
    else:
        dist.broadcast(torch.tensor([1.0, 2.0]), 1)


@on_ranks(2)
def test_strided_tensors_change_out_of_autograds_sight_and_in_inference_mode(job):
    weights = torch.full((2, 2), job.rank + 1.0, requires_grad=True)
    loss = weights.square().sum()
    dist.all_reduce(weights.t())
    loss.backward()
    assert weights.tolist() == [[3, 3], [3, 3]]

    with torch.inference_mode():
        made_inside, made_outside = torch.ones(2, 2).t(), weights.grad.t()
        dist.all_reduce(made_inside)
        dist.all_reduce(made_outside)
    dist.all_reduce(made_inside)
    assert (made_inside.tolist(), made_outside.tolist()) == ([[4, 4]] * 2, [[12, 12]] * 2)

    conjugate = torch.tensor([complex(1, job.rank + 1)]).conj()
    dist.group.WORLD.allreduce(conjugate).wait()
    assert conjugate.tolist() == [2 - 3j]


@on_ranks(2)
def test_the_profiler_sees_each_call_with_its_shapes(job):
    warnings.simplefilter("ignore", UserWarning)
    tensor = torch.ones(2, 3)
    dist.all_reduce(tensor)
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(tensor, async_op=True).wait()
        dist.broadcast(tensor.t(), 0)
        (dist.recv if job.rank else dist.send)(tensor[0], 1 - job.rank)
    events = [e for e in profile.events() if e.name.startswith("trio:") and e.name != "trio:wait"]
    assert [(event.name, event.input_shapes) for event in events] == [
        ("trio:all_reduce", [[2, 3]]),
        ("trio:broadcast", [[3, 2]]),
        ("trio:recv" if job.rank else "trio:send", [[3]]),
    ]


@on_ranks(2)
def test_no_event_outlives_the_profiler_though_its_call_does(job):
    """torch would write the end of such an event into memory that it has freed."""
    warnings.simplefilter("ignore", UserWarning)
    if job.rank == 1:
        job.meet()
        dist.send(torch.ones(1), 0)
        dist.barrier()
        return
    with torch.profiler.profile() as profile, torch.profiler.record_function("around"):
        late = [dist.barrier(async_op=True), dist.irecv(torch.ones(1), 1)]
        with pytest.raises(dist.DistBackendError, match="timed out"):
            late[0].wait(timedelta(milliseconds=1))
    job.meet()
    assert [work.wait() for work in late] == [True, True]
    around, *events = [e for e in profile.events() if e.name.startswith(("trio:", "around"))]
    assert [event.name for event in events] == ["trio:barrier", "trio:recv", "trio:wait"]
    moments = [moment for e in events for moment in (e.time_range.start, e.time_range.end)]
    assert all(a < b for a, b in itertools.pairwise([*moments, around.time_range.end]))


@on_ranks(2)
def test_the_short_forms_of_a_groups_own_methods(job):
    world, minute = dist.group.WORLD, timedelta(minutes=1)
    tensors = [torch.tensor([job.rank + 1]) for _ in range(6)]
    world.allreduce(tensors[0]).wait()
    world.allreduce([tensors[1]], op=ReduceOp.MIN).wait()
    world.broadcast(tensors[2], 1).wait()
    world.reduce(tensors[3], 1, ReduceOp.SUM, minute).wait()
    world.allgather(tensors[4:], torch.tensor([job.rank]), minute).wait()
    world.barrier(minute).wait()
    assert torch.cat(tensors).tolist() == [3, 1, 2, 3 if job.rank else 1, 0, 1]
    table, at_rank_1 = torch.zeros(2, 2).t(), dist.GatherOptions()
    at_rank_1.rootRank = 1
    world.gather_single(table, torch.tensor([1.0, 2.0]) + job.rank * 2, at_rank_1).wait()
    assert table.tolist() == ([[1, 2], [3, 4]] if job.rank else [[0, 0], [0, 0]])
    assert (world.name(), world.group_name, world.group_desc) == ("trio", "0", "default_pg")


@on_ranks(2)
def test_work_says_when_it_has_completed(job):
    tensor = torch.ones(1)
    if job.rank == 1:
        job.meet()
    work = dist.all_reduce(tensor, async_op=True)
    if job.rank == 0:
        with pytest.raises(dist.DistBackendError, match="the call goes on"):
            work.wait(timedelta(milliseconds=1))
        assert not work.is_completed()
        job.meet()
    assert work.get_future().wait()[0] is tensor
    work.wait()  # As on gloo, the future completes a moment before the work does.
    assert (work.is_completed(), work.is_success(), tensor.item()) == (True, True, 2)


@on_ranks(2)
def test_a_call_ends_only_after_its_callbacks(job):
    tensor, began, may_end = torch.ones(1), threading.Event(), threading.Event()
    if job.rank == 1:
        job.meet()
        return dist.all_reduce(tensor)

    def halve(future):
        work.wait()
        began.set()
        may_end.wait(60)
        tensor.div_(2)

    work = dist.all_reduce(tensor, async_op=True)
    work.get_future().then(halve)
    job.meet()
    assert began.wait(60) and not work.is_completed()
    with pytest.raises(dist.DistBackendError, match="the call goes on"):
        work.wait(timedelta(milliseconds=1))
    may_end.set()
    work.wait()
    assert (tensor.item(), work.get_future().done(), work.is_completed()) == (1, True, True)


@on_ranks(2)
def test_a_callback_may_wait_for_another_call(job):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    if job.rank == 1:
        job.meet()
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
    if job.rank == 0:
        job.meet()
    assert future.wait().item() == 4


@on_ranks(2)
def test_a_refused_call_did_not_happen(job):
    one, two, ints = torch.ones(1), torch.ones(2), torch.ones(1, dtype=torch.int64)
    freed = torch.ones(4)
    freed_with_gaps = freed[::2]
    freed.untyped_storage().resize_(0)
    refusals = [
        ("only CPU and CUDA tensors.*meta", lambda: dist.all_reduce(one.to("meta"), async_op=True)),
        ("AVG does not apply to int64", lambda: dist.all_reduce(ints, ReduceOp.AVG)),
        ("BOR does not apply to float32", lambda: dist.all_reduce(one, ReduceOp.BOR)),
        (
            "PREMUL_SUM does not apply to int64",
            lambda: dist.all_reduce(ints, ReduceOp.PREMUL_SUM(2.0)),
        ),
        ("only by ReduceOp.SUM", lambda: dist.all_reduce(one.to_sparse(), ReduceOp.MAX)),
        ("storage has been freed", lambda: dist.all_reduce(freed)),
        ("storage has been freed", lambda: dist.all_reduce(freed_with_gaps)),
        ("64 bits", lambda: dist.isend(one, 1, tag=2**63)),
        ("each of 2 ranks, not 1", lambda: dist.all_gather([one], one)),
        ("same number of elements", lambda: dist.all_gather([two, two], one)),
        ("2 times", lambda: dist.all_gather_single(two, two)),
        ("one dtype", lambda: dist.all_gather_single(two, ints)),
        ("split evenly", lambda: dist.all_to_all_single(one, one)),
        ("does not split", lambda: dist.all_to_all_single(two, two, [1, 2], [1, 1])),
        ("root 2 is no rank", lambda: dist.broadcast(one, group_src=2)),
        ("destination 2 is no rank", lambda: dist.isend(one, group_dst=2)),
    ]
    for message, call in refusals if job.rank == 0 else []:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    dist.all_reduce(one)
    assert one.item() == 2
