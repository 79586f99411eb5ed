"""Names, interfaces and ports: where ranks listen, and what they tell the others to dial."""

import contextlib

import pytest
import trio

from trio_collective import (
    ConnectTimeout,
    HandshakeError,
    Listener,
    Settings,
    TransportError,
    Wire,
    causes,
    join_mesh,
)
from trio_collective._core.connect.forming import Forming

from .support import (
    PORT,
    RENDEZVOUS,
    assert_formed,
    both_openers,
    by_rendezvous,
    forward,
    ip,
    jittery,
    listening_on,
    member,
    members,
    on_one_host,
    run_hosts,
    seeds,
    take_part,
    this_host,
    use_variables,
)


def forwarder(port, to):
    async def main():
        with trio.move_on_after(10):
            await forward(port, to)

    return main


async def look_at_listeners():
    await trio.sleep(1)
    return [listening_on(host) for host in (0, 1)]


@both_openers
@pytest.mark.parametrize("first", ["refuses", "is silent", "has no route"])
@seeds(2)
async def test_a_name_resolves_late_and_only_its_second_address_works(opener, first):
    network = jittery()
    dud = "127.9.9.9" if first == "has no route" else ip(3)

    def look_up(name):
        return [dud, ip(0)] if trio.current_time() >= 20 else []

    async def other_host():
        if first == "is silent":
            network.partition(3, range(3))

    ranks = members(opener, 3, at=f"leader:{PORT}")
    *results, _ = await run_hosts(*ranks, other_host, network=network, look_up=look_up)
    assert_formed(results)
    assert all(20 <= result.at < 35 for result in results)


@seeds(1)
async def test_a_name_that_never_resolves_is_in_every_timeout():
    for result in await run_hosts(*members(by_rendezvous, 2, at="nowhere:1", timeout=9)):
        assert "nowhere:1: " in str(result.cause(ConnectTimeout))
        assert "not known" in str(result.cause(ConnectTimeout))


@seeds(5)
async def test_each_hosts_own_name_resolves_to_127_0_1_1():
    def look_up(name):
        return ["127.0.1.1" if name == this_host().name else ip(int(name[-1]))]

    mains = members(by_rendezvous, 4, at=f"rank0:{PORT}")
    near, far = await run_hosts(
        lambda: on_one_host(mains[:2]), lambda: on_one_host(mains[2:]), look_up=look_up
    )
    assert_formed(near + far, hosts=[0, 0, 1, 1])


@pytest.mark.parametrize(
    ("options", "host", "port"),
    [
        ({}, ip(1), None),
        ({"bind": "0.0.0.0"}, "0.0.0.0", None),
        ({"bind": "0.0.0.0:5000"}, "0.0.0.0", 5000),
        ({"bind": "rank1:5000"}, ip(1), 5000),
        ({"bind": "rank1:5000-5010"}, ip(1), 5000),
        ({"bind": " 0.0.0.0:5000 - 5010", "advertise": "rank1"}, "0.0.0.0", 5000),
        ({"advertise": "rank1"}, ip(1), None),
        ({"advertise": "rank1:5000"}, ip(1), 5000),
        ({"bind": "0.0.0.0", "advertise": "rank1:5000"}, "0.0.0.0", 5000),
    ],
    ids=str,
)
@seeds(1)
async def test_a_rank_listens_where_it_reached_the_rendezvous_unless_told(options, host, port):
    *results, (leader, [follower]) = await run_hosts(
        member(by_rendezvous, 0, 3),
        member(by_rendezvous, 1, 3, **options),
        member(by_rendezvous, 2, 3, after=2),
        look_at_listeners,
    )
    assert_formed(results)
    assert leader == [(ip(0), PORT)]
    assert follower[0] == host
    assert port in (None, follower[1])


@seeds(2)
async def test_a_rank_is_dialled_through_the_host_and_port_that_it_advertises():
    network = jittery()

    async def gateway():
        network.partition(1, 2)
        await forwarder(6000, (ip(1), 5000))()

    *results, _ = await run_hosts(
        member(by_rendezvous, 0, 3),
        member(by_rendezvous, 1, 3, bind="0.0.0.0:5000", advertise="rank3:6000"),
        member(by_rendezvous, 2, 3),
        gateway,
        network=network,
    )
    assert_formed(results)


@pytest.mark.parametrize(
    ("gateway", "bind", "port"),
    [(ip(3), "0.0.0.0", PORT), (ip(3), f"{ip(0)}:5000", 5000), ("rank3", None, PORT)],
)
@seeds(1)
async def test_the_rendezvous_may_be_forwarded_to_rank_0(gateway, bind, port):
    at = f"{gateway}:{PORT}"
    *results, _ = await run_hosts(
        member(by_rendezvous, 0, 3, at=at, bind=bind),
        *members(by_rendezvous, 3, at=at)[1:],
        forwarder(PORT, (ip(0), port)),
    )
    assert_formed(results)


@seeds(1)
async def test_rank_0_on_the_wrong_machine_is_told_at_once():
    [result] = await run_hosts(member(by_rendezvous, 0, 2, at=f"{ip(5)}:{PORT}"))
    assert f"{ip(5)}:{PORT}, which is not an address of its" in str(result.cause(TransportError))
    assert result.at == 0


@seeds(1)
async def test_rank_0_says_so_if_the_name_that_it_is_looked_for_at_is_another_machines():
    leader, _ = await run_hosts(*members(by_rendezvous, 2, at=f"rank1:{PORT}", timeout=5))
    assert "not an address of its own machine, rank0" in str(leader.cause(ConnectTimeout))


@pytest.mark.parametrize("option", ["bind", "advertise"])
@seeds(3)
async def test_a_rank_on_loopback_that_others_must_dial_is_named_to_all_at_once(option):
    mains = members(by_rendezvous, 4)
    mains[2] = member(by_rendezvous, 2, 4, **{option: "127.0.0.1"})
    for result in await run_hosts(*mains):
        text = str(result.cause(HandshakeError))
        assert text.startswith("rank 2 (rank2, pid") and "on rank 2, pass bind=" in text
        assert result.at < 2


@seeds(2)
async def test_loopback_will_do_for_ranks_that_only_their_own_machine_dials():
    mains = members(by_rendezvous, 3, bind="127.0.0.1")
    leader, others = await run_hosts(mains[0], lambda: on_one_host(mains[1:]))
    assert_formed([leader, *others], hosts=[0, 1, 1])


@seeds(3)
async def test_ranks_on_one_host_share_a_range_of_ports():
    mains = members(by_rendezvous, 4, bind="0.0.0.0:5000-5001")
    late = member(by_rendezvous, 3, 4, after=2, bind="0.0.0.0:5000-5001")
    near, far, (listening, _) = await run_hosts(
        lambda: on_one_host(mains[:3]), late, look_at_listeners
    )
    assert_formed([*near, far], hosts=[0, 0, 0, 1])
    assert listening == [("0.0.0.0", port) for port in (5000, 5001, PORT)]


@seeds(1)
async def test_a_range_with_no_free_port_is_named():
    async def main():
        taken = [await Listener.bind("rank0:5000-5001") for _ in range(2)]
        with pytest.raises(OSError, match="rank0:5000-5001: every port of the range is in use"):
            await Listener.bind("rank0:5000-5001")
        for listener in taken:
            listener.close()
        return [listener.port for listener in taken]

    assert await run_hosts(main) == [[5000, 5001]]


@pytest.mark.parametrize("bind", [ip(5), "nowhere"])
@seeds(1)
async def test_a_bind_that_is_not_this_machines_is_named(bind):
    _, result = await run_hosts(
        member(by_rendezvous, 0, 2, timeout=5), member(by_rendezvous, 1, 2, bind=bind)
    )
    assert f"cannot listen on {bind}" in str(result.cause(TransportError))
    assert result.at < 1


@seeds(1)
async def test_an_advertised_address_that_leads_nowhere_is_in_the_timeout():
    results = await run_hosts(
        member(by_rendezvous, 0, 3),
        member(by_rendezvous, 1, 3, advertise="nowhere:5000"),
        member(by_rendezvous, 2, 3, timeout=5),
    )
    # Rank 1 names the rank that it lacks, not itself.
    assert [result.cause(ConnectTimeout).missing for result in results] == [(1,), (2,), (1,)]
    for result in results:
        assert "rank 1 at nowhere:5000" in str(result.cause(ConnectTimeout))


@pytest.mark.parametrize("at", [RENDEZVOUS, f"rank0:{PORT}"])
@seeds(1)
async def test_a_taken_port_is_an_error_at_once(at):
    async def main():
        [taken] = await trio.open_tcp_listeners(PORT, host=ip(0))
        async with taken:
            return await member(by_rendezvous, 0, 2, at=at)()

    [result] = await run_hosts(main)
    assert f"cannot listen on {RENDEZVOUS}" in str(result.cause(TransportError))
    assert result.at == 0


@both_openers
@seeds(1)
async def test_no_rank_listens_once_the_mesh_has_formed(opener):
    async def main(rank):
        async with opener(rank, 2):
            return listening_on(rank)

    assert await run_hosts(lambda: main(0), lambda: main(1)) == [[], []]


def on_interface(host):
    return {"TRIO_COLLECTIVE_INTERFACE": ip(host)}


@seeds(2)
async def test_the_interface_variable_says_where_a_rank_listens():
    mains = [
        member(by_rendezvous, r, 3, after=r // 2 * 2, variables=on_interface(r)) for r in range(3)
    ]
    *results, (leader, [follower]) = await run_hosts(*mains, look_at_listeners)
    assert_formed(results)
    assert (leader, follower[0]) == ([(ip(0), PORT)], ip(1))


@pytest.mark.parametrize(
    "settings", [None, Settings(wire=Wire.TS_COLLECTIVE)], ids=["native", "ts"]
)
@seeds(5)
async def test_with_an_interface_no_link_goes_by_way_of_the_rendezvous(settings):
    network = jittery()

    async def main(rank):
        use_variables(on_interface(rank))
        async with by_rendezvous(rank, 3, at=f"rank3:{PORT}", settings=settings) as mesh:
            network.partition(3, range(3))
            return await mesh.world.all_gather(bytes([rank]))

    mains = [lambda rank=rank: main(rank) for rank in range(3)]
    *results, _ = await run_hosts(*mains, forwarder(PORT, (ip(0), PORT)), network=network)
    assert results == [[b"\0", b"\1", b"\2"]] * 3


@seeds(3)
async def test_with_an_interface_a_rank_that_leaves_on_getting_the_table_is_named(monkeypatch):
    over_tcp = Forming.over_tcp

    async def fail_on_rank_2(self, sock, addresses):
        if len(addresses) == 1:
            raise KeyError("just after the table")
        await over_tcp(self, sock, addresses)

    async def main(rank):
        use_variables(on_interface(rank))
        with contextlib.suppress(KeyError):
            return await take_part(by_rendezvous(rank, 3, at=f"rank3:{PORT}"))

    monkeypatch.setattr(Forming, "over_tcp", fail_on_rank_2)
    mains = [lambda rank=rank: main(rank) for rank in range(3)]
    results = await run_hosts(*mains, forwarder(PORT, (ip(0), PORT)))
    for result in results[:2]:
        assert [cause.culprits for cause in causes(result.error)] == [(2,)]
        assert result.at < 5


@seeds(1)
async def test_a_secret_of_only_a_byte_order_mark_is_refused():
    with pytest.raises(ValueError, match="TRIO_COLLECTIVE_SECRET holds only"):
        await run_hosts(member(by_rendezvous, 0, 2, variables={"TRIO_COLLECTIVE_SECRET": "\ufeff"}))


@seeds(1)
async def test_an_interface_that_does_not_exist_is_named():
    with pytest.raises(ValueError, match="TRIO_COLLECTIVE_INTERFACE names 'eht0', but no such"):
        await run_hosts(
            member(by_rendezvous, 0, 2, variables={"TRIO_COLLECTIVE_INTERFACE": "eht0"})
        )


def launched(variables):
    async def main():
        use_variables(variables)
        return await take_part(join_mesh(timeout=9))

    return main


@seeds(1)
async def test_torchruns_rank_goes_before_that_of_the_slurm_step_around_it():
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_JOB_ID": "7"}
    shared = slurm | {"WORLD_SIZE": "4", "TRIO_COLLECTIVE_RENDEZVOUS": RENDEZVOUS}
    results = await run_hosts(*(launched(shared | {"RANK": rank}) for rank in "0321"))
    assert_formed(results, hosts=[0, 3, 2, 1])


@seeds(1)
async def test_variables_as_people_type_them_mean_the_same():
    spellings = [f" rank0:{PORT}\n", f"tcp://rank0:{PORT}", f"TCP://RANK0:{PORT}/", RENDEZVOUS]
    mains = [
        launched(
            {
                "TRIO_COLLECTIVE_RANK": "",
                "TRIO_COLLECTIVE_SIZE": " ",
                "TRIO_COLLECTIVE_SECRET": "" if rank % 2 else "  ",
                "TRIO_COLLECTIVE_RENDEZVOUS": spelling,
                "PMI_RANK": f" {rank} ",
                "PMI_SIZE": "4\n",
            }
        )
        for rank, spelling in enumerate(spellings)
    ]
    assert_formed(await run_hosts(*mains))


@both_openers
@seeds(1)
async def test_arguments_as_people_type_them_mean_the_same(opener):
    assert_formed(await run_hosts(*members(opener, 2, at=f" TCP://Rank0:{PORT} ")))


@pytest.mark.parametrize(
    ("text", "cause"), [("rank0", "no port"), ("::1:29400", "brackets"), ("a:1,b:2", "comma")]
)
@seeds(1)
async def test_an_address_that_cannot_be_read_names_the_cause_and_its_source(text, cause):
    variables = {"PMI_RANK": "1", "PMI_SIZE": "2", "TRIO_COLLECTIVE_RENDEZVOUS": text}
    with pytest.raises(ValueError, match=f"TRIO_COLLECTIVE_RENDEZVOUS is '{text}'.*{cause}"):
        await run_hosts(launched(variables))
    with pytest.raises(ValueError, match=f"rendezvous is '{text}'.*{cause}"):
        await run_hosts(member(by_rendezvous, 1, 2, at=text))


@seeds(2)
async def test_on_rank_0_a_bind_with_one_port_goes_before_the_interface():
    bind = f"0.0.0.0:{PORT}"
    mains = [
        member(by_rendezvous, 0, 2, bind=bind, variables=on_interface(0)),
        member(by_rendezvous, 1, 2, after=2),
    ]
    *results, (leader, _) = await run_hosts(*mains, look_at_listeners)
    assert_formed(results)
    assert [port for _, port in leader] == [PORT]
