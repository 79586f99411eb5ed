"""One rank's calls in one mesh, written to a file as they end.

The file has one JSON value on each line, so one that is cut off loses only its last lines. Times
are whole microseconds since the block was entered.

    {"version": 1, "rank": ..., "places": ..., "clock": ..., "epoch": ..., "serial": ...}
    {"define": number, "kind": ..., "name": ..., "group": ..., "lane": ..., "members": ...}
    [number, sequence, began, ended, last, label]       in order of ending
    {"left": time, "error": ...}

A number stands for what repeated calls share. It may be defined again, which bounds the table.
"""

import itertools
import json
import logging
import secrets
import socket
import time
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from types import TracebackType
from typing import Final

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from .connect.variables import TRACE_VARIABLE, read_variable
from .engine.engine import Engine
from .errors import CollectiveError
from .tag import Tag

VERSION: Final = 1
FILE_PATTERN: Final = "rank*.jsonl"
#: For `last`, in a call that waited for no rank.
NOBODY: Final = -1

_MOST_TAGS: Final = 256
_MOST_HELD_CALLS: Final = 500
# With no timer, this is how much of its last activity a killed rank can take with it.
_LONGEST_HELD_SECONDS: Final = 0.1

logger = logging.getLogger("trio_collective")

# Orders the meshes that a process enters at one instant, as on a virtual clock it can.
_serials = itertools.count()
# Taken once for a run, so that its meshes agree even on a virtual clock.
_wall_clock_lead: trio.lowlevel.RunVar[int | None] = trio.lowlevel.RunVar("lead", default=None)


def recorded(block: AbstractAsyncContextManager[Engine]) -> AbstractAsyncContextManager[Engine]:
    """`block`, with its calls recorded if the environment asks for that."""
    directory = read_variable(TRACE_VARIABLE)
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


class Recorder:
    """Writes one file. It never raises: what cannot be written is logged, and the trace ends."""

    def __init__(self, directory: str, rank: int, places: list[tuple[str, int] | None]) -> None:
        self._write_by = trio.current_time()
        # In whole microseconds, so that every mesh rounds an instant the same way.
        self._entered = int(self._write_by * 1e6)
        self._numbers: dict[object, int] = {}
        # By id, since hashing a tag costs as much as all the rest. Holding it keeps the id its own.
        self._templates: dict[int, tuple[Tag, bytes]] = {}
        if (lead := _wall_clock_lead.get()) is None:
            _wall_clock_lead.set(lead := time.time_ns() // 1000 - self._entered)
        header = {
            "version": VERSION,
            "rank": rank,
            "places": places,
            "clock": socket.gethostname(),
            "epoch": self._entered + lead,
            "serial": next(_serials),
        }
        self._calls: list[tuple[Tag, int, float, float, int | None]] = []
        self._held = bytearray()
        self._path = Path(directory, f"rank{rank}-{secrets.token_hex(6)}.jsonl")
        self._broken = False
        try:
            self._path = self._path.expanduser().absolute()
            self._path.parent.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError) as error:
            self._give_up(error)
        self._add(header)
        self._write()

    def note_call(
        self, tag: Tag, sequence: int, began: float, ended: float, last: int | None
    ) -> None:
        self._calls.append((tag, sequence, began, ended, last))
        if ended >= self._write_by or len(self._calls) >= _MOST_HELD_CALLS:
            self._write_by = ended + _LONGEST_HELD_SECONDS
            self._spell_calls()
            self._write()

    def _spell_calls(self) -> None:
        """Many at once, which is much quicker than each between two calls."""
        calls, self._calls = self._calls, []
        entered, held, previous = self._entered, self._held, None
        for tag, sequence, began, ended, last in calls:
            if tag is not previous:
                previous, template = self._templates.get(id(tag)) or self._prepare(tag)
            last = NOBODY if last is None else last
            held += template % (sequence, began * 1e6 - entered, ended * 1e6 - entered, last)

    def finish(self, error: BaseException | None) -> None:
        self._spell_calls()
        left = int(trio.current_time() * 1e6) - self._entered
        self._add({"left": left, "error": _in_brief(error)})
        self._write()

    def _prepare(self, tag: Tag) -> tuple[Tag, bytes]:
        """Make the line for a tag's calls, with gaps for what differs between them."""
        if len(self._templates) == _MOST_TAGS:
            self._templates.clear()
            self._numbers.clear()
        # All but the label, which may be new on every call.
        key = tag.kind, tag.group, tag.lane, tag.members, tag.root, tag.op, tag.dtype, tag.shape
        if (number := self._numbers.get(key)) is None:
            self._numbers[key] = number = len(self._numbers)
            definition = {
                "define": number,
                "kind": tag.kind,
                "name": str(attrs.evolve(tag, label=None)),
                "group": tag.group,
                "lane": tag.lane,
                "members": tag.members,
            }
            self._add(definition)
        label = (
            tag.label if isinstance(tag.label, int) else json.dumps(tag.label).replace("%", "%%")
        )
        entry = self._templates[id(tag)] = tag, f"[{number},%d,%d,%d,%d,{label}]\n".encode()
        return entry

    def _add(self, record: object) -> None:
        self._held += f"{json.dumps(record)}\n".encode()

    def _write(self) -> None:
        held, self._held = self._held, bytearray()
        if self._broken:
            return
        # Opened each time, so that no forked child or leak holds it, nor a buffer to write twice.
        try:
            with self._path.open("ab") as file:
                file.write(held)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._broken = True
        logger.warning(
            "cannot write the trace in the directory that %s names: %s", TRACE_VARIABLE, error
        )


def _in_brief(error: BaseException | None) -> str | None:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, CollectiveError):
        return f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(":")
    # Only its type: a user's exception may fail to print.
    return None if error is None else type(error).__name__
