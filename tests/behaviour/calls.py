"""Every collective, by its kind, for tests of what they all share."""

from trio_collective import Reduce

COLLECTIVES = {
    "broadcast": lambda group, **kw: group.broadcast(b"", **kw),
    "all_gather": lambda group, **kw: group.all_gather(b"", **kw),
    "gather": lambda group, **kw: group.gather(b"", **kw),
    "scatter": lambda group, **kw: group.scatter([b""] * group.size, **kw),
    "all_to_all": lambda group, **kw: group.all_to_all([b""] * group.size, **kw),
    "broadcast_object": lambda group, **kw: group.broadcast_object(1, **kw),
    "all_gather_object": lambda group, **kw: group.all_gather_object(1, **kw),
    "gather_object": lambda group, **kw: group.gather_object(1, **kw),
    "scatter_object": lambda group, **kw: group.scatter_object([1] * group.size, **kw),
    "all_to_all_object": lambda group, **kw: group.all_to_all_object([1] * group.size, **kw),
    "all_gather_i64": lambda group, **kw: group.all_gather_i64([], **kw),
    "all_reduce": lambda group, **kw: group.all_reduce(1, Reduce.SUM, **kw),
    "barrier": lambda group, **kw: group.barrier(**kw),
    "ticks": lambda group, **kw: anext(group.ticks(**kw)),
}
