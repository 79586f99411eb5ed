"""Follows the tutorial as its reader would, and compares what it shows with what happens."""

import contextlib
import os
import re
import shlex
import socket
import sys
from pathlib import Path

import pytest

from ..cli.support import CLI, complete, read_lines, started

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
PROGRAMS = re.findall(r"^```python\n(# (\S+)\n.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
SESSIONS = re.findall(r"^```console\n\$ (.*?)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
COMMANDS = {
    "trio-collective": CLI,
    "python": (sys.executable,),
    "pytest": (sys.executable, "-m", "pytest"),
}


@pytest.fixture
def folder(tmp_path):
    assert len(PROGRAMS) == PAGE.count("```python")
    for code, name in PROGRAMS:
        (tmp_path / name).write_text(code)
    return tmp_path


def steady_lines(text):
    """The lines of some output, without the host, process id and time that differ between runs.

    Versions of Python also differ in which lines of an exception group get a margin.
    """
    text = re.sub(r"\(\S+, pid \d+\)| in [\d.]+s$|\|", "", text, flags=re.MULTILINE)
    return {" ".join(line.split()) for line in text.splitlines()} - {"..."}


@pytest.mark.parametrize(("command", "shown"), SESSIONS, ids=[command for command, _ in SESSIONS])
def test_a_command_prints_what_is_shown(command, shown, folder):
    words = [part for word in shlex.split(command) for part in COMMANDS.get(word, [word])]
    done = complete(words, cwd=folder)
    output = done.stdout + done.stderr
    assert steady_lines(shown) <= steady_lines(output), output


@pytest.mark.long
def test_tickets_go_on_through_kills_and_never_repeat(folder):
    members, tickets = {}, []

    def start(*numbers):
        for number in numbers:
            command = (sys.executable, "tickets.py", str(number))
            members[number] = stack.enter_context(started(command, cwd=folder))

    def kill(*numbers):
        for number in numbers:
            members[number].kill()
            members[number].wait()
            tickets.extend(os.read(members.pop(number).stdout.fileno(), 9999).decode().splitlines())

    def each_gets_a_ticket():
        tickets.extend(line for member in members.values() for line in read_lines(member, 1))

    with contextlib.ExitStack() as stack:
        code = (folder / "tickets.py").read_text()
        for port in "29400", "29401", "29402":
            # Bound but not listening: Linux lets the member have the port, and nobody else.
            reservation = stack.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            code = code.replace(port, str(reservation.getsockname()[1]))
        (folder / "tickets.py").write_text(code)

        start(0, 1, 2)
        each_gets_a_ticket()
        assert "got ticket 1" in tickets
        kill(0)
        each_gets_a_ticket()
        kill(1)
        start(0)
        each_gets_a_ticket()
        kill(0, 2)
        start(1, 2)
        each_gets_a_ticket()

    assert len(set(tickets)) == len(tickets)
