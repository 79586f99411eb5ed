"""Socket options: all are remembered, and a few have an effect."""

import socket
import struct
import sys

import attrs

if sys.platform == "darwin":
    _KEEPIDLE = socket.TCP_KEEPALIVE
else:
    _KEEPIDLE = socket.TCP_KEEPIDLE


@attrs.frozen
class Options:
    values: dict[tuple[int, int], int | bytes] = attrs.Factory(dict)

    def copy(self) -> "Options":
        return Options(dict(self.values))

    def number(self, level: int, option: int, default: int = 0) -> int:
        value = self.values.get((level, option), default)
        return value if isinstance(value, int) else int.from_bytes(value[:4], sys.byteorder)

    @property
    def keepalive(self) -> int | None:
        """How many seconds a peer may be unreachable. The defaults are Linux's."""
        if not self.number(socket.SOL_SOCKET, socket.SO_KEEPALIVE):
            return None
        idle = self.number(socket.IPPROTO_TCP, _KEEPIDLE, 7200)
        interval = self.number(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 75)
        return idle + interval * self.number(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 9)

    @property
    def resets_on_close(self) -> bool:
        return self.values.get((socket.SOL_SOCKET, socket.SO_LINGER)) == struct.pack("ii", 1, 0)
