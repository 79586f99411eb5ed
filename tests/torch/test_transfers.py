"""`send` and `recv`."""

from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

from .ranks import on_ranks  # noqa: E402

LARGE = 700_001


@on_ranks(2)
def test_tensors_of_any_size_and_strides_arrive(job):
    for dtype in (torch.uint8, torch.bfloat16, torch.float64):
        for count in (0, 1, 2**13, 2**13 + 1, LARGE):
            expected = (torch.arange(2 * count) % 101).to(dtype).view(2, count)[:, :]
            if job.rank == 0:
                dist.send(expected.t().contiguous().t(), 1)
            else:
                found = torch.empty(count, 2, dtype=dtype).t()
                assert dist.recv(found, 0) == 0
                assert torch.equal(found, expected)


@on_ranks(2)
def test_tags_match_in_any_order_and_there_may_be_many(job):
    tags = range(-5, 1100)
    if job.rank == 0:
        for work in [dist.isend(torch.tensor(tag), 1, tag=tag) for tag in tags]:
            work.wait()
        return
    found = torch.tensor(0)
    for tag in reversed(tags):
        dist.recv(found, 0, tag=tag)
        assert found == tag


@on_ranks(2)
def test_one_tag_keeps_its_order_while_both_ranks_send(job):
    counts, peer = [LARGE if n % 20 == 0 else 1 for n in range(60)], 1 - job.rank
    sent = [torch.full((count,), n) for n, count in enumerate(counts)]
    found = [torch.full((count,), -1) for count in counts]
    operations = [dist.P2POp(dist.isend, tensor, peer) for tensor in sent]
    operations += [dist.P2POp(dist.irecv, tensor, peer) for tensor in found]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert all(map(torch.equal, found, sent))


@on_ranks(2)
def test_a_send_waits_for_its_receive_and_holds_up_no_collective(job):
    tensor = torch.tensor(job.rank + 7)
    work = dist.isend(tensor, 1) if job.rank == 0 else None
    dist.barrier()
    if job.rank == 0:
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(timedelta(milliseconds=50))
    dist.barrier()
    (work or dist.irecv(tensor, 0)).wait()
    assert tensor == 7


@on_ranks(4)
def test_a_receive_from_any_rank_gives_the_senders_global_rank(job):
    group = dist.new_group([1, 2, 3])
    if job.rank in (2, 3):
        dist.send(torch.full((LARGE,), job.rank), 1, group)
        dist.destroy_process_group()
    elif job.rank == 1:
        tensor, sources = torch.full((LARGE,), 0), set()
        for _ in range(2):
            sources.add(source := dist.recv(tensor, group=group))
            assert tensor.eq(source).all()
        assert sources == {2, 3}


@on_ranks(1)
def test_a_rank_may_send_to_itself(job):
    found = torch.zeros(LARGE)
    for work in [dist.isend(torch.ones(LARGE), 0), dist.irecv(found, 0)]:
        work.wait()
    assert found.eq(1).all()
