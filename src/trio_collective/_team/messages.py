"""What members say to each other, and the checks on it. docs/wire.md is the specification."""

import functools
from collections.abc import Iterable
from typing import Final

import attrs

from .._core import Address, records
from .safety import Offer, Record

VERSION: Final = 2
MAX_MEMBERS: Final = 64
#: Processes that one member keeps in touch with: members, and those that wait to be.
MAX_CONTACTS: Final = 128
MAX_MESSAGE: Final = 2**20
MAX_NAME: Final = 255
_MAX_TOKEN: Final = 64

#: One start of one process, as "address#token". A restart has a new token.
Life = str

#: Between generations, in the user's code or backing off.
OUTSIDE: Final = "outside"
#: Ready for the next generation.
WAITING: Final = "waiting"
#: Forming the mesh of a proposal, or in it.
INSIDE: Final = "inside"
#: Its loop has ended.
GONE: Final = "gone"

#: The two reasons for which a team ends: a request, or every body's return.
STOPPED: Final = "stopped"
FINISHED: Final = "finished"


def address_of(life: Life) -> str:
    return life.partition("#")[0]


@attrs.frozen
class Introduction:
    """Who I am, and which team I mean. Each side of a connection says it once."""

    version: int
    life: Life
    name: str
    voters: tuple[str, ...]
    #: After this many milliseconds of silence I take you for frozen.
    patience: int = 0
    durable: bool = False


@attrs.frozen
class Proposal:
    """A generation that a leader asks its members to form."""

    number: int
    #: Where each member listens for the mesh, in rank order, which is oldest first.
    ports: dict[Life, int]

    @property
    def members(self) -> tuple[Life, ...]:
        return tuple(self.ports)


@attrs.frozen
class MemberStatus:
    """All that one member has to say. Each replaces the one before."""

    life: Life
    phase: str = OUTSIDE
    #: My record, less its position. It guides the leader; only the one sent in a mesh counts.
    record: Record = attrs.field(default=Record())
    #: The last generation of my record's team that I know to have begun.
    began: int = 0
    #: The generation and the rank at which I last joined. The oldest member has the lowest.
    #: It is None if I have missed a generation since.
    since: tuple[int, int] | None = None
    #: Whose statuses I hear.
    reach: tuple[Life, ...] = ()
    #: The team and generation of the newest copy that I hear of.
    newest: tuple[int, int] = (0, 0)
    #: Where I listen for my next mesh.
    port: int = 0

    #: I am a voter, and reach enough members to make a generation.
    able: bool = False
    #: The able voter whose proposal I wait for, which may be myself.
    leader: Life = ""
    proposal: Proposal | None = None
    #: Whose proposal I took up when I made my last promise.
    proposer: Life = ""

    #: Do not wait for me, or choose me, for the moment.
    aside: bool = False
    leaving: bool = False
    #: My user is in `async with generation`, which only a running generation can end well.
    entering: bool = False
    #: My last mesh ended normally, and not for a stop.
    finished: bool = False
    #: Why the team ends, if it does. Whoever hears this repeats it.
    ending: str = ""
    #: The generation whose failure I would end for, unless a younger member says the same.
    blamed: int = 0

    @functools.cached_property
    def address(self) -> str:
        return address_of(self.life)

    @functools.cached_property
    def hears(self) -> frozenset[Life]:
        return frozenset((self.life, *self.reach))

    @property
    def is_willing(self) -> bool:
        return not (self.aside or self.leaving or self.phase == GONE)

    @property
    def copy(self) -> tuple[int, int]:
        """Orders the copies that would be a loss, across teams. It is zero for any other."""
        return (self.record.team, self.record.synced) if self.record.established else (0, 0)

    def reaches(self, other: "MemberStatus") -> bool:
        """Whether the two hear each other."""
        return other.life in self.hears and self.life in other.hears


@attrs.frozen
class Roster:
    """The members of the last generation that began, and what is known of any that have gone."""

    members: tuple[Life, ...] = ()
    reasons: dict[Life, str] = attrs.Factory(dict)


# Each reader raises `WireError` for what no member would send.


def read_introduction(body: bytes) -> Introduction:
    said: Introduction = records.loads(Introduction, body)
    _check_lives([said.life], 1)
    if len(said.name) > MAX_NAME or len(said.voters) > MAX_MEMBERS or said.patience < 0:
        raise records.WireError("an introduction that is over a limit")
    for voter in said.voters:
        _check_address(voter)
    return said


def read_status(body: bytes, sender: Life) -> MemberStatus:
    said: MemberStatus = records.loads(MemberStatus, body)
    if said.life != sender or said.phase not in (OUTSIDE, WAITING, INSIDE, GONE):
        raise records.WireError("another member's status, or one in no known phase")
    if said.ending not in ("", STOPPED, FINISHED):
        raise records.WireError("a status with no known reason for ending")
    _check_lives(said.reach, MAX_CONTACTS)
    _check_numbers(*attrs.astuple(said.record), said.began)
    ports = [said.port] if said.port or said.phase == WAITING else []
    if (proposal := said.proposal) is not None:
        _check_lives(proposal.members, MAX_MEMBERS)
        _check_numbers(proposal.number)
        ports += proposal.ports.values()
    if not all(0 < port < 2**16 for port in ports):
        raise records.WireError("a status with a port out of range")
    return said


def read_offer(body: bytes) -> Offer:
    said: Offer = records.loads(Offer, body)
    _check_numbers(*attrs.astuple(said.record), said.fresh_team, said.began)
    return said


def read_roster(body: bytes) -> Roster:
    said: Roster = records.loads(Roster, body)
    _check_lives(said.members, MAX_MEMBERS)
    if not said.reasons.keys() <= set(said.members):
        raise records.WireError("a reason for the going of one that was no member")
    return said


def _check_numbers(*numbers: int) -> None:
    # These are counted up, and must still fit 64 bits afterwards.
    if not all(0 <= number < 2**62 for number in numbers):
        raise records.WireError("a number that is out of range")


def _check_lives(lives: Iterable[Life], most: int) -> None:
    addresses = list(map(_checked_address_of, lives))
    if len(addresses) > most or len(set(addresses)) < len(addresses):
        raise records.WireError(f"a list of members with an address twice, or over {most}")


@functools.lru_cache(4 * MAX_CONTACTS)
def _checked_address_of(life: Life) -> str:
    address, _, token = life.partition("#")
    if not (token.isascii() and token.isalnum() and len(token) <= _MAX_TOKEN):
        raise records.WireError(f"a member with a malformed token: {life[:100]!r}")
    _check_address(address)
    return address


def _check_address(text: str) -> None:
    try:
        clean = str(Address.parse(text, "an address"))
    except ValueError:
        clean = None
    if clean != text:
        raise records.WireError(f"an address that cannot be dialled: {text[:100]!r}")
