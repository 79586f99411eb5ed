"""What the kernel can do for a connection, and knows of the other host.

All that differs between operating systems for a connected socket is here. All of it is optional:
where a constant, a socket option or an ioctl is missing, as in a sandbox, the mesh works without.
"""

import contextlib
import functools
import math
import select
import socket
import struct
import sys
from collections.abc import Callable
from typing import Final

import trio

if sys.platform == "linux":
    # These are imported now, since later the process may have no descriptor left to do it with.
    import fcntl
    import termios

AnySocket = trio.socket.SocketType | socket.socket

#: Keepalive counts in whole seconds, and needs one to wait and one to probe.
MIN_LIVENESS: Final = 2.0
#: A flag for every send. Python ignores SIGPIPE, but a program may have restored the default, by
#: which a write to a dead peer kills the writer.
NO_SIGNAL: Final[int] = getattr(socket, "MSG_NOSIGNAL", 0)
#: Whether a socket can be used without trio's wrapper. Windows has neither of these calls.
HAS_DIRECT_CALLS: Final = hasattr(socket.socket, "sendmsg") and hasattr(select, "poll")

# macOS's number for an option that does the work of MSG_NOSIGNAL. Python has no name for it.
_SO_NOSIGPIPE: Final = 0x1022
#: Bytes that may wait in the kernel for their turn. More would delay the other lanes; trio's own
#: 16 KiB wakes the writer task for every few packets.
_UNSENT_LIMIT: Final = 2**20
# Linux's numbers, since a Python built against old headers, as conda-forge's is, lacks some names.
_TCP_INFO: Final = 11
_TCP_NOTSENT_LOWAT: Final = 25
_TCP_RTO_MAX_MS: Final = 44  # Linux 6.15 and later
_DEFAULT_RTO_MAX_MS: Final = 120_000
# From struct tcp_info: tcpi_probes, tcpi_unacked, tcpi_last_data_recv, tcpi_last_ack_recv.
_TCP_INFO_FIELDS: Final = struct.Struct("=3xB20xI24xII")


def is_kernel_socket(sock: trio.socket.SocketType) -> bool:
    """Whether trio made this socket itself, and not some custom socket factory."""
    return type(sock).__module__.partition(".")[0] == "trio"


def is_tcp(sock: AnySocket) -> bool:
    return sock.family in (socket.AF_INET, socket.AF_INET6)


def try_option(sock: AnySocket, level: int, option: int, value: int | bytes) -> None:
    with contextlib.suppress(OSError):
        sock.setsockopt(level, option, value)


def forbid_sigpipe(sock: AnySocket) -> None:
    """Best done to a new socket or a listener: macOS refuses it once a peer has reset."""
    if sys.platform == "darwin":
        try_option(sock, socket.SOL_SOCKET, _SO_NOSIGPIPE, 1)


def readiness_check(sock: socket.socket) -> Callable[[], object]:
    """A function that says, without waiting, whether there is something to read."""
    if sys.platform == "win32":
        raise NotImplementedError("a link there goes through trio's stream, and is not polled")
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return functools.partial(poll.poll, 0)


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
            try_option(sock, socket.IPPROTO_TCP, getattr(socket, name), value)
    try_option(sock, socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        # Probes of a full window otherwise back off to one in two minutes. A lower cap than
        # this would make the kernel run out of retransmissions before `liveness` is up.
        cap = min(max(1000, seconds * 1000 // 6), _DEFAULT_RTO_MAX_MS)
        try_option(sock, socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, cap)


class LinuxTcp:
    """The parts of a real TCP connection that only Linux shows.

    `half_closes` says that the link ends its sending with a FIN, before it asks `delivered`.
    """

    def __init__(self, sock: AnySocket, half_closes: bool) -> None:
        self._sock, self._half_closes = sock, half_closes
        try_option(sock, socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_LIMIT)

    @classmethod
    def of(cls, sock: AnySocket, *, half_closes: bool) -> "LinuxTcp | None":
        return cls(sock, half_closes) if sys.platform == "linux" and is_tcp(sock) else None

    def silent_for(self) -> float:
        try:
            info = self._sock.getsockopt(socket.IPPROTO_TCP, _TCP_INFO, _TCP_INFO_FIELDS.size)
            probes, unacked, since_data, since_ack = _TCP_INFO_FIELDS.unpack(info)
        except (OSError, struct.error):
            return 0.0
        # One probe may simply be on its way.
        return float(min(since_data, since_ack) / 1000) if probes >= 2 or unacked else 0.0

    def delivered(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            if sys.platform == "linux":
                outstanding = fcntl.ioctl(self._sock.fileno(), termios.TIOCOUTQ, bytes(4))
                # The FIN counts as one byte, and its acknowledgement may be delayed.
                return int.from_bytes(outstanding, sys.byteorder) <= self._half_closes
        return False

    def prepare_to_close(self, *, lost: bool) -> None:
        if lost:
            # A reset may get through where data does not. Otherwise this kernel would go on
            # answering the other's probes, and that rank would wait for minutes.
            try_option(self._sock, socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        else:
            # Linux drops a closed socket's unsent data once its backoff is at the cap.
            try_option(self._sock, socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, _DEFAULT_RTO_MAX_MS)
