"""A signal handler at each point where Python may run one: as a function begins, or a builtin ends.

A profile function is called at just those points, and what it raises comes out there too.
"""

import contextlib
import gc
import itertools
import re
import sys
import traceback

from .transports import in_threads


class Alarm(RuntimeError):
    """Of a class that locks raise too, so that no `except` may take it for theirs."""


def ring():
    raise Alarm


class Signal:
    """Calls `handler` at this thread's point number `point` within `run`, if there are so many."""

    def __init__(self, point, handler=ring):
        self._left, self._handler = point, handler
        #: Where, if it did.
        self.came = ""

    def _count(self, frame, event, builtin):
        if event == "c_return" and builtin.__name__ == "__enter__":
            return  # From 3.14 a `with` reports this, though only Python itself can guard it.
        if event in ("call", "c_return") and not _is_exempt(frame):
            self._left -= 1
            if self._left < 0:
                sys.setprofile(None)
                self.came = "".join(traceback.format_stack(frame, 3))
                self._handler()

    def run(self, function):
        try:
            sys.setprofile(self._count)
            return function()
        finally:
            sys.setprofile(None)


def _is_exempt(frame):
    """Python's own `Thread` does not survive this, and a finaliser would only print the error."""
    names = [caller.f_code.co_qualname for caller, _ in traceback.walk_stack(frame)]
    inner = names[: names.index("Signal.run")]
    return not inner or any(re.search(r"^Thread\.|^WeakSet\.|__del__", name) for name in inner)


def at_every_point(attempt):
    """Call `attempt(point)`, which returns its signal, until that is too late to come."""

    def sweep():
        return next(point for point in itertools.count() if not attempt(point).came)

    # The collector runs other objects' finalisers, in which an exception is lost.
    gc.disable()
    try:
        [points] = in_threads(sweep)
    finally:
        gc.enable()
        gc.collect()
    if isinstance(points, BaseException):
        raise points
    assert points > 0


def interrupt(signal, function):
    """The result in a list, which is empty if the signal came. Its exception must come out."""
    with contextlib.suppress(Alarm):
        result = signal.run(function)
        assert not signal.came, f"swallowed at\n{signal.came}"
        return [result]
    return []
