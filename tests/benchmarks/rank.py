"""One rank of one Python contender: `rank CONTENDER JOBS RESULT_FILE`."""

import functools
import itertools
import json
import os
import sys
import time
from pathlib import Path

from .works import PACED, request


def p99(samples):
    return sorted(samples)[len(samples) * 99 // 100]


def summary(stamps, cpu):
    each = [after - before for before, after in itertools.pairwise(stamps)]
    return {"mean": sum(each) / len(each), "p99": p99(each), "cpu": cpu / len(each)}


def time_calls(call, barrier, calls):
    for count in (calls // 10 + 1, calls):  # the first pass warms up, as the reference's does
        barrier()
        cpu, stamps = time.process_time(), [time.perf_counter()]
        for _ in range(count):
            call()
            stamps.append(time.perf_counter())
    return summary(stamps, time.process_time() - cpu)


async def time_async_calls(call, barrier, calls):
    for count in (calls // 10 + 1, calls):
        await barrier()
        cpu, stamps = time.process_time(), [time.perf_counter()]
        for _ in range(count):
            await call()
            stamps.append(time.perf_counter())
    return summary(stamps, time.process_time() - cpu)


async def time_paced_calls(call, work, each_round, rounds):
    each = []
    for _ in range(rounds):
        until = time.perf_counter() + work
        while time.perf_counter() < until:
            pass
        for _ in range(each_round):
            await call()
        each.append(time.perf_counter() - until)
    return {"mean": sum(each) / len(each), "p99": p99(each), "cpu": None}


def ours(jobs, _):
    import trio

    from trio_collective import Reduce, join_mesh

    async def round_trip(box, rank):
        if rank == 0:
            await box.send(1, to=1)
        await box.receive(source=1 - rank)
        if rank == 1:
            await box.send(1, to=0)

    def prepare(mesh, name, size):
        world = mesh.world
        if name == "mail":
            return functools.partial(round_trip, mesh.mailbox("box"), mesh.rank)
        if name == "all_reduce" or name in PACED:
            return lambda: world.all_reduce([1], Reduce.SUM)
        if name == "all_gather_object":
            value = request(world.index)
            return lambda: world.all_gather_object(value)
        if name == "all_gather":
            payload = b"\1" * size
            return lambda: world.all_gather(payload)
        import numpy

        values = numpy.ones(size // 4, numpy.float32)
        out = numpy.empty_like(values)
        return lambda: world.all_reduce(values, Reduce.SUM, out=out)

    async def measure(mesh, name, size, calls):
        call = prepare(mesh, name, size)
        if name not in PACED:
            return await time_async_calls(call, mesh.world.barrier, calls)
        first, others, each_round = PACED[name]
        return await time_paced_calls(call, others if mesh.rank else first, each_round, calls)

    async def main():
        async with join_mesh() as mesh:
            return mesh.rank, [await measure(mesh, *job) for job in jobs]

    return trio.run(main)


def gloo(jobs, result_file):
    import torch
    import torch.distributed as dist

    rank, ranks = (int(os.environ[f"TRIO_COLLECTIVE_{name}"]) for name in ("RANK", "SIZE"))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{result_file}.store", rank=rank, world_size=ranks)

    def prepare(name, size):
        if name == "all_gather_object":
            value, values = request(rank), [None] * ranks
            return lambda: dist.all_gather_object(values, value)
        if name == "all_gather":
            payload = torch.ones(size, dtype=torch.uint8)
            parts = [torch.empty_like(payload) for _ in range(ranks)]
            return lambda: dist.all_gather(parts, payload)
        # It reduces in place, and zeros stay finite.
        dtype = torch.int64 if name == "all_reduce" else torch.float32
        tensor = torch.zeros(size // dtype.itemsize, dtype=dtype)
        return lambda: dist.all_reduce(tensor)

    results = [time_calls(prepare(name, size), dist.barrier, calls) for name, size, calls in jobs]
    dist.barrier()
    dist.destroy_process_group()
    return rank, results


def mpi4py(jobs, _):
    import numpy
    from mpi4py import MPI

    world = MPI.COMM_WORLD

    def prepare(name, size):
        if name == "all_gather_object":
            value = request(world.rank)
            return lambda: world.allgather(value)
        if name == "all_gather":
            payload, parts = numpy.ones(size, "u1"), numpy.empty(size * world.size, "u1")
            return lambda: world.Allgather(payload, parts)
        dtype = numpy.dtype("i8" if name == "all_reduce" else "f4")
        values = numpy.ones(size // dtype.itemsize, dtype)
        out = numpy.empty_like(values)
        return lambda: world.Allreduce(values, out)

    results = [time_calls(prepare(name, size), world.Barrier, calls) for name, size, calls in jobs]
    return world.rank, results


if __name__ == "__main__":
    contender, jobs, result_file = sys.argv[1:]
    run = {"ours": ours, "gloo": gloo, "mpi4py": mpi4py}[contender]
    rank, results = run(json.loads(jobs), result_file)
    if rank == 0:
        Path(result_file).write_text(json.dumps(results))
