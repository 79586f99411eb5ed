"""The two objects that torch can be given for a group. Both take their calls from `Calls`."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from . import _internals as internals
from ._calls import Calls
from ._mesh import GroupMesh


class Backend(Calls, internals.BackendBase):  # type: ignore[misc]
    """Our part of a group such as "cpu:trio,cuda:nccl", and what any group says it can do."""

    supports_splitting = True
    supports_coalescing = supports_time_estimate = False

    def __init__(self, mesh: GroupMesh) -> None:
        internals.BackendBase.__init__(self, mesh.request.index, len(mesh.request.ranks))
        Calls.__init__(self, mesh)

    @property
    def options(self) -> Any:
        request = self.mesh.request
        options = internals.backend_options(request.backend_name, request.timeout)
        options.group_name, options.global_ranks_in_group = request.name, list(request.ranks)
        return options

    def split(self, store: Any, members: Sequence[int], options: Any) -> "Backend":
        if self.mesh.request.index not in members:
            # torch would crash on the `None` with which its own backends say so.
            raise ValueError("split_group must put every rank in a group, if only of its own")
        timeout = internals.timeout_in(options)
        return Backend(self.mesh.split(store, options.group_name, members, timeout))

    def eager_connect_single_device(self, device: object) -> None:
        """A group is connected from the moment that it is made."""


class ProcessGroup(Calls, dist.ProcessGroup):  # type: ignore[misc]
    """A whole group.

    torch's own group would do, around a `Backend`. But it gives up the GIL twice on the way to
    each call, and its handles cannot tell whether a call has completed or who sent a tensor.
    """

    def __init__(self, mesh: GroupMesh) -> None:
        dist.ProcessGroup.__init__(self, mesh.request.index, len(mesh.request.ranks))
        Calls.__init__(self, mesh)
        internals.attach_backend(self, Backend(mesh))

    def split_group(
        self,
        members: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        request = self.mesh.request
        if request.index not in members:
            return None
        name = group_name or f"{request.name}:split:{list(members)}"
        store = dist.PrefixStore(f"{name}/", request.store)
        group = ProcessGroup(self.mesh.split(store, name, members, timeout or request.timeout))
        group.setGroupDesc(group_desc or "")
        return group

    def getGroupName(self) -> str:
        return self.mesh.request.name

    def getGroupDesc(self) -> str:
        return self.mesh.description

    def setGroupDesc(self, description: str) -> None:
        self.mesh.description = description

    def get_group_store(self) -> Any:
        return self.mesh.request.store
