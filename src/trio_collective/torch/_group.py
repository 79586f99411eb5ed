"""The `ProcessGroup` that torch calls, from Python and from C++. Its method names are torch's.

Each method takes torch's options object, or in its place the plain arguments that torch's own
groups accept, as in `group.broadcast(tensor, 0)`.
"""

import math
from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, Final

import torch
import torch.distributed as dist

from .._checks import as_int
from .._core import Settings, as_key
from . import _collectives as collectives
from ._collectives import Step, in_turn
from ._numbering import Numbering
from ._session import Session
from ._tensors import Run, as_list, for_each_member, only
from ._transfers import Transfer
from ._work import Work

NAME: Final = "trio"
_SUM: Final = dist.ReduceOp.SUM

Tensors = Sequence[Any]
Timeout = timedelta | None


def create_group(options: Any, settings: object) -> "ProcessGroup":
    """What torch calls for each new group. `settings` is the caller's `pg_options`."""
    if settings is not None and not isinstance(settings, Settings):
        raise TypeError(
            f"the trio backend's pg_options must be a trio_collective.Settings, not {settings!r}"
        )
    # DeviceMesh and others make groups on the user's behalf, which must not lose TLS or a secret.
    if settings is None and isinstance(dist.group.WORLD, ProcessGroup):
        settings = dist.group.WORLD.settings
    ranks = tuple(options.global_ranks_in_group or range(options.group_size))
    numbering = Numbering(ranks, options.group_rank)
    timeout = _seconds(options.timeout, math.inf)
    session = Session(options.store, options.group_id, numbering, timeout, settings)
    return ProcessGroup(session, options.store, options.group_rank, options.group_size)


def _seconds(timeout: Timeout, default: float) -> float:
    """torch marks a timeout as unset by 0 or by -1 ms."""
    seconds = 0 if timeout is None else timeout.total_seconds()
    return seconds if seconds > 0 else default


def _op(opts: Any, op: Any) -> Any:
    return op if opts is None else getattr(opts, "reduceOp", opts)


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, session: Session, store: Any, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._session, self._store, self._rank, self._size = session, store, rank, size
        self.settings = session.settings
        # Checkpoints and others ask which devices a group serves.
        self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, None)

    def _start(self, step: Step, outputs: list[Any], opts: Any, timeout: Timeout = None) -> Work:
        session = self._session
        seconds = _seconds(getattr(opts, "timeout", timeout), session.timeout)
        if getattr(opts, "asyncOp", True):
            return Work(session, outputs).start(session.submit, step, seconds)
        work = Work(session, outputs)
        session.run(step, seconds)
        return work

    def _member(self, rank: int, what: str) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"{what} {rank} is no rank of this group of {self._size}")
        return rank

    def _root(self, opts: Any, root: int) -> int:
        return self._member(root if opts is None else getattr(opts, "rootRank", opts), "root")

    # Collectives

    def barrier(self, opts: Any = None, timeout: Timeout = None) -> Work:
        timeout = opts if isinstance(opts, timedelta) else timeout
        return self._start(collectives.barrier, [], opts, timeout)

    def monitored_barrier(self, timeout: Timeout = None, wait_all_ranks: bool = False) -> None:
        raise NotImplementedError(
            "torch keeps monitored_barrier for gloo; here barrier(timeout=...) names absent ranks"
        )

    def broadcast(
        self, tensors: Any, opts: Any = None, timeout: Timeout = None, *, root: int = 0
    ) -> Work:
        tensor, root = only(tensors), self._root(opts, root)
        step = collectives.broadcast(tensor, root, is_root=root == self._rank)
        return self._start(step, [tensor], opts, timeout)

    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Timeout = None, *, op: Any = _SUM
    ) -> Work:
        tensors = [only(tensors)]
        return self._start(collectives.all_reduce(tensors, _op(opts, op)), tensors, opts, timeout)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._start(collectives.all_reduce(tensors, _op(opts, _SUM)), [*tensors], opts)

    def reduce(
        self,
        tensors: Any,
        opts: Any = None,
        op: Any = _SUM,
        timeout: Timeout = None,
        *,
        root: int = 0,
    ) -> Work:
        tensor, root, op = only(tensors), self._root(opts, root), getattr(opts, "reduceOp", op)
        step = collectives.reduce(tensor, op, root, is_root=root == self._rank)
        return self._start(step, [tensor], opts, timeout)

    def allgather(
        self, outputs: Tensors, tensors: Any, opts: Any = None, timeout: Timeout = None
    ) -> Work:
        timeout = opts if isinstance(opts, timedelta) else timeout
        outputs = for_each_member(outputs, self._size, "the output list")
        step = collectives.all_gather(outputs, only(tensors), self._rank)
        return self._start(step, outputs, opts, timeout)

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], tensors: Tensors, opts: Any = None
    ) -> Work:
        if len(output_lists) != self._size or any(len(o) != len(tensors) for o in output_lists):
            raise ValueError(
                f"the output must have {self._size} lists, one for each rank, "
                f"of {len(tensors)} tensors each"
            )
        steps = [
            collectives.all_gather([outputs[n] for outputs in output_lists], tensor, self._rank)
            for n, tensor in enumerate(tensors)
        ]
        return self._start(in_turn(steps), [t for outputs in output_lists for t in outputs], opts)

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(outputs, tensors, strict=True)
        steps = [collectives.all_gather_single(*pair, self._size) for pair in pairs]
        return self._start(in_turn(steps), [*outputs], opts)

    def gather(
        self,
        outputs: Tensors,
        tensors: Any,
        opts: Any = None,
        timeout: Timeout = None,
        *,
        root: int = 0,
    ) -> Work:
        root = self._root(opts, root)
        is_root = root == self._rank
        outputs = for_each_member(outputs, self._size, "gather_list") if is_root else []
        return self._start(collectives.gather(outputs, only(tensors), root), outputs, opts, timeout)

    def gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        """torch has this from 2.14."""
        root = self._root(opts, 0)
        outputs = [output] if root == self._rank else []
        step = collectives.gather_single(outputs, tensor, root, self._size)
        return self._start(step, outputs, opts)

    def scatter(
        self,
        outputs: Any,
        tensors: Tensors,
        opts: Any = None,
        timeout: Timeout = None,
        *,
        root: int = 0,
    ) -> Work:
        output, root = only(outputs), self._root(opts, root)
        tensors = for_each_member(tensors, self._size, "scatter_list") if root == self._rank else []
        return self._start(collectives.scatter(output, tensors, root), [output], opts, timeout)

    def reduce_scatter(
        self,
        outputs: Any,
        tensors: Tensors,
        opts: Any = None,
        timeout: Timeout = None,
        *,
        op: Any = _SUM,
    ) -> Work:
        output, tensors = only(outputs), for_each_member(tensors, self._size, "the input list")
        step = collectives.reduce_scatter(output, tensors, _op(opts, op), self._rank)
        return self._start(step, [output], opts, timeout)

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        op, pairs = _op(opts, _SUM), zip(outputs, tensors, strict=True)
        steps = [collectives.reduce_scatter_single(*pair, op, self._size) for pair in pairs]
        return self._start(in_turn(steps), [*outputs], opts)

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        outputs = for_each_member(outputs, self._size, "the output list")
        tensors = for_each_member(tensors, self._size, "the input list")
        return self._start(collectives.all_to_all(outputs, tensors, self._rank), outputs, opts)

    def all_to_all_single(
        self,
        output: Any,
        tensor: Any,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        timeout: Timeout = None,
    ) -> Work:
        timeout = opts if isinstance(opts, timedelta) else timeout
        step = collectives.all_to_all_single(
            output, tensor, output_split_sizes, input_split_sizes, self._size
        )
        return self._start(step, [output], opts, timeout)

    # The names that these had before torch 2.13, which it still answers to.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Between two ranks

    def send(self, tensors: Any, destination: int, tag: int = 0) -> Work:
        return self._transfer("send", tensors, self._member(destination, "destination"), tag)

    def recv(self, tensors: Any, source: int, tag: int = 0) -> Work:
        return self._transfer("recv", tensors, self._member(source, "source"), tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self._transfer("recv", tensors, None, tag)

    def _transfer(self, kind: str, tensors: Any, peer: int | None, tag: int) -> Work:
        run = Run(only(tensors), to_write=kind == "recv")
        transfer = Transfer(kind, run, peer, int(as_key(as_int(tag, "tag"), "tag")))
        return Work(self._session, as_list(tensors), transfer).start(self._session.post, transfer)

    # The group itself. torch keeps these in a C++ backend, which a Python group does not have.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._session.name

    def getGroupDesc(self) -> str:
        return self._session.description

    def setGroupDesc(self, description: str) -> None:
        self._session.description = description

    def _get_backend(self, device: Any) -> Any:
        """`batch_isend_irecv` and others ask this for what the backend can do."""
        if torch.device(device).type != "cpu":
            raise RuntimeError(f"the trio backend serves only the CPU, not {device}")
        return SimpleNamespace(
            supports_coalescing=False, supports_splitting=False, supports_time_estimate=False
        )

    def get_group_store(self) -> Any:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._session.timeout = _seconds(timeout, math.inf)

    def shutdown(self) -> None:
        self._session.close()

    def abort(self) -> None:
        self._session.close(RuntimeError("the process group was aborted"))
