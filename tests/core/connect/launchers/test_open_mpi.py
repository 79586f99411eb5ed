"""Real Open MPI, started on host0, with ranks on host1 and host2."""

import shlex

import pytest

from ....cli.support import assert_passed, complete
from .machines import INSTALLED, open_machines
from .programs import CHECK, GATHER_HOSTS, program

VERSIONS = {"4": "mpiexec.openmpi", "5": INSTALLED / "openmpi5/bin/mpiexec"}


def write_stand_in_for_ssh(path, machines):
    """Like ssh, it passes on no variables."""
    cases = "".join(
        f'{machine.name}) exec env -i PATH="$PATH" HOME="$HOME" '
        f'{shlex.join(machine.command("sh", "-c"))} "$*";;\n'
        for machine in machines
    )
    path.write_text(f"#!/bin/sh\nhost=$1\nshift\ncase $host in\n{cases}esac\nexit 255\n")
    path.chmod(0o755)


@pytest.fixture(scope="module", params=VERSIONS)
def mpiexec(request, tmp_path_factory):
    agent = tmp_path_factory.mktemp("open-mpi") / "agent"
    options = ["--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", agent]

    def run(hosts, command, **variables):
        exports = [word for name in variables for word in ("-x", name)]
        launch = (VERSIONS[request.param], *options, "--host", hosts, *exports)
        return complete(machines[0].command(*launch, *command), variables)

    with open_machines(3) as machines:
        write_stand_in_for_ssh(agent, machines)
        yield run


def test_check_on_two_nodes(mpiexec):
    variables = {"TRIO_COLLECTIVE_RENDEZVOUS": "host1:29400", "TRIO_COLLECTIVE_SECRET": "sesame"}
    assert_passed(mpiexec("host1:2,host2:1", CHECK, **variables), 3)


def test_without_an_address_it_says_what_to_set(mpiexec):
    result = mpiexec("host1,host2", GATHER_HOSTS)
    assert result.returncode != 0
    assert "set TRIO_COLLECTIVE_RENDEZVOUS" in result.stderr


def test_rank_0_says_that_the_address_of_mpiexecs_node_is_not_its_own(mpiexec):
    # mpiexec ends the others when one fails, so rank 0 must be the first to give up.
    command = program("trio.run(gather, 0, 1 if socket.gethostname() == 'host1' else 60)")
    result = mpiexec("host1,host2", command, TRIO_COLLECTIVE_RENDEZVOUS="host0:29400")
    assert result.returncode != 0
    assert "not an address of its own machine" in result.stderr
