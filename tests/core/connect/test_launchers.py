"""What each launcher's variables mean."""

import contextlib
import logging
import sys

import pytest

from trio_collective import Placement, Settings, Wire, join_mesh, placement
from trio_collective._core.connect.address import Address
from trio_collective._core.connect.launchers import find_launch
from trio_collective._core.connect.variables import environment, launch_variables
from trio_collective.testing import open_cluster

from .support import (
    RENDEZVOUS,
    assert_formed,
    by_rendezvous,
    member,
    members,
    on_one_host,
    run_hosts,
    seeds,
    values_of,
)

MEET = {"TRIO_COLLECTIVE_RENDEZVOUS": "node0:29400"}
OURS = {"TRIO_COLLECTIVE_RANK": "1", "TRIO_COLLECTIVE_SIZE": "2"}
TORCHRUN = {
    "RANK": "3",
    "WORLD_SIZE": "4",
    "MASTER_ADDR": "master",
    "MASTER_PORT": "29500",
    "TORCHELASTIC_RUN_ID": "run",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6", "PMIX_NAMESPACE": "space"}
HYDRA = {"PMI_RANK": "7", "PMI_SIZE": "8"}
SBATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "SLURM_JOB_ID": "42"}
SRUN = SBATCH | {
    "SLURM_STEP_NUM_TASKS": "10",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "n[1-2]",
}
PMI2 = SRUN | {"PMI_RANK": "0", "PMI_SIZE": "10", "PMI_JOBID": "42.0"}
MASTER = {"MASTER_ADDR": "master", "MASTER_PORT": "29500"}
SALLOC = SBATCH | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_ID": "4294967290"}


@contextlib.contextmanager
def launched_with(variables):
    token = environment.set(variables)
    try:
        yield
    finally:
        environment.reset(token)


def place(variables, rendezvous=None, rank=None, size=None):
    with launched_with(variables):
        return find_launch(rendezvous, rank, size)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN | HYDRA | OPEN_MPI | TORCHRUN | OURS, (1, 2, "")),
        (SRUN | HYDRA | OPEN_MPI | TORCHRUN, (3, 4, "run")),
        (SRUN | HYDRA | OPEN_MPI, (5, 6, "space")),
        (SRUN | HYDRA, (7, 8, "")),
        (SRUN, (0, 10, "42.0")),
        (PMI2, (0, 10, "42.0")),
        (SRUN | {"WORLD_SIZE": "10"}, (0, 10, "42.0")),
        (SRUN | {"WORLD_SIZE": "10", "RANK": "0"}, (0, 10, "42.0")),
    ],
)
def test_the_innermost_launcher_gives_rank_size_and_job(variables, expected):
    launch = place(variables | MEET)
    assert (launch.rank, launch.size, launch.job) == expected


def test_torchrun_inside_a_slurm_job():
    assert place(SRUN | TORCHRUN).rank == 3


def test_arguments_come_before_any_variable_even_a_bad_one():
    bad = {"TRIO_COLLECTIVE_RANK": "x", "TRIO_COLLECTIVE_RENDEZVOUS": "x", "MASTER_PORT": "x"}
    launch = place(TORCHRUN | bad, "there:1", 8, 9)
    assert (launch.rank, launch.size, launch.job) == (8, 9, "")
    assert (launch.rendezvous, launch.master) == (Address("there", 1), None)


def test_what_is_left_out_comes_from_the_launcher():
    assert place(TORCHRUN, rank=0).size == 4
    assert place(TORCHRUN, size=9).rank == 3
    assert place(MEET | {"TRIO_COLLECTIVE_SIZE": "3"}, rank=2).size == 3


def test_torchrun_gives_its_store_unless_there_is_a_rendezvous():
    launch = place(TORCHRUN)
    assert (launch.rendezvous, launch.master) == (None, Address("master", 29500))
    assert launch.agent_serves
    assert place(TORCHRUN | {"MASTER_ADDR": "::1"}).master == Address("::1", 29500)
    assert place(TORCHRUN | MEET).master is None


def test_variables_as_people_type_them():
    typed = {
        "TRIO_COLLECTIVE_RANK": " 01 ",
        "TRIO_COLLECTIVE_SIZE": "2\n",
        "TRIO_COLLECTIVE_RENDEZVOUS": " TCP://NODE0:29400 ",
    }
    assert place(typed) == place(OURS | MEET)
    assert place(dict.fromkeys(typed, " ") | TORCHRUN) == place(TORCHRUN)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("node7", "node7"),
        ("b,a", "b"),
        ("gpu[08-11,20],cpu1", "gpu08"),
        ("cpu1,gpu[08-11,20]", "cpu1"),
        ("rack[3,5]n[07-09]-ib", "rack3n07-ib"),
    ],
)
def test_a_slurm_step_meets_on_its_first_node(nodes, first):
    assert place(SRUN | {"SLURM_STEP_NODELIST": nodes}).rendezvous.host == first


def test_steps_of_neighbouring_jobs_have_ports_of_their_own_below_the_kernels():
    ports = {
        place(SRUN | {"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)}).rendezvous.port
        for job in range(9_000_000, 9_000_050)
        for step in range(50)
    }
    assert len(ports) == 50 * 50
    assert all(1024 <= port < 29400 for port in ports)


@pytest.mark.parametrize(
    "variables",
    [PMI2, SRUN | {"WORLD_SIZE": "10"}],
    ids=["pmi2", "torch's size"],
)
def test_a_slurm_step_is_itself_whatever_else_its_script_exports(variables):
    assert place(variables) == place(SRUN)


def test_slurms_numbers_as_arguments_get_the_steps_address_and_identity():
    launch = place(SRUN, rank=0, size=10)
    assert (launch.rendezvous, launch.job) == (place(SRUN).rendezvous, "42.0")
    with pytest.raises(ValueError, match="there is no address"):
        place(SRUN, rank=1, size=10)


def test_an_address_that_is_set_goes_before_the_steps():
    assert place(SRUN | MEET).rendezvous == Address("node0", 29400)
    launch = place(SRUN | MASTER)
    assert (launch.master or launch.rendezvous, launch.job) == (Address("master", 29500), "42.0")


@seeds(3)
async def test_two_steps_of_one_job_on_the_same_nodes_meet_only_themselves():
    def task(step, rank):
        own = {"SLURM_STEP_ID": step, "SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": "2"}
        variables = SRUN | own | {"SLURM_STEP_NODELIST": "rank[0-2]"}
        return member(by_rendezvous, None, None, at=None, variables=variables)

    leaders, of_step_1, of_step_0 = await run_hosts(
        lambda: on_one_host([task("0", "0"), task("1", "0")]), task("1", "1"), task("0", "1")
    )
    assert_formed([leaders[0], of_step_0], hosts=[0, 2])
    assert_formed([leaders[1], of_step_1], hosts=[0, 1])


@seeds(1)
async def test_without_torch_the_ranks_meet_at_master_addr_itself(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    variables = dict(zip(MASTER, RENDEZVOUS.split(":"), strict=True))
    assert_formed(await run_hosts(*members(by_rendezvous, 3, at=None, variables=variables)))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("TRIO_COLLECTIVE_TLS_CERT", "TLS_CERTIFICATE"),
        ("TRIO_COLLECTIVE_SECERT", "SECRET"),
        ("trio_collective_shared_memory", "SHARED_MEMORY"),
        ("TRIO_COLLECTIVE_SECRET", None),
        ("TRIO_COLLECTIVE_SERVICE_HOST", None),
    ],
)
async def test_a_misspelt_variable_is_logged(typed, meant, caplog):
    with launched_with({typed: "1"}):
        async with join_mesh(rank=0, size=1):
            pass
    expected = [f"{typed} is ignored: did you mean TRIO_COLLECTIVE_{meant}?"] if meant else []
    assert caplog.messages == expected


def test_a_plain_with_says_what_to_write():
    with pytest.raises(TypeError, match="use `async with`"), join_mesh():
        pass


def test_placement_needs_a_launcher_but_no_address():
    with launched_with(HYDRA):
        assert placement() == Placement(rank=7, size=8)
    with launched_with({}), pytest.raises(ValueError, match="no launcher started it"):
        placement()


async def test_placement_in_a_cluster_is_each_ranks_own():
    async def main():
        return placement()

    async with open_cluster(3) as cluster:
        cluster.start(main)
        assert await values_of(cluster) == [Placement(rank, 3) for rank in range(3)]


@pytest.mark.parametrize(
    ("variables", "arguments", "ending"),
    [
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, {}, " (launcher: Slurm)"),
        (TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"}, {}, " (launcher: torchrun)"),
        (TORCHRUN, {"rank": 0, "size": 1}, ""),
    ],
)
async def test_the_log_says_which_launcher_was_found(variables, arguments, ending, caplog):
    caplog.set_level(logging.INFO, "trio_collective")
    with launched_with(variables):
        async with join_mesh(**arguments):
            assert caplog.messages == [f"rank 0 of 1 is connected{ending}"]


@seeds(1)
async def test_the_rust_wire_does_without_a_launchers_secret_but_refuses_the_users():
    def join_with(variables):
        settings = Settings(wire=Wire.TS_COLLECTIVE)
        return run_hosts(*members(by_rendezvous, 2, settings=settings, variables=variables))

    users = {"TRIO_COLLECTIVE_SECRET": "mine"}
    unasked = launch_variables(0, 2, "", "made up")
    nested = launch_variables(0, 2, "", "made up again", unasked)
    replacing = launch_variables(0, 2, "", "made up", users)
    for variables in (unasked, nested):
        assert_formed(await join_with(variables))
    for variables in (users, replacing, unasked | users):
        with pytest.raises(ValueError, match=r"TRIO_COLLECTIVE_SECRET is set, but Wire\.TS_COLL"):
            await join_with(variables)


def test_a_lone_rank_needs_no_address():
    launch = place({}, rank=0, size=1)
    assert (launch.rendezvous, launch.master) == (None, None)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "no launcher started it: use `trio-collective run"),
        (SBATCH | MEET, "start the program with srun"),
        (SALLOC | MEET, "start the program with srun"),
        (HYDRA, "mpiexec gives no address .* set TRIO_COLLECTIVE_RENDEZVOUS"),
        (SALLOC | {"SLURM_STEP_ID": "-6"}, "start the program with srun"),
        (SRUN | {"SLURMD_NODENAME": "n2"}, "rank 0 is on n2, .* first node, n1: set TRIO_COLL"),
        (SRUN | {"SLURM_STEP_NODELIST": "n[1"}, "first node in SLURM_STEP_NODELIST"),
        (SRUN | {"WORLD_SIZE": "3"}, "WORLD_SIZE is set but RANK is not"),
        (SRUN | OPEN_MPI, "Open MPI gives no address"),
        (TORCHRUN | {"MASTER_ADDR": ""}, "set TRIO_COLLECTIVE_RENDEZVOUS"),
        (SRUN | {"RANK": "1"}, "RANK is set but WORLD_SIZE is not"),
        (TORCHRUN | {"TRIO_COLLECTIVE_SIZE": "4"}, "but TRIO_COLLECTIVE_RANK is not"),
        (SRUN | {"SLURM_PROCID": ""}, "but SLURM_PROCID is not"),
        (TORCHRUN | {"MASTER_PORT": ""}, "but MASTER_PORT is not"),
        (TORCHRUN | {"MASTER_PORT": "0"}, "MASTER_PORT is 0"),
        (TORCHRUN | {"MASTER_ADDR": "a b"}, "MASTER_ADDR is 'a b'"),
        (TORCHRUN | {"RANK": "1_0"}, "RANK is '1_0', but must be a whole number"),
        (TORCHRUN | {"RANK": "-1"}, "RANK is -1, but must be from 0 to 3"),
        (TORCHRUN | {"RANK": "4"}, "RANK is 4, .* since WORLD_SIZE is 4"),
        (TORCHRUN | {"WORLD_SIZE": "0"}, "WORLD_SIZE is 0, but must be from 1 to 4096"),
        (TORCHRUN | {"WORLD_SIZE": "4097"}, "WORLD_SIZE is 4097"),
        (OURS | {"TRIO_COLLECTIVE_RENDEZVOUS": "node0"}, "_RENDEZVOUS is 'node0': it has no port"),
    ],
)
def test_a_bad_environment_is_refused_by_name(variables, message):
    with pytest.raises(ValueError, match=message):
        place(variables)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (("a:1", "0", 2), TypeError, "rank must be an int, not '0'"),
        (("a:1", True, 2), TypeError, "rank must be an int, not True"),
        (("a:1", 0, 2.0), TypeError, "size must be an int, not 2.0"),
        ((("a", 1), 0, 2), TypeError, "rendezvous must be a string"),
        (("a:1", 2, 2), ValueError, "rank is 2, but must be from 0 to 1"),
        (("a:1", 0, None), ValueError, "cannot tell this process's size"),
        ((None, 0, 2), ValueError, "there is no address"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, kind, message):
    with pytest.raises(kind, match=message):
        place({}, *arguments)
