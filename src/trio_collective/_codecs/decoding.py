"""The receiver's half of `Pickle`: find only admitted names.

`find_class` decides what a pickle can reach, but not what the pickle does with it: the opcode
BUILD sets attributes on anything. So what `Pickle()` itself admits is immutable, or sealed.
"""

import copyreg
import functools
import io
import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from .._text import printable
from . import v1
from .allow_list import AllowList, portable


def decode(data: bytes, allow_list: AllowList | None) -> Any:
    """Unpickle a value. With no allow list, anything goes."""
    file = io.BytesIO(data)
    unpickler: pickle.Unpickler
    if allow_list is None:
        unpickler = _TrustingUnpickler(file)
    else:
        unpickler = _ListedUnpickler(file)
        unpickler.allow_list = allow_list
        # An extension code that is in this cache would be served without asking `find_class`.
        copyreg.clear_extension_cache()
    value = unpickler.load()
    if file.read(1):
        raise pickle.UnpicklingError(f"trailing bytes at offset {file.tell() - 1}")
    return value


class _Sealed:
    """A function whose attributes a pickle cannot set, by BUILD or through `v1.set_fields`."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def __call__(self, *args: object) -> object:
        return self._function(*args)

    def __setstate__(self, _: object) -> NoReturn:
        raise pickle.UnpicklingError("the pickle tries to modify a function")


_OTHER_GLOBALS: dict[tuple[str, str], object] = {
    ("builtins", "Ellipsis"): Ellipsis,
    **{(v1.__name__, builder.__name__): _Sealed(builder) for builder in v1.BUILDERS},
}


def _admitted_class(allow_list: AllowList, module: str, qualname: str) -> type:
    found = allow_list.find(module, qualname)
    if found is None:
        name = printable(f"{module:.200}.{qualname:.200}")
        raise pickle.UnpicklingError(
            f"{name} is not admitted; every rank's Pickle must allow the same classes"
        )
    return found


class _TrustingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, qualname: str, /) -> object:
        return super().find_class(portable(module), qualname)


class _ListedUnpickler(pickle.Unpickler):
    allow_list: AllowList

    def find_class(self, module: str, qualname: str, /) -> object:
        if (module, qualname) == (v1.__name__, v1.allowed_class.__name__):
            return _Sealed(functools.partial(_admitted_class, self.allow_list))
        found = _OTHER_GLOBALS.get((module, qualname))
        return _admitted_class(self.allow_list, module, qualname) if found is None else found

    def persistent_load(self, _: object, /) -> NoReturn:
        raise pickle.UnpicklingError("persistent ids are not admitted")
