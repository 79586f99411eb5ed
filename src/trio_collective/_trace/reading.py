"""The ranks' files, read a little at a time, and as far as each makes sense."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import attrs

from .._core import FILE_PATTERN, NOBODY, VERSION

_READ_SIZE = 1 << 14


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


class EndedCall(NamedTuple):
    """Times are microseconds, on the file's own clock plus its `shift`."""

    ended: int
    began: int
    file: "RankFile"
    definition: Definition
    #: Zero for what is no collective.
    sequence: int
    last: int | None
    label: object

    @property
    def identity(self) -> tuple[object, ...]:
        """The same on every member of a collective."""
        what = self.definition
        return self.file.mesh, what.group, what.lane, what.members, self.sequence


@attrs.define(eq=False)
class RankFile:
    path: Path
    rank: int
    participants: tuple[Participant, ...]
    #: Files that name the same clock need no lining up.
    clock: str
    #: When the block was entered, in microseconds on that clock.
    epoch: int
    serial: int
    #: From 1, in order of entering, and the same in the files of all its ranks.
    mesh: int = 0
    shift: int = 0
    #: The rest is known once `calls` has been read to its end.
    duration: int = 0
    error: str | None = None
    damage: str | None = None

    @property
    def participant(self) -> Participant:
        return self.participants[self.rank]

    def calls(self) -> Iterator[EndedCall]:
        """In order of ending."""
        origin, ranks = self.epoch + self.shift, range(len(self.participants))
        definitions: dict[int, Definition] = {}
        self.damage = "it is cut off, as when its process is killed or still runs"
        position = 1
        try:
            for line in itertools.islice(_lines(self.path), 1, None):
                position += 1
                match json.loads(line):
                    case [int(number), int(sequence), int(began), int(ended), int(rank), label] if (
                        number in definitions
                        and began <= ended
                        and (rank == NOBODY or rank in ranks)
                    ):
                        self.duration, what = ended, definitions[number]
                        last = None if rank == NOBODY else rank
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
                        definitions[number] = Definition(kind, name, group, lane, tuple(members))
                    case {"left": int(left), "error": str() | None as error}:
                        self.duration, self.error, self.damage = left, error, None
                        return
                    case _:
                        raise ValueError
        except (ValueError, RecursionError):
            self.damage = f"its line {position} is damaged"
        except OSError as failure:
            self.damage = f"it cannot be read on: {failure.strerror}"


def _lines(path: Path) -> Iterator[bytes]:
    """Whole lines. The file is closed between reads, since thousands may be merged at once."""
    offset = 0
    while True:
        with path.open("rb") as file:
            file.seek(offset)
            lines = file.readlines(_READ_SIZE)
            offset = file.tell()
        if not (lines and lines[-1].endswith(b"\n")):
            yield from lines[:-1]
            return
        yield from lines


def find_files(directory: Path, problems: list[str]) -> list[RankFile]:
    """The directory's files in order of entering, with their meshes numbered."""
    files = []
    for path in sorted(path for path in directory.iterdir() if path.match(FILE_PATTERN)):
        try:
            files.append(_read_header(path))
        except OSError as error:
            problems.append(f"{path.name} is left out: {error.strerror}")
        except ValueError as error:
            problems.append(f"{path.name} is left out: {error}")
    files.sort(key=lambda file: (file.epoch, file.serial))
    _number_meshes(files)
    return files


def _number_meshes(files: list[RankFile]) -> None:
    """Ranks share no name for a mesh, but the same processes enter theirs in the same order."""
    series: dict[object, dict[int, list[RankFile]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        series[file.participants][file.rank].append(file)
    stand_ins: dict[RankFile, RankFile] = {}
    for by_rank in series.values():
        fullest = max(by_rank.values(), key=len)
        for own in by_rank.values():
            first = 0
            for position, file in enumerate(own):
                # If this rank's files have gaps, only the clocks can tell where.
                choices = range(first, len(fullest) - len(own) + position + 1)
                _, chosen = min((abs(fullest[n].epoch - file.epoch), n) for n in choices)
                stand_ins[file], first = fullest[chosen], chosen + 1
    numbers: dict[RankFile, int] = {}
    for file in files:
        file.mesh = numbers.setdefault(stand_ins[file], len(numbers) + 1)


def _read_header(path: Path) -> RankFile:
    try:
        header = json.loads(next(_lines(path), b""))
    except (ValueError, RecursionError):
        header = None
    match header:
        case {"version": int(version)} if version != VERSION:
            raise ValueError(f"it has format {version}, and this release reads format {VERSION}")
        case {
            "rank": int(rank),
            "places": list(places),
            "clock": str(clock),
            "epoch": int(epoch),
            "serial": int(serial),
        } if 0 <= rank < len(places):
            return RankFile(path, rank, _identify(places), clock, epoch, serial)
    raise ValueError("it does not begin as a rank's trace does")


def _identify(places: list[object]) -> tuple[Participant, ...]:
    copies: Counter[tuple[str, int]] = Counter()
    participants = []
    for place in places:
        match place:
            case [str(host), int(pid)]:
                participants.append(Participant(host, pid, copies[host, pid]))
                copies[host, pid] += 1
            case _:
                # Each rank knows only its own place, so all files agree only on the ranks.
                return tuple(Participant("", 0, rank) for rank in range(len(places)))
    return tuple(participants)
