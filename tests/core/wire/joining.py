"""A scripted side of the rendezvous, against real ranks that join on the fake network."""

import contextlib

import trio

from trio_collective import CollectiveErrorGroup, join_mesh
from trio_collective._core.connect.conversation import Conversation, HungUp
from trio_collective._core.connect.launchers import find_launch
from trio_collective._core.connect.variables import SECRET_VARIABLE, read_variable
from trio_collective.testing import open_cluster

from . import spec

TIMEOUT = 0.3


def register(rank=1, size=3, **changes):
    fields = {"name": "", "job": "", "wire": "NATIVE", "address": ["127.0.0.1", 9]} | changes
    return spec.record("Register", hello=spec.hello(rank, size), **fields)


def table(*addresses):
    return spec.record("Table", hello=spec.hello(0, 3, attempt="a"), addresses=addresses)


async def _join():
    try:
        async with join_mesh(timeout=TIMEOUT):
            pass
    except CollectiveErrorGroup as group:
        return group


async def _say(conversation, bodies):
    for body in bodies:
        await trio.sleep(0.05)
        await conversation.write(len(body).to_bytes(4, "little") + body)
    await trio.sleep(TIMEOUT)


async def _call(bodies):
    placement = find_launch(None, None, None)
    await trio.sleep(0.01)
    with contextlib.suppress(HungUp):
        address = placement.rendezvous
        async with await trio.open_tcp_stream(address.host, address.port) as stream:
            conversation = Conversation(stream, "the rendezvous")
            await conversation.greet(read_variable(SECRET_VARIABLE))
            await _say(conversation, bodies)


async def _serve(bodies):
    placement = find_launch(None, None, None)
    with trio.socket.socket() as sock, contextlib.suppress(HungUp):
        await sock.bind((placement.rendezvous.host, placement.rendezvous.port))
        sock.listen()
        async with await trio.SocketListener(sock).accept() as stream:
            conversation = Conversation(stream, "a caller")
            await conversation.answer(read_variable(SECRET_VARIABLE))
            await _say(conversation, bodies)


async def join_with_script(bodies, *, as_rendezvous):
    """Return the real ranks' error groups, in a mesh of three.

    The script says `bodies` as rank 0 to a real rank 2, or as rank 1 among real ranks 0 and 2.
    """
    async with open_cluster(3) as cluster:
        if as_rendezvous:
            cluster.start(_serve, bodies, ranks=[0])
        else:
            cluster.start(_join, ranks=[0])
            cluster.start(_call, bodies, ranks=[1])
        cluster.start(_join, ranks=[2])
        outcomes = await cluster.outcomes()
    for outcome in outcomes:
        if outcome.error is not None:
            raise outcome.error
    return [outcome.value for outcome in outcomes if outcome.value is not None]
