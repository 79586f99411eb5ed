"""gVisor is a kernel of its own, which lacks some of Linux's socket options and ioctls."""

import pytest

from ....cli.support import CLI, assert_passed, complete, ranks
from .machines import open_machines


@pytest.fixture(scope="module")
def sandboxed():
    with open_machines(1) as (machine,):
        options = (f"--root={machine.temporary}", "--network=none", "--ignore-cgroups")
        # With a TMPDIR, runsc cannot start its sandbox.
        runsc = ("env", "-u", "TMPDIR", "runsc", *options, "do")
        yield lambda command, **variables: complete(machine.command(*runsc, *command), variables)


def test_the_kernel_is_gvisors(sandboxed):
    assert "gVisor" in sandboxed(["dmesg"]).stdout


@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_check_passes(sandboxed, shared_memory):
    result = sandboxed([*CLI, "check", "-n", "4"], TRIO_COLLECTIVE_SHARED_MEMORY=shared_memory)
    assert_passed(result, 4)
    assert result.stderr == ""


@pytest.mark.parametrize("shared_memory", ["0", "1"])
@pytest.mark.parametrize(
    ("fault", "reports"),
    [
        ("raise ValueError('mine')", ["[0] PeerFailed", "[1] ValueError"]),
        ("os._exit(0)", ["[0] PeerClosed"]),
    ],
    ids=["an exception", "an exit"],
)
def test_a_failure_is_told_as_on_linux(sandboxed, fault, reports, shared_memory):
    source = f"""
import trio
from trio_collective import join_mesh

async def main():
    async with join_mesh(timeout=60) as mesh:
        await mesh.world.all_gather(bytes(2**22))
        await mesh.world.barrier()
        if rank == 1:
            {fault}
        await trio.sleep(60)

try:
    trio.run(main)
except ValueError:
    print("ValueError")
except ExceptionGroup as group:
    print(*[type(error).__name__ for error in group.exceptions])
"""
    result = sandboxed(ranks(2, source), TRIO_COLLECTIVE_SHARED_MEMORY=shared_memory)
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.splitlines()) == reports
