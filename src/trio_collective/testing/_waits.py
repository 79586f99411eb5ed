"""Where tasks are waiting, in terms of the user's own code."""

import linecache
from collections import Counter
from collections.abc import Container, Iterator
from types import FrameType

import trio

_PLUMBING = frozenset({"trio", "trio_collective", "pytest_trio", "contextlib"})


def walk_tasks(
    task: trio.lowlevel.Task, skip: Container[trio.lowlevel.Task] = ()
) -> Iterator[trio.lowlevel.Task]:
    """Yield a task and its descendants, in no fixed order."""
    if task not in skip:
        yield task
        for nursery in task.child_nurseries:
            for child in nursery.child_tasks:
                yield from walk_tasks(child, skip)


def waiting_lines(task: trio.lowlevel.Task, skip: Container[trio.lowlevel.Task] = ()) -> list[str]:
    """Give the innermost line of user code for a task and each of its descendants."""
    places: Counter[str] = Counter()
    for each in walk_tasks(task, skip):
        if frames := [entry for entry in each.iter_await_frames() if _is_users(entry[0])]:
            frame, line = frames[-1]
            path = frame.f_code.co_filename
            source = linecache.getline(path, line).strip()
            places[f"{path}:{line} in {frame.f_code.co_name}: {source}"] += 1
    return [
        f"at {place}" if count == 1 else f"{count} tasks at {place}"
        for place, count in sorted(places.items())
    ]


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING
