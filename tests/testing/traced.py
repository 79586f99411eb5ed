"""A run with every source of chance in it. As a program, it prints the trace of one seed."""

import trio

from trio_collective import PeerClosed, join_mesh
from trio_collective.testing import FakeNetwork, open_cluster, simulated


async def trace_a_run(network=None):
    trace = []

    async def worker():
        for _ in range(2):
            try:
                async with join_mesh() as mesh:
                    for step in range(20):
                        await mesh.world.all_to_all([bytes(300 * step)] * mesh.size)
                        trace.append((mesh.rank, step, trio.current_time()))
                    return
            except* PeerClosed as failure:
                trace.append(str(failure.exceptions))

    async with open_cluster(3, network=network or new_network()) as cluster:
        cluster.start(worker)
        await cluster.wait_connected()
        await trio.sleep(0.02)
        cluster.restart(1)
    return trace


def new_network():
    return FakeNetwork(latency=(0.002, 0.01), buffer_size=2000)


if __name__ == "__main__":
    print(simulated(range(100))(trace_a_run))
