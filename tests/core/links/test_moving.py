"""Neighbours move to shared memory by themselves, or get the best link that they can."""

import errno
import fcntl
import logging
import mmap
import os
import resource
import socket
import sys

import pytest
import trio

from trio_collective import Listener, Reduce, Settings, open_mesh
from trio_collective._core.connect.variables import environment
from trio_collective._core.engine.hooks import identity
from trio_collective._core.links.shared import memory, moving

from ..transports import MiB, pattern

pytestmark = pytest.mark.skipif(not moving.POSSIBLE, reason="shared memory needs Linux")
needs_rings = pytest.mark.skipif(not moving.RINGS, reason="rings need x86-64")

UNIX = "unix socket"
SHARED = "shared memory" if moving.RINGS else UNIX


def held():
    """This process's descriptors, and its mappings of our memory."""
    with open("/proc/self/maps") as maps:
        return sorted(os.listdir("/proc/self/fd")), maps.read().count("memfd:trio-collective")


async def links(size=2, prepare=lambda rank: None):
    """Each rank's links, in a mesh that has carried data. `prepare` may return settings."""
    before, found = held(), [None] * size
    listeners = [await Listener.bind("127.0.0.1") for _ in range(size)]
    addresses = [listener.address for listener in listeners]

    async def run(rank):
        async with open_mesh(rank, listeners[rank], addresses, settings=prepare(rank)) as mesh:
            parts = await mesh.world.all_gather(pattern(MiB + 9, rank))
            assert parts == [pattern(MiB + 9, other) for other in range(size)]
            assert await mesh.world.all_reduce(1, Reduce.SUM) == size
            found[rank] = [peer.link for peer in mesh.statistics().peers.values()]

    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            for rank in range(size):
                nursery.start_soon(run, rank)
    assert held() == before
    return found


async def test_ranks_of_one_host_move_and_one_mesh_mixes_links():
    def prepare(rank):
        identity.set(("far" if rank == 2 else "near", rank))

    assert await links(3, prepare) == [[SHARED, "tcp"], [SHARED, "tcp"], ["tcp", "tcp"]]


@pytest.mark.parametrize("refuser", [0, 1])
async def test_either_rank_can_turn_it_off(refuser):
    found = await links(2, lambda rank: Settings(shared_memory=rank != refuser))
    assert found == [["tcp"], ["tcp"]]


@pytest.mark.parametrize(("text", "link"), [("0", "tcp"), (" Off ", "tcp"), ("1", SHARED)])
async def test_so_can_the_variable(text, link):
    environment.set({"TRIO_COLLECTIVE_SHARED_MEMORY": text})
    assert await links() == [[link], [link]]


async def test_a_value_that_is_neither_on_nor_off_is_refused():
    with pytest.raises(TypeError, match="shared_memory must be True or False, not 'no'"):
        Settings(shared_memory="no")
    environment.set({"TRIO_COLLECTIVE_SHARED_MEMORY": "maybe"})
    with pytest.raises(ValueError, match="TRIO_COLLECTIVE_SHARED_MEMORY is 'maybe'"):
        async with open_mesh(0, await Listener.bind("127.0.0.1"), ["127.0.0.1:1"]):
            pass


#: A call of the move that may be refused, and the link that results from refusing its first use,
#: its second, and so on. The last mapping is made when the other rank has chosen rings already.
REFUSALS = [
    (moving.Neighbourhood, "new_socket", ["tcp"] * 2),
    (moving, "_send_descriptors", ["tcp"] * 2),
    (memory, "_memfd_create", [UNIX] * 3),
    (mmap, "mmap", [UNIX] * 5 + ["tcp"]),
]


@needs_rings
@pytest.mark.parametrize(
    ("owner", "name", "nth", "link"),
    [(owner, name, *outcome) for owner, name, each in REFUSALS for outcome in enumerate(each)],
    ids=lambda value: value if isinstance(value, str | int) else "",
)
async def test_whichever_step_is_refused_the_pair_gets_a_link_and_says_why_at_debug(
    monkeypatch, caplog, owner, name, nth, link
):
    original, calls = getattr(owner, name), iter(range(100))

    def refuse_once(*args, **kwargs):
        if next(calls) == nth:
            raise OSError(errno.EPERM, "not in this sandbox")
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, refuse_once)
    caplog.set_level(logging.DEBUG, "trio_collective")
    assert await links() == [[link], [link]]
    [record] = [record for record in caplog.records if "not in this sandbox" in record.message]
    assert record.levelno == logging.DEBUG


@needs_rings
async def test_a_kernel_that_cannot_seal_against_writers_gets_the_unix_socket(monkeypatch, caplog):
    def before_linux_5_1(fd, command, argument=0, original=fcntl.fcntl):
        if command == memory._ADD_SEALS and argument & memory._NO_NEW_WRITERS:
            raise OSError(errno.EINVAL, "Invalid argument")
        return original(fd, command, argument)

    monkeypatch.setattr(fcntl, "fcntl", before_linux_5_1)
    caplog.set_level(logging.DEBUG, "trio_collective")
    assert await links() == [[UNIX], [UNIX]]
    assert "cannot seal shared memory" in caplog.text


async def test_other_processors_name_their_link_as_the_unix_socket_that_it_is(monkeypatch):
    monkeypatch.setattr(moving, "RINGS", False)
    assert await links() == [[UNIX], [UNIX]]


async def test_with_few_descriptors_the_pair_leaves_them_to_the_program():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, held()[0])) + 16, limits[1]))
    try:
        spare = [os.dup(0) for _ in range(len(held()[0]), max(map(int, held()[0])))]
        assert await links() == [["tcp"], ["tcp"]]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for descriptor in spare:
        os.close(descriptor)


async def test_a_caller_without_the_token_gets_no_memory_and_harms_nobody(monkeypatch):
    connect, heard = moving.MovingLink._connect, []

    def connect_behind_strangers(link):
        for token in (b"", bytes(16)):
            heard.append(stranger := socket.socket(socket.AF_UNIX))
            stranger.connect(link._address())
            socket.send_fds(stranger, [token], [sys.__stderr__.fileno()] * 2)
        connect(link)

    def take_answer(link, original=moving.MovingLink._take_answer):
        for index, stranger in enumerate(heard):
            with stranger:
                heard[index] = socket.recv_fds(stranger, 100, 4)[:2]
        original(link)

    monkeypatch.setattr(moving.MovingLink, "_connect", connect_behind_strangers)
    monkeypatch.setattr(moving.MovingLink, "_take_answer", take_answer)
    assert await links() == [[SHARED], [SHARED]]
    assert heard == [(b"", [])] * 2


@needs_rings
def test_a_peer_can_neither_shrink_memory_nor_write_to_slots():
    slots, theirs = memory.Memory(), memory.Memory()
    slots.create(4096, peers_write=False)
    try:
        with pytest.raises(PermissionError):
            os.ftruncate(slots.fd, 0)
        with pytest.raises(PermissionError):
            theirs.adopt(slots.fd, 4096, writable=True)
        with pytest.raises(OSError, match="of another size"):
            theirs.adopt(slots.fd, 8192, writable=False)
    finally:
        slots.close()


@needs_rings
def test_memory_that_is_not_sealed_is_not_mapped():
    descriptor = memory._memfd_create()(b"unsealed", 0)
    try:
        os.ftruncate(descriptor, 4096)
        with pytest.raises(OSError, match="not sealed"):
            memory.Memory().adopt(descriptor, 4096, writable=False)
    finally:
        os.close(descriptor)
