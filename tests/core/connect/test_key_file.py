"""The user's key, which is the secret when no other is set."""

import os
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
import trio.testing

from trio_collective import HandshakeError, Settings, Wire, join_mesh, wrap_streams
from trio_collective._core.connect import secret
from trio_collective._core.connect.secret import read_key_file
from trio_collective._core.connect.variables import environment
from trio_collective.testing import open_cluster, run_ranks

from .support import assert_formed, both_openers, member, members, run_hosts, seeds

NO_SECRET = {"TRIO_COLLECTIVE_SECRET": ""}

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")


def move_home(monkeypatch, home):
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))


@pytest.fixture
def key(tmp_path, monkeypatch):
    """Where the key will be, in a home that has none yet."""
    move_home(monkeypatch, tmp_path)
    return tmp_path / ".trio-collective" / "secret"


def save(key, content):
    key.parent.mkdir()
    key.write_bytes(content)
    key.chmod(0o600)


@both_openers
@seeds(1)
async def test_ranks_with_no_secret_set_make_a_key_and_keep_it(opener, key):
    assert_formed(await run_hosts(*members(opener, 3, variables=NO_SECRET)))
    made = key.read_text()
    assert len(bytes.fromhex(made)) == 32
    guest = member(opener, 1, 2, variables={"TRIO_COLLECTIVE_SECRET": made})
    assert_formed(await run_hosts(member(opener, 0, 2, variables=NO_SECRET), guest))
    assert list(key.parent.iterdir()) == [key]


@both_openers
@seeds(1)
async def test_ranks_with_different_homes_are_told_what_to_do(opener, key, monkeypatch):
    async def elsewhere():
        await trio.sleep(1)
        move_home(monkeypatch, key.parent)
        return await member(opener, 1, 2, variables=NO_SECRET)()

    _, guest = await run_hosts(member(opener, 0, 2, timeout=5, variables=NO_SECRET), elsewhere)
    assert str(guest.cause(HandshakeError)).endswith(
        "it comes from ~/.trio-collective/secret there, and from ~/.trio-collective/secret here; "
        "copy that file to every machine, or set TRIO_COLLECTIVE_SECRET to the same value on "
        "every rank"
    )


@posix_only
def test_the_key_is_private_whatever_the_umask(key):
    before = os.umask(0)
    try:
        read_key_file()
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (key, key.parent)] == [0o600, 0o700]


def test_ranks_that_all_make_a_key_at_once_get_the_same_one(key, monkeypatch):
    ranks, link = 16, secret._put_in_place
    all_have_a_draft = threading.Barrier(ranks, timeout=30)

    def link_together(*paths):
        all_have_a_draft.wait()
        link(*paths)

    monkeypatch.setattr(secret, "_put_in_place", link_together)
    with ThreadPoolExecutor(ranks) as pool:
        keys = set(pool.map(lambda _: read_key_file(), range(ranks)))
    assert keys == {key.read_bytes().strip()}
    assert list(key.parent.iterdir()) == [key]


def test_a_link_that_nfs_repeats_and_so_reports_as_failed_still_counts(key, monkeypatch):
    monkeypatch.setattr(secret, "_put_in_place", lambda *paths: (os.link(*paths), os.link(*paths)))
    assert read_key_file() == key.read_bytes().strip()


def test_a_failed_write_leaves_no_key(key, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*set TRIO_COLLECTIVE_SECRET"):
        read_key_file()
    assert list(key.parent.iterdir()) == []


@both_openers
@pytest.mark.parametrize("home", ["missing", "a file", "relative"])
@seeds(1)
async def test_where_no_key_can_be_kept_only_a_lone_rank_joins(opener, home, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    move_home(monkeypatch, home if home == "relative" else tmp_path / home)
    with pytest.raises(OSError, match="set TRIO_COLLECTIVE_SECRET"):
        await run_hosts(member(opener, 0, 2, variables=NO_SECRET))
    assert trio.current_time() == 0
    assert_formed(await run_hosts(member(opener, 0, 1, variables=NO_SECRET)))


@pytest.mark.parametrize("content", [b"", b"\r\n", b"\xef\xbb\xbf\n"])
def test_an_empty_key_is_refused(key, content):
    save(key, content)
    with pytest.raises(OSError, match="it is empty"):
        read_key_file()


@posix_only
@pytest.mark.parametrize("mode", [0o644, 0o640, 0o602], ids=oct)
def test_a_key_that_others_have_access_to_is_refused(key, mode):
    save(key, b"copied without its mode")
    key.chmod(mode)
    with pytest.raises(PermissionError, match="chmod 600"):
        read_key_file()


@posix_only
def test_a_key_that_another_user_planted_is_refused_unless_it_is_their_home(key):
    if os.geteuid() != 0:
        pytest.skip("giving a file away needs root")
    save(key, b"planted")
    os.chown(key, 65534, 65534)
    with pytest.raises(PermissionError, match="belongs to another user"):
        read_key_file()
    os.chown(key.parents[1], 65534, 65534)
    assert read_key_file() == b"planted"


@both_openers
@seeds(1)
async def test_the_rust_wire_never_touches_the_key(opener, key):
    settings = Settings(wire=Wire.TS_COLLECTIVE)
    assert_formed(await run_hosts(*members(opener, 2, variables=NO_SECRET, settings=settings)))
    assert not key.parent.exists()


async def test_wrapped_streams_never_touch_the_key(key):
    async def main(rank, stream):
        environment.set({})
        async with wrap_streams(rank, {1 - rank: stream}) as mesh:
            await mesh.world.barrier()

    async with trio.open_nursery() as nursery:
        for rank, stream in enumerate(trio.testing.memory_stream_pair()):
            nursery.start_soon(main, rank, stream)
    assert not key.parent.exists()


@seeds(1)
async def test_the_fake_network_never_touches_the_key(key):
    async def join():
        async with join_mesh() as mesh:
            await mesh.world.barrier()

    await run_ranks(2, lambda mesh: mesh.world.barrier())
    async with open_cluster(2) as cluster:
        cluster.start(join)
        assert [outcome.error for outcome in await cluster.outcomes()] == [None, None]
    assert not key.parent.exists()
