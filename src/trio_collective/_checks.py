"""Checks of the numbers that callers pass. numpy's numbers count; a bool does not."""

import contextlib
import numbers
import operator
import sys
from datetime import timedelta
from typing import Any

#: What a caller may pass for a length of time. A number is in seconds.
Duration = float | timedelta


def as_int(value: Any, what: str) -> int:
    """`value` as a plain int. Raises `TypeError`."""
    # By name, since numpy 1 lets its own bool pass for an int.
    if type(value).__name__ not in ("bool", "bool_"):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{what} must be an int, not {value!r}")


def as_seconds(value: object, what: str, *, zero: bool = False) -> float:
    """A number of seconds or a timedelta, as a float that may be infinite.

    Raises `TypeError` or `ValueError`.
    """
    seconds = _in_seconds(value)
    if seconds is None:
        raise TypeError(f"{what} must be a number of seconds or a timedelta, not {value!r}")
    if not (seconds > 0 or (zero and seconds == 0)):
        least = "at least" if zero else "more than"
        raise ValueError(f"{what} must be {least} 0 seconds, not {value!r}")
    return seconds


def _in_seconds(value: Any) -> float | None:
    if isinstance(value, timedelta):
        return value.total_seconds()
    # This comes before the test for a number: numpy's durations are ints that count their unit.
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.timedelta64):
        if numpy.datetime_data(value.dtype)[0] in ("generic", "M", "Y"):
            return None
        return float(value / numpy.timedelta64(1, "s"))
    return None if isinstance(value, bool) or not isinstance(value, numbers.Real) else float(value)
