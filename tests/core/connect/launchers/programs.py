"""What the launchers start."""

from ....cli.support import CLI, python

CHECK = (*CLI, "check", "--timeout", "60")

_PRELUDE = """
import socket, time, trio
from trio_collective import join_mesh

def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\\n".encode())

def wait_for(path):
    for _ in range(6000):
        if os.path.exists(path):
            return
        time.sleep(0.01)
    sys.exit(f"{path} never came")

async def gather(value, timeout=60):
    async with join_mesh(timeout=timeout) as mesh:
        say(mesh.rank, *await mesh.world.all_gather_object(value))
"""


def program(source):
    return python(_PRELUDE + source)


GATHER_HOSTS = program("trio.run(gather, socket.gethostname())")


def assert_gathered(result, *meshes):
    """Each of ``meshes`` is the values of one mesh's ranks, all of which `gather` gave to each."""
    assert result.returncode == 0, result.stderr
    expected = [f"{rank} {' '.join(mesh)}" for mesh in meshes for rank in range(len(mesh))]
    assert sorted(result.stdout.splitlines()) == sorted(expected), result.stderr
