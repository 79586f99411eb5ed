"""Connecting through the kernel's sockets."""

import contextlib
import errno
import itertools
import os
import socket
import subprocess
import sys

import pytest
import trio

from trio_collective import (
    CollectiveErrorGroup,
    Listener,
    Settings,
    TransportError,
    Wire,
    causes,
    join_mesh,
    open_mesh,
)

from .support import CancelAtStep, DictStore, reserved


async def openings(way, address, size, **options):
    if way == "join_mesh":
        return [join_mesh(address, rank=rank, size=size, **options) for rank in range(size)]
    host, _, port = address.rpartition(":")
    listeners = [await Listener.bind(host, int(port) * (rank == 0)) for rank in range(size)]
    addresses = [listener.address for listener in listeners]
    return [open_mesh(rank, each, addresses, **options) for rank, each in enumerate(listeners)]


async def assert_forms(ranks, mark=b""):
    async def main(opening):
        async with opening as mesh:
            gathered = await mesh.world.all_gather(mark + bytes([mesh.rank]))
            assert gathered == [mark + bytes([rank]) for rank in range(len(ranks))]

    async with trio.open_nursery() as nursery:
        for opening in ranks:
            nursery.start_soon(main, opening)


def descriptors():
    return sorted(os.listdir("/proc/self/fd"))


both_ways = pytest.mark.parametrize("way", ["open_mesh", "join_mesh"])
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc and limits")


@both_ways
@pytest.mark.parametrize("wire", Wire)
async def test_a_mesh_forms_on_loopback_and_logs_no_warning(way, wire, caplog):
    with reserved() as address:
        await assert_forms(await openings(way, address, 4, settings=Settings(wire=wire)))
    assert caplog.records == []


@both_ways
async def test_ipv6(way):
    with reserved("::1") as address:
        assert address.startswith("[::1]:")
        await assert_forms(await openings(way, address, 3))


async def test_localhost_is_a_rendezvous(caplog):
    with reserved() as address:
        by_name = address.replace("127.0.0.1", "localhost")
        await assert_forms(await openings("join_mesh", by_name, 3))
    assert caplog.records == []


@both_ways
async def test_the_port_serves_again_at_once_20_times(way):
    with reserved() as address:
        for generation in range(20):
            await assert_forms(await openings(way, address, 3), bytes([generation]))


@both_ways
async def test_20_meshes_form_at_once(way):
    with contextlib.ExitStack() as stack:
        async with trio.open_nursery() as nursery:
            for number in range(20):
                ranks = await openings(way, stack.enter_context(reserved()), 3)
                nursery.start_soon(assert_forms, ranks, bytes([number]))


async def test_a_taken_port_is_named_by_join_mesh_and_by_listener():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(CollectiveErrorGroup) as caught:
            async with join_mesh(f"127.0.0.1:{port}", rank=0, size=2):
                pass
        with pytest.raises(OSError, match=f"127.0.0.1:{port}: ") as refused:
            await Listener.bind("127.0.0.1", port)
    [cause] = causes(caught.value)
    assert isinstance(cause, TransportError)
    assert f"127.0.0.1:{port}: " in str(cause)
    assert cause.__cause__.errno == refused.value.errno == errno.EADDRINUSE


@linux_only
@both_ways
async def test_cancelling_at_any_point_leaves_no_descriptor_or_task(way):
    async def stay(opening):
        # Each is cancelled, but may hear of another's cancellation first.
        with contextlib.suppress(CollectiveErrorGroup):
            async with opening:
                scope.cancel()
                entered.append(True)

    entered = []
    with reserved() as address:
        before = descriptors(), trio.lowlevel.current_statistics().tasks_living
        for steps in itertools.count(1, 5):
            ranks = await openings(way, address, 3, settings=Settings(secret="hush"))
            async with trio.open_nursery() as nursery:
                scope = nursery.cancel_scope
                instrument = CancelAtStep(scope, steps)
                trio.lowlevel.add_instrument(instrument)
                for opening in ranks:
                    nursery.start_soon(stay, opening)
            trio.lowlevel.remove_instrument(instrument)
            assert (descriptors(), trio.lowlevel.current_statistics().tasks_living) == before
            if entered:
                break
    assert steps > 50


STARVED = """
import os, resource, sys, trio
os.environ["TRIO_COLLECTIVE_SECRET"] = "so that no key file is opened"
from trio_collective import CollectiveErrorGroup, Listener, causes, join_mesh, open_mesh

async def main(way, address, spare):
    size = 3
    if way == "join_mesh":
        ranks = [join_mesh(address, rank=rank, size=size) for rank in range(size)]
    else:
        listeners = [await Listener.bind("127.0.0.1") for _ in range(size)]
        addresses = [listener.address for listener in listeners]
        ranks = [open_mesh(rank, each, addresses) for rank, each in enumerate(listeners)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
    held = []
    try:
        while True:
            held.append(os.dup(1))
    except OSError:
        for _ in range(spare):
            os.close(held.pop())

    async def run(opening):
        try:
            async with opening:
                pass
        except CollectiveErrorGroup as error:
            print(*causes(error))
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for opening in ranks:
            nursery.start_soon(run, opening)

trio.run(main, sys.argv[1], sys.argv[2], int(sys.argv[3]))
"""


@linux_only
@both_ways
@pytest.mark.parametrize("spare", [0, 3, 5])
def test_running_out_of_descriptors_names_the_limit(way, spare):
    with reserved() as address:
        command = [sys.executable, "-W", "error", "-c", STARVED, way, address, str(spare)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert "the limit, RLIMIT_NOFILE, is 40" in done.stdout.splitlines()[0]


@both_ways
async def test_no_socket_option_is_needed_to_connect(way, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOPROTOOPT, "Protocol not available")

    monkeypatch.setattr(socket.socket, "setsockopt", refuse)
    if way == "open_mesh":
        await assert_forms(await openings(way, "127.0.0.1:0", 3))
    else:
        await assert_forms(await openings(way, None, 3, store=DictStore(), bind="127.0.0.1"))
