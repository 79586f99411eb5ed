"""The messages on the troubleshooting page are what these scenarios really produce."""

import asyncio
from fractions import Fraction
from pathlib import Path

import pytest
import trio

from trio_collective import CollectiveErrorGroup, Reduce, causes, join_mesh, join_team
from trio_collective._core.wire import hello
from trio_collective.testing import FakeNetwork, open_cluster, simulated

PAGE = Path(__file__).parents[2] / "docs/troubleshooting.md"


async def keep_rank_1_out_of_it(mesh):
    """Otherwise it could be the first to meet a mismatch, and the message would be its own."""
    if mesh.rank == 1:
        await trio.sleep_forever()


async def out_of_step(mesh, cluster, network):
    await mesh.world.barrier()
    await keep_rank_1_out_of_it(mesh)
    if mesh.rank == 2:
        await mesh.world.broadcast(b"", root=2)
    else:
        await mesh.world.all_reduce([1, 2, 3], Reduce.MAX)


async def different_lengths(mesh, cluster, network):
    await keep_rank_1_out_of_it(mesh)
    await mesh.world.all_reduce([0] * (4 if mesh.rank == 2 else 2), Reduce.SUM)


async def deadlock(mesh, cluster, network):
    await trio.sleep(0.1 * (2 - mesh.rank))
    if mesh.rank < 2:
        await mesh.world.broadcast(root=1 - mesh.rank)


async def deadline(mesh, cluster, network):
    await mesh.world.all_gather(b"", label="sizes")
    if mesh.rank == 2:
        await trio.sleep_forever()
    with trio.move_on_after(5 + mesh.rank):
        await mesh.world.barrier()


async def stall(mesh, cluster, network):
    await mesh.world.all_gather(b"", label="sizes")
    if mesh.rank == 2:
        await trio.sleep(100)
    await mesh.world.barrier()


async def finished_early(mesh, cluster, network):
    if mesh.rank == 0:
        await mesh.world.broadcast(root=2)


async def killed(mesh, cluster, network):
    await trio.sleep(1)
    if mesh.rank == 0:
        cluster.crash(2)
    await trio.sleep_forever()


async def unplugged(mesh, cluster, network):
    await trio.sleep(1)
    if mesh.rank == 0:
        network.partition(2, [0, 1])
    await trio.sleep_forever()


async def rank_0s_message(scenario, ranks=None):
    network = FakeNetwork()

    async def main():
        async with join_mesh() as mesh:
            await scenario(mesh, cluster, network)

    async with open_cluster(3, network=network) as cluster:
        cluster.start(main, ranks=ranks)
        error = (await cluster.outcomes())[0].error
    return str(causes(error)[0]) if isinstance(error, CollectiveErrorGroup) else error


def assert_shown(message):
    assert f"```text\n{message}\n```" in PAGE.read_text(), f"\n{message}"


@pytest.mark.parametrize(
    "scenario",
    [out_of_step, different_lengths, deadlock, deadline, finished_early, killed, unplugged],
)
@pytest.mark.trio(run=simulated(range(10)))
async def test_error_is_shown_as_it_is(scenario):
    assert_shown(await rank_0s_message(scenario))


async def test_connect_timeout_is_shown_as_it_is(autojump_clock):
    assert_shown(await rank_0s_message(stall, ranks=[0, 1]))


async def test_a_slow_start_is_shown_as_it_is(autojump_clock, caplog):
    await rank_0s_message(stall, ranks=[0, 1])
    first, second = sorted(caplog.messages)
    assert_shown(first)
    assert second.startswith("rank 1 has waited 60 s to connect, for rank 0\n")
    assert second.endswith("answers, and its log names who is missing")


async def test_a_slow_start_gives_the_failed_dial(autojump_clock, caplog):
    await rank_0s_message(stall, ranks=[1])
    [message] = caplog.messages
    assert message.startswith("rank 1 has waited 60 s to connect, for rank 0\n")
    assert "refused" in message


async def test_stall_report_is_shown_as_it_is(autojump_clock, caplog):
    assert await rank_0s_message(stall) is None
    assert_shown(min(caplog.messages))


async def test_another_version_is_shown_as_it_is(autojump_clock):
    async def greet_as_version_2(stream):
        await stream.receive_some()
        await stream.send_all(hello.Greeting(2, False, bytes(hello.NONCE_SIZE)).encode())
        await stream.receive_some()

    async def join():
        async with join_mesh("rank0:29400"):
            pass

    async with open_cluster(3) as cluster:
        cluster.start(trio.serve_tcp, greet_as_version_2, 29400, ranks=[0])
        cluster.start(join, ranks=[1])
        await trio.sleep(5)
        cluster.crash(0)
        _, dialler = await cluster.outcomes()
    assert_shown(causes(dialler.error)[0])


async def test_no_quorum_is_shown_as_it_is(autojump_clock):
    async def member(rank):
        async with join_team(voters[rank], voters, timeout=10 + rank) as team:
            await anext(team)

    async with open_cluster(3) as cluster:
        voters = [cluster.address(rank) for rank in range(3)]
        for rank in 0, 1:
            cluster.start(member, rank, ranks=[rank])
        first, _ = await cluster.outcomes()
    assert_shown(causes(first.error)[0])


async def test_a_refused_object_is_shown_as_it_is(autojump_clock):
    async def send_a_fraction(mesh, cluster, network):
        await mesh.world.broadcast_object(Fraction(1, 3))

    assert_shown(await rank_0s_message(send_a_fraction))


def test_joining_under_asyncio_is_shown_as_it_is():
    async def main():
        async with join_mesh():
            pass

    with pytest.raises(RuntimeError) as refusal:
        asyncio.run(main())
    assert_shown(refusal.value)
