"""Buffers for large payloads, whose time goes mostly on clearing memory and on page faults.

`bytes(size)` writes zeros that the payload then overwrites, so a large buffer is made through
Python's C API, which leaves it as it is. The largest also ask for huge pages, as numpy's arrays
do. Both measures concern the one buffer, and leave the process's allocator as the program set it.
"""

import contextlib
import functools
import io
import mmap
import sys
from collections.abc import Callable
from typing import Final

_LARGE: Final = 2**17
_HUGE_PAGES_FROM: Final = 4 * 2**20
_MADV_HUGEPAGE: Final = 14  # Linux's number, for which some builds of Python have no name.


def new_buffer(size: int) -> io.BytesIO:
    """A buffer to fill through `getbuffer`, whose `getvalue` then makes no copy.

    It may hold anything at first, so all of it must be written before anyone sees it.

    BytesIO adopts a bytes object that nothing else refers to, and gives the same one back,
    provided that every view of it has been released.
    """
    try:
        return io.BytesIO(bytes(size)) if size < _LARGE else _large_allocator()(size)
    except (MemoryError, OverflowError):
        raise MemoryError(f"no memory for a payload of {size} bytes") from None


@functools.cache
def _large_allocator() -> Callable[[int], io.BytesIO]:
    # A Python may have been built without ctypes, or be linked so that it cannot load libc.
    with contextlib.suppress(ImportError, OSError, AttributeError):
        if sys.platform == "linux":
            return _linux_allocator()
    return lambda size: io.BytesIO(bytes(size))


def _linux_allocator() -> Callable[[int], io.BytesIO]:
    import ctypes

    # Functions of this kind keep the GIL, which a busy thread would be slow to give back.
    address, length = ctypes.c_void_p, ctypes.c_ssize_t
    make_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, address, length)
    uncleared_bytes = make_bytes(("PyBytes_FromStringAndSize", ctypes.pythonapi))
    advise = ctypes.PYFUNCTYPE(ctypes.c_int, address, length, ctypes.c_int)
    madvise = advise(("madvise", ctypes.CDLL(None)))

    def allocate(size: int) -> io.BytesIO:
        buffer = io.BytesIO(uncleared_bytes(None, size))
        if size >= _HUGE_PAGES_FROM:
            with buffer.getbuffer() as view:
                start = ctypes.addressof(ctypes.c_char.from_buffer(view))
            to_next_page = -start % mmap.PAGESIZE
            madvise(start + to_next_page, size - to_next_page, _MADV_HUGEPAGE)
        return buffer

    return allocate
