"""Deciding the fate of single packets, on trio's own fake network.

A packet's `source.port` and `destination.port` are 10000 plus the rank. Dropping every packet
between two ranks for `Settings.liveness` seconds gives `PeerLost`. The network is enabled for the
call, so calls that overlap must share one. Its keepalive packets keep the run awake, so a test that
can never finish is noticed only with `Settings(liveness=math.inf)`.
"""

import random

from trio.testing._fake_net import FakeNet

from trio_collective import Reduce
from trio_collective.testing import run_ranks


async def total(mesh):
    return await mesh.world.all_reduce(mesh.rank, Reduce.SUM)


async def test_packets_may_be_lost_or_repeated(autojump_clock):
    net, luck = FakeNet(), random.Random(0)

    def route_packet(packet):
        for _ in range(luck.choice([0, 1, 1, 1, 2])):
            net.deliver_packet(packet)

    net.route_packet = route_packet
    assert await run_ranks(4, total, network=net) == [6, 6, 6, 6]
