"""A member's directory: two SQLite databases. Everything here blocks.

`log.db` holds the member's header, its snapshot and the entries after that. Each change is one
transaction, which is on the disk when it returns.

SQLite does not notice damage. A flipped bit in a value goes unseen, and one in the write-ahead log
silently undoes every later commit. So every row has a checksum, and `mark.db` holds a *mark*, which
says how far `log.db` has come. The mark is written after each commit and not flushed, so it can
lag behind but never lead. A log that is behind its mark has lost writes. A log with no mark is a
backup. The lock on `mark.db` also keeps a second process out, and leaves `log.db` readable for
backups.
"""

import contextlib
import errno
import json
import os
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final

import attrs

from .._text import printable

#: The version of the directory's format. Every later release must go on opening this one.
FORMAT: Final = 1
#: A snapshot is stored in parts of this many bytes, since SQLite limits the size of a value.
_PART: Final = 2**24
_COLUMNS: Final = "(number INTEGER PRIMARY KEY, data BLOB, checksum INTEGER)"
_TO_REJOIN: Final = "If other members have the state, empty this directory, and they will send it"
_TO_RECOVER: Final = (
    "Put a backup alone in an empty directory, or delete mark.db to accept the loss"
)
_WITHOUT_MARK: Final = f"{_TO_REJOIN}. If not, delete this file and run `trio-collective recover`"
_IN_USE: Final = "is in use by another member. Stop that one, or give each a directory of its own"


@attrs.frozen
class Contents:
    """What a directory holds. The defaults are those of an empty one."""

    header: dict[str, Any] = attrs.Factory(dict)
    snapshot: bytes = b""
    entries: list[bytes] = attrs.Factory(list)


class Directory:
    """Every method raises an `OSError` that names the file, if that is unusable or damaged."""

    def __init__(self, path: Path, *, flush: bool = True) -> None:
        self._synchronous = "FULL" if flush else "OFF"
        self.path, self.log_file, self._mark_file = path, path / "log.db", path / "mark.db"
        self._connections = contextlib.ExitStack()
        self._lock: sqlite3.Connection
        self._log: sqlite3.Connection | None = None
        #: How often the header has been written. With the last entry's position, it is the mark.
        self._version = 0
        #: The stored snapshot's position and checksum.
        self._snapshot = (0, _checksum(0, b""))

    def open(self, *, backup: bool = False) -> Contents:
        """Lock the directory and read it. Nothing that it holds is changed before a write.

        Raises:
            ValueError: It has a newer format, or it is a backup and `backup` is false.
        """
        _make_directory(self.path)
        with _naming(self._mark_file, _WITHOUT_MARK):
            mark = self._take_lock()
        with _naming(self.log_file):
            contents = self._read() if self.log_file.exists() else Contents()
        if mark is None and contents.header and not backup:
            raise ValueError(
                f"{self.log_file} has no mark in mark.db, so it is taken for a backup. "
                "To rejoin a running team, empty the directory. To start a new team from this "
                f"copy, run: trio-collective recover {self.path}"
            )
        if mark is not None and [self._version, self._snapshot[0] + len(contents.entries)] < mark:
            raise _damage(
                self.log_file, "it has lost writes", _TO_RECOVER if backup else _TO_REJOIN
            )
        if mark is None and not contents.header:
            self._set_mark(0)
        if not backup:
            # A power cut must not take the first mark, but later ones may lag behind.
            self._lock.execute("PRAGMA synchronous = OFF")
        return contents

    def append(self, position: int, entry: bytes) -> None:
        """Add one entry to the end of the log."""
        with _naming(self.log_file):
            _insert(self._writer(), "entries", position, entry)
        self._set_mark(position)

    def write(
        self,
        header: dict[str, Any],
        snapshot: tuple[int, bytes] | None,
        keep: int,
        entries: Sequence[bytes],
    ) -> None:
        """In one transaction, replace the header and all the entries after position `keep`.

        A `snapshot`, given with its position, replaces the last one and the entries that it covers.
        """
        with _naming(self.log_file), self._writer() as log:
            log.execute("BEGIN")
            if self._version == 0:
                log.execute(f"PRAGMA user_version = {FORMAT}")
                for table in ("header", "snapshot", "entries"):
                    log.execute(f"CREATE TABLE {table} {_COLUMNS}")
            if snapshot is not None:
                position, data = snapshot
                self._snapshot = (position, _checksum(0, data))
                log.execute("DELETE FROM snapshot")
                log.execute("DELETE FROM entries WHERE number <= ?", (position,))
                for number, start in enumerate(range(0, len(data), _PART)):
                    _insert(log, "snapshot", number, data[start : start + _PART])
            log.execute("DELETE FROM entries WHERE number > ?", (keep,))
            for position, entry in enumerate(entries, keep + 1):
                _insert(log, "entries", position, entry)
            self._version += 1
            log.execute("DELETE FROM header")
            text = json.dumps(header | {"snapshot": self._snapshot})
            _insert(log, "header", self._version, text.encode())
        self._set_mark(keep + len(entries))

    def close(self) -> None:
        """Release the directory. This may be called more than once."""
        self._connections.close()

    def _take_lock(self) -> list[int] | None:
        """Returns the mark, if there is one."""
        lock = self._lock = self._connect(self._mark_file)
        lock.execute(f"PRAGMA synchronous = {self._synchronous}")
        lock.execute(f"CREATE TABLE IF NOT EXISTS mark {_COLUMNS}")
        # The mark is a row of fixed size that is overwritten within a sector. It needs no journal.
        lock.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT"
        )
        rows = _rows(lock, "mark")
        return json.loads(rows[0]) if rows else None

    def _set_mark(self, position: int) -> None:
        with _naming(self._mark_file, _WITHOUT_MARK):
            _insert(self._lock, "mark", 0, b"[%20d, %20d]" % (self._version, position))

    def _read(self) -> Contents:
        # Closing an ordinary connection would fold the write-ahead log into the database, and so
        # change a directory that is then refused, or destroy what damage has left of it.
        mode = "mode=ro" if Path(f"{self.log_file}-wal").exists() else "immutable=1"
        with contextlib.closing(
            sqlite3.connect(f"{self.log_file.as_uri()}?{mode}", uri=True)
        ) as log:
            (found,) = log.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise ValueError(
                    f"{self.log_file} has format {found}, and this release of trio-collective "
                    f"reads formats up to {FORMAT}. Run the release that wrote it, or a later one"
                )
            if found == 0 and not log.execute("SELECT 1 FROM sqlite_master").fetchone():
                return Contents()
            headers, entries = _rows(log, "header"), _rows(log, "entries")
            snapshot = b"".join(_rows(log, "snapshot").values())
        if len(headers) != 1:
            raise sqlite3.DatabaseError("its header is missing")
        self._version, text = headers.popitem()
        header = json.loads(text)
        base, checksum = self._snapshot = header.pop("snapshot")
        if checksum != _checksum(0, snapshot):
            raise sqlite3.DatabaseError("a part of its snapshot is missing")
        if list(entries) != list(range(base + 1, base + 1 + len(entries))):
            raise sqlite3.DatabaseError("an entry of its log is missing")
        return Contents(header, snapshot, list(entries.values()))

    def _writer(self) -> sqlite3.Connection:
        if self._log is None:
            self._log = self._connect(self.log_file)
            # `fullfsync` is for macOS, whose plain fsync leaves the data in the drive's cache.
            # `auto_vacuum` and the size limit give space back after a snapshot. A short
            # write-ahead log is soon reused, and a file that does not grow is flushed faster.
            self._log.executescript(
                f"PRAGMA synchronous = {self._synchronous}; PRAGMA fullfsync = ON;"
                "PRAGMA auto_vacuum = FULL; PRAGMA journal_size_limit = 4194304;"
                "PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 256"
            )
        return self._log

    def _connect(self, path: Path) -> sqlite3.Connection:
        # SQLite would let every user of the machine read the state.
        with contextlib.suppress(FileExistsError):
            path.touch(mode=0o600, exist_ok=False)
        # Only the lock must not wait: a backup's reader can hold up the log for a moment.
        timeout = 0 if path == self._mark_file else 5
        connection = sqlite3.connect(
            path, timeout=timeout, isolation_level=None, check_same_thread=False
        )
        self._connections.callback(connection.close)
        return connection


def _make_directory(directory: Path) -> None:
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # SQLite flushes the names of its own files, but a power cut could still take the directory's.
    for path in missing if os.name == "posix" else ():
        parent = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)


def _checksum(number: int, data: bytes) -> int:
    # With this bit set, SQLite stores every checksum in as many bytes, so the mark never moves.
    return zlib.crc32(data, zlib.crc32(b"%d" % number)) | 2**32


def _insert(database: sqlite3.Connection, table: str, number: int, data: bytes) -> None:
    row = (number, data, _checksum(number, data))
    database.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)", row)


def _rows(database: sqlite3.Connection, table: str) -> dict[int, bytes]:
    rows = {}
    for number, data, checksum in database.execute(
        f"SELECT number, data, checksum FROM {table} ORDER BY 1"
    ):
        if (type(number), type(data)) != (int, bytes) or checksum != _checksum(number, data):
            raise sqlite3.DatabaseError(f"a row of its table {table!r} fails its checksum")
        rows[number] = data
    return rows


def _damage(path: Path, reason: str, advice: str) -> OSError:
    return OSError(errno.EIO, f"{path} is damaged: {printable(reason)}. {advice}")


@contextlib.contextmanager
def _naming(path: Path, advice: str = _TO_REJOIN) -> Iterator[None]:
    """Turn SQLite's errors, which name no file, into an `OSError` that does."""
    try:
        yield
    # A damaged schema can put bytes that are no text into SQLite's message.
    except (sqlite3.Error, UnicodeDecodeError) as error:
        match getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF:
            case sqlite3.SQLITE_BUSY:
                raise OSError(errno.EBUSY, f"{path.parent} {_IN_USE}") from None
            case sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, f"cannot write {path}: the disk is full") from error
            case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB | sqlite3.SQLITE_ERROR:
                raise _damage(path, str(error), advice) from None
        raise OSError(errno.EIO, f"cannot use {path}: {error}") from error
