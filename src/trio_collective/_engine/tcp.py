"""The kernel's sockets: inline calls, and what the kernel knows of the other host."""

import contextlib
import math
import socket
import struct
import sys
from collections.abc import Coroutine
from typing import Final

import trio

from .fork import close_in_children
from .inline import InlineSocket

#: Keepalive counts in whole seconds, and needs one to wait and one to probe.
MIN_LIVENESS: Final = 2.0

#: Bytes that may wait in the kernel for their turn. More would delay the other lanes; trio's own
#: 16 KiB wakes the writer task for every few packets.
_UNSENT_LIMIT: Final = 2**20
# By Linux's numbers: a Python built against old headers, as conda-forge's is, lacks the names.
_TCP_NOTSENT_LOWAT: Final = 25
_TCP_RTO_MAX_MS: Final = 44  # Linux 6.15 and later
_DEFAULT_RTO_MAX_MS: Final = 120_000
# From struct tcp_info: tcpi_probes, tcpi_unacked, tcpi_last_data_recv, tcpi_last_ack_recv.
_TCP_INFO: Final = struct.Struct("=3xB20xI24xII")


def is_kernel_socket(sock: trio.socket.SocketType) -> bool:
    """Whether trio made this socket itself, and not some custom socket factory."""
    return type(sock).__module__.partition(".")[0] == "trio"


def is_tcp(sock: trio.socket.SocketType | socket.socket) -> bool:
    return sock.family in (socket.AF_INET, socket.AF_INET6)


def keep_alive(sock: trio.socket.SocketType, liveness: float) -> None:
    """Have the kernel probe the other host, and give up within `liveness` seconds.

    The other kernel answers however busy its process is. TCP_USER_TIMEOUT is not used, because
    it also ends a connection to a live peer whose window is full.
    """
    if math.isinf(liveness) or not is_tcp(sock):
        return
    seconds = int(max(liveness, MIN_LIVENESS))
    step = min(max(1, seconds // 10), 32767)
    options = {
        "TCP_KEEPIDLE": step,
        "TCP_KEEPALIVE": step,  # macOS's name for the above
        "TCP_KEEPINTVL": step,
        "TCP_KEEPCNT": min(seconds // step - 1, 127),
    }
    for name, value in options.items():
        if hasattr(socket, name):
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        # Probes of a full window otherwise back off to one in two minutes. A lower cap than
        # this would make the kernel run out of retransmissions before `liveness` is up.
        with contextlib.suppress(OSError):
            cap = min(max(1000, seconds * 1000 // 6), _DEFAULT_RTO_MAX_MS)
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, cap)


def restore_patience(sock: trio.socket.SocketType | socket.socket) -> None:
    """Before closing: Linux drops a closed socket's unsent data once its backoff is at the cap."""
    if sys.platform == "linux" and is_tcp(sock):
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, _DEFAULT_RTO_MAX_MS)


class KernelSocket(socket.socket, InlineSocket):
    """Takes over a trio socket's descriptor, since trio has no calls that do not await."""

    __slots__ = ("has_tcp_info",)

    def __init__(self, sock: trio.socket.SocketType) -> None:
        super().__init__(sock.family, sock.type, sock.proto, sock.detach())
        self.setblocking(False)
        close_in_children(self)
        self.has_tcp_info = sys.platform == "linux" and is_tcp(self)
        if self.has_tcp_info:
            with contextlib.suppress(OSError):
                self.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_LIMIT)

    # The C functions themselves: a Python frame around each would show in a small call's time.
    send_nowait = socket.socket.send
    sendmsg_nowait = getattr(socket.socket, "sendmsg", None)  # type: ignore[assignment]
    recv_nowait = socket.socket.recv
    recv_into_nowait = socket.socket.recv_into

    # For the same reason, the caller awaits trio's own coroutine.
    def wait_readable(self) -> Coroutine[None, None, None]:
        return trio.lowlevel.wait_readable(self.fileno())  # noqa: ASYNC105

    def wait_writable(self) -> Coroutine[None, None, None]:
        return trio.lowlevel.wait_writable(self.fileno())  # noqa: ASYNC105

    def close(self) -> None:
        if self.fileno() >= 0:
            trio.lowlevel.notify_closing(self)
            restore_patience(self)
        super().close()

    def unanswered_for(self) -> float:
        """Seconds since the other host was heard from, if it owes an answer; otherwise 0."""
        info = self.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        probes, unacked, since_data, since_ack = _TCP_INFO.unpack(info)
        # One probe may simply be on its way.
        return float(min(since_data, since_ack) / 1000) if probes >= 2 or unacked else 0.0

    def delivered(self) -> bool:
        """Whether the other kernel is known to have all that was sent before `shutdown`."""
        if not self.has_tcp_info:
            return not is_tcp(self)
        import fcntl
        import termios

        outstanding = fcntl.ioctl(self, termios.TIOCOUTQ, bytes(4))
        # The FIN counts as one byte, and its acknowledgement may be delayed.
        return int.from_bytes(outstanding, sys.byteorder) <= 1
