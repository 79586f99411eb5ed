"""docs/examples/engine.py, as real processes."""

import contextlib
import importlib.util
import os
import re
import signal
import socket
import sys
from pathlib import Path

import pytest

from ...cli.support import all_ending, finish, linux_only, read_until, started

EXAMPLE = Path(__file__).parents[3] / "docs/examples/engine.py"

pytestmark = [
    linux_only,
    pytest.mark.long,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed"),
]


class Engine:
    def __init__(self, process, stack):
        self.process, self._stack = process, stack
        log = self.log_until("listening on port ")
        self.pids = {int(r): int(pid) for r, pid in re.findall(r"rank (\d) has pid (\d+)", log)}
        self.port = int(self.log_until("\n"))

    def log_until(self, text):
        return read_until(self.process.stderr.fileno(), text.encode())

    def ask(self, *words):
        """Return the lines of the answer, as they come."""
        with socket.create_connection(("127.0.0.1", self.port), timeout=60) as client:
            client.sendall(" ".join(map(str, words)).encode() + b"\n")
            return self._stack.enter_context(client.makefile())


@pytest.fixture
def engine():
    command = (sys.executable, "-W", "error", EXAMPLE)
    with started(command, start_new_session=True) as process, contextlib.ExitStack() as stack:
        engine = Engine(process, stack)
        with all_ending(engine.pids.values()):
            yield engine


def continuation(count, *prompt):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(sum(tokens) % 1000)
    return tokens[len(prompt) :]


def test_sigterm_drains_the_requests_in_progress(engine):
    assert [int(line) for line in engine.ask(3, 1, 2, 3)] == [6, 12, 24]
    assert "send a count" in engine.ask("hello").read()

    requests = [(400, 7, 8, 9, 10), (150, 999), (100,)]
    answers = [engine.ask(*request) for request in requests]
    firsts = [int(answer.readline()) for answer in answers]
    # With a worker stopped, the requests are sure to be unfinished when the signal comes.
    os.kill(engine.pids[3], signal.SIGSTOP)
    os.killpg(engine.process.pid, signal.SIGTERM)
    engine.log_until("draining ")
    assert int(engine.log_until(" ")) > 0
    with pytest.raises(ConnectionRefusedError):
        engine.ask(1)
    os.kill(engine.pids[3], signal.SIGCONT)

    for request, first, rest in zip(requests, firsts, answers, strict=True):
        assert [first, *map(int, rest)] == continuation(*request)
    result = finish(engine.process)
    assert (result.returncode, result.stderr) == (0, "requests\ndrained\n")


def test_a_killed_worker_is_named_and_every_process_ends(engine):
    answer = engine.ask(10**6, 1)
    assert answer.readline() == "1\n"
    os.kill(engine.pids[3], signal.SIGKILL)

    result = finish(engine.process)
    assert result.returncode == 1
    assert re.fullmatch(rf"rank 3 \(.*, pid {engine.pids[3]}\) left the mesh: .*\n", result.stderr)
    assert len(answer.readlines()) < 10**6
