"""Figures that have no contender: small calls, memory, polling, and the fake network."""

import gc
import operator
import statistics
import time
from unittest import mock

import trio
import trio.testing

from trio_collective import Reduce
from trio_collective._core.api import seat
from trio_collective.testing import FakeNetwork, run_ranks

from .comparison import judge, micros, print_table
from .contenders import our_launcher, run_module
from .small import SMALL_CALLS


def _load(name, ranks=2):
    return run_module(our_launcher(ranks), "load", name)


def small():
    seconds = run_module(our_launcher(2), "small")
    table = []
    for name, target in SMALL_CALLS.items():
        if name in seconds:
            # Each round's own ratio, since the machine's speed drifts between rounds.
            ratio = statistics.median(map(operator.truediv, seconds[name], seconds["One int"]))
            table.append([name, micros(statistics.median(seconds[name])), judge(ratio, target)])
    print_table(["Between two ranks", "Microseconds", "Over one int"], table)


def large():
    memory, growth, bulk = _load("memory"), _load("growth"), _load("bulk")
    times = f"{growth['16'] * 1e3:.1f} ms to {growth['160'] * 1e3:.1f} ms"

    def spread(key):
        each = [move[key] * 1e3 for move in bulk]
        return f"{statistics.median(each):,.1f} ms (worst of {len(each)}: {max(each):,.1f})"

    print_table(
        ["Large payloads, two ranks", "Measured", "Target"],
        [
            ["Peak memory above idle, receiving 1 GiB", f"{memory['peak']:.2f} GiB", "under 1.2"],
            [
                "`broadcast`, from 16 MiB to 160 MiB",
                f"{growth['160'] / growth['16']:.1f} times ({times})",
                "about 10",
            ],
            ["A 1 ms ticker's delay while 1 GiB moves, p99", spread("ticker"), "under 10"],
            ["A small call on another lane then, p99", spread("calls"), "under 10"],
            ["The move itself", spread("seconds"), ""],
        ],
    )


def idle():
    print(f"A rank that waits in a call uses {_load('idle', 4)['share']:.3%} of a core.\n")


def polling():
    cases = {
        "2 ranks, back to back": _load("back_to_back"),
        "2 ranks, the other working 1 ms between calls": _load("with_work"),
        "8 ranks on these cores": _load("back_to_back", 8),
        "4 ranks in one process": _load("one_process", 1),
    }
    print("Microseconds on rank 0, as with polling / without:\n")
    print_table(
        ["One-int `all_reduce`", "Time a call", "CPU time a call", "A 1 ms ticker's delay, p99"],
        [
            [name, *(f"{micros(on[key])} / {micros(off[key])}" for key in on)]
            for name, (on, off) in cases.items()
        ],
    )


async def _count(mesh):
    """This rank's messages, and the link delays that pass, in one call that all begin at once."""
    await trio.sleep_until(100)
    await mesh.world.all_reduce(1, Reduce.SUM)
    peers = mesh.statistics().peers.values()
    return sum(peer.messages_sent for peer in peers), trio.current_time() - 100


def _virtually(fn, *args):
    # With 32,640 connections, the collector would take two thirds of the time.
    gc.disable()
    try:
        return trio.run(fn, *args, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        gc.enable()
        gc.collect()


def messages():
    delay = 0.001

    async def count(size):
        results = await run_ranks(size, _count, network=FakeNetwork(latency=delay))
        sent, seconds = zip(*results, strict=True)
        return f"{sum(sent):,} / {max(sent)} / {round(max(seconds) / delay)}"

    table = []
    for size in (2, 8, 16, 17, 32, 64, 256):
        chosen = _virtually(count, size)
        with mock.patch.object(seat, "longest_tree_row", return_value=-1):
            table.append([size, chosen, _virtually(count, size)])
    print("One small `all_reduce`, as messages / the most that one rank sends / link delays:\n")
    print_table(["Ranks", "As built", "All-to-all"], table)


def fake_network():
    async def hundred_calls(mesh):
        for _ in range(100):
            await mesh.world.all_reduce(mesh.rank, Reduce.SUM)

    async def barrier(mesh):
        await mesh.world.barrier()

    def seconds(size, fn):
        start = time.perf_counter()
        trio.run(run_ranks, size, fn)
        return f"{time.perf_counter() - start:.2f} s"

    print_table(
        ["On the fake network", "Measured", "Target"],
        [
            ["8 ranks connect and make 100 calls", seconds(8, hundred_calls), "under 1"],
            ["64 ranks connect and pass a barrier", seconds(64, barrier), "under 10"],
        ],
    )


SCENARIOS = {
    "small": small,
    "large": large,
    "idle": idle,
    "polling": polling,
    "messages": messages,
    "fake": fake_network,
}
