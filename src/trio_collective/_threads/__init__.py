"""Runs real meshes on a trio thread, for callers that are not trio tasks.

A caller wraps each call in a `Job`, and hands it to its mesh's `Driver`. The driver posts the job
to the process's one `TrioThread`, where a `Block` holds the mesh's `async with` open and `Workers`
run the jobs inside it. The job carries the outcome back.
"""

from .driver import Driver
from .futures import Future, ends_within
from .jobs import Job

__all__ = ["Driver", "Future", "Job", "ends_within"]
