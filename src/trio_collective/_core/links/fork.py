"""Closes a mesh's sockets and memory in a forked child.

A connection stays open while any process has it. If a child such as a data loader's worker kept
its copies, the other ranks would not notice the death of its parent.
"""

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
            # trio's close() would change the epoll set, which the parent still uses.
            os.close(sock.detach())
    for inherited in list(_others):
        inherited.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
