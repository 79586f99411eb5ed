"""The ranks' output, merged into the launcher's a whole line at a time."""

import codecs
import io
import math
import os
import select

import trio

from .._text import printable

_READ_SIZE = 1 << 16
# A longer line is passed on in pieces, which another rank's lines may come between.
_LONGEST_HELD = 1 << 20
# How long a terminal waits for the rest of a line before showing it, for the sake of prompts.
_PROMPT_DELAY = 0.2


class Outlet:
    """The launcher's stdout or stderr. Writers wait while it is full; the event loop does not."""

    def __init__(self, descriptor: int) -> None:
        self.is_terminal = os.isatty(descriptor)
        self.error: OSError | None = None
        self._descriptor = descriptor
        self._lock = trio.Lock()
        self._unfinished_by: object = None

    async def write(self, author: object, label: str, text: str) -> None:
        """Write ``text`` with ``label`` before each line. A failure is kept in `error`."""
        ends_line = text.endswith("\n")
        body = ("\n" + label).join(map(_as_text, text.removesuffix("\n").split("\n")))
        async with self._lock:
            if self.error is not None:
                return
            if self._unfinished_by is author:
                start = ""
            else:
                start = label if self._unfinished_by is None else "\n" + label
            self._unfinished_by = None if ends_line else author
            data = (start + body + "\n" * ends_line).encode()
            try:
                await trio.to_thread.run_sync(self._write_all, data, abandon_on_cancel=True)
            except OSError as error:
                self.error = error

    def is_unfinished_by(self, author: object) -> bool:
        return self._unfinished_by is author

    def _write_all(self, data: bytes) -> None:
        # In a thread, because O_NONBLOCK would be shared with whoever else has this file open.
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])


def _as_text(line: str) -> str:
    return "\t".join(map(printable, line.split("\t")))


def open_outlets() -> tuple[Outlet, Outlet]:
    """For stdout and stderr: the same one if they are one file, so lines stay whole there."""
    stderr = Outlet(2)
    return stderr if os.path.sameopenfile(1, 2) else Outlet(1), stderr


class Relay:
    """Copies one pipe from one rank into an outlet."""

    def __init__(self, pipe: io.FileIO, label: str, outlet: Outlet) -> None:
        os.set_blocking(pipe.fileno(), False)
        self._pipe = pipe
        self._label = label
        self._outlet = outlet
        self._finishing = False
        self._waiting = trio.CancelScope()

    def finish(self) -> None:
        """End once the pipe is empty, even if some process outside the job still holds it."""
        self._finishing = True
        self._waiting.cancel()

    async def run(self) -> None:
        # A carriage return counts as a line's end: obeyed, it would overwrite the label.
        decoder = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder("utf-8")("backslashreplace"), translate=True
        )
        held = ""
        # When the outlet breaks, closing the pipe gives the rank the SIGPIPE it would have had.
        with self._pipe:
            while self._outlet.error is None:
                patience = _PROMPT_DELAY if held and self._outlet.is_terminal else math.inf
                data = await self._read(patience)
                if data == b"":
                    break
                held += decoder.decode(data or b"")
                end = held.rfind("\n") + 1
                if data is None or len(held) - end > _LONGEST_HELD:
                    end = len(held)
                if end:
                    await self._outlet.write(self, self._label, held[:end])
                    held = held[end:]
        held += decoder.decode(b"", final=True)
        if held or self._outlet.is_unfinished_by(self):
            await self._outlet.write(self, self._label, held.removesuffix("\n") + "\n")

    async def _read(self, patience: float) -> bytes | None:
        """Some bytes; empty at the end; `None` if none came within ``patience`` seconds."""
        if not self._finishing:
            with trio.move_on_after(patience) as self._waiting:
                await trio.lowlevel.wait_readable(self._pipe)
        data: bytes | None = self._pipe.read(_READ_SIZE)
        return b"" if data is None and self._finishing else data
