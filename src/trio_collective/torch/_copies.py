"""Copies in host memory, for the tensors that a step cannot work on where they are.

Steps know only contiguous CPU tensors. Any other tensor, whether it is on a GPU, strided or a lazy
conjugate, is copied into one when the call's turn comes, and an output is copied back before the
call completes. A worker thread makes the copies, so the mesh's thread never waits for a GPU.

A GPU runs behind its caller, which is why the order needs care. When the call is made, an event is
recorded on the caller's stream. The worker waits for this event and then copies on a stream of its
own, so it sees all that the caller had queued before the call, and waits for nothing queued after
it. It blocks until a copy is done, so once the call has completed, every stream sees its result.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import trio
from trio.to_thread import run_sync

from .._codecs.views import view_of
from .._core import Group
from ._tensors import Step, Tensors


def is_usable_in_place(tensor: Any) -> bool:
    """Also true of CPU tensors that no copy would mend, which a step refuses with its reason."""
    if not tensor.is_cpu or hasattr(tensor, "trigger_wait"):
        return False
    if tensor.layout is not torch.strided:
        return True
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


class Copies:
    """Has `outputs` and `inputs` for a step to use in place of the ones given."""

    def __init__(self, outputs: Tensors, inputs: Tensors) -> None:
        self._events: dict[Any, Any] = {}
        # By identity, so that a tensor which is both output and input has one copy.
        tensors = {id(tensor): _arrived(tensor) for tensor in (*outputs, *inputs)}
        pairs = {key: (tensor, self._on_host(tensor)) for key, tensor in tensors.items()}
        self._written = [pairs[id(tensor)] for tensor in outputs]
        self._read = [pairs[id(tensor)] for tensor in inputs]
        self.outputs = [copy for _, copy in self._written]
        self.inputs = [copy for _, copy in self._read]

    def _on_host(self, tensor: Any) -> Any:
        if is_usable_in_place(tensor):
            return tensor
        if tensor.is_cpu:
            view_of(tensor, "the tensor")  # Refuses one without memory, which copying would crash.
        elif not tensor.is_cuda:
            raise TypeError(f"only CPU and CUDA tensors can be sent, not one on {tensor.device}")
        elif tensor.device not in self._events:
            self._events[tensor.device] = torch.cuda.current_stream(tensor.device).record_event()
        if tensor.layout is not torch.strided:
            # Its entries are needed at once, to check the call.
            return tensor.detach().cpu()
        pinned = tensor.is_cuda and torch.cuda.is_available()
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)

    def around(self, step: Step) -> Step:
        async def step_with_copies(group: Group) -> None:
            # With trio's shared limiter, calls that wait for a GPU could hold up all the others.
            limiter = trio.CapacityLimiter(1)
            # A GPU may never reach its event, and this copy touches only memory of our own.
            await run_sync(self._copy, _fetch, self._read, limiter=limiter, abandon_on_cancel=True)
            await step(group)
            await run_sync(self._copy, _store, self._written, limiter=limiter)

        return step_with_copies

    def _copy(self, move: Callable[[Any, Any], None], pairs: list[tuple[Any, Any]]) -> None:
        with contextlib.ExitStack() as stack:
            for device, event in self._events.items():
                # A new thread starts out on the first GPU, where it must not make a context.
                stack.enter_context(torch.cuda.device(device))
                event.synchronize()
                stream = torch.cuda.Stream(device, priority=-1)
                stack.enter_context(torch.cuda.stream(stream))
                stack.callback(stream.synchronize)
            for tensor, copy in pairs:
                if copy is not tensor:
                    with torch.inference_mode(tensor.is_inference() or copy.is_inference()):
                        move(tensor, copy)


def _arrived(tensor: Any) -> Any:
    """Wait for the result of a functional collective, whose class is too slow to import."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def _fetch(tensor: Any, copy: Any) -> None:
    if tensor.layout is torch.strided:
        copy.copy_(tensor.data)


def _store(tensor: Any, copy: Any) -> None:
    if tensor.layout is not torch.strided:
        with torch.no_grad():
            tensor.copy_(copy)
        return
    # Through `data`, autograd does not see the change, as with gloo's all_reduce.
    target, source = tensor.data, copy
    # An expanded tensor, such as the gradient of `sum()`, has one element for a whole dimension.
    for dimension, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dimension] > 1:
            target, source = target.narrow(dimension, 0, 1), source.narrow(dimension, 0, 1)
    if source is not copy:
        kept = source.expand_as(copy).contiguous()
        if not torch.equal(kept.view(torch.uint8), copy.view(torch.uint8)):
            raise ValueError(
                "the result differs among elements that share memory in the expanded tensor that "
                "should take it; pass tensor.contiguous() instead"
            )
    target.copy_(source)
