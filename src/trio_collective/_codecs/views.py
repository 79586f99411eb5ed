"""Any array as an element type, a shape and memory, and back.

So the calls know nothing of torch. This is imported only when an array turns up, and it imports
no torch: whoever made a tensor has done that.
"""

import functools
import hashlib
import math
import sys
from collections.abc import Iterator
from typing import Any, Final

import attrs
import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
Shape = tuple[int, ...]

_LONGEST_NAME: Final = 100
_DLPACK_CPU: Final = 1


@attrs.frozen(cache_hash=True)
class Element:
    """An element type, the same for a tensor and for a numpy array of either byte order."""

    name: str
    #: How it is sent: little-endian, and as unsigned ints where numpy has no such type.
    dtype: np.dtype[Any]
    #: numpy's letter for its arithmetic, or "" if it has none.
    kind: str


class View:
    """An array's elements, numbered in C order, whatever its strides and byte order."""

    __slots__ = ("element", "flat", "memory", "owner", "shape")

    def __init__(self, owner: Any, element: Element, memory: Array) -> None:
        #: What the caller passed, or will get.
        self.owner = owner
        self.element, self.memory = element, memory
        self.shape: Shape = memory.shape
        #: The elements' own memory in one dimension, if it lies just as they are sent.
        self.flat: Array | None = None
        if memory.flags.c_contiguous and memory.dtype == element.dtype:
            self.flat = memory if len(self.shape) == 1 else memory.reshape(-1)

    def __str__(self) -> str:
        return f"{self.element.name}{list(self.shape)}"

    def window(self, start: int, stop: int) -> Array | None:
        """These elements' own memory, if it lies just as they are sent."""
        return None if self.flat is None else self.flat[start:stop]

    def tobytes(self) -> bytes:
        """All the elements as they are sent."""
        return (self.read(0, self.memory.size) if self.flat is None else self.flat).tobytes()

    def read(self, start: int, stop: int) -> Array:
        """These elements as they are sent, copied only if they must be."""
        if self.flat is not None:
            return self.flat[start:stop]
        block = np.zeros(stop - start, self.element.dtype)  # A structure's padding is sent too.
        for piece, part in _pieces(self.memory, start, block):
            part[...] = piece
        return block

    def write(self, start: int, block: Array) -> None:
        if self.flat is not None:
            self.flat[start : start + len(block)] = block
            return
        for piece, part in _pieces(self.memory, start, block):
            piece[...] = part

    def safe_from(self, result: "View", row: int) -> "View":
        """These values, copied if filling `result` block by block could spoil an unread one.

        It cannot if one of the two is exactly the other, or is the other's row `row` alone.
        """
        ours, theirs = self.memory, result.memory
        if self.owner is result.owner or not np.may_share_memory(ours, theirs):
            return self
        other_rows: tuple[Array, ...] = ()
        if ours.ndim > theirs.ndim:
            # They can overlap this one, as a sliding window's do.
            ours, other_rows = ours[row, ...], (ours[:row], ours[row + 1 :])
        elif ours.ndim < theirs.ndim:
            theirs = theirs[row, ...]
        same = (ours.ctypes.data, ours.strides) == (theirs.ctypes.data, theirs.strides)
        if same and not any(np.may_share_memory(rows, theirs) for rows in other_rows):
            return self
        return View(self.owner, self.element, self.memory.copy())


def _pieces(memory: Array, start: int, block: Array) -> Iterator[tuple[Array, Array]]:
    """Cut `block` into parts, each paired with the piece of `memory` that it stands for."""
    if memory.ndim <= 1 or not len(block):
        yield np.atleast_1d(memory).reshape(-1)[start : start + len(block)], block
        return
    width = math.prod(memory.shape[1:])
    while len(block):
        row, column = divmod(start, width)
        if column or len(block) < width:
            taken = min(width - column, len(block))
            yield from _pieces(memory[row], column, block[:taken])
        else:
            rows = memory[row : row + len(block) // width]
            taken = rows.size
            yield rows, block[:taken].reshape(rows.shape)
        start, block = start + taken, block[taken:]


def view_of(value: Any, what: str) -> View:
    """Raises `TypeError` for what is no array of plain elements in this host's memory."""
    if type(value) is np.ndarray:
        memory = value
    elif (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor):
        return _view_of_tensor(torch, value, what)
    else:
        memory = _as_numpy(value, what)
    element = _numpy_element(memory.dtype)
    if memory.dtype.isbuiltin == 2:
        memory = memory.view(element.dtype.newbyteorder("="))
    return View(value, element, memory)


def result_for(values: View, shape: Shape, out: Any) -> View:
    """Where a result of this shape goes: `out`, or else a new array of the kind of `values`.

    Raises `TypeError` as `view_of` does, and `ValueError` for an array that cannot take it.
    """
    if out is None:
        return view_of(_empty_like(values, shape), "out")
    result = values if out is values.owner else view_of(out, "out")
    _check_writable(result)
    if result.shape != shape or result.element.name != values.element.name:
        raise ValueError(f"out is {result}, but the result is {values.element.name}{list(shape)}")
    return result


def _check_writable(view: View) -> None:
    out, memory = view.owner, view.memory
    if getattr(out, "requires_grad", False):
        raise ValueError("out requires a gradient; to overwrite it, pass its .detach()")
    if not memory.flags.writeable or isinstance(out, np.generic):
        if _is_tensor(out):
            raise ValueError("out is a conjugated or negated view, which cannot be written")
        raise ValueError("out is read-only")
    if view.flat is None:
        steps = zip(memory.strides, memory.shape, strict=True)
        if any(not step and length > 1 for step, length in steps):
            raise ValueError("out is expanded or broadcast, so its elements share memory")


def _empty_like(values: View, shape: Shape) -> Any:
    owner = values.owner
    if _is_tensor(owner):
        return sys.modules["torch"].empty(shape, dtype=owner.dtype, device="cpu")
    is_numpy = isinstance(owner, np.ndarray | np.generic)
    return np.empty(shape, owner.dtype if is_numpy else values.memory.dtype)


def _as_numpy(value: Any, what: str) -> Array:
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray):
        raise TypeError(f"{what} is a MaskedArray, whose mask would be lost; use .filled()")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    name = type(value).__name__
    if not hasattr(value, "__dlpack_device__") or isinstance(value, type):
        raise TypeError(f"{what} must be a numpy array, a tensor or a DLPack value, not {name}")
    if (device := value.__dlpack_device__()[0]) != _DLPACK_CPU:
        raise TypeError(f"{what} is a {name} on DLPack device {device!r}; copy it to the CPU")
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{what} is a {name} that numpy cannot read: {error}") from error


@functools.lru_cache(maxsize=256)
def _numpy_element(dtype: np.dtype[Any]) -> Element:
    if dtype.hasobject:
        raise TypeError(f"an array of {dtype} holds Python objects, which are more than bytes")
    if not dtype.itemsize:
        raise TypeError(f"the elements of an array of {dtype} have no bytes")
    if dtype.isbuiltin == 2:  # Another package's, such as ml_dtypes.
        return _foreign_element(dtype.name, dtype.itemsize)
    dtype = dtype.newbyteorder("<")
    name = dtype.name
    if dtype.char in "gG":
        # x86 and Arm give this one name to different formats.
        name += f"/{np.finfo(dtype).nmant}"
    elif dtype.names is not None:
        name = _layout(dtype)
        if len(name.encode()) > _LONGEST_NAME:
            name = f"{dtype.name}/{hashlib.sha256(name.encode()).hexdigest()[:32]}"
    if dtype.kind not in "biufc":
        return Element(name, dtype, "")
    # numpy's own object for the type, which it recognises without comparing.
    return Element(name, np.dtype(dtype.str), dtype.kind)


def _layout(dtype: np.dtype[Any]) -> str:
    """A structure's fields, spelled alike by every release of numpy."""
    if dtype.subdtype is not None:
        return f"{_layout(dtype.base)}{list(dtype.shape)}"
    if dtype.names is None or dtype.fields is None:
        return _numpy_element(dtype).name
    fields = [(name, *dtype.fields[name][:2]) for name in dtype.names]
    spelled = ",".join(f"{name}:{_layout(field)}@{offset}" for name, field, offset in fields)
    return f"{dtype.name}({spelled})"


def _foreign_element(name: str, itemsize: int) -> Element:
    code = "u" if itemsize in (1, 2, 4, 8) else "V"
    return Element(name, np.dtype(f"<{code}{itemsize}"), "f" if name == "bfloat16" else "")


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _view_of_tensor(torch: Any, tensor: Any, what: str) -> View:
    if not tensor.is_cpu:
        raise TypeError(f"{what} is a tensor on {tensor.device}; only CPU tensors can be sent")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{what} is a sparse, nested or quantized tensor, and must be a dense one")
    cls = type(tensor)
    if cls is not torch.Tensor and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{what} is a {cls.__name__} with no memory of its own")
    plain, (element, typestr, size) = tensor, _tensor_element(tensor.dtype)
    # Only complex elements can be conjugated, and complex32 has no kind.
    if tensor.is_neg() or (element.kind in ("c", "") and tensor.is_conj()):
        plain = tensor.detach().resolve_conj().resolve_neg()
    # numpy is shown the memory by its address, because `Tensor.numpy` would forbid the storage
    # ever to be resized again.
    storage, start = plain.untyped_storage(), plain.storage_offset() * size
    address, strides, extent = storage.data_ptr(), None, plain.nbytes
    if not plain.is_contiguous():
        strides, extent = _strides_and_extent(plain, size)
    # Storage can be freed under its tensors, as FSDP does, and reading one would then crash.
    if extent and not (address and start + extent <= storage.nbytes()):
        raise TypeError(f"{what} is a tensor with no memory: its storage has been freed")
    # A resolved copy is marked read-only, since writing to it would not change the tensor.
    memory = _TensorMemory()
    memory.storage = storage
    memory.__array_interface__ = {
        "version": 3,
        "typestr": typestr,
        "shape": plain.shape,
        "strides": strides,
        "data": (address + start, plain is not tensor) if extent else bytearray(),
    }
    return View(tensor, element, np.asarray(memory))


def _strides_and_extent(tensor: Any, size: int) -> tuple[tuple[int, ...], int]:
    """In bytes: a tensor's strides, and the distance from its first element to its last's end."""
    strides = tuple(step * size for step in tensor.stride())
    spans = ((length - 1) * step for length, step in zip(tensor.shape, strides, strict=True))
    return strides, size + sum(spans)


class _TensorMemory:
    """Describes a tensor's memory to numpy, and keeps it alive for as long as numpy uses it."""

    __slots__ = ("__array_interface__", "storage")
    __array_interface__: dict[str, Any]
    storage: Any


@functools.cache
def _tensor_element(dtype: Any) -> tuple[Element, str, int]:
    """The element type, the type string by which numpy sees a tensor's memory, and its size."""
    try:
        empty = sys.modules["torch"].empty(0, dtype=dtype, device="cpu")
        element = _numpy_element(empty.numpy().dtype)
    except TypeError:
        element = _foreign_element(str(dtype).removeprefix("torch."), dtype.itemsize)
    return element, element.dtype.newbyteorder("=").str, element.dtype.itemsize
