"""Signals for one rank alone, although the ranks share a process and its handlers.

trio has no hook for this, so while ranks run, `trio.open_signal_receiver` is a wrapper. In a rank
it gives a receiver that hears both the real signals and the rank's own.
"""

import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Self

import trio

# What leaves a Python process running if nothing handles it.
_HARMLESS = frozenset({"SIGCHLD", "SIGCONT", "SIGPIPE", "SIGURG", "SIGWINCH", "SIGXFSZ"})
_SUSPENDING = frozenset({"SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU"})


class _Receiver:
    def __init__(self, signals: tuple[int, ...], real: AsyncIterator[int]) -> None:
        self.signals = signals
        #: A dict for its order. As in trio, a signal that is already pending counts once.
        self.pending: dict[int, None] = {}
        self._real = real
        self._waiting = trio.CancelScope()

    def add(self, signum: int) -> None:
        self.pending[signum] = None
        self._waiting.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        if not self.pending:
            with trio.CancelScope() as self._waiting:
                return await anext(self._real)
        await trio.lowlevel.checkpoint()
        signum = next(iter(self.pending))
        del self.pending[signum]
        return signum


class RankSignals:
    """The receivers that one start of a rank has open."""

    def __init__(self, kill: Callable[[], None]) -> None:
        self._kill = kill
        self._receivers: list[_Receiver] = []

    def deliver(self, signum: signal.Signals) -> None:
        """Give a signal to the newest receiver that asked for it, or take its default action."""
        for receiver in reversed(self._receivers):
            if signum in receiver.signals:
                receiver.add(signum.value)
                return
        if signum.name in _SUSPENDING:
            raise ValueError(f"{signum.name} would suspend the rank, which a cluster cannot do")
        if signum.name not in _HARMLESS:
            self._kill()

    @contextmanager
    def receiving(self, signals: tuple[int, ...], real: AsyncIterator[int]) -> Iterator[_Receiver]:
        receiver = _Receiver(signals, real)
        self._receivers.append(receiver)
        try:
            yield receiver
        finally:
            self._receivers.remove(receiver)
            for signum in receiver.pending:  # trio too delivers again what was never taken.
                self.deliver(signal.Signals(signum))


rank_signals: ContextVar[RankSignals | None] = ContextVar("rank_signals", default=None)


class _Interception:
    """Blocks may overlap, and only the main thread has signals, so a plain count will do."""

    users = 0
    #: trio's function, or a test's own stand-in for it.
    found = trio.open_signal_receiver
    #: As the first block found them. A later one may find those of the first one's ranks.
    handlers: ClassVar[dict[int, Any]] = {}


@contextmanager
def _open_signal_receiver(*signals: signal.Signals | int) -> Iterator[AsyncIterator[int]]:
    with _Interception.found(*signals) as real:
        if (rank := rank_signals.get()) is None:
            yield real
        else:
            with rank.receiving(signals, real) as receiver:
                yield receiver


@contextmanager
def signals_intercepted() -> Iterator[None]:
    """Let ranks have signals of their own, and afterwards undo the handlers that they left.

    Each real receiver puts back the handler that it found. Ranks do not end in the reverse order
    of their start, so the last may put back a dead rank's, which ignores the signal.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if not _Interception.users:
        _Interception.handlers = {n: signal.getsignal(n) for n in signal.valid_signals()}
        _Interception.found = trio.open_signal_receiver
        trio.open_signal_receiver = _open_signal_receiver
    _Interception.users += 1
    try:
        yield
    finally:
        _Interception.users -= 1
        if not _Interception.users:
            trio.open_signal_receiver = _Interception.found
            for number, handler in _Interception.handlers.items():
                if handler is not None and signal.getsignal(number) != handler:
                    signal.signal(number, handler)
