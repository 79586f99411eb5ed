"""Measures this library beside the Rust reference, gloo and mpi4py, on one host.

By default it measures the rows beside the crate and the table of small calls, in about a minute.
"""

import argparse
import re
from pathlib import Path

from . import comparison
from .contenders import CONTENDERS, Baseline
from .scenarios import SCENARIOS
from .works import BESIDE_ALL, BESIDE_THE_CRATE, BY_RANKS, BY_SIZE


def main():
    parts = ["crate", "rivals", "curves", *SCENARIOS]
    names = [contender.name for contender in CONTENDERS]
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=["crate", "small"])
    parser.add_argument("--against", nargs="*", choices=names[1:])
    parser.add_argument("--ranks", nargs="+", type=int, help="compare only at these sizes")
    parser.add_argument("--works", default="", help="compare only works whose names match this")
    parser.add_argument("--baseline", type=Path, help="another version's src/, to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plots", type=Path, default=Path("plots"), metavar="FOLDER")
    arguments = parser.parse_args()

    if arguments.against is None:
        arguments.against = names if {"rivals", "curves"} & {*arguments.only} else ["reference"]
    works = [*BESIDE_THE_CRATE] if "crate" in arguments.only else []
    works += BESIDE_ALL if "rivals" in arguments.only else []
    works += BY_RANKS + BY_SIZE if "curves" in arguments.only else []
    works = [work for work in works if not arguments.ranks or work.ranks in arguments.ranks]
    works = [work for work in works if re.search(arguments.works, str(work))]
    if works:
        present = [Baseline(arguments.baseline)] if arguments.baseline else []
        for contender in CONTENDERS:
            if contender.name in ("ours", *arguments.against):
                if reason := contender.missing():
                    print(f"skipping {contender.name}: {reason}")
                else:
                    present.append(contender)
        results = comparison.measure(present, works, arguments.rounds)
        names = [contender.name for contender in present]
        comparison.report(results, names, works)
        if "curves" in arguments.only and not (arguments.ranks or arguments.works):
            comparison.draw(results, names, arguments.plots)
    for name, scenario in SCENARIOS.items():
        if name in arguments.only:
            scenario()


main()
