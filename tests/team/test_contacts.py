"""A team's own connections: who gets in, what strays can do, and the limits."""

import contextlib
import random
import re

import attrs
import pytest
import trio
import trustme

from trio_collective import TLS, HandshakeError, NoQuorum, Settings
from trio_collective._core.connect.connector import HANDSHAKE_TIME
from trio_collective._core.wire import records
from trio_collective._core.wire.limits import WireError
from trio_collective._team import contacts, joining
from trio_collective._team.agreement import Agreement
from trio_collective._team.messages import (
    MAX_MEMBERS,
    MAX_MESSAGE,
    VERSION,
    WAITING,
    Introduction,
    MemberStatus,
    Proposal,
    Roster,
    read_status,
)
from trio_collective._team.safety import Offer, Record

from ..core.wire.fuzz.mutation import mutate_lines
from ..core.wire.test_documents import table
from . import fuzzing
from .script import answer_once
from .support import idle, only_cause, open_crew


@pytest.mark.parametrize("what", ["name", "voters", "version"])
async def test_founders_that_disagree_both_name_both_sides(what, autojump_clock, monkeypatch):
    async with open_crew(2, 1) as crew:
        crew.start(0)
        await trio.sleep(1)
        options, shown = {
            "name": ({"name": "other"}, ["''", "'other'"]),
            "voters": ({"voters": crew.addresses(0, 1, 2)}, [str([*crew.voters]), "rank2"]),
            "version": ({}, [f"version {VERSION},", f"version {VERSION + 1};"]),
        }[what]
        monkeypatch.setattr(joining, "VERSION", VERSION + (what == "version"))
        crew.start(1, **options)
        errors = await crew.errors(within=2)
    for error in errors.values():
        text = str(only_cause(error, HandshakeError))
        assert all(part.rstrip(",;") in text for part in [*crew.voters, *shown])


async def test_the_order_and_spelling_of_the_voters_do_not_matter(autojump_clock):
    async with open_crew(2) as crew:
        crew.start(0)
        crew.start(1, address=" RANK1:29400", voters=["tcp://rank1:29400/", "Rank0:29400 "])
        assert (await crew.together(0, 1)).members == crew.voters
        await crew.stop(0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"name": "other"}, "has the name"), ({"settings": Settings(secret="x")}, "different secret")],
)
async def test_a_joiner_that_disagrees_fails_alone(options, reason, autojump_clock, caplog):
    async with open_crew(2, 1) as crew:
        crew.start(0, 1, body=idle)
        first = await crew.together(0, 1)
        crew.start(2, **options)
        await trio.sleep(5)
        assert await crew.together(0, 1) is first
        crew.teams[0].request_stop()
        errors = await crew.errors()
    assert reason in str(only_cause(errors.pop(2), HandshakeError))
    assert errors == {0: None, 1: None}
    assert sum(record.message.startswith("rank0:29400: ") for record in caplog.records) <= 1


async def test_a_caller_from_another_team_does_not_end_a_founding(autojump_clock):
    async with open_crew(2, 1) as crew:
        crew.start(0)
        crew.start(2, name="other")
        await trio.sleep(5)
        crew.start(1)
        await crew.together(0, 1)
        crew.teams[0].request_stop()
        assert [host for host, error in (await crew.errors()).items() if error] == [2]


async def test_a_caller_for_whom_there_was_no_room_is_heard_once_there_is(
    autojump_clock, monkeypatch
):
    async with open_crew(1, 2) as crew:
        crew.start(0, 1, body=idle)
        await crew.together(0, 1)
        monkeypatch.setattr(contacts, "MAX_CONTACTS", 1)
        crew.start(2, body=idle)
        await trio.sleep(1)
        crew.cluster.crash(1)
        await crew.together(0, 2)
        await crew.stop(0)


async def test_a_restarted_member_is_not_kept_out_by_one_that_disagrees(autojump_clock):
    async with open_crew(3) as crew:
        crew.start(0, 1, 2, body=idle)
        await crew.together(0, 1, 2)
        crew.cluster.crash(2)
        await crew.together(0, 1)
        crew.start(2, name="other")
        crew.restart(1)
        await trio.sleep(5)
        crew.start(2, body=idle)
        await crew.together(0, 1, 2)
        crew.teams[0].request_stop()
        outcomes = await crew.cluster.outcomes()
    assert [outcome.rank for outcome in outcomes if outcome.error] == [2]


async def test_a_voter_under_another_spelling_of_its_address_is_told_so(autojump_clock):
    async with open_crew(1) as crew:
        crew.start(0, voters=["localhost:29400"])
        cause = only_cause((await crew.errors())[0], HandshakeError)
    assert "localhost:29400 leads to this member, whose address is given as rank0" in str(cause)


def certified(folder, authority):
    leaf = authority.issue_cert("any.example")
    folder.mkdir()
    files = TLS(*(folder / name for name in ("certificate", "key", "authority")))
    leaf.cert_chain_pems[0].write_to_path(files.certificate)
    leaf.private_key_pem.write_to_path(files.key)
    authority.cert_pem.write_to_path(files.authority)
    return Settings(tls=files)


async def test_tls_covers_the_teams_connections_and_its_meshes(tmp_path, autojump_clock):
    links = set()

    async def body(team, mesh):
        links.update(peer.link for peer in mesh.statistics().peers.values())
        await mesh.wait_stop_requested()

    async with open_crew(2, 2) as crew:
        crew.start(0, 1, body=body, settings=certified(tmp_path / "ours", trustme.CA()))
        await crew.together(0, 1)
        crew.start(2, settings=certified(tmp_path / "theirs", trustme.CA()))
        crew.start(3)
        await trio.sleep(2)
        crew.teams[0].request_stop()
        errors = await crew.errors()
    assert links == {"tls"}
    assert "certificate" in str(only_cause(errors[2], HandshakeError))
    assert "uses TLS" in str(only_cause(errors[3], HandshakeError))


async def test_strays_disturb_neither_a_founding_nor_a_generation(autojump_clock):
    async def stray(data):
        stream = await trio.open_tcp_stream("rank0", 29400)
        await stream.send_all(data)
        return stream

    async with open_crew(2) as crew:
        crew.start(0, body=idle)
        await trio.sleep(1)
        talkers = [b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01\x00", b"TRCO" + bytes(60), b"TR"]
        silent = [await stray(b"") for _ in range(300)]
        await trio.sleep(0.1)
        with trio.fail_after(0.001):
            assert await silent[0].receive_some() == b""
        streams = silent + [await stray(data) for data in talkers]
        crew.start(1, body=idle)
        first = await crew.together(0, 1, within=1)
        streams += [await stray(data) for data in talkers]
        with trio.fail_after(HANDSHAKE_TIME):
            assert await silent[-1].receive_some() == b""
        assert await crew.together(0, 1) is first
        for stream in streams:
            await stream.aclose()
        await crew.stop(0)


async def test_a_message_over_the_limit_is_refused_from_its_length(autojump_clock):
    hello = Introduction(VERSION, "rank1:29400#x", "", ("rank0:29400", "rank1:29400"))
    script = records.dumps(hello), lambda life: [(MAX_MESSAGE + 1).to_bytes(4, "little")]
    async with open_crew(2) as crew:
        crew.cluster.start(answer_once, 29400, "s", *script, ranks=[1])
        await trio.sleep(0.1)
        crew.start(0, settings=Settings(secret="s"), timeout=0.022)
        cause = only_cause((await crew.errors())[0], NoQuorum)
    assert f"over the limit of {MAX_MESSAGE}" in cause.__notes__[-1]


async def test_a_relay_at_a_dead_voters_address_is_never_heard(autojump_clock):
    forged = []

    async def copy(source, destination, swap):
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async for data in source:
                if swap and b'"life":"rank1:' in data:
                    forged.append(data)
                await destination.send_all(data.replace(*swap) if swap else data)
        await destination.aclose()

    async def relay(caller):
        """Let a live member answer the handshake, and put the dead one's address in its words."""
        async with await trio.open_tcp_stream("rank1", 29400) as live, trio.open_nursery() as tasks:
            tasks.start_soon(copy, caller, live, None)
            tasks.start_soon(copy, live, caller, (b'"life":"rank1:', b'"life":"rank2:'))

    async with open_crew(3) as crew:
        crew.start(0, 1, 2, body=idle)
        await crew.together(0, 1, 2)
        crew.cluster.crash(2)
        await crew.together(0, 1)
        crew.cluster.start(trio.serve_tcp, relay, 29400, ranks=[2])
        await trio.sleep(2)
        member = crew.teams[0]._member
        assert forged
        assert [one.address for one in member._agreement.heard.values()] == [crew.voters[1]]
        assert "signature is wrong" in member.describe()
        crew.cluster.crash(2)
        await crew.stop(0)


ME = "a:1#t"


@pytest.mark.parametrize(
    "fields",
    [
        {"life": "b:1#t"},
        {"phase": "asleep"},
        {"port": 2**16},
        {"phase": WAITING},
        {"ending": "bored"},
        {"began": -1},
        {"record": Record(promised=2**62)},
        {"reach": ("b:1#t", "b:1#u")},
        {"reach": ("B:1#t",)},
        {"reach": ("b:1#\x1b",)},
        {"proposal": Proposal(1, {ME: 0})},
        {"proposal": Proposal(2**62, {ME: 1})},
        {"proposal": Proposal(1, {f"b:{port + 1}#t": 1 for port in range(MAX_MEMBERS + 1)})},
    ],
    ids=lambda fields: ", ".join(fields),
)
def test_a_status_that_breaks_a_rule_is_refused(fields):
    assert read_status(records.dumps(MemberStatus(ME)), ME) == MemberStatus(ME)
    with pytest.raises(WireError):
        read_status(records.dumps(MemberStatus(**{"life": ME} | fields)), ME)


def test_every_record_is_specified_with_its_keys():
    documented = {
        name.strip("`"): re.findall(r"`(.+?)`", keys)
        for name, keys in table("wire.md", "Team record")
    }
    assert documented == {
        cls.__name__: [
            field.name + "?" * (field.default is not attrs.NOTHING) for field in attrs.fields(cls)
        ]
        for cls in (Introduction, MemberStatus, Record, Proposal, Offer, Roster)
    }


@pytest.mark.parametrize("rounds", [1, pytest.param(25, marks=pytest.mark.long)])
def test_fuzzing_seeds_and_their_mutations(rounds):
    luck = random.Random(0)
    mutated = [mutate_lines(seed, luck) for seed in fuzzing.SEEDS * rounds]
    for data in filter(None, [b"\0", *fuzzing.SEEDS, *mutated]):
        fuzzing.team(data)


def test_the_fuzz_target_reaches_the_proposals_and_sees_their_bugs(monkeypatch):
    monkeypatch.setattr(Agreement, "accept", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        for seed in fuzzing.SEEDS:
            fuzzing.team(seed)
