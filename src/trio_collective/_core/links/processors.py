"""How much processor time a process can have, and how many ranks compete for it.

Two things limit a process: the cores that it may run on, and, in a container with a CPU limit,
its cgroup's quota. Each rank puts both in its hello, since it cannot look at a process in another
container, and so that all ranks judge from the same figures.
"""

import contextlib
import functools
import operator
import os
import secrets
import sys
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Final

from ..wire.process import ProcessInfo

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
#: The quota that stands for one whole core.
_CORE: Final = 1000
_RANDOM: Final = secrets.randbits(64)


def describe_this_process() -> ProcessInfo:
    # A forked child inherits the random number, but has a process id of its own.
    token = f"{_RANDOM ^ os.getpid():016x}"
    if sys.platform == "linux":
        mask = sum(1 << core for core in os.sched_getaffinity(0))
        return ProcessInfo(token, f"{mask:x}", _lowest_quota())
    else:
        return ProcessInfo(token, f"{(1 << (os.cpu_count() or 1)) - 1:x}")


def count_rivals(own: ProcessInfo, neighbours: Collection[ProcessInfo]) -> int:
    """How many of these other processes of this host run on each core that `own` may use.

    Each is taken to spread evenly over its own cores, so ranks that are pinned apart have none.
    """
    ours, load = own.core_mask or 1, 0.0
    for neighbour in neighbours:
        theirs = neighbour.core_mask or ours
        load += (ours & theirs).bit_count() / theirs.bit_count()
    return int(load / ours.bit_count())


def quota_is_short(own: ProcessInfo, ranks: int) -> bool:
    """Whether this many ranks, all running, would use up the quota before they filled the cores.

    The ranks of one host are taken to be in one cgroup, as those of one container are.
    """
    return 0 < own.quota < _CORE * min(ranks, own.core_mask.bit_count())


def must_take_turns(processes: Collection[ProcessInfo]) -> bool:
    """Whether these ranks of one host are more than their cores, or their quota, can run."""
    cores = functools.reduce(operator.or_, (process.core_mask for process in processes))
    return len(processes) > cores.bit_count() or any(
        quota_is_short(process, len(processes)) for process in processes
    )


@functools.cache
def _lowest_quota() -> int:
    """Read once, since that takes a good part of the time in which a small mesh forms."""
    return min(_quotas(), default=0)


def _quotas() -> Iterator[int]:
    """The quotas of this process's cgroup and of those above it, all of which apply."""
    try:
        lines = _OWN_CGROUPS.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:  # Version 2
            root, names = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, names = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see the host's path for its cgroup, yet have that cgroup at the root.
        cgroup = PurePosixPath(path.lstrip("/"))
        for folder in cgroup, *cgroup.parents:
            # Where there is no limit, the file is missing, or says "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                words = " ".join((root / folder / name).read_text() for name in names).split()
                allowed, period = map(int, words)
                if allowed > 0:
                    yield max(1, _CORE * allowed // period)
