"""The functions that our pickles call at the receiver.

This module's name, the names in BUILDERS and their arguments are in bytes that users have stored,
so they never change, though more may be added. Another format would be a module `v2` beside this
one. Every argument comes from a peer, and may be anything.

A dtype is described in plain data, as one of:

    "<f4"                                          numpy's `dtype.str`
    "<f16/63"                                      a long double, with the bits of its mantissa
    "ml_dtypes.bfloat16"                           a type of that package
    (description, shape)                           a subarray, as the type of a field
    {"names": [...], "formats": [description, ...], "offsets": [...], "titles": [...],
     "itemsize": int, "aligned": bool}             a structure
"""

import array as arrays
import collections
import enum
import importlib
import math
import re
import uuid
from pickle import UnpicklingError
from types import FunctionType
from typing import TYPE_CHECKING, Any

from . import fields

if TYPE_CHECKING:
    import numpy as np

# Only kinds whose items are just bytes: neither "O" nor "T", which hold pointers.
SIMPLE_DTYPE = re.compile(r"[<>|](?:[biufcSUV][0-9]+|[Mm]8(?:\[[0-9]*[A-Za-z]+\])?)")
_LONG_DOUBLE = re.compile(r"[<>][fc][0-9]+/[0-9]+")
_STRUCTURE_KEYS = {"names", "formats", "offsets", "titles", "itemsize", "aligned"}


def array(dtype: object, shape: object, data: object) -> "np.ndarray[Any, Any]":
    """Make a writable array from its items' bytes in C order."""
    import numpy as np

    item = _dtype(dtype)
    lengths = _shape(shape)
    if item.subdtype is not None:
        raise UnpicklingError("only a field's dtype can be a subarray")
    data = _data(data, math.prod(lengths) * item.itemsize)
    writable = data if isinstance(data, bytearray) else bytearray(data)
    # frombuffer holds on to the buffer, so the rest of the pickle cannot resize it.
    return np.ndarray(lengths, item, np.frombuffer(writable, np.uint8))


def scalar(dtype: object, data: object) -> object:
    """Make a numpy scalar from its bytes."""
    return array(dtype, (), data)[()]


def member(cls: object, name: str) -> enum.Enum:
    """Find a member of an enum."""
    if not isinstance(cls, enum.EnumType):
        raise UnpicklingError("the pickle asks for a member of something that is no enum")
    found: enum.Enum | None = cls.__members__.get(name)
    if found is None:
        raise UnpicklingError(f"the enum {cls.__qualname__} has no member {name!r:.200}")
    return found


def flags(cls: Any, names: list[str], unnamed_bits: int) -> enum.Flag:
    """Combine members of a flag, whose numbers may have changed since they were encoded."""
    if not (isinstance(cls, type) and issubclass(cls, enum.Flag)):
        raise UnpicklingError("the pickle asks for flags of a class that has none")
    for name in names:
        unnamed_bits |= member(cls, name).value
    return cls(unnamed_bits)


def set_fields(target: object, state: tuple[tuple[str, ...], dict[str, object]]) -> None:
    """Fill a dataclass or attrs instance, given the sender's field names and attributes."""
    fields.set_attributes(target, *state)


def named_tuple(cls: Any, names: tuple[str, ...], values: tuple[object, ...]) -> object:
    """Make a named tuple, given the sender's field names and their values."""
    if not (isinstance(cls, type) and hasattr(cls, "_field_defaults")):
        raise UnpicklingError("the pickle asks for a named tuple of a class that is none")
    make: Any = cls.__new__
    if names == getattr(cls, "_fields", None):
        return make(cls, *values)
    fields.new_fields(cls, names, cls._field_defaults)
    return make(cls, **dict(zip(names, values, strict=True)))


def exception(cls: object, args: tuple[object, ...], attributes: dict[str, object]) -> object:
    """Make an exception without its own `__init__`, whose parameters need not be its `args`."""
    if not (isinstance(cls, type) and issubclass(cls, BaseException)):
        raise UnpicklingError("the pickle asks for an exception of a class that is none")
    error = cls.__new__(cls, *args)
    initializers = (vars(base).get("__init__") for base in cls.__mro__)
    built_in = next(init for init in initializers if init and not isinstance(init, FunctionType))
    built_in(error, *args)
    for name, value in attributes.items():
        object.__setattr__(error, name, value)  # The class may be frozen.
    return error


def instance(cls: object, keywords: dict[str, object]) -> object:
    """Call a class with keyword arguments, for which pickle has no opcode."""
    if not isinstance(cls, type):
        raise UnpicklingError("the pickle asks for an instance of something that is no class")
    return cls(**keywords)


def tensor(dtype: Any, shape: object, data: object) -> object:
    """Make a CPU tensor from its items' bytes, little-endian and in C order."""
    import numpy as np
    import torch

    from .views import view_of

    if not isinstance(dtype, torch.dtype):
        raise UnpicklingError("the pickle asks for a tensor of something that is no dtype")
    data = _data(data, math.prod(_shape(shape)) * dtype.itemsize)
    view = view_of(torch.empty(shape, dtype=dtype, device="cpu"), "the pickle's tensor")
    view.write(0, np.frombuffer(data, view.element.dtype))
    return view.owner


def tensor_dtype(name: str) -> object:
    """Find one of torch's dtypes."""
    import torch

    found = vars(torch).get(name)
    if not isinstance(found, torch.dtype):
        raise UnpicklingError(f"torch has no dtype {name!r:.200}")
    return found


def counter(counts: dict[object, int]) -> collections.Counter[object]:
    return collections.Counter(counts)


def identifier(number: int, is_safe: int | None) -> uuid.UUID:
    return uuid.UUID(int=number, is_safe=uuid.SafeUUID(is_safe))


def typed_list(typecode: str, items: list[Any]) -> object:
    """Make an `array.array`, from numbers because its items' size differs between platforms."""
    return arrays.array(typecode, items)


def allowed_class(module: str, qualname: str) -> type:
    """Stands for a look-up in the receiver's allow list, which its unpickler puts in its place."""
    raise UnpicklingError(f"the class {qualname!r:.200} can be found only in an allow list")


BUILDERS = (
    array,
    scalar,
    member,
    exception,
    instance,
    tensor,
    tensor_dtype,
    counter,
    identifier,
    typed_list,
    allowed_class,
    flags,
    set_fields,
    named_tuple,
)


def describe_long_double(dtype: "np.dtype[Any]") -> str:
    """x86 and ARM both call their long double "<f16", but read its bits differently."""
    import numpy as np

    return f"{dtype.str}/{np.finfo(np.longdouble).nmant}"


def _data(data: object, needed: int) -> bytes | bytearray:
    if not isinstance(data, bytes | bytearray):
        raise UnpicklingError(f"an array's data must be bytes, not {type(data).__name__}")
    if len(data) != needed:
        raise UnpicklingError(f"an array needs {needed} bytes but has {len(data)}")
    return data


def _shape(shape: object) -> tuple[int, ...]:
    if type(shape) is not tuple or not all(type(n) is int and n >= 0 for n in shape):
        raise UnpicklingError("an array's shape must be a tuple of lengths")
    return shape


def _dtype(description: Any) -> "np.dtype[Any]":
    import numpy as np

    recipe: Any
    if type(description) is str and SIMPLE_DTYPE.fullmatch(description):
        recipe = description
    elif type(description) is str and _LONG_DOUBLE.fullmatch(description):
        recipe = np.dtype(description[0] + ("g" if description[1] == "f" else "G"))
        if (ours := describe_long_double(recipe)) != description:
            raise UnpicklingError(
                f"its long doubles are in another processor's format ({description:.50}, and here "
                f"{ours}); send them as float64"
            )
    elif type(description) is str and description.startswith("ml_dtypes."):
        recipe = vars(importlib.import_module("ml_dtypes")).get(description.partition(".")[2])
        if not (isinstance(recipe, type) and issubclass(recipe, np.generic)):
            raise UnpicklingError(f"{description!r:.200} describes no admitted dtype")
    elif type(description) is tuple and len(description) == 2:
        recipe = (_dtype(description[0]), _shape(description[1]))
    elif type(description) is dict and description.keys() == _STRUCTURE_KEYS:
        recipe = description | {"formats": [_dtype(field) for field in description["formats"]]}
    else:
        raise UnpicklingError(f"{description!r:.200} describes no admitted dtype")
    dtype: np.dtype[Any] = np.dtype(recipe)
    return dtype
