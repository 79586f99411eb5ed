"""The handle that each of torch's calls returns."""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
import trio

from .._threads import Future, ends_within
from . import _internals as internals
from ._mesh import GroupMesh
from ._tensors import Tensors
from ._transfers import Transfer


@internals.with_private_names
class Work(dist.Work):  # type: ignore[misc]
    """A call in progress or, unless it is started, one that has completed."""

    #: Once `get_future` has been called: torch's future, and how far its callbacks have got.
    _torch_future: Any = None
    _callbacks_ran: threading.Event | None = None
    _callback_thread: threading.Thread | None = None

    def __init__(self, mesh: GroupMesh, outputs: Tensors, transfer: Transfer | None = None) -> None:
        super().__init__()
        self._mesh, self._outputs, self._transfer = mesh, outputs, transfer
        self._future: Future | None = None

    def start(self, post: Callable[..., Future], *args: object) -> Self:
        try:
            self._future = post(*args)
        except BaseException as interrupt:
            # The call may have its place in the order, and nobody could wait for it.
            self._mesh.close(interrupt)
            raise
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raises `DistBackendError`. After this `timeout`, unlike the group's, the call goes on."""
        if self._future is None:
            return True
        try:
            wait_for = self._mesh.profiled(self._wait_for, "wait")
            ended = self._future.done() or wait_for(self._future, timeout)
            ended = ended and self._wait_for_callbacks(timeout.total_seconds() if timeout else None)
        except trio.ClosedResourceError:
            raise self._mesh.error() from None
        except BaseException as interrupt:
            # If it stayed queued, a `recv` would take the tensor that is meant for a later one.
            self._mesh.close(interrupt)
            raise
        if timeout and not ended:
            raise dist.DistBackendError(
                f"wait timed out after {timeout.total_seconds():g} s; the call goes on"
            )
        if error := self.exception():
            raise error
        return True

    def _wait_for(self, future: Future, timeout: timedelta | None) -> bool:
        if timeout:
            return ends_within(future, timeout.total_seconds())
        # As on gloo, a transfer's time counts from here: it may be posted long before it is needed.
        if self._transfer is not None and not ends_within(future, self._mesh.seconds(None)):
            self._mesh.time_out_transfer(self._transfer)
        return ends_within(future, None)

    def _wait_for_callbacks(self, seconds: float | None) -> bool:
        """As on gloo, a call ends only after its callbacks, which may change its outputs."""
        if self._callbacks_ran is None or self._callback_thread is threading.current_thread():
            return True
        return self._callbacks_ran.wait(seconds)

    def is_completed(self) -> bool:
        return self._future is None or (self._future.done() and self._wait_for_callbacks(0))

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        if self._future is None or not self._future.done():
            return None
        raised = self._future.exception()
        return None if raised is None else self._mesh.error(raised)

    def result(self) -> list[Any]:
        self.wait()
        return list(self._outputs)

    def source_rank(self) -> int:
        if self._transfer is None or self._transfer.peer is None:
            raise RuntimeError("only a receive that has completed has a source")
        return self._transfer.peer

    def get_future(self) -> Any:
        """A future of the output tensors. Its callbacks may make calls, and wait for them."""
        if self._torch_future is not None:
            return self._torch_future
        # Told of the GPUs, torch orders a callback's kernels before those of whoever waits for it.
        gpus = list({tensor.device for tensor in self._outputs if tensor.device.type == "cuda"})
        ended = torch.futures.Future(devices=gpus)
        # DDP's C++ would take what `set_exception` leaves for a result. Only a callback that
        # raises gives a future a real error.
        self._torch_future = ended.then(lambda _: self.result())
        callbacks_ran = threading.Event()

        def run_callbacks(_: object) -> None:
            self._callback_thread = threading.current_thread()
            try:
                with torch.cuda.device(gpus[0]) if gpus else contextlib.nullcontext():
                    ended.set_result(None)
            finally:
                callbacks_ran.set()

        if self._future is None:
            run_callbacks(None)
        else:
            self._future.add_done_callback(run_callbacks)
        self._callbacks_ran = callbacks_ran
        return self._torch_future
