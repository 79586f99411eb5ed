"""Every collective that gloo has gives gloo's result, on the same seeded inputs."""

import importlib.util
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest

from trio_collective import Group

from ...cli.support import CLI, complete, linux_only

pytestmark = [
    linux_only,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="gloo comes with torch"),
]

# gloo has no call like the first three, and a barrier has no result.
NOT_COMPARED = {"all_to_all_object", "scan", "ticks", "barrier"}
NOT_CALLS = {"id", "index", "index_of", "on_lane", "ranks", "size"}
CALLS = sorted({name for name in vars(Group) if name[0] != "_"} - NOT_CALLS - NOT_COMPARED)


@pytest.fixture(scope="module")
def results():
    script = Path(__file__).with_name("gloo_rank.py")
    with tempfile.TemporaryDirectory() as folder:
        job = complete(
            (*CLI, "run", "-n", "3", CLI[0], script, folder),
            {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        )
        assert job.returncode == 0, job.stderr
        return [pickle.loads(Path(folder, f"{rank}.pickle").read_bytes()) for rank in range(3)]


def pairs(results, call):
    for of_rank in results:
        found = [(ours, gloos) for name, ours, gloos in of_rank if name == call]
        assert found, f"{call} was not compared"
        yield from found


@pytest.mark.parametrize("call", CALLS)
def test_the_result_is_gloos(results, call):
    for ours, gloos in pairs(results, call):
        assert type(ours) is type(gloos)
        if isinstance(ours, np.ndarray):
            np.testing.assert_array_equal(ours, gloos, strict=True)
        else:
            assert ours == gloos


def test_floats_that_round_differ_only_by_the_order_of_addition(results):
    for ours, gloos in pairs(results, "rounded all_reduce"):
        np.testing.assert_allclose(ours, gloos, rtol=0, atol=1e-14)
