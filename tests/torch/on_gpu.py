"""Checks the backend on a real GPU, which the ranks share.

python -m tests.torch.on_gpu
"""

import copy
import traceback

import torch
import torch.distributed as dist
from torch import nn

from trio_collective.torch import replace_gloo

from .ranks import run_ranks
from .test_collectives import every_collective

#: Clock cycles for which a stream is kept busy: a good part of a second.
LONG = 500_000_000


def stream_order(job):
    job.init()
    for async_op in (False, True):
        tensor, stream = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(LONG)
            tensor.fill_(job.rank + 1)
            work = dist.all_reduce(tensor, async_op=async_op)
            if async_op:
                assert not stream.query(), "the call waited for the stream"
                torch.cuda._sleep(10 * LONG)
                work.wait()
                assert not stream.query(), "the call waited for a later kernel"
        assert tensor.eq(job.size * (job.size + 1) / 2).all()


def callbacks(job):
    def halve_slowly(future):
        torch.cuda._sleep(LONG)
        return future.value()[0].div_(2)

    job.init()
    with torch.cuda.stream(torch.cuda.Stream()):
        work = dist.all_reduce(torch.ones(1000, device="cuda"), async_op=True)
        assert work.get_future().then(halve_slowly).wait().eq(1).all()


def collectives(job):
    job.init()
    for dtype in (torch.int64, torch.bfloat16, torch.float32):
        expected = every_collective(dtype, (3, 1001), None, async_op=False)
        for async_op in (False, True):
            found = every_collective(dtype, (3, 1001), None, async_op, device="cuda")
            assert all(f.is_cuda and f.cpu().equal(e) for f, e in zip(found, expected, strict=True))
    grid = torch.ones(2, 4, device="cuda")
    dist.all_reduce(grid[:, ::2])
    dist.all_reduce(expanded := torch.ones((), device="cuda").expand(3))
    assert (grid[0].tolist(), expanded.tolist()) == ([3, 1, 3, 1], [3, 3, 3])
    if job.rank < 2:
        tensor = torch.full((10**6,), job.rank + 5, device="cuda")
        (dist.recv if job.rank else dist.send)(tensor, 1 - job.rank)
        assert tensor.eq(5).all()


def ddp(job):
    job.init("gloo")
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Linear(512, 2048), nn.Tanh(), nn.Linear(2048, 512))
    models = {
        dense: lambda: torch.randn(64, 512),
        nn.Embedding(10, 3, sparse=True): lambda: torch.randint(10, (4,)),
    }
    for model, make_batch in models.items():
        weights = []
        for group in (dist.group.WORLD, dist.new_group(backend="trio")):
            trained = nn.parallel.DistributedDataParallel(
                copy.deepcopy(model).cuda(), process_group=group, bucket_cap_mb=1
            )
            optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)
            torch.manual_seed(job.rank)
            for _ in range(5):
                optimizer.zero_grad()
                trained(make_batch().cuda()).square().mean().backward()
                optimizer.step()
            weights.append([parameter.detach() for parameter in trained.parameters()])
        torch.testing.assert_close(*weights)
    job.meet()


def nccl_world_with_a_device(job):
    replace_gloo()
    job.init("nccl", device_id=torch.device("cuda:0"))
    for backend in ("trio", "gloo"):
        group = dist.new_group(backend=backend)
        assert (dist.get_backend(group), group.name()) == (backend, "trio")
        dist.barrier(group)
        dist.broadcast_object_list(objects := ["request"], 0, group)
        dist.all_reduce(tensor := torch.ones(2, device="cuda"), group=group)
        dist.all_reduce(tensor)
        assert (objects, tensor.tolist()) == (["request"], [1, 1])
    dist.destroy_process_group()


def main():
    print("torch", torch.__version__, "on", torch.cuda.get_device_name())
    failed = False
    # NCCL refuses two ranks on one GPU.
    for check, size in {
        stream_order: 2,
        callbacks: 2,
        collectives: 3,
        ddp: 2,
        nccl_world_with_a_device: 1,
    }.items():
        try:
            run_ranks(size, check)
        except Exception:
            traceback.print_exc()
            failed = True
        else:
            print(check.__name__, "passed", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
