"""`python -m tests.benchmarks.engine_step [--ranks N]`: an engine's control plane, beside gloo.

On every step an inference engine broadcasts the new requests and reduces one int. This times that
step on gloo and through each of our interfaces, which take turns in the same processes: first
alone, and then beside a busy Python thread, as a tokenizer would be. Last, it starts a broadcast,
runs 2 ms of Python, and only then waits for it. Without torch there is no gloo, and no ratios.
"""

import argparse
import asyncio
import contextlib
import importlib.util
import multiprocessing.connection
import os
import pickle
import statistics
import sys
import tempfile
import threading
import time

from trio_collective import Reduce, blocking
from trio_collective import asyncio as for_asyncio

REQUESTS = [{"id": f"request-{n}", "tokens": list(range(32))} for n in range(4)]
ROUNDS = 5
OVERLAP = 2e-3
STEP, BUSY, OVERLAPPED = "A step", "A step beside a busy thread", "An overlapped broadcast"
#: By work: how many are timed in a round, and the most that each interface may take of gloo's time.
WORKS = {
    STEP: (200, {"blocking": 0.3, "torch": 0.8}),
    BUSY: (12, {"blocking": 0.25, "torch": 0.7}),
    OVERLAPPED: (50, {}),
}


class Ours:
    """The step through `blocking`."""

    def __init__(self, mesh):
        self._mesh = mesh

    def step(self):
        assert self._mesh.world.broadcast_object(REQUESTS) == REQUESTS
        return self._mesh.world.all_reduce(self._mesh.rank, Reduce.MAX)

    def start(self):
        future = self._mesh.submit(self._mesh.world.broadcast, bytes(8))
        return future.done, future.result


class OursAwaited:
    def __init__(self, mesh):
        self._mesh = mesh

    async def step(self):
        assert await self._mesh.world.broadcast_object(REQUESTS) == REQUESTS
        return await self._mesh.world.all_reduce(self._mesh.rank, Reduce.MAX)


class ThroughTorch:
    """The step as engines write it: the length of a pickle, its bytes, and then the int."""

    def __init__(self, torch, group):
        self._torch, self._group, self._rank = torch, group, group.rank()
        self._word = torch.zeros(1, dtype=torch.int64)

    def step(self):
        torch, dist, group = self._torch, self._torch.distributed, self._group
        sent = bytearray(pickle.dumps(REQUESTS) if self._rank == 0 else b"")
        length = torch.tensor([len(sent)])
        dist.broadcast(length, 0, group)
        if self._rank == 0:
            data = torch.frombuffer(sent, dtype=torch.uint8)
        else:
            data = torch.empty(length.item(), dtype=torch.uint8)
        dist.broadcast(data, 0, group)
        assert pickle.loads(data.numpy().tobytes()) == REQUESTS
        highest = torch.tensor([self._rank])
        dist.all_reduce(highest, dist.ReduceOp.MAX, group)
        return highest.item()

    def start(self):
        work = self._torch.distributed.broadcast(self._word, 0, self._group, async_op=True)
        return work.is_completed, work.wait


class StartingLine:
    """Lets the ranks start together, without a call that would favour one interface."""

    def __init__(self, counts, rank):
        self._counts, self._rank = counts, rank
        self._crowded = len(counts) > len(os.sched_getaffinity(0))

    def wait(self):
        count = self._counts[self._rank] = self._counts[self._rank] + 1
        while min(self._counts[:]) < count:
            if self._crowded:
                os.sched_yield()


def compute(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


@contextlib.contextmanager
def busy_thread():
    def tokenize():
        while not stop.is_set():
            sum(range(1000))

    stop, thread = threading.Event(), threading.Thread(target=tokenize)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


async def time_step(interface, size):
    started = time.perf_counter()
    highest = await interface.step() if isinstance(interface, OursAwaited) else interface.step()
    seconds = time.perf_counter() - started
    assert highest == size - 1
    return seconds, None


async def time_overlapped(interface, size):
    """The time in starting and waiting, and whether the call had finished before the wait."""
    started = time.perf_counter()
    is_done, wait = interface.start()
    compute(OVERLAP)
    finished = is_done()
    wait()
    return time.perf_counter() - started - OVERLAP, finished


async def measure(interfaces, line, size, works):
    samples = {work: {} for work in works}
    for work in works:
        timer = time_overlapped if work == OVERLAPPED else time_step
        takers = {n: i for n, i in interfaces.items() if work != OVERLAPPED or hasattr(i, "start")}
        with busy_thread() if work == BUSY else contextlib.nullcontext():
            for name, interface in [*takers.items()] * ROUNDS:
                taken = []
                for _ in range(WORKS[work][0]):
                    line.wait()
                    taken.append(await timer(interface, size))
                samples[work].setdefault(name, []).extend(taken[2:])
    return samples


def open_with(module, listener, rank, ports, line):
    """Open a mesh, whose ranks find each other through a shared array."""
    line.wait()
    ports[rank] = listener.port
    line.wait()
    return module.open_mesh(rank, listener, [f"127.0.0.1:{port}" for port in ports])


async def measure_all(rank, counts, ports, store, works):
    size, line, interfaces = len(counts), StartingLine(counts, rank), {}
    async with contextlib.AsyncExitStack() as stack:
        if importlib.util.find_spec("torch"):
            import torch

            importlib.import_module("trio_collective.torch")
            torch.set_num_threads(1)
            dist = torch.distributed
            dist.init_process_group("gloo", store, rank=rank, world_size=size)
            stack.callback(dist.destroy_process_group)
            interfaces["gloo"] = ThroughTorch(torch, dist.group.WORLD)
            interfaces["torch"] = ThroughTorch(torch, dist.new_group(backend="trio"))
        listener = blocking.Listener.bind("127.0.0.1")
        mesh = stack.enter_context(open_with(blocking, listener, rank, ports, line))
        listener = await for_asyncio.Listener.bind("127.0.0.1")
        opening = open_with(for_asyncio, listener, rank, ports, line)
        interfaces["blocking"] = Ours(mesh)
        interfaces["asyncio"] = OursAwaited(await stack.enter_async_context(opening))
        return mesh.world.gather_object(await measure(interfaces, line, size, works))


def run_rank(*arguments):
    if everyones := asyncio.run(measure_all(*arguments)):
        report(everyones)


def report(everyones):
    """One table of all the ranks' samples taken together."""
    print("| Work | Interface | Of gloo's time | Median, µs | p99, µs | Done before the wait |")
    print("|---|---|---|---|---|---|")
    for work, names in everyones[0].items():
        medians = {}
        for name in names:
            samples = [sample for each in everyones for sample in each[work][name]]
            times = sorted(seconds for seconds, _ in samples)
            medians[name], ratio, done = statistics.median(times), "", ""
            if name != "gloo" and "gloo" in medians:
                share, target = medians[name] / medians["gloo"], WORKS[work][1].get(name)
                ratio = f"**{share:.2f}**"
                if target is not None:
                    ratio += f" ({'target' if share <= target else 'MISSES'} {target})"
            if work == OVERLAPPED:
                done = f"{statistics.mean(finished for _, finished in samples):.0%}"
            median, p99 = medians[name] * 1e6, times[len(times) * 99 // 100] * 1e6
            print(f"| {work} | {name} | {ratio} | {median:,.0f} | {p99:,.0f} | {done} |")


def main():
    choices = {"step": STEP, "busy": BUSY, "overlapped": OVERLAPPED}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="best, no more than there are cores")
    parser.add_argument("--only", nargs="+", choices=choices, default=list(choices))
    arguments = parser.parse_args()
    works, size = [choices[name] for name in arguments.only], arguments.ranks
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        shared = context.RawArray("q", size), context.RawArray("q", size), f"file://{folder}/store"
        ranks = [
            context.Process(target=run_rank, args=(rank, *shared, works), daemon=True)
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        # If one rank fails, the others would spin at the starting line for ever.
        while running := [process.sentinel for process in ranks if process.exitcode is None]:
            multiprocessing.connection.wait(running)
            if any(process.exitcode for process in ranks):
                sys.exit("a rank has failed")


if __name__ == "__main__":
    main()
