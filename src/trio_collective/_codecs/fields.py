"""The fields of dataclasses, attrs classes and named tuples, which we send by name.

pickle sends some of these as a bare list of values, so that a class which has gained a field in
the middle reads its old values into the wrong fields. For the others it leaves a new field unset.
Our pickles therefore carry the names of the sender's fields. The receiver gives each field that
is new to them its default, and refuses any other difference.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Collection
from pickle import UnpicklingError
from types import FunctionType, MemberDescriptorType
from typing import Any, Final

import attrs

_HOOKS: Final = ("__reduce_ex__", "__reduce__", "__getnewargs__", "__getstate__", "__setstate__")
#: A hook from one of these was generated with the class, and is not its author's own.
_GENERATORS: Final = ("dataclasses", "attr._make", "collections")


@attrs.frozen
class Layout:
    """The fields of one class."""

    names: tuple[str, ...]
    #: For each field that has a default, a function that makes it for an instance.
    defaults: dict[str, Callable[[Any], object]]
    #: The attributes that are not kept in an instance's `__dict__`.
    slots: frozenset[str]
    #: The pickling methods that the class's author wrote.
    own_hooks: frozenset[str]


def _find_layout(cls: Any) -> Layout | None:
    """None for a class that has no declared fields."""
    defaults: dict[str, Callable[[Any], object] | None]
    if dataclasses.is_dataclass(cls):
        defaults = {field.name: _dataclass_default(field) for field in dataclasses.fields(cls)}
    elif attrs.has(cls):
        defaults = {field.name: _attrs_default(field) for field in attrs.fields(cls)}
    elif issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        defaults = dict.fromkeys(cls._fields)  # Its `__new__` fills them in.
    else:
        return None
    return Layout(
        tuple(defaults),
        {name: make for name, make in defaults.items() if make is not None},
        frozenset(n for n in dir(cls) if type(getattr(cls, n, None)) is MemberDescriptorType),
        frozenset(name for name in _HOOKS if _is_handwritten(getattr(cls, name, None))),
    )


layout_of: Callable[[type], Layout | None] = functools.lru_cache(maxsize=1024)(_find_layout)


def _is_handwritten(hook: object) -> bool:
    return isinstance(hook, FunctionType) and hook.__module__ not in _GENERATORS


def _dataclass_default(field: dataclasses.Field[Any]) -> Callable[[Any], object] | None:
    if (factory := field.default_factory) is not dataclasses.MISSING:
        return lambda _: factory()
    return None if field.default is dataclasses.MISSING else lambda _: field.default


def _attrs_default(field: Any) -> Callable[[Any], object] | None:
    def make(instance: object) -> object:
        value, converter = field.default, field.converter
        if type(value) is attrs.Factory:
            value = value.factory(instance) if value.takes_self else value.factory()
        if hasattr(converter, "takes_field"):  # An attrs.Converter, new in attrs 24.1.
            extra = [instance] * converter.takes_self + [field] * converter.takes_field
            return converter.converter(value, *extra)
        return value if converter is None else converter(value)

    return None if field.default is attrs.NOTHING else make


def attributes_in(state: Any, layout: Layout) -> dict[str, object]:
    """By name, the state that `object.__getstate__` or a generated `__getstate__` gave."""
    if isinstance(state, list):
        return dict(zip(layout.names, state, strict=True))
    if isinstance(state, tuple):
        in_dict, in_slots = state
        return {**(in_dict or {}), **in_slots}
    return state or {}


def set_attributes(target: Any, sent_names: tuple[str, ...], values: dict[str, object]) -> None:
    """Fill a bare instance, which may be frozen, from one whose class had `sent_names` as fields.

    `values` may also hold attributes that are no fields, and lack fields that were never set.
    """
    layout = _layout_at_receiver(cls := type(target))
    if "__setstate__" in layout.own_hooks:
        target.__setstate__(values)
        # A method that expects a list would have taken the dict's keys for the values.
        if not isinstance(target.__getstate__(), dict | None):
            raise UnpicklingError(
                f"{cls.__qualname__} was encoded by its fields' names, so the __getstate__ and "
                "__setstate__ that it has gained must work on a dict"
            )
        return
    if "_attrs_cached_hash" in layout.slots:
        values["_attrs_cached_hash"] = None  # attrs expects every instance to have it.
    new = () if sent_names == layout.names else new_fields(cls, sent_names, layout.defaults)
    _store(target, layout, values)
    for name in new:
        _store(target, layout, {name: layout.defaults[name](target)})


def _store(target: object, layout: Layout, values: dict[str, object]) -> None:
    slots = layout.slots
    for name, value in values.items():
        if name in slots:
            object.__setattr__(target, name, value)
        else:
            target.__dict__[sys.intern(name)] = value


def new_fields(cls: type, sent_names: tuple[str, ...], defaulted: Collection[str]) -> list[str]:
    """The fields that `cls` has gained. Raises `UnpicklingError` for any other difference."""
    names = _layout_at_receiver(cls).names
    if gone := [name for name in sent_names if name not in names]:
        raise UnpicklingError(
            f"{cls.__qualname__} was encoded with a field {gone[0]!r:.200}, which it lacks here"
        )
    new = [name for name in names if name not in sent_names]
    if unfilled := [name for name in new if name not in defaulted]:
        raise UnpicklingError(
            f"{cls.__qualname__} was encoded without its field {unfilled[0]!r}; give that a default"
        )
    return new


def _layout_at_receiver(cls: type) -> Layout:
    if (layout := layout_of(cls)) is None:
        raise UnpicklingError(f"{cls.__qualname__} was encoded with fields, and has none here")
    return layout
