"""The torch backend beside gloo, through torch's own functions, between two ranks.

python -m tests.benchmarks.torch_backend
"""

import functools
import statistics
import time
from collections import defaultdict

import torch
import torch.distributed as dist

from ..torch.ranks import run_ranks
from .comparison import micros, print_table
from .works import MIB, request

ROUNDS = 7
BACKENDS = ("trio", "gloo")


def works(rank):
    """By name: the call, the number in one round, and the most that our median may be of gloo's."""
    one, large, value = torch.tensor([1]), torch.zeros(4 * MIB), request(rank)

    def reduce_one(async_op=False):
        return dist.all_reduce(one, dist.ReduceOp.MAX, async_op=async_op)

    def ping_pong(tensor):
        for call in (dist.recv, dist.send) if rank else (dist.send, dist.recv):
            call(tensor, 1 - rank)

    return {
        "`all_reduce`, one int": (reduce_one, 400, 1.1),
        "The same, with `async_op`": (lambda: reduce_one(async_op=True).wait(), 200, None),
        "`all_gather_object`, 0.7 kB": (lambda: dist.all_gather_object([0, 0], value), 150, 0.7),
        "`all_reduce`, 16 MiB of float32": (lambda: dist.all_reduce(large), 15, 1.0),
        "`send` and `recv`, one int there and back": (lambda: ping_pong(one), 300, 1.5),
        "The same, 16 MiB": (lambda: ping_pong(large), 4, None),
        "Making 20 groups": (lambda: [dist.new_group() for _ in range(20)], 1, 1.5),
    }


def measure(backend, job):
    job.init(backend)
    samples = defaultdict(list)
    for name, (call, count, _) in works(job.rank).items():
        for _ in range(count // 10 + 1):
            call()
        for _ in range(count):
            started = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - started)
    job.meet()
    dist.destroy_process_group()
    return samples


def main():
    samples, rows = defaultdict(list), []
    for number in range(ROUNDS):
        # Each has processes of its own, so that neither meets the other's threads.
        for backend in BACKENDS[:: 1 if number % 2 else -1]:
            timed = run_ranks(2, functools.partial(measure, backend), method="fork")[0]
            for name, seconds in timed.items():
                samples[name, backend] += seconds
    for name, (*_, target) in works(0).items():
        medians = [statistics.median(samples[name, backend]) for backend in BACKENDS]
        tails = [
            statistics.quantiles(samples[name, b], n=100, method="inclusive")[-1] for b in BACKENDS
        ]
        ratio = medians[0] / medians[1]
        verdict = (
            "" if target is None else f" ({'target' if ratio <= target else 'MISSES'} {target})"
        )
        times = [f"{micros(m)} / {micros(t)}" for m, t in zip(medians, tails, strict=True)]
        rows.append([name, *times, f"{ratio:.2f}{verdict}", f"{tails[0] / tails[1]:.2f}"])
    print("Microseconds a call on rank 0, as median / 99th percentile, and ours over gloo's:\n")
    print_table(["Work", *BACKENDS, "Medians", "99th percentiles"], rows)


if __name__ == "__main__":
    main()
