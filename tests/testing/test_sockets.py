"""One suite for the fake network and for Linux's loopback, which is the authority."""

import errno
import random
import socket
import struct
import sys
from contextlib import ExitStack

import pytest
import trio
import trio.testing

from trio_collective.testing import FakeNetwork

from .hosts import Hosts, fails_with, fake_hosts, receive_exactly, send_all

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the fake copies Linux")


@pytest.fixture(params=[pytest.param("real", marks=linux_only), "fake", "fake with latency"])
async def hosts(request):
    if request.param == "real":
        with ExitStack() as stack:
            yield Hosts(stack)
    else:
        latency = 0 if request.param == "fake" else (0, 0.002)
        async with fake_hosts(FakeNetwork(latency=latency)) as fake:
            yield fake


async def wait_disconnected(sock):
    # No event says so once the socket is readable for another reason.
    while True:
        try:
            sock.getpeername()
        except OSError as error:
            assert error.errno == errno.ENOTCONN
            return
        await trio.sleep(0.001)


async def reset_by_closing(closer, other):
    await other.send(b"?")
    await closer.recv(1, socket.MSG_PEEK)
    closer.close()
    await wait_disconnected(other)


async def fill(sock):
    """Send until nothing more fits, and return how much did."""
    total = 0

    async def send_for_ever():
        nonlocal total
        while True:
            total += await sock.send(bytes(65536))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send_for_ever)
        await trio.testing.wait_all_tasks_blocked(0.01)
        nursery.cancel_scope.cancel()
    return total


async def test_each_end_knows_the_other(hosts):
    listener = await hosts.listener()
    client = await hosts.dial(listener)
    server, address = await listener.accept()
    with server:
        assert address == server.getpeername() == client.getsockname()
        assert client.getpeername() == server.getsockname() == listener.getsockname()


async def test_megabytes_arrive_whole_and_in_order(hosts):
    client, server = await hosts.pair()
    data = random.Random(0).randbytes(8 << 20)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(send_all, client, data)
        assert await receive_exactly(server, len(data)) == data


async def test_gathered_sends_and_reads_into_a_buffer(hosts):
    client, server = await hosts.pair()
    sent = await client.sendmsg([b"ab", bytearray(), memoryview(b"cdef").cast("H")])
    buffer, filled = bytearray(10), 0
    while filled < sent:
        filled += await server.recv_into(memoryview(buffer)[filled:])
    assert sent and buffer == b"abcdef"[:sent].ljust(10, b"\0")


async def test_a_sender_waits_for_a_reader(hosts):
    client, server = await hosts.pair()
    await receive_exactly(server, await fill(client))
    await client.send(b"!")


async def test_a_port_with_no_listener_refuses(hosts):
    bound = hosts.socket(hosts.server)
    await bound.bind((hosts.ip, 0))
    with fails_with(errno.ECONNREFUSED):
        await hosts.dial(bound)


async def test_bytes_sent_before_accept_are_kept(hosts):
    listener = await hosts.listener()
    with await hosts.dial(listener) as client:
        await send_all(client, b"early")
    server, _ = await listener.accept()
    with server:
        assert await receive_exactly(server, 5) == b"early"
        assert await server.recv(1) == b""


async def test_closing_a_listener_resets_the_unaccepted(hosts):
    listener = await hosts.listener()
    client = await hosts.dial(listener)
    while not listener.is_readable():  # noqa: ASYNC110
        await trio.sleep(0.001)
    listener.close()
    with fails_with(errno.ECONNRESET):
        await client.recv(1)


async def test_a_half_closed_socket_still_receives(hosts):
    client, server = await hosts.pair()
    client.shutdown(socket.SHUT_WR)
    assert await server.recv(1) == b""
    await send_all(server, b"reply")
    assert await receive_exactly(client, 5) == b"reply"
    with fails_with(errno.EPIPE):
        await client.send(b"x")


async def test_two_half_closes_end_the_connection(hosts):
    client, server = await hosts.pair()
    client.shutdown(socket.SHUT_WR)
    server.shutdown(socket.SHUT_WR)
    assert await client.recv(1) == await server.recv(1) == b""
    await wait_disconnected(client)
    with fails_with(errno.ENOTCONN):
        client.shutdown(socket.SHUT_WR)


async def test_shutting_reading_gives_an_end_of_stream(hosts):
    client, _ = await hosts.pair()
    client.shutdown(socket.SHUT_RD)
    assert await client.recv(1) == b""


async def test_only_the_second_send_to_a_closed_peer_fails(hosts):
    client, server = await hosts.pair()
    server.close()
    assert await client.recv(1) == b""
    assert await client.send(b"x") == 1
    await wait_disconnected(client)
    assert await client.recv(1) == b""
    with fails_with(errno.EPIPE):
        await client.send(b"x")


async def test_a_reset_comes_once_and_after_the_bytes_before_it(hosts):
    client, server = await hosts.pair()
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    await send_all(server, b"last words")
    await reset_by_closing(server, client)
    assert await receive_exactly(client, 10) == b"last words"
    with fails_with(errno.ECONNRESET):
        await client.recv(1)
    assert await client.recv(1) == b""
    with fails_with(errno.EPIPE):
        await client.send(b"x")
    with fails_with(errno.ENOTCONN):
        client.shutdown(socket.SHUT_WR)


async def test_a_send_can_take_the_reset_from_the_reader(hosts):
    client, server = await hosts.pair()
    await reset_by_closing(server, client)
    with fails_with(errno.ECONNRESET):
        await client.send(b"x")
    assert await client.recv(1) == b""


async def test_so_error_takes_the_reset(hosts):
    client, server = await hosts.pair()
    await reset_by_closing(server, client)
    errors = [client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for _ in range(2)]
    assert errors == [errno.ECONNRESET, 0]


async def test_a_zero_linger_resets(hosts):
    client, server = await hosts.pair()
    server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    server.close()
    with fails_with(errno.ECONNRESET):
        await client.recv(1)


async def test_a_reset_wakes_a_waiting_sender(hosts):
    client, server = await hosts.pair()
    await fill(client)

    async def send():
        with fails_with(errno.ECONNRESET):
            await send_all(client, bytes(16 << 20))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        await trio.testing.wait_all_tasks_blocked()
        server.close()


async def test_a_listening_port_is_in_use_even_with_reuseaddr(hosts):
    first, second = hosts.socket(hosts.server), hosts.socket(hosts.server)
    for sock in first, second:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    await first.bind((hosts.ip, 0))
    first.listen()
    with fails_with(errno.EADDRINUSE):
        await second.bind(first.getsockname())


async def test_of_two_that_share_a_port_only_one_may_listen(hosts):
    first, second = hosts.socket(hosts.server), hosts.socket(hosts.server)
    for sock in first, second:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    await first.bind((hosts.ip, 0))
    await second.bind(first.getsockname())
    first.listen()
    with fails_with(errno.EADDRINUSE):
        second.listen()


async def test_a_connection_holds_its_port_unless_both_reuse_it(hosts):
    listener = hosts.socket(hosts.server)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    await listener.bind((hosts.ip, 0))
    listener.listen()
    await hosts.dial(listener)
    server, _ = await listener.accept()
    with server:
        listener.close()
        successor = hosts.socket(hosts.server)
        with fails_with(errno.EADDRINUSE):
            await successor.bind(server.getsockname())
        successor.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        await successor.bind(server.getsockname())


async def test_calls_in_the_wrong_state(hosts):
    fresh = hosts.socket(hosts.server)
    assert fresh.getsockname() == ("0.0.0.0", 0)
    with fails_with(errno.ENOTCONN):
        await fresh.recv(1)
    with fails_with(errno.EPIPE):
        await fresh.send(b"x")
    with fails_with(errno.EINVAL):
        await fresh.accept()
    await fresh.bind((hosts.ip, 0))
    with fails_with(errno.EINVAL):
        await fresh.bind((hosts.ip, 0))
    client, _ = await hosts.pair()
    with fails_with(errno.EINVAL):
        client.listen()


async def test_bad_arguments(hosts):
    client, _ = await hosts.pair()
    with pytest.raises(ValueError):
        await client.recv(-1)
    with pytest.raises(TypeError):
        await client.send("text")
    with pytest.raises(ValueError):
        await hosts.socket(hosts.client).bind(hosts.ip)
    with pytest.raises(OverflowError):
        await hosts.socket(hosts.client).bind((hosts.ip, 65536))


async def test_closing_wakes_a_waiter_and_fails_later_calls(hosts):
    client, _ = await hosts.pair()
    listener = await hosts.listener()

    async def expect_closed(call, *args):
        with pytest.raises(trio.ClosedResourceError):
            await call(*args)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(expect_closed, client.recv, 1)
        nursery.start_soon(expect_closed, listener.accept)
        await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(trio.BusyResourceError):
            await client.recv(1)
        client.close()
        listener.close()
    assert client.fileno() == -1
    with fails_with(errno.EBADF):
        await client.send(b"x")


async def test_cancelled_calls_have_no_effect(hosts):
    client, server = await hosts.pair()
    await client.send(b"a")
    await server.recv(1, socket.MSG_PEEK)
    for call, argument in (server.recv, 1), (client.send, b"b"):
        with trio.CancelScope() as scope:
            scope.cancel()
            await call(argument)
        assert scope.cancelled_caught
    await client.send(b"c")
    assert await receive_exactly(server, 2) == b"ac"


async def test_options_are_remembered_and_inherited(hosts):
    listener = await hosts.listener()
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4)
    await hosts.dial(listener)
    server, _ = await listener.accept()
    with server:
        assert server.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 4
        assert server.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) == 0
        assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN, 4) == struct.pack(
            "i", 1
        )
