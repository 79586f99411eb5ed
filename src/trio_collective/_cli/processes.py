"""What the operating system offers for keeping hold of a tree of processes."""

import contextlib
import ctypes
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

# Looked up now, since a child must not enter the dynamic loader between fork and exec.
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def adopt_orphans() -> None:
    """On Linux, become the parent of any descendant whose own parent exits."""
    _set_process_option(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    """On Linux, have this new child killed when ``parent`` ends."""
    _set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _set_process_option(option: int, value: int) -> None:
    if _prctl is not None:
        _prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def find_groups(leader: int) -> set[int] | None:
    """The process groups in ``leader``'s session or descended from it, except its own.

    `None` where there is no /proc to tell.
    """
    if sys.platform != "linux" or not Path("/proc/self/stat").exists():
        return None
    children = defaultdict(list)
    group_of = {}
    unvisited = [leader]
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, ValueError):  # It has just exited.
            # The command's name comes first, in parentheses, and may contain anything.
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            parent, group_of[pid], session = map(int, fields[1:4])
            children[parent].append(pid)
            if session == leader:
                unvisited.append(pid)
    groups = set()
    while unvisited:
        pid = unvisited.pop()
        groups.add(group_of.get(pid, leader))
        unvisited += children.pop(pid, [])
    return groups - {leader}


def signal_groups(groups: Iterable[int], number: int) -> None:
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def shell_status(code: int) -> int:
    """An exit code as a shell reports it: death by signal N is 128 + N."""
    return code if code >= 0 else 128 - code


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
