"""Ranks that start early, late or never, and ranks that disagree."""

import math
from unittest import mock

import pytest
import trio
import trio.lowlevel

from trio_collective import (
    ConnectTimeout,
    HandshakeError,
    Listener,
    PeerClosed,
    Settings,
    Wire,
    open_mesh,
)
from trio_collective._core.engine.engine import Engine
from trio_collective._core.wire import hello
from trio_collective.testing import FakeNetwork, open_cluster

from .support import (
    PORT,
    assert_formed,
    both_openers,
    by_addresses,
    by_rendezvous,
    call,
    ip,
    jittery,
    member,
    members,
    read_to_end,
    run_hosts,
    seeds,
    take_part,
    values_of,
)

TS = Settings(wire=Wire.TS_COLLECTIVE)


@both_openers
@pytest.mark.parametrize(
    "starts", [(0, 3, 6), (0, 6, 3), (3, 0, 6), (3, 6, 0), (6, 0, 3), (6, 3, 0)]
)
@seeds(2)
async def test_ranks_start_in_any_order_and_none_enters_before_the_last(opener, starts):
    results = await run_hosts(*(member(opener, r, 3, after=at) for r, at in enumerate(starts)))
    assert_formed(results)
    assert all(6 < result.at < 8 for result in results)


@both_openers
@seeds(3)
async def test_entering_waits_until_every_pair_is_connected(opener):
    network = jittery()

    async def keep_two_apart():
        network.partition(1, 2)
        await trio.sleep(25)
        network.heal()

    *results, _ = await run_hosts(*members(opener, 3), keep_two_apart, network=network)
    assert_formed(results)
    assert results[0].at > 25


@both_openers
@pytest.mark.parametrize("settings", [None, TS], ids=["native", "ts"])
@pytest.mark.parametrize("size", [1, 2, 7])
@seeds(2)
async def test_a_mesh_forms_through_tiny_buffers(opener, settings, size):
    async def main(rank):
        async with opener(rank, size, settings=settings) as mesh:
            return await mesh.world.all_gather(bytes([rank]))

    mains = [lambda rank=rank: main(rank) for rank in range(size)]
    results = await run_hosts(*mains, network=FakeNetwork(buffer_size=16))
    assert results == [[bytes([rank]) for rank in range(size)]] * size


@both_openers
@pytest.mark.parametrize("late", [0, 1])
@seeds(1)
async def test_an_infinite_timeout_outlasts_the_default(opener, late):
    mains = [member(opener, r, 2, after=400 * (r == late), timeout=math.inf) for r in range(2)]
    assert_formed(await run_hosts(*mains))


@seeds(2)
async def test_a_rank_may_bind_long_before_it_opens_the_mesh():
    async def slow():
        listener = await Listener.bind(ip(0), PORT)
        await trio.sleep(95)
        return await take_part(open_mesh(0, listener, [listener.address, f"{ip(1)}:{PORT}"]))

    assert_formed(await run_hosts(slow, member(by_addresses, 1, 2)))


@both_openers
@pytest.mark.parametrize(
    "timeouts", [(9, 9, 9), (5, 9, 9), (9, 5, 7), (9, 8.99, 8.98), (8.99, 9, 9)], ids=str
)
@pytest.mark.parametrize("latency", [0, (0.001, 0.02)], ids=["near", "far"])
@seeds(8)
async def test_every_timeout_names_the_rank_that_never_started(opener, timeouts, latency):
    mains = [member(opener, rank, 4, timeout=timeout) for rank, timeout in enumerate(timeouts)]
    results = await run_hosts(*mains, network=FakeNetwork(latency=latency))
    for result, timeout in zip(results, timeouts, strict=True):
        assert result.cause(ConnectTimeout).missing == (3,)
        assert str(result.cause(ConnectTimeout)).startswith("rank 3 did not connect in time")
        assert min(timeouts) <= result.at <= timeout + 1.5


@both_openers
@seeds(20)
async def test_without_rank_0_the_timeout_says_how_dialling_it_failed(opener):
    slow = FakeNetwork(latency=(0.1, 0.3))
    _, *results = await run_hosts(
        trio.lowlevel.checkpoint, *members(opener, 3, timeout=9)[1:], network=slow
    )
    for result in results:
        assert result.cause(ConnectTimeout).missing == (0,)
        assert f"at {ip(0)}:{PORT}: " in str(result.cause(ConnectTimeout))
        assert "refused" in str(result.cause(ConnectTimeout))


@both_openers
@seeds(3)
async def test_two_ranks_that_cannot_reach_each_other_are_named(opener):
    network = jittery()

    async def cut():
        network.partition(1, 2)

    *results, _ = await run_hosts(*members(opener, 3, timeout=9), cut, network=network)
    missing = [result.cause(ConnectTimeout).missing for result in results]
    assert all(ranks and set(ranks) <= {1, 2} for ranks in missing)


@both_openers
@seeds(10)
async def test_two_live_claims_to_one_rank_are_both_named(opener):
    results = await run_hosts(*members(opener, 3)[:2], member(opener, 1, 3))
    for result in results:
        text = str(result.cause(HandshakeError))
        assert "two processes claim one rank" in text
        assert "rank 1 (rank1, pid " in text
        assert "rank 1 (rank2, pid " in text
        assert result.at < 3


@both_openers
@seeds(10)
async def test_a_different_size_is_told_to_all_with_both_claims(opener):
    results = await run_hosts(*members(opener, 4)[:2], member(opener, 2, 5, after=1))
    for result in results:
        text = str(result.cause(HandshakeError))
        assert text.startswith("rank 2 (rank2, pid ")
        assert "has 5 ranks" in text
        assert text.endswith("says 4")


@seeds(5)
async def test_addresses_in_the_wrong_order_are_a_handshake_error():
    swapped = [f"{ip(host)}:{PORT}" for host in (1, 0, 2)]
    results = await run_hosts(
        *members(by_addresses, 3)[:2], member(by_addresses, 2, 3, after=1, addresses=swapped)
    )
    for result in results:
        assert "the same addresses, in rank order" in str(result.cause(HandshakeError))


def greeting_of_the_next_version():
    return hello.Greeting(hello.VERSION + 1, False, bytes(hello.NONCE_SIZE)).encode()


def assert_names_both_versions(result, kind=HandshakeError):
    assert (
        f"version {hello.VERSION + 1} of the native wire, and this rank version {hello.VERSION}"
    ) in str(result.cause(kind))


@both_openers
@seeds(2)
async def test_an_acceptor_names_both_versions_and_tells_the_caller_its_own(opener):
    async def newer():
        async with await call() as stream:
            await stream.send_all(greeting_of_the_next_version())
            return hello.Greeting.decode(await read_to_end(stream))

    result, answer = await run_hosts(member(opener, 0, 2, timeout=5), newer)
    assert_names_both_versions(result, ConnectTimeout)
    assert answer.version == hello.VERSION


@both_openers
@seeds(2)
async def test_a_dialler_names_both_versions(opener):
    async def newer():
        [listener] = await trio.open_tcp_listeners(PORT, host=ip(0))
        async with listener, await listener.accept() as stream:
            await stream.send_all(greeting_of_the_next_version())
            return hello.Greeting.decode(await read_to_end(stream))

    heard, result = await run_hosts(newer, member(opener, 1, 2))
    assert_names_both_versions(result)
    assert heard.version == hello.VERSION


@pytest.mark.parametrize(
    ("opener", "on_ts"), [(by_rendezvous, 0), (by_rendezvous, 1), (by_addresses, 0)]
)
@seeds(3)
async def test_different_wires_are_named_on_both_sides(opener, on_ts):
    mains = [member(opener, r, 2, timeout=5, settings=TS if r == on_ts else None) for r in range(2)]
    acceptor, dialler = await run_hosts(*mains)
    assert "Wire.TS_COLLECTIVE" in str(acceptor.error.exceptions[0])
    assert "Wire.TS_COLLECTIVE" in str(dialler.cause(HandshakeError))


@seeds(3)
async def test_a_dialler_on_the_wire_without_answers_is_named_by_the_acceptor():
    native, ts = await run_hosts(
        member(by_addresses, 0, 2, timeout=5), member(by_addresses, 1, 2, settings=TS)
    )
    assert "Wire.TS_COLLECTIVE, and this rank Wire.NATIVE" in str(native.cause(ConnectTimeout))
    assert ts.cause(PeerClosed).rank == 0


async def until_rank_1_has_its_table():
    attached = trio.Event()
    attach = Engine.attach

    def notice(engine, *arguments):
        attach(engine, *arguments)
        if engine.rank == 1:
            attached.set()

    with mock.patch.object(Engine, "attach", notice):
        await attached.wait()


@seeds(10)
async def test_a_rank_that_dies_as_the_table_goes_out_is_named_by_all():
    # Through small buffers each table takes several round trips, and the last takes longest.
    network = FakeNetwork(latency=(0.001, 0.02), buffer_size=32)
    async with open_cluster(4, network=network) as cluster:
        for rank, main in enumerate(members(by_rendezvous, 4, timeout=20)):
            cluster.start(main, ranks=[rank])
        await until_rank_1_has_its_table()
        cluster.crash(1)
        results = await values_of(cluster)
    assert [result.cause(PeerClosed).rank for result in results] == [1, 1, 1]


@seeds(3)
async def test_the_timeout_holds_while_a_table_cannot_be_sent():
    network = FakeNetwork(latency=0.01, buffer_size=32)
    patient = Settings(liveness=math.inf)
    async with open_cluster(3, network=network) as cluster:
        for rank, main in enumerate(members(by_rendezvous, 3, timeout=20, settings=patient)):
            cluster.start(main, ranks=[rank])
        await until_rank_1_has_its_table()
        network.partition(0, 2)
        results = await values_of(cluster)
    assert results[0].cause(ConnectTimeout).missing == (2,)
    assert all(result.at < 23 for result in results)


@both_openers
@pytest.mark.parametrize(("latency", "timeout"), [(4, 120), ((3, 5), 150), (12, 600)], ids=str)
@seeds(1)
async def test_a_mesh_forms_over_a_very_long_path(opener, latency, timeout):
    mains = members(opener, 3, timeout=timeout, settings=Settings(secret="hush", liveness=100))
    assert_formed(await run_hosts(*mains, network=FakeNetwork(latency=latency)))
