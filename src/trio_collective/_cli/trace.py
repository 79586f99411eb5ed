"""The commands `trio-collective trace` and `trio-collective run --trace`."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TextIO

from .._text import printable
from .._trace.merging import NoTrace, merge


def trace(directory: Path, output: Path, summary: TextIO) -> int:
    """Merge the ranks' files, say who was late, and return the status to exit with."""
    try:
        report = merge(directory, output)
    except NoTrace as error:
        _complain(f"there is no trace in {directory}: {error}")
    except OSError as error:
        _complain(f"cannot make the trace: {error.filename or output}: {error.strerror}")
    except KeyboardInterrupt:
        _complain(f"interrupted, so {output} is incomplete")
        return 128 + signal.SIGINT
    else:
        for problem in report.problems:
            _complain(problem)
        written = f"wrote {report.calls:,} calls to {output}, which ui.perfetto.dev opens"
        _say(summary, *report.describe_delays(), written)
        return 0
    return 1


def run_traced(run: Callable[[Mapping[str, str]], int], output: Path) -> int:
    """Call `run` with the variables that make ranks record, and then merge what they did."""
    try:
        # Check now that the output can be written, and not after a long job. Opening it to append
        # leaves an earlier trace as it is.
        existed = output.exists()
        output.open("a").close()
        if not existed:
            output.unlink()
        # The ranks' files go beside the output if they can, since /tmp may be kept in memory.
        on_disk = output.is_file() or not existed
        beside = output.parent if on_disk and os.access(output.parent, os.W_OK) else None
        directory = Path(tempfile.mkdtemp(prefix=f"{output.name}.", dir=beside)).absolute()
    except OSError as error:
        _complain(f"cannot write the trace to {output}: {error.strerror}")
        return 1
    status = run({"TRIO_COLLECTIVE_TRACE": str(directory)})
    if not any(directory.iterdir()):
        _complain("there is no trace, since no rank entered a mesh")
    elif failure := trace(directory, output, sys.stderr):
        _complain(f"the ranks' files are kept; to try again: trio-collective trace {directory}")
        return status or failure
    shutil.rmtree(directory, ignore_errors=True)
    return status


def _complain(text: str) -> None:
    _say(sys.stderr, f"trio-collective: {printable(text)}")


def _say(stream: TextIO, *lines: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # A reader such as `head` has all that it wanted.
        print(*lines, sep="\n", file=stream, flush=True)
