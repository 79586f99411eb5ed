"""Meeting through a store: one that the program passes, or the one at MASTER_ADDR."""

import importlib.util
import subprocess
import sys
import threading
from pathlib import Path

import attrs
import pytest
import trio

from trio_collective import ConnectTimeout, HandshakeError, Pickle, Settings, Wire, join_mesh
from trio_collective._core.connect import credentials, joining
from trio_collective._core.connect.attempt import Attempt
from trio_collective._core.connect.stores import Invitation, MasterKey
from trio_collective._core.connect.variables import environment
from trio_collective._core.opening import join_process_group

from .support import (
    DictStore,
    assert_formed,
    forward,
    ip,
    listening_on,
    member,
    members,
    on_one_host,
    run_hosts,
    seeds,
    this_host,
)

needs_torch = pytest.mark.skipif(
    importlib.util.find_spec("torch") is None, reason="torch is not installed"
)


@pytest.fixture(autouse=True)
def without_threads(monkeypatch):
    """Virtual time would run on while a thread works."""

    async def run_sync(function, **_):
        await trio.lowlevel.checkpoint()
        return function()

    monkeypatch.setattr(trio.to_thread, "run_sync", run_sync)


def by_store(rank, size, **options):
    return join_mesh(rank=rank, size=size, **options)


@pytest.mark.parametrize("wire", Wire)
@seeds(2)
async def test_a_store_takes_the_place_of_any_address(wire):
    unused = {"TRIO_COLLECTIVE_RENDEZVOUS": "nowhere:1", "MASTER_ADDR": "nowhere"}
    options = {"store": DictStore(), "variables": unused, "settings": Settings(wire=wire)}
    mains = [member(by_store, rank, 3, after=2 - rank, **options) for rank in range(3)]
    assert_formed(await run_hosts(*mains))


def as_process_group(rank, size, *, timeout=300, settings=None, store):
    ranks = range(10, 10 + size)
    environment.set({name: v for name, v in environment.get().items() if "SECRET" not in name})
    return join_process_group(store, index=rank, ranks=ranks, timeout=timeout, settings=settings)


@seeds(1)
async def test_a_stranger_that_reads_the_store_is_turned_away():
    store, own_key = DictStore(), {"TRIO_COLLECTIVE_SECRET": "the stranger's"}
    *results, stranger = await run_hosts(
        member(by_store, 0, 2, store=store),
        member(by_store, 1, 2, store=store, after=15),
        member(by_store, 1, 2, store=store, variables=own_key),
    )
    assert_formed(results)
    assert "has a different secret" in str(stranger.cause(HandshakeError))
    assert [Invitation.decode(value).secret for value in store.values()] == [""]


@seeds(1)
async def test_an_address_that_someone_else_wrote_to_the_store_gets_no_usable_proof():
    store = DictStore()

    async def in_between():
        await trio.sleep(1)
        [(key, value)] = store.items()
        real = Invitation.decode(value)
        store.set(key, attrs.evolve(real, address=f"{ip(2)}:5000").encode())
        with trio.move_on_after(20):
            await forward(5000, (real.address.host, real.address.port))

    leader, follower, _ = await run_hosts(
        member(by_store, 0, 2, store=store, timeout=20),
        member(by_store, 1, 2, store=store, after=2),
        in_between,
    )
    assert "was turned away" in str(leader.cause(ConnectTimeout))
    assert f"at {ip(2)}:5000 has a different secret" in str(follower.cause(HandshakeError))


@seeds(1)
async def test_a_host_name_in_capitals_is_published_and_followed(monkeypatch):
    def look_up(name):
        return ["127.0.1.1" if this_host().name == name.lower() else ip(0)]

    hello = Attempt.hello
    monkeypatch.setattr(Attempt, "hello", lambda own: attrs.evolve(hello(own), host="RANK0"))
    store = DictStore()
    assert_formed(await run_hosts(*members(by_store, 2, store=store), look_up=look_up))
    assert [b'"RANK0:' in value for value in store.values()] == [True]


@seeds(1)
async def test_a_process_group_publishes_a_fresh_secret_and_needs_no_key_file(monkeypatch):
    monkeypatch.setattr(credentials, "read_key_file", pytest.fail)
    store, published = DictStore(), set()
    trusting = Settings(codec=Pickle(trust=True))
    for _ in range(2):
        assert_formed(
            await run_hosts(*members(as_process_group, 3, store=store, settings=trusting))
        )
        published.update(Invitation.decode(value).secret for value in store.values())
    assert [len(secret) for secret in published] == [64, 64]


@seeds(1)
async def test_a_process_group_goes_by_gloos_interface_and_by_global_ranks():
    variables = {"GLOO_SOCKET_IFNAME": "127.0.0.1, eth9", "TRIO_COLLECTIVE_INTERFACE": "unused"}
    _, follower = await run_hosts(
        *members(as_process_group, 2, store=DictStore(), variables=variables, timeout=20)
    )
    text = str(follower.cause(HandshakeError))
    assert text.startswith("rank 10 listens at 127.0.0.1:")
    assert "which rank 11 cannot reach from rank1: on rank 10, set GLOO_SOCKET_IFNAME" in text


@pytest.fixture
def routes(monkeypatch):
    """The fake network has no UDP, with which a rank asks the kernel for a route."""

    async def route_to(family, target):
        return "127.0.0.1" if target[0] == "127.0.0.1" else this_host().ip

    monkeypatch.setattr(joining, "route_to", route_to)


class TcpStore:
    """One rank's client of a store, which it knows by `host`."""

    def __init__(self, values, host):
        self.set, self.get, self.check = values.set, values.get, values.check
        self.host, self.port = host, 29500


@pytest.mark.parametrize("near", [[0], [0, 1], [1], [0, 2]], ids=str)
@seeds(2)
async def test_the_stores_own_machine_may_know_it_as_localhost(near, routes):
    values = DictStore()
    mains = [
        member(
            as_process_group, r, 3, store=TcpStore(values, "localhost" if r in near else "rank0")
        )
        for r in range(3)
    ]
    here = [main for rank, main in enumerate(mains) if rank in near]
    there = [main for main in mains if main not in here]
    results = await run_hosts(lambda: on_one_host(here), lambda: on_one_host(there))
    assert_formed(results[0] + results[1], hosts=[int(rank not in near) for rank in range(3)])


@seeds(1)
async def test_a_job_that_is_known_to_be_on_one_machine_listens_on_loopback_only(routes):
    async def main():
        store, local = (
            TcpStore(DictStore(), "localhost"),
            {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"},
        )
        return await on_one_host(members(by_store, 3, store=store, variables=local, timeout=5)[:2])

    async def look():
        await trio.sleep(2)
        return [host for host, _ in listening_on(0)]

    assert (await run_hosts(main, look))[1] == ["127.0.0.1"] * 2


@needs_torch
@pytest.mark.parametrize(("interface", "expected"), [("127.0.0.1", "127.0.0.1"), ("", "0.0.0.0")])
@seeds(1)
async def test_an_interface_on_loopback_keeps_torchs_store_there(interface, expected, monkeypatch):
    async def serve(key, listen):
        await listen(sockets := [])
        with sockets[0]:
            hosts.extend(host for host, _ in listening_on(0))
        await trio.sleep_forever()

    monkeypatch.setattr(MasterKey, "serve", serve)
    hosts, variables = [], {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
    variables |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    variables["TRIO_COLLECTIVE_INTERFACE"] = interface
    await run_hosts(member(by_store, 0, 2, variables=variables, timeout=5))
    assert hosts == [expected]


@seeds(1)
async def test_the_rust_wire_gets_no_secret_and_so_no_trust():
    settings = Settings(wire=Wire.TS_COLLECTIVE, codec=Pickle(trust=True))
    with pytest.raises(ValueError, match="trust=True"):
        await run_hosts(member(by_store, 0, 2, store=DictStore(), settings=settings))


@seeds(1)
async def test_a_secret_that_is_set_is_not_published():
    store = DictStore()
    assert_formed(
        await run_hosts(
            *members(as_process_group, 2, store=store, settings=Settings(secret="hush"))
        )
    )
    [value] = store.values()
    assert Invitation.decode(value).secret == ""


@seeds(3)
async def test_an_old_value_that_now_leads_to_another_mesh_is_outlasted():
    store, other, bind = DictStore(), DictStore(), "0.0.0.0:5000-5001"
    assert_formed(await run_hosts(*members(by_store, 2, store=store, bind=bind)))

    async def leader():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(member(by_store, 0, 2, store=other, bind=bind, timeout=9))
            return await member(by_store, 0, 2, store=store, bind=bind, after=3)()

    assert_formed(await run_hosts(leader, member(by_store, 1, 2, store=store)))


@seeds(2)
async def test_each_name_has_its_own_key():
    store = DictStore()
    mains = [member(by_store, rank, 2, store=store, name=name) for name in "ab" for rank in (0, 1)]
    results = await run_hosts(*mains)
    assert_formed(results[:2])
    assert_formed(results[2:], hosts=[2, 3])


@seeds(1)
async def test_a_store_that_fails_is_tried_again_and_named_in_the_timeout():
    class Failing(DictStore):
        def check(self, keys):
            if trio.current_time() < 20:
                raise RuntimeError("Broken pipe\nframe #0: c10::Error")
            return super().check(keys)

    for result in await run_hosts(*members(by_store, 2, store=Failing(), timeout=15)):
        assert result.cause(ConnectTimeout).details == ("the store failed: Broken pipe",)
    assert_formed(await run_hosts(*members(by_store, 2, store=Failing(), timeout=15)))


@seeds(1)
async def test_rank_0_on_loopback_is_named_soon_by_a_rank_elsewhere_unless_it_starts_again():
    store = DictStore()
    leader, follower = await run_hosts(
        member(by_store, 0, 2, store=store, bind="127.0.0.1", timeout=9),
        member(by_store, 1, 2, store=store),
    )
    assert "on rank 0, pass bind=" in str(follower.cause(HandshakeError))
    assert follower.at < 12
    assert "on loopback only" in str(leader.cause(ConnectTimeout))
    mains = [member(by_store, rank, 2, store=store, after=3 - 3 * rank) for rank in range(2)]
    assert_formed(await run_hosts(*mains))


@seeds(1)
async def test_a_rank_that_counts_on_the_stores_secret_dials_nobody_without_one():
    store, bind = DictStore(), f"{ip(0)}:5000"
    guarded = Settings(secret="hush")
    assert_formed(await run_hosts(*members(by_store, 2, store=store, settings=guarded)))
    [(key, value)] = store.items()
    store.set(key, attrs.evolve(Invitation.decode(value), address=bind).encode())

    async def listen():
        [listener] = await trio.open_tcp_listeners(5000, host=ip(0))
        async with listener:
            with trio.move_on_after(9):
                return await listener.accept()

    dialled, result = await run_hosts(
        listen, member(as_process_group, 1, 2, store=store, timeout=5)
    )
    assert dialled is None
    assert "rank 10 has a secret or TLS set" in str(result.cause(ConnectTimeout))


@pytest.mark.parametrize(
    "junk", [b"junk\xff", b"id,secret,host node0:1", b"[1]", b"[" * 10**5], ids=len
)
@seeds(1)
async def test_a_value_that_is_no_address_is_outlasted(junk):
    store = DictStore({"trio_collective/''": junk})
    [result] = await run_hosts(member(by_store, 1, 2, store=store, timeout=1))
    assert "holds no address" in str(result.cause(ConnectTimeout))
    mains = [member(by_store, rank, 2, store=store, after=1 - rank) for rank in range(2)]
    assert_formed(await run_hosts(*mains))


async def test_a_slow_write_of_a_cancelled_attempt_does_not_undo_the_next_attempts(monkeypatch):
    monkeypatch.undo()
    writing, overtaken, written = threading.Event(), threading.Event(), []

    class Slow(DictStore):
        def set(self, key, value):
            if not writing.is_set():
                writing.set()
                # Time enough for a second write, were it let past.
                overtaken.wait(0.3)
                written.append("first")
            else:
                written.append("second")
                overtaken.set()
            super().set(key, value)

    async def join(rank):
        async with by_store(rank, 2, store=store, bind="127.0.0.1", timeout=20):
            pass

    store = Slow()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(join, 0)
        await trio.to_thread.run_sync(writing.wait)
        nursery.cancel_scope.cancel()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(join, 0)
        nursery.start_soon(join, 1)
    assert written == ["first", "second"]


@seeds(1)
async def test_torchruns_store_without_torch_says_what_to_set(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    variables = {"MASTER_ADDR": "rank0", "MASTER_PORT": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    with pytest.raises(ImportError, match="set TRIO_COLLECTIVE_RENDEZVOUS"):
        await run_hosts(member(by_store, 1, 2, variables=variables))


@needs_torch
def test_torchs_own_stores_work_and_print_nothing(tmp_path):
    """In a process of its own, to keep torch and its threads out of this one."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.core.connect.torch_stores", tmp_path],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "all passed\n")


@seeds(1)
async def test_an_old_secret_that_now_leads_to_another_group_is_outlasted():
    store, other = DictStore(), DictStore()

    async def leader():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(member(as_process_group, 0, 2, store=other, timeout=9))
            await trio.sleep(1)
            [(key, value)] = other.items()
            store.set(key, attrs.evolve(Invitation.decode(value), secret="old").encode())
            return await member(as_process_group, 0, 2, store=store, after=3)()

    assert_formed(await run_hosts(leader, member(as_process_group, 1, 2, store=store)))
