"""Lets go of a mesh in a forked child, whose copies would hide its parent's death."""

import os
import weakref
from typing import Protocol


class _Socket(Protocol):
    def fileno(self) -> int: ...
    def detach(self) -> int: ...


class _Inherited(Protocol):
    def disown(self) -> None: ...


_sockets: weakref.WeakSet[_Socket] = weakref.WeakSet()
_others: weakref.WeakSet[_Inherited] = weakref.WeakSet()


def close_in_children(sock: _Socket) -> None:
    _sockets.add(sock)


def disown_in_children(inherited: _Inherited) -> None:
    _others.add(inherited)


def _after_fork() -> None:
    for sock in list(_sockets):
        if sock.fileno() >= 0:
            # Not trio's close(), which would edit the epoll set that the parent still uses.
            os.close(sock.detach())
    for inherited in list(_others):
        inherited.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
