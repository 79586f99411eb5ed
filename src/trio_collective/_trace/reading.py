"""Finds the ranks' recordings, and reads each a little at a time, as far as it makes sense.

`_core/recording.py` describes the files. Users keep them, so this module reads every format that
was released, and has its own copy of the words that stand in them. Format 1 is format 2 with one
part to a recording, and with a call's root only in its name.

A file is known by its first line and not by its name or folder, since people copy, rename and sort
the files that they collect from their hosts.
"""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple

import attrs

_FORMATS: Final = (1, 2)
_READ_SIZE: Final = 1 << 14


class Participant(NamedTuple):
    """A process, which may be a rank of several meshes. The Rust wire gives no host or pid."""

    host: str
    pid: int
    #: Tells apart ranks of one mesh that share all the above.
    copy: int


@attrs.frozen
class Definition:
    """What repeated calls share."""

    kind: str
    name: str
    group: int | str
    lane: str
    members: tuple[int, ...]
    has_root: bool

    @property
    def is_mail(self) -> bool:
        return self.kind in ("mailbox.send", "mailbox.receive")

    @property
    def is_end(self) -> bool:
        """Whether this is the wait at the end of the block."""
        return self.kind == "end"


class EndedCall(NamedTuple):
    """Times are microseconds, on the recording's own clock plus its `shift`."""

    ended: int
    began: int
    recording: "Recording"
    definition: Definition
    #: Zero for what is no collective.
    sequence: int
    last: int | None
    label: object

    @property
    def identity(self) -> tuple[object, ...]:
        """The same on every member of a collective."""
        what = self.definition
        return self.recording.mesh, what.group, what.lane, what.members, self.sequence

    @property
    def is_meeting(self) -> bool:
        """Whether no member can end this call before all have begun it.

        That is so for every collective without a root, in which each needs something of each.
        """
        return self.sequence > 0 and not self.definition.has_root


@attrs.define(eq=False)
class Recording:
    """What one rank recorded in one mesh."""

    rank: int
    participants: tuple[Participant, ...]
    #: Recordings that name the same clock need no lining up.
    clock: str
    #: When the block was entered, in microseconds on that clock.
    epoch: int
    serial: int
    #: Its files, by their number.
    parts: dict[int, Path] = attrs.Factory(dict)
    #: Its process has deleted calls that ended up to this time on that clock, or else it is 0.
    dropped_until: int = 0
    #: From 1, in order of entering, and the same in the recordings of all its ranks.
    mesh: int = 0
    shift: int = 0
    #: The rest is known once `calls` has been read to its end.
    duration: int = 0
    left: bool = False
    error: str | None = None
    #: What is wrong with its files, if anything.
    damage: dict[Path, str] = attrs.Factory(dict)

    @property
    def participant(self) -> Participant:
        return self.participants[self.rank]

    def calls(self) -> Iterator[EndedCall]:
        """In order of ending."""
        for number, path in sorted(self.parts.items()):
            try:
                yield from self._calls_in(path)
            except ValueError as damage:
                self._note_damage(path, str(damage))
            except OSError as failure:
                self._note_damage(path, f"it cannot be read on: {failure.strerror}")
            else:
                if not self.left and number + 1 not in self.parts:
                    cause = (
                        "as when its process is killed or still runs, or a later file is missing"
                    )
                    self._note_damage(path, f"it is cut off, {cause}")

    def _note_damage(self, path: Path, what: str) -> None:
        self.damage[path] = f"{path.name} ends after {self.duration / 1e6:.3f} s: {what}"

    def _calls_in(self, path: Path) -> Iterator[EndedCall]:
        origin, ranks = self.epoch + self.shift, range(len(self.participants))
        definitions: dict[int, Definition] = {}
        records = _records(path)
        next(records, None)
        for line, record in records:
            match record:
                case [int(number), int(sequence), int(began), int(ended), int(rank), label] if (
                    number in definitions and began <= ended and (rank == -1 or rank in ranks)
                ):
                    self.duration, what = ended, definitions[number]
                    last = None if rank == -1 else rank
                    yield EndedCall(
                        origin + ended, origin + began, self, what, sequence, last, label
                    )
                case {
                    "define": int(number),
                    "kind": str(kind),
                    "name": str(name),
                    "group": int() | str() as group,
                    "lane": str(lane),
                    "members": list(members),
                } if all(member in ranks for member in members):
                    root = record.get("root", re.search(r"root=\d+\)$", name))
                    what = Definition(kind, name, group, lane, tuple(members), root is not None)
                    definitions[number] = what
                case {"left": int(left), "error": str() | None as error}:
                    self.duration, self.left, self.error = left, True, error
                case _:
                    raise ValueError(f"its line {line} is damaged")


def _records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each line's number and value, which is None if the line is no JSON.

    The file is closed between reads, since thousands may be merged at once.
    """
    offset = number = 0
    while True:
        with path.open("rb") as file:
            file.seek(offset)
            lines = file.readlines(_READ_SIZE)
            offset = file.tell()
        for line in lines:
            number += 1
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError):
                # A last line that lacks its newline was still being written.
                if line.strip() and line.endswith(b"\n"):
                    yield number, None
        if not (lines and lines[-1].endswith(b"\n")):
            return


def find_recordings(directory: Path, problems: list[str]) -> list[Recording]:
    """The recordings in a directory and below it, in order of entering, with their meshes numbered.

    Raises:
        OSError: `directory` itself cannot be listed.
    """
    found: dict[object, Recording] = {}
    for path in _find_files(directory, problems):
        try:
            _add_file(path, found)
        except (OSError, ValueError) as error:
            # Under any other name it is a file of the user's own, such as a log.
            if path.name.startswith("rank"):
                reason = error.strerror if isinstance(error, OSError) else error
                problems.append(f"{path.relative_to(directory)} is left out: {reason}")
    recordings = sorted(found.values(), key=lambda recording: (recording.epoch, recording.serial))
    _number_meshes(recordings)
    return recordings


def _find_files(directory: Path, problems: list[str]) -> list[Path]:
    def on_error(error: OSError) -> None:
        if Path(error.filename) == directory:
            raise error
        problems.append(f"{error.filename} is left out: {error.strerror}")

    return sorted(
        Path(folder, name)
        for folder, _, names in os.walk(directory, onerror=on_error)
        for name in names
        if name.lower().endswith(".jsonl")
    )


def _add_file(path: Path, found: dict[object, Recording]) -> None:
    _, header = next(_records(path), (1, None))
    match {"part": 0, "dropped_until": 0} | header if isinstance(header, dict) else None:
        case {"version": int(version)} if version not in _FORMATS:
            raise ValueError(
                f"it has format {version}, and this release reads up to {_FORMATS[-1]}"
            )
        case {
            "rank": int(rank),
            "places": list(places),
            "clock": str(clock),
            "epoch": int(epoch),
            "serial": int(serial),
            "part": int(part),
            "dropped_until": int(dropped_until),
        } if 0 <= rank < len(places):
            new = Recording(rank, _identify(places), clock, epoch, serial)
            recording = found.setdefault((rank, repr(places), clock, epoch, serial), new)
            recording.dropped_until = max(recording.dropped_until, dropped_until)
            # Of two copies, the shorter may have been made while the rank still wrote.
            copies = recording.parts.get(part, path), path
            recording.parts[part] = max(copies, key=os.path.getsize)
        case _:
            raise ValueError("it does not begin as a rank's trace does")


def _number_meshes(recordings: list[Recording]) -> None:
    """Ranks share no name for a mesh, but the same processes enter theirs in the same order."""
    series: dict[object, dict[int, list[Recording]]] = defaultdict(lambda: defaultdict(list))
    for recording in recordings:
        series[recording.participants][recording.rank].append(recording)
    # Each recording is matched with one of the rank that has the most, which stands for the mesh.
    matched: dict[Recording, Recording] = {}
    for by_rank in series.values():
        fullest = max(by_rank.values(), key=len)
        for own in by_rank.values():
            first = 0
            for position, recording in enumerate(own):
                # If some of this rank's recordings are missing, only the clocks can tell which.
                choices = range(first, len(fullest) - len(own) + position + 1)
                _, chosen = min((abs(fullest[n].epoch - recording.epoch), n) for n in choices)
                matched[recording], first = fullest[chosen], chosen + 1
    numbers: dict[Recording, int] = {}
    for recording in recordings:
        recording.mesh = numbers.setdefault(matched[recording], len(numbers) + 1)


def _identify(places: list[object]) -> tuple[Participant, ...]:
    copies: Counter[tuple[str, int]] = Counter()
    participants = []
    for place in places:
        match place:
            case [str(host), int(pid)]:
                participants.append(Participant(host, pid, copies[host, pid]))
                copies[host, pid] += 1
            case _:
                # Each rank knows only its own place, so all recordings agree only on the ranks.
                return tuple(Participant("", 0, rank) for rank in range(len(places)))
    return tuple(participants)
