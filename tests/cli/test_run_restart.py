"""`run --restart`: a failed rank starts again, and the others are left alone."""

import os
import signal
import subprocess
import sys

from .support import CLI, all_ending, complete, finish, linux_only, ranks, read_lines, started

COUNT_STARTS = """
import pathlib
log = pathlib.Path(f"starts{rank}")
with log.open("a") as file:
    file.write(".")
starts = len(log.read_text())
"""


def test_a_killed_rank_joins_the_survivors_again(tmp_path):
    source = """
import trio
from trio_collective import PeerClosed, join_mesh

async def main():
    while True:
        try:
            async with join_mesh() as mesh:
                if rank == 0 and starts == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                everyones = await mesh.world.all_gather_object(starts)
            return print(everyones)
        except* PeerClosed:
            pass

trio.run(main)
"""
    result = complete(ranks(2, COUNT_STARTS + source, "--restart", "1"), cwd=tmp_path)
    assert result.stderr == "trio-collective: rank 0 was killed by SIGKILL; restart 1 of 1\n"
    assert sorted(result.stdout.splitlines()) == ["[0] [2, 1]", "[1] [2, 1]"]
    assert result.returncode == 0


def test_each_rank_has_its_own_count_and_then_fails_the_job(tmp_path):
    source = """
if rank == 0:
    sys.exit(3 if starts <= 2 else print("well") or open("gate", "w").close() or signal.pause())
if starts == 1:
    open("gate").read()
sys.exit(7)
"""
    os.mkfifo(tmp_path / "gate")
    result = complete(ranks(2, COUNT_STARTS + source, "--restart=2", "--grace=0.1"), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (7, "[0] well\n")
    assert [(tmp_path / f"starts{rank}").read_text() for rank in (0, 1)] == ["...", "..."]
    assert result.stderr.endswith(
        "rank 1 failed first: it exited with status 7, after 2 of 2 restarts\n"
    )


def test_a_rank_with_nobody_left_to_meet_is_not_restarted(tmp_path):
    # A process that has exited can be signalled until the launcher has reaped it.
    script = """
        if [ $TRIO_COLLECTIVE_RANK = 0 ]; then echo $$ > gate; exit; fi
        read other < gate
        while kill -0 $other 2>/dev/null; do sleep 0.01; done
        exit 7
    """
    os.mkfifo(tmp_path / "gate")
    result = complete((*CLI, "run", "-n", "2", "--restart=2", "sh", "-c", script), cwd=tmp_path)
    assert result.returncode == 7 and "restart" not in result.stderr


def test_the_verdict_forgets_what_an_earlier_start_died_of(tmp_path):
    source = """
if starts == 2:
    sys.exit(3)
import trio
from trio_collective import join_mesh

async def main():
    async with join_mesh():
        raise ValueError

trio.run(main)
"""
    result = complete(ranks(1, COUNT_STARTS + source, "--restart=1"), cwd=tmp_path)
    assert result.stderr.endswith("it exited with status 3, after 1 of 1 restarts\n")


def test_a_rank_that_dies_of_the_signal_to_stop_stays_dead():
    with started(ranks(1, "print('up'); signal.pause()", "--restart", "5")) as process:
        read_lines(process, 1)
        process.terminate()
        result = finish(process)
    assert (result.returncode, result.stdout) == (128 + signal.SIGTERM, "")


@linux_only
def test_what_a_dead_rank_left_behind_ends_before_the_job_does(tmp_path):
    script = "if mkdir once 2>/dev/null; then sleep 100 & echo $!; read go; exit 1; fi; read end"
    command = (*CLI, "run", "-n", "1", "--restart", "1", "sh", "-c", script)
    with started(command, cwd=tmp_path, stdin=subprocess.PIPE) as process:
        [line] = read_lines(process, 1)
        with all_ending([int(line.split()[1])]):
            print(file=process.stdin, flush=True)
        assert process.poll() is None
        print(file=process.stdin, flush=True)
        assert finish(process).returncode == 0


def test_a_command_that_has_vanished_ends_the_job_with_the_ranks_status(tmp_path):
    program = tmp_path / "program"
    program.write_text(f"#!{sys.executable} -S\nimport os\nos.remove(__file__)\nos._exit(4)\n")
    program.chmod(0o755)
    result = complete((*CLI, "run", "-n", "1", "--restart", "3", program))
    assert result.returncode == 4
    assert "cannot be started again: No such file or directory" in result.stderr


def test_the_count_must_be_a_whole_number():
    result = complete(ranks(1, "", "--restart=-1"))
    assert result.returncode == 2 and "'-1' is not a whole number" in result.stderr
