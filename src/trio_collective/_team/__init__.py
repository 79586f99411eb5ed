"""A team: one mesh after another, among whoever is there."""

from .joining import join_team
from .team import Generation, Team

__all__ = ["Generation", "Team", "join_team"]
