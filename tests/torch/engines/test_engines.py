"""Frameworks and engines, unchanged, give gloo's results under `trio-collective as-gloo`.

`requirements.txt` and `engines.txt` have what these need, and `.ci/run engines` installs that.
"""

import json
import sys
from pathlib import Path

import pytest

from ...cli.support import finish, started

pytestmark = pytest.mark.timeout(600)

AS_GLOO = [sys.executable, "-m", "trio_collective", "as-gloo"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
ON_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
VARIABLES = {
    "PYTHONPATH": str(Path(__file__).parents[3]),
    "ACCELERATE_USE_CPU": "true",
    "VLLM_TARGET_DEVICE": "cpu",
    # These keep all traffic on loopback. The engines would otherwise look for a route outwards.
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


def results_of(program, backend, tmp_path):
    """Each rank's result, once it is sure that `backend` served all of the program's groups."""
    (folder := tmp_path / backend).mkdir()
    command = [*TORCHRUN, *ON_LOOPBACK, "-m", "tests.torch.engines.programs", program, str(folder)]
    with started(AS_GLOO + command if backend == "trio" else command, VARIABLES, cwd=folder) as job:
        ended = finish(job, deadline=500)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert ended.stderr.count("serving gloo's groups") == (2 if backend == "trio" else 0)
    assert "stays on gloo" not in ended.stderr
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    for report in reports:
        assert set(report["backends"]) == {backend}
    return [report["result"] for report in reports]


@pytest.mark.parametrize("script", ["test_script", "test_ops", "test_sync"])
def test_accelerates_own_scripts_pass(script, tmp_path):
    # Each script compares what the ranks get with what one process would, and fails otherwise.
    assert results_of(script, "trio", tmp_path) == [None, None]


@pytest.mark.parametrize(
    "program",
    [
        "transformers_trainer",
        "transformers_tensor_parallel",
        "lightning_ddp",
        "tokenspeed",
        "sglang",
        "vllm",
    ],
)
def test_the_results_are_gloos(program, tmp_path):
    # To the last bit, since the order in which two ranks' floats are added makes no difference.
    assert results_of(program, "trio", tmp_path) == results_of(program, "gloo", tmp_path)
