"""The address of a network interface. The standard library can list only their names."""

import ctypes
import ipaddress
import socket
import sys
from collections.abc import Iterator

from .address import is_literal


class _Entry(ctypes.Structure):
    """The first fields of `struct ifaddrs`, which are the same on Linux, macOS and the BSDs."""


_Entry._fields_ = [
    ("next", ctypes.POINTER(_Entry)),
    ("name", ctypes.c_char_p),
    ("flags", ctypes.c_uint),
    ("address", ctypes.c_void_p),
]


def interface_address(name: str, variable: str) -> str:
    """The address of the interface that `variable` names, IPv4 if it has one.

    An IP address stands for itself. That is the only form that works on Windows.

    Raises:
        ValueError: if this machine has no such interface, or it has no address.
    """
    if is_literal(name):
        return name
    found = [] if sys.platform == "win32" else sorted(_addresses(), key=lambda row: row[1].version)
    for interface, address in found:
        if interface == name:
            return str(address)
    names = ", ".join(sorted({interface for interface, _ in found}))
    raise ValueError(
        f"{variable} names {name!r}, but no such interface has an address here: give an IP "
        f"address{names and ', or one of '}{names}"
    )


def _addresses() -> Iterator[tuple[str, ipaddress.IPv4Address | ipaddress.IPv6Address]]:
    libc, first = ctypes.CDLL(None, use_errno=True), ctypes.POINTER(_Entry)()
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        raise OSError(ctypes.get_errno(), "cannot list the network interfaces")
    try:
        cursor = first
        while cursor:
            entry, cursor = cursor.contents, cursor.contents.next
            if entry.address and (address := _read_address(entry.address)):
                yield entry.name.decode(errors="replace"), address
    finally:
        libc.freeifaddrs(first)


def _read_address(sockaddr: int) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    # Linux begins with the family in two bytes; the others with a length, and the family in one.
    head = ctypes.string_at(sockaddr, 2)
    family = int.from_bytes(head, sys.byteorder) if sys.platform == "linux" else head[1]
    if family == socket.AF_INET:
        return ipaddress.IPv4Address(ctypes.string_at(sockaddr + 4, 4))
    if family == socket.AF_INET6:
        address = ipaddress.IPv6Address(ctypes.string_at(sockaddr + 8, 16))
        # A link-local address needs a zone, which differs from one machine to the next.
        return None if address.is_link_local else address
    return None
