"""Text for people: lists of ranks, and a peer's words made safe to show."""

from collections.abc import Iterable


def printable(text: str, *, keep_newlines: bool = False) -> str:
    """Escape what a terminal or a log would obey instead of showing."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or (keep_newlines and char == "\n") else ascii(char)[1:-1]
        for char in text
    )


def name_ranks(ranks: Iterable[int]) -> str:
    """Spell out "rank 2" or "ranks 2, 4 and 5"."""
    numbers = [str(rank) for rank in ranks]
    if not numbers:
        return "no rank"
    if len(numbers) == 1:
        return f"rank {numbers[0]}"
    return f"ranks {', '.join(numbers[:-1])} and {numbers[-1]}"
