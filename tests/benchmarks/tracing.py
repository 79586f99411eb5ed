"""What tracing costs: `python -m tests.benchmarks.tracing`.

Two ranks hold a traced and an untraced mesh at once, and take turns on them.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import trio

from trio_collective import Reduce, join_mesh

ROUNDS, CALLS = 30, 512
steps = itertools.count()


async def two_calls(group):
    await group.barrier()
    await group.all_reduce(1, Reduce.SUM)


WORKS = {
    "barrier": lambda group: group.barrier(),
    "all_reduce, one int": lambda group: group.all_reduce(1, Reduce.SUM),
    "two calls in turn": two_calls,
    "all_reduce, a new label each time": lambda group: group.all_reduce(
        1, Reduce.SUM, label=next(steps)
    ),
}


async def microseconds(work, group):
    await group.barrier()
    start = time.perf_counter()
    for _ in range(CALLS):
        await work(group)
    return (time.perf_counter() - start) / CALLS * 1e6


async def measure(directory):
    async with join_mesh(name="off") as off:
        os.environ["TRIO_COLLECTIVE_TRACE"] = directory
        async with join_mesh(name="on") as on:
            for name, work in WORKS.items():
                pairs = [
                    (await microseconds(work, off.world), await microseconds(work, on.world))
                    for _ in range(ROUNDS)
                ]
                plain = statistics.median(plain for plain, _ in pairs)
                ratio = statistics.median(traced / plain for plain, traced in pairs)
                if off.rank == 0:
                    print(f"{name:<32} {plain:6.1f} us; traced, {ratio:.3f} times that")


if __name__ == "__main__":
    if sys.argv[1:]:
        trio.run(measure, sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as directory:
            launcher = [sys.executable, "-m", "trio_collective", "run", "-n", "2"]
            subprocess.run([*launcher, sys.executable, "-m", __spec__.name, directory], check=True)
