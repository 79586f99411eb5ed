"""attrs records as JSON, checked against their annotations on the way in.

A record is an object with its class's name under "type" and a key for each `__init__` field
that is not at its default. Unknown keys are ignored, so that a later release can add some.
"""

import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any

import attrs

from ..errors import Cause, CollectiveError
from ..tag import Tag
from .limits import WireError, check_tag
from .members import Runs, from_runs, to_runs

__all__ = ["WireError", "dumps", "loads"]

Loader = Callable[[Any], Any]
#: A tag's members are written as runs, so that a tag does not grow with its group.
_MEMBERS = attrs.fields(Tag).members


def dumps(value: object) -> bytes:
    return json.dumps(_plain(value), separators=(",", ":")).encode("ascii")


def loads(annotation: Any, data: bytes) -> Any:
    """Parse `data` as a value of the annotated type, or raise `WireError`."""
    try:
        return _loader(annotation)(json.loads(data.decode("ascii")))
    except (ValueError, RecursionError) as error:
        raise WireError(f"a malformed message: {str(error)[:200]}") from None


def _plain(value: object) -> object:
    """Convert a value to what `json` can write. A dict becomes a list of pairs."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return [_plain(pair) for pair in value.items()]
    cls = type(value)
    if not attrs.has(cls):
        return value
    fields = (field for field in attrs.fields(cls) if field.init)
    return {"type": cls.__name__} | {
        field.name: _plain(to_runs(item) if field is _MEMBERS else item)
        for field in fields
        if (item := getattr(value, field.name)) != field.default
    }


def _expect(value: Any, cls: type) -> Any:
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("an integer of more than 64 bits")
    if type(value) is not cls:
        raise ValueError(f"{type(value).__name__} in place of {cls.__name__}")
    return value


@functools.cache
def _loader(annotation: Any) -> Loader:
    """Make a function that checks a parsed JSON value, and converts it to the annotated type."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is types.UnionType or annotation is CollectiveError:
        options = arguments or (annotation,)
        if CollectiveError in options:
            # The base class stands for any of the errors that can end a mesh.
            options += typing.get_args(Cause)
        return _union_loader([option for option in options if option is not CollectiveError])
    if origin is dict:
        pairs = _loader(types.GenericAlias(tuple, (types.GenericAlias(tuple, arguments), ...)))
        return lambda value: dict(pairs(value))
    if origin is tuple and arguments[-1] is ...:
        item = _loader(arguments[0])
        return lambda value: tuple(map(item, _expect(value, list)))
    if origin is tuple:
        items = [_loader(argument) for argument in arguments]
        return lambda value: tuple(
            load(item) for load, item in zip(items, _expect(value, list), strict=True)
        )
    if annotation is bytes:
        return lambda value: _expect(value, str).encode()
    if attrs.has(annotation):
        return _record_loader(annotation)
    return lambda value: _expect(value, annotation)


def _union_loader(options: list[Any]) -> Loader:
    # A record is told by its name, and any other option by its JSON type.
    def key(option: Any) -> object:
        if attrs.has(option):
            return option.__name__
        return list if typing.get_origin(option) else option

    loaders = {key(option): _loader(option) for option in options}

    def load(value: Any) -> Any:
        found = _expect(value.get("type"), str) if type(value) is dict else type(value)
        if found not in loaders:
            raise ValueError(f"an unexpected {getattr(found, '__name__', found)!r}")
        return loaders[found](value)

    return load


def _record_loader(cls: Any) -> Loader:
    fields = [field for field in attrs.fields(cls) if field.init]
    loaders = {field.name: _loader(field.type) for field in fields}
    if cls is Tag:
        loaders["members"] = lambda value: from_runs(_loader(Runs)(value))
    required = {field.name for field in fields if field.default is attrs.NOTHING}

    def load(value: Any) -> Any:
        if _expect(value, dict).get("type") != cls.__name__ or not required <= value.keys():
            raise ValueError(f"not a whole {cls.__name__}")
        record = cls(**{name: load(value[name]) for name, load in loaders.items() if name in value})
        return check_tag(record) if cls is Tag else record

    return load
