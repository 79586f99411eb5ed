"""One rank of a scenario that has no contender: `load SCENARIO RESULT_FILE`."""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

import trio

from trio_collective import Reduce, join_mesh
from trio_collective._core.links import polling

from .rank import p99
from .works import MIB

GIB = 2**30


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


async def memory(mesh):
    idle = peak_memory()
    await mesh.world.broadcast(b"\1" * GIB if mesh.rank == 1 else None, root=1)
    return {"peak": (peak_memory() - idle) / GIB}


async def growth(mesh):
    payloads = {size: b"\1" * size * MIB for size in (16, 160)}
    times = {size: [] for size in payloads}
    for _ in range(3):
        for size, payload in payloads.items():
            for _ in range(4):
                await mesh.world.barrier()
                start = time.perf_counter()
                await mesh.world.broadcast(payload, root=1)
                times[size].append(time.perf_counter() - start)
    return {str(size): statistics.median(each) for size, each in times.items()}


async def idle(mesh):
    await mesh.world.barrier()
    cpu, seconds = time.process_time(), 10
    if mesh.rank == 1:
        await trio.sleep(seconds)
    await mesh.world.barrier()
    return {"share": (time.process_time() - cpu) / seconds}


async def tick(lateness):
    while True:
        due = trio.current_time() + 0.001
        await trio.sleep_until(due)
        lateness.append(trio.current_time() - due)


async def move_a_gigabyte(mesh):
    """A ticker and small calls on both ranks, while 1 GiB goes from one to the other."""
    payload = b"\1" * GIB if mesh.rank == 1 else None
    lateness, small, received = [], [], []

    async def move():
        received.append(await mesh.world.on_lane("bulk").broadcast(payload, root=1))

    await mesh.world.barrier()
    began = time.perf_counter()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(tick, lateness)
        nursery.start_soon(move)
        done = False
        while not done:
            start = time.perf_counter()
            done = await mesh.world.all_reduce(len(received), Reduce.MIN)
            small.append(time.perf_counter() - start)
        nursery.cancel_scope.cancel()
    seconds = time.perf_counter() - began
    ticker, calls = await mesh.world.all_reduce([p99(lateness), p99(small)], Reduce.MAX)
    return {"ticker": ticker, "calls": calls, "seconds": seconds}


async def bulk(mesh):
    return [await move_a_gigabyte(mesh) for _ in range(7)]


async def call_for_a_while(mesh, calls, work):
    """Rank 1 computes for `work` seconds between calls, while a ticker runs everywhere."""
    lateness = []
    await mesh.world.barrier()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(tick, lateness)
        cpu, start = time.process_time(), time.perf_counter()
        for _ in range(calls):
            until = time.perf_counter() + work * (mesh.rank == 1)
            while time.perf_counter() < until:
                pass
            await mesh.world.all_reduce(1, Reduce.SUM)
        nursery.cancel_scope.cancel()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    return {"mean": seconds / calls, "cpu": cpu / calls, "ticker": p99(lateness)}


async def with_and_without_polling(mesh, calls, work):
    runs = {polling.LOOKS: [], 0: []}
    for _ in range(5):
        for polling.LOOKS, results in runs.items():
            results.append(await call_for_a_while(mesh, calls, work))
    return [
        {key: statistics.median(result[key] for result in results) for key in results[0]}
        for results in runs.values()
    ]


async def back_to_back(mesh):
    return await with_and_without_polling(mesh, 20_000 // mesh.size**2, 0)


async def with_work(mesh):
    return await with_and_without_polling(mesh, 300, 0.001)


async def one_rank(scenario, result_file, **placement):
    async with join_mesh(**placement) as mesh:
        result = await scenario(mesh)
    if mesh.rank == 0:
        await trio.Path(result_file).write_text(json.dumps(result))


async def main(name, result_file):
    if name != "one_process":
        return await one_rank(globals()[name], result_file)
    async with trio.open_nursery() as nursery:
        for rank in range(4):
            nursery.start_soon(lambda r=rank: one_rank(back_to_back, result_file, rank=r, size=4))


if __name__ == "__main__":
    trio.run(main, sys.argv[1], Path(sys.argv[2]))
