"""Records one rank's calls in one mesh, for `trio-collective trace` to merge.

A recording is a series of files, its parts, each of which can be read without the others. That is
how a long run stays within bounds: the process deletes its oldest parts. A part has one JSON value
on each line, so one that is cut off loses only its last lines.

    {"version": 2, "rank": ..., "places": ..., "clock": ..., "epoch": ..., "serial": ...,
     "part": ..., "dropped_until": ...}
    {"define": number, "kind": ..., "name": ..., "group": ..., "lane": ..., "members": ...,
     "root": ...}
    [number, sequence, began, ended, last, label]       in order of ending
    {"left": time, "error": ...}                        in the last part

Times are whole microseconds. `epoch` is when the block was entered, and `dropped_until` is the end
of the newest part that this process has deleted, or 0; both are by the host's wall clock. All other
times count from `epoch`. A number stands for what repeated calls share, and may be defined again,
which bounds the table. `last` is the rank that the call waited for last, or -1.

Users keep these files, so `_trace/reading.py` must go on reading every format that was released.
"""

import contextlib
import functools
import itertools
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections import deque
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from types import TracebackType
from typing import Final

import trio
from trio.lowlevel import enable_ki_protection

from .connect.variables import trace_directory
from .engine.engine import Engine
from .errors import CollectiveError
from .tag import Tag

_FORMAT: Final = 2
#: Bytes after which a part is finished, and bytes of finished parts that a process keeps.
_PART_SIZE: Final = 4 * 2**20
_MOST_KEPT: Final = 64 * 2**20
#: What the smallest file takes on most disks.
_BLOCK_SIZE: Final = 4096

_MOST_TAGS: Final = 256
_MOST_HELD_CALLS: Final = 500
#: Calls are written when one ends this long after the last write. No timer is used, so this is
#: also how much of its last activity a rank can lose when it is killed.
_LONGEST_HELD_SECONDS: Final = 0.1

logger = logging.getLogger("trio_collective")

# Orders the meshes that a process enters at one instant, as on a virtual clock it can.
_serials = itertools.count()
# How far the wall clock is ahead of trio's. It is taken once for a run, so that the run's meshes
# agree even on a virtual clock.
_wall_clock_lead: trio.lowlevel.RunVar[int | None] = trio.lowlevel.RunVar("lead", default=None)


def recorded(block: AbstractAsyncContextManager[Engine]) -> AbstractAsyncContextManager[Engine]:
    """`block`, with its calls recorded if the environment asks for that."""
    directory = trace_directory()
    return block if directory is None else _RecordedBlock(block, directory)


class _RecordedBlock:
    # A class, so that what the block raises passes through untouched.

    def __init__(self, block: AbstractAsyncContextManager[Engine], directory: str) -> None:
        self._block, self._directory = block, directory

    @enable_ki_protection
    async def __aenter__(self) -> Engine:
        engine = await self._block.__aenter__()
        places = [engine.places.get(rank) for rank in range(engine.size)]
        self._recorder = Recorder(self._directory, engine.rank, places)
        engine.waits.listeners.append(self._recorder.note_call)
        return engine

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        try:
            absorbed = await self._block.__aexit__(kind, error, traceback)
        except BaseException as outcome:
            self._recorder.finish(outcome)
            raise
        self._recorder.finish(None if absorbed else error)
        return absorbed


class _FinishedParts:
    """The finished parts that one process has in one directory, from all its meshes and threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._oldest_first: deque[tuple[Path, int, int]] = deque()
        self._size = self._dropped_until = 0

    def add(self, path: Path, size: int, ended: int) -> None:
        with self._lock:
            self._oldest_first.append((path, size + _BLOCK_SIZE, ended))
            self._size += size + _BLOCK_SIZE

    def trim(self) -> int:
        """Delete the oldest that are over the bound, and return the header's `dropped_until`."""
        with self._lock:
            while self._size > _MOST_KEPT:
                path, size, self._dropped_until = self._oldest_first.popleft()
                self._size -= size
                with contextlib.suppress(OSError):  # The user may have moved it.
                    path.unlink()
            return self._dropped_until


@functools.cache
def _finished_parts(directory: Path, pid: int) -> _FinishedParts:
    """The process id keeps a forked child from deleting its parent's files."""
    return _FinishedParts()


class Recorder:
    """Writes one recording. It never raises: a failure to write is logged, and ends the trace."""

    def __init__(self, directory: str, rank: int, places: list[tuple[str, int] | None]) -> None:
        self._write_by = trio.current_time()
        # In whole microseconds, so that every mesh rounds an instant the same way.
        self._entered = int(self._write_by * 1e6)
        if (lead := _wall_clock_lead.get()) is None:
            _wall_clock_lead.set(lead := time.time_ns() // 1000 - self._entered)
        self._epoch = self._entered + lead
        self._header = {
            "version": _FORMAT,
            "rank": rank,
            "places": places,
            "clock": socket.gethostname(),
            "epoch": self._epoch,
            "serial": next(_serials),
        }
        # By id, since hashing a tag costs as much as all the rest. Holding it keeps the id its own.
        self._templates: dict[int, tuple[Tag, bytes]] = {}
        self._calls: list[tuple[Tag, int, float, float, int | None, int | str | None]] = []
        self._held = bytearray()
        self._broken = False
        self._directory, self._name = Path(directory), f"rank{rank}-{secrets.token_hex(6)}"
        try:
            self._directory = self._directory.absolute()
            self._directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self._give_up(error)
        self._finished = _finished_parts(self._directory, os.getpid())
        self._begin_part(0)

    def note_call(
        self,
        tag: Tag,
        sequence: int,
        began: float,
        ended: float,
        last: int | None,
        label: int | str | None = None,
    ) -> None:
        self._calls.append((tag, sequence, began, ended, last, label))
        if ended >= self._write_by or len(self._calls) >= _MOST_HELD_CALLS:
            self._write_by = ended + _LONGEST_HELD_SECONDS
            self._format_calls()
            self._write()
            if self._written >= _PART_SIZE:
                self._end_part()
                self._begin_part(self._part + 1)

    def finish(self, error: BaseException | None) -> None:
        self._format_calls()
        self._add({"left": self._elapsed(), "error": _in_brief(error)})
        self._write()
        self._end_part()

    def _elapsed(self) -> int:
        return int(trio.current_time() * 1e6) - self._entered

    def _begin_part(self, part: int) -> None:
        self._part, self._written = part, 0
        self._path = self._directory / f"{self._name}-{part}.jsonl"
        self._templates.clear()
        self._add(self._header | {"part": part, "dropped_until": self._finished.trim()})
        self._write()

    def _end_part(self) -> None:
        self._finished.add(self._path, self._written, self._epoch + self._elapsed())

    def _format_calls(self) -> None:
        """Turn the held calls into lines. Many at once is much quicker than one at a time."""
        calls, self._calls = self._calls, []
        entered, held, previous = self._entered, self._held, None
        for tag, sequence, began, ended, last, label in calls:
            if tag is not previous:
                previous, template = self._templates.get(id(tag)) or self._define(tag)
            began, ended = began * 1e6 - entered, ended * 1e6 - entered
            held += template % (sequence, began, ended, -1 if last is None else last)
            held += b"null]\n" if label is None else _end_with_label(label)

    def _define(self, tag: Tag) -> tuple[Tag, bytes]:
        """Give a tag a number, and make the start of its calls' lines, with gaps to fill."""
        if len(self._templates) == _MOST_TAGS:
            self._templates.clear()
        number = len(self._templates)
        definition = {
            "define": number,
            "kind": tag.kind,
            "name": str(tag),
            "group": tag.group,
            "lane": tag.lane,
            "members": tag.members,
            "root": tag.root,
        }
        self._add(definition)
        entry = self._templates[id(tag)] = tag, f"[{number},%d,%d,%d,%d,".encode()
        return entry

    def _add(self, record: object) -> None:
        self._held += f"{json.dumps(record)}\n".encode()

    def _write(self) -> None:
        held, self._held = self._held, bytearray()
        if self._broken:
            return
        # The file is opened each time, so that a forked child inherits neither a descriptor nor
        # a buffer that it would write a second time.
        try:
            with self._path.open("ab") as file:
                self._written += file.write(held)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._broken = True
        logger.warning(
            "cannot write the trace in the directory that TRIO_COLLECTIVE_TRACE names: %s", error
        )


def _end_with_label(label: int | str) -> bytes:
    return b"%d]\n" % label if isinstance(label, int) else f"{json.dumps(label)}]\n".encode()


def _in_brief(error: BaseException | None) -> str | None:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, CollectiveError):
        return f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(":")
    # Only its type: a user's exception may fail to print.
    return None if error is None else type(error).__name__
