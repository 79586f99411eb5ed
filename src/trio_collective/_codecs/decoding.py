"""The receiver's half of `Pickle`: find only admitted names, and let none be modified.

`find_class` decides what a pickle can reach, but not what the pickle does with it: the opcode
BUILD sets attributes on anything, a class included, and the C unpickler has no hook for it.
The plain classes are immutable and our functions are sealed, but allowed classes are neither.
So with an allow list, a pickle is first rehearsed with a stand-in for every name. If it names
nothing, the rehearsal's result is the real one, and plain data is read only once.
"""

import enum
import io
import pickle
from collections.abc import Callable
from typing import Any, NoReturn

import attrs

from .._text import printable
from . import v1
from .allow_list import EXTENSIONS, AllowList, extension_code_in


def decode(data: bytes, allow_list: AllowList | None) -> Any:
    """Unpickle a value. With no allow list, anything goes."""
    if allow_list is None:
        file = io.BytesIO(data)
        return _load_all(pickle.Unpickler(file), file)
    if EXTENSIONS and (code := extension_code_in(data)):
        raise pickle.UnpicklingError(f"the extension code {code} is not admitted")
    if allow_list.entries:
        file = io.BytesIO(data)
        rehearsal = _Rehearsal(file)
        rehearsal.allow_list = allow_list
        value = _load_all(rehearsal, file)
        if not rehearsal.used_stand_ins:
            return value
        del rehearsal, value  # They may hold copies of large arrays.
    file = io.BytesIO(data)
    unpickler = _ListedUnpickler(file)
    unpickler.allow_list = allow_list
    return _load_all(unpickler, file)


def _load_all(unpickler: pickle.Unpickler, file: io.BytesIO) -> Any:
    value = unpickler.load()
    if file.read(1):
        raise pickle.UnpicklingError(f"trailing bytes at offset {file.tell() - 1}")
    return value


def _refuse_state(*_: object) -> NoReturn:
    raise pickle.UnpicklingError("the pickle tries to modify a class, a function or a constant")


@attrs.frozen(getstate_setstate=False)
class _Sealed:
    """A function whose attributes are out of BUILD's reach."""

    _function: Callable[..., object]

    def __call__(self, *args: object) -> object:
        return self._function(*args)

    __setstate__ = _refuse_state


_OTHER_GLOBALS: dict[tuple[str, str], object] = {
    ("builtins", "Ellipsis"): Ellipsis,
    **{(v1.__name__, builder.__name__): _Sealed(builder) for builder in v1.BUILDERS},
}


class _ListedUnpickler(pickle.Unpickler):
    allow_list: AllowList

    def find_class(self, module: str, qualname: str, /) -> object:
        found = _OTHER_GLOBALS.get((module, qualname))
        if found is None:
            found = self.allow_list.find(module, qualname)
        if found is None:
            name = printable(f"{module:.200}.{qualname:.200}")
            raise pickle.UnpicklingError(
                f"{name} is not admitted; every rank's Pickle must allow the same classes"
            )
        return found

    def persistent_load(self, _: object, /) -> NoReturn:
        raise pickle.UnpicklingError("persistent ids are not admitted")


class _StandInClass(type):
    # Opcodes look these up on their target, and a metaclass's property outranks a method.
    __setstate__ = append = extend = add = property(_refuse_state)


class _StandIn(metaclass=_StandInClass):
    """Takes any arguments, state and items. Unlike its class, an instance cannot be called."""

    __slots__ = ()

    def _ignore(self, /, *args: object, **kwargs: object) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _ConstantStandIn(_StandIn):
    """For what is complete once made, and may be shared, as an enum's members are."""

    __slots__ = ()

    def __setstate__(self, /, *args: object, **kwargs: object) -> None:
        _refuse_state()


class _Rehearsal(_ListedUnpickler):
    used_stand_ins = False

    def find_class(self, module: str, qualname: str, /) -> object:
        found = super().find_class(module, qualname)
        self.used_stand_ins = True
        return _ConstantStandIn if isinstance(found, _Sealed | enum.EnumType) else _StandIn
