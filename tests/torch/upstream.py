"""Runs the tests of torch.distributed that come with PyTorch, where they apply to gloo on a CPU.

    trio-collective as-gloo python -m tests.torch.upstream

Each test checks that its world group really is ours. This needs torch, numpy and expecttest.
"""

import argparse
import collections
import functools
import importlib
import os
import re
import socket
import sys
import time
import unittest
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from .ranks import DIED, RankFailed, run_ranks

RANKS = 3
#: Fewer would mean that torch has changed how it selects tests.
LEAST_PASSED = 110
#: It expects DDP to log the name "gloo", where DDP logs `group.name()`.
KNOWN_FAILURE = "test_ddp_logging_data_cpu"


def load_suite():
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1")
    # Ranks that meet through a file listen at the machine's name, and tests stay on loopback.
    socket.gethostname = lambda: "localhost"
    # DDP imports this on first use, which would cost each forked rank seconds.
    importlib.import_module("torch._dynamo")
    support = importlib.import_module("torch.testing._internal.common_distributed")
    # The tests that it guards ask for eight ranks, and use three.
    with mock.patch.object(support, "skip_if_small_worldsize", lambda test: test):
        suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    return suite, {skip.exit_code for skip in support.TEST_SKIPS.values()}


def run_test(suite, skip_codes, backend, name, job):
    from torch.testing._internal import common_utils

    class Case(suite.DistributedTest._DistTestBase, common_utils.TestCase):
        rank, world_size = job.rank, str(RANKS)
        file_name = f"{job.folder}/rendezvous"
        init_method = f"file://{file_name}"

        # torch's own looks at files ten times a second, which would be most of the run.
        def _barrier(self, *_, **__):
            job.meet()

    with open(os.environ.get("RANKS_OUTPUT", os.devnull), "a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ["TEMP_DIR"] = job.folder
    for folder in ("barrier", "test_dir", "init_dir"):
        Path(job.folder, folder).mkdir(exist_ok=True)
    common_utils.set_rng_seed(0)
    timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, 60))
    dist.init_process_group("gloo", Case.init_method, timeout, world_size=RANKS, rank=job.rank)
    assert dist.group.WORLD.name() == backend
    job.meet()
    try:
        getattr(Case(name), name)()
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as exit:
        if exit.code in skip_codes:
            return "skipped"
        raise
    job.meet()
    if dist.is_initialized():
        dist.destroy_process_group()
    return "passed"


def judge(test):
    """The test's outcome, and for a failure the details."""
    try:
        results = run_ranks(RANKS, test, method="fork", seconds=90)
    except RankFailed as failure:
        return "failed", str(failure)
    if DIED in results:
        return "failed", f"the ranks' results were {results}"
    return "skipped" if "skipped" in results else "passed", ""


def main():
    parser = argparse.ArgumentParser("python -m tests.torch.upstream", description=__doc__)
    parser.add_argument("-k", metavar="PATTERN", help="run only the tests whose names match")
    parser.add_argument(
        "--backend", choices=["trio", "gloo"], default="trio", help="whose groups to expect"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    suite, skip_codes = load_suite()

    counts, tests = collections.Counter(), vars(suite.DistributedTest._DistTestBase)
    for name in sorted(tests):
        if not name.startswith("test_") or not re.search(arguments.k or "", name):
            continue
        if getattr(tests[name], "__unittest_skip__", False):
            counts["skipped"] += 1
            continue
        started = time.monotonic()
        test = functools.partial(run_test, suite, skip_codes, arguments.backend, name)
        outcome, details = judge(test)
        if name == KNOWN_FAILURE and "'trio' != 'gloo'" in details:
            outcome, details = "failed as expected", ""
        counts[outcome] += 1
        print(f"{name}: {outcome} in {time.monotonic() - started:.1f} s", details, flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))
    if counts["failed"] or counts["passed"] < (1 if arguments.k else LEAST_PASSED):
        sys.exit(1)


if __name__ == "__main__":
    main()
