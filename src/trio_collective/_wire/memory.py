"""Memory for large payloads, whose time goes mostly on page faults."""

import contextlib
import functools
import io
import mmap
from collections.abc import Callable
from typing import Final

_HUGE_PAGES_FROM: Final = 4 * 2**20


def new_buffer(size: int) -> io.BytesIO:
    """A buffer to fill through `getbuffer`, whose `getvalue` then makes no copy.

    BytesIO adopts a bytes object that nothing else refers to, and gives the same one back,
    provided that every view of it has been released.
    """
    buffer = io.BytesIO(bytes(size))
    if size >= _HUGE_PAGES_FROM and (advise := _huge_page_adviser()) is not None:
        with buffer.getbuffer() as view:
            advise(view)
    return buffer


@functools.cache
def _huge_page_adviser() -> Callable[[memoryview], None] | None:
    """Asks Linux for huge pages, as numpy does for its arrays. It is only a hint."""
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        madvise, advice = ctypes.CDLL(None).madvise, mmap.MADV_HUGEPAGE
        madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

        def advise(view: memoryview) -> None:
            start = ctypes.addressof(ctypes.c_char.from_buffer(view))
            to_next_page = -start % mmap.PAGESIZE
            madvise(start + to_next_page, len(view) - to_next_page, advice)

        return advise
    return None
