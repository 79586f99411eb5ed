"""The ranks' files as one trace in the Chrome trace format, and a summary of it for people."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import TextIO

import attrs

from .._text import name_ranks, printable
from .delays import Delays, line_up_clocks
from .reading import EndedCall, Participant, Recording, find_recordings

_MOST_NAMED = 5


@attrs.frozen
class Report:
    calls: int
    #: Who kept the others waiting, and for how many seconds in all. The worst is first.
    delays: list[tuple[str, float]]
    #: Files that are missing, left out, or read only in part.
    problems: list[str]

    def describe_delays(self) -> list[str]:
        if not self.delays:
            return ["no rank kept another waiting"]
        lines = [f"{who} kept the others waiting for {time:.3f} s" for who, time in self.delays]
        return lines[:_MOST_NAMED]


class NoTrace(Exception):
    """There is nothing to merge."""


def merge(directory: Path, output: Path) -> Report:
    """Merge the files in `directory`, in memory that does not grow with the number of calls.

    Raises:
        NoTrace: The directory has no rank's file. `output` is then left as it was.
        OSError: The directory cannot be listed, or `output` cannot be written.
    """
    problems: list[str] = []
    recordings = find_recordings(directory, problems)
    if not recordings:
        raise NoTrace("; ".join(["no rank has recorded a mesh", *map(printable, problems)]))
    line_up_clocks(recordings)
    names, delays, count = _name_participants(recordings), Delays(recordings), 0
    origin = min(recording.epoch + recording.shift for recording in recordings)
    with output.open("w", encoding="ascii") as stream:
        timeline = _Timeline(stream, names, origin)
        # On a virtual clock, a wait and the calls that follow it may all end in one instant.
        in_order = attrgetter("ended", "began")
        for call in heapq.merge(*(recording.calls() for recording in recordings), key=in_order):
            timeline.add_call(call)
            delays.add(call)
            count += 1
        for recording in recordings:
            timeline.add_mesh(recording)
        timeline.finish()
    delays.finish()
    worst = [(names[who], time / 1e6) for who, time in delays.microseconds.most_common()]
    problems += _find_gaps(recordings, delays.complete_from)
    if delays.complete_from:
        end = max(r.epoch + r.shift + r.duration for r in recordings)
        problems.append(
            "the ranks dropped their oldest calls to save disk, so the summary covers only the "
            f"last {(end - delays.complete_from) / 1e6:.3f} s"
        )
    return Report(count, worst, [printable(text) for text in problems])


def _name_participants(recordings: Sequence[Recording]) -> dict[Participant, str]:
    """Each goes by its rank in the first of the largest meshes that it is in."""
    names: dict[Participant, str] = {}
    meshes = {recording.mesh: recording.participants for recording in recordings}
    for participants in sorted(meshes.values(), key=len, reverse=True):
        for rank, who in enumerate(participants):
            place = f" ({printable(who.host)}, pid {who.pid})" if who.pid else ""
            names.setdefault(who, f"rank {rank}{place}")
    return names


def _find_gaps(recordings: Sequence[Recording], complete_from: int) -> Iterator[str]:
    # A mesh from before then may lack a rank's files because they were dropped.
    recent = [r for r in recordings if r.epoch + r.shift + r.duration > complete_from]
    absent = {recording.mesh: set(range(len(recording.participants))) for recording in recent}
    for recording in recordings:
        absent.get(recording.mesh, set()).discard(recording.rank)
    for mesh, ranks in absent.items():
        if ranks:
            yield f"mesh {mesh} has no file from {name_ranks(sorted(ranks))}"
    for recording in recordings:
        yield from recording.damage.values()
        if min(recording.parts) and not complete_from:
            yield f"the files before {recording.parts[min(recording.parts)].name} are missing"


class _Timeline:
    """Writes events. Slices of one track may not overlap, so a busy track gets further rows."""

    def __init__(self, stream: TextIO, names: dict[Participant, str], origin: int) -> None:
        self._stream, self._names, self._origin = stream, names, origin
        self._pids = {who: pid for pid, who in enumerate(names, 1)}
        # Perfetto takes a thread whose id is a process's for that process's main thread.
        self._last_tid = len(names)
        # For each row of a track, its thread id, and when its last slice ends.
        self._rows: dict[tuple[Participant, str], dict[int, int]] = defaultdict(dict)
        self._separator = '{"traceEvents":[\n'
        for who, pid in self._pids.items():
            self._write(ph="M", name="process_name", pid=pid, args={"name": names[who]})
            self._write(ph="M", name="process_sort_index", pid=pid, args={"sort_index": pid})

    def add_call(self, call: EndedCall) -> None:
        what = call.definition
        details: dict[str, object] = {"mesh": call.recording.mesh}
        if what.is_mail:
            track = f"mailbox {what.group!r}"
        else:
            track = f"lane {what.lane!r}" if what.lane else "default lane"
            if not what.is_end:
                details |= {"group": _shown(what.group), "call": call.sequence}
        if call.label is not None:
            details["label"] = _shown(call.label)
        if call.last is not None:
            details["waited_for"] = self._names[call.recording.participants[call.last]]
        self._add_slice(
            call.recording.participant, track, what.name, call.began, call.ended, details
        )

    def add_mesh(self, recording: Recording) -> None:
        name = f"mesh {recording.mesh}: rank {recording.rank} of {len(recording.participants)}"
        outcome = recording.error or ("ended normally" if recording.left else "unknown")
        began = recording.epoch + recording.shift
        details: dict[str, object] = {"outcome": printable(outcome)}
        self._add_slice(
            recording.participant, "meshes", name, began, began + recording.duration, details
        )

    def finish(self) -> None:
        self._stream.write("\n]}\n")

    def _add_slice(
        self,
        who: Participant,
        track: str,
        name: str,
        began: int,
        ended: int,
        details: dict[str, object],
    ) -> None:
        pid, rows = self._pids[who], self._rows[who, track]
        tid = next((tid for tid, busy_until in rows.items() if busy_until <= began), None)
        if tid is None:
            self._last_tid = tid = self._last_tid + 1
            title = f"{track} ({len(rows) + 1})" if rows else track
            self._write(ph="M", name="thread_name", pid=pid, tid=tid, args={"name": title})
        rows[tid] = ended
        start, name = began - self._origin, printable(name)
        self._write(ph="X", name=name, pid=pid, tid=tid, ts=start, dur=ended - began, args=details)

    def _write(self, **event: object) -> None:
        self._stream.write(self._separator + json.dumps(event))
        self._separator = ",\n"


def _shown(value: object) -> int | str:
    return value if isinstance(value, int) else printable(str(value))
