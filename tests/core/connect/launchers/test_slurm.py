"""Real Slurm. No test sets an address, unless its name says so."""

import os
import re
import sys
from pathlib import Path
from shlex import join, quote

import pytest

from ....cli.support import CLI
from .programs import CHECK, GATHER_HOSTS, assert_gathered, program
from .slurm import open_slurm

ALLOCATE = ("salloc", "--nodes=2", "--ntasks-per-node=4")
# Without --exact, a step takes all of its job's processors, and the next one waits for it.
SRUN_PAIR = "srun --exact --nodes=2 --ntasks=2 --ntasks-per-node=1"


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with open_slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


def at_once(first, second):
    """A shell command that runs two others side by side, and fails if either does."""
    return ("sh", "-c", f"{first} & {second} && wait $!")


def assert_told_to_use_srun(result):
    assert re.search("^ValueError: .*srun", result.stdout, re.MULTILINE), result.stdout


def test_the_manuals_batch_script(slurm, tmp_path):
    page = (Path(__file__).parents[4] / "docs/launching.md").read_text()
    blocks = re.findall(r"^```\w+\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (tmp_path / "program.py").write_text(next(code for code in blocks if "join_mesh(" in code))
    (tmp_path / "job").write_text(next(code for code in blocks if "#SBATCH" in code))
    # sbatch's own --wait looks only every few seconds.
    submit = 'sbatch --quiet --output=out job && while [ "$(squeue -h)" ]; do sleep 0.2; done'
    result = slurm.run(
        *("sh", "-c", f"cd {quote(str(tmp_path))} && {submit} && cat out"),
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    )
    ranks = re.findall(r"rank (\d) of 8: 28", result.stdout)
    assert sorted(ranks) == list("01234567"), result


def test_two_steps_at_once_each_pass_the_check(slurm):
    step = f"{SRUN_PAIR} {join(CHECK)}"
    result = slurm.run(*ALLOCATE, *at_once(step, step))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("check passed on 2 ranks") == 2


def test_two_steps_at_once_each_meet_only_themselves(slurm, tmp_path):
    # Left to themselves, A's rank 0 and B's rank 1 would have only each other to meet.
    source = f"""
os.chdir({str(tmp_path)!r})
me = sys.argv[1] + os.environ["SLURM_PROCID"]

async def main():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(gather, me)
        await trio.sleep(0.3)
        open(me, "w").close()

if me in ("A1", "B0"):
    wait_for("A0")
    wait_for("B1")
trio.run(main)
"""
    step = f"{SRUN_PAIR} {join(program(source))}"
    result = slurm.run(*ALLOCATE, *at_once(f"{step} A", f"{step} B"))
    assert_gathered(result, ["A0", "A1"], ["B0", "B1"])


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
@pytest.mark.parametrize("allocate", [(), ALLOCATE], ids=["two jobs", "two steps"])
def test_at_a_shared_address_the_stranger_is_refused(slurm, tmp_path, allocate, mpi):
    source = f"""
os.chdir({str(tmp_path)!r})
me = sys.argv[1] + os.environ["SLURM_PROCID"]
if me == "A0":
    open("listening", "w").close()
    trio.run(gather, me)
elif me == "A1":
    wait_for("refused")
    trio.run(gather, me)
elif me == "B1":
    wait_for("listening")
    while not os.path.exists("refused"):
        try:
            trio.run(gather, me, 0.5)
            sys.exit("the stranger was let in")
        except ExceptionGroup as group:
            if "job" in str(group.exceptions[0]):
                open("refused", "w").close()
"""
    step = f"{SRUN_PAIR} --mpi={mpi} {join(program(source))}"
    result = slurm.run(
        *allocate, *at_once(f"{step} A", f"{step} B"), TRIO_COLLECTIVE_RENDEZVOUS="host1:29400"
    )
    assert_gathered(result, ["A0", "A1"])


@pytest.mark.parametrize("mpi", ["none", "pmi2", "pmix"])
def test_ranks_meet_under_each_mpi_plugin(slurm, mpi):
    result = slurm.run("srun", f"--mpi={mpi}", "--nodes=2", "--ntasks=2", *GATHER_HOSTS)
    assert_gathered(result, ["host1", "host2"])


def test_a_step_on_the_jobs_second_node(slurm):
    step = ("srun", "--relative=1", "--nodes=1", "--ntasks=2")
    assert_gathered(slurm.run(*ALLOCATE, *step, *GATHER_HOSTS), ["host2", "host2"])


def test_a_world_size_without_a_rank_leaves_the_ranks_to_slurm(slurm):
    result = slurm.run("srun", "--nodes=2", "--ntasks=2", *GATHER_HOSTS, WORLD_SIZE="2")
    assert_gathered(result, ["host1", "host2"])


def start_rank_0_on_the_second_node(slurm, folder, **variables):
    (folder / "hosts").write_text("host2\nhost1\n")
    srun = ("srun", "--distribution=arbitrary", "--ntasks=2", "--kill-on-bad-exit")
    return slurm.run(*srun, *GATHER_HOSTS, SLURM_HOSTFILE=str(folder / "hosts"), **variables)


def test_rank_0_off_the_first_node_asks_for_an_address(slurm, tmp_path):
    result = start_rank_0_on_the_second_node(slurm, tmp_path)
    assert re.search("^ValueError: .*TRIO_COLLECTIVE_RENDEZVOUS", result.stderr, re.MULTILINE)


def test_an_address_that_is_set_wins(slurm, tmp_path):
    address = {"TRIO_COLLECTIVE_RENDEZVOUS": "host2:29400"}
    assert_gathered(start_rank_0_on_the_second_node(slurm, tmp_path, **address), ["host2", "host1"])


@pytest.mark.parametrize("submit", ["sbatch", "srun --ntasks=1 sbatch"])
def test_a_batch_script_without_srun_is_told_to_use_it(slurm, tmp_path, submit):
    pipe = quote(str(tmp_path / "pipe"))
    script = quote(f"{join(GATHER_HOSTS)} >{pipe} 2>&1")
    result = slurm.run(
        "sh", "-c", f"mkfifo {pipe} && {submit} --quiet --nodes=2 --wrap={script} && cat {pipe}"
    )
    assert_told_to_use_srun(result)


def test_the_shell_of_salloc_is_told_to_use_srun(slurm):
    type_in = f"printf %s {quote(join(GATHER_HOSTS))}"
    # The step runs $SHELL, which only a login is sure to set.
    result = slurm.run("sh", "-c", f"{type_in} | {join(ALLOCATE)} 2>&1", SHELL="/bin/sh")
    assert_told_to_use_srun(result)


def test_run_inside_a_step_gives_its_own_ranks(slurm):
    result = slurm.run("srun", "--nodelist=host2", *CLI, "run", "-n", "2", *GATHER_HOSTS)
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["[0] 0 host2 host2", "[1] 1 host2 host2"]


def test_open_mpi_in_a_job_gives_its_own_ranks_at_an_address(slurm):
    # It starts one daemon on each node with srun, and the ranks inherit that step's variables.
    mpiexec = ("mpiexec.openmpi", "--allow-run-as-root", "--bind-to", "none", "--npernode", "2")
    result = slurm.run(*ALLOCATE, *mpiexec, *GATHER_HOSTS, TRIO_COLLECTIVE_RENDEZVOUS="host1:29400")
    assert_gathered(result, ["host1", "host1", "host2", "host2"])
