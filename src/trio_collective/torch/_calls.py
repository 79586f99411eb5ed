"""The methods that torch calls on a group, from Python and from C++. Their names are torch's.

Each method takes torch's options object, or in its place the plain arguments that torch's own
groups accept, as in `group.broadcast(tensor, 0)`. It sorts the tensors into outputs and inputs,
and hands them to the function in `_collectives` that checks them and makes the call's step.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Final

import torch
import torch.distributed as dist

from .._checks import as_int
from . import _collectives as collectives
from . import _internals as internals
from ._copies import Copies, is_usable_in_place
from ._mesh import GroupMesh
from ._tensors import Step, Tensors
from ._transfers import Transfer
from ._work import Work

_SUM: Final = dist.ReduceOp.SUM

Timeout = timedelta | None
#: A function that checks a call's outputs, inputs and other arguments, and returns its step.
Make = Callable[..., Step]


@internals.with_private_names
class Calls:
    def __init__(self, mesh: GroupMesh) -> None:
        self.mesh = mesh
        self._index, self._size = mesh.request.index, len(mesh.request.ranks)

    def _prepare(self, make: Make, outputs: Tensors, inputs: Tensors, *args: object) -> Step:
        """Check a call, so that one which is refused does not happen, and return its step."""
        if all(map(is_usable_in_place, inputs if outputs is inputs else (*outputs, *inputs))):
            step = make(outputs, inputs, *args)
        else:
            copies = Copies(outputs, inputs)
            step = copies.around(make(copies.outputs, copies.inputs, *args))
        self.mesh.calls += 1
        return step

    def _call(
        self, opts: Any, timeout: Timeout, make: Make, outputs: Tensors, inputs: Tensors, *args: Any
    ) -> Work:
        """Start a collective. The name of the function `make` is its title in the profiler."""
        mesh, step = self.mesh, self._prepare(make, outputs, inputs, *args)
        timeout = opts if isinstance(opts, timedelta) else getattr(opts, "timeout", timeout)
        work = Work(mesh, outputs)
        if getattr(opts, "asyncOp", True):
            submit = mesh.profiled(mesh.submit, make.__name__, inputs)
            return work.start(submit, step, mesh.seconds(timeout))
        mesh.profiled(mesh.run, make.__name__, inputs)(step, mesh.seconds(timeout))
        return work

    def _member(self, rank: int, what: str) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"{what} {rank} is no rank of this group of {self._size}")
        return rank

    def _root(self, opts: Any, root: int) -> int:
        return self._member(root if opts is None else getattr(opts, "rootRank", opts), "root")

    def _one_each(self, tensors: Tensors, what: str) -> Tensors:
        """A list of one tensor for each member, which torch may have wrapped in another."""
        if len(tensors) == 1 and not isinstance(tensors[0], torch.Tensor):
            tensors = tensors[0]
        if len(tensors) != self._size:
            raise ValueError(
                f"{what} must have a tensor for each of {self._size} ranks, not {len(tensors)}"
            )
        return tensors

    # Collectives

    def barrier(self, opts: Any = None, timeout: Timeout = None) -> Work:
        return self._call(opts, timeout, collectives.barrier, (), ())

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """As on gloo, only the first member keeps to `timeout`, and errors begin in its words."""
        mesh, ranks = self.mesh, self.mesh.request.ranks
        timeout = getattr(timeout, "timeout", timeout)  # From C++ it comes in an options object.
        given = -1 if timeout is None or self._index else timeout.total_seconds()
        seconds = given if given >= 0 else mesh.seconds(None)
        step = self._prepare(collectives.barrier, (), ())
        try:
            mesh.profiled(mesh.run, "monitored_barrier")(step, seconds)
        except dist.DistBackendError as error:
            found = getattr(error.__cause__, "exceptions", ())
            absent = sorted({rank for cause in found for rank in cause.culprits} - {ranks[0]})
            if self._index:
                summary = (
                    f"Rank {ranks[self._index]} successfully reached monitoredBarrier, but "
                    f"received errors while waiting for send/recv from rank {ranks[0]}"
                )
            elif seconds and absent:
                who = "Ranks " + ", ".join(map(str, absent))
                who = who if wait_all_ranks else f"Rank {absent[0]}"
                summary = f"{who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms"
            elif absent:
                summary = f"Rank {ranks[0]} timed out in monitoredBarrier after 0 ms"
            else:
                raise
            raise dist.DistBackendError(f"{summary}: {error}") from error.__cause__

    def broadcast(
        self, tensors: Any, opts: Any = None, timeout: Timeout = None, *, root: int = 0
    ) -> Work:
        tensors, root = _one(tensors), self._root(opts, root)
        return self._call(opts, timeout, collectives.broadcast, tensors, tensors, root)

    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Timeout = None, *, op: Any = _SUM
    ) -> Work:
        tensors, op = _one(tensors), _op(opts, op)
        return self._call(opts, timeout, collectives.all_reduce, tensors, tensors, op)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        op = _op(opts, _SUM)
        return self._call(opts, None, collectives.all_reduce_coalesced, tensors, tensors, op)

    def reduce(
        self,
        tensors: Any,
        opts: Any = None,
        op: Any = _SUM,
        timeout: Timeout = None,
        *,
        root: int = 0,
    ) -> Work:
        tensors, root, op = _one(tensors), self._root(opts, root), getattr(opts, "reduceOp", op)
        return self._call(opts, timeout, collectives.reduce, tensors, tensors, op, root)

    def allgather(
        self, outputs: Tensors, tensors: Any, opts: Any = None, timeout: Timeout = None
    ) -> Work:
        outputs, tensors = self._one_each(outputs, "the output list"), _one(tensors)
        return self._call(opts, timeout, collectives.all_gather, outputs, tensors, self._index)

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], tensors: Tensors, opts: Any = None
    ) -> Work:
        if len(output_lists) != self._size or any(len(o) != len(tensors) for o in output_lists):
            raise ValueError(
                f"the output must have {self._size} lists, one for each rank, "
                f"of {len(tensors)} tensors each"
            )
        outputs = [tensor for output_list in output_lists for tensor in output_list]
        return self._call(opts, None, collectives.all_gather, outputs, tensors, self._index)

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        return self._call(opts, None, collectives.all_gather_single, outputs, tensors, self._size)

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
        outputs = self._one_each(outputs, "gather_list") if root == self._index else []
        tensors = _one(tensors)
        return self._call(opts, timeout, collectives.gather, outputs, tensors, root, self._size)

    def gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        """torch has this from 2.14."""
        root = self._root(opts, 0)
        outputs = [output] if root == self._index else []
        return self._call(opts, None, collectives.gather, outputs, [tensor], root, self._size)

    def scatter(
        self,
        outputs: Any,
        tensors: Tensors,
        opts: Any = None,
        timeout: Timeout = None,
        *,
        root: int = 0,
    ) -> Work:
        outputs, root = _one(outputs), self._root(opts, root)
        tensors = self._one_each(tensors, "scatter_list") if root == self._index else []
        return self._call(opts, timeout, collectives.scatter, outputs, tensors, root)

    def reduce_scatter(
        self,
        outputs: Any,
        tensors: Tensors,
        opts: Any = None,
        timeout: Timeout = None,
        *,
        op: Any = _SUM,
    ) -> Work:
        outputs, tensors = _one(outputs), self._one_each(tensors, "the input list")
        make, op = collectives.reduce_scatter, _op(opts, op)
        return self._call(opts, timeout, make, outputs, tensors, op, self._index)

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, tensors: Tensors, opts: Any = None
    ) -> Work:
        make, op = collectives.reduce_scatter_single, _op(opts, _SUM)
        return self._call(opts, None, make, outputs, tensors, op, self._size)

    def alltoall(self, outputs: Tensors, tensors: Tensors, opts: Any = None) -> Work:
        outputs = self._one_each(outputs, "the output list")
        tensors = self._one_each(tensors, "the input list")
        return self._call(opts, None, collectives.all_to_all, outputs, tensors, self._index)

    def all_to_all_single(
        self,
        output: Any,
        tensor: Any,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        timeout: Timeout = None,
    ) -> Work:
        make, splits = collectives.all_to_all_single, (output_split_sizes, input_split_sizes)
        return self._call(opts, timeout, make, [output], [tensor], *splits, self._size)

    # The names that these had before torch 2.13, which it still answers to.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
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
        tensors, tag = _one(tensors), as_int(tag, "tag")
        if not -(2**63) <= tag < 2**63:
            raise ValueError(f"the tag {tag} does not fit in 64 bits")
        transfer, outputs = Transfer(kind, peer, tag), tensors if kind == "recv" else ()
        post = self.mesh.profiled(
            self.mesh.post, "recvAnySource" if peer is None else kind, tensors
        )
        # A receive's tensor is an input too, since a shorter message leaves its end as it was.
        step = self._prepare(self.mesh.transfers.step, outputs, tensors, transfer)
        return Work(self.mesh, tensors, transfer).start(post, transfer, step)

    # The group itself

    def getBackendName(self) -> str:
        """Never "gloo", for which DDP's C++ would go looking for gloo's own object."""
        return "trio"

    name = getBackendName

    def count_calls(self) -> int:
        return self.mesh.calls

    def set_timeout(self, timeout: timedelta) -> None:
        self.mesh.request.timeout = timeout

    def shutdown(self) -> None:
        self.mesh.close()

    def abort(self) -> None:
        self.mesh.close(RuntimeError("the process group was aborted"))


def _op(opts: Any, op: Any) -> Any:
    return op if opts is None else getattr(opts, "reduceOp", opts)


def _one(tensors: Any) -> Tensors:
    """torch wraps most tensors in a list of one, which once had an entry for each GPU."""
    listed = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    if len(listed) != 1:
        raise ValueError(f"this call takes one tensor from each rank, not {len(listed)}")
    return listed
