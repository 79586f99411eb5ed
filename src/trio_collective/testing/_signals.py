"""Signal handlers, which ranks in one process must share."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def handlers_restored() -> Iterator[None]:
    """Undo what the ranks leave installed.

    Each `trio.open_signal_receiver` puts back the handler that it found. Ranks do not end in the
    reverse order of their start, so the last may put back a dead rank's, which ignores the signal.
    """
    before = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                if handler is not None and signal.getsignal(number) != handler:
                    signal.signal(number, handler)
