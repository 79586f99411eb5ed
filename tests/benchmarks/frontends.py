"""`python -m tests.benchmarks.frontends`: blocking and asyncio callers beside gloo, at 2 ranks.

Each rank is one process, in which the two libraries take turns to reduce one int.
"""

import asyncio
import json
import statistics
import sys
import time
from pathlib import Path

import trio_collective.asyncio
from trio_collective import Reduce, blocking

from .comparison import micros, print_table
from .contenders import our_launcher, run_module
from .rank import p99

ROUNDS = 7
#: By name: seconds of work before each call, calls in a round, and the target.
BLOCKING = {
    "blocking, back to back": (0, 500, 0.7),
    "blocking, after 2 ms of work": (2e-3, 150, 0.7),
}
ASYNCIO = {"asyncio, against gloo through `to_thread`": (0, 400, 0.6)}


def time_calls(call, work, calls):
    samples = []
    for _ in range(calls):
        busy_until = time.perf_counter() + work
        while (started := time.perf_counter()) < busy_until:
            pass
        call()
        samples.append(time.perf_counter() - started)
    return samples


async def time_async_calls(call, calls):
    samples = []
    for _ in range(calls):
        started = time.perf_counter()
        await call()
        samples.append(time.perf_counter() - started)
    return samples


def in_plain_code(gloo):
    with blocking.join_mesh() as mesh:
        both = (lambda: mesh.world.all_reduce(1, Reduce.MAX)), gloo
        return {
            name: [[time_calls(call, work, calls) for call in both] for _ in range(ROUNDS)]
            for name, (work, calls, _) in BLOCKING.items()
        }


async def under_asyncio(gloo):
    async with trio_collective.asyncio.join_mesh() as mesh:
        both = (lambda: mesh.world.all_reduce(1, Reduce.MAX)), (lambda: asyncio.to_thread(gloo))
        return {
            name: [[await time_async_calls(call, calls) for call in both] for _ in range(ROUNDS)]
            for name, (_, calls, _) in ASYNCIO.items()
        }


def rank(result_file):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    index, size = trio_collective.placement().rank, trio_collective.placement().size
    dist.init_process_group("gloo", f"file://{result_file}.store", rank=index, world_size=size)
    # gloo is spared the making and reading of a tensor, which an engine does on each call.
    one = torch.ones(1, dtype=torch.int64)

    def gloo():
        dist.all_reduce(one, dist.ReduceOp.MAX)

    figures = in_plain_code(gloo) | asyncio.run(under_asyncio(gloo))
    dist.destroy_process_group()
    if index == 0:
        Path(result_file).write_text(json.dumps(figures))


def main():
    figures = run_module(our_launcher(2), "frontends", environment={"GLOO_SOCKET_IFNAME": "lo"})
    rows = []
    for name, (_, _, target) in (BLOCKING | ASYNCIO).items():
        both = [
            [s for samples in each for s in samples] for each in zip(*figures[name], strict=True)
        ]
        ours, gloos = map(statistics.median, both)
        verdict = "target" if ours / gloos <= target else "MISSES"
        ratio = f"**{ours / gloos:.2f}** ({verdict} {target})"
        rows.append([name, ratio, micros(ours), micros(gloos), *(micros(p99(s)) for s in both)])
    header = ["One int", "Our median over gloo's", "Ours, µs", "gloo, µs", "Our p99", "gloo's p99"]
    print_table(header, rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        rank(sys.argv[1])
    else:
        main()
