"""Run one of the team's simulators over many seeds. One seed alone shows its log and traceback."""

import argparse
import logging
import sys
import time
from collections import Counter

from . import model, stack, walk

SIMULATORS = {"walk": walk.run_seed, "model": model.run_seed, "stack": stack.run_seed}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.team", description=__doc__)
    parser.add_argument("simulator", choices=SIMULATORS)
    parser.add_argument("seeds", type=int, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    arguments = parser.parse_args()
    if arguments.seeds > 1:
        # The members' warnings would bury the seeds that fail.
        logging.getLogger().addHandler(logging.NullHandler())

    seen, failed, count, began = Counter(), [], 0, time.monotonic()
    for seed in range(arguments.first, arguments.first + arguments.seeds):
        if time.monotonic() - began > arguments.seconds:
            break
        count += 1
        try:
            seen += SIMULATORS[arguments.simulator](seed)
        except Exception as error:
            if arguments.seeds == 1:
                raise
            print(f"seed {seed}: {error!r}"[:400], flush=True)
            failed.append(seed)
    print(f"{count} seeds, {len(failed)} failed, in {time.process_time():.0f} s of one core")
    print(", ".join(f"{what}: {number}" for what, number in seen.most_common()))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
