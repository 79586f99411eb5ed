"""What becomes of the meshes that are open when their process exits or forks.

At exit, a mesh that is still open fails, and its peers are told why. A forked child must leave its
parent's meshes alone, so it marks its copies as closed, without touching their sockets.
"""

import atexit

# This registers an exit hook that waits for child processes, which may be waiting for our mesh.
# Hooks run in reverse order, so importing it now makes ours run first.
import multiprocessing.util
import os
import sys
import threading
from typing import TYPE_CHECKING

from .thread import forget_thread

if TYPE_CHECKING:
    from .driver import Driver

open_meshes: dict["Driver", None] = {}
#: The parent's meshes. They are kept, so that no finaliser touches what the parent still uses.
_disowned: list["Driver"] = []
_hooked_process: int | None = None


def register(mesh: "Driver") -> None:
    global _hooked_process
    open_meshes[mesh] = None
    if _hooked_process != os.getpid():
        _hooked_process = os.getpid()
        multiprocessing.util.Finalize(None, _end_child, exitpriority=0)


def _fatal_error() -> BaseException | None:
    """The exception with which this process is ending, as far as Python lets a hook know."""
    error = sys.exception()
    if error is None and not hasattr(sys, "ps1"):
        error = getattr(sys, "last_value", None)
    if isinstance(error, SystemExit) and not error.code:
        return None
    return error if isinstance(error, BaseException) else None


def _end(meshes: list["Driver"], error: BaseException | None) -> None:
    # A normal end could wait for ever, and would vouch for a body that may have died.
    unclosed = RuntimeError("the process exited without closing its mesh")
    errors = {m: unclosed if error is None and not m.may_be_left_open else error for m in meshes}
    # All are told first, since each may take a moment to hand over its last bytes.
    for mesh, reason in errors.items():
        if reason is not None:
            mesh.fail(reason)
    for mesh, reason in errors.items():
        mesh.leave(reason)


def _end_child() -> None:
    """A child of `multiprocessing` waits for its own children next, and may skip `atexit`."""
    error, awaits_children = _fatal_error(), bool(multiprocessing.active_children())

    def end_after_other_threads() -> None:
        while others := _other_threads():
            others[0].join()
        # Any other mesh may yet be closed by one of the program's own exit hooks.
        _end(
            [mesh for mesh in list(open_meshes) if mesh.may_be_left_open or awaits_children], error
        )

    # The process lives on until its other threads end, and they may be using a mesh.
    if _other_threads():
        threading.Thread(target=end_after_other_threads, daemon=False).start()
    else:
        end_after_other_threads()


def _other_threads() -> list[threading.Thread]:
    ours = (threading.current_thread(), threading.main_thread())
    return [t for t in threading.enumerate() if t not in ours and t.is_alive() and not t.daemon]


def _after_fork() -> None:
    forget_thread()
    for mesh in open_meshes:
        mesh.block.disown()
    _disowned.extend(open_meshes)
    open_meshes.clear()


atexit.register(lambda: _end(list(open_meshes), _fatal_error()))
if sys.platform != "win32":  # Windows cannot fork.
    os.register_at_fork(after_in_child=_after_fork)
