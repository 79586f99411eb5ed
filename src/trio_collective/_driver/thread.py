"""The one trio thread on which a process's meshes run.

Invariants:
- Whatever `post` accepts is run, in order. Once it has refused, nothing more runs here.
- The thread retires as soon as it has no task and nothing is posted. Callers keep no count, so
  an exception from a signal handler cannot leave one wrong.
"""

import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Final

import trio

#: Seconds for which the event loop may stand still for a caller's next call.
_LINGER: Final = 100e-6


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


class TrioThread:
    def __init__(self) -> None:
        self._posted: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        # Not TrioToken.run_sync_soon: that cannot be used before the run starts, or say atomically
        # that it is about to end, and it reads its socket twice for each wake-up.
        self._bell, self._rope = os.pipe()
        os.set_blocking(self._bell, False)
        os.set_blocking(self._rope, False)
        # Re-entrant, because a signal handler may post while its thread is posting.
        self._lock = threading.RLock()
        #: While the thread lingers, it sleeps on this in place of the pipe.
        self._knock, self._lingering = threading.Lock(), False
        self._tasks = 0
        self.retired = False
        # A daemon, or the interpreter would wait for it before the exit hook could end it.
        self._thread = threading.Thread(target=self._run, name="trio-collective", daemon=True)
        self._thread.start()

    def post(self, function: Callable[..., object], *args: object) -> bool:
        """Have the thread call `function`, which must not raise. False if it has retired."""
        with self._lock:
            if self.retired:
                return False
            self._posted.append((function, args))
            try:
                if self._lingering:
                    self._knock.release()
                else:
                    os.write(self._rope, b"!")
            except (RuntimeError, BlockingIOError):
                pass  # it has been woken already
            return True

    def join_if_retired(self) -> None:
        if self.retired and not on_trio_thread():
            self._thread.join()

    def _run(self) -> None:
        _this_thread.runs = self
        try:
            trio.run(self._serve)
        finally:
            with self._lock:
                self.retired = True
            os.close(self._bell)
            os.close(self._rope)

    async def _serve(self) -> None:
        async with trio.open_nursery() as self._nursery:
            while True:
                await trio.lowlevel.wait_readable(self._bell)
                os.read(self._bell, 4096)
                self._run_posted()

    def _run_posted(self) -> None:
        posted = self._posted
        for _ in range(len(posted)):
            function, args = posted.popleft()
            function(*args)

    def _spawn(self, task: Callable[[], Awaitable[None]], then: Callable[[], object]) -> None:
        self._tasks += 1
        self._nursery.start_soon(self._live, task(), then, name=task)

    async def _live(self, task: Awaitable[None], then: Callable[[], object]) -> None:
        await task
        self._tasks -= 1
        # Held throughout: a caller that is refused goes on to do the work on its own thread.
        with self._lock:
            while not self._tasks and self._posted:
                self._run_posted()
            if not self._tasks:
                self.retired = True
                self._nursery.cancel_scope.cancel()
            then()

    def _disown(self) -> None:
        self._lock, self.retired = threading.RLock(), True


_current: TrioThread | None = None
_starting = threading.RLock()


def linger() -> None:
    """On the trio thread, having woken a caller: wait a moment for its next post, and run that.

    Going round the event loop instead would cost two of its turns and four system calls, at each
    of which the two threads would fight over the interpreter's lock.
    """
    thread = _this_thread.runs
    assert thread is not None
    thread._knock.acquire(False)
    thread._lingering = True
    if not thread._posted:
        thread._knock.acquire(True, _LINGER)
    thread._lingering = False
    thread._run_posted()


def spawn(
    task: Callable[[], Awaitable[None]],
    then: Callable[[], object],
    adopt: Callable[[TrioThread], object],
) -> None:
    """Run `task` on the trio thread, which is started if need be. Neither of the two may raise.

    `then` is called there afterwards, once it is settled whether the thread retires. `adopt` is
    told of the thread before the task can start.
    """
    global _current
    with _starting:
        while True:
            if _current is None or _current.retired:
                _current = TrioThread()
            adopt(_current)
            if _current.post(_current._spawn, task, then):
                return


def _after_fork() -> None:
    global _starting
    _starting = threading.RLock()
    if _current is not None:
        _current._disown()


os.register_at_fork(after_in_child=_after_fork)
