"""Which names a pickle may hold. Sender and receiver both ask `AllowList.find`, so they agree."""

import collections
import datetime
import pathlib
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Self

import attrs

# The plain types that have no opcode, and so are pickled by name. None can be modified.
PLAIN_CLASSES: dict[tuple[str, str], type] = {
    (cls.__module__, cls.__qualname__): cls
    for cls in (
        complex,
        range,
        slice,
        collections.OrderedDict,
        collections.deque,
        datetime.date,
        datetime.time,
        datetime.datetime,
        datetime.timedelta,
        datetime.timezone,
    )
}

# No object's class is Path or PurePath: calling them gives one of these.
_PATHS = (pathlib.Path, pathlib.PosixPath, pathlib.WindowsPath)
_PURE_PATHS = (pathlib.PurePath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_STANDS_FOR: dict[object, tuple[type, ...]] = {
    pathlib.Path: _PATHS,
    pathlib.PurePath: _PURE_PATHS,
}


@attrs.frozen
class AllowList:
    """The classes and modules that a `Pickle` was given."""

    entries: frozenset[type | ModuleType]
    _classes: dict[tuple[str, str], type] = attrs.field(eq=False)
    _modules: dict[str, ModuleType] = attrs.field(eq=False)

    @classmethod
    def of(cls, allow: Iterable[type | ModuleType]) -> Self:
        """Check and index a caller's `allow` argument."""
        # A string and an enum class are iterable, but are not what was meant.
        if isinstance(allow, str | type) or not isinstance(allow, Iterable):
            raise TypeError(f"allow must be a list of classes and modules, not {allow!r}")
        entries = list(allow)
        classes = dict(PLAIN_CLASSES)
        modules = {}
        for entry in entries:
            if isinstance(entry, ModuleType):
                modules[portable(entry.__name__)] = entry
            elif not isinstance(entry, type):
                raise TypeError(f"allow takes classes and modules, not {entry!r}")
            elif reason := why_never_allowed(entry):
                raise TypeError(f"{full_name(entry)} cannot be allowed: {reason}")
            elif classes.setdefault(_key(entry), entry) is not entry:
                raise ValueError(f"allow has two different classes named {full_name(entry)}")
            classes.update({_key(implied): implied for implied in _STANDS_FOR.get(entry, ())})
        return cls(frozenset(entries), classes, modules)

    def find(self, module: str, qualname: str) -> type | None:
        """Return the admitted class of that name, importing nothing."""
        module = portable(module)
        found = self._classes.get((module, qualname))
        if found is None and module in self._modules:
            # Looked up late, because a module may allow itself above its class statements.
            return defined_in(self._modules[module], qualname)
        return found

    def admits(self, cls: type) -> bool:
        return self.find(cls.__module__, cls.__qualname__) is cls


def full_name(entry: type | ModuleType) -> str:
    if isinstance(entry, ModuleType):
        return entry.__name__
    return ".".join(_key(entry)).removeprefix("builtins.")


def why_never_allowed(cls: type) -> str | None:
    """Say why no allow list can admit a class, if that is so."""
    if "<locals>" in cls.__qualname__:
        return "it is defined inside a function; move it to the top level of a module"
    if issubclass(cls, type):
        return "a metaclass would let a pickle make classes of its own"
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    if ndarray is not None and issubclass(cls, ndarray):
        return "numpy's array classes are unsafe to unpickle; plain arrays are admitted as they are"
    return None


def portable(module: str) -> str:
    """A module's name as every process knows it."""
    if module.startswith("pathlib."):  # Python 3.13 alone has its classes in a submodule.
        return "pathlib"
    # multiprocessing gives the main module another name in the processes that it spawns.
    return "__main__" if module == "__mp_main__" else module


def _key(cls: type) -> tuple[str, str]:
    return portable(cls.__module__), cls.__qualname__


def defined_in(module: ModuleType, qualname: str) -> type | None:
    found: object = module
    for part in qualname.split("."):
        # Not getattr, which runs descriptors and a module's lazy imports.
        found = vars(found).get(part)
        if not issubclass(type(found), type):
            return None
    assert isinstance(found, type)
    if _key(found) != (portable(module.__name__), qualname) or why_never_allowed(found):
        return None
    return found
