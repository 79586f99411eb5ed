"""Lets trio start under wine 8, as `sitecustomize`. Real Windows needs none of this.

trio asks for the handle under each socket, to see through network filters. wine lacks that ioctl,
and has no filters, so the socket's own handle is the answer.
"""

from trio._core import _io_windows


def own_handle(sock, which=None):
    return _io_windows._handle(sock.fileno() if hasattr(sock, "fileno") else sock)


_io_windows._get_underlying_socket = own_handle
