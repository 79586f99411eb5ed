"""A member's log: a snapshot, the entries after it, and the team's record.

All of it is also in memory. Each method changes that at once, and returns when the disk agrees.
"""

import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final

import attrs

from .._team import Record
from .directory import Contents, Directory
from .disk import DiskJob
from .machine import Snapshot

#: A snapshot costs as much as the state is large, so one is due only when the entries have
#: outgrown both the last snapshot and this many bytes.
_LEAST_BYTES: Final = 2**20
#: A recovery skips at least this many generations, in case the clock is wrong. It is only a second
#: of the clock's microseconds, so that repeated recoveries do not run ahead of the clock.
_LEAP: Final = 2**20


class Log:
    def __init__(
        self,
        directory: Directory,
        run: Callable[[DiskJob], Awaitable[None]],
        contents: Contents,
        owner: dict[str, Any],
    ) -> None:
        """`owner` is the address, voters and name. Raises `ValueError` if they have changed."""
        header = contents.header
        for key, found in header.get("owner", {}).items():
            if found != owner[key]:
                raise ValueError(
                    f"{directory.path} belongs to a member with {key}={found!r}, and this one "
                    f"has {key}={owner[key]!r}. Start it with the {key} that it had, or with the "
                    "directory that is its own"
                )
        self.directory, self._run, self._owner = directory, run, owner
        self._record = Record(**header.get("record", {}))
        self.token: int = header.get("token", secrets.randbits(64))
        #: None until a generation has given this member the state.
        self.snapshot = Snapshot(contents.snapshot) if contents.snapshot else None
        self._entries, self._bytes = contents.entries, sum(map(len, contents.entries))
        #: Every member of some generation has applied the entries up to here, and all agreed on
        #: which commands raised. An entry is stored only when the one before it is settled.
        self.settled: int = max(header.get("settled", 0), self.position - 1)
        self._settled_on_disk = self.settled

    @property
    def base(self) -> int:
        """The snapshot's position."""
        return 0 if self.snapshot is None else self.snapshot.position

    @property
    def position(self) -> int:
        """The last entry's position."""
        return self.base + len(self._entries)

    @property
    def record(self) -> Record:
        return attrs.evolve(self._record, position=self.position)

    @property
    def is_long(self) -> bool:
        """Whether a snapshot is due."""
        return self._bytes > max(_LEAST_BYTES, len(self.snapshot.data) if self.snapshot else 0)

    @property
    def is_current(self) -> bool:
        """Whether the disk shows how far the log is settled."""
        return self.settled == self._settled_on_disk

    def entries_after(self, position: int) -> list[bytes]:
        return self._entries[position - self.base :]

    def settle(self) -> None:
        """Note that the last entry is settled. The next write stores that."""
        self.settled = self.position

    async def append(self, entry: bytes) -> None:
        self._settled_on_disk = self.position
        self._entries.append(entry)
        self._bytes += len(entry)
        await self._run(partial(self.directory.append, self.position, entry))

    async def write(
        self,
        *,
        record: Record | None = None,
        settled: int | None = None,
        snapshot: Snapshot | None = None,
        keep: int | None = None,
        entries: Sequence[bytes] = (),
    ) -> None:
        """Store whichever of these are given, and how far the log is settled, in one transaction.

        A `snapshot` replaces the entries that it covers. Those after position `keep` are
        replaced by `entries`.
        """
        keep = self.position if keep is None else keep
        if snapshot is not None:
            self._entries = self.entries_after(snapshot.position)[: keep - snapshot.position]
            self.snapshot, self._bytes = snapshot, sum(map(len, self._entries))
        self._bytes += sum(map(len, entries)) - sum(map(len, self.entries_after(keep)))
        self._entries[keep - self.base :] = entries
        self._record = record or self._record
        self._settled_on_disk = self.settled = self.settled if settled is None else settled
        header = {"owner": self._owner, "token": self.token, "settled": self.settled}
        header["record"] = _as_stored(self._record)
        stored = None if snapshot is None else (snapshot.position, snapshot.data)
        await self._run(partial(self.directory.write, header, stored, keep, entries))


def recover_directory(path: Path) -> tuple[int, int]:
    """Make a directory the start of a new team. Returns its last generation and position.

    Raises:
        OSError: It is in use, damaged or cannot be written.
        ValueError: It holds no state, or has a newer format.
    """
    with contextlib.closing(Directory(path)) as directory:
        if not directory.log_file.is_file():
            raise ValueError(f"{path} is no replica's directory: it has no log.db")
        contents = directory.open(backup=True)
        if not contents.snapshot:
            raise ValueError(f"{path} holds no state, since it was never in a generation")
        old = Record(**contents.header["record"])
        # No team makes a generation each microsecond, so the clock is above every number so far.
        number = max(old.promised + _LEAP, time.time_ns() // 1000)
        record = Record(promised=number, synced=number)
        header = {"settled": contents.header["settled"], "record": _as_stored(record)}
        position = Snapshot(contents.snapshot).position + len(contents.entries)
        directory.write(header, None, position, ())
    return old.synced, position


def _as_stored(record: Record) -> dict[str, Any]:
    # These names are part of the directory's format.
    return {name: getattr(record, name) for name in ("team", "established", "promised", "synced")}
