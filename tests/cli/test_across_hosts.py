"""Meshes between network namespaces."""

import contextlib

import pytest
import trustme

from .. import namespaces
from .support import (
    CLI,
    assert_passed,
    complete,
    find_launcher,
    finish,
    python,
    read_lines,
    started,
)

hosts = namespaces.hosts

CHECK = (*CLI, "check", "--timeout", "40")


@contextlib.contextmanager
def ranks_on(placement, command, rendezvous="host0:29400", **variables):
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, host in enumerate(placement):
            place = {
                "TRIO_COLLECTIVE_RANK": str(rank),
                "TRIO_COLLECTIVE_SIZE": str(len(placement)),
                "TRIO_COLLECTIVE_RENDEZVOUS": rendezvous,
                "TRIO_COLLECTIVE_SECRET": "sesame",
            }
            process = started(host.command(*command), place | variables)
            processes.append(stack.enter_context(process))
        yield processes


def check_on(placement, rendezvous, **variables):
    with ranks_on(placement, CHECK, rendezvous, **variables) as processes:
        results = [finish(process) for process in processes]
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * len(results)
    assert_passed(results[0], len(placement))


@pytest.mark.parametrize("by", [pytest.param("address", marks=pytest.mark.long), "name"])
def test_check_across_three_hosts(hosts, by):
    check_on(hosts, f"{getattr(hosts[0], by)}:29400")


def name_hosts_as_debian_does(hosts):
    for host in hosts:
        host.write_hosts_file({h.name: "127.0.1.1" if h is host else h.address for h in hosts})
    look_up = python("import socket; print(socket.gethostbyname(socket.gethostname()))")
    assert complete(hosts[0].command(*look_up)).stdout == "127.0.1.1\n"


@pytest.mark.long
@pytest.mark.parametrize("layout", [[0, 0, 1, 2], [0, 1, 2, 0]])
def test_each_hosts_own_name_resolves_to_127_0_1_1(hosts, layout):
    name_hosts_as_debian_does(hosts)
    check_on([hosts[index] for index in layout], "host0:29400")


@pytest.mark.long
@pytest.mark.parametrize("master", ["host0", "localhost"])
def test_torchrun_on_two_hosts_whatever_the_first_calls_itself(hosts, master):
    name_hosts_as_debian_does(hosts)
    torchrun = [find_launcher("torchrun"), "--nnodes=2", "--no-python"]
    on_first = [f"--master-addr={master}", "--node-rank=0", "--nproc-per-node=2"]
    on_second = ["--master-addr=host0", "--node-rank=1"]
    with (
        started(hosts[0].command(*torchrun, *on_first, *CHECK)) as first,
        started(hosts[1].command(*torchrun, *on_second, *CHECK)) as second,
    ):
        assert_passed(finish(first), 3)
        assert finish(second).returncode == 0


STAY = """
import trio
from trio_collective import causes, join_mesh

async def main():
    async with join_mesh(timeout=90, {options}) as mesh:
        await mesh.world.barrier()
        print(*[peer.link for peer in mesh.statistics().peers.values()], flush=True)
        await trio.sleep_forever()

try:
    trio.run(main)
except ExceptionGroup as group:
    print(type(causes(group)[0]).__name__, causes(group)[0])
"""


def test_a_rank_that_binds_loopback_is_named_at_once(hosts):
    options = "bind='127.0.0.1' if rank == 1 else None"
    with ranks_on(hosts, python(STAY.format(options=options))) as processes:
        told = [finish(process, deadline=60).stdout for process in processes]
    assert all("on rank 1, pass bind=" in each for each in told), told


def test_the_interface_variable_moves_every_link_to_that_network(hosts):
    hosts[0].connect_directly(hosts[1], "fast0", ["198.51.100.1/24", "198.51.100.2/24"])
    variables = {"TRIO_COLLECTIVE_INTERFACE": "fast0", "TRIO_COLLECTIVE_SHARED_MEMORY": "0"}
    placement = [hosts[0], hosts[1], hosts[0]]
    with ranks_on(placement, python(STAY.format(options="")), **variables) as processes:
        assert [read_lines(process, 1) for process in processes] == [["tcp tcp"]] * 3
        listing = complete(hosts[1].command("ss", "-Htn", "state", "established")).stdout
    peers = [line.split()[-1].partition(":")[0] for line in listing.splitlines()]
    assert peers == ["198.51.100.1"] * 2


@pytest.fixture
def tls(tmp_path):
    """The variables for mutual TLS, with no secret beside it."""
    authority = trustme.CA()
    member = authority.issue_cert("member")
    files = {
        "CERTIFICATE": member.cert_chain_pems[0],
        "KEY": member.private_key_pem,
        "AUTHORITY": authority.cert_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    paths = {f"TRIO_COLLECTIVE_TLS_{name}": str(tmp_path / name) for name in files}
    return paths | {"TRIO_COLLECTIVE_SECRET": ""}


def test_check_with_mutual_tls_across_two_hosts(hosts, tls):
    check_on([hosts[0], hosts[1], hosts[1]], "host0:29400", **tls)


def test_the_variables_put_tls_on_the_link(hosts, tls):
    with ranks_on(hosts[:2], python(STAY.format(options="")), **tls) as processes:
        assert [read_lines(process, 1) for process in processes] == [["tls"], ["tls"]]


def test_an_unplugged_host_is_silent_until_it_is_plugged_in(hosts):
    def knock(patience):
        source = f"import socket; socket.create_connection(('host1', 29400), {patience})"
        return complete(hosts[0].command(*python(source))).stderr

    assert "ConnectionRefusedError" in knock(30)
    hosts[1].unplug()
    assert "TimeoutError" in knock(0.2)
    hosts[1].plug()
    assert "ConnectionRefusedError" in knock(30)
