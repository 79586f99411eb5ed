"""The start of a generation: every member takes the log of the source, whom the team has chosen.

What a member has applied is committed, so it is the start of the source's log too. The member is
sent the entries after that, in place of any that it has. If the source's entries do not reach back
so far, or the two have different lineages, it is sent the source's snapshot first.
"""

import io
import struct
from collections.abc import Sequence
from typing import Final, NamedTuple

from .._core import Group
from .._team import Record
from .copy import Copy
from .machine import Snapshot

#: A transfer goes in payloads of at most this many bytes.
_PIECE: Final = 2**20
_LENGTH: Final = struct.Struct("<Q")
_STANDING: Final = struct.Struct("<16sQQQQ")


class _Standing(NamedTuple):
    """Where one member is."""

    #: The lineage and position of its stored snapshot.
    lineage: bytes
    base: int
    applied: int
    settled: int
    max_payload: int


class LogKeeper:
    """The team's `Keeper`, which holds the record in the same transactions as the log."""

    def __init__(self, copy: Copy) -> None:
        self.copy = copy

    @property
    def record(self) -> Record:
        return self.copy.log.record

    async def store(self, record: Record) -> None:
        await self.copy.log.write(record=record)

    async def synchronize(
        self, group: Group, source: int, records: Sequence[Record], record: Record
    ) -> None:
        copy, log = self.copy, self.copy.log
        lineage = log.snapshot.lineage if log.snapshot else b""
        here = (lineage, log.base, copy.machine.position, log.settled, copy.max_payload)
        gathered = await group.all_gather(_STANDING.pack(*here))
        standings = [_Standing(*_STANDING.unpack(one)) for one in gathered]
        newest = standings[source]
        copy.common_payload = min(one.max_payload for one in standings)
        # A copy from an unfinished founding may have the team's lineage, and yet another history.
        team = record.team if record.established else None
        starts = [
            _start(standing, newest) if one.team == team else None
            for standing, one in zip(standings, records, strict=True)
        ]
        parts = []
        if any(start != records[source].position for start in starts):
            parcels = self._parcels(starts) if group.index == source else []
            piece = min(_PIECE, copy.common_payload)
            parts = _unpack(await _scatter_long(group, source, parcels, piece))

        # Nothing waits from here until the write is queued, so a cancellation changes all or none.
        start, snapshot = starts[group.index], None
        settled = newest.settled if start is None else max(log.settled, newest.settled)
        if start is None:
            copy.take(snapshot := Snapshot(parts.pop(0)))
            start = snapshot.position
        await log.write(
            record=record, settled=settled, snapshot=snapshot, keep=start, entries=parts
        )

    def _parcels(self, starts: list[int | None]) -> list[memoryview]:
        log, parcels = self.copy.log, {}
        for start in set(starts):
            parts = log.entries_after(log.base if start is None else start)
            if start is None:
                parts.insert(0, (log.snapshot or self.copy.machine.snapshot()).data)
            parcels[start] = memoryview(b"".join(_LENGTH.pack(len(one)) + one for one in parts))
        return [parcels[start] for start in starts]


def _start(member: _Standing, source: _Standing) -> int | None:
    """The position after which a member needs entries, or None if it needs a snapshot."""
    leads_on = member.lineage == source.lineage and member.applied >= source.base
    return member.applied if leads_on else None


async def _scatter_long(group: Group, root: int, parcels: list[memoryview], piece: int) -> bytes:
    """A `scatter` of payloads that may be longer than `Settings.max_payload`."""
    longest = _LENGTH.pack(max(map(len, parcels), default=0))
    (length,) = _LENGTH.unpack(await group.broadcast(longest, root=root))
    pieces = []
    for start in range(0, length, piece):
        shares = [parcel[start : start + piece] for parcel in parcels]
        pieces.append(await group.scatter(shares or None, root=root))
    return b"".join(pieces)


def _unpack(parcel: bytes) -> list[bytes]:
    stream, parts = io.BytesIO(parcel), []
    while head := stream.read(_LENGTH.size):
        parts.append(stream.read(*_LENGTH.unpack(head)))
    return parts
