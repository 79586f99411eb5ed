"""Runs the contenders in alternating rounds, and prints and draws the result."""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
from collections import defaultdict

from .works import BUSY, BY_RANKS, BY_SIZE, TARGETS


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def micros(seconds):
    return "" if seconds is None else f"{seconds * 1e6:,.0f}"


def judge(ratio, target):
    if target is None:
        return f"{ratio:.2f}"
    return f"**{ratio:.2f}** ({'target' if ratio <= target else 'MISSES'} {target})"


@contextlib.contextmanager
def busy_cores():
    """A process that computes on every core, for two minutes at most."""
    source = "import time\nend = time.time() + 120\nwhile time.time() < end: pass"
    with contextlib.ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", source]))
            stack.callback(hog.kill)
            os.sched_setaffinity(hog.pid, {core})
        yield


def measure(contenders, works, rounds):
    """Each figure's median over the rounds, by contender and work."""
    samples = defaultdict(list)
    works = sorted(set(works), key=lambda work: (work.ranks, work.setting, work.size, work.call))
    for (ranks, setting), group in itertools.groupby(works, lambda w: (w.ranks, w.setting)):
        group = list(group)
        for number in range(rounds):
            print(f"{ranks} ranks {setting}, round {number + 1} of {rounds}", file=sys.stderr)
            # Each goes first in turn.
            turn = number % len(contenders)
            for contender in contenders[turn:] + contenders[:turn]:
                if own := [work for work in group if contender.supports(work)]:
                    with busy_cores() if setting == BUSY else contextlib.nullcontext():
                        results = contender.measure(own)
                    for work, result in zip(own, results, strict=True):
                        samples[contender.name, work].append(result)
    return {
        key: {
            figure: None if value is None else statistics.median(r[figure] for r in results)
            for figure, value in results[0].items()
        }
        for key, results in samples.items()
    }


def report(results, names, works):
    works = list(dict.fromkeys(works))

    def cell(name, work):
        if (name, work) not in results:
            return ""
        figures = results[name, work]
        return " / ".join(micros(figures[key]) or "-" for key in ("mean", "p99", "cpu"))

    def ratio(name, work):
        if (name, work) not in results:
            return ""
        value = results["ours", work]["mean"] / results[name, work]["mean"]
        return judge(value, TARGETS.get(work, {}).get(name))

    peers = [name for name in names if name != "ours"]
    print("Our time over theirs:\n")
    rows = [[work, work.ranks, *(ratio(name, work) for name in peers)] for work in works]
    print_table(["Work", "Ranks", *peers], rows)
    print("Microseconds a call on rank 0, as time / 99th percentile / CPU time:\n")
    rows = [[work, work.ranks, *(cell(name, work) for name in names)] for work in works]
    print_table(["Work", "Ranks", *names], rows)


def draw(results, names, folder):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("skipping the plots: matplotlib is not installed")
        return
    plots = [
        ("by-size", BY_SIZE, "size", "payload in bytes", "all_gather between two ranks"),
        ("by-ranks", BY_RANKS, "ranks", "ranks", "all_reduce of a list of one int"),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for file, works, field, label, title in plots:
        figure = Figure(figsize=(6, 3.6), layout="constrained")
        axes = figure.subplots()
        for name in names:
            points = [
                (getattr(work, field), results[name, work]["mean"] * 1e6)
                for work in works
                if (name, work) in results
            ]
            legend = "trio-collective" if name == "ours" else name
            axes.plot(*zip(*points, strict=True), marker="o", label=legend)
        axes.set(xlabel=label, ylabel="µs a call", title=title, yscale="log")
        axes.set_xscale("log", base=2)
        axes.grid(alpha=0.3)
        axes.legend()
        path = folder / f"latency-{file}.png"
        figure.savefig(path, dpi=110)
        print("drew", path)
