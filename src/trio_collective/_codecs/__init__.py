"""How objects become bytes: the `Codec` protocol, and `Pickle`, the default codec."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any, Protocol, final, runtime_checkable

import attrs

from . import decoding, encoding
from .allow_list import AllowList, full_name

__all__ = ["Codec", "Pickle"]


@runtime_checkable
class Codec(Protocol):
    """Anything with `encode` and `decode`, such as the module `msgspec.msgpack`."""

    def encode(self, value: Any, /) -> bytes:
        """Turn a value into bytes."""

    def decode(self, data: bytes, /) -> Any:
        """Turn what `encode` returned, usually in another process, back into a value."""


@final
@attrs.frozen(init=False, repr=False)
class Pickle:
    """A codec for plain data and for the classes that you list.

    Plain data is Python's built-in scalars and containers, the `datetime` types, `OrderedDict`,
    `Counter`, `deque`, `UUID`, `array.array`, numpy arrays and scalars that hold no objects, and
    torch's dtypes and dense CPU tensors. Anything else is refused at the sender, and again at
    the receiver. That is no defence against a hostile member, which can still crash the
    unpickler, or modify an allowed class: `Settings.secret` keeps those out.

    Args:
        allow: Further classes to admit, without their subclasses. A module stands for the
            classes that it defines.
        trust: Admit whatever `pickle` does, so that any member can run code in this process.

    Raises:
        TypeError: `allow` holds something that is no class or module, or cannot be allowed.
        ValueError: It holds two classes of one name.
    """

    _allow_list: AllowList
    trust: bool

    def __init__(self, *, allow: Iterable[type | ModuleType] = (), trust: bool = False) -> None:
        if not isinstance(trust, bool):
            raise TypeError(f"trust must be True or False, not {trust!r}")
        self.__attrs_init__(AllowList.of(allow), trust)

    def __repr__(self) -> str:
        names = sorted(full_name(entry) for entry in self._allow_list.entries)
        arguments = [f"allow=[{', '.join(names)}]"] if names else []
        if self.trust:
            arguments.append("trust=True")
        return f"Pickle({', '.join(arguments)})"

    def encode(self, value: object, /) -> bytes:
        """Pickle a value.

        Raises:
            TypeError: The value is, or holds, something that is not admitted.
        """
        return encoding.encode(value, None if self.trust else self._allow_list)

    def decode(self, data: bytes, /) -> Any:
        """Unpickle a value. Malformed data can raise any `Exception`.

        Raises:
            pickle.UnpicklingError: The data asks for something that is not admitted, or does
                not end where its pickle does.
        """
        return decoding.decode(data, None if self.trust else self._allow_list)
