"""Teams: one ordinary mesh after another, among whoever is there."""

from .joining import join_team

__all__ = ["join_team"]
