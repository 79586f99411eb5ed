"""The supervisor of `run`: it starts the ranks, watches them, and leaves none behind."""

import errno
import functools
import io
import os
import resource
import secrets
import shlex
import signal
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping

import attrs
import trio

from .._core import FailureNotes, launch_variables
from .._text import name_ranks
from .output import Relay, open_outlets
from .processes import describe_exit, die_with, find_groups, shell_status, signal_groups

STOP_SIGNALS = frozenset({signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM})

# For what ends by itself just after a rank, such as a `tee` of its output.
_SETTLING_TIME = 0.5
# A process may outlast SIGKILL: another user's, or one that is stuck in the kernel.
_KILL_ROUNDS = 50
_KILL_INTERVAL = 0.1
# Once told to stop, how long to wait for a reader that is not taking the last output.
_LAST_OUTPUT_TIME = 2.0


@attrs.frozen
class LocalJob:
    """What `run` is asked to do."""

    command: tuple[str, ...]
    size: int
    grace: float
    label_stdout: bool = True
    #: How many times each rank is started again after it has failed.
    restarts: int = 0
    #: For every rank, on top of the launcher's own environment.
    variables: Mapping[str, str] = attrs.Factory(dict)


async def supervise(job: LocalJob, from_launcher: int, notes: FailureNotes) -> int:
    """Run the job and return its status. `from_launcher` is a pipe of signal numbers."""
    with (
        reserve_port() as rendezvous,
        reserve_port() as master,
        trio.open_signal_receiver(signal.SIGCHLD) as exits,
    ):
        variables = _variables_by_rank(
            job, notes, rendezvous.getsockname()[1], master.getsockname()[1]
        )
        if sys.platform != "linux":
            # Elsewhere a port that is held would keep out rank 0 too.
            rendezvous.close()
            master.close()
        supervisor = _Supervisor(job, notes, variables)
        supervisor.start()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(supervisor.reap, exits)
            nursery.start_soon(supervisor.obey, from_launcher)
            await supervisor.run()
            nursery.cancel_scope.cancel()
    return supervisor.status


def reserve_port() -> socket.socket:
    """Hold a loopback port for rank 0, for as long as the socket is open.

    Linux gives a bound port to nobody who asks for just any port. But while this socket does not
    listen, it lets one that names the port, and also has SO_REUSEADDR, bind and listen there.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


def _variables_by_rank(
    job: LocalJob, notes: FailureNotes, rendezvous_port: int, master_port: int
) -> list[dict[str, str]]:
    shared = {
        "PYTHONUNBUFFERED": "1",  # Python would hold back output that goes to a pipe.
        **os.environ,
        **job.variables,
        **notes.variables,
        "WORLD_SIZE": str(job.size),
        "LOCAL_WORLD_SIZE": str(job.size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(master_port),
    }
    # An outer torchrun's agent serves another store than this job's.
    shared.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    if not shared.get("PYTHONHASHSEED", "").strip():
        # Ranks that loop over equal sets must do so in one order. Zero would mean no salt at all.
        shared["PYTHONHASHSEED"] = str(1 + secrets.randbelow(2**32 - 1))
    rendezvous, secret = f"127.0.0.1:{rendezvous_port}", secrets.token_hex(32)
    return [
        launch_variables(rank, job.size, rendezvous, secret, shared)
        | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        for rank in range(job.size)
    ]


class _Supervisor:
    """Starts the ranks, waits for them, and ends whatever is left.

    A failed rank is either started again in the step that reaps it, or is in `_failed`. Once the
    job is ending, for whatever reason, none is started.
    """

    def __init__(self, job: LocalJob, notes: FailureNotes, variables: list[dict[str, str]]) -> None:
        self.status = 0
        self._job = job
        self._notes = notes
        self._stdout, self._stderr = open_outlets()
        self._variables = variables
        self._relays: set[Relay] = set()
        self._new_relays, self._unstarted_relays = trio.open_memory_channel[Relay](float("inf"))
        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # The latest of each rank.
        self._restarts: Counter[int] = Counter()
        self._running: dict[int, int] = {}  # Ranks by process id.
        self._failed: list[int] = []  # In order of exit.
        self._has_children = True
        self._start_error: OSError | None = None
        self._stop_signal: signal.Signals | None = None
        self._terminated: set[int] = set()  # Groups that have had their SIGTERM.
        self._launcher_is_gone = False
        self._changed = trio.lowlevel.ParkingLot()
        self._announcements, self._unsaid = trio.open_memory_channel[str](float("inf"))

    def start(self) -> None:
        try:
            for rank in range(self._job.size):
                self._start_rank(rank)
        except OSError as error:
            self._start_error = error

    def _start_rank(self, rank: int) -> None:
        # Not trio's Process, which must do its own reaping; `reap` has orphans to collect too.
        process = subprocess.Popen(
            self._job.command,
            env=self._variables[rank],
            stdin=None if rank == 0 else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            process_group=0,
            # Safe beside the threads that write output: it takes no lock that they could hold.
            preexec_fn=functools.partial(die_with, os.getpid()),
        )
        self._processes[rank] = process
        self._running[process.pid] = rank
        label = f"[{rank:>{len(str(self._job.size - 1))}}] "
        assert isinstance(process.stdout, io.FileIO) and isinstance(process.stderr, io.FileIO)
        for relay in (
            Relay(process.stdout, label if self._job.label_stdout else "", self._stdout),
            Relay(process.stderr, label, self._stderr),
        ):
            self._relays.add(relay)
            self._new_relays.send_nowait(relay)

    async def reap(self, exits: AsyncIterator[int]) -> None:
        while True:
            self._collect_exits()
            self._changed.unpark_all()
            await anext(exits)

    def _collect_exits(self) -> None:
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                self._record_exit(*child)
        except ChildProcessError:
            self._has_children = False

    def _record_exit(self, pid: int, wait_status: int) -> None:
        rank = self._running.pop(pid, None)
        if rank is not None:
            self._processes[rank].returncode = code = os.waitstatus_to_exitcode(wait_status)
            if code != 0 and not self._restart(rank):
                self._failed.append(rank)

    def _restart(self, rank: int) -> bool:
        """Start a failed rank again if it may be, and say whether it was."""
        ending = self._failed or self._stop_signal or self._start_error or self._launcher_is_gone
        if ending or self._restarts[rank] == self._job.restarts:
            return False
        if not self._running and any(other.returncode == 0 for other in self._processes.values()):
            return False  # The others have finished, and it would wait for them in vain.
        self._restarts[rank] += 1
        self._notes.forget(rank)
        dead = self._processes[rank]
        signal_groups([dead.pid], signal.SIGKILL)  # What it left behind may hold its ports.
        death = f"rank {rank} {describe_exit(dead.returncode)}"
        try:
            self._start_rank(rank)
        except OSError as error:
            self._announce(f"{death}, and cannot be started again: {error.strerror}")
            return False
        self._announce(f"{death}; restart {self._restarts[rank]} of {self._job.restarts}")
        return True

    async def obey(self, from_launcher: int) -> None:
        """Forward the launcher's signals to the ranks, as a terminal would: to whole groups."""
        async with trio.lowlevel.FdStream(from_launcher) as pipe:
            async for numbers in pipe:
                for number in numbers:
                    groups = self._groups() & {process.pid for process in self._processes.values()}
                    signal_groups(groups, number)
                    if number == signal.SIGTERM:
                        self._terminated |= groups
                    if number in STOP_SIGNALS and self._stop_signal is None:
                        self._stop_signal = signal.Signals(number)
                self._changed.unpark_all()
        self._launcher_is_gone = True
        self._changed.unpark_all()

    async def run(self) -> None:
        async with trio.open_nursery() as watchers:
            async with trio.open_nursery() as writers:
                writers.start_soon(self._write_announcements)
                async with trio.open_nursery() as relays:
                    relays.start_soon(self._start_relays, relays)
                    verdict = await self._wait_and_end()
                    watchers.start_soon(self._limit_last_output, writers.cancel_scope)
                    self._new_relays.close()
                    for relay in self._relays:
                        relay.finish()
                self._report_lost_output()
                # Last, so that it is not buried under the ranks' tracebacks.
                if verdict is not None:
                    self._announce(verdict)
                self._announcements.close()
            watchers.cancel_scope.cancel()

    async def _start_relays(self, nursery: trio.Nursery) -> None:
        async def run(relay: Relay) -> None:
            await relay.run()
            self._relays.remove(relay)

        async for relay in self._unstarted_relays:
            nursery.start_soon(run, relay)

    async def _wait_and_end(self) -> str | None:
        """Wait until the job is over, set its status, and return what to say about it."""
        if self._start_error is not None:
            self.status, verdict = _explain_start_error(self._job, self._start_error)
            await self._kill_everything()
            return verdict

        await self._until(lambda: not self._running or self._failed or self._stop_signal)
        stopped_by = self._stop_signal
        with trio.move_on_after(self._job.grace):
            # After a signal, a rank that is a shell may be gone while its program still cleans up.
            await self._until(
                lambda: not (self._has_children if self._stop_signal else self._running)
            )
        if not self._running:
            with trio.move_on_after(_SETTLING_TIME):
                await self._until(lambda: not self._has_children)
        failed_unaided = list(self._failed)

        if self._has_children:
            self._announce_signal("SIGTERM", skip=self._terminated)
            signal_groups(self._groups() - self._terminated, signal.SIGTERM)
            with trio.move_on_after(self._job.grace):
                await self._until(lambda: not self._has_children)
            self._announce_signal("SIGKILL", skip=set())
        await self._kill_everything()

        if not self._failed:
            if not self._running:
                return None
            self.status = 1
            return f"could not end {name_ranks(self._running.values())}"
        culprit, error = self._notes.first_failure(failed_unaided or self._failed)
        code = self._processes[culprit].returncode
        self.status = shell_status(code)
        if stopped_by is signal.SIGINT and code == 1:
            # Python exits so when a nursery has wrapped the KeyboardInterrupt in a group.
            self.status = 128 + signal.SIGINT
        if stopped_by is not None:
            return f"stopped by {stopped_by.name}; rank {culprit} {describe_exit(code)}"
        verdict = f"rank {culprit} failed first: it {describe_exit(code)}"
        if self._restarts[culprit]:
            verdict += f", after {self._restarts[culprit]} of {self._job.restarts} restarts"
        return f"{verdict}; its mesh had ended with {error}" if error else verdict

    async def _until(self, condition: Callable[[], object]) -> None:
        """Wait for `condition`. Once the launcher is gone, nobody is waited for."""
        while not (condition() or self._launcher_is_gone):
            await self._changed.park()

    def _groups(self) -> set[int]:
        found = find_groups(os.getpid())
        return {process.pid for process in self._processes.values()} if found is None else found

    async def _kill_everything(self) -> None:
        # More than once, since a process may start another as it is being found.
        for _ in range(_KILL_ROUNDS):
            signal_groups(self._groups(), signal.SIGKILL)
            with trio.move_on_after(_KILL_INTERVAL):
                while self._has_children:
                    await self._changed.park()
                return

    async def _limit_last_output(self, writing: trio.CancelScope) -> None:
        await self._until(lambda: self._stop_signal)
        writing.relative_deadline = _LAST_OUTPUT_TIME

    def _report_lost_output(self) -> None:
        for error in {self._stdout.error, self._stderr.error}:
            # A reader that leaves early, as `head` does, has all that it wanted.
            if error is not None and not isinstance(error, BrokenPipeError):
                self._announce(f"cannot write the ranks' output: {error.strerror}")
                self.status = self.status or 1

    def _announce_signal(self, name: str, *, skip: set[int]) -> None:
        if ranks := [rank for pid, rank in self._running.items() if pid not in skip]:
            self._announce(f"sending {name} to {name_ranks(ranks)}")

    def _announce(self, text: str) -> None:
        # Queued, so that a full stderr cannot hold up the ending.
        self._announcements.send_nowait(text)

    async def _write_announcements(self) -> None:
        async for text in self._unsaid:
            await self._stderr.write(self, "trio-collective: ", text + "\n")


def _explain_start_error(job: LocalJob, error: OSError) -> tuple[int, str]:
    """The status that a shell would give, and the reason."""
    program = job.command[0]
    if error.errno == errno.EMFILE:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return 1, (
            f"cannot start {job.size} ranks: each needs two pipes, and the limit on open files "
            f"(ulimit -n) is {limit}"
        )
    advice = ""
    if len(program.split()) > 1 and not os.path.exists(program):
        advice = f"; drop the quotes around the command: run -n {job.size} {' '.join(job.command)}"
    elif program.endswith(".py"):
        example = f"run -n {job.size} python {shlex.quote(program)}"
        advice = f"; to run a script, name its interpreter: {example}"
    if isinstance(error, FileNotFoundError):
        return 127, f"cannot run {program!r}: command not found{advice}"
    return 126, f"cannot run {program!r}: {error.strerror}{advice}"
