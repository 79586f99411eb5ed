"""Mutual TLS between two network namespaces, until one of them is unplugged."""

import contextlib
import subprocess

import pytest

from ...cli.support import finish, python, read_lines, started
from ...namespaces import open_hosts

trustme = pytest.importorskip("trustme")

RANK = """
import trio
from trio_collective import CollectiveErrorGroup, Settings, causes, join_mesh

async def main():
    # Namespaces share a kernel, so the ranks could otherwise share memory.
    settings = Settings(liveness=2, shared_memory=False)
    async with join_mesh("host0:29400", rank=int(sys.argv[1]), size=2, settings=settings) as mesh:
        ranks = await mesh.world.all_gather_object(mesh.rank)
        print(ranks, mesh.statistics().peers[1 - mesh.rank].link, flush=True)
        await trio.to_thread.run_sync(sys.stdin.readline)
        # Rank 0 is left with data that nobody acknowledges, and rank 1 with a silent line.
        await mesh.world.broadcast(bytes(2**23) if mesh.rank == 0 else None)
        await trio.sleep_forever()

try:
    trio.run(main)
except CollectiveErrorGroup as error:
    print(*((type(cause).__name__, cause.rank) for cause in causes(error)))
"""


def test_a_lost_host_is_found_under_tls(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with open_hosts(2) as hosts, contextlib.ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(hosts):
            own = tmp_path / f"{rank}.pem"
            authority.issue_cert("member").private_key_and_cert_chain_pem.write_to_path(own)
            variables = {
                "TRIO_COLLECTIVE_TLS_CERTIFICATE": own,
                "TRIO_COLLECTIVE_TLS_KEY": own,
                "TRIO_COLLECTIVE_TLS_AUTHORITY": tmp_path / "authority.pem",
            }
            command = host.command(*python(RANK), str(rank))
            ranks.append(stack.enter_context(started(command, variables, stdin=subprocess.PIPE)))
        assert [read_lines(process, 1) for process in ranks] == [["[0, 1] tls"]] * 2
        hosts[1].unplug()
        for process in ranks:
            print(file=process.stdin, flush=True)
        results = [finish(process, deadline=30) for process in ranks]
    assert [(result.stdout, result.stderr) for result in results] == [
        ("('PeerLost', 1)\n", ""),
        ("('PeerLost', 0)\n", ""),
    ]
