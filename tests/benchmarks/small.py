"""One rank of the table of small calls: `small RESULT_FILE`. The calls take turns, briefly."""

import importlib.util
import itertools
import json
import sys
import time
from pathlib import Path

import trio

from trio_collective import Reduce, join_mesh

ROUNDS, CALLS = 41, 300

#: Each call, with the most that its time over that of one int should be.
SMALL_CALLS = {
    "One int": None,
    "One float": 1.1,
    "A list of one int": 1.1,
    "A list of four ints": 1.1,
    "`all_gather_i64` of four": 1.15,
    "One int with `label=step`": 1.2,
    "An array of one element, with `out`": 1.4,
    "A tensor of one element, with `out`": 1.6,
}


def prepare(world):
    import numpy as np

    steps, array, array_out = itertools.count(), np.ones(1, "f4"), np.ones(1, "f4")
    calls = [
        lambda: world.all_reduce(1, Reduce.SUM),
        lambda: world.all_reduce(0.5, Reduce.SUM),
        lambda: world.all_reduce([1], Reduce.SUM),
        lambda: world.all_reduce([1, 2, 3, 4], Reduce.SUM),
        lambda: world.all_gather_i64([1, 2, 3, 4]),
        lambda: world.all_reduce(1, Reduce.SUM, label=next(steps)),
        lambda: world.all_reduce(array, Reduce.SUM, out=array_out),
    ]
    if importlib.util.find_spec("torch"):
        import torch

        tensor, tensor_out = torch.ones(1), torch.ones(1)
        calls.append(lambda: world.all_reduce(tensor, Reduce.SUM, out=tensor_out))
    return dict(zip(SMALL_CALLS, calls, strict=False))


async def measure():
    async with join_mesh() as mesh:
        calls = prepare(mesh.world)
        seconds = {name: [] for name in calls}
        for _, (name, call) in itertools.product(range(ROUNDS), calls.items()):
            await mesh.world.barrier()
            start = time.perf_counter()
            for _ in range(CALLS):
                await call()
            seconds[name].append((time.perf_counter() - start) / CALLS)
    return mesh.rank, seconds


if __name__ == "__main__":
    rank, seconds = trio.run(measure)
    if rank == 0:
        Path(sys.argv[1]).write_text(json.dumps(seconds))
