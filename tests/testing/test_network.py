"""What only a fake network can do, and what it leaves alone."""

import errno
import math
import socket
import ssl
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
import trio
import trio.testing
import trustme

from trio_collective.testing import FakeNetwork, open_cluster, simulated

from .hosts import fails_with, fake_hosts, receive_exactly, send_all


def keep_alive(sock, *, idle, interval, count):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, count)


def fill(sock):
    total = 0
    with pytest.raises(BlockingIOError):
        while True:
            total += sock.send_nowait(bytes(4096))
    return total


async def stays_silent(sock, seconds):
    with trio.move_on_after(seconds) as scope:
        await sock.wait_readable()
    return scope.cancelled_caught


@pytest.mark.parametrize("buffer_size", [1000, 256 * 1024])
@pytest.mark.trio(run=simulated(range(3)))
async def test_streams_pass_trios_own_checks(buffer_size):
    # trio's checks take for granted that bytes arrive in no time.
    async with fake_hosts(FakeNetwork(buffer_size=buffer_size)) as hosts:

        async def make():
            return tuple(trio.SocketStream(sock) for sock in await hosts.pair())

        async def make_clogged():
            streams = await make()
            for stream in streams:
                fill(stream.socket)
            return streams

        await trio.testing.check_half_closeable_stream(make, make_clogged)


async def test_the_buffer_bounds_what_is_unread():
    async with fake_hosts(FakeNetwork(buffer_size=10_000)) as hosts:
        client, server = await hosts.pair()
        assert fill(client) == 10_000
        await receive_exactly(server, 123)
        assert fill(client) == 123


async def test_some_reads_and_writes_are_short():
    async with fake_hosts(FakeNetwork()) as hosts:
        client, server = await hosts.pair()
        writes = [client.send_nowait(bytes(1000)) for _ in range(200)]
        reads = [len(server.recv_nowait(500)) for _ in range(200)]
    for sizes, whole in (writes, 1000), (reads, 500):
        assert 1 <= min(sizes) < 16
        assert 100 < sizes.count(whole) < 200


async def test_a_send_keeps_no_hold_on_its_buffers():
    async with fake_hosts(FakeNetwork(buffer_size=1)) as hosts:
        client, server = await hosts.pair()
        buffer = bytearray(b"a")
        client.sendmsg_nowait([buffer])
        buffer[:] = b"resized"
        assert server.recv_nowait(9) == b"a"


async def test_latency_is_paid_each_way(autojump_clock):
    async with fake_hosts(FakeNetwork(latency=2)) as hosts:
        client = await hosts.dial(listener := await hosts.listener())
        assert trio.current_time() == 4
        await client.send(b"x")
        server, _ = await listener.accept()
        with server:
            assert await server.recv(1) == b"x"
            assert trio.current_time() == 6


@pytest.mark.trio(run=simulated(range(30)))
async def test_a_stream_has_no_gap_whatever_the_network_does():
    network = FakeNetwork(latency=(0.001, 0.5), buffer_size=100)
    data = bytes(range(256)) * 8

    async def flap():
        while True:
            for sides in (0, 1), (1, 0):
                await trio.sleep(0.3)
                network.partition(*sides, one_way=True)
            await trio.sleep(0.2)
            network.heal()

    async with fake_hosts(network) as hosts, trio.open_nursery() as nursery:
        nursery.start_soon(flap)
        client, server = await hosts.pair()
        nursery.start_soon(send_all, client, data)
        assert await receive_exactly(server, len(data)) == data
        nursery.cancel_scope.cancel()


async def test_a_partition_holds_bytes_and_the_close_until_healed(autojump_clock):
    network = FakeNetwork()
    async with fake_hosts(network) as hosts:
        client, server = await hosts.pair()
        network.partition(0, [1, 2])
        await send_all(client, b"late")
        client.close()
        assert await stays_silent(server, 100_000)
        network.heal()
        assert await receive_exactly(server, 4) == b"late"
        assert await server.recv(1) == b""


async def test_a_partition_catches_bytes_in_flight(autojump_clock):
    network = FakeNetwork(latency=1)
    async with fake_hosts(network) as hosts:
        client, server = await hosts.pair()
        await client.send(b"x")
        network.partition(0, 1)
        assert await stays_silent(server, 10)
        network.heal()
        assert await server.recv(1) == b"x"


async def test_one_way_lets_a_buffer_through_but_no_acknowledgement(autojump_clock):
    network = FakeNetwork(buffer_size=100)
    async with fake_hosts(network) as hosts:
        client, server = await hosts.pair()
        network.partition(0, 1, one_way=True)
        await client.send(b"x")
        assert await stays_silent(server, 10)
        await receive_exactly(client, fill(server))
        assert fill(server) == 0
        network.heal()
        assert fill(server) == 100


async def test_dialling_into_a_partition_waits_and_then_times_out(autojump_clock):
    network = FakeNetwork()
    async with fake_hosts(network) as hosts:
        listener = await hosts.listener()
        network.partition(1, 0, one_way=True)
        with fails_with(errno.ETIMEDOUT):
            await hosts.dial(listener)
        assert trio.current_time() == 127
        async with trio.open_nursery() as nursery:
            nursery.start_soon(hosts.dial, listener)
            assert await stays_silent(listener, 10)
            network.heal()
        (await listener.accept())[0].close()
        assert not listener.is_readable()


@pytest.mark.parametrize("sides", [(0, 1), (1, 0)])
@pytest.mark.parametrize("sending", [False, True])
async def test_keepalive_runs_out_if_either_way_is_cut(autojump_clock, sides, sending):
    network = FakeNetwork()
    async with fake_hosts(network) as hosts:
        client, server = await hosts.pair()
        keep_alive(client, idle=10, interval=5, count=4)
        await trio.sleep(1000)
        network.partition(*sides, one_way=True)
        with fails_with(errno.ETIMEDOUT):
            await (send_all(client, bytes(1 << 20)) if sending else client.recv(1))
        assert trio.current_time() == 1030
        network.heal()
        with fails_with(errno.ECONNRESET):
            while await server.recv(1 << 20):
                pass


async def test_shorter_partitions_do_not_add_up(autojump_clock):
    network = FakeNetwork()
    async with fake_hosts(network) as hosts:
        client, server = await hosts.pair()
        keep_alive(client, idle=10, interval=5, count=4)
        for _ in range(3):
            network.partition(0, 1)
            await trio.sleep(29)
            network.heal()
        await trio.testing.wait_all_tasks_blocked()
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == math.inf
        await server.send(b"x")
        assert await client.recv(1) == b"x"


async def test_nothing_outlives_the_block(autojump_clock):
    before = trio.lowlevel.current_statistics().tasks_living
    async with fake_hosts(FakeNetwork(latency=5)) as hosts:
        client, _ = await hosts.pair()
        await client.send(b"x")
    assert trio.lowlevel.current_statistics().tasks_living == before
    assert trio.socket.set_custom_socket_factory(None) is None
    assert trio.socket.set_custom_hostname_resolver(None) is None


async def test_tasks_outside_keep_the_hooks_they_had():
    class Factory(trio.abc.SocketFactory):
        def socket(self, *args):
            return "their socket"

    class Resolver(trio.abc.HostnameResolver):
        async def getaddrinfo(self, *args):
            return "their address"

        async def getnameinfo(self, *args):
            return "their name"

    trio.socket.set_custom_socket_factory(factory := Factory())
    trio.socket.set_custom_hostname_resolver(Resolver())
    async with fake_hosts(FakeNetwork()), fake_hosts(FakeNetwork()):
        assert trio.socket.socket() == "their socket"
        assert await trio.socket.getaddrinfo("rank0", 1) == "their address"
        assert await trio.socket.getnameinfo(("127.0.0.1", 1), 0) == "their name"
    assert trio.socket.set_custom_socket_factory(None) is factory


async def test_tasks_outside_keep_real_sockets():
    async with fake_hosts(FakeNetwork()):
        with trio.socket.socket() as sock:
            assert type(sock).__module__.startswith("trio.")


async def test_tls_over_serve_tcp_opens_no_real_socket(monkeypatch):
    authority = trustme.CA()
    server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("rank1").configure_cert(server_context)
    client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(client_context)

    async def shout(stream):
        async with stream:
            await stream.send_all((await stream.receive_some()).upper())

    monkeypatch.setattr(socket, "socket", None)
    async with open_cluster(2) as cluster:
        cluster.start(partial(trio.serve_ssl_over_tcp, shout, 443, server_context), ranks=[1])
        await trio.testing.wait_all_tasks_blocked()
        async with await trio.open_ssl_over_tcp_stream(
            "rank1", 443, ssl_context=client_context
        ) as stream:
            await stream.send_all(b"hello")
            assert await stream.receive_some() == b"HELLO"
        cluster.crash(1)


async def test_localhost_is_each_hosts_own():
    async def serve():
        await trio.serve_tcp(trio.aclose_forcefully, 80, host="localhost")

    async with open_cluster(1) as cluster:
        cluster.start(serve)
        await trio.testing.wait_all_tasks_blocked()
        for name in "localhost", "rank0":
            with trio.socket.socket() as sock, fails_with(errno.ECONNREFUSED):
                await sock.connect((name, 80))
        [mine] = await trio.open_tcp_listeners(80)
        async with mine, await trio.open_tcp_stream("localhost", 80) as stream:
            assert stream.socket.getsockname()[0] == "127.0.0.1"
        cluster.crash(0)


async def test_names_and_addresses():
    async with open_cluster(300):
        [(*_, address)] = await trio.socket.getaddrinfo("RANK299", 80, type=socket.SOCK_STREAM)
        assert address[0].startswith("127.")
        assert await trio.socket.getnameinfo(address, 0) == ("rank299", "80")
        with pytest.raises(socket.gaierror):
            await trio.socket.getaddrinfo("rank300", 80)
        with trio.socket.socket() as sock:
            with fails_with(errno.EADDRNOTAVAIL):
                await sock.bind(address)
            with fails_with(errno.ENETUNREACH):
                await sock.connect(("127.9.9.9", 80))
        with fails_with(errno.EAFNOSUPPORT):
            trio.socket.socket(socket.AF_INET6)
        with fails_with(errno.EPROTONOSUPPORT):
            trio.socket.socket(type=socket.SOCK_DGRAM)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("seed", "7", TypeError),
        ("latency", "fast", TypeError),
        ("latency", (1, 2, 3), TypeError),
        ("latency", -1, ValueError),
        ("latency", (2, 1), ValueError),
        ("latency", math.nan, ValueError),
        ("latency", math.inf, ValueError),
        ("buffer_size", 0, ValueError),
        ("buffer_size", 1.5, TypeError),
    ],
)
def test_a_bad_setting_is_named(name, value, error):
    with pytest.raises(error, match=name):
        FakeNetwork(**{name: value})


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [(0, [0, 1], ValueError), (0, [], ValueError), (-1, 0, ValueError), ("rank0", 1, TypeError)],
)
async def test_a_bad_partition_is_refused(a, b, error):
    with pytest.raises(error, match="partition"):
        FakeNetwork().partition(a, b)


async def test_one_cut_is_healed_and_the_others_stay(autojump_clock):
    network = FakeNetwork()
    async with fake_hosts(network) as hosts:
        client, server = await hosts.pair()
        network.partition(0, [1, 2])
        await send_all(client, b"late")
        network.heal(2, 0)
        assert await stays_silent(server, 100)
        network.heal(1, 0)
        assert await receive_exactly(server, 4) == b"late"
        with pytest.raises(TypeError, match="both sides"):
            network.heal(0)


async def test_the_tests_own_host_can_be_cut_off(autojump_clock):
    async def hang_up(stream):
        await stream.aclose()

    network = FakeNetwork()
    async with open_cluster(2, network=network) as cluster:
        cluster.start(trio.serve_tcp, hang_up, 80)
        await trio.sleep(1)
        network.partition("test", 0)
        await (await trio.open_tcp_stream("rank1", 80)).aclose()
        with pytest.raises(trio.TooSlowError), trio.fail_after(60):
            await trio.open_tcp_stream("rank0", 80)
        network.heal(["test"], 0)
        await (await trio.open_tcp_stream("rank0", 80)).aclose()
        cluster.crash(0)
        cluster.crash(1)


def test_numpy_ints_and_timedeltas_describe_a_network():
    async def main():
        network = FakeNetwork(seed=np.int64(3), latency=timedelta(seconds=2))
        async with fake_hosts(network) as hosts:
            client, server = await hosts.pair()
            sent_at = trio.current_time()
            await send_all(client, b"x")
            await server.recv(1)
            return trio.current_time() - sent_at

    assert simulated([0])(main) == 2
