"""Joins through torch's real stores, on loopback. test_stores.py runs it."""

import socket
import sys

import pytest
import trio
from torch import distributed

from trio_collective import CollectiveErrorGroup, causes, join_mesh
from trio_collective._core.connect.variables import environment

from .support import reserved


async def form(inside=lambda rank: None, **options):
    async def main(rank):
        async with join_mesh(rank=rank, size=3, timeout=60, **options) as mesh:
            inside(rank)
            assert await mesh.world.all_gather_object(rank) == [0, 1, 2]

    async with trio.open_nursery() as nursery:
        for rank in range(3):
            nursery.start_soon(main, rank)


def serve(host, port):
    descriptor = socket.create_server((host, port)).detach()
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": descriptor}
    return distributed.TCPStore(host, port, **options)


async def through_the_programs_store(host, port):
    store = serve(host, port)
    for _ in range(2):
        await form(store=distributed.PrefixStore("a", distributed.PrefixStore("b", store)))
    await form(store=distributed.FileStore(f"{sys.argv[1]}/store", -1), bind=host)
    await form(store=distributed.HashStore(), bind=host)


async def through_a_store_that_init_process_group_serves(host, port):
    store = serve(host, port)
    await form()
    assert store.check(["trio_collective/''"])


async def through_a_store_that_rank_0_serves_only_while_joining(host, port):
    for _ in range(2):
        await form(lambda rank: socket.create_server((host, port)).close())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: form(name="a"))
        nursery.start_soon(lambda: form(name="b"))


async def with_no_store_there(host, port):
    with pytest.raises(CollectiveErrorGroup) as caught:
        async with join_mesh(rank=1, size=2, timeout=0.2):
            pass
    assert f"cannot reach torch's store at {host}:{port}" in str(causes(caught.value)[0])


async def cancelled_while_the_store_is_mute(host, port):
    with trio.socket.from_stdlib_socket(socket.create_server((host, port))) as mute:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(join_mesh(rank=1, size=2).__aenter__)
            (await mute.accept())[0].close()
            held, _ = await mute.accept()
            await held.recv(1)
            nursery.cancel_scope.cancel()
        # Left open, or the abandoned thread would have torch print its failure.
        held.detach()


if __name__ == "__main__":
    for check in (
        through_the_programs_store,
        through_a_store_that_init_process_group_serves,
        through_a_store_that_rank_0_serves_only_while_joining,
        with_no_store_there,
        cancelled_while_the_store_is_mute,
    ):
        with reserved() as address:
            host, port = address.split(":")
            environment.set({"MASTER_ADDR": host, "MASTER_PORT": port})
            trio.run(check, host, int(port))
    print("all passed")
