"""The sender's half of `Pickle`: refuse whatever the receiver would.

The pickler writes the built-in scalars and containers itself, and asks `reducer_override` about
everything else, including each class and function that a reduction names.
"""

import copyreg
import io
import pickle
from types import BuiltinFunctionType, CoroutineType, FunctionType, MethodType, ModuleType
from typing import Any

from . import v1
from .allow_list import EXTENSIONS, AllowList, extension_code_in, full_name, why_never_allowed
from .reductions import PROTOCOL, Reduction, UnsupportedDtype, reduce_instance, reduce_numpy

# Reductions name these, but the pickler writes an opcode in their place.
_OPCODE_FUNCTIONS = (vars(copyreg)["__newobj__"], vars(copyreg)["__newobj_ex__"])
_CODE_TYPES = (FunctionType, BuiltinFunctionType, MethodType, ModuleType)


def encode(value: object, allow_list: AllowList | None) -> bytes:
    """Pickle a value. With no allow list, anything goes."""
    file = io.BytesIO()
    pickler: pickle.Pickler
    if allow_list is None:
        pickler = _TrustingPickler(file, PROTOCOL)
    else:
        pickler = _ListedPickler(file, PROTOCOL)
        pickler.allow_list = allow_list
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError) as error:  # The second is for a local object.
        raise TypeError(f"cannot send this {full_name(type(value))}: {error}") from error
    data = file.getvalue()
    if EXTENSIONS and allow_list is not None and (code := extension_code_in(data)):
        name = ".".join(EXTENSIONS[code])
        raise TypeError(f"cannot send {name}: Pickle admits no copyreg extension codes")
    return data


class _TrustingPickler(pickle.Pickler):
    """Uses our reductions too, so that trusting changes nothing about what was admitted."""

    __slots__ = ()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            return NotImplemented
        try:
            return reduce_numpy(value) or reduce_instance(value)
        except UnsupportedDtype:
            return NotImplemented


class _ListedPickler(pickle.Pickler):
    __slots__ = ("allow_list",)
    allow_list: AllowList

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, type):
            if not self.allow_list.admits(value):
                raise _not_admitted(f"the class {full_name(value)}", value)
            return NotImplemented
        if value is Ellipsis or (cls is FunctionType and value in v1.BUILDERS):
            return NotImplemented
        try:
            if reduction := reduce_numpy(value):
                return reduction
        except UnsupportedDtype as error:
            raise TypeError(f"cannot send this {full_name(cls)}: {error}") from None
        if cls in _CODE_TYPES:
            raise TypeError(f"cannot send {value!r}: only Pickle(trust=True) admits code")
        if not self.allow_list.admits(cls):
            raise _not_admitted(f"an instance of {full_name(cls)}", cls)
        return _checked(cls, reduce_instance(value))


def _not_admitted(what: str, cls: type) -> TypeError:
    return TypeError(f"cannot send {what}: {why_never_allowed(cls) or _advice(cls)}")


def _advice(cls: type) -> str:
    if cls is CoroutineType:
        return "is an await missing?"
    if "torch.Tensor" in map(full_name, cls.__mro__):
        return "send tensor.numpy() instead"
    name = full_name(cls).removeprefix("__main__.")
    return f"the codec does not admit it; use Settings(codec=Pickle(allow=[{name}])) on every rank"


def _checked(cls: type, reduction: Reduction | str) -> Reduction:
    """Refuse a reduction that calls anything but a class, which is checked in its turn."""
    if isinstance(reduction, str):
        problem = f"as the global {reduction!r}"
    elif not isinstance(reduction, tuple) or len(reduction) < 2:
        return reduction  # The pickler says what is wrong with it.
    elif len(reduction) == 6 and reduction[5] is not None:
        problem = f"through {reduction[5]!r}"
    elif isinstance(reduction[0], type) or reduction[0] in _OPCODE_FUNCTIONS + v1.BUILDERS:
        return reduction
    else:
        problem = f"through {reduction[0]!r}"
    raise TypeError(
        f"cannot send an instance of {full_name(cls)}: it pickles itself {problem}, "
        "which only Pickle(trust=True) admits"
    )
