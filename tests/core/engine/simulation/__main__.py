"""python -m tests.core.engine.simulation FIRST COUNT: run a range of seeds, and sum them up."""

import argparse
import logging
import sys
import time
import traceback

from .plan import draw_plan
from .seeds import Tally, describe, run_seed, seed_to_replay


def replay(seed):
    result = run_seed(seed)
    print(describe(result.plan, result.history))
    print(f"seed {seed} passed")
    return 0


def run_range(seeds):
    tally, failures, started = Tally(), 0, time.perf_counter()
    for seed in seeds:
        try:
            tally.add(run_seed(seed))
        except Exception as error:
            failures += 1
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            summary = traceback.format_exception_only(error)[0].splitlines()[0]
            print(f"seed {seed} ({draw_plan(seed).fault.kind.value}): {summary[:200]}", flush=True)
    each = (time.perf_counter() - started) / len(seeds)
    print(f"{tally}\n{failures} of {len(seeds)} seeds failed; {each * 1000:.0f} ms a seed")
    return 1 if failures else 0


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.core.engine.simulation",
        description="Simulate the library. With TRIO_COLLECTIVE_SEED set, show that seed in full.",
    )
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1000, help="how many to run")
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error("count must be at least 1")
    if (seed := seed_to_replay()) is not None:
        return replay(seed)
    # The planted faults are logged, which would bury the lines about seeds that fail.
    logging.disable()
    return run_range(range(arguments.first, arguments.first + arguments.count))


if __name__ == "__main__":
    sys.exit(main())
