"""`wrap_streams` over TLS and over Unix sockets."""

import ssl

import pytest
import trio
import trio.testing
import trustme

from trio_collective import PeerFailed, Reduce

from ..transports import MiB, Streams, cause, pattern
from ..valves import Valve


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


def test_a_broken_write_under_tls_does_not_hide_the_notice(with_tls):
    near, far = (Valve(end, [100]) for end in trio.testing.memory_stream_pair())

    async def break_write():
        raise trio.BrokenResourceError

    async def body(mesh):
        await trio.sleep_until(1)
        if mesh.rank == 1:
            for _ in range(10):  # so that the notice is not in the first record
                await mesh.mailbox("box").send(bytes(1000), to=0)
            raise ValueError("the first cause")
        near.stream.send_stream.send_all_hook = break_write
        await mesh.world.barrier()

    outcome, _ = Streams(lambda: with_tls(near, far)).outcomes(2, body)
    assert cause(outcome, PeerFailed).message == "the first cause"
