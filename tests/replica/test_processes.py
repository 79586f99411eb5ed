"""Real processes and real disks, under load. Every test ends by checking the whole history."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from trio_collective import ResultLost

from ..cli.support import finish, linux_only, started
from ..core.connect.support import reserved
from . import history, member

pytestmark = [linux_only, pytest.mark.long]


class Processes:
    def __init__(self, stack, folder):
        self._stack, self.folder, self.running = stack, folder, {}
        self.voters = [stack.enter_context(reserved()) for _ in range(3)]
        for n in range(3):
            self.journal(n).touch()

    def directory(self, n):
        return self.folder / f"member{n}"

    def journal(self, n):
        return self.folder / f"journal{n}"

    def start(self, *numbers, under=(), padding=0):
        for n in numbers:
            command = [*under, sys.executable, "-W", "error", "-m", member.__name__]
            command += [self.directory(n), self.journal(n), str(padding), self.voters[n]]
            self.running[n] = self._stack.enter_context(started([*command, *self.voters]))
            self._stack.callback(self.running[n].kill)

    def kill(self, *numbers):
        for n in numbers:
            self.running[n].kill()
        for n in numbers:
            self.running.pop(n).wait()

    def events(self, n):
        return [json.loads(line) for line in self.journal(n).read_text().split("\n")[:-1]]

    def serve(self, *numbers):
        """Wait until each of these members has acknowledged commands that began after now."""
        goals = {n: len(self.events(n)) + 60 for n in numbers}
        deadline = time.monotonic() + 60
        while any(len(self.events(n)) < goal for n, goal in goals.items()):
            for n in numbers:
                assert self.running[n].poll() is None, finish(self.running[n]).stderr
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def check(self):
        for _ in range(2):  # The first time stops the clients.
            for process in self.running.values():
                process.send_signal(signal.SIGUSR1)
            final, *others = [json.loads(one.stdout.readline()) for one in self.running.values()]
        assert all(state == final[: len(state)] or final == state[: len(final)] for state in others)
        made, calls = history.History(), {}
        for _, name, *result in sorted(event for n in range(3) for event in self.events(n)):
            if not result:
                calls[name] = made.begin(None if name.startswith("read") else name)
            elif name.startswith("read"):
                seen = final[: result[0][0]]
                assert member.digest(seen) == tuple(result[0])
                made.end(calls[name], seen)
            else:
                errors = {"Refused": history.Refused(), "ResultLost": ResultLost()}
                made.end(calls[name], errors.get(result[0], result[0]))
        made.check(final)


@pytest.fixture
def members(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Processes(stack, tmp_path)


def test_one_two_and_all_three_are_killed(members):
    members.start(0, 1, 2)
    members.serve(0, 1, 2)
    for victims in ([0], [1], [2], [0, 1], [1, 2], [0, 1, 2], [0, 1, 2]):
        members.kill(*victims)
        if len(victims) == 1:
            members.serve(*members.running)
        members.start(*victims)
        members.serve(0, 1, 2)
    members.check()


def test_a_frozen_member_is_dropped_and_rejoins(members):
    members.start(0, 1, 2)
    members.serve(0, 1, 2)
    members.running[0].send_signal(signal.SIGSTOP)
    members.serve(1, 2)
    members.running[0].send_signal(signal.SIGCONT)
    members.serve(0, 1, 2)
    members.check()


def test_a_full_disk_ends_that_member_alone(members):
    # The small disk is mounted for that process only, and goes with it.
    members.directory(2).mkdir()
    mount = 'mount -t tmpfs -o size=1500k small "$0" && exec "$@"'
    on_small_disk = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        mount,
        members.directory(2),
    ]
    if subprocess.run([*on_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    members.start(0, 1, padding=10_000)
    members.start(2, under=on_small_disk)
    result = finish(members.running.pop(2))
    assert f"cannot write {members.directory(2) / 'log.db'}: the disk is full" in result.stderr
    members.serve(0, 1)
    members.check()


def test_a_damaged_file_ends_that_member_alone_until_it_is_emptied(members):
    members.start(0, 1, 2)
    members.serve(0, 1, 2)
    members.kill(1)
    # SQLite's own answer to this is to forget every commit in the file, and to say nothing.
    with (members.directory(1) / "log.db-wal").open("r+b") as file:
        byte = os.pread(file.fileno(), 1, 1000)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), 1000)
    members.start(1)
    assert f"{members.directory(1) / 'log.db'} is damaged" in finish(members.running[1]).stderr
    members.serve(0, 2)
    shutil.rmtree(members.directory(1))
    members.start(1)
    members.serve(0, 1, 2)
    members.check()


def flush_times(trace):
    """When each command's first write to the log was flushed, from the files of `strace -ff`."""
    calls = re.compile(r"^([\d.]+) (pwrite64|f(?:data)?sync)\(\d+<[^>]*-wal>(.*) <([\d.]+)>$", re.M)
    files = trace.parent.glob(f"{trace.name}.*")
    flushed, written = {}, set()
    for began, name, rest, took in sorted(
        c for file in files for c in calls.findall(file.read_text())
    ):
        if name == "pwrite64":
            written.update(re.findall(r"(?:a|bad)-\d+-\d+\.", rest))
        else:
            flushed = dict.fromkeys(written, float(began) + float(took)) | flushed
    return flushed


def test_no_command_is_acknowledged_before_every_member_has_flushed_it(members):
    if shutil.which("strace") is None:
        pytest.skip("strace is not installed")
    # With -D the member is the process that is started. The delay would let an early answer show.
    strace = ["strace", "-D", "-ff", "--seccomp-bpf", "-ttt", "-T", "-y", "-s4096"]
    strace += ["--trace=pwrite64,fsync,fdatasync", "--inject=fsync,fdatasync:delay_enter=20000"]
    for n in range(3):
        members.start(n, under=[*strace, "-o", members.folder / f"trace{n}"])
    to_wall_clock = time.time() - time.monotonic()
    members.serve(0, 1, 2)
    members.check()
    acknowledged = {
        name: at / 1e9 + to_wall_clock
        for n in range(3)
        for at, name, *result in members.events(n)
        if result and not name.startswith("read")
    }
    assert len(acknowledged) > 30
    for n in range(3):
        # Without its first mark, the directory would be taken for a backup after a power cut.
        traces = "".join(file.read_text() for file in members.folder.glob(f"trace{n}.*"))
        assert re.search(r"mark\.db>.*\[ +0, +0\].*\n.*sync\(\d+<[^>]*mark\.db>", traces)
        flushed = flush_times(members.folder / f"trace{n}")
        assert [name for name, at in acknowledged.items() if not flushed[name] < at] == []
