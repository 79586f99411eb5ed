"""Long runs with real processes, on Linux. Each exits with 1 if it misses its mark.

python -m tests.core.links.processes.soak kills     8 ranks under load, one killed, 200 times
python -m tests.core.links.processes.soak leaks     memory and descriptors over calls and meshes
python -m tests.core.links.processes.soak idle      an idle rank's share of a core
"""

import argparse
import math
import random
import signal
import statistics
import sys
import time

from .support import connect, connected, start_rank, started

MIB = 2**20


def kills(options):
    luck, delays, misses = random.Random(options.seed), [], []
    with started(options.ranks) as ranks:
        for turn in range(options.times):
            connect(ranks)
            for rank in ranks:
                rank.tell("load")
            for rank in ranks:
                rank.expect("loaded")
            time.sleep(luck.uniform(0, 0.3))
            victim = luck.randrange(len(ranks))
            killed_at = time.monotonic()
            ranks[victim].signal(signal.SIGKILL)
            for number, rank in enumerate(ranks):
                if number == victim:
                    continue
                report = rank.expect("failed")
                delays.append((report["noticed"] - killed_at, report["at"] - killed_at))
                blamed = [(cause["type"], cause["rank"]) for cause in report["causes"]]
                if blamed != [("PeerClosed", victim)]:
                    misses.append(f"kill {turn}, of rank {victim}: rank {number} blamed {blamed}")
            ranks[victim].close()
            ranks[victim] = start_rank()
    print(f"{len(delays) - len(misses)} of {len(delays)} survivors named only the killed rank")
    for what, column in zip(("detected", "left the block"), zip(*delays, strict=True), strict=True):
        times = sorted(1000 * delay for delay in column)
        percentile = times[math.ceil(0.99 * len(times)) - 1]
        print(
            f"{what} after: median {statistics.median(times):.1f} ms, "
            f"99th percentile {percentile:.1f} ms, maximum {times[-1]:.1f} ms"
        )
    return misses


def measure(ranks):
    return all_do(ranks, ["measure"], "measured")


def all_do(ranks, order, event):
    for rank in ranks:
        rank.tell(*order)
    return [rank.expect(event) for rank in ranks]


def growth(ranks, what, count, work, allowed):
    """Compare the ranks before and after `work(count)`, once a tenth more has warmed them up."""
    work(max(1, count // 10))
    before = measure(ranks)
    work(count)
    misses = []
    for number, (old, new) in enumerate(zip(before, measure(ranks), strict=True)):
        line = (
            f"rank {number}, {count} {what}: RSS {old['rss'] / MIB:.2f} to {new['rss'] / MIB:.2f} "
            f"MiB, descriptors {old['descriptors']} to {new['descriptors']}"
        )
        print(line)
        if new["rss"] - old["rss"] > allowed * MIB or new["descriptors"] != old["descriptors"]:
            misses.append(line)
    return misses


def leaks(options):
    def calls(count):
        # In batches, so that no rank is silent for long enough to count as hung.
        for done in range(0, count, 10_000):
            all_do(ranks, ["reduce", min(10_000, count - done)], "reduced")

    def meshes(count):
        for _ in range(count):
            connect(ranks)
            calls(3)
            all_do(ranks, ["leave"], "ended")

    with started(options.ranks) as ranks:
        misses = growth(ranks, "meshes", options.meshes, meshes, options.allowed)
        connect(ranks)
        return misses + growth(ranks, "calls", options.calls, calls, options.allowed)


def idle(options):
    with connected(options.ranks) as ranks:
        before = measure(ranks)
        # Rank 0 waits in its own code, and the others for its broadcast.
        all_do(ranks[1:], ["broadcast", 1], "waiting")
        time.sleep(options.seconds)
        all_do(ranks[:1], ["broadcast", 1], "waiting")
        for rank in ranks:
            rank.expect("broadcast")
        after = measure(ranks)
    misses = []
    for number, (old, new) in enumerate(zip(before, after, strict=True)):
        percent = 100 * (new["cpu"] - old["cpu"]) / (new["at"] - old["at"])
        line = f"rank {number} used {percent:.3f}% of a core"
        print(line)
        if percent >= options.allowed:
            misses.append(line)
    return misses


def count(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def add(run, ranks):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        command.add_argument("--ranks", type=int, default=ranks, choices=range(2, 65), metavar="N")
        return command.add_argument

    option = add(kills, 8)
    option("--times", type=count, default=200)
    option("--seed", type=int, default=0)
    option = add(leaks, 2)
    option("--calls", type=count, default=1_000_000)
    option("--meshes", type=count, default=1000)
    option("--allowed", type=float, default=2, help="MiB by which RSS may grow")
    option = add(idle, 4)
    option("--seconds", type=float, default=30)
    option("--allowed", type=float, default=1, help="percent of a core")

    options = parser.parse_args()
    misses = options.run(options)
    for miss in misses:
        print("MISS:", miss)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
