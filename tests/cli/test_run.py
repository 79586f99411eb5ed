"""What `run` gives its ranks, and what it makes of their exits."""

import importlib.metadata
import importlib.util
import socket
import subprocess
import sys

import pytest

from trio_collective._cli.job import reserve_port
from trio_collective._core.connect.culprit import find_culprit

from .support import CLI, complete, linux_only, python, ranks, started


def test_version():
    version = importlib.metadata.version("trio-collective")
    assert complete([*CLI, "--version"]).stdout == f"trio-collective {version}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: {run,check,trace,as-gloo,recover}"),
        ("as-gloo --", "as-gloo needs a command"),
        ("recover", "required: DIRECTORY"),
        ("run true", "required: -n"),
        ("run -n 2", "run needs a command"),
        ("run -n 0 true", "from 1 to 4096"),
        ("check -n many", "from 1 to 4096"),
        ("check --timeout nan", "positive number of seconds"),
        ("run -n 2 --grace -1 true", "positive number of seconds"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    result = complete([*CLI, *arguments.split()])
    assert result.returncode == 2
    assert message in result.stderr


def test_ranks_share_an_address_and_a_fresh_secret():
    names = [f"TRIO_COLLECTIVE_{name}" for name in ("RANK", "SIZE", "RENDEZVOUS", "SECRET")]
    show = f"print(*map(os.environ.get, {names}))"
    secrets = set()
    for _ in range(2):
        result = complete(ranks(2, show))
        first, second = sorted(line.split() for line in result.stdout.splitlines())
        assert (first[:3], second[:3]) == (["[0]", "0", "2"], ["[1]", "1", "2"])
        assert first[3:] == second[3:]
        assert first[3].startswith("127.0.0.1:")
        secrets.add(first[4])
    assert [len(secret) for secret in secrets] == [64, 64]


def test_a_secret_that_the_user_set_goes_before_a_fresh_one():
    command = (*CLI, "run", "-n", "1", "sh", "-c", "echo $TRIO_COLLECTIVE_SECRET")
    assert complete(command, {"TRIO_COLLECTIVE_SECRET": "mine"}).stdout == "[0] mine\n"


def test_ranks_get_torchs_variables_and_a_port_of_its_own_for_the_store():
    show = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR:$MASTER_PORT"
    show += " $TRIO_COLLECTIVE_RENDEZVOUS $TORCHELASTIC_USE_AGENT_STORE"
    outer = {"RANK": "7", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    result = complete((*CLI, "run", "-n", "2", "sh", "-c", show), outer)
    first, second = sorted(line.split()[1:] for line in result.stdout.splitlines())
    master, rendezvous = first[4:]
    assert (first[:4], second) == (list("0022"), [*"1122", master, rendezvous])
    assert master.startswith("127.0.0.1:") and master != rendezvous


@pytest.mark.long
@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="torch is not installed")
def test_a_torch_program_runs_unchanged():
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        print(total.item())
        dist.destroy_process_group()
    """
    result = complete(ranks(2, source), {"GLOO_SOCKET_IFNAME": "lo"})
    assert (result.returncode, result.stdout.count("] 2.0\n")) == (0, 2), result.stderr


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_the_command_keeps_its_own_options(separator):
    command = [*python("print(sys.argv[1:])"), "-n", "3", "--", "--help"]
    result = complete([*CLI, "run", "-n", "1", *separator, *command])
    assert result.stdout == "[0] ['-n', '3', '--', '--help']\n"


def test_rank_0_alone_reads_stdin():
    with started(ranks(2, "print(repr(sys.stdin.read()))"), stdin=subprocess.PIPE) as job:
        stdout, _ = job.communicate("hello")
    assert sorted(stdout.splitlines()) == ["[0] 'hello'", "[1] ''"]


@linux_only
def test_the_reserved_port_is_for_rank_0_again_and_again():
    with reserve_port() as reservation:
        address = reservation.getsockname()
        for _ in range(3):
            with socket.create_server(address) as server, socket.create_connection(address):
                server.accept()[0].close()
            with socket.socket() as other, pytest.raises(OSError, match="in use"):
                other.bind(address)


def test_a_missing_command_is_status_127():
    result = complete([*CLI, "run", "-n", "3", "no-such-program.py"])
    assert result.returncode == 127
    assert result.stderr == (
        "trio-collective: cannot run 'no-such-program.py': command not found; "
        "to run a script, name its interpreter: run -n 3 python no-such-program.py\n"
    )


@pytest.mark.parametrize("command", ["python p.py", "/usr/bin/env python -m p"])
def test_a_command_in_quotes_is_advised_to_drop_them(command):
    result = complete([*CLI, "run", "-n", "1", command])
    assert result.returncode == 127
    assert result.stderr.endswith(f"drop the quotes around the command: run -n 1 {command}\n")


def test_a_file_that_is_no_program_is_status_126(tmp_path):
    (tmp_path / "data").touch()
    result = complete([*CLI, "run", "-n", "2", tmp_path / "data"])
    assert result.returncode == 126
    assert "Permission denied" in result.stderr


def test_running_out_of_descriptors_names_the_limit():
    limited = ["sh", "-c", 'ulimit -n 32 && exec "$@"', "sh"]
    result = complete([*limited, *CLI, "run", "-n", "32", "sleep", "600"])
    assert result.returncode == 1
    assert "(ulimit -n) is 32" in result.stderr


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("sys.exit(7)", 7, "exited with status 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was killed by SIGKILL"),
    ],
)
def test_the_status_is_the_failed_ranks(ending, status, words):
    result = complete(ranks(3, f"if rank == 1: {ending}"))
    assert result.returncode == status
    assert result.stderr == f"trio-collective: rank 1 failed first: it {words}\n"


# Rank 2 fails in the mesh, but exits only once the launcher has collected the others.
OUTLIVE_THE_FOLLOWERS = """
    import time, trio
    from trio_collective import join_mesh

    async def main():
        global pids
        async with join_mesh() as mesh:
            pids = await mesh.world.all_gather_object(os.getpid())
            if mesh.rank == 2:
                raise SystemExit(7)
            await mesh.world.barrier()

    try:
        trio.run(main)
    except SystemExit:
        while any(os.path.exists(f"/proc/{pid}") for pid in pids[:2]):
            time.sleep(0.01)
        raise
"""


@linux_only
def test_the_first_to_fail_is_named_though_it_exits_last():
    result = complete(ranks(3, OUTLIVE_THE_FOLLOWERS, "--grace", "60"))
    assert result.returncode == 7
    assert result.stderr.endswith("rank 2 failed first: it exited with status 7\n")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise ValueError('bad \\x1b batch\\nmore')", "ValueError: bad \\x1b batch"),
        ("raise ExceptionGroup('', [KeyError()])", "KeyError"),
        ("await mesh.world.all_gather(b'')", "is out of step in group 0"),
    ],
)
def test_the_last_line_gives_the_cause(fault, cause):
    source = f"""
        import trio
        from trio_collective import join_mesh

        async def main():
            async with join_mesh() as mesh:
                if mesh.rank == 1:
                    {fault}
                await mesh.world.barrier()

        trio.run(main)
    """
    verdict = complete(ranks(2, source, "--grace", "60")).stderr.splitlines()[-1]
    assert "failed first: it exited with status 1; its mesh had ended with " in verdict
    assert verdict.endswith(cause)


def test_a_failure_that_the_ranks_survived_is_not_blamed():
    source = """
        import contextlib, trio
        from trio_collective import join_mesh

        async def attempt(culprit, fail):
            async with join_mesh() as mesh:
                await mesh.world.barrier()
                if mesh.rank == culprit:
                    fail()
                await mesh.world.barrier()

        with contextlib.suppress(Exception):
            trio.run(attempt, 0, lambda: 1 / 0)
        trio.run(attempt, 1, lambda: os._exit(9))
    """
    result = complete(ranks(3, source, "--grace", "60"))
    assert result.returncode == 9
    assert result.stderr.endswith("rank 1 failed first: it exited with status 9\n")


@pytest.mark.parametrize(
    ("notes", "exits", "culprit"),
    [
        pytest.param("", [2, 0], 2, id="no notes"),
        pytest.param("0 2\n1 2\n2\n", [0, 1, 2], 2, id="it raised"),
        pytest.param("0 2\n1 2\n", [1, 0, 2], 2, id="it crashed"),
        pytest.param("0 1\n1 2\n", [0, 1, 2], 2, id="a chain"),
        pytest.param("0 2\n2\n", [0], 0, id="the one blamed did not fail"),
        pytest.param("0 1\n1\n0\n1 0\n", [1, 0], 0, id="the last note counts"),
        pytest.param("0\n1 0\n0 1\n", [0, 1], 1, id="it crashed after recovering"),
        pytest.param("\nx\n0 0\n", [0, 1], 0, id="nonsense"),
    ],
)
def test_notes_lead_to_the_culprit(notes, exits, culprit):
    assert find_culprit(notes, exits) == culprit


def test_no_file_is_left_behind(tmp_path):
    command = [*CLI, "run", "-n", "1", sys.executable, "-c", "import os; print(os.listdir())"]
    result = complete(command, {"TMPDIR": str(tmp_path)}, cwd=tmp_path)
    assert "trio-collective-" in result.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("given", [None, "", "0", "random"])
def test_ranks_share_a_hash_seed_unless_one_is_set(given, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    command = (*CLI, "run", "-n", "2", "sh", "-c", "echo $PYTHONHASHSEED")
    result = complete(command, {} if given is None else {"PYTHONHASHSEED": given})
    [seed] = {line.split()[1] for line in result.stdout.splitlines()}
    assert seed == given if given else 0 < int(seed) < 2**32


@pytest.mark.parametrize("secret", ["", "the user's"])
def test_the_rust_wire_refuses_only_a_secret_that_the_user_set(secret):
    source = """
        import trio
        from trio_collective import Settings, Wire, join_mesh

        async def main():
            async with join_mesh(settings=Settings(wire=Wire.TS_COLLECTIVE)) as mesh:
                await mesh.world.barrier()

        trio.run(main)
    """
    result = complete(ranks(2, source), {"TRIO_COLLECTIVE_SECRET": secret})
    assert result.returncode == (1 if secret else 0), result.stderr
    assert ("TRIO_COLLECTIVE_SECRET is set, but" in result.stderr) == bool(secret)
