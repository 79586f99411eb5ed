"""`wrap_streams` over TLS and over Unix sockets."""

import ssl

import pytest
import trio
import trio.testing
import trustme

from trio_collective import PeerFailed, Reduce

from .transports import MiB, Streams, cause, pattern


def unix_pair():
    return [trio.SocketStream(sock) for sock in trio.socket.socketpair()]


@pytest.fixture(scope="module")
def with_tls():
    authority = trustme.CA()
    client = ssl.create_default_context()
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.configure_trust(client)
    authority.issue_cert("peer.test").configure_cert(server)
    return lambda near, far: (
        trio.SSLStream(near, client, server_hostname="peer.test"),
        trio.SSLStream(far, server, server_side=True),
    )


@pytest.fixture(params=["unix", "tls over unix", "tls over memory"])
def other(request, with_tls):
    if request.param == "tls over memory":
        return Streams(lambda: with_tls(*trio.testing.memory_stream_pair()))
    make_pair = unix_pair if request.param == "unix" else lambda: with_tls(*unix_pair())
    return Streams(make_pair, virtual=False)


def test_small_and_large_calls_work_and_the_block_ends_normally(other):
    parts = [b"", pattern(2 * MiB), b"small"]

    async def body(mesh):
        assert await mesh.world.all_gather(parts[mesh.rank]) == parts
        await mesh.mailbox("box").send(mesh.rank, to=(mesh.rank + 1) % 3)
        return await mesh.world.all_reduce((await mesh.mailbox("box").receive()).value, Reduce.SUM)

    assert other.run(3, body) == [3] * 3


def test_a_failure_reaches_every_rank(other):
    async def body(mesh):
        if mesh.rank == 2:
            raise ValueError("bad batch")
        await mesh.world.barrier()

    assert [cause(o, PeerFailed).message for o in other.outcomes(3, body)[:2]] == ["bad batch"] * 2
