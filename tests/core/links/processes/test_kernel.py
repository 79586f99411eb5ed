"""What the library assumes of Linux's TCP, checked against its headers and a live socket."""

import errno
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from trio_collective._core.links import kernel
from trio_collective._core.links.streams import open_link

from ....namespaces import open_hosts
from .support import finish, started, tcp_table, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="this is about Linux")

FIELDS = ["tcpi_probes", "tcpi_unacked", "tcpi_last_data_recv", "tcpi_last_ack_recv"]


def test_tcp_info_is_read_at_the_offsets_in_the_kernels_header(tmp_path):
    if shutil.which("cc") is None or not Path("/usr/include/linux/tcp.h").exists():
        pytest.skip("this needs a C compiler and the kernel's headers")
    values = ", ".join(f".{name} = {number}" for number, name in enumerate(FIELDS, start=1))
    source = f"""
        #include <linux/tcp.h>
        #include <stdio.h>
        struct tcp_info info = {{{values}}};
        int main(void) {{ return fwrite(&info, sizeof info, 1, stdout) != 1; }}
    """
    program = tmp_path / "info"
    subprocess.run(["cc", "-x", "c", "-", "-o", program], input=source.encode(), check=True)
    assert kernel._TCP_INFO_FIELDS.unpack_from(subprocess.check_output([program])) == (1, 2, 3, 4)


def option(sock, number):
    return sock.getsockopt(socket.IPPROTO_TCP, number)


@pytest.mark.parametrize("liveness", [0.1, 2, 2.9, 3, 19, 29, 30, 300, 86400, 10**6])
async def test_keepalive_gives_up_shortly_before_liveness(liveness):
    with trio.socket.socket() as sock:
        kernel.keep_alive(sock, liveness)
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        interval, probes = option(sock, socket.TCP_KEEPINTVL), option(sock, socket.TCP_KEEPCNT)
        gives_up = option(sock, socket.TCP_KEEPIDLE) + probes * interval
    assert gives_up <= max(liveness, kernel.MIN_LIVENESS) < gives_up + interval


@pytest.mark.parametrize("liveness", [2, 6, 30, 300, 900])
async def test_capped_retransmissions_do_not_run_out_before_liveness(liveness):
    with trio.socket.socket() as sock:
        kernel.keep_alive(sock, liveness)
        try:
            cap = option(sock, kernel._TCP_RTO_MAX_MS) / 1000
        except OSError:
            cap = 120  # before Linux 6.15
        else:
            assert cap <= max(1, liveness / 6)
    # With the default tcp_retries2 the kernel waits 16 times, from 0.2 s and doubling.
    assert sum(min(0.2 * 2**tries, cap) for tries in range(16)) > liveness


async def test_a_socket_is_closed_with_the_kernels_own_cap():
    # With ours, the kernel would drop what a slow peer has yet to take within seconds.
    with trio.socket.socket() as sock:
        kernel.keep_alive(sock, 2)
        with socket.fromfd(sock.fileno(), sock.family, sock.type) as same:
            await open_link(trio.SocketStream(sock)).aclose(lost=False)
            try:
                cap = option(same, kernel._TCP_RTO_MAX_MS)
            except OSError as error:
                assert error.errno == errno.ENOPROTOOPT  # before Linux 6.15
            else:
                assert cap == 120_000


def test_a_dial_that_connects_to_itself_does_not_keep_rank_0_from_its_port():
    # With no listener there yet, the kernel may give a dialler the very port that it dials.
    narrow = "echo 40000 40003 > /proc/sys/net/ipv4/ip_local_port_range"
    with open_hosts(1) as [host], started(2, [host, host]) as ranks:
        subprocess.run(host.command("sh", "-c", narrow), check=True)
        ranks[1].tell("join", "127.0.0.1:40000", 1, 2)
        ranks[1].expect("connecting")
        wait_until(lambda: any(row.local == row.remote for row in tcp_table(ranks[1])))
        ranks[0].tell("join", "127.0.0.1:40000", 0, 2)
        ranks[0].expect("connecting")
        for rank in ranks:
            rank.expect("entered")
        finish(ranks)
