"""Real programs, under torchrun and across hosts."""

import contextlib
import re

import pytest

from .. import namespaces
from ..cli.support import CLI, complete, find_launcher, finish, python, started

pytestmark = pytest.mark.long

PROGRAM = """
import torch, torch.distributed as dist
import trio_collective.torch

dist.init_process_group("trio")
rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
others = dist.new_group(range(1, dist.get_world_size()))
if not attempt and sys.argv[1:] == [str(rank)]:
    os.kill(os.getpid(), signal.SIGKILL)
total = torch.tensor(rank + 1)
dist.all_reduce(total)
if rank:
    dist.all_reduce(total, group=others)
os.write(1, f"attempt {attempt}, rank {rank}: {total}\\n".encode())
"""


def lines_of(*results):
    for result in results:
        assert result.returncode == 0, result.stderr
    return sorted(re.findall(r"attempt .*", "".join(result.stdout for result in results)))


def test_the_group_forms_again_after_a_restart():
    torchrun = [find_launcher("torchrun"), "--nproc-per-node=2", "--max-restarts=1", "--no-python"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = complete([*torchrun, *meeting, *python(PROGRAM), "0"])
    assert lines_of(result) == ["attempt 1, rank 0: 3", "attempt 1, rank 1: 3"]


@pytest.mark.parametrize(
    ("ending", "heard"), [("raise KeyError(7)", "KeyError: 7"), ("sys.exit(7)", "has finished")]
)
def test_a_main_process_that_ends_badly_is_named(ending, heard, tmp_path):
    program = f"""
import torch, torch.distributed as dist
import trio_collective.torch

rank = int(sys.argv[1])
dist.init_process_group("trio", "file://{tmp_path}/store", rank=rank, world_size=2)
if rank:
    {ending}
try:
    dist.recv(torch.ones(1), 1)
except dist.DistBackendError as error:
    print(error.__cause__.exceptions[0].culprits, error)
"""
    with started([*python(program), "0"]) as survivor:
        assert complete([*python(program), "1"]).returncode != 0
        said = finish(survivor).stdout
    assert said.startswith("(1,)") and heard in said


def test_groups_form_across_hosts_also_without_the_stores_host():
    torchrun = [find_launcher("torchrun"), "--nnodes=3", "--master-addr=host0", "--no-python"]
    with namespaces.open_hosts(3) as hosts, contextlib.ExitStack() as stack:
        commands = [
            host.command(*torchrun, f"--node-rank={number}", *python(PROGRAM))
            for number, host in enumerate(hosts)
        ]
        nodes = [stack.enter_context(started(command)) for command in commands]
        assert lines_of(*map(finish, nodes)) == [
            "attempt 0, rank 0: 6",
            "attempt 0, rank 1: 12",
            "attempt 0, rank 2: 12",
        ]


def test_gloos_variables_as_an_operator_sets_them():
    """Rank 0 alone knows its store as localhost. A second group is told to use another network."""
    program = """
import subprocess, torch, torch.distributed as dist

dist.init_process_group("gloo")
os.environ["GLOO_SOCKET_IFNAME"] = "cable"
for group in (dist.group.WORLD, dist.new_group()):
    dist.all_reduce(total := torch.ones(1), group=group)
    print(group.name(), total.item())
print(subprocess.check_output(["ss", "-Htn"], text=True).count(" 198.51.100."))
dist.barrier()
"""
    with namespaces.open_hosts(2) as hosts, contextlib.ExitStack() as stack:
        hosts[0].connect_directly(hosts[1], "cable", ["198.51.100.1/24", "198.51.100.2/24"])
        ranks = []
        for rank, master in enumerate(["localhost", "host0"]):
            variables = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_PORT": "29500"}
            command = hosts[rank].command(*CLI, "as-gloo", *python(program))
            ranks.append(
                stack.enter_context(started(command, {**variables, "MASTER_ADDR": master}))
            )
        for result in map(finish, ranks):
            # The second group has one connection, with both of its ends on the cable.
            assert result.stdout == "trio 2.0\ntrio 2.0\n2\n", result.stderr
