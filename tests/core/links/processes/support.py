"""Starts `rank.py` in real processes, and talks to them through pipes."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

RANK_PROGRAM = str(Path(__file__).with_name("rank.py"))
#: Seconds after which a process that says nothing counts as hung.
PATIENCE = 60


class Rank:
    def __init__(self, command):
        pipe = subprocess.PIPE
        # In a group of its own, so that the children it forks can be ended with it.
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, bufsize=0, process_group=0
        )
        self.pid = self.process.pid

    def tell(self, *message):
        self.process.stdin.write(json.dumps(message).encode() + b"\n")

    def hear(self):
        """The next event: its name, and what goes with it."""
        if not select.select([self.process.stdout], [], [], PATIENCE)[0]:
            raise TimeoutError(f"process {self.pid} said nothing for {PATIENCE} s")
        line = self.process.stdout.readline()
        if not line:
            raise EOFError(f"process {self.pid} ended with status {self.process.wait()}")
        return json.loads(line)

    def expect(self, wanted):
        event, data = self.hear()
        assert event == wanted, f"{event} {data} in place of {wanted}"
        return data

    def blames(self):
        """The type and the rank of each cause with which the mesh failed."""
        return [(cause["type"], cause["rank"]) for cause in self.expect("failed")["causes"]]

    def signal(self, number):
        os.kill(self.pid, number)

    def stop(self):
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def close(self):
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


def start_rank(host=None):
    command = [sys.executable, "-W", "error", RANK_PROGRAM]
    return Rank(host.command(*command) if host else command)


@contextlib.contextmanager
def started(size, hosts=None):
    """`size` processes that await orders, on loopback or each on one of `hosts`."""
    ranks = []
    try:
        ranks += (start_rank(host) for host in hosts or [None] * size)
        yield ranks
    finally:
        for rank in ranks:
            rank.close()


def bind(ranks, hosts=None):
    for number, rank in enumerate(ranks):
        rank.tell("bind", hosts[number].address if hosts else "127.0.0.1")
    return [rank.expect("bound") for rank in ranks]


def connect(ranks, hosts=None, **settings):
    addresses = bind(ranks, hosts)
    for number, rank in enumerate(ranks):
        rank.tell("open", number, addresses, settings)
    for rank in ranks:
        rank.expect("connecting")
        rank.expect("entered")


@contextlib.contextmanager
def connected(size, hosts=None, **settings):
    with started(size, hosts) as ranks:
        connect(ranks, hosts, **settings)
        yield ranks


def finish(ranks):
    """Check that the mesh still works, and that it ends well."""
    for rank in ranks:
        rank.tell("gather", 1)
        rank.tell("leave")
    for rank in ranks:
        rank.expect("waiting")
        assert rank.expect("gathered") == [1] * len(ranks)
        rank.expect("ended")


def tcp_table(rank):
    """The kernel's IPv4 connections on a rank's host."""
    _, *rows = map(str.split, Path(f"/proc/{rank.pid}/net/tcp").read_text().splitlines())
    return [SimpleNamespace(local=row[1], remote=row[2], timer=int(row[5][:2], 16)) for row in rows]


def wait_until(condition):
    """For states of the kernel, of which no event tells."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.01)
