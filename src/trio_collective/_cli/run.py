"""`trio-collective run`: the process that the user started.

It forks a supervisor, which starts the ranks, and then only passes signals to it through a pipe.
The supervisor has a session of its own, which buys two things. A terminal's Ctrl-C reaches the
ranks by way of the pipe alone, so they get it once. And if either process is killed outright, the
other is still there to end the job.
"""

import contextlib
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import trio

from .._core import FailureNotes
from .job import STOP_SIGNALS, LocalJob, supervise
from .processes import adopt_orphans, describe_exit, find_groups, shell_status, signal_groups

_FORWARDED = {*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP}


def run(job: LocalJob) -> int:
    """Run the job to its end, and return the status to exit with."""
    _fill_standard_descriptors()
    # What is ignored already, as under nohup, stays ignored, for the ranks too.
    handled = {number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN}
    handled.add(signal.SIGCHLD)
    with _held(handled):
        return _run_supervisor(job, handled)


@contextlib.contextmanager
def _held(signals: set[signal.Signals]) -> Iterator[None]:
    """Leave these signals to `sigwait`. One that is still pending at the end has missed the job."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    handlers = {number: signal.signal(number, _do_nothing) for number in signals}
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _run_supervisor(job: LocalJob, handled: set[signal.Signals]) -> int:
    descriptor, name = tempfile.mkstemp(prefix="trio-collective-")
    os.close(descriptor)
    notes = Path(name)
    try:
        from_launcher, to_supervisor = os.pipe()
        supervisor = os.fork()
        if supervisor == 0:
            os.close(to_supervisor)
            _be_supervisor(job, from_launcher, notes, handled)
        os.close(from_launcher)
        code = _forward_signals(supervisor, to_supervisor, handled)
        os.close(to_supervisor)
    finally:
        notes.unlink(missing_ok=True)
    if code < 0:
        signal_groups(find_groups(supervisor) or (), signal.SIGKILL)
        print(f"trio-collective: the ranks' supervisor {describe_exit(code)}", file=sys.stderr)
    return shell_status(code)


def _fill_standard_descriptors() -> None:
    """Keep a pipe from being given the number of a closed stdin, stdout or stderr."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _do_nothing(number: int, frame: object) -> None:
    """Unlike SIG_IGN, a handler is not handed down to the ranks."""


def _be_supervisor(
    job: LocalJob, from_launcher: int, notes: Path, blocked: set[signal.Signals]
) -> NoReturn:
    status = 1
    try:
        os.setsid()
        adopt_orphans()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)
        status = trio.run(supervise, job, from_launcher, FailureNotes(notes))
        notes.unlink(missing_ok=True)
    except BaseException:
        signal_groups(find_groups(os.getpid()) or (), signal.SIGKILL)
        traceback.print_exc()
    finally:
        # The stack above, and the exit handlers, belong to the process that forked this one.
        os._exit(status)


def _forward_signals(supervisor: int, pipe: int, handled: set[signal.Signals]) -> int:
    """Pass signals on until the supervisor exits; return its exit code."""

    def forward(number: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(pipe, bytes([number]))

    while True:
        number = signal.sigwait(handled)
        if number == signal.SIGCHLD:
            pid, status = os.waitpid(supervisor, os.WNOHANG)
            if pid:
                return os.waitstatus_to_exitcode(status)
            continue
        forward(number)
        if number == signal.SIGTSTP:
            _suspend()
            forward(signal.SIGCONT)


def _suspend() -> None:
    """Stop as Ctrl-Z would have stopped us; return when the shell resumes the job."""
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
    signal.signal(signal.SIGTSTP, _do_nothing)
