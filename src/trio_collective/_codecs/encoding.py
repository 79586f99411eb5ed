"""The sender's half of `Pickle`: refuse whatever the receiver would, and say what to do.

The pickler writes the built-in scalars and containers itself, and asks `reducer_override` about
everything else, including each class and function that a recipe names. Objects whose own pickling
is unsafe, unreliable or names a function get a recipe of ours.

A recipe is what `__reduce__` returns: a callable, its arguments, and perhaps a state, list items,
dict items and a function that sets the state.
"""

import array
import collections
import copyreg
import enum
import io
import math
import pickle
import re
import sys
import uuid
from collections.abc import Iterator, MappingView
from pickle import PickleBuffer
from types import (
    BuiltinFunctionType,
    CoroutineType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import TYPE_CHECKING, Any, TypeAlias

from . import v1
from .allow_list import AllowList, defined_in, full_name, why_never_allowed
from .fields import Layout, attributes_in, layout_of

if TYPE_CHECKING:
    import numpy as np

PROTOCOL = 5

Recipe: TypeAlias = tuple[Any, ...]

# Recipes name these, but the pickler writes an opcode in their place.
_OPCODE_FUNCTIONS = (vars(copyreg)["__newobj__"], vars(copyreg)["__newobj_ex__"])
_CODE_TYPES = (FunctionType, BuiltinFunctionType, MethodType, ModuleType)
# pickle raises AttributeError for a class or function that was defined inside a function.
_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)
_INSTEAD: dict[type, str] = {
    CoroutineType: "is an await missing?",
    memoryview: "send bytes(...) of it instead",
    MappingProxyType: "send dict(...) of it instead",
}


class _Refused(TypeError):
    """No allow list could admit this. The text is "what: why"."""


class _NeedsTrust(_Refused):
    """It is code, or is rebuilt by code."""


class _UnsupportedDtype(TypeError):
    """An array's items are more than their bytes."""


def encode(value: object, allow_list: AllowList | None, limit: float = math.inf) -> bytes:
    """Pickle a value whose arrays hold at most `limit` bytes. With no allow list, anything goes."""
    if allow_list is None:
        return _encode_trusting(value, limit)
    file = io.BytesIO()
    pickler = _ListedPickler(file, PROTOCOL)
    pickler.limit, pickler.allow_list = limit, allow_list
    pickler.missing, pickler.seen = {}, set()
    try:
        pickler.dump(value)
    except Exception as error:
        if not pickler.missing and not isinstance(error, _UNPICKLABLE):
            raise
        cause = None if isinstance(error, _Refused) else error
        raise TypeError(_obstacle(value, error, pickler.missing, limit)) from cause
    if pickler.missing:
        names = ["..."] * bool(allow_list.entries) + [*map(_as_typed, pickler.missing)]
        raise TypeError(
            f"cannot send {next(iter(pickler.missing.values()))}: the codec does not admit it; "
            f"use Settings(codec=Pickle(allow=[{', '.join(names)}])) on every rank"
        )
    return file.getvalue()


def _encode_trusting(value: object, limit: float) -> bytes:
    file = io.BytesIO()
    pickler = _TrustingPickler(file, PROTOCOL)
    pickler.limit = limit
    try:
        pickler.dump(value)
    except _UNPICKLABLE as error:
        why = str(error)
        if re.search(r"lookup \w+ on __main__ failed|not found as __main__\.\w+$", why):
            why += (
                "; this process runs another __main__ than the one that defined it, as Ray's "
                "workers do, so move it to a module"
            )
        raise TypeError(f"cannot send this {full_name(type(value))}: {why}") from error
    return file.getvalue()


def _obstacle(value: object, error: Exception, missing: dict[type, str], limit: float) -> str:
    """Say what stops a value, with only such advice as would work."""
    why = str(error)
    if isinstance(error, _NeedsTrust):
        try:
            _encode_trusting(value, limit)
        except Exception as still:
            why += f", and pickle itself refuses ({still.__cause__ or still})"
        else:
            why += ", which only Pickle(trust=True) admits"
    if not missing:
        what = "" if isinstance(error, _Refused) else f"this {full_name(type(value))}: "
        return f"cannot send {what}{why}"
    holder = next(iter(missing.values()))
    if why.startswith(f"{holder}:"):
        return f"cannot send {why}"
    return f"cannot send {holder}, and allowing it would not be enough: {why}"


def _as_typed(cls: type) -> str:
    return full_name(cls).removeprefix("__main__.")


class _Pickler(pickle.Pickler):
    """Has the recipes for arrays, whose bytes it counts before it copies them."""

    limit: float
    _array_bytes = 0

    def numpy_recipe(self, value: Any) -> Recipe | None:
        """For an array or a scalar of numpy's, but not an instance of a subclass."""
        cls = type(value)
        if cls.__module__ not in ("numpy", "ml_dtypes"):
            return None
        numpy = sys.modules["numpy"]
        if cls is numpy.ndarray:
            self._count(value.nbytes)
            return v1.array, (_describe(value.dtype), value.shape, _items(value))
        if isinstance(value, numpy.generic) and (
            cls.__module__ == "ml_dtypes" or cls is numpy.dtype(value.dtype.char).type
        ):
            # An empty string's dtype changes on becoming an array.
            boxed = numpy.asarray(value)
            return v1.scalar, (_describe(boxed.dtype), boxed.tobytes())
        return None

    def torch_recipe(self, value: Any) -> Recipe | None:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor | torch.dtype):
            return None
        if isinstance(value, torch.dtype):
            return v1.tensor_dtype, (str(value).removeprefix("torch."),)
        from .views import view_of

        view = view_of(value, "it")
        if type(value) is not torch.Tensor:
            raise TypeError("subclasses are not admitted; send its .as_subclass(torch.Tensor)")
        self._count(view.memory.nbytes)
        return v1.tensor, (value.dtype, view.shape, _items(view.read(0, view.memory.size)))

    def _count(self, size: int) -> None:
        """A broadcast view takes no memory, but a copy of it might take all that there is."""
        self._array_bytes += size
        if self._array_bytes > self.limit:
            raise ValueError(
                f"an object whose arrays hold {self._array_bytes} bytes or more is over "
                f"Settings.max_payload, which is {self.limit}"
            )


class _TrustingPickler(_Pickler):
    """Uses our recipes for arrays and instances too, so that trusting loses nothing."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            return NotImplemented
        try:
            return self.numpy_recipe(value) or _instance_recipe(value)
        except _UnsupportedDtype:
            return NotImplemented


class _ListedPickler(_Pickler):
    """Carries on past a class that could be allowed, so that the advice names them all."""

    allow_list: AllowList
    #: Those classes, each with how it turned up.
    missing: dict[type, str]
    #: The classes of the instances so far, which need not be looked up again.
    seen: set[type]

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls in self.seen:
            return _checked(cls, _instance_recipe(value))
        if issubclass(cls, type):
            if not self.allow_list.admits(value):
                self._miss(value, f"the class {full_name(value)}")
            return _class_recipe(value) or NotImplemented
        if value is Ellipsis or (cls is FunctionType and value in v1.BUILDERS):
            return NotImplemented
        try:
            recipe = self.numpy_recipe(value) or _standard_recipe(value) or self.torch_recipe(value)
            if recipe:
                return recipe
        except TypeError as error:
            raise _Refused(f"this {full_name(cls)}: {error}") from None
        if cls in _CODE_TYPES:
            raise _NeedsTrust(f"{value!r}: it is code")
        if not self.allow_list.admits(cls):
            self._miss(cls, f"an instance of {full_name(cls)}")
        self.seen.add(cls)
        return _checked(cls, _instance_recipe(value))

    def _miss(self, cls: type, what: str) -> None:
        if cls.__module__ in ("builtins", "itertools") and issubclass(cls, Iterator | MappingView):
            raise _Refused(f"{what}: send list(...) of it instead")
        if why := why_never_allowed(cls) or _INSTEAD.get(cls):
            raise _Refused(f"{what}: {why}")
        self.missing.setdefault(cls, what)


def _checked(cls: type, recipe: Recipe | str) -> Recipe:
    """Refuse a recipe that calls anything but a class, which is checked in its turn."""
    if isinstance(recipe, str):
        problem = f"as the global {recipe!r}"
    elif not isinstance(recipe, tuple) or len(recipe) < 2:
        return recipe  # The pickler says what is wrong with it.
    elif len(recipe) == 6 and recipe[5] not in (None, v1.set_fields):
        problem = f"through {recipe[5]!r}"
    elif isinstance(recipe[0], type) or recipe[0] in _OPCODE_FUNCTIONS + v1.BUILDERS:
        return recipe
    else:
        problem = f"through {recipe[0]!r}"
    raise _NeedsTrust(f"an instance of {full_name(cls)}: it pickles itself {problem}")


def _class_recipe(cls: type) -> Recipe | None:
    """For a class that came from another process's `__main__`, where pickle cannot find it."""
    if cls.__module__ != "__main__" or defined_in(sys.modules["__main__"], cls.__qualname__) is cls:
        return None
    return v1.allowed_class, (cls.__module__, cls.__qualname__)


def _standard_recipe(value: Any) -> Recipe | None:
    """These name no class, since a pickle could modify one that is written in Python."""
    cls = type(value)
    if cls is collections.Counter:
        return v1.counter, (dict(value),)
    if cls is uuid.UUID:
        return v1.identifier, (value.int, value.is_safe.value)
    if cls is array.array:
        return v1.typed_list, (value.typecode, value.tolist())
    return None


def _instance_recipe(value: Any) -> Recipe | str:
    """For any other object. It names only its class if there is one."""
    cls = type(value)
    if registered := copyreg.dispatch_table.get(cls):
        return registered(value)
    if isinstance(value, enum.Enum):
        return _enum_recipe(value)

    recipe: Recipe | str = value.__reduce_ex__(PROTOCOL)
    if not isinstance(recipe, tuple) or len(recipe) < 2:
        return recipe
    if len(recipe) > 2 and type(recipe[2]) is dict and "__orig_class__" in recipe[2]:
        # Calling `Box[int](...)` leaves this note of typing's in the instance.
        state = {name: item for name, item in recipe[2].items() if name != "__orig_class__"}
        recipe = *recipe[:2], state, *recipe[3:]
    if isinstance(value, BaseException) and _only_init_is_custom(cls):
        return _exception_recipe(value, *recipe[1:])
    if (layout := layout_of(cls)) is not None and not layout.own_hooks:
        return _fields_recipe(value, layout, recipe)
    msgspec = sys.modules.get("msgspec")
    if msgspec is not None and cls.__reduce__ is msgspec.Struct.__reduce__:
        return v1.instance, (cls, {name: getattr(value, name) for name in cls.__struct_fields__})
    if (cls.__module__, cls.__qualname__) == ("zoneinfo", "ZoneInfo"):
        return cls, (value.key,)
    return recipe


def _enum_recipe(value: enum.Enum) -> Recipe:
    """By name. Pythons differ in their own recipes, and some of those call `getattr`."""
    cls = type(value)
    if cls.__members__.get(value._name_) is value:
        return v1.member, (cls, value._name_)
    if isinstance(value, enum.Flag):
        named = sum(flag._value_ for flag in value)
        return v1.flags, (cls, [flag._name_ for flag in value], value._value_ - named)
    return cls, (value._value_,)


def _fields_recipe(value: Any, layout: Layout, recipe: Recipe) -> Recipe:
    """Put the fields' names in an object's own recipe."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return v1.named_tuple, (type(value), layout.names, tuple(value)), *recipe[2:]
    if len(recipe) != 5:  # It is that of a base class in C, which has its own idea of state.
        return recipe
    make, arguments, state, items, pairs = recipe
    return (
        make,
        arguments,
        (layout.names, attributes_in(state, layout)),
        items,
        pairs,
        v1.set_fields,
    )


def _only_init_is_custom(cls: type[BaseException]) -> bool:
    hooks = (cls.__new__, cls.__reduce__, cls.__reduce_ex__)
    return isinstance(cls.__init__, FunctionType) and not any(
        isinstance(hook, FunctionType) for hook in hooks
    )


def _exception_recipe(
    error: BaseException, args: tuple[object, ...], state: dict[str, object] | None = None
) -> Recipe:
    # An exception's own recipe leaves out its slots.
    default_state = object.__getstate__(error)
    slots = default_state[1] if isinstance(default_state, tuple) else {}
    attributes = {**(state or {}), **slots}
    if (layout := layout_of(type(error))) is None or layout.own_hooks:
        return v1.exception, (type(error), args, attributes)
    bare: Recipe = v1.exception, (type(error), args, {})
    return *bare, (layout.names, attributes), None, None, v1.set_fields


def _describe(dtype: "np.dtype[Any]") -> object:
    if dtype.subdtype is not None:
        return _describe(dtype.base), dtype.shape
    if dtype.names is not None and dtype.fields is not None:
        if dtype.kind != "V":
            raise _UnsupportedDtype(f"its dtype {dtype} is a union; send a .view() instead")
        fields = [dtype.fields[name] for name in dtype.names]
        return {
            "names": list(dtype.names),
            "formats": [_describe(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) == 3 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if dtype.hasobject:
        raise _UnsupportedDtype(f"its dtype {dtype} holds objects; send .tolist() instead")
    if dtype.type.__module__ == "ml_dtypes":
        return f"ml_dtypes.{dtype.name}"
    # Another package's dtype has the `str` of one of numpy's.
    if dtype.isbuiltin == 2 or not v1.SIMPLE_DTYPE.fullmatch(dtype.str):
        raise _UnsupportedDtype(f"its dtype {dtype} is not one of numpy's; send a .view() instead")
    is_long_double = dtype.char in "gG" and dtype.str[1:] not in ("f8", "c16")
    return v1.describe_long_double(dtype) if is_long_double else dtype.str


def _items(memory: "np.ndarray[Any, Any]") -> bytes | PickleBuffer:
    if memory.nbytes and memory.flags.c_contiguous:
        # Saves a copy at each end. Not every dtype can export a buffer, hence the view.
        return PickleBuffer(memory.reshape(-1).view("u1").data)
    return memory.tobytes()
