"""Which rank failed first: ranks leave notes, and `trio-collective run` reads them.

The order of exits cannot tell. A rank that raises tells its peers before it unwinds, and any of
them may be gone before it is. So each rank appends a line to a file of the launcher's: its own
number, then those of the ranks that it followed into failure.
"""

import contextlib
import os
from collections.abc import Sequence

from .._errors import Abandoned, CollectiveErrorGroup, ConnectTimeout, PeerClosed, causes
from .launchers import RANK_VARIABLE, read_variable

NOTES_VARIABLE = "_TRIO_COLLECTIVE_NOTES"


def note_failure(rank: int, failure: CollectiveErrorGroup | None, raised_own: bool) -> None:
    """Tell the launcher, if it is ours, why this rank's block ended in an exception."""
    path = read_variable(NOTES_VARIABLE)
    # A mesh that numbers its ranks in its own way says nothing about the launcher's.
    if path is None or read_variable(RANK_VARIABLE) != str(rank):
        return
    followed = [] if raised_own or failure is None else _blamed_by(failure)
    line = " ".join(str(number) for number in [rank, *followed]) + "\n"
    # A lost note costs only the launcher's attribution; it must not hide the real exception.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, line.encode())
        finally:
            os.close(descriptor)


def find_culprit(notes: str, failed: Sequence[int]) -> int:
    """The rank that the others followed, among those that ``failed``, given in order of exit."""
    # Ranks may recover and join again, so only the last note of each counts. Oldest first.
    followed: dict[int, list[int]] = {}
    for line in notes.splitlines():
        with contextlib.suppress(ValueError):
            rank, *others = map(int, line.split())
            followed.pop(rank, None)
            followed[rank] = [other for other in others if other != rank and other in failed]

    trail = [failed[0]]
    while leaders := followed.get(trail[-1]):
        if leaders[0] in trail:
            # They blame each other, so the oldest note dates from a failure that was survived.
            cycle = trail[trail.index(leaders[0]) :]
            return next(rank for rank in followed if rank in cycle)
        trail.append(leaders[0])
    return trail[-1]


def _blamed_by(failure: CollectiveErrorGroup) -> list[int]:
    ranks: list[int] = []
    for cause in causes(failure):
        if isinstance(cause, PeerClosed | Abandoned):
            ranks.append(cause.rank)
        elif isinstance(cause, ConnectTimeout):
            ranks.extend(cause.missing)
    return ranks
