"""How objects become bytes: the `Codec` protocol, and `Pickle`, the default codec."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any, Protocol, final, runtime_checkable

import attrs

from . import decoding, encoding
from .allow_list import AllowList, full_name

__all__ = ["Codec", "Pickle", "encode_within"]


@runtime_checkable
class Codec(Protocol):
    """How the `_object` calls and mailboxes turn values into bytes, and back.

    This is a protocol: anything with `encode` and `decode` will do, such as the module
    `msgspec.msgpack`. Pass it as `Settings.codec`, or as the `codec` of one group or mailbox. Every
    member must use the same codec. Both methods run on the event loop, and cannot be cancelled.
    """

    def encode(self, value: Any, /) -> bytes:
        """Turn a value into bytes. What this raises reaches the caller, and nothing is sent."""

    def decode(self, data: bytes, /) -> Any:
        """Turn what `encode` returned, usually in another process, back into a value.

        If this raises, the mesh fails with a `DecodeError`.
        """


@final
@attrs.frozen(init=False, repr=False)
class Pickle:
    """The default codec, for plain data and for the classes that you list.

    Plain data is Python's built-in scalars and containers, the `datetime` types, `OrderedDict`,
    `Counter`, `deque`, `UUID`, `array.array`, numpy arrays and scalars that hold no objects, and
    torch's dtypes and dense CPU tensors. Anything else is refused at the sender, and again at
    the receiver. That is no defence against a hostile member, which can still crash the
    unpickler, or modify an allowed class. It is the mesh's secret that keeps strangers out.

    The fields of dataclasses, attrs classes, named tuples and msgspec structs go by name. A field
    that only the receiver's class has takes its default, and any other difference is refused.

    Bytes that one release has encoded can be decoded by every later release. A `Pickle` is
    immutable, and any number of threads may use it at once.

    Args:
        allow: Further classes to admit, without their subclasses. A module stands for the
            classes that it defines.
        trust: Admit whatever `pickle` does, so that any member can run code in this process.

    Raises:
        TypeError: `allow` holds something that is no class or module, or cannot be allowed.
        ValueError: It holds two classes of one name.
    """

    _allow_list: AllowList
    #: Whether this codec admits everything that `pickle` does.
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
                not end where its pickle does, or a class's fields do not fit those here.
        """
        return decoding.decode(data, None if self.trust else self._allow_list)


def encode_within(codec: Codec, value: object, limit: int) -> bytes:
    """`codec.encode(value)`, except that `Pickle` will not copy arrays of over `limit` bytes.

    It raises `ValueError` for those. The caller must still check the length of the result.
    """
    if type(codec) is Pickle:
        return encoding.encode(value, None if codec.trust else codec._allow_list, limit)
    return codec.encode(value)
