"""Memory for large payloads, whose time goes mostly on page faults and on clearing it.

Each measure here needs the C library, and is left out where `ctypes` cannot reach that.
"""

import contextlib
import functools
import io
import mmap
from collections.abc import Callable
from typing import Final

_LARGE: Final = 2**17
_HUGE_PAGES_FROM: Final = 4 * 2**20
#: Just under the size up to which glibc adapts to the blocks that a program frees.
_WARM_HEAP: Final = 31 * 2**20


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
    with contextlib.suppress(Exception):
        import ctypes

        libc, huge_pages = ctypes.CDLL(None), mmap.MADV_HUGEPAGE
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, (ctypes.c_void_p,)
        libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)
        uncleared_bytes = prototype(("PyBytes_FromStringAndSize", ctypes.pythonapi))
        # Having freed a block, untouched here, glibc keeps up to twice its size for reuse.
        # Otherwise it returns each call's payloads to the kernel, and the next faults them in.
        libc.free(libc.malloc(_WARM_HEAP))

        def allocate(size: int) -> io.BytesIO:
            buffer = io.BytesIO(uncleared_bytes(None, size))
            if size >= _HUGE_PAGES_FROM:
                # Only a hint, which numpy gives for its arrays too.
                with buffer.getbuffer() as view:
                    start = ctypes.addressof(ctypes.c_char.from_buffer(view))
                to_next_page = -start % mmap.PAGESIZE
                libc.madvise(start + to_next_page, size - to_next_page, huge_pages)
            return buffer

        return allocate
    return lambda size: io.BytesIO(bytes(size))
