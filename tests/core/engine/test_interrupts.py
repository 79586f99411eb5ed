"""Ctrl-C at any moment of leaving the block is a KeyboardInterrupt, and closes everything."""

import contextlib
import itertools
import signal
import sys

import pytest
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


async def raised_by(body, *children):
    try:
        async with interrupts.open_block_nursery() as nursery:
            for child in children:
                nursery.start_soon(child)
            await body()
    except Exception as error:
        return error


def raising(error):
    async def fail():
        raise error

    return fail


@pytest.mark.parametrize("error", [KeyError(), ExceptionGroup("mine", [KeyError()])], ids=repr)
async def test_a_block_nursery_lets_the_bodys_error_out_as_itself(error):
    assert await raised_by(raising(error), trio.sleep_forever) is error


async def test_a_block_nursery_groups_errors_only_if_there_are_several():
    ours, theirs = KeyError(), ValueError()
    assert await raised_by(trio.sleep_forever, raising(theirs)) is theirs
    assert (await raised_by(raising(ours), raising(theirs))).exceptions == (ours, theirs)


async def test_a_block_nursery_is_cancelled_like_any_other(autojump_clock):
    with trio.move_on_after(1) as scope:
        await raised_by(trio.sleep_forever, trio.sleep_forever)
    assert scope.cancelled_caught
