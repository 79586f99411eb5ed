"""What members say to each other outside their meshes. docs/wire.md is the specification."""

import functools
from collections.abc import Iterable
from typing import Final

import attrs

from .._core import MAX_NAME, MAX_PORT, Cause, WireError, parse_address, records

VERSION: Final = 1
MAX_MEMBERS: Final = 64
#: Processes that one member keeps in touch with: members, and those that wait to be.
MAX_CONTACTS: Final = 128
MAX_MESSAGE: Final = 2**20
_MAX_TOKEN: Final = 64

#: One start of one process, as "address#token". A restart has a new token, and is a stranger.
Life = str
#: A round, and its leader's place among the voters, counted from 1.
Ballot = tuple[int, int]
NO_BALLOT: Final[Ballot] = (0, 0)

#: Between generations, in the user's code or backing off.
OUTSIDE: Final = "outside"
#: Ready for the next generation, and voting on it.
WAITING: Final = "waiting"
#: Forming the mesh of its plan, or in it.
INSIDE: Final = "inside"


def address_of(life: Life) -> str:
    return life.partition("#")[0]


@attrs.frozen
class Introduction:
    """Who I am, and which team I mean. Each side of a connection says it once."""

    version: int
    life: Life
    name: str
    voters: tuple[str, ...]
    #: After this many milliseconds of silence I take you for frozen. 0 is never.
    patience: int = 0


@attrs.frozen
class Plan:
    """A generation, as it was decided."""

    number: int
    #: In rank order, which is oldest first.
    members: tuple[Life, ...] = ()
    #: No generation between this number and `number` began, so its members' state is enough.
    floor: int = 0
    #: Its members only take the state from one that leaves. No body runs.
    passing: bool = False
    #: The team is over.
    ended: bool = False


@attrs.frozen
class Status:
    """All that one member has to say. Each replaces the one before."""

    life: Life
    #: The founding that I belong to, or wait to be admitted to.
    founding: str = ""
    #: The latest that I know of; None until one has named me.
    plan: Plan | None = None
    phase: str = OUTSIDE
    #: Whose statuses I hear, and which of those have said that they leave.
    reach: tuple[Life, ...] = ()
    leavers: tuple[Life, ...] = ()
    #: The voters with whom I would found the team.
    founders: tuple[Life, ...] = ()
    #: The last generation whose state was handed to me.
    held: int = 0
    #: Where I listen for my next mesh.
    port: int = 0

    #: The mesh of my plan ended normally, and not for a stop.
    finished: bool = False
    #: My user is in `async with generation`, which only a running generation can end well.
    entering: bool = False
    #: A mesh failed to form when I was new to it, so go on without me for a while.
    resting: bool = False
    leaving: bool = False
    stopping: bool = False
    #: What ended the team.
    failure: Cause | None = None

    #: I have a quorum, and a plan to propose.
    leading: bool = False
    promised: Ballot = NO_BALLOT
    accepted_in: Ballot = NO_BALLOT
    accepted: Plan | None = None

    @property
    def number(self) -> int:
        return 0 if self.plan is None else self.plan.number

    @property
    def is_over(self) -> bool:
        return self.failure is not None or (self.plan is not None and self.plan.ended)


def read_introduction(body: bytes) -> Introduction:
    """Raises `WireError`."""
    said: Introduction = records.loads(Introduction, body)
    check_lives([said.life], 1)
    if len(said.name) > MAX_NAME or len(said.voters) > MAX_MEMBERS or said.patience < 0:
        raise WireError("an introduction that is over a limit")
    for voter in said.voters:
        _check_address(voter)
    return said


def read_status(body: bytes, sender: Life) -> Status:
    """Raises `WireError`."""
    said: Status = records.loads(Status, body)
    if said.life != sender or said.phase not in (OUTSIDE, WAITING, INSIDE):
        raise WireError("another member's status, or one in no known phase")
    if len(said.founding) > _MAX_TOKEN or not 0 <= said.port <= MAX_PORT:
        raise WireError("a status with a founding or a port out of range")
    if (said.phase == INSIDE and not said.port) or (said.plan is not None and not said.founding):
        raise WireError("a status that lacks its port or its founding")
    check_lives(said.reach, MAX_CONTACTS)
    check_lives(said.leavers, MAX_CONTACTS)
    check_lives(said.founders, MAX_MEMBERS)
    numbers = [said.held, *said.promised, *said.accepted_in]
    for plan in filter(None, (said.plan, said.accepted)):
        check_lives(plan.members, MAX_MEMBERS)
        numbers += [plan.number - 1, plan.floor]
    # These are counted up, and must still fit a record afterwards.
    if not all(0 <= number < 2**62 for number in numbers):
        raise WireError("a status with a number out of range")
    if (said.accepted is None) != (said.accepted_in == NO_BALLOT):
        raise WireError("a vote that lacks its ballot or its plan")
    if said.accepted is not None and said.accepted.number != said.number + 1:
        raise WireError("a vote for a generation that is not the next")
    return said


def check_lives(lives: Iterable[Life], most: int) -> None:
    addresses = [_checked_address_of(life) for life in lives]
    if len(addresses) > most or len(set(addresses)) < len(addresses):
        raise WireError(f"a list of members with an address twice, or with more than {most}")


@functools.lru_cache(4 * MAX_CONTACTS)
def _checked_address_of(life: Life) -> str:
    address, _, token = life.partition("#")
    if not (token.isascii() and token.isalnum() and len(token) <= _MAX_TOKEN):
        raise WireError(f"a member with a malformed token: {life[:100]!r}")
    _check_address(address)
    return address


def _check_address(text: str) -> None:
    try:
        clean = str(parse_address(text, "an address"))
    except ValueError:
        clean = None
    if clean != text:
        raise WireError(f"an address that cannot be dialled: {text[:100]!r}")
