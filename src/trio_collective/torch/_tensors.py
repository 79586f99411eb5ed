"""Tensors as runs of elements. torch asks members to agree on type and count, not on shape.

A tensor is checked and viewed on the caller's thread. The trio thread then works on memory alone,
where neither autograd nor the caller's thread-local modes have a say.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from .._codecs.views import Array, result_for, view_of


class Run:
    """One dense CPU tensor's elements, in C order. Any other tensor is a `TypeError`."""

    __slots__ = ("_view", "count", "dtype", "element")

    def __init__(self, tensor: Any, *, to_write: bool = False) -> None:
        if not tensor.is_cpu:
            raise TypeError(
                f"the trio backend takes only CPU tensors, and this one is on {tensor.device}; "
                'keep a group of its own for that device, and use new_group(backend="trio") '
                "for the CPU"
            )
        # The result of a functional collective. Its class is slow to import.
        if hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()
        if tensor.requires_grad:
            tensor = tensor.detach()
        view = view_of(tensor, "the tensor")
        self._view = result_for(view, view.shape, tensor) if to_write else view
        self.dtype, self.element = tensor.dtype, self._view.element
        self.count: int = self._view.memory.size

    def __str__(self) -> str:
        return str(self._view)

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        """These elements: the tensor's own memory if it is contiguous, or else a copy."""
        return self._view.read(start, self.count if stop is None else stop)

    def write(self, block: Array, start: int = 0) -> None:
        self._view.write(start, block)

    def write_bytes(self, data: bytes | memoryview, start: int = 0) -> None:
        self._view.write(start, np.frombuffer(data, self.element.dtype))

    def write_back(self, block: Array) -> None:
        """Keep the changes made to what `read()` returned."""
        if self._view.window(0, 0) is None:
            self._view.write(0, block)

    def typed(self, block: Array) -> Any:
        """`block`, as an array that tells the mesh this type: numpy has no bfloat16 or float8."""
        if block.dtype.kind != "u" or self.element.kind == "u":
            return block
        return torch.from_numpy(block.view(f"i{block.itemsize}")).view(self.dtype)


def as_list(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def only(tensors: Any) -> Any:
    """torch wraps most tensors in a list of one, which once had an entry for each GPU."""
    tensors = as_list(tensors)
    if len(tensors) != 1:
        raise ValueError(f"this call takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]


def for_each_member(tensors: Sequence[Any], size: int, what: str) -> list[Any]:
    """A list of one tensor for each member, which torch may have wrapped in another."""
    if len(tensors) == 1 and not isinstance(tensors[0], torch.Tensor):
        tensors = tensors[0]
    if len(tensors) != size:
        raise ValueError(f"{what} must have a tensor for each of {size} ranks, not {len(tensors)}")
    return list(tensors)


def check_type(runs: Iterable[Run], like: Run) -> None:
    for run in runs:
        if run.dtype != like.dtype:
            raise TypeError(f"this call's tensors must have one dtype, but got {run} and {like}")


def check_fit(runs: Sequence[Run], part: Run, times: int = 1) -> None:
    """Each of `runs` must hold exactly `times` of `part`."""
    check_type(runs, part)
    for run in runs:
        if run.count != part.count * times:
            raise ValueError(
                f"{run} has {run.count} elements, but {times} times {part} has {part.count * times}"
                if times > 1
                else f"{run} and {part} must have the same number of elements"
            )
