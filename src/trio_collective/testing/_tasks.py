"""What the tasks of this trio run are waiting for."""

import inspect
import itertools
import linecache
import math
import threading
from collections import Counter
from collections.abc import Container, Iterator
from types import CodeType, FrameType

import attrs
import trio
import trio.testing

# A report shows the user's own line, and not the line in one of these packages below it.
_LIBRARIES = frozenset({"trio", "trio_collective", "pytest_trio", "contextlib"})
# These parts run tasks of their own, whose timers never stop.
_BACKGROUND = tuple(
    f"trio_collective.{name}" for name in ("_core", "_team", "_replica", "testing._medium")
)
# If trio renamed its idle worker threads, they would only be waited for, and named in the log.
_IDLE_WORKER = "Trio thread "


def unsupported_trio(action: str) -> RuntimeError:
    return RuntimeError(
        f"trio_collective.testing cannot {action} of trio {trio.__version__}; "
        "use an older trio, or a newer trio-collective"
    )


def waits_for_descriptor(statistics: trio.lowlevel.RunStatistics) -> bool:
    """Whether a task is waiting for a real socket, pipe or subprocess."""
    # The fields differ between epoll, kqueue and Windows.
    fields = attrs.asdict(statistics.io_statistics, recurse=False)
    # trio itself always waits on one descriptor, by which other threads wake it.
    return sum(count for count in fields.values() if isinstance(count, int)) > 1


def waits_for_thread() -> bool:
    """Whether a task is waiting for a thread, and not running a `trio.from_thread` call for it."""
    if not trio.testing.active_thread_count():
        return False
    waiting = [trio.to_thread.run_sync.__code__, trio.lowlevel.wait_task_rescheduled.__code__]
    return any(stack[i : i + 2] == waiting for stack in _stacks() for i in range(len(stack)))


def other_threads() -> list[threading.Thread]:
    """The threads that might wake a task, although trio does not know of them."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return [thread for thread in others if not thread.name.startswith(_IDLE_WORKER)]


def code_of_waiting_for_idleness() -> CodeType:
    """What is on the stack of a task in `wait_all_tasks_blocked`, which no statistic counts."""
    call = trio.testing.wait_all_tasks_blocked()
    if not inspect.iscoroutine(call):
        raise unsupported_trio("recognise the wait_all_tasks_blocked")
    call.close()
    return call.cr_code


def some_task_awaits(code: CodeType) -> bool:
    return any(code in stack for stack in _stacks())


def waiting_lines(task: trio.lowlevel.Task, skip: Container[trio.lowlevel.Task] = ()) -> list[str]:
    """Give the innermost line of user code for a task and each of its descendants."""
    places: Counter[str] = Counter()
    for each in _walk_tasks(task, skip):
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
    return _module_of(frame).partition(".")[0] not in _LIBRARIES


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _stacks() -> Iterator[list[CodeType]]:
    """Yield, for every task, the code that it is awaiting, from the outermost to the innermost."""
    root = trio.lowlevel.current_root_task()
    assert root is not None
    for task in _walk_tasks(root):
        yield [frame.f_code for frame, _ in task.iter_await_frames()]


def _walk_tasks(
    task: trio.lowlevel.Task, skip: Container[trio.lowlevel.Task] = ()
) -> Iterator[trio.lowlevel.Task]:
    """Yield a task and its descendants, in no fixed order."""
    if task not in skip:
        yield task
        for nursery in task.child_nurseries:
            for child in nursery.child_tasks:
                yield from _walk_tasks(child, skip)


def awaited_by_users_code() -> set[FrameType] | None:
    """The calls that the user's code is waiting in, or None if a deadline can end one of them.

    Each call has a frame of its own, so two equal results mean that none of that code ran between.
    """
    root = trio.lowlevel.current_root_task()
    assert root is not None
    awaited = set()
    for task in _walk_tasks(root):
        frames = [frame for frame, _ in task.iter_await_frames()]
        calls = [inner for outer, inner in itertools.pairwise(frames) if _is_users(outer)]
        # A task may be the user's with none of their code on it, as in `start_soon(trio.sleep, 9)`.
        is_ours = not calls and any(_module_of(frame).startswith(_BACKGROUND) for frame in frames)
        # trio tells only the current task of its deadline, so this takes a private name.
        if not is_ours and task._cancel_status.effective_deadline() < math.inf:
            return None
        awaited.update(calls)
    return awaited
