"""Which rank failed first: ranks leave notes, and `trio-collective run` reads them.

The order of exits cannot tell. A rank that raises tells its peers before it unwinds, and any of
them may be gone before it is. So each rank appends a line to a file of the launcher's: its own
number, those of the ranks that it followed into failure, a tab, and its error in brief.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import trio

from ..._text import printable
from ..engine.interrupts import protected_context
from ..engine.outcome import lone_error
from ..errors import Abandoned, CollectiveErrorGroup, ConnectTimeout, PeerClosed, causes
from .variables import NOTES_VARIABLE, RANK_VARIABLE, read_variable

_BRIEF_LENGTH = 300


@protected_context
async def noting_failure(rank: int) -> AsyncIterator[None]:
    """Tell the launcher, if it is ours, why this rank's block ends in an exception."""
    _append(rank, f"{rank}\n")  # any earlier failure has been survived
    try:
        yield
    except BaseException as error:
        followed = _blamed_by(error) if isinstance(error, CollectiveErrorGroup) else []
        _append(rank, " ".join(map(str, [rank, *followed])) + f"\t{_in_brief(error)}\n")
        raise


def _append(rank: int, line: str) -> None:
    path = read_variable(NOTES_VARIABLE)
    # A mesh that numbers its ranks in its own way says nothing about the launcher's.
    if path is None or read_variable(RANK_VARIABLE) != str(rank):
        return
    # A lost note costs only the launcher's attribution; it must not hide the real exception.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, line.encode())
        finally:
            os.close(descriptor)


class FailureNotes:
    """The launcher's side of the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: What the ranks need in their environment to write to it.
        self.variables = {NOTES_VARIABLE: str(path)}

    def forget(self, rank: int) -> None:
        """Disregard what a rank has noted so far, since it is starting again."""
        with contextlib.suppress(OSError), self.path.open("a") as notes:
            notes.write(f"{rank}\n")

    def first_failure(self, failed: Sequence[int]) -> tuple[int, str]:
        """Which of the ranks that `failed` the others followed, and its error if it noted one."""
        try:
            notes = self.path.read_text(encoding="utf-8", errors="replace")
        except OSError:
            notes = ""
        culprit = find_culprit(notes, failed)
        return culprit, _last_error(notes, culprit)


def find_culprit(notes: str, failed: Sequence[int]) -> int:
    """The rank that the others followed, among those that `failed`, given in order of exit."""
    # Ranks may recover and join again, so only the last note of each counts. Oldest first.
    followed: dict[int, list[int]] = {}
    for line in notes.splitlines():
        with contextlib.suppress(ValueError):
            rank, *others = map(int, line.partition("\t")[0].split())
            followed.pop(rank, None)
            followed[rank] = [other for other in others if other != rank and other in failed]

    trail = [failed[0]]
    while leaders := followed.get(trail[-1]):
        if leaders[0] in trail:
            # They blame each other, so the oldest note came first.
            cycle = trail[trail.index(leaders[0]) :]
            return next(rank for rank in followed if rank in cycle)
        trail.append(leaders[0])
    return trail[-1]


def _last_error(notes: str, rank: int) -> str:
    """The error with which a rank's block last ended, in brief; or nothing."""
    for line in reversed(notes.splitlines()):
        numbers, _, error = line.partition("\t")
        if numbers.split()[:1] == [str(rank)]:
            return error
    return ""


def _in_brief(error: BaseException) -> str:
    while isinstance(error := lone_error(error), BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, trio.Cancelled | SystemExit):
        return ""
    try:
        message = str(error).partition("\n")[0].removesuffix(":")
    except Exception:
        message = ""
    return printable(f"{type(error).__name__}: {message}".removesuffix(": ")[:_BRIEF_LENGTH])


def _blamed_by(failure: CollectiveErrorGroup) -> list[int]:
    ranks: list[int] = []
    for cause in causes(failure):
        if isinstance(cause, PeerClosed | Abandoned):
            ranks.append(cause.rank)
        elif isinstance(cause, ConnectTimeout):
            ranks.extend(cause.missing)
    return ranks
