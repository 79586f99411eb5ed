"""A compact form for a group's members, since every frame and each desync notice has them."""

import functools

from .limits import MAX_RANKS, WireError

#: Each item is one rank, or a run of evenly spaced ranks as (first, count, step).
Runs = tuple[int | tuple[int, int, int], ...]


@functools.lru_cache(maxsize=64)
def to_runs(members: tuple[int, ...]) -> Runs:
    runs: list[int | tuple[int, int, int]] = []
    start = 0
    while start < len(members):
        end = start + 1
        step = members[end] - members[start] if end < len(members) else 0
        while end < len(members) and members[end] - members[end - 1] == step:
            end += 1
        if end - start < 3:
            end = start + 1
            runs.append(members[start])
        else:
            runs.append((members[start], end - start, step))
        start = end
    return tuple(runs)


def from_runs(runs: Runs) -> tuple[int, ...]:
    """The reverse of `to_runs`. Raises `WireError`."""
    if len(runs) > MAX_RANKS:
        raise WireError(f"a group of more than {MAX_RANKS} members")
    return _expand(runs)


# Every peer passes on the same notice. Expanding each copy would take quadratic time.
@functools.lru_cache(maxsize=8)
def _expand(runs: Runs) -> tuple[int, ...]:
    members: list[int] = []
    for run in runs:
        first, count, step = (run, 1, 0) if isinstance(run, int) else run
        if count < 1 or len(members) + count > MAX_RANKS:
            raise WireError(f"a group of more than {MAX_RANKS} members, or an empty run of them")
        members += (first + index * step for index in range(count))
    if not all(0 <= rank < MAX_RANKS for rank in members):
        raise WireError(f"members that are not at most {MAX_RANKS} ranks below {MAX_RANKS}")
    return tuple(members)
