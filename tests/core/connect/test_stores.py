"""Meeting through a store: one that the program passes, or the one at MASTER_ADDR."""

import importlib.util
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import trio

from trio_collective import ConnectTimeout, HandshakeError, Pickle, Settings, Wire, join_mesh

from .support import DictStore, assert_formed, ip, member, members, run_hosts, seeds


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


@seeds(1)
async def test_its_secret_keeps_out_whoever_lacks_the_store_and_permits_trust(far_apart, caplog):
    options = {"store": DictStore(), "settings": Settings(codec=Pickle(trust=True))}
    *results, outsider = await run_hosts(
        member(by_store, 0, 2, bind=f"{ip(0)}:5000", **options),
        member(by_store, 1, 2, after=2, **options),
        member(by_store, 1, 2, rendezvous=f"{ip(0)}:5000"),
    )
    assert_formed(results)
    assert "has a secret, and this rank has none" in str(outsider.cause(HandshakeError))
    assert ["whoever can reach the store" in text for text in caplog.messages] == [True] * 2


@seeds(1)
async def test_the_rust_wire_gets_no_secret_and_so_no_trust():
    settings = Settings(wire=Wire.TS_COLLECTIVE, codec=Pickle(trust=True))
    with pytest.raises(ValueError, match="trust=True"):
        await run_hosts(member(by_store, 0, 2, store=DictStore(), settings=settings))


@seeds(1)
async def test_a_secret_that_is_set_is_not_published():
    store = DictStore()
    assert_formed(
        await run_hosts(*members(by_store, 2, store=store, settings=Settings(secret="hush")))
    )
    [value] = store.values()
    assert b"hush" not in value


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
    assert "for its own machine only" in str(leader.cause(ConnectTimeout))
    mains = [member(by_store, rank, 2, store=store, after=3 - 3 * rank) for rank in range(2)]
    assert_formed(await run_hosts(*mains))


@seeds(1)
async def test_a_rank_that_counts_on_the_stores_secret_dials_nobody_without_one():
    store, bind = DictStore(), f"{ip(0)}:5000"
    guarded = Settings(secret="hush")
    assert_formed(await run_hosts(*members(by_store, 2, store=store, settings=guarded)))
    [(key, value)] = store.items()
    store[key] = value.rpartition(b" ")[0] + f" {bind}".encode()

    async def listen():
        [listener] = await trio.open_tcp_listeners(5000, host=ip(0))
        async with listener:
            with trio.move_on_after(9):
                return await listener.accept()

    dialled, result = await run_hosts(listen, member(by_store, 1, 2, store=store, timeout=5))
    assert dialled is None
    assert "rank 0 has published no secret" in str(result.cause(ConnectTimeout))


@seeds(1)
async def test_a_value_that_is_no_address_is_outlasted():
    store = DictStore({"trio_collective/''": b"junk\xff"})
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


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="torch is not installed")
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
