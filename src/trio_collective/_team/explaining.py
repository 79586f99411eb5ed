"""Why a member waits, in terms that an operator can act on."""

from collections.abc import Iterable, Iterator
from typing import Final

from .._core import NoQuorum
from .agreement import Agreement
from .choosing import team_among
from .messages import INSIDE, MemberStatus, address_of

_CUTS_SHOWN: Final = 8
_BUSY_IN: Final = {
    True: "the last generation, where every body must heed the stop",
    False: "its own code between two generations",
}


def explain_wait(agreement: Agreement, troubles: Iterable[str]) -> NoQuorum:
    """An error whose notes say what is needed, and then what is wrong with each member."""
    here = [one for one in agreement.everyone() if one.is_willing or one.life == agreement.life]
    voters = {one.address: one for one in here if one.address in agreement.listed}
    team = team_among(here, agreement.listed) or max(one.copy for one in here)[0]
    counted = [address for address, one in voters.items() if team in (0, one.record.team)]
    cause = NoQuorum(tuple(filter(counted.__contains__, agreement.listed)), tuple(agreement.listed))
    notes = [_what_is_needed(agreement, len(counted), team)]
    notes += [_why_not_counted(voters[a], agreement.durable) for a in voters if a not in counted]
    notes += [
        f"{one.address} is still in {_BUSY_IN[one.phase == INSIDE]}"
        for one in agreement.busy_members()
    ]
    if len(restored := [one.address for one in here if one.record.is_restored]) > 1:
        notes.append(f"{' and '.join(restored)} were each recovered; keep one, and empty the rest")
    for note in filter(None, [*notes, *list(_cuts(here))[:_CUTS_SHOWN], *troubles]):
        cause.add_note(note)
    return cause


def _what_is_needed(agreement: Agreement, counted: int, team: int) -> str:
    listed = len(agreement.listed)
    if not team:
        return "a new team needs every voter" if counted < listed else ""
    if 2 * counted > listed:
        return "a member must reach all the others, and is put off for a while if it fails to join"
    return f"a generation needs {listed // 2 + 1} of the {listed} voters to remember the team; " + (
        "if their directories are gone for good, stop every member, run `trio-collective recover` "
        "on the newest directory, and start the rest empty"
        if agreement.durable
        else "or start every voter, and they go on from the newest copy of the state"
    )


def _why_not_counted(voter: MemberStatus, durable: bool) -> str:
    if voter.record.established or voter.record.is_restored:
        what = "holds the state of another start of this team"
    else:
        what = "has an empty directory" if durable else "has restarted"
    return f"{voter.address} {what}, and does not count until a generation has given it the state"


def _cuts(statuses: list[MemberStatus]) -> Iterator[str]:
    """The links that are missing between the others. This member has notes on its own."""
    lives = {one.life for one in statuses}
    for one in statuses[1:]:
        if unheard := sorted(map(address_of, lives - one.hears)):
            yield f"{one.address} cannot reach {', '.join(unheard)}"
