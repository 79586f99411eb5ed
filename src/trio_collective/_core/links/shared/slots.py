"""Shared slots, into which a rank copies a large piece once, however many neighbours read it."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Final

from ...wire.base import Payload
from ...wire.limits import MAX_PIECE
from .memory import Memory

SLOTS: Final = 16
SLOT_SIZE: Final = MAX_PIECE

#: The slots that one link has lent, in order, each with the ring position that returns it.
Loans = deque[tuple[int, int]]


class Slots:
    """One rank's slots, which only it can write.

    Invariants:
    - A slot is written only while no link has lent it.
    - A slot's key names its content, whether it is lent or not.
    """

    def __init__(self) -> None:
        self.memory = Memory()
        try:
            self.memory.create(SLOTS * SLOT_SIZE, peers_write=False)
        except OSError:
            self.memory.close()
            raise
        self._keys: list[Hashable] = [None] * SLOTS
        self._readers = [0] * SLOTS
        self._links: list[tuple[Loans, Callable[[], int]]] = []

    def add_link(self, read_up_to: Callable[[], int]) -> Loans:
        """Start a link's loans. `read_up_to` gives the position that its peer has passed."""
        self._links.append((deque(), read_up_to))
        return self._links[-1][0]

    def reclaim(self) -> None:
        for loans, read_up_to in self._links:
            while loans and loans[0][0] <= read_up_to():
                self._readers[loans.popleft()[1]] -= 1

    def lend(self, piece: Payload, key: Hashable, loans: Loans, position: int) -> int | None:
        """Return a slot that holds `piece`, or None if every one is lent."""
        if key in self._keys:
            slot = self._keys.index(key)
        elif 0 in self._readers:
            # The lowest is the likeliest to be in cache.
            slot = self._readers.index(0)
            self._keys[slot] = None
            self.memory.map[slot * SLOT_SIZE : slot * SLOT_SIZE + len(piece)] = piece
            self._keys[slot] = key
        else:
            return None
        self._readers[slot] += 1
        loans.append((position, slot))
        return slot
