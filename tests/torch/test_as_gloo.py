"""Our groups under gloo's name: `replace_gloo`, and the command that calls it everywhere."""

import contextlib
import io
import os
import signal
import sys
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

import trio_collective as tc  # noqa: E402
from trio_collective.torch import replace_gloo  # noqa: E402

from ..cli.support import complete  # noqa: E402
from .fake_nccl import stand_in_for_nccl  # noqa: E402
from .ranks import on_ranks  # noqa: E402
from .test_failures import failure_of  # noqa: E402
from .test_groups import total  # noqa: E402

AS_GLOO = [sys.executable, "-m", "trio_collective", "as-gloo"]


@on_ranks(3, init=False)
def test_every_way_of_asking_for_gloo_gives_our_group_under_its_name(job):
    replace_gloo()
    replace_gloo()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        job.init("gloo")
        groups = [dist.new_group(backend=b) for b in (None, "GLOO", "cpu:gloo", dist.Backend.GLOO)]
        groups.append(dist.new_group(pg_options=dist.ProcessGroupGloo._Options()))
        pair = dist.new_group([1, 2])
    assert said.getvalue() == f"trio-collective: serving gloo's groups in process {os.getpid()}\n"
    for group in [dist.group.WORLD, *groups]:
        assert (group.name(), total(1, group)) == ("trio", 3)
    assert [dist.get_backend(g) for g in groups] == ["gloo", "gloo", "cpu:gloo", "gloo", "gloo"]
    assert dist.get_backend_config() == "cpu:gloo,cuda:gloo"
    if job.rank:
        dist.monitored_barrier(pair)


@on_ranks(2, init=False)
def test_the_default_backend_of_a_machine_without_accelerators_is_ours(job):
    replace_gloo()
    # A build of torch for CUDA would choose NCCL, even with no GPU.
    torch._C._get_accelerator = lambda *_: torch.device("cpu")
    job.init(None)
    assert (dist.group.WORLD.name(), total(1), total(1, dist.new_group())) == ("trio", 2, 2)


@on_ranks(2, init=False)
def test_gloo_groups_beside_a_world_that_is_bound_to_a_device(job):
    replace_gloo()
    with stand_in_for_nccl():
        job.init("fake", device_id=torch.device("cuda:0"))
    group = dist.new_group(backend="gloo", pg_options=tc.Settings(max_payload=1000))
    assert (group.name(), total(1, group)) == ("trio", 2)
    # Otherwise the quicker rank's failure could end the slower one's first call.
    job.meet()
    assert "max_payload" in failure_of(dist.all_reduce, torch.ones(1000), group=group)[0]


@on_ranks(2, init=False)
def test_a_group_that_stays_on_gloo_is_named_and_works(job):
    replace_gloo()
    with stand_in_for_nccl(), contextlib.redirect_stderr(io.StringIO()) as said:
        job.init("cpu:gloo,cuda:fake")
        direct = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timedelta(minutes=1))
    shared, made_directly = said.getvalue().splitlines()
    assert shared.endswith("group '0', asked for as 'cpu:gloo,cuda:fake', stays on gloo")
    assert made_directly.endswith("stays on gloo") and f"made at {__file__}:" in made_directly
    names = [dist.group.WORLD._get_backend(torch.device(d)).name() for d in ("cpu", "cuda")]
    assert (names, direct.name(), total(1)) == (["gloo", "fake"], "gloo", 2)
    job.meet()


@on_ranks(2, init=False)
def test_a_receive_may_have_room_to_spare_but_not_too_little(job):
    replace_gloo()
    job.init("gloo")
    for sent, room in [(0, 1), (2, 3), (2, 100_000), (300_000, 300_001)]:
        if job.rank == 0:
            dist.send(torch.ones(sent), 1)
        else:
            dist.recv(found := torch.full((room, 2), 7.0)[:, 0], 0)
            assert found[:sent].eq(1).all() and found[sent:].eq(7).all()
    transfer = dist.recv if job.rank else dist.send
    assert type(failure_of(transfer, torch.ones(3 - job.rank), 1 - job.rank)[1]) is tc.Desync


@on_ranks(1, init=False)
def test_a_job_that_asks_gloo_for_tls_is_refused_without_ours(job):
    replace_gloo()
    os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP_TLS"
    with pytest.raises(ValueError, match="set TRIO_COLLECTIVE_TLS_CERTIFICATE"):
        job.init("gloo")


@on_ranks(1, init=False)
def test_a_torch_that_makes_its_groups_in_another_way_is_refused(job):
    c10d = dist.distributed_c10d
    make_group = c10d._new_process_group_helper
    make_group.__code__ = make_group.__code__.replace(co_name="renamed")
    with pytest.raises(RuntimeError, match=r"cannot serve torch .* use a version from"):
        job.init()
    del c10d._new_process_group_helper
    vars(c10d).pop("_create_gloo_process_group", None)
    with pytest.raises(RuntimeError, match=r"cannot serve torch .* has no torch.distributed"):
        replace_gloo()


def run_python(program, **variables):
    return complete([*AS_GLOO, sys.executable, "-c", program], variables)


def test_the_command_imports_nothing_and_keeps_the_programs_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')\nANSWER = 42")
    program = """
import importlib.util, sitecustomize, sys
assert importlib.util.find_spec("torch")
print(sitecustomize.ANSWER, {"torch", "trio", "trio_collective"} & sys.modules.keys())
sys.exit(7)
"""
    result = run_python(program, PYTHONPATH=str(tmp_path))
    assert (result.returncode, result.stdout, result.stderr) == (7, "customised\n42 set()\n", "")


def test_a_python_without_this_package_says_that_it_stays_on_gloo(tmp_path):
    (tmp_path / "torch.py").write_text("")
    program = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
sys.modules["trio_collective"] = None
import torch
"""
    result = run_python(program)
    assert result.returncode == 0
    assert result.stderr.startswith(f"trio-collective: all groups of {sys.executable} stay on gloo")


def test_the_command_gets_its_own_signals_and_a_missing_one_is_named():
    assert complete([*AS_GLOO, "sh", "-c", "kill -PIPE $$"]).returncode == -signal.SIGPIPE
    result = complete([*AS_GLOO, "no-such-program"])
    assert result.returncode == 127
    assert result.stderr.startswith("trio-collective: cannot start 'no-such-program'")


@pytest.mark.long
def test_a_program_that_imports_the_backend_before_torch_is_served_too():
    program = """
import trio_collective.torch
import torch.distributed as dist
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1, backend="gloo")
print(dist.get_backend(), dist.group.WORLD.name())
"""
    assert run_python(program).stdout == "gloo trio\n"
