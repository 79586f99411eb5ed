"""The one trio thread on which a process's meshes run.

Invariants:
- Whatever is posted is run: here and in order, or by the caller once the thread has retired.
- The thread retires as soon as it has no task. Callers keep no count, so an exception from a
  signal handler cannot leave one wrong.
- The thread never waits for a lock of a caller's, whose signal handler may be waiting for it.
"""

import contextvars
import os
import queue
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Final

import trio

from .jobs import Reply

#: Seconds for which the event loop may stand still for a caller's next call. It covers the
#: work between the two gathers of torch's `all_gather_object`.
_LINGER: Final = 500e-6
#: Seconds between tries to retire, while a caller may be about to bring a task.
_RETRY: Final = 0.005
#: A `join` in a signal handler that has interrupted another would never return.
_JOIN_WITHIN: Final = 2.0

Post = tuple[Callable[..., object], tuple[Any, ...]]


class _ThisThread(threading.local):
    runs: "TrioThread | None" = None


_this_thread = _ThisThread()


def on_trio_thread() -> bool:
    return _this_thread.runs is not None


def refuse_trio_thread() -> None:
    if _this_thread.runs is not None:
        raise RuntimeError(
            "a codec, a log handler or a finaliser made a blocking call on the mesh's own "
            "thread, which would have to wait for itself"
        )


class _Bell:
    """A pipe that closes with its last reference, so no late caller writes to a reused number.

    Not `TrioToken.run_sync_soon`: that takes a lock, and reads its socket twice for each wake-up.
    """

    def __init__(self, clapper: int, rope: int) -> None:
        self.clapper, self.rope = clapper, rope
        os.set_blocking(clapper, False)
        os.set_blocking(rope, False)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.clapper)
        close(self.rope)


class TrioThread:
    def __init__(self) -> None:
        """Start the thread. Raises what that or `trio.run` does, as for want of descriptors."""
        #: What is appended here, rather than posted, runs before the next thing that is posted.
        self.posted: deque[Post] = deque()
        #: None once the thread has retired.
        self._bell: _Bell | None = None
        #: While the thread lingers, it sleeps on this in place of the pipe.
        self._knocks: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lingering = False
        self._tasks = 0
        started = Reply()
        # A daemon, or the interpreter would wait for it before the exit hook could end it.
        self._thread = threading.Thread(
            target=self._run, args=(started,), name="trio-collective", daemon=True
        )
        self._thread.start()
        started.wait()
        if started.error is not None:
            self._thread.join(_JOIN_WITHIN)
            started.unwrap()

    def post(self, function: Callable[..., object], *args: object) -> None:
        """Have the thread call `function`, which must not raise. If it has retired, call it now."""
        bell = self._bell
        if bell is None:
            function(*args)
            return
        self.posted.append((function, args))
        if self._bell is None:
            self._run_posted()
        elif self._lingering:
            self._knocks.put(None)
        else:
            try:  # noqa: SIM105, since every call passes here
                os.write(bell.rope, b"!")
            except BlockingIOError:
                pass  # it has been woken already

    def join_if_idle(self) -> None:
        """If its last task has ended, wait the moment that the thread takes to follow."""
        if self._tasks or on_trio_thread():
            return
        tried = Reply()
        self.post(self._try_to_retire)
        self.post(tried.settle)
        tried.wait()
        if self._bell is None:
            self._thread.join(_JOIN_WITHIN)

    def _run(self, started: Reply) -> None:
        _this_thread.runs = self
        try:
            trio.run(self._serve, started)
        except BaseException as error:
            if started.done:
                raise
            started.settle(error=error)
        finally:
            self._bell = None
            self._run_posted()

    async def _serve(self, started: Reply) -> None:
        self._bell = bell = _Bell(*os.pipe())
        async with trio.open_nursery() as self._nursery:
            started.settle()
            # Its starter may be interrupted before it has brought a task.
            self._nursery.start_soon(self._retire_if_idle)
            while True:
                await trio.lowlevel.wait_readable(bell.clapper)
                os.read(bell.clapper, 4096)
                self._run_posted()

    def _run_posted(self) -> None:
        posted = self.posted
        for _ in range(len(posted)):
            try:
                function, args = posted.popleft()
            except IndexError:
                return  # retiring has run the rest
            function(*args)

    def _spawn(self, task: Callable[[], Awaitable[None]], then: Callable[[], object]) -> None:
        self._tasks += 1
        # This may be run by another mesh's task, whose context variables are its own.
        fresh = contextvars.Context()
        fresh.run(lambda: self._nursery.start_soon(self._live, task(), then, name=task))

    async def _live(self, task: Awaitable[None], then: Callable[[], object]) -> None:
        await task
        self._tasks -= 1
        then()
        await self._retire_if_idle()

    async def _retire_if_idle(self) -> None:
        while not self._try_to_retire():  # noqa: ASYNC110, since it must not wait for the lock
            await trio.sleep(_RETRY)

    def _try_to_retire(self) -> bool:
        """Retire unless there is a task. False if a caller may be about to bring one."""
        if self._tasks or self._bell is None:
            return True
        if not _spawning.acquire(blocking=False):
            return False
        try:
            self._run_posted()
            if not self._tasks:
                self._bell = None
                self._nursery.cancel_scope.cancel()
        finally:
            _spawning.release()
        return True


_current: TrioThread | None = None
#: While it is held, no thread retires. Re-entrant, because a signal handler may open a mesh.
_spawning = threading.RLock()


def linger() -> None:
    """On the trio thread, having woken a caller: wait a moment for its next post, and run that.

    Going round the event loop instead would cost two of its turns and four system calls, at each
    of which the two threads would fight over the interpreter's lock.
    """
    thread = _this_thread.runs
    assert thread is not None
    knocks = thread._knocks
    while not knocks.empty():
        knocks.get()
    thread._lingering = True
    if not thread.posted:
        try:  # noqa: SIM105, since every call passes here
            knocks.get(True, _LINGER)
        except queue.Empty:
            pass
    thread._lingering = False
    thread._run_posted()


def spawn(
    task: Callable[[], Awaitable[None]],
    then: Callable[[], object],
    adopt: Callable[[TrioThread], object],
) -> None:
    """Run `task` and `then` on the trio thread, which is started if need be. Neither may raise.

    `adopt` is told of the thread before the task can start.
    """
    global _current
    with _spawning:
        thread = _current
        if thread is None or thread._bell is None:
            thread = _current = TrioThread()
        adopt(thread)
        thread.post(thread._spawn, task, then)


def _after_fork() -> None:
    global _spawning
    _spawning = threading.RLock()
    if _current is not None:
        _current._bell = None
        _current.posted.clear()


os.register_at_fork(after_in_child=_after_fork)
