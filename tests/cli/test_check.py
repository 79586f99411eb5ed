import contextlib
import re
import signal
import socket
import sys
from pathlib import Path

import pytest

from trio_collective._cli.job import reserve_port

from .support import (
    CLI,
    all_ending,
    assert_passed,
    complete,
    finish,
    linux_only,
    ranks,
    read_lines,
    started,
)

RUN_CHECK = "\nfrom trio_collective._cli import main\nsys.exit(main(['check']))"


def check_after(size, preparation):
    return ranks(size, preparation + RUN_CHECK)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_check_passes_and_prints_its_table(size):
    result = complete([*CLI, "check", "-n", str(size)])
    assert_passed(result, size)
    assert result.stderr == ""
    assert re.search(r"^all_reduce, one int +[\d,]+ us$", result.stdout, re.MULTILINE)
    assert re.search(r"^broadcast, 1 MiB +[\d,]+ us +[\d,.]+ MB/s$", result.stdout, re.MULTILINE)


@linux_only
def test_check_names_the_links_of_all_ranks():
    refuse = "if rank == 0: os.environ['TRIO_COLLECTIVE_SHARED_MEMORY'] = '0'"
    result = complete(check_after(3, refuse))
    assert result.stdout.endswith("on 3 ranks, over shared memory and tcp\n")


def test_the_installed_command_ignores_the_working_directory(tmp_path):
    (tmp_path / "trio.py").write_text("raise SystemExit('not the real trio')")
    command = Path(sys.executable).with_name("trio-collective")
    assert_passed(complete([command, "check", "-n", "2"], cwd=tmp_path), 2)


@pytest.mark.parametrize("lacking", [[0, 1], [1]])
def test_check_works_without_numpy(lacking):
    result = complete(check_after(2, f"if rank in {lacking}: sys.modules['numpy'] = None"))
    assert_passed(result, 2)
    assert "not every rank has numpy" in result.stdout


def test_a_wrong_result_on_one_rank_fails_the_check():
    corrupt = """
from trio_collective import Group
real = Group.all_to_all
async def reversed_on_rank_1(*args, **kwargs):
    return (await real(*args, **kwargs))[:: -1 if rank == 1 else 1]
Group.all_to_all = reversed_on_rank_1
"""
    result = complete(check_after(3, corrupt), {"PYTHONOPTIMIZE": "1"})
    assert (result.returncode, result.stdout) == (1, "")
    assert "[1] check failed: WrongResult: all_to_all gave" in result.stderr
    assert "rank 1 failed first" in result.stderr


def test_checks_that_hang_time_out():
    hang = """
import trio
from trio_collective import Group
async def run_out_of_time(self):
    trio.lowlevel.current_clock().jump(1000)
    await trio.sleep_forever()
Group.barrier = run_out_of_time
import functools, trio.testing
trio.run = functools.partial(trio.run, clock=trio.testing.MockClock(rate=1))
"""
    result = complete(check_after(1, hang))
    assert result.returncode == 1
    assert "the checks did not finish within 120 s" in result.stderr


def test_check_without_a_launcher_says_how_to_start():
    result = complete([*CLI, "check"])
    assert result.returncode == 1
    assert "trio-collective run -n" in result.stderr
    assert result.stderr.endswith("trio-collective check -n 4\n")
    assert "Traceback" not in result.stderr


def as_rank(rank, address):
    return {
        "TRIO_COLLECTIVE_RANK": str(rank),
        "TRIO_COLLECTIVE_SIZE": "2",
        "TRIO_COLLECTIVE_RENDEZVOUS": "{}:{}".format(*address),
    }


@linux_only
def test_check_names_a_rank_that_never_comes():
    with reserve_port() as port:
        result = complete([*CLI, "check", "--timeout", "0.5"], as_rank(0, port.getsockname()))
    assert result.returncode == 1
    assert re.match(r"check failed: ConnectTimeout: .*rank 1", result.stderr)


def test_ctrl_c_while_joining_is_quiet():
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        started([*CLI, "check"], as_rank(1, mute.getsockname())) as rank,
        mute.accept()[0],
    ):
        rank.send_signal(signal.SIGINT)
        result = finish(rank)
    assert (result.returncode, result.stderr) == (130, "")


@linux_only
def test_ctrl_c_leaves_no_process_behind(tmp_path):
    (tmp_path / "numpy.py").write_text(
        "import os, signal\nprint(os.getppid(), os.getpid())\nwhile True: signal.pause()"
    )
    with started([*CLI, "check", "-n", "3"], {"PYTHONPATH": str(tmp_path)}) as job:
        with all_ending({int(pid) for line in read_lines(job, 3) for pid in line.split()}):
            job.send_signal(signal.SIGINT)
        result = finish(job)
    assert result.returncode == 130
    assert "Traceback" not in result.stderr


@pytest.mark.long
def test_twenty_meshes_start_at_once():
    source = """
        import trio
        from trio_collective import join_mesh

        async def main():
            async with join_mesh() as mesh:
                print(*await mesh.world.all_gather_object(sys.argv[1]))

        trio.run(main)
    """
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(started([*ranks(2, source), str(n)])) for n in range(20)]
        for n, result in enumerate(map(finish, jobs)):
            assert (result.returncode, result.stderr) == (0, "")
            assert sorted(result.stdout.splitlines()) == [f"[0] {n} {n}", f"[1] {n} {n}"]


@pytest.mark.long
def test_sixty_four_processes_pass_the_check(monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # It would take minutes.
    with started([*CLI, "check", "-n", "64", "--timeout", "180"]) as job:
        assert_passed(finish(job, deadline=380), 64)


def test_a_misspelt_variable_is_pointed_out_once():
    result = complete([*CLI, "check", "-n", "2"], {"TRIO_COLLECTIVE_TLS_CERT": "member.pem"})
    assert result.stderr.count("did you mean TRIO_COLLECTIVE_TLS_CERTIFICATE?") == 1
