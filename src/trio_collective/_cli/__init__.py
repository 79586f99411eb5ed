"""The `trio-collective` command."""

import argparse
import contextlib
import importlib.metadata
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import attrs

from .._core import MAX_RANKS

N = TypeVar("N", int, float)

_GRACE = 5.0


def main(argv: Sequence[str] | None = None) -> int:
    parser = _build_parser()
    options = parser.parse_args(argv)
    # Each command imports only what it needs: not every system has fork and POSIX signals.
    if options.action == "trace":
        from .trace import trace

        return trace(options.directory, options.output, sys.stdout)
    if options.action == "recover":
        from .recover import recover

        return recover(options.directory)
    if options.action == "as-gloo":
        from .as_gloo import as_gloo

        return as_gloo(_command(parser, options, "as-gloo torchrun train.py"))
    if options.action == "check" and options.size is None:
        from .check import check

        return check(options.timeout)
    return _start_ranks(parser, options)


def _start_ranks(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    if sys.platform == "win32":
        parser.error("starting ranks needs a POSIX system")
    from .job import LocalJob
    from .run import run

    if options.action == "check":
        return run(
            LocalJob(_check_command(options.timeout), options.size, _GRACE, label_stdout=False)
        )
    command = _command(parser, options, "run -n 4 python program.py")
    job = LocalJob(command, options.size, options.grace, restarts=options.restart)
    if options.trace is None:
        return run(job)
    from .trace import run_traced

    return run_traced(lambda variables: run(attrs.evolve(job, variables=variables)), options.trace)


def _command(
    parser: argparse.ArgumentParser, options: argparse.Namespace, example: str
) -> tuple[str, ...]:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error(f"{options.action} needs a command, as in: trio-collective {example}")
    return tuple(command)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trio-collective", description="Start, test, trace and repair meshes of processes."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    actions = parser.add_subparsers(
        dest="action", required=True, metavar="{run,check,trace,as-gloo,recover}"
    )

    running = actions.add_parser(
        "run",
        help="start a command as N ranks on this machine",
        description="Start a command as N ranks on this machine, and exit with the status of the "
        "rank that failed first.",
        usage="%(prog)s -n N [--grace SECONDS] [--restart N] [--trace FILE] COMMAND...",
    )
    running.add_argument(
        "-n", dest="size", type=_size, required=True, metavar="N", help="the number of ranks"
    )
    running.add_argument(
        "--grace",
        type=_seconds,
        default=_GRACE,
        metavar="SECONDS",
        help="after a failure or a signal to stop, how long ranks have before SIGTERM, and again "
        "before SIGKILL (default: %(default)g)",
    )
    running.add_argument(
        "--restart",
        type=_count,
        default=0,
        metavar="N",
        help="start a rank that fails again, up to N times for each rank, and leave the others "
        "running (default: %(default)d)",
    )
    running.add_argument(
        "--trace",
        type=_path,
        metavar="FILE",
        help="write a trace of every call, for Perfetto, and say who kept the others waiting",
    )

    checking = actions.add_parser(
        "check",
        help="verify and time the collectives",
        description="Run every collective, verify the results, and print latency and bandwidth.",
    )
    checking.add_argument(
        "-n",
        dest="size",
        type=_size,
        metavar="N",
        help="start N ranks on this machine (default: be one rank, under any launcher)",
    )
    checking.add_argument(
        "--timeout",
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="how long to allow for joining, and again for the checks (default: %(default)g)",
    )

    tracing = actions.add_parser(
        "trace",
        help="merge the files that ranks recorded into one trace",
        description="Merge what ranks recorded with TRIO_COLLECTIVE_TRACE=DIRECTORY into one trace "
        "for Perfetto, and say who kept the others waiting.",
    )
    tracing.add_argument("directory", type=_path, metavar="DIRECTORY", help="the ranks' files")
    tracing.add_argument(
        "-o",
        "--output",
        type=_path,
        default="trace.json",
        metavar="FILE",
        help="where to write the trace (default: %(default)s)",
    )

    replacing = actions.add_parser(
        "as-gloo",
        help="run a command so that its gloo groups are served by trio-collective",
        description="Run a command so that in it, and in every Python process that it starts, a "
        'torch process group that is asked for as "gloo" is served by trio-collective.',
        usage="%(prog)s COMMAND...",
    )
    for action in (running, replacing):
        action.add_argument(
            "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program, with arguments"
        )

    recovering = actions.add_parser(
        "recover",
        help="make a copy or backup of a replica the start of a new team",
        description="Make a replica's directory, or a backup of it, the start of a new team. Stop "
        "every old member first, recover one directory, and start the other members empty.",
    )
    recovering.add_argument("directory", type=_path, metavar="DIRECTORY", help="the replica's")
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("trio-collective")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # A shell leaves the tilde in --trace=~/trace.json.


def _number(kind: type[N], is_valid: Callable[[N], bool], expected: str) -> Callable[[str], N]:
    """An argument's type, which says what it expects in place of naming a Python type."""

    def parse(text: str) -> N:
        with contextlib.suppress(ValueError):
            if is_valid(number := kind(text)):
                return number
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")

    return parse


_size = _number(int, lambda n: 1 <= n <= MAX_RANKS, f"a number of ranks from 1 to {MAX_RANKS}")
_count = _number(int, lambda n: n >= 0, "a whole number from 0 up")
_seconds = _number(float, lambda n: n > 0, "a positive number of seconds")


def _check_command(timeout: float) -> tuple[str, ...]:
    # -P keeps a stray trio.py in the working directory from shadowing the real one.
    imported_from_here = Path(__file__).resolve().parents[2] == Path.cwd()
    python = [sys.executable] if imported_from_here else [sys.executable, "-P"]
    return (*python, "-m", "trio_collective", "check", f"--timeout={timeout}")
