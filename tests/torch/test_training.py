"""What torch builds on a process group ends with the same weights as on gloo."""

import functools
import warnings

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402

from trio_collective.torch import replace_gloo  # noqa: E402

from .ranks import run_ranks  # noqa: E402

pytestmark = pytest.mark.long


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 5))


def train(model, make_batch=lambda: torch.randn(4, 7)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        model(make_batch()).square().mean().backward()
        optimizer.step()
    return model


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([p.detach().flatten() for p in whole]).tolist()


def ddp(job):
    model = make_model()
    nn.init.constant_(model[0].bias, job.rank)
    return weights(train(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)))


def ddp_with_sparse_gradients(job):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Embedding(10, 3, sparse=True))
    return weights(train(model, lambda: torch.randint(10, (4,))))


def ddp_with_a_hook(job):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    model = nn.parallel.DistributedDataParallel(make_model())
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    return weights(train(model))


def sharded(shape):
    from torch.distributed.fsdp import fully_shard

    names = ("replicate", "shard")[-len(shape) :]
    mesh, model = dist.init_device_mesh("cpu", shape, mesh_dim_names=names), make_model()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2(job):
    return weights(train(sharded((job.size,))))


def fsdp2_with_replicas(job):
    return weights(train(sharded((2, job.size // 2))))


def tensor_parallel(job):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.manual_seed(job.rank)
    mesh = dist.init_device_mesh("cpu", (2, job.size // 2), mesh_dim_names=("dp", "tp"))
    left = distribute_tensor(torch.randn(6, 8), mesh, [Shard(0), Shard(1)])
    right = distribute_tensor(torch.randn(8, 4), mesh, [Replicate(), Shard(0)])
    return (left @ right).redistribute(mesh, [Shard(1), Shard(0)]).full_tensor().tolist()


def functional_collectives(job):
    from torch.distributed import _functional_collectives as functional

    world, tensor = dist.group.WORLD, torch.arange(float(job.size)) + job.rank
    # The first one's result, which nobody has waited for yet.
    dist.all_reduce(total := functional.all_reduce(tensor, "max", world))
    traded = functional.all_to_all_single(total * job.rank, None, None, world)
    share = functional.reduce_scatter_tensor(traded, "sum", 0, world)
    return functional.all_gather_tensor(share, 0, world).tolist()


def checkpoints(job):
    import torch.distributed.checkpoint as dcp

    model, folder = train(sharded((job.size,))), f"{job.folder}/{dist.get_backend()}"
    dcp.save(model.state_dict(), checkpoint_id=f"{folder}-now")
    dcp.async_save(model.state_dict(), checkpoint_id=f"{folder}-later").result()
    for name in ("now", "later"):
        restored = sharded((2, job.size // 2))
        dcp.load(restored.state_dict(), checkpoint_id=f"{folder}-{name}")
        assert weights(restored) == weights(model)
    return weights(restored)


PROGRAMS = [
    ddp,
    ddp_with_sparse_gradients,
    ddp_with_a_hook,
    fsdp2,
    fsdp2_with_replicas,
    tensor_parallel,
    functional_collectives,
    checkpoints,
]


def run_programs(backend, job):
    if backend == "as-gloo":
        replace_gloo()
    job.init(backend.removeprefix("as-"))
    assert dist.group.WORLD.name() == ("gloo" if backend == "gloo" else "trio")
    results = {program: program(job) for program in PROGRAMS}
    if backend == "trio":
        # A rank's failure must come out of backward(), through DDP's C++, as an exception.
        model = nn.parallel.DistributedDataParallel(make_model())
        # Otherwise the quicker ranks' failure could end a slower one's calls in the line above.
        job.meet()
        try:
            dist.barrier() if job.rank == 3 else train(model)
        except RuntimeError as error:
            results["failure"] = str(error)
    job.meet()
    dist.destroy_process_group()
    return results


def run_on_each_backend(_):
    """Imports, which take longer than the training does, are made once for all the ranks."""
    import torch._dynamo
    import torch.distributed.checkpoint
    import torch.distributed.fsdp  # noqa: F401

    warnings.simplefilter("ignore")
    return {
        backend: run_ranks(4, functools.partial(run_programs, backend), method="fork")
        for backend in ("gloo", "trio", "as-gloo")
    }


@pytest.fixture(scope="module")
def results():
    return run_ranks(1, run_on_each_backend)[0]


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_weights_are_gloos(results, program):
    for ours, gloos in zip(results["trio"], results["gloo"], strict=True):
        # Only the order of the additions differs.
        torch.testing.assert_close(ours[program], gloos[program], rtol=1e-5, atol=1e-6)
        assert ours[program] == results["trio"][0][program] == results["as-gloo"][0][program]


def test_a_rank_that_skips_a_step_is_an_error_in_the_others_backward_pass(results):
    for result in results["trio"]:
        assert "is out of step" in result["failure"] and "barrier()" in result["failure"]
