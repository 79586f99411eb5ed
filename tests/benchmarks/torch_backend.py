"""The torch backend beside gloo, through torch's own functions, between two ranks.

python -m tests.benchmarks.torch_backend
"""

import statistics
import time
from collections import defaultdict

import torch
import torch.distributed as dist

from ..torch_backend.ranks import run_ranks
from .comparison import micros, print_table
from .works import MIB, request

ROUNDS = 7
BACKENDS = ("trio", "gloo")


def works(rank):
    """By name: the call, the number in one round, and the most that our median may be of gloo's."""
    one, large, value = torch.tensor([1]), torch.zeros(4 * MIB), request(rank)

    def ping_pong(tensor, group):
        for call in (dist.recv, dist.send) if rank else (dist.send, dist.recv):
            call(tensor, 1 - rank, group)

    return {
        "`all_reduce`, one int": (lambda g: dist.all_reduce(one, dist.ReduceOp.MAX, g), 300, 1.1),
        "The same, with `async_op`": (
            lambda g: dist.all_reduce(one, dist.ReduceOp.MAX, g, async_op=True).wait(),
            200,
            None,
        ),
        "`all_gather_object`, 0.7 kB": (
            lambda g: dist.all_gather_object([None, None], value, g),
            150,
            0.7,
        ),
        "`all_reduce`, 16 MiB of float32": (lambda g: dist.all_reduce(large, group=g), 15, 1.0),
        "`send` and `recv`, one int there and back": (lambda g: ping_pong(one, g), 100, None),
        "The same, 16 MiB": (lambda g: ping_pong(large, g), 4, None),
    }


def measure(job):
    job.init()
    groups = {backend: dist.new_group(backend=backend) for backend in BACKENDS}
    samples = defaultdict(list)
    for number in range(ROUNDS + 1):
        for name, (call, count, _) in works(job.rank).items():
            for backend in BACKENDS[:: 1 if number % 2 else -1]:
                dist.barrier(groups[backend])
                for _ in range(count):
                    started = time.perf_counter()
                    call(groups[backend])
                    # The first round warms up.
                    if number:
                        samples[name, backend].append(time.perf_counter() - started)
    job.meet()
    dist.destroy_process_group()
    return dict(samples)


def main():
    samples, rows = run_ranks(2, measure, method="fork")[0], []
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
