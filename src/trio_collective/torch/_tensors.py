"""Tensors as flat arrays. torch asks members to agree on type and count, but not on shape.

A tensor is checked and viewed on the caller's thread. The trio thread then works on memory alone,
where neither autograd nor the caller's thread-local modes have a say. This also keeps torch's
operators out of a call, each of which would give up the GIL.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from .._codecs.views import Array, view_of
from .._core import Group

Tensors = Sequence[Any]
#: The part of a call that the trio thread awaits when the call's turn has come.
Step = Callable[[Group], Awaitable[None]]


class Flat:
    """The memory of a contiguous CPU tensor. A tensor that has none is a `TypeError`."""

    __slots__ = ("_view", "array", "count", "dtype", "element")

    def __init__(self, tensor: Any) -> None:
        self._view = view = view_of(tensor, "the tensor")
        self.array: Array = view.memory.reshape(-1)
        self.dtype, self.element, self.count = tensor.dtype, view.element, len(self.array)

    def __str__(self) -> str:
        return str(self._view)

    def write(self, data: bytes | memoryview, start: int = 0) -> int:
        """Put the elements in `data` at `start`, and return how many they were."""
        elements = np.frombuffer(data, self.array.dtype)
        self.array[start : start + len(elements)] = elements
        return len(elements)

    def typed(self, array: Array) -> Any:
        """`array` in a form that tells the mesh our type, as numpy has no bfloat16 or float8."""
        if array.dtype.kind != "u" or self.element.kind == "u":
            return array
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(self.dtype)


def check_type(flats: Iterable[Flat], like: Flat) -> None:
    for flat in flats:
        if flat.dtype != like.dtype:
            raise TypeError(f"this call's tensors must have one dtype, but got {flat} and {like}")


def check_fit(flats: Sequence[Flat], part: Flat, times: int = 1) -> None:
    """Each of `flats` must hold exactly `times` of `part`."""
    check_type(flats, part)
    for flat in flats:
        if flat.count != (needed := part.count * times):
            raise ValueError(
                f"{flat} has {flat.count} elements, but {times} times {part} has {needed}"
                if times > 1
                else f"{flat} and {part} must have the same number of elements"
            )
