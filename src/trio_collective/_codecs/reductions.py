"""How to take apart the objects whose own pickling is unsafe, unreliable or names a function."""

import copyreg
import enum
import sys
from pickle import PickleBuffer
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeAlias

from . import v1

if TYPE_CHECKING:
    import numpy as np

PROTOCOL = 5

# What `__reduce__` returns: a callable, its arguments, and perhaps state and items.
Reduction: TypeAlias = tuple[Any, ...]


class UnsupportedDtype(TypeError):
    """An array's items are more than their bytes."""


def reduce_numpy(value: Any) -> Reduction | None:
    """Reduce an array or a scalar of numpy's, but not an instance of a subclass."""
    cls = type(value)
    if cls.__module__ != "numpy":
        return None
    numpy = sys.modules["numpy"]
    if cls is numpy.ndarray:
        return v1.array, (_describe(value.dtype), value.shape, _items(value))
    if isinstance(value, numpy.generic) and cls is numpy.dtype(value.dtype.char).type:
        # An empty string's dtype changes on becoming an array.
        boxed = numpy.asarray(value)
        return v1.scalar, (_describe(boxed.dtype), boxed.tobytes())
    return None


def reduce_instance(value: Any) -> Reduction | str:
    """Reduce any other object, in a way that names only its class if there is one."""
    cls = type(value)
    if registered := copyreg.dispatch_table.get(cls):
        return registered(value)
    if isinstance(value, enum.Enum):
        # Pythons differ here, and some name getattr. A combination of flags has only a value.
        if cls.__members__.get(value._name_) is value:
            return v1.member, (cls, value._name_)
        return cls, (value._value_,)

    reduction: Reduction | str = value.__reduce_ex__(PROTOCOL)
    if not isinstance(reduction, tuple) or len(reduction) < 2:
        return reduction
    if isinstance(value, BaseException) and _only_init_is_custom(cls):
        return _reduce_exception(value, *reduction[1:])
    if reduction[0] is not cls:
        if getattr(reduction[0], "__module__", None) == "msgspec._utils":  # Keyword-only fields.
            keywords = {name: getattr(value, name) for name in cls.__struct_fields__}
            return v1.instance, (cls, keywords)
        if (cls.__module__, cls.__qualname__) == ("zoneinfo", "ZoneInfo"):
            return cls, (value.key,)
    if len(reduction) > 2 and type(reduction[2]) is dict and "__orig_class__" in reduction[2]:
        # Calling `Box[int](...)` leaves this note of typing's in the instance.
        state = {name: item for name, item in reduction[2].items() if name != "__orig_class__"}
        return *reduction[:2], state, *reduction[3:]
    return reduction


def _only_init_is_custom(cls: type[BaseException]) -> bool:
    hooks = (cls.__new__, cls.__reduce__, cls.__reduce_ex__)
    return isinstance(cls.__init__, FunctionType) and not any(
        isinstance(hook, FunctionType) for hook in hooks
    )


def _reduce_exception(
    error: BaseException, args: tuple[object, ...], state: dict[str, object] | None = None
) -> Reduction:
    # An exception's own reduction leaves out its slots.
    default_state = object.__getstate__(error)
    slots = default_state[1] if isinstance(default_state, tuple) else {}
    return v1.exception, (type(error), args, {**(state or {}), **slots})


def _describe(dtype: "np.dtype[Any]") -> object:
    if dtype.subdtype is not None:
        return _describe(dtype.base), dtype.shape
    if dtype.names is not None and dtype.fields is not None:
        if dtype.kind != "V":
            raise UnsupportedDtype(f"its dtype {dtype} is a union; send a .view() instead")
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
        raise UnsupportedDtype(f"its dtype {dtype} holds objects; send .tolist() instead")
    # Another package's dtype, such as bfloat16, has the `str` of one of numpy's.
    if dtype.isbuiltin == 2 or not v1.SIMPLE_DTYPE.fullmatch(dtype.str):
        raise UnsupportedDtype(f"its dtype {dtype} is not one of numpy's; send a .view() instead")
    return dtype.str


def _items(array: "np.ndarray[Any, Any]") -> bytes | PickleBuffer:
    if array.nbytes and array.flags.c_contiguous:
        # Saves a copy at each end. Not every dtype can export a buffer, hence the view.
        return PickleBuffer(array.reshape(-1).view("u1").data)
    return array.tobytes()
