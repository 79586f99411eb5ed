"""A group's mesh counts its members from 0. What people read has torch's global ranks instead."""

import contextvars
import logging
import re
from collections.abc import Mapping
from typing import Any, Final, TypeVar

import attrs

from .._core import CollectiveError, Tag, situate

_E = TypeVar("_E", bound=CollectiveError)

_RANK_FIELDS: Final = {"rank", "observer", "waiting_for", "missing", "cycle"}
#: Fields in which the mesh itself speaks. A peer's own exception is left as it is.
_TEXT_FIELDS: Final = {"reason", "details"}
_RANKS_IN_TEXT: Final = re.compile(r"\b(?:rank |root=)\d+|\branks \d+(?:, \d+)* and \d+")


@attrs.frozen
class Numbering:
    #: Each member's global rank.
    ranks: tuple[int, ...]
    #: This process's position among them.
    index: int

    def rank(self, index: int) -> int:
        # A caller that was turned away may have claimed any rank.
        return self.ranks[index] if 0 <= index < len(self.ranks) else index

    def text(self, text: str) -> str:
        def renumber(mention: re.Match[str]) -> str:
            return re.sub(r"\d+", lambda index: str(self.rank(int(index[0]))), mention[0])

        return _RANKS_IN_TEXT.sub(renumber, text)

    def error(self, error: _E) -> _E:
        """A copy of `error` in which every rank is global, a call's root included."""
        changes = {
            field.name: self._value(field.name, getattr(error, field.name))
            for field in attrs.fields(type(error))
            if field.init
        }
        renumbered = attrs.evolve(error, **changes)
        renumbered.__cause__ = error.__cause__
        places = {self.rank(index): place for index, place in error._places.items()}
        return situate(renumbered, self.rank(self.index), places)

    def _value(self, field: str, value: Any) -> Any:
        match value:
            case Tag():
                root = None if value.root is None else self.rank(value.root)
                return attrs.evolve(value, members=tuple(map(self.rank, value.members)), root=root)
            case tuple():
                return tuple(self._value(field, item) for item in value)
            case Mapping():
                return {self.rank(key): self._value("details", item) for key, item in value.items()}
            case int() if field in _RANK_FIELDS:
                return self.rank(value)
            case str() if field in _TEXT_FIELDS:
                return self.text(value)
        return value


#: Set in the task that opens a group's mesh, and so in all of that mesh's tasks.
in_force: Final = contextvars.ContextVar[Numbering]("numbering")


def _renumber_log(record: logging.LogRecord) -> bool:
    if (numbering := in_force.get(None)) is not None:
        record.msg, record.args = numbering.text(record.getMessage()), ()
    return True


logging.getLogger("trio_collective").addFilter(_renumber_log)
