"""A team: one mesh after another, among whoever is there.

`safety` has the safety rules, and `agreement` and `choosing` decide who is in each generation.
None of those has any I/O. `contacts` carries the members' statuses, `presence` runs the agreement
on them, and `member` opens each mesh, in which `handover` moves the state.
"""

from .generation import Generation
from .joining import open_member
from .member import Member, team_observer
from .safety import Keeper, Record
from .team import Team, join_team

__all__ = [
    "Generation",
    "Keeper",
    "Member",
    "Record",
    "Team",
    "join_team",
    "open_member",
    "team_observer",
]
