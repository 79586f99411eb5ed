"""The one trio thread on which a process's meshes run.

Other threads reach it by posting functions, which it calls in order between two turns of its event
loop. Each system call on the way gives up the GIL, so the thread makes as few as it can. It is its
own event loop's clock and instrument: that is how trio tells it when the loop is about to sleep,
and when a turn begins. A caller therefore has to write to the wake-up socket only if the loop
really is asleep.

The thread retires as soon as it has no task, and from then on callers run their own posts. They
keep no count of their meshes, which an exception from a signal handler could leave wrong. The
thread never waits for a lock that a caller holds, because the caller's signal handler may be
waiting for the thread.
"""

import contextvars
import logging
import math
import queue
import socket
import struct
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, Final

import trio

from . import gil
from .cores import Follower, current_core
from .jobs import Reply

logger: Final = logging.getLogger("trio_collective")

#: Seconds for which the event loop may stand still for a caller's next call. It covers the
#: work between the two gathers of torch's `all_gather_object`.
_LINGER: Final = 500e-6 if gil.EXISTS else 0
#: Seconds for which a caller sleeps on the socket, before it changes to a lock.
_ON_SOCKET: Final = 0.05
#: Seconds between tries to retire, while a caller may be about to bring a task.
_RETRY: Final = 0.005
#: A `join` in a signal handler that has interrupted another `join` would never return.
_JOIN_WITHIN: Final = 2.0

Post = tuple[Callable[..., object], tuple[Any, ...]]


class _ThisThread(threading.local):
    runs_trio = False


_this_thread = _ThisThread()


def on_trio_thread() -> bool:
    return _this_thread.runs_trio


def refuse_trio_thread() -> None:
    if _this_thread.runs_trio:
        raise RuntimeError(
            "a codec, a log handler or a finaliser made a blocking call on the mesh's own "
            "thread, which would have to wait for itself"
        )


class _Socket(socket.socket):
    """It closes with its last reference, so that no late caller uses a reused descriptor."""

    def __del__(self) -> None:
        self.close()


class _SocketPair:
    """Wakes the trio thread in one direction, and a caller in the other.

    `TrioToken.run_sync_soon` would not do, since trio waits for a lock that its callers take.
    """

    def __init__(self) -> None:
        pair = [_Socket(s.family, fileno=s.detach()) for s in socket.socketpair()]
        self.ours, self.callers = ours, callers = pair
        #: Two callers that slept on the socket would take each other's bytes.
        self._in_use = threading.Lock()
        ours.setblocking(False)
        callers.setblocking(True)
        if sys.platform == "win32":
            callers.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        else:
            # With Python's own timeout, each wait would be two system calls.
            option = socket.SOL_SOCKET, socket.SO_RCVTIMEO
            timeval = "qq" if len(callers.getsockopt(*option, 16)) == 16 else "ii"
            callers.setsockopt(*option, struct.pack(timeval, 0, int(_ON_SOCKET * 1e6)))

    def wait_a_moment(self, reply: Reply) -> None:
        """Sleep until `reply` is done, or for `_ON_SOCKET` seconds.

        A lock is released with the GIL held. If the two threads share a core, the caller then
        wakes only to wait for the GIL, and a call changes threads six times in place of two.
        """
        # On Windows, a socket cannot be used again after a timeout.
        if sys.platform == "win32" or not self._in_use.acquire(False):
            return
        listeners = reply.listeners
        try:
            listeners.append(self._wake_caller)
            while not reply.done:
                self.callers.recv(4096)
        except BlockingIOError:
            listeners.remove(self._wake_caller)
        finally:
            self._in_use.release()

    def _wake_caller(self) -> None:
        try:  # noqa: SIM105, since every call passes here
            self.ours.send(b"!")
        except BlockingIOError:
            pass  # Earlier bytes will wake it.


class TrioThread(trio.abc.Clock, trio.abc.Instrument):
    def __init__(self) -> None:
        """Start the thread. Raises what that or `trio.run` does, as for want of descriptors."""
        #: What a caller appends here runs once it has called `wake`, if not before.
        self.posted: deque[Post] = deque()
        #: None once the thread has retired.
        self._sockets: _SocketPair | None = None
        self._asleep = self._lingering = False
        #: When a sleep will end if nothing arrives.
        self._sleep_ends = 0.0
        #: While the thread lingers, it sleeps on this queue in place of the socket.
        self._nudges: queue.SimpleQueue[None] = queue.SimpleQueue()
        #: Replies to settle when the loop next sleeps, or at the turn with that number.
        self._awaiting_turn: dict[Reply, int] = {}
        self._turn = self._tasks = 0
        self._follower = Follower()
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

    # For any thread

    def post(self, function: Callable[..., object], *args: object) -> None:
        """Have the thread call `function`, which must not raise. If it has retired, call it now."""
        self.posted.append((function, args))
        self.wake()

    def wake(self) -> None:
        sockets = self._sockets
        if sockets is None:
            self._run_posted()
        elif self._lingering:
            self._nudges.put(None)
        elif self._asleep:
            sockets.callers.send(b"!")

    def wait(self, reply: Reply, deadline: float) -> bool:
        """Wake the thread, and wait for `reply` until `deadline`."""
        self._follower.callers_core = current_core()
        self.wake()
        sockets = self._sockets
        # The socket cannot keep a deadline, because each signal starts its timeout afresh.
        if sockets and deadline == math.inf:
            sockets.wait_a_moment(reply)
        return reply.done or reply.wait(deadline)

    def join_if_idle(self) -> None:
        """If its last task has ended, wait the moment that the thread takes to follow."""
        if self._tasks or on_trio_thread():
            return
        tried = Reply()
        self.post(tried.capture, self._try_to_retire)
        tried.wait()
        if self._sockets is None:
            self._thread.join(_JOIN_WITHIN)

    # For the trio thread

    def settle_after_turns(self, reply: Reply, turns: int) -> None:
        """Settle `reply` after so many turns of the event loop, or when it has nothing to do."""
        self._awaiting_turn[reply] = self._turn + turns

    def linger(self) -> None:
        """Having answered a caller, wait a moment for its next post, and run that.

        Going to sleep in the event loop would cost several turns and system calls, and at each of
        them the two threads would fight over the GIL.
        """
        nudges = self._nudges
        while not nudges.empty():
            nudges.get()
        self._lingering = True
        if not self.posted:
            try:  # noqa: SIM105, since every call passes here
                nudges.get(True, _LINGER)
            except queue.Empty:
                pass
        self._lingering = False
        if self.posted and gil.awaited and gil.EXISTS:
            self._follower.follow()
        gil.note_turn(was_woken=False)
        self._run_posted()

    def _run_posted(self) -> None:
        posted = self.posted
        for _ in range(len(posted)):
            try:
                function, args = posted.popleft()
            except IndexError:
                return  # Retiring has run the rest.
            try:
                function(*args)
            except Exception:
                # trio would answer by removing this instrument, and every caller would hang.
                logger.exception("internal error on the meshes' thread")

    # What trio calls

    def start_clock(self) -> None:
        pass

    current_time = staticmethod(perf_counter)

    def deadline_to_sleep_time(self, deadline: float) -> float:
        """No task can run, so the event loop is about to sleep."""
        # First, so that a caller either sees this flag or has its post seen below.
        self._asleep = True
        self._sleep_ends = 0.0 if self.posted else gil.before_sleep(deadline)
        while self._awaiting_turn:
            self._awaiting_turn.popitem()[0].settle()
        return self._sleep_ends - perf_counter()

    def after_io_wait(self, timeout: float) -> None:
        """A turn of the event loop begins."""
        was_woken = self._asleep and (bool(self.posted) or perf_counter() < self._sleep_ends)
        gil.note_turn(was_woken=was_woken)
        self._asleep = False
        self._turn += 1
        if self._awaiting_turn:
            for reply, turn in list(self._awaiting_turn.items()):
                if reply.done or turn <= self._turn:
                    del self._awaiting_turn[reply]
                    reply.settle()
        if self.posted:
            self._run_posted()

    # The thread's life

    def _run(self, started: Reply) -> None:
        _this_thread.runs_trio = True
        gil.begin_thread()
        try:
            trio.run(self._serve, started, clock=self, instruments=[self])
        except BaseException as error:
            if started.done:
                raise
            started.settle(error=error)
        finally:
            self._sockets = None
            self._run_posted()
            gil.restore()

    async def _serve(self, started: Reply) -> None:
        self._sockets = sockets = _SocketPair()
        async with trio.open_nursery() as self._nursery:
            started.settle()
            # Its starter may be interrupted before it has brought a task.
            self._nursery.start_soon(self._retire_if_idle)
            while True:
                await trio.lowlevel.wait_readable(sockets.ours)
                sockets.ours.recv(4096)

    def _spawn(self, task: Callable[[], Awaitable[None]], then: Callable[[], object]) -> None:
        self._tasks += 1
        # This may be run by another mesh's task, whose context variables are its own.
        fresh = contextvars.Context()
        fresh.run(lambda: self._nursery.start_soon(self._run_task, task(), then, name=task))

    async def _run_task(self, task: Awaitable[None], then: Callable[[], object]) -> None:
        await task
        self._tasks -= 1
        then()
        await self._retire_if_idle()

    async def _retire_if_idle(self) -> None:
        while not self._try_to_retire():  # noqa: ASYNC110, since it must not wait for the lock
            await trio.sleep(_RETRY)

    def _try_to_retire(self) -> bool:
        """Retire unless there is a task. Returns False if a caller may be about to bring one."""
        if self._tasks or self._sockets is None:
            return True
        if not _spawning.acquire(blocking=False):
            return False
        try:
            self._run_posted()
            if not self._tasks:
                self._sockets = None
                self._nursery.cancel_scope.cancel()
        finally:
            _spawning.release()
        return True


_current: TrioThread | None = None
#: While it is held, no thread retires. Re-entrant, because a signal handler may open a mesh.
_spawning = threading.RLock()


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
        if thread is None or thread._sockets is None:
            thread = _current = TrioThread()
        adopt(thread)
        thread.post(thread._spawn, task, then)


def forget_thread() -> None:
    """In a forked child, which has no copy of the thread, treat it as retired."""
    global _spawning
    _spawning = threading.RLock()
    gil.awaited.clear()
    gil.restore()
    if _current is not None:
        _current._sockets = None
        _current.posted.clear()
