"""The long runs still work, tried at a tiny size."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")


def soak(arguments):
    command = [sys.executable, "-m", "tests.core.links.processes.soak", *arguments.split()]
    root = Path(__file__).parents[4]
    return subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, timeout=100)


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("kills --ranks 3 --times 2", 0, "4 of 4 survivors named only the killed rank"),
        ("leaks --calls 500 --meshes 10", 0, "rank 1, 500 calls: RSS"),
        ("leaks --calls 1 --meshes 1 --allowed -100", 1, "MISS: rank 0, 1 meshes"),
        ("idle --ranks 2 --seconds 0.1 --allowed 200", 0, "rank 1 used"),
        ("idle --ranks 2 --seconds 0.1 --allowed 0", 1, "MISS: rank 0 used"),
    ],
)
def test_the_soak_runs_and_can_miss(arguments, status, text):
    done = soak(arguments)
    assert done.returncode == status, done.stdout
    assert text in done.stdout
