"""Ctrl-C at any moment of leaving the block is a KeyboardInterrupt, and closes everything."""

import contextlib
import itertools
import signal
import sys

import trio

from trio_collective import wrap_streams
from trio_collective._core import opening as _open
from trio_collective._core.engine import interrupts

WRAPPERS = {module.__file__ for module in (contextlib, _open, interrupts)}


def leave_with_ctrl_c_at(step):
    """Return whether there was such a step, among the lines that the wrappers run."""
    steps, interrupted = itertools.count(), []

    def trace(frame, event, _):
        if frame.f_code.co_filename not in WRAPPERS:
            return None
        if event == "line" and next(steps) == step:
            interrupted.append(True)
            signal.raise_signal(signal.SIGINT)
        return trace

    async def main():
        earlier = sys.gettrace()
        try:
            async with wrap_streams(0, {}):
                sys.settrace(trace)
        finally:
            sys.settrace(earlier)
            assert trio.lowlevel.current_task().child_nurseries == []

    try:
        trio.run(main)
    except KeyboardInterrupt:
        return True
    assert not interrupted
    return False


def test_ctrl_c_at_every_line_of_the_wrappers(request):
    # A shell starts its background jobs with SIGINT ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    assert sum(1 for _ in itertools.takewhile(leave_with_ctrl_c_at, itertools.count())) > 10
