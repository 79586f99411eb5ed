"""Every collective, by its kind, for tests of what they all share."""

import numpy as np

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
    "broadcast_array": lambda group, **kw: group.broadcast_array(np.ones(1), **kw),
    "all_gather_array": lambda group, **kw: group.all_gather_array(np.ones(1), **kw),
    "gather_array": lambda group, **kw: group.gather_array(np.ones(1), **kw),
    "scatter_array": lambda group, **kw: group.scatter_array(np.ones(group.size), **kw),
    "all_to_all_array": lambda group, **kw: group.all_to_all_array(np.ones(group.size), **kw),
    "all_gather_i64": lambda group, **kw: group.all_gather_i64([], **kw),
    "all_reduce": lambda group, **kw: group.all_reduce(1, Reduce.SUM, **kw),
    "reduce": lambda group, **kw: group.reduce(1, Reduce.SUM, **kw),
    "reduce_scatter": lambda group, **kw: group.reduce_scatter([1] * group.size, Reduce.SUM, **kw),
    "scan": lambda group, **kw: group.scan(1, Reduce.SUM, **kw),
    "barrier": lambda group, **kw: group.barrier(**kw),
    "ticks": lambda group, **kw: anext(group.ticks(**kw)),
}
