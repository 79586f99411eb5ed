"""`check` between network namespaces, with no setting for the interface."""

import contextlib

import pytest

from .. import namespaces
from .support import CLI, assert_passed, complete, find_launcher, finish, python, started

hosts = namespaces.hosts

CHECK = (*CLI, "check", "--timeout", "40")


def check_on(placement, rendezvous):
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, host in enumerate(placement):
            variables = {
                "TRIO_COLLECTIVE_RANK": str(rank),
                "TRIO_COLLECTIVE_SIZE": str(len(placement)),
                "TRIO_COLLECTIVE_RENDEZVOUS": rendezvous,
                "TRIO_COLLECTIVE_SECRET": "sesame",
            }
            command = host.command(*CHECK)
            processes.append(stack.enter_context(started(command, variables)))
        results = [finish(process) for process in processes]
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * len(results)
    assert_passed(results[0], len(placement))


@pytest.mark.parametrize("by", ["address", "name"])
def test_check_across_three_hosts(hosts, by):
    check_on(hosts, f"{getattr(hosts[0], by)}:29400")


def name_hosts_as_debian_does(hosts):
    for host in hosts:
        host.write_hosts_file({h.name: "127.0.1.1" if h is host else h.address for h in hosts})
    look_up = python("import socket; print(socket.gethostbyname(socket.gethostname()))")
    assert complete(hosts[0].command(*look_up)).stdout == "127.0.1.1\n"


@pytest.mark.parametrize("layout", [[0, 0, 1, 2], [0, 1, 2, 0]])
def test_c5_each_hosts_own_name_resolves_to_127_0_1_1(hosts, layout):
    name_hosts_as_debian_does(hosts)
    check_on([hosts[index] for index in layout], "host0:29400")


def test_c5_under_torchrun_on_two_hosts(hosts):
    name_hosts_as_debian_does(hosts)
    torchrun = [find_launcher("torchrun"), "--nnodes=2", "--master-addr=host0", "--no-python"]
    with (
        started(
            hosts[0].command(*torchrun, "--node-rank=0", "--nproc-per-node=2", *CHECK)
        ) as first,
        started(hosts[1].command(*torchrun, "--node-rank=1", *CHECK)) as second,
    ):
        assert_passed(finish(first), 3)
        assert finish(second).returncode == 0


def test_an_unplugged_host_is_silent_until_it_is_plugged_in(hosts):
    def knock(patience):
        source = f"import socket; socket.create_connection(('host1', 29400), {patience})"
        return complete(hosts[0].command(*python(source))).stderr

    assert "ConnectionRefusedError" in knock(30)
    hosts[1].unplug()
    assert "TimeoutError" in knock(0.2)
    hosts[1].plug()
    assert "ConnectionRefusedError" in knock(30)
