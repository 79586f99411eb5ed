"""How one mesh names its ranks in messages."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from ..._text import name_ranks
from ..errors import CollectiveError, name_rank, renumber_call, situate
from ..tag import Tag, spell

_E = TypeVar("_E", bound=CollectiveError)


class RankNames:
    """Every text of a mesh's that names a rank gets the name from here.

    A mesh counts its ranks from 0. If it serves a part of a larger job, as a torch group does,
    people know each rank by another number, and `numbers` lists those in the mesh's order.
    """

    def __init__(self, rank: int, place: tuple[str, int], numbers: Sequence[int] | None) -> None:
        self._rank = rank
        self._numbers = None if numbers is None else dict(enumerate(numbers))
        #: The host name and process id of this rank, and of each peer that has sent its hello.
        self.places = {rank: place}

    def number(self, rank: int) -> int:
        # A caller that was turned away may have claimed a rank that does not exist.
        return (self._numbers or {}).get(rank, rank)

    def with_place(self, rank: int) -> str:
        """For example, "rank 2 (node7, pid 4021)"."""
        number = self.number(rank)
        return name_rank(number, {number: self.places[rank]} if rank in self.places else {})

    def several(self, ranks: Iterable[int]) -> str:
        """For example, "ranks 2, 4 and 5"."""
        return name_ranks(map(self.number, ranks))

    def call(self, tag: Tag) -> str:
        """For example, "call 3, broadcast(root=2) in group 'tp'"."""
        return spell(renumber_call(tag, self.number))

    def adopt(self, error: _E) -> _E:
        """Let an error that this rank is about to report name ranks in the same way."""
        return situate(error, self._rank, self.places, self._numbers)
