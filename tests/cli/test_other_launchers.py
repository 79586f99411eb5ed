"""The real torchrun and mpiexec, on 127.0.0.1."""

import pytest

from trio_collective._cli.job import reserve_port

from .support import CLI, assert_passed, complete, find_launcher, linux_only, python

JOIN = """
import trio
from trio_collective import Reduce, join_mesh

async def add_up(before_leaving=lambda mesh: None):
    async with join_mesh(timeout=60) as mesh:
        total = await mesh.world.all_reduce(mesh.rank + 1, Reduce.SUM)
        before_leaving(mesh)
    return total

def say(*words):
    os.write(1, (" ".join(map(str, [os.environ["RANK"], *words])) + "\\n").encode())
"""


def torchrun(*options):
    return [
        find_launcher("torchrun"),
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "--no-python",
        *options,
    ]


@pytest.mark.long
def test_check_under_torchrun():
    assert_passed(complete([*torchrun(), *CLI, "check"]), 2)


@pytest.mark.long
@linux_only
def test_check_under_torchrun_with_a_fixed_master_port():
    with reserve_port() as reservation:
        host, port = reservation.getsockname()
        options = ["--nproc-per-node=2", f"--master-addr={host}", f"--master-port={port}"]
        result = complete([find_launcher("torchrun"), *options, "-m", "trio_collective", "check"])
    assert_passed(result, 2)


@pytest.mark.long
@linux_only
@pytest.mark.parametrize("agent_serves_store", [True, False])
def test_joining_before_and_after_init_process_group(agent_serves_store):
    program = python(
        JOIN
        + """
before = trio.run(add_up)
import torch, torch.distributed as dist
dist.init_process_group("gloo")
after = trio.run(add_up)
tensor = torch.ones(1)
dist.all_reduce(tensor)
say(before, after, tensor.item())
dist.destroy_process_group()
"""
    )
    # Without the agent's store, as on torch 2.3 and 2.4, rank 0 is the one to bind MASTER_PORT.
    variables = {
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(not agent_serves_store)),
    }
    result = complete([*torchrun(), *program], variables)
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["0 3 3 2.0", "1 3 3 2.0"]


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
def test_joining_again_after_torchrun_restarts_its_workers(victim):
    program = python(
        JOIN
        + f"""
restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]

def crash_the_first_time(mesh):
    if restarts == "0" and mesh.rank == {victim}:
        os._exit(1)

say(restarts, trio.run(add_up, crash_the_first_time))
"""
    )
    result = complete([*torchrun("--max-restarts=1"), *program])
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["0 1 3", "1 1 3"]


def mpiexec(size):
    path = find_launcher("mpiexec")
    if "HYDRA" in complete([path, "--version"]).stdout:
        return [path, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", str(size)]
    return [path, "--allow-run-as-root", "--oversubscribe", "-n", str(size)]


@linux_only
def test_check_under_mpiexec():
    with reserve_port() as port:
        variables = {"TRIO_COLLECTIVE_RENDEZVOUS": "{}:{}".format(*port.getsockname())}
        assert_passed(complete([*mpiexec(3), *CLI, "check"], variables), 3)


def test_mpiexec_without_an_address_says_what_to_set():
    result = complete([*mpiexec(2), *CLI, "check"])
    assert result.returncode != 0
    assert "set TRIO_COLLECTIVE_RENDEZVOUS" in result.stderr
