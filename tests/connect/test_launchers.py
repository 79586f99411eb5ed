import importlib.util
import socket
import subprocess
import sys

import pytest
import trio

from trio_collective._connect.address import Address
from trio_collective._connect.launchers import find_launch
from trio_collective._connect.stores import MasterKey
from trio_collective._connect.variables import environment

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
SRUN = SBATCH | {"SLURM_STEP_NUM_TASKS": "10", "SLURM_STEP_ID": "0"}
SALLOC = SBATCH | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_ID": "4294967290"}


def place(variables, rendezvous=None, rank=None, size=None):
    token = environment.set(variables)
    try:
        return find_launch(rendezvous, rank, size)
    finally:
        environment.reset(token)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN | HYDRA | OPEN_MPI | TORCHRUN | OURS, (1, 2, "")),
        (SRUN | HYDRA | OPEN_MPI | TORCHRUN, (3, 4, "run")),
        (SRUN | HYDRA | OPEN_MPI, (5, 6, "space")),
        (SRUN | HYDRA, (7, 8, "")),
        (SRUN, (0, 10, "42")),
    ],
)
def test_the_innermost_launcher_gives_rank_size_and_job(variables, expected):
    placement = place(variables | MEET)
    assert (placement.rank, placement.size, placement.job) == expected


def test_torchrun_inside_a_slurm_job():
    assert place(SRUN | TORCHRUN).rank == 3


def test_arguments_come_before_any_variable_even_a_bad_one():
    bad = {"TRIO_COLLECTIVE_RANK": "x", "TRIO_COLLECTIVE_RENDEZVOUS": "x", "MASTER_PORT": "x"}
    placement = place(TORCHRUN | bad, "there:1", 8, 9)
    assert (placement.rank, placement.size, placement.job) == (8, 9, "")
    assert (placement.rendezvous, placement.store) == (Address("there", 1), None)


def test_what_is_left_out_comes_from_the_launcher():
    assert place(TORCHRUN, rank=0).size == 4
    assert place(TORCHRUN, size=9).rank == 3
    assert place(MEET | {"TRIO_COLLECTIVE_SIZE": "3"}, rank=2).size == 3


def test_torchrun_gives_its_store_unless_there_is_a_rendezvous():
    placement = place(TORCHRUN)
    assert (placement.rendezvous, placement.store) == (None, Address("master", 29500))
    assert placement.store_is_agents
    assert not place(TORCHRUN | {"TORCHELASTIC_USE_AGENT_STORE": "False"}).store_is_agents
    assert place(TORCHRUN | {"MASTER_ADDR": "::1"}).store == Address("::1", 29500)
    assert place(TORCHRUN | MEET).store is None


def test_variables_as_people_type_them():
    typed = {
        "TRIO_COLLECTIVE_RANK": " 01 ",
        "TRIO_COLLECTIVE_SIZE": "2\n",
        "TRIO_COLLECTIVE_RENDEZVOUS": " TCP://NODE0:29400 ",
        "TRIO_COLLECTIVE_SECRET": "Sesame\n",
    }
    assert place(typed) == place(OURS | MEET | {"TRIO_COLLECTIVE_SECRET": "Sesame"})
    assert place(dict.fromkeys(typed, " ") | TORCHRUN) == place(TORCHRUN)


def test_the_secret_is_read_but_not_shown():
    placement = place(TORCHRUN | {"TRIO_COLLECTIVE_SECRET": "sesame"})
    assert placement.secret == "sesame"
    assert "sesame" not in repr(placement)


def test_a_lone_rank_needs_no_address():
    placement = place({}, rank=0, size=1)
    assert (placement.rendezvous, placement.store) == (None, None)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "no launcher started it: use `trio-collective run"),
        (SBATCH | MEET, "start the program with srun"),
        (SALLOC | MEET, "start the program with srun"),
        (HYDRA, "mpiexec gives no address .* set TRIO_COLLECTIVE_RENDEZVOUS"),
        (SRUN | {"MASTER_ADDR": "a", "MASTER_PORT": "1"}, "Slurm gives no address"),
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
        (("a:1", "0", 2), TypeError, "rank must be an int, not str"),
        (("a:1", True, 2), TypeError, "rank must be an int, not bool"),
        (("a:1", 0, 2.0), TypeError, "size must be an int, not float"),
        ((("a", 1), 0, 2), TypeError, "rendezvous must be a string"),
        (("a:1", 2, 2), ValueError, "rank is 2, but must be from 0 to 1"),
        (("a:1", 0, None), ValueError, "cannot tell this process's size"),
        ((None, 0, 2), ValueError, "there is no address"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, kind, message):
    with pytest.raises(kind, match=message):
        place({}, *arguments)


async def test_a_store_without_torch_says_what_to_set(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="set TRIO_COLLECTIVE_RENDEZVOUS"):
        await MasterKey(Address("127.0.0.1", 1), "").read()


needs_torch = pytest.mark.skipif(
    importlib.util.find_spec("torch") is None, reason="torch is not installed"
)


@needs_torch
async def test_a_store_that_is_not_there_is_a_silent_oserror(capfd):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match=r"cannot reach torch's store at 127\.0\.0\.1"):
            await MasterKey(Address(*deaf.getsockname()), "").read()
    assert capfd.readouterr() == ("", "")


# In a process of its own, to keep torch and its threads out of this one.
USE_A_STORE = """
import socket, trio
from torch.distributed import TCPStore
from trio_collective._connect.address import Address
from trio_collective._connect.stores import MasterKey

async def main():
    listener = socket.create_server(("127.0.0.1", 0))
    address = Address(*listener.getsockname())
    server = TCPStore(address.host, address.port, is_master=True, wait_for_workers=False,
                      master_listen_fd=listener.detach())
    writer, reader, other = (MasterKey(address, name) for name in ("a", "a", "b"))
    print(await reader.read())
    for value in ("first", "second"):
        await writer.publish(value)
        print(await reader.read(), await other.read())
    writer.close()
    del server
    try:
        await reader.read()
    except OSError:
        print("gone")

    with trio.socket.socket() as mute:
        await mute.bind(("127.0.0.1", 0))
        mute.listen()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(MasterKey(Address(*mute.getsockname()), "").read)
            (await mute.accept())[0].close()
            held, _ = await mute.accept()
            await held.recv(1)
            nursery.cancel_scope.cancel()
        print("cancelled")
        return held.detach()

trio.run(main)
"""


@needs_torch
async def test_a_store_keeps_one_value_per_name_and_prints_nothing():
    result = await trio.run_process(
        [sys.executable, "-c", USE_A_STORE],
        stdin=subprocess.DEVNULL,
        capture_stdout=True,
        capture_stderr=True,
        check=False,
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout == b"None\nfirst None\nsecond None\ngone\ncancelled\n"
