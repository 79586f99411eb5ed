"""Checks of a caller's arguments, made before anything is sent."""

import itertools
import sys
from collections import UserString
from collections.abc import Iterable, Mapping, MappingView, Set, Sized
from typing import Any

from ..._checks import as_int
from ..wire.base import Payload
from ..wire.limits import MAX_NAME

#: Up to this many bytes, copying a buffer costs less than borrowing it.
_COPY_UP_TO = 2**16

#: What a caller may give a call, to tell it from another that looks alike.
Label = int | str | None


def as_name(value: object, what: str) -> str:
    """The name of a lane, a mailbox or the like. `what` says which, for the error."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {value!r}")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise ValueError(f"{what} {value!r} is not valid Unicode") from None
    if size > MAX_NAME:
        raise ValueError(f"{what} {value[:20]!r}... has {size} bytes; the limit is {MAX_NAME}")
    # For a member of an enum of strings, str(value) would give its name and not its value.
    return str.__str__(value)


def as_key(value: object, what: str) -> int | str:
    """A group id or a label."""
    if isinstance(value, str):
        return as_name(value, what)
    try:
        number = int(as_int(value, what))
    except TypeError:
        raise TypeError(f"{what} must be an int or a str, not {value!r}") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{what} must fit 64 bits")
    return number


def is_ordered(values: object) -> bool:
    """Whether looping over it gives its items, in an order that is the same in every process."""
    if isinstance(values, Mapping | Set):
        return isinstance(values, MappingView)
    return isinstance(values, Iterable) and not isinstance(values, str | UserString | bytes)


def is_array(value: object) -> bool:
    """Whether it is a numpy array, a tensor or another DLPack value. Nothing is imported."""
    if not hasattr(value, "__dlpack_device__"):
        return False
    # From numpy 2.6 its scalars speak DLPack too, but they must still reduce as Python's numbers.
    numpy = sys.modules.get("numpy")
    return numpy is None or not isinstance(value, numpy.generic)


def as_list(values: Any, what: str, size: int) -> list[Any]:
    """One item for each member."""
    if not is_ordered(values) or isinstance(values, bytearray):
        raise TypeError(f"{what} must be a list in member order, not {type(values).__name__}")
    # A range or an iterator can be longer than memory, so take no more than shows that.
    items = list(itertools.islice(values, size + 1))
    if len(items) != size:
        found = len(items) if len(items) < size else f"{len(items)} or more"
        raise ValueError(f"{what} must have one item for each of {size} members, not {found}")
    return items


def length_of(values: Sized) -> int:
    """As `len`, which overflows for a huge range."""
    if isinstance(values, range) and values:
        return (values[-1] - values[0]) // values.step + 1
    return len(values)


def check_size(size: int, max_payload: int) -> None:
    if size > max_payload:
        raise ValueError(f"a payload of {size} bytes is over max_payload ({max_payload})")


def as_payload(value: Any, max_payload: int) -> Payload:
    """A buffer's bytes. A large one comes back as a view, which the caller must release."""
    if type(value) is bytes:
        check_size(len(value), max_payload)
        return value
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        view = _bytes_of_array(value, max_payload)
    with view:
        # Field names, which stand between colons, may hold any letter.
        if "O" in "".join(view.format.split(":")[::2]):
            raise TypeError("a payload must not be a buffer of Python objects")
        check_size(view.nbytes, max_payload)
        if view.nbytes <= _COPY_UP_TO or not view.c_contiguous:
            return view.tobytes()
        return view.cast("B")


def _bytes_of_array(value: object, max_payload: int) -> memoryview:
    """For tensors, and for dtypes such as bfloat16 and datetime64, which export no buffer."""
    if not is_array(value):
        raise TypeError(
            f"a payload must be an array, or a buffer such as bytes, not {type(value).__name__}; "
            "the _object calls send other values"
        ) from None
    from ..._codecs.views import view_of

    memory = view_of(value, "a payload").memory
    check_size(memory.nbytes, max_payload)  # before `ravel`, which may copy
    return memory.ravel().view("u1").data
