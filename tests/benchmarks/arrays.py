"""`python -m tests.benchmarks.arrays`: the calls on tensors beside gloo's, at 2 and 4 ranks.

Each rank is one process, in which the two libraries take turns.
"""

import json
import statistics
import sys
import time
import tracemalloc

import trio

from trio_collective import Reduce, join_mesh

from .comparison import micros, print_table
from .contenders import our_launcher, run_module

MiB = 2**20
ROUNDS = 5
TARGETS = {
    "broadcast_array, 16 MiB": 0.7,
    "all_gather_array, 16 MiB": 0.7,
    "all_reduce, one element": 0.5,
}


def works(world, dist):
    """By name: our call, gloo's, and how many make a round."""
    import torch

    # Zeros, because they stay finite however often they are summed in place.
    one, row, table = torch.zeros(1), torch.zeros(4 * MiB), torch.zeros(world.size, 4 * MiB)
    flat, rows, share = table.view(-1), row.view(world.size, -1), torch.zeros(4 * MiB // world.size)
    return {
        "broadcast_array, 16 MiB": (
            lambda: world.broadcast_array(row, out=row),
            lambda: dist.broadcast(row, 0),
            10,
        ),
        "all_gather_array, 16 MiB": (
            lambda: world.all_gather_array(row, out=table),
            lambda: dist.all_gather_single(flat, row),
            4,
        ),
        "all_reduce, one element": (
            lambda: world.all_reduce(one, Reduce.SUM, out=one),
            lambda: dist.all_reduce(one),
            200,
        ),
        "all_reduce, 16 MiB": (
            lambda: world.all_reduce(row, Reduce.SUM, out=row),
            lambda: dist.all_reduce(row),
            4,
        ),
        "reduce_scatter, 16 MiB": (
            lambda: world.reduce_scatter(rows, Reduce.SUM, out=share),
            lambda: dist.reduce_scatter_single(share, row),
            4,
        ),
    }


async def measure(world, ours, gloos, calls):
    """The median seconds a call of each, until the last rank is done, and our peak allocation."""

    async def gloo():
        gloos()

    async def timed(call):
        await call()
        await world.barrier()
        started = time.perf_counter()
        for _ in range(calls):
            await call()
        return await world.all_reduce((time.perf_counter() - started) / calls, Reduce.MAX)

    rounds = [(await timed(ours), await timed(gloo)) for _ in range(ROUNDS)]
    tracemalloc.start()
    await timed(ours)
    peak = await world.all_reduce(tracemalloc.get_traced_memory()[1], Reduce.MAX)
    tracemalloc.stop()
    return [*map(statistics.median, zip(*rounds, strict=True)), peak]


async def rank(result_file):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    async with join_mesh() as mesh:
        store = f"file://{result_file}.store"
        dist.init_process_group("gloo", store, rank=mesh.rank, world_size=mesh.size)
        world = mesh.world
        figures = {name: await measure(world, *work) for name, work in works(world, dist).items()}
    dist.destroy_process_group()
    if mesh.rank == 0:
        await trio.Path(result_file).write_text(json.dumps(figures))


def main():
    rows = []
    for ranks in (2, 4):
        environment = {"GLOO_SOCKET_IFNAME": "lo"}
        figures = run_module(our_launcher(ranks), "arrays", environment=environment)
        for name, (ours, gloos, peak) in figures.items():
            ratio, target = f"{ours / gloos:.2f}", TARGETS.get(name)
            if target is not None:
                ratio = f"**{ratio}** ({'target' if ours / gloos <= target else 'MISSES'} {target})"
            rows.append([name, ranks, ratio, micros(ours), micros(gloos), f"{peak / MiB:.1f}"])
    header = ["Work", "Ranks", "Our time over gloo's", "Ours, µs", "gloo, µs", "Peak MiB allocated"]
    print_table(header, rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        trio.run(rank, sys.argv[1])
    else:
        main()
