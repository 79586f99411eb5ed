"""Memory that two processes share. It has no name, so it goes with the last one that has it."""

import contextlib
import errno
import functools
import math
import mmap
import os
import sys
from collections.abc import Callable
from typing import Final

from ..fork import disown_in_children

if sys.platform == "linux":
    import fcntl
    import resource

# We use Linux's numbers and call libc, since conda-forge's Pythons lack these names.
_CLOSE_ON_EXEC_AND_ALLOW_SEALING: Final = 1 | 2
_ADD_SEALS: Final = 1033
_GET_SEALS: Final = 1034
_NO_MORE_SEALS: Final = 1
_NO_SHRINKING: Final = 2
_NO_GROWING: Final = 4
_NO_NEW_WRITERS: Final = 16


@functools.cache
def _memfd_create() -> Callable[[bytes, int], int]:
    try:
        import ctypes

        return ctypes.CDLL(None).memfd_create
    except Exception as error:
        raise OSError(errno.ENOSYS, "there is no memfd_create") from error


def spare_address_space() -> float:
    """How many more bytes this process may map under `ulimit -v`. Raises `OSError`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return math.inf
    with open("/proc/self/statm", "rb") as figures:
        return limit - int(figures.read().split()[0]) * mmap.PAGESIZE


class Memory:
    """One mapping, with the descriptor by which a peer can map it too. Raises `OSError`."""

    #: Set by `create` or `adopt`.
    map: mmap.mmap

    def __init__(self) -> None:
        self.fd = -1
        self._views: list[memoryview] = []
        disown_in_children(self)

    def create(self, size: int, *, peers_write: bool) -> None:
        self.fd = _memfd_create()(b"trio-collective", _CLOSE_ON_EXEC_AND_ALLOW_SEALING)
        if self.fd < 0:
            raise OSError(errno.ENOSYS, "memfd_create failed")
        os.ftruncate(self.fd, size)
        self.map = mmap.mmap(self.fd, size)
        seals = _NO_SHRINKING | _NO_GROWING | _NO_MORE_SEALS
        try:
            fcntl.fcntl(self.fd, _ADD_SEALS, seals if peers_write else seals | _NO_NEW_WRITERS)
        except OSError as error:  # F_SEAL_FUTURE_WRITE is new in Linux 5.1.
            raise OSError(error.errno, "this kernel cannot seal shared memory") from None

    def adopt(self, fd: int, size: int, *, writable: bool) -> None:
        """Map a peer's memory. If the peer could shrink it, a read here would be a SIGBUS."""
        if not fcntl.fcntl(fd, _GET_SEALS) & _NO_SHRINKING or os.fstat(fd).st_size != size:
            raise OSError(errno.EPROTO, "memory that is not sealed, or of another size")
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        self.map = mmap.mmap(fd, size, access=access)

    def view(self, start: int, end: int, *, words: bool = False) -> memoryview:
        """A part of the mapping, until `close`."""
        with memoryview(self.map) as whole:
            self._views.append(whole[start:end].cast("Q" if words else "B"))
        return self._views[-1]

    def close_descriptor(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def close(self) -> None:
        self.close_descriptor()
        while self._views:
            self._views.pop().release()
        # It may never have been mapped. Or a traceback holds a slice, and the mapping goes with it.
        with contextlib.suppress(KeyError, BufferError):
            vars(self).pop("map").close()

    disown = close
