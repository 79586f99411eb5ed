import errno
import os
import sys
import traceback

import pytest
import trio
import trio.testing

from trio_collective import (
    CollectiveErrorGroup,
    PeerClosed,
    PeerLost,
    Settings,
    Wire,
    causes,
    join_mesh,
)
from trio_collective.testing import FakeNetwork, Outcome, open_cluster, run_ranks, simulated

from .hosts import fails_with, point_name


async def service():
    async with join_mesh() as mesh:
        await trio.sleep_forever()
    return mesh.rank


async def give(value):
    await trio.lowlevel.checkpoint()
    return value


async def fail(error):
    await trio.lowlevel.checkpoint()
    raise error


def blamed(outcome):
    return [(type(cause), cause.rank) for cause in causes(outcome.error)]


async def test_unchanged_code_finds_its_mesh():
    async def main(word):
        async with join_mesh() as mesh:
            return await mesh.world.all_gather_object((mesh.rank, word))

    async with open_cluster(3) as cluster:
        cluster.start(main, "hi")
        everyone = [(0, "hi"), (1, "hi"), (2, "hi")]
        assert await cluster.outcomes() == [Outcome(r, 0, everyone, None, False) for r in range(3)]


@pytest.mark.trio(run=simulated(range(10)))
async def test_survivors_name_a_crashed_rank():
    async with open_cluster(3, network=FakeNetwork(latency=(0, 0.01))) as cluster:
        cluster.start(service)
        await cluster.wait_connected()
        cluster.crash(1)
        first, crashed, last = await cluster.outcomes()
    assert crashed == Outcome(1, 0, None, None, True)
    assert blamed(first) == blamed(last) == [(PeerClosed, 1)]
    assert "rank1, pid 1002" in str(causes(first.error)[0])


async def test_a_crash_behind_a_partition_is_not_heard(autojump_clock):
    network = FakeNetwork()
    async with open_cluster(2, network=network) as cluster:
        cluster.start(service)
        await cluster.wait_connected()
        network.partition(0, 1)
        cluster.crash(1)
        survivor, _ = await cluster.outcomes()
    assert blamed(survivor) == [(PeerLost, 1)]


@pytest.mark.trio(run=simulated(range(10)))
async def test_a_mesh_forms_again_after_each_restart():
    entered = []

    async def persistent():
        while True:
            try:
                async with join_mesh() as mesh:
                    entered.append(mesh.rank)
                    await trio.sleep_forever()
            except* PeerClosed:
                pass

    async with open_cluster(3, network=FakeNetwork(latency=(0, 0.01))) as cluster:
        cluster.start(persistent)
        for victim in 2, 0, 2:
            await cluster.wait_connected()
            assert sorted(entered) == [0, 1, 2]
            entered.clear()
            cluster.restart(victim)
        for rank in range(3):
            cluster.crash(rank)
        outcomes = await cluster.outcomes()
    starts = [(outcome.rank, outcome.incarnation) for outcome in outcomes]
    assert starts == [(0, 0), (1, 0), (2, 0), (2, 1), (0, 1), (2, 2)]


@pytest.mark.parametrize("unread", [False, True])
async def test_a_crashed_rank_cannot_say_goodbye(unread):
    tried = []

    async def main():
        stream = await trio.open_tcp_stream("test", 80)
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                with pytest.raises(trio.ClosedResourceError):
                    await stream.send_all(b"goodbye")
                with fails_with(errno.ENETDOWN):
                    trio.socket.socket()
            tried.append("both")
            raise KeyError("nobody hears this")

    async with open_cluster(1) as cluster:
        [listener] = await trio.open_tcp_listeners(80)
        cluster.start(main)
        async with listener, await listener.accept() as stream:
            if unread:
                await stream.send_all(b"?")
            await trio.testing.wait_all_tasks_blocked()
            cluster.crash(0)
            assert await cluster.outcomes() == [Outcome(0, 0, None, None, True)]
            if unread:
                with pytest.raises(trio.BrokenResourceError, match="reset"):
                    await stream.receive_some()
            else:
                assert await stream.receive_some() == b""
    assert tried == ["both"]


async def test_a_rank_crashed_at_once_never_runs():
    ran = []

    async def main():
        ran.append(True)

    async with open_cluster(1) as cluster:
        cluster.start(main)
        cluster.crash(0)
    assert not ran


async def test_crashing_a_finished_rank_changes_nothing():
    async with open_cluster(1) as cluster:
        cluster.start(give, 7)
        before = await cluster.outcomes()
        cluster.crash(0)
        assert await cluster.outcomes() == before == [Outcome(0, 0, 7, None, False)]


async def test_sys_exit_ends_only_its_rank():
    async def main(code):
        sys.exit(code)

    async with open_cluster(2) as cluster:
        cluster.start(main, 0, ranks=[0])
        cluster.start(main, 3, ranks=[1])
        clean, failed = await cluster.outcomes()
    assert (clean.error, failed.error.code) == (None, 3)


async def test_a_failure_that_nobody_looked_at_fails_the_test():
    with pytest.raises(ValueError, match=r"raised on rank 0 \(incarnation 1\)"):
        async with open_cluster(1) as cluster:
            cluster.start(fail, KeyError("seen"))
            await cluster.outcomes()
            cluster.start(fail, ValueError("unseen"))


async def test_a_cancelled_block_does_not_hide_one(autojump_clock):
    with pytest.raises(KeyError, match="raised on rank 0"), trio.move_on_after(1):
        async with open_cluster(1) as cluster:
            cluster.start(fail, KeyError())
            await trio.sleep_forever()


async def test_the_survivors_errors_must_be_looked_at_too():
    with pytest.raises(CollectiveErrorGroup, match="raised on rank 0"):
        async with open_cluster(2) as cluster:
            cluster.start(service)
            await cluster.wait_connected()
            cluster.crash(1)


async def test_the_blocks_exception_stops_the_ranks_and_stays_itself():
    with pytest.raises(ZeroDivisionError) as caught:
        async with open_cluster(2) as cluster:
            cluster.start(service)
            await cluster.wait_connected()
            raise ZeroDivisionError
    assert caught.value.__cause__ is None and not hasattr(caught.value, "__notes__")


@pytest.mark.trio(run=simulated(range(8)))
@pytest.mark.parametrize("latency", [0, (0, 0.01)], ids=["at once", "with latency"])
async def test_a_desync_is_shown_with_the_tests_own_connection_error(latency):
    async def serve():
        async with join_mesh() as mesh, trio.open_nursery() as nursery:
            await nursery.start(trio.serve_tcp, trio.aclose_forcefully, 80)
            await trio.sleep(1)
            await (mesh.world.barrier() if mesh.rank else mesh.world.all_gather(b""))

    with pytest.raises(OSError) as caught:
        async with open_cluster(3, network=FakeNetwork(latency=latency)) as cluster:
            cluster.start(serve)
            await cluster.wait_connected()
            await trio.sleep(0.99)
            while True:
                async with await trio.open_tcp_stream("rank0", 80):
                    await trio.sleep(0.002)
    shown = "".join(traceback.format_exception(caught.value))
    assert "Desync" in shown and "barrier()" in shown and "rank0:80" in shown


async def test_a_failed_assertion_shows_what_the_ranks_died_of():
    with pytest.raises(AssertionError, match="rank 0 raised KeyError: 'the reason'"):
        async with open_cluster(1) as cluster:
            cluster.start(fail, KeyError("the reason"))
            [outcome] = await cluster.outcomes()
            assert outcome.value == 7


async def test_wait_connected_does_not_wait_for_a_rank_that_failed_to_start():
    async with open_cluster(2) as cluster:
        cluster.start(service, ranks=[0])
        cluster.start(fail, error := KeyError("typo"), ranks=[1])
        with pytest.raises(RuntimeError, match="rank 1 failed before it connected") as caught:
            await cluster.wait_connected()
        assert caught.value.__cause__ is error
        cluster.crash(0)
        await cluster.outcomes()


async def test_an_address_is_on_its_ranks_host_and_a_name_can_move():
    async def answer(address):
        host, port = address.split(":")
        [listener] = await trio.open_tcp_listeners(int(port), host=host)
        async with listener, await listener.accept() as stream:
            await stream.send_all(host[-1].encode())

    network = FakeNetwork()
    async with open_cluster(2, network=network) as cluster:
        for rank in 1, 0:
            cluster.start(answer, cluster.address(rank), ranks=[rank])
            await trio.testing.wait_all_tasks_blocked()
            point_name(network, "pod", rank)
            async with await trio.open_tcp_stream("pod", 29400) as stream:
                assert int(await stream.receive_some()) == rank
        point_name(network, "pod", None)
        with pytest.raises(trio.socket.gaierror):
            await trio.open_tcp_stream("pod", 29400)


async def test_the_rust_wire_does_without_the_clusters_secret(monkeypatch):
    async def main():
        async with join_mesh(settings=Settings(wire=Wire.TS_COLLECTIVE)) as mesh:
            return await mesh.world.all_gather_object(mesh.rank)

    monkeypatch.setenv("TRIO_COLLECTIVE_SECRET", "the developer's own")
    async with open_cluster(2) as cluster:
        cluster.start(main)
        assert [outcome.value for outcome in await cluster.outcomes()] == [[0, 1]] * 2


async def test_misuse():
    async with open_cluster(2) as cluster:
        with pytest.raises(RuntimeError, match="no rank was started"):
            await cluster.wait_connected()
        with pytest.raises(RuntimeError, match="never started"):
            cluster.restart(0)
        with pytest.raises(ValueError, match="rank 2 is not in a cluster of 2"):
            cluster.start(give, 1, ranks=[0, 2])
        with pytest.raises(ValueError, match="twice"):
            cluster.start(give, 1, ranks=[0, 0])
        with pytest.raises(TypeError, match="ranks"):
            cluster.start(give, 1, ranks=0)
        cluster.start(give, 1, ranks=[1])
        with pytest.raises(RuntimeError, match="rank 1 is already running"):
            cluster.start(give, 1)
        assert [outcome.rank for outcome in await cluster.outcomes()] == [1]
    with pytest.raises(trio.ClosedResourceError):
        cluster.restart(1)


async def test_a_directory_outlasts_restarts_and_goes_with_the_block():
    async def count_starts(rank):
        with open(cluster.directory(rank) / "starts", "a") as file:  # noqa: ASYNC230
            file.write("x")

    async with open_cluster(2) as cluster:
        for rank in 0, 1:
            cluster.start(count_starts, rank, ranks=[rank])
        await cluster.outcomes()
        cluster.restart(1)
        await cluster.outcomes()
        folders = [cluster.directory(rank) for rank in (0, 1)]
        assert [(folder / "starts").read_text() for folder in folders] == ["x", "xx"]
    assert not any(folder.exists() for folder in folders)


async def test_the_fake_network_makes_no_key_in_the_home(tmp_path, monkeypatch):
    async def greet(mesh):
        await mesh.world.barrier()

    async def join(rank):
        async with join_mesh("rank0:5000", rank=rank, size=2) as mesh:
            await greet(mesh)

    monkeypatch.setenv("HOME", str(tmp_path))
    await run_ranks(2, greet)
    async with open_cluster(1) as cluster:
        cluster.start(join, 0)
        await join(1)
    assert os.listdir(tmp_path) == []
