"""Checks of the numbers that callers pass. numpy's numbers count; a bool does not."""

import contextlib
import numbers
import operator
from typing import Any


def as_int(value: Any, what: str) -> int:
    """`value` as a plain int. Raises `TypeError`."""
    # By name, since numpy 1 lets its own bool pass for an int.
    if type(value).__name__ not in ("bool", "bool_"):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{what} must be an int, not {value!r}")


def as_seconds(value: object, what: str, *, zero: bool = False) -> float:
    """A duration, which may be infinite, as a float. Raises `TypeError` or `ValueError`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number of seconds, not {value!r}")
    seconds = float(value)
    if not (seconds > 0 or (zero and seconds == 0)):
        least = "at least" if zero else "more than"
        raise ValueError(f"{what} must be {least} 0 seconds, not {value!r}")
    return seconds
