"""Starting real commands, and making sure that they end."""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

CLI = (sys.executable, "-m", "trio_collective")

_LAUNCHERS = ("TRIO_COLLECTIVE_", "_TRIO_", "TORCHELASTIC_", "MASTER_", "OMPI_", "PMI", "SLURM_")
_UNWANTED = (*_LAUNCHERS, "RANK", "WORLD_SIZE", "PYTHONUNBUFFERED")

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def python(source):
    """A command that runs ``source``, with the usual imports and ``rank`` defined."""
    prelude = "import os, signal, sys\nrank = int(os.environ.get('TRIO_COLLECTIVE_RANK', -1))\n"
    return (sys.executable, "-c", prelude + textwrap.dedent(source))


def ranks(size, source, *options):
    return (*CLI, "run", "-n", str(size), *options, *python(source))


def find_launcher(name):
    path = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    if path is None:
        pytest.skip(f"{name} is not installed")
    return path


def _heed_signals():
    # Whoever started the tests may have had these ignored, as nohup and `&` do.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def started(command, variables=None, **options):
    """Start a command outside any launcher that the tests run under; end it on the way out."""
    if os.name != "posix":
        pytest.skip("these processes are started and ended by POSIX signals")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(_UNWANTED)}
    defaults = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "encoding": "utf-8",
        "preexec_fn": _heed_signals,
    }
    env = inherited | (variables or {})
    with subprocess.Popen(command, env=env, **(defaults | options)) as process:
        try:
            yield process
        finally:
            # SIGTERM first, so that torchrun and mpiexec take their ranks with them.
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()


def finish(process, deadline=100):
    stdout, stderr = process.communicate(timeout=deadline)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def complete(command, variables=None, **options):
    with started(command, variables, **options) as process:
        return finish(process)


def read_until(descriptor, ending):
    """Read no further than ``ending``, so that `finish` finds the rest."""
    data = b""
    while not data.endswith(ending):
        byte = os.read(descriptor, 1)
        assert byte, f"the output ended after {data!r}"
        data += byte
    return data.decode()


def read_lines(process, count):
    return [read_until(process.stdout.fileno(), b"\n").strip() for _ in range(count)]


@contextlib.contextmanager
def all_ending(pids):
    """Check that these processes, alive on entry, end after the block. Linux only."""
    # By number, since conda-forge's Python has no functions for them.
    syscall, pidfd_send_signal, pidfd_open = ctypes.CDLL(None).syscall, 424, 434
    handles = {pid: syscall(pidfd_open, pid, 0) for pid in pids}
    try:
        yield
        for pid, handle in handles.items():
            assert select.select([handle], [], [], 30)[0], f"process {pid} was left behind"
    finally:
        for handle in handles.values():
            syscall(pidfd_send_signal, handle, signal.SIGKILL, None, 0)
            os.close(handle)


def assert_passed(result, size):
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(f"check passed on {size} rank") == 1
